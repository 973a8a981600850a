"""CSV and JSON Lines files that go back to their checkpointed length after a crash."""

import csv
import fcntl
import io
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, BinaryIO

import orjson

from connectors.codecs import encode, narrow
from stream.batch import Batch, Record
from stream.contracts import Sink, TaskContext, Writer
from stream.errors import InputError, StreamcellError
from stream.outputs import DEAD_LETTER_FIELDS
from stream.settings import FieldName, LocalPath, settings
from stream.threads import off_loop

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@settings
class FileSink(Sink):
    path: LocalPath
    fields: list[FieldName] | None = None

    def __post_init__(self) -> None:
        if self.path.suffix.lower() not in (".csv", ".jsonl", ".ndjson"):
            raise InputError(f"{self.path.name} must end in .csv or .jsonl")

    @asynccontextmanager
    async def open(self, task: TaskContext, mark: Any) -> AsyncIterator[Writer]:
        is_ours = mark is not None and mark["file"] == self.path.name
        if not (is_ours or task.overwrite) and self.path.exists() and self.path.stat().st_size:
            raise StreamcellError(f"{self.path} exists; move it away, or pass --overwrite")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        writer = _FileWriter(self, task, mark if is_ours else {"length": 0, "columns": self.fields})
        try:
            writer.open_file()
            yield writer
        finally:
            writer.close()


@settings
class DeadLetterFile(FileSink):
    """JSON Lines. It is made when the first record fails, and earlier runs' letters stay in it."""

    def __post_init__(self) -> None:
        self.fields = DEAD_LETTER_FIELDS

    @asynccontextmanager
    async def open(self, task: TaskContext, mark: Any) -> AsyncIterator[Writer]:
        size = self.path.stat().st_size if self.path.exists() else 0
        writer = _FileWriter(
            self, task, {"length": min(mark["length"], size) if mark else size, "columns": None}
        )
        try:
            if size:
                writer.open_file()
            yield writer
        finally:
            writer.close()


class _FileWriter(Writer):
    def __init__(self, sink: FileSink, task: TaskContext, mark: dict[str, Any]) -> None:
        self._sink = sink
        self._task = task
        self._length: int = mark["length"]
        self._synced = self._length
        self._columns: list[str] | None = mark["columns"]
        self._file: BinaryIO | None = None

    def open_file(self) -> BinaryIO:
        path = self._sink.path
        self._file = file = path.open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StreamcellError(
                f"another sink or process writes to {path}; give each a file of its own"
            ) from None
        if file.tell() < self._length:
            raise StreamcellError(
                f"{path} is shorter than at the last checkpoint; put it back, or give the sink a new file name"
            )
        file.truncate(self._length)
        return file

    def close(self) -> None:
        if self._file:
            self._file.close()

    async def write(self, batch: Batch) -> Mapping[int, str]:
        records = narrow(batch.records, self._sink.fields)
        if self._sink.path.suffix.lower() == ".csv":
            data, refused = self._as_csv(records)
        else:
            lines, refused = encode(records, "json")
            data = b"\n".join([*filter(None, lines), b""])
        file = self._file or self.open_file()
        try:
            file.write(data)
            file.flush()
        except OSError as error:
            raise StreamcellError(f"cannot write {self._sink.path}: {error.strerror}") from None
        self._length += len(data)
        return refused

    async def flush(self) -> dict[str, Any]:
        if self._file and self._task.store.keeps_state and self._synced != self._length:
            await off_loop(os.fsync, self._file.fileno())
            self._synced = self._length
        return {"file": self._sink.path.name, "length": self._length, "columns": self._columns}

    def _as_csv(self, records: list[Record]) -> tuple[bytes, dict[int, str]]:
        if self._columns is None:
            # A reason is there only on some records, so it is named even if the first lacks it.
            reasons = [name for name in self._task.flow.added_fields if name.endswith("_reason")]
            given = [name for name in reasons if name.removesuffix("_reason") in records[0]]
            self._columns = [name for name in records[0] if name not in given] + given
        columns, known = self._columns, set(self._columns)
        refused = {
            row: f"{self._sink.path.name} has no column for {min(map(repr, record.keys() - known))}; "
            "list the sink's `fields`, or write .jsonl"
            for row, record in enumerate(records)
            if not record.keys() <= known
        }
        text = io.StringIO()
        rows = csv.writer(text)
        if not self._length:
            rows.writerow(map(_cell, columns))
        rows.writerows(
            map(_cell, map(record.get, columns)) for row, record in enumerate(records) if row not in refused
        )
        return text.getvalue().encode(), refused


def _cell(value: object) -> object:
    if value is None or isinstance(value, float | int):
        return value if value == value else None
    if not isinstance(value, str):
        plain = orjson.loads(encode([{"": value}], "json")[0][0] or b'{"":null}')[""]
        value = plain if isinstance(plain, str) else orjson.dumps(plain).decode()
    # A spreadsheet would run it as a formula.
    return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
