"""Whether a flow may go on from what it has stored on Kafka."""

from collections.abc import Iterable
from functools import partial

from aiokafka import AIOKafkaConsumer, TopicPartition

from streamcell.connectors.kafka.admin import Admin
from streamcell.connectors.kafka.clients import despite_trims, open_consumer
from streamcell.connectors.kafka.ledger import STATE_TOPIC_ID, read_ledger
from streamcell.connectors.kafka.open_transactions import require_all_visible
from streamcell.connectors.kafka.settings import FlowNames, Kafka, OnKafka
from streamcell.connectors.kafka.state_log import StateLog
from streamcell.connectors.kafka.topic_watch import is_replaced, replaced_inputs
from streamcell.stream.checkpoint import Checkpoint
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow
from streamcell.stream.recovery import input_is_lost, state_is_lost


def state_is_gone(flow: Flow, names: FlowNames, cause: str = "") -> StreamcellError:
    return state_is_lost(flow, f"it has run before, but its state is not in {names.state_topic}{cause}")


async def last_checkpoints(flow: Flow, kafka: Kafka, names: FlowNames, admin: Admin) -> dict[int, Checkpoint]:
    """By task. Refuses a state topic that has lost some, or could."""
    # These first: they are written after the state topic is made, or together with the state in it.
    known_id = (await read_ledger(kafka, names)).get(STATE_TOPIC_ID)
    offsets = await admin.group_offsets(names.group)
    topic = (await admin.describe([names.state_topic])).get(names.state_topic)
    found = {}
    async with open_consumer(kafka) as consumer:
        for number in range(len(topic.partitions) if topic else 0):
            partition = TopicPartition(names.state_topic, number)
            if last := await despite_trims(partial(_last_checkpoint, kafka, consumer, partition)):
                found[number] = last
    tasks = found[min(found)].identity["tasks"] if found else 1
    # A whole copy of the topic, as after a move to another cluster, is as good as the original.
    if is_replaced(known_id, topic) and not found.keys() >= set(range(tasks)):
        raise state_is_gone(flow, names, ", which was deleted")
    if topic:
        await admin.require_lasting(names.state_topic)
    if any(
        (read.partition if tasks > 1 else 0) not in found for read in offsets if read.topic in inputs_of(flow)
    ):
        raise state_is_gone(flow, names)
    return found


async def _last_checkpoint(
    kafka: Kafka, consumer: AIOKafkaConsumer, partition: TopicPartition
) -> Checkpoint | None:
    await require_all_visible(kafka, partition, is_fenced=False)
    last = await StateLog(partition, 0).last_checkpoint(consumer)
    return last[0] if last else None


def inputs_of(flow: Flow) -> list[str]:
    return [each.source.topic for each in flow.feeds if isinstance(each.source, OnKafka)]


async def require_same_inputs(flow: Flow, admin: Admin, checkpoints: Iterable[Checkpoint]) -> None:
    inputs = inputs_of(flow)
    present = await admin.describe(inputs)
    for checkpoint in checkpoints:
        for topic in replaced_inputs(checkpoint, inputs, present):
            again = " and made again" * (topic in present)
            raise input_is_lost(flow, f"the topic {topic} was deleted{again} after the flow had read from it")
