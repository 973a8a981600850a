"""One output's recent values and labels, for each unit, in a bounded amount of memory."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.monitoring.rings import Rings, Slots
from streamcell.operators.learning.learner import Floats
from streamcell.operators.soft_sensor.layouts import Structs

MOST_UNITS = 50_000
MOST_VALUES, MOST_LABELS = 4320, 1000
"""Of one unit. That is three days at a scan a minute."""
SCORED_LABELS = 20
"""A unit's error is over so many of its latest labels."""
_VALUE_BYTES, _LABEL_BYTES, _INPUT_BYTES = 32 * 10**6, 16 * 10**6, 8 * 10**6
_MOST_REASONS, _LONGEST_REASON = 10_000, 300
_INTERVALS = 5
_SURVEY_MILLISECONDS = 10_000

VALUE = np.dtype(
    [
        ("time", "f8"),  # its record's, in milliseconds; without one, when it came
        ("value", "f8"),
        ("deviation", "f8"),
        ("rule", "i2"),
        ("reason", "u2"),
        ("quality", "i1"),
        ("is_timed", "?"),
    ]
)
LABEL = np.dtype(
    [
        *((name, "f8") for name in ("time", "label", "value", "held_last", "new_offset", "drift")),
        ("row", "i8"),
        ("outcome", "i1"),
        ("is_scored", "?"),
        ("is_drifting", "?"),
    ]
)
"""Those fields of a decided label that the page shows."""
_UNIT = np.dtype(
    [
        ("is_here", "?"),  # a task of this worker holds it
        ("seen", "f8"),  # when its newest value came, in milliseconds
        # The rest is worked out when someone looks, for the units whose counts have moved.
        ("values", "i8"),
        ("labels", "i8"),
        ("time", "f8"),
        ("quality", "i1"),
        ("interval", "f8"),
        ("error", "f8"),
        ("hold_last_error", "f8"),
        ("scored", "i2"),
        ("drift", "f8"),
        ("is_drifting", "?"),
    ]
)
NO_VALUE = -1
"""The quality of a unit that has sent nothing since the start."""
_NEW_UNIT = np.array((True, -np.inf, 0, 0, np.nan, NO_VALUE, np.nan, np.nan, np.nan, 0, np.nan, False), _UNIT)


