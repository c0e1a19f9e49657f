"""gatepost users"""

import sys
from pathlib import Path

import click

from gatepost.cli.output import echo_listing, json_option
from gatepost.cli.store_options import data_option, open_store, roles_option
from gatepost.core.errors import GatepostError
from gatepost.identity.users import Users

stdin_option = click.option(
    "--password-stdin", is_flag=True, help="Read the password from standard input."
)


@click.group("users")
def command() -> None:
    """Manage the users who sign in with a password."""


@command.command()
@click.argument("name")
@roles_option
@stdin_option
@data_option
def add(name: str, roles: list[str], password_stdin: bool, data: Path | None) -> None:
    """Add a user."""
    with open_store(data) as store:
        Users(store).add(name, _password(password_stdin), roles)
    click.echo(f"Added {name} with {_in_words(roles)}.")


@command.command("list")
@json_option
@data_option
def list_users(as_json: bool, data: Path | None) -> None:
    """List the users."""
    with open_store(data) as store:
        echo_listing(Users(store).listed(), "There are no users.", as_json=as_json)


@command.command()
@click.argument("name")
@stdin_option
@data_option
def passwd(name: str, password_stdin: bool, data: Path | None) -> None:
    """Set a user's password."""
    with open_store(data) as store:
        Users(store).set_password(name, _password(password_stdin))
    click.echo(f"Changed the password of {name}.")


@command.command("roles")
@click.argument("name")
@roles_option
@click.option("--none", is_flag=True, help="Take all roles away.")
@data_option
def set_roles(name: str, roles: list[str], none: bool, data: Path | None) -> None:
    """Replace a user's roles. The user's keys keep their own."""
    if bool(roles) == none:
        raise click.UsageError("Give the new roles with --role, or take all away with --none.")
    with open_store(data) as store:
        Users(store).set_roles(name, roles)
    click.echo(f"{name} now has {_in_words(roles)}.")


@command.command()
@click.argument("name")
@data_option
def disable(name: str, data: Path | None) -> None:
    """Stop a user's password, and the keys of that name."""
    with open_store(data) as store:
        Users(store).disable(name)
    click.echo(f"Disabled {name}.")


@command.command()
@click.argument("name")
@data_option
def enable(name: str, data: Path | None) -> None:
    """Let a disabled user in again."""
    with open_store(data) as store:
        Users(store).enable(name)
    click.echo(f"Enabled {name}.")


def _password(from_stdin: bool) -> str:
    if not from_stdin:
        if not sys.stdin.isatty():
            raise GatepostError("There is no terminal to ask for a password. Use --password-stdin.")
        return str(click.prompt("Password", hide_input=True, confirmation_prompt=True))
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise GatepostError("The password is not UTF-8 text. Send it as UTF-8.") from None


def _in_words(roles: list[str]) -> str:
    return f"the role{'s' * (len(roles) > 1)} {', '.join(roles)}" if roles else "no role"
