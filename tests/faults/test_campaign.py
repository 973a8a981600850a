import pytest

from tests.faults.campaign import Campaign, draw_faults
from tests.faults.verdict import Violation
from tests.kafka.broker import Cluster


@pytest.mark.timeout(480)
async def test_every_kind_of_fault_once(name, tmp_path):
    with Cluster(3) as cluster:
        await Campaign(cluster.brokers, name, tmp_path, seed=1, cluster=cluster).run(draw_faults(0, seed=1))


async def test_the_campaign_fails_without_fencing(brokers, name, tmp_path):
    with pytest.raises(Violation, match=r"exactly one|ended by itself"):
        await Campaign(brokers, name, tmp_path, seed=1, fencing=False).run(["pause"] * 2)
