"""A model step in a backtest. Its rivals are further steps of the flow, so that all meet the same labels."""

from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamcell.backtesting.findings import HOLD_LAST, LINEAR, MEAN, POINT, Findings
from streamcell.backtesting.linear import LinearStep
from streamcell.operators.learning.learner import DEVIATION, VALUE, Floats
from streamcell.operators.soft_sensor.fuzzy import FuzzyStep
from streamcell.operators.soft_sensor.keys import KeyGroups
from streamcell.operators.soft_sensor.layered import LayeredStep
from streamcell.operators.soft_sensor.layouts import Structs, blank, filled
from streamcell.operators.soft_sensor.meter import Served
from streamcell.operators.soft_sensor.settings import SampleSettings
from streamcell.operators.soft_sensor.step import SampleStep

_BLANK_POINT = blank(POINT)
_TRACE_ROWS, _TRACE_ROWS_OF_A_KEY = 3000, 1000


class Wanted(NamedTuple):
    """What is kept beside the figures."""

    charts: bool = False
    rules: bool = False
    """Those of a fuzzy model, which then runs beside an `rbf` one."""
    answers: bool = False


class Contest:
    def __init__(self, step: SampleStep, is_keyed: bool, wanted: Wanted) -> None:
        self.step = step
        self.steps = {step.type_name: step}
        if wanted.rules and step.type_name == "rbf":
            assert isinstance(step, LayeredStep)
            self.steps["fuzzy"] = self._rival(FuzzyStep, dynamics=step.dynamics, gains=step.gains)
        self.steps[LINEAR] = self._rival(LinearStep)
        trace_size = wanted.charts * (_TRACE_ROWS_OF_A_KEY if is_keyed else _TRACE_ROWS)
        self.findings = [Findings([*self.steps, HOLD_LAST, MEAN], trace_size) for _ in step.targets]
        self.answers: list[Floats] | None = [] if wanted.answers else None
        """For the first target, in the order of the rows."""
        self._seen: dict[tuple[str, int], Served] = {}
        for name, each in self.steps.items():
            for target, meter in enumerate(each.meter.targets):
                meter.watchers.append(partial(self._watch, name, target))

    def _rival(self, kind: Any, **own: Any) -> SampleStep:
        step, name = self.step, f"{self.step.state_name} beside {kind.type_name}"
        given = {field.name: getattr(step, field.name) for field in fields(SampleSettings)}
        rival: SampleStep = kind(
            **given | own | {"name": name, "scores": None, "learn": True, "share": step.is_shared}
        )
        rival.is_silent = True
        return rival

    def _watch(self, name: str, target: int, served: Served) -> None:
        self._seen[name, target] = served
        if name != LINEAR:
            return
        findings, seen = self.findings[target], [self._seen.pop((each, target)) for each in self.steps]
        own = seen[0]
        if self.answers is not None and not target and len(own.answers):
            self.answers.append(own.answers)
        groups = KeyGroups(own.keys)
        times, answers = groups.gathered(own.times), groups.gathered(own.answers)
        for key, (start, end) in groups.spans.items():
            self._note_rows(findings, key, times[start:end], answers[start:end])
        groups = KeyGroups(own.label_keys)
        labels = [groups.gathered(each.labels) for each in seen]
        for key, (start, end) in groups.spans.items():
            self._score(findings, key, [each[start:end] for each in labels])

    def _note_rows(self, findings: Findings, key: str, times: Floats, answers: Floats) -> None:
        found = findings.of(key)
        first, found.rows = found.rows, found.rows + len(times)
        if findings.trace_size:
            columns = {"value": answers[:, VALUE], "deviation": answers[:, DEVIATION]}
            found.served.add(
                filled(_BLANK_POINT, len(times), row=np.arange(first, found.rows), time=times, **columns)
            )

    def _score(self, findings: Findings, key: str, labels: list[Structs]) -> None:
        own, found = labels[0], findings.of(key)
        found.drift, found.is_drifting = own[-1][["drift", "is_drifting"]].item()
        served = np.column_stack([*(each["value"] for each in labels), own["held_last"], own["mean"]])
        is_scored = own["is_scored"] & np.isfinite(served).all(axis=1)
        if count := int(np.count_nonzero(is_scored)):
            points = filled(_BLANK_POINT, count, **{name: own[name][is_scored] for name in POINT.names or ()})
            findings.score(key, points, served[is_scored])
