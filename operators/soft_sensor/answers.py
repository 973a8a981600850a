"""Adds a model's answers to the records: each value, its quality, and why that is not good."""

from typing import Any

import numpy as np

from streamcell.operators.learning.learner import (
    BAD_INPUT,
    EXTRAPOLATING,
    LARGEST_NUMBER,
    QUALITY,
    QUALITY_NAMES,
    STALE,
    VALUE,
    WARMING_UP,
    Floats,
)
from streamcell.operators.soft_sensor.meter import TargetMeter
from streamcell.operators.soft_sensor.settings import SampleSettings
from streamcell.stream.batch import Batch
from streamcell.stream.durations import spelled
from streamcell.stream.validity import Validity
from streamcell.stream.values import has_field

_MOST_NAMED = 5


class AnswerWriter:
    def __init__(self, step: SampleSettings, validity: Validity) -> None:
        self._step_name, self._inputs = step.state_name, step.inputs
        self._validity = validity
        self._reasons = {
            STALE: f"no label within {step.max_label_age and spelled(step.max_label_age)}",
            EXTRAPOLATING: "the inputs lie outside what has been learned",
            WARMING_UP: "too few labels have been learned"
            + ", or too few rows seen" * bool(step.derived.depth),
        }

    def write(
        self, batch: Batch, meter: TargetMeter, inputs: Floats, answers: Floats, details: dict[str, Any]
    ) -> None:
        output = meter.output
        quality = answers[:, QUALITY].astype(np.intp)
        inherited = [(name, batch.qualities[name]) for name in self._inputs if name in batch.qualities]
        reasons: dict[int, str] = {}
        for name, given in inherited:
            for row in np.flatnonzero(given > quality).tolist():
                reasons[row] = f"{name} is {QUALITY_NAMES[given[row]]}"
            np.maximum(quality, given, out=quality)
        rows = quality.nonzero()[0].tolist()
        texts = ["good"] * len(batch)
        for row in rows:
            if quality[row] == BAD_INPUT:
                quality[row], reasons[row] = self._why_bad(batch, row, inputs[row].tolist())
            texts[row] = QUALITY_NAMES[quality[row]]
        batch.qualities[output] = quality
        batch.add(output, answers[:, VALUE])
        for name, column in details.items():
            batch.add(name, column)
        batch.add(f"{output}_quality", texts)
        for row in rows:
            batch.records[row][f"{output}_reason"] = reasons.get(row) or self._reasons[quality[row]]
        if not (batch.is_replay or batch.is_query):
            meter.quality_counts += np.bincount(quality, minlength=len(QUALITY_NAMES))
        if len(rows) == len(batch) and quality.min() == BAD_INPUT:
            for name in self._inputs:
                if not any(has_field(record, name) for record in batch.records):
                    batch.unusable = (
                        f"step {self._step_name} needs the input {name!r}, and the record has no such field"
                    )

    def _why_bad(self, batch: Batch, row: int, inputs: list[float]) -> tuple[int, str]:
        """A row's quality and reason. It is not bad if it only lacks values of steps that are warming up."""
        names = [name for name, x in zip(self._inputs, inputs, strict=True) if not abs(x) <= LARGEST_NUMBER]
        bad = [
            name for name in names if name not in batch.qualities or batch.qualities[name][row] != WARMING_UP
        ]
        if names and not bad:
            return WARMING_UP, f"{names[0]} is warming_up"
        reasons = [self._validity.why_unusable(batch.records[row], name) for name in bad[:_MOST_NAMED]]
        if len(bad) > _MOST_NAMED:
            reasons.append(f"and {len(bad) - _MOST_NAMED} more")
        return BAD_INPUT, "; ".join(reasons) or "an average or a change of the inputs is too large"