class History:
    def __init__(self, inputs: int = 0, most_units: int = MOST_UNITS) -> None:
        self._most_units = most_units
        self.slots: dict[str, int] = {}
        self.keys: list[str] = []
        """By slot. A free slot's unit is not here."""
        self._free: list[int] = []
        self._units = np.zeros(0, _UNIT)
        self.values = Rings(VALUE, _VALUE_BYTES, MOST_VALUES)
        self.labels = Rings(LABEL, _LABEL_BYTES, MOST_LABELS)
        self._rings = (self.values, self.labels)
        self._inputs: Floats | None = np.zeros((0, inputs))
        """Each unit's newest, for as long as they fit."""
        self._surveyed = -np.inf
        self._reasons: dict[str, int] = {"": 0}
        self._newest_reasons: dict[int, str] = {}
        self.dropped = 0
        """The units that have made room for others."""

    def add_values(
        self,
        keys: Sequence[str],
        seen: Floats,
        values: Structs,
        reasons: Mapping[int, str],
        inputs: Any = None,
    ) -> None:
        """`values` lack their reasons, and have NaN for no time."""
        slots = self._slots_of(keys)
        values["is_timed"] = is_timed = ~np.isnan(values["time"])
        if not is_timed.all():
            values["time"][~is_timed] = seen[~is_timed]
        if reasons:
            self._note_reasons(slots, values, reasons)
        self.values.append(slots, values)
        self._units["seen"][slots], self._units["is_here"][slots] = seen, True
        if inputs is not None and self._inputs is not None:
            self._inputs[slots] = inputs

    def skip(self, key: str, count: int) -> None:
        """Count values that those added next would overwrite."""
        if count:
            slots = self._slots_of([key])
            self.values.counts[slots] += count

    def add_labels(self, keys: Sequence[str], decided: Structs) -> None:
        labels = np.empty(len(decided), LABEL)
        for name in LABEL.names or ():
            labels[name] = decided[name]
        self.labels.append(self._slots_of(keys), labels)

    def reconcile(self, held: Collection[str], since: float) -> None:
        """List the keys that the tasks held at the time `since`, even if they send nothing, and hide the others."""
        room = self._most_units - len(self.slots)
        self._enrol(list(islice((key for key in held if key not in self.slots), room)))
        slots = list(self.slots.values())
        is_held = np.fromiter(map(held.__contains__, self.slots), bool, len(slots))
        self._units["is_here"][slots] = is_held | (self._units["seen"][slots] > since)

    def units(self, now: float, key: str | None = None) -> Structs:
        """By slot, up to date. With a `key`, the others may be some seconds behind, which spares a large fleet."""
        units, is_wanted = self._units, np.ones(len(self._units), bool)
        if key is None or not 0 <= now - self._surveyed < _SURVEY_MILLISECONDS:
            self._surveyed = now
        else:
            is_wanted = np.arange(len(units)) == self.slots.get(key, -1)
        if len(slots := np.flatnonzero(is_wanted & (units["values"] != self.values.counts))):
            values, exist = self.values.latest(slots, _INTERVALS + 1)
            units["time"][slots], units["quality"][slots] = values["time"][:, -1], values["quality"][:, -1]
            units["interval"][slots] = _medians(np.abs(np.diff(values["time"])), exist[:, :-1])
            units["values"][slots] = self.values.counts[slots]
        if len(slots := np.flatnonzero(is_wanted & (units["labels"] != self.labels.counts))):
            self._score(slots)
            units["labels"][slots] = self.labels.counts[slots]
        return units

    def newest_inputs(self, key: str) -> Floats | None:
        slot = self.slots.get(key)
        if slot is None or self._inputs is None or not self.values.counts[slot]:
            return None
        inputs: Floats = self._inputs[slot].copy()
        return inputs

    def newest_reason(self, slot: int) -> str | None:
        return self._newest_reasons.get(slot) if self._units["quality"][slot] > 0 else None

    def reasons(self, codes: Iterable[int]) -> dict[int, str]:
        texts = list(self._reasons)
        return {code: texts[code] for code in codes if code}

    def _score(self, slots: Slots) -> None:
        units, (labels, exist) = self._units, self.labels.latest(slots, SCORED_LABELS)
        is_scored = exist & labels["is_scored"]
        units["scored"][slots] = count = is_scored.sum(axis=1)
        for error, rival in (("error", "value"), ("hold_last_error", "held_last")):
            misses = np.subtract(labels[rival], labels["label"], out=np.zeros(exist.shape), where=is_scored)
            units[error][slots] = np.sqrt(np.square(misses).sum(axis=1) / np.where(count, count, np.nan))
        # Only a label that met its sample has a score.
        is_met = exist & (labels["row"] >= 0)
        rows = np.flatnonzero(is_met.any(axis=1))
        last = -1 - is_met[rows, ::-1].argmax(axis=1)
        for name in ("drift", "is_drifting"):
            units[name][slots[rows]] = labels[name][rows, last]

    def _note_reasons(self, slots: Slots, values: Structs, reasons: Mapping[int, str]) -> None:
        rows = sorted(reasons)
        texts = [reasons[row][:_LONGEST_REASON] for row in rows]
        self._newest_reasons.update(zip(slots[rows].tolist(), texts, strict=True))
        new = [text for text in dict.fromkeys(texts) if text not in self._reasons]
        if len(self._reasons) + len(new) > _MOST_REASONS:
            # Reasons may quote values, so there is no end to them. Past values then lose theirs.
            self.values.erase("reason")
            self._reasons, new = {"": 0}, list(dict.fromkeys(texts[-_MOST_REASONS + 1 :]))
        for text in new:
            self._reasons.setdefault(text, len(self._reasons))
        values["reason"][rows] = [self._reasons.get(text, 0) for text in texts]

    def _slots_of(self, keys: Sequence[str]) -> Slots:
        try:
            if keys and keys[0] == keys[-1] and keys.count(keys[0]) == len(keys):
                return np.full(len(keys), self.slots[keys[0]])
            return np.fromiter(map(self.slots.__getitem__, keys), np.intp, len(keys))
        except KeyError:
            wanted = dict.fromkeys(keys)
            new = [key for key in wanted if key not in self.slots]
            if (excess := len(self.slots) + len(new) - self._most_units) > 0:
                self._drop(max(excess, self._most_units // 8), wanted)
            self._enrol(new)
            return self._slots_of(keys)

    def _drop(self, count: int, spared: Collection[str]) -> None:
        """Those that have been silent for longest."""
        oldest = self._units["seen"][: len(self.keys)].argsort(kind="stable").tolist()
        in_use = (slot for slot in oldest if self.slots.get(self.keys[slot]) == slot)
        slots = list(islice((slot for slot in in_use if self.keys[slot] not in spared), count))
        for slot in slots:
            del self.slots[self.keys[slot]]
            self._newest_reasons.pop(slot, None)
        self._units[slots] = np.zeros((), _UNIT)
        for rings in self._rings:
            rings.counts[slots] = 0
        self._free += slots
        self.dropped += len(slots)

    def _enrol(self, keys: list[str]) -> None:
        for key in keys:
            if self._free:
                self.slots[key] = slot = self._free.pop()
                self.keys[slot] = key
            else:
                self.slots[key] = len(self.keys)
                self.keys.append(key)
        if (needed := len(self.keys)) > len(self._units):
            size = max(needed, min(needed * 5 // 4, self._most_units))
            self._units = np.concatenate([self._units, np.zeros(size - len(self._units), _UNIT)])
            for rings in self._rings:
                rings.grow(size)
            if (inputs := self._inputs) is not None:
                fit = size * inputs.shape[1] * inputs.itemsize <= _INPUT_BYTES
                self._inputs = np.pad(inputs, ((0, size - len(inputs)), (0, 0))) if fit else None
        self._units[[self.slots[key] for key in keys]] = _NEW_UNIT


def _medians(numbers: Floats, exist: NDArray[np.bool_]) -> Floats:
    """Of each row, or NaN. `np.nanmedian` is far slower, and warns."""
    ordered = np.sort(np.where(exist, numbers, np.nan), axis=1)
    return np.take_along_axis(ordered, exist.sum(axis=1, keepdims=True) // 2, axis=1).ravel()
