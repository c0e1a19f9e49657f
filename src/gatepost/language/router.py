"""From a sentence to a proposed call, with no model and in bounded time."""

from collections import defaultdict
from collections.abc import Collection, Container, Mapping
from functools import cached_property

from gatepost.language import dates, loose, objections
from gatepost.language.choosing import Reading, as_proposal, best_exact, best_loose
from gatepost.language.filling import Filling
from gatepost.language.loose import Candidate
from gatepost.language.phrases import Phrasebook
from gatepost.language.sentence import Sentence
from gatepost.language.whole import Fit, Whole
from gatepost.language.words import Vocabulary, is_content, stem

MAX_CHARACTERS = 500
MAX_CANDIDATES = 12  # of the actions that share a word with the sentence


class Router:
    def __init__(self, books: Mapping[str, Phrasebook | None]) -> None:
        self.books = {name: book for name, book in books.items() if book}

    def examples(self, action: str) -> list[str]:
        return self.books[action].examples if action in self.books else []

    def sentence(self, text: str) -> Sentence:
        return Sentence(text, self._vocabulary)

    def read(self, text: str, usable: Container[str], only: str | None = None) -> Reading:
        """Actions outside `usable` are read too, so that a forbidden order is refused as such."""
        sentence = self.sentence(text)
        books = [self.books[only]] if only else self._likely(sentence, usable)
        whole = Whole(text)
        fits = [
            (fit, book) for book in books for phrase in book.phrases if (fit := whole.fit(phrase))
        ]
        fits.sort(
            key=lambda pair: (pair[0].rank[:2], pair[1].action.name in usable, pair[0].rank),
            reverse=True,
        )
        if fits and not fits[0][0].loose_slots:
            return best_exact(fits, sentence, usable)

        places = loose.places_in(sentence)
        found = [
            c for book in books if (c := loose.by_phrases(sentence, places, book, self._weights))
        ]
        if fits and not any(c.book is fits[0][1] and not c.filling.missing for c in found):
            reading = _as_fitted(*fits[0], sentence, places)
            return reading or best_loose(found, sentence, usable, self._weights)
        found = found or [
            candidate
            for book in books
            if book.action.read_only and (candidate := loose.by_keywords(sentence, places, book))
        ]
        return best_loose(found, sentence, usable, self._weights)

    def ranked(self, text: str, names: Collection[str]) -> list[Phrasebook]:
        """The named actions that sentences may reach, the likeliest first."""
        likely = [book.action.name for book in self._likely(self.sentence(text), names)]
        return [
            self.books[n]
            for n in dict.fromkeys([*likely, *names])
            if n in names and n in self.books
        ]

    def _likely(self, sentence: Sentence, usable: Container[str]) -> list[Phrasebook]:
        shares: defaultdict[str, float] = defaultdict(float)
        for key in {stem(word.key) for word in sentence.words}:
            for name in (names := self._by_stem.get(key, ())):
                shares[name] += 1 / len(names)
        ranked = sorted(shares, key=lambda name: (-shares[name], name not in usable, name))
        return [self.books[name] for name in ranked[:MAX_CANDIDATES]]

    # These are built at the first sentence, as most services never get one.

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        slots = [slot for book in self.books.values() for slot in book.slots]
        values = [
            word for slot in slots for value in (*slot.known, *slot.label) for word in value.split()
        ]
        return Vocabulary(
            [*(w for book in self.books.values() for w in book.words), *values, *dates.VOCABULARY]
        )

    @cached_property
    def _weights(self) -> dict[str, float]:
        return loose.weights_of(self.books.values())

    @cached_property
    def _by_stem(self) -> Mapping[str, Collection[str]]:
        index: defaultdict[str, set[str]] = defaultdict(set)
        for name, book in self.books.items():
            described = loose.described_stems(book) if book.action.read_only else ()
            for key in (*(stem(word.removesuffix("'s")) for word in book.words), *described):
                index[key].add(name)
        return index


def _as_fitted(
    fit: Fit, book: Phrasebook, sentence: Sentence, places: loose.Places
) -> Reading | None:
    """The phrase fits word for word, but a slot holds something unusual: None if it is no value."""
    covers = [c for phrase in book.phrases if not (c := loose.cover_of(phrase, places)).lacking]
    needed = tuple(i for cover in covers[:1] for i in cover.needed if i is not None) or (0,)
    candidate = Candidate(book, Filling(sentence, book, needed), needed, 0)
    if objection := objections.objection_to(candidate, sentence):
        return Reading(objection=objection)
    for slot, text in fit.filled:
        if slot.kind in ("name", "text") or slot.is_exact(text):
            continue
        too_long = slot.kind in ("code", "number") and " " in text
        if too_long or not all(map(is_content, text.lower().split())):
            return None
    return Reading((as_proposal(fit, book),), by_phrase=True)
