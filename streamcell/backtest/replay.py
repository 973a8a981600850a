"""Drives one sensor through a table. Its rivals are further learners of the same target, so all get the same labels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from operators.jit import kernel
from operators.learning.learner import (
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
from operators.learning.model import SampleModel
from operators.samples.labels import ANSWERED, DELAY, HELD_LAST, MAX_WAIT, MAX_WAITING, TIME, tally
from operators.samples.matching import TARGET
from operators.samples.sensor import Outcome, Sensor
from stream.errors import InputError
from streamcell.backtest.blocks import Block, Blocks
from streamcell.backtest.findings import PREDICTED, Findings, Trace
from streamcell.backtest.linear import LinearLearner
from streamcell.backtest.plan import Plan

LINEAR, HOLD_LAST = "linear", "hold-last"


class Replay:
    def __init__(self, plan: Plan, with_rules: bool = False) -> None:
        """`with_rules` adds a fuzzy model, if the one under test is not."""
        self.plan = plan
        step = plan.step
        self.steps = {plan.kind: step}
        if with_rules and plan.kind != "fuzzy":
            self.steps["fuzzy"] = plan.new_step("fuzzy")
        width = len(step.features)
        learners: list[Learner] = [each.template.new_learner(width) for each in self.steps.values()]
        learners.append(LinearLearner(width))
        self.blocks = Blocks(plan)
        self._rules = self.blocks.rules
        if plan.delay:
            self._rules[[DELAY, MAX_WAITING, MAX_WAIT]] = plan.delay, plan.delay + 1, np.inf
        self._sensor = Sensor(
            learners, [self._rules] * len(learners), step.derived.new_history(), self.blocks.waits
        )
        self.meter = step.meter.targets[0]
        self._counts = [self.meter.label_counts, *(self.meter.label_counts.copy() for _ in learners[1:])]
        self.findings = Findings([*self.steps, LINEAR, HOLD_LAST])
        self.inputs = Trace(len(step.inputs))
        self._served = np.empty((0, 4))
        self._errors = np.zeros(2)

    def run(self, progress: Callable[[float], None] = lambda share: None) -> None:
        block = None
        for block in self.blocks:
            self._advance(block)
            progress(block.progress)
        if block and self.plan.delay:
            # The last labels would still have come.
            self._rules[DELAY] = 0
            self._advance(Block(block.inputs[:0], block.labels[:0], block.facts[:0], 1.0))
        if not self.findings.scored:
            raise InputError(f"no label of {self.plan.target} could be scored: {self._why_nothing()}")

    def model(self, kind: str) -> SampleModel:
        """As it stands after the last row."""
        step = self.steps[kind]
        learner = self._sensor.learners[list(self.steps).index(kind)]
        return step.template.clone().adopt([learner], step.features, step.targets)

    @property
    def labels(self) -> dict[str, int]:
        """What became of them."""
        outcomes, join = self.meter.labels, self._sensor.join
        outcomes["unmatched"] += int(np.count_nonzero(join.early[:, TARGET] == 0)) if join else 0
        return {name: count for name, count in outcomes.items() if count}

    def summary(self) -> dict[str, Any]:
        findings, rmse, kind = self.findings, self.findings.rmse, self.plan.kind
        return {
            "rows": self.blocks.rows,
            "rmse": rmse[kind],
            "hold_last_rmse": rmse[HOLD_LAST],
            "linear_rmse": rmse[LINEAR],
            "second_half_rmse": findings.late_rmse[kind],
            "mae": findings.mae[kind],
            "target_std": findings.label_deviation,
            "interval_coverage": findings.coverage,
            "scored": findings.scored,
            "type": kind,
            "target": self.plan.target,
            "inputs": self.plan.inputs,
            "labels": self.labels,
            "qualities": self.meter.qualities,
            "unreadable_rows": self.blocks.unreadable.count,
            "notes": self.notes(),
        }

    def notes(self) -> list[str]:
        """What a reader should know before trusting the figures."""
        notes, labels, blocks = [], self.labels, self.blocks
        if blocks.unreadable.count:
            notes.append(f"{blocks.unreadable.count:,} row(s) could not be read; {blocks.unreadable.first}")
        for name, trouble in sorted(blocks.unusable.items(), key=lambda item: -item[1].count)[:5]:
            if trouble.count:
                hint = ". List --inputs without it to use those rows" * (trouble.count > 0.2 * blocks.rows)
                notes.append(f"{name} has no number in {trouble.count:,} row(s); {trouble.first}{hint}")
        if unmatched := labels.get("unmatched"):
            cause = "their id" if self.plan.sample_id else "a time within --tolerance; check the time zones"
            notes.append(f"{unmatched:,} label(s) found no waiting row with {cause}")
        if (repeated := labels.get("repeated", 0)) > 0.2 * self.findings.scored and not self.plan.lab:
            notes.append(
                f"{repeated:,} label(s) repeat the row before, and were taken for a held value: neither learned "
                "nor scored. If each is a new reading, pass --repeats learn"
            )
        if held := labels.get("held"):
            notes.append(
                f"{held:,} wild label(s) count in the errors; if they are mistakes, set --label-range"
            )
        if 0 < self.findings.scored < 30:
            notes.append(f"only {self.findings.scored} label(s) were scored, too few to judge by")
        return notes

    def _advance(self, block: Block) -> None:
        sensor, count = self._sensor, len(self._sensor.learners)
        claims = np.repeat(block.claims, count, axis=0)
        claims[:, TARGET] = np.arange(len(claims)) % count
        first = sensor.rows
        outcomes = sensor.advance(
            block.inputs, np.tile(block.labels, (count, 1)), block.facts, claims, self._counts
        )
        answers, events = outcomes[0]
        spreads = (
            answers[:, DETAIL]
            if self.plan.kind == "rbf"
            else _recent_errors(self._errors, events, len(answers))
        )
        served = np.column_stack(
            [np.arange(first, sensor.rows), block.facts[:, TIME], answers[:, VALUE], spreads]
        )
        self.findings.predictions.add(served)
        self.inputs.add(block.inputs)
        self.meter.quality_counts += np.bincount(
            answers[:, QUALITY].astype(np.intp), minlength=len(QUALITY_NAMES)
        )
        tally(events, self.meter.label_counts, self.meter.score)
        self._score(served, outcomes)

    def _score(self, served: Floats, outcomes: list[Outcome]) -> None:
        """Against what was served for each label's sample, which may have been in an earlier block."""
        join, events = self._sensor.join, outcomes[0][1]
        if join:
            self._served = served = (
                np.concatenate([self._served, served])[-join.end :] if join.end else served
            )
        is_first = np.isnan(events[:, REPLACES])
        labels = np.column_stack([served[events[:, RECEIPT].astype(np.intp)], events[:, LABEL]])
        labels[:, PREDICTED] = events[:, ANSWERED]
        values = np.array([*(own[:, ANSWERED] for _, own in outcomes), events[:, HELD_LAST]])
        self.findings.score(
            *((labels, values) if is_first.all() else (labels[is_first], values[:, is_first]))
        )

    def _why_nothing(self) -> str:
        if notes := self.notes():
            return notes[0]
        if self.labels.get("learned"):
            return (
                f"all {self.labels['learned']:,} came after the rows that they could have helped to predict"
            )
        if self.labels:
            return ", ".join(f"{count:,} {name}" for name, count in self.labels.items())
        return "the column has no numbers" + " for these ids" * bool(self.plan.sample_id)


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
