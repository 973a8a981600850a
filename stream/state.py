"""One step's state in one task: a value for each key, in memory while the worker's budget allows."""

import sqlite3
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from streamcell.stream.checkpoint import Entry
from streamcell.stream.contracts import Operator
from streamcell.stream.errors import StreamcellError

Key = str | None


@dataclass
class MemoryBudget:
    """Shared by all the steps of a worker. Past it, those over an equal share spill their idle keys."""

    limit: int = 1024 * 2**20
    users: list["KeyedState"] = field(default_factory=list)

    def is_overdrawn_by(self, user: "KeyedState") -> bool:
        return user.nbytes * len(self.users) > self.limit and sum(u.nbytes for u in self.users) > self.limit


class KeyedState:
    """`state[key]` is the key's value, made by the operator's `new_state` at first. Change it in place.

    The key is a record's key, or None for what belongs to the whole task, which stays in memory. Any other
    value may be spilled once another key is asked for, so finish with one key before taking the next.
    """

    def __init__(self, operator: Operator, budget: MemoryBudget) -> None:
        self._operator = operator
        self._budget = budget
        # The next to be spilled comes first. A value stays an Entry until it is needed.
        self._resident: OrderedDict[Key, Any] = OrderedDict()
        self._sizes: dict[Key, int] = {}
        self._spilled: set[Key] = set()
        self._last_use: dict[Key, int] = {}
        self._uses = count()
        self._disk: sqlite3.Connection | None = None
        self._in_use: Key = None
        self.changed: set[Key] = set()
        self.nbytes = 0
        budget.users.append(self)

    def __getitem__(self, key: Key) -> Any:
        self.changed.add(key)
        return self._fetch(key)

    def __contains__(self, key: Key) -> bool:
        return key in self._resident or key in self._spilled

    def __len__(self) -> int:
        return len(self._resident) + len(self._spilled)

    def __iter__(self) -> Iterator[Key]:
        return iter([*self._resident, *self._spilled])

    @property
    def spilled(self) -> int:
        return len(self._spilled)

    def peek(self, key: Key) -> Any:
        """The value, for reading only. An unknown key gets a new one, which is not kept."""
        return self._fetch(key) if key in self else self._operator.new_state(key)

    def in_memory(self, key: Key) -> Any:
        """The value if it is at hand, else None. Any thread may call this."""
        value = self._resident.get(key)
        return None if isinstance(value, Entry) else value

    def restore(self, entry: Entry) -> None:
        self._spilled.discard(entry.key)
        self._resident[entry.key] = entry
        self._in_use = entry.key
        self.settle()

    def entry(self, key: Key) -> Entry:
        value = self._read_spilled(key) if key in self._spilled else self._resident[key]
        if isinstance(value, Entry):
            return value
        return Entry.holding(self._operator.state_name, key, self._operator.dump_state(value))

    def settle(self) -> None:
        """Measure the value last used, then spill idle keys while the budget is overdrawn."""
        self._turn_to(self._in_use)

    def close(self) -> None:
        self._budget.users.remove(self)
        if self._disk:
            self._disk.close()

    def _turn_to(self, next_key: Key) -> None:
        if (key := self._in_use) in self._resident:
            value = self._resident[key]
            size = len(value.data) if isinstance(value, Entry) else self._operator.state_bytes(value)
            self.nbytes += size - self._sizes.get(key, 0)
            self._sizes[key] = size
        self._in_use = next_key
        while self._budget.is_overdrawn_by(self) and (idle := self._next_to_spill()) is not None:
            self._spill(idle)

    def _next_to_spill(self) -> Key:
        return next((key for key in self._resident if key not in (None, self._in_use)), None)

    def _fetch(self, key: Key) -> Any:
        is_switch = key is not None and key != self._in_use
        if is_switch:
            self._turn_to(key)
        if key in self._resident:
            value = self._resident[key]
            if is_switch:
                self._resident.move_to_end(key)
        elif key in self._spilled:
            value = self._resident[key] = self._read_spilled(key)
            self._spilled.remove(key)
            # Keys often take turns, and then the least recently used is the next one needed. So a key displaces
            # another only if it came back sooner than that one has (as in LIRS, by Jiang and Zhang).
            if self._last_use.get(key, -1) < self._last_use.get(self._next_to_spill(), -1):
                self._resident.move_to_end(key, last=False)
        else:
            value = self._resident[key] = self._operator.new_state(key)
        if isinstance(value, Entry):
            value = self._resident[key] = self._operator.load_state(key, value.content())
        if is_switch:
            self._last_use[key] = next(self._uses)
        return value

    def _spill(self, key: str) -> None:
        try:
            if self._disk is None:
                # An empty name is a private file in the temporary folder, which goes with the process.
                self._disk = sqlite3.connect("", check_same_thread=False, isolation_level=None)
                self._disk.execute("PRAGMA journal_mode = OFF")
                self._disk.execute("CREATE TABLE spilled (key TEXT PRIMARY KEY, data BLOB)")
            self._disk.execute("REPLACE INTO spilled VALUES (?, ?)", (key, self.entry(key).data))
        except sqlite3.Error as error:
            raise StreamcellError(
                f"cannot spill idle models to the temporary folder ({error}); "
                "point TMPDIR at a disk with room, or raise model_megabytes"
            ) from None
        del self._resident[key]
        self._spilled.add(key)
        self.nbytes -= self._sizes.pop(key, 0)

    def _read_spilled(self, key: Key) -> Entry:
        assert self._disk
        (data,) = self._disk.execute("SELECT data FROM spilled WHERE key = ?", (key,)).fetchone()
        return Entry(self._operator.state_name, key, data)
