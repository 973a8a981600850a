"""The unit of work: some records, read and written a column at a time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from operator import contains
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.stream.values import column_of, numbers_of

Record = dict[str, Any]


class Rejection(NamedTuple):
    """A record on its way to the dead letters."""

    id: str
    time: int | None
    reason: str
    message_key: bytes | None
    original: object


@dataclass(slots=True)
class Batch:
    """Records in order. Each has `_id` and `_time`; the other lists hold one item for each."""

    records: list[Record]
    keys: list[str]
    """The value of the flow's `key` field as text, or "" in a flow without one."""
    message_keys: list[bytes | None]
    originals: list[Any]
    """What the source delivered, before decoding."""
    qualities: dict[str, NDArray[np.intp]] = field(default_factory=dict)
    """The quality of each field that an earlier model added."""
    labels: "Batch | None" = None
    """The records of the flow's label source that came among these."""
    labels_due: NDArray[np.intp] = field(default_factory=lambda: np.empty(0, np.intp))
    """For each label, how many of these records came before it."""
    is_query: bool = False
    """What-if queries, which must change no state."""
    is_replay: bool = False
    """Recovery is rebuilding state: nothing is written, and nothing should be counted."""
    rejections: list[Rejection] = field(default_factory=list)
    unusable: str | None = None
    """Set by a step that can use none of the records: why. It stops a new flow that is set up wrongly."""

    def __len__(self) -> int:
        return len(self.records)

    def column(self, name: str) -> list[Any]:
        """A field of every record; None where it is missing."""
        return column_of(self.records, name)

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        """A row for each record and a column for each name; NaN where there is no usable number."""
        return numbers_of(self.records, names)

    def rows_with(self, name: str) -> list[int]:
        if not any(map(contains, self.records, repeat(name))):
            return []
        return [row for row, record in enumerate(self.records) if name in record]

    def add(self, name: str, values: Iterable[Any]) -> None:
        """Set a field in every record. In an array, numbers that are not finite become None."""
        if isinstance(values, np.ndarray):
            if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
                values = np.where(finite, values, np.array(None))
            values = values.tolist()
        for record, value in zip(self.records, values, strict=True):
            record[name] = value

    def select(self, rows: Sequence[int]) -> "Batch":
        """These rows, in this order. Labels keep their places if the rows ascend."""
        return replace(
            self,
            records=[self.records[row] for row in rows],
            keys=[self.keys[row] for row in rows],
            message_keys=[self.message_keys[row] for row in rows],
            originals=[self.originals[row] for row in rows],
            qualities={name: quality[list(rows)] for name, quality in self.qualities.items()},
            labels_due=np.searchsorted(rows, self.labels_due),
        )

    def reject(self, reasons: Mapping[int, str]) -> "Batch":
        """The batch without these rows, which go to the dead letters."""
        if not reasons:
            return self
        for row, reason in sorted(reasons.items()):
            record = self.records[row]
            self.rejections.append(
                Rejection(record["_id"], record["_time"], reason, self.message_keys[row], self.originals[row])
            )
        return self.select([row for row in range(len(self)) if row not in reasons])

    def rows_by_key(self) -> dict[str, list[int]]:
        if self.keys and self.keys.count(self.keys[0]) == len(self):
            return {self.keys[0]: list(range(len(self)))}
        rows: dict[str, list[int]] = {}
        for row, key in enumerate(self.keys):
            rows.setdefault(key, []).append(row)
        return rows

    def copy(self) -> "Batch":
        """A batch that later steps' fields do not reach."""
        return replace(self, records=[record.copy() for record in self.records])

    @classmethod
    def of(cls, records: list[Record]) -> "Batch":
        """Records that have no source, key or message key."""
        count = len(records)
        return cls(records, [""] * count, [None] * count, [None] * count)
