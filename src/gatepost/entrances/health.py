"""Probes for a supervisor or load balancer, and metrics."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from starlette.responses import Response

from gatepost.core.gate import Gate
from gatepost.core.outcomes import Denied, SignInNeeded, Unavailable
from gatepost.entrances.http.door import Door
from gatepost.entrances.http.request import Request
from gatepost.entrances.http.routing import Endpoint
from gatepost.telemetry import metrics

METRICS_ROLES = frozenset({"METRICS", "OPERATOR"})

Probe = Callable[[], Awaitable[None]]  # raises `Unavailable`


def health_endpoints(door: Door, probes: Sequence[Probe]) -> list[Endpoint]:
    async def alive(request: Request) -> Response:
        return door.reply(b'{"status":"ok"}')

    async def ready(request: Request) -> Response:
        if causes := [cause for cause in await asyncio.gather(*map(_cause, probes)) if cause]:
            raise Unavailable(" ".join([*causes, "The server's log has the details."]))
        return await alive(request)

    return [Endpoint("GET", "/healthz", alive, door), Endpoint("GET", "/readyz", ready, door)]


def metrics_endpoint(
    door: Door, gate: Gate, exposition: Callable[[], bytes], *, public: bool
) -> Endpoint:
    async def serve(request: Request) -> Response:
        if not public:
            caller = (await gate.admit(await door.identify(request, "rest"), "rest")).caller
            if not caller.roles & METRICS_ROLES:
                advice = "Metrics are for callers with the role METRICS or OPERATOR."
                raise Denied(advice) if caller.signed_in else SignInNeeded(advice)
        return door.reply(await asyncio.to_thread(exposition), media_type=metrics.MEDIA_TYPE)

    return Endpoint("GET", "/metrics", serve, door)


async def _cause(probe: Probe) -> str:
    try:
        await probe()
    except Unavailable as error:
        return str(error).partition(" Try ")[0]
    return ""
