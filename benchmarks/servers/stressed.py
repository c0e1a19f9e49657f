"""A service for the stress runs: `ours.many`, with a way in for strangers and for any token."""

from ours import declare

from gatepost import Caller, Service, anyone, token_source


async def _anybody(token):
    return Caller(token, ["USER"], issuer="crowd")


service = Service("Stressed", sign_in=[token_source(_anybody, header="X-Anybody", bearer=False)])
declare(service, 997, 0)
entered = []


@service.action(allow=anyone, read_only=True, limit="1000000/minute")
async def open_add(a: int, b: int) -> int:
    return a + b


@service.action(allow=anyone)
async def enter() -> int:
    """How often it has been entered."""
    entered.append(None)
    return len(entered)
