"""What watching costs. The flow runs in memory, where no broker's work hides the monitor's."""

import asyncio
import gc
import threading
import time
from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks.harness import print_table
from benchmarks.kafka_rig import INPUTS, stream
from benchmarks.operations_rig import fetch
from connectors.memory import MemorySource
from operators.samples.fuzzy import FuzzyStep
from operators.samples.rbf import RBFStep
from stream.flow import Flow, Step
from streamcell.monitoring.settings import Http
from streamcell.pipeline import Pipeline
from streamcell.service import monitored

_ROUNDS = 4
# What is asked for, how often in seconds, and the target.
_WATCHERS = {
    "Metrics, scraped every second": ("/metrics", 1.0, "under 3"),
    "The live page, open": ("/view", 0.4, ""),
}


def run(data: Path) -> None:
    rows = []
    for count, batch_size in ((30_000, 1000), (3000, 1)):
        records = [record for piece in stream(count) for record in piece]
        best: dict[str | None, float] = {}
        for _ in range(_ROUNDS):
            for watcher in (None, *_WATCHERS):
                seconds = asyncio.run(_timed(MemorySource(records, batch_size), watcher))
                best[watcher] = min(seconds, best.get(watcher, seconds))
        for watcher, (*_, target) in _WATCHERS.items():
            cost = 100 * (1 - best[None] / best[watcher])
            rows.append(
                (watcher, batch_size, count / best[None], count / best[watcher], f"{cost:.1f}", target)
            )
    header = ("Watched by", "Batch", "Unwatched, records/s", "Watched", "Cost, %", "Target")
    print_table("The cost of watching a `fuzzy` and an `rbf` step", header, rows)


async def _timed(source: MemorySource, watcher: str | None) -> float:
    """The whole process's CPU time, so that the monitor's thread and the asker's count."""
    steps = [Step(kind(inputs=INPUTS, target="y")) for kind in (FuzzyStep, RBFStep)]
    pipeline = Pipeline(name="bench", flows=[Flow("f", source, steps)], http=Http(port=0))
    for step in steps:
        step.operator.warm_up()
    done = threading.Event()
    async with AsyncExitStack() as stack:
        if watcher:
            path, interval, _ = _WATCHERS[watcher]
            address = await stack.enter_async_context(monitored(pipeline)) + path

            def keep_asking() -> None:
                while not done.wait(interval):
                    fetch(address)

            fetch(address)
            asker = threading.Thread(target=keep_asking)
            asker.start()
            stack.callback(asker.join)
            stack.callback(done.set)
        gc.collect()
        start = time.process_time()
        await pipeline.run()
        return time.process_time() - start
