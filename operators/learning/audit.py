"""Finds wild rows among a model's first labels, which came before there was anything to judge them by."""

import math

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning.learner import Floats

_FEWEST_FOR_INPUTS = 8  # labels
MOST_MOVED = 0.75  # of a label's size. A zero or an error code differs by more.
_CHANCE = 1e-4  # that a sound table loses a row to the deletion test


def wild_rows(points: Floats, labels: Floats, is_unchecked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """One or two labels that lie very far from the rest, or from the rest's plane.

    The rows that `is_unchecked` came before their inputs had a history, and are judged by those too.
    Where label and inputs are both far out, the plant was at another operating point, and the row stays.
    """
    is_wild, usual = _lone_extremes(labels[:, None])[:, 0], np.sort(labels)[len(labels) // 2]
    is_elsewhere = is_wild & (np.abs(labels - usual) < MOST_MOVED * np.maximum(np.abs(labels), abs(usual)))
    if is_elsewhere.any():
        is_elsewhere &= _lone_extremes(points, 0.25).any(axis=1)
    if len(labels) >= _FEWEST_FOR_INPUTS:
        is_wild |= is_unchecked & _lone_extremes(points).any(axis=1)
    # A repeated row fits as well as its twin, and is no more evidence for the plane.
    distinct, places = np.unique(np.column_stack([points, labels]), axis=0, return_inverse=True)
    if not (is_wild & ~is_elsewhere).any() and len(distinct) >= points.shape[1] + 5:
        is_wild |= np.isin(places.ravel(), _deletions(distinct[:, :-1], distinct[:, -1]))
    return np.array(is_wild & ~is_elsewhere)


def is_dead(still: float, later: Floats) -> bool:
    """Whether a value at which the first labels stood is a zero or an error code, beside those that came later."""
    gap, usual = max(later.min() - still, still - later.max()), float(np.median(later))
    return bool(gap > np.ptp(later) > 0 and abs(still - usual) > MOST_MOVED * max(abs(still), abs(usual)))


def are_plausible(labels: Floats) -> NDArray[np.bool_]:
    """For a whole table: False for a label ten times the range of the central 98% away from that range."""
    ordered, tail = np.sort(labels), max(1, len(labels) // 100) if len(labels) >= 8 else 0
    low, high = ordered[tail], ordered[-1 - tail]
    reach = 10 * (high - low) or np.inf
    return np.array((labels >= low - reach) & (labels <= high + reach))


def _lone_extremes(table: Floats, scale: float = 1.0) -> NDArray[np.bool_]:
    ordered, is_wild = np.sort(table, axis=0), np.zeros(table.shape, bool)
    for below, above in ((1, 0), (0, 1), (2, 0), (1, 1), (0, 2)):
        if (rest := len(table) - below - above) >= 3:
            low, high = ordered[below], ordered[-1 - above]
            reach = np.where(high > low, scale * (4 + 300 / rest**2) * (high - low), np.inf)
            is_wild |= (table < low - reach) | (table > high + reach)
    return is_wild


def _deletions(points: Floats, labels: Floats) -> list[int]:
    """The row or the pair without which a plane fits far better than chance allows (Cook and Weisberg, 1982)."""
    count, centred = len(labels), points - points.mean(axis=0)
    design = np.column_stack(
        [centred / (centred.std(axis=0) + 1e-9 * np.abs(points[0]) + 1e-300), np.ones(count)]
    )
    left = np.eye(count) - design @ np.linalg.solve(
        design.T @ design + 1e-6 * np.eye(design.shape[1]), design.T
    )
    errors, own = left @ (labels - labels.mean()), left.diagonal()
    squares, freedom = errors @ errors, count - design.shape[1]
    if not squares > 1e-8 * count * labels.var():
        return []
    singles = errors**2 / own
    pairs = np.outer(errors**2, own)
    pairs = (pairs + pairs.T - 2 * left * np.outer(errors, errors)) / (np.outer(own, own) - left**2 + 1e-12)
    np.fill_diagonal(pairs, 0)
    for size, gains in enumerate((singles, pairs), 1):
        kept = max(1 - gains.max() / squares, 1e-12)
        if freedom - size >= 3 and kept ** ((freedom - size) / 2) * math.comb(count, size) < _CHANCE:
            return [int(row) for row in np.unravel_index(gains.argmax(), gains.shape)]
    return []
