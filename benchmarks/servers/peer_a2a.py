"""The official SDK with each of its handlers. Its tracing is off, and SQLite is in WAL mode."""

from a2a.helpers import get_data_parts, new_message, new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandlerV2, LegacyRequestHandler
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.tasks import DatabaseTaskStore, InMemoryTaskStore
from a2a.types import AgentCard, TaskState
from sqlalchemy import event
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.applications import Starlette


class Adder(AgentExecutor):
    async def execute(self, context, event_queue):
        [given] = get_data_parts(context.message.parts)
        parts = [new_text_part(str(int(given["a"] + given["b"])))]
        if given["skill"] == "add":
            await event_queue.enqueue_event(new_message(parts))
            return
        # The least that it can do: one event, and so one write, of a task that has ended.
        task = new_task_from_user_message(context.message)
        task.status.state = TaskState.TASK_STATE_COMPLETED
        task.artifacts.add(artifact_id="result", parts=parts)
        await event_queue.enqueue_event(task)

    async def cancel(self, context, event_queue):
        raise NotImplementedError


def _app(handler, store):
    return Starlette(routes=create_jsonrpc_routes(handler(Adder(), store, AgentCard()), "/"))


def _sqlite():
    engine = create_async_engine("sqlite+aiosqlite:///tasks.db", pool_size=1, max_overflow=0)

    @event.listens_for(engine.sync_engine, "connect")
    def tune(connection, _):
        connection.execute("PRAGMA journal_mode=WAL")

    return DatabaseTaskStore(engine)


def legacy():
    return _app(LegacyRequestHandler, InMemoryTaskStore())


def v2():
    return _app(DefaultRequestHandlerV2, InMemoryTaskStore())


def legacy_sqlite():
    return _app(LegacyRequestHandler, _sqlite())


def v2_sqlite():
    return _app(DefaultRequestHandlerV2, _sqlite())
