"""Inputs whose values are names, such as a product grade, by one-hot encoding.

A model's columns are fixed, so each such input has a fixed number of them, and a new value takes the next.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streamcell.operators.learning.learner import Floats

USUAL_SLOTS = 16
_LONGEST_NAME = 200

Known = dict[str, list[str]]
"""For each such input, its values in the order in which they first came."""


class Categories:
    def __init__(self, inputs: Sequence[str], slots: Mapping[str, int]) -> None:
        self.inputs, self.slots = list(inputs), dict(slots)
        self.owners = [name for name in inputs for _ in range(slots.get(name, 1))]
        """For each column, its input."""
        self.spans: dict[str, slice] = {}
        start = 0
        for name in inputs:
            self.spans[name] = slice(start, start := start + slots.get(name, 1))

    def column_names(self, known: Known | None = None) -> list[str]:
        """A column that a value has taken is named as `pandas.get_dummies(prefix_sep="=")` would."""
        names = []
        for name in self.inputs:
            values = (known or {}).get(name, [])
            taken = [f"{name}={value}" for value in values]
            free = [f"{name} (value {slot + 1})" for slot in range(len(values), self.slots.get(name, 0))]
            names += taken + free if name in self.slots else [name]
        return names

    def known_in(self, column_names: Sequence[Any]) -> Known:
        """The inverse of `column_names`."""
        return {
            name: [
                column.removeprefix(f"{name}=")
                for column in map(str, column_names[self.spans[name]])
                if column.startswith(f"{name}=")
            ]
            for name in self.slots
        }

    def encode(self, columns: Floats, name: str, values: Sequence[str | None], known: Known) -> None:
        """Fill in one input's columns: NaN for no value, or for one too many. `known` takes the new ones."""
        own, slots = known.setdefault(name, []), self.slots[name]
        own += [value for value in dict.fromkeys(values) if value and value not in own][: slots - len(own)]
        places = {value: place for place, value in enumerate(own)}
        codes = np.array([places.get(value or "", -1) for value in values], np.intp)[:, None]
        columns[:, self.spans[name]] = np.where(codes < 0, np.nan, codes == np.arange(slots))


def category_of(value: object) -> str | None:
    """7, 7.0 and " 7" are one value."""
    if isinstance(value, float):
        return None if value != value else str(int(value) if value.is_integer() else value)
    text = str(value).strip() if isinstance(value, str | int) else ""
    return text if 0 < len(text) <= _LONGEST_NAME else None
