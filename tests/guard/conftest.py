import json
import sys
from pathlib import Path

import pytest
from support.processes import ROOT

from gatepost.guard import create_guard


@pytest.fixture
def command():
    return [sys.executable, str(ROOT / "tests/support/tool_server.py")]


@pytest.fixture
def guard(serve, command):
    """Serve a guard file, in which STDIO stands for the line that starts the tool server."""

    def guard(text):
        Path("guard.toml").write_text(text.replace("STDIO", f"command = {json.dumps(command)}"))
        return serve(create_guard("guard.toml"))

    return guard


@pytest.fixture
def key(gatepost):
    def key(name, *roles):
        created = gatepost("keys", "create", name, *(f"--role={role}" for role in roles))
        return {"Authorization": f"Bearer {created.stdout.strip()}"}

    return key
