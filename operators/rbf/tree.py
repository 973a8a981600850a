"""The k-d tree that every solver cuts its domain with.

Row i of a tree describes cut i. A cut's sides hold a cut's number, or ~ a region's, and points on the cut
belong to its lower side. Cut 0 has only a LOWER side, the root.
"""

from typing import NamedTuple

import numpy as np

from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.states import require

AXIS, POSITION, LOWER, UPPER, CUT_WIDTH = range(5)


class Region(NamedTuple):
    """A box in the inputs' own units, infinite where no cut bounds it, and how many nodes it has."""

    low: Floats
    high: Floats
    nodes: int


def describe(tree: Floats, counts: list[int], n_inputs: int) -> list[Region]:
    cuts, regions = tree[:, :CUT_WIDTH].tolist(), []
    pending = [(int(cuts[0][LOWER]), np.full(n_inputs, -np.inf), np.full(n_inputs, np.inf))]
    while pending:
        branch, low, high = pending.pop()
        if branch < 0:
            regions.append(Region(low, high, counts[~branch]))
            continue
        axis, position, lower, upper = cuts[branch]
        top, bottom = high.copy(), low.copy()
        # A cut among nodes that are shared from next door can lie outside its box.
        top[int(axis)] = bottom[int(axis)] = min(max(position, low[int(axis)]), high[int(axis)])
        pending += [(int(upper), bottom, high), (int(lower), low, top)]
    return regions


def middle_gap(ordered: Floats) -> tuple[int, float]:
    """How many of the sorted values lie below their most central gap, and where that is. 0 if all are equal."""
    below = np.arange(1, len(ordered))
    balance = (ordered[1:] > ordered[:-1]) * np.minimum(below, below[::-1])
    last = int(balance.argmax())
    low, high = float(ordered[last]), float(ordered[last + 1])
    middle = low / 2 + high / 2
    return (last + 1 if high > low else 0), (middle if middle < high else low)


def redirect(tree: Floats, old: int, new: int) -> None:
    """Make the side that holds `old` hold `new`."""
    sides = tree[:, LOWER : UPPER + 1]
    sides[sides == old] = new


def require_tree(tree: Floats, n_inputs: int) -> None:
    """Every cut and region must be held exactly once, so that no path from the root can loop."""
    size, held = len(tree), np.append(tree[1:, LOWER : UPPER + 1], tree[:1, LOWER])
    require(size and np.array_equal(np.sort(held), np.delete(np.arange(-size, size), size)), "regions")
    require(np.isin(tree[:, AXIS], range(n_inputs)).all(), "regions")
