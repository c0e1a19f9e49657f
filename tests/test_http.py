"""What every entrance refuses alike, and what it believes of a request's headers."""

import socket
from urllib.parse import urlsplit

import httpx2
import pytest
from starlette.testclient import TestClient
from support import wire
from support.processes import in_process
from support.wire import ENTRANCES

from gatepost import Service, anyone

JSON = {"Content-Type": "application/json"}
POSTS = ["/", "/mcp", "/mcp/message?sessionId=x", "/api/actions/echo"]


@pytest.fixture
def runs():
    return []


@pytest.fixture
def service(runs):
    service = Service("Echo")

    @service.action(allow=anyone, phrases=["echo {value}"])
    async def echo(value: object = None) -> object:
        runs.append(value)
        return value

    return service


def nested(depth):
    return b'{"value":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize("path", POSTS)
@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        pytest.param(b"{" + b" " * 200_000 + b"}", 413, "limit of 200000 bytes", id="large"),
        pytest.param(nested(65), 400, "limit of 64", id="deep"),
        pytest.param(b"[" * 100_000, 400, "limit of 64", id="very deep"),
        (b'{"value": 1, "\\u0076alue": 2}', 400, "duplicate key"),
        pytest.param(b" [" + b"{}," * 60_000 + b"x", 400, "limit of 50", id="batch, unparsed"),
        (b'{"value": NaN}', 400, "line 1 column"),
        (b'{"value": 1e999}', 400, "limit of 1e308"),
        (b'{"value": 1e99999999999999999999}', 400, "limit of 308"),
        (b'{"value": "\\ud800"}', 400, "line 1 column"),
        (b'{"value": "\xe9"}', 400, "UTF-8"),
        (b"{'value': 1}", 400, "line 1 column"),
    ],
)
def test_a_bad_body_is_refused_with_the_cause(start, service, runs, path, body, status, words):
    response = start(service, max_body_bytes=200_000).post(path, content=body, headers=JSON)
    assert (response.status_code, runs) == (status, [])
    assert words in response.text
    if "/api/" not in path:
        unreadable = status == 400 and "batch" not in response.text
        assert response.json()["error"]["code"] == (-32700 if unreadable else -32600)


def test_a_body_at_the_limits_or_from_a_windows_editor_is_taken(start, service):
    http = start(service, max_body_bytes=1000)
    for body in (nested(64), b"{%b}" % (b" " * 998), b'\xef\xbb\xbf{\r\n"value": 1\r\n}\r\n'):
        headers = {"Content-Type": "Application/JSON; charset=UTF-8"}
        assert http.post("/api/actions/echo", content=body, headers=headers).status_code == 200


@pytest.mark.parametrize("path", POSTS)
def test_a_form_that_a_web_page_could_post_is_refused(start, service, path):
    response = start(service).post(path, content=b"{}", headers={"Content-Type": "text/plain"})
    assert response.status_code == 415
    assert "Content-Type: application/json" in response.text


@pytest.mark.parametrize(
    "rest",
    [
        pytest.param(b"Content-Length: 50000000\r\n\r\n", id="declared"),
        pytest.param(b"Transfer-Encoding: chunked\r\n\r\n7d0\r\n" + b"x" * 2000, id="chunked"),
    ],
)
def test_a_large_body_is_refused_before_it_has_all_arrived(serve, service, rest):
    port = urlsplit(serve(service, max_body_bytes=1000).url).port
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(b"POST /mcp HTTP/1.1\r\nHost: localhost\r\n" + rest)
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_other_origins_and_rebound_host_names_get_403(start, service, runs, entrance):
    http = start(service)
    for headers in [
        {"Origin": "https://evil.example"},
        {"Origin": "http://127.0.0.1:3000"},
        {"Origin": "null"},
        {"Host": "evil.example:7860"},
        {"Host": "evil.example:7860", "Origin": "http://evil.example:7860"},
        {"Host": "localhost.evil.example"},
        {"Host": "localhost:1@evil.example"},
    ]:
        assert wire.call(http, entrance, "echo", {}, headers).status_code == 403, headers
        assert http.get("/sse", headers=headers).status_code == 403
    assert runs == []
    for host in ("localhost:7860", "[::1]:7860"):
        own = {"Host": host, "Origin": f"http://{host}"}
        assert wire.call(http, entrance, "echo", {}, own).status_code == 200


def test_a_listed_origin_may_call_from_a_browser(start, service):
    http = start(service, allowed_origins="https://App.example/, http://localhost:6274")
    origin = {"Origin": "https://app.example"}
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    assert http.options("/mcp", headers=origin | asked).status_code == 200
    reply = wire.call(http, "rest", "echo", {}, origin)
    assert reply.headers["Access-Control-Allow-Origin"] == "https://app.example"
    assert wire.call(http, "rest", "echo", {}, {"Origin": "https://x.example"}).status_code == 403


def own_urls(http, headers):
    card = http.get("/.well-known/agent.json", headers=headers).json()
    return card["url"], http.get("/openapi.json", headers=headers).json()["servers"][0]["url"]


FORGED = {"Host": "evil.example", "X-Forwarded-Host": "evil.example", "X-Forwarded-Proto": "ftp"}


def test_a_forged_host_never_reaches_a_card(service, configure):
    with TestClient(service, base_url="http://192.0.2.1:7860") as http:
        assert own_urls(http, FORGED) == ("http://192.0.2.1:7860/", "http://192.0.2.1:7860")
    configure(public_url="https://agents.example/cars/")
    public = ("https://agents.example/cars/", "https://agents.example/cars")
    with TestClient(service, base_url="http://192.0.2.1:7860") as http:
        assert own_urls(http, FORGED) == public
    with TestClient(service, base_url="http://127.0.0.1:7860") as http:
        assert own_urls(http, {"Host": "agents.example"}) == public


@pytest.mark.parametrize(("trusted", "second"), [("", 429), ("127.0.0.1", 200)])
def test_x_forwarded_for_counts_only_from_a_trusted_proxy(configure, trusted, second):
    configure(rate_limit="1/minute", trusted_proxies=trusted)
    with in_process("demo") as demo:
        statuses = [
            httpx2.get(
                f"{demo.url}/api/actions", headers={"X-Forwarded-For": address}, timeout=30
            ).status_code
            for address in ("192.0.2.1", "192.0.2.2")
        ]
    assert statuses == [200, second]


def test_a_body_that_another_server_drops_is_not_taken_for_none(serve, service, runs):
    offer = {"Connection": "Upgrade", "Upgrade": "h2c"}
    reply = serve(service).post("/api/actions/echo", json={"value": 1}, headers=offer)
    assert (reply.status_code, runs) == (400, [])
