"""Many byte strings in one buffer, as in Arrow's binary views, so that none needs a Python object of its own."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Places = NDArray[np.int64]

NULL = -1
"""The start and the end of an item that is None."""
PADDING = bytes(16)
"""What every buffer ends in. A kernel may read a word at any place of an item, and a zero ends each loop over JSON."""


class Packed(Sequence[Any]):
    __slots__ = ("data", "ends", "starts")

    def __init__(self, data: Bytes, starts: Places, ends: Places) -> None:
        self.data, self.starts, self.ends = data, starts, ends

    @classmethod
    def of(cls, items: Sequence[bytes | None]) -> "Packed":
        if isinstance(items, Packed):
            return items
        present = list(filter(None, items))
        data = padded(*present)
        if len(present) == len(items):
            lengths = np.fromiter(map(len, present), np.int64, len(items))
            return cls(data, (ends := lengths.cumsum()) - lengths, ends)
        starts, ends = np.full((2, len(items)), NULL)
        if items.count(None) < len(items):
            rows = [row for row, item in enumerate(items) if item is not None]
            lengths = np.array([len(item) for item in items if item is not None], np.int64)
            ends[rows] = lengths.cumsum()
            starts[rows] = ends[rows] - lengths
        return cls(data, starts, ends)

    @property
    def lengths(self) -> Places:
        return self.ends - self.starts

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        """An item; or, for a slice or an array of rows, those items in the same buffer."""
        if isinstance(index, slice | np.ndarray):
            return Packed(self.data, self.starts[index], self.ends[index])
        start = self.starts[index]
        return None if start == NULL else self.data[start : self.ends[index]].tobytes()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def tolist(self) -> list[Any]:
        if not len(present := self.starts[self.starts != NULL]):
            return [None] * len(self)
        first = present.min()
        data = self.data[first : self.ends.max()].tobytes()
        spans = zip((self.starts - first).tolist(), (self.ends - first).tolist(), strict=True)
        return [data[start:end] if start >= 0 else None for start, end in spans]


def padded(*parts: Any) -> Bytes:
    return np.frombuffer(b"".join((*parts, PADDING)), np.uint8)


def longest(items: Sequence[bytes | None]) -> int:
    if isinstance(items, Packed):
        return int(items.lengths.max(initial=0))
    return max(map(len, filter(None, items)), default=0)
