"""Quix Streams on Avro: `python -m benchmarks.kafka_peers.quix_avro BROKER REGISTRY SOURCE NAME`."""

import sys
import tempfile

from quixstreams import Application
from quixstreams.models import SchemaRegistryClientConfig
from quixstreams.models.serializers.avro import AvroDeserializer, AvroSerializer

from benchmarks.kafka_peers.avro_schema import schema

broker, url, source, name = sys.argv[1:]
registry = SchemaRegistryClientConfig(url=url)


def add_sum(record):
    record["sum"] = record["x0"] + record["x1"]


with tempfile.TemporaryDirectory() as state_dir:
    app = Application(
        broker_address=broker,
        consumer_group=name,
        auto_offset_reset="earliest",
        processing_guarantee="exactly-once",
        producer_extra_config={"linger.ms": 50, "batch.size": 500_000},
        state_dir=state_dir,
        loglevel="WARNING",
    )
    samples = app.topic(source, value_deserializer=AvroDeserializer(schema_registry_client_config=registry))
    results = app.topic(
        name, value_serializer=AvroSerializer(schema("sum"), schema_registry_client_config=registry)
    )
    app.dataframe(samples).update(add_sum).to_topic(results)
    app.run()
