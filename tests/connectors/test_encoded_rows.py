"""Reading messages in place and appending to them must equal decoding and encoding them."""

import json

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamcell.connectors.codecs import JSONCodec, MsgpackCodec, decode, encode, narrow
from streamcell.connectors.encoded_rows import EncodedRows
from streamcell.stream.batch import Batch, Ledger
from streamcell.stream.fields import Fields, Ids
from streamcell.stream.rows import RecordRows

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


def batch_over(rows, additions):
    count = len(rows)
    fields = Fields(rows, {"_id": Ids('a"b', range(count)), "_time": [None, 5, 6][:count]})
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
        assert repr(rows.records()) == repr(decoded), (
            "a malformed message must be left to become a dead letter"
        )
        plain = RecordRows(decoded)
        for name in ("a", "a.b", "a.a.b", "b.a", "x3", "absent"):
            assert repr(rows.column(name)) == repr(plain.column(name))
            assert rows.rows_with(name) == plain.rows_with(name)
            np.testing.assert_array_equal(rows.numbers([name]), plain.numbers([name]))
        if (appended := codec.appended(batch_over(rows, additions))) is not None:
            seen["appended"] += 1
            expected, refused = encode(narrow(batch_over(plain, additions).to_records(), None), form)
            assert not refused
            assert repr(decode(appended, form)) == repr(decode(expected, form))
            assert form == "msgpack" or not any(b"\n" in value for value in appended)

    holds()
    assert min(seen.values()) > 15, seen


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
    assert isinstance(codec.rows([good]), EncodedRows)
    assert codec.rows([good, value]) is None
    assert not isinstance(decode([good, value], form)[1], dict)


@pytest.mark.parametrize("form", CODECS)
def test_whole_numbers_over_64_bits_are_not_rounded(form):
    (record,) = decode([b'{"unit":12345678901234567890123}'], "json")
    (written,), _ = encode([record], form)
    assert str(decode([written], form)[0]["unit"]) == "12345678901234567890123"
