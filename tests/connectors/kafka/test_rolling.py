"""Old and new configurations side by side."""

import pytest

from streamcell import Flow, Kafka, KafkaSink, KafkaSource, Pipeline, Step
from streamcell.state import models, positions
from tests.connectors.kafka.helpers import backend_of, run_until
from tests.kafka.clients import create_topic, eventually, produce, records, running
from tests.stream.rig import count, step
from tests.stream.trace import Trace, by_x, samples, traces


@pytest.fixture
def revision(brokers, name):
    def make(is_new, **flow):
        steps = [Step(Trace(), KafkaSink(topic=f"{name}-out"))]
        steps += [Step(step(count), KafkaSink(topic=f"{name}-added"))] * is_new
        flows = [Flow("f", KafkaSource(topic=f"{name}-in"), steps, key="unit", **flow)]
        return Pipeline(name=name, flows=flows, kafka=Kafka(brokers=brokers, session_seconds=3))

    return make


async def test_a_rolling_update_that_adds_a_step_kills_no_worker_and_loses_nothing(brokers, name, revision):
    await create_topic(brokers, f"{name}-in", 6)
    inputs, sent = samples(600, keys=30), 0
    old, other_old, new, other_new = workers = [revision(is_new) for is_new in (False, False, True, True)]

    async def go_on(*shares):
        nonlocal sent
        await eventually(lambda: tuple(len(each.flows[0].meter.tasks) for each in workers) == shares)
        await produce(brokers, f"{name}-in", inputs[sent : sent + 100], key="unit")
        sent += 100
        await records(brokers, f"{name}-out", sent)

    async with running(old) as stop_old, running(other_old) as stop_other_old:
        await go_on(3, 3, 0, 0)
        async with running(new):
            await go_on(2, 2, 2, 0)
            stop_old.set()
            await go_on(0, 3, 3, 0)
            async with running(other_new) as stop_other_new:
                await go_on(0, 2, 2, 2)
                stop_other_new.set()
                await go_on(0, 2, 4, 0)
            stop_other_old.set()
            await go_on(0, 0, 6, 0)
    assert by_x(await records(brokers, f"{name}-out")) == traces(inputs, "unit")
    added = await records(brokers, f"{name}-added")
    for unit in range(30):
        own = [record for record in added if record["unit"] == unit]
        assert [record["n"] for record in own] == list(range(1, len(own) + 1))
        assert [record["x"] for record in own] == list(range(unit, 600, 30))[-len(own) :]


async def test_a_step_outlasts_a_rollback_and_the_state_commands(brokers, name, revision):
    await create_topic(brokers, f"{name}-in", 2)
    inputs = samples(30, keys=10)
    for end, is_new in ((10, True), (20, False)):
        await produce(brokers, f"{name}-in", inputs[end - 10 : end], key="unit")
        await run_until(revision(is_new), brokers, name, end)
    assert await positions.repartition(backend_of(revision(False, one_task=True)), "murmur2") == 1
    assert await models.reset_models(backend_of(revision(False, one_task=True)), None, "0") == 2
    await produce(brokers, f"{name}-in", inputs[20:], key="unit")
    await run_until(revision(True, one_task=True), brokers, name, 30)
    counts = {record["x"]: record["n"] for record in await records(brokers, f"{name}-added")}
    assert [counts[x] for x in range(20, 30)] == [1] + [2] * 9
