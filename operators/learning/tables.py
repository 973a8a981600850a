"""Users' arrays, data frames and dicts as the float64 matrices that learners take."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from streamcell.operators.learning.learner import Floats
from streamcell.stream.errors import InputError

Names = list[Hashable]


def as_matrix(table: Any, names: Names | None, role: str) -> tuple[Floats, Names | None]:
    """A new matrix, and its columns' names if `table` has any.

    `table` is an array, a data frame, a dict of columns or a list of dicts. Named columns are picked by
    `names` if given, so their order and any others change nothing. One dimension is one column.
    """
    if isinstance(table, Sequence) and len(table) and isinstance(table[0], Mapping):
        names = names or list(table[0])
        table = dict(zip(names, zip(*(_pick(row, names, role) for row in table), strict=True), strict=True))
    if not isinstance(table, Mapping) and not hasattr(table, "columns"):
        matrix = _as_floats(table, f"the {role}s")
        if matrix.ndim not in (1, 2):
            raise InputError(f"the {role}s must be a table of rows, not an array of shape {matrix.shape}")
        if matrix.ndim == 2 and not matrix.shape[1]:
            raise InputError(f"the table has no {role} columns")
        return (matrix[:, None] if matrix.ndim == 1 else matrix), None

    present = list(table if isinstance(table, Mapping) else table.columns)
    names = names or present
    if not names:
        raise InputError(f"the table has no {role} columns")
    for name in names:
        if name not in present:
            raise _absent(name, present, role)
        if present.count(name) > 1:
            raise InputError(f"two {role} columns are named {name!r}; rename one")
    columns = [_as_floats(table[name], f"the {role} {name!r}") for name in names]
    if any(column.ndim != 1 or len(column) != len(columns[0]) for column in columns):
        raise InputError(
            f"each {role} must be a column, all of one length; for one sample use predict_one or learn_one"
        )
    return np.column_stack(columns), names


def as_labels(y: Any, names: Names | None, rows: int) -> tuple[Floats, Names | None]:
    labels, names = as_matrix(y, names, "target")
    if len(labels) != rows:
        raise InputError(f"X has {rows} row(s) and y has {len(labels)}; use NaN for a missing label")
    return labels, names


def as_sample(x: Any) -> Any:
    """A data frame's row as a dict, so that its fields are found by name. Anything else stays as it is."""
    return x.to_dict() if hasattr(x, "to_dict") and np.ndim(x) == 1 else x


def name_of(column: Any) -> Names | None:
    name = getattr(column, "name", None)
    return [name] if isinstance(name, str) and name else None


def _pick(sample: Mapping[Any, Any], names: Names, role: str) -> list[Any]:
    try:
        return [sample[name] for name in names]
    except (TypeError, IndexError):
        raise InputError(f"some rows of the {role}s are dicts, so all must be") from None
    except KeyError as error:
        raise _absent(error.args[0], list(sample), role) from None


def _absent(name: Hashable, present: Names, role: str) -> InputError:
    shown = ", ".join(map(repr, present[:12])) + (", ..." if len(present) > 12 else "")
    return InputError(f"the {role} {name!r} is missing; the fields given are {shown or 'none'}")


def _as_floats(values: Any, what: str) -> Floats:
    try:
        array = np.asarray(values)
        if isinstance(values, np.ma.MaskedArray):
            array = np.where(values.mask, np.nan, array)
        if array.dtype == object and (pandas := sys.modules.get("pandas")):  # its NA has no float value
            array = np.where(pandas.isna(array), np.nan, array)
        if array.dtype.kind in "cmM":
            raise TypeError("it holds dates, durations or complex numbers")
        return np.array(array, dtype=np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{what} must be numbers ({error}); convert or leave out the rest") from None
