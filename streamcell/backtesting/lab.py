"""A backtest's separate table of labels."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.connectors.tables import Piece, Table
from streamcell.operators.learning.learner import Floats
from streamcell.operators.soft_sensor.ids import id_numbers
from streamcell.stream.durations import milliseconds
from streamcell.stream.errors import InputError, shown
from streamcell.stream.intake import key_text
from streamcell.stream.times import TimeField
from streamcell.stream.values import floats_of


@dataclass
class Trouble:
    """How often something was wrong, and the first time."""

    count: int = 0
    first: str = ""

    def note(self, count: int, example: str) -> None:
        self.count += count
        self.first = self.first or example


class Result(NamedTuple):
    key: str
    id: Any
    sampled: int | None
    arrived: int
    label: Any


def keys_of(piece: Piece, column: str) -> list[str | InputError]:
    """As a flow spells them."""
    return [
        key_text(value) or InputError(f"its key {column!r} is {'empty' if value is None else shown(value)}")
        for value in piece.column(column)
    ]


@dataclass
class Lab:
    """It is read at once, into `results`."""

    table: Table
    target: str
    id: str | None = None
    key: str | None = None
    sampled: TimeField | None = None
    arrived: TimeField | None = None
    delay: timedelta | None = None
    """How long after sampling each result arrived, where the table does not say."""

    def __post_init__(self) -> None:
        if not (self.id or self.sampled):
            raise InputError("`labels` needs `sampled`, the column of when each sample was taken, or `id`")
        if self.arrived and self.delay is not None:
            raise InputError("give `arrived` or `lab_delay`, not both")
        if not self.is_timed and not self.id:
            raise InputError(
                "say when the lab's results became known, or the backtest would use them too soon: "
                "with the column `arrived`, or a fixed `lab_delay` such as 4h"
            )
        if self.delay is not None and not self.sampled:
            raise InputError("`lab_delay` counts from the time of sampling; add the column `sampled`")
        self.target = self.table.find(self.target)
        self.sampled = self.sampled and self.table.time_field(self.sampled)
        self.arrived = self.arrived and self.table.time_field(self.arrived)
        self.unreadable = Trouble()
        self.results = [result for piece in self.table.pieces() for result in self._read(piece)]
        if not self.results:
            cause = f" that can be used; {self.unreadable.first}" if self.unreadable.count else ""
            raise InputError(f"{self.table.name} has no result in the column {self.target}{cause}")

    @property
    def is_timed(self) -> bool:
        return self.arrived is not None or self.delay is not None

    def _read(self, piece: Piece) -> Iterator[Result]:
        nothing: list[Any] = [None] * len(piece)
        sampled: list[Any] = piece.times(self.sampled) if self.sampled else nothing
        arrived: list[Any] = piece.times(self.arrived) if self.arrived else sampled
        ids = piece.column(self.table.find(self.id)) if self.id else nothing
        keys: list[Any] = keys_of(piece, self.table.find(self.key)) if self.key else [""] * len(piece)
        delay = milliseconds(self.delay) if self.delay else 0
        is_missing = np.isin(floats_of(piece.column(self.target)), self.table.missing)
        for row, label in enumerate(piece.column(self.target)):
            if (label is None or is_missing[row]) and row not in piece.problems:
                continue
            parts = [piece.problems.get(row), sampled[row], arrived[row], keys[row]]
            if self.id and ids[row] in (None, ""):
                parts.append(InputError("it has no id"))
            if fault := next((part for part in parts if isinstance(part, InputError)), None):
                self.unreadable.note(1, f"{self.table.name}, data row {piece.first + row + 1:,}: {fault}")
            else:
                yield Result(keys[row], ids[row], sampled[row], (arrived[row] or 0) + delay, label)


def lot_ends(results: list[Result], ids: Floats) -> tuple[NDArray[np.intp], int]:
    """For each result, the last of the consecutive rows that have its id; and the most such rows.

    An id that is used again gets its results in turn. One that no row has gets the last row.
    """
    ends = np.flatnonzero(np.append(ids[1:] != ids[:-1], True))
    wanted = id_numbers([result.id for result in results])
    uses = defaultdict(list)
    for end in ends[np.isin(ids[ends], wanted)].tolist():
        uses[ids[end]].append(end)
    found = []
    for name in wanted.tolist():
        own = uses.get(name) or [len(ids) - 1]
        found.append(own.pop(0) if own[1:] else own[0])
    return np.array(found, np.intp), int(np.diff(ends, prepend=-1).max())
