"""The loop of the `ridge` solver: answer each sample, and learn each label as it falls due."""

# mypy: warn-return-any=False

import math

from streamcell.operators.jit import inner, lean
from streamcell.operators.learning.guard import ACCEPTED, CONFIRMED, HELD, HELD_LABEL, HELD_RECEIPT, screen
from streamcell.operators.learning.learner import (
    BAD_INPUT,
    DECISION,
    DETAIL,
    DUE,
    EXTRAPOLATING,
    GOOD,
    INPUTS,
    LABEL,
    LARGEST_NUMBER,
    QUALITY,
    RECEIPT,
    REPLACES,
    ROW,
    SERVED,
    VALUE,
    WARMING_UP,
    Floats,
)
from streamcell.operators.rbf import features as f
from streamcell.operators.rbf import tracker as t
from streamcell.operators.rbf.basis import HIGH, LEVEL, LOW, SCALARS, STRIDE
from streamcell.operators.rbf.regions import SCRATCH_ROWS, blend, insert

# The counters. TICK is how far each sample moves the row number: 1 in a stream and 0 in a table. KEPT is the
# share of labels that become nodes, and NOVELTY the logarithm of the variance, in usual ones, that they need.
# The loop returns to its caller when LEARNED
# reaches PAUSE or a region's count reaches LIMIT. OUTSIDE counts labels beyond the basis's bounds.
# From RANGES on are the least and the greatest value learned of each input.
NEXT_ROW, TICK, LEARNED, PAUSE, LIMIT, REACH, GENERATION, IS_EXACT, KEPT, OUTSIDE, NOVELTY, RANGES = range(12)

ADVANCE, QUERY, VALUES_ONLY = range(3)
FINISHED, PAUSED, FULL, CORRECTION = range(4)

# Counts of labels.
FIRST_REFIT = 6
_WARM = 20

_SIGNALS, _RECEIPT, _TRACKER = range(SCRATCH_ROWS, SCRATCH_ROWS + 3)


@lean
def run(
    counters: Floats,
    tree: Floats,
    heap: Floats,
    bases: Floats,
    guard: Floats,
    tracker: Floats,
    plan: Floats,
    regressions: Floats,
    scratch: Floats,
    inputs: Floats,
    receipts: Floats,
    schedule: Floats,
    answers: Floats,
    mode: int,
    sample: int,
    entry: int,
    as_new: int,
) -> tuple[int, int, int]:
    """Go on from `sample` and from `entry` of the schedule. Returns why it stopped, and where.

    It stops before a correction, unless that is entry number `as_new`.
    """
    count, n_inputs = inputs.shape
    basis, own, signals = bases[int(counters[GENERATION])], INPUTS + n_inputs, scratch[_SIGNALS]
    memory = tracker[t.MEMORY :]
    is_exact = mode != VALUES_ONLY and counters[IS_EXACT] > 0
    while True:
        while entry < len(schedule) and (schedule[entry, DUE] <= sample or sample == count):
            receipt, label = receipts[int(schedule[entry, RECEIPT])], schedule[entry, LABEL]
            if not (abs(label) <= LARGEST_NUMBER and _is_finite(receipt[INPUTS:own])):
                entry += 1
                continue
            if not math.isnan(schedule[entry, REPLACES]) and entry != as_new:
                return CORRECTION, sample, entry
            entry += 1
            leeway = t.leeway(receipt[SERVED], receipt[own:])
            verdict = screen(guard, receipt, label, leeway) if counters[TICK] else ACCEPTED
            is_full = False
            for turn in range(0 if verdict == CONFIRMED else 2 if verdict == HELD else 1, 2):
                taken, value = (receipt, label) if turn else (guard[HELD_RECEIPT:], guard[HELD_LABEL])
                serial = counters[LEARNED]
                if serial == 0:
                    basis[LEVEL] = value
                _widen(counters, basis, taken[INPUTS:own])
                tracker[t.LOWEST], tracker[t.HIGHEST] = (
                    min(tracker[t.LOWEST], value),
                    max(tracker[t.HIGHEST], value),
                )
                was_served = not math.isnan(taken[SERVED])
                if was_served and taken[own + t.VARIANCE] > 0.0 and len(regressions) and counters[TICK]:
                    t.score(tracker, plan, regressions, taken[SERVED], taken[own:], value, scratch[_TRACKER:])
                f.remember(memory, taken[ROW], value, value - taken[own + t.STEADY] if was_served else 0.0)
                if _is_informative(counters, taken, own, value, tracker[t.USUAL_VARIANCE]):
                    reach, limit = counters[REACH], counters[LIMIT]
                    is_full |= insert(
                        tree, heap, bases, taken[INPUTS:], taken[ROW], value, serial, reach, limit, scratch
                    )
                counters[LEARNED] = serial + 1
            if is_full:
                return FULL, sample, entry
            if counters[LEARNED] >= counters[PAUSE]:
                return PAUSED, sample, entry
        if sample == count:
            return FINISHED, sample, entry

        x, answer, row = inputs[sample], answers[sample], counters[NEXT_ROW]
        receipt = receipts[len(receipts) - count + sample] if mode == ADVANCE else scratch[_RECEIPT]
        answer[VALUE] = answer[DETAIL] = answer[DECISION] = math.nan
        is_usable = _is_finite(x)
        answer[QUALITY] = WARMING_UP if is_usable else BAD_INPUT
        if is_usable and counters[LEARNED]:
            lasting, drifting, passing, variance, unexplained = blend(
                tree, heap, bases, x, row, counters[REACH], is_exact, scratch
            )
            is_far = _bound(counters, basis, x, signals[1:])
            answer[VALUE] = t.correct(
                tracker,
                plan,
                regressions,
                (lasting, drifting, passing),
                variance,
                row,
                signals,
                receipt[own:],
            )
            # One label says nothing of the spread, so its size stands in.
            answer[DETAIL] = receipt[own + t.DEVIATION] if counters[LEARNED] > 1 else abs(answer[VALUE])
            if counters[LEARNED] < FIRST_REFIT:
                receipt[own + t.VARIANCE] = 0.0  # The surface is still flat, so there is nothing to score.
            if counters[LEARNED] >= _WARM:
                is_far |= unexplained > 0.5 and variance > 9.0 * tracker[t.USUAL_VARIANCE]
                answer[QUALITY] = EXTRAPOLATING if is_far else GOOD
            if mode == ADVANCE:
                f.step(memory, plan, signals)
        elif mode == ADVANCE:
            for column in range(own, len(receipt)):
                receipt[column] = 0.0
        if mode == ADVANCE:
            receipt[ROW], receipt[SERVED] = row, answer[VALUE]
            for axis in range(n_inputs):
                receipt[INPUTS + axis] = x[axis]
            counters[NEXT_ROW] = row + counters[TICK]
        sample += 1


