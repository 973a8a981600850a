"""What a task stores, and the contract of the place that stores it.

A store holds entries (one per step and key), the last snapshot, and the commits since. Entries are written
only with a snapshot. Later commits log the order of the records consumed, so that recovery can run them again.
"""

import asyncio
import zlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.stream import stored
from streamcell.stream.snapshot_policy import SnapshotPolicy

FORMAT_VERSION = 2

EntryName = tuple[str, str | None]
PartitionName = tuple[str, str]
"""The name of one of a flow's inputs, and that of a partition of its source."""
Verdict = tuple[str, str]
"""A record that was set aside: where it came from (an input's role, or the step that made it), and its id."""

_DELETED = b"gone"


def is_internal(step: str) -> bool:
    """The engine's own entries are filed under names in brackets."""
    return step.startswith("(")


class Entry(NamedTuple):
    step: str
    key: str | None
    data: bytes

    @classmethod
    def deletion(cls, step: str, key: str | None) -> "Entry":
        return cls(step, key, _DELETED)

    @property
    def is_deletion(self) -> bool:
        return self.data == _DELETED

    @property
    def origin(self) -> str:
        return f"the state of step {self.step!r}" + (f" for key {self.key!r}" if self.key else "")


@dataclass
class Checkpoint:
    identity: dict[str, Any]
    """The settings that the state depends on."""
    positions: dict[PartitionName, int] = field(default_factory=dict)
    sink_positions: dict[str, Any] = field(default_factory=dict)
    order: NDArray[np.uint16] | None = None
    """For each record since the last commit, its partition's place in `positions`. None makes this a snapshot."""
    entries: int = 0
    """How many entries the store holds, so that a loss shows."""
    has_started: bool = False
    """Until the flow has met a usable record, its settings may change freely."""
    topic_ids: dict[str, str] = field(default_factory=dict)
    """The store's own note of which topics these were, for a name can be used again."""
    set_aside: list[Verdict] = field(default_factory=list)
    """The records in `order` that a step raised on or that had no room, which recovery must leave out too."""
    steps_with_state: list[str] | None = None
    has_finished: bool = False
    """The sources ended at these positions, and what the steps then gave up is committed."""

    @property
    def is_snapshot(self) -> bool:
        return self.order is None

    def pack(self) -> bytes:
        content = vars(self) | {
            "positions": [[*name, offset] for name, offset in self.positions.items()],
            "order": None if self.order is None else zlib.compress(self.order.astype("<u2").tobytes(), 1),
        }
        content["marks"] = content.pop("sink_positions")
        return stored.pack("checkpoint", FORMAT_VERSION, content)

    @classmethod
    def unpack(cls, data: bytes, origin: str) -> "Checkpoint":
        content = stored.unpack(data, "checkpoint", FORMAT_VERSION, origin)
        content["positions"] = {(feed, name): offset for feed, name, offset in content["positions"]}
        if content["order"] is not None:
            content["order"] = np.frombuffer(zlib.decompress(content["order"]), "<u2")
        content["set_aside"] = list(map(tuple, content.get("set_aside", ())))
        return cls(sink_positions=content.pop("marks"), **content)


@dataclass
class TaskState:
    """All that one task has stored."""

    entries: dict[EntryName, bytes] = field(default_factory=dict)
    commits: list[Checkpoint] = field(default_factory=list)
    """The last snapshot, then the commits after it."""

    def add(self, item: Entry | Checkpoint) -> None:
        if isinstance(item, Entry) and item.is_deletion:
            self.entries.pop((item.step, item.key), None)
        elif isinstance(item, Entry):
            self.entries[item.step, item.key] = item.data
        elif item.is_snapshot:
            self.commits = [item]
        else:
            self.commits.append(item)


class Store(ABC):
    commit_interval = 1.0
    """The least time between commits, in seconds."""
    backlog_commit_interval = 0.0
    """The same far behind the input, where results are late anyway, if that is longer."""
    snapshot_policy = SnapshotPolicy()
    keeps_state = True

    @abstractmethod
    def load(self) -> AsyncIterator[Entry | Checkpoint]:
        """What is committed, oldest first. A later entry replaces an earlier one of the same name."""

    @abstractmethod
    async def put(self, entry: Entry) -> None:
        """Add an entry, which may be a deletion, to the coming snapshot."""

    @abstractmethod
    def commit(self, checkpoint: Checkpoint) -> asyncio.Future[None]:
        """Start to commit, all or nothing, what was put and written before this call."""

    def entries_to_rewrite(self) -> list[EntryName]:
        """Unchanged entries to put again, so that the store can free what lies around them."""
        return []

    @property
    def queued_bytes(self) -> int:
        return 0


class NoStore(Store):
    """For a flow that starts afresh every time."""

    keeps_state = False

    async def load(self) -> AsyncIterator[Entry | Checkpoint]:
        nothing: tuple[Entry, ...] = ()
        for item in nothing:
            yield item

    async def put(self, entry: Entry) -> None:
        pass

    def commit(self, checkpoint: Checkpoint) -> asyncio.Future[None]:
        return asyncio.ensure_future(asyncio.sleep(0))
