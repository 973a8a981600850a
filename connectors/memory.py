"""A source and a sink in memory, for testing flows without a broker."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from streamcell.connectors.codecs import narrow
from streamcell.stream.batch import Batch, Record
from streamcell.stream.contracts import Chunk, Sink, Source, SourcePartition, TaskContext, Writer
from streamcell.stream.flow import FlowInput


class SimulatedCrash(Exception):
    """Ends a run without a checkpoint, as `kill -9` would."""


@dataclass
class MemorySource(Source):
    records: Sequence[Record]
    batch_size: int = 1000
    times: Sequence[int] | None = None
    """Milliseconds, by which several sources merge."""
    crash_at: int | None = None
    """The run raises SimulatedCrash on reaching this record. The next run does not."""

    @property
    def identity(self) -> str:
        return "memory"

    @asynccontextmanager
    async def open(
        self, task: TaskContext, feed: FlowInput, positions: Mapping[str, int]
    ) -> AsyncIterator[list[SourcePartition]]:
        yield [_MemoryPartition(self, feed.role, positions.get(feed.role, 0))]


class _MemoryPartition(SourcePartition):
    def __init__(self, source: MemorySource, name: str, start: int) -> None:
        self.name, self.start = name, start
        self._source = source
        self._next = start

    async def read(self) -> Chunk | None:
        source, first = self._source, self._next
        end = min(first + source.batch_size, len(source.records))
        if source.crash_at == first:
            source.crash_at = None
            raise SimulatedCrash(f"at record {first}")
        if source.crash_at is not None and source.crash_at > first:
            end = min(end, source.crash_at)
        if first >= end:
            return None
        self._next = end
        await asyncio.sleep(0)
        times = source.times[first:end] if source.times is not None else None
        backlog = len(source.records) - end
        return Chunk(self.name, range(first, end), list(source.records[first:end]), end, backlog, times)


@dataclass
class MemorySink(Sink, Writer):
    """Collects `records`. After a crash it goes back to its checkpointed length, as a file does."""

    fields: list[str] | None = None
    records: list[Record] = field(default_factory=list)

    @asynccontextmanager
    async def open(self, task: TaskContext, mark: Any) -> AsyncIterator[Writer]:
        del self.records[mark or 0 :]
        yield self

    async def write(self, batch: Batch) -> Mapping[int, str]:
        self.records += map(dict.copy, narrow(batch.records, self.fields))
        return {}

    async def flush(self) -> int:
        return len(self.records)

    def column(self, name: str) -> list[Any]:
        return [record.get(name) for record in self.records]
