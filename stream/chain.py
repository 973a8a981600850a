"""Passes records through a flow's steps. What comes of them is collected, and written only once all have passed."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamcell.stream.batch import Batch, Ledger, Record, Rejection
from streamcell.stream.checkpoint import Verdict
from streamcell.stream.contracts import Operator
from streamcell.stream.errors import StreamcellError, is_about_the_record
from streamcell.stream.event_time import EventTime, Timer, has_timers, needs_event_time
from streamcell.stream.flow import ANSWERS, Flow, Route
from streamcell.stream.parts import adopted, part_of, singles, size_of
from streamcell.stream.state import KeyedState, States
from streamcell.stream.threads import is_being_cancelled

_TIMERS = "(timers)"


class Work(NamedTuple):
    """Records for the steps from the `first` on, or a timer that the end of the input has made due."""

    batch: Batch
    first: int = 0
    timer: Timer | None = None


@dataclass(slots=True)
class Outcome:
    ledger: Ledger
    writes: list[tuple[str, Batch]] = field(default_factory=list)
    """For each route, by name, what its sink is to write."""
    outputs: list[tuple[str, Batch]] = field(default_factory=list)
    """What each step returned, if anyone watches."""
    passed: set[str] = field(default_factory=set)
    """The steps that took a sample without raising."""
    label_rejections: list[Rejection] = field(default_factory=list)


class StepFailure(Exception):
    """The cause is what the step raised. `verdict` names the record if it was alone."""

    def __init__(self, step: str, verdict: Verdict | None) -> None:
        super().__init__(step)
        self.step, self.verdict = step, verdict


class UntracedRows(Exception):
    """A step made rows that do not say which records they come from, so it must be given one at a time."""


class _Stage(NamedTuple):
    name: str
    operator: Operator
    state: KeyedState
    routes: list[Route]


@dataclass(slots=True)
class _Trip:
    outcome: Outcome
    verdicts: Mapping[Verdict, str]
    makers: dict[str, str] | None
    """When rows go one at a time: for each id, where it came from."""


class Chain:
    def __init__(self, flow: Flow, states: States) -> None:
        self._flow = flow
        routes = flow.routes
        self._stages = [
            _Stage(name, step.operator, states.of(step.operator), [r for r in routes if r.step == name])
            for step in flow.steps
            for name in [step.operator.state_name]
        ]
        self._answers = [route for route in routes if route.step == ANSWERS]
        self._gates = {
            route.name: _Stage(
                f"(gate of {route.name})", gate, states.of(gate, f"(gate of {route.name})"), []
            )
            for route in routes
            if (gate := route.sink.gate)
        }
        self._all = [*self._stages, *self._gates.values()]
        self.states = [stage.state for stage in self._all]
        self.event_time = EventTime(flow) if needs_event_time(flow) else None
        if self.event_time:
            self.event_time.state = states.of(self.event_time)
            self.states.append(self.event_time.state)
            self.event_time.reschedule(self.event_time.state)
        for stage in self._stages:
            stage.state.timers = self.event_time if has_timers(stage.operator) else None

    async def run(
        self, work: Work, verdicts: Mapping[Verdict, str], is_replay: bool, singly: bool
    ) -> Outcome:
        """`work` is not changed. The records in `verdicts` are rejected where they arise, for those reasons."""
        batch = work.batch.copy(work.batch.ledger.blank(is_replay))
        trip = _Trip(Outcome(batch.ledger), verdicts, {} if singly else None)
        if batch.labels is not None:
            trip.outcome.label_rejections = batch.labels.ledger.rejections
            if verdicts:
                batch.reject_labels(_condemned(trip, "labels", batch.labels))
        if work.timer:
            await self._fire(trip, work.timer, 0)
        elif batch.is_query:
            await self._answer(trip, self._born(trip, "queries", batch, 0))
        elif work.first:
            batch.watermarks = self.event_time.watermarks_of(batch.keys) if self.event_time else None
            await self._deliver(trip, work.first - 1, batch)
        elif self.event_time:
            await self._pass_in_time(trip, self._born(trip, "samples", batch, 0), self.event_time)
        else:
            await self._pass(trip, self._born(trip, "samples", batch, 0), 0)
        return trip.outcome

    async def take_over(self, ledger: Ledger, number: int) -> Outcome:
        """What a step sent and rejected in a batch of its own making, at the end of the input."""
        trip, nothing = _Trip(Outcome(ledger), {}, None), Batch.of([])
        nothing.ledger = ledger
        await self._after(trip, number, nothing)
        return trip.outcome

    async def _answer(self, trip: _Trip, queries: Batch) -> None:
        """A step that may write gets each query alone, or one would see what the one before it did to the copy."""
        queries.watermarks = self.event_time.watermarks_of(queries.keys) if self.event_time else None
        is_read_only = all(stage.operator.is_read_only_in_queries for stage in self._all)
        for part in [queries] if is_read_only else singles(queries):
            with ExitStack() as stack:
                for stage in self._all:
                    stack.enter_context(stage.state.for_query(stage.operator.is_read_only_in_queries))
                await self._pass(trip, part, 0)

    async def _pass_in_time(self, trip: _Trip, batch: Batch, event_time: EventTime) -> None:
        row = label = 0
        faults = event_time.bad_clocks
        if self._flow.expiry and batch and not any(time is not None for time in batch.times):
            batch.unusable = (
                "key_expiry goes by the records' time, and the record has none; set the flow's `time`"
            )
        for tick in event_time.advance(batch):
            labels = int(np.searchsorted(batch.labels_due, tick.row, "right"))
            await self._pass(trip, part_of(batch, slice(row, tick.row), slice(label, labels)), 0)
            row, label = tick.row, labels
            for timer in event_time.due(tick):
                await self._fire(trip, timer, int(batch.places[row]))
            if tick.sweeps:
                await self._expire(trip, batch, int(batch.places[row]), event_time)
        await self._pass(
            trip, part_of(batch, slice(row, None), slice(label, None)) if row or label else batch, 0
        )
        if faults := event_time.bad_clocks - faults:
            batch.on_success(lambda: self._flow.meter.count(bad_clocks=faults))

    async def _expire(self, trip: _Trip, batch: Batch, place: int, event_time: EventTime) -> None:
        keys = event_time.expired(self.states)
        for key in keys:
            for number, (name, operator, state, _) in enumerate(self._stages):
                for timer in (
                    event_time.pending(name, key) if state.timers and operator.flushes_timers else ()
                ):
                    await self._fire(trip, timer, place)
                if key in state and type(operator).on_expiry is not Operator.on_expiry:
                    now = Timer(event_time.last_sweep, name, key)
                    id_, call = f"{name}:{key}:expiry@{now.time}", partial(operator.on_expiry, key, state)
                    await self._call(trip, number, now, id_, place, call)
            for state in self.states:
                del state[key]
        batch.on_success(lambda: self._flow.meter.count(expired_keys=len(keys)))

    async def _fire(self, trip: _Trip, timer: Timer, place: int) -> None:
        assert self.event_time
        id_ = self.event_time.take(timer)
        number = next((n for n, stage in enumerate(self._stages) if stage.name == timer.step), None)
        if id_ is None or number is None or timer.key not in (stage := self._stages[number]).state:
            return
        call = partial(stage.operator.on_timer, timer.key, timer.time, stage.state)
        await self._call(trip, number, timer, id_, place, call)

    async def _call(
        self, trip: _Trip, number: int, timer: Timer, id_: str, place: int,
        call: Callable[[], Iterable[Record] | None],
    ) -> None:  # fmt: skip
        """Pass on what a step returns for a key at a time. If it raises, that call becomes a dead letter."""
        assert self.event_time
        key_field = {self._flow.key: timer.key} if self._flow.key else {}
        firing = Batch.of([{"_id": id_, "_time": timer.time, **key_field}], [timer.key])
        firing.ledger, firing.places = trip.outcome.ledger, np.array([place])
        firing.watermarks = self.event_time.watermarks_of(firing.keys)
        if not self._born(trip, _TIMERS, firing, number + 1):
            return
        try:
            records = list(call() or ())
            made = firing.emit([0] * len(records), records)
        except Exception as error:
            if not is_about_the_record(error):
                raise
            raise StepFailure(timer.step, (_TIMERS, id_)) from error
        await self._deliver(trip, number, made)

    async def _deliver(self, trip: _Trip, number: int, made: Batch) -> None:
        """Pass on what a step made outside `process`."""
        await self._pass(trip, await self._after(trip, number, made), number + 1)

    async def _pass(self, trip: _Trip, batch: Batch, first: int) -> None:
        for number in range(first, len(self._stages)):
            if not (size := size_of(batch)):
                return
            if trip.makers is not None and size > 1:
                for single in singles(batch):
                    await self._pass(trip, single, number)
                return
            batch = await self._after(
                trip, number, await self._process(trip, self._stages[number], batch, number)
            )
        if batch.is_query:
            await self._write(trip, self._answers, batch, len(self._stages))

    async def _process(self, trip: _Trip, stage: _Stage, batch: Batch, number: int) -> Batch:
        rejections = batch.ledger.rejections
        before, verdict = len(rejections), None if trip.makers is None else _verdict_on(trip.makers, batch)
        # A step that says what it reads also says what quality its results have.
        batch.ledger.read = set() if batch.qualities and not hasattr(stage.operator, "fields_read") else None
        for part in (batch, batch.labels):
            if part and part.fields.opened is not None:
                # An earlier step may have kept these dicts in its state, or put parts of its state in them.
                part.fields = part.fields.copy()
        try:
            made: Any = await stage.operator.process(batch, stage.state)
            if not isinstance(made, Batch):
                raise StreamcellError(f"`process` of step {stage.name} must return a batch, not {made!r:.40}")
            if made.ledger is not batch.ledger:
                made = adopted(batch, made)
            elif batch.ledger.read:  # it may have written into the dicts
                made.inherit(stage.operator.added_fields)
        except (Exception, asyncio.CancelledError) as error:
            if not is_about_the_record(error) or is_being_cancelled():
                raise
            raise StepFailure(stage.name, verdict) from error
        batch.ledger.read = None
        if made is None:
            raise UntracedRows(stage.name)
        stage.state.rebalance()
        if len(batch):
            trip.outcome.passed.add(stage.name)
        if len(rejections) > before:
            self._note_learning(batch.ledger, before, number)
            if made is batch:  # the step did not return what `reject` gave it
                gone = {rejection.id for rejection in rejections[before:]}
                made = batch.select([row for row, id_ in enumerate(batch.ids) if id_ not in gone])
        return made  # type: ignore[no-any-return]

    async def _after(self, trip: _Trip, number: int, batch: Batch) -> Batch:
        stage, ledger = self._stages[number], batch.ledger
        batch = self._born(trip, stage.name, batch, number + 1)
        if ledger.is_query:
            return batch
        while ledger.sent:
            output, sent = ledger.sent.pop(0)
            if output not in stage.operator.side_outputs:
                raise StreamcellError(
                    f"step {stage.name} sends to {output!r}, which is not in its side_outputs"
                )
            sent.ledger = ledger
            await self._write(trip, [r for r in stage.routes if r.side_output == output], sent, number + 1)
        if stage.routes:
            await self._write(trip, [r for r in stage.routes if not r.side_output], batch, number + 1)
        if self._flow.meter.watchers and size_of(batch) and not ledger.is_replay:
            trip.outcome.outputs.append((stage.name, batch.copy()))
        return batch

    async def _write(self, trip: _Trip, routes: list[Route], batch: Batch, number: int) -> None:
        for route in routes if batch else ():
            parts = [batch]
            if gate := self._gates.get(route.name):
                branch = batch.copy()
                branch.labels, branch.labels_due = None, batch.labels_due[:0]
                parts = [branch] if trip.makers is None else list(singles(branch))
                parts = [await self._process(trip, gate, part, number) for part in parts]
            if not batch.is_replay:
                trip.outcome.writes += [(route.name, part.copy()) for part in parts]

    def _born(self, trip: _Trip, maker: str, batch: Batch, number: int) -> Batch:
        """The batch without the condemned ones among the rows that arise here, before step `number`."""
        if trip.makers is not None:
            trip.makers = dict.fromkeys(batch.ids, maker) | trip.makers
        if trip.verdicts:
            before = len(batch.ledger.rejections)
            batch = batch.reject(_condemned(trip, maker, batch))
            self._note_learning(batch.ledger, before, number)
        return batch

    def _note_learning(self, ledger: Ledger, first: int, number: int) -> None:
        """Sending such a record again would teach the steps before `number` twice, or repeat their output."""
        for index, rejection in enumerate(() if ledger.is_query else ledger.rejections[first:], first):
            if any(s.routes or rejection.key in s.state or None in s.state for s in self._stages[:number]):
                ledger.rejections[index] = rejection._replace(was_learned=True)


def _condemned(trip: _Trip, maker: str, batch: Batch) -> dict[int, str]:
    return {
        row: trip.verdicts[maker, id_] for row, id_ in enumerate(batch.ids) if (maker, id_) in trip.verdicts
    }


def _verdict_on(makers: dict[str, str], alone: Batch) -> Verdict | None:
    if alone.labels:
        return "labels", alone.labels.ids[0]
    id_ = alone.ids[0]
    return (makers[id_], id_) if id_ in makers else None
