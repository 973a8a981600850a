"""A model step in a backtest. Its rivals are further steps of the flow, so that all meet the same labels."""

from collections import defaultdict
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamcell.backtesting.findings import HOLD_LAST, LINEAR, MEAN, POINT, Findings
from streamcell.backtesting.linear import LinearStep
from streamcell.operators.learning.learner import DEVIATION, VALUE, Floats
from streamcell.operators.soft_sensor.fuzzy import FuzzyStep
from streamcell.operators.soft_sensor.layered import LayeredStep
from streamcell.operators.soft_sensor.layouts import Structs, blank, filled, joined
from streamcell.operators.soft_sensor.meter import Progress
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
        """For the first target, in the order of the keys' turns."""
        self._seen: dict[str, list[Progress]] = {}
        for name, each in self.steps.items():
            each.meter.observers.append(partial(self._observe, name))

    def _rival(self, kind: Any, **own: Any) -> SampleStep:
        step, name = self.step, f"{self.step.state_name} beside {kind.type_name}"
        given = {field.name: getattr(step, field.name) for field in fields(SampleSettings)}
        rival: SampleStep = kind(
            **given | own | {"name": name, "scores": None, "learn": True, "share": step.is_shared}
        )
        rival.is_silent = True
        return rival

    def _observe(self, name: str, progress: list[Progress]) -> None:
        self._seen[name] = progress
        if name != LINEAR:
            return
        turns: dict[tuple[int, str], list[tuple[Progress, ...]]] = defaultdict(list)
        for turn in zip(*(self._seen.pop(each) for each in self.steps), strict=True):
            turns[turn[0].target, turn[0].key].append(turn)
            if self.answers is not None and not turn[0].target:
                self.answers.append(turn[0].answers)
        for (target, key), own in turns.items():
            self._note_rows(self.findings[target], key, [turn[0] for turn in own])
            if labelled := [turn for turn in own if len(turn[0].labels)]:
                labels = [joined([each.labels for each in parts]) for parts in zip(*labelled, strict=True)]
                self._score(self.findings[target], key, labels)

    def _note_rows(self, findings: Findings, key: str, turns: list[Progress]) -> None:
        found, first = findings.of(key), turns[0].first_row
        found.rows = turns[-1].first_row + len(turns[-1].answers)
        if findings.trace_size and found.rows > first:
            answers = np.concatenate([turn.answers for turn in turns])
            columns = {"value": answers[:, VALUE], "deviation": answers[:, DEVIATION]}
            times = joined([turn.samples for turn in turns])["time"]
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
