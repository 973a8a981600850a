"""Avro, Protobuf and JSON Schema, against Confluent's own serializers and deserializers."""

import asyncio
import base64
import json
import ssl
from datetime import UTC, date, datetime
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import numpy as np
import pytest
import trustme
from confluent_kafka.schema_registry import Schema, SchemaReference, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.confluent.types import decimal_pb2
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, json_format, text_format, timestamp_pb2, wrappers_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given
from hypothesis import strategies as st

from streamcell import TLS, Avro, InputError, JsonSchema, Protobuf, SchemaRegistry, StreamcellError
from streamcell.connectors.formats import avro, descriptors, json_schema, protobuf, shapes, wire_reader
from streamcell.connectors.formats import registry as registry_module
from streamcell.connectors.formats.avro_columns import column_writer
from streamcell.stream.codec import Message
from tests.connectors.formats.registry import StandInRegistry

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)
IN_HEADER = {"schema.id.serializer": header_schema_id_serializer}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(registry_module, "FIRST_PAUSE", 0.005)
    monkeypatch.setattr(wire_reader, "SECONDS_TO_APPEAR", 0.05)


def opened(codec, registry, **settings):
    kafka = SimpleNamespace(schema_registry=SchemaRegistry(**{"url": registry.url} | settings))
    return codec.open(SimpleNamespace(topic="t", kafka=kafka))


def context(headers=None):
    return SerializationContext("t", MessageField.VALUE, [] if headers is None else headers)


def sent(serializer, value):
    own = context()
    return Message(serializer(value, own), own.headers)


async def decoded(codec, registry, *messages, **settings):
    messages = [own if isinstance(own, Message) else Message(own, ()) for own in messages]
    async with opened(codec, registry, **settings) as session:
        return await session.decode(*zip(*messages, strict=True))


async def encoded(codec, registry, *batches):
    async with opened(codec, registry) as session:
        return [message for batch in batches for message in await session.encode(batch)]


def record_schema(name="Sample", **fields):
    fields = [
        {"name": name} | (kind if "default" in kind else {"type": kind}) for name, kind in fields.items()
    ]
    return json.dumps({"type": "record", "name": name, "namespace": "plant", "fields": fields})


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


@pytest.mark.parametrize("conf", [{}, IN_HEADER])
async def test_avro_with_references_and_logical_types(registry, client, conf):
    price = logical("bytes", "decimal", precision=9, scale=2)
    client.register_schema("place", Schema(record_schema("Place", area="string", price=price), "AVRO"))
    text = record_schema(
        at=logical("long", "timestamp-micros"),
        local=logical("long", "local-timestamp-millis"),
        day=logical("int", "date"),
        lot=logical("string", "uuid"),
        temp=["null", "double"],
        mode={"type": "enum", "name": "Mode", "symbols": ["AUTO", "HAND"]},
        place="plant.Place",
    )
    serializer = AvroSerializer(
        client, Schema(text, "AVRO", [SchemaReference("plant.Place", "place", 1)]), conf=conf
    )
    given = {"at": NOON, "local": NOON.replace(tzinfo=None), "day": date(2024, 3, 1), "lot": UUID(int=1)}
    given |= {"temp": None, "mode": "HAND", "place": {"area": "north", "price": Decimal("1.25")}}
    expected = {"local": "2024-03-01T12:00:00", "day": "2024-03-01", "lot": str(UUID(int=1))}
    expected |= {"place": {"area": "north", "price": 1.25}}
    assert await decoded(Avro(), registry, sent(serializer, given)) == [given | expected]


async def test_a_dead_letter_can_be_read_again_without_its_header(registry, client):
    value, headers = sent(AvroSerializer(client, record_schema(temp="double"), conf=IN_HEADER), {"temp": 1.5})
    async with opened(Avro(), registry) as codec:
        assert await codec.decode(codec.self_contained([value], [headers]), None) == [{"temp": 1.5}]


async def test_each_message_is_read_with_its_own_version(registry, client):
    old = sent(AvroSerializer(client, record_schema(temp="float")), {"temp": 1.5})
    schema = record_schema(temp="double", flow={"type": "double", "default": 4.0})
    new = sent(AvroSerializer(client, schema), {"temp": 2.5, "flow": 3.0})
    registry.requests.clear()
    assert await decoded(Avro(), registry, old, new, old) == [
        {"temp": 1.5},
        {"temp": 2.5, "flow": 3},
        {"temp": 1.5},
    ]
    assert len(registry.requests) == 2
    assert await decoded(Avro(schema="latest"), registry, old) == [{"temp": 1.5, "flow": 4}]


