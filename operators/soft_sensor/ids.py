"""Samples' ids and other markers as numbers, so that kernels can compare them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from streamcell.operators.learning.learner import Floats
from streamcell.stream.jit import kernel

ID_RANGE = 2.0**53


def id_numbers(values: Sequence[Any]) -> Floats:
    """A 53-bit hash of each id as text, so that 7, 7.0 and "7" are one id. NaN where there is none."""
    kinds = set(map(type, values))
    texts = values if kinds == {str} else list(map(str if kinds == {int} else _id_text, values))
    codes = np.frombuffer(bytearray("".join(texts), "utf-32-le", "surrogatepass"), np.uint32)
    return _hashes(codes, np.fromiter(map(len, texts), np.int64, len(texts)))


def _id_text(value: object) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else str(int(value) if value.is_integer() else value)
    return "" if value is None else str(value)


@kernel()
def _hashes(codes: Any, lengths: Any) -> Floats:
    """Stored state holds these numbers, so the function must never change."""
    numbers = np.empty(len(lengths))
    start = 0
    for row in range(len(lengths)):
        mixed = np.uint64(0xCBF29CE484222325)
        for place in range(start, start + lengths[row]):
            mixed = (mixed ^ np.uint64(codes[place])) * np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(29)
        mixed *= np.uint64(0xBF58476D1CE4E5B9)
        numbers[row] = mixed >> np.uint64(11) if lengths[row] else math.nan
        start += lengths[row]
    return numbers
