"""Lengths of time in settings, such as "90s" or "1h30m"."""

import re
from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator

from streamcell.stream.errors import InputError

_MILLISECONDS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?(ms|s|min|m|h|d) ?"
_LONGEST = 3650 * _MILLISECONDS["d"]


def duration_of(value: object) -> timedelta:
    if isinstance(value, timedelta):
        length = milliseconds(value)
    elif isinstance(value, str) and re.fullmatch(f"({_PART})+", value):
        parts = re.findall(_PART, value)
        length = round(sum(float(count) * _MILLISECONDS[unit.removesuffix("in")] for count, unit in parts))
    elif value in (0, "0"):
        length = 0
    else:
        raise InputError('it should be a duration with a unit (ms, s, m, h or d), such as "90s" or "1h30m"')
    if not 0 <= length <= _LONGEST:
        raise InputError("it should be a duration between 0 and 3650 days")
    return timedelta(milliseconds=length)


def milliseconds(duration: timedelta) -> int:
    return round(duration.total_seconds() * 1000)


def spelled(duration: timedelta) -> str:
    """As a setting would give it."""
    length = milliseconds(duration)
    return next(f"{length // size}{unit}" for unit, size in _MILLISECONDS.items() if not length % size)


Duration = Annotated[timedelta, BeforeValidator(duration_of)]
