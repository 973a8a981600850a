import random
from copy import deepcopy

import pytest

from streamcell.connectors.kafka.assignment import Share, deal
from tests.kafka.clients import create_topic, eventually, produce, records, running
from tests.stream.trace import by_x, samples, traces


class Group:
    """Workers, and the rebalances of their flows' groups."""

    def __init__(self, flows, at_once=True):
        self.flows, self.workers, self.joined = flows, {}, 0
        self.at_once, self.random = at_once, random.Random(1)

    def join(self, revision="old"):
        self.joined += 1
        shares = {
            flow: Share(tasks=tasks, revision=revision, born=self.joined)
            for flow, tasks in self.flows.items()
        }
        self.workers[f"w{self.joined}"] = shares
        return self.rebalance()

    def leave(self, worker):
        del self.workers[worker]
        return self.rebalance()

    def rebalance(self):
        """Gives the number of tasks that moved."""
        before, told = self.owners(), deepcopy(self.workers)
        for flow in self.random.sample(list(self.flows), len(self.flows)):
            for worker, share in deal(flow, told if self.at_once else self.workers).items():
                self.workers[worker][flow] = share
        after = self.owners()
        assert sum(self.loads()) == len(after) == sum(self.flows.values())
        return sum(before.get(task) != owner for task, owner in after.items())

    def owners(self):
        return {
            (flow, task): worker
            for worker, shares in self.workers.items()
            for flow, share in shares.items()
            for task in share.held
        }

    def loads(self):
        return [sum(len(share.held) for share in shares.values()) for shares in self.workers.values()]


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize(
    "flows",
    [
        {"f": 48},
        {"f": 7},
        dict.fromkeys("abcdefghijklmnopqrst", 1),
        dict.fromkeys("abcdef", 2),
        {"a": 12, "b": 1, "c": 5},
    ],
)
def test_a_worker_that_joins_or_leaves_moves_about_its_share(flows, at_once):
    group, tasks = Group(flows, at_once), sum(flows.values())
    for count in range(1, 10):
        assert group.join() <= tasks // count + 1
        assert max(group.loads()) - min(group.loads()) <= 1
    assert group.rebalance() == 0
    while len(group.workers) > 1:
        place = group.random.randrange(len(group.workers))
        share = group.loads()[place]
        assert group.leave(list(group.workers)[place]) <= share + 1
        assert max(group.loads()) - min(group.loads()) <= 1 + (not at_once)


def test_a_worker_that_was_paused_does_not_take_its_tasks_for_its_own():
    group = Group({"f": 12})
    for _ in range(3):
        group.join()
    paused = group.workers["w1"]
    group.leave("w1")
    before = group.owners()
    group.workers["w1"] = paused
    group.rebalance()
    assert group.loads() == [4, 4, 4]
    assert all(owner in ("w1", before[task]) for task, owner in group.owners().items())


def test_a_task_goes_back_to_an_older_configuration_only_when_no_newer_is_left():
    group = Group({"f": 12})
    for revision in ("old", "old", "new", "new"):
        group.join(revision)
    upgraded = {task for task, owner in group.owners().items() if owner in ("w3", "w4")}
    group.leave("w3")
    group.join("old")
    assert len(upgraded) == 6
    assert {group.owners()[task] for task in upgraded} == {"w4"}
    group.leave("w4")
    assert group.loads() == [4, 4, 4]


async def test_on_the_broker_a_third_worker_takes_only_its_share(brokers, name, worker):
    await create_topic(brokers, f"{name}-in", 6)
    workers, inputs = [worker(key="unit") for _ in range(3)], samples(120, keys=30)

    def held():
        return [{task.context.number for task in each.flows[0].meter.tasks} for each in workers]

    async with running(workers[0]), running(workers[1]):
        await eventually(lambda: list(map(len, held())) == [3, 3, 0])
        before = held()
        await produce(brokers, f"{name}-in", inputs[:60], key="unit")
        async with running(workers[2]):
            await eventually(lambda: list(map(len, held())) == [2, 2, 2])
            assert held()[0] < before[0]
            assert held()[1] < before[1]
            await produce(brokers, f"{name}-in", inputs[60:], key="unit")
            assert by_x(await records(brokers, f"{name}-out", 120)) == traces(inputs, "unit")
