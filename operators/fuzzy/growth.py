"""Changes of structure: the first rule, splitting a rule in two, and pruning what hardly matters."""

import numpy as np

from operators.fuzzy.descent import fire
from operators.fuzzy.firing import CENTRE, HIGH, HIGH_STEEPNESS, LOW, LOW_STEEPNESS, PARTS, SLOPE, Array

_FEWEST_TO_SPLIT = 10  # rows
_CUTS = 10  # tried on each input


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


def grow(rules: Array, points: Array, targets: Array, count: int, rows: int) -> Array:
    """Split rules until there are `count`, or none can be split. Each is judged on at most `rows` rows."""
    points, targets = points[: 32 * rows], targets[: 32 * rows]
    while wanted := min(count - len(rules), (len(rules) + 1) // 2):
        values, weights = fire(rules, points)
        owners, misses = weights.argmax(axis=1), targets - values
        splits = []
        for rule in np.argsort(-np.bincount(owners, misses * misses, len(rules)))[: 2 * wanted]:
            owned = np.flatnonzero(owners == rule)
            if len(owned) >= _FEWEST_TO_SPLIT:
                gain, axis, cut, width = _best_cut(points[owned[:rows]], misses[owned[:rows]])
                if gain > 0:
                    splits.append((gain * len(owned), rule, axis, cut, width))
        if not splits:
            break
        splits = sorted(splits, reverse=True)[:wanted]
        first_new = len(rules)
        rules = np.concatenate([rules, rules[[split[1] for split in splits]]])
        for new, (_, rule, axis, cut, width) in enumerate(splits, first_new):
            lower, upper = rules[rule, axis], rules[new, axis]
            lower[HIGH], upper[LOW] = cut - width / 2, cut + width / 2
            lower[LOW], upper[HIGH] = min(lower[LOW], lower[HIGH]), max(upper[LOW], upper[HIGH])
            lower[HIGH_STEEPNESS] = upper[LOW_STEEPNESS] = 4 / (width * width + 0.01)
    return rules


def _best_cut(points: Array, misses: Array) -> tuple[float, int, float, float]:
    """Where a plane on each side would gain most: the gain per row, the input, the cut, the input's spread.

    It is the score test for a break in a regression (Zeileis, Hothorn and Hornik, 2008).
    """
    count, inputs = points.shape
    centred = points - points.sum(axis=0, dtype=np.float64) / count
    covariance = centred.T @ centred / count
    spreads = np.sqrt(covariance.diagonal())
    covariance.flat[:: inputs + 1] += 0.01
    white = with_ones(centred @ np.linalg.inv(np.linalg.cholesky(covariance)).T)
    scores = (white * (misses - white @ (misses @ white) / count)[:, None]).astype(np.float32)
    cuts = np.sort(points, axis=0)[np.arange(1, _CUTS) * count // _CUTS]
    # A cut at an input's largest value leaves that value above it, so that a rare 0 among 1s can be cut off.
    is_top = cuts == points.max(axis=0)
    is_below = (points[:, None] <= np.where(is_top, np.nextafter(cuts, -np.inf), cuts)).reshape(count, -1)
    is_below = is_below.astype(np.float32)
    sums, shares = is_below.T @ scores, np.ones(count, np.float32) @ is_below / count
    balance = shares * (1 - shares)
    gains = np.einsum("cj,cj->c", sums, sums) / np.sqrt(np.where(balance > 0, balance, np.inf))
    best = int(gains.argmax())
    if not gains[best] > 0:
        return 0.0, 0, 0.0, 0.0
    axis, below = best % inputs, is_below[:, best] > 0
    cut = (points[below, axis].max() + points[~below, axis].min()) / 2
    return float(gains[best]) / count**2, axis, float(cut), float(spreads[axis])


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
    beyond = np.maximum((edges - points[:, None, :, None]) * np.float32([1, -1]), 0)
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
