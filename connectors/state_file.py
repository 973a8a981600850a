"""The state of a flow without Kafka: an SQLite file of checksummed entries and checkpoints, or nothing."""

import asyncio
import fcntl
import sqlite3
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

from streamcell.stream.checkpoint import Checkpoint, Entry, NoStore, Store, TaskState
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow
from streamcell.stream.stored import replacing
from streamcell.stream.threads import off_loop
from streamcell.stream.worker import LocalBackend

# A key is never "", so that stands for a flow without keys; the task's own entry has `is_shared` set.
_SCHEMA = """
CREATE TABLE entries (step TEXT, key TEXT, is_shared INTEGER, data BLOB, PRIMARY KEY (step, key, is_shared));
CREATE TABLE commits (number INTEGER PRIMARY KEY, data BLOB);
"""


class FileStore(Store):
    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._database = database
        self._path = path
        self.committing: asyncio.Future[None] | None = None

    async def load(self) -> AsyncIterator[Entry | Checkpoint]:
        # One statement, so that a reader beside a running flow sees one moment.
        rows = self._database.execute(
            "SELECT step, key, is_shared, data FROM entries UNION ALL "
            "SELECT * FROM (SELECT NULL, NULL, NULL, data FROM commits ORDER BY number)"
        )
        for step, key, is_shared, data in rows:
            if not isinstance(data, bytes):
                raise sqlite3.DatabaseError("a row has lost its data")
            if step is None:
                yield Checkpoint.unpack(data, f"a checkpoint in {self._path}")
            else:
                yield Entry(step, None if is_shared else key, data)

    async def put(self, entry: Entry) -> None:
        if len(entry.data) > 2**20:
            await off_loop(self.write_entry, entry)
        else:
            self.write_entry(entry)

    def commit(self, checkpoint: Checkpoint) -> asyncio.Future[None]:
        def write() -> None:
            self.write_checkpoint(checkpoint)
            self._database.commit()

        self.committing = asyncio.ensure_future(off_loop(write))
        return self.committing

    def write_entry(self, entry: Entry) -> None:
        row = (entry.step, entry.key or "", entry.key is None, entry.data)
        if entry.is_deletion:
            self._database.execute("DELETE FROM entries WHERE (step, key, is_shared) = (?, ?, ?)", row[:3])
        else:
            self._database.execute("REPLACE INTO entries VALUES (?, ?, ?, ?)", row)

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        if checkpoint.is_snapshot:
            self._database.execute("DELETE FROM commits")
        self._database.execute("INSERT INTO commits (data) VALUES (?)", (checkpoint.pack(),))


class FileBackend(LocalBackend):
    def __init__(self, flow: Flow, path: Path | None) -> None:
        self.flow = flow
        self._path = path

    @asynccontextmanager
    async def open_store(self) -> AsyncIterator[Store]:
        if self._path is None:
            yield NoStore()
            return
        with self._owning(self._path) as database:
            store = FileStore(database, self._path)
            try:
                yield store
            finally:
                if store.committing:
                    await asyncio.gather(store.committing, return_exceptions=True)

    async def read(self) -> list[TaskState]:
        state = TaskState()
        if self._path and self._path.exists():
            with self._connected(self._path) as database:
                _verify(database)
                async for item in FileStore(database, self._path).load():
                    state.add(item)
        return [state]

    async def rewrite(self, states: Sequence[TaskState]) -> None:
        if self._path is None:
            raise StreamcellError(f"flow {self.flow.name} keeps no state; set state_dir in the configuration")
        (state,) = states
        with self._owning(self._path) as database, database:
            database.execute("DELETE FROM entries")
            store = FileStore(database, self._path)
            for (step, key), data in state.entries.items():
                store.write_entry(Entry(step, key, data))
            for checkpoint in state.commits:
                store.write_checkpoint(checkpoint)

    @contextmanager
    def _owning(self, path: Path) -> Iterator[sqlite3.Connection]:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name(f"{path.name}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StreamcellError(
                    f"another process runs flow {self.flow.name} on {path}; stop it first"
                ) from None
            if not path.exists():
                # It appears whole, so that an empty file is always one that was cut short.
                with replacing(path) as draft, self._connected(draft) as database:
                    database.executescript(_SCHEMA)
            with self._connected(path) as database:
                _verify(database)
                yield database

    @contextmanager
    def _connected(self, path: Path) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(path, check_same_thread=False, timeout=60)) as database:
                yield database
        except sqlite3.OperationalError as error:
            raise StreamcellError(f"cannot use {path}: {error}; its last commit still stands") from None
        except sqlite3.DatabaseError as error:
            raise StreamcellError(
                f"{path} is damaged ({error}); restore it, or delete it to learn again"
            ) from None


def _verify(database: sqlite3.Connection) -> None:
    """Entries have checksums. This covers their names, which the index holds a second time."""
    try:
        (verdict,) = database.execute("PRAGMA integrity_check(1)").fetchone()
        has_tables = database.execute("SELECT 1 FROM sqlite_master").fetchone()
    except UnicodeDecodeError:  # SQLite's own message quotes the damage
        raise sqlite3.DatabaseError("its schema is unreadable") from None
    if verdict != "ok" or not has_tables:
        raise sqlite3.DatabaseError(verdict.splitlines()[-1] if has_tables else "it is empty")
