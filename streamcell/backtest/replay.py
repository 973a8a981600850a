"""Runs a backtest, key after key, and says what it found."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from streamcell.backtest.findings import Findings
from streamcell.backtest.plan import Plan
from streamcell.backtest.reading import Reading
from streamcell.backtest.unit import Unit
from streamcell.operators.learning.model import SampleModel
from streamcell.stream.errors import InputError

LINEAR, HOLD_LAST = "linear", "hold-last"


class KeyFindings(NamedTuple):
    rows: int
    scored: int
    rmse: float
    hold_last_rmse: float


class Replay:
    shown: Unit
    """The first key that had a label scored. It alone keeps its models, and is in the charts."""

    def __init__(self, plan: Plan, with_rules: bool = False) -> None:
        """`with_rules` adds a fuzzy model, if the one under test is not."""
        self.plan = plan
        step = plan.step
        self.steps = {plan.kind: step}
        if with_rules and plan.kind != "fuzzy":
            self.steps["fuzzy"] = plan.new_step("fuzzy")
        self.reading = Reading(plan)
        self.meter = step.meter.targets[0]
        self.findings = Findings([*self.steps, LINEAR, HOLD_LAST])
        self.keys: dict[str, KeyFindings] = {}
        """Those that had a label scored."""

    def run(self, progress: Callable[[float], None] = lambda share: None) -> None:
        for key, blocks in self.reading:
            unit, before = (
                Unit(key, self.plan, self.steps, self.reading.rules, self.findings),
                self.findings.sums,
            )
            block = None
            for block in blocks:
                unit.advance(block)
                progress(block.progress)
            if block is not None:
                unit.finish(block[:0])
            scored, own, *_, hold_last = (self.findings.sums - before).tolist()
            if scored:
                self.shown = self.shown if self.keys else unit
                errors = (math.sqrt(max(0.0, total) / scored) for total in (own, hold_last))
                self.keys[key] = KeyFindings(unit.sensor.rows, round(scored), *errors)
        if not self.findings.scored:
            raise InputError(f"no label of {self.plan.target} could be scored: {self._why_nothing()}")

    def model(self, kind: str) -> SampleModel:
        """That of the key that is shown, as it stands after the last row."""
        step = self.steps[kind]
        learner = self.shown.sensor.learners[list(self.steps).index(kind)]
        return step.template.clone().adopt([learner], step.features, step.targets)

    @property
    def labels(self) -> dict[str, int]:
        """What became of them."""
        return {name: count for name, count in self.meter.labels.items() if count}

    def summary(self) -> dict[str, Any]:
        findings, rmse, kind = self.findings, self.findings.rmse, self.plan.kind
        return {
            "rows": self.reading.rows,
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
            "keys": {key: found._asdict() for key, found in self.keys.items()} if self.plan.key else None,
            "labels": self.labels,
            "qualities": self.meter.qualities,
            "unreadable_rows": self.reading.unreadable.count,
            "notes": self.notes(),
        }

    def notes(self) -> list[str]:
        """What a reader should know before trusting the figures."""
        notes, labels, reading = [], self.labels, self.reading
        if reading.unreadable.count:
            notes.append(f"{reading.unreadable.count:,} row(s) could not be read; {reading.unreadable.first}")
        for name, trouble in sorted(reading.unusable.items(), key=lambda item: -item[1].count)[:5]:
            if trouble.count:
                hint = ". List --inputs without it to use those rows" * (trouble.count > 0.2 * reading.rows)
                notes.append(f"{name} has no number in {trouble.count:,} row(s); {trouble.first}{hint}")
        if reading.marker:
            name, number = reading.marker
            notes.append(
                f"{name} has {number:.0f}, far from its other values; for no value, pass --missing {number:.0f}"
            )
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
        if strays := labels.get("unknown_key"):
            notes.append(f"{strays:,} label(s) have a value of {self.plan.key} that no row has")
        if pooled := self.plan.pooled_column():
            notes.append(
                f"{pooled} seems to name several units, which share one model here; if so, pass --key"
            )
        if 0 < self.findings.scored < 30:
            notes.append(f"only {self.findings.scored} label(s) were scored, too few to judge by")
        return notes

    def _why_nothing(self) -> str:
        if notes := [note for note in self.notes() if "--key" not in note]:
            return ". Also, ".join(notes[:2])
        if self.labels.get("learned"):
            return (
                f"all {self.labels['learned']:,} came after the rows that they could have helped to predict"
            )
        if self.labels.keys() - {"not_a_number"}:
            return ", ".join(f"{count:,} {name}" for name, count in self.labels.items())
        return "the column has no numbers" + " for these ids" * bool(self.plan.sample_id)
