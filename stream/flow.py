"""A flow: where records come from, the steps that they pass, and where the results go."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from streamcell.stream.contracts import Operator, Sink, Source, sinks_in
from streamcell.stream.contracts import Reading as Reading
from streamcell.stream.durations import duration_of, milliseconds
from streamcell.stream.errors import InputError
from streamcell.stream.meters import FlowMeter
from streamcell.stream.recording import recorded
from streamcell.stream.registry import built_in_name
from streamcell.stream.stored import as_stored
from streamcell.stream.times import TimeField
from streamcell.stream.validity import Flags, Validity

Role = Literal["samples", "labels", "queries"]

DEAD_LETTERS, ANSWERS = "(dead letters)", "(answers)"
MOST_KEYS = 1_000_000
_INPUT_SETTINGS = ("key", "time", "id", "sample_id", "arrived")


@dataclass
class Step:
    operator: Operator
    sink: Sink | Sequence[Sink] | None = None

    @property
    def sinks(self) -> list[Sink]:
        return sinks_in(self.sink)


@dataclass
class FlowInput:
    """A source in one of its three roles."""

    source: Source
    key: str | None = None
    time: TimeField | None = None
    role: Role = "samples"
    sink: Sink | Sequence[Sink] | None = None
    """Where the answers to queries go."""
    id: str | None = None
    """The field of a label that names its sample. Without it, labels join by `time`."""
    sample_id: str | None = None
    """That field in a sample, if it is named otherwise there."""
    arrived: TimeField | None = None
    """When a label in a file was reported, where `time` is when its sample was taken."""
    name: str = "samples"
    """What its positions are filed under: its role, with a number from the second source of samples on."""

    def __post_init__(self) -> None:
        self.time, self.arrived = _time_field(self.time), _time_field(self.arrived)

    @property
    def merge_time(self) -> TimeField | None:
        """What places its records among those of the other sources."""
        return self.arrived or self.time


class Route(NamedTuple):
    """The way to one sink."""

    name: str
    """What the sink's position is filed under."""
    step: str
    """A step's name, ANSWERS or DEAD_LETTERS."""
    side_output: str | None
    sink: Sink


@runtime_checkable
class ReadsFields(Protocol):
    """An operator that can say which fields it reads, so that a table without one is refused at once."""

    def fields_read(self, flow: "Flow", feed: FlowInput) -> Reading: ...


