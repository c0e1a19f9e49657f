"""gatepost vault serve, and new-admin-key"""

from pathlib import Path

import click

from gatepost.audit.log import recorded
from gatepost.cli.server_options import server_options
from gatepost.cli.store_options import data_option, open_store
from gatepost.cli.vault_command.remote import PORT
from gatepost.identity.names import change
from gatepost.settings import Settings
from gatepost.settings.reading import load_settings
from gatepost.store.storage import Shelf, Transaction


@click.command()
@server_options(PORT)
def serve(**flags: object) -> None:
    """Run the vault: REST, MCP and A2A on one port."""
    from gatepost.cli import server  # the other commands have no use for the server's half
    from gatepost.vault import create_vault

    settings = load_settings(**flags)
    if "port" not in settings.model_fields_set:
        settings = settings.model_copy(update={"port": PORT})
    server.run(create_vault, settings, _greeting)


def _greeting(service: object, settings: Settings, url: str) -> str:
    return (
        f"The vault is at {url}\n"
        f"  Web   {url}/console, for stored users with the role OPERATOR\n"
        f"  Data  {settings.place}\n"
        "Add an application with: gatepost vault apps add NAME"
    )


@click.command("new-admin-key")
@data_option
def new_admin_key(data: Path | None) -> None:
    """Replace a lost or leaked admin key, on the store itself."""
    from gatepost.vault.credentials import replace_admin_key

    with (
        open_store(data, must_exist=True) as store,
        recorded(store, change("vault new-admin-key")) as connection,
    ):
        key = replace_admin_key(Transaction(Shelf(store, "vault"), connection))
    click.echo(key)
    click.echo(
        "The earlier key has ended. A vault that was started with GATEPOST_VAULT_ADMIN_KEY uses "
        "that one instead, until it is restarted without it.",
        err=True,
    )
