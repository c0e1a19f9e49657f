"""A2A's streams, its list of tasks, HTTP+JSON, and what cards and fallbacks add."""

import asyncio
import socket
import uuid
from urllib.parse import urlsplit

import httpx
import jwt
import pytest
from a2a.client import A2ACardResolver, ClientConfig, create_client
from a2a.types import GetTaskRequest, ListTasksRequest, SendMessageRequest, TaskState
from a2a.utils.errors import TaskNotFoundError
from a2a.utils.signing import InvalidSignaturesError, create_signature_verifier
from google.protobuf.json_format import ParseDict
from support import wire
from support.conformity import conforms
from support.processes import eventually
from support.store import on_each_database
from support.wire import DIALECTS, TOKENS, as_, events_of, rpc, send, state_of, task_of
from support.workshop import make_service, marks, release

from gatepost import A2a, File, Message, Service, Work, anyone

pytestmark = on_each_database

MEG = as_("meg", "USER")
STREAM = {"0.1": "tasks/sendSubscribe", "0.3": "message/stream", "1.0": "SendStreamingMessage"}
SUBSCRIBE = {"0.1": "tasks/resubscribe", "0.3": "tasks/resubscribe", "1.0": "SubscribeToTask"}
every_dialect = pytest.mark.parametrize("dialect", DIALECTS)


@pytest.fixture
def http(serve):
    yield serve(make_service(), drain_s=0)
    release()


def stream(http, dialect, content, headers=MEG, **options):
    body = wire.message(dialect, content, **options) | {"method": STREAM[dialect]}
    return wire.a2a(http, dialect, body, headers | {"Accept": "text/event-stream"})


def told(response, dialect):
    """Each event, checked against the schema, as its state or "artifact", and its text."""
    found = []
    for event in events_of(response):
        if dialect == "1.0":
            assert conforms(event["result"], "a2a-1.0", "StreamResponse")
            [body] = event["result"].values()
        else:
            name = (
                "SendTaskStreamingResponse"
                if dialect == "0.1"
                else "SendStreamingMessageSuccessResponse"
            )
            assert conforms(event, f"a2a-{dialect}", name)
            body = event["result"]
        holder = body.get("artifact") or body["status"].get("message", {"parts": [{}]})
        found.append(
            ("artifact" if "artifact" in body else state_of(body), holder["parts"][0].get("text"))
        )
        assert body.get("final", False) is (dialect != "1.0" and event == events_of(response)[-1])
    return found


@every_dialect
def test_a_stream_tells_all_in_order(http, dialect):
    *events, last = told(stream(http, dialect, "make the report"), dialect)
    assert events == [
        *[("working", text) for text in (None, "starting", "detail", "page 1")],
        ("artifact", "part 1"),
        ("working", "page 2"),
        ("artifact", "part 2"),
        ("artifact", "the report"),
    ]
    assert last[0] == "completed"


@every_dialect
def test_a_stream_ends_at_a_question_or_a_denial(http, dialect):
    assert told(stream(http, dialect, "order a parcel"), dialect)[-1] == (
        "input-required",
        "Where to?",
    )
    denied = told(stream(http, dialect, "order a parcel", as_("bob")), dialect)
    assert denied[-1] == ("failed", "Processing failed: Access Denied")
    assert stream(http, dialect, "order a parcel", {}).status_code == 401
    unknown = stream(http, dialect, {"skill": "zzz"})
    [refusal] = [unknown.json()] if dialect == "1.0" else events_of(unknown)
    assert refusal["error"]["code"] == -32602


