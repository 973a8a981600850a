"""Keys that come and go, and the memory that the connector spends on each."""

import asyncio
import tracemalloc

from aiokafka import TopicPartition

from streamcell.connectors.kafka import claims, key_ownership
from streamcell.connectors.kafka.admin import open_admin
from streamcell.connectors.kafka.claims import open_claims
from streamcell.connectors.kafka.settings import Kafka
from streamcell.connectors.kafka.state_log import StateLog
from streamcell.stream.checkpoint import Entry
from tests.connectors.kafka.helpers import backend_of
from tests.kafka.clients import create_topic, messages, produce, records, running
from tests.stream.trace import by_x, traces


async def test_expired_keys_leave_the_state_and_the_keys_topic(brokers, name, worker, monkeypatch):
    monkeypatch.setattr(key_ownership, "SPARE_CLAIMS", 10)
    monkeypatch.setattr(claims, "REMEMBERED_QUERIES", 10)
    await create_topic(brokers, f"{name}-in", 2)
    inputs = [
        {"x": x, "unit": f"order-{x}" if x % 2 else "lasting", "t": 1_700_000_000_000 + 1000 * x}
        for x in range(800)
    ]

    def expiring():
        return worker(key="unit", time="t", key_expiry="10s")

    async with running(expiring()):
        for end in range(40, 801, 40):
            await produce(brokers, f"{name}-in", inputs[end - 40 : end])
            outputs = await records(brokers, f"{name}-out", end)
    assert by_x(outputs) == traces(inputs, "unit")
    assert len(await messages(brokers, f"{name}.f.keys")) < 250
    assert len({key for state in await backend_of(expiring()).read() for _, key in state.entries}) < 30

    async with running(expiring()):
        moved = [inputs[-1] | {"x": 800, "unit": unit} for unit in ("order-1", "lasting")]
        await produce(brokers, f"{name}-in", moved, partition=lambda _: 1)
        (letter,) = await records(brokers, f"{name}.f.dead", 1)
    assert "'lasting' has its model in partition 0" in letter["reason"]
    assert (await records(brokers, f"{name}-out"))[-1]["unit"] == "order-1"


async def test_a_copy_that_crosses_a_release_does_not_bring_the_claim_back(brokers, name):
    kafka, key = Kafka(brokers=brokers), ("key", "a")
    async with open_admin(kafka) as admin:
        await admin.ensure(name)
    async with open_claims(kafka, name) as copy:
        following = asyncio.create_task(copy.follow())
        await copy.claim([key], 0)
        await copy.claim([key], 1)
        stale = copy.first(key)
        assert stale == (0, 0)
        await copy.release(["a"])
        await copy.claim([key], 2)
        await copy._send({key: stale})
        assert (copy.first(key), +copy.counts) == ((3, 2), {2: 1})
        following.cancel()


def test_the_state_log_keeps_nothing_in_memory_for_a_key():
    class Nowhere:
        def add(self, *message):
            pass

    log = StateLog(TopicPartition("state", 0), 2**20)
    tracemalloc.start()
    try:
        for number in range(5000):
            log.put(Nowhere(), Entry("step", f"order-{number:012d}", b"state"))
        assert tracemalloc.get_traced_memory()[0] < 20 * 5000
    finally:
        tracemalloc.stop()
