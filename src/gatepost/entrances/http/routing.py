"""The ASGI app: from a path to its handler, and from an escaped error to a reply."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from gatepost.core import faults
from gatepost.core.errors import DefinitionError
from gatepost.core.outcomes import Refusal
from gatepost.entrances.http.door import Door
from gatepost.entrances.http.intake import Intake
from gatepost.entrances.http.observing import Observer
from gatepost.entrances.http.problems import problem, refusal_problem
from gatepost.entrances.http.request import Request
from gatepost.entrances.http.site import Site
from gatepost.tasks.task import OUTCOME_UNKNOWN

MAX_REMEMBERED_PATH = 200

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
        intake: Intake,
    ) -> None:
        self._observer = observer
        self._site = site
        self._door = door
        self._intake = intake
        by_path: dict[str, dict[str, Endpoint]] = {}
        for endpoint in endpoints:
            method, path = endpoint[:2]
            if by_path.setdefault(path, {}).setdefault(method, endpoint) is not endpoint:
                raise DefinitionError(f"Two entrances claim {method} {path}. Move one of them.")
        self._fixed = {path: methods for path, methods in by_path.items() if "{" not in path}
        self._patterns: list[tuple[re.Pattern[str], dict[str, Endpoint]]] = [
            (compile_path(path)[0], methods) for path, methods in by_path.items() if "{" in path
        ]
        self._find_again = lru_cache(maxsize=2048)(self._find)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, self._intake)
        try:
            try:
                response = await self._observer.around(self._respond, request)
            except asyncio.CancelledError:  # by a server whose time to drain is up
                await problem(self._door, 500, "failed", OUTCOME_UNKNOWN)(scope, receive, send)
                raise
            await response(scope, request.left, send)
        finally:
            request.stop_listening()

    async def _respond(self, request: Request) -> Response:
        door = self._door
        try:
            self._site.check(request)
            method, path = request.scope["method"], self._site.path(request)
            find = self._find_again if len(path) <= MAX_REMEMBERED_PATH else self._find
            endpoint, parameters, allowed = find(method, path)
            if endpoint is None:
                return self._no_endpoint(allowed)
            door, request.route, request.parameters = endpoint.door, endpoint.path, {**parameters}
            return await endpoint.handler(request)
        except Refusal as refusal:
            return refusal_problem(door, request, refusal)
        except Exception as error:
            return problem(self._door, 500, "failed", faults.report(error, "A request"))

    def _no_endpoint(self, allowed: str) -> Response:
        if not allowed:
            return problem(self._door, 404, "no_route", "Nothing is served at this path.")
        message = f"This path takes {allowed}."
        return problem(self._door, 405, "wrong_method", message, {"Allow": allowed})

    def _find(self, method: str, path: str) -> tuple[Endpoint | None, dict[str, str], str]:
        """The endpoint and its parameters, or else the methods that the path does take."""
        allowed: list[str] = []
        for endpoints, parameters in self._matches(path):
            stand_in = endpoints.get("GET") if method == "HEAD" else None
            if endpoint := endpoints.get(method, stand_in):
                return endpoint, parameters, ""
            allowed += endpoints
        return None, {}, ", ".join(allowed)

    def _matches(self, path: str) -> Iterator[tuple[dict[str, Endpoint], dict[str, str]]]:
        if endpoints := self._fixed.get(path.removesuffix("/") or "/"):
            yield endpoints, {}
        for pattern, endpoints in self._patterns:
            if match := pattern.fullmatch(path):
                yield endpoints, match.groupdict()
