"""Checks on the keywords that a model is made with."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from streamcell.stream.errors import InputError, shown


def require_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {shown(value)}")


def require_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {shown(value)}")


def require_table(name: str, table: Any, check: Callable[[Any], object]) -> None:
    """None, or a dict from inputs to values that pass `check`."""
    if table is not None and not isinstance(table, Mapping):
        raise InputError(f"{name} must be a dict from inputs' names or positions, not {shown(table)}")
    for value in (table or {}).values():
        check(value)


def require_number(name: str, value: Any, least: float, greatest: float) -> None:
    """Bounds that are both of type int ask for a whole number."""
    is_whole = isinstance(least, int) and isinstance(greatest, int)
    is_number = isinstance(value, Integral if is_whole else Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= greatest:
        kind = "a whole number" if is_whole else "a number"
        raise InputError(f"{name} must be {kind} from {least:,} to {greatest:,}, not {shown(value)}")
