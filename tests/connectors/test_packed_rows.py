"""Reading messages in place and appending to them must equal decoding and encoding them."""

import json
import random

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamcell.connectors.codecs import JSONCodec, MsgpackCodec, decode, encode, narrow
from streamcell.stream.batch import Batch, Ledger
from streamcell.stream.fields import Fields, Ids
from streamcell.stream.packed import Packed
from streamcell.stream.rows import RecordRows

pytestmark = pytest.mark.usefixtures("kernels")

CODECS = {"json": JSONCodec, "msgpack": MsgpackCodec}
NAMES = ["a", "b", "a.b", "é}", "sum", *(f"x{number}" for number in range(14))]
scalars = st.one_of(
    st.none(), st.booleans(), st.integers(-(2**63), 2**64 - 1), st.floats(), st.text('a}{,"\n\\é', max_size=4)
)
nested = st.recursive(
    scalars, lambda v: st.lists(v, max_size=2) | st.dictionaries(st.sampled_from("ab"), v), max_leaves=4
)
records = st.dictionaries(st.sampled_from(NAMES), nested, max_size=4) | st.integers(12, 19).map(
    lambda count: dict.fromkeys(NAMES[-count:], 1.5)
)
STYLES = [{}, {"separators": (",", ":"), "ensure_ascii": False}, {"indent": 1}]
DAMAGE = [
    b"",
    b" ",
    b"\n",
    b"}",
    b",",
    b'"',
    b"\xff",
    b"\x00",
    b"\xc1",
    b"\xc4\x00",
    b"e999",
    b"\\ud800",
    b'"a":1,',
]


@st.composite
def messages(draw, form):
    record = draw(records)
    value = (
        msgpack.packb(record)
        if form == "msgpack"
        else json.dumps(record, **draw(st.sampled_from(STYLES))).encode()
    )
    if draw(st.integers(0, 4)):
        return value
    place = draw(st.integers(0, len(value)))
    return value[:place] + draw(st.sampled_from(DAMAGE)) + value[place + draw(st.integers(0, 1)) :]


def assert_alike(rows, plain):
    assert repr(rows.records()) == repr(plain.records()), (
        "what is malformed must be left to become a dead letter"
    )
    for name in ("a", "a.b", "a.a.b", "b.a", "é}", "x3", "absent"):
        assert repr(rows.column(name)) == repr(plain.column(name))
        assert rows.rows_with(name) == plain.rows_with(name)
        assert repr(rows.numbers([name]).tolist()) == repr(plain.numbers([name]).tolist())


def batch_over(rows, additions):
    count = len(rows)
    fields = Fields(rows, {"_id": Ids('a"b', [8, 9, 10][:count]), "_time": [None, 5, 6][:count]})
    batch = Batch(fields, [""] * count, [None] * count, np.arange(count), Ledger())
    for name, kind, values in additions:
        if kind == "some":
            batch.add_at(name, {count - 1: values[0]})
        else:
            batch.add(
                name,
                np.array([np.nan, 0.1, np.inf], np.float32)[:count] if kind == "array" else values[:count],
            )
    return batch


additions = st.lists(
    st.tuples(
        st.sampled_from(["sum", "v", "v,reason"]),
        st.sampled_from(["all", "some", "array"]),
        st.lists(scalars | st.sampled_from([b"raw", [1], 2**70]), min_size=3, max_size=3),
    ),
    max_size=3,
)


@pytest.mark.parametrize("form", CODECS)
def test_reading_in_place_and_appending_equal_decoding_and_encoding(form):
    seen = {"refused": 0, "read": 0, "appended": 0}

    @settings(max_examples=250)
    @given(st.lists(messages(form), min_size=1, max_size=3), additions)
    def holds(values, additions):
        codec, decoded = CODECS[form](), decode(values, form)
        if (rows := codec.rows(values)) is None:
            seen["refused"] += 1
            return
        seen["read"] += 1
        plain = RecordRows(decoded)
        assert_alike(rows, plain)
        assert_alike(
            rows.take([0, -1]).followed_by([rows.for_keeping()]),
            RecordRows(decoded[:1] + decoded[-1:] + decoded),
        )
        if (appended := codec.appended(batch_over(rows, additions))) is not None:
            seen["appended"] += 1
            expected, refused = encode(narrow(batch_over(plain, additions).to_records(), None), form)
            assert not refused
            assert repr(decode(list(appended), form)) == repr(decode(expected, form))
            assert form == "msgpack" or not any(b"\n" in value for value in appended)

    holds()
    assert min(seen.values()) > 15, seen


RICH = {
    "a": -10.25e-7,
    "b": {"a": [1, [], {}, None, {"b": [True, False]}], "c": 'é€😀"\\\n'},
    "é}": 2**40,
    "x3": "a long text, of more than thirty-one bytes",
    "a name that is longer than a word": -70_000,
}


