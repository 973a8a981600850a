"""The kernels that find a late label's sample.

A moment is a count of the samples of one call: at moment m, those before the m-th have been seen. Each label is
decided from what had been seen by some moment, so the outcome does not depend on where calls begin and end.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.jit import kernel
from streamcell.operators.learning.learner import DUE, LABEL, RECEIPT, REPLACES, Floats
from streamcell.operators.preparation.watermark import ELAPSED, NOW, tick
from streamcell.operators.soft_sensor.labels import (
    DEAD_TIME,
    DELAY,
    EVENT_WIDTH,
    FATE,
    FIRST,
    ID,
    INSTANT,
    LEARNS,
    MAX_WAIT,
    MAX_WAITING,
    TIME,
    TOLERANCE,
    WINDOW,
    Counts,
    fate_of,
)
from streamcell.operators.soft_sensor.meter import BAD_SAMPLE, FROZEN, LEARNED, REPEATED, UNMATCHED

Rows = NDArray[np.int32]

# A waiting sample has TIME and ID, then the clock's ELAPSED when it came, and the fate of a label for it. The
# last two columns index the ids: where its run of one id starts, and where the bucket's previous run ends.
STAMP, SAMPLE_FATE, _RUN_START, _LINK = range(2, 6)
SAMPLE_WIDTH, STORED_SAMPLE_WIDTH = 6, 4

# Times are indexed by the least and greatest in each block of samples, for they need not be in order.
BLOCK = 256

# Columns of a claim, which is a label in search of its sample. WHERE is an instant, an id or a row number, as
# KIND says. MET is the order in which claims met their samples, or one of the two values below.
ARRIVAL, KIND, WHERE, TARGET, CLAIMED, DEADLINE, SERIAL, TRIED, MET, FROM, TO, WINDOW_END = range(12)
CLAIM_WIDTH = 12
AT_TIME, WITH_ID, OF_ROW = range(3)
WAITING, LOST = -1, -2

# Columns of the moments: the oldest sample still waiting, the clock, and the next moment that is not frozen.
OLDEST, _CLOCK, _THAW = range(3)


@kernel()
def index(samples: Floats, blocks: Floats, buckets: Rows, start: int, end: int) -> None:
    for row in range(start, end):
        time, name, block = samples[row, TIME], samples[row, ID], row // BLOCK
        if time < blocks[block, 0]:
            blocks[block, 0] = time
        if time > blocks[block, 1]:
            blocks[block, 1] = time
        if name >= 0:
            bucket = int(name) % len(buckets)
            if row and samples[row - 1, ID] == name:
                samples[row, _RUN_START] = samples[row - 1, _RUN_START]
                samples[row, _LINK] = samples[row - 1, _LINK]
            else:
                samples[row, _RUN_START], samples[row, _LINK] = row, buckets[bucket]
            buckets[bucket] = row


@kernel()
def enter(
    samples: Floats, clock: Floats, rules: Floats, oldest: int, start: int, inputs: Floats, facts: Floats
) -> Floats:
    """Add samples from row `start` on, and let old ones expire. Returns the moments."""
    count = len(facts)
    moments = np.empty((count + 1, 3))
    moments[0, OLDEST], moments[0, _CLOCK] = oldest, clock[NOW]
    for new in range(count):
        row = start + new
        samples[row, TIME], samples[row, ID] = facts[new, TIME], facts[new, ID]
        samples[row, SAMPLE_FATE] = fate_of(inputs, facts, new)
        caught_up = tick(clock, facts[new, TIME], rules[MAX_WAIT])
        for recent in range(max(oldest, row + 1 - max(caught_up, 1)), row + 1):
            samples[recent, STAMP] = clock[ELAPSED]
        while oldest < row and (
            row - oldest >= rules[MAX_WAITING] or clock[ELAPSED] - samples[oldest, STAMP] > rules[MAX_WAIT]
        ):
            oldest += 1
        moments[new + 1, OLDEST], moments[new + 1, _CLOCK] = oldest, clock[NOW]
    thaw = count + 1
    for moment in range(count, -1, -1):
        if start + moment == 0 or samples[start + moment - 1, SAMPLE_FATE] != FROZEN:
            thaw = moment
        moments[moment, _THAW] = thaw
    return moments


@kernel()
def _first_between(samples: Floats, blocks: Floats, row: int, end: int, low: float, high: float) -> int:
    """The first row from `row` on with a time from `low` to `high`, or `end`."""
    while row < end:
        if blocks[row // BLOCK, 1] < low or blocks[row // BLOCK, 0] > high:
            row += BLOCK - row % BLOCK
        elif low <= samples[row, TIME] <= high:
            return row
        else:
            row += 1
    return end


@kernel()
def _nearest(samples: Floats, blocks: Floats, start: int, end: int, instant: float, tolerance: float) -> int:
    """The row nearest in time, a usable one before any other, or -1."""
    best, best_cost = -1, math.inf
    # The blocks around the instant go first, so that most others need no look.
    for is_around in (True, False):
        for block in range(start // BLOCK, (end + BLOCK - 1) // BLOCK):
            gap = max(blocks[block, 0] - instant, instant - blocks[block, 1])
            if (gap <= 0) != is_around or gap > min(tolerance, best_cost):
                continue
            for row in range(max(start, block * BLOCK), min(end, (block + 1) * BLOCK)):
                cost = abs(samples[row, TIME] - instant)
                if cost <= tolerance:
                    cost += (tolerance + 1.0) * (samples[row, SAMPLE_FATE] == BAD_SAMPLE)
                    if cost < best_cost or (cost == best_cost and row < best):
                        best, best_cost = row, cost
    return best


@kernel()
def _place(
    claim: Floats, samples: Floats, blocks: Floats, rules: Floats, start: int, end: int, instant: float
) -> bool:
    """Point a claim at the samples among these rows that it describes, if there are any."""
    tolerance, window = rules[TOLERANCE], rules[WINDOW]
    if not window:
        claim[FROM] = claim[TO] = _nearest(samples, blocks, start, end, instant, tolerance)
        return bool(claim[TO] >= 0)
    opening = instant - window + 1.0
    earliest, latest = math.inf, -math.inf
    claim[FROM] = row = _first_between(samples, blocks, start, end, opening, instant)
    while row < end:
        earliest, latest = min(earliest, samples[row, TIME]), max(latest, samples[row, TIME])
        claim[TO] = row
        row = _first_between(samples, blocks, row + 1, end, opening, instant)
    claim[WINDOW_END] = instant
    # The mean of a small part of the window is not what the label measured.
    return bool(latest - earliest + 2.0 * tolerance >= 0.5 * window)


@kernel()
def _runs_with_id(
    samples: Floats, buckets: Rows, name: float, oldest: int, seen: int
) -> tuple[int, int, int]:
    """The first and last row of the latest run with this id before row `seen`, and the id's next row; or -1."""
    following = -1
    row = int(buckets[int(name) % len(buckets)])
    while row >= oldest:
        if samples[row, ID] == name:
            first = max(int(samples[row, _RUN_START]), oldest)
            if first < seen:
                return first, min(row, seen - 1), following
            following = first
        row = int(samples[row, _LINK])
    return -1, -1, following


