"""gatepost vault apps"""

from typing import Any

import click

from gatepost.cli.output import echo_json, echo_table, json_option
from gatepost.cli.vault_command.remote import administer, listed, url_option


@click.group()
def apps() -> None:
    """Manage applications and their policies."""


@apps.command()
@click.argument("app")
@click.option("--description")
@url_option
def add(app: str, description: str | None, url: str) -> None:
    """Add APP, and print its one-time registration token."""
    _echo_invitation(administer(url, "POST", appId=app, description=description))


@apps.command("list")
@json_option
@url_option
def list_apps(as_json: bool, url: str) -> None:
    """List the applications."""
    found = administer(url, "GET")
    if as_json:
        return echo_json(found)
    rows = [
        [app[key] for key in ("appId", "status", "registeredAt", "description")] for app in found
    ]
    return echo_table(["app", "status", "added", "description"], rows, "There are no applications.")


@apps.command()
@click.argument("app")
@url_option
def show(app: str, url: str) -> None:
    """Show APP's policy, connections and the names of its secrets."""
    echo_json(administer(url, "GET", app))


@apps.command()
@click.argument("app")
@url_option
def suspend(app: str, url: str) -> None:
    """Refuse all that APP asks, until it is resumed."""
    click.echo(f"{app} is {administer(url, 'POST', app, 'suspend')['status']}.")


@apps.command()
@click.argument("app")
@url_option
def resume(app: str, url: str) -> None:
    """End APP's suspension."""
    click.echo(f"{app} is {administer(url, 'POST', app, 'resume')['status']}.")


@apps.command("new-credentials")
@click.argument("app")
@url_option
def new_credentials(app: str, url: str) -> None:
    """End APP's credentials and tokens, and print a new registration token."""
    _echo_invitation(administer(url, "POST", app, "credentials"))


@apps.command()
@click.argument("app")
@click.confirmation_option(prompt="Its secrets will be gone for good. Remove it?")
@url_option
def remove(app: str, url: str) -> None:
    """Remove APP, with its tokens and secrets."""
    administer(url, "DELETE", app)
    click.echo(f"Removed {app}.")


@apps.command()
@click.argument("app")
@click.option("--operations", multiple=True, callback=listed, help="Of read,rotate,verify,use.")
@click.option("--networks", multiple=True, callback=listed, help="Such as 10.0.0.0/8.")
@click.option("--hours", multiple=True, help="Such as 'Mon-Fri 09:00-17:00 Europe/London'.")
@click.option("--rate-limit", "rateLimit", help="Such as 60/minute.")
@click.option("--reset", is_flag=True, help="Lift the restrictions that are not given.")
@url_option
def policy(app: str, reset: bool, url: str, **flags: object) -> None:
    """Change the parts of APP's policy that are given, and show it."""
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    current = {} if reset else administer(url, "GET", app)["policy"]
    if given or reset:
        current = administer(url, "PUT", app, "policy", **current | given)
    echo_json(current)


def _echo_invitation(reply: dict[str, Any]) -> None:
    click.echo(reply["registrationToken"])
    click.echo(
        f"Within {reply['expiresIn']} seconds, and once, the application can use this token in: "
        f"gatepost vault register {reply['appId']} TOKEN",
        err=True,
    )
