"""Files as sinks. CSV and JSON Lines go back to their checkpointed length after a crash."""

import os
import shutil
import zlib
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, Literal

from streamcell.connectors.codecs import JSONCodec, encode_batch, written_records
from streamcell.connectors.files.csv_text import header_line, row_lines, written_rows
from streamcell.connectors.files.disk import changed_since_checkpoint, open_locked, refuse_existing, writing
from streamcell.connectors.sinks import RecordSink
from streamcell.connectors.tables.layout import MOST_COLUMNS
from streamcell.stream.batch import Batch, Record
from streamcell.stream.contracts import TaskContext, Writer
from streamcell.stream.errors import InputError, StreamcellError
from streamcell.stream.outputs import DEAD_LETTER_FIELDS
from streamcell.stream.settings import LocalPath, settings
from streamcell.stream.threads import off_loop

_CHECKED_BYTES = 256
_SUFFIXES = (".csv", ".jsonl", ".ndjson", ".parquet")


@settings
class FileSink(RecordSink):
    path: LocalPath
    format: Literal["parquet"] | None = None
    """Makes a path that does not end in .parquet a folder of such files."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format and self.path.suffix.lower() in _SUFFIXES[:-1]:
            raise InputError(f"{self.path.name} is no name for Parquet")
        if not self.format and self.path.suffix.lower() not in _SUFFIXES:
            raise InputError(
                f'{self.path.name} must end in .csv, .jsonl or .parquet; for a folder, set format = "parquet"'
            )

    @asynccontextmanager
    async def open(self, task: TaskContext, position: Any) -> AsyncIterator[Writer]:
        if task.count > 1:
            raise StreamcellError(
                f"flow {task.flow.name} has {task.count} tasks, and only one can write {self.path.name}; "
                "set the flow's one_task = true, or write to a topic"
            )
        for feed in task.flow.feeds:
            read = getattr(feed.source, "path", None)
            if isinstance(read, Path) and self._would_change(read):
                raise StreamcellError(f"flow {task.flow.name} reads {read}; give the sink another file")
        with closing(self._writer(task)) as writer:
            with writing(self.path):
                await off_loop(writer.start, position)
            yield writer

    @property
    def _is_parquet(self) -> bool:
        return bool(self.format) or self.path.suffix.lower() == ".parquet"

    def _would_change(self, read: Path) -> bool:
        if read.is_dir():
            return self._is_parquet and self.path.resolve().is_relative_to(read.resolve())
        return read.exists() and self.path.exists() and read.samefile(self.path)

    def _writer(self, task: TaskContext) -> Any:
        if self._is_parquet:
            from streamcell.connectors.files.parquet_writer import ParquetWriter

            return ParquetWriter(self, self.path, task)
        return (_CsvWriter if self.path.suffix.lower() == ".csv" else _FileWriter)(self, task)


@settings
class DeadLetterFile(FileSink):
    """JSON Lines. It is made when the first record fails, and earlier runs' letters stay in it."""

    def __post_init__(self) -> None:
        self.fields = DEAD_LETTER_FIELDS
        RecordSink.__post_init__(self)

    @asynccontextmanager
    async def open(self, task: TaskContext, position: Any) -> AsyncIterator[Writer]:
        with closing(_FileWriter(self, task)) as writer:
            if self.path.exists():
                with writing(self.path):
                    writer.keep(position["length"] if position and writer.ends_at(position) else None)
            yield writer


class _FileWriter(Writer):
    """JSON Lines."""

    def __init__(self, sink: FileSink, task: TaskContext) -> None:
        self._sink = sink
        self._task = task
        self._path = sink.path.resolve()
        self._opened: BinaryIO | None = None
        self._length = 0
        self._is_synced = True

    @property
    def _file(self) -> BinaryIO:
        if self._opened is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._opened = open_locked(self._path)
        return self._opened

    def start(self, position: Any) -> None:
        """Only a file that the checkpoint accounts for is cut back without --overwrite."""
        is_known = position is not None and Path(position["path"]).name == self._path.name
        if is_known and (position["length"] or position["path"] == str(self._path)):
            if self._resume(position):
                return
            if not self._task.overwrite:
                raise changed_since_checkpoint(self._sink.path)
        if self._path.exists() and self._path.stat().st_size:
            refuse_existing(self._sink.path, self._task)
        self.keep(0)

    def keep(self, length: int | None) -> None:
        """Cut the file to this length, if any, and go on from its end."""
        if length is not None and length < self._file.seek(0, os.SEEK_END):
            self._file.truncate(length)
        self._length = self._file.seek(0, os.SEEK_END)

    def ends_at(self, position: Any) -> bool:
        return not position["length"] or (
            self._path.exists() and _checksum(self._file, position["length"]) == position["checksum"]
        )

    def close(self) -> None:
        # Every write is flushed, and has reported its own failure.
        with suppress(OSError):
            if self._opened:
                self._opened.close()

    async def write(self, batch: Batch) -> Mapping[int, str]:
        lines, _, refused = await encode_batch(JSONCodec(), batch, self._sink.fields, self._sink.rename)
        self._append(b"\n".join([*filter(None, lines), b""]))
        return refused

    async def flush(self) -> dict[str, Any]:
        with writing(self._sink.path):
            if self._task.store.keeps_state and not self._is_synced:
                self._is_synced = True
                await off_loop(os.fsync, self._file.fileno())
            checksum = _checksum(self._file, self._length) if self._length else 0
        return {"path": str(self._path), "length": self._length, "checksum": checksum}

    def _resume(self, position: Any) -> bool:
        if is_ours := self.ends_at(position):
            self.keep(position["length"])
        return is_ours

    def _append(self, data: bytes) -> None:
        with writing(self._sink.path):
            self._file.write(data)
            self._file.flush()
        self._length += len(data)
        self._is_synced = False


