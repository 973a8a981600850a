"""The unit of work: some records, read and written a column at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.stream.fields import Fields
from streamcell.stream.quality import QUALITY_NAMES, SUSPECT
from streamcell.stream.rows import Record as Record
from streamcell.stream.rows import Selection, taken
from streamcell.stream.validity import Validity
from streamcell.stream.values import has_field, number_of, unshared

Places = NDArray[np.intp]
_NO_PLACES: Places = np.empty(0, np.intp)


class Rejection(NamedTuple):
    """A record on its way to the dead letters."""

    id: str
    time: int | None
    reason: str
    message_key: bytes | None
    original: object
    key: str = ""
    place: float = 0
    was_learned: bool = False


@dataclass(slots=True)
class Ledger:
    """The task's books on one batch. Every batch that a step derives from it writes in the same ones."""

    validity: Validity = field(default_factory=Validity)
    key_field: str | None = None
    is_query: bool = False
    is_replay: bool = False
    rejections: list[Rejection] = field(default_factory=list)
    sent: list[tuple[str, "Batch"]] = field(default_factory=list)
    callbacks: list[Callable[[], object]] = field(default_factory=list)
    filtered: int = 0
    unusable: str | None = None
    read: set[str] | None = None
    """The fields that the running step has read, if those that it adds are to inherit their quality."""

    def blank(self, is_replay: bool) -> "Ledger":
        return Ledger(self.validity, self.key_field, self.is_query, is_replay)