async def test_a_bad_message_spoils_only_itself(registry, client):
    good = sent(
        AvroSerializer(client, record_schema(temp="double", note="string")), {"temp": 1.5, "note": "ok"}
    ).value
    other = JSONSerializer('{"title": "X"}', client)({"a": 1}, SerializationContext("j", MessageField.VALUE))
    bad = {
        good[:-1]: "cut short",
        good + b"x": "more bytes follow",
        b"\0\0\0\0\x63x": "does not give schema 99",
        b"\0\0": "no schema id",
        None: "no value",
        b'{"temp": 1.5}': 'format = "json"',
        other: 'format = "json-schema"',
    }
    *errors, record = await decoded(Avro(), registry, *bad, good)
    assert record == {"temp": 1.5, "note": "ok"}
    for error, reason in zip(errors, bad.values(), strict=True):
        assert isinstance(error, InputError)
        assert reason in str(error)


PLACE = 'name: "place.proto" package: "plant" syntax: "proto3" message_type { name: "Place" %s }'
SAMPLE = """name: "sample.proto" package: "plant" syntax: "proto3"
dependency: ["place.proto", "google/protobuf/timestamp.proto", "google/protobuf/wrappers.proto", "%s"]
enum_type { name: "Mode" value { name: "AUTO" number: 0 } value { name: "HAND" number: 1 } }
message_type { name: "Result" %s }
message_type { name: "Outer" nested_type { name: "Sample" %s
  nested_type { name: "TagsEntry" options { map_entry: true } %s } } }"""


def proto_fields(**kinds):
    def one(number, name, kind):
        label = "LABEL_REPEATED" if kind.endswith("*") else "LABEL_OPTIONAL"
        kind = f'type_name: "{kind.rstrip("*")}"' if "." in kind else f"type: TYPE_{kind.rstrip('*').upper()}"
        return f'field {{ name: "{name}" number: {number} label: {label} {kind} }}'

    return " ".join(one(number, *item) for number, item in enumerate(kinds.items(), 1))


