"""Whose a task is, and how it lives and ends."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.testclient import TestClient
from support import wire
from support.processes import eventually
from support.store import on_each_database, sql
from support.wire import DIALECTS, TOKENS, as_, cancel_task, get_task, send, state_of, task_of

from gatepost import Service, anyone

pytestmark = on_each_database

MEG, LOOSE = as_("meg"), "ship to New York"
every_dialect = pytest.mark.parametrize("dialect", DIALECTS)


@pytest.fixture
def runs():
    return []


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def service(runs, release):
    service = Service("Depot", sign_in=TOKENS)

    @service.action(allow=anyone, phrases=["ship to {town}"])
    async def ship(town: str) -> str:
        runs.append(town)
        return f"shipment {len(runs)}"

    @service.action(allow=anyone)
    async def dawdle() -> str:
        runs.append("began")
        await asyncio.to_thread(release.wait, 60)
        runs.append("ended")
        return "finally"

    @service.action(allow=anyone)
    def grind() -> bool:
        runs.append("began")
        return release.wait(60)

    return service


def skip_ahead(monkeypatch, seconds):
    clock = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: clock() + seconds * 10**9)


@every_dialect
@pytest.mark.parametrize("other", [as_("bob", "ADMIN"), as_("meg", issuer="other"), {}])
def test_anothers_task_reads_as_one_that_never_existed(start, service, runs, dialect, other):
    http = start(service)
    task_id = task_of(send(http, dialect, LOOSE, MEG))["id"]
    attempts = [
        lambda known: get_task(http, dialect, known, other),
        lambda known: cancel_task(http, dialect, known, other),
        lambda known: send(http, "1.0", "yes", other, task_id=known, context_id="wrong"),
        lambda known: http.get(f"/api/tasks/{known}", headers=other),
        lambda known: http.post(f"/api/tasks/{known}/cancel", headers=other),
        lambda known: http.post(f"/api/tasks/{known}/answer", json={"answer": 1}, headers=other),
        lambda known: http.get(f"/tasks/{known}", headers=other),
        lambda known: http.get(f"/tasks/{known}:subscribe", headers=other),
        lambda known: http.post(
            "/", json=wire.rpc("tasks/resubscribe", {"id": known}), headers=other
        ),
    ]
    for attempt in attempts:
        assert attempt(task_id).text == attempt("made-up").text
        assert "Task not found" in attempt(task_id).text
    send(http, "0.1", "yes", other, task_id=task_id)
    assert state_of(task_of(get_task(http, dialect, task_id, MEG))) == "input-required"
    assert runs == []


def test_two_callers_may_pick_one_id_and_a_finished_id_starts_anew(start, service):
    http = start(service)
    for headers in (MEG, as_("bob"), MEG):
        send(http, "0.1", "ship to York", headers, task_id="same/id")
    results = [http.get("/api/tasks/same/id", headers=who).json() for who in (MEG, as_("bob"))]
    assert [(task["id"], task["state"], task["result"]) for task in results] == [
        ("same/id", "completed", "shipment 3"),
        ("same/id", "completed", "shipment 2"),
    ]


def test_a_stranger_reaches_a_task_only_by_an_id_that_the_server_made(start, service):
    http = start(service)
    assert state_of(task_of(send(http, "0.1", "ship to York", task_id="1"))) == "completed"
    assert get_task(http, "0.1", "1").json()["error"]["code"] == -32001
    made = task_of(send(http, "1.0", "ship to York"))
    send(http, "0.1", "ship to Hull", task_id=made["id"])
    assert task_of(get_task(http, "1.0", made["id"])) == made


def test_a_task_survives_a_restart_until_it_expires(service, monkeypatch):
    with TestClient(service) as http:
        task = task_of(send(http, "1.0", "ship to York", MEG))
    with TestClient(service) as http:
        assert task_of(get_task(http, "1.0", task["id"], MEG)) == task
        assert task_of(get_task(http, "0.3", task["id"], MEG))["kind"] == "task"
    skip_ahead(monkeypatch, 8 * 24 * 3600)
    with TestClient(service) as http:
        assert get_task(http, "1.0", task["id"], MEG).json()["error"]["code"] == -32001
        later = task_of(send(http, "1.0", "ship to York", MEG))
    assert sql("SELECT id FROM tasks") == [(later["id"],)]


@every_dialect
def test_a_question_can_be_canceled_once(start, service, runs, dialect):
    http = start(service)
    task_id = task_of(send(http, dialect, LOOSE, MEG))["id"]
    assert state_of(task_of(cancel_task(http, dialect, task_id, MEG))) == "canceled"
    assert cancel_task(http, dialect, task_id, MEG).json()["error"]["code"] == -32002
    send(http, dialect, "yes", MEG, task_id=task_id)
    assert runs == []


def test_a_follow_up_needs_a_waiting_task_in_the_same_context(start, service):
    http = start(service)
    task_id = task_of(send(http, "1.0", LOOSE, MEG))["id"]
    assert "contextId" in send(http, "1.0", "yes", MEG, task_id=task_id, context_id="other").text
    assert state_of(task_of(send(http, "1.0", "yes", MEG, task_id=task_id))) == "completed"
    assert send(http, "1.0", "yes", MEG, task_id=task_id).json()["error"]["code"] == -32004


def test_simultaneous_yeses_run_the_action_once(serve, service, runs):
    http = serve(service)
    task_id = task_of(send(http, "1.0", LOOSE, MEG))["id"]
    with ThreadPoolExecutor(12) as pool:
        replies = list(
            pool.map(lambda _: send(http, "1.0", "yes", MEG, task_id=task_id), range(12))
        )
    assert runs == ["New York"]
    assert sum("result" in reply.json() for reply in replies) == 1


@pytest.mark.parametrize("dialect", ["0.3", "1.0"])
def test_a_client_need_not_wait(start, service, release, dialect):
    http = start(service)
    task = task_of(send(http, dialect, {"skill": "dawdle"}, MEG, wait=False))
    assert state_of(task) == "working"
    release.set()
    eventually(lambda: http.get(f"/api/tasks/{task['id']}", headers=MEG).json().get("result"))


def test_cancel_stops_an_async_action(start, stack, service, runs, release, records):
    http = start(service)
    task_id = task_of(send(http, "1.0", {"skill": "dawdle"}, MEG, wait=False))["id"]
    eventually(lambda: runs)
    assert state_of(task_of(cancel_task(http, "1.0", task_id, MEG))) == "canceled"
    release.set()
    stack.close()
    assert runs == ["began"]
    assert [record["outcome"] for record in records()] == ["started", "canceled"]


def test_cancel_does_not_claim_to_have_stopped_a_thread(start, service, runs, release):
    http = start(service)
    task_id = task_of(send(http, "1.0", {"skill": "grind"}, MEG, wait=False))["id"]
    eventually(lambda: runs)
    assert cancel_task(http, "1.0", task_id, MEG).json()["error"]["code"] == -32002
    release.set()
    eventually(lambda: state_of(task_of(get_task(http, "1.0", task_id, MEG))) == "completed")


def test_stopping_the_server_waits_for_running_tasks(service, release):
    with TestClient(service) as http:
        task_id = task_of(send(http, "1.0", {"skill": "dawdle"}, MEG, wait=False))["id"]
        threading.Timer(0.2, release.set).start()
    with TestClient(service) as http:
        assert state_of(task_of(get_task(http, "1.0", task_id, MEG))) == "completed"
