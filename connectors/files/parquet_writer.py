"""A Parquet file, or a folder of them, that is whole at every moment and goes back to its checkpoint after a crash.

Parquet cannot be appended to. So rows go to a write-ahead log beside it, and now and then the file is replaced by
one that has them too. A folder's files are named by their first row, and only the last is replaced.
"""

import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import msgpack
import orjson
import polars as pl

from streamcell.connectors.codecs import encode, to_json, written_records
from streamcell.connectors.files.disk import changed_since_checkpoint, open_locked, refuse_existing, writing
from streamcell.connectors.sinks import RecordSink
from streamcell.connectors.tables.layout import MOST_COLUMNS
from streamcell.stream.batch import Batch, Record
from streamcell.stream.contracts import TaskContext, Writer
from streamcell.stream.threads import off_loop

PART_ROWS = 1_000_000
SECONDS_BETWEEN_MERGES = 10.0
SHARE_OF_TIME = 0.05
"""The most that merges may take."""
_LOGGED_ROWS = range(250_000, 4_000_000)
_FRAME_ROWS = 50_000
_OWNER = "streamcell.sink"
_TYPES = {bool: pl.Boolean, int: pl.Int64, float: pl.Float64, str: pl.String, bytes: pl.Binary}


class ParquetWriter(Writer):
    def __init__(self, sink: RecordSink, path: Path, task: TaskContext) -> None:
        self._sink, self._task, self._shown = sink, task, path
        self._path = path.resolve()
        self._is_folder = path.suffix.lower() != ".parquet"
        self._log_path = self._path.with_name(f".{self._path.name}.log")
        self._log: Any = None
        self._owner = uuid.uuid4().hex
        """Each file names it, so that no other's file is ever cut back."""
        self._schema: dict[str, Any] = {}
        self._names: set[str] = set()
        self._first = self._merged = self._rows = 0
        """The first row of the last file, the first that is only in the log, and the next."""
        self._next_merge = time.monotonic() + SECONDS_BETWEEN_MERGES
        self._is_started, self._is_synced = False, True

    def start(self, position: Any) -> None:
        (self._path if self._is_folder else self._path.parent).mkdir(parents=True, exist_ok=True)
        self._log = open_locked(self._log_path, self._shown)
        is_known = bool(position and "owner" in position and Path(position["path"]).name == self._path.name)
        if not (is_known and self._resume(position)):
            if is_known and not self._task.overwrite:
                raise changed_since_checkpoint(self._shown)
            if self._files():
                refuse_existing(self._shown, self._task)
            for file in self._files().values():
                file.unlink()
            self._first = self._merged = self._rows = 0
            self._log.truncate(0)
        self._is_started = True

    async def write(self, batch: Batch) -> Mapping[int, str]:
        records = written_records(batch, self._sink.fields, self._sink.rename)
        packed, refused = encode(records, "msgpack")
        refused = {row: reason.replace("msgpack", "parquet", 1) for row, reason in refused.items()}
        for row, record in enumerate(records):
            if row not in refused and not self._names.issuperset(record):
                if len(self._names.union(record)) > MOST_COLUMNS:
                    refused[row] = (
                        f"{self._path.name} would have over {MOST_COLUMNS:,} columns; list the sink's `fields`"
                    )
                else:
                    self._names.update(record)
        kept = [data for row, data in enumerate(packed) if row not in refused] if refused else packed
        with writing(self._shown):
            if self._rows == self._merged:
                self._log.write(msgpack.packb(self._rows))
            self._log.write(b"".join(kept))
            self._rows, self._is_synced = self._rows + len(kept), False
            # A file that grows by half each time is written three times over at the most.
            due = min(max((self._merged - self._first) // 2, _LOGGED_ROWS.start), _LOGGED_ROWS.stop)
            if self._rows - self._merged >= due:
                await off_loop(self._merge)
        return refused

    async def flush(self) -> dict[str, Any]:
        with writing(self._shown):
            self._log.flush()
            if self._rows > self._merged and time.monotonic() >= self._next_merge:
                await off_loop(self._merge)
            if self._task.store.keeps_state and not self._is_synced:
                self._is_synced = True
                await off_loop(os.fsync, self._log.fileno())
        return {"path": str(self._path), "owner": self._owner, "rows": self._rows}

    def close(self) -> None:
        if not self._log:
            return
        with self._log, writing(self._shown):
            if self._is_started and self._rows > self._merged:
                self._merge()
            if self._is_started or not self._log.seek(0, os.SEEK_END):
                self._log_path.unlink()

    def _files(self) -> dict[int, Path]:
        """By their first rows."""
        if not self._is_folder:
            return {0: self._path} if self._path.exists() else {}
        return {int(file.stem[5:]): file for file in sorted(self._path.glob(f"part-{'[0-9]' * 15}.parquet"))}

    def _resume(self, position: Any) -> bool:
        files, rows, held = self._files(), position["rows"], 0
        try:
            for first, file in files.items():
                if _owner_of(file) != position["owner"]:
                    return False
                if first < rows:
                    self._first, held = first, first + _scan(file).select(pl.len()).collect().item()
                    self._schema = _widened(self._schema, _scan(file).collect_schema())
        except pl.exceptions.PolarsError:
            return False
        self._merged, self._rows = min(held, rows), rows
        if self._merged + sum(1 for _ in self._logged()) < rows:
            return False
        self._owner = position["owner"]
        for first in reversed(files):
            if first >= rows:
                files[first].unlink()
        if held != rows:
            self._merge()
        self._log.truncate(0)
        self._names = set(self._schema)
        return True

    def _logged(self) -> Iterator[Record]:
        """The rows that no file has yet. In the log, a number says which row comes next."""
        self._log.seek(0)
        row = self._rows
        with suppress(ValueError):  # a crash may leave anything after the last checkpoint
            for item in msgpack.Unpacker(self._log, timestamp=3, strict_map_key=False, max_buffer_size=0):
                if type(item) is dict and self._merged <= row < self._rows:
                    yield item
                row = item if type(item) is int else row + 1
                if row >= self._rows:
                    return

    def _merge(self) -> None:
        start, logged = time.monotonic(), self._logged()
        frames = []
        while records := [record for _, record in zip(range(_FRAME_ROWS), logged, strict=False)]:
            frames.append(_frame(records).lazy())
        for frame in frames:
            self._schema = _widened(self._schema, frame.collect_schema())
        if self._is_folder and self._merged - self._first >= PART_ROWS and frames:
            self._first = self._merged
        files = self._files()
        if last := files.pop(self._first, None):
            frames.insert(0, _scan(last).head(self._merged - self._first))
        # Other programs take a folder's columns from its first file.
        for file in files.values():
            if _scan(file).collect_schema() != pl.Schema(self._schema):
                self._replace(file, [_scan(file)])
        self._replace(
            self._path / f"part-{self._first:015}.parquet" if self._is_folder else self._path, frames
        )
        self._log.truncate(0)
        self._merged, now = self._rows, time.monotonic()
        self._next_merge = now + max(SECONDS_BETWEEN_MERGES, (now - start) / SHARE_OF_TIME)

    def _replace(self, file: Path, frames: list[pl.LazyFrame]) -> None:
        draft = file.with_name(f".{file.name}.part")
        with draft.open("wb") as new:
            whole = pl.concat([_conformed(frame, self._schema) for frame in frames])
            whole.sink_parquet(new, metadata={_OWNER: self._owner})
            new.flush()
            os.fsync(new.fileno())
        draft.replace(file)
        # The log is emptied next, so the new name must be on the disk.
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _owner_of(file: Path) -> str | None:
    with file.open("rb") as opened:
        return pl.read_parquet_metadata(opened).get(_OWNER)


def _scan(file: Path) -> pl.LazyFrame:
    return pl.scan_parquet(file, glob=False, hive_partitioning=False)


def _frame(records: list[Record]) -> pl.DataFrame:
    names = dict.fromkeys(name for own in dict.fromkeys(map(tuple, records)) for name in own)
    columns = {str(name): _series([record.get(name) for record in records]) for name in names}
    return pl.DataFrame(columns or {"_id": [None] * len(records)})


def _series(values: list[Any]) -> pl.Series:
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {datetime}:
        return pl.Series(values, dtype=pl.Datetime("us", "UTC"))
    if kinds == {int, float}:
        return pl.Series(values, dtype=pl.Float64, strict=False)
    if len(kinds) < 2 and kinds <= _TYPES.keys():
        with suppress(OverflowError, TypeError):
            return pl.Series(values, dtype=_TYPES[kinds.pop()] if kinds else pl.Null)
    return pl.Series(list(map(_as_text, values)), dtype=pl.String)


def _as_text(value: Any) -> str | None:
    if value is None or type(value) is str:
        return value
    try:
        text = to_json({"": value})[4:-1]
    except TypeError:
        return repr(value)
    return str(orjson.loads(text)) if text.startswith(b'"') else text.decode()


def _widened(schema: dict[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """A column that has held both numbers and text is text, so that no value is lost."""
    wider = dict(schema)
    for name, kind in more.items():
        kinds = {kind, schema.get(name, kind)} - {pl.Null()} or {kind}
        wider[name] = (
            kinds.pop()
            if len(kinds) == 1
            else pl.Float64()
            if all(k.is_numeric() for k in kinds)
            else pl.String()
        )
    return wider


def _conformed(frame: pl.LazyFrame, schema: dict[str, Any]) -> pl.LazyFrame:
    own = frame.collect_schema()

    def column(name: str, kind: Any) -> pl.Expr:
        value = pl.nth(own.names().index(name)) if name in own else pl.lit(None)
        is_binary = own.get(name) == pl.Binary != kind
        return (value.bin.encode("base64") if is_binary else value.cast(kind)).alias(name)

    return frame.select(column(name, kind) for name, kind in schema.items())