@pytest.mark.parametrize("form", CODECS)
@pytest.mark.parametrize("count", [3000, pytest.param(30_000, marks=pytest.mark.slow)])
def test_no_damage_passes_that_the_general_decoder_reads_otherwise(form, count):
    draw, read = random.Random(0), 0
    goods = (
        [msgpack.packb(RICH), msgpack.packb(RICH, use_single_float=True)]
        if form == "msgpack"
        else [json.dumps(RICH, **style).encode() for style in STYLES[:2]]
    )
    for _ in range(count):
        good = draw.choice(goods)
        value = bytearray(good)
        for _ in range(draw.randint(1, 2)):
            place, start = draw.randrange(len(value)), draw.randrange(len(good))
            other = draw.choice([draw.randbytes(1), good[start : start + draw.randint(0, 3)]])
            value[place : place + draw.choice([0, 1, 1, 1, 2, 6])] = other
        # A neighbour must not complete a message that is cut short.
        cut = draw.choice([len(value)] * 9 + [draw.randrange(len(value))])
        packed = Packed.of([good, bytes(value[:cut]), bytes(value[cut:])])[:2]
        if (rows := CODECS[form]().rows(packed)) is not None:
            read += 1
            assert_alike(rows, RecordRows(decode(list(packed), form)))
    assert count / 10 < read < count * 0.9


def test_numbers_in_json_are_read_to_the_last_bit():
    draw, codec = random.Random(0), JSONCodec()
    texts = ["0", "-0", "-0.0", "-0e1", "1E+22", "1e23", "9007199254740993", "9007199254740992.5", "1e-99"]
    for _ in range(2000):
        digits = str(draw.randrange(10 ** draw.randint(1, 19)))
        point = draw.randint(1, len(digits))
        fraction = f".{digits[point:]}" * (point < len(digits))
        texts.append(
            draw.choice(["", "-"])
            + digits[:point]
            + fraction
            + draw.choice(["", f"e{draw.randint(-25, 25)}"])
        )
    for text in texts:
        number = codec.rows([b'{"a":%b}' % text.encode()]).numbers(["a"]).item()
        assert repr(number) == repr(float(json.loads(text))), text


def test_numbers_in_msgpack_are_read_in_every_width():
    numbers = [sign * 2**bits + step for bits in range(63) for sign in (1, -1) for step in (-1, 0)]
    numbers += [2**64 - 1, -(2**63), 0.1, True, False]
    values = [msgpack.packb({"a": number}) for number in numbers] + [
        msgpack.packb({"a": 0.5}, use_single_float=True)
    ]
    assert MsgpackCodec().rows(values).numbers(["a"])[:, 0].tolist() == [*map(float, numbers), 0.5]


def test_a_name_is_found_however_json_spells_it():
    values = [b'{"a":1}', rb'{"\u0061":2}', rb'{"\\u0061":3}', rb'{"a":0,"\u0061":4}' + b"\r\n"]
    rows = JSONCodec().rows(values)
    assert rows.column("a") == [1, 2, None, 4]
    assert rows.column(r"\u0061") == [None, None, 3, None]
    names = ["\x7f\x80", "\u07ff\u0800", "\uffff\U00010000", "é\U0010ffff", '"\\/\b\f\n\r\t\0', "Zone/°C" * 9]
    value = json.dumps({name: number for number, name in enumerate(names)}).replace("/", "\\/").encode()
    assert JSONCodec().rows([value]).numbers(names).tolist() == [list(range(len(names)))]


@pytest.mark.parametrize(
    ("form", "value"),
    [
        *(
            ("json", text)
            for text in (b'{"a":01}', b'{"a":"\xff"}', b'{"a":1}{"a":2}', b'{"a":1}\n{}', b"[]", b"")
        ),
        ("json", b'{"a":' + b"[" * 300 + b"]" * 300 + b"}"),
        *(
            ("msgpack", data)
            for data in (b"\x81\xa1a\xa1\xff", b"\x81\xa1a\x01\x01", b"\x81\xa1a\xd4\xff\x00", None)
        ),
    ],
)
def test_damage_in_a_field_that_no_step_reads_is_still_found(form, value):
    codec, (good,) = CODECS[form](), encode([{"a": 1}], form)[0]
    assert codec.rows([good]).is_packed
    assert codec.rows([good, value]) is None
    assert not isinstance(decode([good, value], form)[1], dict)


@pytest.mark.parametrize("form", CODECS)
def test_whole_numbers_over_64_bits_are_not_rounded(form):
    (record,) = decode([b'{"unit":12345678901234567890123}'], "json")
    (written,), _ = encode([record], form)
    assert str(decode([written], form)[0]["unit"]) == "12345678901234567890123"


@pytest.mark.parametrize("form", CODECS)
@pytest.mark.parametrize("values", [[1.0, -999.0, 3.0], [1, -999, 3]])
def test_a_masked_number_is_null(form, values):
    codec = CODECS[form]()
    batch = batch_over(codec.rows(encode([{"a": 1}] * 3, form)[0]), [])
    batch.add("v", np.ma.masked_equal(values, -999))
    assert [record["v"] for record in decode(list(codec.appended(batch)), form)] == [1, None, 3]
    np.testing.assert_array_equal(batch.numbers(["v"])[:, 0], [1, np.nan, 3])
