"""Options of the commands that work on the store, whether or not a server runs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path

import click
from sqlalchemy.exc import DBAPIError

from gatepost.core.clock import from_datetime
from gatepost.core.errors import GatepostError
from gatepost.core.outcomes import Unavailable
from gatepost.settings import Settings
from gatepost.settings.reading import load_settings
from gatepost.store import Store
from gatepost.store.database import cause_of
from gatepost.store.store import NoStore

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _split_roles(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return [name.strip() for text in given for name in text.split(",")]


data_option = click.option(
    "--data", type=click.Path(path_type=Path), help="The data folder.  [default: ./.gatepost]"
)
roles_option = click.option(
    "--role", "roles", multiple=True, callback=_split_roles, help="A role. Repeat it for more."
)


@contextmanager
def open_store(data: Path | None, *, must_exist: bool = False, remedy: str = "") -> Iterator[Store]:
    with opened(load_settings(data=data), must_exist=must_exist, remedy=remedy) as store:
        yield store


@contextmanager
def opened(settings: Settings, *, must_exist: bool, remedy: str = "") -> Iterator[Store]:
    try:
        store = Store(settings, create=not must_exist)
    except NoStore as error:
        raise GatepostError(f"{error} {remedy}".strip()) from None
    with store:
        if store.is_new:
            click.echo(f"Made a new store in {store.place}.", err=True)
        try:
            yield store
        except (DBAPIError, Unavailable) as error:
            raise GatepostError(
                f"The store in {store.place} failed: {cause_of(error)}. Mend that, and try again."
            ) from None


class Moment(click.ParamType[int]):
    """A span from now such as 90d, or an ISO 8601 time, local unless it has an offset."""

    name = "when"

    def __init__(self, *, direction: int) -> None:
        self._direction = direction

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            if match := re.fullmatch(r"([0-9]+) ?([smhdw])", value.strip()):
                span = timedelta(**{_UNITS[match[2]]: int(match[1])})
                return from_datetime(datetime.now().astimezone() + self._direction * span)
            return from_datetime(datetime.fromisoformat(value.strip()).astimezone())
        except (ValueError, OverflowError):
            self.fail(f"{value!r} is not a time. Write 30s, 15m, 12h, 90d or a date as 2027-01-31.")
