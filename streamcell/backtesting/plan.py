"""What a backtest of one table is to do, with every column name as the tables spell it."""

import json
from dataclasses import dataclass, field
from typing import Any

from streamcell.backtesting.lab import Lab
from streamcell.connectors.tables import Table
from streamcell.operators.soft_sensor.config_warnings import count_units
from streamcell.operators.soft_sensor.fuzzy import FuzzyStep
from streamcell.operators.soft_sensor.layered import LayeredStep
from streamcell.operators.soft_sensor.rbf import RBFStep
from streamcell.operators.soft_sensor.settings import MOST_INPUTS
from streamcell.stream.errors import InputError, shown
from streamcell.stream.times import TimeField

_STEPS: dict[str, type[LayeredStep]] = {"rbf": RBFStep, "fuzzy": FuzzyStep}
_CONTROLS = ("freeze_if", "new_if", "new_if_changed")
_BY_INPUT = ("lags", "averages", "changes", "input_range", "gains", "categories")


@dataclass
class Plan:
    table: Table
    target: str
    inputs: list[str] | None = None
    """None for the table's other numeric columns."""
    kind: str = "rbf"
    delay: int = 0
    key: str | None = None
    time: TimeField | None = None
    lab: Lab | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """The step's other settings, as a configuration gives them."""

    def __post_init__(self) -> None:
        table, lab, settings = self.table, self.lab, self.settings
        if self.kind not in _STEPS:
            raise InputError(f"`type` must be {' or '.join(_STEPS)}, not {shown(self.kind)}")
        if settings.get("share") and not self.key:
            raise InputError("`share` needs `key`, the column that names the units")
        self.target = lab.target if lab else table.find(self.target)
        self.key = self.key and table.find(self.key)
        self.time = self.time and table.time_field(self.time)
        self.sample_id = table.find(lab.id) if lab and lab.id else None
        settings |= {name: table.find(settings[name]) for name in _CONTROLS if name in settings}
        for name in _BY_INPUT:
            if isinstance(given := settings.get(name), dict):
                settings[name] = {table.find(column): value for column, value in given.items()}
        if isinstance(given := settings.get("categories"), list):
            settings["categories"] = list(map(table.find, given))
        categories = list(settings.get("categories", ()))
        self.controls = [settings[name] for name in _CONTROLS if name in settings]
        times = (self.time.field, self.time.clock) if self.time else ()
        used = {self.target, self.key, self.sample_id, *times, *self.controls}
        is_default = self.inputs is None
        self.inputs = table.inputs(self.target, self.inputs, used, MOST_INPUTS)
        self.inputs += [name for name in categories if name not in self.inputs]
        used.add(table.match(self.target))
        self.spare = [name for name in table.columns if name not in used and name not in categories]
        self.left_out = [name for name in self.spare if is_default and name not in self.inputs]
        """The columns that would be inputs if they were named and held numbers."""
        self.step = self.new_step()
        if self.step.sampled_at:
            self.controls += filter(None, (self.step.sampled_at.field, self.step.sampled_at.clock))
        goes_by_time = self.step.is_shifted or bool(lab and lab.is_timed)
        if (goes_by_time or self.step.needs_time) and not self.time:
            raise InputError(f"labels that go by time need the times of {table.name}; add the column `time`")
        if goes_by_time and self.delay:
            raise InputError("`delay` counts rows; leave it out where labels go by time")

    def new_step(self, **more: Any) -> LayeredStep:
        """With a lab sheet, the delay is in when its results are released."""
        delay = 0 if self.lab else self.delay
        return _STEPS[self.kind](
            inputs=self.inputs or [], target=self.target, delay=delay, **more | self.settings
        )

    def pooled_column(self) -> str | None:
        """One whose first values suggest several units, in a backtest without a key."""
        piece = next(self.table.pieces())
        for name in () if self.key else self.spare:
            values = [value for value in piece.column(name)[:600] if type(value) in (str, int)]
            if count_units(name, values):
                return name
        return None

    def as_toml(self, model: str | None) -> str:
        """The step that would do live what the backtest did."""
        table = {"type": self.kind, "inputs": self.inputs, "target": self.target, **self.settings}
        table |= {"model": model} if model else {}
        return "\n".join(f"{name} = {_toml(value)}" for name, value in table.items())


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_toml(name)} = {_toml(each)}" for name, each in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    # JSON's strings and truth values are TOML's too.
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False, default=str)
