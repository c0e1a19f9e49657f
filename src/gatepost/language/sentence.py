"""A sentence as words, with its politeness, quotations and clauses marked."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from gatepost.language import english
from gatepost.language.words import Vocabulary, fold, name_words

# What opens a value belongs to it: a sign, or the start of a path or of a file's name.
_LEAD = r"(?<!\S)(?:[-\u2212]?[$€£]?\.?(?=[0-9])|~?(?:\.{0,2}/){0,9}\.?)|[$€£]"
_TOKEN = re.compile(
    rf"(?:{_LEAD})?\w+(?:(?:[-./@'\u2019+]|/\.)\w+|(?<=[0-9])[:,][0-9]+)*|-?>|=>|\.+|[^\w\s]"
)
_ASIDE = re.compile(
    r"<!--.*?(?:-->|$)|\[[^]]*\]|`[^`]*`|\"[^\"]*\"|\u201c[^\u201d]*\u201d|(?<!\w)'[^']*'(?!\w)",
    re.S,
)
_JOINTS = {"and", "then", "also", "plus", "but", *".;?!,-(&\N{EM DASH}\N{EN DASH}"}
_ARROWS = {"->", "=>", "\N{RIGHTWARDS ARROW}"}
_SHORTHAND = {
    "u": "you",
    "ur": "your",
    "r": "are",
    "wanna": "want to",
    "whats": "what is",
    "bc": "because",
    "cuz": "because",
    "coz": "because",
    "tmrw": "tomorrow",
    "tmr": "tomorrow",
    "wat": "what",
}
_SHORTHAND |= {
    f"{word}'s": f"{word} is" for word in ("what", "it", "that", "where", "how", "who", "there")
}


@dataclass(slots=True)
class Word:
    text: str
    key: str  # in lower case, singular, and with a typing mistake mended
    start: int
    end: int
    clause: int = 0
    polite: bool = False
    quoted: bool = False  # may be a value, but never says which action is meant
    negated: bool = False

    @property
    def is_mark(self) -> bool:
        return not any(map(str.isalnum, self.key))


class Sentence:
    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self.text = text
        self.words = list(_words(text, vocabulary))
        self._joined = " ".join(word.key for word in self.words)
        self._starts = [0, *accumulate(len(word.key) + 1 for word in self.words)]
        for span in self.find(english.POLITENESS):
            for index in span:
                self.words[index].polite = True
        self._mark_clauses()
        self._read_wishes(vocabulary)

    def find(self, pattern: re.Pattern[str]) -> Iterator[range]:
        for match in pattern.finditer(self._joined):
            first, last = (
                bisect_right(self._starts, at) - 1 for at in (match.start(), match.end() - 1)
            )
            yield range(first, last + 1)

    def says(self, pattern: re.Pattern[str]) -> list[range]:
        """Where it matches in the speaker's own words, courtesies aside."""
        spans = [(span, self.words[span.start : span.stop]) for span in self.find(pattern)]
        return [span for span, words in spans if not any(w.polite or w.quoted for w in words)]

    def original(self, span: range) -> str:
        return self.text[self.words[span[0]].start : self.words[span[-1]].end]

    def _mark_clauses(self) -> None:
        clause, negated = 0, False
        for index, word in enumerate(self.words):
            if not (word.polite or word.quoted):
                if word.key in _JOINTS:
                    clause, negated = clause + 1, negated and word.key == "and"
                # "booking no 12" has a number, and no negation.
                numbers = word.key == "no" and any(
                    w.key[:1].isdigit() or w.key == "." for w in self.words[index + 1 : index + 2]
                )
                negated |= word.key in english.NEGATIONS and not numbers
            word.clause, word.negated = clause, negated

    def _read_wishes(self, vocabulary: Vocabulary) -> None:
        """To "mind cancelling it" and to "need it cancelled" are orders to cancel."""
        wished = {self.words[span[-1]].clause: span[-1] for span in self.find(english.WISH)}
        for index, word in enumerate(self.words):
            if not word.key.endswith(("ing", "ed")):
                continue
            before = self.words[index - 1] if index else None
            minds = (
                word.key.endswith("ing")
                and before
                and before.polite
                and before.key in ("mind", "with")
            )
            opener = self.words[wished.get(word.clause, index)]
            perfect = opener.key == "have" and not any(
                w.polite for w in self.words[: wished.get(word.clause)]
            )
            wants = (
                word.key.endswith("ed") and wished.get(word.clause, index) < index and not perfect
            )
            asks = (
                next(w.key for w in self.words if w.clause == word.clause) in english.QUESTION_WORDS
            )
            if minds or (wants and not asks):
                word.key = vocabulary.base(word.key) or word.key


def _words(text: str, vocabulary: Vocabulary) -> Iterator[Word]:
    asides = [m.span() for m in _ASIDE.finditer(text) if len(m[0].split()) > 2 or m[0][0] == "<"]
    names_stand_out = not (text.isupper() or text.istitle())
    for position, match in enumerate(_TOKEN.finditer(text)):
        said, (start, end) = match[0], match.span()
        quoted = any(low <= start < high for low, high in asides)
        key = "to" if said in _ARROWS and not quoted else fold(said) or said[0]
        compound = (
            said.isalpha()
            or "_" in said
            or (key.replace("-", "").isalpha() and key not in vocabulary.own)
        )
        parts = name_words(said) if compound and key not in vocabulary.own else []
        if not (
            parts[1:]
            and all(part in vocabulary.own or part in english.COMMON_WORDS for part in parts)
        ):
            parts = _SHORTHAND.get(key, key.removesuffix("'s") if key != "let's" else key).split()
        is_name = names_stand_out and position > 0 and said.istitle()
        for part in parts:
            yield Word(
                said,
                part if is_name and part[:-1] not in vocabulary.own else vocabulary.spelling(part),
                start,
                end,
                quoted=quoted,
            )
