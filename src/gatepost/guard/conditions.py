"""Rules on one argument. Each item of a list must meet them, and a missing argument does not."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gatepost.core.errors import DefinitionError
from gatepost.core.json_text import dumps
from gatepost.core.rules import Rule, check_argument


def path_under(argument: str, *folders: str | os.PathLike[str]) -> Rule:
    """The argument is an absolute path in one of the folders, once local links are followed."""
    roots = [Path(folder).expanduser().absolute() for folder in folders]
    if not roots:
        raise DefinitionError(f'Name a folder, as in path_under({argument!r}, "/srv/docs").')

    def is_inside(value: object) -> bool:
        # Servers differ on `..` after a link, on backslashes and on spaces at the ends.
        if not isinstance(value, str) or value != value.strip() or not value.isprintable():
            return False
        if ".." in re.split(r"[/\\]", value) or not os.path.isabs(value):
            return False
        real = Path(os.path.realpath(value))
        return any(real.is_relative_to(os.path.realpath(root)) for root in roots)

    # Worded to fit both a path and a list of them.
    return _each(argument, f"absolute and under {' or '.join(map(str, roots))}", is_inside)


def one_of(argument: str, allowed: Sequence[object]) -> Rule:
    texts = [dumps(value).decode() for value in allowed]  # as JSON, where 1 is not true
    return _each(argument, f"one of {', '.join(texts)}", lambda v: dumps(v).decode() in texts)


def matching(argument: str, pattern: re.Pattern[str]) -> Rule:
    return _each(
        argument,
        f"text that matches {pattern.pattern}",
        lambda value: isinstance(value, str) and bool(pattern.fullmatch(value)),
    )


def at_most(argument: str, bound: float) -> Rule:
    return _each(argument, f"at most {bound:.15g}", lambda v: _is_number(v) and v <= bound)


def at_least(argument: str, bound: float) -> Rule:
    return _each(argument, f"at least {bound:.15g}", lambda v: _is_number(v) and v >= bound)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _each(argument: str, what: str, holds: Callable[[Any], bool]) -> Rule:
    def all_hold(value: object) -> bool:
        # To some servers an empty list means everything.
        return all(map(holds, value if isinstance(value, list) and value else [value]))

    return check_argument(argument, what, all_hold)
