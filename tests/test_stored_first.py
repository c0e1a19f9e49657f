"""What a caller is shown of a task's state, a crash or another replica cannot take back."""

import asyncio
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from support import wire
from support.processes import eventually
from support.store import on_each_database, sql, tasks_locked, tasks_unwritable
from support.wire import TOKENS, as_
from support.workshop import held, mark, marks, release

from gatepost import Service, Work, anyone

pytestmark = on_each_database


@pytest.fixture
def http(serve):
    service = Service("Till", sign_in=TOKENS)

    @service.action(allow=anyone, background=True)
    async def pay(work: Work) -> bool | None:
        await held()
        asking = asyncio.create_task(work.ask("Sure?", bool))
        await asyncio.sleep(0.01)
        work.log("still here")
        mark("asked")
        answer = await asking
        mark("answered")
        return answer

    http = serve(service, drain_s=0)
    http.headers.update(as_("meg"))
    return http


def begin(http):
    place = http.post("/api/actions/pay").headers["location"]
    eventually(marks)
    return place


def reaching(http, place, state):
    return eventually(lambda: (task := http.get(place).json())["state"] == state and task)


def test_a_question_is_shown_once_it_is_stored(http):
    place = begin(http)
    with ThreadPoolExecutor() as pool:
        polling = pool.submit(http.get, place, params={"after": http.get(place).json()["step"]})
        with tasks_locked():
            release()
            eventually(lambda: "asked" in marks())
            assert http.get(place).json()["state"] == "working"
            assert not wait([polling], timeout=0.5).done
        task = polling.result().json()
    assert (task["question"]["text"], task["logs"][0]["text"]) == ("Sure?", "still here")
    assert sql("SELECT state FROM tasks") == [("input-required",)]


def test_an_answer_and_its_retry_count_once_it_is_stored(http):
    release()
    task = reaching(http, place := begin(http), "waiting")
    body = wire.message("1.0", "yes", task_id=task["id"])
    with ThreadPoolExecutor() as pool, tasks_locked():
        twins = [pool.submit(wire.a2a, http, "1.0", body) for _ in "12"]
        assert not wait(twins, timeout=0.5).done
        assert (http.get(place).json()["state"], "answered" in marks()) == ("waiting", False)
    assert [wire.state_of(wire.task_of(twin.result())) for twin in twins] == ["completed"] * 2
    assert http.get(place).json()["result"] is True


def test_an_answer_that_cannot_be_stored_leaves_the_question_open(http):
    release()
    reaching(http, place := begin(http), "waiting")
    with tasks_unwritable():
        assert http.post(f"{place}/answer", json={"answer": True}).status_code == 503
        assert (http.get(place).json()["state"], "answered" in marks()) == ("waiting", False)
    assert http.post(f"{place}/answer", json={"answer": False}).is_success
    assert reaching(http, place, "completed")["result"] is False


def test_a_retry_is_not_told_of_a_task_that_is_yet_to_be_stored(http):
    with ThreadPoolExecutor() as pool, tasks_locked():
        key = {"Idempotency-Key": "k1"}
        twins = [pool.submit(http.post, "/api/actions/pay", headers=key) for _ in "12"]
        assert not wait(twins, timeout=0.5).done
    assert [(twin.result().json()["id"],) for twin in twins] == sql("SELECT id FROM tasks") * 2
