"""Matching a whole sentence against a phrase, word for word."""

from typing import NamedTuple

from gatepost.language.phrases import Choice, Phrase
from gatepost.language.slots import Slot
from gatepost.language.words import fold

MAX_SLOT_WORDS = 12


class Fit(NamedTuple):
    loose_slots: int
    fixed_words: int
    filled: tuple[tuple[Slot, str], ...]

    @property
    def rank(self) -> tuple[bool, int, int]:
        return (not self.loose_slots, self.fixed_words, -self.loose_slots)


class Whole:
    """Only the best way to reach each word is kept, so there is no backtracking to blow up."""

    def __init__(self, text: str) -> None:
        self._words = text.strip().rstrip(".!? ").split()
        self._folded = [fold(word) for word in self._words]
        self._exact: dict[tuple[Slot, int, int], bool] = {}

    def fit(self, phrase: Phrase) -> Fit | None:
        return self._advance(phrase, {0: Fit(0, 0, ())}).get(len(self._words))

    def _advance(self, phrase: Phrase, reached: dict[int, Fit]) -> dict[int, Fit]:
        for item in phrase:
            if not reached:
                break
            if isinstance(item, str):
                steps = [
                    (at + 1, fit._replace(fixed_words=fit.fixed_words + 1))
                    for at, fit in reached.items()
                    if self._folded[at : at + 1] == [item]
                ]
            elif isinstance(item, Choice):
                steps = [
                    step
                    for option in item.options
                    for step in self._advance(option, reached).items()
                ]
            else:
                steps = [
                    (end, self._filling(fit, item, start, end))
                    for start, fit in reached.items()
                    for end in range(start + 1, min(start + MAX_SLOT_WORDS, len(self._words)) + 1)
                ]
            reached = {}
            for at, fit in steps:
                if at not in reached or fit.rank > reached[at].rank:
                    reached[at] = fit
        return reached

    def _filling(self, fit: Fit, slot: Slot, start: int, end: int) -> Fit:
        text = " ".join(self._words[start:end]).rstrip(",")
        if (key := (slot, start, end)) not in self._exact:
            self._exact[key] = slot.is_exact(text)
        return Fit(
            fit.loose_slots + (not self._exact[key]), fit.fixed_words, (*fit.filled, (slot, text))
        )
