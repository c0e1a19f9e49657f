"""Where an upstream is, and the credentials that it gets. A caller's never travel there."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

from gatepost.client import AsyncVaultClient, CallError
from gatepost.core.errors import DefinitionError, GatepostError

MIN_HIDDEN_LENGTH = 6  # shorter values would blot out ordinary words
_REFERENCE = re.compile(r"\$\$\{|\$\{(vault:)?([^{}]*)\}")
_VAULT = ("GATEPOST_VAULT_APP_ID", "GATEPOST_VAULT_CLIENT_SECRET")


class Mistake(DefinitionError):
    def __init__(self, option: str, cause: str) -> None:
        super().__init__(f"{option}: {cause}")
        self.option, self.cause = option, cause


@dataclass(frozen=True)
class Address:
    command: Sequence[str] | None
    url: str | None = field(repr=False)
    transport: Literal["http", "sse"] | None
    env: Mapping[str, str] = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    cwd: str | os.PathLike[str] | None
    hidden: frozenset[str] = field(default=frozenset(), repr=False)

    def __post_init__(self) -> None:
        if (self.command is None) == (self.url is None):
            raise Mistake("command", "give either command or url.")
        if self.url is None:
            if isinstance(self.command, str) or not self.command or not self.command[0]:
                raise Mistake("command", 'write a list, as in ["python", "server.py"].')
            misplaced: dict[str, object] = {"headers": self.headers, "transport": self.transport}
        else:
            if not re.match(r"https?://[^/?#]|\$\{", self.url):
                raise Mistake("url", "write one such as https://tools.example.com/mcp.")
            misplaced = {"env": self.env, "cwd": self.cwd}
        for option in filter(misplaced.get, misplaced):
            raise Mistake(option, f"it has no use beside {'url' if self.url else 'command'}.")
        if self.transport not in (None, "http", "sse"):
            raise Mistake("transport", 'write "http" or "sse".')

    @property
    def is_sse(self) -> bool:
        usual = "sse" if urlsplit(self.url or "").path.rstrip("/").endswith("/sse") else "http"
        return (self.transport or usual) == "sse"

    @property
    def variables(self) -> list[str]:
        return [name for _, in_vault, name in self._references() if not in_vault]

    def require_variables(self) -> None:
        for option, in_vault, name in self._references():
            for variable in _VAULT if in_vault else [name]:
                if not os.environ.get(variable):
                    raise Mistake(option, f"it needs the variable {variable!r}. Set that.")

    def require_folder(self) -> None:
        if self.cwd and not os.path.isdir(self.cwd):
            raise Mistake("cwd", f"there is no folder {self.cwd}. Make it, or name another.")

    def require_program(self) -> None:
        """As the child would find it: from its own folder, and on its own PATH."""
        path = self.env.get("PATH", os.environ.get("PATH", os.defpath))
        if not self.command or "${vault:" in path:
            return
        program, cwd = self.command[0], self.cwd or "."
        if "PATH" in self.env:
            path = _REFERENCE.sub(lambda m: os.environ[m[2]].strip() if m[2] else "${", path)
        folders = os.pathsep.join(os.path.join(cwd, each) for each in path.split(os.pathsep))
        if os.path.dirname(program):
            if not shutil.which(place := os.path.join(cwd, program)):
                raise Mistake("command", f"{place} is missing or not executable. Check the path.")
        elif not shutil.which(program, path=folders):
            raise Mistake(
                "command", f"{program!r} is not on the PATH. Install it, or give its full path."
            )

    async def resolved(self) -> "Address":
        """With each `${NAME}` and `${vault:name}` as it is now."""
        self.require_variables()
        values = {
            (in_vault, name): await _from_vault(name) if in_vault else os.environ[name].strip()
            for _, in_vault, name in self._references()
        }

        def fill(text: str) -> str:
            return _REFERENCE.sub(
                lambda m: "${" if m[2] is None else values[bool(m[1]), m[2]], text
            )

        env, headers = ({k: fill(v) for k, v in each.items()} for each in (self.env, self.headers))
        url = self.url and fill(self.url)
        hidden = frozenset({*values.values(), *headers.values(), url or ""})
        return Address(self.command, url, self.transport, env, headers, self.cwd, hidden)

    def scrubbed(self, text: str) -> str:
        for value in sorted(self.hidden, key=len, reverse=True):
            text = text.replace(value, "[hidden]") if len(value) >= MIN_HIDDEN_LENGTH else text
        return text

    def _references(self) -> Iterator[tuple[str, bool, str]]:
        texts = {f"env.{name}": text for name, text in self.env.items()}
        texts |= {f"headers.{name}": text for name, text in self.headers.items()}
        for option, text in (texts | {"url": self.url or ""}).items():
            for match in _REFERENCE.finditer(text):
                if match[2] is not None:
                    yield option, bool(match[1]), match[2]


async def _from_vault(name: str) -> str:
    url = os.environ.get("GATEPOST_VAULT_URL") or "http://127.0.0.1:8080"
    app_id, client_secret = (os.environ[variable] for variable in _VAULT)
    try:
        async with AsyncVaultClient(url, app_id, client_secret, timeout_s=10) as vault:
            return (await vault.get(name)).value
    except CallError as error:
        raise GatepostError(f"the vault did not give the secret {name!r}: {error}") from None
