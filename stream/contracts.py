"""What a source, an operator and a sink must do.

Each is a description that all of a flow's tasks share. What belongs to one task is what `open` yields, or
is kept in the task's `KeyedState`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from streamcell.stream.batch import Batch, Record
from streamcell.stream.checkpoint import Store
from streamcell.stream.errors import InputError

if TYPE_CHECKING:
    from streamcell.stream.flow import Flow, FlowInput
    from streamcell.stream.state import KeyedState


@dataclass(frozen=True)
class TaskContext:
    flow: Flow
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


@dataclass(slots=True)
class Chunk:
    """Consecutive records of one lane, not yet decoded. A source bounds its size in bytes."""

    origin: str
    """A record's `_id` is `<origin>:<offset>`."""
    offsets: Sequence[int]
    values: list[Any]
    end: int
    """Where the next chunk starts."""
    backlog: int
    """About how many more records can be read at once. While there are any, other lanes wait for this one."""
    times: Sequence[int | None] | None = None
    """Milliseconds since the epoch. Lanes merge by them, and they are the default `_time`."""
    message_keys: list[bytes | None] | None = None
    ranks: Sequence[int] | None = None
    """What lanes merge by, where that is not `times`."""


class SourcePartition(ABC):
    """One ordered sequence of records: a partition, a file, a camera."""

    name: str
    """Positions are stored under it. A file adds a digest of its start, so that a replaced one is noticed."""
    start: int
    """The offset at which reading starts."""

    @abstractmethod
    async def read(self) -> Chunk | None:
        """Wait for records; None at the end. The chunk may be empty, to tell that there is no backlog."""


class Source(ABC):
    @property
    def is_live(self) -> bool:
        """Live records cannot be read again. They are asked for only when the flow is free to take them."""
        return False

    @property
    def is_finite(self) -> bool:
        return True

    @property
    @abstractmethod
    def identity(self) -> str:
        """What is read, without secrets. Stored state is refused if this has changed."""

    def attach(self, flow: Flow, feed: FlowInput) -> None:  # noqa: B027
        """Called once, when the flow is built."""

    @abstractmethod
    def open(
        self, task: TaskContext, feed: FlowInput, positions: Mapping[str, int]
    ) -> AbstractAsyncContextManager[Sequence[SourcePartition]]:
        """This task's lanes, each at its stored position if it has one."""

    def decode(self, values: list[Any]) -> list[Record | InputError]:
        """A record that the flow may change for each value, or why there is none."""
        return [value.copy() if isinstance(value, dict) else value for value in values]


class Operator(ABC):
    """Turns a batch into a batch. All that it remembers goes in `state`, which the engine checkpoints."""

    @property
    def state_name(self) -> str:
        """What this step's state is filed under. It is unique in a flow."""
        return type(self).__name__

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that stored state depends on. The state is refused if they have changed."""
        return {}

    @property
    def added_fields(self) -> Sequence[str]:
        """An input record that already has one of these fields is refused."""
        return ()

    def attach(self, flow: Flow) -> None:  # noqa: B027
        """Called once, when the flow is built."""

    def warm_up(self) -> None:  # noqa: B027
        """Load files and compile kernels. Called once, in a thread, before the flow is ready."""

    @abstractmethod
    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        """The result must depend only on the order of the records, for recovery runs them again."""

    def finish(self, state: KeyedState) -> Batch | None:
        """The sources have ended. Returns the records that the step was holding back."""
        return None

    def new_state(self, key: str | None) -> Any:
        return {}

    def dump_state(self, value: Any) -> Any:
        """One key's state as plain values and NumPy arrays."""
        return value

    def load_state(self, key: str | None, dumped: Any) -> Any:
        return dumped

    def state_bytes(self, value: Any) -> int:
        """About how much memory one key's state holds."""
        return 1000


class Writer(ABC):
    @abstractmethod
    async def write(self, batch: Batch) -> Mapping[int, str]:
        """Take the records as they are now, waiting for room. Returns the rows refused, with reasons."""

    async def flush(self) -> Any:
        """Make what was written durable. The result is checkpointed, and given to `open` after a restart."""
        return None


class Sink(ABC):
    fields: list[str] | None = None
    """The fields to write; None for all but the binary ones."""

    @abstractmethod
    def open(self, task: TaskContext, mark: Any) -> AbstractAsyncContextManager[Writer]:
        """A writer that has undone whatever was written after `mark`, which is None in a new flow."""
