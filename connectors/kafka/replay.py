"""Sends a flow's dead letters back to its input."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from aiokafka import TopicPartition

from streamcell.connectors.codecs import decode_either
from streamcell.connectors.kafka.admin import open_admin
from streamcell.connectors.kafka.clients import open_consumer, read_range
from streamcell.connectors.kafka.ledger import REPLAYED, enter, read_ledger
from streamcell.connectors.kafka.producer_queue import open_producer_queue
from streamcell.connectors.kafka.publish import Publisher
from streamcell.connectors.kafka.settings import FlowNames, Kafka, OnKafka
from streamcell.connectors.kafka.source import partition_of
from streamcell.connectors.kafka.topic_reader import offsets_of
from streamcell.stream.flow import FlowInput


async def replay_dead_letters(
    kafka: Kafka, names: FlowNames, feeds: Sequence[FlowInput], to: str | None
) -> Counter[str]:
    """Send each letter's original to its own partition, or a sample to the topic `to`, once. Gives the outcomes."""
    group = names.replay_group
    outcomes: Counter[str] = Counter()
    async with (
        open_admin(kafka) as admin,
        open_consumer(kafka) as consumer,
        open_producer_queue(kafka, group) as queue,
    ):
        sender = _Sender()
        for flow_input in feeds:
            if isinstance(flow_input.source, OnKafka):
                topic = to if to and flow_input.role == "samples" else flow_input.source.topic
                sender.routes[flow_input.source.topic] = flow_input, await Publisher.to(topic, admin, queue)
        present = await offsets_of(admin, consumer, names.dead_topic)
        await admin.ensure_lasting(names.ledger_topic, 1)
        dead_id = (await admin.describe([names.dead_topic]))[names.dead_topic].id
        known_id, ends = (await read_ledger(kafka, names)).get(REPLAYED, (None, []))
        done = await admin.group_offsets(group)
        if known_id == dead_id:
            done |= {TopicPartition(names.dead_topic, number): end for number, end in ends}

        async def commit() -> None:
            enter(queue, names, REPLAYED, (dead_id, [(place.partition, end) for place, end in done.items()]))
            await queue.seal(partial(queue.producer.send_offsets_to_transaction, dict(done), group))

        if done and known_id != dead_id:
            await commit()
        for partition, offsets in present.items():
            unread = range(max(offsets.start, done.get(partition, 0)), offsets.stop)
            async for messages in read_range(consumer, partition, unread):
                for message in messages:
                    outcomes[await sender.send_back(decode_either(message.value))] += 1
                if messages:
                    done[partition] = messages[-1].offset + 1
                    await commit()
    return outcomes


class _Sender:
    def __init__(self) -> None:
        self.routes: dict[str, tuple[FlowInput, Publisher]] = {}
        self._sent: set[str] = set()

    async def send_back(self, letter: object) -> str:
        if not isinstance(letter, dict) or letter.get("data") is None:
            return "left, having no original"
        if letter["was_learned"]:
            return "left, because the models have learned them already"
        if letter["_id"] in self._sent:
            return "left, being repeats"
        place = letter["_id"].rpartition(":")[0]
        if (topic := place.rpartition(":")[0]) not in self.routes:
            return "left, not being from one of the flow's topics"
        flow_input, publisher = self.routes[topic]
        partition = partition_of(place).partition if publisher.topic == topic else None
        # Without a time field, a record's time is its Kafka timestamp.
        timestamp = None if flow_input.time else letter["_time"]
        self._sent.add(letter["_id"])
        refused = await publisher.send([letter["key"]], [letter["data"]], partition, timestamp)
        return f"left, because {refused[0]}" if refused else f"sent to {publisher.topic}"
