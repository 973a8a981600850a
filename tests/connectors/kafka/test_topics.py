"""Topics that are replaced, offsets that expire, and transactions that hang."""

import asyncio

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.protocol.admin import DeleteGroupsRequest

from streamcell.connectors.kafka import open_transactions, state_log, supervisor
from streamcell.connectors.kafka.admin import NO_EXPIRY, Admin, open_admin
from streamcell.connectors.kafka.replay import replay_dead_letters
from streamcell.connectors.kafka.source import KafkaSource
from streamcell.state import models, positions
from streamcell.stream.checkpoint import Checkpoint, Entry
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import FlowInput
from tests.connectors.kafka.helpers import backend_of, crash_after, run_until, store_of
from tests.kafka.clients import (
    admin_client,
    create_topic,
    delete_topic,
    eventually,
    messages,
    produce,
    records,
    running,
)
from tests.stream.trace import by_x, samples, traces


@pytest.fixture(autouse=True)
def _quick_watch(monkeypatch):
    monkeypatch.setattr(supervisor, "WATCH_SECONDS", 0.2)


async def recreate(brokers, topic, settings=None):
    await delete_topic(brokers, topic)
    await create_topic(brokers, topic, settings=settings)


async def expire_offsets(brokers, group):
    """Deleting an empty group is what the broker does after a week."""
    async with admin_client(brokers) as admin:
        answer = await admin._send_request(DeleteGroupsRequest([group]), await admin.find_coordinator(group))
    assert answer.results[0][1] == 0


@pytest.mark.parametrize("ending", [run_until, crash_after])
async def test_a_recreated_source_is_refused_and_skip_reads_it_whole(brokers, name, worker, ending):
    inputs = samples(40)
    await produce(brokers, f"{name}-in", inputs[:10])
    await ending(worker(), brokers, name, 10)
    await recreate(brokers, f"{name}-in")
    await produce(brokers, f"{name}-in", inputs[10:])
    for attempt in (worker().run, backend_of(worker()).check):
        with pytest.raises(StreamcellError, match=f"{name}-in was deleted and made again.*state skip"):
            await attempt()
    changes = await positions.skip_lost_input(backend_of(worker()), to_end=False)
    assert changes[-1] == f"{name}-in:0 goes on at 0, not at 10"
    learned = inputs[10:] if any("go back" in change for change in changes) else inputs
    assert by_x(await run_until(worker(), brokers, name, 40))[10:] == traces(learned)[-30:]


@pytest.mark.parametrize("topic", ["in", "labels"])
async def test_an_input_recreated_under_a_running_flow_stops_it(brokers, name, worker, topic):
    for each in ("in", "labels"):
        await produce(brokers, f"{name}-{each}", samples(1))
    pipeline = worker(labels=FlowInput(KafkaSource(topic=f"{name}-labels")))
    run = asyncio.create_task(pipeline.run())

    async def has_committed_both():
        (state,) = await backend_of(pipeline).read()
        return state.commits and sum(state.commits[-1].positions.values()) == 2

    await records(brokers, f"{name}-out", 1)
    await eventually(has_committed_both)
    await recreate(brokers, f"{name}-{topic}")
    await produce(brokers, f"{name}-{topic}", samples(100))
    with pytest.raises(StreamcellError, match=f"{name}-{topic}.*state skip"):
        await run
    assert len(await records(brokers, f"{name}-out")) == 1


async def test_a_deleted_source_is_not_made_again_by_the_flow(brokers, name, worker):
    await produce(brokers, f"{name}-in", samples(1))
    run = asyncio.create_task(worker().run())
    await records(brokers, f"{name}-out", 1)
    await delete_topic(brokers, f"{name}-in")
    with pytest.raises(StreamcellError, match=f"{name}-in was deleted after"):
        await run
    async with admin_client(brokers) as admin:
        assert f"{name}-in" not in await admin.list_topics()


async def test_a_backup_remembers_its_topics_and_a_copy_can_take_their_place(brokers, name, worker, tmp_path):
    inputs, backend = samples(20), backend_of(worker())
    await produce(brokers, f"{name}-in", inputs[:10])
    await run_until(worker(), brokers, name, 10)
    await models.export_backup(backend, tmp_path / "backup")
    await recreate(brokers, f"{name}-in")
    await produce(brokers, f"{name}-in", inputs)
    await models.import_backup(backend, tmp_path / "backup")
    with pytest.raises(StreamcellError, match="made again"):
        await worker().run()
    assert await positions.skip_lost_input(backend, False, same_offsets=True) == [
        f"{name}-in is read on at the same offsets"
    ]
    assert by_x(await run_until(worker(), brokers, name, 20)) == traces(inputs)


async def test_a_source_that_was_never_read_and_a_sink_may_be_recreated(brokers, name, worker):
    pipeline = worker()
    meter = pipeline.flows[0].meter
    async with running(pipeline):
        for restarts, topic in enumerate(("in", "out")):
            await eventually(lambda: meter.is_ready)
            await delete_topic(brokers, f"{name}-{topic}")
            await eventually(lambda: meter.restarts > restarts)  # noqa: B023
        await eventually(lambda: meter.is_ready)
        await produce(brokers, f"{name}-in", samples(3))
        assert by_x(await records(brokers, f"{name}-out", 3)) == traces(samples(3))