@every_dialect
def test_a_task_outlives_its_stream_and_can_be_joined_again(http, dialect):
    body = wire.message(dialect, {"skill": "pay"}) | {"method": STREAM[dialect]}
    headers = MEG | {"A2A-Version": dialect}
    with http.stream("POST", "/", json=body, headers=headers):
        eventually(marks)
    [task] = http.get("/tasks", headers=MEG).json()["tasks"]
    again = rpc(SUBSCRIBE[dialect], {"id": task["id"]})
    with (
        http.stream("POST", "/", json=again, headers=headers) as one,
        http.stream("POST", "/", json=again, headers=headers) as two,
    ):
        release()
        assert one.read() == two.read()
    *events, last = told(one, dialect)
    assert events == [("working", "paying"), ("artifact", "receipt"), ("artifact", "paid")]
    late = http.post("/", json=again, headers=headers)
    assert (last[0], "-32004" in late.text) == ("completed", dialect == "1.0")


def test_a_subscription_ends_when_its_credentials_do(http, gatepost):
    key = {"X-API-Key": gatepost("keys", "create", "meg").stdout.strip()}
    place = http.post("/api/actions/pay", headers=key).json()["id"]
    with http.stream("GET", f"/tasks/{place}:subscribe", headers=key) as response:
        lines = response.iter_lines()
        assert "TASK_STATE_WORKING" in next(lines)
        gatepost("keys", "revoke", "meg")
        release()
        rest = "".join(lines)
    assert ("UNAUTHENTICATED" in rest, "paid" in rest) == (True, False)


def test_a_stalled_reader_is_dropped_and_the_task_goes_on(serve):
    service, ended = Service("Chatty"), []

    @service.action(allow=anyone)
    async def chatter(work: Work) -> None:
        for _ in range(400):
            for _ in range(50):
                work.log("x" * 2000)
            await asyncio.sleep(0)
        ended.append(True)

    http = serve(service)
    request = http.build_request(
        "POST", "/message:stream", json=wire.message("1.0", {"skill": "chatter"})["params"]
    )
    with socket.create_connection(("127.0.0.1", urlsplit(http.url).port)) as reader:
        head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
        reader.sendall(f"POST /message:stream HTTP/1.1\r\n{head}\r\n".encode() + request.read())
        eventually(lambda: ended)
        received = b""
        while not received.endswith(b"0\r\n\r\n"):
            received += reader.recv(1 << 20)
    assert len(received) < 400 * 50 * 2000 / 2


def test_tasks_are_listed_by_owner_newest_first_in_pages(http):
    def page(headers=MEG, **params):
        return wire.a2a(http, "1.0", rpc("ListTasks", params), headers).json()

    made = [task_of(send(http, "1.0", "make the report", MEG, context_id=name)) for name in "aabbb"]
    made.append(task_of(send(http, "1.0", "order a parcel", MEG)))
    first = page(pageSize=4)["result"]
    second = page(pageSize=4, pageToken=first["nextPageToken"])["result"]
    assert conforms(first, "a2a-1.0", "ListTasksResponse")
    assert [task["id"] for task in first["tasks"] + second["tasks"]] == [
        task["id"] for task in made[::-1]
    ]
    assert (first["totalSize"], second["nextPageToken"], "artifacts" in first["tasks"][1]) == (
        6,
        "",
        False,
    )
    assert page(contextId="a", includeArtifacts=True)["result"]["tasks"] == made[1::-1]
    assert page(status="TASK_STATE_INPUT_REQUIRED")["result"]["totalSize"] == 1
    assert page(statusTimestampAfter=made[4]["status"]["timestamp"])["result"]["totalSize"] == 2
    for headers in (as_("bob"), as_("meg", issuer="other"), {}):
        assert (
            page(headers, contextId="a", pageToken=first["nextPageToken"])["result"]["totalSize"]
            == 0
        )
    for mistake in ({"pageSize": 0}, {"pageSize": 101}, {"pageToken": "x"}, {"status": "done"}):
        assert page(**mistake)["error"]["code"] == -32602


