"""The kernels must read and write Kafka's record batches as aiokafka does."""

import asyncio
import json
import random
from itertools import pairwise

import confluent_kafka
import orjson
import pytest
from aiokafka import AIOKafkaProducer, errors
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords

from streamcell.connectors.codecs import JSONCodec
from streamcell.connectors.kafka.fetches import unread
from streamcell.connectors.kafka.producer_queue import ProducerQueue
from streamcell.connectors.packed import loading
from streamcell.connectors.packed.loading import KERNELS, Kernels
from streamcell.stream.contracts import Operator
from streamcell.stream.packed import Packed
from tests.kafka.clients import create_topic, eventually, messages, records, running
from tests.stream.trace import samples

pytestmark = pytest.mark.usefixtures("kernels")


class Double(Operator):
    async def process(self, batch, state):
        batch.add("double", 2 * batch.numbers(["x"])[:, 0])
        return batch


def some_bytes(draw):
    return draw.choice([None, b"", draw.randbytes(draw.choice([1, 63, 64, 200, 9000]))])


def batch_of(rows, compression=0):
    builder = DefaultRecordBatchBuilder(2, compression, False, -1, -1, -1, 2**30)
    for offset, stamp, key, value in rows:
        builder.append(offset - rows[0][0], stamp, key, value, [("name", b"value")] * (offset % 3))
    return rows[0][0].to_bytes(8) + builder.build()[8:]


def read_all(data, position, most_records, most_bytes=2**20, unwanted=()):
    def batches(checks_sums):
        found = MemoryRecords(data)
        return ((batch, batch.base_offset not in unwanted) for batch in iter(found.next_batch, None))

    rest, parts = unread(data, batches, position, most_bytes, with_headers=False), []
    while not rest.is_used_up:
        parts.append(rest.take(most_records))
        assert not parts[-1] or (
            isinstance(parts[-1].columns[3], Packed) and rest.position > parts[-1][-1].offset
        )
    return parts, rest.position


@pytest.mark.parametrize("seed", range(20))
def test_a_fetch_is_read_from_its_position_whatever_its_batches(seed):
    draw = random.Random(seed)
    offsets = sorted(draw.sample(range(2**33, 2**33 + 400), 300))
    rows = [(offset, draw.randrange(2**42), some_bytes(draw), some_bytes(draw)) for offset in offsets]
    cuts = [0, *sorted(draw.sample(range(1, 300), 9)), 300]
    groups = [rows[start:end] for start, end in pairwise(cuts)]
    data = b"".join(batch_of(group, draw.randrange(5)) for group in groups)
    position, aborted, most = draw.choice(groups[0])[0], draw.choice(groups), draw.choice([1, 7, 1000])
    # A fetch ends where its bytes run out.
    parts, end = read_all(data + data[:70], position, most, 20_000, {aborted[0][0]})
    expected = [row for row in rows if row[0] >= position and row not in aborted]
    assert [message[:4] for part in parts for message in part] == expected
    assert end == offsets[-1] + 1
    assert all(len(part) <= most and sum(len(m.value or b"") for m in part[:-1]) < 20_000 for part in parts)


def test_kept_rows_count_all_of_the_fetch_that_they_hold_on_to():
    rows = [(offset, 5, bytes(10_000), b'{"x":1}') for offset in range(50)]
    (fetched,), _ = read_all(batch_of(rows, compression=4), 0, 1000)
    values = fetched.columns[3]
    assert 0.9 * values.data.nbytes < JSONCodec().rows(values).for_keeping().nbytes <= values.data.nbytes


def test_a_damaged_batch_is_refused_with_or_without_a_right_checksum():
    from streamcell.connectors.packed.record_batches import Body, unpack

    good = batch_of([(offset, 5, b"key", b"value") for offset in (0, 3, 6)])
    with pytest.raises(errors.CorruptRecordException, match="checksum"):
        read_all(good[:-2] + b"E\x00", 0, 10)
    body, draw = good[61:], random.Random(0)
    for records_, count in [
        (body[:-1], 3),
        (body + b"\x00", 3),
        (body, 4),
        (body, 2),
        (body, -1),
        (body, 2**31),
    ]:
        with pytest.raises(ValueError, match="does not fit"):
            unpack([Body(records_, count, 0, 0, False)])
    for _ in range(2000):
        place = draw.randrange(len(body))
        damaged = body[:place] + b"\xfe" * draw.choice([0, 4, 9]) + draw.randbytes(1) + body[place + 1 :]
        try:
            *_, keys, values = unpack([Body(damaged, 3, 0, 0, False)])
        except ValueError:
            continue
        assert all(
            -1 <= s <= e <= len(damaged)
            for p in (keys, values)
            for s, e in zip(p.starts, p.ends, strict=True)
        )


