"""Snapshots, every stop that protects stored state, and the fix that each one names."""

import asyncio
import random
import zlib

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import NewPartitions
from aiokafka.errors import ProducerFenced

from streamcell.connectors.kafka import source
from streamcell.connectors.kafka.admin import open_admin
from streamcell.connectors.kafka.clients import BrokerFault, offset_range, open_consumer
from streamcell.connectors.kafka.state_log import StateLog
from streamcell.state import models, positions
from streamcell.stream.checkpoint import Checkpoint, Entry
from streamcell.stream.errors import StreamcellError
from tests.connectors.kafka.helpers import backend_of, crash_after, delete_before, run_until, store_of
from tests.kafka.clients import admin_client, create_topic, eventually, messages, produce, records, running
from tests.stream.trace import Trace, by_x, samples, traces


async def test_a_snapshot_skips_unchanged_models(brokers, name, worker):
    await produce(brokers, f"{name}-in", samples(50, keys=50))
    await run_until(worker(key="unit"), brokers, name, 50)
    before = len(await messages(brokers, f"{name}.f.state"))
    await produce(brokers, f"{name}-in", samples(1))
    await run_until(worker(key="unit"), brokers, name, 51)
    assert before > 50
    assert len(await messages(brokers, f"{name}.f.state")) - before <= 4


async def test_the_state_topic_stays_bounded_and_whole(worker):
    """One large model changes all the time, and fifty never do."""
    backend = backend_of(worker())
    await backend.prepare()
    random_bytes = random.Random(1).randbytes
    entries = {("s", str(key)): random_bytes(10_000) for key in range(50)}
    changed = list(entries)
    for _ in range(3):
        async with store_of(backend) as store:
            async for _ in store.load():
                pass
            for _ in range(8):
                entries["s", "large"] = random_bytes(1_500_000)
                for step, key in {*changed, ("s", "large"), *store.entries_to_rewrite()}:
                    await store.put(Entry(step, key, entries[step, key]))
                await store.commit(Checkpoint({"tasks": 1}, entries=len(entries)))
                changed = []
    held = await messages(backend.kafka.brokers, backend.names.state_topic)
    assert max(len(message.value) for message in held) < 1_000_000
    assert sum(len(message.value) for message in held) < 5 * sum(map(len, entries.values()))
    assert (await backend.read())[0].entries == entries


async def test_a_fenced_owner_cannot_commit(worker):
    backend = backend_of(worker())
    await backend.prepare()
    async with store_of(backend) as old:
        await old.put(Entry("s", "k", b"stale"))
        async with store_of(backend) as new:
            assert [item async for item in new.load()] == []
            await new.put(Entry("s", "k", b"fresh"))
            await new.commit(Checkpoint({"tasks": 1}, entries=1))
        with pytest.raises(StreamcellError, match="could not"):
            await old.commit(Checkpoint({"tasks": 1}, entries=1))
    assert (await backend.read())[0].entries == {("s", "k"): b"fresh"}


async def test_a_state_topic_that_can_expire_is_refused(brokers, name, worker):
    await create_topic(brokers, f"{name}.f.state")
    with pytest.raises(StreamcellError, match=r"retention.ms=\d+.*--add-config retention.ms=-1`"):
        await worker().run()


@pytest.mark.parametrize("lost", ["all", "part"])
async def test_lost_state_stops_the_flow_and_a_backup_fixes_it(brokers, name, worker, tmp_path, lost):
    inputs = samples(40)
    await produce(brokers, f"{name}-in", inputs[:20])
    await run_until(worker(key="unit"), brokers, name, 20)
    backend = backend_of(worker(key="unit"))
    await models.export_backup(backend, tmp_path / "backup")
    async with open_consumer(backend.kafka) as consumer:
        _, start = await StateLog(TopicPartition(f"{name}.f.state", 0), 0).last_checkpoint(consumer)
    first_entry = (await messages(brokers, f"{name}.f.state"))[-4].offset
    assert first_entry >= start
    await delete_before(brokers, f"{name}.f.state", -1 if lost == "all" else first_entry + 1)
    with pytest.raises(StreamcellError, match=r"cannot go on.*state import"):
        await worker(key="unit").run()
    await models.import_backup(backend, tmp_path / "backup")
    await produce(brokers, f"{name}-in", inputs[20:])
    assert by_x(await run_until(worker(key="unit"), brokers, name, 40)) == traces(inputs, "unit")


