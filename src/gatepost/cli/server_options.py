"""Options of the commands that serve."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from gatepost.cli.store_options import data_option

Command = TypeVar("Command", bound=Callable[..., Any])

_FILE = click.Path(path_type=Path, dir_okay=False)


def port_option(default: int = 7860) -> Callable[[Command], Command]:
    return click.option("--port", type=int, help=f"0 picks a free one.  [default: {default}]")


def server_options(port: int = 7860) -> Callable[[Command], Command]:
    options = [
        click.option("--host", help="The address to listen on.  [default: 127.0.0.1]"),
        port_option(port),
        click.option("--workers", type=int, help="How many processes serve.  [default: 1]"),
        click.option("--tls-cert", type=_FILE, help="Serve HTTPS with this PEM certificate chain."),
        click.option("--tls-key", type=_FILE, help="Its private key, if in a file of its own."),
        click.option("--public-url", help="The URL that clients use."),
        click.option("--trusted-proxies", help="Addresses whose X-Forwarded-For is believed."),
        click.option("--log-format", help="text or json.  [default: text]"),
        data_option,
    ]

    def add(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add
