import pytest

from streamcell.connectors.kafka.settings import Kafka
from streamcell.connectors.kafka.sink import KafkaSink
from streamcell.connectors.kafka.source import KafkaSource
from streamcell.pipeline import Pipeline
from streamcell.stream.flow import Flow, Step
from tests.stream.trace import Trace


@pytest.fixture
def worker(brokers, name):
    """Makes one worker's pipeline, from the topic `<name>-in` to `<name>-out`."""

    def make(operator=None, delivery="exactly-once", source=None, sink=None, **flow):
        source = KafkaSource(**{"topic": f"{name}-in"} | (source or {}))
        step = Step(operator or Trace(), KafkaSink(topic=f"{name}-out", **sink or {}))
        kafka = Kafka(brokers=brokers, delivery=delivery, session_seconds=3)
        return Pipeline(name=name, flows=[Flow("f", source, [step], **flow)], kafka=kafka)

    return make
