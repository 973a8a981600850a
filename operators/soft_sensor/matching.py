"""The kernels that find a late label's sample: an as-of join by time, or a hash join by id.

A moment is a count of the samples of one call: at moment m, those before the m-th have been seen. Each label is
decided from what had been seen by some moment, so the outcome does not depend on where calls begin and end.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.soft_sensor.layouts import (
    AT_TIME,
    FROZEN,
    MATCHED,
    OF_ROW,
    PENDING,
    UNMATCHED,
    WITH_ID,
    Struct,
    Structs,
    layout,
)
from streamcell.stream.jit import inner, quick
from streamcell.stream.quality import BAD_INPUT

Rows = NDArray[np.int32]

# Times are indexed by the least and greatest in each block of samples, for they need not be in order.
BLOCK = 256
TIME_SPAN = layout(least=float, greatest=float)
MOMENT = layout(
    oldest=int,  # the first sample that still waits
    watermark=float,
    thaw=int,  # the next moment that is not frozen
)


@quick
def index(samples: Structs, blocks: Structs, buckets: Rows, count: int) -> None:
    for row in range(count):
        _index(samples, blocks, buckets, row)


@inner
def _index(samples: Structs, blocks: Structs, buckets: Rows, row: int) -> None:
    sample, block = samples[row], blocks[row // BLOCK]
    if sample.time < block.least:
        block.least = sample.time
    if sample.time > block.greatest:
        block.greatest = sample.time
    if sample.id >= 0:
        bucket = int(sample.id) % len(buckets)
        if row and samples[row - 1].id == sample.id:
            sample.run_start, sample.link = samples[row - 1].run_start, samples[row - 1].link
        else:
            sample.run_start, sample.link = row, buckets[bucket]
        buckets[bucket] = row


@inner
def _has_expired(sample: Struct, watermark: float, max_wait: float) -> bool:
    """Its own time alone would not do, for that may be wrong; nor the watermark of then, which lags an outage."""
    return bool(abs(watermark - sample.watermark) > max_wait and not abs(watermark - sample.time) <= max_wait)


@inner
def add_sample(
    samples: Structs, blocks: Structs, buckets: Rows, rules: Struct, oldest: int, row: int, new: Struct
) -> int:
    """And let old ones expire. Returns the oldest left."""
    samples[row] = new
    if new.watermark == -math.inf and row:  # it has only begun, maybe after an upgrade
        samples[row].watermark = samples[row - 1].watermark
    watermark = samples[row].watermark
    while oldest < row and (
        row - oldest >= rules.max_waiting or _has_expired(samples[oldest], watermark, rules.max_wait)
    ):
        oldest += 1
    _index(samples, blocks, buckets, row)
    return oldest


@quick
def enter(
    samples: Structs, blocks: Structs, buckets: Rows, rules: Struct, oldest: int, start: int, new: Structs,
    moments: Structs,
) -> int:  # fmt: skip
    """Add samples from row `start` on, and write the moments. Returns the oldest sample left."""
    count = len(new)
    moments[0].oldest, moments[0].watermark = oldest, samples[start - 1].watermark if start else -math.inf
    for place in range(count):
        oldest = add_sample(samples, blocks, buckets, rules, oldest, start + place, new[place])
        moments[place + 1].oldest, moments[place + 1].watermark = oldest, samples[start + place].watermark
    thaw = count + 1
    for moment in range(count, -1, -1):
        if start + moment == 0 or samples[start + moment - 1].barred != FROZEN:
            thaw = moment
        moments[moment].thaw = thaw
    return oldest


@inner
def _first_between(samples: Structs, blocks: Structs, row: int, end: int, low: float, high: float) -> int:
    """The first row from `row` on with a time from `low` to `high`, or `end`."""
    while row < end:
        if blocks[row // BLOCK].greatest < low or blocks[row // BLOCK].least > high:
            row += BLOCK - row % BLOCK
        elif low <= samples[row].time <= high:
            return row
        else:
            row += 1
    return end


@inner
def _nearest(
    samples: Structs, served: Structs, blocks: Structs, start: int, end: int, instant: float, tolerance: float
) -> int:
    """The row nearest in time, or -1. Given what was `served`, one that had a value goes before any other."""
    best, best_cost = -1, math.inf
    # The blocks around the instant go first, so that most others need no look.
    for is_around in (True, False):
        for block in range(start // BLOCK, (end + BLOCK - 1) // BLOCK):
            gap = max(blocks[block].least - instant, instant - blocks[block].greatest)
            if (gap <= 0) != is_around or gap > min(tolerance, best_cost):
                continue
            for row in range(max(start, block * BLOCK), min(end, (block + 1) * BLOCK)):
                cost = abs(samples[row].time - instant)
                if cost <= tolerance:
                    if len(served) and served[row].quality == BAD_INPUT:
                        cost += tolerance + 1.0
                    if cost < best_cost or (cost == best_cost and row < best):
                        best, best_cost = row, cost
    return best


@quick
def choose(label: Struct, samples: Structs, served: Structs, blocks: Structs, rules: Struct) -> None:
    """Of the samples that a label might take, now answered, give it the nearest that the model could use."""
    if not (rules.window or math.isnan(label.instant)):
        row = _nearest(samples, served, blocks, label.first, label.last + 1, label.instant, rules.tolerance)
        label.first = label.last = row


@inner
def _place(
    label: Struct, samples: Structs, served: Structs, blocks: Structs, rules: Struct, start: int, end: int
) -> bool:
    """Point a label at the samples among these rows that its instant describes, if there are any."""
    instant = label.instant
    if not rules.window:
        row = _nearest(samples, served[:0], blocks, start, end, instant, rules.tolerance)
        # Only the model knows whether it needs the input that is missing.
        label.first, label.last = (start, end - 1) if row >= 0 and samples[row].has_gap else (row, row)
        return row >= 0
    opening = instant - rules.window + 1.0
    earliest, latest = math.inf, -math.inf
    label.first = row = _first_between(samples, blocks, start, end, opening, instant)
    while row < end:
        earliest, latest = min(earliest, samples[row].time), max(latest, samples[row].time)
        label.last = row
        row = _first_between(samples, blocks, row + 1, end, opening, instant)
    # The mean of a small part of the window is not what the label measured.
    return bool(latest - earliest + 2.0 * rules.tolerance >= 0.5 * rules.window)


@inner
def _run_with_id(samples: Structs, buckets: Rows, name: float, oldest: int, seen: int) -> tuple[int, int]:
    """The first and last row of the id's latest run that starts before row `seen`, else of its next; or -1."""
    first = last = -1
    row = int(buckets[int(name) % len(buckets)])
    while row >= oldest:
        if samples[row].id == name:
            first, last = max(int(samples[row].run_start), oldest), row
            if first < seen:
                break
        row = int(samples[row].link)
    return first, last


