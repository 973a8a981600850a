"""Lags, moving averages and changes of a model's inputs, counted in rows of one key."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from streamcell.operators.learning.learner import LARGEST_NUMBER, Floats
from streamcell.stream.errors import InputError
from streamcell.stream.jit import kernel
from streamcell.stream.settings import FieldName

MOST_ROWS = 100_000
_Lengths = Annotated[list[Annotated[int, Field(ge=1, le=MOST_ROWS, strict=True)]], Field(max_length=256)]
Lengths = _Lengths | dict[FieldName, _Lengths]
"""Numbers of rows, for every input or for the inputs named."""

# Columns of a plan, which has a row for each derived feature.
_INPUT, _ROWS, _KIND = range(3)
_LAG, _AVERAGE, _CHANGE = range(3)
_NAMES = ("{}[t-{}]", "mean({}, {})", "change({}, {})")


class Features:
    """What a model takes: the inputs, then their lags, their moving averages, and their changes over lags."""

    def __init__(self, inputs: Sequence[str], lags: Lengths, averages: Lengths, changes: Lengths) -> None:
        self.names = list(inputs)
        plan = []
        for kind, (setting, lengths) in enumerate(
            (("lags", lags), ("averages", averages), ("changes", changes))
        ):
            table = lengths if isinstance(lengths, Mapping) else dict.fromkeys(inputs, lengths)
            if unknown := [name for name in table if name not in inputs]:
                raise InputError(f"{setting} names {unknown[0]!r}, which is not one of the inputs")
            for column, name in enumerate(inputs):
                for rows in sorted(set(table.get(name, ())) - {int(kind == _AVERAGE)}):
                    plan.append((column, rows, kind))
                    self.names.append(_NAMES[kind].format(name, rows))
        self.plan = np.array(plan, np.int64).reshape(-1, 3)
        self.sources: list[int] = [*range(len(inputs)), *self.plan[:, _INPUT].tolist()]
        """For each feature, the input that it comes from."""
        kinds = np.append(np.full(len(inputs), _LAG), self.plan[:, _KIND])
        self.is_average: list[bool] = (kinds == _AVERAGE).tolist()
        self.is_change: list[bool] = (kinds == _CHANGE).tolist()
        self.depths: list[int] = [0] * len(inputs) + (
            self.plan[:, _ROWS] - (self.plan[:, _KIND] == _AVERAGE)
        ).tolist()
        """For each feature, how many earlier rows it reaches back."""
        self.depth = max(self.depths, default=0)
        self._inputs = len(inputs)

    def new_history(self) -> "History | None":
        if not self.depth:
            return None
        past = np.full((self.depth + 1, self._inputs), np.nan)
        return History(self.plan, past, np.full(len(self.plan), np.nan), 0)

    def restore_history(self, state: dict[str, Any] | None) -> "History | None":
        history = self.new_history()
        if history and state:
            history.past[:], history.sums[:] = state["past"], state["sums"]
            history.rows = max(0, int(state["rows"]))
        return history


@dataclass(slots=True)
class History:
    """One key's recent inputs. An unusable value repeats the one before, so it spoils only its own row."""

    plan: NDArray[np.int64]
    past: Floats
    """A ring. Until it is full, an input's first value stands for the earlier ones."""
    sums: Floats
    rows: int

    @property
    def rows_lacking(self) -> int:
        """How many more rows will reach back past the first."""
        return max(0, len(self.past) - 1 - self.rows)

    def extend(self, inputs: Floats) -> Floats:
        """The features of the next rows."""
        features = _extend(self.plan, self.past, self.sums, self.rows, inputs)
        self.rows += len(inputs)
        return features

    def extend_ahead(self, inputs: Floats, horizons: Sequence[int]) -> tuple[Floats, Floats]:
        """The same, and [row, horizon, feature] as they will be if each row's inputs stay."""
        features, ahead = _extend_ahead(
            self.plan, self.past, self.sums, self.rows, inputs, np.array(horizons, float)
        )
        self.rows += len(inputs)
        return features, ahead

    def suppose(self, inputs: Floats, horizons: Floats) -> Floats:
        """The features if each row came next and then stayed as it is for its horizon. Changes nothing."""
        return _suppose(self.plan, self.past, self.rows, inputs, horizons)

    def state(self) -> dict[str, Any]:
        return {"past": self.past, "sums": self.sums, "rows": self.rows}


@kernel()
def _extend(plan: NDArray[np.int64], past: Floats, sums: Floats, seen: int, inputs: Floats) -> Floats:
    size, width = past.shape
    features = np.empty((len(inputs), width + len(plan)))
    latest = np.empty(width)
    for row in range(len(inputs)):
        slot = (seen + row) % size
        for column in range(width):
            value, before = inputs[row, column], past[slot - 1, column]
            features[row, column] = value
            latest[column] = value if abs(value) <= LARGEST_NUMBER else before
            if math.isnan(before) and not math.isnan(latest[column]):
                for earlier in range(size):
                    past[earlier, column] = value
        # A negative index counts from the ring's end.
        for feature in range(len(plan)):
            column, rows = plan[feature, _INPUT], plan[feature, _ROWS]
            leaving = past[slot - rows, column]
            if plan[feature, _KIND] != _AVERAGE:
                is_change = plan[feature, _KIND] == _CHANGE
                features[row, width + feature] = latest[column] - leaving if is_change else leaving
                continue
            total = sums[feature] + (latest[column] - leaving)
            # Summing afresh stops rounding errors from piling up, or staying behind a spike.
            if slot == 0 or not abs(leaving) <= 1e4 * abs(total):
                total = latest[column]
                for back in range(1, rows):
                    total += past[slot - back, column]
            sums[feature] = total
            features[row, width + feature] = total / rows
        for column in range(width):
            past[slot, column] = latest[column]
    return features


@kernel()
def _suppose(plan: NDArray[np.int64], past: Floats, seen: int, inputs: Floats, horizons: Floats) -> Floats:
    size, width = past.shape
    slot = seen % size
    features = np.empty((len(inputs), width + len(plan)))
    for row in range(len(inputs)):
        held = int(min(horizons[row], size)) if horizons[row] > 0 else 0
        for column in range(width):
            features[row, column] = inputs[row, column]
        for feature in range(len(plan)):
            column, rows = plan[feature, _INPUT], plan[feature, _ROWS]
            value = inputs[row, column]
            if not math.isnan(past[0, column]):
                if plan[feature, _KIND] == _AVERAGE:
                    total = value * min(held + 1, rows)
                    for back in range(1, rows - held):
                        total += past[slot - back, column]
                    value = total / rows
                elif rows > held:
                    value = past[slot - (rows - held), column]
            is_change = plan[feature, _KIND] == _CHANGE
            features[row, width + feature] = inputs[row, column] - value if is_change else value
    return features


@kernel()
def _extend_ahead(
    plan: NDArray[np.int64], past: Floats, sums: Floats, seen: int, inputs: Floats, horizons: Floats
) -> tuple[Floats, Floats]:
    width = past.shape[1] + len(plan)
    features, ahead = np.empty((len(inputs), width)), np.empty((len(inputs), len(horizons), width))
    for row in range(len(inputs)):
        for place in range(len(horizons)):
            supposed = _suppose(plan, past, seen + row, inputs[row : row + 1], horizons[place : place + 1])
            for column in range(width):
                ahead[row, place, column] = supposed[0, column]
        extended = _extend(plan, past, sums, seen + row, inputs[row : row + 1])
        for column in range(width):
            features[row, column] = extended[0, column]
    return features, ahead
