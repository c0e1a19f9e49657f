"""An action's arguments, from anywhere in a sentence."""

from collections.abc import Iterable
from typing import Any

from gatepost.language import dates
from gatepost.language.cues import by_cue, by_follower, value_from
from gatepost.language.labels import by_label
from gatepost.language.looks import by_look
from gatepost.language.phrases import Phrasebook
from gatepost.language.search import Search
from gatepost.language.sentence import Sentence
from gatepost.language.slots import Slot, has_digit


class Filling(Search):
    """The surest signs come first: labels, then the look of a value, then the word beside it."""

    def __init__(self, sentence: Sentence, book: Phrasebook, taken: Iterable[int] = ()) -> None:
        super().__init__(sentence, book, taken)
        self.guessed = 0
        for find in (by_label, by_look, by_cue, by_follower):
            for slot in book.slots:
                if slot not in self.spans and (span := find(self, slot)):
                    self.fill(slot, span)

    @property
    def missing(self) -> list[Slot]:
        return [slot for slot in self.book.slots if slot.required and slot not in self.spans]

    def arguments(self) -> dict[str, Any]:
        filled = [slot for slot in self.book.slots if slot in self.spans]
        return {slot.name: slot.value(self._text(slot)) for slot in filled}

    def unexplained(self) -> list[int]:
        return [
            at for at, word in enumerate(self.words) if self.is_unclaimed(at) and not word.quoted
        ]

    def guess_the_last(self) -> None:
        """If one slot is missing, give it the words that are left over, if they stand together."""
        missing, left = self.missing, self.unexplained()
        if len(missing) != 1 or not left or missing[0].kind not in ("text", "name", "listed"):
            return
        slot, start = missing[0], left[0]
        start -= slot.kind == "text" and self.key(start - 1) in ("a", "an")
        span = value_from(self, slot, start)
        if span and (left[-1] in span or slot.kind == "text"):
            self.fill(slot, span)
            self.guessed += 1

    def _text(self, slot: Slot) -> str:
        """As it was said, unless mending its spelling makes it a known value or a time."""
        span = self.spans[slot]
        said, mended = self.sentence.original(span), " ".join(map(self.key, span))
        if slot.kind == "pattern" and not slot.fits_pattern(said):
            return said.upper()
        helps = mended in slot.known or (slot.kind == "when" and dates.WHEN.fullmatch(mended))
        was_right = said.casefold().replace(",", " ,") == mended or said.casefold() in slot.known
        if not helps or was_right or has_digit(mended.split()[-1][1:]) or "days" in said:
            return said
        return mended
