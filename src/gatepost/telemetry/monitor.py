"""What the gate tells the audit log also reaches metrics, the trace and the request's log line."""

import time
from collections.abc import Awaitable
from typing import TypeVar

from gatepost.core.events import Audit, Event
from gatepost.telemetry import logs, tracing
from gatepost.telemetry.metrics import Metrics

T = TypeVar("T")


class Monitor:
    def __init__(self, audit: Audit, metrics: Metrics) -> None:
        self._audit = audit
        self._metrics = metrics
        self.require_working = audit.require_working

    async def commit(self, event: Event) -> None:
        await self._audit.commit(event)
        if event.outcome != "started":
            self._show(event)

    def note(self, event: Event) -> None:
        self._audit.note(event)
        self._show(event)

    def tally(self, event: Event) -> None:
        self._audit.tally(event)
        self._show(event)

    async def timed(self, action: str, running: Awaitable[T]) -> T:
        began = time.perf_counter()
        try:
            if not tracing.is_on():
                return await running
            with tracing.span(action):
                return await running
        finally:
            self._metrics.runs(action).observe(time.perf_counter() - began)

    def _show(self, event: Event) -> None:
        self._metrics.calls(event.action, event.via, event.outcome).inc()
        if (facts := logs.current_request()) is not None:
            facts |= {name: value for name, value in _facts(event).items() if value}
        if tracing.is_on():
            attributes = {f"gatepost.{name}": value for name, value in _facts(event).items()}
            tracing.describe(attributes, failed=event.outcome == "failed")


def _facts(event: Event) -> dict[str, str]:
    return {
        "caller": event.caller.name,
        "via": event.via,
        "action": event.action,
        "outcome": event.outcome,
        "reference": event.reference,
    }
