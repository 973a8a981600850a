"""Clusters that are set up otherwise, or offer less."""

import re
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import msgpack
import pytest
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.protocol.metadata import MetadataRequest

import streamcell
from streamcell.connectors.kafka import admin as admin_module
from streamcell.connectors.kafka import backend as backend_module
from streamcell.connectors.kafka import internals, producer_queue, protocol, store, trial
from streamcell.connectors.kafka.admin import NO_EXPIRY, Admin, open_admin
from streamcell.connectors.kafka.clients import open_consumer
from streamcell.connectors.kafka.settings import Kafka
from streamcell.stream.checkpoint import Checkpoint
from streamcell.stream.errors import StreamcellError
from tests.connectors.kafka.helpers import backend_of, run_until, store_of
from tests.kafka.broker import Cluster
from tests.kafka.clients import admin_client, create_topic, eventually, messages, produce, running
from tests.stream.trace import by_x, samples, traces


@pytest.mark.parametrize(
    ("setting", "limit"),
    [
        ("transaction_seconds", "transaction.max.timeout.ms"),
        ("session_seconds", "group.max.session.timeout.ms"),
    ],
)
async def test_a_time_past_the_brokers_limit_is_named(worker, setting, limit):
    pipeline = worker()
    setattr(pipeline.kafka, setting, 2000)
    for attempt in (backend_of(pipeline).check, pipeline.run):
        with pytest.raises(StreamcellError, match=f"kafka.{setting} .*{limit}"):
            await attempt()


@pytest.mark.slow
async def test_one_broker_with_kafkas_own_replication_of_transactions_is_named(worker, monkeypatch):
    monkeypatch.setattr(backend_module, "FIRST_CONNECTION_SECONDS", 0)
    with Cluster(properties={"transaction.state.log.replication.factor": 3}) as cluster:
        pipeline = worker()
        pipeline.kafka = Kafka(brokers=cluster.brokers)
        for attempt in (backend_of(pipeline).check, pipeline.run):
            with pytest.raises(
                StreamcellError, match=r"transaction.state.log.replication.factor is 3, and 1 broker"
            ):
                await attempt()


async def test_a_clock_that_is_ahead_is_named_and_the_network_is_not_blamed(
    brokers, name, worker, monkeypatch
):
    await create_topic(
        brokers, f"{name}.f.state", settings=NO_EXPIRY | {"message.timestamp.after.max.ms": "3600000"}
    )
    pipeline = worker()
    meter = pipeline.flows[0].meter
    async with running(pipeline):
        await eventually(lambda: meter.is_ready)
        for module in (producer_queue, trial):
            monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: time.time() + 7200))
        with pytest.raises(StreamcellError, match="clock is 120 min ahead of the broker's"):
            await backend_of(worker()).check()
        await produce(brokers, f"{name}-in", samples(1))
        assert "This host's clock says" in await eventually(lambda: meter.fault)
        assert (meter.is_connected, meter.is_ready) == (True, False)
        monkeypatch.undo()
        await messages(brokers, f"{name}-out", 1)


async def test_a_cluster_that_refuses_segment_bytes_hides_settings_and_has_no_topic_ids(
    brokers, name, worker, monkeypatch, caplog
):
    read_settings = Admin.read_settings

    async def fewer(*arguments):
        return {"retention.ms": (await read_settings(*arguments))["retention.ms"]}

    monkeypatch.setattr(Admin, "read_settings", fewer)
    monkeypatch.setattr(admin_module, "SMALL_SEGMENTS", {"segment.bytes": "1"})
    monkeypatch.setattr(protocol.DescribeTopics, "_CLASSES", protocol.DescribeTopics._CLASSES[:-1])
    for count in (5, 10):
        await produce(brokers, f"{name}-in", samples(count)[-5:])
        assert by_x(await run_until(worker(), brokers, name, count)) == traces(samples(count))
    assert f"does not tell cleanup.policy, retention.bytes of {name}.f.state" in caplog.text


