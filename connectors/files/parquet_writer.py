"""A Parquet file, or a folder of them, that is whole at every moment and goes back to its checkpoint after a crash.

Parquet cannot be appended to. So rows go to a write-ahead log beside it, and now and then the file is replaced by
one that has them too. A folder's files are named by their first row, and only the last is replaced.
"""

import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import msgpack
import polars as pl

from streamcell.connectors.codecs import encode, written_records
from streamcell.connectors.files.disk import changed_since_checkpoint, open_locked, refuse_existing, writing
from streamcell.connectors.files.parquet_types import Columns, conformed, frame_of, widened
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
            self._schema = {}
            self._log.truncate(0)
        self._is_started = True

    async def write(self, batch: Batch) -> Mapping[int, str]:
        records = written_records(batch, self._sink.fields, self._sink.rename)
        names = dict.fromkeys(name for own in dict.fromkeys(map(tuple, records)) for name in own)
        refused: dict[int, str] = {}
        if len(self._names.union(names)) > MOST_COLUMNS or not (entry := self._entry(records, names)):
            refused = self._refused(records)
            records = [record for row, record in enumerate(records) if row not in refused]
            entry = self._entry(records, names := dict.fromkeys(chain.from_iterable(records)))
        self._names.update(names)
        with writing(self._shown):
            self._log.write(entry)
            self._rows, self._is_synced = self._rows + len(records), False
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

    def _entry(self, records: list[Record], names: Iterable[str]) -> bytes:
        """For the log. It is empty if a value cannot be written."""
        columns = {str(name): list(map(dict.get, records, repeat(name))) for name in names}
        return encode([{"first": self._rows, "count": len(records), "columns": columns}], "msgpack")[0][0]

    def _refused(self, records: list[Record]) -> dict[int, str]:
        # As deep as in an entry, for msgpack has a limit.
        _, refused = encode([{"columns": [record]} for record in records], "msgpack")
        refused = {row: reason.replace("msgpack", "parquet", 1) for row, reason in refused.items()}
        names = set(self._names)
        for row, record in enumerate(records):
            if len(names.union(record)) > MOST_COLUMNS:
                refused[row] = (
                    f"{self._path.name} would have over {MOST_COLUMNS:,} columns; list the sink's `fields`"
                )
            elif row not in refused:
                names.update(record)
        return refused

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
                    self._schema = widened(self._schema, _scan(file).collect_schema())
            self._merged, self._rows = min(held, rows), rows
            if self._merged + sum(count for count, _ in self._logged()) < rows:
                return False
        except (pl.exceptions.PolarsError, ValueError, TypeError, KeyError):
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

    def _logged(self) -> Iterator[tuple[int, Columns]]:
        """The entries that no file has yet, with their numbers of rows. Files and checkpoints end with an entry."""
        self._log.seek(0)
        entries, row = (
            msgpack.Unpacker(self._log, timestamp=3, strict_map_key=False, max_buffer_size=0),
            self._merged,
        )
        # A crash may leave anything after the last checkpoint.
        while row < self._rows and (entry := next(entries, None)):
            if entry["first"] == row:
                yield entry["count"], entry["columns"]
                row += entry["count"]

    def _merge(self) -> None:
        start = time.monotonic()
        frames = [frame_of(height, columns).lazy() for height, columns in _gathered(self._logged())]
        for frame in frames:
            self._schema = widened(self._schema, frame.collect_schema())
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
            whole = pl.concat([conformed(frame, self._schema) for frame in frames])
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


def _gathered(entries: Iterator[tuple[int, Columns]]) -> Iterator[tuple[int, Columns]]:
    height, whole = 0, Columns()
    for count, columns in entries:
        for name in dict.fromkeys([*whole, *columns]):
            if name not in whole:
                whole[name] = [None] * height
            whole[name] += columns.get(name) or [None] * count
        height += count
        if height >= _FRAME_ROWS:
            yield height, whole
            height, whole = 0, {}
    if height:
        yield height, whole
