"""The first layer: each input is judged by its own history.

The history is a ring with a row for each sample, in float32. A value that cannot be trusted is NaN there, so a
hole stays known. Its last column counts the rows since the last gap in time.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning.learner import (
    FROZEN,
    HOLE,
    LARGEST_NUMBER,
    MISSING,
    NO_REASON,
    OUT_OF_RANGE,
    SPIKE,
)
from streamcell.operators.learning.pace import PACE, note_interval
from streamcell.operators.learning.records import Record, Records, record_type
from streamcell.operators.learning.ties import TIE
from streamcell.stream.jit import inlined, inner

Ring = NDArray[np.float32]

CONFIRMING_ROWS = 3  # an input that stays away for this many has really gone there
FIRST_ROWS = 8  # which are judged together, as they have no history
TAP_STAGES = 8
_FEWEST_MOVES = 20  # before which nothing is known of how long an input rests
_LARGEST_FLOAT32 = 3e38
# Of a leap: in any units, and in the input's own size.
_ABSURD_SIZE, _ABSURD_SIZES, _STILL_SIZES = 1e18, 1e9, 1e4

# What all units share about an input column. `effect` is how far it moves the value, in usual errors.
# At 0 it does not matter, and its faults are bridged in silence. `surprises` is the share of recent labels that
# surprised while it was unusually low, and while it was unusually high.
COLUMN = record_type(
    "source",
    "depth",
    "is_change",
    "is_average",
    "is_indicator",
    "low",
    "high",
    "effect",
    surprises=2,
    tie=TIE,
)
UNKNOWN_EFFECT = 50.0

# One unit's knowledge of a column. `trusted` is its last value that passed, and `leaps` are the values since.
# `agreeing` and what follows describe the labels' errors while it seems frozen.
CHECK = record_type(
    "trusted", "previous", "largest_step", "moves", "leaping", "still", "longest_rest", "is_resting",
    "last_fault", "agreeing", "mean_error", "error_variance", leaps=CONFIRMING_ROWS, taps=TAP_STAGES,
)  # fmt: skip

CLOCK = record_type("time", "scans", "interval", "longest_interval", "since_gap", pace=PACE)


def new_checks(count: int) -> Records:
    checks = np.zeros(count, CHECK)
    checks["trusted"] = checks["previous"] = np.nan
    checks["last_fault"] = -np.inf
    return checks


@inlined
def tick(clock: Record, time: float, tuning: Record) -> bool:
    """Note a row's time. True if rows are missing before it."""
    interval, is_gap = time - clock.time, False
    if clock.scans > 0 and interval > 0:
        # Where scans come unevenly, only an interval far beyond the longest is a gap.
        limit = max(tuning.gap_scans * clock.interval, 2.0 * clock.longest_interval)
        is_gap = clock.scans > FIRST_ROWS and interval > limit
        longest = clock.longest_interval * (1.0 - 1.0 / tuning.step_memory)
        clock.longest_interval = 1.2 * longest if is_gap else max(longest, interval)
        if not is_gap:
            clock.interval += (interval - clock.interval) / min(clock.scans, 200.0)
        clock.scans += 1.0
    if clock.scans > 0 and not (is_gap or math.isnan(interval)):
        note_interval(clock.pace, interval)
    if not math.isnan(time):
        clock.time, clock.scans = time, max(clock.scans, 1.0)
    clock.since_gap = 0.0 if is_gap else clock.since_gap
    return is_gap


@inlined
def leap_limit(column: Record, check: Record, row: float, tuning: Record) -> float:
    if row < FIRST_ROWS or column.is_indicator or math.isnan(check.trusted):
        return math.inf
    return float(tuning.spike_steps * (1.0 + 8.0 / (check.moves + 1.0)) * check.largest_step)


@inlined
def plain_fault(column: Record, check: Record, value: float, tuning: Record) -> int:
    """The faults that show without knowing the next rows, and so in a query too."""
    if not abs(value) <= LARGEST_NUMBER:
        return MISSING
    if not column.low <= value <= column.high:
        return OUT_OF_RANGE
    if (
        value == check.previous
        and check.moves >= _FEWEST_MOVES
        and not (check.is_resting or column.is_indicator)
    ):
        youth = 1.0 + _FEWEST_MOVES / check.moves
        if check.still >= tuning.frozen_rows + tuning.frozen_rests * youth * check.longest_rest:
            return FROZEN
    return NO_REASON


