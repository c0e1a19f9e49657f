"""gatepost demo"""

import os
import shlex
import shutil
import sys
from pathlib import Path

import click

from gatepost.cli import server
from gatepost.cli.server_options import port_option
from gatepost.cli.store_options import data_option
from gatepost.demo import USERS, make_service
from gatepost.settings.reading import load_settings


@click.command("demo")
@port_option()
@data_option
def command(port: int | None, data: Path | None) -> None:
    """Run the car-booking agent, on this machine only."""
    # Its passwords are public, so no setting may open it to the network. Its bookings are in
    # one process's memory.
    settings = load_settings(port=port, data=data, host="127.0.0.1", workers=1)
    server.run(make_service, settings, lambda _, __, url: _greeting(url, data))


def _greeting(url: str, data: Path | None) -> str:
    users = "\n".join(f"  {name} / {password}  (role {role})" for name, password, role in USERS)
    gatepost = _own_command()
    data_flag = f" --data {shlex.quote(str(data))}" if data else ""
    return f"""\
The car-booking agent is at {url}

Users:
{users}

Try, in another terminal:
  curl -u user:password {url}/.well-known/agent.json
  curl -u admin:admin {url}/api/actions/cancelCarBooking \\
       -H 'Content-Type: application/json' -d '{{"bookingId": "2234"}}'
  {gatepost} list {url} -u admin:admin
  {gatepost} ask {url} 'book a sedan from Toronto to Ottawa' -u user:password
  {gatepost} call {url} cancelCarBooking bookingId=2233 -u user:password   # denied
  {gatepost} audit list{data_flag}

The console is at {url}/console. Sign in as clerk and refund more than 500,
then as admin to approve that and find it in the audit log.

MCP clients connect to {url}/mcp. Ctrl+C stops the demo."""


def _own_command() -> str:
    """How to run gatepost from another terminal, where its environment may not be active."""
    script = Path(sys.executable).with_name("gatepost")
    if shutil.which("gatepost") or not script.exists():
        return "gatepost"
    inside = script.is_relative_to(Path.cwd())
    return shlex.quote(os.path.relpath(script) if inside else str(script))
