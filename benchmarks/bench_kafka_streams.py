"""A trivial step beside Kafka Streams with Jackson: the same JSON records, one partition, exactly once."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import print_table
from benchmarks.kafka_rig import backlog, delete_topics, new_name, one_broker, program, watch
from streamcell.connectors.packed.loading import KERNELS
from tests.kafka.broker import classpath

RECORDS = int(os.environ.get("RECORDS", 3_000_000))
ROUNDS = int(os.environ.get("ROUNDS", 3))
_PEER = Path(__file__).with_name("kafka_peers") / "streams"


async def warm_rate(broker: str, name: str, *command: object) -> float:
    """Records per CPU-second over the second half, by which the JVM has compiled its hot code."""
    async with program(broker, name, *command) as process:
        readings = await watch(broker, name, process, RECORDS)
    await delete_topics(broker, name)
    first, last = next(reading for reading in readings if reading.records >= RECORDS / 2), readings[-1]
    return (last.records - first.records) / (last.cpu - first.cpu)


async def measure(broker: str) -> None:
    KERNELS.load()  # so that they are in the cache
    jars = classpath(_PEER / "pom.xml")
    sources = {form: await backlog(broker, RECORDS, form) for form in ("json", "msgpack")}

    async def ours(form: str) -> float:
        name = new_name()
        command = ("benchmarks.kafka_peers.trivial", broker, sources[form], name, "exactly-once", form)
        return await warm_rate(broker, name, sys.executable, "-m", *command)

    async def theirs() -> float:
        name = new_name()
        java = ("java", "-Xmx1g", "-XX:+UseParallelGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=error")
        with tempfile.TemporaryDirectory() as state:
            command = ("-cp", jars, _PEER / "Trivial.java", broker, sources["json"], name, state)
            return await warm_rate(broker, name, *java, *command)

    rounds = [(await ours("json"), await theirs(), await ours("msgpack")) for _ in range(ROUNDS)]
    json, peer, packed = map(max, zip(*rounds, strict=True))
    print_table(
        "A trivial step, exactly once, in records per CPU-second",
        ["Format", "streamcell", "Kafka Streams, JSON", "Ratio"],
        [("JSON", json, peer, json / peer), ("msgpack", packed, peer, packed / peer)],
    )


def run(data: Path) -> None:
    with one_broker() as broker:
        asyncio.run(measure(broker))
