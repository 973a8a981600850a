"""aiokafka's clients with safe settings, deadlines, and errors that say what to do."""

import asyncio
import logging
import ssl
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition, errors
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.consumer.fetcher import FetchResult
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord

from streamcell.connectors.kafka.settings import Kafka
from streamcell.stream.errors import StreamcellError

# aiokafka retries for ever while a broker is down, so every wait has a deadline of ours.
DEADLINE_SECONDS = 30.0
_CONNECT = "connect to Kafka"
_CONNECT_SECONDS = 10.0
_CLOSE_SECONDS = 1.0
# A snapshot is one transaction, and may be gigabytes. One that cannot finish would be tried for ever.
TRANSACTION_SECONDS = 300
_REFUSALS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.TransactionalIdAuthorizationFailed,
    errors.ClusterAuthorizationFailedError,
)

# A failed client leaves its error in futures of its own, each of which asyncio would log with a traceback.
logging.getLogger("asyncio").addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], errors.KafkaError))
)


class BrokerFault(StreamcellError):
    """May pass by itself. What was in flight has an unknown outcome, so a task starts again from its checkpoint."""


def _is_abort_marker(control_batch: Any) -> bool:
    """Compaction can leave a control batch empty, on which aiokafka's own test raises."""
    record = next(control_batch, None)
    return record is not None and ControlRecord.parse(record.key) == ABORT_MARKER


class _Unwrapped(OrderedDict[TopicPartition, Any]):
    """Makes a consumer hand out its parser's own records, which have an offset, timestamp, key and value.

    Copying each into a ConsumerRecord is a fifth of the work of a simple flow.
    """

    def __setitem__(self, partition: TopicPartition, fetched: Any) -> None:
        if isinstance(fetched, FetchResult):
            fetched._partition_records._consumer_record = lambda _, record: record
            fetched._partition_records._contains_abort_marker = _is_abort_marker
        super().__setitem__(partition, fetched)


@contextmanager
def translated(action: str) -> Iterator[None]:
    """Turn the client's errors into ours. `action` completes "could not ..."."""
    try:
        yield
    except StreamcellError:
        raise
    # Not only KafkaError: a client that has failed inside raises AssertionError, IllegalOperation and more.
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, (*_REFUSALS, TimeoutError)):
            cause = cause.__cause__
        if isinstance(cause, _REFUSALS):
            raise StreamcellError(
                f"Kafka does not allow this user to {action} ({cause}); "
                "`streamcell check --resources CONFIG` lists the ACLs needed"
            ) from None
        reason = (
            "the broker did not answer in time"
            if isinstance(cause, TimeoutError)
            else str(cause) or repr(cause)
        )
        raise BrokerFault(f"could not {action}: {reason}") from error


@asynccontextmanager
async def trying_to(action: str) -> AsyncIterator[None]:
    with translated(action):
        async with asyncio.timeout(DEADLINE_SECONDS):
            yield


@asynccontextmanager
async def open_producer(kafka: Kafka, transactional_id: str | None = None) -> AsyncIterator[AIOKafkaProducer]:
    """With an id, this fences the id's previous owner and settles its last transaction."""
    producer = AIOKafkaProducer(
        **kafka.connection(),
        acks="all",
        enable_idempotence=True,
        transactional_id=transactional_id,
        transaction_timeout_ms=TRANSACTION_SECONDS * 1000,
        retry_backoff_ms=40,
    )

    async def close() -> None:
        try:
            await producer.stop()
        finally:
            # Left alone after a timed-out stop, the sender would deliver stale batches when the broker is back.
            while (sender := producer._sender.sender_task) and not sender.done():
                sender.cancel()
                await asyncio.wait([sender], timeout=0.01)
            await producer.client.close()

    async with started(
        kafka, producer.start, close, f"take over {transactional_id}" if transactional_id else _CONNECT
    ):
        yield producer


