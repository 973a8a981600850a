"""A model step's live figures. They are updated per batch, and never while recovery replays records."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import add, sub
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from streamcell.operators.learning.learner import Floats
from streamcell.operators.soft_sensor.layouts import HELD, LEARNED, OUTCOME_NAMES, Struct, Structs, layout
from streamcell.operators.soft_sensor.new_labels import Counts
from streamcell.stream.jit import kernel
from streamcell.stream.quality import QUALITY_NAMES
from streamcell.stream.state import KeyedState

ERRORS = layout(scored=int, served=float, hold_last=float)
"""A count of labels, and the sums of squared errors over them."""


class Progress(NamedTuple):
    """What one turn of one key did for one target."""

    key: str
    target: int
    first_row: int
    """The number, in its key, of the first of these samples."""
    samples: Structs
    answers: Floats
    labels: Structs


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


class Sizes:
    """One task's census, over the keys that have had a record since it started."""

    def __init__(self) -> None:
        self.by_key: dict[str | None, list[int]] = {}
        self._total = list(Census())

    @property
    def total(self) -> Census:
        return Census(*self._total)

    def note(self, key: str | None, size: Census) -> None:
        before, self.by_key[key] = self.by_key.get(key, Census()), list(size)
        self._total = list(map(add, self._total, map(sub, size, before)))

    def note_waiting(self, key: str, count: int) -> None:
        own = self.by_key[key]
        self._total[_WAITING] += count - own[_WAITING]
        own[_WAITING] = count

    def forget(self, key: str | None) -> None:
        self.note(key, Census())
        del self.by_key[key]


_WAITING = Census._fields.index("waiting_samples")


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
    observers: list[Callable[[list[Progress]], None]] = field(default_factory=list)
    """Each is told what every batch did, once it has passed all steps."""
    sizes: WeakKeyDictionary[KeyedState, Sizes] = field(default_factory=WeakKeyDictionary)

    def census(self, states: Iterable[KeyedState]) -> Census:
        """Totals over this step's state in some tasks. It touches no model, so a batch may be running."""
        return Census(
            *map(sum, zip(*(self.sizes.get(state, Sizes()).total for state in states), strict=True))
        )


@kernel()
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
