"""The settings that every model step has, and what follows from them."""

import math
from abc import ABC
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictFloat

from streamcell.operators.learning.learner import Floats
from streamcell.operators.preparation.history import Features, Lengths
from streamcell.operators.soft_sensor import layouts
from streamcell.operators.soft_sensor.categories import USUAL_SLOTS, Categories, Known
from streamcell.operators.soft_sensor.layouts import Struct
from streamcell.stream.contracts import Operator, Sinks
from streamcell.stream.durations import Duration, milliseconds
from streamcell.stream.errors import InputError
from streamcell.stream.settings import FieldName, settings
from streamcell.stream.times import TimeField
from streamcell.stream.values import floats_of

MOST_INPUTS = 1000
_MOST_TARGETS = 256


def _rising(bounds: list[float]) -> list[float]:
    if not bounds[0] < bounds[1]:
        raise InputError("it should be [lowest, highest]")
    return bounds


Range = Annotated[list[StrictFloat], Field(min_length=2, max_length=2), AfterValidator(_rising)]
_Time = Annotated[TimeField, BeforeValidator(lambda time: {"field": time} if isinstance(time, str) else time)]
_Slots = Annotated[int, Field(ge=2, le=256, strict=True)]


@settings
class SampleSettings(Operator, ABC):
    inputs: Annotated[list[FieldName], Field(min_length=1, max_length=MOST_INPUTS)]
    target: FieldName | Annotated[list[FieldName], Field(min_length=1, max_length=_MOST_TARGETS)]
    output: FieldName = "prediction"
    name: FieldName | None = None
    categories: list[FieldName] | dict[FieldName, _Slots] = Field(default_factory=list)
    """The inputs whose values are names; as a table, with the most values that each may have."""
    lags: Lengths = Field(default_factory=list)
    averages: Lengths = Field(default_factory=list)
    changes: Lengths = Field(default_factory=list)

    input_range: dict[FieldName, Range] = Field(default_factory=dict)
    output_range: Range | dict[FieldName, Range] | None = None
    scores: Sinks = None

    learn: StrictBool = True
    freeze_if: FieldName | None = None
    """While this field is true, the model does not change."""
    label_range: Range | dict[FieldName, Range] | None = None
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
    delay: Annotated[int, Field(ge=0, le=1_000_000, strict=True)] = 0
    """For replaying a history: a label in a row becomes known so many rows later."""

    def __post_init__(self) -> None:
        self.targets = [self.target] if isinstance(self.target, str) else self.target
        self.outputs = [f"{self.output}_{t}" for t in self.targets] if self.targets[1:] else [self.output]
        if own := [name for name in self.targets if name in self.inputs]:
            raise InputError(
                f"{own[0]!r} is both the target and one of the inputs, so each output would see its own label"
            )
        for setting, names in (("inputs", self.inputs), ("target", self.targets)):
            if twins := [name for name, count in Counter(names).items() if count > 1]:
                raise InputError(f"{twins[0]!r} is listed twice in {setting}")
        require_among("categories", self.categories, self.inputs, "one of the inputs")
        self.numeric_inputs = [name for name in self.inputs if name not in self.categories]
        require_among("input_range", self.input_range, self.numeric_inputs, "one of the numeric inputs")
        for setting, ranges in (("label_range", self.label_range), ("output_range", self.output_range)):
            require_among(setting, ranges if isinstance(ranges, dict) else (), self.targets, "a target")
        slots = self.categories
        self.encoding = Categories(
            self.inputs, slots if isinstance(slots, dict) else dict.fromkeys(slots, USUAL_SLOTS)
        )
        self.derived = self.features_with({})
        self.features = self.derived.names
        """The names of the model's columns."""
        if len(self.features) > MOST_INPUTS:
            raise InputError(
                f"with lags, averages, changes and categories the model has {len(self.features):,} inputs; "
                f"the limit is {MOST_INPUTS:,}"
            )
        if sum(map(bool, (self.repeats != "auto", self.new_if, self.new_if_changed, self.sampled_at))) > 1:
            raise InputError("set only one of repeats, new_if, new_if_changed and sampled_at")
        if self.dead_time + self.window >= self.max_wait:
            raise InputError("max_wait must be longer than dead_time and window together")
        self.is_shifted = bool(self.dead_time or self.window or self.sampled_at)
        """Whether a label in a row describes other rows."""
        if self.delay and self.is_shifted:
            raise InputError("`delay` counts rows; leave it out where labels go by time")

    @property
    def state_name(self) -> str:
        return self.name or self.output

    @property
    def has_named_labels(self) -> bool:
        """Whether labels are classes, for which `label_numbers` gives the numbers."""
        return False

    def label_numbers(self, labels: list[Any]) -> Floats:
        return floats_of(labels)

    def features_with(self, known: Known) -> Features:
        """With the columns of categories named for these values."""
        columns = self.encoding.column_names(known)

        def by_column(setting: str, lengths: Lengths) -> Lengths:
            table = lengths if isinstance(lengths, Mapping) else dict.fromkeys(self.numeric_inputs, lengths)
            require_among(setting, table, self.inputs, "one of the inputs")
            return {column: table[name] for name in table for column in columns[self.encoding.spans[name]]}

        return Features(
            columns, *(by_column(name, getattr(self, name)) for name in ("lags", "averages", "changes"))
        )

    def rules(self, target: str, has_label_source: bool) -> Struct:
        lowest, highest = range_of(self.label_range, target) or (-math.inf, math.inf)
        newness = {"auto": layouts.BY_HABIT, "learn": layouts.ALWAYS, "skip": layouts.WHEN_CHANGED}[
            self.repeats
        ]
        if self.new_if or self.new_if_changed or self.sampled_at:
            newness = layouts.BY_FLAG if self.new_if else layouts.BY_MARKER
        max_wait = self.max_wait
        if not (has_label_source or self.sampled_at):
            # Every label comes in a row, so only the rows that it can reach back to need wait.
            max_wait = min(max_wait, 2 * (self.dead_time + self.window + self.tolerance))
        return layouts.blank(
            layouts.RULES,
            newness=newness,
            lowest=lowest,
            highest=highest,
            learns=self.learn,
            max_label_age=math.inf if self.max_label_age is None else milliseconds(self.max_label_age),
            tolerance=milliseconds(self.tolerance),
            dead_time=milliseconds(self.dead_time),
            window=milliseconds(self.window),
            max_wait=math.inf if self.delay else milliseconds(max_wait),
            max_waiting=self.delay + 1 if self.delay else self.max_waiting,
            delay=self.delay,
        )[0]


def range_of(setting: list[float] | dict[str, list[float]] | None, target: str) -> tuple[float, float] | None:
    bounds = setting.get(target) if isinstance(setting, dict) else setting
    return (bounds[0], bounds[1]) if bounds else None


def require_among(setting: str, names: Iterable[str], known: Collection[str], what: str) -> None:
    if unknown := set(names).difference(known):
        raise InputError(f"{setting} names {min(unknown)!r}, which is not {what}")