@kernel()
def match(
    claims: Floats, samples: Floats, blocks: Floats, buckets: Rows, rules: Floats, moments: Floats, start: int
) -> None:
    """Fill in MET for claims in order of arrival, and the samples of those that met theirs.

    A claim waits for its sample until its deadline, or until `max_waiting` more claims have arrived.
    """
    count = len(moments) - 1
    end = start + count
    latest_time, latest_clock = -math.inf, moments[0, _CLOCK]
    for new in range(count):
        if samples[start + new, TIME] > latest_time:
            latest_time = samples[start + new, TIME]
        latest_clock = max(latest_clock, moments[new + 1, _CLOCK])

    for number in range(len(claims)):
        claim = claims[number]
        where, moment = claim[WHERE], int(claim[ARRIVAL])
        claim[WINDOW_END] = math.nan
        if claim[KIND] == OF_ROW:
            ready = max(moment, where + 1 + rules[DELAY] - start)
            claim[MET], claim[FROM], claim[TO] = 2 * ready if ready <= count else WAITING, where, where
            continue

        newer = claims[-1, SERIAL] - claim[SERIAL] - rules[MAX_WAITING]
        limit = int(claims[max(number, len(claims) - 1 - int(newer)), ARRIVAL]) if newer >= 0 else count
        claim[MET] = LOST if newer >= 0 else WAITING
        if not claim[TRIED]:
            moment = int(moments[moment, _THAW])
            if moment > limit:
                continue
            if math.isnan(claim[DEADLINE]):
                clock = moments[moment, _CLOCK]
                claim[DEADLINE] = clock + rules[MAX_WAIT] if clock > -math.inf else math.inf
        oldest, seen = int(moments[moment, OLDEST]), start + moment

        # `decisive` is the sample, yet to be seen at arrival, that settles the claim.
        decisive, first, last = end, -1, -1
        if claim[KIND] == WITH_ID:
            first, last, following = _runs_with_id(samples, buckets, where, oldest, seen)
            is_decided = last >= 0
            if not is_decided and following >= 0:
                decisive = first = last = following
        else:
            horizon = where + rules[MAX_WAIT]
            is_decided = not claim[TRIED] and seen > oldest
            if is_decided and not where <= samples[seen - 1, TIME] <= horizon:
                is_decided = _first_between(samples, blocks, oldest, seen, where, horizon) < seen
            if not is_decided and where <= latest_time:
                decisive = _first_between(samples, blocks, seen, end, where, horizon)
        claim[TRIED] = 1

        if not is_decided:
            if claim[DEADLINE] < latest_clock:
                for later in range(moment, decisive - start + 1):
                    if moments[later, _CLOCK] > claim[DEADLINE]:
                        claim[MET], limit = LOST, -1
                        break
            if decisive - start >= limit:
                continue
            moment = decisive - start + 1
            oldest, seen = int(moments[moment, OLDEST]), start + moment

        claim[FROM], claim[TO] = first, last
        if claim[KIND] == AT_TIME or rules[DEAD_TIME] or rules[WINDOW]:
            instant = where if claim[KIND] == AT_TIME else samples[last, TIME] - rules[DEAD_TIME]
            if math.isnan(instant) or not _place(claim, samples, blocks, rules, oldest, seen, instant):
                claim[MET] = LOST
                continue
        # A sample that only showed the label's time to have passed is answered knowing the label.
        claim[MET] = 2 * moment - (not is_decided and claim[TO] < decisive)


