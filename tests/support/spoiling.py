"""Spoiling a valid request.

A request is a tree, so that one kind of change serves its path, query, headers, form and JSON.
In it, bytes are sent as they are, a tuple is a prefix and text to put in base64, and ~name~ stands
for something that is made just before the request, such as the id of a waiting task.
"""

import base64
import json
import re

from hypothesis import strategies as st

ODD_TEXTS = [
    *("", " ", "\x00", "\ud800", "\udfff\ud800", "\r\n", "\x1b[2J\x7f\x85", "\ufeff\u202e\u2028"),
    *("é\u0301ßİ\ufb03", "👩\u200d👧\U0010ffff", "²", "٣", "½", "x" * 5000, "9" * 5000, "9" * 20),
    *("-1", "0", "1e400", "1e-9999999", "1e" + "9" * 20, "NaN", "sNaN", "-Infinity", "null", "[]"),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "9999-12-31", "P999999999D"),
    *(
        "%",
        "%00",
        "%ff",
        "../..",
        "/",
        ".",
        ":",
        "[",
        "\\",
        "'\"",
        "{0}{{7*7}}%s",
        "=?base64?/w==?=",
    ),
]
ODD_VALUES = [
    *(None, True, 0, -1, 1.5, 2**31, 2**63, -(2**63) - 1, 10**400, 1e308, "text"),
    *([], {}, [None], [[]], [{}], {"": None}, {"\x00": {"\x00": "\x00"}}, {"arg0": []}),
    *(b"1e400", b"1e-9999999", b"1e" + b"9" * 20, b"9" * 5000, b"-0.0", b"NaN", b'"\xff\xc0"'),
    *(b"[" * 55 + b"]" * 55, b"[" * 5000, b'{"a":1,"a":2}'),
]
MISSING = object()
_HEADERS = [
    *("Accept", "Authorization", "Content-Type", "Content-Encoding", "Cookie", "Host", "Origin"),
    *("A2A-Version", "A2A-Extensions", "Idempotency-Key", "If-None-Match", "Last-Event-ID"),
    *("MCP-Protocol-Version", "Mcp-Method", "Mcp-Name", "Mcp-Session-Id", "traceparent"),
    *("X-API-Key", "X-ADMIN-KEY", "X-AGENT-TOKEN", "X-Forwarded-For"),
]
_MEMBERS = ["_meta", "arguments", "id", "name", "metadata", "provideAllValuesInPlainEnglish"]
_PIECE = re.compile(r"~\w+~|\w+")


def request(line, body=MISSING, **parts):
    """`parts` are `headers`, `query` and `form`."""
    method, path = line.split(" ")
    whole = {"method": method, "path": path[1:].split("/"), "query": {}, "headers": {}} | parts
    return whole if body is MISSING else whole | {"json": body}


def positions(node, at=()):
    if isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            # The frame stays, so that there is always an HTTP request to send.
            if at or key == "json":
                yield (*at, key), child
            yield from positions(child, (*at, key))


def put(node, at, value):
    key, *rest = at
    copy = dict(node) if isinstance(node, dict) else list(node)
    if rest or value is not MISSING:
        copy[key] = put(node[key], rest, value) if rest else value
    else:
        del copy[key]
    return type(node)(copy)


def spoilings(old):
    """What may stand in for a value. Text is also spoilt in part, to get past a first check."""
    found = [MISSING, *ODD_VALUES, *ODD_TEXTS]
    if isinstance(old, str) and (pieces := [*_PIECE.finditer(old)]):
        found += [old + odd for odd in ODD_TEXTS]
        for n, odd in enumerate(ODD_TEXTS * (len(pieces) > 1)):
            piece = pieces[n % len(pieces)]
            found.append(old[: piece.start()] + odd + old[piece.end() :])
    return found


_texts = st.sampled_from(ODD_TEXTS) | st.text(st.characters(exclude_categories=()), max_size=20)
_values = st.recursive(
    st.sampled_from(ODD_VALUES) | _texts | st.integers() | st.floats() | st.binary(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_texts, inner, max_size=3),
    max_leaves=4,
)


@st.composite
def spoilt(draw, valid):
    def one_of(choices):
        return choices[draw(st.integers(0, len(choices) - 1))]

    sent = valid
    for _ in range(draw(st.integers(1, 3))):
        found = [*positions(sent)] or [(("json",), None)]
        at, old = one_of(found)
        how = one_of(["odd", "odd", "any", "text", "member", "moved", "header", "bytes", "method"])
        if how == "odd":
            sent = put(sent | {at[0]: sent.get(at[0])}, at, one_of(spoilings(old)))
        elif how == "text" and isinstance(old, str):
            cut = draw(st.integers(0, len(old)))
            sent = put(sent, at, old[:cut] + draw(_texts) + old[cut:])
        elif how == "member":
            at, old = one_of(
                [(("query",), sent["query"]), *(f for f in found if type(f[1]) is dict)]
            )
            sent = put(sent, at, old | {draw(st.sampled_from(_MEMBERS) | _texts): draw(_values)})
        elif how == "moved":
            sent = put(sent, at, one_of(found)[1])
        elif how == "header":
            sent = put(sent, ("headers", one_of(_HEADERS)), draw(_texts | st.binary(max_size=20)))
        elif how == "bytes":
            body = as_json(sent.get("json"))
            start, length = draw(st.integers(0, len(body))), draw(st.integers(0, 9))
            sent = sent | {
                "json": body[:start] + draw(st.binary(max_size=9)) + body[start + length :]
            }
        elif how == "method":
            sent = sent | {"method": one_of(["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"])}
        else:
            sent = put(sent, at, draw(_values))
    return sent


def as_plain(node, fill=bytes):
    if isinstance(node, tuple):
        parts = [as_plain(part, fill) for part in node]
        return b"".join([*parts[:-1], *map(base64.b64encode, parts[-1:])])
    return fill(node.encode(errors="surrogatepass") if isinstance(node, str) else as_json(node))


def as_json(node):
    if isinstance(node, dict):
        return b"{%b}" % b",".join(
            as_json(key) + b":" + as_json(item) for key, item in node.items()
        )
    if isinstance(node, list):
        return b"[%b]" % b",".join(map(as_json, node))
    if isinstance(node, tuple):
        return as_json(as_plain(node).decode(errors="replace"))
    return node if isinstance(node, bytes) else json.dumps(node).encode()
