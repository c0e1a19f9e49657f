"""gatepost vault"""

import click

from gatepost.cli import store_command
from gatepost.cli.vault_command import apps, as_app, connections, secrets, serving


@click.group("vault")
def command() -> None:
    """Run, administer and use the secrets vault.

    Administration needs GATEPOST_VAULT_ADMIN_KEY. An application needs GATEPOST_VAULT_APP_ID and
    GATEPOST_VAULT_CLIENT_SECRET.
    """


for _member in (
    serving.serve,
    serving.new_admin_key,
    apps.apps,
    secrets.secrets,
    connections.connections,
    as_app.register,
    as_app.get,
    as_app.token,
    as_app.run,
    store_command.back_up,
    store_command.restore,
    store_command.rotate_key,
):
    command.add_command(_member)