@kernel()
def settle(
    claims: Floats, target: int, samples: Floats, given: Floats, rules: Floats, counts: Counts
) -> Floats:
    """The events of one target's claims, which are sorted by MET. `given` has each sample's label so far."""
    events = np.empty((len(claims), EVENT_WIDTH))
    found = 0
    for claim in claims:
        if claim[TARGET] != target or claim[MET] == WAITING:
            continue
        if claim[MET] == LOST:
            counts[UNMATCHED] += 1
            continue
        first, last, instant = int(claim[FROM]), int(claim[TO]), claim[WINDOW_END]
        if given[last] == claim[CLAIMED]:
            counts[REPEATED] += 1
            continue
        fate = BAD_SAMPLE if rules[LEARNS] else FROZEN
        for row in range(first, last + 1):
            if math.isnan(instant) or instant - rules[WINDOW] < samples[row, TIME] <= instant:
                if samples[row, SAMPLE_FATE] == FROZEN:
                    fate = FROZEN
                elif samples[row, SAMPLE_FATE] == LEARNED and fate != FROZEN:
                    fate = LEARNED
        event = events[found]
        event[DUE], event[RECEIPT], event[LABEL] = claim[MET] // 2, last, claim[CLAIMED]
        event[REPLACES], event[FIRST], event[INSTANT], event[FATE] = given[last], first, instant, fate
        given[last] = claim[CLAIMED]
        found += 1
    return events[:found]
