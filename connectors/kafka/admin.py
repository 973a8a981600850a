"""Topics and groups. aiokafka's own admin client drops error codes and fetches the whole cluster's metadata."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from aiokafka import TopicPartition, errors
from aiokafka.admin.config_resource import ConfigResourceType
from aiokafka.client import CoordinationType
from aiokafka.protocol.admin import (
    CreatePartitionsRequest,
    CreateTopicsRequest,
    DeleteRecordsRequest,
    DescribeConfigsRequest,
    DescribeGroupsRequest,
)
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.offset import OffsetRequest

from streamcell.connectors.kafka.clients import BrokerFault, Unreachable, started, trying_to
from streamcell.connectors.kafka.internals import Client
from streamcell.connectors.kafka.login import Login, open_login
from streamcell.connectors.kafka.protocol import DescribeTopics
from streamcell.connectors.kafka.settings import Kafka
from streamcell.connectors.kafka.sharing import shared
from streamcell.stream.errors import StreamcellError

log = logging.getLogger("streamcell")
Result = TypeVar("Result")

# We trim these topics ourselves. Compaction would drop parts of the log, and can leave batches that aiokafka
# cannot read.
NO_EXPIRY = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
# Trimming frees the disk by whole segments.
SMALL_SEGMENTS = {"segment.bytes": str(64 * 2**20)}
# A managed cluster may leave any setting out of its answer.
_ASSUMED = {"max.message.bytes": "1000000", "cleanup.policy": "delete"}
_CLUSTER_DEFAULT = -1
END = -1
"""Stands for the offset after a partition's last."""
_REQUEST_MS, _OPERATION_MS = 10_000, 8_000
_RETRY_SECONDS = 0.05
_UNANSWERED = (errors.KafkaConnectionError, errors.NodeNotReadyError, errors.RequestTimedOutError)


class Topic(NamedTuple):
    id: str
    """Empty if the broker gives none."""
    partitions: list[dict[str, Any]]
    """Each has its `leader`, `replicas` and `isr`."""


def raise_for(code: int, *detail: object) -> None:
    if code:
        raise errors.for_code(code)(*detail)


