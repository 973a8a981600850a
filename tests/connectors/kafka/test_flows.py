import asyncio
import time
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import orjson
import pytest
from aiokafka import AIOKafkaProducer, TopicPartition

from streamcell.connectors.kafka import claims, internals, producer_queue
from streamcell.connectors.kafka.settings import Kafka
from streamcell.connectors.kafka.sink import KafkaSink
from streamcell.connectors.kafka.source import KafkaSource
from streamcell.connectors.memory import MemorySource
from streamcell.pipeline import Pipeline
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow, FlowInput, Step
from tests.kafka.clients import admin_client, create_topic, eventually, messages, produce, records, running
from tests.stream.trace import Trace, by_x, samples, traces
from tests.streamcell.running import Relay


async def test_records_keep_their_key_and_get_their_position(brokers, name, worker):
    await produce(brokers, f"{name}-in", samples(3), key="unit", time_of=lambda record: 1000 + record["x"])
    async with running(worker(sink={"format": "json"})):
        *_, last = await messages(brokers, f"{name}-out", 3)
    assert orjson.loads(last.value) == {
        "x": 2,
        "unit": 2,
        "_id": f"{name}-in:0:2",
        "_time": 1002,
        "trace": 33,
    }
    assert (last.key, last.headers) == (b"2", (("streamcell-version", b"1"),))
    async with admin_client(brokers) as admin:
        offsets = await admin.list_consumer_group_offsets(f"{name}.f")
    assert offsets[TopicPartition(f"{name}-in", 0)].offset == 3


@pytest.mark.parametrize("delivery", ["exactly-once", "at-least-once"])
@pytest.mark.parametrize("ending", ["stop", "crash"])
async def test_a_restarted_worker_goes_on_where_it_stopped(brokers, name, worker, delivery, ending):
    inputs = samples(3000)
    await produce(brokers, f"{name}-in", inputs[:2000])
    first = worker(delivery=delivery)
    stop = asyncio.Event()
    run = asyncio.create_task(first.run(stop))
    await eventually(lambda: run.done() or first.flows[0].meter.commits > 1)
    run.cancel() if ending == "crash" else stop.set()
    with suppress(asyncio.CancelledError):
        await run
    await produce(brokers, f"{name}-in", inputs[2000:])
    async with running(worker(delivery=delivery)):
        await eventually(lambda: has_last(brokers, name, 2999))
    outputs = await records(brokers, f"{name}-out")
    if delivery == "at-least-once":
        outputs = [dict(items) for items in {tuple(output.items()) for output in outputs}]
    assert by_x(outputs) == traces(inputs)


async def has_last(brokers, name, x):
    return any(output["x"] == x for output in await records(brokers, f"{name}-out"))


async def test_a_backlog_over_partitions_is_one_model_in_time_order(brokers, name, worker):
    await create_topic(brokers, f"{name}-in", 3)
    inputs, now = samples(9000), int(time.time() * 1000) - 10_000
    spread = {
        "partition": lambda record: record["x"] ** 2 % 7 % 3,
        "time_of": lambda record: now + record["x"],
    }
    await produce(brokers, f"{name}-in", inputs, **spread)
    async with running(worker()):
        assert [output["trace"] for output in await records(brokers, f"{name}-out", 9000)] == traces(inputs)


async def test_keyed_models_move_with_their_partitions(brokers, name, worker):
    await create_topic(brokers, f"{name}-in", 4)
    inputs, workers = samples(900, keys=20), [worker(key="unit") for _ in range(2)]
    meters = [each.flows[0].meter for each in workers]
    async with running(workers[0]):
        await produce(brokers, f"{name}-in", inputs[:300], key="unit")
        await records(brokers, f"{name}-out", 300)
        async with running(workers[1]):
            await eventually(lambda: [len(meter.tasks) for meter in meters] == [2, 2])
            await produce(brokers, f"{name}-in", inputs[300:600], key="unit")
            await records(brokers, f"{name}-out", 600)
        await produce(brokers, f"{name}-in", inputs[600:], key="unit")
        outputs = await records(brokers, f"{name}-out", 900)
    assert meters[1].records_in > 0
    assert by_x(outputs) == traces(inputs, "unit")