async def test_a_refused_trim_is_a_warning_and_fails_the_check(brokers, name, worker, monkeypatch, caplog):
    monkeypatch.setattr(store, "TRIM_BYTES", 1)
    backend = backend_of(worker())
    await backend.prepare()
    async with store_of(backend) as owner, admin_client(brokers) as admin:
        # Kafka deletes no records from a compacted topic.
        compact = ConfigResource(ConfigResourceType.TOPIC, f"{name}.f.state", {"cleanup.policy": "compact"})
        await admin.alter_configs([compact])

        async def has_warned():
            await owner.commit(Checkpoint({"tasks": 1}))
            return "that topic grows until this works" in caplog.text

        await eventually(has_warned, 10)
        with pytest.raises(StreamcellError, match=r"PolicyViolation.*must allow DeleteRecords"):
            await trial.Trial(owner.admin, backend.kafka, backend.names, "check").try_trimming()


async def test_a_flow_never_asks_for_the_whole_clusters_metadata(brokers, name, worker, monkeypatch):
    monkeypatch.setattr(store, "TRIM_BYTES", 1)
    send, asked = internals._Connection.send, []

    def noting(connection, request, **options):
        if isinstance(request, MetadataRequest | protocol.DescribeTopics):
            asked.append(request._topics)
        return send(connection, request, **options)

    monkeypatch.setattr(internals._Connection, "send", noting)
    for count in (5, 10):
        await produce(brokers, f"{name}-in", samples(5))
        await run_until(worker(), brokers, name, count)
    assert (await messages(brokers, f"{name}.f.state"))[0].offset > 0
    assert asked
    assert all(topics is not None and all(name in topic for topic in topics) for topics in asked)


async def test_a_compressed_backlog_is_unpacked_a_little_at_a_time(brokers, name):
    large = msgpack.packb({"pad": "0" * 900_000})
    async with AIOKafkaProducer(bootstrap_servers=brokers, compression_type="zstd") as producer:
        for value in [b"small"] * 10 + [large] * 100:
            await producer.send(name, value, partition=0)
    partition, count = TopicPartition(name, 0), 0
    async with open_consumer(Kafka(brokers=brokers)) as consumer:
        consumer.assign([partition])
        consumer.seek(partition, 0)
        tracemalloc.start()
        try:
            while count < 110:
                count += len((await consumer.getmany(timeout_ms=1000, max_records=1024)).get(partition, ()))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 10 * len(large)


@pytest.mark.slow
async def test_state_gets_three_replicas_while_a_broker_is_down_and_clients_keep_few_connections(name):
    with Cluster(3, properties={"default.replication.factor": 1}) as cluster:
        kafka = Kafka(brokers=cluster.brokers[:2])
        async with open_admin(kafka) as admin, open_consumer(kafka) as consumer:
            for _ in range(30):
                await admin.partition_count(name)
                await consumer._client.force_metadata_update()
            assert len(admin.client._conns) == len(consumer._client._conns) == 1
            cluster.stop(2)
            await admin.ensure_lasting(name, 1)
            assert len((await admin.describe([name]))[name].partitions[0]["replicas"]) == 3


def test_one_module_touches_the_private_attributes_of_aiokafka():
    """In a file that imports it, a private attribute of anything but `self` may be one."""
    private = re.compile(r"(?<!\bself)\._(?!replace\b)[a-z]|\bself\._(builder|relative_offset)\b")
    root = Path(streamcell.__file__).parents[1]
    files = {
        path.resolve()
        for folder in ("connectors", "operators", "stream", "streamcell")
        for path in (root / folder).rglob("*.py")
    }
    sources = {path.name: text for path in files if "from aiokafka" in (text := path.read_text())}
    assert [name for name, text in sources.items() if private.search(text)] == ["internals.py"]
