"""What a user tells a learner about its inputs and its output, by column number."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from operator import index
from typing import Any, NamedTuple

from streamcell.operators.learning.learner import ANSWER_WIDTH
from streamcell.operators.learning.states import require
from streamcell.stream.errors import InputError, shown

Bounds = tuple[float, float]

EXTRAS = ("steady", "gains", "contributions", "offset")
MOST_FORECASTS = 16
_COLUMN_LISTS, _RANGE_TABLES = ("sources", "depths", "changes", "averages"), ("input_ranges", "gains")


class Layout(NamedTuple):
    """Where the extras stand in an answer. One that was not asked for is -1, or an empty slice."""

    steady: int
    gains: slice
    contributions: slice
    forecast: slice
    """The value and the deviation for each horizon."""
    width: int


@dataclass(frozen=True)
class Setup:
    """The first columns are the inputs. Any others are lags, averages and changes of those."""

    sources: Sequence[int] = ()
    """The input of each column. Empty if every column is an input."""
    depths: Sequence[int] = ()
    """How many rows each column reaches back."""
    changes: Sequence[bool] = ()
    averages: Sequence[bool] = ()
    indicators: frozenset[int] = frozenset()
    """Inputs that are 0 or 1 for a category, and so can neither spike nor freeze."""
    input_ranges: Mapping[int, Bounds] = field(default_factory=dict)
    output_range: Bounds | None = None
    dynamics: bool = True
    gains: Mapping[int, Bounds] = field(default_factory=dict)
    ramp_ms: float = 0.0
    forecast: Sequence[int] = ()
    extras: frozenset[str] = frozenset()
    share: bool = False

    def state(self) -> dict[str, Any]:
        """What a model file keeps. The ramp, the forecast and the extras belong to whoever runs it."""
        columns = {name: list(map(int, getattr(self, name))) for name in _COLUMN_LISTS}
        ranges = {name: [[at, *ends] for at, ends in getattr(self, name).items()] for name in _RANGE_TABLES}
        plain = {"output_range": self.output_range, "dynamics": self.dynamics, "share": self.share}
        return columns | ranges | plain | {"indicators": sorted(self.indicators)}

    @classmethod
    def restore(cls, state: dict[str, Any], n_columns: int) -> "Setup":
        given: dict[str, Any] = {name: state[name] for name in _COLUMN_LISTS}
        for name, most in zip(_COLUMN_LISTS, (n_columns - 1, 10**9, 1, 1), strict=True):
            require(
                len(given[name]) in (0, n_columns)
                and all(at in range(most + 1) for at in map(index, given[name])),
                "inputs",
            )
        for name in _RANGE_TABLES:
            given[name] = {range(n_columns)[at]: range_bounds(name, ends, True) for at, *ends in state[name]}
        limits = state["output_range"] and range_bounds("output_range", state["output_range"])
        flags: dict[str, Any] = {name: bool(state[name]) for name in ("dynamics", "share")}
        return cls(
            **given,
            **flags,
            output_range=limits or None,
            indicators=frozenset(map(index, state["indicators"])),
        )

    def n_sources(self, n_columns: int) -> int:
        return max(self.sources) + 1 if len(self.sources) else n_columns

    def layout(self, n_columns: int) -> Layout:
        inputs, end, spans = self.n_sources(n_columns), ANSWER_WIDTH, []
        for name, count in (("steady", 1), ("gains", inputs), ("contributions", inputs)):
            spans.append(slice(end, end := end + count * (name in self.extras)))
        forecast = slice(end, end + 2 * len(self.forecast))
        return Layout(
            ANSWER_WIDTH if "steady" in self.extras else -1, spans[1], spans[2], forecast, forecast.stop
        )


def range_bounds(name: str, given: Any, may_be_equal: bool = False) -> Bounds:
    is_pair = isinstance(given, list | tuple) and len(given) == 2
    is_pair = is_pair and all(isinstance(end, Real) and not isinstance(end, bool) for end in given)
    if not is_pair or not (given[0] < given[1] or (may_be_equal and given[0] == given[1])):
        raise InputError(f"{name} must be [lowest, highest], not {shown(given)}")
    return float(given[0]), float(given[1])


def gain_bounds(given: Any) -> Bounds:
    """Of "+", "-" or [lowest, highest]."""
    if isinstance(given, str):
        if given not in ("+", "-"):
            raise InputError(
                f'gains must be "+", "-" or [lowest, highest] for each input, not {shown(given)}'
            )
        return (0.0, math.inf) if given == "+" else (-math.inf, 0.0)
    return range_bounds("gains", given, may_be_equal=True)
