"""The vault over MCP and A2A."""

import json
import subprocess
import uuid

import httpx
import pytest
from a2a.client import ClientConfig, create_client
from a2a.types import SendMessageRequest
from google.protobuf.json_format import MessageToDict, ParseDict
from mcp import Client
from mcp.client.sse import sse_client
from support import wire
from support.conformity import conforms
from support.processes import need
from support.store import sql
from support.vault import ADMIN, ADMIN_KEY, App, Vault, data_of

from gatepost.vault import create_vault

TOOLS = {"listAllowedApps", "registerNewApp", "removeApp", "checkSecretHealth", "rotateSecret"}
V1 = {"A2A-Version": "1.0"}


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_mcp_client_does_the_whole_life_cycle_over_sse(vault, mode):
    async with Client(sse_client(f"{vault.http.url}/sse", headers=ADMIN), mode=mode) as client:

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            assert not result.is_error, result
            return json.loads(result.content[0].text)

        assert {tool.name for tool in (await client.list_tools()).tools} == {*TOOLS, "getSecret"}
        token = (await call("registerNewApp", appId="pay", description="Pay"))["registrationToken"]
        assert token not in str(await call("listAllowedApps"))
        app = App(vault, "pay", vault.register("pay", token).json())
        value = (await call("getSecret", appId="pay"))["secretValue"]
        assert value == app.value()
        assert (await call("checkSecretHealth", appId="pay"))["status"] == "ACTIVE"
        rotated = await call("rotateSecret", appId="pay")
        assert (app.value() != value, app.value() in str(rotated)) == (True, False)
        assert (await call("removeApp", appId="pay"))["status"] == "REVOKED"
        assert await call("listAllowedApps") == []
        assert (await client.call_tool("getSecret", {"appId": "pay"})).is_error


@pytest.mark.anyio
async def test_the_a2a_client_does_the_whole_life_cycle(vault):
    async def call(path, headers, skill, **arguments):
        async with httpx.AsyncClient(headers=headers) as http:
            client = await create_client(vault.http.url + path, ClientConfig(httpx_client=http))
            parts = [{"data": {"skill": skill, **arguments}}]
            message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": parts}
            request = ParseDict({"message": message}, SendMessageRequest())
            [reply] = [reply async for reply in client.send_message(request)]
            return MessageToDict(reply.message.parts[0].data)

    token = (await call("/api/admin", ADMIN, "registerNewApp", appId="pay"))["registrationToken"]
    app = App(vault, "pay", vault.register("pay", token).json())
    assert await call("/api/admin", ADMIN, "listAllowedApps") == vault.admin("GET").json()
    assert await call("", app.headers, "getSecret", appId="pay") == app.get().json()
    assert (await call("", app.headers, "rotateSecret", appId="pay", expectedVersion=1))[
        "version"
    ] == 2
    await call("/api/admin", ADMIN, "removeApp", appId="pay")
    assert app.get().status_code == 401
    assert sql("SELECT * FROM tasks") == []


def test_send_message_works_with_curl_and_a_repeated_id_is_a_new_call(vault):
    app = vault.enrol("payment-service")
    body = (
        '{"jsonrpc":"2.0","id":1,"method":"SendMessage","params":{"message":{"messageId":"msg-1",'
        '"role":"ROLE_USER","parts":[{"data":{"skill":"getSecret","appId":"payment-service"}}]}}}'
    )
    headers = V1 | app.headers | {"Content-Type": "application/json"}
    curl = [need("curl"), "-s", f"{vault.http.url}/api/client/a2a"]
    curl += [f"-H{name}: {value}" for name, value in headers.items()]
    for _ in range(2):
        subprocess.check_output([*curl, "-d", body.replace("getSecret", "rotateSecret")])
    result = json.loads(subprocess.check_output([*curl, "-d", body]))["result"]
    assert conforms(result, "a2a-1.0", "SendMessageResponse")
    assert result["message"]["parts"] == [{"data": app.get().json() | {"version": 3}}]


