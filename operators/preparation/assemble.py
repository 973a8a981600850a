"""The `assemble` step: rows at a fixed period from messages that each carry one tag, or a few."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from streamcell.operators.preparation.aggregates import (
    Statistic,
    Summary,
    add,
    new_summary,
    pass_over,
    quality_of,
    statistic_of,
)
from streamcell.operators.preparation.tag_values import Found, TagValues, Value
from streamcell.operators.preparation.tag_watch import TagWatch
from streamcell.operators.soft_sensor.config_warnings import PoolingWatch
from streamcell.stream.batch import Batch, Record
from streamcell.stream.contracts import Operator, Reading
from streamcell.stream.durations import Duration, milliseconds, spelled
from streamcell.stream.errors import InputError, shown
from streamcell.stream.flow import Flow, FlowInput
from streamcell.stream.quality import GOOD, QUALITY_NAMES
from streamcell.stream.settings import FieldName, settings
from streamcell.stream.state import KeyedState
from streamcell.stream.values import number_of

_MOST_TAGS = 1000
# Rows without any new value in a run, and open rows that lie a leap ahead of the watermark.
_MOST_EMPTY_ROWS = _MOST_OPEN_ROWS = 1000
_QUALITIES = {name: code for code, name in enumerate(QUALITY_NAMES)}


@dataclass
class AssemblyMeter:
    counts: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(("folded", "late", "other_tag", "rows"), 0)
    )
    """A message that is no dead letter is one of the first three. A late one serves only the rows still to come."""


@dataclass
class Assembly:
    """One key's values."""

    watermark: float = -math.inf
    """After the latest message."""
    last: int | None = None
    """The time of the last row."""
    current: dict[str, Value] = field(default_factory=dict)
    open_rows: dict[int, dict[str, Value]] = field(default_factory=dict)
    """For each coming row, the latest values of the period that it ends."""
    summaries: dict[int, dict[str, Summary]] = field(default_factory=dict)
    """The same periods' statistics."""
    latest: Record = field(default_factory=dict)
    """The `_id`, `_time` and key of the latest message."""


