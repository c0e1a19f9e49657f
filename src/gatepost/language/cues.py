"""Finding a name or free text by the word that a phrase has beside its slot, and where it ends."""

from gatepost.language import english
from gatepost.language.search import Search
from gatepost.language.slots import Slot
from gatepost.language.words import is_content

_INSIDE_NAMES = {"of", "the", "upon"}
_WEAK_CUES = {"for", "of", "with"}


def by_cue(search: Search, slot: Slot) -> range | None:
    """As in "from Leeds"."""
    # An optional time must look like one, or "on my account" would be a date.
    if not (slot.kind in ("name", "text") or (slot.kind == "when" and slot.required)):
        return None
    for index in _places_of_cues(search, slot):
        start = index + 1
        while (key := search.key(start)) in slot.cues or key == ":":
            if slot.kind == "text" and is_content(key):
                break
            start += 1
        is_verb = search.key(index) == "to" and key in english.LIGHT_VERBS | search.book.words
        if not (is_verb and slot.kind == "name") and (span := value_from(search, slot, start)):
            return span
    return None


def by_follower(search: Search, slot: Slot) -> range | None:
    """As in "Leeds to York", where only the word after it marks a name."""
    ends = [s[0] - 1 for s in search.spans.values() if search.key(s[0] - 1) in slot.followers]
    if slot.kind != "name" or not ends:
        return None
    start = ends[0]
    while start > 0 and search.is_unclaimed(start - 1):
        start -= 1
    return range(start, ends[0])


def value_from(search: Search, slot: Slot, start: int) -> range | None:
    if search.key(start) in english.QUOTES:
        later = range(start + 2, len(search.words))
        closing = [index for index in later if search.key(index) in english.QUOTES]
        return range(start + 1, closing[0]) if closing else None
    start += slot.kind == "listed" and search.key(start) in english.ARTICLES
    unfilled = [s for s in search.book.slots if s is not slot and s not in search.spans]
    their_cues = {cue for other in unfilled for cue in other.cues}
    end = start
    while end < len(search.words) and _goes_on(search, slot, start, end, their_cues):
        end += 1
    while end > start and not is_content(search.key(end - 1)):
        end -= 1
    return range(start, end) if any(map(search.says_more, range(start, end))) else None


def _places_of_cues(search: Search, slot: Slot) -> list[int]:
    """The likeliest first: those after the value of the slot before, and the more telling words."""
    earlier = search.book.slots[: search.book.slots.index(slot)]
    ends = [search.spans[s][-1] for s in earlier if s in search.spans and s.kind == slot.kind]
    places = [
        index
        for index, word in enumerate(search.words)
        if word.key in slot.cues and not (word.polite or word.quoted)
    ]
    return sorted(places, key=lambda at: (at < max(ends, default=0), search.key(at) in _WEAK_CUES))


def _goes_on(search: Search, slot: Slot, start: int, index: int, other_cues: set[str]) -> bool:
    word, is_first = search.words[index], index == start
    after_short_word = not is_first and len(search.key(index - 1)) < 3
    abbreviates = slot.kind == "name" and word.key == "." and after_short_word  # "St. Ives"
    if word.polite or word.quoted or index in search.used or (word.is_mark and not abbreviates):
        return False
    if slot.kind == "text":
        return is_first or word.key not in other_cues or is_content(word.key)
    if index in search.in_times and slot.kind != "when":
        return False
    if not is_first and not word.text.istitle() and is_content(word.key):
        return word.key not in search.book.words and word.key not in english.LIGHT_VERBS
    opens = is_first and word.key in english.ARTICLES
    return is_content(word.key) or word.key in _INSIDE_NAMES or opens or abbreviates
