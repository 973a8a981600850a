"""Inputs in the user's units, and the standard points z that rules are written in.

A *frame* is an array [what, input]:  z = (clip(x, FLOOR, CEILING) - MEAN) * GAIN.
"""

import numpy as np

from streamcell.operators.fuzzy.firing import CENTRE, HIGH, HIGH_STEEPNESS, LOW, LOW_STEEPNESS, SLOPE, Array

MEAN, GAIN, FLOOR, CEILING = range(4)
FRAME_HEIGHT = 4

# Differences this small beside the values themselves are rounding, and the input counts as constant.
ROUNDING = 1e-12
_GRID = 2.0**16
_FENCE = 0.5  # of the range between the 1st and 99th percentiles


def reach_of(rows: int) -> float:
    """How far beyond the range of this many rows the next may well lie, as a share of that range."""
    return min(0.1 + 30 / rows, 1.0)


def find_frame(inputs: Array, fenced: bool = True) -> Array:
    """With `fenced`, values far beyond the 1st and 99th percentiles count as if they were nearer."""
    ordered = np.sort(inputs.T)
    frame = np.empty((FRAME_HEIGHT, inputs.shape[1]))
    smallest, largest = ordered[:, 0], ordered[:, -1]
    if fenced:
        tail = len(inputs) // 100
        low, high = ordered[:, tail], ordered[:, -1 - tail]
        # Of an input that seldom moves, those percentiles may span next to none of the moves.
        moves = ordered[:, -1 - 4 * tail] > ordered[:, 4 * tail]
        reach = np.where(moves, _FENCE * (high - low), np.inf)
        smallest, largest = np.maximum(smallest, low - reach), np.minimum(largest, high + reach)
        np.minimum(np.maximum(ordered, smallest[:, None], out=ordered), largest[:, None], out=ordered)
    width = largest - smallest
    margin = (reach_of(len(inputs)) if fenced else 1.0) * width + ROUNDING * np.abs(largest)
    frame[FLOOR:] = smallest - margin, largest + margin
    frame[MEAN] = ordered.sum(axis=1) / len(inputs)
    ordered -= frame[MEAN, :, None]
    deviation = np.sqrt(np.einsum("jn,jn->j", ordered, ordered) / len(inputs))
    deviation = np.maximum(deviation, width / 10)  # or an input that seldom moves would outshout the rest
    frame[GAIN] = 1 / np.where(deviation > ROUNDING * np.abs(frame[MEAN]) + 1e-100, deviation, np.inf)
    return frame


def to_points(inputs: Array, frame: Array) -> Array:
    return on_grid((np.minimum(np.maximum(inputs, frame[FLOOR]), frame[CEILING]) - frame[MEAN]) * frame[GAIN])


def on_grid(standard: Array) -> Array:
    """Rounded, so that a table in other units gives the very same numbers: descent amplifies any change."""
    return np.rint(standard * _GRID).astype(np.float32) / np.float32(_GRID)


def reframed(rules: Array, old: Array, new: Array) -> Array:
    """The same rules written in another frame. An input that is constant in either frame drops out."""
    rules = rules.copy()
    parts = rules[:, :-1]
    stretch = old[GAIN] / np.where(new[GAIN] > 0, new[GAIN], np.inf)  # old z = stretch * new z + shift
    shift = (new[MEAN] - old[MEAN]) * old[GAIN]
    rules[:, -1, SLOPE] += parts[:, :, SLOPE] @ shift
    parts[:, :, SLOPE] *= stretch
    parts[:, :, LOW_STEEPNESS : HIGH_STEEPNESS + 1] *= (stretch * stretch)[:, None]
    divisor = np.where(stretch > 0, stretch, np.inf)
    for part in (LOW, HIGH, CENTRE):
        parts[:, :, part] = (parts[:, :, part] - shift) / divisor
    return rules
