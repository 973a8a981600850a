import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamcell.stream.values import column_of, floats_of, has_field, number_of, numbers_of, why_no_number


@pytest.mark.parametrize("value", [21.5, "21.5", " +2.15e1 ", np.float32(21.5)])
def test_numbers_may_be_quoted(value):
    assert numbers_of([{"x": value}], ["x"]).tolist() == [[21.5]]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (None, "x is null"),
        ("", "x is empty"),
        *[
            (text, f"x is not a usable number: {text!r}")
            for text in ("2N.5", "1_0", "<0.05", "nan", "1,5", "1 2")
        ],
        ([1], "x is not a usable number: [1]"),
        (10**400, "x is not a usable number: 1" + "0" * 17 + "..." + "0" * 19),
    ],
    ids=lambda value: str(value)[:9],
)
@pytest.mark.parametrize("neighbour", [2, "2"])
def test_what_is_no_number_is_named_and_spoils_nothing_else(value, reason, neighbour):
    records = [{"x": value, "y": 1}, {"x": neighbour, "y": 3}]
    np.testing.assert_array_equal(numbers_of(records, ["x", "y"]), [[math.nan, 1], [2, 3]])
    assert why_no_number(records[0], "x") == reason


NESTED = [
    ({"a": {"b": {"c": 1}}}, 1),
    ({"a": {"b.c": 2}}, 2),
    ({"a.b": {"c": 3}}, 3),
    ({"a.b.c": 4, "a": {"b": {"c": 0}}}, 4),
    ({"a": {"b.c": 5, "b": {"c": 0}}}, 5),
    ({"a.b": {"c": 6}, "a": {"b": {"c": 0}}}, 6),
    ({"a": {"b": 7}}, None),
    ({"a": "b"}, None),
    ({}, None),
]


@given(st.lists(st.sampled_from(NESTED), max_size=3))
def test_paths_reach_nested_fields_and_a_flat_name_wins(cases):
    assert column_of([record for record, _ in cases], "a.b.c") == [value for _, value in cases]


@pytest.mark.parametrize(("record", "value"), NESTED)
def test_one_record_is_read_as_a_column_is(record, value):
    assert column_of([record], "a.b.c") == [value]
    assert has_field(record, "a.b.c") == (value is not None)
    assert (why_no_number(record, "a.b.c") == "a.b.c is missing") == (value is None)


@given(
    st.lists(st.none() | st.floats() | st.integers() | st.text("0123456789+-.eE _\n", max_size=5), max_size=3)
)
def test_a_number_does_not_depend_on_its_neighbours(values):
    np.testing.assert_array_equal(floats_of(values), list(map(number_of, values)))
