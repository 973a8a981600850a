"""What the join costs an exactly-once Kafka flow: the same labels in the samples, or on a topic of their own."""

import asyncio
import time
from pathlib import Path

from aiokafka import AIOKafkaProducer
from msgpack import packb

from benchmarks.harness import print_table
from benchmarks.kafka_rig import flow_config, new_name, one_broker, stream, watch, worker
from tests.kafka.clients import create_topic

RECORDS = 600_000
WAITING = 100_000
LATE = 1000
EVERY = 50
START = 1_700_000_000_000


async def backlog(broker: str, prompt: str, bare: str, labels: str, now: int) -> None:
    """A sample a second. Kafka timestamps put each late label `LATE` samples after its own."""
    for topic in (prompt, bare, labels):
        await create_topic([broker], topic)
    async with AIOKafkaProducer(bootstrap_servers=broker, max_batch_size=2**19) as producer:
        for piece, records in enumerate(stream(RECORDS)):
            for start in range(0, len(records), 2000):
                batches = {topic: producer.create_batch() for topic in (prompt, bare, labels)}
                for row, record in enumerate(records[start : start + 2000], piece * len(records) + start):
                    label, names = {"y": record.pop("y")}, {"n": f"S{row}", "t": START + 1000 * row}
                    values = {bare: packb(record | names)}
                    values[prompt] = values[bare] if row % EVERY else packb(record | names | label)
                    if not row % EVERY:
                        values[labels] = packb(names | label)
                    for topic, value in values.items():
                        stamp = now + row + LATE * (topic == labels)
                        assert batches[topic].append(key=None, value=value, timestamp=stamp)
                for topic, batch in batches.items():
                    await (await producer.send_batch(batch, topic, partition=0))


async def rate(broker: str, source: str, labels: str = "") -> tuple[float, float]:
    """Records per second and peak MB, from when `WAITING` samples wait. Snapshots count."""
    name = new_name()
    with flow_config(broker, source, name, "msgpack", flow=f'time = "t"\n{labels}') as config:
        async with worker(broker, name, "streamcell", "run", config) as process:
            readings = [r for r in await watch(broker, name, process, RECORDS) if r.records >= WAITING]
    first, last = readings[0], readings[-1]
    return (last.records - first.records) / (last.wall - first.wall), max(r.memory for r in readings) / 1e6


async def measure(broker: str, now: int) -> None:
    prompt, bare, labels = new_name(), new_name(), new_name()
    await backlog(broker, prompt, bare, labels, now)
    plain, memory = await rate(broker, prompt)
    rows = [("In the samples", plain, memory, 1.0, "")]
    for title, join in (("Joined by id", 'id = "n"'), ("Joined by time", 'time = "t"')):
        joined, memory = await rate(
            broker, bare, f'labels = {{ type = "kafka", topic = "{labels}", {join} }}'
        )
        rows.append((title, joined, memory, joined / plain, "at least 0.75"))
    print_table(
        f"The `rbf` Kafka flow, one label in {EVERY} samples, {WAITING:,} samples waiting",
        ["Labels", "Records per second", "Peak MB", "Ratio", "Target"],
        rows,
    )


def run(data: Path) -> None:
    with one_broker() as broker:
        asyncio.run(measure(broker, round(time.time() * 1000) - 2 * RECORDS))
