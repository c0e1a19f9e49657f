"""Finding a value by its look: a listed word, a pattern, a number, a code or a time."""

from collections.abc import Iterator

from gatepost.language import english
from gatepost.language.search import Search
from gatepost.language.slots import Slot, has_digit

_BEFORE_NUMBERS = {"#", ":", ".", "=", "no", "is", "with", *english.FILLERS, *english.QUOTES}
_LISTING = {"and", "or", ",", "&", "plus", "through"}


def by_look(search: Search, slot: Slot) -> range | None:
    found = [span for span in _looking_like(search, slot) if search.used.isdisjoint(span)]
    if not found:
        return None
    found = [span for span in found if not _is_replaced(search, span)] or found
    cued = [span for span in found if _is_cued(search, slot, span[0])]
    alike = [s for s in search.book.slots if s.kind == slot.kind and s not in search.spans]
    could_be_anothers = not cued and slot.kind in ("number", "code")
    if could_be_anothers and any(_is_cued(search, other, found[0][0]) for other in alike):
        return None
    first = (cued or found)[0]
    if slot.kind != "when":
        search.several |= len(alike) == 1 and any(_adds_to(search, first, span) for span in found)
        search.recognised += slot.kind in ("listed", "pattern") or bool(cued)
    return first


def _looking_like(search: Search, slot: Slot) -> Iterator[range]:
    if slot.kind == "when":
        yield from search.times
        return
    index = 0
    while index < len(search.words):
        span = search.number_at(index) if slot.kind == "number" else _longest(search, slot, index)
        if span:
            yield span
        index += len(span) or 1


def _longest(search: Search, slot: Slot, start: int) -> range:
    for end in range(min(start + 3, len(search.words)), start, -1):
        if _looks_like(search, slot, range(start, end)):
            return range(start, end)
    return range(0)


def _looks_like(search: Search, slot: Slot, span: range) -> bool:
    first = search.words[span[0]]
    if first.polite or first.quoted:
        return False
    if slot.kind == "listed":
        return " ".join(map(search.key, span)) in slot.known
    if slot.kind == "pattern":
        text = search.sentence.original(span)
        return slot.fits_pattern(text) or (has_digit(text) and slot.fits_pattern(text.upper()))
    is_one_word = len(span) == 1 and span[0] not in search.in_times
    return slot.kind == "code" and is_one_word and has_digit(first.key)


def _is_cued(search: Search, slot: Slot, index: int) -> bool:
    if slot.kind == "number" and search.key(index + 1) in slot.followers:
        return True
    while (before := search.key(index - 1)) in _BEFORE_NUMBERS and before not in slot.cues:
        index -= 1
    return before in slot.cues or (slot.kind == "code" and before in search.book.words)


def _is_replaced(search: Search, span: range) -> bool:
    """As the first in "not a sedan, an SUV"."""
    words = search.words[max(0, span[0] - 3) : span[0]]
    before = [word.key for word in words if word.key not in english.ARTICLES]
    return before[-1:] == ["not"] or before[-2:] in (["instead", "of"], ["rather", "than"])


def _adds_to(search: Search, first: range, other: range) -> bool:
    """Whether `other` is a further value in a list, as in "101 and 102"."""
    said = search.sentence.original
    if other[0] <= first[0] or said(other).lower() == said(first).lower():
        return False
    between = {search.key(at) for at in range(first[-1] + 1, other[0])}
    if len(between) > 3:
        between = {search.key(other[0] - 1), search.key(other[0] - 2)} - {","}
    return bool(between & _LISTING)
