"""What watching costs. The flow runs in memory, where no broker's work hides the monitor's.

Copies of one flow take the same records in short turns, so that the machine's noise falls on all alike.
"""

import asyncio
import gc
import time
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from benchmarks.harness import print_table
from benchmarks.kafka_rig import INPUTS, stream
from benchmarks.operations_rig import fetch
from streamcell.monitoring.settings import Http
from streamcell.pipeline import Pipeline
from streamcell.service import monitored
from streamcell.stream.batch import Record
from tests.kafka.clients import eventually, running
from tests.streamcell.monitoring.flows import Tap, flow_of, fuzzy, rbf

_TURNS = 100
# Keys, records in a batch, and records in a turn.
_CASES = ((10_000, 1000, 2000), (1, 2000, 2000), (1, 1, 100))


class Contender:
    """`path` is asked for once in each `interval` seconds of this flow's own work."""

    def __init__(
        self, steps: list[Any], key: str | None, title: str, path: str = "", interval: float = 1.0
    ) -> None:
        self.title = title
        self._path, self._interval = path, interval
        self._tap = Tap()
        self._flow = flow_of(*steps, source=self._tap, key=key)
        for step in self._flow.steps:
            step.sink = None
        self._turn_ended = asyncio.Event()
        self.reset()

    def reset(self) -> None:
        self._next_request = self.seconds = self.slowest_answer = 0.0

    async def start(self, stack: AsyncExitStack) -> None:
        pipeline = Pipeline(name="bench", flows=[self._flow], http=Http(port=0))
        meter = self._flow.meter
        observe = meter.observe_latency

        def after_batch(seconds: float, records: int) -> None:
            if self._path:
                observe(seconds, records)
            if meter.records_in == self._goal:
                self._turn_ended.set()

        meter.observe_latency = after_batch
        if self._path:
            self._address = await stack.enter_async_context(monitored(pipeline)) + self._path
        await stack.enter_async_context(running(pipeline))
        await eventually(lambda: meter.is_ready, 600)

    async def take(self, records: list[Record], batch_size: int) -> None:
        """Counts the whole process's CPU time: the monitor's thread and the request's too."""
        self._goal = self._flow.meter.records_in + len(records)
        for first in range(0, len(records), batch_size):
            self._tap.put(records[first : first + batch_size])
        start = time.process_time()
        if self._path and self.seconds >= self._next_request:
            self._next_request += self._interval
            self.slowest_answer = max(self.slowest_answer, await asyncio.to_thread(self._ask))
        await self._turn_ended.wait()
        self._turn_ended.clear()
        # A refit that this flow began in the background is this flow's work.
        while True:
            before = time.process_time()
            await asyncio.sleep(0.002)
            if time.process_time() - before < 0.001:
                break
        self.seconds += time.process_time() - start

    def _ask(self) -> float:
        start = time.perf_counter()
        fetch(self._address)
        return time.perf_counter() - start


async def _compare(keys: int, batch_size: int, per_turn: int) -> list[tuple[object, ...]]:
    """A fleet shares one `rbf` model, with a label in one record of 20. A lone key has two steps, and all labels."""

    def contender(*watcher: Any) -> Contender:
        if keys > 1:
            return Contender([rbf(inputs=INPUTS, share=True)], "unit", *watcher)
        return Contender([fuzzy(inputs=INPUTS), rbf(inputs=INPUTS)], None, *watcher)

    unwatched, *others = contenders = [
        contender("Nothing"),
        contender("The histories, and metrics each second", "/metrics"),
        contender("The page, open", "/view", 3.0 if keys > 1 else 1.0),
        *([contender("The page, on one unit", "/view?flow=main&unit=u7")] if keys > 1 else []),
    ]
    pieces = stream(2 * keys + _TURNS * per_turn, keys=keys, labelled=0.05 if keys > 1 else 1.0)
    records = [record for piece in pieces for record in piece]
    async with AsyncExitStack() as stack:
        for each in contenders:
            await each.start(stack)
            # Setting a unit up costs far more than a record, and would flatter the page.
            await each.take(records[: 2 * keys], 1000)
            each.reset()
        # A full collection takes longer than a turn, and would be charged to whichever flow it fell on.
        gc.freeze()
        stack.callback(gc.unfreeze)
        for turn in range(_TURNS):
            first, start = turn % len(contenders), 2 * keys + turn * per_turn
            for each in contenders[first:] + contenders[:first]:
                await each.take(records[start : start + per_turn], batch_size)
    rate = _TURNS * per_turn / unwatched.seconds
    return [
        (
            each.title,
            keys,
            batch_size,
            rate,
            f"{100 * (1 - unwatched.seconds / each.seconds):.1f}",
            1000 * each.slowest_answer,
        )
        for each in others
    ]


def run(data: Path) -> None:
    rows = [row for case in _CASES for row in asyncio.run(_compare(*case))]
    header = (
        "Watched by",
        "Keys",
        "Batch",
        "Unwatched records per CPU-second",
        "Cost, %",
        "Slowest answer, ms",
    )
    print_table("The cost of watching a flow", header, rows)
