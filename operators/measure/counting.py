"""Counts the objects that cross a line: tracking by detection, with constant velocity and optimal assignment.

Time is in usual intervals between frames. A frame's stamp is often when it arrived, so a long interval may be a
dropped frame or only a late one. The objects' places decide.
"""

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
_JUMP = 4.0  # diameters, by which an object of known velocity may miss its place
_PERIOD_MEMORY, _LONGEST_INTERVAL = 50, 10.0  # frames; usual intervals


@dataclass
class Crossings:
    total: int = 0
    tracks: NDArray[np.void] = field(default_factory=lambda: np.empty(0, _TRACK))
    flow: NDArray[np.float64] = field(default_factory=lambda: np.zeros(2))
    """The usual velocity, which a new object is taken to have."""
    period: float = 0.0
    frames: int = 0

    def follow(self, found: NDArray[np.void], seconds: float, start: Point, end: Point, side: int) -> int:
        """How many crossed since the last frame, to the line's `side` (1 or -1), or to either (0)."""
        direction = np.subtract(end, start) / math.dist(start, end)
        normal = np.array([-direction[1], direction[0]])
        now = np.zeros(len(found), _TRACK)
        now["place"], now["diameter"] = np.c_[found["x"], found["y"]], found["diameter"]
        now = now[np.argsort(np.abs((now["place"] - start) @ normal), kind="stable")[:_MOST_TRACKS]]
        now["velocity"] = self.flow
        before = self.tracks.copy()
        before["velocity"][before["seen"] == 0] = self.flow
        elapsed, old, new = _pairs(before, now, self._intervals(seconds))
        expected = before["place"] + elapsed * before["velocity"]
        misses = now["place"][new] - expected[old]
        gain = np.where(before["seen"][old] > 0, 0.5, 1.0)[:, None] / max(elapsed, 1.0)
        now["velocity"][new] = before["velocity"][old] + gain * misses
        now["seen"][new], now["is_counted"][new] = before["seen"][old] + 1, before["is_counted"][old]
        # A far leap may join two different objects, so it crosses nothing.
        now["side"][new] = before["side"][old] * (np.hypot(*misses.T) < _JUMP * now["diameter"][new])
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

    def _intervals(self, seconds: float) -> float:
        """So many seconds in usual intervals. The first frame has none before it."""
        if self.frames:
            usual = min(seconds, _LONGEST_INTERVAL * self.period or seconds)
            self.period += (usual - self.period) / self.frames
        self.frames = min(self.frames + 1, _PERIOD_MEMORY)
        return seconds / (self.period or seconds)


def _pairs(
    before: NDArray[np.void], now: NDArray[np.void], stamped: float
) -> tuple[float, NDArray[np.intp], NDArray[np.intp]]:
    """The intervals that have passed, and the numbers of the tracks and of the objects that go on with them."""
    from scipy.optimize import linear_sum_assignment

    if not (len(before) and len(now)):
        return 1.0, np.empty(0, np.intp), np.empty(0, np.intp)
    sizes = np.maximum(before["diameter"][:, None], now["diameter"])
    unlike = np.abs(before["diameter"][:, None] - now["diameter"]) + 0.1 * sizes * before["missed"][:, None]
    moves = (now["place"] @ (1, 1j))[None] - (before["place"] @ (1, 1j))[:, None]
    velocities = (before["velocity"] @ (1, 1j))[:, None]

    def misfit(elapsed: float) -> float:
        misses = (np.abs(moves - elapsed * velocities) + unlike) / (sizes + 0.3 * np.abs(velocities))
        return float(np.minimum(misses.min(axis=1), 1).sum())

    elapsed = 1.0 if abs(stamped - 1) < 0.02 else min(1.0, stamped, key=misfit)
    misses, gate = moves - elapsed * velocities, 0.75 * sizes + 0.3 * elapsed * np.abs(velocities)
    costs = (np.abs(misses) + unlike) / gate
    is_current = before["missed"] == 0
    if is_current.any() and np.mean(costs[is_current].min(axis=1) < 0.5) < 0.5:
        # The belt has started or jumped. Take the common shift that fits best, and of equal ones the smallest.
        shifts = misses[is_current][:_VOTERS].ravel()
        shifts = np.append(0, shifts[np.argsort(np.abs(shifts))[: 8 * _VOTERS]])
        if before["seen"][is_current].any():
            shifts = shifts[np.abs(shifts) < _JUMP * sizes.max()]
        trials = (np.abs(misses[None] - shifts[:, None, None]) + unlike) / gate
        lengths = np.abs(shifts) / (np.abs(shifts) + _JUMP * sizes.max())
        costs = trials[
            (np.minimum(trials[:, is_current].min(axis=2), 1).sum(axis=1) + 0.7 * lengths).argmin()
        ]
    old, new = linear_sum_assignment(np.minimum(costs, 1))
    is_near = costs[old, new] < 1
    return elapsed, old[is_near], new[is_near]
