"""A service's announcements that a resource or a list has changed."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

Listener = Callable[[str | None], None]  # is given a resource's URI, or None for the lists


class Changes:
    def __init__(self) -> None:
        self._listeners: set[Listener] = set()
        self.messengers: set[Callable[[str | None], object]] = set()  # to other processes

    def announce(self, uri: str | None) -> None:
        """Safe from any thread."""
        self.announce_here(uri)
        for messenger in self.messengers.copy():
            messenger(uri)

    def announce_here(self, uri: str | None) -> None:
        for listener in self._listeners.copy():
            with suppress(RuntimeError):  # its event loop has just closed
                listener(uri)

    @contextmanager
    def heard_by(self, listener: Listener) -> Iterator[None]:
        loop = asyncio.get_running_loop()

        def on_loop(uri: str | None) -> None:
            loop.call_soon_threadsafe(listener, uri)

        self._listeners.add(on_loop)
        try:
            yield
        finally:
            self._listeners.discard(on_loop)
