"""Numbers from records, without those that a missing-value marker or a quality flag rules out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamcell.operators.learning.learner import Floats
from streamcell.stream.batch import Batch, Record
from streamcell.stream.flags import QualityFlags
from streamcell.stream.values import column_of, numbers_of, why_no_number


@dataclass(frozen=True)
class Validity:
    missing: Sequence[float] = ()
    flags: QualityFlags | None = None
    added: frozenset[str] = frozenset()
    """The fields that the flow's own steps add. A step that adds `<name>_reason` has seen to that name's flag."""

    def flag_of(self, name: str) -> str | None:
        is_from_source = name not in self.added and f"{name}_reason" not in self.added
        return self.flags.flag_of(name) if self.flags and is_from_source else None

    def rule_out(self, numbers: Floats, batch: Batch, names: Sequence[str]) -> None:
        """Put NaN in place of each value that must not be used."""
        for marker in self.missing:
            if (marked := numbers == marker).any():
                numbers[marked & [name not in self.added for name in names]] = np.nan
        if self.flags:
            bad_rows: dict[str, list[int]] = {}
            for column, name in enumerate(names):
                if flag := self.flag_of(name):
                    if flag not in bad_rows:
                        bad_rows[flag] = self.flags.bad_rows(batch.column(flag))
                    if bad_rows[flag]:
                        numbers[bad_rows[flag], column] = np.nan

    def why_unusable(self, record: Record, name: str) -> str:
        flag = self.flag_of(name)
        if self.flags and flag and (fault := self.flags.fault(column_of([record], flag)[0])):
            return f"{name} {fault}"
        if self.missing and (number := numbers_of([record], [name])[0, 0]) in self.missing:
            return f"{name} is {number:g}, which marks a missing value"
        if f"{name}_reason" in self.added and (reason := record.get(f"{name}_reason")):
            return f"{name} is null: {reason}" if name in self.added else str(reason)
        return why_no_number(record, name)
