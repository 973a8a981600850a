"""Changes of structure: the first rule, splitting a rule in two, and pruning what hardly matters."""

import numpy as np

from streamcell.operators.fuzzy.descent import assign, fire
from streamcell.operators.fuzzy.firing import (
    CENTRE,
    HIGH,
    HIGH_STEEPNESS,
    LOW,
    LOW_STEEPNESS,
    PARTS,
    SLOPE,
    Array,
)

_OUTWARDS = np.array([1, -1], np.float32)  # the sign of (edge - z) beyond the low side and the high side
_FAINT = 0.2  # a distance that leaves 87% of the membership
_FEWEST_TO_SPLIT = 10  # rows
_CUTS = np.array([-0.7, 0.0, 0.7], np.float32)  # spreads from a rule's centre


def with_ones(points: Array) -> Array:
    design = np.ones((len(points), points.shape[1] + 1))
    design[:, :-1] = points
    return design


def single_rule(plane: Array) -> Array:
    """One rule that holds everywhere. `plane` is its slopes, then its level."""
    rules = np.zeros((1, len(plane), PARTS))
    rules[0, :, SLOPE] = plane
    return rules


def fit_plane(points: Array, targets: Array, ridge: float) -> Array:
    design = with_ones(points)
    gram = design.T @ design
    gram.flat[: -1 : len(gram) + 1] += ridge
    plane: Array = np.linalg.solve(gram, design.T @ targets)
    return plane


def grow(rules: Array, points: Array, targets: Array, count: int) -> Array:
    """Split rules in two until there are `count`, or none can be split."""
    points, targets = points[: 96 * count], targets[: 96 * count]
    while wanted := min(count - len(rules), len(rules)):
        values, owners = assign(rules, points)
        gains, centres, spreads = _gains(points, targets - values, owners, len(rules))
        best = gains.reshape(len(rules), -1).max(axis=1)
        chosen = np.argsort(-best, kind="stable")[: min(wanted, np.count_nonzero(best))]
        if not len(chosen):
            break
        first_new = len(rules)
        rules = np.concatenate([rules, rules[chosen]])
        for new, rule in enumerate(chosen.tolist(), first_new):
            place, axis = divmod(int(gains[rule].argmax()), points.shape[1])
            spread = float(spreads[rule, axis])
            cut = float(centres[rule, axis] + _CUTS[place] * spread)
            lower, upper = rules[rule, axis], rules[new, axis]
            lower[HIGH], upper[LOW] = cut - spread / 2, cut + spread / 2
            lower[LOW], upper[HIGH] = min(lower[LOW], lower[HIGH]), max(upper[LOW], upper[HIGH])
            lower[HIGH_STEEPNESS] = upper[LOW_STEEPNESS] = 4 / (spread * spread + 0.01)
    return rules


def _gains(points: Array, misses: Array, owners: Array, rules: int) -> tuple[Array, Array, Array]:
    """What a plane on each side of a cut would gain [rule, cut, input], and each rule's centre and spread.

    It is the score test for a break in a regression (Zeileis, Hothorn and Hornik, 2008).
    """
    inputs = points.shape[1]
    is_owned = (owners == np.arange(rules)[:, None]).astype(np.float32)
    counts = is_owned.sum(axis=1)[:, None] + np.float32(1e-6)
    centres = is_owned @ points / counts
    offsets = points - centres[owners]
    spreads = np.sqrt(is_owned @ (offsets * offsets) / counts)
    offsets /= (spreads + np.float32(1e-3))[owners]
    scores = np.column_stack([offsets * misses[:, None], misses])
    is_below = (offsets[:, None] < _CUTS[:, None]).reshape(len(points), -1).astype(np.float32)
    shares = is_owned @ is_below / counts
    is_below -= shares[owners]
    sums = np.stack([is_below[rows].T @ scores[rows] for rows in map(np.flatnonzero, is_owned)])
    balance = shares * (1 - shares)
    is_cut = (balance * counts > 0.5) & (counts > _FEWEST_TO_SPLIT)
    gains = np.einsum("kcj,kcj->kc", sums, sums) * is_cut / (np.sqrt(np.abs(balance)) * counts + 1e-6)
    return gains.reshape(rules, len(_CUTS), inputs), centres, spreads


