"""Carrying out a call: at once, or as a task that reports, asks and can be cancelled."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from gatepost.core.action import Action
from gatepost.core.caller import owner_of
from gatepost.core.gate import Permit, Visit
from gatepost.core.interruption import Interruption
from gatepost.core.outcomes import (
    Denied,
    Done,
    Failed,
    Invalid,
    Refusal,
    ScopeNeeded,
    SignInNeeded,
    Unavailable,
    Unconfirmed,
    Unknown,
)
from gatepost.entrances.jsonrpc import INVALID_PARAMS, RpcError, call_bytes
from gatepost.entrances.mcp import asking, tasks
from gatepost.entrances.mcp.line import Call, Json, Send
from gatepost.entrances.mcp.news import Notifier
from gatepost.entrances.mcp.offers import Offer
from gatepost.entrances.mcp.peers import Running
from gatepost.entrances.mcp.revisions import MODERN
from gatepost.entrances.mcp.tools import waiting
from gatepost.tasks.approvals import Approvals
from gatepost.tasks.runner import Runner
from gatepost.tasks.task import Task, TaskNotFound, TaskNotWaiting
from gatepost.tasks.watch import Watch

Rest = Callable[[Send], Awaitable[Json | None]]


@dataclass
class Calls:
    runner: Runner
    approvals: Approvals

    async def call(self, offer: Offer, call: Call) -> Json | Rest | None:
        """The result, how to go on towards it, or None if the client has cancelled."""
        state = call.rpc.params.get("requestState") if call.revision == MODERN else None
        proposal, earlier = offer.proposal(call), None
        try:
            permit = await offer.gate.clear(call.visit, proposal, again=True)
            if state is None and permit.action.approve_by is not None:
                earlier = await self._earlier(permit, call)
            # Asking after a call that waits must not use up the action's limit.
            if state is None and earlier is None:
                await offer.gate.count(call.visit, permit.action)
        except (Unknown, Denied, Invalid, Unconfirmed) as refusal:
            return offer.refused(refusal, call)
        action = permit.action
        if state is None and not (action.takes_time or permit.needs_approval or earlier):
            outcome = await self._run(offer, call, permit)
            if isinstance(outcome, Failed):
                return offer.failure(outcome, call.rpc.params, call.revision)
            return outcome and offer.success(action, outcome, (), call.rpc.params, call.revision)

        notifier = Notifier(call)
        if state is not None:
            watch = await self._continue(permit, state, call.rpc.params)
        else:
            watch = await self._begin(permit, call, earlier)
            if (action.background or watch.task.approval) and asking.TASKS in call.can:
                watch.close()
                return {"resultType": "task"} | tasks.described(watch.task, self.runner)
        return partial(self._follow, offer, call, action, watch, notifier)

    async def _earlier(self, permit: Permit, call: Call) -> Task | None:
        """The same caller's same call, if it went for approval and its end has not been told."""
        task = await self.approvals.repeated(self._repeat_key(permit))
        if task is None or (
            task.finished and (asking.TASKS in call.can or task.state == "canceled")
        ):
            return None  # they have learnt of that end in another way
        return await self.runner.get(call.visit, task.id)

    async def _begin(self, permit: Permit, call: Call, earlier: Task | None) -> Watch:
        if earlier is None:
            answers = asking.answers_in(call.rpc.params) if call.revision == MODERN else {}
            task = Task(
                owner=owner_of(call.visit.caller),
                keep="yes" if permit.action.background else "once it asks",
                repeat_key=self._repeat_key(permit) if permit.needs_approval else None,
            )
            try:
                return await self.runner.start(permit, task, call.can, answers)
            except TaskNotWaiting:  # a twin was quicker
                if (earlier := await self._earlier(permit, call)) is None:
                    raise
        return self.runner.watchers.watch(earlier)

    def _repeat_key(self, permit: Permit) -> str:
        service, owner = self.runner.repository.service, owner_of(permit.visit.caller)
        return self.runner.digest("repeat", service, owner, self.runner.fingerprint(permit))

    async def hear(self, visit: Visit, response: Json) -> None:
        """A legacy client's response. Its id names the task, so any process can take it."""
        task_id, _, key = str(response.get("id")).partition("/")
        result = response.get("result")
        with suppress(Refusal):  # a response gets no reply, so there is nobody to tell
            task = await self.runner.get(visit, task_id, collect=False)
            if key not in task.questions:
                return
            answer = result if asking.is_answer(result) else {"action": "cancel"}
            try:
                (await self.runner.answer(visit, task, {key: answer})).close()
            except (Denied, ScopeNeeded, SignInNeeded, Unavailable, Unknown):
                await self.runner.stop(task)  # or its call would wait for an answer in vain

    async def _run(self, offer: Offer, call: Call, permit: Permit) -> Done | Failed | None:
        if not permit.action.function.is_async:
            return await offer.gate.run(permit)  # a thread cannot be interrupted
        with Interruption() as interrupt, _cancelled_by_client(call, interrupt):
            return await offer.gate.run(permit)
        return None

    async def _continue(self, permit: Permit, state: Any, params: Json) -> Watch:
        task_id, _, step = str(state).rpartition(".")[0].partition(".")
        try:
            expected = self._state(task_id, step, self.runner.fingerprint(permit))
            if not hmac.compare_digest(str(state).encode(), expected.encode()):
                raise TaskNotFound
            task = await self.runner.get(permit.visit, task_id)
        except TaskNotFound:
            advice = (
                "params.requestState is not of this call, or has expired. Call again without it."
            )
            raise RpcError(INVALID_PARAMS, advice) from None
        if wanted := asking.answers_in(params, task.questions):
            return await self.runner.answer(permit.visit, task, wanted)
        return self.runner.watchers.watch(task)

    async def _follow(
        self, offer: Offer, call: Call, action: Action, watch: Watch, notifier: Notifier, send: Send
    ) -> Json | None:
        asked: set[str] = set()
        stops: list[asyncio.Task[None]] = []

        def stop() -> None:
            stops.append(asyncio.create_task(self._stop(watch.task)))

        with watch, _cancelled_by_client(call, stop):
            while not (task := watch.task).finished:
                if task.state == "auth-required":
                    return waiting(task)
                if task.questions and call.revision == MODERN:
                    state = self._state(task.id, str(task.step), task.fingerprint)
                    return {
                        "resultType": "input_required",
                        "inputRequests": task.questions,
                        "requestState": state,
                    }
                for key in [key for key in task.questions if key not in asked]:
                    asked.add(key)
                    request = task.questions[key]
                    await send(
                        call_bytes(
                            request["method"], request.get("params", {}), id=f"{task.id}/{key}"
                        )
                    )
                for message in notifier.between(task, await watch.next()):
                    await send(message)
        if stops:
            return None
        if task.repeat_key:
            await self.approvals.forget(task.repeat_key, task)
        if task.outcome == Unavailable.code:
            raise Unavailable(task.note_text)
        if task.failure and task.failure.needs and call.revision == MODERN:
            raise asking.missing(task.failure.needs)
        return tasks.result_of(offer, action, task, call.rpc.params, call.revision)

    async def _stop(self, task: Task) -> None:
        with suppress(Refusal):
            await self.runner.stop(task)

    def _state(self, task_id: str, step: str, fingerprint: str) -> str:
        """Bound to the action and its arguments here, and to the caller by the task's owner."""
        return f"{task_id}.{step}.{self.runner.digest('requestState', task_id, step, fingerprint)}"


def _cancelled_by_client(call: Call, cancel: Callable[[], object]) -> AbstractContextManager[None]:
    """Within a session a client cancels by a notification, and from 2026-07-28 by hanging up."""
    line = call.line
    if call.revision == MODERN and line.headers is not None:
        return line.request.on_leaving(cancel)
    return nullcontext() if line.session is None else Running(line.session, call.rpc.id, cancel)
