"""Dates as people write them. Forms that read two ways, such as 01/02/2025, are never resolved."""

import re
from contextlib import suppress
from datetime import date, timedelta

from gatepost.language.english import pattern

_MONTHS = ["jan(?:uary)?", "feb(?:ruary)?", "mar(?:ch)?", "apr(?:il)?", "may", "june?", "july?"]
_MONTHS += ["aug(?:ust)?", "sep(?:t|tember)?", "oct(?:ober)?", "nov(?:ember)?", "dec(?:ember)?"]
_WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_DAYS_AHEAD = {"yesterday": -1, "today": 0, "tonight": 0, "tomorrow": 1, "day after tomorrow": 2}

_MONTH, _WEEKDAY = f"(?:{'|'.join(_MONTHS)})", f"(?:{'|'.join(_WEEKDAYS)})"
_DAY, _YEAR = r"[0-9]{1,2}(?:st|nd|rd|th)?", r"(?:(?: ?,)? (?:19|20)[0-9]{2})?"
_COUNT = r"(?:[0-9]{1,3}|a|one|two|three|four|five|six|seven|ten|twelve|thirty|few)"
_UNIT = r"(?:hour|day|week|fortnight|weekend|month|quarter|year)s?"
_CALENDAR = rf"(?:{_WEEKDAY} )?(?:(?:the )?{_DAY} (?:of )?{_MONTH}|{_MONTH} (?:the )?{_DAY}){_YEAR}"
_NUMERIC = (
    r"[0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]{1,2}/[0-9]{1,2}(?:/[0-9]{2,4})?|"
    r"[0-9]{1,2}\.[0-9]{1,2}\.[0-9]{4}"
)
_ONE_DAY = (
    rf"(?:{_CALENDAR}|{_NUMERIC}|(?:(?:this|next|last|coming) )?{_WEEKDAY}|in [0-9]{{1,3}} "
    r"(?:days?|weeks?)"
    rf"|(?:the )?day after tomorrow|{'|'.join(_DAYS_AHEAD)}|the [0-9]{{1,2}}(?:st|nd|rd|th))"
)
_CLOCK = r"(?:[0-9]{1,2}(?::[0-9]{2})? ?[ap]m|[0-9]{1,2}:[0-9]{2}|noon|midnight)"
_PART_OF_DAY = r"(?:morning|afternoon|evening|night)"
_PERIOD = (
    rf"(?:(?:the )?(?:last|past|previous|next|this|current|coming) (?:{_COUNT} )?(?:{_UNIT}|"
    rf"{_MONTH}|{_PART_OF_DAY})"
    rf"|(?:q[1-4]|h[12]|(?!may(?! [0-9])){_MONTH}|(?:the )?(?:first|second|third|fourth) "
    r"(?:quarter|half))"
    rf"(?: (?:of )?(?:19|20)[0-9]{{2}})?|(?:the )?(?:year|month)[ -]to[ -]date|ytd|the weekend)"
)
# Taken with its day, though that is then not resolved, as the day alone would be another one.
_SHIFTED = (
    rf"(?:{_COUNT} {_UNIT} (?:from|after|before) {_ONE_DAY}|{_CALENDAR} [0-9]{{2}}(?! ?[ap]m)"
    rf"|{_ONE_DAY} (?:(?:of )?(?:last|next) (?:week|month|year)|week))"
)
_WHEN = rf"(?:(?:{_SHIFTED}|{_ONE_DAY})(?: {_PART_OF_DAY})?(?: at {_CLOCK})?|{_PERIOD}|{_CLOCK})"

# Anything that says when: a day, a time, a period, or a span between two of those.
WHEN = pattern(rf"{_WHEN}(?: (?:to|until|through|-) {_WHEN})?")
VOCABULARY = [*_WEEKDAYS, "today", "tomorrow", "yesterday"]
VOCABULARY += ["week", "month", "quarter", "last", "next"]


def is_date(text: str) -> bool:
    return re.fullmatch(_ONE_DAY, text.lower()) is not None


def resolve(text: str) -> tuple[str, bool] | None:
    """The day in ISO form, and whether that is beyond doubt. With no year, the next such day."""
    text, today = text.lower().removeprefix("the "), date.today()  # noqa: DTZ011 - the server's day
    if not is_date(text):
        return None
    numbers = [int(number) for number in re.findall("[0-9]+", text)]
    with suppress(ValueError):
        if text in _DAYS_AHEAD or text.startswith("in "):
            ahead = _DAYS_AHEAD.get(text) or sum(numbers) * (7 if "week" in text else 1)
            return (today + timedelta(ahead)).isoformat(), True
        if month := next(
            (n for n, name in enumerate(_MONTHS, 1) if re.search(rf"\b{name}\b", text)), 0
        ):
            day = date(numbers[1] if numbers[1:] else today.year, month, numbers[0])
            day = day if numbers[1:] or day >= today else day.replace(year=today.year + 1)
            named = [index for index, name in enumerate(_WEEKDAYS) if name in text]
            return day.isoformat(), bool(numbers[1:]) and named in ([], [day.weekday()])
        if (name := text.split()[-1]) in _WEEKDAYS:
            ahead = (_WEEKDAYS.index(name) - today.weekday() - 1) % 7 + 1
            back = 14 if ahead == 7 else 7
            return (today + timedelta(ahead - back * text.startswith("last"))).isoformat(), False
        first, second, third = numbers
        if "-" in text:
            return date(first, second, third).isoformat(), True
        if third > 1000 and (max(first, second) > 12 or first == second):
            return date(third, min(first, second), max(first, second)).isoformat(), True
    return None