def open_faint_sides(rules: Array, extremes: Array) -> Array:
    """A quick pruning, in place, of sides that hardly fade within `extremes` [input, lowest or highest]."""
    beyond = np.maximum((rules[:, :-1, LOW : HIGH + 1] - extremes) * _OUTWARDS, 0)
    steepness = rules[:, :-1, LOW_STEEPNESS : HIGH_STEEPNESS + 1]
    steepness[steepness * beyond * beyond < _FAINT] = 0
    return rules


def prune(rules: Array, points: Array, allowance: float) -> Array:
    """Drop the rules, conditions and slopes that matter least.

    For each of the three kinds, the mean squared changes of the value add up to at most `allowance`.
    """
    points = points[: 40_000 // points.shape[1]][:2000]
    rules = _without_idle_rules(rules, points, allowance)
    parts = rules[:, :-1]
    values, weights = fire(rules, points)
    gaps = _planes(rules, points) - values[:, None]
    edges = parts[:, :, LOW : HIGH + 1].astype(np.float32)
    steepness = parts[:, :, LOW_STEEPNESS : HIGH_STEEPNESS + 1]
    beyond = np.maximum((edges - points[:, None, :, None]) * _OUTWARDS, 0)
    sides = beyond * beyond * steepness.astype(np.float32)  # [point, rule, input, side]
    distances = sides.sum(axis=(2, 3))
    distances -= distances.min(axis=1, keepdims=True)
    memberships = np.exp2(-np.minimum(distances, 40))[:, :, None, None]
    gained = np.exp2(np.clip(sides - distances[:, :, None, None], -40, 40)) - memberships
    changes = gained / (memberships.sum(axis=1, keepdims=True) + gained) * gaps[:, :, None, None]
    steepness[_cheapest(np.einsum("nkjs,nkjs->kjs", changes, changes) / len(points), allowance)] = 0

    parts[:, :, CENTRE] = weights.T @ points / (weights.sum(axis=0)[:, None] + 1e-9)
    tilts = weights[:, :, None] * (points[:, None] - parts[:, :, CENTRE]) * parts[:, :, SLOPE]
    is_flat = _cheapest(np.einsum("nkj,nkj->kj", tilts, tilts) / len(points), allowance)
    rules[:, -1, SLOPE] += (parts[:, :, SLOPE] * parts[:, :, CENTRE] * is_flat).sum(axis=1)
    parts[:, :, SLOPE][is_flat] = 0
    return rules


def _without_idle_rules(rules: Array, points: Array, allowance: float) -> Array:
    rules = rules.copy()
    while len(rules) > 1:
        values, weights = fire(rules, points)
        changes = weights / np.maximum(1 - weights, 1e-6) * (_planes(rules, points) - values[:, None])
        # Where a rule is alone its plane is the value, and losing it costs an unknown amount.
        costs = np.mean(changes * changes + (weights > 0.999), axis=0)
        allowance -= costs.min()
        if allowance < 0:
            break
        rules = np.delete(rules, costs.argmin(), axis=0)
    return rules


def _planes(rules: Array, points: Array) -> Array:
    planes: Array = (points @ rules[:, :-1, SLOPE].T + rules[:, -1, SLOPE]).astype(np.float32)
    return planes


def _cheapest(costs: Array, allowance: float) -> Array:
    """Marks as many of the smallest costs as the allowance pays for."""
    order = np.argsort(costs, axis=None, kind="stable")
    is_paid = np.zeros(costs.shape, bool)
    is_paid.flat[order[np.cumsum(costs.flat[order]) <= allowance]] = True
    return is_paid
