"""What a backtest found of one model and target."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from functools import cached_property
from typing import Any

import numpy as np

from streamcell.backtesting.contest import Contest
from streamcell.backtesting.findings import MEAN
from streamcell.operators.learning.model import SampleModel
from streamcell.operators.soft_sensor.effects import InputEffect, gain_warnings
from streamcell.operators.soft_sensor.layered import LayeredStep
from streamcell.operators.soft_sensor.layouts import OUTCOME_NAMES
from streamcell.stream.errors import InputError
from streamcell.stream.state import KeyedState


@dataclass
class Setting:
    """What was replayed."""

    description: str
    rows: int
    key: str | None
    zone: tzinfo
    has_times: bool
    unreadable_rows: int = 0
    notes: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    as_toml: Callable[[str | None], str] | None = None
    """The step that starts from a model file, where no configuration has it already."""
    names: dict[str, str] = field(default_factory=dict)
    """The flow's and the step's, in a configuration."""


class Assessment:
    def __init__(
        self, contest: Contest, place: int, states: Mapping[str, KeyedState], setting: Setting
    ) -> None:
        self.step, self.setting, self.findings = contest.step, setting, contest.findings[place]
        self.target, self.kind = self.step.targets[place], self.step.type_name
        self.errors = self.findings.errors
        self.meter = self.step.meter.targets[place]
        self.predictions: dict[str, Any] = {}
        """From `backtest()`: each row's `value`, `deviation` and `quality`, in the table's own order."""
        self.saved_as: str | None = None
        self.spelling: Callable[[str], str] = str
        """Notes name settings. A command puts its options in their place."""
        self._contest, self._place, self._states = contest, place, states

    @cached_property
    def shown_key(self) -> str:
        """Where each key has a model of its own, the one whose model is described: that with the most labels."""
        return max(self.findings.keys, key=lambda key: self.findings.keys[key].errors.scored)

    @cached_property
    def labels(self) -> dict[str, int]:
        """What became of them. Those that still wait for a sample will get none now."""
        state, counts = self._states[self.step.state_name], self.meter.labels
        counts["held"] -= self.meter.confirmed
        if self.step.has_label_source or self.step.is_shifted or self.step.delay:
            for join in (self.step.sensor_in(state, key).join for key in state if key is not None):
                counts["unmatched"] += (
                    int(np.count_nonzero(join.pending["target"] == self._place)) if join else 0
                )
        strays = state.peek(None).strays.state()["labels"]
        counts["unknown_key"] += int(np.count_nonzero(strays["target"] == self._place))
        return {name: counts[name] for name in OUTCOME_NAMES if counts[name]}

    @cached_property
    def effects(self) -> list[InputEffect]:
        """Each input's gain, dead time and time constant, the surest first."""
        if not isinstance(self.step, LayeredStep):
            return []
        sensor = self.step.sensor_in(self._states[self.step.state_name], self.shown_key)
        found = self.step.effects(sensor, self._place)
        return sorted(found, key=lambda each: (not each.effect.is_used, -round(each.effect.confidence, 2)))

    @property
    def knows_nothing(self) -> bool:
        """Whether the running mean of the labels does as well, in the second half."""
        return not (self.errors.beats(MEAN) or self.is_swamped)

    @property
    def is_swamped(self) -> bool:
        """Whether wild labels hide what the model knows."""
        return "held" in self.labels and self.errors.is_swamped and not self.errors.beats(MEAN)

    @property
    def notes(self) -> list[str]:
        """What a reader should know before trusting the figures."""
        notes, labels = list(self.setting.notes), self.labels
        if unmatched := labels.get("unmatched"):
            cause = "their id" if self.step.joins_by_id else "a time within `tolerance`; check the time zones"
            notes.append(f"{unmatched:,} label(s) found no waiting row with {cause}")
        if (
            repeated := labels.get("repeated", 0)
        ) > 0.2 * self.errors.scored and not self.step.has_label_source:
            notes.append(
                f"{repeated:,} label(s) repeat the row before, and were taken for a held value: neither learned "
                "nor scored. If each is a new reading, set `repeats` to learn"
            )
        if held := labels.get("held"):
            notes.append(
                f"{held:,} wild label(s) count in the errors; if they are mistakes, set `label_range`"
            )
        if strays := labels.get("unknown_key"):
            notes.append(f"{strays:,} label(s) have a value of {self.setting.key} that no row has")
        if 0 < self.errors.scored < 30:
            notes.append(f"only {self.errors.scored} label(s) were scored, too few to judge by")
        if self.errors.scored and not self.knows_nothing:
            notes += gain_warnings(self.effects, getattr(self.step, "gains", {}), self.target)
        return list(map(self.spelling, notes))

    def why_nothing_was_scored(self) -> str:
        if notes := [note for note in self.notes if "several units" not in note]:
            return ". Also, ".join(notes[:2])
        if learned := self.labels.get("learned"):
            return f"all {learned:,} came after the rows that they could have helped to predict"
        if self.labels.keys() == {"suspect"} and (ranges := getattr(self.step, "input_range", None)):
            return f"every labelled row is suspect; check the `input_range` of {', '.join(ranges)}"
        if self.labels.keys() - {"not_a_number"}:
            return ", ".join(f"{count:,} {name}" for name, count in self.labels.items())
        return "the column has no numbers" + " for these ids" * self.step.joins_by_id

    def model(self, kind: str | None = None, key: str | None = None) -> SampleModel:
        """As it stands after the last row: the one that the keys share, or that of `key`."""
        step = self._contest.steps.get(kind or self.kind)
        if not isinstance(step, LayeredStep):
            raise InputError(f"this backtest has no {kind or 'rbf or fuzzy'} model")
        if not step.is_shared and (key or "") not in self.findings.keys:
            raise InputError("each key has a model of its own; name one that the table has, or set `share`")
        return step.model_from(self._states[step.state_name].peek(None if step.is_shared else key or ""))
