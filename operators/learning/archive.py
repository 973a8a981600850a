"""The labels that a model keeps whole, each with its inputs' history, to search for dynamics and to learn again.

A snapshot holds the mean of each input over bins of lags. The first bins are single rows, and later ones widen.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning.checks import Ring
from streamcell.operators.learning.dynamics import Path, rate_of
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.records import Records, flat, from_flat, is_whole
from streamcell.operators.learning.state import ENTRY
from streamcell.operators.learning.states import checked, require
from streamcell.stream.jit import lean

Snapshots = NDArray[np.float32]
"""[label, bin, column]"""

LEAST_REACH, MOST_REACH = 256, 32_768  # rows
_MOST_BINS, _FEWEST_BINS, _BINS_TIMES_COLUMNS = 96, 20, 4000
_WINDOW_ROWS = 64  # of a label that averages a window, this many stand for it


@functools.cache
def bin_edges(reach: int, n_columns: int) -> NDArray[np.int64]:
    """The first lag of each bin, and then the reach."""
    bins = min(max(_BINS_TIMES_COLUMNS // n_columns, _FEWEST_BINS), _MOST_BINS)
    growth = 0.02
    while True:
        edges = [0]
        while edges[-1] < reach:
            edges.append(edges[-1] + max(1, round(edges[-1] * growth)))
        if len(edges) <= bins + 1:
            return np.array([*edges[:-1], reach])
        growth *= 1.05


def bin_weights(edges: NDArray[np.int64], dead_times: Floats, time_constants: Floats) -> Floats:
    """[bin, path]: the share of each bin in a filter's value. The last bin stands for all older rows too."""
    kept = 1 - rate_of(time_constants)
    older = kept ** np.maximum(edges[:, None] - dead_times, 0)
    older[-1] = 0
    weights: Floats = older[:-1] - older[1:]
    return weights


def path_weights(edges: NDArray[np.int64], path: Path) -> NDArray[np.float32]:
    weights = bin_weights(edges, np.array([path.dead_time]), np.array([path.time_constant]))[:, 0]
    return np.where(weights > 1e-9, weights, 0).astype(np.float32)


class Archive:
    """The kernel appends entries and points. Their snapshots are taken later, in bulk."""

    def __init__(self, n_channels: int) -> None:
        self.entries, self.points = np.zeros(16, ENTRY), np.zeros((16, n_channels))
        self.snapshots: Snapshots = np.empty((0, 0, 0), np.float32)
        self.completed = 0

    @property
    def nbytes(self) -> int:
        return self.entries.nbytes + self.points.nbytes + self.snapshots.nbytes

    def complete(self, count: int, ring: Ring, rows: float, edges: NDArray[np.int64]) -> None:
        """Take the snapshots that the first `count` entries lack, from the ring of their unit."""
        if count > self.completed:
            if len(self.snapshots) < count:
                grown = np.empty((len(self.entries), len(edges) - 1, ring.shape[1] - 1), np.float32)
                if self.completed:
                    grown[: self.completed] = self.snapshots[: self.completed]
                self.snapshots = grown
            new = slice(self.completed, count)
            _take_snapshots(
                self.entries[new], ring, rows, edges, self.snapshots[new], np.empty(ring.shape[1])
            )
            self.completed = count

    def keep(self, chosen: Any, room: int) -> int:
        """Only these entries stay, in arrays with room for so many. Returns their number."""
        count = len(chosen)
        entries, points = np.zeros(room, ENTRY), np.zeros((room, self.points.shape[1]))
        entries[:count], points[:count] = self.entries[chosen], self.points[chosen]
        self.entries, self.points = entries, points
        whole = chosen[chosen < self.completed]
        self.snapshots[: len(whole)], self.completed = self.snapshots[whole], len(whole)
        return count

    def rebin(self, old: NDArray[Any], new: NDArray[np.int64]) -> None:
        """For other edges. Lags beyond the old ones take the oldest values."""
        if self.completed:
            nearest = np.searchsorted(old[:-1], (new[:-1] + new[1:] - 1) // 2, side="right") - 1
            self.snapshots = np.ascontiguousarray(self.snapshots[:, nearest])
        else:
            self.snapshots = np.empty((0, 0, 0), np.float32)

    def move_to(self, old: list[Path], new: list[Path], edges: NDArray[np.int64]) -> None:
        """Give the points other channels. What is not known of an input counts as its median."""
        count, points = self.completed, np.zeros((len(self.entries), len(new)))
        for place, path in enumerate(new):
            if path in old:
                points[:, place] = self.points[:, old.index(path)]
            elif count:
                values = self.snapshots[:count, :, path.column] @ path_weights(edges, path)
                is_known = np.isfinite(values)
                points[:count, place] = np.where(
                    is_known, values, np.median(values[is_known]) if is_known.any() else 0
                )
        self.points = points

    def state(self, count: int) -> dict[str, Any]:
        return {
            "entries": flat(self.entries[:count]),
            "points": self.points[:count],
            "snapshots": self.snapshots[: self.completed],
            "room": len(self.entries),
        }

    def restore(self, state: dict[str, Any], count: int, shape: tuple[int, int]) -> None:
        """`shape` is that of one snapshot."""
        require(type(state["room"]) is int and count <= state["room"] <= 1 << 16, "labels")
        self.entries = from_flat(state["entries"], ENTRY, count, "labels")
        self.points = checked(state["points"], (count, self.points.shape[1]), "labels")
        require(np.isfinite(flat(self.entries)).all() and is_whole(self.entries["span"], 1, 1e9), "labels")
        self.keep(np.arange(count), state["room"])
        stored, self.completed = state["snapshots"], len(state["snapshots"])
        if self.completed:
            require(
                stored.dtype == np.float32 and stored.shape[1:] == shape and len(stored) <= count, "labels"
            )
            self.snapshots = stored.copy()


@lean
def _take_snapshots(
    entries: Records, ring: Ring, rows: float, edges: NDArray[np.int64], snapshots: Snapshots, sums: Floats
) -> None:
    """A bin that holds a hole, or lies before a gap, repeats the bin after it in time."""
    n_columns, oldest = ring.shape[1] - 1, max(int(rows) - len(ring), 0)
    for index in range(len(entries)):
        entry, snapshot = entries[index], snapshots[index]
        places = int(min(entry.span, _WINDOW_ROWS))
        for each in range(len(edges) - 1):
            count = 0
            for column in range(n_columns):
                sums[column] = 0.0
            for place in range(places):
                row = int(entry.row + (entry.span - 1.0) * ((place + 0.5) / places - 0.5) + 0.5)
                since_gap = ring[row % len(ring), n_columns] if oldest <= row < rows else math.nan
                depth = min(int(since_gap), row - oldest) if since_gap >= 0.0 else -1
                slot = (row - edges[each]) % len(ring)
                for back in range(min(edges[each + 1], depth + 1) - edges[each]):
                    values, count = ring[slot - back], count + 1
                    for column in range(n_columns):
                        sums[column] += values[column]
            for column in range(n_columns):
                mean = sums[column] / count
                snapshot[each, column] = snapshot[each - 1, column] if each and math.isnan(mean) else mean
