"""Counts the objects that cross a line: tracking by detection, with constant velocity and optimal assignment."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.measure.sampling import Point

_TRACK = np.dtype(
    [("place", np.float64, 2), ("velocity", np.float64, 2), ("diameter", np.float64)]
    + [(name, np.int64) for name in ("side", "seen", "missed", "is_counted")]
)
"""`side` is that of the line on which it was last clearly seen: 1, -1, or 0 if it has not been."""
_MOST_TRACKS = 200  # those nearest to the line
_MOST_MISSED = 5  # frames
_PLAY = 1.5  # pixels from the line, within which a centre is on neither side
_VOTERS = 4


@dataclass
class Crossings:
    total: int = 0
    tracks: NDArray[np.void] = field(default_factory=lambda: np.empty(0, _TRACK))
    flow: NDArray[np.float64] = field(default_factory=lambda: np.zeros(2))
    """The usual velocity, which a new object is taken to have."""

    def follow(self, found: NDArray[np.void], elapsed: float, start: Point, end: Point, side: int) -> int:
        """How many crossed since the last frame, to the line's `side` (1 or -1), or to either (0)."""
        direction = np.subtract(end, start) / math.dist(start, end)
        normal = np.array([-direction[1], direction[0]])
        now = np.zeros(len(found), _TRACK)
        now["place"], now["diameter"] = np.c_[found["x"], found["y"]], found["diameter"]
        now = now[np.argsort(np.abs((now["place"] - start) @ normal), kind="stable")[:_MOST_TRACKS]]
        now["velocity"] = self.flow
        before = self.tracks.copy()
        before["velocity"][before["seen"] == 0] = self.flow
        expected = before["place"] + elapsed * before["velocity"]
        old, new = _pairs(before, expected, now, elapsed)
        moved = (now["place"][new] - before["place"][old]) / elapsed
        trust = np.where(before["seen"][old] > 0, 0.5, 0.0)[:, None]
        now["velocity"][new] = trust * before["velocity"][old] + (1 - trust) * moved
        now["seen"][new] = before["seen"][old] + 1
        for name in ("side", "is_counted"):
            now[name][new] = before[name][old]
        if len(new):
            self.flow = np.median(now["velocity"][new], axis=0)

        away, along = (now["place"] - start) @ normal, (now["place"] - start) @ direction
        # Where it passed the line, which a fast object has left well behind.
        towards = now["velocity"] @ normal
        ago = np.clip(away / np.where(towards, towards, np.inf), 0, elapsed * (1 + _MOST_MISSED))
        along -= ago * (now["velocity"] @ direction)
        sides = np.where(np.abs(away) > _PLAY, np.sign(away), now["side"]).astype(np.int64)
        crossed = (sides * now["side"] < 0) & (sides != -side) & (now["is_counted"] == 0)
        crossed &= (along >= 0) & (along <= math.dist(start, end))
        now["side"], now["is_counted"] = sides, now["is_counted"] | crossed

        before["place"], before["missed"] = expected, before["missed"] + 1
        before["missed"][old] = _MOST_MISSED + 1
        self.tracks = np.concatenate([now, before[before["missed"] <= _MOST_MISSED][:_MOST_TRACKS]])
        self.total += int(crossed.sum())
        return int(crossed.sum())


def _pairs(
    before: NDArray[np.void], expected: NDArray[np.float64], now: NDArray[np.void], elapsed: float
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The numbers of the tracks, and of the objects that go on with them."""
    from scipy.optimize import linear_sum_assignment

    if not (len(before) and len(now)):
        return np.empty(0, np.intp), np.empty(0, np.intp)
    misses = (now["place"] @ (1, 1j))[None] - (expected @ (1, 1j))[:, None]
    sizes = np.maximum(before["diameter"][:, None], now["diameter"])
    unlike = np.abs(before["diameter"][:, None] - now["diameter"]) + 0.1 * sizes * before["missed"][:, None]
    gate = 0.75 * sizes + 0.3 * elapsed * np.hypot(*before["velocity"].T)[:, None]
    costs = (np.abs(misses) + unlike) / gate
    is_current = before["missed"] == 0
    if is_current.any() and np.mean(costs[is_current].min(axis=1) < 0.5) < 0.5:
        # The belt has started or jumped. Take the common shift that fits best, and of equal ones the smallest.
        shifts = misses[is_current][:_VOTERS].ravel()
        shifts = np.append(0, shifts[np.argsort(np.abs(shifts))[: 8 * _VOTERS]])
        shifts = shifts[np.abs(shifts) < 4 * sizes.max()]
        trials = (np.abs(misses[None] - shifts[:, None, None]) + unlike) / gate
        fits = (
            np.minimum(trials[:, is_current].min(axis=2), 1).sum(axis=1) + 0.15 * np.abs(shifts) / sizes.max()
        )
        costs = trials[fits.argmin()]
    old, new = linear_sum_assignment(np.minimum(costs, 1))
    is_near = costs[old, new] < 1
    return old[is_near], new[is_near]
