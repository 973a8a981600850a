"""What the Kafka benchmarks share: a broker, a generated stream, and workers to watch."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from aiokafka import AIOKafkaConsumer, TopicPartition

from connectors.codecs import Format, encode
from connectors.kafka.publish import publish
from connectors.kafka.settings import Kafka
from tests.kafka.broker import Cluster
from tests.kafka.clients import create_topic

INPUTS = [f"x{number}" for number in range(10)]
_PIECE = 20_000


class Reading(NamedTuple):
    records: int
    wall: float
    cpu: float
    memory: int


@contextmanager
def one_broker() -> Iterator[str]:
    if address := os.environ.get("KAFKA_BOOTSTRAP"):
        yield address.split(",")[0]
    else:
        with Cluster(java=()) as cluster:
            yield cluster.brokers[0]


def new_name() -> str:
    return f"bench{uuid.uuid4().hex[:8]}"


def stream(count: int, seed: int = 0) -> Iterator[list[dict[str, float]]]:
    """Friedman's function of ten inputs, five of them idle, with noise and a slow drift."""
    random = np.random.default_rng(seed)
    for first in range(0, count, _PIECE):
        x = random.random((min(_PIECE, count - first), len(INPUTS)))
        y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
        y += random.normal(size=len(x)) + np.sin((first + np.arange(len(x))) / 20_000)
        yield [dict(zip([*INPUTS, "y"], row, strict=True)) for row in np.c_[x, y].round(5).tolist()]


async def backlog(broker: str, count: int, form: Format) -> str:
    """A new topic that holds the stream."""
    topic = new_name()
    async with publish(Kafka(brokers=[broker]), topic) as publisher:
        for records in stream(count):
            await publisher.send([None] * len(records), encode(records, form)[0])
            await asyncio.sleep(0)
    return topic


@contextmanager
def rbf_config(
    broker: str, source: str, name: str, form: Format, delivery: str, sink: str = ""
) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bench.toml")
        path.write_text(f"""
            name = "{name}"
            kafka = {{ brokers = ["{broker}"], delivery = "{delivery}" }}
            http = {{ port = 0 }}
            logging = {{ level = "warning" }}
            [flows.f]
            source = {{ type = "kafka", topic = "{source}", format = "{form}" }}
            [[flows.f.steps]]
            type = "rbf"
            inputs = {INPUTS}
            target = "y"
            sink = {{ type = "kafka", topic = "{name}", format = "{form}"{sink} }}
        """)
        yield path


@asynccontextmanager
async def worker(broker: str, sink: str, *command: object) -> AsyncIterator[psutil.Process]:
    """`python -m` with these arguments, writing to the topic `sink`."""
    await create_topic([broker], sink)
    process = subprocess.Popen([sys.executable, "-m", *map(str, command)])  # noqa: ASYNC220
    try:
        yield psutil.Process(process.pid)
    finally:
        process.terminate()
        process.wait()


async def watch(broker: str, sink: str, process: psutil.Process, count: int) -> list[Reading]:
    """Readings until the topic holds `count` records. Transaction markers, a few in 10,000, count among them."""
    partition, readings = TopicPartition(sink, 0), []
    async with AIOKafkaConsumer(bootstrap_servers=broker) as consumer:
        while not readings or readings[-1].records < count:
            if process.status() == psutil.STATUS_ZOMBIE:
                raise RuntimeError("the worker ended early")
            await asyncio.sleep(0.02)
            records = (await consumer.end_offsets([partition]))[partition]
            cpu = sum(process.cpu_times()[:2])
            readings.append(Reading(records, time.perf_counter(), cpu, process.memory_info().rss))
    return readings
