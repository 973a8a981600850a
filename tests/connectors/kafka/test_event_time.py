"""Event time from topic to topic."""

import time

from streamcell import Flow, FlowInput, Kafka, KafkaSink, KafkaSource, Pipeline, Step
from tests.kafka.clients import create_topic, messages, produce, records, running
from tests.stream.rig import step
from tests.stream.trace import Trace, traces

DAY = 86_400_000


async def test_a_history_and_its_labels_merge_by_their_own_times(brokers, name):
    start = 1_700_000_000_000
    samples = [{"t": start + 10 * row, "x": row} for row in range(3000)]
    labels = [{"taken": start + 5 + 700 * row, "x": row} for row in range(40)]
    await produce(brokers, f"{name}-in", samples)
    await produce(brokers, f"{name}-lab", labels)
    feed = FlowInput(KafkaSource(topic=f"{name}-lab"), time="taken")
    flow = Flow(
        "f", KafkaSource(topic=f"{name}-in"), [Step(Trace(), KafkaSink(topic=name))], time="t", labels=feed
    )
    async with running(Pipeline(name=name, flows=[flow], kafka=Kafka(brokers=brokers))):
        found = await records(brokers, name, 3000)
    merged = sorted(samples + labels, key=lambda record: record.get("t") or record["taken"])
    assert [r["trace"] for r in found] == [t for t, r in zip(traces(merged), merged, strict=True) if "t" in r]


async def test_time_survives_a_chain_of_flows_and_is_stamped_where_the_topic_would_keep_it(brokers, name):
    now = int(time.time() * 1000)
    times = [now - DAY, now - 400 * DAY, now + 400 * DAY]
    await produce(brokers, f"{name}-0", [{"t": each} for each in times])
    await create_topic(brokers, f"{name}-3", settings={"retention.ms": "-1"})
    flows = [
        Flow(
            f"f{number}",
            KafkaSource(topic=f"{name}-{number}"),
            [Step(step(lambda batch, state: batch), KafkaSink(topic=f"{name}-{number + 1}"))],
            time=setting,
        )
        for number, setting in enumerate(("t", None, "_time"))
    ]
    async with running(Pipeline(name=name, flows=flows, kafka=Kafka(brokers=brokers))):
        assert [record["_time"] for record in await records(brokers, f"{name}-3", 3)] == times
    for topic, stamped in ((f"{name}-1", 1), (f"{name}-3", 2)):
        stamps = [message.timestamp for message in await messages(brokers, topic, 3)]
        assert stamps[:stamped] == times[:stamped]
        assert all(now <= stamp < now + DAY for stamp in stamps[stamped:])
