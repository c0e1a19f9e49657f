"""The state of a search for one action's arguments in one sentence."""

from collections.abc import Iterable
from functools import cached_property

from gatepost.language import dates, english
from gatepost.language.numbers import end_of_number
from gatepost.language.phrases import Phrasebook
from gatepost.language.sentence import Sentence
from gatepost.language.slots import Slot
from gatepost.language.words import is_content


class Search:
    """Words are named by their place in the sentence, and values by a range of places."""

    def __init__(self, sentence: Sentence, book: Phrasebook, taken: Iterable[int]) -> None:
        self.sentence, self.words, self.book = sentence, sentence.words, book
        self.spans: dict[Slot, range] = {}
        self.used = {*taken}
        self.labels: set[int] = set()
        self.recognised = 0  # values that show by themselves what the sentence is about
        self.several = False  # two values for one slot, as in "101 and 102"
        self.times = [span for span in sentence.find(dates.WHEN) if not self.words[span[0]].polite]
        self.in_times = {index for span in self.times for index in span}

    def fill(self, slot: Slot, span: range) -> None:
        self.spans[slot] = span
        self.used.update(span)

    def key(self, index: int) -> str:
        return self.words[index].key if 0 <= index < len(self.words) else ""

    def says_more(self, index: int) -> bool:
        """Whether the word has a meaning that the action's own words do not account for."""
        key = self.key(index)
        return is_content(key) and key not in self.book.words and key not in english.EMPTY_WORDS

    def is_unclaimed(self, index: int) -> bool:
        claimed = self.words[index].polite or index in self.used or index in self.in_times
        return not claimed and self.says_more(index)

    def number_at(self, start: int) -> range:
        return range(start, end_of_number(self._countable, start))

    @cached_property
    def _countable(self) -> list[str]:
        return [
            "" if word.polite or word.quoted or index in self.in_times else word.text.lower()
            for index, word in enumerate(self.words)
        ]