@dataclass
class Flow:
    name: str
    source: Any
    """A source, or a list of sources and `FlowInput`s that are merged by time. Afterwards it is the first."""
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
    quality: Flags | None = None
    key_expiry: timedelta | str | None = None
    """A key's state is deleted once the stream's time has gone on this long without a record of it."""
    max_keys: int = MOST_KEYS
    meter: FlowMeter = field(default_factory=FlowMeter, init=False, repr=False)

    def __post_init__(self) -> None:
        check_name(self.name, "a flow's name")
        self.feeds = self._sample_inputs()
        self.sources = [feed.source for feed in self.feeds]
        self.source = self.sources[0]
        others: dict[Role, FlowInput | None] = {"labels": self.labels, "queries": self.queries}
        for role, feed in others.items():
            if feed:
                feed.role, feed.name, feed.key = role, role, feed.key or self.key
                self.feeds.append(feed)
        if self.queries and not self.queries.sink:
            raise InputError("the queries have no sink for their answers")
        self.expiry = self._expiry()
        self.added_fields = [name for step in self.steps for name in step.operator.added_fields]
        # A step that makes new rows may give its own reason for an earlier step's field.
        values = [name for name in self.added_fields if not name.endswith("_reason")]
        self._refuse_twins("add the field", ["_id", "_time", *values], "output")
        self.validity = self._validity()
        self.one_task |= any(step.operator.one_task for step in self.steps)
        for feed in self.feeds:
            feed.source.attach(self, feed)
            if feed.source.codec:
                feed.source.codec.attach(self)
        for operator in self.operators:
            operator.attach(self)
        self._refuse_twins("are named", [step.operator.state_name for step in self.steps], "name")
        # Taken now, for a table settles how its dates are read when it is opened.
        self._recorded = self._record_settings()

    @property
    def routes(self) -> list[Route]:
        ends: list[tuple[str, str | None, Any]] = []
        for step in self.steps:
            operator, name = step.operator, step.operator.state_name
            ends += [
                (name, None, step.sink),
                *((name, s, getattr(operator, s)) for s in operator.side_outputs),
            ]
        ends += [(ANSWERS, None, self.queries and self.queries.sink), (DEAD_LETTERS, None, self.dead_letters)]
        return [
            Route(
                step + (f" {side}" if side else "") + (f" #{number}" if number > 1 else ""), step, side, sink
            )
            for step, side, setting in ends
            for number, sink in enumerate(sinks_in(setting), 1)
        ]

    @property
    def sinks(self) -> list[Sink]:
        """All but that of the dead letters."""
        return [route.sink for route in self.routes if route.step != DEAD_LETTERS]

    @property
    def operators(self) -> list[Operator]:
        """The steps', then the sinks' gates."""
        return [step.operator for step in self.steps] + [sink.gate for sink in self.sinks if sink.gate]

    @property
    def is_live(self) -> bool:
        return any(feed.source.is_live for feed in self.feeds)

    @property
    def can_replay(self) -> bool:
        return all(feed.source.can_replay for feed in self.feeds)

    @property
    def is_finite(self) -> bool:
        return all(feed.source.is_finite for feed in self.feeds)

    @property
    def is_parallel(self) -> bool:
        """Whether it may have a task for each partition of its source. Each of them reads all labels and queries."""
        return (
            self.key is not None
            and not self.one_task
            and len(self.sources) == 1
            and self.source.is_parallel
            and self.can_replay
            and all(route.sink.is_parallel for route in self.routes)
        )

    def fields_read(self, feed: FlowInput) -> tuple[list[str], list[str]]:
        """The fields that the steps need from this input, and those that they read if they are there."""
        required: list[str] = []
        optional: list[str] = []
        provided = {"_id", "_time"}
        # Any of several sources may be the one that has a field.
        is_known = feed.role != "samples" or len(self.sources) == 1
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
        """What a checkpoint records of the configuration. Any edit that bears on the state changes it."""
        operators = {step.operator.state_name: step.operator for step in self.steps}
        identity: dict[str, Any] = as_stored(
            {
                "source": self.source.identity,
                "more_sources": [source.identity for source in self.sources[1:]],
                "key": self.key,
                "tasks": tasks,
                "steps": {name: operator.identity for name, operator in operators.items()},
                "settings": {name: operator.recorded_settings() for name, operator in operators.items()},
                "order": [[name, built_in_name("steps", type(op))] for name, op in operators.items()],
                "flow": self._recorded,
            }
        )
        return identity

    def _sample_inputs(self) -> list[FlowInput]:
        given = list(self.source) if isinstance(self.source, list | tuple) else [self.source]
        if not given:
            raise InputError("the list of sources is empty")
        feeds = []
        for number, each in enumerate(given, 1):
            feed = each if isinstance(each, FlowInput) else FlowInput(each)
            # Beside process data, a camera has no field with the flow's time, and needs none.
            time = None if len(given) > 1 and feed.source.keeps_time else _time_field(self.time)
            name = f"samples.{number}" if number > 1 else "samples"
            feeds.append(replace(feed, key=feed.key or self.key, time=feed.time or time, name=name))
        if not self.key and any(feed.key for feed in feeds):
            raise InputError("a source has a `key` of its own, so the flow needs one too")
        return feeds

    def _expiry(self) -> int | None:
        if self.key_expiry is None:
            return None
        try:
            length = milliseconds(duration_of(self.key_expiry))
        except InputError as error:
            raise InputError(f"key_expiry: {error}") from None
        if not (length and self.key):
            raise InputError("key_expiry needs a `key`, and must be longer than 0")
        return length

    def _validity(self) -> Validity:
        times = [time for feed in self.feeds for time in (feed.time, feed.arrived) if time]
        exempt = [name for feed in self.feeds for name in (feed.key, feed.id, feed.sample_id)]
        exempt += ["_id", "_time", *(name for time in times for name in (time.field, time.clock))]
        return Validity(
            self.missing, self.quality, frozenset(self.added_fields), frozenset(filter(None, exempt))
        )

    def _record_settings(self) -> dict[str, Any]:
        inputs = {
            feed.name: recorded({name: getattr(feed, name) for name in _INPUT_SETTINGS})
            | {"source": recorded(feed.source.recorded_settings())}
            for feed in self.feeds
        }
        own = {
            "missing": list(map(float, self.missing)),
            "quality": self.quality,
            "key_expiry": self.key_expiry,
        }
        return recorded(own) | {"inputs": inputs}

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


def _time_field(setting: TimeField | str | None) -> TimeField | None:
    return TimeField(field=setting) if isinstance(setting, str) else setting