async def test_a_standby_is_ready_and_takes_over(brokers, name, worker):
    inputs, workers = samples(200), [worker(), worker()]
    meters = [each.flows[0].meter for each in workers]
    await produce(brokers, f"{name}-in", inputs[:100])
    async with running(workers[0]) as stop_first, running(workers[1]) as stop_second:
        await eventually(lambda: all(m.is_ready for m in meters) and sum(len(m.tasks) for m in meters) == 1)
        await records(brokers, f"{name}-out", 100)
        (stop_first if meters[0].tasks else stop_second).set()
        await produce(brokers, f"{name}-in", inputs[100:])
        assert by_x(await records(brokers, f"{name}-out", 200)) == traces(inputs)


async def test_a_key_in_two_partitions_is_not_learned_twice(brokers, name, worker):
    await create_topic(brokers, f"{name}-in", 2)
    async with running(worker(key="unit")):
        await produce(brokers, f"{name}-in", [{"x": 1, "unit": "a"}], partition=lambda _: 0)
        await records(brokers, f"{name}-out", 1)
        await produce(
            brokers, f"{name}-in", [{"x": 2, "unit": "b"}, {"x": 3, "unit": "a"}], partition=lambda _: 1
        )
        (letter,) = await records(brokers, f"{name}.f.dead", 1)
    assert "'a' has its model in partition 0 and also turned up in partition 1" in letter["reason"]
    assert by_x(await records(brokers, f"{name}-out")) == [1, 2]


async def test_labels_and_queries_reach_their_keys_whatever_their_partitions(brokers, name, worker):
    now = int(time.time() * 1000) - 10_000
    when = {"time_of": lambda record: now + record["x"]}
    inputs = samples(300, keys=10)
    labels, queries = inputs[100:200], [{"x": 400 + unit, "unit": unit} for unit in range(12)]
    for topic, partitions in (("in", 3), ("labels", 2), ("queries", 1)):
        await create_topic(brokers, f"{name}-{topic}", partitions)
    await produce(brokers, f"{name}-in", inputs[:100] + inputs[200:], key="unit", **when)
    await produce(brokers, f"{name}-labels", labels, partition=lambda label: label["x"] % 2, **when)
    await produce(brokers, f"{name}-labels", [b"torn"])
    feeds = {
        "labels": FlowInput(KafkaSource(topic=f"{name}-labels")),
        "queries": FlowInput(KafkaSource(topic=f"{name}-queries"), sink=KafkaSink(topic=f"{name}-answers")),
    }
    async with running(worker(key="unit", **feeds)):
        outputs = await records(brokers, f"{name}-out", 200)
        await produce(brokers, f"{name}-queries", queries)
        await records(brokers, f"{name}-answers", 12)
    expected = traces(inputs + queries, "unit")
    assert by_x(outputs) == expected[:100] + expected[200:300]
    assert by_x(await records(brokers, f"{name}-answers")) == expected[300:]
    assert len(await records(brokers, f"{name}.f.dead")) == 1


async def test_queries_about_unknown_keys_do_not_pile_up(brokers, name, worker, monkeypatch):
    monkeypatch.setattr(claims, "REMEMBERED_QUERIES", 20)
    await create_topic(brokers, f"{name}-in", 2)

    def asked():
        queries = FlowInput(KafkaSource(topic=f"{name}-queries"), sink=KafkaSink(topic=f"{name}-answers"))
        return running(worker(key="unit", queries=queries))

    async with asked():
        await produce(brokers, f"{name}-in", [{"x": 1, "unit": "a"}], partition=lambda _: 1)
        await records(brokers, f"{name}-out", 1)
        for first in range(0, 150, 15):
            await produce(brokers, f"{name}-queries", [{"x": first + n, "unit": "?"} for n in range(15)])
            await records(brokers, f"{name}-answers", first + 15)
    kept = await messages(brokers, f"{name}.f.keys")
    assert kept[0].offset > 50
    assert len(kept) < 130
    async with asked():
        await produce(brokers, f"{name}-in", [{"x": 2, "unit": "a"}], partition=lambda _: 0)
        (letter,) = await records(brokers, f"{name}.f.dead", 1)
    assert "'a' has its model in partition 1" in letter["reason"]
    assert by_x(await records(brokers, f"{name}-answers")) == list(range(150))