@settings
class AssembleStep(Operator):
    tags: Annotated[list[FieldName] | dict[FieldName, FieldName], Field(min_length=1, max_length=_MOST_TAGS)]
    """The tags, or a table of the row's fields and the tags that fill them."""
    every: Duration
    max_age: Duration | dict[FieldName, Duration]
    """For all tags, or for each field, with "*" for the rest."""
    tag: FieldName | None = None
    """The field that names a message's tag. Without it, tags are the names of fields. It may lead through a list."""
    value: FieldName | None = None
    """The field with the value ("value"); without `tag`, the nested record or the list that holds the tags."""
    entry_time: FieldName | None = None
    """In a list, each entry's own time. Without it, entries have their message's."""
    aggregates: dict[FieldName, Statistic | list[Statistic]] = Field(default_factory=dict)
    """For some fields, or "*" for the rest, statistics over the period: `flow_mean`."""
    once: list[FieldName] = Field(default_factory=list)
    """Fields, such as lab results, that appear in one row and are not held."""
    wait: Duration = timedelta()
    """How long a row stays open for messages that come out of order."""
    name: FieldName = "rows"

    state_version = 3

    def __post_init__(self) -> None:
        self._tags = self.tags if isinstance(self.tags, dict) else {tag: tag for tag in self.tags}
        self._fields = {tag: name for name, tag in self._tags.items()}
        if len(self._fields) < len(self.tags):
            raise InputError("a tag is listed twice in tags")
        if not self.every:
            raise InputError("every must be longer than 0")
        ages = self.max_age if isinstance(self.max_age, dict) else {"*": self.max_age}
        for setting, names in (("max_age", ages), ("aggregates", self.aggregates), ("once", self.once)):
            if unknown := set(names) - {*self._tags, "*" * (setting != "once")}:
                raise InputError(f"{setting} names {min(unknown)!r}, which is not in tags")
        held = [name for name in self._tags if name not in self.once]
        if lacking := [name for name in held if name not in ages and "*" not in ages]:
            raise InputError(f'max_age has nothing for {lacking[0]!r}; add it, or "*" for all the rest')
        given = {name: ages[name if name in ages else "*"] for name in held}
        self._ages = {name: milliseconds(age) for name, age in given.items()}
        self._too_old = {name: f"has had no value within {spelled(age)}" for name, age in given.items()}
        self._period, self._wait = milliseconds(self.every), milliseconds(self.wait)
        self._leap = float(
            max(60_000, 10 * self._period, 2 * self._wait, min(self._ages.values(), default=0))
        )
        chosen = {name: self.aggregates.get(name, self.aggregates.get("*", [])) for name in self._tags}
        self._statistics = {
            name: own if isinstance(own, list) else [own] for name, own in chosen.items() if own
        }
        self._summarised = [
            f"{name}_{statistic}" for name, own in self._statistics.items() for statistic in own
        ]
        # A message that comes out of order does not change the latest value, but it does change a mean.
        self._may_close_early = not (self._statistics and self._wait)
        self._values = TagValues(self._fields, self.tag, self.value, self.entry_time)
        self._watch = TagWatch(self.name, {name: self._tags[name] for name in held}, self._values)
        self._flow: Flow | None = None
        self._is_first = True
        self._pooling = PoolingWatch(self, None)
        self.meter = AssemblyMeter()

    @property
    def state_name(self) -> str:
        return self.name

    @property
    def identity(self) -> dict[str, Any]:
        return {"type": "assemble", "every": spelled(self.every)}

    @property
    def added_fields(self) -> Sequence[str]:
        return [*self._summarised, *(f"{name}_reason" for name in (*self._tags, *self._summarised))]

    def attach(self, flow: Flow) -> None:
        steps = [step.operator for step in flow.steps]
        added = (name for step in steps[steps.index(self) :] for name in step.added_fields)
        if clash := self._tags.keys() & {"_id", "_time", flow.key, *added}:
            raise InputError(f"tags has {min(clash)!r}, which is the key or a field that the flow adds")
        self._flow = self._values.flow = flow
        self._is_first = steps[0] is self
        self._pooling = PoolingWatch(self, flow)

    def fields_read(self, flow: Flow, feed: FlowInput) -> Reading:
        if feed.role != "samples":
            return Reading()
        return Reading(*self._values.fields_read, [*self._tags, *self.added_fields])

    @property
    def needs_time_order(self) -> bool:
        return True

    @property
    def watermark_leap(self) -> float:
        return self._leap

    @property
    def is_read_only_in_queries(self) -> bool:
        return True

    def new_state(self, key: str | None) -> Assembly:
        return Assembly()

    def dump_state(self, value: Assembly) -> Any:
        return vars(value)

    def load_state(self, key: str | None, dumped: Any) -> Assembly:
        return Assembly(**dumped)

    def migrate_state(self, key: str | None, dumped: Any, version: int) -> Any:
        """Version 1 kept a clock of its own. Before version 3, values and summaries had no quality."""

        def graded(values: dict[str, Any]) -> dict[str, Any]:
            return {name: [*value, GOOD] for name, value in values.items()}

        if version == 1:
            dumped["watermark"] = float(dumped.pop("clock")[0])
        for name in dumped.keys() & {"open_rows", "summaries"}:
            dumped[name] = {end: graded(values) for end, values in dumped[name].items()}
        return dumped | {"current": graded(dumped["current"])}

    def state_bytes(self, value: Assembly) -> int:
        return 500 + 200 * (len(self._tags) + len(self._statistics)) * (1 + len(value.open_rows))

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        if batch.is_query or not batch:
            return batch
        if not batch.is_replay:
            self._pooling.see(batch)
        untimed = (row for row, time in enumerate(batch.times) if time is None)
        reasons = dict.fromkeys(untimed, "the message has no time; set the flow's `time`")
        batch = batch.reject(reasons | self._values.untagged(batch))
        self._watch.has_matched = self._watch.has_matched or any(True for _ in state)
        counts: Counter[str] = Counter()
        found, times, ids = self._values.of(batch), batch.times, batch.ids
        assert batch.watermarks is not None
        watermarks = batch.watermarks.tolist()
        parents, rows, refused = [], [], {}
        for key, messages in batch.rows_by_key().items():
            counts["other_tag"] += len(messages)
            if not (messages := [message for message in messages if found[message]]):
                continue
            counts["other_tag"] -= len(messages)
            assembly: Assembly = state[key]
            for message in messages:
                if watermarks[message] == -math.inf:  # it has only begun, maybe after an upgrade
                    watermarks[message] = assembly.watermark
                outcome, until = self._fold(assembly, found[message], watermarks[message])
                if outcome in self.meter.counts:
                    counts[outcome] += 1
                else:
                    refused[message] = outcome
                if assembly.last is None or assembly.last + self._period < until:
                    for row in self._rows(assembly, until):
                        parents.append(message)
                        rows.append(_named_after(ids[message], row))
            last = messages[-1]
            assembly.watermark, assembly.latest = watermarks[last], {"_id": ids[last], "_time": times[last]}
            if key_field := self._flow and self._flow.key:
                assembly.latest[key_field] = batch.select([last]).raw(key_field)[0]
        counts["rows"] = len(rows)
        batch.on_success(partial(self._count, counts, found, batch))
        batch.reject(refused)
        return self._graded(batch.emit(parents, rows))

    def finish(self, state: KeyedState) -> Batch:
        """No more messages will come, so the open rows are complete. Those of a wrong clock stay behind."""
        self._watch.end()
        keys, rows = [], []
        for key in sorted(key for key in state if key is not None):
            assembly: Assembly = state.peek(key)
            if assembly.open_rows:
                latest = assembly.latest
                reach = max(assembly.watermark, latest["_time"]) + self._leap
                if ends := [end for end in assembly.open_rows if end <= reach]:
                    for row in self._rows(state[key], max(ends) + 1):
                        keys.append(key)
                        rows.append(_named_after(latest["_id"], row | latest | {"_time": row["_time"]}))
        self.meter.counts["rows"] += len(rows)
        return self._graded(Batch.of(rows, keys))

    def _graded(self, batch: Batch) -> Batch:
        """A row is as good as its own values, whatever the message that completed it."""
        batch.suspect = {}
        for name in () if self._is_first else (*self._tags, *self._summarised):
            codes = [_QUALITIES.get(text, GOOD) for text in batch.raw(f"{name}_quality")]
            batch.qualities[name] = np.array(codes, np.intp)
        return batch

    def _count(self, counts: Counter[str], found: Found, batch: Batch) -> None:
        for outcome, count in counts.items():
            self.meter.counts[outcome] += count
        self._watch.see(found, batch, has_matched=bool(counts["folded"] or counts["late"]))

    def _fold(self, assembly: Assembly, values: list[tuple[str, Value]], now: float) -> tuple[str, float]:
        """Returns the message's outcome, or why it is refused; and the time before which rows are complete."""
        if assembly.last is not None and assembly.last - now > self._leap + self._period:
            # A clock was wrong, and the watermark has come back.
            self._watch.went_back = assembly.last - now
            assembly.last, assembly.current = None, {}
        until, outcome = now - self._wait, "late"
        if len(assembly.open_rows) >= _MOST_OPEN_ROWS:
            ends = (time + -time % self._period for _, (time, *_) in values)
            if any(end - now > self._leap and end not in assembly.open_rows for end in ends):
                return (
                    "the message's time lies far ahead of the other messages'; check its sender's clock",
                    until,
                )
        for name, value in values:
            time = value[0]
            end = time + -time % self._period
            if assembly.last is not None and end <= assembly.last:
                slot = assembly.current
            else:
                slot, outcome = assembly.open_rows.setdefault(end, {}), "folded"
                if name in self._statistics:
                    self._summarise(assembly.summaries.setdefault(end, {}), name, value)
            if name not in slot or slot[name][0] <= time:
                slot[name] = value
        # When all tags are stamped with the row's own time, nothing later need be waited for.
        is_next = (
            time == end <= now + 2 * self._period and len(slot) >= len(self._ages) and self._may_close_early
        )
        if is_next and all(name in slot and slot[name][0] == end for name in self._ages):
            until = max(until, end + 1)
        return outcome, until

    def _summarise(self, summaries: dict[str, Summary], name: str, value: Value) -> None:
        summary = summaries.get(name) or summaries.setdefault(name, new_summary())
        number = number_of(value[1])
        if self._flow and number in self._flow.missing:
            pass_over(summary, f"is {number:g}, which marks a missing value")
        elif math.isfinite(number):
            add(summary, number, value[3])
        else:
            pass_over(summary, value[2] or f"is not a usable number: {shown(value[1])}")

    def _rows(self, assembly: Assembly, until: float) -> Iterator[Record]:
        """Each row has only values from its own time or before."""
        while (time := self._next_time(assembly)) < until:
            assembly.last = time = int(time)
            current = assembly.current
            current |= assembly.open_rows.pop(time, {})
            row: Record = {"_time": time}
            for name in self._tags:
                age = self._ages.get(name)
                when, value, fault, quality = (
                    current.pop(name, _NOTHING) if age is None else current.get(name, _NOTHING)
                )
                if age is not None and time - when > age:
                    value, fault, quality = None, self._too_old[name], GOOD
                row[name] = value
                if fault or quality:
                    row |= _remarks(name, name, fault, quality)
            summaries = assembly.summaries.pop(time, {})
            for name, statistics in self._statistics.items():
                summary = summaries.get(name) or new_summary()
                for statistic in statistics:
                    output, quality = f"{name}_{statistic}", quality_of(summary)
                    row[output], fault = statistic_of(summary, statistic)
                    if fault or quality:
                        row |= _remarks(output, name, fault, quality)
            yield row

    def _next_time(self, assembly: Assembly) -> float:
        """Periods without messages have rows too, while any value still holds."""
        if assembly.last is not None:
            time, longest = assembly.last + self._period, _MOST_EMPTY_ROWS * self._period
            if time in assembly.open_rows or any(
                time - value[0] <= min(self._ages.get(name, -1), longest)
                for name, value in assembly.current.items()
            ):
                return time
        return min(assembly.open_rows, default=math.inf)


_NOTHING: Value = (-(2**62), None, None, GOOD)


def _remarks(output: str, name: str, fault: str | None, quality: int) -> Record:
    """Why a field that is made from the tag `name` is null, or less than good."""
    reason = {f"{output}_reason": f"{name} {fault or f'is {QUALITY_NAMES[quality]}'}"}
    return reason | {f"{output}_quality": QUALITY_NAMES[quality]} if quality else reason


def _named_after(message_id: str, row: Record) -> Record:
    """A row takes its id from the message that completed it."""
    row["_id"] = f"{message_id}@{row['_time']}"
    return row
