"""One target's labels: which of those in the samples are new, and how the served values compare with them."""

import math

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.jit import kernel
from streamcell.operators.learning.learner import (
    DUE,
    LABEL,
    LARGEST_NUMBER,
    QUALITY,
    RECEIPT,
    REPLACES,
    SCHEDULE_WIDTH,
    SERVED,
    STALE,
    WARMING_UP,
    Floats,
)
from streamcell.operators.soft_sensor.meter import (
    BAD_SAMPLE,
    CORRECTED,
    FROZEN,
    HOLD_LAST_ERROR,
    LEARNED,
    NOT_A_NUMBER,
    OUT_OF_RANGE,
    REPEATED,
    SCORED,
    SERVED_ERROR,
)

Counts = NDArray[np.int64]

# Columns of the facts of samples, NaN where unknown. MARK is the flag or stamp that says when a label is new.
TIME, ID, MARK, FREEZE, SAMPLED_AT = range(5)
FACTS_WIDTH = 5

# A target's rules. Times are in milliseconds, and DELAY is in rows.
NEWNESS, LOWEST, HIGHEST, LEARNS, MAX_AGE, TOLERANCE, DEAD_TIME, WINDOW, MAX_WAIT, MAX_WAITING, DELAY = range(
    11
)
RULES_WIDTH = 11
BY_HABIT, ALWAYS, WHEN_CHANGED, BY_FLAG, BY_STAMP = range(5)

# An event is a label that has met its sample: a row of a schedule, then these columns. A label that averages
# the samples from FIRST to RECEIPT keeps to those in the window that ends at INSTANT, unless that is NaN.
# FATE is LEARNED, FROZEN or BAD_SAMPLE. ANSWERED and HELD_LAST are what was served, and what hold-last had.
FIRST, INSTANT, FATE, ANSWERED, HELD_LAST = range(SCHEDULE_WIDTH, SCHEDULE_WIDTH + 5)
EVENT_WIDTH = SCHEDULE_WIDTH + 5

# A book is what one key remembers of one target.
_VALUE, _STAMP, _CHANGE, _LAST_RUN, _HOLD, _LAST_TIME, _TIME_BEFORE, _FED_AT, _FED_BEFORE = range(9)
_RUN, _HAD_GAP, _CHANGES, _HONESTY, _HOLD_ROW = range(9, 14)
BOOK_WIDTH = 14

_LONGEST_HONEST_RUN = 100
_HABIT_MEMORY = 8.0  # changes of value


def new_book() -> Floats:
    book = np.zeros(BOOK_WIDTH)
    book[:_RUN] = np.nan
    return book


@kernel()
def fate_of(inputs: Floats, facts: Floats, row: int) -> int:
    """What becomes of a label for this sample."""
    if facts[row, FREEZE] == 1.0:
        return FROZEN
    for column in range(inputs.shape[1]):
        if not abs(inputs[row, column]) <= LARGEST_NUMBER:
            return BAD_SAMPLE
    return LEARNED


@kernel()
def _is_new(book: Floats, label: float, mark: float, newness: float) -> bool:
    """Tell a held value from a sensor that reads the same again, by how the value has been changing.

    A sensor changes in consecutive rows, or by one quantum at uneven intervals. A held value does neither.
    """
    run = book[_RUN]
    is_same = label == book[_VALUE] and not (book[_HAD_GAP] and run == 1)
    if is_same:
        book[_RUN] += 1
    else:
        change = abs(label - book[_VALUE])
        if run:
            is_quantum = abs(change - book[_CHANGE]) <= 1e-4 * change and run != book[_LAST_RUN]
            is_honest = not book[_HAD_GAP] and (run == 1 or (is_quantum and run <= _LONGEST_HONEST_RUN))
            book[_CHANGES] += 1
            book[_HONESTY] += (is_honest - book[_HONESTY]) / min(book[_CHANGES] + 1, _HABIT_MEMORY)
        book[_VALUE], book[_CHANGE], book[_LAST_RUN], book[_RUN] = label, change, run, 1
    is_restamped = not math.isnan(mark) and mark != book[_STAMP]
    book[_HAD_GAP] = 0
    if is_restamped:
        book[_STAMP] = mark

    if newness == BY_HABIT:
        return not is_same or (book[_HONESTY] > 0.5 and run < _LONGEST_HONEST_RUN)
    if newness == BY_FLAG:
        return mark == 1.0
    return newness == ALWAYS or not is_same or (newness == BY_STAMP and is_restamped)