class Idle(MemorySource):
    """Like a camera that is down."""

    is_live = True

    @asynccontextmanager
    async def open(self, task, feed, positions):
        yield [SimpleNamespace(name="camera", start=0, read=asyncio.Event().wait)]


async def test_a_standby_and_a_camera_are_unready_in_an_outage_and_ready_after_it(brokers, name):
    relay = Relay(brokers[0])
    async with relay.open() as relayed:
        flows = [Flow("f", Idle([]), [Step(Trace(), KafkaSink(topic=name))]) for _ in range(2)]
        kafka = Kafka(brokers=relayed, session_seconds=3)
        first, second = (Pipeline(name=name, flows=[flow], kafka=kafka) for flow in flows)
        meters = [flow.meter for flow in flows]

        def are_ready():
            return all(m.is_ready for m in meters) and sum(len(m.tasks) for m in meters) == 1

        async with running(first), running(second):
            await eventually(are_ready)
            relay.cut()
            await eventually(lambda: not any(m.is_ready or m.is_connected for m in meters), 15)
            relay.is_cut = False
            await eventually(are_ready, 30)


async def test_bad_messages_become_dead_letters_with_their_bytes(brokers, name, worker):
    bad = [None, b"\x81\xa1x\xa2\xff\xfe", b"\x92\x01\x02", b"\x91" * 5000, b'{"x": 1}', b"\0\0\0\0\7avro"]
    await produce(brokers, f"{name}-in", [{"x": 1}, *bad, {"x": 2}])
    async with running(worker()):
        letters = await records(brokers, f"{name}.f.dead", len(bad))
    assert by_x(await records(brokers, f"{name}-out")) == [1, 33]
    assert [letter["data"] for letter in letters] == bad
    assert [letter["_id"] for letter in letters] == [f"{name}-in:0:{offset}" for offset in range(1, 7)]
    causes = ["no value", "utf-8", "bare list", "nested too deeply", 'format = "json"', "Schema Registry"]
    assert all(cause in letter["reason"] for cause, letter in zip(causes, letters, strict=True))


async def test_a_result_too_large_gets_a_dead_letter_that_fits(brokers, name, worker):
    for topic in (f"{name}-out", f"{name}.f.dead"):
        await create_topic(brokers, topic, settings={"max.message.bytes": "2000"})
    await produce(brokers, f"{name}-in", [*samples(200), {"x": 200, "note": "n" * 5000}])
    async with running(worker()):
        (letter,) = await records(brokers, f"{name}.f.dead", 1)
    assert "takes at most 2,000" in letter["reason"]
    assert letter["data"] is None
    assert len(await records(brokers, f"{name}-out")) == 200


async def test_the_wrong_format_stops_the_flow_and_loses_nothing(brokers, name, worker):
    await produce(brokers, f"{name}-in", map(orjson.dumps, samples(150)))
    with pytest.raises(StreamcellError, match=r'none of its first 100 records.*format = "json"'):
        await worker().run()
    async with running(worker(source={"format": "json"})):
        assert by_x(await records(brokers, f"{name}-out", 150)) == traces(samples(150))
    assert not await records(brokers, f"{name}.f.dead")


async def test_aborted_input_is_never_read(brokers, name, worker):
    await create_topic(brokers, f"{name}-in")
    async with AIOKafkaProducer(bootstrap_servers=brokers, transactional_id=f"{name}-upstream") as producer:
        for x, end in enumerate([producer.commit_transaction, producer.abort_transaction] * 2):
            await producer.begin_transaction()
            await producer.send_and_wait(f"{name}-in", orjson.dumps({"x": x}))
            await end()
    pipeline = worker(source={"format": "json"})
    async with running(pipeline):
        await records(brokers, f"{name}-out", 2)
        await eventually(lambda: pipeline.flows[0].meter.tasks[0].merge.lag == 0)
    assert [output["x"] for output in await records(brokers, f"{name}-out")] == [0, 2]