class _CsvWriter(_FileWriter):
    """A field that comes late, such as a rare label, gets its column by rewriting the file."""

    def __init__(self, sink: FileSink, task: TaskContext) -> None:
        super().__init__(sink, task)
        self._columns: list[str] = []
        self._rows = 0

    async def write(self, batch: Batch) -> Mapping[int, str]:
        if not (records := written_records(batch, self._sink.fields, self._sink.rename)):
            return {}
        columns, refused = self._columns_for(records)
        if refused:
            records = [record for row, record in enumerate(records) if row not in refused]
        if not records:
            return refused
        if self._length and columns != self._columns:
            with writing(self._sink.path):
                await off_loop(self._rewrite, columns)
        self._columns = columns
        self._append((b"" if self._length else header_line(columns)) + row_lines(records, columns))
        self._rows += len(records)
        return refused

    async def flush(self) -> dict[str, Any]:
        return await super().flush() | {"columns": self._columns, "rows": self._rows}

    def _columns_for(self, records: list[Record]) -> tuple[list[str], dict[int, str]]:
        if self._sink.fields:
            return list(dict.fromkeys([*self._columns, *map(self._sink.written_name, self._sink.fields)])), {}
        columns = dict.fromkeys(self._columns or self._first_columns(records[0]))
        refused = {}
        if not columns.keys() >= set(chain.from_iterable(records)):
            for row, record in enumerate(records):
                if len(columns.keys() | record.keys()) <= MOST_COLUMNS:
                    columns |= dict.fromkeys(record)
                else:
                    refused[row] = (
                        f"{self._path.name} would have over {MOST_COLUMNS:,} columns; "
                        "list the sink's `fields`, or write .jsonl"
                    )
        return list(columns), refused

    def _first_columns(self, record: Record) -> list[str]:
        """A reason is only on some records, and has its column whether or not the first has one."""
        reasons = [
            self._sink.written_name(name)
            for name in self._task.flow.added_fields
            if name.endswith("_reason") and self._sink.written_name(name.removesuffix("_reason")) in record
        ]
        return [name for name in record if name not in reasons][: MOST_COLUMNS - len(reasons)] + reasons

    def _resume(self, position: Any) -> bool:
        if not (super()._resume(position) or self._undo_widening(position)):
            return False
        self._columns, self._rows = position["columns"], position["rows"]
        return True

    def _rewrite(self, columns: list[str]) -> None:
        ending = b"," * (len(columns) - len(self._columns)) + b"\r\n"
        self._file.seek(0)
        rows = (row[:-2] + ending for row in islice(written_rows(self._file), 1, None))
        self._replace(chain([header_line(columns)], rows), None)

    def _undo_widening(self, position: Any) -> bool:
        """Columns added since the checkpoint are empty in all of its rows."""
        if not self._path.exists():
            return False
        self._file.seek(0)
        rows, header = written_rows(self._file), header_line(position["columns"])
        wider = next(rows, b"")
        if not wider.startswith(header[:-2] + b","):
            return False
        added = b"".join(wider[len(header) - 2 :].split(b'"')[::2]).count(b",")
        return self._replace(
            chain([header], (row[: -2 - added] + b"\r\n" for row in islice(rows, position["rows"]))), position
        )

    def _replace(self, rows: Iterator[bytes], position: Any) -> bool:
        """Atomically, and only if the result fits the position, if there is one."""
        draft = self._path.with_name(f".{self._path.name}.part")
        draft.unlink(missing_ok=True)
        with ExitStack() as undo:
            undo.callback(draft.unlink, missing_ok=True)
            new = undo.enter_context(open_locked(draft))
            shutil.copymode(self._path, draft)
            new.writelines(rows)
            new.flush()
            if position and (new.tell(), _checksum(new, new.tell())) != (
                position["length"],
                position["checksum"],
            ):
                return False
            os.fsync(new.fileno())
            draft.replace(self._path)
            undo.pop_all()
        self.close()
        self._opened, self._length = new, new.tell()
        return True


def _checksum(file: BinaryIO, end: int) -> int:
    size = min(end, _CHECKED_BYTES)
    return zlib.crc32(os.pread(file.fileno(), size, end - size))
