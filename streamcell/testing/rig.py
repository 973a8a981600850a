"""What the kit's checks share: a store in memory that commits after every batch, and the comparison."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from itertools import zip_longest

from streamcell.stream.batch import Batch, Record
from streamcell.stream.checkpoint import Checkpoint, Entry, Store, TaskState
from streamcell.stream.contracts import Operator, TaskContext
from streamcell.stream.errors import SimulatedCrash
from streamcell.stream.flow import Flow
from streamcell.stream.state import KeyedState, MemoryBudget
from streamcell.stream.task import Task
from streamcell.stream.worker import warm_up


class ContractBroken(AssertionError):
    """The message says what was tried, what differed, and the likely cause."""


class MemoryStore(Store):
    commit_interval = 0.0

    def __init__(self) -> None:
        self._committed = TaskState()
        self._entries: list[Entry] = []

    async def load(self) -> AsyncIterator[Entry | Checkpoint]:
        self._entries = []
        for name, data in self._committed.entries.items():
            yield Entry(*name, data)
        for checkpoint in self._committed.commits:
            yield checkpoint

    async def put(self, entry: Entry) -> None:
        self._entries.append(entry)

    def commit(self, checkpoint: Checkpoint) -> asyncio.Future[None]:
        for entry in self._entries:
            self._committed.add(entry)
        self._committed.add(Checkpoint.unpack(checkpoint.pack(), "a checkpoint"))
        self._entries = []
        return asyncio.ensure_future(asyncio.sleep(0))


class PassOn(Operator):
    """Crashes, if told to, on the batch that takes it past so many records."""

    def __init__(self, crash_after: int | None = None) -> None:
        self._left = crash_after

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        if self._left is not None:
            self._left -= len(batch)
            if self._left < 0:
                raise SimulatedCrash
        return batch


async def run(
    flow: Flow,
    store: Store | None = None,
    stop: asyncio.Event | None = None,
    budget: MemoryBudget | None = None,
) -> None:
    """Until the sources end, `stop` is set, or a simulated crash."""
    await warm_up([flow])
    task = Task(TaskContext(flow, store or MemoryStore()), budget or MemoryBudget())
    try:
        await task.run(stop or asyncio.Event())
    except SimulatedCrash:
        return


def require_same(found: Sequence[Record], expected: Sequence[Record], what: str, cause: str) -> None:
    for number, (one, other) in enumerate(zip_longest(found, expected)):
        # The text is for NaN, which equals nothing.
        if one != other and repr(one) != repr(other):
            raise ContractBroken(
                f"{what}, record {number} was\n  {one!r:.500}\nand should be\n  {other!r:.500}\n{cause}"
            )


def without_bookkeeping(records: Sequence[Record]) -> list[Record]:
    return [{name: value for name, value in each.items() if name not in ("_id", "_time")} for each in records]