def sift(
    book: Floats, rules: Floats, labels: Floats, inputs: Floats, facts: Floats, counts: Counts
) -> tuple[Floats, Floats]:
    """The events of the new labels that samples carry, each due after its own sample, and their schedule."""
    events, schedule = np.empty((len(labels), EVENT_WIDTH)), np.empty((len(labels), SCHEDULE_WIDTH))
    found, scheduled = _sift(book, rules, labels, inputs, facts, counts, events, schedule)
    return events[:found], schedule[:scheduled]


@kernel()
def _sift(
    book: Floats,
    rules: Floats,
    labels: Floats,
    inputs: Floats,
    facts: Floats,
    counts: Counts,
    events: Floats,
    schedule: Floats,
) -> tuple[int, int]:
    found = scheduled = 0
    for row in range(len(labels)):
        label = labels[row]
        if math.isnan(label):
            book[_HAD_GAP] = 1
        elif abs(label) > LARGEST_NUMBER:
            counts[NOT_A_NUMBER] += 1
        elif not _is_new(book, label, facts[row, MARK], rules[NEWNESS]):
            counts[REPEATED] += 1
        elif not rules[LOWEST] <= label <= rules[HIGHEST]:
            counts[OUT_OF_RANGE] += 1
        else:
            event = events[found]
            event[DUE], event[RECEIPT], event[LABEL], event[REPLACES] = row + 1, row, label, math.nan
            event[FIRST], event[INSTANT] = row, math.nan
            event[FATE] = fate_of(inputs, facts, row) if rules[LEARNS] else FROZEN
            found += 1
            if event[FATE] == LEARNED:
                for column in range(SCHEDULE_WIDTH):
                    schedule[scheduled, column] = event[column]
                scheduled += 1
    return found, scheduled


@kernel()
def follow(
    book: Floats,
    rules: Floats,
    events: Floats,
    receipts: Floats,
    held_last: Floats,
    first_row: int,
    facts: Floats,
    answers: Floats,
    cold_rows: int,
) -> None:
    """Go through answered samples and their events in order, to note what hold-last had and what is stale.

    `held_last` has an item for each receipt, and `first_row` is the first receipt's row number in its key.
    """
    start = len(receipts) - len(answers)
    taken = 0
    for row in range(len(answers) + 1):
        while taken < len(events) and events[taken, DUE] <= row:
            event = events[taken]
            sample = int(event[RECEIPT])
            if event[FIRST] == sample:
                event[ANSWERED] = receipts[sample, SERVED]
            event[HELD_LAST] = held_last[sample]
            if first_row + sample >= book[_HOLD_ROW]:
                book[_HOLD], book[_HOLD_ROW] = event[LABEL], first_row + sample
            if event[FATE] == LEARNED:
                # Two times, so that one bad clock cannot make a label look old.
                book[_FED_AT], book[_FED_BEFORE] = book[_LAST_TIME], book[_TIME_BEFORE]
            taken += 1
        if row == len(answers):
            break
        held_last[start + row] = book[_HOLD]
        time = facts[row, TIME]
        book[_TIME_BEFORE], book[_LAST_TIME] = book[_LAST_TIME], time
        if math.isnan(book[_FED_AT]):
            book[_FED_AT] = time
        if row < cold_rows:
            answers[row, QUALITY] = max(answers[row, QUALITY], WARMING_UP)
        elif is_stale(book, rules):
            answers[row, QUALITY] = max(answers[row, QUALITY], STALE)


@kernel()
def is_stale(book: Floats, rules: Floats) -> bool:
    """Whether the latest sample came more than `max_label_age` after the latest learned label."""
    time, limit = book[_LAST_TIME], rules[MAX_AGE]
    return bool(abs(time - book[_FED_AT]) > limit and not abs(time - book[_FED_BEFORE]) <= limit)


@kernel()
def tally(events: Floats, counts: Counts, score: Floats) -> None:
    """Add events to a meter. The learner itself counts the labels that it learned."""
    for event in events:
        label, served, held = event[LABEL], event[ANSWERED], event[HELD_LAST]
        if event[FATE] != LEARNED:
            counts[int(event[FATE])] += 1
        elif not math.isnan(event[REPLACES]):
            counts[CORRECTED] += 1
        if math.isnan(event[REPLACES]) and not math.isnan(served + held):
            # A label such as 1e38 from a failed transmitter would swamp the sums for good.
            usual = max(min(abs(label), abs(held)), abs(served))
            usual += math.sqrt(score[HOLD_LAST_ERROR] / max(score[SCORED], 1.0))
            if max(abs(label), abs(held)) <= 1000.0 * usual:
                score[SCORED] += 1
                score[SERVED_ERROR] += (served - label) ** 2
                score[HOLD_LAST_ERROR] += (held - label) ** 2
