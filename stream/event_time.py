"""A task's event time: a watermark for each key, the timers that wait for it, and the expiry of idle keys.

Timers and expiry are looked at only at ticks: rows at which a watermark passes a multiple of the resolution. The task
cuts its batches there, so what happens depends on the order of the records alone.
"""

import heapq
import math
from bisect import insort
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.stream.batch import Batch
from streamcell.stream.contracts import Operator
from streamcell.stream.entries import StateKeeper
from streamcell.stream.flow import Flow
from streamcell.stream.state import Key, KeyedState
from streamcell.stream.watermark import Watermark

_USUAL_LEAP = 86_400_000.0
_SWEEPS_PER_EXPIRY = 20
# A repeating timer catches up by no more than this at one tick, however far the time has leapt.
_MOST_FIRINGS = 1000


class Timer(NamedTuple):
    time: int
    step: str
    key: str


class Tick(NamedTuple):
    row: int
    key: str | None
    """The key whose own watermark has ticked, if any."""
    is_for_all_keys: bool
    sweeps: bool


class KeyTime:
    __slots__ = ("fired", "lag", "seen", "timers", "watermark")

    def __init__(self, leap: float) -> None:
        self.watermark = Watermark(leap)
        self.timers: list[tuple[int, str]] = []
        """Their times and steps, soonest first."""
        self.fired = 0
        self.lag = 0.0
        """How far its clock is behind the task's. While it is silent, its timers go by the task's less this."""
        self.seen = -math.inf
        """The task's time at its latest record."""


class TaskTime:
    """Two watermarks over all keys' records: one for the timers of silent keys, one for expiry."""

    def __init__(self, leap: float, expiry: float) -> None:
        self.watermark, self.for_expiry = Watermark(leap), Watermark(expiry)
        self.last_sweep = -math.inf


def has_timers(operator: Operator) -> bool:
    return type(operator).on_timer is not Operator.on_timer


def needs_event_time(flow: Flow) -> bool:
    operators = [step.operator for step in flow.steps]
    return bool(flow.expiry) or any(each.watermark_leap or has_timers(each) for each in operators)


