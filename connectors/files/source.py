"""A table in a file as a flow's source. A position is a number of rows.

A file's last row may be half-written, and nothing in the file says so. So the position at its end also holds
that row's checksum, and the next run reads the row again if it has changed.
"""

import hashlib
import zlib
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Annotated, Any, Literal

from pydantic import Field

from streamcell.connectors.files.order import (
    Rows,
    is_newest_first,
    ranked_by_share,
    ranked_by_time,
    sorted_by_time,
)
from streamcell.connectors.tables import Piece, Table
from streamcell.stream.contracts import Chunk, Source, SourcePartition, TaskContext
from streamcell.stream.errors import InputError, StreamcellError, UnreadableRecord
from streamcell.stream.flow import Flow, FlowInput
from streamcell.stream.settings import LocalPath, settings
from streamcell.stream.threads import off_loop

_DIGESTED_ROWS = 100
_ROW_BITS, _CHECKSUMS = 40, 2**22 - 1


@settings
class FileSource(Source):
    path: LocalPath
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    sheet: str | None = None
    separator: str | None = None
    header_row: Annotated[int, Field(ge=0)] | None = None

    @property
    def identity(self) -> str:
        return f"file {self.path.name}"

    def table(self) -> Table:
        return Table(
            self.path,
            decimal=self.decimal,
            encoding=self.encoding,
            sheet=self.sheet,
            separator=self.separator,
            header_row=self.header_row,
        )

    @asynccontextmanager
    async def open(
        self, task: TaskContext, feed: FlowInput, positions: Mapping[str, int]
    ) -> AsyncIterator[list[SourcePartition]]:
        lane = await off_loop(_FilePartition, self, task.flow, feed, positions)
        try:
            yield [lane]
        finally:
            lane.close()


class _FilePartition(SourcePartition):
    def __init__(self, source: FileSource, flow: Flow, feed: FlowInput, positions: Mapping[str, int]) -> None:
        self._table = table = source.table()
        self._feed = feed
        self._aliases = _aliases(table, flow, feed)
        # Only the whole file can tell day from month, and the flow reads each record's time itself.
        if feed.time:
            feed.time = replace(table.time_field(feed.time), field=feed.time.field, clock=feed.time.clock)
        self._time = feed.merge_time and table.time_field(feed.merge_time)
        first = next(table.pieces(), None)
        self._is_sorted = bool(
            self._time and first and (feed.arrived or is_newest_first(first.times(self._time)))
        )
        self._is_merged = len(flow.feeds) > 1
        self._goes_by_share = (
            self._is_merged
            and any(isinstance(other.source, FileSource) and not other.merge_time for other in flow.feeds)
            and all(isinstance(other.source, FileSource) for other in flow.feeds)
        )
        if self._goes_by_share and feed.arrived:
            raise InputError(
                f"`arrived` needs the times of the other files too; set `time` in flow {flow.name}"
            )

        # A file that has only grown keeps its name, for the name says how many rows were digested.
        known = (name for name in positions if name == self._name(_digested_rows(name)))
        self.name = next(known, None) or self._name(None if self._is_sorted else self._rows_to_digest())
        self.start = positions.get(self.name, 0)
        self._rows_read = rows_read(self.start)
        self._end = 0
        """The position after the file's last row, once that has been reached."""
        self._chunks = self._read_chunks()

    async def read(self) -> Chunk | None:
        return await off_loop(next, self._chunks, None)

    def close(self) -> None:
        self._chunks.close()

    def _name(self, most_rows: int | None) -> str:
        digest, count = hashlib.sha256(), 0
        for row in islice(self._written_rows(), most_rows):
            digest.update(row + b"\n")
            count += 1
        return f"{self._table.path.name}#{count}-{digest.hexdigest()[:16]}"

    def _rows_to_digest(self) -> int:
        """Never the last, which may be half-written."""
        return max(0, sum(1 for _ in islice(self._written_rows(), _DIGESTED_ROWS + 1)) - 1)

    def _written_rows(self) -> Iterator[bytes]:
        return chain.from_iterable(piece.as_written() for piece in self._table.pieces())

    def _read_chunks(self) -> Generator[Chunk, None, None]:
        blocks = self._ranked(self._blocks())
        for rows, following in pairwise(chain(blocks, [None])):
            assert rows
            skipped = max(0, self._rows_read - rows.first)
            end = rows.first + len(rows.values)
            if end > self._rows_read:
                backlog = max(1, round(end / max(rows.progress, 1e-9)) - end) if following else 0
                offsets = range(rows.first + skipped, end)
                ranks = rows.times[skipped:] if rows.times else None
                # Of sorted rows the last to be read is another, and the name's digest covers them all.
                position = end if following or end <= _digested_rows(self.name) else self._end
                yield Chunk(
                    self._table.path.name, offsets, rows.values[skipped:], position, backlog, ranks=ranks
                )

    def _ranked(self, blocks: Iterator[Rows]) -> Iterator[Rows]:
        if self._goes_by_share:
            return ranked_by_share(blocks, sum(map(len, self._table.pieces())))
        return ranked_by_time(blocks) if self._time and self._is_merged else blocks

    def _blocks(self) -> Iterator[Rows]:
        if not self._is_sorted:
            return self._in_file_order(self._rows_read)
        return sorted_by_time(self._in_file_order, _digested_rows(self.name), self._table.path.name)

    def _in_file_order(self, start: int = 0) -> Iterator[Rows]:
        end, piece, before = 0, None, rows_read(self.start)
        for piece in self._table.pieces():
            end = piece.first + len(piece)
            if piece.first < before <= end and self.start not in (before, _position_after(piece, before)):
                self._rows_read = before - 1
            if end >= start:
                yield self._rows(piece)
        self._end = _position_after(piece, end) if piece else 0
        if end < before:
            raise StreamcellError(
                f"{self._table.path} has {end:,} rows, and {before:,} were read before; "
                "put it back, or give the flow a new name to start afresh"
            )

    def _rows(self, piece: Piece) -> Rows:
        values: list[Any] = piece.records()
        if self._aliases:
            values = _respelt(values, piece, self._aliases)
        if not (self._time and (self._is_merged or self._is_sorted)):
            return Rows(piece.first, values, None, piece.progress)
        times: list[Any] = piece.times(self._time)
        for row, time in enumerate(times):
            if isinstance(time, InputError):
                times[row] = None
                if self._feed.arrived and row not in piece.problems:
                    values[row] = UnreadableRecord(str(time), piece.row_as_written(row))
        return Rows(piece.first, values, times, piece.progress)


