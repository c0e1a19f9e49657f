"""How well a service's phrases read a file of requests. Nothing is run."""

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from gatepost.core.errors import GatepostError
from gatepost.core.gate import Proposal
from gatepost.core.validation import problems_in
from gatepost.language.choosing import Reading
from gatepost.language.router import MAX_CHARACTERS, Router


class Request(BaseModel):
    text: str
    action: str | None
    arguments: dict[str, Any] | None = Field(default_factory=dict)
    kind: str = ""


class Verdict(NamedTuple):
    line: int
    request: Request
    read: Proposal | None
    right: bool
    harmful: bool  # a wrong state change that would have run without a question
    seconds: float


def score(router: Router, path: Path) -> list[Verdict]:
    router.read("warm up", ())
    verdicts = []
    for line, request in _requests(path, router):
        began = time.perf_counter()
        reading = (
            router.read(request.text, router.books)
            if len(request.text) <= MAX_CHARACTERS
            else Reading()
        )
        seconds = time.perf_counter() - began
        read = reading.calls[0] if len(reading.calls) == 1 else None
        right = (read and read.action) == request.action
        right &= read is None or _plain(read.arguments) == _plain(request.arguments or {})
        runs = read is not None and read.certain and not router.books[read.action].action.read_only
        verdicts.append(Verdict(line, request, read, right, runs and not right, seconds))
    if not verdicts:
        raise GatepostError(f"{path} has no requests. {_FORM}")
    return verdicts


_FORM = 'Write one a line, as {"text": "…", "action": "name" or null, "arguments": {…}}.'


def _requests(path: Path, router: Router) -> Iterator[tuple[int, Request]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise GatepostError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise GatepostError(f"Cannot read {path}: {error.strerror}.") from None
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            request = Request.model_validate(json.loads(line))
        except ValidationError as error:
            field, why = problems_in(error)[0]
            raise GatepostError(f"{path}, line {number}: {field}: {why}. {_FORM}") from None
        except ValueError as error:
            raise GatepostError(f"{path}, line {number} is not JSON ({error}). {_FORM}") from None
        if request.action not in (None, *router.books):
            known = ", ".join(router.books)
            raise GatepostError(
                f"{path}, line {number}: no sentence reaches {request.action!r}. Use: {known}."
            )
        yield number, request


def _plain(arguments: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: " ".join(str(value).casefold().split())
        for name, value in arguments.items()
        if value is not None
    }
