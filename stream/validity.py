"""Which values a flow's `missing` markers and `quality` flags rule out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from streamcell.stream.values import column_of, floats_of, numbers_of, why_no_number

Columns = Callable[[str], list[Any]]


@runtime_checkable
class Flags(Protocol):
    """Says which field holds a value's quality flag, and which flags are bad."""

    def flag_of(self, name: str) -> str | None: ...

    def fault(self, flag: Any) -> str | None: ...

    def bad_rows(self, flags: Sequence[Any]) -> list[int]: ...


@dataclass(frozen=True)
class Validity:
    missing: Sequence[float] = ()
    flags: Flags | None = None
    added: frozenset[str] = frozenset()
    """The fields that the flow's own steps add. A step that adds `<name>_reason` has seen to that name's flag."""
    exempt: frozenset[str] = frozenset(("_id", "_time"))
    """Fields that are no measurements, such as the key."""

    def __bool__(self) -> bool:
        return bool(self.missing or self.flags)

    def flag_of(self, name: str) -> str | None:
        if not (self.flags and self._is_measured(name)) or f"{name}_reason" in self.added:
            return None
        return flag if (flag := self.flags.flag_of(name)) != name else None

    def rule_out(self, numbers: NDArray[np.float64], columns: Columns, names: Sequence[str]) -> None:
        """Put NaN in place of each value that must not be used."""
        for marker in self.missing:
            if (marked := numbers == marker).any():
                numbers[marked & list(map(self._is_measured, names))] = np.nan
        if self.flags:
            bad_rows: dict[str, list[int]] = {}
            for column, name in enumerate(names):
                if flag := self.flag_of(name):
                    if flag not in bad_rows:
                        bad_rows[flag] = self.flags.bad_rows(columns(flag))
                    if bad_rows[flag]:
                        numbers[bad_rows[flag], column] = np.nan

    def faults(self, columns: Columns, name: str) -> dict[int, str]:
        reasons = {}
        if self.missing and self._is_measured(name):
            numbers = floats_of(columns(name))
            for row in np.flatnonzero(np.isin(numbers, self.missing)).tolist():
                reasons[row] = f"{name} is {numbers[row]:g}, which marks a missing value"
        if self.flags and (flag := self.flag_of(name)):
            given = columns(flag)
            reasons |= {row: f"{name} {self.flags.fault(given[row])}" for row in self.flags.bad_rows(given)}
        return reasons

    def why_unusable(self, record: dict[str, Any], name: str) -> str:
        flag = self.flag_of(name)
        if self.flags and flag and (fault := self.flags.fault(column_of([record], flag)[0])):
            return f"{name} {fault}"
        if self.missing and (number := numbers_of([record], [name])[0, 0]) in self.missing:
            return f"{name} is {number:g}, which marks a missing value"
        if f"{name}_reason" in self.added and (reason := record.get(f"{name}_reason")):
            return f"{name} is null: {reason}" if name in self.added else str(reason)
        return why_no_number(record, name)

    def _is_measured(self, name: str) -> bool:
        return name not in self.added and name not in self.exempt
