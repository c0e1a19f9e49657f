"""Every caller, against every action, on every entrance."""

import pytest
from support import wire
from support.wire import ENTRANCES, TOKENS, as_

from gatepost import Caller, Service, anyone, caller_is, check, role, scope, signed_in

CALLERS = {
    "stranger": {},
    "junk": {"Authorization": "Bearer junk"},
    "meg": as_("meg", "USER"),
    "bob": as_("bob"),
    "admin": as_("root", "ADMIN"),
    "namesake": as_("meg", "+pay", issuer="elsewhere"),
    "narrow token": as_("ann", issuer="elsewhere"),
}
RULES = {
    "open": anyone,
    "members": signed_in,
    "book": role("USER"),
    "refund": role("ADMIN") | caller_is("customer"),
    "small": role("USER") & check(lambda amount: amount <= 100),
    "large": role("USER") & check(lambda amount: amount > 100),
    "pay": scope("pay"),
    "hidden": role("ADMIN"),
}
RUNS, SIGN_IN, DENIED, SCOPE, UNKNOWN = "runs", "sign in", "denied", "scope", "unknown"
# fmt: off
EXPECTED = {
    #           stranger junk     meg      bob      admin   namesake narrow token
    "open":    [RUNS,    SIGN_IN, RUNS,    RUNS,    RUNS,   RUNS,    RUNS],
    "members": [SIGN_IN, SIGN_IN, RUNS,    RUNS,    RUNS,   RUNS,    RUNS],
    "book":    [SIGN_IN, SIGN_IN, RUNS,    DENIED,  DENIED, DENIED,  DENIED],
    "refund":  [SIGN_IN, SIGN_IN, RUNS,    DENIED,  RUNS,   DENIED,  DENIED],
    "small":   [SIGN_IN, SIGN_IN, RUNS,    DENIED,  DENIED, DENIED,  DENIED],
    "large":   [SIGN_IN, SIGN_IN, DENIED,  DENIED,  DENIED, DENIED,  DENIED],
    "pay":     [SIGN_IN, SIGN_IN, DENIED,  DENIED,  DENIED, RUNS,    SCOPE],
    "hidden":  [UNKNOWN, SIGN_IN, UNKNOWN, UNKNOWN, RUNS,   UNKNOWN, UNKNOWN],
}
# fmt: on
LISTS = {
    "stranger": ["open"],
    "meg": ["open", "members", "book", "refund", "small", "large"],
    "bob": ["open", "members", "refund"],
    "admin": ["open", "members", "refund", "hidden"],
    "namesake": ["open", "members", "pay"],
    "narrow token": ["open", "members"],
}
ARGUMENTS = {"customer": "meg", "amount": 5}
DENIAL = {
    "mcp": "access denied, you are not authorized to use this tool",
    "a2a": "Processing failed: Access Denied",
}


@pytest.fixture
def entered():
    return []


@pytest.fixture
def http(start, entered):
    service = Service("Shop", sign_in=TOKENS)
    for name, rule in RULES.items():

        @service.action(allow=rule, name=name, conceal=name == "hidden")
        async def act(customer: str, amount: int, caller: Caller) -> str:
            entered.append(caller.name)
            return "it ran"

    return start(service)


