"""The one module that touches aiokafka's private attributes. An upgrade of aiokafka starts here."""

import asyncio
import logging
import math
import random
import sys
import time
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import google_crc32c
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.conn import AIOKafkaConnection, CloseReason, collect_hosts
from aiokafka.consumer.fetcher import FetchResult
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import DefaultRecordBase as _Layout

from streamcell.connectors.kafka.fetches import Batches, Messages, Unread, unread

log = logging.getLogger("aiokafka")

CONNECTION_ERRORS = (OSError, errors.KafkaError)
# One address that drops packets must leave time for the others.
_CONNECT_SECONDS = 10.0
# The share of a SASL session after which its connection is replaced.
_SESSION_SHARE = 0.7
_BATCH_HEADER = _Layout.HEADER_STRUCT


@dataclass(eq=False)
class Access:
    """How to connect. A worker's clients share one, and look at it for each request."""

    brokers: Sequence[str]
    options: dict[str, Any]
    """The keywords of a connection. Assigning new ones replaces each connection once it is idle."""
    failure: Exception | None = None
    """Why the last attempt to connect failed, if it did."""


class _Connection(AIOKafkaConnection):  # type: ignore[misc]
    """aiokafka ignores the end of a SASL session (KIP-368), and takes a refused token for accepted."""

    options: dict[str, Any]
    _renew_at = math.inf

    def is_outdated(self, access: Access) -> bool:
        return (
            self.options is not access.options or time.monotonic() > self._renew_at
        ) and not self._requests

    async def _do_sasl_handshake(self) -> None:
        send, began = self.send, time.monotonic()

        async def watched(request: Any) -> Any:
            response = await send(request)
            if lifetime := getattr(response, "session_lifetime_ms", 0):
                self._renew_at = began + _SESSION_SHARE * lifetime / 1000
            if self._sasl_mechanism == "OAUTHBEARER" and getattr(response, "sasl_auth_bytes", b""):
                self._sasl_oauth_token_provider.discard()
                raise errors.SaslAuthenticationFailed(response.sasl_auth_bytes.decode(errors="replace"))
            return response

        self.send: Any = watched
        try:
            await super()._do_sasl_handshake()
        finally:
            del self.send


async def _connect(access: Access, host: str, port: int, **more: Any) -> _Connection:
    connection = _Connection(host, port, **access.options, **more)
    connection.options = access.options
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            await connection.connect()
    except CONNECTION_ERRORS as error:
        log.debug("cannot connect to %s:%d: %r", host, port, error)
        if connection.options is access.options:
            access.failure = error
        raise
    access.failure = None
    return connection


async def ask_bootstrap_brokers(access: Access, topics: Iterable[str] = ()) -> Any:
    """Metadata from the first that answers. If none does, `access.failure` says why."""
    request = MetadataRequest(list(topics), allow_auto_topic_creation=False)
    for host, port, _ in collect_hosts(access.brokers):
        try:
            connection = await _connect(
                access, host, port, client_id="streamcell", request_timeout_ms=1000 * _CONNECT_SECONDS
            )
            try:
                return await connection.send(request)
            finally:
                connection.close()
        except CONNECTION_ERRORS as error:
            access.failure = error
    raise errors.KafkaConnectionError("no broker answered")


