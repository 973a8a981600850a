"""A backtest's table as blocks of columns, and what was wrong with its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamcell.backtesting.lab import Trouble, keys_of
from streamcell.backtesting.plan import Plan
from streamcell.connectors.tables import Piece
from streamcell.operators.learning.learner import Floats
from streamcell.stream.errors import InputError, shown

BLOCK_ROWS = 8192
_BLOCK_CELLS = 1_000_000


@dataclass
class Block:
    """Consecutive rows. Each array has an item for each."""

    columns: dict[str, Any]
    rows: Any
    """Their numbers in the table."""
    times: Any
    """Zeros in a table without times."""
    progress: float

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> "Block":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Block(columns, self.rows[rows], self.times[rows], self.progress)

    @classmethod
    def joined(cls, blocks: Sequence["Block"]) -> "Block":
        columns = {
            name: np.concatenate([each.columns[name] for each in blocks]) for name in blocks[0].columns
        }
        rows, times = (np.concatenate([getattr(each, name) for each in blocks]) for name in ("rows", "times"))
        return cls(columns, rows, times, blocks[-1].progress)


class TableRows:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.count = 0
        self.words = 0
        """Labels such as "<0.05"."""
        self.marker: tuple[str, float] | None = None
        """A column, and a number in it that seems to stand for no value."""
        self.unreadable = replace(plan.lab.unreadable) if plan.lab else Trouble()
        self.unusable = {name: Trouble() for name in plan.step.numeric_inputs}

    def blocks(self) -> Iterator[Block]:
        """A piece has too few rows to pay for the calls that each batch takes, so several make a block."""
        parts: list[Block] = []
        size = min(BLOCK_ROWS, _BLOCK_CELLS // len(self._plan.step.features))
        for piece in self._plan.table.pieces():
            parts.append(self._block(piece))
            if sum(map(len, parts)) >= size:
                yield Block.joined(parts)
                parts = []
        if parts:
            yield Block.joined(parts)

    def _block(self, piece: Piece) -> Block:
        plan, inputs = self._plan, self._plan.step.numeric_inputs
        self.count += len(piece)
        problems: dict[int, InputError] = dict(piece.problems)
        times = _without_errors(piece.times(plan.time), problems) if plan.time else None
        names = inputs if plan.lab else [*inputs, plan.target]
        numbers = piece.numbers(names)
        self.marker = self.marker or _marker_in(numbers, names)
        texts = {
            name: piece.column(name)
            for name in (plan.sample_id, *plan.controls, *plan.step.categories)
            if name
        }
        if plan.key:
            texts[plan.key] = _without_errors(keys_of(piece, plan.key), problems)
        columns = {name: np.fromiter(values, object, len(values)) for name, values in texts.items()}
        columns |= dict(zip(names, numbers.T, strict=True))
        rows = np.arange(piece.first, piece.first + len(piece))
        block = Block(columns, rows, np.array(times or 0 * rows), piece.progress)
        kept = np.delete(np.arange(len(piece)), list(problems))
        if problems:
            row = min(problems)
            self.unreadable.note(len(problems), f"data row {piece.first + row + 1:,}: {problems[row]}")
            block = block[kept]
            block.times = block.times.astype(np.int64)
        if (
            is_nan := np.isnan(numbers[kept, : len(inputs)] if problems else numbers[:, : len(inputs)])
        ).any():
            self._note_gaps(piece, kept, is_nan)
        if not plan.lab and np.isnan(numbers[:, -1]).any():
            self.words += _count_words(piece.column(plan.target), numbers[:, -1])
        return block

    def _note_gaps(self, piece: Piece, kept: Any, is_nan: Any) -> None:
        for (name, trouble), gaps in zip(self.unusable.items(), is_nan.T, strict=True):
            if trouble.first:
                trouble.count += int(gaps.sum())
            elif gaps.any():
                row = int(kept[gaps.argmax()])
                value = piece.column(name)[row]
                why = "is empty" if value is None else f"has {shown(value)}"
                trouble.note(int(gaps.sum()), f"data row {piece.first + row + 1:,} {why}")


def _without_errors(values: list[Any], problems: dict[int, InputError]) -> list[Any]:
    """Each error becomes None, and its row's problem."""
    for row, value in enumerate(values):
        if isinstance(value, InputError):
            problems.setdefault(row, value)
            values[row] = None
    return values


def _marker_in(numbers: Floats, names: list[str]) -> tuple[str, float] | None:
    """Such as -200 or -9999: it recurs, and lies further below the other values than they spread."""
    lowest = np.fmin.reduce(numbers)
    for column in np.flatnonzero((lowest <= -99) & (lowest == np.round(lowest))).tolist():
        values, marker = numbers[:, column], float(lowest[column])
        others = values[values > marker]
        if (
            np.count_nonzero(values == marker) > 2 < len(others)
            and others.min() - marker > np.ptp(others) > 0
        ):
            return names[column], marker
    return None


def _count_words(cells: list[Any], labels: Floats) -> int:
    return sum(
        bool(cells[row]) and type(cells[row]) is str for row in np.flatnonzero(np.isnan(labels)).tolist()
    )
