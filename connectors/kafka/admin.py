"""Topics and groups."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from aiokafka import TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.protocol.metadata import MetadataRequest

from streamcell.connectors.kafka.clients import started, trying_to
from streamcell.connectors.kafka.settings import Kafka
from streamcell.stream.errors import StreamcellError

# We trim these topics ourselves. Compaction would drop parts of the log, and can leave batches that aiokafka
# cannot read.
NO_EXPIRY = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_SEGMENT_BYTES = 64 * 2**20
_CLUSTER_DEFAULT = -1
_RETRY_SECONDS = 0.05


class Admin:
    def __init__(self, client: AIOKafkaAdminClient) -> None:
        self._client = client

    async def partition_count(self, topic: str) -> int:
        """0 if there is no such topic. Unlike aiokafka's own look-ups, this never makes the broker create it."""
        async with trying_to(f"describe the topic {topic}"):
            while True:
                response = await self._client._send_request(
                    MetadataRequest([topic], allow_auto_topic_creation=False)
                )
                (found,) = response.to_object()["topics"]
                error = errors.for_code(found["error_code"])
                if error is errors.UnknownTopicOrPartitionError:
                    return 0
                if error is errors.NoError:
                    return len(found["partitions"])
                if not error.retriable:
                    raise error(topic)
                await asyncio.sleep(_RETRY_SECONDS)

    async def ensure(self, topic: str) -> int:
        """Create the topic with the cluster's defaults if it is missing. Returns its partition count."""
        return await self.partition_count(topic) or await self._create(
            topic, _CLUSTER_DEFAULT, _CLUSTER_DEFAULT, {}
        )

    async def ensure_lasting(self, topic: str, partitions: int) -> None:
        """A topic for state, from which nothing expires."""
        count = await self.partition_count(topic)
        if not count:
            async with trying_to("describe the cluster"):
                brokers = len((await self._client._send_request(MetadataRequest([]))).brokers)
            # Many clusters of three leave their default replication at one.
            replicas = 3 if brokers >= 3 else _CLUSTER_DEFAULT
            count = await self._create(
                topic, partitions, replicas, NO_EXPIRY | {"segment.bytes": str(_SEGMENT_BYTES)}
            )
        await self.require_lasting(topic)
        if count < partitions:
            async with trying_to(f"add partitions to {topic}"):
                # Another worker may have been first.
                with suppress(errors.InvalidPartitionsError):
                    await self._client.create_partitions({topic: NewPartitions(partitions)})
                while await self.partition_count(topic) < partitions:
                    await asyncio.sleep(_RETRY_SECONDS)

    async def require_lasting(self, topic: str) -> None:
        settings = await self.settings(topic)
        if wrong := {name: value for name, value in NO_EXPIRY.items() if settings[name] != value}:
            found = ", ".join(f"{name}={settings[name]}" for name in wrong)
            fix = ",".join(f"{name}={value}" for name, value in wrong.items())
            raise StreamcellError(
                f"the topic {topic} has {found}, so a model could be lost from it; run "
                f"`kafka-configs.sh --alter --topic {topic} --add-config {fix}`"
            )

    async def settings(self, topic: str) -> dict[str, str]:
        async with trying_to(f"read the settings of {topic}"):
            while True:
                (response,) = await self._client.describe_configs(
                    [ConfigResource(ConfigResourceType.TOPIC, topic)]
                )
                ((code, _, _, _, entries),) = response.resources
                if not code:
                    return {entry[0]: entry[1] for entry in entries}
                if not (error := errors.for_code(code)).retriable:
                    raise error(topic)
                await asyncio.sleep(_RETRY_SECONDS)

    async def message_limit(self, topic: str) -> int:
        return int((await self.settings(topic))["max.message.bytes"])

    async def group_offsets(self, group: str) -> dict[TopicPartition, int]:
        async with trying_to(f"read the offsets of group {group}"):
            offsets = await self._client.list_consumer_group_offsets(group, await self._coordinator(group))
        return {partition: stored.offset for partition, stored in offsets.items() if stored.offset >= 0}

    async def member_count(self, group: str) -> int:
        async with trying_to(f"describe the group {group}"):
            (response,) = await self._client.describe_consumer_groups([group], await self._coordinator(group))
            code, _, _, _, _, members, *_ = response.groups[0]
            if code:
                raise errors.for_code(code)(group)
        return len(members)

    async def trim(self, before: Mapping[TopicPartition, int]) -> None:
        async with trying_to(f"delete old records from {next(iter(before)).topic}"):
            await self._client.delete_records(
                {partition: RecordsToDelete(end) for partition, end in before.items()}
            )

    async def _coordinator(self, group: str) -> int:
        while True:
            try:
                node: int = await self._client.find_coordinator(group)
                return node
            except errors.GroupCoordinatorNotAvailableError:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _create(self, topic: str, partitions: int, replicas: int, settings: dict[str, str]) -> int:
        request = NewTopic(topic, 1, 1, topic_configs=settings)
        # Its constructor refuses the value that asks for the cluster's default.
        request.num_partitions, request.replication_factor = partitions, replicas
        async with trying_to(f"create the topic {topic}"):
            ((_, code, message),) = (await self._client.create_topics([request])).topic_errors
            error = errors.for_code(code)
            if error is errors.TopicAuthorizationFailedError or error.retriable:
                raise error(topic)
            if error not in (errors.NoError, errors.TopicAlreadyExistsError):
                raise StreamcellError(f"Kafka would not create the topic {topic}: {message}")
            while not (count := await self.partition_count(topic)):
                await asyncio.sleep(_RETRY_SECONDS)
        return count


@asynccontextmanager
async def open_admin(kafka: Kafka) -> AsyncIterator[Admin]:
    client = AIOKafkaAdminClient(**kafka.connection())
    async with started(kafka, client.start, client.close):
        yield Admin(client)
