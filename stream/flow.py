"""A flow: where records come from, the steps that they pass, and where the results go."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from streamcell.stream.contracts import Operator, Sink, Source
from streamcell.stream.errors import InputError
from streamcell.stream.flags import QualityFlags
from streamcell.stream.meters import FlowMeter
from streamcell.stream.times import TimeField

Role = Literal["samples", "labels", "queries"]


@dataclass
class Step:
    operator: Operator
    sink: Sink | None = None


@dataclass
class FlowInput:
    """A source in one of its three roles."""

    source: Source
    key: str | None = None
    time: TimeField | None = None
    role: Role = "samples"
    sink: Sink | None = None
    """Where the answers to queries go."""
    id: str | None = None
    """The field of a label that names its sample. Without it, labels join by `time`."""
    sample_id: str | None = None
    """That field in a sample, if it is named otherwise there."""
    arrived: TimeField | None = None
    """When a label in a file was reported, where `time` is when its sample was taken."""

    @property
    def merge_time(self) -> TimeField | None:
        """What places a file's records among those of the other sources."""
        return self.arrived or self.time


class Reading(NamedTuple):
    required: Sequence[str] = ()
    optional: Sequence[str] = ()
    provided: Sequence[str] = ()
    """What later steps need not find in the source."""


@runtime_checkable
class ReadsFields(Protocol):
    """An operator that can say which fields it reads, so that a table without one is refused at once."""

    def fields_read(self, flow: "Flow", feed: FlowInput) -> Reading: ...


@dataclass
class Flow:
    name: str
    source: Source
    steps: Sequence[Step]
    key: str | None = None
    time: TimeField | str | None = None
    labels: FlowInput | None = None
    queries: FlowInput | None = None
    one_task: bool = False
    """Keep all keys in one task, whatever the partition count."""
    dead_letters: Sink | None = None
    missing: Sequence[float] = ()
    """Numbers that stand for "no value" in inputs and labels."""
    quality: QualityFlags | None = None
    meter: FlowMeter = field(default_factory=FlowMeter, init=False, repr=False)

    def __post_init__(self) -> None:
        check_name(self.name, "a flow's name")
        time = TimeField(field=self.time) if isinstance(self.time, str) else self.time
        self.feeds = [FlowInput(self.source, self.key, time)]
        others: dict[Role, FlowInput | None] = {"labels": self.labels, "queries": self.queries}
        for role, feed in others.items():
            if feed:
                feed.role, feed.key = role, feed.key or self.key
                self.feeds.append(feed)
        if self.queries and not self.queries.sink:
            raise InputError("the queries have no sink for their answers")
        self.added_fields = [name for step in self.steps for name in step.operator.added_fields]
        self._refuse_twins("add the field", ["_id", "_time", *self.added_fields], "output")
        self._refuse_twins("are named", [step.operator.state_name for step in self.steps], "name")
        for feed in self.feeds:
            feed.source.attach(self, feed)
        for step in self.steps:
            step.operator.attach(self)

    @property
    def sinks(self) -> list[Sink]:
        sinks = [step.sink for step in self.steps] + [feed.sink for feed in self.feeds]
        return [sink for sink in sinks if sink]

    @property
    def is_live(self) -> bool:
        return any(feed.source.is_live for feed in self.feeds)

    @property
    def is_finite(self) -> bool:
        return all(feed.source.is_finite for feed in self.feeds)

    def fields_read(self, feed: FlowInput) -> tuple[list[str], list[str]]:
        """The fields that the steps need from this feed, and those that they read if they are there."""
        required: list[str] = []
        optional: list[str] = []
        provided = {"_id", "_time"}
        is_known = True
        for step in self.steps:
            if not isinstance(step.operator, ReadsFields):
                is_known = False  # it may add any field
                continue
            reading = step.operator.fields_read(self, feed)
            (required if is_known else optional).extend(n for n in reading.required if n not in provided)
            optional.extend(name for name in reading.optional if name not in provided)
            provided.update(reading.provided)
        return list(dict.fromkeys(required)), [n for n in dict.fromkeys(optional) if n not in required]

    def identity(self, tasks: int) -> dict[str, Any]:
        steps = {step.operator.state_name: step.operator.identity for step in self.steps}
        return {"source": self.source.identity, "key": self.key, "tasks": tasks, "steps": steps}

    def _refuse_twins(self, what: str, names: list[str], setting: str) -> None:
        for name, count in Counter(names).items():
            if count > 1:
                raise InputError(
                    f"two steps of flow {self.name} {what} {name!r}; give one another `{setting}`"
                )


def check_name(name: str, what: str) -> None:
    """Names become parts of topic and file names, joined by dots."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,100}", name):
        raise InputError(f"{what} must be 1 to 100 ASCII letters, digits, '-' or '_', not {name!r}")