class Client(AIOKafkaClient):  # type: ignore[misc]
    """Connects with today's credentials, only to brokers that it needs, and never creates a topic."""

    access: Access
    fetched: dict[TopicPartition, bytes]
    """The record batches of the latest fetch, whose bytes aiokafka's own readers do not show."""

    async def send(self, node: int | None, request: Any, **options: Any) -> Any:
        response = await super().send(node, request, **options)
        if isinstance(request, FetchRequest):
            self.fetched = {
                TopicPartition(topic, part[0]): part[-1] for topic, parts in response.topics for part in parts
            }
        return response

    async def bootstrap(self) -> None:
        self.cluster.update_metadata(await ask_bootstrap_brokers(self.access, self._topics))
        self._sync_task: Any = self._sync_task or asyncio.create_task(self._md_synchronizer())

    def get_random_node(self) -> int | None:
        return next(iter(self._nodes()), None)

    def _nodes(self) -> list[int]:
        """Those with an open connection first. By chance alone, each client would come to hold one to all."""
        nodes = [broker.nodeId for broker in self.cluster.brokers()]
        random.shuffle(nodes)
        connected = {
            node
            for (node, group), connection in self._conns.items()
            if group == ConnectionGroup.DEFAULT and connection.connected()
        }
        return sorted(nodes, key=lambda node: node not in connected)

    async def _metadata_update(self, cluster: Any, topics: Iterable[str] | None) -> bool:
        # aiokafka's own asks for the whole cluster while it has no topic, and makes a deleted topic anew.
        request = MetadataRequest(list(topics or ()), allow_auto_topic_creation=False)
        for node in [*self._nodes(), None]:
            try:
                # The last resort: all brokers may have new addresses (KIP-899).
                answer = await (
                    ask_bootstrap_brokers(self.access, topics or ())
                    if node is None
                    else self.send(node, request)
                )
            except errors.KafkaError:
                continue
            if answer.brokers:
                cluster.update_metadata(answer)
                return True
        cluster.failed_update(None)
        return False

    async def _get_conn(
        self, node: int, *, group: int = ConnectionGroup.DEFAULT, no_hint: bool = False
    ) -> Any:
        connection = self._conns.get((node, group))
        if connection and connection.connected():
            if not connection.is_outdated(self.access):
                return connection
            connection.close(CloseReason.IDLE_DROP)
        try:
            async with self._get_conn_lock:
                if not ((connection := self._conns.get((node, group))) and connection.connected()):
                    if not (broker := self.cluster.broker_metadata(node)):
                        raise errors.StaleMetadata(node)
                    connection = self._conns[node, group] = await _connect(
                        self.access,
                        broker.host,
                        broker.port,
                        client_id=self._client_id,
                        request_timeout_ms=self._request_timeout_ms,
                        max_idle_ms=self._connections_max_idle_ms,
                        on_close=self._on_connection_closed,
                    )
        except CONNECTION_ERRORS:
            self.force_metadata_update()
            return None
        return connection


def connect_through(access: Access, user: AIOKafkaConsumer | AIOKafkaProducer) -> None:
    """They build their own client, and take no other."""
    client = user.client if isinstance(user, AIOKafkaProducer) else user._client
    client.__class__, client.access = Client, access


async def close_producer(producer: AIOKafkaProducer) -> None:
    try:
        await producer.stop()
    finally:
        # Left alone after a timed-out stop, the sender would deliver stale batches when the broker is back.
        while (sender := producer._sender.sender_task) and not sender.done():
            sender.cancel()
            await asyncio.wait([sender], timeout=0.01)
        await producer.client.close()


async def close_consumer(consumer: AIOKafkaConsumer) -> None:
    try:
        await consumer.stop()
    finally:
        if consumer._fetcher:
            await consumer._fetcher.close()
        await consumer._client.close()


async def look_up(consumer: AIOKafkaConsumer, topic: str) -> None:
    """Spares the first request about a topic its failure and back-off."""
    await consumer._client.add_topic(topic)


def has_coordinator(consumer: AIOKafkaConsumer) -> bool:
    return consumer._coordinator.coordinator_id is not None


def hand_out_columns(consumer: AIOKafkaConsumer, with_headers: bool = True) -> None:
    """Make `getmany` give `Messages`."""
    consumer._fetcher._records = _Fetches(consumer._client, consumer._max_partition_fetch_bytes, with_headers)


def is_abort_marker(control_batch: Any) -> bool:
    """Compaction can leave a control batch empty, on which aiokafka's own test raises."""
    record = next(control_batch, None)
    return record is not None and ControlRecord.parse(record.key) == ABORT_MARKER


class _Fetches(OrderedDict[TopicPartition, Any]):
    def __init__(self, client: Client, most_bytes: int, with_headers: bool) -> None:
        super().__init__()
        self._client, self._most_bytes, self._with_headers = client, most_bytes, with_headers

    def __setitem__(self, partition: TopicPartition, fetched: Any) -> None:
        if isinstance(fetched, FetchResult):
            records, data = fetched._partition_records, self._client.fetched.pop(partition)
            rest = unread(
                data,
                partial(_committed_batches, records),
                records.next_fetch_offset,
                self._most_bytes,
                self._with_headers,
            )
            # Either cycle would leave the fetch's bytes to the garbage collector.
            records._records_iterator = None
            fetched.getall = partial(_take, weakref.proxy(fetched), rest)
        super().__setitem__(partition, fetched)


