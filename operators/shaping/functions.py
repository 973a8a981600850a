"""The SQL functions that an expression may call, as Polars expressions. Each sees one record and no clock."""

import math
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import polars as pl
from polars import Expr


class Kind(Enum):
    NUMBER = "a number"
    TIME = "a time"
    """Milliseconds since the epoch. Only the reading of a field or of quoted text tells it from a number."""
    TEXT = "text"
    TRUTH = "true or false"
    FIELD = "a field"
    """Of whatever type. It is carried as the field's place among the expression's fields."""
    WORD = "text in quotes"
    COUNT = "a whole number in digits"


NUMBER, TIME, TEXT, TRUTH, FIELD, WORD, COUNT = Kind


class Function(NamedTuple):
    result: Kind
    arguments: tuple[Kind, ...]
    apply: Callable[..., Expr]
    optional: int = 0


MILLISECONDS = {"millisecond": 1, "second": 1000, "minute": 60_000, "hour": 3_600_000, "day": 86_400_000}
MILLISECONDS["week"] = 7 * MILLISECONDS["day"]
_PERIODS = {name: f"{length}ms" for name, length in MILLISECONDS.items()}
_PERIODS |= {"week": "1w", "month": "1mo", "quarter": "1q", "year": "1y"}
_PARTS: dict[str, Callable[[Any], Expr]] = {
    "year": lambda moment: moment.dt.year(),
    "quarter": lambda moment: moment.dt.quarter(),
    "month": lambda moment: moment.dt.month(),
    "week": lambda moment: moment.dt.week(),
    "day": lambda moment: moment.dt.day(),
    "doy": lambda moment: moment.dt.ordinal_day(),
    "dow": lambda moment: moment.dt.weekday() % 7,
    "isodow": lambda moment: moment.dt.weekday(),
    "hour": lambda moment: moment.dt.hour(),
    "minute": lambda moment: moment.dt.minute(),
    "second": lambda moment: moment.dt.second(),
    "epoch": lambda moment: moment.dt.epoch("ms") / 1000,
}
_CENTURIES = 2**43


def whole(number: Expr) -> Expr:
    return number.cast(pl.Int64, strict=False)


def in_zone(time: Expr, zone: str) -> Expr:
    local = _moment(time).dt.replace_time_zone("UTC").dt.convert_time_zone(zone).dt.replace_time_zone(None)
    return local.dt.epoch("ms")


def _moment(time: Expr) -> Expr:
    return pl.when(time.abs() < _CENTURIES).then(whole(time)).cast(pl.Datetime("ms"))


def _chosen(table: dict[str, Any], name: str) -> Any:
    if name.lower() not in table:
        raise ValueError(f"{name!r} is not one of {', '.join(table)}")
    return table[name.lower()]


def _part(name: str, time: Expr) -> Expr:
    part: Expr = _chosen(_PARTS, name)(_moment(time))
    return part if name.lower() == "epoch" else whole(part)


def _substring(text: Expr, start: Expr, length: Expr | None = None) -> Expr:
    first = whole(start) - 1
    count = None if length is None else (whole(length) + first.clip(upper_bound=0)).clip(0)
    return text.str.slice(first.clip(0), count)


def _of_number(apply: Callable[[Expr], Expr]) -> Function:
    return Function(NUMBER, (NUMBER,), apply)


def _of_text(apply: Callable[[Expr], Expr]) -> Function:
    return Function(TEXT, (TEXT,), apply)


_SAME_NAMES = "abs sign sqrt cbrt exp log10 log1p sin cos tan sinh cosh tanh degrees radians floor ceil"
FUNCTIONS = {name: _of_number(getattr(Expr, name)) for name in _SAME_NAMES.split()} | {
    "asin": _of_number(Expr.arcsin),
    "acos": _of_number(Expr.arccos),
    "atan": _of_number(Expr.arctan),
    "ln": _of_number(Expr.log),
    "log2": _of_number(lambda x: x.log(2)),
    "trunc": _of_number(lambda x: x.abs().floor() * x.sign()),
    "log": Function(NUMBER, (NUMBER, NUMBER), lambda base, x: x.log() / base.log()),
    "atan2": Function(NUMBER, (NUMBER, NUMBER), pl.arctan2),
    "power": Function(NUMBER, (NUMBER, NUMBER), Expr.pow),
    "mod": Function(NUMBER, (NUMBER, NUMBER), lambda x, y: x.sign() * (x.abs() % y.abs())),
    "round": Function(NUMBER, (NUMBER, COUNT), lambda x, digits=0: x.round(digits, "half_away_from_zero"), 1),
    "pi": Function(NUMBER, (), lambda: pl.lit(math.pi)),
    "upper": _of_text(lambda text: text.str.to_uppercase()),
    "lower": _of_text(lambda text: text.str.to_lowercase()),
    "trim": _of_text(lambda text: text.str.strip_chars()),
    "ltrim": _of_text(lambda text: text.str.strip_chars_start()),
    "rtrim": _of_text(lambda text: text.str.strip_chars_end()),
    "length": Function(NUMBER, (TEXT,), lambda text: whole(text.str.len_chars())),
    "left": Function(TEXT, (TEXT, NUMBER), lambda text, count: text.str.head(whole(count))),
    "right": Function(TEXT, (TEXT, NUMBER), lambda text, count: text.str.tail(whole(count))),
    "substring": Function(TEXT, (TEXT, NUMBER, NUMBER), _substring, 1),
    "replace": Function(
        TEXT, (TEXT, WORD, WORD), lambda text, a, b: text.str.replace_all(a, b, literal=True)
    ),
    "split_part": Function(
        TEXT, (TEXT, WORD, COUNT), lambda text, by, n: text.str.split(by).list.get(n - 1, null_on_oob=True)
    ),
    "starts_with": Function(TRUTH, (TEXT, TEXT), lambda text, start: text.str.starts_with(start)),
    "ends_with": Function(TRUTH, (TEXT, TEXT), lambda text, end: text.str.ends_with(end)),
    "contains": Function(TRUTH, (TEXT, TEXT), lambda text, part: text.str.contains(part, literal=True)),
    "regexp_like": Function(TRUTH, (TEXT, WORD), lambda text, pattern: text.str.contains(pattern)),
    "regexp_extract": Function(
        TEXT, (TEXT, WORD, COUNT), lambda text, pattern, group=0: text.str.extract(pattern, group), 1
    ),
    "date_part": Function(NUMBER, (WORD, TIME), _part),
    "date_trunc": Function(
        TIME,
        (WORD, TIME),
        lambda unit, time: _moment(time).dt.truncate(_chosen(_PERIODS, unit)).dt.epoch("ms"),
    ),
    "strftime": Function(TEXT, (TIME, WORD), lambda time, form: _moment(time).dt.to_string(form)),
    **{
        name: Function(NUMBER, (TIME,), lambda time, name=name: _part(name, time))
        for name in ("year", "quarter", "month", "week", "day", "hour", "minute", "second")
    },
}
FUNCTIONS |= {
    other: FUNCTIONS[name] for other, name in (("pow", "power"), ("ceiling", "ceil"), ("substr", "substring"))
}