@pytest.mark.parametrize(
    ("path", "headers", "skills"),
    [
        ("", {}, {"getSecret", "rotateSecret"}),
        ("/api/admin", ADMIN, {"registerNewApp", "listAllowedApps", "removeApp"}),
        ("/api/broker", {}, {"listConnections", "useConnection"}),
    ],
)
def test_each_card_lists_its_own_skills_and_promises_no_more(vault, path, headers, skills):
    card = vault.http.get(f"{path}/.well-known/agent-card.json", headers=headers).json()
    assert conforms(card, "a2a-1.0", "AgentCard")
    assert {skill["id"] for skill in card["skills"]} == skills
    assert not any(card["capabilities"].values())
    url = f"{vault.http.url}{path or '/api/client'}/a2a"
    interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    assert card["supportedInterfaces"] == [interface]


def test_the_agents_are_kept_apart(vault):
    app = vault.enrol()
    for headers in ({}, app.headers):
        assert (
            vault.http.get("/api/admin/.well-known/agent-card.json", headers=headers).status_code
            == 401
        )
        refused = vault.skill("admin", "listAllowedApps", headers)
        assert (refused.status_code, refused.json()["id"]) == (401, 7)
    for headers in ({}, ADMIN):
        assert vault.skill("client", "getSecret", headers, appId="pay").status_code == 401
    for agent, headers, skill in [
        ("client", app.headers, "removeApp"),
        ("admin", ADMIN, "getSecret"),
    ]:
        real, made_up = (vault.skill(agent, name, headers, appId="pay") for name in (skill, "zzz"))
        assert real.text == made_up.text.replace("zzz", skill)
    assert data_of(vault.skill("client", "getSecret", app.headers, appId="pay"))["version"] == 1


@pytest.mark.parametrize(
    ("body", "headers", "code"),
    [
        (wire.rpc("SendStreamingMessage"), V1, -32004),
        (wire.rpc("SubscribeToTask", {"id": "x"}), V1, -32004),
        (wire.rpc("GetExtendedAgentCard"), V1, -32004),
        (wire.rpc("CreateTaskPushNotificationConfig"), V1, -32003),
        (wire.rpc("GetTask", {"id": "x"}), V1, -32001),
        (wire.rpc("CancelTask", {"id": "x"}), V1, -32001),
        (wire.message("1.0", {"skill": "getSecret", "appId": "pay"}, task_id="x"), V1, -32001),
        (wire.message("1.0", "rotate the secret of pay"), V1, -32005),
        (wire.message("1.0", {"appId": "pay"}), V1, -32602),
        (wire.message("1.0", {"skill": "getSecret"}), V1, -32602),
        (wire.message("1.0", {"skill": "getSecret", "appId": "pay", "name": "x"}), V1, -31404),
        (wire.message("0.3", {"skill": "getSecret", "appId": "pay"}), {}, -32009),
        (wire.message("1.0", {"skill": "getSecret", "appId": "pay"}), {}, -32009),
        (wire.message("0.3", {"skill": "getSecret", "appId": "pay"}), V1, -32601),
    ],
)
def test_what_an_agent_lacks_gets_the_specifications_error(vault, body, headers, code):
    reply = vault.http.post("/api/client/a2a", json=body, headers=vault.enrol().headers | headers)
    assert (reply.status_code, reply.json()["error"]["code"]) == (200, code)


def test_every_mcp_request_needs_the_admin_key(vault):
    for headers in ({}, vault.enrol().headers, {"X-ADMIN-KEY": "wrong"}):
        assert vault.http.get("/sse", headers=headers).status_code == 401
        for path in ("/mcp", "/mcp/message?sessionId=x"):
            for method in ("initialize", "ping", "tools/list"):
                assert wire.mcp(vault.http, method, headers=headers, path=path).status_code == 401


def test_mcp_can_be_switched_off(start, configure):
    configure(vault_mcp="off", vault_admin_key=ADMIN_KEY)
    http = start(create_vault())
    for method, path in [
        ("GET", "/sse"),
        ("POST", "/mcp"),
        ("POST", "/mcp/message"),
        ("POST", "/"),
    ]:
        assert http.request(method, path, headers=ADMIN).status_code == 404
    assert Vault(http).enrol().get().status_code == 200


def test_mcp_can_be_kept_from_revealing(start, configure):
    configure(vault_mcp="no-reveal", vault_admin_key=ADMIN_KEY)
    app = Vault(http := start(create_vault())).enrol()
    assert set(wire.listed(http, "mcp 2025-11-25", ADMIN)) == TOOLS
    refused = wire.call_tool(http, "getSecret", {"appId": "pay"}, headers=ADMIN)
    assert refused.json()["error"]["code"] == -32602
    assert app.get().status_code == 200
