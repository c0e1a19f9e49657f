"""Reading a sentence: by phrases, then by a model if there is one, then by keywords."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from gatepost.core.caller import Caller
from gatepost.core.outcomes import Invalid, Problem
from gatepost.language.choosing import Reading
from gatepost.language.router import MAX_CHARACTERS, Router

if TYPE_CHECKING:
    from gatepost.language.model import Model

MAX_MODEL_CHARACTERS = 4000


class Reader:
    def __init__(self, router: Router, model: "Model | None") -> None:
        self.router = router
        self._model = model

    async def read(
        self, caller: Caller, text: str, usable: Collection[str], only: str | None = None
    ) -> Reading:
        short = len(text) <= MAX_CHARACTERS
        reading = self.router.read(text, usable, only) if short else Reading()
        forbidden = any(call.action not in usable for call in reading.calls)
        settled = reading.by_phrase or reading.objection or forbidden
        if self._model and len(text) <= MAX_MODEL_CHARACTERS and not settled:
            books = self.router.ranked(text[:MAX_CHARACTERS], [only] if only else usable)
            if call := await self._model.read(caller, text, books):
                signature = self.router.books[call.action].action.signature
                _, problems = signature.check_some(call.arguments)
                if not problems:
                    return Reading((call,))
        if not short:
            raise Invalid(Problem("text", f"Longer than the limit of {MAX_CHARACTERS} characters"))
        return reading
