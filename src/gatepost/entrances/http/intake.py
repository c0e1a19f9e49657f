"""What all requests share while they are open: memory for their bodies, and one timer."""

import asyncio
from collections.abc import Awaitable, Callable

BODIES_AT_ONCE = 64  # of the largest size, and so many more small ones
NOTICE_LEAVING_S = 0.05  # most quicker calls are spared the cost of listening for a hang-up


class Intake:
    def __init__(self, max_body_bytes: int, max_batch: int) -> None:
        self.max_batch = max_batch
        self.max_body_bytes = max_body_bytes
        self.max_unfinished_bytes = BODIES_AT_ONCE * max_body_bytes
        self.unfinished_bytes = 0  # of bodies that have partly arrived
        self._young: dict[asyncio.AbstractEventLoop, set[Leaving]] = {}

    def young(self) -> set["Leaving"]:
        """Whatever is still in this set at the next round starts listening."""
        loop = asyncio.get_running_loop()
        if loop not in self._young:
            self._young[loop] = set()
            loop.call_later(NOTICE_LEAVING_S, self._start_listening, loop)
        return self._young[loop]

    def _start_listening(self, loop: asyncio.AbstractEventLoop) -> None:
        for leaving in self._young.pop(loop):
            leaving.listen()


class Leaving:
    """Within its `with`, a client's hanging up calls `callback`."""

    __slots__ = ("_callback", "_left", "_listener", "_young")

    def __init__(
        self, intake: Intake, left: Callable[[], Awaitable[object]], callback: Callable[[], object]
    ) -> None:
        self._young = intake.young()
        self._left = left
        self._callback = callback
        self._listener: asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        self._young.add(self)

    def __exit__(self, *_: object) -> None:
        self._young.discard(self)
        if self._listener is not None:
            self._listener.cancel()

    def listen(self) -> None:
        async def listen() -> None:
            await self._left()
            self._callback()

        self._listener = asyncio.create_task(listen())
