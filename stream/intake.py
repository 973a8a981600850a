"""Turns what lanes delivered into one batch: decoded, with ids, times and keys, and without what is unusable."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.stream.batch import Batch
from streamcell.stream.errors import InputError, shown
from streamcell.stream.flow import FlowInput
from streamcell.stream.merge import Order, Slice

LONGEST_KEY = 1000
_OWN_FIELDS = {"_id": "input_id", "_time": "input_time"}


def take_in(slices: list[Slice], order: Order, added_fields: Sequence[str]) -> Batch:
    """Samples with their labels, or queries. Rejected labels are in the labels' own `rejections`."""
    if len(slices) == 1 and slices[0].feed.role != "labels":
        batch = _decode(slices[0], added_fields)[0]
    else:
        batch, places = _interleave([s for s in slices if s.feed.role != "labels"], order, added_fields)
        if label_slices := [s for s in slices if s.feed.role == "labels"]:
            batch.labels, label_places = _interleave(label_slices, order, ())
            batch.labels_due = np.searchsorted(places, label_places)
    batch.is_query = slices[0].feed.role == "queries"
    return batch


def _interleave(
    slices: list[Slice], order: Order, added_fields: Sequence[str]
) -> tuple[Batch, NDArray[np.intp]]:
    """The slices as one batch, and each record's place in the order."""
    joined = Batch.of([])
    kept_places = [np.empty(0, np.intp)]
    for part in slices:
        batch, rejected = _decode(part, added_fields)
        kept_places.append(np.delete(np.flatnonzero(order == part.lane), rejected))
        joined.records += batch.records
        joined.keys += batch.keys
        joined.message_keys += batch.message_keys
        joined.originals += batch.originals
        joined.rejections += batch.rejections
    places = np.concatenate(kept_places)
    if len(slices) < 2:
        return joined, places
    rows = np.argsort(places, kind="stable")
    return joined.select(rows.tolist()), places[rows]


def _decode(part: Slice, added_fields: Sequence[str]) -> tuple[Batch, list[int]]:
    _, feed, chunk, rows = part
    values = chunk.values[rows]
    records: list[Any] = feed.source.decode(values)
    reasons = _take_errors(records)
    for row in reasons:
        records[row] = {}
    nothing: list[Any] = [None] * len(values)
    message_keys = chunk.message_keys[rows] if chunk.message_keys else nothing
    batch = Batch(records, [""] * len(values), message_keys, values)

    times: Sequence[int | None] = chunk.times[rows] if chunk.times else nothing
    if feed.time:
        own_times: list[Any] = feed.time.of_records(records)
        reasons = _take_errors(own_times) | reasons
        times = own_times
    if feed.key:
        reasons = _read_keys(batch, feed) | reasons
    for name in added_fields:
        for row in batch.rows_with(name):
            reasons.setdefault(
                row, f"the record already has a field {name!r}; give the step another `output`"
            )
    for name, renamed in _OWN_FIELDS.items():
        for row in batch.rows_with(name):
            if renamed in records[row]:
                reasons.setdefault(row, f"the record has both {name!r} and {renamed!r}; leave one out")
            records[row][renamed] = records[row].pop(name)

    origin = chunk.origin
    for record, offset, time in zip(records, chunk.offsets[rows], times, strict=True):
        record["_id"] = f"{origin}:{offset}"
        record["_time"] = time
    return batch.reject(reasons), list(reasons)


def _take_errors(values: list[Any]) -> dict[int, str]:
    """The reasons of the errors among `values`, which become None."""
    if not any(map(isinstance, values, repeat(InputError))):
        return {}
    reasons = {row: str(value) for row, value in enumerate(values) if isinstance(value, InputError)}
    for row in reasons:
        values[row] = None
    return reasons


def key_text(value: object) -> str:
    """The value as a key, or "" if it cannot be one. Unit 7 is one model, whether it comes as 7, 7.0 or "7"."""
    if type(value) is int or (type(value) is float and value.is_integer()):
        return str(int(value))
    return value if type(value) is str and len(value) <= LONGEST_KEY else ""


def _read_keys(batch: Batch, feed: FlowInput) -> dict[int, str]:
    assert feed.key
    reasons = {}
    batch.keys = keys = batch.column(feed.key)
    for row, key in enumerate(keys):
        if type(key) is str and 0 < len(key) <= LONGEST_KEY:
            continue
        keys[row] = key_text(key)
        if not keys[row]:
            found = "missing" if key is None else shown(key)
            reasons[row] = (
                f"the key field {feed.key!r} is {found}; "
                f"it must be a whole number or 1 to {LONGEST_KEY} characters of text"
            )
    if None in batch.message_keys:
        batch.message_keys = [
            given or key.encode() or None for given, key in zip(batch.message_keys, keys, strict=True)
        ]
    return reasons
