"""aiokafka's clients with safe settings, deadlines, and errors that say what to do."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition, errors

from streamcell.connectors.kafka import internals
from streamcell.connectors.kafka.login import Login, open_login
from streamcell.connectors.kafka.settings import Kafka
from streamcell.stream.errors import StreamcellError

Result = TypeVar("Result")

# aiokafka retries for ever while a broker is down, so every wait has a deadline of ours.
DEADLINE_SECONDS = 30.0
_CONNECT = "connect to Kafka"
_CLOSE_SECONDS = 1.0
_MOST_REREADS = 10
_REFUSALS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.TransactionalIdAuthorizationFailed,
    errors.ClusterAuthorizationFailedError,
)
# What aiokafka raises when it and the broker have no version of a request in common.
_UNSUPPORTED = (errors.IncompatibleBrokerVersion, errors.UnsupportedVersionError, NotImplementedError)
_SILENCE = (TimeoutError, errors.KafkaTimeoutError, errors.KafkaConnectionError, errors.NodeNotReadyError)
_TELLING = (*_REFUSALS, *_UNSUPPORTED, TimeoutError)
_SETTINGS_AT_FAULT = {
    errors.InvalidTransactionTimeout: "kafka.transaction_seconds is over the brokers' transaction.max.timeout.ms; "
    "lower the first, or raise the second",
    errors.InvalidSessionTimeoutError: "kafka.session_seconds must lie between the brokers' "
    "group.min.session.timeout.ms and group.max.session.timeout.ms",
}

# A failed client leaves its error in futures of its own, each of which asyncio would log with a traceback.
logging.getLogger("asyncio").addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], errors.KafkaError))
)


class BrokerFault(StreamcellError):
    """May pass by itself. What was in flight has an unknown outcome, so a task starts again from its checkpoint."""


class Unreachable(BrokerFault):
    """No answer came at all."""


class Trimmed(BrokerFault):
    """What was being read has just been deleted."""


class NotAllowed(StreamcellError):
    pass


class NotOffered(StreamcellError):
    pass


@contextmanager
def translated(action: str, right: str = "") -> Iterator[None]:
    """Turn the client's errors into ours. `action` completes "could not ...", and needs the ACL `right`."""
    try:
        yield
    except StreamcellError:
        raise
    # Not only KafkaError: a client that has failed inside raises AssertionError, IllegalOperation and more.
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, _TELLING):
            cause = cause.__cause__
        raise _our_error(cause, action, right) from error


def _our_error(cause: BaseException, action: str, right: str) -> StreamcellError:
    if isinstance(cause, _REFUSALS):
        return NotAllowed(
            f"Kafka does not allow this user to {action} ({f'it lacks {right}' if right else cause}); "
            "`streamcell check --resources CONFIG` lists the ACLs needed"
        )
    if isinstance(cause, _UNSUPPORTED):
        return NotOffered(f"this cluster offers no way to {action} ({cause})")
    if isinstance(cause, errors.OffsetOutOfRangeError):
        return Trimmed(f"could not {action}: {cause}")
    if fix := _SETTINGS_AT_FAULT.get(type(cause)):
        return StreamcellError(f"could not {action}: {fix}")
    if isinstance(cause, errors.InvalidTimestampError):
        return BrokerFault(
            f"could not {action}: the broker refused the time ({cause}). This host's clock says "
            f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC; set it, or raise the topic's message.timestamp.after.max.ms"
        )
    reason = (
        "the broker did not answer in time" if isinstance(cause, TimeoutError) else str(cause) or repr(cause)
    )
    is_silence = isinstance(cause, (*_SILENCE, OSError, EOFError))
    return (Unreachable if is_silence else BrokerFault)(f"could not {action}: {reason}")


@asynccontextmanager
async def trying_to(action: str, right: str = "") -> AsyncIterator[None]:
    with translated(action, right):
        async with asyncio.timeout(DEADLINE_SECONDS):
            yield


@asynccontextmanager
async def open_producer(kafka: Kafka, transactional_id: str | None = None) -> AsyncIterator[AIOKafkaProducer]:
    """With an id, this fences the id's previous owner and ends its last transaction."""
    async with open_login(kafka) as login:
        producer = AIOKafkaProducer(
            client_id="streamcell",
            acks="all",
            enable_idempotence=True,
            transactional_id=transactional_id,
            transaction_timeout_ms=int(kafka.transaction_seconds * 1000),
            retry_backoff_ms=40,
        )
        internals.connect_through(login.access, producer)
        action = f"take over {transactional_id}" if transactional_id else _CONNECT
        async with started(login, producer.start, partial(internals.close_producer, producer), action):
            yield producer


@asynccontextmanager
async def open_consumer(
    kafka: Kafka, with_headers: bool = True, **options: Any
) -> AsyncIterator[AIOKafkaConsumer]:
    defaults = {
        "client_id": "streamcell",
        "enable_auto_commit": False,
        # A position is never guessed: each reader seeks.
        "auto_offset_reset": "none",
        "isolation_level": "read_committed",
        # Other requests queue behind a waiting fetch.
        "fetch_max_wait_ms": 20,
        "consumer_timeout_ms": 2000,
        "retry_backoff_ms": 200,
    }
    async with open_login(kafka) as login:
        consumer = AIOKafkaConsumer(**defaults | options)
        internals.connect_through(login.access, consumer)
        async with started(login, consumer.start, partial(internals.close_consumer, consumer)):
            internals.hand_out_columns(consumer, with_headers)
            yield consumer


@asynccontextmanager
async def started(
    login: Login,
    start: Callable[[], Awaitable[None]],
    close: Callable[[], Awaitable[None]],
    action: str = _CONNECT,
) -> AsyncIterator[None]:
    try:
        try:
            async with trying_to(action):
                await start()
        except Unreachable as fault:
            raise Unreachable(login.problem or fault) from None
        yield
    finally:
        # Its own task, because closing can raise the CancelledError of a task that the client cancelled.
        closing = asyncio.ensure_future(asyncio.wait_for(close(), _CLOSE_SECONDS))
        closing.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([closing], timeout=2 * _CLOSE_SECONDS)


async def despite_trims(read: Callable[[], Awaitable[Result]]) -> Result:
    """A running task deletes the start of its state partition under whoever else reads it."""
    for _ in range(_MOST_REREADS):
        with suppress(Trimmed):
            return await read()
    return await read()


async def offset_range(
    consumer: AIOKafkaConsumer, partitions: list[TopicPartition]
) -> dict[TopicPartition, range]:
    """From each partition's first offset to its first open transaction or its end."""
    async with trying_to(f"read the offsets of {partitions[0].topic}"):
        await internals.look_up(consumer, partitions[0].topic)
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
