"""Finding a value by its label, as in "drop location: Hull" or `"carType": "SUV"`."""

from gatepost.language.english import QUOTES
from gatepost.language.search import Search
from gatepost.language.slots import Slot
from gatepost.language.words import is_content


def by_label(search: Search, slot: Slot) -> range | None:
    for index, word in enumerate(search.words):
        if word.key not in (":", "=", "is"):
            continue
        end = index - (search.key(index - 1) in QUOTES)
        before = [w.key for w in search.words[max(0, end - 3) : end] if w.clause == word.clause]
        whole = before[-len(slot.label) :] == slot.label
        if whole or (word.key != "is" and _hints_at(search, slot, before)):
            search.labels.update(range(max(0, end - len(slot.label)), end))
            search.used |= search.labels
            if span := _value_at(search, slot, index + 1):
                search.recognised += 1
                return span
    return None


def _hints_at(search: Search, slot: Slot, before: list[str]) -> bool:
    """Part of a label will do if no other slot shares it, as will a cue such as "from"."""
    if not before:
        return False
    others = {word for other in search.book.slots if other is not slot for word in other.label}
    first, last = slot.label[0], before[-1]
    return (
        (first in before[-2:] and first not in others and first not in search.book.keywords)
        or (last == slot.label[-1] and last not in others)
        or (last in slot.cues and not is_content(last))
    )


def _value_at(search: Search, slot: Slot, start: int) -> range | None:
    start += search.key(start) in QUOTES or search.key(start) == "#"
    if slot.kind == "when" and (times := [span for span in search.times if span[0] == start]):
        return times[0]
    if slot.kind == "number" and (number := search.number_at(start)):
        return number
    words, end = search.words, start
    while end < len(words) and not (words[end].is_mark or words[end].polite):
        end += 1
    if search.key(end) in (":", "="):  # the next label, with nothing before it
        labels = {word for other in search.book.slots for word in other.label}
        while end > start + 1 and search.key(end - 1) in labels:
            end -= 1
    single = slot.kind in ("code", "number") and end > start
    return range(start, start + 1 if single else end) or None