def rows_read(position: int) -> int:
    return position % (1 << _ROW_BITS)


def _position_after(piece: Piece, rows: int) -> int:
    return rows | (1 + zlib.crc32(piece.row_as_written(rows - 1 - piece.first)) % _CHECKSUMS) << _ROW_BITS


def _digested_rows(name: str) -> int:
    count = name.rpartition("#")[2].partition("-")[0]
    return int(count) if count.isdecimal() else 0


def _aliases(table: Table, flow: Flow, feed: FlowInput) -> dict[str, str]:
    """The column for each of the flow's names that is spelt otherwise in the table. Refuses a missing one."""
    required, optional = flow.fields_read(feed)
    times = [name for time in (feed.time, feed.arrived) if time for name in (time.field, time.clock)]
    columns = {name: table.find(name) for name in (*required, feed.key, *times) if name}
    if feed.role == "labels" and optional and not any(map(table.match, optional)):
        table.find(optional[0])  # Each step may have its target elsewhere, but some must be here.
    written = (name for sink in flow.sinks for name in sink.fields or ())
    own = {"_id", "_time", *flow.added_fields}
    columns |= {
        name: found for name in (*optional, *written) if name not in own and (found := table.match(name))
    }
    return columns if any(name != column for name, column in columns.items()) else {}


def _respelt(records: Iterable[Any], piece: Piece, columns: Mapping[str, str]) -> list[Any]:
    """Records with the flow's spelling of each column, in the column's place."""
    names = {column: column if column in columns else name for name, column in columns.items()}
    respelt = [
        dict(zip(map(names.get, record, record), record.values(), strict=True))
        if type(record) is dict
        else record
        for record in records
    ]
    for name, column in columns.items():
        # A nested field, or a column that the flow spells in two ways, is copied.
        if name != column and (names[column] != name or "." in column):
            for record, value in zip(respelt, piece.column(column), strict=True):
                if value is not None:
                    record[name] = value
    return respelt
