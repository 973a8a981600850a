"""A worker's peak memory, as Linux counts it, with a key for each record and under a backlog that compresses well."""

import asyncio
import os
from pathlib import Path

import msgpack
from aiokafka import AIOKafkaProducer

from benchmarks.harness import print_table
from benchmarks.kafka_rig import backlog, delete_topics, flow_config, new_name, one_broker, watch, worker

KEYS = int(os.environ.get("KEYS", "1000000"))
MODEL_MEGABYTES = 50
LARGE_RECORDS, LARGE_BYTES = 1200, 900_000


async def peak(broker: str, source: str, records: int, flow: str = "") -> float:
    name = new_name()
    with flow_config(
        broker, source, name, "msgpack", inputs=2, flow=flow, sink=', fields = ["_id"]'
    ) as config:
        config.write_text(f"model_megabytes = {MODEL_MEGABYTES}\n{config.read_text()}")
        async with worker(broker, name, "streamcell", "run", config) as process:
            await watch(broker, name, process, records, pause=1)
            status = Path(f"/proc/{process.pid}/status").read_text()  # noqa: ASYNC240
    await delete_topics(broker, source, name)
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


async def measure(broker: str) -> list[tuple[str, float]]:
    large = new_name()
    async with AIOKafkaProducer(bootstrap_servers=broker, compression_type="zstd") as producer:
        for row in range(LARGE_RECORDS):
            await producer.send(
                large, msgpack.packb({"x0": row, "x1": 1, "y": row, "pad": "0" * LARGE_BYTES})
            )
    compressed = await peak(broker, large, LARGE_RECORDS)
    keyed = await backlog(broker, KEYS, "msgpack", 2, inputs=2, keys=KEYS)
    return [
        (f"{LARGE_RECORDS:,} compressed records of {LARGE_BYTES / 1e6} MB, `rbf`", compressed),
        (
            f"{KEYS:,} keys on two partitions, `rbf`",
            await peak(broker, keyed, KEYS, f'key = "unit"\nmax_keys = {2 * KEYS}'),
        ),
    ]


def run(data: Path) -> None:
    with one_broker() as broker:
        rows = [(*row, MODEL_MEGABYTES + 500) for row in asyncio.run(measure(broker))]
    print_table(f"One worker with model_megabytes = {MODEL_MEGABYTES}", ["Backlog", "Peak MB", "Limit"], rows)
