"""Rules read back out in the user's units."""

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
)
from streamcell.operators.fuzzy.scaling import CEILING, FLOOR, GAIN, MEAN
from streamcell.operators.fuzzy.sentences import Condition, Rule, formula, sentence


def read_rules(
    frame: Array,
    rules: Array,
    inputs: Array,
    weights: Array,
    names: Sequence[Hashable],
    target: Hashable,
    tolerance: float,
) -> list[Rule]:
    """`weights` [row, rule] are those of the remembered `inputs`, which show where each rule is at home.

    A sentence leaves out slopes that together move the value by less than `tolerance`.
    """
    inputs = np.clip(inputs, frame[FLOOR], frame[CEILING]) - frame[MEAN]
    shares = np.bincount(weights.argmax(axis=1), minlength=len(rules)) / len(inputs)
    weights = weights + 1e-9
    weights /= weights.sum(axis=0)
    centres = weights.T @ inputs
    spreads = np.sqrt(np.maximum(weights.T @ inputs**2 - centres**2, 0))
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
