"""No record that can be decoded stops a flow."""

import asyncio

import msgpack
from hypothesis import given
from hypothesis import strategies as st

from streamcell.connectors import codecs
from streamcell.connectors.memory import MemorySource
from streamcell.operators.preparation.flags import QualityFlags
from streamcell.stream.flow import FlowInput
from streamcell.stream.times import TimeField
from tests.operators.soft_sensor.kit import START, outputs, pipeline, pupil

GOOD = {"x": 1.5, "in": {"v": 2}, "y": 3, "unit": "a", "t": START, "n": 1, "stop": False, "x_flag": "Good"}
scalars = st.one_of(
    st.sampled_from([None, True, "", " 21.5", "1_0", "2024-13-45", 1e308, -0.0, 2**64 - 1, -(2**63)]),
    st.sampled_from([msgpack.Timestamp(2**33), msgpack.ExtType(5, b"x")]),
    st.floats(),
    st.text(max_size=3),
    st.binary(max_size=3),
)
names = st.sampled_from([*GOOD, "v", "_id", "_time", "input_id", "prediction", "horizon", 7, b"x", None])
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=3)
records = st.lists(st.dictionaries(names, values, max_size=3).map(GOOD.__or__), min_size=1, max_size=8)


class Packed(MemorySource):
    def __post_init__(self):
        self.records, self.codec = list(map(msgpack.packb, self.records)), codecs.MsgpackCodec()


def step():
    return pupil(inputs=["x", "in.v"], lags=[1], freeze_if="stop", new_if_changed="n")


@given(
    samples=records, late=records, key=st.sampled_from([None, "unit"]), id_field=st.sampled_from([None, "n"])
)
def test_each_record_ends_as_an_output_or_a_dead_letter(samples, late, key, id_field):
    time = TimeField(field="t")
    labels = FlowInput(Packed(late), time=time, id=id_field)
    built = pipeline(
        step(),
        Packed([GOOD, *samples]),
        key=key,
        time=time,
        labels=labels,
        quality=QualityFlags(field="{}_flag"),
    )
    asyncio.run(built.run())
    written, letters = outputs(built).records, built.flows[0].dead_letters.records
    ids = [record["_id"] for record in written + letters if record["_id"].startswith("samples")]
    assert sorted(ids) == sorted(f"samples:{row}" for row in range(len(samples) + 1))
    for form in ("json", "msgpack"):
        encoded, refused = codecs.encode(codecs.narrow(written, None), form)
        assert all(bool(value) != (row in refused) for row, value in enumerate(encoded))
