"""What one connection may hold in `gatepost serve`, and for how long."""

import socket
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import pytest
from support.processes import eventually, in_process

APP = """
from gatepost import Service, anyone

service = Service("Plain")

@service.action(allow=anyone, read_only=True)
async def pad(size: int = 1, text: str = "") -> str:
    return "x" * size
"""
GET = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"
POST = b"POST /api/actions/pad HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"


@pytest.fixture
def launch(stack):
    """The real command, with limits of time and number small enough for a test to reach."""

    def launch(patience_s=30, connections=10_000, unread=2**30):
        Path("app.py").write_text(APP)
        program = "from gatepost.cli import connection, main, server; "
        program += f"connection.PATIENCE_S = connection.KEEP_ALIVE_S = {patience_s}; "
        program += f"server.MAX_CONNECTIONS = {connections}; "
        program += f"connection.MAX_UNREAD_BYTES = {unread}; "
        command = [sys.executable, "-c", program + "main()"]
        server = stack.enter_context(in_process("serve", "app.py", command=command))

        def connect(sent=b""):
            address = ("127.0.0.1", urlsplit(server.url).port)
            client = stack.enter_context(socket.create_connection(address, timeout=30))
            with suppress(ConnectionError):
                client.sendall(sent)
            return client

        server.connect = connect
        return server

    return launch


def until_closed(client):
    received = bytearray()
    with suppress(ConnectionResetError):
        while piece := client.recv(1 << 20):
            received += piece
    return bytes(received)


def is_closed(client):
    """Without reading, which would count as progress."""
    try:
        client.send(b"\r\n")
    except ConnectionError:
        return True
    return False


def is_serving(server):
    reply = httpx2.post(f"{server.url}/api/actions/pad", timeout=30)
    return reply.json() == {"result": "x"} and "Traceback" not in server.log.read_text()


def test_a_head_and_a_queue_of_requests_are_bounded(launch):
    server, last = launch(), GET + b"Connection: close\r\n"
    within = until_closed(server.connect(last + b"X: " + b"x" * 60_000 + b"\r\n\r\n"))
    assert within.startswith(b"HTTP/1.1 200")
    assert b"limit of 65536 bytes" in until_closed(server.connect(GET + b"X: " + b"x" * 66_000))
    trailers = POST + b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\nX: " + b"x" * 200_000
    assert until_closed(server.connect(trailers)) == b""
    assert until_closed(server.connect((GET + b"\r\n") * 9 + last + b"\r\n")).count(b"200 OK") == 10
    assert until_closed(server.connect((GET + b"\r\n") * 5000)).count(b"200 OK") < 5000
    assert is_serving(server)


def test_those_who_keep_the_server_waiting_are_dropped(launch):
    server, large = launch(patience_s=1), b'{"size": 30000000}'
    not_reading = server.connect(POST + b"Content-Length: %d\r\n\r\n%b" % (len(large), large))
    silent, half_a_head = server.connect(), server.connect(GET)
    refused = server.connect(POST + b"Content-Length: 9999999\r\n\r\n")
    assert refused.recv(1000).startswith(b"HTTP/1.1 413")
    assert (until_closed(silent), until_closed(half_a_head)) == (b"", b"")
    assert until_closed(server.connect(GET + b"\r\n")).startswith(b"HTTP/1.1 200")
    eventually(lambda: is_closed(refused) and is_closed(not_reading))
    assert is_serving(server)


def test_unread_replies_share_a_bounded_room(launch):
    server, large = launch(patience_s=600, unread=1_000_000), b'{"size": 30000000}'
    asking = POST + b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(large), large)
    clients = [server.connect(asking), server.connect(asking)]
    [dropped] = eventually(lambda: [*filter(is_closed, clients)])
    clients.remove(dropped)
    assert not is_closed(clients[0])
    assert is_serving(server)


def test_past_the_limit_idle_connections_give_way_to_working_ones(launch):
    server = launch(connections=5)
    working = server.connect(POST + b"Connection: close\r\nContent-Length: 2\r\n\r\n{")
    assert is_serving(server)
    idle = [server.connect() for _ in range(10)]
    assert until_closed(idle[0]) == b""
    working.sendall(b"}")
    assert until_closed(working).endswith(b'{"result":"x"}')
    idle[-1].sendall(GET + b"\r\n")
    assert idle[-1].recv(1000).startswith(b"HTTP/1.1 200")


def test_unfinished_bodies_share_a_bounded_room_and_small_ones_still_get_in(launch, configure):
    configure(max_body_bytes=40_000)
    server, start = launch(), POST + b"Content-Length: 40000\r\n\r\n" + b" " * 39_000
    holders = [server.connect(start) for _ in range(66)]

    def refusal():
        holders.append(late := server.connect(start))
        late.settimeout(0.2)
        with suppress(TimeoutError):
            return late.recv(1000)

    assert b"limit of 2560000 bytes in unfinished bodies" in eventually(refusal)
    assert is_serving(server)
    for holder in holders:
        holder.close()
    eventually(lambda: refusal() is None)


def test_a_stream_with_a_request_queued_behind_it_ends_with_its_connection(launch, configure):
    configure(max_streams=1)
    server, stream = launch(), GET.replace(b"/healthz", b"/sse") + b"\r\n"
    with server.connect(stream + GET + b"\r\n") as first:
        assert first.recv(12) == b"HTTP/1.1 200"
    eventually(lambda: server.connect(stream).recv(12) == b"HTTP/1.1 200", 10)
    assert is_serving(server)


def test_a_trailer_is_not_taken_for_a_header(launch):
    head = POST + b"Connection: close\r\nTransfer-Encoding: chunked\r\n"
    server, body, wrong_key = launch(), b"\r\n2\r\n{}\r\n0\r\n", b"X-API-Key: wrong\r\n"
    assert b" 401 " in until_closed(server.connect(head + wrong_key + body + b"\r\n"))
    assert b" 200 " in until_closed(server.connect(head + body + wrong_key + b"\r\n"))


@pytest.mark.parametrize(
    "rest",
    [
        b'Content-Length: 10\r\n\r\n{"size":3}',
        b'Transfer-Encoding: chunked\r\n\r\na\r\n{"size":3}\r\n0\r\n\r\n',
    ],
)
def test_an_offer_to_upgrade_is_passed_over_and_the_body_is_read(launch, rest):
    """Java's HttpClient and `curl --http2` make this offer on plain HTTP."""
    server, offer = launch(), b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
    last = POST + offer + b"Connection: close\r\n" + rest
    replies = until_closed(server.connect(POST + offer + rest + last))
    assert replies.count(b'{"result":"xxx"}') == 2
    tunnel = b"CONNECT /healthz HTTP/1.1\r\nHost: localhost\r\n" + offer + b"\r\n"
    assert until_closed(server.connect(tunnel)).startswith(b"HTTP/1.1 400")
    assert is_serving(server)
