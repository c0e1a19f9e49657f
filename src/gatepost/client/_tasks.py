"""Following a task to its end, with no I/O, so that sync and async clients share it."""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from gatepost.client import _wire
from gatepost.client._wire import Answer, CallError, Exchange
from gatepost.core.outcomes import Done

T = TypeVar("T")
# Yields a request to send, seconds to wait, or a user's function to call; gets back the result.
Steps = Generator[Exchange[Any] | float | Callable[[], Any], Any, T]

POLL_S = 0.2  # at least this lies between two polls, which count against the caller's limit


@dataclass(frozen=True, kw_only=True)
class TaskInfo:
    """A task as REST shows it. A call that ended at once has no `id`."""

    id: str | None = None
    state: str = "completed"
    step: int = 0
    message: str = ""
    progress: dict[str, Any] | None = None  # {"done", "total", "message"}
    logs: list[dict[str, Any]] = field(default_factory=list)  # {"number", "level", "text"}
    partials: list[Any] = field(default_factory=list)
    question: dict[str, Any] | None = None  # {"key", "text", "schema"}
    result: Any = None
    approval: str = ""  # who approved it, and why


class Handlers(NamedTuple):
    on_update: Callable[[TaskInfo], Any] | None = None
    on_question: Callable[[str, dict[str, Any]], Any] | None = None


def starting(action: str, arguments: dict[str, Any]) -> Exchange[TaskInfo]:
    return Exchange("POST", f"api/actions/{_wire.segment(action)}", arguments, _read)


def at_task(task_id: str, rest: str = "", body: Any = None) -> Exchange[TaskInfo]:
    path = f"api/tasks/{quote(task_id, safe='').replace('.', '%2E')}{rest}"
    return Exchange("GET" if body is None else "POST", path, body, _read)


def result_of(
    first: Exchange[TaskInfo], handlers: Handlers, *, patient: bool = False
) -> Steps[Any]:
    task = yield from following((yield first), handlers, patient=patient)
    if task.state == "completed":
        return task.result
    advice = " Give the client an on_question." * bool(task.question)
    error = CallError((task.message or f"The task is {task.state}.") + advice, task.state)
    error.task_id = task.id
    raise error


def answer_to(text: str, task_id: str | None, handlers: Handlers) -> Steps[Answer]:
    answer: Answer = yield _wire.messaging({"text": text}, task_id, wait=not any(handlers))
    if answer.outcome not in ("working", "question") or not any(handlers) or not answer.task_id:
        return answer
    task = yield from following((yield at_task(answer.task_id)), handlers)
    if task.state == "completed":
        return Answer("done", Done(task.result).text, task.result, answer.call, task.id)
    outcome = "question" if task.question else task.state
    return Answer(outcome, task.message, None, answer.call, task.id)


def following(task: TaskInfo, handlers: Handlers, *, patient: bool = False) -> Steps[TaskInfo]:
    """Until it has ended, or waits for an answer that no handler gives.

    It waits for an approval, which may take hours, only if it is `patient`.
    """
    shown = None
    while (task_id := task.id) is not None:
        if handlers.on_update and task.step != shown:
            yield partial(handlers.on_update, task)
        shown, began = task.step, time.monotonic()
        try:
            if task.question and handlers.on_question:
                given = yield partial(
                    handlers.on_question, task.question["text"], task.question["schema"]
                )
                task = yield at_task(
                    task_id, "/answer", {"key": task.question["key"], "answer": given}
                )
            elif task.state == "working" or (
                patient and task.state == "waiting" and not task.question
            ):
                task = yield at_task(task_id, f"?after={task.step}")
            else:
                break
        except CallError as error:
            error.task_id = task_id
            raise
        if task.state == "working":
            yield max(0.0, began + POLL_S - time.monotonic())
    return task


def _read(body: Any) -> TaskInfo:
    if not {"result", "state"} & body.keys():
        raise KeyError("result")
    return TaskInfo(
        **{name: body[name] for name in body.keys() & TaskInfo.__dataclass_fields__.keys()}
    )
