"""Lines that are each one whole row, cut into columns without making an object for every cell."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

_LINE_END, _RETURN, _QUOTE = b'\n\r"'


def without_quotes(text: bytes, separator: str) -> bytes | None:
    """None unless each pair of quotes is around one whole cell that would read the same without them."""
    if _QUOTE not in text:
        return text
    data = np.frombuffer(b"\n%b\n" % text, np.uint8)
    quotes = np.flatnonzero(data == _QUOTE)
    is_end = (data == ord(separator)) | (data == _LINE_END) | (data == _RETURN)
    if len(quotes) % 2 or not (is_end[quotes[::2] - 1].all() and is_end[quotes[1::2] + 1].all()):
        return None
    return None if np.logical_or.reduceat(is_end, quotes)[::2].any() else text.replace(b'"', b"")


class PlainLines:
    def __init__(self, data: NDArray[np.uint8], ends: NDArray[np.intp], width: int) -> None:
        """A line end follows each cell in `data`, and `ends` says where."""
        self._data = data
        self._ends = ends.reshape(-1, width)
        self._sizes = np.diff(ends, prepend=-1).reshape(-1, width)
        self.height = len(self._ends)

    @classmethod
    def of(cls, text: bytes, separator: str, width: int) -> "PlainLines | None":
        """None unless every line has `width` cells, and any quotes could be left out."""
        if (bare := without_quotes(text, separator)) is None:
            return None
        data = np.frombuffer(bare, np.uint8)
        is_line_end = data == _LINE_END
        ends = np.flatnonzero(is_line_end | (data == ord(separator)))
        if (
            len(ends) != width * np.count_nonzero(is_line_end)
            or not is_line_end[ends[width - 1 :: width]].all()
        ):
            return None
        data = data.copy()
        data[ends] = _LINE_END
        lines = cls(data, ends, width)
        # A run of spaces is one separator, not empty cells.
        return None if separator == " " and lines._sizes.min() == 1 else lines

    def __getitem__(self, place: int) -> list[str]:
        sizes = self._sizes[:, place]
        shifts = self._ends[:, place] + 1 - np.cumsum(sizes)
        places = np.repeat(shifts, sizes)
        places += np.arange(len(places))
        return str(self._data[places[:-1]].data, "utf-8").split("\n")

    def __iter__(self) -> Iterator[list[str]]:
        return map(self.__getitem__, range(self._ends.shape[1]))

    def starts_with_digits(self, place: int) -> bool:
        """Whether each of a column's cells starts with a digit, a sign or a point."""
        first = self._data[self._ends[:, place] + 1 - self._sizes[:, place]]
        return bool(first.min() >= ord("-") and first.max() <= ord("9"))

    def cells(self, places: Sequence[int]) -> bytes:
        """These columns, which ascend, row after row. A line end follows each cell."""
        if len(places) == self._ends.shape[1]:
            return self._data.tobytes()
        is_wanted = np.zeros(self._ends.shape, bool)
        is_wanted[:, places] = True
        return bytes(self._data[np.repeat(is_wanted.ravel(), self._sizes.ravel())])