class EventTime(StateKeeper):
    state: KeyedState

    def __init__(self, flow: Flow) -> None:
        operators = [step.operator for step in flow.steps]
        leaps = [each.watermark_leap or _USUAL_LEAP * has_timers(each) for each in operators]
        self._leap = max(leaps, default=0) or _USUAL_LEAP
        self._resolution = min((each.timer_resolution for each in operators if has_timers(each)), default=0)
        self._expiry = flow.expiry or 0
        # For each key with timers, a time on the task's watermark that is no later than the first is due.
        self._scheduled: dict[str, float] = {}
        self._agenda: list[tuple[float, str]] = []
        self.bad_clocks = 0

    @property
    def state_name(self) -> str:
        return "(time)"

    def new_state(self, key: Key) -> KeyTime | TaskTime:
        return TaskTime(self._leap, self._expiry) if key is None else KeyTime(self._leap)

    def dump_state(self, value: KeyTime | TaskTime) -> Any:
        if isinstance(value, TaskTime):
            return [value.watermark.state(), value.for_expiry.state(), value.last_sweep]
        return [value.watermark.state(), value.timers, value.fired, value.lag, value.seen]

    def load_state(self, key: Key, dumped: Any) -> KeyTime | TaskTime:
        value = self.new_state(key)
        value.watermark.restore(dumped[0])
        if isinstance(value, TaskTime):
            value.for_expiry.restore(dumped[1])
            value.last_sweep = dumped[2]
        else:
            value.timers, (value.fired, value.lag, value.seen) = list(map(tuple, dumped[1])), dumped[2:]
        return value

    def state_bytes(self, value: KeyTime | TaskTime) -> int:
        return 700 + 100 * len(getattr(value, "timers", ()))

    # Watermarks

    def watermarks_of(self, keys: Sequence[str]) -> NDArray[np.float64]:
        return np.array([self.state.peek(key).watermark.now for key in keys], np.float64)

    def advance(self, batch: Batch) -> Iterator[Tick]:
        """Fill the batch's watermarks. At a tick, the caller processes the rows before it and then what is due."""
        batch.watermarks = marks = np.empty(len(batch))
        times = batch.times
        if self._resolution or self._expiry:
            yield from self._advance_in_order(batch.keys, times, marks)
            return
        for key, rows in batch.rows_by_key().items():
            watermark = self.state[key].watermark
            own = []
            for time in map(times.__getitem__, rows):
                if time is not None:
                    self.bad_clocks += watermark.last - time > self._leap
                    watermark.advance(time)
                own.append(watermark.now)
            marks[rows] = own

    def _advance_in_order(
        self, keys: list[str], times: list[Any], marks: NDArray[np.float64]
    ) -> Iterator[Tick]:
        resolution, sweep_every = self._resolution, self._expiry / _SWEEPS_PER_EXPIRY
        task: TaskTime = self.state[None]
        since_tick: set[str] = set()
        current = None
        for row, (key, time) in enumerate(zip(keys, times, strict=True)):
            if key != current:
                own: KeyTime = self.state[key]
                current = key
            has_passed = is_for_key = is_for_all = sweeps = False
            watermark = own.watermark
            if time is not None:
                self.bad_clocks += watermark.last - time > self._leap
                before, is_first = watermark.now, watermark.last == -math.inf
                watermark.advance(time)
                if resolution:
                    is_for_all = _passes(task.watermark.now, task.watermark.advance(time), resolution)
                    has_passed = _passes(before, watermark.now, resolution)
                    if is_first or has_passed:
                        own.lag = self._lag(watermark, task.watermark)
                        self._schedule(key, own)
                    if has_passed:
                        # The rows that are not processed yet may set timers of their own.
                        is_for_key = key in since_tick or bool(
                            own.timers and own.timers[0][0] <= watermark.now
                        )
                if sweep_every:
                    sweeps = abs(task.for_expiry.advance(time) - task.last_sweep) >= sweep_every
            own.seen, marks[row] = task.for_expiry.now, watermark.now
            if is_for_key or is_for_all or sweeps:
                yield Tick(row, key if has_passed else None, is_for_all, sweeps)
                since_tick.clear()
                current = None
            since_tick.add(key)

    def _lag(self, own: Watermark, task: Watermark) -> float:
        """The record before this one counts too, for a slow clock may be what holds the task's watermark back."""
        latest = max(own.last, own.before_last)
        neighbour = task.before_last - latest
        return max(0.0, task.now - latest, neighbour if neighbour <= self._leap else 0.0)

    # Timers

    def set(self, step: str, key: str, time: int) -> None:
        own: KeyTime = self.state[key]
        if (time, step) not in own.timers:
            insort(own.timers, (time, step))
            self._schedule(key, own)

    def cancel(self, step: str, key: str, time: int | None) -> None:
        if key in self.state:
            own: KeyTime = self.state[key]
            own.timers = [(at, name) for at, name in own.timers if name != step or time not in (None, at)]

    def due(self, tick: Tick) -> Iterator[Timer]:
        """Soonest first. The caller fires each before it asks for the next, for a timer may set another."""
        if not self._resolution:
            return
        now = self.state.peek(None).watermark.now if tick.is_for_all_keys else -math.inf
        keys = set() if tick.key is None else {tick.key}
        while self._agenda and self._agenda[0][0] <= now:
            time, key = heapq.heappop(self._agenda)
            if self._scheduled.get(key) == time:
                del self._scheduled[key]
                keys.add(key)

        def next_of(key: str, fired: int) -> list[tuple[Timer, int]]:
            # As a write, so that a rollback puts the key on the agenda again.
            own: KeyTime = self.state[key] if key in self.state else KeyTime(self._leap)
            reach = max(own.watermark.now if key == tick.key else -math.inf, now - own.lag)
            if own.timers and own.timers[0][0] <= reach and fired < _MOST_FIRINGS:
                return [(Timer(*own.timers[0], key), fired)]
            self._schedule(key, own)
            return []

        waiting = sorted(found for key in keys for found in next_of(key, 0))
        while waiting:
            timer, fired = heapq.heappop(waiting)
            yield timer
            for found in next_of(timer.key, fired + 1):
                heapq.heappush(waiting, found)

    def pending(self, step: str, key: str | None = None) -> list[Timer]:
        keys = self._scheduled if key is None else [key]
        timers = (Timer(time, name, own) for own in keys for time, name in self.state.peek(own).timers)
        return sorted(timer for timer in timers if timer.step == step)

    def take(self, timer: Timer) -> str | None:
        """Remove a timer that is being fired. Returns an id for that firing, or None if it has been cancelled."""
        if (timer.time, timer.step) not in self.state.peek(timer.key).timers:
            return None
        own: KeyTime = self.state[timer.key]
        own.timers.remove((timer.time, timer.step))
        own.fired += 1
        return f"{timer.step}:{timer.key}:{own.fired}@{timer.time}"

    def reschedule(self, keys: Iterable[Key]) -> None:
        """These keys' timers were loaded or rolled back."""
        for key in keys if self._resolution else ():
            if key is not None:
                self._schedule(key, self.state.peek(key))

    def _schedule(self, key: str, own: KeyTime) -> None:
        if own.timers and (time := own.timers[0][0] + own.lag) < self._scheduled.get(key, math.inf):
            self._scheduled[key] = time
            heapq.heappush(self._agenda, (time, key))

    # Expiry

    @property
    def last_sweep(self) -> int:
        return int(self.state.peek(None).last_sweep)

    def expired(self, states: Iterable[KeyedState]) -> list[str]:
        """The keys that had been idle too long at the last sweep too, so that no one leap of a clock deletes any."""
        task: TaskTime = self.state[None]
        now = task.for_expiry.now
        horizon, task.last_sweep = min(now, task.last_sweep) - self._expiry, now
        expired = []
        for key in {key for state in states for key in state if key is not None}:
            seen = self.state.peek(key).seen
            if not -math.inf < seen <= now:
                self.state[key].seen = now
            elif seen <= horizon:
                expired.append(key)
        return sorted(expired)


def _passes(before: float, now: float, resolution: int) -> bool:
    return now != before and (before == -math.inf or now // resolution != before // resolution)