@inlined
def admit(
    check: Record, ring: Ring, at: int, value: float, fault: int, limit: float, row: float, tuning: Record
) -> int:
    """Enter a value in the history. Returns its fault; -1 if it has none and confirms a leap."""
    slot = int(row) % len(ring)
    if fault != NO_REASON and fault != FROZEN:
        _reject_leaps(check, ring, slot, at, row)
        ring[slot, at], check.last_fault = math.nan, row
        return fault
    if value == check.previous:
        check.still += 1.0
    else:
        # A freeze must not become the measure of the next one.
        was_frozen = check.last_fault == row - 1.0 and check.still > tuning.frozen_rows
        was_frozen &= not (check.agreeing >= tuning.resting_labels and check.error_variance < 2.0)
        longest = check.longest_rest
        check.longest_rest = max(longest, min(check.still, 1.5 * longest) if was_frozen else check.still)
        check.moves += not math.isnan(check.previous)
        check.still = check.is_resting = check.agreeing = 0.0
    step, local_step = abs(value - check.trusted), abs(value - check.previous)
    check.previous = value
    if fault == FROZEN or (step > limit and _is_error_code(check, step)):
        _reject_leaps(check, ring, slot, at, row)
        ring[slot, at], check.last_fault = math.nan, row
        return fault or SPIKE
    if step > limit:
        check.leaps[int(check.leaping)] = value
        check.leaping += 1.0
        if check.leaping < CONFIRMING_ROWS:
            ring[slot, at] = _short(min(max(value, check.trusted - limit), check.trusted + limit))
            return SPIKE
        for back in range(CONFIRMING_ROWS):
            ring[slot - back, at] = _short(check.leaps[CONFIRMING_ROWS - 1 - back])
        # One leap, perhaps of a broken transmitter, makes the next only a little more usual.
        check.largest_step = max(2.0 * check.largest_step, min(local_step, 0.5 * step)) or step
        check.trusted, check.leaping = value, 0.0
        return -1
    _reject_leaps(check, ring, slot, at, row)
    if step > 0.0:
        check.largest_step = max(check.largest_step * (1.0 - 1.0 / tuning.step_memory), step)
    ring[slot, at], check.trusted = _short(value), value
    return NO_REASON


@inlined
def _is_error_code(check: Record, step: float) -> bool:
    """A leap that no plant makes; or one to a dead stop, of an input that never rests. Waiting cannot confirm it."""
    size = abs(check.trusted) + check.largest_step
    if step > _ABSURD_SIZE and step > _ABSURD_SIZES * size:
        return True
    is_restless = check.moves >= _FEWEST_MOVES and check.longest_rest < check.still
    return bool(check.still and (is_restless or step > _STILL_SIZES * size > 0.0))


@inlined
def _reject_leaps(check: Record, ring: Ring, slot: int, at: int, row: float) -> None:
    if check.leaping:
        for back in range(1, int(check.leaping) + 1):
            ring[slot - back, at] = math.nan
        if check.largest_step == 0.0:  # A switch that flicks is believed the second time.
            check.largest_step = abs(check.leaps[0] - check.trusted)
        check.leaping, check.last_fault = 0.0, row - 1.0


@inlined
def _short(value: float) -> float:
    return min(max(value, -_LARGEST_FLOAT32), _LARGEST_FLOAT32)


@inner
def review_start(check: Record, ring: Ring, at: int, first_row: int) -> None:
    """Judge the first rows by one another: one or two that lie very far from the rest are spikes."""
    largest, last, spikes = 0.0, math.nan, 0
    start = first_row % len(ring) - len(ring)  # a negative index counts from the end
    for row in range(FIRST_ROWS):
        value, nearest, second, low, high = ring[start + row, at], math.inf, math.inf, math.inf, -math.inf
        for other in range(FIRST_ROWS):
            distance = abs(ring[start + other, at] - value)
            if other != row and distance < second:
                nearest, second = min(nearest, distance), max(nearest, distance)
        for other in range(FIRST_ROWS):
            if abs(ring[start + other, at] - value) >= second:
                low, high = min(low, ring[start + other, at]), max(high, ring[start + other, at])
        if 0.0 < 10.0 * (high - low) < second < math.inf:
            spikes |= 1 << row
        elif not math.isnan(value):
            largest, last = (largest if math.isnan(last) else max(largest, abs(value - last))), value
    for row in range(FIRST_ROWS):
        if spikes >> row & 1:
            ring[start + row, at] = math.nan
    if spikes:
        check.largest_step, check.trusted = largest, last


@inlined
def past(ring: Ring, rows: float, row: float, at: int) -> Any:
    """An earlier value, of a ring that has taken `rows`. NaN if it is in a hole, or forgotten."""
    return ring[int(row) % len(ring), at] if max(rows - len(ring), 0.0) <= row < rows else math.nan


@inlined
def derived_fault(column: Record, source: Record, ring: Ring, row: float, since_gap: float) -> int:
    """Whether a lag, an average or a change of the next row reaches into a hole."""
    if column.depth > since_gap:
        return HOLE
    if column.is_average or column.depth >= len(ring):
        return HOLE if row - source.last_fault <= column.depth else NO_REASON
    is_hole = math.isnan(ring[int(row - column.depth) % len(ring), int(column.source)])
    return HOLE if is_hole and row >= column.depth else NO_REASON


@inlined
def weigh_rest(check: Record, error: float, tuning: Record) -> bool:
    """Take a label's error, in usual ones, as evidence on an input that seems frozen. True if all so far agree."""
    check.agreeing += 1.0
    rate, step = max(1.0 / check.agreeing, 1.0 / (check.still + 1.0)), error - check.mean_error
    check.mean_error += rate * step
    check.error_variance = (1.0 - rate) * (check.error_variance + rate * step * step)
    is_long = check.agreeing >= tuning.resting_labels and check.still >= tuning.resting_rows
    check.is_resting = is_long and check.error_variance < 4.0
    return bool(check.error_variance + check.mean_error**2 < 4.0)
