"""Dates and times, as people write them."""

import contextlib
import datetime
import itertools
import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

NOT_A_TIME = np.iinfo(np.int64).min
_CLOCKS = ("", "%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
_CLEAR = (
    "",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d.%m.%y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%m/%Y",
    "%b %Y",
    "%B %Y",
)
_DAY_FIRST = ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d-%m-%y")
_MONTH_FIRST = ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", "%m-%d-%y")
_ZONE = re.compile(r"(.+:.+) ([A-Z]{3,4})")
_QUARTER = re.compile(r"(?P<year>\d{4})[ -]?Q(?P<quarter>[1-4])|Q(?P<first>[1-4])[ /-]?(?P<last>\d{4})")
_WEEK = re.compile(r"(\d{4})-?W(\d\d)")
_SPAN = re.compile(r"(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d")
_DURATION = re.compile(
    r"(?:-?\d+ days?,? \+?)?\d+:\d\d:\d\d(?:\.\d+)?|(?:\d+(?:\.\d+)? ?(?:days?|hours?|h|min|ms|s) ?)+"
    r"|P(?=.)(?:\d+D)?(?:T(?:\d+H)?(?:\d+M)?(?:\d+(?:\.\d+)?S)?)?"
)


def iso_times(texts: NDArray) -> NDArray | None:
    """Texts [n] → microseconds [n], if every one is like 2024-12-31 or 2024-12-31 23:59."""
    if _parsed(texts[:1], "ISO8601")[0] == NOT_A_TIME:
        return None
    times = _parsed(texts, "ISO8601")
    return times if (times != NOT_A_TIME).all() else None


def months_or_numbers(numbers: NDArray) -> NDArray:
    """[n] → [n]: a count of months if every one is like 12.2024, which as a number comes after 01.2025."""
    if not 1 <= numbers.min() <= numbers.max() < 13:
        return numbers
    month, year = np.divmod((numbers * 10_000).round(), 10_000)
    dated = (year >= 1900) & (year <= 2100) & (np.abs(month + year / 10_000 - numbers) < 1e-6)
    return 12 * year + month if dated.all() else numbers


def parse_times(texts: NDArray) -> list[NDArray]:
    """Texts [n] → microseconds [n], or NOT_A_TIME: one reading, or two if 01/02 can be read both ways."""
    if not any(map(str.isdigit, texts[0])):  # no form would fit, and there are hundreds to try
        return [np.full(len(texts), NOT_A_TIME)]
    if all(map(_DURATION.fullmatch, texts)):
        return [pd.to_timedelta(texts, errors="coerce").as_unit("us").asi8]
    texts = np.array([_first_day(text) for text in _without_zone(texts)], dtype=object)
    times = _parsed(texts, "ISO8601")
    readings = [_completed(times.copy(), texts, _CLEAR + dates) for dates in (_DAY_FIRST, _MONTH_FIRST)]
    whole = [own for own in readings if (own != NOT_A_TIME).all()]
    return whole or [max(readings, key=lambda own: own.argmin())]


def _without_zone(texts: NDArray) -> list[str]:
    """The name of a zone, such as UTC, changes no order if every text has the same one."""
    first = _ZONE.fullmatch(texts[0])
    zone = f" {first[2]}" if first else " UTC"
    universal = zone in (" UTC", " GMT")
    return [text.removesuffix(zone) if universal or text.endswith(zone) else f"{text}?" for text in texts]


def _first_day(text: str) -> str:
    """That of a period such as 2024Q1, 2024-W05 or 2024-01-01/2024-01-07. Any other text is kept."""
    if quarter := _QUARTER.fullmatch(text):
        year, number = quarter["year"] or quarter["last"], int(quarter["quarter"] or quarter["first"])
        return f"{year}-{3 * number - 2:02}-01"
    if week := _WEEK.fullmatch(text):
        with contextlib.suppress(ValueError):
            return datetime.date.fromisocalendar(int(week[1]), int(week[2]), 1).isoformat()
    return span[1] if (span := _SPAN.fullmatch(text)) else text


def _completed(times: NDArray, texts: NDArray, dates: tuple[str, ...]) -> NDArray:
    """Read on in the form of the first text that is left, until one has no known form."""
    forms = [f"{date} {clock}".strip() for date, clock in itertools.product(dates, _CLOCKS) if date or clock]
    # A time of day alone cannot be ordered among dates.
    dated = (times != NOT_A_TIME).any() or ":" not in texts[0][:3]
    forms = [form for form in forms if (form not in _CLOCKS) == dated]
    while len(left := np.flatnonzero(times == NOT_A_TIME)):
        form = next((form for form in forms if _parsed(texts[left[:1]], form)[0] != NOT_A_TIME), None)
        if form is None:
            break
        times[left] = _parsed(texts[left], form)
    return times


def _parsed(texts: NDArray, form: str) -> NDArray:
    return pd.to_datetime(texts, format=form, errors="coerce", utc=True, cache=False).as_unit("us").asi8
