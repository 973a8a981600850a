"""From produce to consume at 1,000 records/s: the `rbf` flow, at least once, beside a bare aiokafka relay."""

import asyncio
import gc
import os
import time
from itertools import chain
from pathlib import Path

import msgpack
import numpy as np
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from benchmarks.harness import print_table
from benchmarks.kafka_rig import flow_config, new_name, one_broker, stream, worker
from tests.kafka.clients import create_topic, messages

RATE = 1000
SECONDS = int(os.environ.get("LATENCY_SECONDS", "60"))
WARM_UP_SECONDS = 3


async def delays(broker: str, source: str, sink: str, seconds: int) -> list[float]:
    """The median, the 99th and the 99.9th percentile in milliseconds, the first seconds left out."""
    records = list(chain.from_iterable(stream(RATE * (seconds + WARM_UP_SECONDS))))
    found: list[float] = []
    gc.collect()
    gc.freeze()
    async with (
        AIOKafkaProducer(bootstrap_servers=broker) as producer,
        AIOKafkaConsumer(bootstrap_servers=broker, auto_offset_reset="earliest") as consumer,
    ):
        consumer.assign([TopicPartition(sink, 0)])
        await producer.send_and_wait(source, msgpack.packb(records.pop()))
        await consumer.getone()

        async def send() -> None:
            start = time.perf_counter()
            for number, record in enumerate(records):
                if (early := start + number / RATE - time.perf_counter()) > 0:
                    await asyncio.sleep(early)
                await producer.send(source, msgpack.packb(record | {"sent": time.perf_counter()}))

        sending = asyncio.create_task(send())
        while len(found) < len(records):
            for part in (await consumer.getmany(timeout_ms=1000)).values():
                now = time.perf_counter()
                found += [now - msgpack.unpackb(message.value)["sent"] for message in part]
        await sending
    return (1000 * np.percentile(found[RATE * WARM_UP_SECONDS :], [50, 99, 99.9])).tolist()


async def relay(broker: str, seconds: int) -> list[float]:
    source, name = new_name(), new_name()
    await create_topic([broker], source)
    async with worker(broker, name, "benchmarks.kafka_peers.relay", broker, source, name):
        return await delays(broker, source, name, seconds)


async def measure(broker: str) -> None:
    await relay(broker, SECONDS // 4)  # warms the broker's JIT
    source, name = new_name(), new_name()
    await create_topic([broker], source)
    with flow_config(broker, source, name, "msgpack", "at-least-once") as config:
        async with worker(broker, name, "streamcell", "run", config):
            ours = await delays(broker, source, name, SECONDS)
            # The first part of a stored model, of which the topic keeps the last few.
            keys = [msgpack.unpackb(message.key) for message in await messages([broker], f"{name}.f.state")]
            has_snapshot = any(step and part == 0 for step, _, part, _ in keys)
    theirs = await relay(broker, SECONDS)
    print_table(
        f"Latency in ms over {SECONDS} s at {RATE:,} records/s, {'with' if has_snapshot else 'WITHOUT'} snapshots",
        ["Percentile", "`rbf` flow", "Bare relay", "Ratio"],
        [
            (share, own, peer, own / peer)
            for share, own, peer in zip((50, 99, 99.9), ours, theirs, strict=True)
        ],
    )


def run(data: Path) -> None:
    with one_broker() as broker:
        asyncio.run(measure(broker))
