"""What a user's own programs would do on the broker. It shares no code with the connector."""

import asyncio
import hashlib
import time
from contextlib import asynccontextmanager

import msgpack
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.types import CompactArray, CompactBytes, CompactString, Int8, Int16, Int32, Schema

_TEXT = CompactString("utf-8")


@asynccontextmanager
async def admin_client(brokers):
    admin = AIOKafkaAdminClient(bootstrap_servers=brokers)
    await admin.start()
    try:
        yield admin
    finally:
        await admin.close()


async def create_topic(brokers, topic, partitions=1, settings=None):
    async with admin_client(brokers) as admin:
        await admin.create_topics([NewTopic(topic, partitions, len(brokers), topic_configs=settings)])
        await eventually(lambda: _exists(admin, topic))


async def delete_topic(brokers, topic):
    async def is_gone():
        return not await _exists(admin, topic)

    async with admin_client(brokers) as admin:
        await admin.delete_topics([topic])
        await eventually(is_gone)


class _Answer(Response):
    API_KEY, API_VERSION = 51, 0
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        (
            "results",
            CompactArray(("user", _TEXT), ("error_code", Int16), ("message", _TEXT), tagged_fields=()),
        ),
        tagged_fields=(),
    )


class _NewPassword(RequestStruct):
    """AlterUserScramCredentials, which aiokafka lacks."""

    API_KEY, API_VERSION, RESPONSE_TYPE = 51, 0, _Answer
    _USER = (("name", _TEXT), ("mechanism", Int8))
    _SECRET = (("iterations", Int32), ("salt", CompactBytes), ("salted", CompactBytes))
    SCHEMA = Schema(
        ("deletions", CompactArray(*_USER, tagged_fields=())),
        ("upsertions", CompactArray(*_USER, *_SECRET, tagged_fields=())),
        tagged_fields=(),
    )

    def prepare(self, versions):
        return self


async def set_password(brokers, user, password):
    """For SCRAM-SHA-512. The user's old password stops working."""
    salted = hashlib.pbkdf2_hmac("sha512", password.encode(), b"salt", 4096)
    async with admin_client(brokers) as admin:
        answer = await admin._send_request(_NewPassword([], [(user, 2, 4096, b"salt", salted)]))
    assert answer.results[0][1] == 0


async def _exists(admin, topic):
    return topic in await admin.list_topics()


async def produce(brokers, topic, records, key=None, partition=None, time_of=None):
    """Dicts go as msgpack, anything else as it is. `key` names a field; `partition` and `time_of` take a record."""
    async with AIOKafkaProducer(
        bootstrap_servers=brokers, enable_idempotence=True, max_batch_size=2**18
    ) as producer:
        sent = [
            await producer.send(
                topic,
                msgpack.packb(record) if isinstance(record, dict) else record,
                key=str(record[key]).encode() if key else b"k" if record is None else None,
                partition=partition(record) if partition else None if key else 0,
                timestamp_ms=time_of(record) if time_of else None,
            )
            for record in records
        ]
        await asyncio.gather(*sent)


async def messages(brokers, topic, at_least=0, seconds=60, isolation="read_committed"):
    """All that the topic holds, once that is `at_least` so many."""
    deadline = time.monotonic() + seconds
    options = {"isolation_level": isolation, "auto_offset_reset": "earliest", "fetch_max_wait_ms": 50}
    async with AIOKafkaConsumer(bootstrap_servers=brokers, **options) as consumer:
        while topic not in (cluster := await consumer._client.fetch_all_metadata()).topics():
            if not at_least:
                return []
            assert time.monotonic() < deadline, f"there is no topic {topic}"
            await asyncio.sleep(0.1)
        partitions = [TopicPartition(topic, number) for number in cluster.partitions_for_topic(topic)]
        consumer.assign(partitions)
        found, ends = [], None
        while ends is None or any(
            [await consumer.position(partition) < end for partition, end in ends.items()]
        ):
            assert time.monotonic() < deadline, f"{topic} has {len(found)} of {at_least} messages"
            for part in (await consumer.getmany(timeout_ms=50)).values():
                found += part
            if ends is None and len(found) >= at_least:
                ends = await consumer.end_offsets(partitions)
    return sorted(found, key=lambda message: (message.partition, message.offset))


async def records(brokers, topic, at_least=0, **options):
    return [msgpack.unpackb(message.value) for message in await messages(brokers, topic, at_least, **options)]


async def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := await value if asyncio.iscoroutine(value := condition()) else value):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.05)
    return result


@asynccontextmanager
async def running(pipeline):
    """Run a pipeline during the block, then stop it cleanly. Its error ends the block."""
    stop = asyncio.Event()
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(pipeline.run(stop))
            yield stop
            stop.set()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
