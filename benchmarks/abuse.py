"""Clients that misbehave, on raw sockets."""

import asyncio
import base64
import socket
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count

from contenders import mcp
from harness import NUMBER

_numbers = count(1)


def head(method, path, headers):
    lines = [f"{method} {path} HTTP/1.1", "Host: localhost", "Content-Type: application/json"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return ("\r\n".join(lines) + "\r\n\r\n").encode()


def somebody():
    return {"X-Anybody": f"caller{next(_numbers)}"}


@contextmanager
def crowd(port, clients):
    """Keep each client going, and yield a count of what they have come to."""
    seen, loop, stop = Counter(), asyncio.new_event_loop(), asyncio.Event()

    async def keep_going(client):
        while True:
            connection = socket.socket()
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.setblocking(False)
            with connection, suppress(ConnectionError, asyncio.IncompleteReadError):
                await loop.sock_connect(connection, ("127.0.0.1", port))
                reader, writer = await asyncio.open_connection(sock=connection.dup(), limit=4096)
                try:
                    await client(reader, writer, seen)
                finally:
                    writer.transport.abort()
            seen["dropped"] += 1
            await asyncio.sleep(1)

    async def run():
        tasks = [asyncio.create_task(keep_going(client)) for client in clients]
        await stop.wait()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    (thread := threading.Thread(target=loop.run_until_complete, args=(run(),))).start()
    try:
        yield seen
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        loop.close()


async def stream(reader, writer, seen):
    writer.write(head("GET", "/sse", somebody()))
    seen[f"stream {await _status(reader)}"] += 1
    while await reader.read(4096):
        pass


async def slow_reader(reader, writer, seen):
    """It asks for a list of 1,000 tools, and takes 1 KB of it a second."""
    listing = mcp(None)
    body = listing.text.replace(NUMBER, "1").encode()
    headers = listing.headers | somebody() | {"Content-Length": len(body)}
    writer.write(head("POST", listing.path, headers) + body)
    seen[f"slow reader {await _status(reader)}"] += 1
    while await reader.read(1024):  # noqa: ASYNC110
        await asyncio.sleep(1)


async def slow_head(reader, writer, seen):
    seen["slow sender"] += 1
    await _drip(writer, b"GET /healthz HTTP/1.1\r\nX: ")


async def slow_body(reader, writer, seen):
    """It sends nearly all of the largest body at once, and then dawdles."""
    seen["slow sender"] += 1
    await _drip(writer, head("POST", "/mcp", {"Content-Length": 1_000_000}) + b" " * 990_000)


async def guesser(reader, writer, seen):
    """Half aim at a real user, and half come from a new address each time."""
    while True:
        number = next(_numbers)
        name = "meg" if number % 2 else f"user{number}"
        basic = base64.b64encode(f"{name}:guess{number}".encode()).decode()
        place = number if number % 4 < 2 else 0
        address = f"10.{place >> 16 & 255}.{place >> 8 & 255}.{place & 255}"
        headers = {"Authorization": f"Basic {basic}", "X-Forwarded-For": address}
        writer.write(head("GET", "/api/actions", headers))
        seen[f"guess {await _status(reader)}"] += 1
        await reader.readuntil(b"}")


def status_and_seconds(port, sent):
    """The reply may come while the request is still being sent."""

    def send():
        with suppress(OSError):
            connection.sendall(sent)

    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        began = time.perf_counter()
        (sender := threading.Thread(target=send)).start()
        status, seconds = int(connection.recv(12)[9:]), time.perf_counter() - began
        sender.join()
    return status, seconds


async def _status(reader):
    return (await reader.readuntil(b"\r\n\r\n"))[9:12].decode()


async def _drip(writer, start):
    writer.write(start)
    while True:
        await writer.drain()
        await asyncio.sleep(2)
        writer.write(b" ")
