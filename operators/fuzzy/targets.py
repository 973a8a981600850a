"""A target of classes, as the numbers that learners take."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from streamcell.operators.learning.learner import Floats
from streamcell.stream.errors import InputError

MOST_CLASSES = 100
_FEW_CODES = 10  # whole numbers with at most this many values are taken for classes


def find_classes(y: Any, classify: bool | None) -> list[Any] | None:
    """The classes in `y`, or None if it holds numbers. With `classify` None, the values decide which."""
    if classify is False:
        return None
    found = dict.fromkeys(map(_plain, _values(y, required=bool(classify))))
    found.pop(None, None)
    numbers = [value for value in found if isinstance(value, Real)]
    are_codes = 2 <= len(found) <= _FEW_CODES and all(isinstance(number, int) for number in numbers)
    if len(numbers) == len(found) and not (classify or are_codes):
        return None
    if len(numbers) not in (0, len(found)):
        text = next(value for value in found if not isinstance(value, Real))
        raise InputError(f"the target mixes numbers with text such as {text!r}; make it all one or the other")
    if not 2 <= len(found) <= MOST_CLASSES:
        raise InputError(f"a target of classes needs 2 to {MOST_CLASSES} different values, not {len(found)}")
    return sorted(found)


def class_indexes(y: Any, classes: list[Any]) -> Floats:
    """NaN for a label that is missing, or none of the classes."""
    index = {value: float(place) for place, value in enumerate(classes)}
    return np.array([index.get(_plain(value), np.nan) for value in _values(y, required=True)])


def class_codes(y: Any, classes: list[Any]) -> Floats:
    """Labels as a stream's learner takes them: a class that is a number as itself, and text by its index."""
    return np.append(_codes(classes), np.nan)[
        np.nan_to_num(class_indexes(y, classes), nan=-1).astype(np.intp)
    ]


def decoded(codes: Floats, classes: list[Any]) -> Floats:
    """The index of each code's class, or NaN."""
    return class_indexes(codes, _codes(classes).tolist())


def _codes(classes: list[Any]) -> Floats:
    return np.array(range(len(classes)) if isinstance(classes[0], str) else classes, np.float64)


def _values(y: Any, required: bool) -> list[Any]:
    values = np.array(list(y.values()), object).T if isinstance(y, Mapping) else np.asarray(y, object)
    if values.ndim == 1 or (values.ndim == 2 and values.shape[1] == 1):
        return list(values.ravel())
    if required:
        raise InputError("classes must be one column of labels")
    return []


def _plain(value: Any) -> Any:
    """Text without its padding, a truth value or a finite number; None for anything else."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return (
            int(value) if value.is_integer() and abs(value) < 2**53 else value if np.isfinite(value) else None
        )
    return value.strip() or None if isinstance(value, str) else value if isinstance(value, int) else None
