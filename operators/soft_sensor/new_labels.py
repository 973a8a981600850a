"""Which of the labels that samples carry are new, and not a historian's held value."""

import math

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning.learner import LARGEST_NUMBER, Floats
from streamcell.operators.soft_sensor.layouts import (
    ALWAYS,
    AT_TIME,
    BLANK_LABEL,
    BY_FLAG,
    BY_HABIT,
    BY_MARKER,
    LABEL,
    MATCHED,
    NOT_A_NUMBER,
    OF_ROW,
    OUT_OF_RANGE,
    PENDING,
    REPEATED,
    Struct,
    Structs,
)
from streamcell.stream.jit import inner, quick

Counts = NDArray[np.int64]

_LONGEST_HONEST_RUN = 100
_HABIT_MEMORY = 8.0  # changes of value


@inner
def _is_new(state: Struct, label: float, marker: float, newness: int) -> bool:
    """Tell a held value from a sensor that reads the same again, by how the value has been changing.

    A sensor changes in consecutive rows, or by one quantum at uneven intervals. A held value does neither.
    """
    run = state.run
    is_same = label == state.value and not (state.had_gap and run == 1)
    if is_same:
        state.run += 1
    else:
        change = abs(label - state.value)
        if run:
            is_quantum = abs(change - state.change) <= 1e-4 * change and run != state.last_run
            is_honest = not state.had_gap and (run == 1 or (is_quantum and run <= _LONGEST_HONEST_RUN))
            state.changes += 1
            state.honesty += (is_honest - state.honesty) / min(state.changes + 1, _HABIT_MEMORY)
        state.value, state.change, state.last_run, state.run = label, change, run, 1
    has_new_marker = not math.isnan(marker) and marker != state.marker
    state.had_gap = 0
    if has_new_marker:
        state.marker = marker

    if newness == BY_HABIT:
        return bool(not is_same or (state.honesty > 0.5 and run < _LONGEST_HONEST_RUN))
    if newness == BY_FLAG:
        return marker == 1.0
    return newness == ALWAYS or not is_same or (newness == BY_MARKER and has_new_marker)


def new_labels(
    state: Struct, rules: Struct, target: int, values: Floats, samples: Structs, counts: Counts
) -> Structs:
    """Those of one key, where labels can wait."""
    labels = np.empty(len(values) - np.count_nonzero(np.isnan(values)), LABEL)
    return labels[
        : add_new_labels(state, rules, target, values, samples, 0, len(values), True, counts, labels)
    ]


@quick
def add_new_labels(
    state: Struct, rules: Struct, target: int, values: Floats, samples: Structs, start: int, end: int, waits: bool,
    counts: Counts, labels: Structs,
) -> int:  # fmt: skip
    """Write the labels that these samples carry, less held values, which are only counted. Returns their number.

    Unless labels can wait, each has met its sample.
    """
    found = 0
    for row in range(start, end):
        value, sample = values[row], samples[row]
        if not abs(value) <= LARGEST_NUMBER:
            state.had_gap = 1
            if math.isnan(value):
                continue
            outcome = NOT_A_NUMBER
        elif not _is_new(state, value, sample.marker, rules.newness):
            counts[REPEATED] += 1
            continue
        elif not rules.lowest <= value <= rules.highest:
            outcome = OUT_OF_RANGE
        else:
            outcome = PENDING if waits else MATCHED
        labels[found] = BLANK_LABEL[0]
        label = labels[found]
        found += 1
        label.label, label.target, label.outcome, label.time = value, target, outcome, sample.time
        label.kind, label.where, label.arrival, label.cause = OF_ROW, row, row + 1, -1 - row
        instant = sample.sampled_at
        if rules.dead_time or rules.window:
            instant = (sample.time if math.isnan(instant) else instant) - rules.dead_time
        if outcome == MATCHED:
            label.first, label.last, label.met = row, row, 2 * (row + 1)
        elif not math.isnan(instant):
            label.kind, label.where, label.deadline = AT_TIME, instant, instant + rules.max_wait
    return found
