"""Adds a model's answers to the records: each value, its quality, and why that is not good."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning.learner import CULPRIT, QUALITY, REASON, REASONS, VALUE, Floats, is_finite
from streamcell.operators.soft_sensor.categories import category_of
from streamcell.operators.soft_sensor.settings import SampleSettings
from streamcell.stream.batch import Batch
from streamcell.stream.durations import spelled
from streamcell.stream.errors import shown
from streamcell.stream.quality import BAD_INPUT, EXTRAPOLATING, QUALITY_NAMES, STALE, SUSPECT, WARMING_UP

_MOST_NAMED = 5
_NAMES = np.array(QUALITY_NAMES, object)


class Written(NamedTuple):
    inputs: Floats
    answers: Floats
    qualities: NDArray[np.intp]
    reasons: dict[int, str]


class AnswerWriter:
    def __init__(self, step: SampleSettings) -> None:
        self._step = step
        self._owners = [step.encoding.owners[source] for source in step.derived.sources]
        self._usual_reasons = {
            STALE: f"no label within {step.max_label_age and spelled(step.max_label_age)}",
            EXTRAPOLATING: "the inputs lie outside what has been learned",
            SUSPECT: "an input is in doubt",
            WARMING_UP: "too few labels have been learned"
            + ", or too few rows seen" * bool(step.derived.depth),
        }

    def write(
        self, batch: Batch, output: str, inputs: Floats, answers: Floats, details: dict[str, Any]
    ) -> Written:
        quality = answers[:, QUALITY].astype(np.intp)
        reasons = self._reasons(batch, inputs, answers, quality) if quality.any() else {}
        batch.qualities |= dict.fromkeys([output, *details], quality)
        batch.add(output, answers[:, VALUE])
        for name, column in details.items():
            batch.add(name, column)
        batch.add(f"{output}_quality", _NAMES[quality].tolist())
        if reasons:
            batch.add_at(f"{output}_reason", reasons)
        is_all_bad = len(reasons) == len(batch) and quality.min() == BAD_INPUT
        for name in self._step.inputs if is_all_bad else ():
            if not batch.rows_with(name):
                step = self._step.state_name
                batch.unusable = f"step {step} needs the input {name!r}, and the record has no such field"
                break
        return Written(inputs, answers, quality, reasons)

    def _reasons(self, batch: Batch, inputs: Floats, answers: Floats, quality: Any) -> dict[int, str]:
        rows = quality.nonzero()[0]
        earlier = [
            (name, given) for name, given in batch.qualities.items() if name in self._step.encoding.spans
        ]
        causes = zip(
            quality[rows].tolist(), *answers[rows][:, [REASON, CULPRIT]].astype(int).T.tolist(), strict=True
        )
        texts: dict[tuple[int, int, int], str] = {}
        reasons = {}
        for row, cause in zip(rows.tolist(), causes, strict=True):
            code, reason, culprit = cause
            if code == BAD_INPUT:
                quality[row], reasons[row] = self._why_bad(batch, row, inputs[row], culprit)
            elif code == SUSPECT and row in batch.suspect:
                reasons[row] = batch.suspect[row]
            elif names := [name for name, given in earlier if given[row] == code]:
                reasons[row] = f"{names[0]} is {QUALITY_NAMES[code]}"
            else:
                if cause not in texts:
                    name = self._owners[culprit] if culprit >= 0 else "an input"
                    texts[cause] = REASONS[reason].format(input=name) if reason else self._usual_reasons[code]
                reasons[row] = texts[cause]
        return reasons

    def _why_bad(self, batch: Batch, row: int, inputs: Floats, culprit: int) -> tuple[int, str]:
        """A row's quality and reason. It is not bad if it only lacks values of steps that are warming up."""
        owners = self._step.encoding.owners
        names = [owners[column] for column in (~is_finite(inputs)).nonzero()[0].tolist()]
        names = list(
            dict.fromkeys(sorted(names, key=lambda name: culprit < 0 or name != self._owners[culprit]))
        )
        bad = [
            name for name in names if name not in batch.qualities or batch.qualities[name][row] != WARMING_UP
        ]
        if names and not bad:
            return WARMING_UP, f"{names[0]} is warming_up"
        reasons = [self._why_unusable(batch, row, name) for name in bad[:_MOST_NAMED]]
        if len(bad) > _MOST_NAMED:
            reasons.append(f"and {len(bad) - _MOST_NAMED} more")
        return BAD_INPUT, "; ".join(reasons) or "an average or a change of the inputs is too large"

    def _why_unusable(self, batch: Batch, row: int, name: str) -> str:
        if slots := self._step.encoding.slots.get(name):
            one = batch.select([row])
            if (value := category_of(one.raw(name)[0])) and not one.faults(name):
                return (
                    f"{name} is {shown(value)}, and has had {slots} other values; "
                    f"allow more with categories = {{ {name} = {2 * slots} }}"
                )
        return batch.why_unusable(row, name)