@pytest.mark.parametrize("ending", [run_until, crash_after])
async def test_expired_input_stops_the_flow_and_skip_fixes_it(brokers, name, worker, ending):
    inputs = samples(30)
    await produce(brokers, f"{name}-in", inputs[:10])
    await ending(worker(), brokers, name, 10)
    await produce(brokers, f"{name}-in", inputs[10:])
    await delete_before(brokers, f"{name}-in", 20)
    with pytest.raises(StreamcellError, match=r"to 19 of .* expired.*state skip"):
        await worker().run()
    changes = await positions.skip_lost_input(backend_of(worker()), to_end=False)
    assert changes[-1] == f"{name}-in:0 goes on at 20, not at 10"
    learned = inputs[20:] if len(changes) > 1 else inputs[:10] + inputs[20:]
    assert by_x(await run_until(worker(), brokers, name, 20))[10:] == traces(learned)[-10:]


async def test_a_worker_that_does_not_fit_stops_without_disturbing_the_owner(brokers, name, worker):
    await produce(brokers, f"{name}-in", samples(10))
    owner = worker()
    async with running(owner):
        await records(brokers, f"{name}-out", 10)
        with pytest.raises(StreamcellError, match="had field 'x' and now has 'unit'"):
            await worker(Trace("unit")).run()
        with pytest.raises(StreamcellError, match="stop them first"):
            await models.reset_flow(backend_of(worker()), keep_positions=False)
    assert (owner.flows[0].meter.restarts, owner.flows[0].meter.rebalances) == (0, 1)
    await models.reset_models(backend_of(worker(Trace("unit"))), "Trace", None)
    await produce(brokers, f"{name}-in", [{"x": 10, "unit": 7}])
    assert by_x(await run_until(worker(Trace("unit")), brokers, name, 11))[-1] == 7


@pytest.mark.parametrize(("keep_positions", "outputs"), [(False, [1, 1, 33]), (True, [1, 2])])
async def test_reset_forgets_the_models(brokers, name, worker, keep_positions, outputs):
    await produce(brokers, f"{name}-in", [{"x": 1}])
    await crash_after(worker(), brokers, name, 1)
    await models.reset_flow(backend_of(worker()), keep_positions)
    await produce(brokers, f"{name}-in", [{"x": 2}])
    assert by_x(await run_until(worker(), brokers, name, len(outputs))) == outputs


async def add_partitions(brokers, name, pipeline, count):
    async with admin_client(brokers) as admin:
        await admin.create_partitions({f"{name}-in": NewPartitions(count)})
    async with open_admin(pipeline.kafka) as ours, open_consumer(pipeline.kafka) as consumer:

        async def has_grown():
            return await ours.partition_count(f"{name}-in") == count

        await eventually(has_grown)
        await offset_range(consumer, [TopicPartition(f"{name}-in", count - 1)])


def by_crc32(partitions):
    return {"key": "unit", "partition": lambda record: zlib.crc32(str(record["unit"]).encode()) % partitions}


async def test_added_partitions_stop_a_keyed_flow_and_repartition_fixes_it(
    brokers, name, worker, monkeypatch
):
    monkeypatch.setattr(source, "CHECK_SECONDS", 0.3)
    inputs = samples(200, keys=20)
    await create_topic(brokers, f"{name}-in", 2)
    await produce(brokers, f"{name}-in", inputs[:100], **by_crc32(2))
    run = asyncio.create_task(worker(key="unit").run())
    await records(brokers, f"{name}-out", 100)
    await add_partitions(brokers, name, worker(), 3)
    with pytest.raises(StreamcellError, match=r"in 2 partitions and now has 3.*state repartition"):
        await run
    await produce(brokers, f"{name}-in", inputs[100:], **by_crc32(3))
    with pytest.raises(StreamcellError, match="other --partitioner"):
        await positions.repartition(backend_of(worker(key="unit")), "murmur2")
    assert await positions.repartition(backend_of(worker(key="unit")), "crc32") == 3
    assert by_x(await run_until(worker(key="unit"), brokers, name, 200)) == traces(inputs, "unit")


