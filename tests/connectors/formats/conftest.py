import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient

from tests.connectors.formats.registry import StandInRegistry


@pytest.fixture
def registry():
    with StandInRegistry() as running:
        yield running


@pytest.fixture
def client(registry):
    """Confluent's own."""
    with SchemaRegistryClient({"url": registry.url}) as opened:
        yield opened
