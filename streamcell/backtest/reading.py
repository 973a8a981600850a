"""A backtest's table as blocks of rows, key by key and oldest first."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from streamcell.backtest.block import Block, Trouble, keys_of
from streamcell.backtest.plan import Plan
from streamcell.connectors.files.order import is_newest_first
from streamcell.connectors.files.source import FileSource
from streamcell.connectors.tables import Piece
from streamcell.operators.learning.learner import Floats
from streamcell.operators.soft_sensor.join import NO_CLAIMS
from streamcell.operators.soft_sensor.keys import Shares
from streamcell.operators.soft_sensor.labels import TIME
from streamcell.operators.soft_sensor.meter import NO_MODEL, NOT_A_NUMBER
from streamcell.operators.soft_sensor.reading import Reader
from streamcell.stream.errors import InputError, shown
from streamcell.stream.flow import FlowInput
from streamcell.stream.validity import Validity

MOST_HELD_CELLS = 30_000_000
_BLOCK_ROWS = 4096


class Reading:
    """A table without a key is read in pieces, unless it is newest first. Any other is held in memory."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        lab = plan.lab
        feed = None
        if lab:
            feed = FlowInput(FileSource(path=lab.table.path), id=lab.id and "id", sample_id=plan.sample_id)
        validity = Validity(lab.table.missing if lab else ())
        self._reader = Reader(plan.step, plan.step.meter, "the backtest", feed, validity)
        self._counts = plan.step.meter.targets[0].label_counts
        self._units: dict[str, int] = {}
        self.rules = self._reader.rules[0]
        self.rows = 0
        self.marker: tuple[str, float] | None = None
        """A column, and a number in it that seems to stand for no value."""
        self.unreadable = replace(lab.unreadable) if lab else Trouble()
        self.unusable = {name: Trouble() for name in plan.step.inputs}

    def __iter__(self) -> Iterator[tuple[str, Iterator[Block]]]:
        lab, claims = self._plan.lab, self._claims()
        for key, blocks in self._by_key():
            yield key, lab.among(blocks, claims.pop(key, NO_CLAIMS[:0].copy())) if lab else blocks
        self._counts[NO_MODEL] += sum(map(len, claims.values()))

    def _claims(self) -> dict[str, Floats]:
        if not self._plan.lab:
            return {}
        claims, keys = self._reader.claims(self._plan.lab.labels)
        shares = Shares(keys)
        claims = shares.gathered(claims)
        return {key: claims[start:end] for key, (start, end) in shares.spans.items()}

    def _by_key(self) -> Iterator[tuple[str, Iterator[Block]]]:
        blocks = _gathered(map(self._block, self._plan.table.pieces()))
        first = next(blocks)
        blocks = chain([first], blocks)
        if not (self._plan.key or self._is_newest_first(first)):
            yield "", blocks
            return
        whole = self._held(blocks)
        sizes = np.bincount(whole.units)
        parts = np.split(np.argsort(whole.units, kind="stable"), np.cumsum(sizes)[:-1])
        keys, done = list(self._units) or [""], 0
        # A report shows the first.
        for unit in np.argsort(-sizes, kind="stable").tolist():
            rows = parts[unit]
            if self._is_newest_first(whole[rows[:200]]):
                rows = rows[np.argsort(whole.facts[rows, TIME], kind="stable")]
            if len(rows):
                yield keys[unit], _in_blocks(whole, rows, done)
            done += len(rows)

    def _is_newest_first(self, block: Block) -> bool:
        return bool(self._plan.time) and is_newest_first(list(map(int, block.facts[:200, TIME])))

    def _held(self, blocks: Iterator[Block]) -> Block:
        held = []
        for block in blocks:
            held.append(block)
            # The share read tells the whole table's size long before it is in memory.
            cells = self.rows * (block.inputs.shape[1] + block.facts.shape[1] + 2)
            if cells / max(block.progress, 0.1) > MOST_HELD_CELLS:
                why, fix = (
                    ("with --key", "split it")
                    if self._plan.key
                    else ("newest first", "sort it, oldest first")
                )
                raise InputError(
                    f"a table that is read {why} is held in memory, and {self._plan.table.path.name} needs "
                    f"more than the limit of {MOST_HELD_CELLS:,} numbers; {fix}"
                )
        return Block.joined(held)

    def _block(self, piece: Piece) -> Block:
        plan = self._plan
        self.rows += len(piece)
        problems: dict[int, InputError] = dict(piece.problems)
        times = _without_errors(piece.times(plan.time), problems) if plan.time else [None] * len(piece)
        facts = self._reader.facts(_Timed(piece, times))
        if plan.time:
            facts[:, TIME] = np.array(times, np.float64)
        units = np.zeros(len(piece), np.intp)
        if plan.key:
            keys = _without_errors(keys_of(piece, plan.key), problems)
            units[:] = [self._units.setdefault(key, len(self._units)) for key in keys]
        width = len(plan.step.inputs)
        numbers = piece.numbers(plan.step.inputs if plan.lab else [*plan.step.inputs, plan.target])
        self.marker = self.marker or _marker_in(numbers, [*plan.step.inputs, plan.target])
        labels = np.full(len(piece), np.nan) if plan.lab else numbers[:, width]
        block = Block(numbers[:, :width], labels, facts, units, piece.progress)
        kept = np.delete(np.arange(len(piece)), list(problems))
        if problems:
            row = min(problems)
            self.unreadable.note(len(problems), f"data row {piece.first + row + 1:,}: {problems[row]}")
            block = block[kept]
        if (is_nan := np.isnan(block.inputs)).any():
            self._note_gaps(piece, kept, is_nan)
        if not plan.lab and np.isnan(block.labels).any():
            self._counts[NOT_A_NUMBER] += _count_words(piece.column(plan.target), labels)
        return block

    def _note_gaps(self, piece: Piece, kept: Any, is_nan: Any) -> None:
        for (name, trouble), gaps in zip(self.unusable.items(), is_nan.T, strict=True):
            if trouble.first:
                trouble.count += int(gaps.sum())
            elif gaps.any():
                row = int(kept[gaps.argmax()])
                value = piece.column(name)[row]
                why = "is empty" if value is None else f"has {shown(value)}"
                if re.fullmatch(r"\([0-9., ]+\)", str(value)):
                    why += ", which may be negative or only uncertain; save negative numbers with a minus"
                trouble.note(int(gaps.sum()), f"data row {piece.first + row + 1:,} {why}")


@dataclass
class _Timed:
    piece: Piece
    times: list[Any]

    def __len__(self) -> int:
        return len(self.piece)

    def raw(self, name: str) -> list[Any]:
        return self.times if name == "_time" else self.piece.column(name)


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
    """Labels such as "<0.05"."""
    return sum(
        bool(cells[row]) and type(cells[row]) is str for row in np.flatnonzero(np.isnan(labels)).tolist()
    )


def _gathered(blocks: Iterator[Block]) -> Iterator[Block]:
    """A piece has too few rows to pay for the calls that each block takes."""
    parts: list[Block] = []
    for block in blocks:
        parts.append(block)
        if sum(map(len, parts)) >= _BLOCK_ROWS:
            yield Block.joined(parts)
            parts = []
    if parts:
        yield Block.joined(parts)


def _in_blocks(whole: Block, rows: Any, done: int) -> Iterator[Block]:
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = whole[rows[start : start + _BLOCK_ROWS]]
        block.progress = (done + start + len(block)) / len(whole)
        yield block
