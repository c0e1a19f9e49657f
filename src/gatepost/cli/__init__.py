"""The `gatepost` command."""

from importlib import import_module
from typing import Any

import click

from gatepost.core.errors import GatepostError
from gatepost.core.json_text import printable

_COMMANDS = (
    "demo",
    "serve",
    "guard",
    "vault",
    "check",
    "users",
    "keys",
    "audit",
    "store",
    "approvals",
    "who-can",
    "explain",
    "score",
    "list",
    "call",
    "ask",
    "bridge",
)


class _Commands(click.Group):
    """Imports only the command that is asked for, from the file of its name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(
            f"gatepost.cli.{cmd_name.replace('-', '_')}_command"
        ).command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GatepostError as error:
            raise click.ClickException(printable(str(error), keep="\n")) from None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if any("\ud800" <= character <= "\udfff" for character in "".join(args)):
            raise click.UsageError("An argument is not UTF-8. Check the terminal's encoding.")
        return super().parse_args(ctx, args)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gatepost")
def main() -> None:
    """Serve Python functions to agents over MCP, A2A and REST, behind one gate."""
