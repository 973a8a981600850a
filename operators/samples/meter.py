"""A sample step's live figures. They are updated per batch, and never while recovery replays records."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from operators.learning.learner import QUALITY_NAMES
from stream.state import KeyedState

# What can become of a label.
LEARNED, CORRECTED, HELD, REPEATED, FROZEN, OUT_OF_RANGE, NOT_A_NUMBER, BAD_SAMPLE, UNMATCHED, NO_MODEL = (
    range(10)
)
OUTCOME_NAMES = (
    "learned",
    "corrected",
    "held",
    "repeated",
    "frozen",
    "out_of_range",
    "not_a_number",
    "bad_input",
    "unmatched",
    "unknown_key",
)

# Columns of a target's score: its labels, and the sums of squared errors.
SCORED, SERVED_ERROR, HOLD_LAST_ERROR = range(3)


class Comparison(NamedTuple):
    key: str
    time: int | None
    """The sample's."""
    label: float
    served: float


class Census(NamedTuple):
    """All but `models` and `nbytes` count only the keys that have had a record since their task started."""

    models: int
    nbytes: int
    parts: int
    """Regions or rules."""
    waiting_samples: int
    early_labels: int


@dataclass
class TargetMeter:
    """One target, over all keys. Both errors are summed over the same labels."""

    target: str
    output: str
    score: np.ndarray = field(default_factory=lambda: np.zeros(3))
    quality_counts: np.ndarray = field(default_factory=lambda: np.zeros(len(QUALITY_NAMES), np.int64))
    label_counts: np.ndarray = field(default_factory=lambda: np.zeros(len(OUTCOME_NAMES), np.int64))
    last_label_at: float | None = None
    """When a label was last learned, as `time.time()` gave it."""
    recent: deque[Comparison] = field(default_factory=lambda: deque(maxlen=500))
    """Late labels beside what was served for their samples. A prompt label is in its output record."""

    @property
    def scored(self) -> int:
        return int(self.score[SCORED])

    @property
    def squared_error(self) -> float:
        return float(self.score[SERVED_ERROR])

    @property
    def hold_last_squared_error(self) -> float:
        return float(self.score[HOLD_LAST_ERROR])

    @property
    def qualities(self) -> dict[str, int]:
        return dict(zip(QUALITY_NAMES, self.quality_counts.tolist(), strict=True))

    @property
    def labels(self) -> dict[str, int]:
        return dict(zip(OUTCOME_NAMES, self.label_counts.tolist(), strict=True))


@dataclass
class SampleMeter:
    targets: list[TargetMeter]
    bad_clocks: int = 0
    """Samples whose time lies further than `max_wait` from that of the samples around them."""
    sizes: WeakKeyDictionary[KeyedState, dict[str, tuple[int, int, int]]] = field(
        default_factory=WeakKeyDictionary
    )
    """For each task's state and key, the last three figures of a census."""

    def census(self, states: Iterable[KeyedState]) -> Census:
        """Totals over this step's state in some tasks. It touches no model, so a batch may be running."""
        states = list(states)
        sizes = [size for state in states for size in list(self.sizes.get(state, {}).values())]
        parts, waiting, early = map(sum, zip((0, 0, 0), *sizes, strict=True))
        models = sum(len(state) - (None in state) for state in states)
        return Census(models, sum(state.nbytes for state in states), parts, waiting, early)
