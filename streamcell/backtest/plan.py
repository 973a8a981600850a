"""What a backtest is to do, with every column name as the tables spell it."""

import json
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from connectors.tables import Table
from operators.samples.step import SampleStep
from stream.errors import InputError
from stream.times import TimeField
from streamcell.config import STEPS, class_named


@dataclass
class Lab:
    """A separate table of labels."""

    table: Table
    id: str | None = None
    sampled: TimeField | None = None
    arrived: TimeField | None = None
    delay: timedelta | None = None
    """How long after sampling each result arrived, where the table does not say."""

    def __post_init__(self) -> None:
        if not (self.id or self.sampled):
            raise InputError("--labels needs --sampled COLUMN (when each sample was taken) or --id COLUMN")
        if self.arrived and self.delay is not None:
            raise InputError("give --arrived or --lab-delay, not both")
        if not self.is_timed and not self.id:
            raise InputError(
                "say when the lab's results became known, or the backtest would use them too soon: "
                "--arrived COLUMN, or a fixed --lab-delay such as 4h"
            )
        if self.delay is not None and not self.sampled:
            raise InputError("--lab-delay counts from the time of sampling; add --sampled COLUMN")
        self.sampled = self.sampled and self.table.time_field(self.sampled)
        self.arrived = self.arrived and self.table.time_field(self.arrived)

    @property
    def is_timed(self) -> bool:
        return self.arrived is not None or self.delay is not None


@dataclass
class Plan:
    table: Table
    target: str
    inputs: list[str] | None = None
    """None for the table's other numeric columns."""
    kind: str = "rbf"
    delay: int = 0
    time: TimeField | None = None
    lab: Lab | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """The step's other settings, as a configuration gives them."""

    def __post_init__(self) -> None:
        table, lab, settings = self.table, self.lab, self.settings
        self.target = (lab.table if lab else table).find(self.target)
        self.time = self.time and table.time_field(self.time)
        self.sample_id = table.find(lab.id) if lab and lab.id else None
        controls = [name for name in ("freeze_if", "new_if", "new_if_changed") if name in settings]
        settings |= {name: table.find(settings[name]) for name in controls}
        if self.inputs is None:
            times = (self.time.field, self.time.clock) if self.time else ()
            used = {table.match(self.target), self.sample_id, *times, *(settings[name] for name in controls)}
            self.inputs = [name for name in table.numeric_columns if name not in used]
            if not self.inputs:
                raise InputError(
                    f"{table.path.name} has no other numeric column to predict {self.target} from"
                )
        self.inputs = list(map(table.find, self.inputs))
        self.step = self.new_step(self.kind)
        is_shifted = bool(self.step.dead_time or self.step.window)
        if not self.time and (is_shifted or (lab and lab.is_timed)):
            raise InputError(f"labels that go by time need the times of {table.path.name}; add --time COLUMN")
        if self.delay and (is_shifted or (lab and lab.is_timed)):
            raise InputError("--delay counts rows; leave it out where labels go by time")

    def new_step(self, kind: str) -> SampleStep:
        step: SampleStep = class_named(STEPS[kind])(inputs=self.inputs, target=self.target, **self.settings)
        return step

    def as_toml(self, model: str) -> str:
        """The step that would do live what the backtest did."""
        table = {
            "type": self.kind,
            "inputs": self.inputs,
            "target": self.target,
            **self.settings,
            "model": model,
        }
        # JSON's strings, numbers and arrays are TOML's too.
        return "\n".join(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in table.items())
