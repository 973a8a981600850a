"""What a backtest is to do, with every column name as the tables spell it."""

import json
from dataclasses import dataclass, field
from typing import Any

from streamcell.backtest.lab import Lab
from streamcell.connectors.tables import Table
from streamcell.operators.soft_sensor.config_warnings import count_units
from streamcell.operators.soft_sensor.step import SampleStep
from streamcell.stream.errors import InputError
from streamcell.stream.registry import STEPS, class_named
from streamcell.stream.times import TimeField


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
        self.target = lab.target if lab else table.find(self.target)
        self.key = self.key and table.find(self.key)
        self.time = self.time and table.time_field(self.time)
        self.sample_id = table.find(lab.id) if lab and lab.id else None
        controls = [name for name in ("freeze_if", "new_if", "new_if_changed") if name in settings]
        settings |= {name: table.find(settings[name]) for name in controls}
        times = (self.time.field, self.time.clock) if self.time else ()
        used = {self.target, self.key, self.sample_id, *times, *(settings[name] for name in controls)}
        is_default, self.inputs = self.inputs is None, table.inputs(self.target, self.inputs, used)
        used.add(table.match(self.target))
        self.spare = [name for name in table.columns if name not in used]
        self.left_out = [name for name in self.spare if is_default and name not in self.inputs]
        """The columns that would be inputs if they were named and held numbers."""
        self.step = self.new_step(self.kind)
        self._goes_by_time = bool(self.step.dead_time or self.step.window or (lab and lab.is_timed))
        if self._goes_by_time and not self.time:
            raise InputError(f"labels that go by time need the times of {table.path.name}; add --time COLUMN")
        if self._goes_by_time and self.delay:
            raise InputError("--delay counts rows; leave it out where labels go by time")

    @property
    def waits(self) -> bool:
        """Whether labels can come after their samples."""
        return bool(self.delay) or self._goes_by_time

    def pooled_column(self) -> str | None:
        """One whose first values suggest several units, in a backtest without a key."""
        piece = next(self.table.pieces())
        for name in () if self.key else self.spare:
            values = [value for value in piece.column(name)[:600] if type(value) in (str, int)]
            if count_units(name, values):
                return name
        return None

    def new_step(self, kind: str) -> SampleStep:
        step: SampleStep = class_named(STEPS[kind])(inputs=self.inputs, target=self.target, **self.settings)
        return step

    def as_toml(self, model: str | None) -> str:
        """The step that would do live what the backtest did."""
        table = {"type": self.kind, "inputs": self.inputs, "target": self.target, **self.settings}
        table |= {"model": model} if model else {}
        # JSON's strings, numbers and arrays are TOML's too.
        return "\n".join(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in table.items())
