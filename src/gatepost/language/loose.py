"""Reading a sentence that has a phrase's main words in any order, or an action's keywords."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from gatepost.language import english
from gatepost.language.filling import Filling
from gatepost.language.phrases import Choice, Phrase, Phrasebook
from gatepost.language.sentence import Sentence
from gatepost.language.words import is_content, name_words, stem

Places = Mapping[str, int]  # where each of the speaker's own words stands


class Cover(NamedTuple):
    """How much of a phrase a sentence has."""

    lacking: int = 0
    found: tuple[int, ...] = ()  # places, in the phrase's order
    needed: tuple[int | None, ...] = ()  # those of them that are not optional; None if lacking

    @property
    def has_first_word(self) -> bool:
        return bool(self.needed) and self.needed[0] is not None


class Candidate(NamedTuple):
    book: Phrasebook
    filling: Filling
    needed: tuple[int, ...]  # the first is the verb of an order
    score: float
    by_keywords: bool = False


def places_in(sentence: Sentence, clause: int | None = None) -> Places:
    # A word that is not negated wins over one that is.
    own = [
        (i, w)
        for i, w in enumerate(sentence.words)
        if not (w.polite or w.quoted) and clause in (None, w.clause)
    ]
    return {
        word.key: index
        for index, word in sorted(own, key=lambda pair: (pair[1].negated, pair[0]), reverse=True)
    }


def by_phrases(
    sentence: Sentence, places: Places, book: Phrasebook, weights: Mapping[str, float]
) -> Candidate | None:
    phrases, named = [*book.phrases], tuple(name_words(book.action.name))
    # The action's name counts as a phrase if it is written as one word, as in "bookCar".
    if named[1:] and {*named} <= places.keys():
        phrases += [named] * (len({sentence.words[places[word]].start for word in named}) == 1)
    covers = [cover_of(phrase, places) for phrase in phrases]
    covers = [cover for cover in covers if cover.has_first_word and cover.lacking <= 1]
    if not covers:
        return None
    cover = max(covers, key=lambda c: (-c.lacking, weight_of({*c.found}, sentence, weights)))
    needed = tuple(index for index in cover.needed if index is not None)
    filling = Filling(sentence, book, needed)
    strange = len(filling.unexplained())
    evidence = len({*cover.found}) + filling.recognised
    doubtful = evidence < 2 or (cover.lacking and not book.action.read_only)
    if (strange and doubtful) or (cover.lacking and (strange or not filling.recognised)):
        return None
    if not cover.lacking:
        filling.guess_the_last()
    weight = weight_of({*cover.found}, sentence, weights)
    score = weight + filling.recognised + len(filling.spans) / 2 - filling.guessed / 2
    return Candidate(
        book, filling, needed, score - cover.lacking - (strange + len(filling.missing)) / 3
    )


def by_keywords(sentence: Sentence, places: Places, book: Phrasebook) -> Candidate | None:
    """For a read-only action: most of its name, or part of it and words of its description."""
    stems = {stem(key): index for key, index in places.items() if is_content(key)}
    named = {stem(word) for word in book.keywords}
    described = described_stems(book) - named
    hits = [stems[word] for word in sorted(named & stems.keys())]
    more = [stems[word] for word in sorted(described & stems.keys())]
    if not (hits or more[1:]) or (book.phrases and len(hits) < len(named)):
        return None
    filling = Filling(sentence, book, [*hits, *more])
    filling.guess_the_last()
    strange, evidence = len(filling.unexplained()), len(hits) + len(more) / 2 + filling.recognised
    partly = len(hits) < len(named) and evidence < 2
    if strange > evidence or (partly and (strange or (filling.guessed and not more))):
        return None
    return Candidate(
        book, filling, (*hits, *more), evidence - (strange + len(named) - len(hits)) / 3, True
    )


def described_stems(book: Phrasebook) -> set[str]:
    words = book.action.description.partition("\n")[0].lower().replace(",", " ").rstrip(".").split()
    return {stem(word) for word in words if is_content(word) and word not in english.LIGHT_VERBS}


def cover_of(phrase: Phrase, places: Places) -> Cover:
    lacking, found, needed = 0, tuple[int, ...](), tuple[int | None, ...]()
    for item in phrase:
        part = Cover()
        if isinstance(item, Choice):
            # Most options share no word with the sentence, and fare the same every time.
            touched = zip(item.options, item.words_of, strict=True)
            options = [
                cover_of(option, places)
                for option, words in touched
                if not words.isdisjoint(places)
            ]
            part = _untouched(item)
            if options:
                best = max(options, key=lambda option: (-option.lacking, len(option.found)))
                best = best if part.needed else best._replace(needed=())
                part = best if (-best.lacking, len(best.found)) > (-part.lacking, 0) else part
        elif isinstance(item, str) and _counts(item):
            place = places.get(item)
            part = Cover(1, (), (None,)) if place is None else Cover(0, (place,), (place,))
        lacking, found, needed = lacking + part.lacking, found + part.found, needed + part.needed
    return Cover(lacking, found, needed)


@lru_cache(maxsize=10_000)
def _untouched(choice: Choice) -> Cover:
    return min((cover_of(option, {}) for option in choice.options), key=lambda cover: cover.lacking)


def weights_of(books: Collection[Phrasebook]) -> dict[str, float]:
    """A word that many actions use says little about which is meant."""
    counts = Counter(word for book in books for word in book.words)
    return {word: n**-0.5 / (1 + (word in english.EMPTY_WORDS)) for word, n in counts.items()}


def weight_of(found: Iterable[int], sentence: Sentence, weights: Mapping[str, float]) -> float:
    return sum(weights.get(sentence.words[index].key, 1) for index in found)


@lru_cache(maxsize=10_000)
def _counts(word: str) -> bool:
    return is_content(word.removesuffix("'s")) or word in english.NEGATIONS
