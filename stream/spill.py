"""Packed state that is kept out of memory, in a private file in the temporary folder that goes with the process."""

import sqlite3
from collections.abc import Iterator
from typing import Any, NamedTuple

from isal import isal_zlib

from streamcell.stream.errors import StreamcellError

_PAGE = 1000
# Young models are mostly zeros, and may be a million. Large ones would shrink little for the time.
_LARGEST_COMPRESSED = 2**16
_SCHEMA = """
CREATE TABLE spilled (key TEXT PRIMARY KEY, is_changed INTEGER, last_use INTEGER, is_compressed, data BLOB);
CREATE INDEX changed ON spilled (key) WHERE is_changed;
"""


class Spilled(NamedTuple):
    data: bytes
    is_changed: bool = False
    last_use: int = -1


class Scratch:
    """An SQLite database, made at its first use."""

    def __init__(self, schema: str) -> None:
        self._schema = schema
        self._database: sqlite3.Connection | None = None

    def run(self, statement: str, *values: object) -> list[Any]:
        try:
            if self._database is None:
                self._database = sqlite3.connect("", check_same_thread=False, isolation_level=None)
                self._database.executescript(f"PRAGMA journal_mode = OFF; {self._schema}")
            return self._database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise StreamcellError(
                f"cannot spill idle models to the temporary folder ({error}); "
                "point TMPDIR at a disk with room, or raise model_megabytes"
            ) from None

    def close(self) -> None:
        """It is empty if it is used again."""
        if self._database:
            self._database.close()
        self._database = None


class Spill:
    """It holds nothing in memory for a key, so that a million of them cost none."""

    def __init__(self) -> None:
        self._scratch = Scratch(_SCHEMA)
        self._run = self._scratch.run
        self.count = 0
        self.changed = 0

    def __contains__(self, key: str | None) -> bool:
        return bool(self.count and self._run("SELECT 1 FROM spilled WHERE key = ?", key))

    def keys(self, only_changed: bool = False) -> Iterator[str]:
        """In order, a page at a time."""
        condition = "is_changed AND" if only_changed else ""
        query = f"SELECT key FROM spilled WHERE {condition} key {{}} ? ORDER BY key LIMIT {_PAGE}"
        page = self._run(query.format(">="), "") if self.count else []
        while page:
            yield from (key for (key,) in page)
            page = self._run(query.format(">"), page[-1][0])

    def put(self, key: str, spilled: Spilled) -> None:
        """The key must not be here."""
        is_compressed = len(spilled.data) <= _LARGEST_COMPRESSED
        data = isal_zlib.compress(spilled.data, 1) if is_compressed else spilled.data
        self._run("INSERT INTO spilled VALUES (?, ?, ?, ?, ?)", key, *spilled[1:], is_compressed, data)
        self.count += 1
        self.changed += spilled.is_changed

    def get(self, key: str | None) -> Spilled | None:
        query = "SELECT is_compressed, data, is_changed, last_use FROM spilled WHERE key = ?"
        for is_compressed, data, *notes in self._run(query, key) if self.count else ():
            return Spilled(isal_zlib.decompress(data) if is_compressed else data, *notes)
        return None

    def pop(self, key: str | None) -> Spilled | None:
        if spilled := self.get(key):
            self._run("DELETE FROM spilled WHERE key = ?", key)
            self.count -= 1
            self.changed -= spilled.is_changed
        return spilled

    def mark_stored(self) -> None:
        if self.changed:
            self._run("UPDATE spilled SET is_changed = 0 WHERE is_changed")
            self.changed = 0

    def clear(self) -> None:
        self._scratch.close()
        self.count = self.changed = 0
