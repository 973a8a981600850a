"""Turns a chunk into records: decoded, with ids, times and keys, and without what is unusable."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from streamcell.stream.batch import Batch, Ledger, Record, Rejection
from streamcell.stream.codec import Codec, each_or_why_not
from streamcell.stream.contracts import Chunk
from streamcell.stream.errors import InputError, shown
from streamcell.stream.fields import Fields, Ids
from streamcell.stream.flow import Flow, FlowInput
from streamcell.stream.packed import Packed
from streamcell.stream.quality import GOOD, QUALITY_NAMES
from streamcell.stream.rows import RecordRows, Rows, taken
from streamcell.stream.validity import Validity

LONGEST_KEY = 1000
_AT_ONCE = -(2**62)
_WITNESSES = 15


@dataclass(slots=True)
class Decoded:
    """A chunk's records. The place of each, usable or not, is the number of its message in the chunk."""

    chunk: Chunk
    batch: Batch
    rejections: list[Rejection]
    is_plain: bool
    """Each message is one usable record."""
    seconds: float = 0.0

    def part(self, messages: slice) -> tuple[Batch, list[Rejection]]:
        if self.is_plain:
            return self.batch if messages == slice(0, len(self.batch)) else self.batch.select(messages), []
        rows = slice(*np.searchsorted(self.batch.places, (messages.start, messages.stop)).tolist())
        return self.batch.select(rows), [
            r for r in self.rejections if messages.start <= r.place < messages.stop
        ]


class Intake:
    """For one of a flow's inputs."""

    def __init__(self, flow: Flow, feed: FlowInput, codec: Codec | None) -> None:
        self.feed = feed
        self._codec = codec
        self._added_fields = () if feed.role == "labels" else flow.added_fields
        # Two files of one name would give the same ids.
        twins = [
            other
            for other in flow.feeds
            if (other.role, other.source.identity) == (feed.role, feed.source.identity)
        ]
        self._prefix = f"{feed.name}/" if twins and twins[0].name != feed.name else ""
        self._ledger = Ledger(flow.validity, flow.key, is_query=feed.role == "queries")
        # Labels that join by id have no time but that of their messages, so the samples must merge by theirs.
        self._merges_by_stamp = bool(flow.labels and not flow.labels.merge_time)

    def empty(self, chunk: Chunk) -> Decoded:
        fields = Fields(RecordRows([]), {"_id": [], "_time": []})
        return Decoded(chunk, Batch(fields, [], [], np.empty(0, np.intp), self._ledger), [], is_plain=True)

    async def decode(self, chunk: Chunk) -> Decoded:
        if not (count := len(chunk.values)):
            return self.empty(chunk)
        start = time.thread_time()
        rows, problems, messages, ids = await self._rows(chunk)
        stamps, message_keys = chunk.times or [None] * count, chunk.message_keys or [None] * count
        if messages is not None:
            stamps, message_keys = taken(stamps, messages), taken(message_keys, messages)
        places = np.arange(count) if messages is None else np.array(messages, np.intp)
        fields = Fields(rows, {"_id": ids, "_time": stamps})
        batch = Batch(fields, [""] * len(rows), message_keys, places, self._ledger.blank(False))
        batch = batch.reject({row: str(problem) for row, problem in problems.items()})
        batch = batch.reject(self._complete(batch, bool(chunk.times)))
        rejections, batch.ledger = batch.ledger.rejections, self._ledger
        is_plain = messages is None and not rejections
        return Decoded(chunk, batch, rejections, is_plain, time.thread_time() - start)

    def ranks(self, decoded: Decoded) -> NDArray[np.int64]:
        """What each message merges by. One without a time goes as soon as the one before it has."""
        chunk, batch = decoded.chunk, decoded.batch
        if chunk.ranks:
            return np.array(chunk.ranks, np.int64)
        places = batch.places
        if self._merges_by_stamp and chunk.times:
            times, places = list(chunk.times), np.arange(len(chunk.times))
        else:
            times = batch.fields.rows.times(self.feed.arrived) if self.feed.arrived else batch.times
        if set(map(type, times)) != {int}:
            timed = [row for row, value in enumerate(times) if isinstance(value, int | float | np.number)]
            times, places = taken(times, timed), places[timed]
        ranks = np.full(len(chunk.values), _AT_ONCE)
        ranks[places] = _without_wild_dates(np.array(times, np.int64))
        return ranks

    async def _rows(self, chunk: Chunk) -> tuple[Rows, dict[int, InputError], list[int] | None, Any]:
        """The rows, those that are no records, the message of each if they differ in number, and their ids."""
        origin = chunk.origin if chunk.origin.startswith(self.feed.name) else self._prefix + chunk.origin
        values, codec, ids = chunk.values, self._codec, Ids(origin, chunk.offsets)
        if isinstance(values, Rows):
            return values, dict(values.problems), None, ids
        if codec and (lazy := codec.rows(values)) is not None:
            return lazy, {}, None, ids
        items = values = values.tolist() if isinstance(values, Packed) else values
        if codec:
            items = await each_or_why_not(
                lambda part: codec.decode(values[part], chunk.headers and chunk.headers[part]), len(values)
            )
        kept = codec.self_contained(values, chunk.headers) if codec and chunk.headers else values
        if set(map(type, items)) == {dict}:
            return RecordRows(items, kept if codec else None), {}, None, ids
        messages, own_ids, records, originals = [], [], [], []
        for number, (id_, item, value) in enumerate(zip(ids, items, kept, strict=True)):
            is_several = bool(codec) and isinstance(item, list)
            for part, record in enumerate(item if is_several else [item]):
                messages.append(number)
                own_ids.append(f"{id_}.{part}" if is_several else id_)
                records.append(record)
                is_whole = value is not None and not (is_several and len(item) > 1)
                originals.append(value if is_whole else record)
        problems = {
            row: record if isinstance(record, InputError) else InputError(f"{shown(record)} is not a record")
            for row, record in enumerate(records)
            if not isinstance(record, dict)
        }
        records = [{} if row in problems else record for row, record in enumerate(records)]
        return RecordRows(records, originals), problems, messages, own_ids

    def _complete(self, batch: Batch, has_stamps: bool) -> dict[int, str]:
        """Give the records their times and keys. Returns those that are unusable, and why."""
        rows = batch.fields.rows
        own_times = rows.rows_with("_time")
        reasons = self._read_times(batch, has_stamps, own_times)
        if self.feed.key:
            reasons = _read_keys(batch, self.feed.key) | reasons
        for name in self._added_fields:
            for row in rows.rows_with(name):
                reasons.setdefault(
                    row, f"the record already has a field {name!r}; give the step another `output`"
                )
        if own_times or rows.rows_with("_id"):
            records = rows.records()
            if self.feed.role != "labels":
                batch.qualities = _given_qualities(records, self._ledger.validity)
            for record in records:
                _step_aside(record, "_id", "input_id")
                _step_aside(record, "_time", "input_time")
            batch.fields.rows = RecordRows(
                records, rows.originals() if rows.is_packed else list(map(rows.original, range(len(rows))))
            )
        return reasons

    def _read_times(self, batch: Batch, has_stamps: bool, own_times: list[int]) -> dict[int, str]:
        rows, field = batch.fields.rows, self.feed.time
        is_named = field is not None and field.field != "_time"
        if field and (is_named or not has_stamps):
            times = rows.times(field)
        elif field := (field if own_times else None) or (self._codec.time if self._codec else None):
            # Where a record lacks the field, its message's time serves.
            found = zip(rows.column(field.field), rows.times(field), batch.times, strict=True)
            times = [stamp if value is None else own for value, own, stamp in found]
        elif own_times:
            times = batch.times
        else:
            return {}
        if own_times and not is_named and (self.feed.time or not self.feed.source.keeps_time):
            # A result of another flow has the time of the record that it was made from.
            found = zip(rows.column("_id"), rows.column("_time"), times, strict=True)
            times = [own if type(id_) is str and type(own) is int else other for id_, own, other in found]
        batch.fields.added["_time"] = times
        return _take_errors(times)


