"""A backtest's separate table of labels, and how they are released among its rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np

from streamcell.backtest.block import Block, Trouble, keys_of
from streamcell.connectors.files.order import Rows, ranked_by_time
from streamcell.connectors.tables import Piece, Table
from streamcell.operators.learning.learner import Floats
from streamcell.operators.soft_sensor.labels import ID, TIME
from streamcell.operators.soft_sensor.matching import ARRIVAL, CLAIMED, WHERE
from streamcell.stream.batch import Batch
from streamcell.stream.durations import milliseconds
from streamcell.stream.errors import InputError
from streamcell.stream.times import TimeField


@dataclass
class Lab:
    """It is read at once, into `labels`."""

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
            raise InputError("--labels needs --sampled COLUMN (when each sample was taken) or --id COLUMN")
        if self.arrived and self.delay is not None:
            raise InputError("give --arrived or --lab-delay, not both")
        if not self.is_timed and not self.id:
            raise InputError(
                "say when the lab's results became known, or the backtest would use them too soon: "
                "--arrived COLUMN, or a fixed --lab-delay such as 4h"
            )
        if self.delay is not None and not self.sampled:
            raise InputError("--lab-delay counts from the time of sampling; add --sampled COLUMN")
        self.target = self.table.find(self.target)
        self.sampled = self.sampled and self.table.time_field(self.sampled)
        self.arrived = self.arrived and self.table.time_field(self.arrived)
        self.unreadable = Trouble()
        labels = [label for piece in self.table.pieces() for label in self._read(piece)]
        if not labels:
            cause = f" that can be used; {self.unreadable.first}" if self.unreadable.count else ""
            raise InputError(f"{self.table.path.name} has no result in the column {self.target}{cause}")
        keys, arrivals, records = map(list, zip(*labels, strict=True))
        due = np.array(arrivals, np.intp) + (milliseconds(self.delay) if self.delay else 0)
        self.labels = Batch.of([])
        """Each label has its time of arrival where a flow's has its place."""
        self.labels.labels, self.labels.labels_due = Batch.of(records, keys), due

    @property
    def is_timed(self) -> bool:
        return self.arrived is not None or self.delay is not None

    def _read(self, piece: Piece) -> Iterator[tuple[Any, Any, Any]]:
        """Each result's key, time of arrival and record."""
        nothing: list[Any] = [None] * len(piece)
        sampled = piece.times(self.sampled) if self.sampled else nothing
        arrived = piece.times(self.arrived) if self.arrived else sampled
        ids = piece.column(self.table.find(self.id)) if self.id else nothing
        keys = keys_of(piece, self.table.find(self.key)) if self.key else [""] * len(piece)
        for row, label in enumerate(piece.column(self.target)):
            if label is None and row not in piece.problems:
                continue
            parts = [piece.problems.get(row), sampled[row], arrived[row], keys[row]]
            if self.id and ids[row] in (None, ""):
                parts.append(InputError("it has no id"))
            where = f"{self.table.path.name}, data row {piece.first + row + 1:,}"
            if fault := next((part for part in parts if isinstance(part, InputError)), None):
                self.unreadable.note(1, f"{where}: {fault}")
            else:
                record = {"_id": where, "_time": sampled[row], "id": ids[row], self.target: label}
                yield keys[row], arrived[row] or 0, record

    def among(self, blocks: Iterator[Block], claims: Floats) -> Iterator[Block]:
        """One key's blocks, with its claims."""
        claims = claims[np.argsort(claims[:, ARRIVAL], kind="stable")]
        return _released(blocks, claims) if self.is_timed else _looked_up(blocks, claims)


def _released(blocks: Iterator[Block], claims: Floats) -> Iterator[Block]:
    """Each label comes after the rows up to its time of arrival, as it would in a flow of files."""
    timed = (Rows(0, [b], b.facts[:, TIME].astype(np.int64).tolist(), b.progress) for b in blocks if b)
    block = None
    for rows in ranked_by_time(timed):
        block, reached = rows.values[0], np.maximum.accumulate(np.array(rows.times))
        count = np.searchsorted(claims[:, ARRIVAL], reached[-1])
        block.claims, claims = claims[:count].copy(), claims[count:]
        block.claims[:, ARRIVAL] = np.searchsorted(reached, block.claims[:, ARRIVAL], side="right")
        yield block
    if block is not None:
        claims[:, ARRIVAL] = 0
        yield replace(block[:0], claims=claims)


def _looked_up(blocks: Iterator[Block], claims: Floats) -> Iterator[Block]:
    """Without times of arrival, each label is put in the row that has its id."""
    labels = dict(claims[:, [WHERE, CLAIMED]].tolist())
    for block in blocks:
        block.labels = np.array(
            [labels.pop(name, np.nan) for name in block.facts[:, ID].tolist()], np.float64
        )
        yield block
