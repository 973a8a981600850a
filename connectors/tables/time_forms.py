"""What only a whole column can tell of its times: the order of day, month and year, or that a number is a date."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from itertools import chain, groupby, pairwise
from typing import Any

from streamcell.stream.errors import InputError, shown
from streamcell.stream.times import TimeField, formats_of_digits

_DATE = re.compile(r"\s*([0-9]{1,2})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{4}|[0-9]{2})(?![0-9])")
_LOOKED_AT = 200

Parts = tuple[int, int, int]


def with_form_of(time: TimeField, pieces: Iterator[list[Any]]) -> TimeField:
    """`time` with what its column leaves no doubt of. The column is read only as far as that takes."""
    if time.format or time.unit or time.year_first or time.day_first is not None:
        return time
    first = next(pieces)
    filled = [value for value in first[:_LOOKED_AT] if value is not None]
    if form := _digit_format(time, filled):
        return replace(time, format=form)
    example = next(filter(None, (_DATE.match(value) for value in filled if type(value) is str)), None)
    return _with_order(time, example, chain([first], pieces)) if example else time


def _digit_format(time: TimeField, values: list[Any]) -> str | None:
    if time.clock or not any(map(formats_of_digits, values[:5])):
        return None
    fitting = list(map(formats_of_digits, values))
    forms = {form for form in chain(*fitting) if sum(form in own for own in fitting) >= 0.95 * len(fitting)}
    # Four digits are the likelier year, for the other reading is a day in 2019 or 2020.
    form = min(forms, key=lambda form: "%y" in form, default=None)
    if form and not time.zone:
        raise InputError(
            f"{shown(values[0])} and the others look like dates written as one number; if so, set the time's "
            '`zone`, such as "UTC", and if not, its `unit`'
        )
    return form


def _with_order(time: TimeField, example: re.Match[str], pieces: Iterator[list[Any]]) -> TimeField:
    """A day past the 12th tells day from month. A year of two digits may be first, and then dates leap by years."""
    is_dotted, has_century = example[2] == ".", len(example[4]) == 4
    if is_dotted and has_century:
        return time
    dates: list[Parts] = []
    day_first, has_clock = None, False
    for values in pieces:
        found = [parts for value in values if type(value) is str and (parts := _DATE.match(value))]
        dates += [own for own, _ in groupby((int(p[1]), int(p[3]), int(p[4])) for p in found)]
        has_clock |= len({parts.string for parts in found}) > len({parts[0] for parts in found})
        balance = sum((two <= 12 < one) - (one <= 12 < two) for one, two, _ in dates)
        day_first = True if is_dotted else balance > 0 if balance else None
        year_first = not has_century and _is_year_first(dates, has_clock)
        if year_first:
            return replace(time, year_first=True)
        if year_first is False and day_first is not None:
            return replace(time, day_first=day_first)
    if year_first is None and day_first is not None and not (is_dotted and len(set(dates)) == 1):
        form = example[2].join(["%y", "%m", "%d"])
        raise InputError(
            f"{shown(example.string)} could have the year first or last; set the time's `day_first` to true or "
            f'false, or for the year first its `format`, such as "{form} %H:%M"'
        )
    return time


def _is_year_first(dates: list[Parts], has_clock: bool) -> bool | None:
    first = _travel(dates)
    by_day = _travel([(year, month, day) for day, month, year in dates])
    by_month = _travel([(year, month, day) for month, day, year in dates])
    last = min((travel for travel in (by_day, by_month) if travel is not None), default=None)
    if first is None or last is None:
        return first is not None
    if 4 * first < last:
        # One date in each year would look the same, if nothing else changes.
        return True if has_clock or len({month for _, month, _ in dates}) > 1 else None
    return False if last < first else None


def _travel(dates: list[Parts]) -> int | None:
    """The days from each (year, month, day) to the next, summed. None if more than a stray one is no date."""
    days = []
    for year, month, day in dates:
        with suppress(ValueError):
            days.append(date(year + (1900 if year > 68 else 2000), month, day).toordinal())
    return sum(abs(b - a) for a, b in pairwise(days)) if len(days) >= 0.98 * len(dates) else None