def key_text(value: object) -> str:
    """The value as a key, or "" if it cannot be one. Unit 7 is one model, whether it comes as 7, 7.0 or "7"."""
    if type(value) is int or (type(value) is float and value.is_integer()):
        return str(int(value))
    return value if type(value) is str and len(value) <= LONGEST_KEY else ""


def _read_keys(batch: Batch, name: str) -> dict[int, str]:
    reasons = {}
    batch.keys = keys = batch.fields.rows.column(name)
    if set(map(type, keys)) != {str} or not all(0 < len(key) <= LONGEST_KEY for key in set(keys)):
        batch.keys = list(map(key_text, keys))
        for row in (row for row, key in enumerate(batch.keys) if not key):
            found = "missing" if keys[row] is None else shown(keys[row])
            reasons[row] = (
                f"the key field {name!r} is {found}; "
                f"it must be a whole number or 1 to {LONGEST_KEY} characters of text"
            )
    if None in batch.message_keys:
        batch.message_keys = [
            given or key.encode() or None for given, key in zip(batch.message_keys, batch.keys, strict=True)
        ]
    return reasons


def _take_errors(values: list[Any]) -> dict[int, str]:
    """The reasons of the errors among `values`, which become None."""
    if not any(map(isinstance, values, repeat(InputError))):
        return {}
    reasons = {row: str(value) for row, value in enumerate(values) if isinstance(value, InputError)}
    for row in reasons:
        values[row] = None
    return reasons


def _given_qualities(records: list[Record], validity: Validity) -> dict[str, NDArray[np.intp]]:
    """Those that another flow gave its results. A flag that this flow's `quality` names is for that setting to read."""
    results = [record if "_id" in record or "_time" in record else {} for record in records]
    qualities = {}
    for flag in dict.fromkeys(chain.from_iterable(results)):
        if type(flag) is str and (name := flag.removesuffix("_quality")) != flag != validity.flag_of(name):
            given = list(map(dict.get, results, repeat(flag)))
            if given.count(QUALITY_NAMES[GOOD]) < len(given):
                codes = [QUALITY_NAMES.index(each) if each in QUALITY_NAMES else GOOD for each in given]
                qualities[name] = np.array(codes, np.intp)
    return qualities


def _step_aside(record: dict[str, Any], name: str, renamed: str) -> None:
    """Each flow in a chain moves the ids and times of those before it one name further back."""
    if name in record:
        value = record.pop(name)
        while renamed in record:
            value, record[renamed] = record[renamed], value
            renamed = f"input_{renamed}"
        record[renamed] = value


def _without_wild_dates(times: NDArray[np.int64]) -> Sequence[int] | NDArray[np.int64]:
    """A record dated later than most of those after it goes at once, or it would hold them all back."""
    if len(times) < 2 or (np.diff(times) >= 0).all():
        return times
    following = sliding_window_view(np.pad(times[1:], (0, _WITNESSES), mode="edge"), _WITNESSES)
    return np.where(times > np.partition(following, _WITNESSES // 2)[:, _WITNESSES // 2], _AT_ONCE, times)
