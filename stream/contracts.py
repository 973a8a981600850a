"""What a source, an operator and a sink must do.

Each is a description that all of a flow's tasks share. What belongs to one task is what `open` yields, or
is kept in the task's `KeyedState`. A `Flow` is made of them, so here it and its inputs go untyped.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from copy import copy
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import InstanceOf

from streamcell.stream.batch import Batch, Record
from streamcell.stream.checkpoint import Store
from streamcell.stream.codec import Codec, Headers
from streamcell.stream.entries import StateKeeper
from streamcell.stream.packed import Packed
from streamcell.stream.recording import may_be_secret, recorded, settings_of
from streamcell.stream.registry import built_in_name
from streamcell.stream.rows import Rows
from streamcell.stream.settings import is_settings_class
from streamcell.stream.state import KeyedState

# A subclass may replace a default with a property or a class attribute, or assign to it.
if TYPE_CHECKING:
    default = property
else:
    default = cached_property


@dataclass(frozen=True)
class TaskContext:
    flow: Any
    store: Store
    number: int = 0
    count: int = 1
    """How many tasks the flow has."""
    overwrite: bool = False
    """Whether a sink may replace a file that no checkpoint accounts for."""
    only_recovers: bool = False
    """The task will replay its log and read nothing new."""
    has_started: bool = False
    """Some task of the flow has met a usable record, so its settings are known to work."""
    started: set[int] = field(default_factory=set)
    """Those of this worker's tasks that have since. They share the one set."""
    stand_ins: Mapping[str, "Sink"] | None = None
    """In a dry run, what takes the place of the sink on each of the flow's routes."""


@dataclass(slots=True)
class Chunk:
    """Consecutive messages of one partition. A source bounds its size in bytes."""

    origin: str
    """A record's `_id` is `<origin>:<offset>`."""
    offsets: Sequence[int]
    values: list[Any] | Packed | Rows
    """Bytes for the source's codec. Without one: dicts, and an InputError for each that could not be read."""
    end: int
    """Where the next chunk starts."""
    backlog: int = 0
    """About how many more messages can be read at once. While there are any, other partitions wait for this one."""
    times: Sequence[int | None] | None = None
    """Milliseconds since the epoch: the `_time` of records that do not say their own."""
    message_keys: list[bytes | None] | None = None
    ranks: Sequence[int] | None = None
    """What partitions merge by, where that is not the records' time."""
    headers: Sequence[Headers] | None = None
    """Needed only if the codec `uses_headers`."""


class SourcePartition(ABC):
    """One ordered sequence of messages: a topic's partition, a file, a camera."""

    name: str
    """Positions are stored under it. A file adds a digest of its start, so that a replaced one is noticed."""
    start: int
    """The offset at which reading starts."""

    @abstractmethod
    async def read(self) -> Chunk | None:
        """Wait for messages; None at the end. The chunk may be empty, to tell that there is no backlog."""

    async def acknowledge(self, position: int) -> None:  # noqa: B027
        """All before this offset is committed, with its results and its effect on the state."""


class Source(ABC):
    codec: Codec | None = None
    acknowledges = False
    """Its partitions want `acknowledge` called, and what they were not told of comes again after a crash."""
    is_parallel = False
    """Several tasks may each read a share of it."""
    joins_transaction = False
    """Its positions commit in Kafka's transaction, so its flow keeps its state there."""

    @default
    def is_live(self) -> bool:
        """Live records grow old. They are asked for only when the flow is free to take them, and may be lost."""
        return False

    @default
    def can_replay(self) -> bool:
        """Whether `open` can go back to an earlier position, and give the same messages again."""
        return not self.is_live

    @default
    def is_finite(self) -> bool:
        return True

    @default
    def keeps_time(self) -> bool:
        """Whether its chunks' `times` are when things happened, rather than when their messages were sent."""
        return False

    @property
    @abstractmethod
    def identity(self) -> str:
        """What is read, without secrets. Stored state is refused if this has changed."""

    def recorded_settings(self) -> dict[str, Any]:
        """Attributes that change how messages read. Recovery reads the past with the values that they had."""
        return {}

    def attach(self, flow: Any, feed: Any) -> None:  # noqa: B027
        """Called once, when the flow is built."""

    def locate(self, id_: str) -> str | None:
        """Where a person finds a recent record, such as "line 153 of plant.csv", if its id does not say."""
        return None

    @abstractmethod
    def open(
        self, task: TaskContext, feed: Any, positions: Mapping[str, int]
    ) -> AbstractAsyncContextManager[Sequence[SourcePartition]]:
        """This task's partitions, each at its stored position if it has one."""


class Reading(NamedTuple):
    required: Sequence[str] = ()
    optional: Sequence[str] = ()
    provided: Sequence[str] = ()
    """What later steps need not find in the source."""


