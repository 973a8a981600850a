import math

import msgpack
import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamcell.connectors.codecs import (
    LARGEST_RECORD,
    as_text,
    decode,
    decode_either,
    encode,
    narrow,
)
from streamcell.connectors.kafka.source import KafkaSource
from streamcell.operators.soft_sensor.rbf import RBFStep
from streamcell.pictures.picture import ResultBytes
from streamcell.stream.errors import InputError
from streamcell.stream.flow import Flow, Step
from tests.stream.trace import Trace

FORMATS = ["json", "msgpack"]
scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False, allow_infinity=False)
)
trees = st.recursive(
    scalars | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


@pytest.mark.parametrize("form", FORMATS)
@given(records=st.lists(st.dictionaries(st.text(), trees, max_size=4), min_size=1, max_size=3))
def test_records_come_back_as_they_went(form, records):
    values, refused = encode(records, form)
    assert not refused
    assert decode(values, form) == records


@pytest.mark.parametrize("form", FORMATS)
@given(noise=st.binary(max_size=12), place=st.integers(0, 30), length=st.integers(0, 30))
def test_damage_gives_a_record_or_a_reason_and_spares_its_neighbours(form, noise, place, length):
    (good,), _ = encode([{"name": "pump", "x": [1.5, None]}], form)
    before, damaged, after = decode([good, good[:place] + noise + good[place + length :], good], form)
    assert before == after == {"name": "pump", "x": [1.5, None]}
    assert isinstance(damaged, dict) or (isinstance(damaged, InputError) and str(damaged))
    assert isinstance(orjson.loads(as_text(damaged, binary=False)), dict)


@pytest.mark.parametrize("records", [[], [{}], [{"a": [1, "~", 2]}, {"b": ',"~",'}, {"~": "~"}]])
def test_json_records_are_told_apart_whatever_they_hold(records):
    assert encode(records, "json") == (list(map(orjson.dumps, records)), {})


def test_pythons_nan_in_json_is_a_missing_value():
    assert decode([b'{"x": 1, "y": NaN, "z": -Infinity}'], "json") == [{"x": 1, "y": None, "z": None}]


def test_json_output_is_valid_whatever_the_numbers():
    assert encode([{"a": math.nan, "b": math.inf, "c": np.float32(0.5), "d": b"\0"}], "json") == (
        [b'{"a":null,"b":null,"c":0.5,"d":"AA=="}'],
        {},
    )


@pytest.mark.parametrize(
    ("value", "form"),
    [
        (b"[" * 100_000, "json"),
        (b'{"a":' * 100_000, "json"),
        (b"\x81\xa1a" * 100_000, "msgpack"),
        (b"\xdf\xff\xff\xff\xff", "msgpack"),
        (b"\x81\xa1a\xdd\xff\xff\xff\xff", "msgpack"),
        (b"\x81\xa1a\xc7\x0c\xff" + b"\0\0\0\0\x7f" + b"\xff" * 7, "msgpack"),
    ],
    ids=["array", "object", "map", "huge map", "huge array", "huge timestamp"],
)
def test_hostile_sizes_are_refused(value, form):
    assert isinstance(decode([value], form)[0], InputError)


def test_a_result_that_cannot_be_written_is_refused_alone():
    values, refused = encode([{"x": 1}, {"x": object(), "y": 2}], "json")
    assert values[0] == b'{"x":1}'
    assert list(refused) == [1]


def test_binary_input_goes_on_only_when_listed():
    record = {"x": 1, "image": b"input", "data": ResultBytes(b"result")}
    assert narrow([record], None) == [{"x": 1, "data": b"result"}]
    assert narrow([record], ["image", "absent"]) == [{"image": b"input"}]


def test_a_listed_field_may_be_nested():
    assert narrow([{"fields": {"temp": 1, "load": 2}}], ["fields.temp", "fields.absent"]) == [
        {"fields.temp": 1}
    ]


async def test_a_bare_picture_is_a_record_unless_the_flow_reads_samples():
    picture = b"\xff\xd8\xff\xe0"
    frames, samples = KafkaSource(topic="frames"), KafkaSource(topic="samples")
    Flow("f", frames, [Step(Trace())])
    Flow("f", samples, [Step(RBFStep(inputs=["x"], target="y"))])
    assert (await frames.codec.decode([picture], None)) == [decode_either(picture)] == [{"image": picture}]
    assert "is a picture, not a msgpack record" in str((await samples.codec.decode([picture], None))[0])


def test_a_map_may_have_numbers_for_keys():
    records = decode([msgpack.packb({"registers": {40001: 7}})], "msgpack")
    assert encode(records, "json") == ([b'{"registers":{"40001":7}}'], {})


@pytest.mark.parametrize("form", FORMATS)
def test_the_stated_limits_hold(form):
    record = {"x": 1}
    for _ in range(249):
        record = {"inner": record}
    values, refused = encode([record], form)
    assert (decode(values, form), refused) == ([record], {})
    assert "the limit is 67,108,864" in str(decode([bytes(LARGEST_RECORD + 1)], form)[0])
