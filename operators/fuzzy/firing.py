"""The four layers of tuned rules: inputs, planes, soft boxes and the weighted mean.

    distance_k(z) = sum_j  low_steepness_kj max(0, low_kj - z_j)^2 + high_steepness_kj max(0, z_j - high_kj)^2
    weight_k(z)   = 2^-distance_k / sum_m 2^-distance_m
    value(z)      = sum_k weight_k (level_k + slope_k . z)

Kernels take the rules as a *table* [block, input, part, lane], where rule k is lane k % 16 of block k // 16.
One more row after the inputs holds each rule's level under SLOPE, and under LOW the distance at which it
starts: 0, or ABSENT in a lane that has no rule. CENTRE is the mean of the points that fire a rule.
Outside kernels, *rules* are the same numbers as an array [rule, input, part].
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.simd import (
    aligned_zeros,
    fade,
    first_equal,
    fma,
    larger,
    largest,
    least,
    of_width,
    smaller,
    store,
    total,
)
from streamcell.stream.jit import inlined

Array = NDArray[Any]

WIDTH = 16  # lanes, one for each rule
load, spread = of_width(WIDTH)

# numba compiles a kernel anew for each Python integer constant that it is passed, but not for NumPy's.
constant: Any = np.intp
FIRST = constant(0)

LOW, HIGH, LOW_STEEPNESS, HIGH_STEEPNESS, SLOPE, CENTRE = range(6)
PARTS = 6
ABSENT = 1e30

# What `fire` leaves in `fired` [slot, block, what, lane].
WEIGHT, PLANE, DISTANCE = range(3)


def to_table(rules: Array, dtype: type) -> Array:
    """The table of `rules` [rule, input, part]."""
    blocks = -(-len(rules) // WIDTH)
    padded = np.zeros((blocks * WIDTH, *rules.shape[1:]))
    padded[: len(rules)] = rules
    padded[len(rules) :, -1, LOW] = ABSENT
    table = aligned_zeros(blocks, *rules.shape[1:], WIDTH, dtype=dtype)
    table[:] = padded.reshape(blocks, WIDTH, *rules.shape[1:]).transpose(0, 2, 3, 1)
    return table


def boxes_of(rules: Array) -> Array:
    """The rules without their planes, which in the target's units may be beyond float32."""
    boxes = rules.copy()
    boxes[:, :, SLOPE] = 0
    return boxes


def from_table(table: Array, count: int) -> Array:
    return table.transpose(0, 3, 1, 2).reshape(-1, *table.shape[1:3])[:count].astype(np.float64)


@inlined
def measure(table: Array, points: Array, row: int, fired: Array, slot: int) -> None:
    """Each rule's distance and plane at `points[row]`."""
    inputs = table.shape[1] - 1
    for block in range(len(table)):
        below_sum = load(table, (block, inputs, LOW))
        above_sum = below_sum * 0
        plane = load(table, (block, inputs, SLOPE))
        for j in range(inputs):
            z = spread(points[row, j])
            below = larger(load(table, (block, j, LOW)) - z, 0)
            above = larger(z - load(table, (block, j, HIGH)), 0)
            below_sum = fma(below * below, load(table, (block, j, LOW_STEEPNESS)), below_sum)
            above_sum = fma(above * above, load(table, (block, j, HIGH_STEEPNESS)), above_sum)
            plane = fma(z, load(table, (block, j, SLOPE)), plane)
        store(fired, (slot, block, DISTANCE), below_sum + above_sum)
        store(fired, (slot, block, PLANE), plane)


@inlined
def blend(fired: Array, slot: int) -> Any:
    """Turn measured distances into weights, and return the weighted mean of the planes."""
    distances = load(fired, (slot, 0, DISTANCE))
    for block in range(1, fired.shape[1]):
        distances = smaller(distances, load(fired, (slot, block, DISTANCE)))
    nearest = least(distances)
    weights = weighted = distances * 0
    for block in range(fired.shape[1]):
        weight = fade(load(fired, (slot, block, DISTANCE)) - nearest)
        store(fired, (slot, block, WEIGHT), weight)
        weights = weights + weight
        weighted = fma(weight, load(fired, (slot, block, PLANE)), weighted)
    share = np.float32(1) / total(weights)
    for block in range(fired.shape[1]):
        store(fired, (slot, block, WEIGHT), load(fired, (slot, block, WEIGHT)) * share)
    return total(weighted) * share


@inlined
def strongest_of(fired: Array, slot: int) -> int:
    """The first of the rules that weigh most."""
    heaviest = load(fired, (slot, 0, WEIGHT))
    for block in range(1, fired.shape[1]):
        heaviest = larger(heaviest, load(fired, (slot, block, WEIGHT)))
    most, rule = largest(heaviest), 0
    for block in range(fired.shape[1] - 1, -1, -1):
        lane = first_equal(load(fired, (slot, block, WEIGHT)), most)
        rule = block * WIDTH + lane if lane < WIDTH else rule
    return rule