@pytest.fixture(scope="module")
def proto():
    pool = descriptor_pool.DescriptorPool()
    for module in (timestamp_pb2, wrappers_pb2, decimal_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    times, maybe = ".google.protobuf.Timestamp", ".google.protobuf.DoubleValue"
    sample = proto_fields(
        temp="double",
        count="int64",
        mode=".plant.Mode",
        at=times,
        lab=maybe,
        place=".plant.Place",
        price=".confluent.type.Decimal",
        levels="double*",
        tags=".plant.Outer.Sample.TagsEntry*",
    )
    result = proto_fields(v="double", count="int32", at=times, lab=maybe)
    texts = [
        PLACE % proto_fields(area="string"),
        SAMPLE % (decimal_pb2.DESCRIPTOR.name, result, sample, proto_fields(key="string", value="double")),
    ]
    for text in texts:
        pool.AddSerializedFile(text_format.Parse(text, FileDescriptorProto()).SerializeToString())
    return lambda name: GetMessageClass(pool.FindMessageTypeByName(f"plant.{name}"))


@pytest.mark.parametrize("conf", [{}, IN_HEADER])
async def test_protobuf_with_imports_and_a_nested_type(registry, client, proto, conf):
    sample = proto("Outer.Sample")
    given = {
        "count": 2**60,
        "mode": "HAND",
        "at": NOON,
        "place": {"area": "north"},
        "levels": [1.5],
        "tags": {"a": 2},
    }
    message = sample(**given, price={"value": (-125).to_bytes(2, signed=True), "scale": 2})
    serializer = ProtobufSerializer(sample, client, conf)
    full, empty = await decoded(Protobuf(), registry, sent(serializer, message), sent(serializer, sample()))
    # Protobuf does not send a zero, and it is a measurement all the same.
    assert full == given | {"temp": 0.0, "lab": None, "price": -1.25}
    assert (empty["mode"], empty["at"]) == ("AUTO", None)


async def test_protobuf_as_text_is_compiled(registry, tmp_path):
    (file := tmp_path / "result.proto").write_text(
        """syntax = "proto3";
        import "confluent/meta.proto"; import "google/protobuf/timestamp.proto";
        // import "gone.proto";
        message Result { optional double v = 1 [(confluent.field_meta) = { doc: "%" }];
            google.protobuf.Timestamp at = 2; }"""
    )
    (message,) = await encoded(Protobuf(schema=file), registry, [{"v": None, "at": NOON}])
    assert await decoded(Protobuf(), registry, message) == [{"v": None, "at": NOON}]
    file.write_text('syntax = "proto3"; message Result { real v = 1; }')
    with pytest.raises(StreamcellError, match='cannot be used: 1:37: "real" is not defined'):
        await encoded(Protobuf(schema=file), registry, [{"v": 1}])


@pytest.mark.parametrize("conf", [{}, IN_HEADER])
async def test_json_schema(registry, client, conf):
    serializer = JSONSerializer('{"title": "Sample", "type": "object"}', client, conf=conf)
    assert await decoded(JsonSchema(), registry, sent(serializer, {"temp": 1.5})) == [{"temp": 1.5}]


def by_confluent(codec, client, message):
    value, headers = message if isinstance(message, Message) else (message, [])
    if isinstance(codec, Protobuf):
        latest = client.get_latest_version("t-value", "serialized").schema.schema_str
        kind = descriptors.ProtoFile(latest).message([0])
        read = ProtobufDeserializer(GetMessageClass(kind), schema_registry_client=client)(
            value, context(headers)
        )
        record = json_format.MessageToDict(read, preserving_proto_field_name=True)
        return record | {"_time": int(record["_time"])}
    deserializer = (
        AvroDeserializer(client) if isinstance(codec, Avro) else JSONDeserializer(None, None, client)
    )
    return {name: item for name, item in deserializer(value, context(headers)).items() if item is not None}


@pytest.mark.parametrize("id_in", ["prefix", "header"])
@pytest.mark.parametrize("kind", [Avro, Protobuf, JsonSchema])
async def test_confluent_reads_what_a_sink_writes_as_its_schema_grows(registry, client, kind, id_in):
    first = {"_id": "t:0:0", "_time": 1_709_294_400_000, "flow": 3, "v": None, "on": True}
    second = first | {
        "flow": 3.5,
        "v": np.float64(1.5),
        "v_reason": "why",
        "at": {"x": 1.5},
        "list": [1.5, 2],
    }
    codec = kind(id_in=id_in)
    messages = await encoded(codec, registry, [first, first], [second])
    # As after a restart, or in another worker.
    messages += await encoded(codec, registry, [second, first])
    assert len(registry.subjects["t-value"]) == 2
    assert isinstance(messages[0], Message) == (id_in == "header")
    for record, message in zip([first, first, second, second, first], messages, strict=True):
        assert by_confluent(codec, client, message) == {
            name: v for name, v in record.items() if v is not None
        }


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (Avro, {"FIC101_PV": "Bad", "u6e29": 2**60}),
        (Protobuf, {"FIC101_PV": None, "u6e29": None, "FIC101_PV_string": "Bad", "u6e29_long": 2**60}),
        (JsonSchema, {"FIC101.PV": "Bad", "温": 2**60}),
    ],
)
async def test_a_value_of_another_type_is_not_lost(registry, kind, expected):
    messages = await encoded(
        kind(), registry, [{"FIC101.PV": 1.5, "温": 1}], [{"FIC101.PV": "Bad", "温": 2**60}]
    )
    assert await decoded(kind(), registry, messages[1]) == [expected]


async def test_a_record_that_no_schema_can_hold_is_refused_alone(registry):
    *refused, good = await encoded(
        Avro(), registry, [{"a.b": 1, "a_b": 2}, {"a": 2**70}, {"a": object()}, {"a": 1}]
    )
    assert [type(error) for error in refused] == [InputError] * 3
    assert "`rename`" in str(refused[0])
    assert await decoded(Avro(), registry, good) == [{"a": 1}]


async def test_two_workers_that_grow_one_schema_both_get_their_fields(registry):
    async with opened(Protobuf(), registry) as one, opened(Protobuf(), registry) as other:
        await asyncio.gather(one.encode([{"a": 1.5}]), other.encode([{"b": "x"}]))
    (message,) = await encoded(Protobuf(), registry, [{"a": 1.5, "b": "x"}])
    assert len(registry.subjects["t-value"]) == 2
    assert await decoded(Protobuf(), registry, message) == [{"a": 1.5, "b": "x"}]


SCALARS = (
    st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | st.text("ab", max_size=2)
)
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v, max_size=2) | st.dictionaries(st.sampled_from("xy"), v), max_leaves=4
)