@pytest.mark.anyio
@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
async def test_the_official_client_streams_over_both_bindings(http, binding):
    async with httpx.AsyncClient(headers=MEG) as own:
        config = ClientConfig(httpx_client=own, supported_protocol_bindings=[binding])
        client = await create_client(http.url, config)
        message = {
            "messageId": str(uuid.uuid4()),
            "role": "ROLE_USER",
            "parts": [{"text": "make the report"}],
        }
        events = [
            e
            async for e in client.send_message(
                ParseDict({"message": message}, SendMessageRequest())
            )
        ]
        assert events[-1].status_update.status.state == TaskState.TASK_STATE_COMPLETED
        task = await client.get_task(GetTaskRequest(id=events[0].task.id))
        assert [part.text for part in task.artifacts[1].parts] == ["part 1", "part 2"]
        assert (await client.list_tasks(ListTasksRequest())).total_size == 1
        with pytest.raises(TaskNotFoundError):
            await client.get_task(GetTaskRequest(id="made-up"))


@pytest.mark.parametrize(
    ("headers", "content", "status", "name"),
    [
        ({}, "order a parcel", 401, "UNAUTHENTICATED"),
        ({"X-API-Key": "junk"}, "make the report", 401, "UNAUTHENTICATED"),
        (MEG, {"skill": "charge"}, 400, "INVALID_ARGUMENT"),
        (MEG | {"A2A-Version": "0.3"}, "make the report", 400, "FAILED_PRECONDITION"),
    ],
)
def test_http_json_has_errors_of_its_own(http, headers, content, status, name):
    reply = http.post("/message:send", json=wire.message("1.0", content)["params"], headers=headers)
    assert (reply.status_code, reply.json()["error"]["code"], reply.json()["error"]["status"]) == (
        status,
        status,
        name,
    )
    assert ("www-authenticate" in reply.headers, marks()) == (status == 401, [])


def test_a_card_is_cached_privately_and_by_caller(http):
    def card(**headers):
        return http.get("/.well-known/agent-card.json", headers=headers)

    mine = card(**MEG)
    known = {"If-None-Match": mine.headers["etag"]}
    assert (mine.headers["cache-control"], "Authorization" in mine.headers["vary"]) == (
        "private, max-age=60",
        True,
    )
    assert (card(**MEG | known).status_code, card(**MEG | known).content) == (304, b"")
    assert card(**as_("meg") | known).status_code == 200


@pytest.mark.anyio
@pytest.mark.parametrize("headers", [{}, {"A2A-Version": "1.0"} | MEG])
async def test_the_official_client_verifies_a_signed_card(serve, headers):
    http = serve(make_service(description='Faït "main" 🔧'), sign_cards=True)
    verify = create_signature_verifier(
        lambda kid, jku: jwt.PyJWKSet.from_dict(http.get(jku).json())[kid], ["ES256"]
    )
    async with httpx.AsyncClient(headers=headers) as own:
        card = await A2ACardResolver(own, http.url).get_agent_card(signature_verifier=verify)
    del card.skills[0]
    with pytest.raises(InvalidSignaturesError):
        verify(card)
    assert (
        serve(make_service()).get("/.well-known/jwks.json").text
        == http.get("/.well-known/jwks.json").text
    )


def test_a_fallback_gets_whole_messages_that_no_phrase_reads(start):
    service = Service("Chat", sign_in=TOKENS, entrances=[A2a(fallback="chat")])
    service.action(allow=anyone, read_only=True, name="ping", phrases=["are you there"])(
        lambda: "yes"
    )

    @service.action(allow=anyone)
    async def chat(message: Message, work: Work) -> Message | File:
        if message.text == "wait":
            message = await work.ask("Go on.", Message)
        return message.files[0] if message.files else Message(text=message.text[::-1])

    http = start(service)
    assert task_of(send(http, "1.0", "are you there"))["artifacts"][0]["parts"] == [{"text": "yes"}]
    assert send(http, "1.0", "ab" * 400).json()["result"]["message"]["parts"] == [
        {"text": "ba" * 400}
    ]
    body = wire.message("0.3", "", task_id=task_of(send(http, "0.3", "wait"))["id"])
    file = {"kind": "file", "file": {"bytes": "/+8=", "mimeType": "image/png", "name": "é.png"}}
    body["params"]["message"]["parts"] = [file]
    assert task_of(wire.a2a(http, "0.3", body))["artifacts"][0]["parts"] == [file]
