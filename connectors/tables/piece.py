"""Consecutive rows of a table, read a column at a time or as records."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.stream.batch import Record
from streamcell.stream.errors import InputError, UnreadableRecord
from streamcell.stream.times import TimeField
from streamcell.stream.values import floats_of

PIECE_SIZE = 2**17
"""About how many characters of a file make a piece."""
LONGEST_ROW = 2**20


class Piece(ABC):
    first = 0
    """The number of its first row among the table's data rows, from 0."""
    missing: Sequence[float] = ()
    lines: Sequence[int] | None = None
    """Each row's first line in the file, or its row in the sheet, counted from 1. Parquet has none."""

    def __init__(self, size: int, problems: dict[int, UnreadableRecord], progress: float) -> None:
        self._size = size
        self.problems = problems
        """The rows that could not be read, by their place in this piece. Their values are all None."""
        self.progress = progress
        """The share of the table that has been read, up to 1."""

    def __len__(self) -> int:
        return self._size

    @abstractmethod
    def column(self, name: str) -> list[Any]:
        """Numbers, truth values, text and None."""

    @abstractmethod
    def may_have(self, name: str) -> bool:
        """Whether `column` can be asked for it."""

    def has(self, name: str) -> list[bool]:
        """Whether each row's record has the field, even if as null."""
        return [self.may_have(name)] * len(self)

    @abstractmethod
    def records(self) -> list[Record | UnreadableRecord]: ...

    @abstractmethod
    def as_written(self) -> Iterator[bytes]:
        """Each row before any reading of its values, for a digest."""

    def row_as_written(self, row: int) -> bytes:
        return next(islice(self.as_written(), row, None))

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        """A column for each name. NaN where a cell is no finite number, or is one of the missing markers."""
        numbers = np.empty((len(self), len(names)))
        for place, name in enumerate(names):
            numbers[:, place] = floats_of(self.column(name))
        return self._usable(numbers)

    def times(self, time: TimeField) -> list[int | InputError]:
        """Milliseconds since the epoch. `time` is from `Table.time_field`."""
        times = time.milliseconds(self.column(time.field), self.column(time.clock) if time.clock else None)
        for row, problem in self.problems.items():
            times[row] = problem
        return times

    def _usable(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        numbers[np.isinf(numbers)] = np.nan
        for marker in self.missing:
            numbers[numbers == marker] = np.nan
        return numbers


class Reader(ABC):
    """One format of file."""

    columns: list[str]
    unnamed: Collection[str] = ()
    """The columns that a header has no name for, such as a data frame's index."""

    @abstractmethod
    def pieces(self) -> Iterator[Piece]:
        """From the start, each time. None is empty."""

    def all_columns(self) -> list[str]:
        """Also those that the first rows lack."""
        return self.columns