class Operator(StateKeeper, ABC):
    """Turns a batch into a batch. All that it remembers goes in `state`, which the engine checkpoints."""

    given_keywords: Mapping[str, Any] | None = None
    """What a configuration gave a class that is not made with `settings`."""
    secret_settings: Collection[str] = ()
    """The settings that came from the environment, which are never stored."""

    @default
    def added_fields(self) -> Sequence[str]:
        """An input record that already has one of these fields is refused."""
        return ()

    @default
    def side_outputs(self) -> Sequence[str]:
        """The attributes that hold sinks, to which `batch.send` writes."""
        return ()

    @default
    def one_task(self) -> bool:
        """Whether it must see all keys, and so keeps its flow in one task."""
        return False

    @default
    def is_read_only_in_queries(self) -> bool:
        """If so, `state.peek` lends it the values themselves in a query, which spares copying them."""
        return False

    @default
    def watermark_leap(self) -> float | None:
        """Asks for `batch.watermarks`. A jump of more milliseconds than this is doubted at first."""
        return None

    @default
    def needs_time_order(self) -> bool:
        """Whether a file that goes over the same span of time again and again must be sorted for it."""
        return False

    @default
    def timer_resolution(self) -> int:
        """Timers are looked at each time a watermark passes a multiple of this many milliseconds."""
        return 1000

    @default
    def flushes_timers(self) -> bool:
        """Whether its timers fire before their time when the sources end, or when their key expires."""
        return True

    def attach(self, flow: Any) -> None:
        """Called once, when the flow is built."""

    def warm_up(self) -> None:
        """Load files and compile kernels. Called once, in a thread, before the flow is ready."""

    @abstractmethod
    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        """The result must depend only on the order of the records, for recovery runs them again."""

    def on_timer(self, key: str, time: int, state: KeyedState) -> Iterable[Record] | None:
        """A timer is due. Returns any records to pass on, which get its key and its time."""
        return None

    def on_expiry(self, key: str, state: KeyedState) -> Iterable[Record] | None:
        """The flow's `key_expiry` is about to delete `state[key]`. Returns any records to pass on."""
        return None

    def finish(self, state: KeyedState) -> Batch | Iterable[Record] | None:
        """The sources have ended. Returns the records that the step was holding back, and removes them from `state`."""
        return None

    # Edits of the settings

    @default
    def identity(self) -> dict[str, Any]:
        """The settings that may never change. Stored state is refused if they have."""
        return {}

    def recorded_settings(self) -> dict[str, Any]:
        """The settings as plain values. Each checkpoint holds them, so that an edit is noticed."""
        given = self._given_settings() or {}
        hidden = [f.name for f in fields(self) if not f.repr] if is_settings_class(type(self)) else []  # type: ignore[arg-type]
        left_out = {*self.side_outputs, *self.secret_settings, *hidden}
        kept = recorded({name: value for name, value in given.items() if name not in left_out})
        if built_in_name("steps", type(self)):
            return kept
        return {name: value for name, value in kept.items() if not may_be_secret(name, value)}

    def with_settings(self, before: Mapping[str, Any]) -> Self:
        """The step as it was with those recorded settings, for recovery to run the past with."""
        if (given := self._given_settings()) is None:
            return copy(self)
        if self.given_keywords is None:
            return type(self)(**given | {name: before[name] for name in given.keys() & before.keys()})
        now = self.recorded_settings()
        return type(self)(**{name: value for name, value in given.items() if name not in now} | dict(before))

    def check_edit(self, before: Mapping[str, Any]) -> str | None:
        """Why state that was stored with those settings cannot go on with these, if it cannot."""
        return None

    def edit_state(self, key: str | None, dumped: Any, before: Mapping[str, Any]) -> Any:
        """What `dump_state` gave under those settings, made to fit these."""
        return dumped

    def _given_settings(self) -> dict[str, Any] | None:
        if self.given_keywords is not None:
            return dict(self.given_keywords)
        return settings_of(self) if is_settings_class(type(self)) else None


class Writer(ABC):
    @abstractmethod
    async def write(self, batch: Batch) -> Mapping[int, str] | None:
        """Take the records as they are now, waiting for room. Returns the rows refused, with reasons."""

    async def flush(self) -> Any:
        """Make what was written durable. The result is checkpointed, and given to `open` after a restart."""
        return None


class Sink(ABC):
    fields: list[str] | None = None
    """The fields to write; None for all but the binary ones."""
    is_parallel = False
    """Several tasks may write to it at once."""
    joins_transaction = False
    """What it writes commits in Kafka's transaction, so its flow keeps its state there."""

    @default
    def identity(self) -> str | None:
        """What is written, as a source that reads it would name it. A flow may not write what it reads."""
        return None

    @default
    def gate(self) -> Operator | None:
        """A step that only this sink's records pass."""
        return None

    async def check(self) -> None:  # noqa: B027
        """For a dry run: raise what would stop the writer, and write nothing."""

    @abstractmethod
    def open(self, task: TaskContext, position: Any, /) -> AbstractAsyncContextManager[Writer]:
        """A writer. If it can, it undoes what was written after `position`, which is None in a new flow."""


Sinks = InstanceOf[Sink] | list[InstanceOf[Sink]] | None


def sinks_in(setting: Sink | Sequence[Sink] | None) -> list[Sink]:
    return [setting] if isinstance(setting, Sink) else list(setting or ())
