"""gatepost serve"""

import shlex
import sys
from functools import partial
from pathlib import Path

import click

from gatepost import A2a, Console, Mcp, Rest, Service
from gatepost.cli import server
from gatepost.cli.loading import load_service, split_target
from gatepost.cli.server_options import server_options
from gatepost.settings import Settings
from gatepost.settings.reading import load_settings


@click.command("serve")
@click.argument("app")
@click.option("--reload", is_flag=True, help="Restart when a Python file changes.")
@server_options()
def command(app: str, reload: bool, **flags: object) -> None:
    """Serve APP, which is module:name or file.py[:name]."""
    settings = load_settings(**flags)
    if reload:
        _serve_and_watch(app, flags)
        return
    server.run(partial(load_service, app), settings, greeting)


def greeting(service: Service, settings: Settings, url: str) -> str:
    count = sum(not action.signature.closed for action in service._actions.values())
    lines = [f"{service.name} is serving {count} action(s) at {url}"]
    for entrance in service._entrances:
        if isinstance(entrance, Mcp):
            lines.append(f"  MCP   {url}{entrance._paths[0]}")
        elif isinstance(entrance, A2a):
            lines.append(f"  A2A   {url}{entrance._card_folder}agent-card.json")
        elif isinstance(entrance, Rest):
            document = "/openapi.json" if entrance.routes is None else ""
            lines.append(f"  REST  {url}{entrance.path.rstrip('/')}{document}")
        elif isinstance(entrance, Console):
            lines.append(f"  Web   {url}{entrance.path}")
    return "\n".join([*lines, f"  Data  {settings.place}"])


def _serve_and_watch(app: str, flags: dict[str, object]) -> None:
    import watchfiles

    place = Path(split_target(app)[0])
    folders = {Path.cwd(), *([place.resolve().parent] if place.is_file() else [])}
    given = [
        f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value is not None
    ]
    # -B: a cached module is trusted if its source has the same size and second as before.
    words = [sys.executable, "-B", "-m", "gatepost", "serve", app, *given]
    watchfiles.run_process(
        *folders,
        target=shlex.join(words),
        target_type="command",
        watch_filter=watchfiles.PythonFilter(),
    )
