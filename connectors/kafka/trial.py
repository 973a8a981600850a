"""Tries what a run needs of the cluster, to name the right or the broker's setting that is missing.

A right on a topic is tried on a partition that does not exist. The broker checks the right first, and so answers
without reading or writing anything, even for a topic that is yet to be made.
"""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.admin.config_resource import ConfigResourceType
from aiokafka.client import CoordinationType
from aiokafka.protocol.admin import DeleteRecordsRequest, DescribeConfigsRequest
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.group import JoinGroupRequest
from aiokafka.protocol.transaction import (
    AddOffsetsToTxnRequest,
    AddPartitionsToTxnRequest,
    EndTxnRequest,
    InitProducerIdRequest,
)

from streamcell.connectors.kafka.admin import Admin, raise_for
from streamcell.connectors.kafka.clients import BrokerFault, NotAllowed, NotOffered, Unreachable, trying_to
from streamcell.connectors.kafka.protocol import DescribeTransaction
from streamcell.connectors.kafka.settings import FlowNames, Kafka
from streamcell.stream.errors import StreamcellError

log = logging.getLogger("streamcell")

Rights = Mapping[str, set[str]]
"""The operations of Kafka's ACLs, by topic."""

_NO_PARTITION = 2**31 - 1
_CLOCK_LIMIT = "message.timestamp.after.max.ms"
_NOTED_SKEW_MS = 60_000
_LOGS = {CoordinationType.GROUP: "offsets.topic", CoordinationType.TRANSACTION: "transaction.state.log"}


