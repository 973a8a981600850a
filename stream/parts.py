"""Cuts a batch with its labels into consecutive parts, and gives rows that a step made by hand their place in one."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from streamcell.stream.batch import Batch, Ledger, Record
from streamcell.stream.intake import key_text
from streamcell.stream.values import column_of


def size_of(batch: Batch) -> int:
    return len(batch) + len(batch.labels_due)


def part_of(batch: Batch, rows: slice, labels: slice) -> Batch:
    part = batch.select(rows)
    if batch.labels is not None:
        part.labels, part.labels_due = batch.labels.select(labels), batch.labels_due[labels] - rows.start
    return part


def cut(batch: Batch, ends: Iterable[int]) -> Iterator[Batch]:
    """`ends` count samples and labels together, in the order in which they came."""
    label_places = batch.labels_due + np.arange(len(batch.labels_due))
    row = label = 0
    for end in ends:
        labels = int(np.searchsorted(label_places, end))
        yield part_of(batch, slice(row, end - labels), slice(label, labels))
        row, label = end - labels, labels


def halves(batch: Batch) -> Iterator[Batch]:
    return cut(batch, (size_of(batch) // 2, size_of(batch)))


def singles(batch: Batch) -> Iterator[Batch]:
    return cut(batch, range(1, size_of(batch) + 1))


def adopted(given: Batch, made: Batch) -> Batch | None:
    """What a step returned for `given` without deriving it from that, as if it had emitted it.

    A row's parent is the one with its `_id`, or else the only one. None if that does not tell.
    """
    rows = {id_: row for row, id_ in enumerate(given.ids)}
    records, lost = made.to_records(), made.ledger.rejections
    named = [rows.get(id_) if isinstance(id_, str) else None for id_ in (*made.ids, *(r.id for r in lost))]
    if None in named and len(given) != 1:
        return None
    parents = [parent or 0 for parent in named]
    for rejection, parent in zip(lost, parents[len(records) :], strict=True):
        given.ledger.rejections += given.rejections({parent: rejection.reason})
    given.ledger.sent += made.ledger.sent
    given.ledger.callbacks += made.ledger.callbacks
    given.unusable = made.unusable
    emitted = given.emit(parents[: len(records)], records)
    if None in named and given.ledger.key_field:
        # A record that was held back may be another key's.
        _take_keys(emitted, [own or found for own, found in zip(made.keys, _keys_in(emitted), strict=True)])
    return emitted


def released(step: str, made: Batch | Iterable[Record], ledger: Ledger) -> Batch:
    """What a step gave up at the end, with the keys, ids and times that it left out."""
    batch = made if isinstance(made, Batch) else Batch.of(made)
    batch.ledger, batch.places = ledger, np.arange(len(batch))
    if ledger.key_field:
        _take_keys(batch, [own or found for own, found in zip(batch.keys, _keys_in(batch), strict=True)])
    counts = Counter[str]()
    for key, record in zip(batch.keys, batch.records, strict=True):
        record.setdefault("_id", f"{step}:{key}@end#{counts[key]}")
        record.setdefault("_time", None)
        counts[key] += 1
    return batch


def _keys_in(batch: Batch) -> list[str]:
    return list(map(key_text, column_of(batch.records, batch.ledger.key_field or "")))


def _take_keys(batch: Batch, keys: list[str]) -> None:
    changes = list(zip(keys, batch.keys, batch.message_keys, strict=True))
    batch.keys = [new or old for new, old, _ in changes]
    batch.message_keys = [kept if new in ("", old) else new.encode() for new, old, kept in changes]
