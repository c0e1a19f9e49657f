"""gatepost call"""

import sys

import click

from gatepost.cli.client_options import with_credentials
from gatepost.cli.output import echo_json, echo_result
from gatepost.cli.pairs import as_arguments, pairs_argument
from gatepost.cli.terminal import attended
from gatepost.client import CallError
from gatepost.core.json_text import printable


@click.command("call")
@click.argument("url")
@click.argument("action")
@pairs_argument
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, text too.")
@click.option("--wait", is_flag=True, help="Wait for an approval, as at a terminal.")
@with_credentials
def command(
    url: str,
    action: str,
    pairs: dict[str, str],
    as_json: bool,
    wait: bool,
    headers: dict[str, str],
) -> None:
    """Call ACTION at URL. Write a list or an object as JSON."""
    with attended(url, headers) as client:
        schemas = {info.name: info.input_schema for info in client.actions()} if pairs else {}
        arguments = as_arguments(pairs, schemas.get(action, {}))
        try:
            result = client.call(action, **arguments)
        except CallError as error:
            if error.code != "waiting" or error.task_id is None or not (wait or sys.stdin.isatty()):
                raise
            click.echo(f"{printable(str(error))} Ctrl+C withdraws it.", err=True)
            result = client.wait(error.task_id)
    (echo_json if as_json else echo_result)(result)
