"""Fields of records as columns and as numbers."""

import math
import re
from array import array
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Stricter than float(), which reads "1_0" as ten.
_NUMBER = re.compile(r"\s*[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?\s*")


def column_of(records: Sequence[dict[str, Any]], name: str) -> list[Any]:
    return list(map(dict.get, records, repeat(name)))


def numbers_of(records: Sequence[dict[str, Any]], names: Sequence[str]) -> NDArray[np.float64]:
    numbers = array("d")
    for name in names:
        column = column_of(records, name)
        try:
            numbers.fromlist(column)
        except (TypeError, OverflowError):
            numbers.fromlist([math.nan if value is None else _number(value) for value in column])
    return np.frombuffer(numbers).reshape(len(names), len(records)).T.copy()


def why_no_number(record: dict[str, Any], name: str) -> str:
    if name not in record:
        return f"{name} is missing"
    value = record[name]
    if value is None:
        return f"{name} is null"
    return f"{name} is not a usable number: {value!r:.40}"


def _number(value: object) -> float:
    if isinstance(value, float | int) or (isinstance(value, str) and _NUMBER.fullmatch(value)):
        try:
            return float(value)
        except OverflowError:
            pass
    return math.nan
