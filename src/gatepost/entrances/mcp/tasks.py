"""The tasks extension of 2026-07-28."""

from collections.abc import Sequence
from contextlib import suppress

from gatepost.core.action import Action
from gatepost.core.clock import now, to_iso
from gatepost.core.outcomes import Failed
from gatepost.entrances.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS, RpcError
from gatepost.entrances.mcp import asking
from gatepost.entrances.mcp.line import Call, Json
from gatepost.entrances.mcp.offers import Offer
from gatepost.tasks.runner import Runner
from gatepost.tasks.task import Task, TaskNotFound, TaskNotWaiting

METHODS: Sequence[str] = ("tasks/get", "tasks/update", "tasks/cancel")
POLL_MS = 500
_STATUSES = {
    "input-required": "input_required",
    "canceled": "cancelled",
    "auth-required": "working",
}


async def operate(call: Call, tools: Offer, runner: Runner) -> Json:
    if asking.TASKS not in call.can:
        raise asking.missing(asking.TASKS)
    method, params = call.rpc.method, call.rpc.params
    try:
        task = await runner.get(
            call.visit, str(params.get("taskId")), collect=method == "tasks/get"
        )
    except TaskNotFound as error:
        raise RpcError(INVALID_PARAMS, str(error)) from None
    if method == "tasks/get":
        return _detailed(task, tools, runner, call.revision)
    with suppress(TaskNotWaiting):  # both are acknowledged whatever comes of them
        if method == "tasks/cancel":
            await runner.stop(task)
        elif wanted := asking.answers_in(params, task.questions):
            (await runner.answer(call.visit, task, wanted)).close()
    return {}


def described(task: Task, runner: Runner) -> Json:
    kept_until = (task.updated_at if task.finished else now()) // 1000
    kept_until += runner.repository.keep_s(task.become("completed")) * 1000
    said = task.note_text or (task.progress.message if task.progress else "")
    return {
        "taskId": task.id,
        "status": _STATUSES.get(task.state, task.state),
        "createdAt": to_iso(task.created_at),
        "lastUpdatedAt": to_iso(task.updated_at),
        "ttlMs": kept_until - task.created_at // 1000,
        "pollIntervalMs": POLL_MS,
    } | ({"statusMessage": said} if said else {})


def result_of(offer: Offer, action: Action | None, task: Task, params: Json, revision: str) -> Json:
    if task.result and action:
        result = offer.success(action, task.result, task.partials, params, revision)
        if task.approved:  # it may have run long before this reply
            text = f"{task.approved} It ran at {to_iso(task.updated_at)}."
            result["content"].append({"type": "text", "text": text})
        return result
    failure = task.failure or Failed(task.note_text or f"The task is {task.state}.", 409)
    return offer.failure(failure, params, revision)


def _detailed(task: Task, tools: Offer, runner: Runner, revision: str) -> Json:
    fields = described(task, runner)
    if task.state == "input-required":
        return fields | {"inputRequests": task.questions}
    if task.failure and task.failure.status in (500, 503):
        return fields | {"error": {"code": INTERNAL_ERROR, "message": task.failure.message}}
    # To MCP, a tool that reports an error has completed.
    if task.state in ("completed", "failed", "rejected"):
        action = runner.gate.catalogue.actions.get(task.action)
        result = result_of(tools, action, task, {}, revision) | {"resultType": "complete"}
        return fields | {"status": "completed", "result": result}
    return fields
