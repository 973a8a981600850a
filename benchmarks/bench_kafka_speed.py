"""Throughput on one broker beside Quix Streams: the same JSON records, one partition, the same guarantee."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson

from benchmarks.harness import print_table
from benchmarks.kafka_rig import backlog, delete_topics, flow_config, new_name, one_broker, watch, worker
from streamcell.connectors.packed.loading import KERNELS
from tests.kafka.clients import messages

TRIVIAL_RECORDS = 1_000_000
MODEL_RECORDS = 200_000
ROUNDS = int(os.environ.get("ROUNDS", 3))
ONCE, AT_LEAST = "exactly-once", "at-least-once"


class Rate(NamedTuple):
    per_cpu_second: float
    per_second: float


async def rate(broker: str, name: str, count: int, *command: object) -> Rate:
    """From the first result to the last, so that neither side's start-up counts."""
    async with worker(broker, name, *command) as process:
        readings = [reading for reading in await watch(broker, name, process, count) if reading.records]
        first, last = readings[0], readings[-1]
    records = last.records - first.records
    return Rate(records / (last.cpu - first.cpu), records / (last.wall - first.wall))


async def best_rates(*contenders: Callable[[], Awaitable[Rate]]) -> list[Rate]:
    """Each one's best. They take turns, so that noise falls on all alike."""
    rounds = [[await contender() for contender in contenders] for _ in range(ROUNDS)]
    return [Rate(*map(max, zip(*own, strict=True))) for own in zip(*rounds, strict=True)]


async def rmse(broker: str, topic: str) -> float:
    found = await messages([broker], topic, MODEL_RECORDS, isolation="read_uncommitted")
    records = [orjson.loads(message.value) for message in found[MODEL_RECORDS // 10 :]]
    return float(np.sqrt(np.mean([(record["prediction"] - record["y"]) ** 2 for record in records])))


async def measure(broker: str) -> None:
    KERNELS.load()  # so that they are in the cache
    source = await backlog(broker, TRIVIAL_RECORDS, "json")

    async def trivial(delivery: str) -> Rate:
        name = new_name()
        command = ("benchmarks.kafka_peers.trivial", broker, source, name, delivery, "json")
        found = await rate(broker, name, TRIVIAL_RECORDS, *command)
        await delete_topics(broker, name)
        return found

    async def quix(name: str, work: str, count: int) -> Rate:
        return await rate(
            broker, name, count, "benchmarks.kafka_peers.quix", broker, source, name, work, ONCE
        )

    async def rbf(name: str, delivery: str) -> Rate:
        with flow_config(broker, source, name, "json", delivery) as config:
            return await rate(broker, name, MODEL_RECORDS, "streamcell", "run", config)

    ours, ours_at_least, theirs = await best_rates(
        lambda: trivial(ONCE),
        lambda: trivial(AT_LEAST),
        lambda: quix(new_name(), "trivial", TRIVIAL_RECORDS // 2),
    )
    source = await backlog(broker, MODEL_RECORDS, "json")
    our_topics, their_topics = ([new_name() for _ in range(ROUNDS)] for _ in range(2))
    our_topic, their_topic = our_topics[0], their_topics[0]
    our_model, our_model_at_least, their_model = await best_rates(
        lambda: rbf(our_topics.pop(), ONCE),
        lambda: rbf(new_name(), AT_LEAST),
        lambda: quix(their_topics.pop(), "model", MODEL_RECORDS),
    )
    rows = [
        ("Trivial step, records per CPU-second", ours.per_cpu_second, theirs.per_cpu_second),
        ("Trivial step, records per second", ours.per_second, theirs.per_second),
        ("Model, records per CPU-second", our_model.per_cpu_second, their_model.per_cpu_second),
        ("Model, records per second", our_model.per_second, their_model.per_second),
        ("Model, RMSE", await rmse(broker, our_topic), await rmse(broker, their_topic)),
    ]
    print_table(
        "Kafka, exactly once: `rbf` against Quix Streams with River's Hoeffding tree",
        ["Measure", "streamcell", "Quix Streams", "Ratio"],
        [(measure, own, peer, own / peer) for measure, own, peer in rows],
    )
    print_table(
        "The price of exactly once, in records per second",
        ["Flow", ONCE, AT_LEAST, "Ratio"],
        [
            (
                flow,
                once.per_second,
                at_least.per_second,
                once.per_second / at_least.per_second,
            )
            for flow, once, at_least in (
                ("Trivial", ours, ours_at_least),
                ("`rbf`", our_model, our_model_at_least),
            )
        ],
    )


def run(data: Path) -> None:
    with one_broker() as broker:
        asyncio.run(measure(broker))
