"""What went wrong with an upstream, in words for the operator."""

import httpx2
import jsonschema
from mcp import MCPError
from pydantic import ValidationError

from gatepost.client._wire import tls_remedy
from gatepost.core.errors import GatepostError
from gatepost.core.json_text import clip, printable
from gatepost.guard.address import Address
from gatepost.guard.remote import Oversized

MAX_FAULTS = 3
# The client passes these off as the upstream's own errors. They are its words for garbage.
_NOT_AN_ANSWER = (
    "Failed to parse ",
    "Unexpected content type",
    "SSE stream failed",
    "Server returned an error response",
    "server answered a request with 202",
    "Redirect to ",
)


def is_its_answer(error: Exception) -> bool:
    return isinstance(error, MCPError) and not str(error).startswith(_NOT_AN_ANSWER)


def cause_of(error: BaseException, address: Address) -> str:
    """Why it cannot be used."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, MCPError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, TimeoutError):
        text = "it does not answer"
    elif isinstance(error, OSError) and address.command:
        text = f"cannot run {address.command[0]!r}: {error.strerror}. Check its command"
    elif isinstance(error, httpx2.HTTPStatusError):
        text = f"it answered with HTTP {error.response.status_code}. Check its url and headers"
    elif isinstance(error, ValidationError):
        text = _faults(error)
    elif isinstance(error, MCPError | GatepostError | Oversized):
        text = str(error).partition("\n")[0]
    else:
        text = f"{error!r}. {tls_remedy(error)}".rstrip()
    return _shown(text, address)


def flaw_in_answer(error: BaseException, address: Address) -> str:
    """Where an answer is wrong, but no value, as that may be from the call or its result."""
    if isinstance(cause := error.__cause__, jsonschema.ValidationError):
        rule = {cause.validator: cause.validator_value}
        return _shown(f"{cause.json_path} does not meet its output schema's {rule}", address)
    if isinstance(error, ValidationError | MCPError) or str(error).endswith("structured content"):
        return cause_of(error, address)
    return type(error).__name__


def _faults(error: ValidationError) -> str:
    def in_words(place: tuple[int | str, ...], kind: str, message: str) -> str:
        # Of pydantic's messages, only this kind's quotes the value.
        return f"{'.'.join(map(str, place))}: {kind if kind == 'union_tag_invalid' else message}"

    faults = [in_words(each["loc"], each["type"], each["msg"]) for each in error.errors()]
    return "; ".join(faults[:MAX_FAULTS])


def _shown(text: str, address: Address) -> str:
    return printable(clip(address.scrubbed(text).rstrip("."), 400))