def without_nulls(value):
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@given(st.lists(st.dictionaries(st.sampled_from("ab"), VALUES), min_size=1, max_size=3))
def test_any_records_fit_the_schema_that_grew_from_them(records):
    for module in (avro, json_schema, protobuf):
        text = None
        for record in records:
            text = module.grown(text, shapes.kind_of(record)) or text
        schema = registry_module.Schema("", text, {})
        for record in records:
            assert module.grown(text, shapes.kind_of(record)) is None
            payload = module.own_writer(schema, shapes.kind_of(record))(record)
            read = module.reader(schema, None)(payload)
            if module is not protobuf:
                assert module.writer(schema)(record) == payload
                assert without_nulls(read) == without_nulls(record)


@given(
    st.dictionaries(
        st.sampled_from(["a", "b.c", "_time", "d"]), SCALARS | st.text() | st.integers(-(2**63), 2**63 - 1)
    )
)
def test_writing_by_columns_gives_fastavros_bytes(record):
    shape = shapes.kind_of(record)
    text = avro.grown(None, shapes.kind_of({"a": "text", "absent": 1.5}))
    schema = registry_module.Schema("", avro.grown(text, shape) or text, {})
    expected = avro.own_writer(schema, shape)(record)
    assert column_writer(json.loads(schema.text), record)([record] * 2) == [expected] * 2


async def test_a_sink_writes_in_a_given_schema(registry, client, tmp_path):
    fields = {"v": "double", "count": "long", "on": "boolean", "at": logical("long", "timestamp-micros")}
    (tmp_path / "result.avsc").write_text(record_schema(**fields))
    record = {"v": 1.5, "count": 3.0, "on": True, "at": 1_709_294_400_000, "other": 1}
    for codec in (Avro(schema=tmp_path / "result.avsc"), Avro(schema="latest")):
        good, null, text = await encoded(
            codec, registry, [record, record | {"v": None}, record | {"on": "no"}]
        )
        assert by_confluent(codec, client, good) == {"v": 1.5, "count": 3, "on": True, "at": NOON}
        assert ("v is None" in str(null), "on is 'no'" in str(text)) == (True, True)
    with pytest.raises(StreamcellError, match=r'another program.*schema = "latest"'):
        await encoded(Avro(), registry, [record])
    with pytest.raises(StreamcellError, match="holds avro, not protobuf"):
        await encoded(Protobuf(), registry, [record])
    (tmp_path / "result.avsc").write_text(record_schema(v="string"))
    with pytest.raises(StreamcellError, match=r"refuses the schema for t-value: .*incompatible"):
        await encoded(Avro(schema=tmp_path / "result.avsc"), registry, [record])


def test_a_given_avro_schema_gets_times_in_its_own_units_wherever_they_lie_and_a_maps_keys_as_they_are():
    stamp = json.loads(record_schema("Stamp", at=logical("long", "timestamp-micros")))
    text = record_schema(
        first=stamp,
        second="plant.Stamp",
        times={"type": "array", "items": logical("long", "timestamp-micros")},
        fine=logical("long", "timestamp-nanos"),
        tags={"type": "map", "values": "double"},
        FIC101_PV="double",
    )
    schema, noon = registry_module.Schema("AVRO", text, {}), 1_709_294_400_000
    record = {
        "first": {"at": noon},
        "second": {"at": noon},
        "times": [noon],
        "fine": noon,
        "tags": {"TI.1": 1.0},
    }
    assert avro.reader(schema, None)(avro.writer(schema)(record | {"FIC101.PV": 2.0})) == record | {
        "first": {"at": NOON},
        "second": {"at": NOON},
        "times": [NOON],
        "fine": noon * 10**6,
        "FIC101_PV": 2.0,
    }
    with pytest.raises(ValueError, match="would both be named FIC101_PV"):
        avro.writer(schema)(record | {"FIC101.PV": 2.0, "FIC101/PV": 3.0})


def test_a_tag_reaches_its_field_in_a_given_protobuf_schema():
    schema = registry_module.Schema("PROTOBUF", 'syntax = "proto3"; message R { double FIC101_PV = 1; }', {})
    assert protobuf.reader(schema, None)(protobuf.writer(schema)({"FIC101.PV": 2.5})) == {"FIC101_PV": 2.5}


async def test_a_null_is_never_written_as_protobufs_zero(registry, client, proto):
    result = proto("Result")
    sent(ProtobufSerializer(result, client), result())
    record = {"v": 1.5, "count": 3.0, "at": "2024-03-01T12:00:00Z", "lab": 2, "other": 1}
    good, null = await encoded(Protobuf(schema="latest"), registry, [record, record | {"v": None}])
    read = ProtobufDeserializer(result, schema_registry_client=client)(good, context())
    assert read == result(v=1.5, count=3, at=NOON, lab={"value": 2})
    assert "v is null, which readers would take for 0" in str(null)


