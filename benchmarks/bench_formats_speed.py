"""An Avro flow beside Quix Streams with its Avro serializers: exactly once, one partition, one field added."""

import asyncio
import json
import tempfile
from pathlib import Path

from benchmarks.bench_kafka_speed import Rate, rate
from benchmarks.harness import print_table
from benchmarks.kafka_peers.avro_schema import schema
from benchmarks.kafka_rig import new_name, one_broker, stream
from streamcell import Avro, Kafka, KafkaSink, SchemaRegistry
from streamcell.connectors.kafka.publish import publish
from tests.connectors.formats.registry import StandInRegistry

RECORDS = 200_000


async def measure(broker: str, registry: str, folder: Path) -> None:
    for file, added in (("in.avsc", ()), ("out.avsc", ("sum",))):
        (folder / file).write_text(json.dumps(schema(*added)))
    sink = KafkaSink(topic=new_name())
    sink.kafka = Kafka(brokers=[broker], schema_registry=SchemaRegistry(url=registry))
    async with (
        Avro(schema=folder / "in.avsc").open(sink) as codec,
        publish(sink.kafka, sink.topic) as publisher,
    ):
        for records in stream(RECORDS):
            await publisher.send([None] * len(records), await codec.encode(records))

    async def ours(form: str) -> Rate:
        name = new_name()
        (folder / "bench.toml").write_text(f"""
            name = "{name}"
            kafka = {{ brokers = ["{broker}"], schema_registry = {{ url = "{registry}" }} }}
            http = {{ port = 0 }}
            logging = {{ level = "warning" }}
            [flows.f]
            source = {{ type = "kafka", topic = "{sink.topic}", format = "avro" }}
            [[flows.f.steps]]
            type = "compute"
            fields = {{ sum = "x0 + x1" }}
            sink = {{ type = "kafka", topic = "{name}", format = {form} }}
        """)
        return await rate(broker, name, RECORDS, "streamcell", "run", folder / "bench.toml")

    name = new_name()
    quix = await rate(
        broker, name, RECORDS, "benchmarks.kafka_peers.quix_avro", broker, registry, sink.topic, name
    )
    forms = {"the same schema": '{ type = "avro", schema = "out.avsc" }', "its own schema": '"avro"'}
    rates = {what: (await ours(form)).per_cpu_second for what, form in forms.items()}
    print_table(
        "Avro in and out, in records per CPU-second",
        ["streamcell writes", "streamcell", "Quix Streams", "Ratio"],
        [(what, own, quix.per_cpu_second, own / quix.per_cpu_second) for what, own in rates.items()],
    )


def run(data: Path) -> None:
    with one_broker() as broker, StandInRegistry() as registry, tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(broker, registry.url, Path(folder)))
