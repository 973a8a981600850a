"""A worker's memory over a long backlog, and how soon it answers again after a restart with a full model."""

import asyncio
import os
import time
from pathlib import Path

from benchmarks.harness import print_table
from benchmarks.kafka_rig import backlog, flow_config, new_name, one_broker, stream, watch, worker
from streamcell.config import load_pipeline
from streamcell.stream.checkpoint import Entry
from streamcell.stream.entries import load_entry
from tests.kafka.clients import admin_client, produce

RECORDS = int(os.environ.get("MEMORY_RECORDS", "10000000"))
MEGABYTE = 2**20


async def measure(broker: str) -> None:
    source, name = await backlog(broker, RECORDS, "msgpack"), new_name()
    with flow_config(
        broker, source, name, "msgpack", "exactly-once", sink=', fields = ["_id", "prediction"]'
    ) as config:
        async with worker(broker, name, "streamcell", "run", config) as process:
            readings = await watch(broker, name, process, RECORDS)
            await asyncio.sleep(1)
        pipeline = load_pipeline(config)
        (state,) = await pipeline.backend(pipeline.flows[0]).read()
        stored = sum(map(len, state.entries.values()))
        (step,) = (step.operator for step in pipeline.flows[0].steps)
        entry = next(Entry(*name, data) for name, data in state.entries.items() if name[1] is not None)
        in_memory = step.state_bytes(load_entry(step, entry))

        async with admin_client([broker]) as admin:
            await admin.delete_topics([name])
        await produce([broker], source, next(stream(1, seed=1)))
        start = time.perf_counter()
        async with worker(broker, name, "streamcell", "run", config) as process:
            restored = (await watch(broker, name, process, 1))[-1].wall - start
    async with admin_client([broker]) as admin:
        await admin.delete_topics([source])
    fifths = [
        max(reading.memory for reading in readings if fifth <= 5 * reading.records / RECORDS < fifth + 1.1)
        / MEGABYTE
        for fifth in range(5)
    ]
    print_table(
        "One `rbf` worker, exactly once",
        ["Measure", "Figure", "Target"],
        [
            (
                f"Peak memory in each fifth of {RECORDS:,} records, MB",
                " ".join(f"{peak:.0f}" for peak in fifths),
                "flat, under 500",
            ),
            (
                f"From process start to the first result, with a model of {in_memory / MEGABYTE:.0f} MB "
                f"({stored / MEGABYTE:.0f} MB stored), s",
                restored,
                "under 5",
            ),
        ],
    )


def run(data: Path) -> None:
    with one_broker() as broker:
        asyncio.run(measure(broker))
