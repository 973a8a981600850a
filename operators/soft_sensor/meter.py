"""A sample step's live figures. They are updated per batch, and never while recovery replays records."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import add, sub
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from streamcell.operators.learning.learner import QUALITY_NAMES
from streamcell.stream.state import KeyedState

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
    parts: int = 0
    """Regions or rules."""
    waiting_samples: int = 0
    early_labels: int = 0


class Sizes:
    """One task's census, over the keys that have had a record since it started."""

    def __init__(self) -> None:
        self._by_key: dict[str, Census] = {}
        self.total = Census()

    def note(self, key: str, size: Census) -> None:
        if size != (before := self._by_key.get(key, _NOTHING)):
            self._by_key[key] = size
            self.total = Census(*map(add, self.total, map(sub, size, before)))


_NOTHING = Census()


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
    sizes: WeakKeyDictionary[KeyedState, Sizes] = field(default_factory=WeakKeyDictionary)

    def census(self, states: Iterable[KeyedState]) -> Census:
        """Totals over this step's state in some tasks. It touches no model, so a batch may be running."""
        return Census(
            *map(sum, zip(*(self.sizes.get(state, Sizes()).total for state in states), strict=True))
        )
