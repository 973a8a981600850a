import pytest

from tests.faults.campaign import Campaign, draw_faults, three_brokers
from tests.faults.verdict import Violation

pytestmark = pytest.mark.slow

# Each of these starts several workers.
LONG = ("rolling_edit", "abandoned_edit", "recreated_source", "recreated_state")


@pytest.mark.timeout(480)
@pytest.mark.parametrize("are_long", [False, True])
async def test_every_kind_of_fault_once(name, tmp_path, are_long):
    faults = [fault for fault in draw_faults(0, seed=1) if (fault in LONG) == are_long]
    with three_brokers() as cluster:
        await Campaign(cluster.brokers, name, tmp_path, seed=1, cluster=cluster).run(faults)


async def test_the_campaign_fails_without_fencing(brokers, name, tmp_path):
    with pytest.raises(Violation, match=r"exactly one|ended by itself"):
        await Campaign(brokers, name, tmp_path, seed=1, fencing=False).run(["pause"] * 2)
