"""One step's state in one task: a value for each key, in memory while the worker's budget allows."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any, Protocol

from streamcell.stream.checkpoint import Entry
from streamcell.stream.entries import StateKeeper, dump_entry, load_entry
from streamcell.stream.errors import StreamcellError
from streamcell.stream.spill import Spill, Spilled

Key = str | None

_GONE: Any = object()
# The most that a savepoint keeps in memory.
_SAVEPOINT_BYTES = 8 * 2**20
# `several` loads values until they take one part in so many of the budget.
_SHARE_TAKEN_TOGETHER = 32


class Timers(Protocol):
    def set(self, step: str, key: str, time: int) -> None: ...

    def cancel(self, step: str, key: str, time: int | None) -> None: ...


@dataclass
class MemoryBudget:
    """Shared by all the steps of a worker. Past it, those over an equal share spill their idle keys."""

    limit: int = 1024 * 2**20
    users: list["KeyedState"] = field(default_factory=list)
    journal_bytes: int = 0
    """What the worker's tasks hold of recent records, to run them again if a step raises."""

    def is_overdrawn_by(self, user: "KeyedState") -> bool:
        return user.nbytes * len(self.users) > self.limit and sum(u.nbytes for u in self.users) > self.limit


class KeyedState:
    """`state[key]` is the key's value, made by the operator's `new_state` at first. Change it in place.

    The key is a record's key, or None for what belongs to the whole task, which stays in memory. Any other
    value may be spilled once another key is asked for, so finish with one key before taking the next.
    """

    def __init__(
        self, keeper: StateKeeper, budget: MemoryBudget | None = None, name: str | None = None
    ) -> None:
        self.keeper = keeper
        self.name = name or keeper.state_name
        self.timers: Timers | None = None
        self.nbytes = 0
        self.copy_seconds = 0.0
        """What the savepoint has cost so far."""
        self._budget = budget or MemoryBudget()
        # The next to be spilled comes first. A value stays an Entry until it is needed.
        self._resident: OrderedDict[Key, Any] = OrderedDict()
        self._sizes: dict[Key, int] = {}
        self._last_use: dict[Key, int] = {}
        self._uses = count()
        self._in_use: Key = None
        self._also_in_use: list[str] = []
        self._spill = Spill()
        # Since the last snapshot, and not spilled. Deleted keys are among them.
        self._changed: set[Key] = set()
        # For each key written since the savepoint, its entry then: None if it had none, `_GONE` if on disk.
        self._saved: dict[Key, Entry | None] | None = None
        self._saved_on_disk = Spill()
        self._saved_bytes = 0
        self._scratch: dict[Key, Any] | None = None
        self._lends = False
        self._budget.users.append(self)

    def __getitem__(self, key: Key) -> Any:
        if self._scratch is not None:
            return self._copy_for_query(key)
        if self._saved is not None and key not in self._saved:
            self._save(key)
        value = self._fetch(key)
        self._changed.add(key)
        return value

    def __setitem__(self, key: Key, value: Any) -> None:
        if self._scratch is not None:
            self._scratch[key] = value
            return
        self._save(key)
        self._put(key, value)
        self._changed.add(key)

    def __delitem__(self, key: Key) -> None:
        """Forget the key's value and its timers, if it has any."""
        if self._scratch is not None:
            self._scratch[key] = _GONE
        elif key in self:
            self._save(key)
            self._remove(key)
            self._changed.add(key)
            if self.timers and key is not None:
                self.timers.cancel(self.name, key, None)

    def __contains__(self, key: Key) -> bool:
        if self._scratch and key in self._scratch:
            return self._scratch[key] is not _GONE
        return key in self._resident or key in self._spill

    def __len__(self) -> int:
        return len(self._resident) + self._spill.count

    def __iter__(self) -> Iterator[Key]:
        return iter(list(self.keys()))

    def several(self, keys: list[str]) -> list[Any]:
        """The values of the first few keys, at least one, which all stay in memory until another is asked for."""
        if self._scratch is not None or len(keys) == 1:
            return [self[keys[0]]]
        self._turn_to(keys[0])
        resident, saved, values = self._resident, self._saved, []
        room, self._also_in_use = self._budget.limit // _SHARE_TAKEN_TOGETHER, keys
        for key in keys:
            value = resident.get(key, _GONE)
            is_away = value is _GONE or type(value) is Entry
            if is_away and room < 0:
                break
            if saved is not None and key not in saved:
                self._save(key)
            if is_away:
                value = self._bring(key, is_switch=True)
                room -= self.keeper.state_bytes(value)
            else:
                resident.move_to_end(key)
            values.append(value)
        self._also_in_use = keys = keys[: len(values)]
        self._last_use.update(zip(keys, self._uses, strict=False))
        self._changed.update(keys)
        return values

    def peek(self, key: Key) -> Any:
        """The value, for reading only. An unknown key gets a new one, which is not kept."""
        if self._scratch is not None and (key in self._scratch or not self._lends):
            return self._copy_for_query(key)
        return self._fetch(key) if key in self else self.keeper.new_state(key)

    def set_timer(self, key: str, time: int) -> None:
        """Have the step's `on_timer` called once the key's watermark reaches this time, in milliseconds."""
        if self.timers is None or key is None:
            raise StreamcellError(
                f"step {self.name} sets a timer, which needs a record's key and an `on_timer` method"
            )
        if self._scratch is None:
            self[key]
            self.timers.set(self.name, key, int(time))

    def cancel_timer(self, key: str, time: int) -> None:
        if self.timers and self._scratch is None:
            self.timers.cancel(self.name, key, int(time))

    # The rest is for the engine.

    def keys(self) -> Iterator[Key]:
        """Without a list of them all. One that is spilled meanwhile may come twice."""
        return chain(list(self._resident), self._spill.keys())

    @property
    def spilled(self) -> int:
        return self._spill.count

    @property
    def changes(self) -> int:
        """How many keys a snapshot would write or delete."""
        return len(self._changed) + self._spill.changed

    def changed_keys(self) -> Iterator[Key]:
        return chain(list(self._changed), self._spill.keys(only_changed=True))

    def mark_stored(self) -> None:
        self._changed.clear()
        self._spill.mark_stored()

    def in_memory(self, key: Key) -> Any:
        """The value if it is at hand, else None. Any thread may call this."""
        value = self._resident.get(key)
        return None if isinstance(value, Entry) else value

    def all_in_memory(self) -> list[Any]:
        """Any thread may call this."""
        return [value for value in list(self._resident.values()) if type(value) is not Entry]

    def entry(self, key: Key) -> Entry:
        """The key's value as it would be stored: a deletion if it has none."""
        if key in self._resident:
            value = self._resident[key]
            return value if isinstance(value, Entry) else dump_entry(self.keeper, key, value, self.name)
        if spilled := self._spill.get(key):
            return Entry(self.name, key, spilled.data)
        return Entry.deletion(self.name, key)

    def restore(self, entry: Entry) -> None:
        if entry.is_deletion:
            self._remove(entry.key)
        else:
            self._put(entry.key, entry)
            self.rebalance()

    def hand_to(self, keeper: StateKeeper) -> None:
        """Let another instance of the step load all values anew."""
        for key in list(self._resident):
            self._resident[key] = self.entry(key)
        self.keeper, self.timers = keeper, None

    def rebalance(self) -> None:
        """Measure the values last used, then spill idle keys while the budget is overdrawn."""
        self._measure(None)
        self._measure_in_use()
        self._make_room()

    def savepoint(self, is_kept: bool = True) -> None:
        """From now on, keep what each key held before its first write."""
        self._saved, self._saved_bytes, self.copy_seconds = {} if is_kept else None, 0, 0.0
        if self._saved_on_disk.count:
            self._saved_on_disk.clear()

    def roll_back(self) -> list[Key]:
        """Go back to the savepoint, which stays. Returns the keys that were written since."""
        assert self._saved is not None
        # First, so that no value that a step left half changed is measured or spilled.
        for key in self._saved:
            self._remove(key)
        for key, entry in self._saved.items():
            if spilled := entry is _GONE and self._saved_on_disk.get(key):
                entry = Entry(self.name, key, spilled.data)
            self.restore(entry or Entry.deletion(self.name, key))
            self._changed.add(key)
        return list(self._saved)

    @contextmanager
    def for_query(self, lends: bool) -> Iterator[None]:
        """Within it every write goes to a copy. If `lends`, `peek` gives the value itself."""
        self._scratch, self._lends = {}, lends
        try:
            yield
        finally:
            self._scratch = None

    def close(self) -> None:
        self._budget.users.remove(self)
        self._spill.clear()
        self._saved_on_disk.clear()

    def _copy_for_query(self, key: Key) -> Any:
        assert self._scratch is not None
        if self._scratch.get(key, _GONE) is _GONE:
            self._scratch[key] = self._load(self.entry(key)) if key in self else self.keeper.new_state(key)
        return self._scratch[key]

    def _save(self, key: Key) -> None:
        if self._saved is None or key in self._saved:
            return
        start = time.monotonic()
        if (entry := self.entry(key)).is_deletion:
            self._saved[key] = None
        elif key is None or self._saved_bytes + len(entry.data) <= _SAVEPOINT_BYTES:
            self._saved[key] = entry
            self._saved_bytes += len(entry.data) + 200
        else:
            self._saved_on_disk.put(key, Spilled(entry.data))
            self._saved[key] = _GONE
        self.copy_seconds += time.monotonic() - start

    def _load(self, entry: Entry) -> Any:
        """Stored state that cannot be used is no fault of the record that asked for it."""
        try:
            return load_entry(self.keeper, entry)
        except StreamcellError as error:
            raise StreamcellError(str(error)) from error
        except Exception as error:
            raise StreamcellError(f"{entry.origin} cannot be loaded: {error!r}") from error

    def _put(self, key: Key, value: Any) -> None:
        if key is not None:
            self._turn_to(key)
        self._spill.pop(key)
        self._resident[key] = value

    def _remove(self, key: Key) -> None:
        self._resident.pop(key, None)
        self._last_use.pop(key, None)
        self._spill.pop(key)
        self.nbytes -= self._sizes.pop(key, 0)

    def _measure(self, key: Key) -> int:
        """Returns by how much the key's value has grown."""
        if (value := self._resident.get(key, _GONE)) is _GONE:
            return 0
        size = len(value.data) if type(value) is Entry else self.keeper.state_bytes(value)
        if growth := size - self._sizes.get(key, 0):
            self._sizes[key] = size
            self.nbytes += growth
        return growth

    def _measure_in_use(self) -> bool:
        """Whether any size has changed."""
        keys, self._also_in_use = self._also_in_use, []
        return any([self._measure(self._in_use), *map(self._measure, keys)])

    def _turn_to(self, next_key: Key) -> None:
        growth, self._in_use = self._measure_in_use(), next_key
        if growth or self._spill.count:
            self._make_room()

    def _make_room(self) -> None:
        while self._budget.is_overdrawn_by(self) and (idle := self._next_to_spill()) is not None:
            spilled = Spilled(self.entry(idle).data, idle in self._changed, self._last_use.get(idle, -1))
            self._remove(idle)
            self._spill.put(idle, spilled)
            self._changed.discard(idle)

    def _next_to_spill(self) -> Key:
        return next((key for key in self._resident if key not in (None, self._in_use)), None)

    def _fetch(self, key: Key) -> Any:
        is_switch = key is not None and key != self._in_use
        if is_switch:
            self._turn_to(key)
        value = self._bring(key, is_switch)
        if is_switch:
            self._last_use[key] = next(self._uses)
        return value

    def _bring(self, key: Key, is_switch: bool) -> Any:
        if key in self._resident:
            value = self._resident[key]
            if is_switch:
                self._resident.move_to_end(key)
        elif spilled := self._spill.pop(key):
            value = self._resident[key] = Entry(self.name, key, spilled.data)
            if spilled.is_changed:
                self._changed.add(key)
            # Keys often take turns, and then the least recently used is the next one needed. So a key displaces
            # another only if it came back sooner than that one has (as in LIRS, by Jiang and Zhang).
            if spilled.last_use < self._last_use.get(self._next_to_spill(), -1):
                self._resident.move_to_end(key, last=False)
        else:
            value = self._resident[key] = self.keeper.new_state(key)
        if type(value) is Entry:
            value = self._resident[key] = self._load(value)
        return value


class States(dict[str, KeyedState]):
    """All of a task's, by name."""

    def __init__(self, budget: MemoryBudget) -> None:
        super().__init__()
        self.budget = budget

    def named(self, name: str) -> KeyedState:
        """Until a step takes it, it only holds entries as they are stored."""
        if name not in self:
            self[name] = KeyedState(StateKeeper(), self.budget, name)
        return self[name]

    def of(self, keeper: StateKeeper, name: str | None = None) -> KeyedState:
        state = self.named(name or keeper.state_name)
        state.hand_to(keeper)
        return state

    def close(self) -> None:
        for state in self.values():
            state.close()
