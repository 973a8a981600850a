"""The rules that a sensor serves now, read back out in the user's units."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from streamcell.operators.fuzzy.firing import (
    HIGH,
    HIGH_STEEPNESS,
    LOW,
    LOW_STEEPNESS,
    SLOPE,
    Array,
    from_table,
)
from streamcell.operators.fuzzy.scaling import CEILING, FLOOR, GAIN, MEAN
from streamcell.operators.fuzzy.sentences import Condition, Rule, formula, sentence
from streamcell.operators.fuzzy.serving import (
    BUILT,
    HIGHEST,
    LEVEL,
    LOWEST,
    RECIPES,
    SHARED,
    SHIFTS,
    SQUARED_ERROR,
    Sensor,
)


def served_rules(sensor: Sensor, mix: Array) -> Array:
    """The rules with every term of the mix folded into their planes."""
    rules = from_table(sensor.table, len(sensor.support))
    planes, shares = sensor.planes[:, : rules.shape[1]], RECIPES @ mix
    rules[:, :, SLOPE] *= shares[BUILT]
    rules[:, :, SLOPE] += shares[SHIFTS] * planes[SHARED:] + shares[:SHARED] @ planes[:SHARED]
    rules[:, -1, SLOPE] += sensor.notes[LEVEL]
    return rules


def read_rules(
    sensor: Sensor, rules: Array, inputs: Array, weights: Array, names: Sequence[Hashable], target: Hashable
) -> list[Rule]:
    """`weights` [row, rule] are those of the remembered `inputs`, which show where each rule is at home."""
    frame, notes = sensor.frame, sensor.notes
    inputs = np.clip(inputs, frame[FLOOR], frame[CEILING]) - frame[MEAN]
    shares = np.bincount(weights.argmax(axis=1), minlength=len(rules)) / len(inputs)
    weights = weights + 1e-9
    weights /= weights.sum(axis=0)
    centres = weights.T @ inputs
    spreads = np.sqrt(np.maximum(weights.T @ inputs**2 - centres**2, 0))
    width = notes[HIGHEST] - notes[LOWEST]
    tolerance = min(max(0.25 * math.sqrt(notes[SQUARED_ERROR]), 1e-4 * width), 0.02 * width)
    tolerance = max(tolerance, 1e-9 * abs(notes[LEVEL]), 1e-100)
    found = []
    for number, rule in enumerate(rules):
        conditions = tuple(
            _condition(names[j], rule[j], frame[MEAN, j], 1 / frame[GAIN, j])
            for j in np.flatnonzero(rule[:-1, LOW_STEEPNESS] + rule[:-1, HIGH_STEEPNESS]).tolist()
        )
        slopes = rule[:-1, SLOPE] * frame[GAIN]
        intercept = float(rule[-1, SLOPE] - slopes @ frame[MEAN])
        centre = centres[number] + frame[MEAN]
        plane = formula(
            names, slopes.tolist(), intercept, centre.tolist(), spreads[number].tolist(), tolerance
        )
        used = {name: slope for name, slope in zip(names, slopes.tolist(), strict=True) if slope}
        text = sentence(conditions, target, plane, len(rules) == 1)
        found.append(Rule(number, conditions, used, intercept, float(shares[number]), text))
    return found


def _condition(name: Hashable, parts: Array, mean: float, unit: float) -> Condition:
    low = half_low = -math.inf
    high = half_high = math.inf
    if parts[LOW_STEEPNESS]:
        low = mean + unit * parts[LOW]
        half_low = low - unit / math.sqrt(parts[LOW_STEEPNESS])
    if parts[HIGH_STEEPNESS]:
        high = mean + unit * parts[HIGH]
        half_high = high + unit / math.sqrt(parts[HIGH_STEEPNESS])
    return Condition(name, float(low), float(high), float(half_low), float(half_high), float(unit) / 10)
