"""The ASGI app: from a path to its handler, and from an escaped error to a reply."""

import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import NamedTuple

from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from gatepost.core import faults
from gatepost.core.errors import DefinitionError
from gatepost.core.outcomes import Refusal
from gatepost.entrances.http.door import Door
from gatepost.entrances.http.observing import Observer
from gatepost.entrances.http.problems import problem, refusal_problem
from gatepost.entrances.http.request import Request
from gatepost.entrances.http.site import Site

Handler = Callable[[Request], Awaitable[Response]]


class Endpoint(NamedTuple):
    method: str
    path: str
    handler: Handler
    door: Door


class Routes:
    def __init__(
        self,
        endpoints: Iterable[Endpoint],
        site: Site,
        door: Door,
        observer: Observer,
        max_body_bytes: int,
    ) -> None:
        self._observer = observer
        self._site = site
        self._door = door
        self._max_body_bytes = max_body_bytes
        by_path: dict[str, dict[str, Endpoint]] = {}
        for endpoint in endpoints:
            method, path = endpoint[:2]
            if by_path.setdefault(path, {}).setdefault(method, endpoint) is not endpoint:
                raise DefinitionError(f"Two entrances claim {method} {path}. Move one of them.")
        self._fixed = {path: methods for path, methods in by_path.items() if "{" not in path}
        self._patterns: list[tuple[re.Pattern[str], dict[str, Endpoint]]] = [
            (compile_path(path)[0], methods) for path, methods in by_path.items() if "{" in path
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, self._max_body_bytes)
        response = await self._observer.around(self._respond, request)
        try:
            await response(scope, request.left, send)
        finally:
            request.stop_listening()

    async def _respond(self, request: Request) -> Response:
        try:
            self._site.check(request)
            return await self._dispatch(request)
        except Refusal as refusal:
            return refusal_problem(self._door, request, refusal)
        except Exception as error:
            return problem(self._door, 500, "failed", faults.report(error, "A request"))

    async def _dispatch(self, request: Request) -> Response:
        method, allowed = request.scope["method"], list[str]()
        for endpoints in self._find(request):
            if endpoint := endpoints.get(method) or endpoints.get(
                "GET" if method == "HEAD" else ""
            ):
                return await self._enter(endpoint, request)
            allowed += endpoints
        if not allowed:
            return problem(self._door, 404, "no_route", "Nothing is served at this path.")
        listed = ", ".join(allowed)
        return problem(
            self._door, 405, "wrong_method", f"This path takes {listed}.", {"Allow": listed}
        )

    async def _enter(self, endpoint: Endpoint, request: Request) -> Response:
        request.route = endpoint.path
        try:
            return await endpoint.handler(request)
        except Refusal as refusal:
            return refusal_problem(endpoint.door, request, refusal)

    def _find(self, request: Request) -> Iterator[dict[str, Endpoint]]:
        path = self._site.path(request)
        if endpoints := self._fixed.get(path.removesuffix("/") or "/"):
            yield endpoints
        for pattern, endpoints in self._patterns:
            if match := pattern.fullmatch(path):
                request.parameters = match.groupdict()
                yield endpoints