@inner
def _is_finite(inputs: Floats) -> bool:
    is_finite = True
    for axis in range(len(inputs)):
        is_finite &= abs(inputs[axis]) <= LARGEST_NUMBER
    return is_finite


@inner
def _widen(counters: Floats, basis: Floats, inputs: Floats) -> None:
    is_outside = False
    for axis in range(len(inputs)):
        at, x = RANGES + 2 * axis, inputs[axis]
        counters[at], counters[at + 1] = min(counters[at], x), max(counters[at + 1], x)
        is_outside |= not basis[SCALARS + axis * STRIDE + LOW] <= x <= basis[SCALARS + axis * STRIDE + HIGH]
    counters[OUTSIDE] += is_outside


@inner
def _bound(counters: Floats, basis: Floats, inputs: Floats, bounded: Floats) -> bool:
    """Cut `inputs` to the basis's bounds. True if one lies beyond them, or well beyond all values learned."""
    is_far = False
    for axis in range(len(inputs)):
        x, at = inputs[axis], SCALARS + axis * STRIDE
        low, high = counters[RANGES + 2 * axis], counters[RANGES + 2 * axis + 1]
        bounded[axis] = min(max(x, basis[at + LOW]), basis[at + HIGH])
        rounding = 1e-9 * abs(x)
        margin = 0.25 * (high - low) + rounding
        is_far |= abs(bounded[axis] - x) > rounding or not low - margin <= x <= high + margin
    return is_far


@inner
def _is_informative(counters: Floats, receipt: Floats, own: int, label: float, usual: float) -> bool:
    """Whether a label becomes a node: it is a surprise, or among the share KEPT that were least sure."""
    if counters[KEPT] >= 1.0 or not receipt[own + t.VARIANCE] > 0.0:
        return True
    is_novel = receipt[own + t.VARIANCE] >= usual * math.exp(counters[NOVELTY])
    counters[NOVELTY] += 0.02 * (is_novel - counters[KEPT])
    return is_novel or abs(label - receipt[SERVED]) > 3.0 * receipt[own + t.DEVIATION]
