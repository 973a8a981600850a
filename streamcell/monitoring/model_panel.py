"""A model step on the live page: a key's recent values, what its inputs do, and its rules or regions."""

import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, product
from typing import Any, NamedTuple, cast

import numpy as np

from streamcell.monitoring.region_map import region_map
from streamcell.operators.learning.learner import Floats, is_finite
from streamcell.operators.soft_sensor.layered import LayeredStep
from streamcell.operators.soft_sensor.sensor import Sensor
from streamcell.operators.soft_sensor.step import SampleStep
from streamcell.stream.batch import Batch
from streamcell.stream.state import KeyedState

POINTS = 300
MOST_KEYS = 64
_TRAIL = 120
_LATE_LABELS = 120
# Of keys that nobody looks at, so many records a second are kept, and so many at once.
_UNSEEN_RATE, _UNSEEN_BURST = 2, 64
_DESCRIBE_SECONDS = 1.0
# Describing a model holds up the engine, which gives it no more than this share of its time.
_DESCRIBE_SHARE = 0.02
_MOST_EFFECTS = 50
_NOT_DESCRIBED: dict[str, Any] = {
    "model": None,
    "model_bytes": 0,
    "effects": [],
    "unused": [],
    "is_drifting": False,
}


class Point(NamedTuple):
    time: int | None
    qualities: tuple[str | None, ...]
    """Each target's quality and reason."""
    numbers: list[float]
    """Each target's label, served value, deviation and rule, then the numeric inputs."""


@dataclass
class Trace:
    """Consecutive records of one key."""

    points: deque[Point] = field(default_factory=lambda: deque(maxlen=POINTS))
    gaps: int = 0
    """The panel's count of gaps, as long as none has fallen in this key's records."""
    updated: float = 0.0
    models: list[dict[str, Any]] = field(default_factory=list)
    """What is shown of each target's model."""
    describe_after: float = 0.0


