"""The workshop, with what tests of several processes need besides."""

import asyncio
import os

from gatepost import anyone, role
from support.workshop import make_service, mark


def replica():
    service = make_service()

    @service.action(allow=role("USER"))
    async def transfer(ticket: str) -> int:
        mark(ticket)
        await asyncio.sleep(0.02)
        return os.getpid()

    @service.action(allow=role("USER"), limit="5/hour")
    async def scarce() -> int:
        return os.getpid()

    @service.action(allow=role("USER"), approve_by=role("MANAGER"))
    async def refund() -> str:
        mark("refunded")
        return "refunded"

    @service.resource("news://today", allow=anyone)
    async def news() -> str:
        return "none"

    @service.action(allow=anyone)
    async def publish() -> None:
        service.changed("news://today")

    return service