def _take(fetched: Any, rest: Unread, most_records: int | None) -> Messages:
    if not (fetched.check_assignment(fetched._topic_partition) and fetched.has_more()):
        return Messages()
    messages = rest.take(most_records or sys.maxsize)
    fetched._partition_records.next_fetch_offset = rest.position
    fetched._update_position()
    if rest.is_used_up:
        fetched._partition_records = None
    return messages


def _committed_batches(fetch: Any, checks_sums: bool) -> Batches:
    """Each batch, and whether it holds records to hand out: no markers, and none of an aborted transaction."""
    while fetch._records.has_next():
        batch = fetch._records.next_batch()
        if checks_sums and not batch.validate_crc():
            raise errors.CorruptRecordException(f"a batch of {fetch._tp} has a wrong checksum")
        is_aborted = False
        if fetch._aborted_transactions or fetch._aborted_producers:
            fetch._consume_aborted_up_to(batch.base_offset)
            if batch.is_control_batch and is_abort_marker(batch):
                fetch._aborted_producers.discard(batch.producer_id)
            is_aborted = batch.is_transactional and batch.producer_id in fetch._aborted_producers
        yield batch, not (is_aborted or batch.is_control_batch)


class RecordBatch(BatchBuilder):  # type: ignore[misc]
    def fill(self, messages: Sequence[Sequence[Any]], start: int) -> int:
        """Append from `start` on until the batch is full. Returns the index of the first left over.

        `messages` are four columns: timestamps, keys, values and headers.
        """
        # The inner, compiled builder takes half the time of `append`. It returns None when it is full.
        offsets = count(first := self.record_count())
        columns = [column[start:] for column in messages] if start else messages
        all(map(self._builder.append, offsets, *columns))
        # Either way, one offset was drawn and not used.
        self._relative_offset: int = next(offsets) - 1
        return int(start + self._relative_offset - first)


class PackedBatch(BatchBuilder):  # type: ignore[misc]
    """The same, with its records written by a kernel. They all have the same headers."""

    def __init__(self, limit: int, is_transactional: bool) -> None:
        self._limit, self._is_transactional = limit, is_transactional
        self._parts: list[Any] = []
        self._size: int = _BATCH_HEADER.size
        self._relative_offset = self._first_stamp = self._latest_stamp = 0
        self._producer = (-1, -1, 0)
        self._buffer: bytearray | None = None
        self._closed = False

    def fill(self, messages: Sequence[Any], start: int) -> int:
        """`messages` are an array of timestamps, packed keys and values, and the headers' bytes."""
        from streamcell.connectors.packed.record_batches import pack

        *columns, headers = messages
        stamps, keys, values = (column[start:] for column in columns)
        if not self._parts:
            self._first_stamp = int(stamps[0])
        before, room = self._relative_offset, self._limit - self._size
        added, part = pack(stamps, keys, values, headers, room, before, self._first_stamp)
        self._parts.append(part)
        self._size, self._relative_offset = self._size + len(part), before + added
        self._latest_stamp = int(stamps[:added].max(initial=self._latest_stamp))
        return start + added

    def size(self) -> int:
        return self._size

    def _set_producer_state(self, *producer: int) -> None:
        self._producer = producer  # type: ignore[assignment]

    def _build(self) -> bytearray:
        if self._buffer is None:
            count, stamps = self._relative_offset, (self._first_stamp, self._latest_stamp)
            length, attributes = (
                self._size - _Layout.AFTER_LEN_OFFSET,
                _Layout.TRANSACTIONAL_MASK * self._is_transactional,
            )
            header = _BATCH_HEADER.pack(
                0, length, -1, 2, 0, attributes, count - 1, *stamps, *self._producer, count
            )
            self._buffer, self._parts, self._closed = bytearray().join((header, *self._parts)), [], True
            checksum = google_crc32c.value(memoryview(self._buffer)[_Layout.ATTRIBUTES_OFFSET :])
            self._buffer[_Layout.CRC_OFFSET : _Layout.ATTRIBUTES_OFFSET] = checksum.to_bytes(4)
        return self._buffer
