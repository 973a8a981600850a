"""Checks on stored state, made before any kernel indexes with it."""

from typing import Any

import numpy as np

from streamcell.operators.learning.learner import Floats
from streamcell.stream.errors import InputError

# What reading a state of the wrong form can raise.
MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def require(condition: Any, what: str) -> None:
    if not condition:
        raise InputError(f"the stored {what} of the model do not fit together; restore it from a copy")


def checked(array: Any, shape: tuple[int | None, ...], what: str, finite: bool = True) -> Floats:
    """A copy of `array`, which must have `shape`. None there stands for any length."""
    require(isinstance(array, np.ndarray) and array.dtype == np.float64 and array.ndim == len(shape), what)
    require(all(wanted in (None, length) for wanted, length in zip(shape, array.shape, strict=True)), what)
    require(not finite or np.isfinite(array).all(), what)
    return np.array(array, order="C")
