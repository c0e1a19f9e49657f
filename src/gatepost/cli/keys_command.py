"""gatepost keys"""

from pathlib import Path

import click

from gatepost.cli.output import echo_listing, json_option
from gatepost.cli.store_options import Moment, data_option, open_store, roles_option
from gatepost.core.clock import now, to_iso
from gatepost.identity.keys import Keys


@click.group("keys")
def command() -> None:
    """Manage API keys."""


@command.command()
@click.argument("name")
@roles_option
@click.option("--expires", type=Moment(direction=1), help="As 90d, 12h or 2027-01-31.")
@data_option
def create(name: str, roles: list[str], expires: int | None, data: Path | None) -> None:
    """Make a key and print it, once. Its holder is the caller NAME."""
    if expires is not None and expires <= now():
        raise click.BadParameter("that time has passed. Give a later one.", param_hint="--expires")
    with open_store(data) as store:
        click.echo(Keys(store).create(name, roles, expires))
    lifetime = "never expires" if expires is None else f"expires at {to_iso(expires)}"
    click.echo(f"Keep this key now: only its hash is stored. It {lifetime}.", err=True)


@command.command("list")
@json_option
@data_option
def list_keys(as_json: bool, data: Path | None) -> None:
    """List the keys, without their secrets."""
    with open_store(data) as store:
        echo_listing(Keys(store).listed(), "There are no keys.", as_json=as_json)


@command.command()
@click.argument("name")
@click.option("--id", "key_id", help="Only the key with this id, from `keys list`.")
@data_option
def revoke(name: str, key_id: str | None, data: Path | None) -> None:
    """Revoke the keys of NAME."""
    with open_store(data) as store:
        count = Keys(store).revoke(name, key_id)
    click.echo(f"Revoked {count} key{'s' * (count > 1)} of {name}.")
