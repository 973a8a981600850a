"""A record's time field as milliseconds since the epoch. Neither the machine's zone nor its clock plays a part."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta, tzinfo
from functools import lru_cache
from itertools import repeat
from operator import floordiv, sub
from typing import Any, Literal, cast
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
from numpy.typing import NDArray

from streamcell.stream.errors import InputError, shown
from streamcell.stream.settings import FieldName, settings
from streamcell.stream.values import column_of, number_of

Unit = Literal["s", "ms", "us", "ns", "spreadsheet"]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LOCAL_EPOCH = datetime(1970, 1, 1)
_MILLISECOND = timedelta(milliseconds=1)
_DAY = 86_400_000
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
# From 1980 to 2200, in seconds. The units' ranges lie far apart, and 202403010800 is in none of them.
_EARLIEST, _LATEST = 315_532_800, 7_258_118_400
_FIRST_SPELT = 1_950_010_100
"""The first hour of 1950 as one number. As seconds since the epoch, it is in 2031."""
_FIRST_MILLISECOND, _LAST_MILLISECOND = -62_135_510_400_000, 253_402_214_400_000
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)

_DIGIT_FORMATS = {
    8: ["%Y%m%d"],
    10: ["%Y%m%d%H", "%y%m%d%H%M"],
    12: ["%Y%m%d%H%M", "%y%m%d%H%M%S"],
    14: ["%Y%m%d%H%M%S"],
    17: ["%Y%m%d%H%M%S%f"],
}

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:n]: number for number, name in enumerate(_MONTHS, 1) for n in (3, 4, 9)}
_DATE = re.compile(
    r"(?P<year>[0-9]{4})[-/.年] ?(?P<month>[0-9]{1,2})[-/.月] ?(?P<day>[0-9]{1,2})日?"
    r"|(?P<one>[0-9]{1,2})(?P<mark>[-/.]) ?(?P<two>[0-9]{1,2})(?P=mark) ?(?P<last>[0-9]{4}|[0-9]{2})"
    r"|(?P<before>[0-9]{1,2}[- ])?(?P<name>[a-z]{3,9})\.?(?(before)| (?P<after>[0-9]{1,2}),?)"
    r"[- ](?P<ending>[0-9]{4}|[0-9]{2})",
    re.IGNORECASE,
)
_CLOCK = re.compile(
    r"(?:,?\s{1,9}|T)(?P<hour>[0-9]{1,2})[:.](?P<minute>[0-5][0-9])"
    r"(?:[:.](?P<second>[0-5][0-9])(?:[.,](?P<fraction>[0-9]{1,9}))?)?"
    r"\s{0,9}(?P<half>[ap]m)?\s{0,9}(?P<offset>Z|UTC|GMT|[+-][0-9]{2}(?::?[0-9]{2})?)?",
    re.IGNORECASE,
)


class _Unclear(ValueError):
    """Why a value is no time, and the fix."""


@settings
class TimeField:
    field: FieldName
    clock: FieldName | None = None
    """The field with the time of day, where `field` has only the date."""
    unit: Unit | None = None
    zone: str | None = None
    """Where times without an offset are local, such as "Europe/Berlin" or "UTC"."""
    day_first: bool | None = None
    year_first: bool = False
    """Whether 25/05/14 is a day in 2025."""
    format: str | None = None
    """As for `datetime.strptime`."""

    def __post_init__(self) -> None:
        self._zone = None if self.zone is None else _find_zone(self.zone)
        if self.format and (self.unit or self.year_first or self.day_first is not None):
            raise InputError(
                "a time's `format` says how it is read; leave out `unit`, `day_first` and `year_first`"
            )
        if self.year_first and self.day_first is not None:
            raise InputError("a time takes `year_first` or `day_first`, not both")
        if self.unit == "spreadsheet" and not self.zone:
            raise InputError('spreadsheet dates are local; set the time\'s `zone`, such as "UTC"')
        if self.format:
            _check_format(self.format)

    @property
    def tzinfo(self) -> tzinfo | None:
        return self._zone

    def of_records(self, records: Sequence[dict[str, Any]]) -> list[int | InputError]:
        clocks = column_of(records, self.clock) if self.clock else None
        return self.milliseconds(column_of(records, self.field), clocks)

    def milliseconds(
        self, values: Sequence[Any], clocks: Sequence[Any] | None = None
    ) -> list[int | InputError]:
        """Each value's time, or why it has none."""
        if clocks is not None:
            if self.unit == "spreadsheet" or None in values or None in clocks:
                return list(map(self._read_parts, values, clocks))
            values = list(map(_joined, values, clocks))
        if values and not self.format:
            with suppress(ValueError, TypeError, OverflowError):
                return self._read_alike(values)
        return list(map(self._read, values))

    def of_local(self, local: NDArray[np.int64]) -> list[int] | None:
        """Times on the zone's clocks, at once. None if there is no zone, or its clocks change on one of their days."""
        if self._zone is None:
            return None
        days, places = np.unique(local // _DAY, return_inverse=True)
        offsets = [_offset_all_day(self._zone, day) for day in days.tolist()]
        return None if None in offsets else cast(list[int], (local - np.array(offsets)[places]).tolist())

    def _read_alike(self, values: Sequence[Any]) -> list[Any]:
        """A column of whole numbers in one unit, or of dates as text, at once. Raises for any other."""
        kinds = set(map(type, values))
        if kinds == {int} and self.unit != "spreadsheet":
            least, most = min(values), max(values)
            step = self._unit_of(least)
            if step != self._unit_of(most):
                raise ValueError("the units differ")
            # The limits hold for all values if they hold for these.
            self._of_number(least), self._of_number(most)
            if self.zone and not self.unit and step == 10**9 and most >= _FIRST_SPELT:
                raise ValueError("some may spell a date")
            return list(values) if step == 10**6 else [value * step // 10**6 for value in values]
        if kinds != {str}:
            raise ValueError("they are not all text")
        if not {value[4:14:9] for value in values} <= {"-:", "-"}:
            return list(map(self._of_written, values))
        moments = list(map(datetime.fromisoformat, values))
        if moments[0].tzinfo is None:
            local = map(floordiv, map(sub, moments, repeat(_LOCAL_EPOCH)), repeat(_MILLISECOND))
            return list(map(self._of_local, local))
        return list(map(floordiv, map(sub, moments, repeat(_EPOCH)), repeat(_MILLISECOND)))

    def _read_parts(self, day: Any, clock: Any) -> int | InputError:
        if day is None or clock is None:
            return InputError(
                f"the time field {self.field if day is None else self.clock!r} is missing or empty"
            )
        if self.unit == "spreadsheet":
            return self._read(number_of(day) + number_of(clock))
        return self._read(_joined(day, clock))

    def _read(self, value: Any) -> int | InputError:
        if value is None or value == "":
            return InputError(f"the time field {self.field!r} is missing or empty")
        try:
            return self._of_value(value)
        except _Unclear as error:
            problem = str(error)
        except (ValueError, TypeError, OverflowError):
            problem = (
                f"does not fit the format {self.format!r}"
                if self.format
                else ("is not a time in a known form; write it as ISO 8601, or set the time's `format`")
            )
        return InputError(f"the time field {self.field!r} is {shown(value)}, which {problem}")

    def _of_value(self, value: Any) -> int:
        if isinstance(value, datetime):
            return self._of_moment(value)
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise TypeError
        if self.format:
            return self._of_moment(datetime.strptime(_as_text(value), self.format))
        if not isinstance(value, str):
            return self._of_number(value)
        text = value.strip()
        if (text[4:5] == "-" and text[13:14] != ".") or text[8:9] == "T":
            try:
                moment = datetime.fromisoformat(text)
            except ValueError:
                return self._of_written(text)
            return self._of_moment(moment)
        if not math.isnan(number := number_of(text)):
            return self._of_number(int(text) if text.lstrip("+-").isdigit() else number)
        return self._of_written(text)

    def _unit_of(self, number: float) -> int:
        if self.unit:
            return _NANOSECONDS[self.unit]
        steps = [step for step in _NANOSECONDS.values() if _EARLIEST <= number * step / 10**9 < _LATEST]
        # Seconds since the epoch need no zone, so one that is set speaks for a date.
        if (not steps or (self.zone and number >= _FIRST_SPELT)) and (forms := formats_of_digits(number)):
            raise _Unclear(
                f'looks like a date written as one number; if so, set the time\'s `format` to "{forms[0]}", '
                "and if not, its `unit`"
            )
        if steps:
            return steps[0]
        raise _Unclear(
            "is no instant from 1980 to 2200 in any unit; "
            'set the time\'s `unit` to "s", "ms", "us", "ns" or "spreadsheet"'
        )

    def _of_number(self, number: float) -> int:
        if self.unit == "spreadsheet":
            return self._of_moment(_SPREADSHEET_EPOCH + round(number * _DAY) * _MILLISECOND)
        step = self._unit_of(number)
        # A float is rounded to a microsecond first, for 1.001 s is a little less than 1001 ms in binary.
        instant = number * step // 10**6 if isinstance(number, int) else round(number * (step / 1000)) // 1000
        if not _FIRST_MILLISECOND <= instant <= _LAST_MILLISECOND:
            raise _Unclear(f"lies outside the years 1 to 9999 in the unit {self.unit!r}")
        return instant

    def _of_moment(self, moment: datetime) -> int:
        if moment.tzinfo is None:
            return self._of_local((moment - _LOCAL_EPOCH) // _MILLISECOND)
        return (moment - _EPOCH) // _MILLISECOND

    def _of_local(self, local: int) -> int:
        if self._zone is None:
            raise _Unclear('has no offset from UTC; set the time\'s `zone`, such as "Europe/Berlin" or "UTC"')
        if (offset := _offset_all_day(self._zone, local // _DAY)) is not None:
            return local - offset
        early, late = _offsets(self._zone, local)
        if early != late:
            change = (
                "came twice when clocks went back" if early > late else "was skipped when clocks went forward"
            )
            raise _Unclear(f"{change} in {self.zone}; write times with their offset, or in UTC")
        return local - early

    def _of_written(self, text: str) -> int:
        """Dates and times of day both recur, so each is parsed once."""
        if not (date := _DATE.match(text)):
            raise ValueError
        since_midnight, offset = _time_of_day(text[date.end() :])
        local = _midnight(date[0], self.day_first, self.year_first) + since_midnight
        return self._of_local(local) if offset is None else local - offset


@lru_cache(maxsize=4096)
def _midnight(date: str, day_first: bool | None, year_first: bool) -> int:
    parts = _DATE.fullmatch(date)
    assert parts
    if parts["year"]:
        year, month, day = parts["year"], int(parts["month"]), int(parts["day"])
    elif parts["name"]:
        year, month = parts["ending"], _MONTH_NUMBERS.get(parts["name"].lower(), 0)
        day = int(parts["after"] or parts["before"][:-1])
    elif year_first and len(parts["last"]) == 2:
        year, month, day = parts["one"], int(parts["two"]), int(parts["last"])
    else:
        year, day, month = parts["last"], int(parts["one"]), int(parts["two"])
        if day_first is None and parts["mark"] != ".":
            raise _Unclear(
                "could have the day or the month first; set the time's `day_first` to true or false"
                + ' (or, if the year is first, `format`, such as "%y/%m/%d %H:%M")' * (len(year) == 2)
            )
        if day_first is False:
            day, month = month, day
    # Two digits are a year from 1969 to 2068, as in POSIX.
    century = 0 if len(year) == 4 else 1900 if int(year) > 68 else 2000
    return (datetime(century + int(year), month, day) - _LOCAL_EPOCH) // _MILLISECOND


@lru_cache(maxsize=2**14)
def _time_of_day(text: str) -> tuple[int, int | None]:
    """What follows a date, as the time since midnight, and the offset from UTC if it gives one."""
    if not text:
        return 0, None
    if not (parts := _CLOCK.fullmatch(text)):
        raise ValueError
    hour, minute, second, fraction, half, zone = parts.groups("")
    hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
    since_midnight = ((60 * hours + int(minute)) * 60 + int(second or 0)) * 1000 + int(f"{fraction}000"[:3])
    if since_midnight > _DAY or (half and not 1 <= int(hour) <= 12):
        raise ValueError
    if not zone or zone.isalpha():
        return since_midnight, 0 if zone else None
    return since_midnight, (time.fromisoformat(f"00{zone}").utcoffset() or timedelta()) // _MILLISECOND


def _joined(day: Any, clock: Any) -> str:
    # A sheet may give a date as its midnight.
    return f"{str(day).removesuffix('T00:00:00')} {clock}"


def formats_of_digits(value: object) -> list[str]:
    """The formats in which a value such as 2025051406 is a date from 1950 to 2099."""
    text = _as_text(value)
    fitting = []
    for form in _DIGIT_FORMATS.get(len(text), ()) if text.isdigit() else ():
        # As seconds since the epoch, ten digits that start below 20 are an instant of our own time.
        century = "" if "%Y" in form else "20" if len(text) > 10 or text >= "20" else "00"
        digits = (century + text).ljust(14, "0")
        with suppress(ValueError):
            if 1950 <= datetime.fromisoformat(f"{digits[:8]}T{digits[8:14]}").year < 2100:
                fitting.append(form)
    return fitting


def _as_text(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _offsets(zone: tzinfo, local: int) -> tuple[int, int]:
    """The offset of a local time by the rule before a change of the clocks, and by the rule after it."""
    moment = _LOCAL_EPOCH + local * _MILLISECOND
    early, late = (zone.utcoffset(moment.replace(fold=fold)) or timedelta() for fold in (0, 1))
    return early // _MILLISECOND, late // _MILLISECOND


@lru_cache(maxsize=4096)
def _offset_all_day(zone: tzinfo, day: int) -> int | None:
    offsets = {*_offsets(zone, day * _DAY), *_offsets(zone, (day + 1) * _DAY - 1)}
    return offsets.pop() if len(offsets) == 1 else None


def _find_zone(name: str) -> tzinfo:
    with suppress(ValueError, OSError, ZoneInfoNotFoundError):
        if re.fullmatch(r"[+-][0-9]{2}:[0-9]{2}", name):
            return time.fromisoformat(f"00{name}").tzinfo or UTC
        # This name would be the machine's own zone.
        if name != "localtime":
            return UTC if name.upper() == "UTC" else ZoneInfo(name)
    raise InputError(f'the zone {name!r} is not known; name one like "Europe/Berlin", "UTC" or "+01:00"')


def _check_format(form: str) -> None:
    example = datetime(2001, 2, 3, tzinfo=UTC)
    with suppress(ValueError, re.error):
        if "%Z" not in form and datetime.strptime(example.strftime(form), form).date() == example.date():
            return
    raise InputError(
        f'the time format {form!r} must give a whole date, as "%d.%m.%Y %H:%M" does, and have no %Z'
    )
