"""REST, its OpenAPI document, and a service mounted in another app."""

from datetime import datetime, time, timedelta

import httpx2
import jsonschema
import openapi_spec_validator
import pytest
from fastapi import FastAPI
from pydantic import AwareDatetime, BaseModel
from support import wire
from support.wire import ENTRANCES, TOKENS, as_

from gatepost import ActionError, Service, anyone, role


class Folder(BaseModel):
    inside: list["Folder"] = []


class Payslip(BaseModel):
    salary: int


@pytest.fixture
def service():
    service = Service("Office", sign_in=TOKENS)

    @service.action(allow=anyone, name="folders.copy")
    async def copy(folder: Folder) -> Folder:
        return folder

    @service.action(allow=role("HR"))
    async def payslip(number: int = 1) -> Payslip:
        if number == 0:
            raise ActionError("There is no payslip 0.")
        return Payslip(salary=100 // (number - 2) ** 2)

    return service


def test_each_caller_gets_a_valid_document_of_their_own_actions(start, service):
    http = start(service)
    public, full = (http.get("/openapi.json", headers=h) for h in ({}, as_("meg", "HR")))
    openapi_spec_validator.validate(public.json())
    openapi_spec_validator.validate(document := full.json())
    assert list(document["paths"]) == ["/api/actions/folders.copy", "/api/actions/payslip"]
    assert "payslip" not in public.text.lower()
    assert "salary" not in public.text

    responses = document["paths"]["/api/actions/folders.copy"]["post"]["responses"]
    schema = document | responses["200"]["content"]["application/json"]["schema"]
    folder = {"inside": [{"inside": [{"inside": []}]}]}
    jsonschema.validate(wire.call(http, "rest", "folders.copy", {"folder": folder}).json(), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"result": {"inside": [{"inside": [5]}]}}, schema)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "code"),
    [
        ("POST", "/api/actions/payslip", {"number": "x"}, 422, "invalid"),
        ("POST", "/api/actions/payslip", [1], 422, "invalid"),
        ("POST", "/api/actions/payslip", {"number": 0}, 422, "failed"),
        ("POST", "/api/actions/payslip", {"number": 2}, 500, "failed"),
        ("POST", "/api/actions/absent", {}, 404, "unknown"),
        ("GET", "/api/actions/payslip", None, 405, "wrong_method"),
        ("GET", "/api/tasks/x", None, 404, "task_not_found"),
        ("GET", "/elsewhere", None, 404, "no_route"),
    ],
)
def test_errors_are_problem_documents(start, service, method, path, body, status, code):
    response = start(service).request(method, path, json=body, headers=as_("meg", "HR"))
    assert response.headers["Content-Type"] == "application/problem+json"
    problem = response.json()
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code)
    assert problem["title"]
    assert problem["detail"]


def test_a_call_without_arguments_needs_no_body(start, service):
    response = start(service).post("/api/actions/payslip", headers=as_("meg", "HR"))
    assert response.json() == {"result": {"salary": 100}}


@pytest.mark.parametrize("with_lifespan", [True, False])
def test_a_service_works_under_a_prefix_in_a_fastapi_app(serve, service, with_lifespan):
    app = FastAPI(lifespan=service.lifespan if with_lifespan else None)
    app.get("/own")(lambda: "own route")
    app.mount("/v1/office", service)
    outer = serve(app)
    url = f"{outer.url}/v1/office/"
    assert outer.get("/own").json() == "own route"
    with httpx2.Client(base_url=url) as http:
        for entrance in ENTRANCES:
            assert "salary" in wire.call(http, entrance, "payslip", {}, as_("meg", "HR")).text
            assert wire.call(http, entrance, "payslip").status_code == 401
        assert http.get("/.well-known/agent-card.json").json()["url"] == url
        assert http.get("/openapi.json").json()["servers"] == [{"url": url[:-1]}]
        with http.stream("GET", "/sse") as stream:
            address = next(iter(httpx2.EventSource(stream))).data
        assert address.startswith("/v1/office/mcp/message?")


@pytest.mark.parametrize(
    ("kind", "sent", "promised"),
    [
        (timedelta, "PT1H0.5S", None),
        (time, "09:00:00", None),
        (datetime, "2031-03-03T09:00:00", None),
        (AwareDatetime, "2031-03-03T09:00:00Z", "date-time"),
    ],
)
def test_a_result_is_promised_a_format_only_if_every_value_has_it(start, kind, sent, promised):
    service = Service("Clock")

    @service.action(allow=anyone)
    def echo(value: kind) -> kind:
        return value

    http = start(service)
    assert http.post("/api/actions/echo", json={"value": sent}).json() == {"result": sent}
    [action] = http.get("/api/actions").json()["actions"]
    assert action["outputSchema"].get("format") == promised
    assert "format" in action["inputSchema"]["properties"]["value"]
