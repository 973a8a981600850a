"""What the Kafka benchmarks share: a broker, a generated stream, and workers to watch."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from aiokafka import AIOKafkaConsumer, TopicPartition

from streamcell.connectors.codecs import Format, encode
from streamcell.connectors.kafka.publish import publish
from streamcell.connectors.kafka.settings import Kafka
from tests.kafka.broker import Cluster
from tests.kafka.clients import admin_client, create_topic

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


def input_names(count: int) -> list[str]:
    return [f"x{number}" for number in range(count)]


INPUTS = input_names(10)


def stream(
    count: int, seed: int = 0, inputs: int = 10, keys: int = 1, labelled: float = 1.0
) -> Iterator[list[dict[str, Any]]]:
    """Friedman's function of the first five inputs, with noise and a slow drift. Keys take turns."""
    random, names = np.random.default_rng(seed), [*input_names(inputs), "y"]
    for first in range(0, count, _PIECE):
        x = random.random((min(_PIECE, count - first), inputs))
        a, b, c, d, e = x.take(range(5), axis=1, mode="wrap").T
        y = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
        y += random.normal(size=len(x)) + np.sin((first + np.arange(len(x))) / 20_000)
        records = [dict(zip(names, row, strict=True)) for row in np.c_[x, y].round(5).tolist()]
        for row, record in enumerate(records if keys > 1 else (), first):
            record["unit"] = f"u{row % keys}"
        for row in np.flatnonzero(random.random(len(x)) >= labelled) if labelled < 1 else ():
            del records[row]["y"]
        yield records


async def backlog(broker: str, count: int, form: Format, partitions: int = 1, **shape: Any) -> str:
    """A new topic that holds the stream."""
    topic = new_name()
    await create_topic([broker], topic, partitions)
    async with publish(Kafka(brokers=[broker]), topic) as publisher:
        for records in stream(count, **shape):
            units = [record.get("unit", "").encode() or None for record in records]
            await publisher.send(units, encode(records, form)[0])
            await asyncio.sleep(0)
    return topic


@contextmanager
def flow_config(
    broker: str,
    source: str,
    name: str,
    form: Format,
    delivery: str = "exactly-once",
    *,
    steps: Sequence[str] = ("rbf",),
    inputs: int = 10,
    flow: str = "",
    sink: str = "",
    port: int = 0,
) -> Iterator[Path]:
    """Each step also reads the outputs before its own, and the last writes to the topic `name`."""
    text = f"""
        name = "{name}"
        kafka = {{ brokers = ["{broker}"], delivery = "{delivery}" }}
        http = {{ port = {port} }}
        logging = {{ level = "warning" }}
        [flows.f]
        source = {{ type = "kafka", topic = "{source}", format = "{form}" }}
        {flow}
    """
    names = input_names(inputs)
    for step in steps:
        text += f'[[flows.f.steps]]\ntype = "{step}"\ninputs = {names}\ntarget = "y"\n'
        names.append("virtual")
    text += f'sink = {{ type = "kafka", topic = "{name}", format = "{form}"{sink} }}'
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bench.toml")
        path.write_text(text)
        yield path


def worker(broker: str, sink: str, *command: object) -> AbstractAsyncContextManager[psutil.Process]:
    """`python -m` with these arguments, writing to the topic `sink`."""
    return program(broker, sink, sys.executable, "-m", *command)


@asynccontextmanager
async def program(broker: str, sink: str, *command: object) -> AsyncIterator[psutil.Process]:
    await create_topic([broker], sink)
    process = subprocess.Popen(list(map(str, command)))  # noqa: ASYNC220
    try:
        yield psutil.Process(process.pid)
    finally:
        process.terminate()
        process.wait()


async def delete_topics(broker: str, *prefixes: str) -> None:
    """Left in place, the results of earlier rounds push the input out of the page cache."""
    async with admin_client([broker]) as admin:
        await admin.delete_topics(
            [topic for topic in await admin.list_topics() if topic.startswith(prefixes)]
        )


async def watch(
    broker: str, sink: str, process: psutil.Process, count: int, pause: float = 0.02
) -> list[Reading]:
    """Readings until the topic holds `count` records. Transaction markers, a few in 10,000, count among them."""
    partition, readings = TopicPartition(sink, 0), []
    async with AIOKafkaConsumer(bootstrap_servers=broker) as consumer:
        while not readings or readings[-1].records < count:
            if process.status() == psutil.STATUS_ZOMBIE:
                raise RuntimeError("the worker ended early")
            await asyncio.sleep(pause)
            records = (await consumer.end_offsets([partition]))[partition]
            cpu = sum(process.cpu_times()[:2])
            readings.append(Reading(records, time.perf_counter(), cpu, process.memory_info().rss))
    return readings
