"""A backtest's tables as the arrays that a sensor takes, a piece at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from connectors.files.order import Rows, is_newest_first, ranked_by_time
from connectors.files.source import FileSource
from connectors.tables import Piece
from operators.learning.learner import Floats
from operators.preparation.durations import milliseconds
from operators.preparation.validity import Validity
from operators.samples.join import NO_CLAIMS
from operators.samples.labels import ID, TIME
from operators.samples.matching import ARRIVAL, CLAIMED, WHERE
from operators.samples.reading import Reader
from stream.batch import Batch
from stream.errors import InputError
from stream.flow import Feed
from streamcell.backtest.plan import Lab, Plan

_SORTED_ROWS = 4096


@dataclass
class Block:
    inputs: Floats
    labels: Floats
    facts: Floats
    progress: float
    claims: Floats = field(default_factory=lambda: NO_CLAIMS)


@dataclass
class Trouble:
    """How often something was wrong, and the first time."""

    count: int = 0
    first: str = ""

    def note(self, count: int, example: str) -> None:
        self.count += count
        self.first = self.first or example


class Blocks:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        lab = plan.lab
        feed = None
        if lab:
            feed = Feed(FileSource(path=lab.table.path), id=lab.id and "id", sample_id=plan.sample_id)
        validity = Validity(lab.table.missing if lab else ())
        self._reader = Reader(plan.step, plan.step.meter, "the backtest", feed, validity)
        self.waits = bool(plan.delay or plan.step.dead_time or plan.step.window or (lab and lab.is_timed))
        self.rules = self._reader.rules[0]
        self.rows = 0
        self.unreadable = Trouble()
        self.unusable = {name: Trouble() for name in plan.step.inputs}

    def __iter__(self) -> Iterator[Block]:
        blocks, lab = self._in_order(), self._plan.lab
        if lab is None:
            return blocks
        claims = self._claims(lab)
        return _released(blocks, claims) if lab.is_timed else _looked_up(blocks, claims)

    def _in_order(self) -> Iterator[Block]:
        blocks = map(self._block, self._plan.table.pieces())
        if (first := next(blocks, None)) is None:
            raise InputError(f"{self._plan.table.path.name} has no rows")
        if not (self._plan.time and is_newest_first(list(map(int, first.facts[:200, TIME])))):
            yield from chain([first], blocks)
            return
        parts = zip(*((block.inputs, block.labels, block.facts) for block in (first, *blocks)), strict=True)
        inputs, labels, facts = map(np.concatenate, parts)
        order = np.argsort(facts[:, TIME], kind="stable")
        for start in range(0, len(order), _SORTED_ROWS):
            rows = order[start : start + _SORTED_ROWS]
            yield Block(inputs[rows], labels[rows], facts[rows], (start + len(rows)) / len(order))

    def _block(self, piece: Piece) -> Block:
        plan = self._plan
        self.rows += len(piece)
        problems: dict[int, Any] = dict(piece.problems)
        times: list[Any] = piece.times(plan.time) if plan.time else []
        for row, time in enumerate(times):
            if isinstance(time, InputError):
                problems[row], times[row] = time, None
        inputs = piece.numbers(plan.step.inputs)
        labels = np.full(len(piece), np.nan) if plan.lab else piece.numbers([plan.target])[:, 0]
        facts = self._reader.facts(_Timed(piece, times or [None] * len(piece)))
        if times:
            facts[:, TIME] = np.array(times, np.float64)
        kept = np.delete(np.arange(len(piece)), list(problems))
        if problems:
            row = min(problems)
            self.unreadable.note(len(problems), f"data row {piece.first + row + 1:,}: {problems[row]}")
            inputs, labels, facts = inputs[kept], labels[kept], facts[kept]
        if (is_nan := np.isnan(inputs)).any():
            for column in np.flatnonzero(is_nan.any(axis=0)).tolist():
                name, row = plan.step.inputs[column], int(kept[is_nan[:, column].argmax()])
                trouble = self.unusable[name]
                value = piece.column(name)[row]
                why = "is empty" if value is None else f"has {value!r:.40}"
                trouble.note(int(is_nan[:, column].sum()), f"data row {piece.first + row + 1:,} {why}")
        return Block(inputs, labels, facts, piece.progress)

    def _claims(self, lab: Lab) -> Floats:
        """The lab's labels in order of arrival, each with its time of arrival where a claim has its place."""
        records, arrivals = [], []
        for piece in lab.table.pieces():
            nothing: list[Any] = [None] * len(piece)
            sampled = piece.times(lab.sampled) if lab.sampled else nothing
            arrived = piece.times(lab.arrived) if lab.arrived else sampled
            ids = piece.column(lab.table.find(lab.id)) if lab.id else nothing
            for row, label in enumerate(piece.column(self._plan.target)):
                where = f"{lab.table.path.name}, data row {piece.first + row + 1:,}"
                faults = (piece.problems.get(row), sampled[row], arrived[row]) if label is not None else ()
                if fault := piece.problems.get(row) or next(
                    (f for f in faults if isinstance(f, InputError)), None
                ):
                    self.unreadable.note(1, f"{where}: {fault}")
                elif label is not None:
                    records.append(
                        {"_id": where, "_time": sampled[row], "id": ids[row], self._plan.target: label}
                    )
                    arrivals.append(arrived[row] or 0)
        due = np.array(arrivals, np.intp) + (milliseconds(lab.delay) if lab.delay else 0)
        labels = Batch.of(records)
        claims, _ = self._reader.claims(replace(Batch.of([]), labels=labels, labels_due=due))
        for rejection in labels.rejections:
            self.unreadable.note(1, f"{rejection.id}: it has no id")
        return claims[np.argsort(claims[:, ARRIVAL], kind="stable")]


@dataclass
class _Timed:
    piece: Piece
    times: list[Any]

    def __len__(self) -> int:
        return len(self.piece)

    def column(self, name: str) -> list[Any]:
        return self.times if name == "_time" else self.piece.column(name)


def _released(blocks: Iterator[Block], claims: Floats) -> Iterator[Block]:
    """Each label comes after the rows up to its time of arrival, as it would in a flow of files."""
    timed = (
        Rows(0, [b], b.facts[:, TIME].astype(np.int64).tolist(), b.progress) for b in blocks if len(b.facts)
    )
    block = None
    for rows in ranked_by_time(timed):
        block, reached = rows.values[0], np.maximum.accumulate(np.array(rows.times))
        count = np.searchsorted(claims[:, ARRIVAL], reached[-1])
        block.claims, claims = claims[:count].copy(), claims[count:]
        block.claims[:, ARRIVAL] = np.searchsorted(reached, block.claims[:, ARRIVAL], side="right")
        yield block
    if block:
        claims[:, ARRIVAL] = 0
        yield Block(block.inputs[:0], block.labels[:0], block.facts[:0], 1.0, claims)


def _looked_up(blocks: Iterator[Block], claims: Floats) -> Iterator[Block]:
    """Without times of arrival, each label is put in the row that has its id."""
    labels = dict(claims[:, [WHERE, CLAIMED]].tolist())
    for block in blocks:
        block.labels = np.array(
            [labels.pop(name, np.nan) for name in block.facts[:, ID].tolist()], np.float64
        )
        yield block