@asynccontextmanager
async def open_consumer(kafka: Kafka, **options: Any) -> AsyncIterator[AIOKafkaConsumer]:
    defaults = {
        "enable_auto_commit": False,
        # A position is never guessed: each reader seeks.
        "auto_offset_reset": "none",
        "isolation_level": "read_committed",
        # Other requests queue behind a waiting fetch.
        "fetch_max_wait_ms": 20,
        "consumer_timeout_ms": 2000,
        "retry_backoff_ms": 200,
    }
    consumer = AIOKafkaConsumer(**kafka.connection() | defaults | options)

    async def close() -> None:
        try:
            await consumer.stop()
        finally:
            if consumer._fetcher:
                await consumer._fetcher.close()
            await consumer._client.close()

    async with started(kafka, consumer.start, close):
        consumer._fetcher._records = _Unwrapped()
        yield consumer


@asynccontextmanager
async def started(
    kafka: Kafka,
    start: Callable[[], Awaitable[None]],
    close: Callable[[], Awaitable[None]],
    action: str = _CONNECT,
) -> AsyncIterator[None]:
    try:
        async with trying_to(action):
            try:
                async with asyncio.timeout(2 * _CONNECT_SECONDS):
                    await start()
            except errors.KafkaConnectionError:
                raise BrokerFault(await _why_unreachable(kafka)) from None
        yield
    finally:
        # Its own task, because closing can raise the CancelledError of a task that the client cancelled.
        closing = asyncio.ensure_future(asyncio.wait_for(close(), _CLOSE_SECONDS))
        closing.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([closing], timeout=2 * _CLOSE_SECONDS)


async def offset_range(
    consumer: AIOKafkaConsumer, partitions: list[TopicPartition]
) -> dict[TopicPartition, range]:
    """From each partition's first offset to its first open transaction or its end."""
    async with trying_to(f"read the offsets of {partitions[0].topic}"):
        firsts, ends = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
    return {partition: range(firsts[partition], ends[partition]) for partition in partitions}


async def read_range(
    consumer: AIOKafkaConsumer, partition: TopicPartition, offsets: range
) -> AsyncIterator[list[ConsumerRecord]]:
    consumer.assign([partition])
    consumer.seek(partition, offsets.start)
    # By position, not by the last record: transaction markers take offsets too.
    position = offsets.start
    while position < offsets.stop:
        before = position
        async with trying_to(f"read {partition.topic}"):
            while position == before:
                records = (await consumer.getmany(partition, timeout_ms=20)).get(partition, [])
                position = await consumer.position(partition)
        yield [record for record in records if record.offset < offsets.stop]
    consumer.pause(partition)


async def _why_unreachable(kafka: Kafka) -> str:
    """aiokafka only logs why it could not connect, so try the first broker once more."""
    options = kafka.connection()
    host, port, _ = collect_hosts(options.pop("bootstrap_servers")[:1])[0]
    cause = "it closed the connection; check that kafka.tls and kafka.sasl match its listener"
    try:
        connection = await create_conn(host, port, request_timeout_ms=_CONNECT_SECONDS * 300, **options)
        with suppress(OSError):
            await connection.close()
    except ssl.SSLCertVerificationError as error:
        cause = f"its certificate is not trusted ({error.verify_message}); check kafka.tls.ca_file"
    except (errors.SaslAuthenticationFailed, errors.AuthenticationFailedError):
        cause = "it refused the user name or password; check kafka.sasl"
    except errors.UnsupportedSaslMechanismError:
        cause = "it does not offer that SASL mechanism; check kafka.sasl.mechanism"
    except (ssl.SSLError, ConnectionResetError, errors.KafkaError):
        pass
    except OSError as error:
        cause = f"{'no answer' if isinstance(error, TimeoutError) else error}; check kafka.brokers, and that it runs"
    return f"cannot connect to Kafka at {', '.join(kafka.brokers)}: {cause}"
