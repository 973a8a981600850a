import os
import uuid

import pytest
from hypothesis import settings

from streamcell.connectors.packed.loading import KERNELS
from tests.kafka.broker import Cluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def brokers():
    if address := os.environ.get("KAFKA_BOOTSTRAP"):
        yield address.split(",")
        return
    try:
        cluster = Cluster()
    except RuntimeError as error:
        pytest.fail(str(error), pytrace=False)
    with cluster:
        yield cluster.brokers


@pytest.fixture
def name():
    """A name that no other test's topics or groups have."""
    return f"t{uuid.uuid4().hex[:10]}"


@pytest.fixture
def kernels(monkeypatch):
    """Even a lone message goes through the kernels that otherwise wait for a backlog."""
    monkeypatch.setattr(KERNELS, "is_loaded", False)
    monkeypatch.setattr(KERNELS, "fewest", 1)
    KERNELS.load()