class Trial:
    def __init__(self, admin: Admin, kafka: Kafka, names: FlowNames, purpose: str) -> None:
        """`purpose` ends a transactional id of its own, so that no task is fenced."""
        self._admin, self._kafka, self._names = admin, kafka, names
        self._id = names.transactional_id(purpose)
        self._producer = (-1, -1)

    async def try_rights(self, rights: Rights) -> None:
        """Also tries transactions and the group's session."""
        await self._start_producer()
        await self._join_group()
        missing = [
            f"{operation} on the topic {topic}"
            for topic, operations in rights.items()
            for operation in sorted(operations)
            if not await self._is_allowed(operation, topic)
        ]
        if missing:
            raise NotAllowed(
                f"Kafka does not allow this user all that flow {self._names.flow} needs: it lacks "
                f"{', '.join(missing)}; `streamcell check --resources CONFIG` lists the ACLs needed"
            )

    async def try_trimming(self) -> None:
        """On a state topic that exists. Deleting up to its first offset deletes nothing."""
        topic = self._names.state_topic
        try:
            await self._admin.trim({TopicPartition(topic, 0): 0})
        except Unreachable:
            raise
        except (BrokerFault, NotOffered) as fault:
            raise StreamcellError(
                f"{fault}. The cluster must allow DeleteRecords, or {topic} grows without end"
            ) from None

    async def try_replicas(self, topics: list[str]) -> None:
        for name, topic in (await self._admin.describe(topics)).items():
            least = int((await self._admin.settings(name)).get("min.insync.replicas", 1))
            for number, partition in enumerate(topic.partitions):
                # Brokers ask for no more than there are.
                if len(partition["isr"]) < min(least, len(partition["replicas"])):
                    raise StreamcellError(
                        f"partition {number} of {name} takes no writes: it has {len(partition['isr'])} replica(s) "
                        f"in sync, and min.insync.replicas is {least}; bring the missing broker back"
                    )

    async def try_transaction(self, topics: list[str]) -> None:
        """One that holds nothing and is aborted. Its start tells the broker's time, for the `topics` written."""
        await self._ask(
            "begin a transaction",
            lambda: AddOffsetsToTxnRequest(self._id, *self._producer, self._names.group),
        )
        now = time.time() * 1000
        try:
            with suppress(NotOffered):
                async with trying_to("describe a transaction"):
                    node = await self._admin.coordinator(self._id, CoordinationType.TRANSACTION)
                    ((code, _, _, _, began, *_),) = (
                        await self._admin.send(DescribeTransaction(self._id), node)
                    ).transactions
                if not code and began > 0:
                    await self._judge_clock(now - began, topics)
        finally:
            await self._ask("end a transaction", lambda: EndTxnRequest(self._id, *self._producer, False))

    async def _judge_clock(self, ahead_ms: float, topics: list[str]) -> None:
        if abs(ahead_ms) < _NOTED_SKEW_MS:
            return
        side = "ahead of" if ahead_ms > 0 else "behind"
        skew = f"this host's clock is {abs(ahead_ms) / 60_000:,.0f} min {side} the broker's"
        for topic in await self._admin.describe(topics):
            if ahead_ms > int((await self._admin.settings(topic)).get(_CLOCK_LIMIT, ahead_ms)):
                raise StreamcellError(f"{skew}, which is past the {_CLOCK_LIMIT} of {topic}; set the clock")
        log.warning("%s; set it", skew)

    async def _start_producer(self) -> None:
        timeout = int(self._kafka.transaction_seconds * 1000)
        response = await self._ask("use transactions", lambda: InitProducerIdRequest(self._id, timeout))
        self._producer = response.producer_id, response.producer_epoch

    async def _join_group(self) -> None:
        """As a member that the group does not know, which is turned away last, and starts no rebalance."""
        group, session = self._names.group, int(self._kafka.session_seconds * 1000)

        async def attempt() -> None:
            request = JoinGroupRequest(
                group, session, session, "trial", None, "consumer", [("streamcell", b"")]
            )
            response = await self._admin.send(request, await self._coordinator(group, CoordinationType.GROUP))
            if response.error_code != errors.UnknownMemberIdError.errno:
                raise_for(response.error_code, group)

        await self._admin.retrying(f"join the group {group}", attempt, "Read on it")

    async def _is_allowed(self, operation: str, topic: str) -> bool:
        async def attempt() -> object:
            """Gives the error code of the one partition or topic in the answer."""
            send = self._admin.send
            if operation == "Read":
                request = FetchRequest(0, 0, 1, 0, [(topic, [(_NO_PARTITION, 0, 1)])])
                ((_, ((_, code, *_),)),) = (await send(request)).topics
            elif operation == "Write":
                request = AddPartitionsToTxnRequest(self._id, *self._producer, [(topic, [_NO_PARTITION])])
                node = await self._admin.coordinator(self._id, CoordinationType.TRANSACTION)
                ((_, ((_, code),)),) = (await send(request, node)).errors
            elif operation == "Delete":
                request = DeleteRecordsRequest([(topic, [(_NO_PARTITION, 0)])], 0)
                ((_, ((_, _, code),)),) = (await send(request)).topics
            else:
                request = DescribeConfigsRequest([(ConfigResourceType.TOPIC, topic, None)])
                ((code, *_),) = (await send(request)).resources
            return code

        code = await self._admin.retrying(f"try {operation} on {topic}", attempt)
        return bool(code != errors.TopicAuthorizationFailedError.errno)

    async def _ask(self, action: str, request: Callable[[], Any]) -> Any:
        async def attempt() -> Any:
            node = await self._coordinator(self._id, CoordinationType.TRANSACTION)
            response = await self._admin.send(request(), node)
            raise_for(response.error_code, self._id)
            return response

        right = f"Write on the transactional ids that start with {self._names.transactional_id('')}"
        return await self._admin.retrying(action, attempt, right)

    async def _coordinator(self, name: str, kind: int) -> int:
        """There is none while the brokers cannot make their log of groups or of transactions."""
        try:
            return await self._admin.coordinator(name, kind)
        except errors.GroupCoordinatorNotAvailableError:
            pass
        setting, brokers = f"{_LOGS[kind]}.replication.factor", len(self._admin.client.cluster.brokers())
        node = self._admin.client.get_random_node()
        with suppress(errors.ClusterAuthorizationFailedError, errors.InvalidRequestError):
            settings = await self._admin.read_settings(ConfigResourceType.BROKER, str(node), node)
            if int(settings.get(setting, 0)) > brokers:
                raise BrokerFault(
                    f"the cluster cannot coordinate {name}: its {setting} is {settings[setting]}, and "
                    f"{brokers} broker(s) run; start more, or lower that setting"
                    + " and transaction.state.log.min.isr"
                    * (kind == CoordinationType.TRANSACTION)
                )
        raise errors.GroupCoordinatorNotAvailableError(f"check the brokers' {setting}; {brokers} run")
