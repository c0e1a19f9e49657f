"""Posting to a webhook: bounded in time, with no redirect, and tried again for about an hour."""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing

import httpx2

from gatepost.core.clock import SECOND, now
from gatepost.core.faults import logger

TIMEOUT_S = 10
RETRIES_S = (1, 5, 25, 120, 600, 3000)


async def post(
    transport: httpx2.AsyncHTTPTransport, url: str, headers: Mapping[str, str], body: bytes
) -> str:
    """What went wrong, if anything. A client, unlike a transport, would keep cookies."""
    request = httpx2.Request("POST", url, headers=headers, content=body)
    try:
        # Closed unread, so the receiver cannot make us hold its reply.
        async with (
            asyncio.timeout(TIMEOUT_S),
            aclosing(await transport.handle_async_request(request)) as reply,
        ):
            return "" if reply.is_success else f"it answered {reply.status_code}"
    except (httpx2.HTTPError, TimeoutError) as error:
        return type(error).__name__


def claimed_until() -> int:
    """A delivery is claimed by putting it off, so it comes round again if this process dies."""
    return now() + 2 * TIMEOUT_S * SECOND


def next_try(failure: str, failures: int, what: str) -> int | None:
    if failure and failures < len(RETRIES_S):
        return now() + RETRIES_S[failures] * SECOND
    if failure:
        logger.warning("Gave up on the webhook of %s: %s", what, failure)
    return None
