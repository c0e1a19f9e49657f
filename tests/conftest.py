import json
import os
from contextlib import ExitStack
from datetime import UTC, datetime

import httpx2
import pytest
import time_machine
from click.testing import CliRunner
from hypothesis import HealthCheck, settings
from starlette.testclient import TestClient
from support.processes import in_thread
from support.servers import Postgres, Redis
from support.vault import ADMIN_KEY, Upstream, Vault

from gatepost.cli import main
from gatepost.vault import create_vault

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test has a working folder, store and config folder of its own."""
    for name in list(os.environ):
        if name.startswith("GATEPOST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def configure(monkeypatch):
    def configure(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"GATEPOST_{name.upper()}", str(value))

    return configure


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def database_url(postgres):
    with postgres.database() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres"])
def each_database(request, configure):
    if request.param == "postgres":
        configure(database_url=request.getfixturevalue("database_url"))


@pytest.fixture
def redis():
    with Redis() as server:
        yield server


@pytest.fixture
def start(stack, configure):
    """Start a service as an ASGI app, and return an HTTP client for it."""

    def start(service, **values):
        configure(**values)
        return stack.enter_context(TestClient(service, base_url="http://127.0.0.1:7860"))

    return start


@pytest.fixture
def serve(stack, configure):
    """The same on a real socket. The client's `url` is the service's."""

    def serve(service, port=0, **values):
        configure(**values)
        url = stack.enter_context(in_thread(service, port))
        http = stack.enter_context(httpx2.Client(base_url=url, timeout=30))
        http.url = url
        return http

    return serve


@pytest.fixture
def gatepost():
    """Run a command. It must exit with `code`, and never with a traceback."""

    def gatepost(*arguments, stdin=None, code=0):
        result = CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return gatepost


@pytest.fixture
def records(gatepost):
    return lambda *filters: json.loads(gatepost("audit", "list", "--json", *filters).stdout)


@pytest.fixture
def clock(stack):
    """The wall clock, to move on with `clock.shift(seconds)`."""
    return stack.enter_context(time_machine.travel(datetime(2027, 1, 4, 12, tzinfo=UTC)))


@pytest.fixture
def vault(serve):
    return Vault(serve(create_vault(admin_key=ADMIN_KEY)))


@pytest.fixture
def upstream(stack):
    upstream = Upstream()
    upstream.url = stack.enter_context(in_thread(upstream))
    return upstream
