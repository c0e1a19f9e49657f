"""The floor: an ASGI app that adds two numbers, and checks nothing."""

import json


async def _add(scope, receive, send):
    if scope["type"] == "http":
        numbers = json.loads((await receive())["body"])
        body = b'{"result":%d}' % (numbers["a"] + numbers["b"])
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})


def app():
    return _add
