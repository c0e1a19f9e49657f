"""A call's arguments on the command line, each as name=value."""

from collections.abc import Mapping
from typing import Any

import click

from gatepost.core.schemas import Schema, typed


def _split(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for pair in given:
        name, equals, text = pair.partition("=")
        if not equals or name in pairs:
            raise click.UsageError(
                f"Cannot use {name!r}. Write each argument once, as name=value, and put quotes "
                "around a value with spaces."
            )
        pairs[name] = text
    return pairs


pairs_argument = click.argument("pairs", nargs=-1, metavar="[NAME=VALUE]...", callback=_split)


def as_arguments(pairs: Mapping[str, str], schema: Schema) -> dict[str, Any]:
    fields = schema.get("properties", {})
    return {name: typed(text, fields.get(name, {})) for name, text in pairs.items()}
