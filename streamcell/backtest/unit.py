"""One key's sensor in a backtest. Its rivals are further learners of the same target, so all get the same labels."""

from collections.abc import Mapping

import numpy as np

from streamcell.backtest.block import Block
from streamcell.backtest.findings import PREDICTED, Findings, Trace
from streamcell.backtest.linear import LinearLearner
from streamcell.backtest.plan import Plan
from streamcell.operators.jit import kernel
from streamcell.operators.learning.learner import (
    DETAIL,
    DUE,
    LABEL,
    QUALITY,
    QUALITY_NAMES,
    RECEIPT,
    REPLACES,
    VALUE,
    Floats,
    Learner,
)
from streamcell.operators.soft_sensor.labels import (
    ANSWERED,
    DELAY,
    HELD_LAST,
    MAX_WAIT,
    MAX_WAITING,
    TIME,
    tally,
)
from streamcell.operators.soft_sensor.matching import TARGET
from streamcell.operators.soft_sensor.meter import UNMATCHED
from streamcell.operators.soft_sensor.sensor import Outcome, Sensor
from streamcell.operators.soft_sensor.step import SampleStep


class Unit:
    def __init__(
        self, key: str, plan: Plan, steps: Mapping[str, SampleStep], rules: Floats, findings: Findings
    ) -> None:
        self.key = key
        self._plan = plan
        self._findings = findings
        self._rules = rules.copy()
        if plan.delay:
            self._rules[[DELAY, MAX_WAITING, MAX_WAIT]] = plan.delay, plan.delay + 1, np.inf
        width = len(plan.step.features)
        learners: list[Learner] = [step.template.new_learner(width) for step in steps.values()]
        learners.append(LinearLearner(width))
        self.sensor = Sensor(
            learners, [self._rules] * len(learners), plan.step.derived.new_history(), plan.waits
        )
        self._meter = plan.step.meter.targets[0]
        self._counts = [self._meter.label_counts, *(self._meter.label_counts.copy() for _ in learners[1:])]
        self.inputs, self.predictions, self.labels = Trace(len(plan.step.inputs)), Trace(4), Trace(5)
        self._served = np.empty((0, 4))
        self._errors = np.zeros(2)

    def finish(self, nothing: Block) -> None:
        if self._plan.delay:
            # The last labels would still have come.
            self._rules[DELAY] = 0
            self.advance(nothing)
        if join := self.sensor.join:
            self._meter.label_counts[UNMATCHED] += np.count_nonzero(join.early[:, TARGET] == 0)

    def advance(self, block: Block) -> None:
        sensor, count = self.sensor, len(self.sensor.learners)
        claims = np.repeat(block.claims, count, axis=0)
        claims[:, TARGET] = np.arange(len(claims)) % count
        first = sensor.rows
        outcomes = sensor.advance(
            block.inputs, np.tile(block.labels, (count, 1)), block.facts, claims, self._counts
        )
        answers, events = outcomes[0]
        spreads = (
            answers[:, DETAIL]
            if self._plan.kind == "rbf"
            else _recent_errors(self._errors, events, len(answers))
        )
        served = np.column_stack(
            [np.arange(first, sensor.rows), block.facts[:, TIME], answers[:, VALUE], spreads]
        )
        self.predictions.add(served)
        self.inputs.add(block.inputs)
        self._meter.quality_counts += np.bincount(
            answers[:, QUALITY].astype(np.intp), minlength=len(QUALITY_NAMES)
        )
        tally(events, self._meter.label_counts, self._meter.score)
        self._score(served, outcomes)

    def _score(self, served: Floats, outcomes: list[Outcome]) -> None:
        """Against what was served for each label's sample, which may have been in an earlier block."""
        join, events = self.sensor.join, outcomes[0][1]
        if join:
            self._served = served = (
                np.concatenate([self._served, served])[-join.end :] if join.end else served
            )
        labels = np.column_stack([served[events[:, RECEIPT].astype(np.intp)], events[:, LABEL]])
        labels[:, PREDICTED] = events[:, ANSWERED]
        values = np.array([*(own[:, ANSWERED] for _, own in outcomes), events[:, HELD_LAST]])
        if not (is_scored := np.isnan(events[:, REPLACES]) & np.isfinite(values).all(axis=0)).all():
            labels, values = labels[is_scored], values[:, is_scored]
        if len(labels):
            self._findings.score(labels, values)
            self.labels.add(labels)


@kernel()
def _recent_errors(errors: Floats, events: Floats, rows: int) -> Floats:
    """For a model without an interval of its own: the RMSE over the last 100 or so labels known at each row."""
    spreads, taken = np.empty(rows), 0
    for row in range(rows + 1):
        while taken < len(events) and events[taken, DUE] <= row:
            error = events[taken, LABEL] - events[taken, ANSWERED]
            if np.isfinite(error):
                errors[0] += 1
                errors[1] += (error * error - errors[1]) / min(errors[0], 100.0)
            taken += 1
        if row < rows:
            spreads[row] = np.sqrt(errors[1]) if errors[0] >= 5 else np.nan
    return spreads
