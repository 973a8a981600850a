"""The dead times and time constants that a search may give an input, and the best of them for one input."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning.archive import bin_edges, bin_weights
from streamcell.operators.learning.dynamics import Path
from streamcell.operators.learning.learner import Floats
from streamcell.stream.jit import lean

_LONGEST_DEAD_TIME = 0.75  # of the reach


class Grid(NamedTuple):
    dead_times: Floats
    time_constants: Floats
    weights: NDArray[np.float32]

    def path(self, column: int, place: int) -> Path:
        return Path(column, int(self.dead_times[place]), float(self.time_constants[place]))


@functools.cache
def coarse_grid(reach: int, n_columns: int) -> Grid:
    """To choose from. It begins with the plain input."""
    edges = bin_edges(reach, n_columns)
    lags = [int(lag) for lag in (edges[:-1] + edges[1:] - 1) // 2 if lag <= _LONGEST_DEAD_TIME * reach]
    pairs = [(lag, 0.0) for lag in lags]
    for time_constant in np.geomspace(2.5, reach / 5, 4 if reach <= 1024 else 7).tolist():
        last = -math.inf
        for lag in lags:
            if lag - last >= max(0.6 * time_constant, 0.15 * lag):
                pairs.append((last := lag, time_constant))
    dead_times, time_constants = np.array(pairs, float).T
    weights = bin_weights(edges, dead_times, time_constants)
    return Grid(dead_times, time_constants, np.where(weights > 1e-9, weights, 0).astype(np.float32))


def best_filters(gram: Floats, moments: Floats, edges: NDArray[np.int64]) -> Floats:
    """For each bin that can hold a dead time, the best filter that starts there: [what it explains, dead time, lag].

    `gram` and `moments` are the products of one input's bins with one another and with the labels.
    """
    found = np.zeros((len(moments), 3))
    _score_filters(gram, moments, edges, _time_constants(edges[-1]), found, np.zeros(len(moments)))
    return found[: np.searchsorted(edges[:-1], _LONGEST_DEAD_TIME * edges[-1], side="right")]


@functools.cache
def _time_constants(reach: int) -> Floats:
    return np.append(0.0, np.geomspace(0.5, reach / 3, 47).round(2))


@lean
def _score_filters(
    gram: Floats,
    moments: Floats,
    edges: NDArray[np.int64],
    time_constants: Floats,
    found: Floats,
    pulls: Floats,
) -> None:
    """A filter is its first bin plus a share of the filter that starts at the next, so one pass scores them all."""
    bins, floor = len(moments), 0.0
    for each in range(bins):
        floor += 1e-8 * gram[each, each] + 1e-30
    for time_constant in time_constants:
        kept, norm, moment = math.exp(-1.0 / time_constant), 0.0, 0.0
        for each in range(bins - 1, -1, -1):
            width, later_norm, later_moment = edges[each + 1] - edges[each], norm, moment
            places = min(width, 3) if time_constant else 1
            for place in range(places - 1, -1, -1):
                skipped = width * place // places
                older = kept ** (width - skipped) if each < bins - 1 else 0.0
                own = 1.0 - older
                norm = (
                    own * own * gram[each, each]
                    + 2.0 * own * older * pulls[each]
                    + older * older * later_norm
                )
                moment = own * moments[each] + older * later_moment
                if moment * moment > found[each, 0] * (norm + floor):
                    found[each, 0], found[each, 2] = moment * moment / (norm + floor), time_constant
                    found[each, 1] = edges[each] + (skipped if time_constant else (width - 1) // 2)
            for other in range(each):
                pulls[other] = own * gram[each, other] + older * pulls[other]
