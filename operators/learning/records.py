"""Records for kernels: NumPy structured types whose fields are all float64, so that they store as plain arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.states import checked

Record = Any
Records = NDArray[Any]


def record_type(*numbers: str, **parts: int | tuple[int, ...] | np.dtype[Any]) -> np.dtype[Any]:
    """Each of `parts` is an array of that shape, or a record of that type."""
    nested = [
        (name, part if isinstance(part, np.dtype) else (np.float64, part)) for name, part in parts.items()
    ]
    return np.dtype([*((name, np.float64) for name in numbers), *nested], align=True)


def flat(records: Records) -> Floats:
    """A view with a row for each record."""
    return records.view(np.float64).reshape(len(records), records.itemsize // 8)


def from_flat(stored: Any, kind: np.dtype[Any], count: int | None, what: str) -> Records:
    return checked(stored, (count, kind.itemsize // 8), what, finite=False).reshape(-1).view(kind)


def is_whole(numbers: Any, least: float, greatest: float) -> bool:
    """For stored numbers that a kernel will index with."""
    return bool(np.all((numbers >= least) & (numbers <= greatest) & (np.floor(numbers) == numbers)))
