"""gatepost who-can"""

from pathlib import Path

import click
from pydantic import ValidationError

from gatepost.assembly import at_home
from gatepost.cli.loading import load_service
from gatepost.cli.output import echo_json, echo_table, json_option
from gatepost.core.access_table import AccessTable
from gatepost.core.errors import GatepostError
from gatepost.core.json_text import printable
from gatepost.core.validation import problems_in
from gatepost.settings.reading import load_settings


@click.command("who-can")
@click.argument("app")
@json_option
@click.option(
    "--check",
    "file",
    type=click.Path(path_type=Path),
    help="Fail if access is wider than in this output of --json.",
)
def command(app: str, as_json: bool, file: Path | None) -> None:
    """Show who may call each of APP's actions."""
    issuer = load_settings().caller_is_issuer
    service = load_service(app)
    table = AccessTable.of(at_home(action, issuer) for action in service._actions.values())
    for group in service._live_groups:
        for warning in group._warnings:
            click.echo(printable(f"Warning: {warning}"), err=True)
    if as_json:
        echo_json(table.model_dump(exclude_none=True))
    elif file is None:
        echo_table(
            ["action", *table.columns(), "approval"],
            table.rows(),
            "There are no actions.",
            as_given=True,
        )
    if file is not None:
        if wider := "".join(f"\n- {line}" for line in table.widenings(_read(file))):
            raise GatepostError(
                f"Access has widened:{wider}\nIf that is meant, write {file} again with --json."
            )
        click.echo(f"Access is no wider than in {file}.", err=True)


def _read(file: Path) -> AccessTable:
    remedy = f"Write it, in UTF-8, with: gatepost who-can APP --json > {file}"
    try:
        return AccessTable.model_validate_json(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise GatepostError(f"Cannot read {file}: {error.strerror}. {remedy}") from None
    except UnicodeDecodeError:
        raise GatepostError(f"{file} is not UTF-8 text. {remedy}") from None
    except ValidationError as error:
        cause = ": ".join(filter(None, problems_in(error)[0]))
        raise GatepostError(f"{file} is not an access table ({cause}). {remedy}") from None
