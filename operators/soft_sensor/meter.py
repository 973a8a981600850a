"""A model step's live figures. They are updated per batch, and never while recovery replays records."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from streamcell.operators.learning.learner import Floats
from streamcell.operators.soft_sensor.layouts import HELD, LEARNED, OUTCOME_NAMES, Struct, Structs, layout
from streamcell.operators.soft_sensor.new_labels import Counts
from streamcell.stream.jit import quick
from streamcell.stream.quality import QUALITY_NAMES
from streamcell.stream.state import KeyedState

ERRORS = layout(scored=int, served=float, hold_last=float)
"""A count of labels, and the sums of squared errors over them."""


class Served(NamedTuple):
    """What one batch did for one target, in the batch's order. Watchers keep it, so none of it changes again."""

    keys: list[str]
    times: Floats
    inputs: Floats
    answers: Floats
    qualities: np.ndarray
    reasons: dict[int, str]
    """By row, where the quality is not good."""
    label_keys: list[str]
    labels: Structs
    """Those that were decided."""


class Census(NamedTuple):
    parts: int = 0
    """Regions or rules."""
    waiting_samples: int = 0
    early_labels: int = 0
    drifting_keys: int = 0


@dataclass
class TargetMeter:
    """One target, over all keys. Both errors are summed over the same labels."""

    target: str
    output: str
    errors: Struct = field(default_factory=lambda: np.zeros(1, ERRORS)[0])
    quality_counts: np.ndarray = field(default_factory=lambda: np.zeros(len(QUALITY_NAMES), np.int64))
    label_counts: np.ndarray = field(default_factory=lambda: np.zeros(len(OUTCOME_NAMES), np.int64))
    confirmed: int = 0
    """The held labels that count as learned too."""
    last_label_at: float | None = None
    """When a label was last learned, as `time.time()` gave it."""
    watchers: list[Callable[[Served], None]] = field(default_factory=list)
    """Each is called in the event loop, once a batch has passed all steps."""

    def count(self, labels: Structs, is_scored: bool) -> None:
        before = self.label_counts[LEARNED] + self.label_counts[HELD]
        _tally(labels, self.label_counts, self.errors, is_scored)
        if self.label_counts[LEARNED] + self.label_counts[HELD] > before:
            self.last_label_at = time.time()

    def confirm(self, count: int) -> None:
        count = min(count, int(self.label_counts[HELD]) - self.confirmed)
        self.confirmed += count
        self.label_counts[LEARNED] += count

    @property
    def scored(self) -> int:
        return int(self.errors["scored"])

    @property
    def squared_error(self) -> float:
        return float(self.errors["served"])

    @property
    def hold_last_squared_error(self) -> float:
        return float(self.errors["hold_last"])

    @property
    def qualities(self) -> dict[str, int]:
        return dict(zip(QUALITY_NAMES, self.quality_counts.tolist(), strict=True))

    @property
    def labels(self) -> dict[str, int]:
        return dict(zip(OUTCOME_NAMES, self.label_counts.tolist(), strict=True))


@dataclass
class SampleMeter:
    targets: list[TargetMeter]
    drifting: WeakKeyDictionary[KeyedState, set[str]] = field(default_factory=WeakKeyDictionary)
    """The keys that were drifting at their last label, in memory or not."""

    def census(self, states: Iterable[KeyedState]) -> Census:
        """Of some tasks' keys in memory, and all that drift. It touches no model, so a batch may be running."""
        sizes = [Census()]
        for state in states:
            if getattr(state.keeper, "meter", None) is not self:
                continue
            sizes += [value.size for value in state.all_in_memory()]
            away = [key for key in list(self.drifting.get(state, ())) if state.in_memory(key) is None]
            sizes.append(Census(drifting_keys=len(away)))
        return Census(*map(sum, zip(*sizes, strict=True)))


@quick
def _tally(labels: Structs, counts: Counts, errors: Struct, is_scored: bool) -> None:
    for label in labels:
        counts[label.outcome] += 1
        if is_scored and label.is_scored:
            # A label such as 1e38 from a failed transmitter would swamp the sums for good.
            usual = max(min(abs(label.label), abs(label.held_last)), abs(label.value))
            usual += math.sqrt(errors.hold_last / max(errors.scored, 1))
            if max(abs(label.label), abs(label.held_last)) <= 1000.0 * usual:
                errors.scored += 1
                errors.served += (label.value - label.label) ** 2
                errors.hold_last += (label.held_last - label.label) ** 2