@quick
def match(
    labels: Structs,
    samples: Structs,
    served: Structs,
    blocks: Structs,
    buckets: Rows,
    rules: Struct,
    moments: Structs,
    start: int,
    is_last: bool,
) -> int:
    """Decide the labels that can be, which are in order of arrival. Returns how many stay PENDING.

    A label waits for its sample until its deadline, or until `max_waiting` more labels have arrived.
    `is_last` says that no more samples will come.
    """
    count, pending = len(moments) - 1, 0
    end = start + count
    latest_time, latest_watermark = -math.inf, moments[0].watermark
    for place in range(count):
        if samples[start + place].time > latest_time:
            latest_time = samples[start + place].time
        latest_watermark = max(latest_watermark, moments[place + 1].watermark)

    for number in range(len(labels)):
        label = labels[number]
        where, moment = label.where, int(label.arrival)
        if label.outcome != PENDING:
            continue
        if label.kind == OF_ROW:
            ready = moment if is_last else max(moment, int(where) + 1 + rules.delay - start)
            if ready <= count:
                label.outcome, label.met, label.cause = MATCHED, 2 * ready, -max(ready, 1)
                label.first = label.last = int(where)
            pending += ready > count
            continue

        # It must be decided by the moment `limit`, at which the label `newer` may push it out.
        excess = labels[-1].serial - label.serial - rules.max_waiting
        newer = labels[max(number, len(labels) - 1 - max(excess, 0))]
        limit = int(newer.arrival) if excess >= 0 else count
        if not label.is_tried:
            moment = int(moments[moment].thaw)
        is_decided, decisive, first, last = False, end, -1, -1
        if moment <= limit:
            oldest, seen = int(moments[moment].oldest), start + moment
            if math.isnan(label.deadline):
                now = moments[moment].watermark
                label.deadline = now + rules.max_wait if now > -math.inf else math.inf
            # `decisive` is the sample, yet to be seen at arrival, that decides the label.
            if label.kind == WITH_ID:
                first, last = _run_with_id(samples, buckets, where, oldest, seen)
                is_decided = 0 <= first < seen and (is_last or not label.is_tried)
                if is_decided:
                    last = min(last, seen - 1)
                elif first >= 0:
                    # A label that came before its lot waits for the whole lot.
                    decisive = last + 1
            else:
                horizon = where + rules.max_wait
                is_decided = not label.is_tried and seen > oldest
                if is_decided and not where <= samples[seen - 1].time <= horizon:
                    is_decided = _first_between(samples, blocks, oldest, seen, where, horizon) < seen
                if not is_decided and where <= latest_time:
                    decisive = _first_between(samples, blocks, seen, end, where, horizon)
            label.is_tried = True
            if not is_decided and label.deadline < latest_watermark:
                for later in range(moment, min(decisive - start, limit) + 1):
                    if moments[later].watermark > label.deadline:
                        label.outcome, moment = UNMATCHED, later
                        break

        if label.outcome == PENDING and not is_decided:
            if moment > limit or decisive - start >= limit:
                if excess >= 0:
                    label.outcome, label.cause = UNMATCHED, newer.cause
                pending += excess < 0
                continue
            moment = decisive - start + 1
        if moment > label.arrival:
            label.cause = -moment
        if label.outcome == UNMATCHED:
            continue

        # The sample that ends a lot expires none of it.
        oldest, seen = (
            int(moments[moment - (label.kind == WITH_ID and not is_decided)].oldest),
            start + moment,
        )
        label.first, label.last, label.outcome = max(first, oldest), last, MATCHED
        if label.kind == AT_TIME or rules.dead_time or rules.window:
            label.instant = where if label.kind == AT_TIME else samples[last].time - rules.dead_time
            if math.isnan(label.instant) or not _place(label, samples, served, blocks, rules, oldest, seen):
                label.first, label.last, label.outcome = -1, -1, UNMATCHED
                continue
        label.needs_answers = label.first != label.last
        # A sample that only showed the label's time to have passed is answered knowing the label.
        label.met = 2 * moment - (not is_decided and label.last < decisive)
    return pending