class Admin:
    def __init__(self, client: Client, login: Login, kafka: Kafka) -> None:
        self.client, self.login = client, login
        self._kafka = kafka
        self._unverified: set[str] = set()

    async def retrying(
        self, action: str, attempt: Callable[[], Awaitable[Result]], right: str = ""
    ) -> Result:
        """Repeat `attempt` through the errors that pass, until the deadline."""
        last, pause = None, _RETRY_SECONDS
        try:
            async with trying_to(action, right):
                while True:
                    try:
                        return await attempt()
                    except errors.KafkaError as error:
                        if not (error.retriable or isinstance(error, errors.ConcurrentTransactions)):
                            raise
                        last = error
                    await asyncio.sleep(pause)
                    pause = min(1.5 * pause, 1.0)
        except Unreachable as fault:
            if last is None or isinstance(last, _UNANSWERED):
                raise Unreachable(self.login.problem or fault) from None
            raise BrokerFault(f"could not {action}: {last}") from None

    async def send(self, request: Any, node: int | None = None) -> Any:
        return await self.client.send(self.client.get_random_node() if node is None else node, request)

    async def describe(self, topics: Iterable[str]) -> dict[str, Topic]:
        """Those that exist."""
        names = list(topics)
        return await self.retrying(f"describe {', '.join(names)}", lambda: self._describe(names))

    async def partition_count(self, topic: str) -> int:
        """0 if there is no such topic."""
        found = await self.describe([topic])
        return len(found[topic].partitions) if found else 0

    async def ensure(self, topic: str) -> int:
        """Create the topic with the cluster's defaults if it is missing. Returns its partition count."""
        if not (count := await self.partition_count(topic)):
            await self.create(topic)
            count = await self._wait_for(topic, 1)
        return count

    async def ensure_lasting(self, topic: str, partitions: int) -> None:
        """A topic for state, from which nothing expires."""
        if not (count := await self.partition_count(topic)):
            await self.create(topic, lasting_partitions=partitions)
            count = await self._wait_for(topic, 1)
        await self.require_lasting(topic)
        if count < partitions:
            await self.add_partitions(topic, partitions)
            await self._wait_for(topic, partitions)

    async def create(self, topic: str, lasting_partitions: int = 0, *, only_validate: bool = False) -> None:
        # Many clusters of three leave their default replication at one. Only the controller knows how many
        # brokers there are while one is down, so it is asked for the most first.
        replicas = [3, 2, _CLUSTER_DEFAULT] if lasting_partitions else [_CLUSTER_DEFAULT]
        settings = [NO_EXPIRY | SMALL_SEGMENTS, NO_EXPIRY] if lasting_partitions else [{}]

        async def attempt() -> None:
            refusal = None
            for count, own in ((count, own) for count in replicas for own in settings):
                wanted = (topic, lasting_partitions or _CLUSTER_DEFAULT, count, (), list(own.items()))
                code, message = await self._ask_controller(
                    CreateTopicsRequest([wanted], _OPERATION_MS, only_validate)
                )
                error = errors.for_code(code)
                if error in (errors.NoError, errors.TopicAlreadyExistsError):
                    return
                if error is errors.TopicAuthorizationFailedError or error.retriable:
                    raise error(topic)
                refusal = message or error.__name__
            raise StreamcellError(f"Kafka would not create the topic {topic}: {refusal}")

        await self.retrying(f"create the topic {topic}", attempt, "Create on it")

    async def add_partitions(self, topic: str, count: int, *, only_validate: bool = False) -> None:
        async def attempt() -> None:
            code, message = await self._ask_controller(
                CreatePartitionsRequest([(topic, (count, None))], _OPERATION_MS, only_validate)
            )
            # Another worker may have been first.
            if code != errors.InvalidPartitionsError.errno:
                raise_for(code, message)

        await self.retrying(f"add partitions to {topic}", attempt, "Alter on it")

    async def require_lasting(self, topic: str) -> None:
        settings = await self._told_settings(topic)
        if wrong := {name: value for name, value in NO_EXPIRY.items() if settings.get(name, value) != value}:
            found = ", ".join(f"{name}={settings[name]}" for name in wrong)
            fix = ",".join(f"{name}={value}" for name, value in wrong.items())
            raise StreamcellError(
                f"the topic {topic} has {found}, so state could be lost from it; run `kafka-configs.sh "
                f"{self._kafka.tool_options()} --alter --topic {topic} --add-config {fix}`"
            )
        if (hidden := [name for name in NO_EXPIRY if name not in settings]) and topic not in self._unverified:
            self._unverified.add(topic)
            log.warning(
                "Kafka does not tell %s of %s; make sure that it never expires", ", ".join(hidden), topic
            )

    async def settings(self, topic: str) -> dict[str, str]:
        return _ASSUMED | await self._told_settings(topic)

    async def _told_settings(self, topic: str) -> dict[str, str]:
        return await self.retrying(
            f"read the settings of {topic}",
            lambda: self.read_settings(ConfigResourceType.TOPIC, topic),
            "DescribeConfigs on it",
        )

    async def read_settings(self, kind: int, name: str, node: int | None = None) -> dict[str, str]:
        ((code, _, _, _, entries),) = (
            await self.send(DescribeConfigsRequest([(kind, name, None)]), node)
        ).resources
        raise_for(code, name)
        return {setting: value for setting, value, *_ in entries if value is not None}

    async def message_limit(self, topic: str) -> int:
        return int((await self.settings(topic))["max.message.bytes"])

    async def group_offsets(self, group: str) -> dict[TopicPartition, int]:
        async def attempt() -> dict[TopicPartition, int]:
            response = await self.send(OffsetFetchRequest(group, None), await self.coordinator(group))
            # A coordinator that is loading or has moved says so here, and lists nothing.
            raise_for(response.error_code, group)
            offsets = {}
            for topic, partitions in response.topics:
                for number, offset, _, code in partitions:
                    raise_for(code, topic)
                    offsets[TopicPartition(topic, number)] = offset
            return {partition: offset for partition, offset in offsets.items() if offset >= 0}

        return await self.retrying(f"read the offsets of group {group}", attempt, "Read on it")

    async def member_count(self, group: str) -> int:
        async def attempt() -> int:
            response = await self.send(DescribeGroupsRequest([group]), await self.coordinator(group))
            code, _, _, _, _, members, *_ = response.groups[0]
            raise_for(code, group)
            return len(members)

        return await self.retrying(f"describe the group {group}", attempt, "Read on it")

    async def end_offset(self, partition: TopicPartition, *, only_committed: bool) -> int:
        async def attempt() -> int:
            request = OffsetRequest(
                -1, int(only_committed), [(partition.topic, [(partition.partition, END)])]
            )
            ((_, ((_, code, _, offset),)),) = (await self._send_to_leader(request, partition)).topics
            raise_for(code, partition.topic)
            return int(offset)

        return await self.retrying(f"read the offsets of {partition.topic}", attempt)

    async def trim(self, before: Mapping[TopicPartition, int]) -> None:
        async def attempt(partition: TopicPartition, end: int) -> None:
            request = DeleteRecordsRequest([(partition.topic, [(partition.partition, end)])], _OPERATION_MS)
            ((_, ((_, _, code),)),) = (await self._send_to_leader(request, partition)).topics
            raise_for(code, partition.topic)

        for partition, end in before.items():
            await self.retrying(
                f"delete old records from {partition.topic}", partial(attempt, partition, end), "Delete on it"
            )

    async def coordinator(self, name: str, kind: int = CoordinationType.GROUP) -> int:
        node: int = await self.client.coordinator_lookup(kind, name)
        return node

    async def _describe(self, names: list[str]) -> dict[str, Topic]:
        found = {}
        for topic in (await self.send(DescribeTopics(names))).to_object()["topics"]:
            if topic["error_code"] != errors.UnknownTopicOrPartitionError.errno:
                raise_for(topic["error_code"], topic["topic"])
                halves = topic.get("id_high", 0), topic.get("id_low", 0)
                found[topic["topic"]] = Topic(
                    "".join(f"{half % 2**64:016x}" for half in halves) if any(halves) else "",
                    sorted(topic["partitions"], key=lambda partition: partition["partition"]),
                )
        return found

    async def _send_to_leader(self, request: Any, partition: TopicPartition) -> Any:
        found = (await self._describe([partition.topic])).get(partition.topic)
        if not found or len(found.partitions) <= partition.partition:
            raise errors.UnknownTopicOrPartitionError(partition.topic)
        if (leader := found.partitions[partition.partition]["leader"]) < 0:
            raise errors.LeaderNotAvailableError(partition.topic)
        return await self.send(request, leader)

    async def _ask_controller(self, request: Any) -> tuple[int, str | None]:
        controller = (await self.send(DescribeTopics([]))).controller_id
        ((_, code, message),) = (await self.send(request, controller)).topic_errors
        return code, message

    async def _wait_for(self, topic: str, partitions: int) -> int:
        async with trying_to(f"see the new partitions of {topic}"):
            while (count := await self.partition_count(topic)) < partitions:
                await asyncio.sleep(_RETRY_SECONDS)
        return count


@shared
@asynccontextmanager
async def open_admin(kafka: Kafka) -> AsyncIterator[Admin]:
    async with open_login(kafka) as login:
        client = Client(client_id="streamcell", request_timeout_ms=_REQUEST_MS)
        client.access = login.access
        async with started(login, client.bootstrap, client.close):
            yield Admin(client, login, kafka)