async def test_latest_skips_only_what_came_before_the_first_start(brokers, name, worker):
    await produce(brokers, f"{name}-in", [{"x": 1}])
    first = worker(source={"start": "latest"})
    async with running(first):
        await eventually(lambda: first.flows[0].meter.is_ready)
    await produce(brokers, f"{name}-in", [{"x": 2}])
    async with running(worker(source={"start": "latest"})):
        assert by_x(await records(brokers, f"{name}-out", 1)) == [2]


async def test_a_producer_is_replaced_before_its_sequence_numbers_wrap(brokers, name, worker, monkeypatch):
    monkeypatch.setattr(producer_queue, "MOST_RECORDS", 50)
    pipeline = worker()
    async with running(pipeline):
        for part in (range(100), range(100, 110)):
            await produce(brokers, f"{name}-in", [{"x": x} for x in part])
            outputs = await records(brokers, f"{name}-out", part.stop)
    assert pipeline.flows[0].meter.restarts > 0
    assert by_x(outputs) == traces(samples(110))


async def test_a_stalled_sink_bounds_memory_and_then_catches_up(brokers, name, worker, monkeypatch):
    is_open, send_batch = asyncio.Event(), AIOKafkaProducer.send_batch

    async def stalling(producer, batch, topic, partition):
        if topic == f"{name}-out":
            await is_open.wait()
        return await send_batch(producer, batch, topic, partition=partition)

    monkeypatch.setattr(AIOKafkaProducer, "send_batch", stalling)
    await produce(brokers, f"{name}-in", [{"x": x, "frame": bytes(200_000)} for x in range(200)])
    pipeline = worker(Trace(), sink={"fields": ["x", "trace", "frame"]})
    meter = pipeline.flows[0].meter
    async with running(pipeline):
        await eventually(
            lambda: meter.tasks and meter.tasks[0].context.store.queued_bytes > producer_queue.QUEUE_BYTES
        )
        await asyncio.sleep(0.5)
        assert meter.tasks[0].context.store.queued_bytes < producer_queue.QUEUE_BYTES + 2**21
        assert meter.records_in < 60
        is_open.set()
        assert by_x(await records(brokers, f"{name}-out", 200)) == traces(samples(200))


async def test_a_partition_with_only_bad_records_does_not_hold_them_back(brokers, name, worker):
    await create_topic(brokers, f"{name}-in", 2)
    await produce(brokers, f"{name}-in", [b"torn"], partition=lambda _: 1)
    await produce(brokers, f"{name}-in", samples(1), partition=lambda _: 0)
    async with running(worker(key="unit")):
        (letter,) = await records(brokers, f"{name}.f.dead", 1)
    assert letter["_id"] == f"{name}-in:1:0"


async def test_keys_from_another_workers_partition_do_not_stop_a_new_task(brokers, name, worker):
    await create_topic(brokers, f"{name}-in", 2)
    workers = [worker(key="unit") for _ in range(2)]
    async with running(workers[0]), running(workers[1]):
        await eventually(lambda: [len(each.flows[0].meter.tasks) for each in workers] == [1, 1])
        for partition, topic in enumerate([f"{name}-out", f"{name}.f.dead"]):
            await produce(brokers, f"{name}-in", samples(150), partition=lambda _: partition)  # noqa: B023
            assert len(await records(brokers, topic, 150)) == 150


async def test_a_compacted_sink_takes_what_has_a_key(brokers, name, worker):
    for topic in (f"{name}-out", f"{name}.f.dead"):
        await create_topic(brokers, topic, settings={"cleanup.policy": "compact"})
    await produce(brokers, f"{name}-in", samples(1), key="unit")
    await produce(brokers, f"{name}-in", [{"x": 1}])
    async with running(worker()):
        (letter,) = await records(brokers, f"{name}.f.dead", 1)
    assert "is compacted" in letter["reason"]
    assert len(await records(brokers, f"{name}-out")) == 1


def test_an_emptied_transaction_marker_is_no_abort():
    assert not internals.is_abort_marker(iter(()))
