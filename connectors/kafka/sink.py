"""A topic as a sink."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from streamcell.connectors.codecs import Format, encode_narrowed
from streamcell.connectors.kafka.publish import Publisher
from streamcell.connectors.kafka.settings import OnKafka, TopicName
from streamcell.connectors.kafka.store import KafkaStore
from streamcell.stream.batch import Batch
from streamcell.stream.contracts import Sink, TaskContext, Writer
from streamcell.stream.settings import FieldName, settings


@settings
class KafkaSink(Sink, OnKafka):
    topic: TopicName
    format: Format = "msgpack"
    fields: list[FieldName] | None = None

    @asynccontextmanager
    async def open(self, task: TaskContext, mark: Any) -> AsyncIterator[Writer]:
        store = task.store
        assert isinstance(store, KafkaStore)
        publisher = await Publisher.to(self.topic, store.admin, store.outputs)
        publisher.keyless_partition = task.number
        if task.flow.is_live:
            # A frame that waits here only grows old. Better that the camera drops it.
            publisher.queue_bytes = 0
        yield _TopicWriter(self, publisher)


class _TopicWriter(Writer):
    def __init__(self, sink: KafkaSink, publisher: Publisher) -> None:
        self._sink = sink
        self._publisher = publisher

    async def write(self, batch: Batch) -> Mapping[int, str]:
        values, refused = encode_narrowed(batch.records, self._sink.format, self._sink.fields)
        if not refused:
            return await self._publisher.send(batch.message_keys, values)
        rows = [row for row in range(len(batch)) if row not in refused]
        too_large = await self._publisher.send(
            [batch.message_keys[row] for row in rows], [values[row] for row in rows]
        )
        return refused | {rows[index]: reason for index, reason in too_large.items()}