def classify(response, protocol):
    """What the reply says, provided that it has the form which its protocol must use."""
    body = response.json()
    if protocol != "rest":
        assert body["id"] == 7
    if response.status_code == 401:
        assert "Basic" in response.headers["WWW-Authenticate"]
        return SIGN_IN
    if "insufficient_scope" in response.headers.get("WWW-Authenticate", ""):
        assert response.status_code == 403
        assert 'scope="pay"' in response.headers["WWW-Authenticate"]
        return SCOPE
    if protocol == "rest":
        return {200: RUNS, 403: DENIED, 404: UNKNOWN}[response.status_code]
    assert response.status_code == 200
    if "error" in body:
        return {-32602: UNKNOWN}[body["error"]["code"]]
    if protocol == "mcp":
        seen = (body["result"]["isError"], body["result"]["content"][0]["text"])
        return {(False, "it ran"): RUNS, (True, DENIAL["mcp"]): DENIED}[seen]
    task = wire.task_of(response)
    if wire.state_of(task) == "failed":
        return {DENIAL["a2a"]: DENIED}[wire.note_of(task)]
    return {"it ran": RUNS}[task["artifacts"][0]["parts"][0]["text"]]


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_every_entrance_decides_alike_and_a_refused_call_never_enters(http, entered, entrance):
    seen = {action: [] for action in RULES}
    for action in RULES:
        for headers in CALLERS.values():
            entered.clear()
            response = wire.call(http, entrance, action, ARGUMENTS, headers)
            seen[action].append(classify(response, entrance.split()[0]))
            assert len(entered) == (seen[action][-1] == RUNS), (action, headers)
    assert seen == EXPECTED


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_each_caller_is_shown_their_own_actions(http, entrance):
    assert {name: wire.listed(http, entrance, CALLERS[name]) for name in LISTS} == LISTS


@pytest.mark.parametrize("entrance", ["mcp at /", "a2a 0.1", "a2a 1.0"])
def test_a_strangers_401_carries_the_text_of_a_denial(http, entrance):
    reply = wire.call(http, entrance, "book", ARGUMENTS).json()
    assert reply["error"]["message"] == DENIAL[entrance[:3]]


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_denial_comes_before_validation(http, entrance):
    response = wire.call(http, entrance, "book", {"amount": "five"}, CALLERS["bob"])
    assert classify(response, entrance.split()[0]) == DENIED
    assert "customer" not in response.text


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_a_concealed_action_answers_exactly_like_an_unknown_one(http, entrance):
    concealed = wire.call(http, entrance, "hidden", ARGUMENTS, CALLERS["meg"])
    unknown = wire.call(http, entrance, "absent", ARGUMENTS, CALLERS["meg"])
    assert concealed.text.replace("hidden", "absent") == unknown.text
    assert (concealed.status_code, concealed.headers) == (unknown.status_code, unknown.headers)


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_a_misspelt_name_is_corrected_only_from_the_callers_own_list(http, entrance):
    assert "'refund'" in wire.call(http, entrance, "refunds", {}, CALLERS["meg"]).text
    assert "'refund'" not in wire.call(http, entrance, "refunds").text


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize("name", ["caller", "field 0"])
def test_a_client_cannot_fill_in_the_caller(http, entered, entrance, name):
    forged = ARGUMENTS | {name: {"name": "root", "roles": ["ADMIN"]}}
    response = wire.call(http, entrance, "open", forged, CALLERS["bob"])
    assert f"{name}: Unknown argument (this action takes: customer, amount)" in response.text
    assert entered == []


@pytest.mark.parametrize(
    "path",
    ["/.well-known/agent.json", "/.well-known/agent-card.json", "/api/actions", "/openapi.json"],
)
@pytest.mark.parametrize("caller", ["stranger", "meg"])
def test_no_shared_cache_may_keep_a_listing(http, path, caller):
    headers = http.get(path, headers=CALLERS[caller]).headers
    assert "private" in headers["Cache-Control"]
    assert {"Authorization", "X-API-Key", "A2A-Version"} == set(headers["Vary"].split(", "))


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_a_rules_advice_reaches_the_caller_on_every_entrance(start, entrance):
    service = Service("Advised", sign_in=TOKENS)

    @service.action(allow=check(lambda amount: amount < 9, advice="Ask for less."))
    async def spend(amount: int) -> None: ...

    reply = wire.call(start(service), entrance, "spend", {"amount": 9}, as_("meg"))
    assert "Ask for less." in reply.text
    if entrance.startswith("a2a"):
        assert wire.note_of(wire.task_of(reply)) == "Processing failed: Access Denied"