@pytest.mark.parametrize("is_running", [True, False])
async def test_a_recreated_state_topic_stops_the_flow_though_the_offsets_have_expired(
    brokers, name, worker, is_running
):
    await produce(brokers, f"{name}-in", samples(5))
    await run_until(worker(), brokers, name, 5)
    await expire_offsets(brokers, f"{name}.f")
    pipeline = worker()
    run = pipeline.run()
    if is_running:
        run = asyncio.create_task(run)
        await eventually(lambda: pipeline.flows[0].meter.is_ready)
    await recreate(brokers, f"{name}.f.state", NO_EXPIRY)
    await produce(brokers, f"{name}-in", samples(5))
    with pytest.raises(StreamcellError, match=r"\.f\.state, which was deleted.*state import.*state reset"):
        await run
    assert len(await records(brokers, f"{name}-out")) == 5
    await models.reset_flow(backend_of(worker()), keep_positions=False)
    assert len(await run_until(worker(), brokers, name, 15)) == 15


async def test_replay_remembers_its_place_after_the_offsets_have_expired(brokers, name, worker):
    await produce(brokers, f"{name}-in", [{"x": 1}, b"torn"])
    async with running(worker()):
        await records(brokers, f"{name}.f.dead", 1)
    backend = backend_of(worker())

    def replay():
        return replay_dead_letters(backend.kafka, backend.names, backend.flow.feeds, f"{name}-again")

    assert await replay() == {f"sent to {name}-again": 1}
    await expire_offsets(brokers, f"{name}.f.replay")
    assert await replay() == {}
    (letter,) = await messages(brokers, f"{name}.f.dead")
    await recreate(brokers, f"{name}.f.dead")
    await produce(brokers, f"{name}.f.dead", [letter.value])
    assert await replay() == {f"sent to {name}-again": 1}


async def test_a_coordinator_that_is_loading_is_not_taken_for_no_offsets(brokers, name, worker, monkeypatch):
    await produce(brokers, f"{name}-in", samples(5))
    await run_until(worker(), brokers, name, 5)
    send, loading = Admin.send, [14, 16]

    async def slow_to_load(admin, request, node=None):
        answer = await send(admin, request, node)
        if loading:
            answer.topics, answer.error_code = [], loading.pop()
        return answer

    monkeypatch.setattr(Admin, "send", slow_to_load)
    async with open_admin(worker().kafka) as admin:
        assert await admin.group_offsets(f"{name}.f") == {TopicPartition(f"{name}-in", 0): 5}


async def test_a_hanging_transaction_never_brings_back_an_old_checkpoint(brokers, name, worker, monkeypatch):
    monkeypatch.setattr(open_transactions, "PATIENCE_SECONDS", 0.3)
    inputs, backend = samples(11), backend_of(worker())
    await produce(brokers, f"{name}-in", inputs[:5])
    async with AIOKafkaProducer(bootstrap_servers=brokers, transactional_id=f"{name}-stray") as stray:
        async with running(worker()):
            await records(brokers, f"{name}-out", 5)
            await stray.begin_transaction()
            await stray.send_and_wait(f"{name}.f.state", b"never committed")
            await produce(brokers, f"{name}-in", inputs[5:10])
            await records(brokers, f"{name}-out", 10)
        advice = rf"kafka-transactions.sh --bootstrap-server {brokers[0]} abort --topic {name}.f.state --partition 0"
        for attempt in (backend.read, backend.check):
            with pytest.raises(StreamcellError, match=advice):
                await attempt()
        async with store_of(backend) as store:
            with pytest.raises(StreamcellError, match=advice):
                await anext(store.load())
        await stray.abort_transaction()
    await produce(brokers, f"{name}-in", inputs[10:])
    assert by_x(await run_until(worker(), brokers, name, 11)) == traces(inputs)


async def test_the_owners_own_open_transaction_hinders_no_reader(worker):
    backend = backend_of(worker())
    await backend.prepare()
    async with store_of(backend) as store:
        await store.put(Entry("s", "k", b"committed"))
        await store.commit(Checkpoint({"tasks": 1}, entries=1))
        await store.put(Entry("s", "k", b"open"))
        await store.outputs.wait_for_room(0)

        async def has_it():
            return (await backend.read())[0].entries == {("s", "k"): b"committed"}

        await eventually(has_it, 5)


@pytest.mark.parametrize("reader", ["read", "check"])
async def test_a_reader_starts_again_when_the_owner_trims_under_it(
    brokers, name, worker, monkeypatch, reader
):
    await produce(brokers, f"{name}-in", samples(5))
    await run_until(worker(), brokers, name, 5)
    read_range, backend = state_log.read_range, backend_of(worker())
    (before,) = await backend.read()

    async def trimmed_first(consumer, partition, offsets):
        monkeypatch.setattr(state_log, "read_range", read_range)
        await backend.rewrite([before])
        async for part in read_range(consumer, partition, offsets):
            yield part

    monkeypatch.setattr(state_log, "read_range", trimmed_first)
    await getattr(backend, reader)()
    assert (await backend.read())[0].entries == before.entries != {}