async def test_a_backlog_from_before_added_partitions_is_drained_in_one_task(brokers, name, worker):
    inputs = samples(400, keys=20)
    await create_topic(brokers, f"{name}-in", 2)
    await produce(brokers, f"{name}-in", inputs[:100], key="unit")
    await crash_after(worker(key="unit"), brokers, name, 100)
    await produce(brokers, f"{name}-in", inputs[100:200], key="unit")
    await add_partitions(brokers, name, worker(), 3)
    await produce(brokers, f"{name}-in", inputs[200:300], key="unit")
    with pytest.raises(StreamcellError, match="one_task = true"):
        await positions.repartition(backend_of(worker(key="unit")), "murmur2")
    assert await positions.repartition(backend_of(worker(key="unit", one_task=True)), "murmur2") == 1
    await run_until(worker(key="unit", one_task=True), brokers, name, 300)
    assert await positions.repartition(backend_of(worker(key="unit")), "murmur2") == 3
    await produce(brokers, f"{name}-in", inputs[300:], key="unit")
    assert by_x(await run_until(worker(key="unit"), brokers, name, 400)) == traces(inputs, "unit")


async def test_a_flow_without_a_key_takes_up_added_partitions(brokers, name, worker, monkeypatch):
    monkeypatch.setattr(source, "CHECK_SECONDS", 0.3)
    await produce(brokers, f"{name}-in", [{"x": 1}])
    async with running(worker()):
        await records(brokers, f"{name}-out", 1)
        await add_partitions(brokers, name, worker(), 2)
        await produce(brokers, f"{name}-in", [{"x": 2}], partition=lambda _: 1)
        assert by_x(await records(brokers, f"{name}-out", 2)) == [1, 33]


async def test_one_task_is_refused_though_the_first_partition_was_never_used(brokers, name, worker):
    await create_topic(brokers, f"{name}-in", 2)
    await produce(brokers, f"{name}-in", samples(5), partition=lambda _: 1)
    await run_until(worker(key="unit"), brokers, name, 5)
    with pytest.raises(StreamcellError, match="in 2 partitions and now has 1"):
        await worker(key="unit", one_task=True).run()
    await models.reset_flow(backend_of(worker()), keep_positions=True)
    await produce(brokers, f"{name}-in", [{"x": 5}])
    assert by_x(await run_until(worker(), brokers, name, 6)) == [0, 1, 2, 3, 35, 5]


async def test_state_lost_under_a_running_worker_stops_it_at_its_next_recovery(brokers, name, worker):
    await produce(brokers, f"{name}-in", samples(5))
    pipeline = worker()
    run = asyncio.create_task(pipeline.run())
    await records(brokers, f"{name}-out", 5)
    backend = backend_of(worker())
    async with store_of(backend):
        await delete_before(brokers, f"{name}.f.state", -1)
    await produce(brokers, f"{name}-in", [{"x": 5}])
    with pytest.raises(StreamcellError, match="has run before, but its state is not in"):
        await run
    assert len(await records(brokers, f"{name}-out")) == 5


async def test_a_producer_that_learned_of_its_fencing_between_two_sends_is_a_passing_fault(worker):
    backend = backend_of(worker())
    await backend.prepare()
    async with store_of(backend) as store:
        await store.put(Entry("s", "k", b"first"))
        await store.outputs.wait_for_room(0)
        store.outputs.producer._txn_manager.fatal_error(ProducerFenced())
        with pytest.raises(BrokerFault, match="not in transaction"):
            await store.commit(Checkpoint({"tasks": 1}, entries=1))
