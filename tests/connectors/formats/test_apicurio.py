"""Against a real registry: Apicurio's, through its Confluent API, from Maven Central."""

import subprocess
import tarfile
import time
import urllib.request
from contextlib import suppress
from types import SimpleNamespace

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from streamcell import Avro, JsonSchema, Protobuf, SchemaRegistry
from tests.kafka.broker import QUICK_START, free_ports

pytestmark = pytest.mark.slow
ARTIFACT = "io.apicurio:apicurio-registry-app:2.3.1.Final:tar.gz:all"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("apicurio"), free_ports(1)
    fetch = ["mvn", "-q", "-B", "dependency:copy", f"-Dartifact={ARTIFACT}", f"-DoutputDirectory={folder}"]
    subprocess.run(fetch, check=True, cwd=folder)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    options = ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}", "-Dquarkus.log.level=WARN"]
    with subprocess.Popen(
        ["java", *QUICK_START, *options, "-jar", next(folder.glob("*.jar"))], cwd=folder
    ) as server:
        try:
            address = f"http://127.0.0.1:{port}/apis/ccompat/v6"
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"{address}/subjects"):
                    break
                time.sleep(0.5)
            assert server.poll() is None
            yield address
        finally:
            server.kill()


def opened(codec, url, topic):
    return codec.open(
        SimpleNamespace(topic=topic, kafka=SimpleNamespace(schema_registry=SchemaRegistry(url=url)))
    )


@pytest.mark.parametrize("kind", [Avro, JsonSchema])
async def test_it_takes_a_growing_schema_as_backward_compatible(url, kind, name):
    with SchemaRegistryClient({"url": url}) as client:
        client.set_compatibility(level="BACKWARD")
        records = [{"_time": 5, "v": None}, {"_time": 6, "v": 1.5, "v_reason": "why", "at": {"x": [1.5]}}]
        messages = []
        for record in [*records, records[1]]:
            async with opened(kind(), url, name) as codec:
                messages += await codec.encode([record])
        assert len(client.get_versions(f"{name}-value")) == 2
        async with opened(kind(), url, name) as codec:
            assert await codec.decode(messages[:2], None) == records
        if kind is Avro:
            assert (
                AvroDeserializer(client)(messages[1], SerializationContext(name, MessageField.VALUE))
                == records[1]
            )


async def test_a_protobuf_schema_that_it_holds_as_text(url, name, tmp_path):
    (file := tmp_path / "result.proto").write_text('syntax = "proto3"; message Result { double v = 1; }')
    for schema in (file, "latest"):
        async with opened(Protobuf(schema=schema), url, name) as codec:
            assert await codec.decode(await codec.encode([{"v": 1.5}]), None) == [{"v": 1.5}]


async def test_confluents_messages_are_read_and_an_unknown_id_is_no_outage(url, name):
    schema = '{"type": "record", "name": "Sample", "fields": [{"name": "temp", "type": "double"}]}'
    with SchemaRegistryClient({"url": url}) as client:
        message = AvroSerializer(client, schema)(
            {"temp": 1.5}, SerializationContext(name, MessageField.VALUE)
        )
    async with opened(Avro(), url, name) as codec:
        record, error = await codec.decode([message, b"\0\0\1\0\0x"], None)
    assert record == {"temp": 1.5}
    assert "does not give schema 65536" in str(error)