class ModelPanel:
    def __init__(self, step: SampleStep) -> None:
        self._step = step
        self._has_rules = step.type_name == "fuzzy"
        pairs = zip(step.targets, step.outputs, strict=True)
        self._fields = [
            name for target, output in pairs for name in (target, output, f"{output}_std", f"{output}_rule")
        ]
        self._first_input = len(self._fields)
        self._fields += step.numeric_inputs
        self._qualities = [f"{output}_{name}" for output in step.outputs for name in ("quality", "reason")]
        self._traces: dict[str, Trace] = {}
        self._late = [deque[Any](maxlen=_LATE_LABELS) for _ in step.targets]
        for meter, late in zip(step.meter.targets, self._late, strict=True):
            meter.watchers.append(partial(_keep_late, late))
        self._gaps = 0
        self._spent_until = 0.0
        self.rests_until = 0.0
        """Until then, `take` would keep nothing of keys that are not followed."""

    @property
    def keys(self) -> list[str]:
        return list(self._traces)

    def updated(self, key: str | None) -> float:
        trace = self._traces.get(key or "")
        return trace.updated if trace else 0.0

    def take(self, batch: Batch, followed: Collection[str], now: float) -> None:
        """Keep the followed keys' records, and the others' while they come slowly."""
        self._spent_until = max(self._spent_until, now - _UNSEEN_BURST / _UNSEEN_RATE)
        allowance = (now - self._spent_until) * _UNSEEN_RATE
        if len(batch) <= allowance:
            self._spent_until += len(batch) / _UNSEEN_RATE
            self._keep(batch, range(len(batch)), followed)
            return
        self._gaps += 1
        if followed:
            for key in self._traces.keys() & followed:
                self._traces[key].gaps += 1
            rows = list(compress(range(len(batch)), map(followed.__contains__, batch.keys)))
            self._keep(batch, rows[-POINTS:], followed)
        if allowance >= 1:
            self._spent_until += 1 / _UNSEEN_RATE
            # One record, with a gap on either side, makes its key known to the viewer.
            if (key := batch.keys[row := self._gaps % len(batch)]) not in followed:
                self._keep(batch, [row], followed)
                self._traces[key].gaps -= 1
        if not followed:
            self.rests_until = self._spent_until + 1 / _UNSEEN_RATE

    def describe(self, followed: Collection[str], states: Sequence[KeyedState]) -> None:
        """Read the followed keys' models, if that is due. No step may be running on `states`."""
        for key, state in product(followed, states):
            if (sensor := self._step.sensor_at_hand(state, key)) is None:
                continue
            start, trace = time.monotonic(), self._trace(key, followed)
            if start >= trace.describe_after:
                trace.describe_after = start + _DESCRIBE_SECONDS
                inputs = self._numbers(trace.points)[:, self._first_input :]
                trace.models = [
                    self._description(sensor, place, inputs) for place in range(len(sensor.learners))
                ]
                trace.describe_after += (time.monotonic() - start) / _DESCRIBE_SHARE

    def content(self, key: str | None) -> dict[str, Any]:
        step, trace = self._step, self._traces.get(key or "", Trace())
        points, models = trace.points.copy(), trace.models
        numbers = self._numbers(points)
        times = [point.time for point in points]
        targets = []
        for place, meter in enumerate(step.meter.targets):
            actual, served, deviations, strongest = numbers[:, 4 * place : 4 * place + 4].T.tolist()
            late = [label for own, label in self._late[place].copy() if own == key and step.has_label_source]
            late_by_time = {label.time: float(label.label) for label in late if label.time is not None}
            described = models[place] if models else _NOT_DESCRIBED
            target = {
                "target": meter.target,
                "output": meter.output,
                "times": times,
                "served": served,
                "deviations": deviations,
                "strongest": strongest if self._has_rules else [],
                "actual": [late_by_time.get(*pair) for pair in zip(times, actual, strict=True)],  # type: ignore[arg-type]
                "qualities": [point.qualities[2 * place] for point in points],
                "reason": points[-1].qualities[2 * place + 1] if points else None,
                "late": {
                    "times": [float(label.time) for label in late],
                    "served": [float(label.value) for label in late],
                    "actual": [float(label.label) for label in late],
                },
                **described,
            }
            if (model := described["model"]) and not self._has_rules:
                target["trail"] = numbers[-_TRAIL:, self._first_input :][:, model["axes"]].tolist()
            targets.append(target)
        shown = ", ".join(step.inputs[:6]) + (f" and {len(step.inputs) - 6} more" if step.inputs[6:] else "")
        return {"type": step.type_name, "name": step.state_name, "inputs": shown, "targets": targets}

    def _keep(self, batch: Batch, rows: Sequence[int], followed: Collection[str]) -> None:
        kept = batch if len(rows) == len(batch) else batch.select(list(rows))
        numbers, qualities = (
            kept.numbers(self._fields).tolist(),
            zip(*map(kept.raw, self._qualities), strict=True),
        )
        now = time.time()
        for row, when, own, quality in zip(rows, kept.times, numbers, qualities, strict=True):
            trace = self._traces.get(batch.keys[row]) or self._trace(batch.keys[row], followed)
            if trace.gaps != self._gaps:
                trace.points.clear()
                trace.gaps = self._gaps
            trace.points.append(Point(when, quality, own))
            trace.updated = now

    def _trace(self, key: str, followed: Collection[str]) -> Trace:
        if key not in self._traces:
            if len(self._traces) >= MOST_KEYS:
                del self._traces[min(self._traces.keys() - followed, key=self.updated)]
            self._traces[key] = Trace()
        return self._traces[key]

    def _numbers(self, points: Collection[Point]) -> Floats:
        numbers = np.array([point.numbers for point in points], float).reshape(-1, len(self._fields))
        return np.where(is_finite(numbers), numbers, np.nan)

    def _description(self, sensor: Sensor, place: int, inputs: Floats) -> dict[str, Any]:
        step, learner = self._step, cast(Any, sensor.learners[place])
        described = _NOT_DESCRIBED | {
            "model_bytes": learner.nbytes,
            "is_drifting": bool(sensor.drifts[place]["is_drifting"]),
        }
        if not isinstance(step, LayeredStep):
            return described
        effects = step.effects(sensor, place)
        names = step.features_with(sensor.known).names if step.categories else step.features
        return described | {
            "model": [str(rule) for rule in learner.rules(names, step.targets[place])]
            if self._has_rules
            else region_map(learner, step, inputs),
            "effects": [each.words() for each in effects if each.effect.is_used][:_MOST_EFFECTS],
            "unused": [each.name for each in effects if not each.effect.is_used],
            "offset": learner.offset,
        }


def _keep_late(late: deque[Any], served: Any) -> None:
    late.extend(zip(served.label_keys[-8:], served.labels[-8:].copy().view(np.recarray), strict=True))
