"""A source and a sink in memory, for testing flows without a broker."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np

from streamcell.connectors.codecs import narrow
from streamcell.stream.batch import Batch, Record
from streamcell.stream.codec import Codec
from streamcell.stream.contracts import Chunk, Sink, Source, SourcePartition, TaskContext, Writer
from streamcell.stream.errors import SimulatedCrash as SimulatedCrash
from streamcell.stream.flow import FlowInput
from streamcell.stream.rows import ColumnRows, Rows, listed


@dataclass
class MemorySource(Source):
    records: Any
    """A list of dicts, a pandas or Polars data frame, or a dict of columns. With a codec, a list of bytes."""
    batch_size: int = 1000
    times: Sequence[int | None] | None = None
    """Milliseconds: the records' `_time` in a flow without `time`, and the order in which sources merge."""
    crash_at: int | None = None
    """The run raises SimulatedCrash on reaching this record. The next run does not."""
    ranks: Sequence[int] | None = None
    """The order in which sources merge, where that is not by time."""
    codec: Codec | None = None

    def __post_init__(self) -> None:
        if hasattr(self.records, "columns") and not isinstance(self.records, Rows):
            self.records = ColumnRows(_columns_of(self.records), len(self.records))
        elif isinstance(self.records, Mapping):
            self.records = ColumnRows({name: _column(values) for name, values in self.records.items()})

    @property
    def identity(self) -> str:
        return "memory"

    @property
    def keeps_time(self) -> bool:
        return self.times is not None

    @asynccontextmanager
    async def open(
        self, task: TaskContext, feed: FlowInput, positions: Mapping[str, int]
    ) -> AsyncIterator[list[SourcePartition]]:
        yield [_MemoryPartition(self, feed.name, positions.get(feed.name, 0))]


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
        rows, records = slice(first, end), source.records
        times = None if source.times is None else listed(source.times[rows])
        ranks = None if source.ranks is None else listed(source.ranks[rows])
        if ranks is None and times and None not in times:
            ranks = times
        values = records.take(rows) if isinstance(records, Rows) else list(records[rows])
        return Chunk(self.name, range(first, end), values, end, len(records) - end, times, ranks=ranks)


@dataclass
class MemorySink(Sink, Writer):
    """Collects `records`. After a crash it goes back to its checkpointed length, as a file does."""

    fields: list[str] | None = None
    records: list[Record] = field(default_factory=list)

    @asynccontextmanager
    async def open(self, task: TaskContext, position: Any) -> AsyncIterator[Writer]:
        del self.records[position or 0 :]
        yield self

    async def write(self, batch: Batch) -> None:
        self.records += narrow(batch.to_records(), self.fields)

    async def flush(self) -> int:
        return len(self.records)

    def column(self, name: str) -> list[Any]:
        return [record.get(name) for record in self.records]


def _columns_of(frame: Any) -> dict[str, Any]:
    """A pandas index that has a name is a column too."""
    if any(getattr(getattr(frame, "index", None), "names", ())):
        frame = frame.reset_index()
    return {str(name): _column(frame[name]) for name in frame.columns}


def _column(values: Any) -> Any:
    """Numbers stay in their array. The rest become plain values, with None for a gap."""
    if isinstance(getattr(values, "dtype", None), np.dtype) and values.dtype.kind in "biuf":
        return np.asarray(values)
    if hasattr(values, "is_nan") and values.dtype.is_float():
        return values.to_numpy()
    if isinstance(values, np.ndarray):
        return (values.astype("datetime64[us]") if values.dtype.kind == "M" else values).tolist()
    if hasattr(values, "notna"):
        values = values.astype(object).where(values.notna(), None)
    return [
        value.to_pydatetime() if isinstance(value, datetime) and hasattr(value, "to_pydatetime") else value
        for value in values
    ]
