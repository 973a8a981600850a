"""A ring buffer for each unit, all in one array of bounded size."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.intp]

_MOVED_AT_ONCE = 2**16


class Rings:
    """The more units there are, the fewer records each keeps. A busy unit never pushes out a quiet one's."""

    def __init__(self, dtype: np.dtype[np.void], nbytes: int, deepest: int) -> None:
        self._dtype, self._nbytes = dtype, nbytes
        # NumPy moves plain bytes several times faster than fields.
        self._cells = np.zeros((0, deepest), f"V{dtype.itemsize}")
        self.counts = np.zeros(0, np.int64)
        """How many records each slot has ever been given."""

    @property
    def depth(self) -> int:
        return int(self._cells.shape[1])

    def grow(self, slots: int) -> None:
        depth = min(self.depth, self._nbytes // (slots * self._dtype.itemsize))
        cells = np.zeros((slots, depth), self._cells.dtype)
        used = self.counts.nonzero()[0]
        if kept := min(depth, self.counts.max(initial=0)):
            for part in np.array_split(used, 1 + len(used) * kept // _MOVED_AT_ONCE):
                rows, numbers = part[:, None], self.counts[part, None] - np.arange(1, kept + 1)
                cells[rows, numbers % depth] = self._cells[rows, numbers % self.depth]
        self._cells, self.counts = cells, np.pad(self.counts, (0, slots - len(self.counts)))

    def append(self, slots: Slots, records: NDArray[Any]) -> None:
        """A slot may come several times."""
        if not (len(slots) and self.depth):
            return
        sizes: Any
        cells = records.view(self._cells.dtype).reshape(-1)
        if slots[0] == slots[-1] and (slots == slots[0]).all():
            own, sizes, cells = slots[:1], len(slots), cells[-self.depth :]
            places = own * self.depth + (self.counts[own] + np.arange(sizes - len(cells), sizes)) % self.depth
        else:
            order = slots.astype(np.uint16).argsort(kind="stable")  # a radix sort
            ordered, cells = slots.take(order), cells.take(order)
            starts = np.flatnonzero(np.diff(ordered, prepend=-1))
            own, sizes = ordered[starts], np.diff(starts, append=len(slots))
            numbers = np.arange(len(slots)) + (self.counts[own] - starts).repeat(sizes)
            places = ordered * self.depth + numbers % self.depth
        self._cells.put(places, cells)
        self.counts[own] += sizes

    def latest(self, slots: Slots, most: int) -> tuple[NDArray[np.void], NDArray[np.bool_]]:
        """A row of records for each slot, the newest last, and which of them exist."""
        numbers = self.counts[slots, None] + np.arange(-min(most, self.depth), 0)
        places = slots[:, None] * self.depth + numbers % max(self.depth, 1)
        return self._cells.take(places).view(self._dtype), numbers >= 0

    def of(self, slot: int) -> NDArray[np.void]:
        return self.latest(np.array([slot]), self.counts[slot])[0].reshape(-1)

    def erase(self, field: str) -> None:
        self._cells.view(self._dtype)[field][self.counts > 0] = 0
