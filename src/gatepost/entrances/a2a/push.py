"""Push notifications: each change of a task's state, posted to its webhooks until they take it."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import httpx2

from gatepost.core.addresses import is_protected
from gatepost.core.clock import now
from gatepost.core.json_text import dumps
from gatepost.core.outcomes import Invalid, Problem, Refusal
from gatepost.entrances.a2a.dialects import DIALECTS
from gatepost.tasks import delivery
from gatepost.tasks.repository import Repository
from gatepost.tasks.task import Task
from gatepost.tasks.webhooks import Due, Webhook, Webhooks

MAX_AT_ONCE = 100
MAX_AT_ONCE_PER_OWNER = 10


class Pusher:
    def __init__(self, webhooks: Webhooks, repository: Repository, hosts: Sequence[str]) -> None:
        self.webhooks = webhooks
        self._repository = repository
        self._hosts = hosts
        self._sending: dict[tuple[str, str, str], asyncio.Task[None]] = {}

    def require_listed(self, webhook: Webhook) -> None:
        if not self._is_listed(webhook.url):
            advice = (
                "Not an https URL of a host that the operator has listed for push notifications"
            )
            raise Invalid(Problem("url", advice))

    async def add(self, task: Task, webhook: Webhook, *, tell_now: bool) -> None:
        await self.webhooks.put(task.key, webhook)
        later = await self._repository.get(task.key)  # it may have moved on meanwhile
        if tell_now or (later and later.state != task.state):
            await self.webhooks.move(task.key, webhook.id, was=None, due_at=now())

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        # A bare transport: a client would follow proxies and keep cookies between owners.
        async with httpx2.AsyncHTTPTransport() as self._transport:
            yield
            with suppress(Refusal):
                await self.send_due()
            if self._sending:  # what does not get through stays due, for the next start
                for late in (await asyncio.wait(self._sending.values(), timeout=2))[1]:
                    late.cancel()

    async def send_due(self) -> None:
        busy = Counter(owner for owner, _, _ in self._sending)
        for due in await self.webhooks.due():
            key, owner = (*due.task, due.id), due.task[0]
            if key in self._sending or busy[owner] >= MAX_AT_ONCE_PER_OWNER:
                continue
            if len(self._sending) < MAX_AT_ONCE:
                busy[owner] += 1
                self._sending[key] = asyncio.create_task(self._see_to(due))

    async def _see_to(self, due: Due) -> None:
        claim = delivery.claimed_until()
        try:
            if not await self.webhooks.move(due.task, due.id, was=due.at, due_at=claim):
                return
            again = delivery.next_try(
                await self._deliver(due), due.failures, f"task {due.task[1]!r}"
            )
            await self.webhooks.move(
                due.task, due.id, was=claim, due_at=again, failures=due.failures + 1
            )
        except Refusal:
            pass  # the store has logged why
        finally:
            del self._sending[*due.task, due.id]

    async def _deliver(self, due: Due) -> str:
        """What went wrong, if trying again might help."""
        task = await self._repository.get(due.task)
        found = [webhook for webhook in await self.webhooks.of(due.task) if webhook.id == due.id]
        if task is None or not found or not self._is_listed(found[0].url):
            return ""
        webhook, dialect = found[0], DIALECTS[found[0].dialect]
        headers = {
            "Content-Type": "application/a2a+json"
            if dialect.version == "1.0"
            else "application/json"
        }
        if webhook.credentials:
            headers["Authorization"] = f"{webhook.scheme} {webhook.credentials}"
        if webhook.token:
            headers["X-A2A-Notification-Token"] = webhook.token
        body = dumps(dialect.sent("task", dialect.task(task.discreet(), 0)))
        return await delivery.post(self._transport, webhook.url, headers, body)

    def _is_listed(self, text: str) -> bool:
        """Judged by the parser that will dial it, so the two cannot read different hosts."""
        try:
            url = httpx2.URL(text)
            plain = f"{url.scheme}://{url.netloc.decode()}"
            if url.userinfo or url.scheme not in ("http", "https") or (url.port or 0) > 65535:
                return False
            for entry in self._hosts:
                listed = httpx2.URL(entry if "://" in entry else f"//{entry}")
                scheme_fits = url.scheme == listed.scheme if listed.scheme else is_protected(plain)
                port = url.port or (443 if url.scheme == "https" else 80)
                port_fits = (
                    url.port == listed.port if listed.scheme else listed.port in (None, port)
                )
                if url.host == listed.host and scheme_fits and port_fits:
                    return True
        except (httpx2.InvalidURL, ValueError):
            pass
        return False