async def test_a_given_json_schema_is_enforced_with_its_references(registry, client):
    client.register_schema("share", Schema('{"type": "number", "maximum": 100}', "JSON"))
    text = json.dumps({"properties": {"v": {"$ref": "share.json"}}, "additionalProperties": False})
    client.register_schema("t-value", Schema(text, "JSON", [SchemaReference("share.json", "share", 1)]))
    good, bad = await encoded(JsonSchema(schema="latest"), registry, [{"v": 50, "other": 1}, {"v": 101}])
    assert json.loads(good[5:]) == {"v": 50}
    assert "v: 101 is greater than the maximum" in str(bad)
    client.register_schema("far", Schema(json.dumps({"$ref": f"{registry.url}/elsewhere"}), "JSON"))
    with pytest.raises(StreamcellError, match="cannot be used"):
        await encoded(JsonSchema(schema="latest", subject="far"), registry, [{"v": 1}])
    assert "GET /elsewhere" not in registry.requests


@pytest.mark.parametrize("outage", [503, 404, 429, "hang up"])
async def test_an_outage_is_waited_out(registry, caplog, outage):
    (message,) = await encoded(Avro(), registry, [{"a": 1.5}])
    registry.outage, before = outage, len(registry.requests)
    work = asyncio.gather(decoded(Avro(), registry, message), encoded(Avro(), registry, [{"a": 1.5}]))
    while len(registry.requests) < before + 6:
        await asyncio.sleep(0.005)
    assert not work.done()
    registry.outage = None
    assert await work == [[{"a": 1.5}], [message]]
    assert caplog.text.count("waiting for it") == 2


async def test_a_registry_that_knows_nothing_of_the_topic_stops_the_flow(registry):
    strangers = [b"\0\0\0\0\x63x"] * 100
    with pytest.raises(StreamcellError, match="it is another one, or has lost its schemas"):
        await decoded(Avro(), registry, *strangers)
    await encoded(Avro(), registry, [{"a": 1.5}])
    assert "does not give schema 99" in str((await decoded(Avro(), registry, *strangers))[-1])


async def test_the_next_address_is_tried(registry):
    (message,) = await encoded(Avro(), registry, [{"a": 1.5}])
    with StandInRegistry() as down:
        down.outage = 503
        assert await decoded(Avro(), registry, message, url=f"{down.url}, {registry.url}/") == [{"a": 1.5}]


async def test_logins(registry, tmp_path, caplog):
    first, second = await encoded(Avro(), registry, [{"a": 1.5}], [{"b": 2.5}])
    registry.login = "Bearer s3cret"
    assert await decoded(Avro(), registry, first, token="s3cret") == [{"a": 1.5}]
    with pytest.raises(StreamcellError, match="HTTP 401"):
        await decoded(Avro(), registry, first, token="wrong")
    with pytest.raises(StreamcellError, match="cannot be sent the login"):
        await decoded(Avro(), registry, first, token="s3cret\npasted twice")
    registry.login = "Basic " + base64.b64encode("ann:pä:ss".encode()).decode()
    (file := tmp_path / "password").write_text("pä:ss\n")
    async with opened(Avro(), registry, username="ann", password_file=file) as codec:
        assert await codec.decode([first], None) == [{"a": 1.5}]
        registry.login = "Basic " + base64.b64encode(b"ann:rotated").decode()
        work = asyncio.ensure_future(codec.decode([second], None))
        while "waiting for it" not in caplog.text:
            await asyncio.sleep(0.005)
        file.write_text("rotated")
        assert await work == [{"a": None, "b": 2.5}]
    with pytest.raises(InputError, match="hold no user name") as refused:
        SchemaRegistry(url="https://ann:s3cret@registry.example.com")
    assert "s3cret" not in str(refused.value) + caplog.text


async def test_tls_with_a_client_certificate(tmp_path):
    authority, server = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(server)
    server.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    with StandInRegistry(tls=server) as registry:
        tls = TLS(ca_file=tmp_path / "ca.pem", certificate_file=tmp_path / "client.pem")
        async with opened(Avro(), registry, tls=tls) as codec:
            (message,) = await codec.encode([{"a": 1.5}])
        assert await decoded(Avro(), registry, message, tls=tls) == [{"a": 1.5}]
        with pytest.raises(StreamcellError, match=r"wrong certificate.*ca_file"):
            await decoded(Avro(), registry, message)