class Batch:
    """Records in order, each with `_id` and `_time`.

    A step adds fields in place. `reject`, `keep`, `select` and `emit` give a new batch, to which keys, labels and
    rejections carry over.
    """

    __slots__ = (
        *("fields", "keys", "message_keys", "places", "ledger"),
        *("qualities", "suspect", "watermarks", "labels", "labels_due"),
    )

    def __init__(
        self,
        fields: Fields,
        keys: list[str],
        message_keys: list[bytes | None],
        places: Places,
        ledger: Ledger,
    ) -> None:
        self.fields = fields
        self.keys = keys
        """The value of the flow's `key` field as text, or "" in a flow without one."""
        self.message_keys = message_keys
        self.places = places
        """Where each row's source record came among all that the task took with it."""
        self.ledger = ledger
        self.qualities: dict[str, NDArray[np.intp]] = {}
        """For some fields, each row's quality, which later steps inherit."""
        self.suspect: dict[int, str] = {}
        """The rows that no step should learn from, and why."""
        self.watermarks: NDArray[np.float64] | None = None
        """The watermark of each row's key after that row, if a step of the flow asks for them."""
        self.labels: Batch | None = None
        """The records of the flow's label source that came among these."""
        self.labels_due = _NO_PLACES
        """For each label, how many of these records came before it."""

    @classmethod
    def of(cls, records: Iterable[Record], keys: Sequence[str] | None = None) -> "Batch":
        """Records that have no source. The task finds the keys that are not given."""
        records = list(records)
        own_keys = [""] * len(records) if keys is None else list(keys)
        if len(own_keys) != len(records):
            raise ValueError(f"{len(own_keys)} keys were given for {len(records)} records")
        message_keys = [key.encode() or None for key in own_keys]
        return cls(Fields.of(records), own_keys, message_keys, np.arange(len(records)), Ledger())

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def is_query(self) -> bool:
        """These are what-if queries. Whatever a step does to its state for them is discarded."""
        return self.ledger.is_query

    @property
    def is_replay(self) -> bool:
        """State is being rebuilt from records that were seen before, and nothing is written."""
        return self.ledger.is_replay

    @property
    def unusable(self) -> str | None:
        """Set by a step that can use none of the records: why. It stops a new flow that is set up wrongly."""
        return self.ledger.unusable

    @unusable.setter
    def unusable(self, reason: str | None) -> None:
        self.ledger.unusable = self.ledger.unusable or reason

    # Reading

    @property
    def ids(self) -> list[str]:
        return self.fields.column("_id")

    @property
    def times(self) -> list[Any]:
        """Milliseconds since the epoch, or None."""
        return self.fields.column("_time")

    @property
    def records(self) -> tuple[Record, ...]:
        """The records as dicts, each of which may be changed. Columns are much faster."""
        self._note(self.qualities)
        return self.fields.open()

    def to_records(self) -> list[Record]:
        """The records as dicts of the caller's own."""
        self._note(self.qualities)
        return self.fields.own_records()

    def record(self, row: int) -> Record:
        self._note(self.qualities)
        return self.fields.take([row]).own_records()[0]

    def raw(self, name: str) -> list[Any]:
        """A field of every record as it came; None where it is missing."""
        self._note([name])
        return unshared(self.fields.column(name))

    def column(self, name: str) -> list[Any]:
        """The same, but None for each number that the flow's `missing` or `quality` rules out."""
        values = self.raw(name)
        if faults := self.faults(name):
            return [
                None if row in faults and not np.isnan(number_of(value)) else value
                for row, value in enumerate(values)
            ]
        return values

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        """A row for each record and a column for each name; NaN where there is no usable number."""
        self._note(names)
        numbers = self.fields.numbers(names)
        if validity := self.ledger.validity:
            validity.rule_out(numbers, self.fields.column, names)
        return numbers

    def faults(self, name: str) -> dict[int, str]:
        """The rows whose value `missing` or `quality` rules out, and why."""
        validity = self.ledger.validity
        return validity.faults(self.fields.column, name) if validity else {}

    def why_unusable(self, row: int, name: str) -> str:
        """Why `numbers` has NaN there."""
        return self.ledger.validity.why_unusable(self.record(row), name)

    def rows_with(self, name: str) -> list[int]:
        return self.fields.rows_with(name)

    def rows_by_key(self) -> dict[str, list[int]]:
        if self.keys and self.keys.count(self.keys[0]) == len(self):
            return {self.keys[0]: list(range(len(self)))}
        rows: dict[str, list[int]] = {}
        for row, key in enumerate(self.keys):
            rows.setdefault(key, []).append(row)
        return rows

    def inherited_quality(self, names: Iterable[str]) -> tuple[NDArray[np.intp], dict[int, str]]:
        """The best quality that a value made from these fields can have, and why where that is not good."""
        worst, reasons = np.zeros(len(self), np.intp), dict(self.suspect)
        if reasons:
            worst[list(reasons)] = SUSPECT
        for name in names:
            if (given := self.qualities.get(name)) is not None:
                for row in np.flatnonzero(given > worst).tolist():
                    reasons[row] = f"{name} is {QUALITY_NAMES[given[row]]}"
                np.maximum(worst, given, out=worst)
        return worst, reasons

    # Writing

    def add(self, name: str, values: Iterable[Any]) -> None:
        """Set a field in every record. In an array, what is masked or not finite becomes None."""
        if isinstance(values, np.ma.MaskedArray):  # most of NumPy drops a mask in silence
            values = values.filled(np.nan) if values.dtype.kind == "f" else values.tolist()
        # The caller may use its array again, or keep it in its state.
        self.fields.add(name, values.copy() if isinstance(values, np.ndarray) else values)
        self.inherit([name])

    def add_at(self, name: str, values: Mapping[int, Any]) -> None:
        """Set a field in these rows only."""
        if values:
            self.fields.add_at(name, values)
            self.inherit([name])

    def inherit(self, names: Iterable[str]) -> None:
        """Make these fields no better than those that the step has read, unless it says otherwise."""
        if read := self.ledger.read and [
            self.qualities[name] for name in self.ledger.read & self.qualities.keys()
        ]:
            # A value that was made from a missing one exists, so it is at worst suspect.
            worst = np.minimum(np.max(read, axis=0), SUSPECT)
            self.qualities = dict.fromkeys(names, worst) | self.qualities

    def mark_suspect(self, reasons: Mapping[int, str]) -> None:
        """Later steps answer these rows as `suspect`, and do not learn from them."""
        self.suspect = dict(reasons) | self.suspect

    def send(self, output: str, records: Iterable[Record], keys: Sequence[str] | None = None) -> None:
        """Write records to one of the step's `side_outputs`. They commit with the batch."""
        if not (self.is_replay or self.is_query):
            self.ledger.sent.append((output, Batch.of(records, keys)))

    def on_success(self, callback: Callable[[], object]) -> None:
        """Call it once the batch has passed every step. If one raises, the records come again."""
        if not self.is_replay:
            self.ledger.callbacks.append(callback)

    def reject_labels(self, reasons: Mapping[int, str]) -> None:
        """Send these rows of `labels` to the dead letters."""
        if reasons and self.labels is not None:
            self.labels = self.labels.reject(reasons)
            self.labels_due = np.delete(self.labels_due, list(reasons))

    # New batches

    def select(self, rows: Selection) -> "Batch":
        """These rows, in this order. Labels keep their places if the rows ascend."""
        numbers = np.arange(len(self))[rows] if self.suspect or self.labels is not None else _NO_PLACES
        selected = self._with_rows(self.fields.take(rows), rows, numbers)
        selected.qualities = {name: quality[rows] for name, quality in self.qualities.items()}
        return selected

    def keep(self, mask: Sequence[float | None] | NDArray[Any]) -> "Batch":
        """The rows whose value is true, or a number other than 0. The others count as filtered."""
        if len(mask) != len(self):
            raise ValueError(
                f"`keep` needs a value for each of {len(self)} records, and was given {len(mask)}"
            )
        kept = np.flatnonzero(np.abs(np.asarray(mask, float)) > 0)
        self.ledger.filtered += len(self) - len(kept)
        return self if len(kept) == len(self) else self.select(kept.tolist())

    def reject(self, reasons: Mapping[int, str]) -> "Batch":
        """The batch without these rows, which go to the dead letters."""
        if not reasons:
            return self
        self.ledger.rejections += self.rejections(reasons)
        return self.select([row for row in range(len(self)) if row not in reasons])

    def emit(self, parents: Sequence[int], records: Sequence[Record]) -> "Batch":
        """New rows in place of these. Each takes its key and its place from the row that `parents` names.

        A record without a `_time` gets its parent's, and one without an `_id` gets `<parent's id>#<n>`.
        """
        pairs = sorted(zip(map(int, parents), records, strict=True), key=lambda pair: pair[0])
        rows = [parent for parent, _ in pairs]
        origins = self.fields.take(rows)
        key_field, born = self.ledger.key_field, Counter[int]()
        keys = origins.column(key_field) if key_field else rows
        made = []
        for (parent, given), id_, time, key in zip(
            pairs, origins.column("_id"), origins.column("_time"), keys, strict=True
        ):
            made.append(record := dict(given))
            record.setdefault("_id", f"{id_}#{born[parent]}")
            record.setdefault("_time", time)
            if key_field and not has_field(record, key_field):
                record[key_field] = key
            born[parent] += 1
        emitted = self._with_rows(Fields.of(made), rows, np.array(rows, np.intp))
        if self.ledger.read is not None:
            emitted.qualities = {name: quality[rows] for name, quality in self.qualities.items()}
            emitted.inherit(set().union(*made))
        return emitted

    def copy(self, ledger: Ledger | None = None) -> "Batch":
        """A batch that later steps' fields do not reach. Given other books, its labels write in those too."""
        twin = Batch(self.fields.copy(), self.keys, self.message_keys, self.places, ledger or self.ledger)
        twin.qualities, twin.suspect, twin.watermarks = self.qualities.copy(), self.suspect, self.watermarks
        twin.labels, twin.labels_due = self.labels, self.labels_due
        if ledger and self.labels is not None:
            twin.labels = self.labels.copy(ledger.blank(ledger.is_replay))
        return twin

    def rejections(self, reasons: Mapping[int, str]) -> list[Rejection]:
        """What the dead letters of these rows would hold."""
        rows = sorted(reasons)
        own = self.fields.take(rows)
        return [
            Rejection(
                id_,
                time,
                str(reasons[row]),
                self.message_keys[row],
                own.rows.original(number),
                self.keys[row],
                int(self.places[row]),
            )
            for number, (row, id_, time) in enumerate(
                zip(rows, own.column("_id"), own.column("_time"), strict=True)
            )
        ]

    def _note(self, names: Iterable[str]) -> None:
        if self.ledger.read is not None:
            self.ledger.read.update(names)

    def _with_rows(self, fields: Fields, rows: Selection, numbers: Places) -> "Batch":
        """`numbers` are `rows` as an array, if there are labels or suspect rows."""
        made = Batch(
            fields, taken(self.keys, rows), taken(self.message_keys, rows), self.places[rows], self.ledger
        )
        if self.watermarks is not None:
            made.watermarks = self.watermarks[rows]
        if self.suspect:
            made.suspect = {
                new: self.suspect[old] for new, old in enumerate(numbers.tolist()) if old in self.suspect
            }
        if self.labels is not None:
            made.labels, made.labels_due = self.labels, np.searchsorted(numbers, self.labels_due)
        return made
