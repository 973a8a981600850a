"""How a step's state for one key is made, stored and loaded again."""

from typing import Any

from streamcell.stream import stored
from streamcell.stream.checkpoint import Entry
from streamcell.stream.errors import InputError, StreamcellError

_KIND = "step state"


class StateKeeper:
    """The part of an operator that concerns its state. By default that is a dict of plain values and arrays."""

    state_version = 1
    """Raise it when `dump_state` changes, and teach `migrate_state` the older versions."""

    @property
    def state_name(self) -> str:
        """What this step's state is filed under. It is unique in a flow."""
        return type(self).__name__

    def new_state(self, key: str | None) -> Any:
        return {}

    def dump_state(self, value: Any) -> Any:
        """One key's state as plain values and NumPy arrays, from which `load_state` makes an equal one."""
        return value

    def load_state(self, key: str | None, dumped: Any) -> Any:
        return dumped

    def migrate_state(self, key: str | None, dumped: Any, version: int) -> Any:
        """What an earlier `version` dumped, as this one would have."""
        raise InputError(f"it has version {version}, and the step has no migrate_state for that")

    def state_bytes(self, value: Any) -> int:
        """About how much memory one key's state holds."""
        return 1000


def dump_entry(keeper: StateKeeper, key: str | None, value: Any, name: str | None = None) -> Entry:
    name = name or keeper.state_name
    try:
        dumped = keeper.dump_state(value)
        # A step that does not convert its state must get back just what it had.
        data = stored.pack(_KIND, keeper.state_version, dumped, exact=dumped is value)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise StreamcellError(
            f"{Entry(name, key, b'').origin} cannot be stored ({error}); keep to plain values and "
            "NumPy arrays, or give the step `dump_state` and `load_state`"
        ) from error
    return Entry(name, key, data)


def dumped_in(keeper: StateKeeper, entry: Entry) -> Any:
    """What `dump_state` gave, brought up to the step's version."""
    version, dumped = stored.unpack_any_version(entry.data, _KIND, entry.origin)
    if version > keeper.state_version:
        raise InputError(
            f"{entry.origin} has version {version}, and the step reads up to {keeper.state_version}; "
            "upgrade streamcell, or the step if it is your own"
        )
    if version == keeper.state_version:
        return dumped
    try:
        return keeper.migrate_state(entry.key, dumped, version)
    except InputError as error:
        raise InputError(f"{entry.origin} cannot be used: {error}") from error


def load_entry(keeper: StateKeeper, entry: Entry) -> Any:
    return keeper.load_state(entry.key, dumped_in(keeper, entry))
