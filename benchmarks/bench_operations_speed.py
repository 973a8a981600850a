"""What watching costs. The flow runs in memory, where no broker's work hides the monitor's.

Three copies of one flow take the same records in short turns, so that the machine's noise falls on all alike.
"""

import asyncio
import gc
import time
from contextlib import AsyncExitStack
from pathlib import Path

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


class Contender:
    """`path` is asked for once in each `interval` seconds of this flow's own work."""

    def __init__(self, title: str, path: str = "", interval: float = 0.0, target: str = "") -> None:
        self.title, self.target = title, target
        self._path, self._interval = path, interval
        self._tap = Tap()
        self._flow = flow_of(fuzzy(inputs=INPUTS), rbf(inputs=INPUTS), source=self._tap)
        for step in self._flow.steps:
            step.sink = None
        self._next_request = self.seconds = 0.0
        self._turn_ended = asyncio.Event()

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
            await asyncio.to_thread(fetch, self._address)
        await self._turn_ended.wait()
        self._turn_ended.clear()
        # A refit that this flow began in the background is this flow's work.
        while True:
            before = time.process_time()
            await asyncio.sleep(0.002)
            if time.process_time() - before < 0.001:
                break
        self.seconds += time.process_time() - start


async def _compare(batch_size: int, per_turn: int) -> list[tuple[object, ...]]:
    unwatched, *others = contenders = [
        Contender("Nothing"),
        Contender("Metrics, scraped every second", "/metrics", 1.0, "under 3"),
        Contender("The live page, open", "/view", 0.4),
    ]
    records = [record for piece in stream(_TURNS * per_turn) for record in piece]
    async with AsyncExitStack() as stack:
        for contender in contenders:
            await contender.start(stack)
        # A full collection takes longer than a turn, and would be charged to whichever flow it fell on.
        gc.freeze()
        stack.callback(gc.unfreeze)
        for turn in range(_TURNS):
            for contender in contenders[turn % 3 :] + contenders[: turn % 3]:
                await contender.take(records[turn * per_turn : (turn + 1) * per_turn], batch_size)
    rate = len(records) / unwatched.seconds
    return [
        (other.title, batch_size, rate, f"{100 * (1 - unwatched.seconds / other.seconds):.1f}", other.target)
        for other in others
    ]


def run(data: Path) -> None:
    rows = asyncio.run(_compare(2000, 2000)) + asyncio.run(_compare(1, 100))
    header = ("Watched by", "Batch", "Unwatched records per CPU-second", "Cost, %", "Target")
    print_table("The cost of watching a `fuzzy` and an `rbf` step", header, rows)
