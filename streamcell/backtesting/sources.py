"""A table and its lab sheet as a flow's sources, in the order in which a live flow would have met them."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from itertools import chain, tee
from typing import Any

import numpy as np

from streamcell.backtesting.lab import Lab, lot_ends
from streamcell.backtesting.plan import Plan
from streamcell.backtesting.table_rows import BLOCK_ROWS, Block, TableRows
from streamcell.connectors.files import order
from streamcell.operators.soft_sensor.ids import id_numbers
from streamcell.operators.soft_sensor.keys import KeyGroups
from streamcell.stream.contracts import Chunk, Source, SourcePartition, TaskContext
from streamcell.stream.errors import InputError
from streamcell.stream.flow import FlowInput
from streamcell.stream.rows import ColumnRows

MOST_HELD_CELLS = 30_000_000
_LAB_ID = "(id)"


class _Chunks(Source, SourcePartition):
    name, start = "table", 0

    def __init__(self, chunks: Iterator[Chunk]) -> None:
        self._chunks = chunks

    @property
    def identity(self) -> str:
        return self.name

    @asynccontextmanager
    async def open(
        self, task: TaskContext, feed: FlowInput, positions: Mapping[str, int]
    ) -> AsyncIterator[list[SourcePartition]]:
        yield [self]

    async def read(self) -> Chunk | None:
        return next(self._chunks, None)


class TableSources:
    """A table without a key is read in pieces, unless it is newest first. Any other is held in memory.

    Keys that share nothing go one after the other, which is quickest, and makes the table's own order no matter.
    """

    def __init__(self, plan: Plan, progress: Callable[[float], None], keeps_order: bool) -> None:
        self._plan, self._progress = plan, progress
        self.rows = TableRows(plan)
        self.row_numbers: list[Any] | None = [] if keeps_order else None
        """The table's row numbers, in the order in which the rows are given."""
        self.longest_lot = 1
        blocks = self.rows.blocks()
        blocks = chain([first := next(blocks)], blocks)
        self._whole = self._held(blocks) if plan.key or self._is_newest_first(first.times) else None
        self._merges_by_time = bool(self._whole is None and plan.lab and plan.lab.is_timed)
        if self._whole is not None:
            self._keys = KeyGroups(
                self._whole.columns[plan.key].tolist() if plan.key else [""] * len(self._whole)
            )
            self._sequence = self._in_order(self._whole)
            blocks = self._blocks_of(self._whole)
        self.samples = _Chunks(self._sample_chunks(block for block in blocks if len(block)))
        self.labels: FlowInput | None = None
        if plan.lab:
            results = _Chunks(iter([self._label_chunk(plan.lab)]))
            self.labels = FlowInput(results, id=plan.sample_id and _LAB_ID, sample_id=plan.sample_id)

    def _is_newest_first(self, times: Any) -> bool:
        return bool(self._plan.time) and order.is_newest_first(times[:200].tolist())

    def _held(self, blocks: Iterator[Block]) -> Block:
        held = []
        for block in blocks:
            held.append(block)
            # The share read tells the whole table's size long before it is in memory.
            if self.rows.count * (len(block.columns) + 5) / max(block.progress, 0.1) > MOST_HELD_CELLS:
                why, fix = (
                    ("with `key`", "split it")
                    if self._plan.key
                    else ("newest first", "sort it, oldest first")
                )
                raise InputError(
                    f"a table that is read {why} is held in memory, and {self._plan.table.name} needs "
                    f"more than the limit of {MOST_HELD_CELLS:,} numbers; {fix}"
                )
        return Block.joined(held)

    def _in_order(self, whole: Block) -> Any:
        """The rows of `whole` as they are given. Notes each key's own, and what they merge by."""
        self._own_rows, self._ranks = {}, np.zeros(len(whole), np.int64)
        for key, (start, end) in self._keys.spans.items():
            rows = self._keys.batch_rows(np.arange(start, end))
            if self._is_newest_first(whole.times[rows[:200]]):
                rows = rows[np.argsort(whole.times[rows], kind="stable")]
            self._own_rows[key] = rows
            if self._plan.time:
                (ranked,) = order.ranked_by_time(
                    iter([order.Block(0, ColumnRows({}), whole.times[rows].tolist(), 0)])
                )
                self._ranks[rows] = np.maximum.accumulate(np.array(ranked.times))
        sequence = np.concatenate([np.empty(0, np.intp), *self._own_rows.values()])
        if not self._plan.step.share:
            return sequence
        return (
            sequence[np.argsort(self._ranks[sequence], kind="stable")]
            if self._plan.time
            else np.sort(sequence)
        )

    def _blocks_of(self, whole: Block) -> Iterator[Block]:
        for start in range(0, len(whole), BLOCK_ROWS):
            block = whole[self._sequence[start : start + BLOCK_ROWS]]
            block.progress = (start + len(block)) / len(whole)
            yield block

    def _sample_chunks(self, blocks: Iterator[Block]) -> Iterator[Chunk]:
        name, done = self._plan.table.name, 0
        ranked = None
        if self._merges_by_time:
            blocks, ahead = tee(blocks)
            ranked = order.ranked_by_time(
                order.Block(0, ColumnRows({}), each.times.tolist(), 0) for each in ahead
            )
        for block in blocks:
            places = range(done, done := done + len(block))
            if self.row_numbers is not None:
                self.row_numbers.append(block.rows)
            times = block.times.tolist() if self._plan.time else None
            ranks = next(ranked).times if ranked else places
            yield Chunk(name, places, ColumnRows(block.columns), done, 1, times, ranks=ranks)
            self._progress(block.progress)

    def _label_chunk(self, lab: Lab) -> Chunk:
        ranks = np.array([result.arrived for result in lab.results])
        if not self._merges_by_time:
            ranks = self._places_before(lab, ranks)
        by_rank = np.argsort(ranks, kind="stable")
        keys, ids, sampled, _, labels = map(list, zip(*(lab.results[each] for each in by_rank), strict=True))
        columns = {_LAB_ID: ids, lab.target: labels} | ({self._plan.key: keys} if self._plan.key else {})
        count = len(by_rank)
        return Chunk(
            lab.table.name,
            range(count),
            ColumnRows(columns),
            count,
            0,
            sampled,
            ranks=ranks[by_rank].tolist(),
        )

    def _places_before(self, lab: Lab, arrivals: Any) -> Any:
        """For each result, the place of the row after which it is released."""
        plan, name = self._plan, self._plan.sample_id or ""
        if self._whole is None:
            ids = np.concatenate(
                [id_numbers(block.columns[name].tolist()) for block in TableRows(plan).blocks()]
            )
            ends, self.longest_lot = lot_ends(lab.results, ids)
            return ends + plan.delay
        if lab.is_timed and plan.step.share:
            return np.searchsorted(self._ranks[self._sequence], arrivals, side="right") - 1
        by_key, places, found = (
            defaultdict(list),
            np.argsort(self._sequence),
            np.full(len(arrivals), len(self._whole)),
        )
        for number, result in enumerate(lab.results):
            by_key[result.key].append(number)
        for key, numbers in by_key.items():
            if (rows := self._own_rows.get(key)) is None:
                continue
            if lab.is_timed:
                found[numbers] = (
                    places[rows[0]] + np.searchsorted(self._ranks[rows], arrivals[numbers], side="right") - 1
                )
            else:
                ids = id_numbers(self._whole.columns[name][rows].tolist())
                ends, longest = lot_ends([lab.results[number] for number in numbers], ids)
                found[numbers] = places[rows[np.minimum(ends + plan.delay, len(rows) - 1)]]
                self.longest_lot = max(self.longest_lot, longest)
        return found
