"""The one module that touches aiokafka's private attributes. An upgrade of aiokafka starts here."""

import asyncio
import logging
import math
import random
import sys
import time
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, dropwhile, islice
from operator import attrgetter
from typing import Any, NamedTuple

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.conn import AIOKafkaConnection, CloseReason, collect_hosts
from aiokafka.consumer.fetcher import FetchResult
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord

log = logging.getLogger("aiokafka")

CONNECTION_ERRORS = (OSError, errors.KafkaError)
# One address that drops packets must leave time for the others.
_CONNECT_SECONDS = 10.0
# The share of a SASL session after which its connection is replaced.
_SESSION_SHARE = 0.7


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
    """Make `getmany` give `Messages`, and about as many bytes of a partition as one fetch asks for.

    An object for each record is a third of the work of a simple flow. And a fetch is bounded before it is
    decompressed, so it may hold a thousand times as much.
    """
    consumer._fetcher._records = _Fetches(consumer._max_partition_fetch_bytes, 4 + with_headers)


def is_abort_marker(control_batch: Any) -> bool:
    """Compaction can leave a control batch empty, on which aiokafka's own test raises."""
    record = next(control_batch, None)
    return record is not None and ControlRecord.parse(record.key) == ABORT_MARKER


class Message(NamedTuple):
    offset: int
    timestamp: int
    key: Any
    value: Any
    headers: Any = ()


class Messages(Sequence[Message]):
    """Their fields stand in one list, message after message."""

    def __init__(self, fields: list[Any], width: int) -> None:
        self._fields, self._width = fields, width

    def __len__(self) -> int:
        return len(self._fields) // self._width

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        start = range(0, len(self._fields), self._width)[index]
        return Message(*self._fields[start : start + self._width])

    def __iter__(self) -> Iterator[Message]:
        return map(Message, *self.columns())

    def columns(self) -> list[list[Any]]:
        return [self._fields[place :: self._width] for place in range(self._width)]


class _Fetches(OrderedDict[TopicPartition, Any]):
    def __init__(self, most_bytes: int, width: int) -> None:
        super().__init__()
        self._most_bytes, self._width = most_bytes, width

    def __setitem__(self, partition: TopicPartition, fetched: Any) -> None:
        if isinstance(fetched, FetchResult):
            # Weak, or the fetch's bytes would wait for the garbage collector.
            fetched.getall = _Unread(weakref.proxy(fetched), self._most_bytes, self._width).take
        super().__setitem__(partition, fetched)


class _Unread:
    """What is left of one fetch. No Python code runs for a record, and each is freed as soon as it is read."""

    def __init__(self, fetched: Any, most_bytes: int, width: int) -> None:
        self._fetched = fetched
        self._most_bytes, self._width = most_bytes, width
        self._fields_of = attrgetter(*Message._fields[:width])
        self._batches = _committed_batches(fetched._partition_records)
        # aiokafka's own walk would keep the fetch's bytes in a cycle.
        fetched._partition_records._records_iterator = None
        self._records: Iterator[Any] | None = None
        self._position = self._batch_end = fetched._partition_records.next_fetch_offset
        self._usual_bytes = most_bytes

    def take(self, most_records: int | None) -> Messages:
        fetched, width = self._fetched, self._width
        fields: list[Any] = []
        if not (fetched.check_assignment(fetched._topic_partition) and fetched.has_more()):
            return Messages(fields, width)
        room, places = self._most_bytes, most_records or sys.maxsize
        while room >= 0 and places and (records := self._records or self._open_batch()):
            wanted = min(places, 1 + room // self._usual_bytes)
            part = list(chain.from_iterable(map(self._fields_of, islice(records, wanted))))
            if part:
                size = sum(map(len, filter(None, part[2::width] + part[3::width])))
                self._usual_bytes, self._position = 1 + size * width // len(part), part[-width] + 1
                room, places = room - size, places - len(part) // width
                fields += part
            if len(part) < wanted * width:
                self._records, self._position = None, self._batch_end
        fetched._partition_records.next_fetch_offset = self._position
        fetched._update_position()
        if room >= 0 and places:
            fetched._partition_records = None
        return Messages(fields, width)

    def _open_batch(self) -> Iterator[Any] | None:
        for batch, is_wanted in self._batches:
            start = self._position
            self._batch_end = max(start, batch.next_offset)
            if is_wanted:
                # A fetch starts with a whole batch, wherever in it the position is.
                self._records = dropwhile(lambda record: record.offset < start, batch)  # noqa: B023
                return self._records
            self._position = self._batch_end
        return None


def _committed_batches(fetch: Any) -> Iterator[tuple[Any, bool]]:
    """Each batch, and whether it holds records to hand out: no markers, and none of an aborted transaction."""
    while fetch._records.has_next():
        batch = fetch._records.next_batch()
        if not batch.validate_crc():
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