@pytest.mark.parametrize("is_transactional", [False, True])
def test_the_batches_written_are_byte_for_byte_aiokafkas(is_transactional):
    def written(fewest):
        KERNELS.fewest, draw, queue = fewest, random.Random(0), ProducerQueue(None, is_transactional)
        for count in (1, 500, 3, 200):
            keys, values = ([some_bytes(draw) for _ in range(count)] for _ in range(2))
            queue.add("partition", keys, values, 16_000, [draw.randrange(2**42) for _ in range(count)])
        batches = queue._parcels[0].batches["partition"]
        assert queue.queued_bytes == sum(batch.size() for batch in batches)
        for batch in batches:
            batch._set_producer_state(2**40, 3, 77)
        return {type(batch).__name__ for batch in batches}, [bytes(batch._build()) for batch in batches]

    (our_kind, ours), (their_kind, theirs) = written(1), written(1000)
    assert our_kind != their_kind
    assert ours == theirs


def test_columns_of_different_lengths_never_reach_the_kernel():
    with pytest.raises(ValueError, match="3 times and 1 keys for 1 messages"):
        ProducerQueue(None, False).add("partition", [b"key"], [b"value"], 16_000, [1, 2, 3])


@pytest.mark.parametrize("compression", ["gzip", "snappy", "lz4", "zstd"])
async def test_librdkafkas_batches_are_read_with_their_headers_and_nulls(brokers, name, worker, compression):
    def send():
        options = {"bootstrap.servers": ",".join(brokers), "compression.type": compression, "linger.ms": 1000}
        producer = confluent_kafka.Producer(options)
        for x in range(300):
            value = None if x == 150 else json.dumps({"x": x}).encode()
            producer.produce(f"{name}-in", value, keys[x % 3], headers=[("trace", b"a" * x), ("no", None)])
        assert producer.flush(60) == 0

    keys = [None, b"", b"key"]
    await create_topic(brokers, f"{name}-in", 1)
    await asyncio.to_thread(send)
    async with running(worker(Double(), source={"format": "json"}, sink={"format": "json"})):
        found = await messages(brokers, f"{name}-out", 299)
        (letter,) = await records(brokers, f"{name}.f.dead", 1)
    assert (letter["_id"], letter["reason"]) == (f"{name}-in:0:150", "the message has no value")
    assert [(message.key, orjson.loads(message.value)["double"]) for message in found] == [
        (keys[x % 3], 2 * x) for x in range(300) if x != 150
    ]


@pytest.mark.parametrize("stamps", ["CreateTime", "LogAppendTime"])
async def test_a_flow_through_the_kernels_takes_what_is_committed_once(brokers, name, worker, stamps):
    await create_topic(brokers, f"{name}-in", 2, {"message.timestamp.type": stamps})
    await create_topic(brokers, f"{name}-out", 3)
    inputs, options = samples(900), {"transactional_id": name, "compression_type": "zstd"}
    async with AIOKafkaProducer(bootstrap_servers=brokers, **options) as producer:
        for first in range(0, 900, 300):
            for ending in (producer.abort_transaction, producer.commit_transaction):
                await producer.begin_transaction()
                for record in inputs[first : first + 300]:
                    value, key = json.dumps(record).encode(), b"%d" % record["unit"]
                    await producer.send(f"{name}-in", value, key, timestamp_ms=1000 + record["x"])
                await producer.send(f"{name}-in", b'{"x":1,"unit":1', b"torn") if first == 300 else None
                await producer.flush()
                await ending()
    pipeline = worker(Double(), source={"format": "json"}, sink={"format": "json"}, key="unit")
    async with running(pipeline):
        found = await messages(brokers, f"{name}-out", 900)
        assert [letter["data"] for letter in await records(brokers, f"{name}.f.dead", 1)] == [
            b'{"x":1,"unit":1'
        ]
    outputs = [orjson.loads(message.value) for message in found]
    assert sorted(output["double"] for output in outputs) == list(range(0, 1800, 2))
    sent = {f"{name}-in:{m.partition}:{m.offset}": m for m in await messages(brokers, f"{name}-in")}
    for message, output in zip(found, outputs, strict=True):
        source = sent[output["_id"]]
        assert (message.key, output["_time"]) == (source.key, source.timestamp)
    # Only appending keeps the spaces.
    assert any(message.value.startswith(b'{"x": ') for message in found)


async def test_kernels_are_loaded_only_for_a_backlog():
    kernels = Kernels()
    assert not any(kernels.pay_for(10) for _ in range(loading.BACKLOG))
    await kernels.prepare_for(1000)
    assert not kernels.pay_for(1000)
    await eventually(lambda: kernels.pay_for(loading.BACKLOG))
    assert not kernels.pay_for(10)
    waiting = Kernels()
    await waiting.prepare_for(2 * loading.BACKLOG)
    assert waiting.is_loaded
