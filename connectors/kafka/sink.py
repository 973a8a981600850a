"""A topic as a sink."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from streamcell.connectors.codecs import Encoded, encode_batch
from streamcell.connectors.formats.registered import RegistryCodec
from streamcell.connectors.kafka.publish import Publisher
from streamcell.connectors.kafka.settings import OnKafka, TopicName
from streamcell.connectors.kafka.store import KafkaStore
from streamcell.connectors.sinks import RecordSink
from streamcell.stream.batch import Batch
from streamcell.stream.codec import Codec, CodecSetting, codec_of
from streamcell.stream.contracts import TaskContext, Writer
from streamcell.stream.errors import InputError
from streamcell.stream.rows import taken
from streamcell.stream.settings import settings


@settings
class KafkaSink(RecordSink, OnKafka):
    topic: TopicName
    format: CodecSetting = "msgpack"

    is_parallel = joins_transaction = True

    def __post_init__(self) -> None:
        super().__post_init__()
        codec = type(codec_of(self.format))
        if codec.encode is Codec.encode and codec.open is Codec.open:
            raise InputError("its format can be read, but not written")

    @property
    def identity(self) -> str:
        return f"topic {self.topic}"

    async def check(self) -> None:
        if isinstance(codec := codec_of(self.format), RegistryCodec):
            await codec.check(self)

    @asynccontextmanager
    async def open(self, task: TaskContext, position: Any) -> AsyncIterator[Writer]:
        store = task.store
        assert isinstance(store, KafkaStore)
        publisher = await Publisher.to(self.topic, store.admin, store.outputs)
        publisher.keyless_partition = task.number
        if task.flow.is_live:
            # A frame that waits here only grows old. Better that the camera drops it.
            publisher.queue_bytes = 0
        async with codec_of(self.format).open(self) as codec:
            # A dead letter must last from the moment that it failed.
            yield _TopicWriter(self, publisher, codec, stamps_time=self is not task.flow.dead_letters)


class _TopicWriter(Writer):
    def __init__(self, sink: KafkaSink, publisher: Publisher, codec: Codec, stamps_time: bool) -> None:
        self._sink = sink
        self._publisher = publisher
        self._codec = codec
        self._stamps_time = stamps_time

    async def write(self, batch: Batch) -> Mapping[int, str]:
        encoded = await encode_batch(self._codec, batch, self._sink.fields, self._sink.rename)
        times = batch.times if self._stamps_time else None
        return await send_encoded(self._publisher, batch.message_keys, encoded, times)


async def send_encoded(
    publisher: Publisher, keys: list[bytes | None], encoded: Encoded, times: list[Any] | None = None
) -> dict[int, str]:
    """Returns the rows that the codec or the topic refuses, and why."""
    values, headers, refused = encoded
    if not refused:
        return await publisher.send(keys, values, times=times, headers=headers)
    rows = [row for row in range(len(values)) if row not in refused]
    too_large = await publisher.send(
        taken(keys, rows),
        taken(values, rows),
        times=times and taken(times, rows),
        headers=headers and taken(headers, rows),
    )
    return refused | {rows[index]: reason for index, reason in too_large.items()}
