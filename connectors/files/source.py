"""A table in a file as a flow's source. A position is a number of rows.

A file's last row may be half-written, and nothing in the file says so. So the position at its end also holds
that row's checksum, and the next run reads the row again if it has changed.
"""

import hashlib
import re
import zlib
from collections import deque
from collections.abc import AsyncIterator, Generator, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from streamcell.connectors.files import order
from streamcell.connectors.files.order import (
    Block,
    goes_over_again,
    is_newest_first,
    is_ordered,
    order_by_time,
    ranked_by_share,
    ranked_by_time,
)
from streamcell.connectors.files.piece_rows import PieceRows, Pieces
from streamcell.connectors.tables import Piece, Table
from streamcell.connectors.tables.table import is_parquet
from streamcell.stream.contracts import Chunk, Source, SourcePartition, TaskContext
from streamcell.stream.errors import InputError, StreamcellError, UnreadableRecord
from streamcell.stream.flow import Flow, FlowInput
from streamcell.stream.intake import key_text
from streamcell.stream.settings import LocalPath, settings
from streamcell.stream.threads import off_loop
from streamcell.stream.times import TimeField

_DIGESTED_ROWS = 100
_SORTED_BLOCK_CELLS = 2**17
_LOCATED_ROWS = 500_000
_ROW_BITS, _CHECKSUMS = 40, 2**22 - 1


@settings
class FileSource(Source):
    path: LocalPath
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    sheet: str | None = None
    separator: str | None = None
    header_row: Annotated[int, Field(ge=0)] | None = None

    def __post_init__(self) -> None:
        self._recent_lines: deque[tuple[range, NDArray[np.intp]]] = deque()
        """For the last chunks, their rows' numbers and lines."""

    @property
    def identity(self) -> str:
        return f"file {self.path.name}"

    def recorded_settings(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("decimal", "encoding", "sheet", "separator", "header_row")
        }

    def locate(self, id_: str) -> str | None:
        if found := re.fullmatch(rf"{re.escape(self.path.name)}:([0-9]{{1,18}})(#.*)?", id_):
            for rows, lines in self._recent_lines.copy():
                if (row := int(found[1])) in rows:
                    return f"{'row' if is_parquet(self.path) else 'line'} {lines[row - rows.start]} of {self.path.name}"
        return None

    def note_lines(self, rows: range, lines: NDArray[np.intp]) -> None:
        self._recent_lines.append((rows, lines))
        while self._recent_lines[0][0].stop < rows.start - _LOCATED_ROWS:
            self._recent_lines.popleft()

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
        partition = await off_loop(_FilePartition, self, task.flow, feed, positions)
        try:
            yield [partition]
        finally:
            partition.close()


class _FilePartition(SourcePartition):
    def __init__(self, source: FileSource, flow: Flow, feed: FlowInput, positions: Mapping[str, int]) -> None:
        self._table = table = source.table()
        self._source, self._feed = source, feed
        self._aliases = _aliases(table, flow, feed)
        # Only the whole file can tell day from month, and the flow reads each record's time itself.
        if feed.time:
            feed.time = replace(table.time_field(feed.time), field=feed.time.field, clock=feed.time.clock)
        self._time = feed.merge_time and table.time_field(feed.merge_time)
        first = next(table.pieces(), None)
        self._is_sorted = bool(self._time and first and self._must_be_sorted(flow, self._time, first))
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
                values = rows.values.take(slice(skipped, None))
                assert isinstance(values, PieceRows)
                self._source.note_lines(offsets, values.lines)
                yield Chunk(self._table.path.name, offsets, values, position, backlog, ranks=ranks)

    def _ranked(self, blocks: Iterator[Block]) -> Iterator[Block]:
        if self._goes_by_share:
            return ranked_by_share(blocks, sum(map(len, self._table.pieces())))
        return ranked_by_time(blocks) if self._time and self._is_merged else blocks

    def _must_be_sorted(self, flow: Flow, time: TimeField, first: Piece) -> bool:
        if self._feed.arrived or is_newest_first(first.times(time)):
            return True
        if self._feed.role != "samples" or not any(step.operator.needs_time_order for step in flow.steps):
            return False
        key = self._feed.key and self._table.find(self._feed.key)
        return not self._is_ordered(time) and goes_over_again(
            (piece.times(time), list(map(key_text, piece.column(key))) if key else [""] * len(piece))
            for piece in self._table.pieces()
        )

    def _is_ordered(self, time: TimeField) -> bool:
        return is_ordered(piece.times(time) for piece in self._table.pieces())

    def _blocks(self) -> Iterator[Block]:
        if self._time and self._is_sorted and not self._is_ordered(self._time):
            yield from self._sorted(self._time)
            return
        for piece in self._pieces():
            if piece.first + len(piece) >= self._rows_read:
                yield self._block(piece.first, PieceRows(self._joined([piece])), piece.progress)

    def _sorted(self, time: TimeField) -> Iterator[Block]:
        held, width = [], len(self._table.columns)
        for piece in self._pieces():
            held.append(piece)
            # The share read tells the whole table's size long before it is in memory.
            if (piece.first + len(piece)) * width / max(piece.progress, 0.1) > order.MOST_SORTED_CELLS:
                raise InputError(
                    f"{self._table.name} is not in order of time, and has over {order.MOST_SORTED_CELLS:,} cells, "
                    "the most that are sorted in memory; sort it, oldest first"
                )
        pieces = self._joined(held)
        rows = PieceRows(pieces, order_by_time(pieces.times(time), _digested_rows(self.name)))
        size = max(1, _SORTED_BLOCK_CELLS // width)
        for first in range(0, len(rows), size):
            yield self._block(
                first, rows.take(slice(first, first + size)), min(1, (first + size) / len(rows))
            )

    def _pieces(self) -> Iterator[Piece]:
        end, piece, before = 0, None, rows_read(self.start)
        for piece in self._table.pieces():
            end = piece.first + len(piece)
            if piece.first < before <= end and self.start not in (before, _position_after(piece, before)):
                if is_parquet(self._table.path):
                    raise StreamcellError(
                        f"the rows of {self._table.path} that were read before have changed or moved; a new file's "
                        "name must come after the others', or give the flow a new name to start afresh"
                    )
                self._rows_read = before - 1
            yield piece
        self._end = _position_after(piece, end) if piece else 0
        if end < before:
            raise StreamcellError(
                f"{self._table.path} has {end:,} rows, and {before:,} were read before; "
                "put it back, or give the flow a new name to start afresh"
            )

    def _joined(self, pieces: list[Piece]) -> Pieces:
        joined = Pieces(pieces, self._aliases, len(self._table.columns))
        if self._time and self._feed.arrived:
            for row, time in enumerate(joined.times(self._time)):
                if isinstance(time, InputError) and row not in joined.problems:
                    joined.problems[row] = UnreadableRecord(str(time), joined.as_written(row))
        return joined

    def _block(self, first: int, rows: PieceRows, progress: float) -> Block:
        if not (self._time and self._is_merged):
            return Block(first, rows, None, progress)
        return Block(
            first, rows, [time if type(time) is int else None for time in rows.times(self._time)], progress
        )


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
    written = (name for sink in flow.sinks for name in (*(sink.fields or ()), *getattr(sink, "rename", ())))
    own = {"_id", "_time", *flow.added_fields}
    columns |= {
        name: found for name in (*optional, *written) if name not in own and (found := table.match(name))
    }
    return columns if any(name != column for name, column in columns.items()) else {}
