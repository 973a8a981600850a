"""What the tracker's regressions see of the past: recent labels and errors, and the inputs' history.

The signals are the surface's value and the inputs. Each has a chain of taps, in which every tap follows the
one before it at its own rate. The differences along a chain describe the last 50 rows or so.
"""

import functools
import math

import numpy as np

from streamcell.operators.jit import inner
from streamcell.operators.learning.learner import Floats
from streamcell.operators.rbf.factor import WIDTH, load, padded
from streamcell.operators.simd import fma, store

# A memory is one array. LABELS are the last four and ERRORS the last two, the newest first. SMOOTHED is the
# errors at two speeds and the labels at one. The taps lie stage after stage.
LAST_ROW, COUNT, LEVEL, HAS_HISTORY, LABELS, ERRORS, SMOOTHED, TAPS = 0, 1, 2, 3, 4, 8, 10, 13
_SMOOTHING = (0.25, 0.05, 0.1)
_LEVEL_MEMORY = 500.0

# The features before INPUTS are in the label's units. The taps' differences follow the inputs.
DRIFTING, INPUTS = 1, 12

# A plan has a row of sizes and a row of the taps' rates. Each regression has three nested sets of features.
SIZES, _RATE = range(2)
LONG_SIZES, _SIGNALS, _TAPS = 6, 9, 10
_RATES = (1.0, 1.0, 0.6, 0.4, 0.25, 0.15, 0.1, 0.07)
_MOST_TAPS = 72
_MOST_INPUTS = 128  # beyond which the regressions leave the inputs to the surface


@functools.cache
def plan_for(n_inputs: int) -> Floats:
    """The more inputs, the shorter and coarser their chains."""
    used = n_inputs if n_inputs <= _MOST_INPUTS else 0
    depth = min(_MOST_TAPS // (used + 1), len(_RATES))
    rates = _RATES if depth == len(_RATES) else (1.0, *np.geomspace(0.08, 0.8, max(depth - 1, 0))[::-1])
    taps, direct = depth * (used + 1), INPUTS + used
    plan = np.zeros((2, padded(taps) + 2 * WIDTH))
    plan[SIZES, :LONG_SIZES] = np.repeat([used, direct], 3)
    plan[SIZES, LONG_SIZES:_SIGNALS] = INPUTS, direct + min(depth, 2) * (used + 1), direct + taps
    plan[SIZES, [_SIGNALS, _TAPS]] = used + 1, taps
    plan[_RATE, :taps] = np.repeat(rates[:depth], used + 1)
    return plan


def new_memory(plan: Floats) -> Floats:
    memory = np.zeros(TAPS + padded(int(plan[SIZES, _TAPS])))
    memory[LAST_ROW] = -np.inf
    return memory


@inner
def describe(
    memory: Floats,
    plan: Floats,
    surface: float,
    drifting: float,
    passing: float,
    signals: Floats,
    out: Floats,
) -> None:
    """Write the features to `out`, with zeros to its end. The taps are copied behind the signals."""
    out[0], out[DRIFTING], out[2] = passing, drifting, surface
    out[3], out[4] = memory[LABELS] - surface, memory[SMOOTHED + 2] - surface
    for back in range(3):
        out[5 + back] = memory[LABELS + back] - memory[LABELS + back + 1]
    for index in range(4):
        out[8 + index] = memory[ERRORS + index]
    first_tap, taps = int(plan[SIZES, _SIGNALS]), int(plan[SIZES, _TAPS])
    for at in range(0, taps, WIDTH):
        store(signals, first_tap + at, load(memory, TAPS + at))
    if not memory[HAS_HISTORY]:
        for tap in range(taps):
            signals[first_tap + tap] = signals[tap]
    direct = INPUTS - 1 + first_tap
    for at in range(INPUTS, direct, WIDTH):
        store(out, at, load(signals, at - INPUTS + 1))
    for at in range(0, taps, WIDTH):
        # Rounded to 24 bits by Veltkamp's split, so that waiting receipts can be stored as float32.
        change = load(signals, at) - load(signals, first_tap + at)
        scaled = change * (2.0**29 + 1.0)
        store(out, direct + at, scaled - (scaled - change))
    for feature in range(direct + taps, len(out)):
        out[feature] = 0.0


@inner
def step(memory: Floats, plan: Floats, signals: Floats) -> None:
    """Move every tap one row on, from the `signals` that `describe` has just used."""
    first_tap = int(plan[SIZES, _SIGNALS])
    taps = int(plan[SIZES, _TAPS])
    for at in range(0, taps, WIDTH):
        held, rates = load(signals, first_tap + at), load(plan, _RATE * plan.shape[1] + at)
        store(memory, TAPS + at, fma(load(signals, at) - held, rates, held))
    for padding in range(TAPS + taps, len(memory)):
        memory[padding] = 0.0
    memory[HAS_HISTORY] = 1.0


@inner
def remember(memory: Floats, row: float, label: float, error: float) -> None:
    """Take in a label. Only one that is newer than all others counts as the last."""
    memory[COUNT] += 1.0
    memory[LEVEL] += (label - memory[LEVEL]) / min(memory[COUNT], _LEVEL_MEMORY)
    if row >= memory[LAST_ROW]:
        is_first = memory[LAST_ROW] == -math.inf
        for back in range(3, 0, -1):
            memory[LABELS + back] = label if is_first else memory[LABELS + back - 1]
        memory[LAST_ROW], memory[LABELS] = row, label
        memory[ERRORS + 1], memory[ERRORS] = memory[ERRORS], error
        memory[SMOOTHED] += _SMOOTHING[0] * (error - memory[SMOOTHED])
        memory[SMOOTHED + 1] += _SMOOTHING[1] * (error - memory[SMOOTHED + 1])
        memory[SMOOTHED + 2] += (1.0 if is_first else _SMOOTHING[2]) * (label - memory[SMOOTHED + 2])


def relabel(memory: Floats, since: int, old: float, new: float) -> None:
    """Correct a label that came `since` labels ago."""
    change, count = new - old, memory[COUNT]
    faded = (1 - 1 / _LEVEL_MEMORY) ** min(since, max(count - _LEVEL_MEMORY, 0))
    memory[LEVEL] += change * faded / min(count, _LEVEL_MEMORY)
    memory[SMOOTHED:TAPS] += [change * rate * (1 - rate) ** since for rate in _SMOOTHING]
    for back in np.flatnonzero(memory[LABELS:ERRORS][: since + 1] == old)[-1:]:
        memory[LABELS + back] = new
        if back < SMOOTHED - ERRORS:
            memory[ERRORS + back] += change
