"""The settings of the `rbf` and `fuzzy` steps, and what follows from them."""

import math
from abc import ABC
from datetime import timedelta
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, StrictBool, StrictFloat

from streamcell.operators.learning.learner import Floats
from streamcell.operators.preparation.history import Features, Lengths
from streamcell.operators.soft_sensor import labels
from streamcell.stream.contracts import Operator
from streamcell.stream.durations import Duration, milliseconds
from streamcell.stream.errors import InputError
from streamcell.stream.settings import FieldName, LocalPath, settings
from streamcell.stream.times import TimeField
from streamcell.stream.values import floats_of

MOST_INPUTS = 256

_Range = Annotated[list[StrictFloat], Field(min_length=2, max_length=2)]
_Time = Annotated[TimeField, BeforeValidator(lambda time: {"field": time} if isinstance(time, str) else time)]


@settings
class SampleSettings(Operator, ABC):
    inputs: Annotated[list[FieldName], Field(min_length=1, max_length=MOST_INPUTS)]
    target: FieldName | Annotated[list[FieldName], Field(min_length=1, max_length=MOST_INPUTS)]
    output: FieldName = "prediction"
    name: FieldName | None = None
    model: LocalPath | None = None
    """A model file from which each new key starts."""
    lags: Lengths = Field(default_factory=list)
    averages: Lengths = Field(default_factory=list)
    changes: Lengths = Field(default_factory=list)

    learn: StrictBool = True
    freeze_if: FieldName | None = None
    """While this field is true, the model does not change."""
    label_range: _Range | dict[FieldName, _Range] | None = None
    max_label_age: Duration | None = None

    repeats: Literal["auto", "learn", "skip"] = "auto"
    """What a label is that equals the one in the row before: a new reading, or a held value."""
    new_if: FieldName | None = None
    new_if_changed: FieldName | None = None
    sampled_at: _Time | None = None
    """When the label that a row carries was sampled, if not at the row's own time."""

    tolerance: Duration = timedelta(minutes=5)
    dead_time: Duration = timedelta()
    window: Duration = timedelta()
    max_wait: Duration = timedelta(days=3)
    max_waiting: Annotated[int, Field(ge=1, le=10_000_000, strict=True)] = 100_000

    def __post_init__(self) -> None:
        self.targets = [self.target] if isinstance(self.target, str) else self.target
        self.outputs = [f"{self.output}_{t}" for t in self.targets] if self.targets[1:] else [self.output]
        if own := [name for name in self.targets if name in self.inputs]:
            raise InputError(
                f"{own[0]!r} is both the target and one of the inputs, so each output would see its own label"
            )
        for setting, names in (("inputs", self.inputs), ("target", self.targets)):
            if twins := [name for name in names if names.count(name) > 1]:
                raise InputError(f"{twins[0]!r} is listed twice in {setting}")
        self.derived = Features(self.inputs, self.lags, self.averages, self.changes)
        self.features = self.derived.names
        """The names of the model's inputs."""
        if len(self.features) > MOST_INPUTS:
            raise InputError(
                f"with lags, averages and changes the model has {len(self.features)} inputs; the limit is {MOST_INPUTS}"
            )
        if sum(map(bool, (self.repeats != "auto", self.new_if, self.new_if_changed, self.sampled_at))) > 1:
            raise InputError("set only one of repeats, new_if, new_if_changed and sampled_at")
        if self.dead_time + self.window >= self.max_wait:
            raise InputError("max_wait must be longer than dead_time and window together")
        if isinstance(self.label_range, dict) and (others := self.label_range.keys() - self.targets):
            raise InputError(f"label_range names {min(others)!r}, which is not a target")
        self.rules = [self._rules(target) for target in self.targets]

    @property
    def state_name(self) -> str:
        return self.name or self.output

    def label_numbers(self, labels: list[Any]) -> Floats:
        """The labels as a learner takes them, with NaN for each that is none."""
        return floats_of(labels)

    def _rules(self, target: str) -> Floats:
        limits = self.label_range.get(target) if isinstance(self.label_range, dict) else self.label_range
        lowest, highest = limits or (-math.inf, math.inf)
        if not lowest < highest:
            raise InputError("label_range must be [lowest, highest]")
        newness = {"auto": labels.BY_HABIT, "learn": labels.ALWAYS, "skip": labels.WHEN_CHANGED}[self.repeats]
        if self.new_if or self.new_if_changed or self.sampled_at:
            newness = labels.BY_FLAG if self.new_if else labels.BY_STAMP
        rules = np.zeros(labels.RULES_WIDTH)
        for column, value in {
            labels.NEWNESS: newness,
            labels.LOWEST: lowest,
            labels.HIGHEST: highest,
            labels.LEARNS: self.learn,
            labels.MAX_AGE: math.inf if self.max_label_age is None else milliseconds(self.max_label_age),
            labels.TOLERANCE: milliseconds(self.tolerance),
            labels.DEAD_TIME: milliseconds(self.dead_time),
            labels.WINDOW: milliseconds(self.window),
            labels.MAX_WAIT: milliseconds(self.max_wait),
            labels.MAX_WAITING: self.max_waiting,
        }.items():
            rules[column] = value
        return rules
