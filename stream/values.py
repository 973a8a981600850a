"""Fields of records as columns and as numbers. "fields.temp" is a nested field, unless a flat one is so named."""

import math
import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, repeat
from operator import contains
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.stream.errors import shown

# Stricter than float(), which reads "1_0" as ten.
_NUMBER = re.compile(r"\s*[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?\s*")
_NOT_IN_NUMBERS = re.compile(r"[^-+.0-9eE ]")
_ABSENT: Any = object()
_CONTAINERS = frozenset((dict, list))


def column_of(records: Sequence[dict[str, Any]], name: str) -> list[Any]:
    """None where a record lacks the field."""
    if "." not in name or all(map(contains, records, repeat(name))):
        return list(map(dict.get, records, repeat(name)))
    outer, _, inner = name.partition(".")
    flat_starts = [name[:end] for end in range(len(outer) + 1, len(name)) if name[end] == "."]
    if not any(any(map(contains, records, repeat(start))) for start in (name, *flat_starts)):
        children = column_of(records, outer)
        if set(map(type, children)) == {dict}:
            return column_of(children, inner)
    return [None if (value := _follow(record, name)) is _ABSENT else value for record in records]


def has_field(record: dict[str, Any], name: str) -> bool:
    return _follow(record, name) is not _ABSENT


def is_nested_deeper(value: object, levels: int) -> bool:
    """Without recursion, which such a value would exhaust."""
    level: list[Any] = [value]
    for _ in range(levels + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = list(
            chain.from_iterable(item.values() if isinstance(item, dict) else item for item in containers)
        )
    return True


def unshared(values: list[Any]) -> list[Any]:
    """With copies of the dicts and lists among these, so that a change within one reaches nothing else."""
    if _CONTAINERS.isdisjoint(map(type, values)):
        return values
    return [_deep_copy(value) if type(value) in _CONTAINERS else value for value in values]


def unshared_within(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The same for records that are new dicts already."""
    is_flat = _CONTAINERS.isdisjoint(map(type, chain.from_iterable(map(dict.values, records))))
    return records if is_flat else unshared(records)


def _deep_copy(value: Any) -> Any:
    """Without recursion, and each part once, for a value may be nested deeply or hold itself."""
    copies = {id(value): value.copy()}
    waiting = [copies[id(value)]]
    while waiting:
        outer = waiting.pop()
        for place, inner in outer.items() if type(outer) is dict else enumerate(outer):
            if type(inner) in _CONTAINERS:
                if id(inner) not in copies:
                    copies[id(inner)] = inner.copy()
                    waiting.append(copies[id(inner)])
                outer[place] = copies[id(inner)]
    return copies[id(value)]


def numbers_of(records: Sequence[dict[str, Any]], names: Sequence[str]) -> NDArray[np.float64]:
    """A row for each record and a column for each name; NaN where there is no number."""
    numbers = array("d")
    for name in names:
        extend_with_numbers(numbers, column_of(records, name))
    return np.frombuffer(numbers).reshape(len(names), len(records)).T.copy()


def floats_of(values: list[Any]) -> NDArray[np.float64]:
    numbers = array("d")
    extend_with_numbers(numbers, values)
    return np.frombuffer(numbers)


def number_of(value: object) -> float:
    """A number, quoted or not; NaN for anything else."""
    if isinstance(value, float | int | np.number) or (isinstance(value, str) and _NUMBER.fullmatch(value)):
        with suppress(OverflowError, ValueError):
            return float(value)
    return math.nan


def why_no_number(record: dict[str, Any], name: str) -> str:
    value = _follow(record, name)
    if value is _ABSENT:
        return f"{name} is missing"
    if value is None:
        return f"{name} is null"
    if isinstance(value, str) and not value.strip():
        return f"{name} is empty"
    return f"{name} is not a usable number: {shown(value)}"


def extend_with_numbers(numbers: "array[float]", values: list[Any]) -> None:
    """Plain numbers, numbers with gaps, and quoted numbers each take no call of Python code for a value."""
    try:
        return numbers.fromlist(values)
    except (TypeError, OverflowError):
        pass
    try:
        return numbers.fromlist([math.nan if value is None else value for value in values])
    except (TypeError, OverflowError):
        pass
    with suppress(TypeError, ValueError):
        if not _NOT_IN_NUMBERS.search("".join(values)):
            return numbers.fromlist(list(map(float, values)))
    return numbers.fromlist([value if type(value) is float else number_of(value) for value in values])


def _follow(record: dict[str, Any], name: str) -> Any:
    """Names may hold dots at any level, as in {"fields": {"FIC101.PV": 1}}. The longest is tried first."""
    if name in record:
        return record[name]
    end = len(name)
    while (end := name.rfind(".", 0, end)) > 0:
        inner = record.get(name[:end])
        if isinstance(inner, dict) and (value := _follow(inner, name[end + 1 :])) is not _ABSENT:
            return value
    return _ABSENT
