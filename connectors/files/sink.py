"""CSV and JSON Lines files that go back to their checkpointed length after a crash."""

import fcntl
import os
import shutil
import zlib
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from pydantic import Field

from streamcell.connectors.codecs import encode_narrowed, narrow
from streamcell.connectors.files.csv_text import header_line, row_lines, written_rows
from streamcell.connectors.tables.layout import MOST_COLUMNS
from streamcell.stream.batch import Batch, Record
from streamcell.stream.contracts import Sink, TaskContext, Writer
from streamcell.stream.errors import InputError, StreamcellError
from streamcell.stream.outputs import DEAD_LETTER_FIELDS
from streamcell.stream.settings import FieldName, LocalPath, settings
from streamcell.stream.threads import off_loop

_CHECKED_BYTES = 256


@settings
class FileSink(Sink):
    path: LocalPath
    fields: Annotated[list[FieldName], Field(min_length=1)] | None = None

    def __post_init__(self) -> None:
        if self.path.suffix.lower() not in (".csv", ".jsonl", ".ndjson"):
            raise InputError(f"{self.path.name} must end in .csv or .jsonl")

    @asynccontextmanager
    async def open(self, task: TaskContext, mark: Any) -> AsyncIterator[Writer]:
        if task.count > 1:
            raise StreamcellError(
                f"flow {task.flow.name} has {task.count} tasks, and only one can write {self.path.name}; "
                "set the flow's one_task = true, or write to a topic"
            )
        for feed in task.flow.feeds:
            read = getattr(feed.source, "path", None)
            if isinstance(read, Path) and read.exists() and self.path.exists() and read.samefile(self.path):
                raise StreamcellError(f"flow {task.flow.name} reads {self.path}; give the sink another file")
        kind = _CsvWriter if self.path.suffix.lower() == ".csv" else _FileWriter
        with closing(kind(self, task)) as writer:
            with _writing(self.path):
                await off_loop(writer.start, mark)
            yield writer


@settings
class DeadLetterFile(FileSink):
    """JSON Lines. It is made when the first record fails, and earlier runs' letters stay in it."""

    def __post_init__(self) -> None:
        self.fields = DEAD_LETTER_FIELDS

    @asynccontextmanager
    async def open(self, task: TaskContext, mark: Any) -> AsyncIterator[Writer]:
        with closing(_FileWriter(self, task)) as writer:
            if self.path.exists():
                with _writing(self.path):
                    writer.keep(mark["length"] if mark and writer.ends_as_marked(mark) else None)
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
            self._opened = _open_locked(self._path)
        return self._opened

    def start(self, mark: Any) -> None:
        """Only a file that the checkpoint accounts for is cut back without --overwrite."""
        is_marked = mark is not None and Path(mark["path"]).name == self._path.name
        if is_marked and (mark["length"] or mark["path"] == str(self._path)):
            if self._resume(mark):
                return
            if not self._task.overwrite:
                raise StreamcellError(
                    f"{self._sink.path} is not as it was at the last checkpoint; put it back, "
                    "give the sink a new file name, or pass --overwrite to go on in an empty file"
                )
        if not self._task.overwrite and self._path.exists() and self._path.stat().st_size:
            raise StreamcellError(f"{self._sink.path} exists; move it away, or pass --overwrite")
        self.keep(0)

    def keep(self, length: int | None) -> None:
        """Cut the file to this length, if any, and go on from its end."""
        if length is not None and length < self._file.seek(0, os.SEEK_END):
            self._file.truncate(length)
        self._length = self._file.seek(0, os.SEEK_END)

    def ends_as_marked(self, mark: Any) -> bool:
        return not mark["length"] or (
            self._path.exists() and _checksum(self._file, mark["length"]) == mark["checksum"]
        )

    def close(self) -> None:
        # Every write is flushed, and has reported its own failure.
        with suppress(OSError):
            if self._opened:
                self._opened.close()

    async def write(self, batch: Batch) -> Mapping[int, str]:
        lines, refused = encode_narrowed(batch.records, "json", self._sink.fields)
        self._append(b"\n".join([*filter(None, lines), b""]))
        return refused

    async def flush(self) -> dict[str, Any]:
        with _writing(self._sink.path):
            if self._task.store.keeps_state and not self._is_synced:
                self._is_synced = True
                await off_loop(os.fsync, self._file.fileno())
            checksum = _checksum(self._file, self._length) if self._length else 0
        return {"path": str(self._path), "length": self._length, "checksum": checksum}

    def _resume(self, mark: Any) -> bool:
        if is_ours := self.ends_as_marked(mark):
            self.keep(mark["length"])
        return is_ours

    def _append(self, data: bytes) -> None:
        with _writing(self._sink.path):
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
        if not (records := narrow(batch.records, self._sink.fields)):
            return {}
        columns, refused = self._columns_for(records)
        if refused:
            records = [record for row, record in enumerate(records) if row not in refused]
        if not records:
            return refused
        if self._length and columns != self._columns:
            with _writing(self._sink.path):
                await off_loop(self._rewrite, columns)
        self._columns = columns
        self._append((b"" if self._length else header_line(columns)) + row_lines(records, columns))
        self._rows += len(records)
        return refused

    async def flush(self) -> dict[str, Any]:
        return await super().flush() | {"columns": self._columns, "rows": self._rows}

    def _columns_for(self, records: list[Record]) -> tuple[list[str], dict[int, str]]:
        if self._sink.fields:
            return list(dict.fromkeys([*self._columns, *self._sink.fields])), {}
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
            name
            for name in self._task.flow.added_fields
            if name.endswith("_reason") and name.removesuffix("_reason") in record
        ]
        return [name for name in record if name not in reasons][: MOST_COLUMNS - len(reasons)] + reasons

    def _resume(self, mark: Any) -> bool:
        if not (super()._resume(mark) or self._undo_widening(mark)):
            return False
        self._columns, self._rows = mark["columns"], mark["rows"]
        return True

    def _rewrite(self, columns: list[str]) -> None:
        ending = b"," * (len(columns) - len(self._columns)) + b"\r\n"
        self._file.seek(0)
        rows = (row[:-2] + ending for row in islice(written_rows(self._file), 1, None))
        self._replace(chain([header_line(columns)], rows), None)

    def _undo_widening(self, mark: Any) -> bool:
        """Columns added since the checkpoint are empty in all of its rows."""
        if not self._path.exists():
            return False
        self._file.seek(0)
        rows, header = written_rows(self._file), header_line(mark["columns"])
        wider = next(rows, b"")
        if not wider.startswith(header[:-2] + b","):
            return False
        added = b"".join(wider[len(header) - 2 :].split(b'"')[::2]).count(b",")
        return self._replace(
            chain([header], (row[: -2 - added] + b"\r\n" for row in islice(rows, mark["rows"]))), mark
        )

    def _replace(self, rows: Iterator[bytes], mark: Any) -> bool:
        """Atomically, and only if the result fits the mark, if there is one."""
        draft = self._path.with_name(f".{self._path.name}.part")
        draft.unlink(missing_ok=True)
        with ExitStack() as undo:
            undo.callback(draft.unlink, missing_ok=True)
            new = undo.enter_context(_open_locked(draft))
            shutil.copymode(self._path, draft)
            new.writelines(rows)
            new.flush()
            if mark and (new.tell(), _checksum(new, new.tell())) != (mark["length"], mark["checksum"]):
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


def _open_locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise StreamcellError(
            f"another sink or process writes to {path}; give each a file of its own"
        ) from None
    return file


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StreamcellError(f"cannot write {path}: {error.strerror}") from None
