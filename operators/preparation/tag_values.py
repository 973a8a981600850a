"""The tags' values in a batch of messages: one tag to a message, tags as fields, or a list of entries."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from streamcell.operators.preparation.flags import QualityFlags
from streamcell.stream.batch import Batch, Record
from streamcell.stream.errors import shown
from streamcell.stream.flow import Flow
from streamcell.stream.intake import key_text
from streamcell.stream.quality import GOOD, QUALITY_NAMES, SUSPECT
from streamcell.stream.times import TimeField
from streamcell.stream.values import column_of

Value = tuple[int, Any, str | None, int]
"""A tag's time, its value, why that must not be used, and the quality that an earlier step gave it."""
Found = list[list[tuple[str, Value]]]
"""For each message, the row's fields that it has values for."""
_Doubt = tuple[int, str | None]
"""A quality, and why the whole record is suspect if it is."""

_LONGEST_TEXT = 1000
# What gateways such as Kepware's, and Sparkplug, call an entry's parts.
_TAG_NAMES, _VALUE_NAMES, _FLAG_NAMES = ("id", "tag", "name"), ("v", "value"), ("q", "quality")
_USUAL_FLAGS = QualityFlags(field="quality")


class TagValues:
    def __init__(
        self, fields: Mapping[str, str], tag: str | None, value: str | None, time: str | None
    ) -> None:
        """`fields` gives the row's field for each tag."""
        self._fields, self._tag, self._time = fields, tag, time
        self._value = value or ("value" if tag else None)
        path = tag or value or ""
        starts = [path[:end] for end, letter in enumerate(path) if letter == "."]
        self._lists = starts if tag else [path] if path else []
        """Where a message may have a list of entries."""
        self.paths = (
            {self._value or "": ""} if tag else {f"{value}.{t}" if value else t: f for t, f in fields.items()}
        )
        self.flow: Flow | None = None

    @property
    def fields_read(self) -> tuple[list[str], list[str]]:
        """Those that are needed, and those that are read if they are there."""
        flags = self.flow and self.flow.quality
        optional = [*self.paths, *filter(None, map(flags.flag_of, self.paths) if flags else ()), *self._lists]
        if self._tag and self._lists:
            return self._lists[:1], [self._tag, *optional]
        return [self._tag, *self.paths] if self._tag else [], optional

    def untagged(self, batch: Batch) -> dict[int, str]:
        if not self._tag or None not in (tags := batch.raw(self._tag)):
            return {}
        listed = {
            row
            for path in self._lists
            for row, own in enumerate(batch.fields.column(path))
            if type(own) is list
        }
        reason = f"the message has no tag in the field {self._tag!r}"
        return {row: reason for row, tag in enumerate(tags) if tag is None and row not in listed}

    def of(self, batch: Batch) -> Found:
        found: Found = [[] for _ in range(len(batch))]
        times, flags = batch.times, self.flow and self.flow.quality
        names = [self._fields.get(key_text(tag)) for tag in batch.raw(self._tag)] if self._tag else []
        for path, field in self.paths.items():
            values = batch.raw(path)
            if self._tag:
                rows = [row for row, name in enumerate(names) if name]
            else:
                rows = [row for row, value in enumerate(values) if value is not None]
            faults = {}
            if flags and (flag := flags.flag_of(path)):
                given = list(map(batch.raw(flag).__getitem__, rows))
                faults = {rows[place]: flags.fault(given[place]) for place in flags.bad_rows(given)}
            doubts = _doubts(batch, path)
            if doubts and not self._tag:  # an earlier step's null ends the hold of its last value
                rows = sorted({*rows, *doubts})
            for row in rows:
                value = values[row]
                if type(value) is float and row not in faults and row not in doubts:
                    own: Value = (times[row], value, None, GOOD)
                else:
                    own = _checked(times[row], value, faults.get(row), doubts.get(row))
                found[row].append((field or names[row] or "", own))
        if flags and not self._tag:
            self._add_bare_flags(batch, found)
        for path in self._lists:
            self._add_entries(batch, path, found)
        return found

    def example(self, batch: Batch) -> str:
        """What the messages hold in place of the tags."""
        for path in self._lists:
            if entries := next((own for own in batch.raw(path) if type(own) is list and own), None):
                return (
                    f"{path} is a list of entries such as {shown(entries[0])}; name their parts, as in "
                    f'tag = "{path}.id" and value = "{path}.v"'
                )
        if self._tag:
            return f"they have tags such as {shown(list(dict.fromkeys(map(key_text, batch.raw(self._tag))))[:5])}"
        inner = batch.raw(self._value)[0] if self._value else None
        record = inner if type(inner) is dict else batch.record(0)
        names = [f"{name} (a list)" if type(own) is list else str(name) for name, own in record.items()]
        return f"they have the fields {', '.join(name for name in names[:20] if name not in ('_id', '_time')):.300}"

    def _add_bare_flags(self, batch: Batch, found: Found) -> None:
        """A tag's own flag may turn bad in a message that has no value."""
        assert self.flow
        assert self.flow.quality
        flags, times = self.flow.quality, batch.times
        owners = {flags.flag_of(path): name for path, name in self.paths.items()}
        for flag, name in owners.items() if len(owners) == len(self.paths) else ():
            given = batch.raw(flag) if flag else []
            for row in flags.bad_rows(given):
                found[row].append((name, (times[row], None, flags.fault(given[row]), GOOD)))

    def _add_entries(self, batch: Batch, path: str, found: Found) -> None:
        listed = [(row, own) for row, own in enumerate(batch.fields.column(path)) if type(own) is list]
        pairs = [(row, entry) for row, own in listed for entry in own if type(entry) is dict]
        if not pairs:
            return
        rows, entries = [row for row, _ in pairs], [entry for _, entry in pairs]

        def part(name: str | None, usual: tuple[str, ...]) -> list[Any]:
            return column_of(entries, name.removeprefix(f"{path}.")) if name else _first_of(entries, usual)

        has_value = bool(self._tag and self._value != "value")
        values = part(self._value if has_value else None, _VALUE_NAMES)
        flags = (self.flow and self.flow.quality) or _USUAL_FLAGS
        flag = None if flags is _USUAL_FLAGS else flags.flag_of(self._value or path)
        given, outer = part(flag, _FLAG_NAMES), batch.raw(flag) if flag else [None] * len(batch)
        given = [outer[row] if own is None else own for row, own in zip(rows, given, strict=True)]
        faults = {place: flags.fault(given[place]) for place in flags.bad_rows(given)}
        times = list(map(batch.times.__getitem__, rows))
        if self._time:
            form = self.flow and self.flow.feeds[0].time
            form = replace(form, field=self._time, clock=None) if form else TimeField(field=self._time)
            for place, time in enumerate(form.milliseconds(part(self._time, ()))):
                if isinstance(time, int):
                    times[place] = time
                else:
                    faults[place] = f"has no usable time: {time}"
        doubts = _doubts(batch, path)
        for place, (row, tag) in enumerate(zip(rows, part(self._tag, _TAG_NAMES), strict=True)):
            if name := self._fields.get(key_text(tag)):
                value = _checked(times[place], values[place], faults.get(place), doubts.get(row))
                found[row].append((name, value))


def _first_of(entries: list[Record], names: tuple[str, ...]) -> list[Any]:
    return [next((entry[name] for name in names if name in entry), None) for entry in entries]


def _doubts(batch: Batch, path: str) -> dict[int, _Doubt]:
    """The rows in which an earlier step has found a field less than good."""
    if not (batch.suspect or path in batch.qualities):
        return {}
    qualities = batch.inherited_quality([path])[0].tolist()
    return {row: (qualities[row], batch.suspect.get(row)) for row in batch.rows_with(path) if qualities[row]}


def _checked(time: int, value: object, fault: str | None, doubt: _Doubt | None) -> Value:
    """A stale or extrapolating value is held with its quality. A worse one is not held."""
    quality, cause = doubt or (GOOD, None)
    if quality >= SUSPECT:
        fault = f"is in doubt, as {cause}" if cause else f"is {QUALITY_NAMES[quality]}"
    if not fault and value is None:
        fault = "has a message without a value"
    elif not (
        fault or isinstance(value, float | int) or (isinstance(value, str) and len(value) <= _LONGEST_TEXT)
    ):
        fault = f"is not a single value: {shown(value)}"
    return time, None if fault else value, fault, quality
