import logging
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamcell import (
    Batch,
    ComputeStep,
    FileSink,
    FileSource,
    FilterStep,
    Flow,
    FlowInput,
    InputError,
    MemorySink,
    MemorySource,
    Operator,
    Pipeline,
    QualityFlags,
    Step,
    StreamcellError,
    TimeField,
)
from streamcell.stream.quality import QUALITY_NAMES, WARMING_UP

RECORD = {
    "a": 7,
    "b": 2,
    "minus": -2.5,
    "quoted": "21.5",
    "zero": 0,
    "grade": "PE-100",
    "lot": "007",
    "on": True,
    "none": None,
    "word": "Bad",
    "FIC-101": 3.0,
    "fields": {"temp": 60.5},
    "sampled": "2024-03-01T11:45:30Z",
    "_time": 1_709_297_130_123,  # 2024-03-01T12:45:30.123Z, a Friday
}


def computed(records, **fields):
    work = ComputeStep(fields=fields).process(Batch.of([dict(record) for record in records]), None)
    with pytest.raises(StopIteration) as ended:
        work.send(None)
    return ended.value.value.to_records()


async def run(source, *operators, **settings):
    sink = MemorySink()
    steps = [*map(Step, operators[:-1]), Step(operators[-1], sink)]
    flow = Flow("f", MemorySource(source) if isinstance(source, list) else source, steps, **settings)
    await Pipeline(name="p", flows=[flow]).run()
    return sink.records, flow


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a / b", 3.5),
        ("-a + 2 * (quoted - 1.5)", 33.0),
        ("100000 * 100000", 1e10),
        ("minus % 2", -0.5),
        ('"FIC-101" * fields.temp', 181.5),
        ("power(b, 3) + sqrt(a + 2) + abs(minus)", 13.5),
        ("round(minus)", -3.0),
        ("round(ln(a), 3) + log(b, 8) + log10(100)", pytest.approx(6.946)),
        ("greatest(a, b, 9) - least(a, b)", 7.0),
        ("a & 4 > 0", True),
        ('(a > b) * 3 + "on"', 4.0),
        ("CASE WHEN a > 10 THEN 'high' WHEN a > 5 THEN 'mid' ELSE 'low' END", "mid"),
        ("CASE grade WHEN 'PE-100' THEN 1 ELSE 0 END", 1),
        ('if("on", lot, a)', "007"),
        ("coalesce(none, absent, fields.temp)", 60.5),
        ("coalesce(word, 0)", 0.0),
        ("nullif(a, 7)", None),
        ("lot", "007"),
        ("lot = '007' AND lot = 7 AND a = '7' AND a = a AND grade = grade AND grade <> word", True),
        ("a BETWEEN 7 AND 8 AND b NOT IN (1, 3) AND none IS NULL AND word IS NOT NULL", True),
        ("a IN (1, none)", None),
        ("grade LIKE 'PE-1_%' AND grade NOT LIKE 'pe%' AND grade ILIKE 'pe%' AND NOT lot LIKE '.*'", True),
        ("lower(grade) || '/' || a || '/' || (a + 1)", "pe-100/7/8"),
        ("concat(substr(grade, 4, 2), right(lot, 1), split_part(grade, '-', 1))", "107PE"),
        ("CAST(regexp_extract(grade, '-([0-9]+)', 1) AS INTEGER) + length(lot)", 103.0),
        ("CAST(word AS DOUBLE)", None),
        ("hour(_time)", 12),
        ("EXTRACT(hour FROM _time AT TIME ZONE 'Asia/Tokyo') + date_part('dow', _time)", 26.0),
        ("date_trunc('day', _time) + INTERVAL '6 hours'", 1_709_272_800_000),
        ("strftime(sampled, '%Y-%m-%d %H:%M')", "2024-03-01 11:45"),
        ("(_time - CAST(sampled AS TIMESTAMP)) / 1000", 3600.123),
        ("_time > '2024-03-01' AND sampled < TIMESTAMP '2024-03-01 12:00'", True),
        ("42", 42),
        *[(text, None) for text in ("a / zero", "sqrt(minus)", "exp(1000)", "word + 1", "a % zero")],
        *[
            (text, None)
            for text in ("sqrt(a / zero)", "CASE WHEN a > 1 THEN a / zero END", "upper(a / zero || '')")
        ],
        # NaN and infinity would both pass a lower limit.
        *[(text, None) for text in ("sqrt(minus) > 5", "a / zero > 5")],
        ("coalesce(a / zero, -1)", -1.0),
    ],
)
def test_values(text, expected):
    (record,) = computed([RECORD], z=text)
    assert record["z"] == expected
    assert type(record["z"]) is type(expected) or isinstance(record["z"], float)
    assert record["z_quality"] == ("bad_input" if expected is None else "good")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *[(text, "depends on other records") for text in ("a - avg(a)", "count(*)", "(SELECT 1)")],
        ("lag(a) OVER (ORDER BY b)", "depends on other records"),
        ("max(a, b)", r"use greatest\(a, b\)"),
        *[(text, "depends on the clock") for text in ("now()", "CURRENT_DATE", "random()", "localtimestamp")],
        ("hour('now')", "not a time"),
        ("sqr(a)", "did you mean sqrt"),
        ("a ^ 2", "write power"),
        ("a +", "not an SQL expression"),
        ("", "not an SQL expression"),
        ("air flow", "double quotes"),
        ("a; b", "cannot be used"),
        ("upper(grade) + 1", "is text, where a number is needed"),
        ("round(a, b)", "a whole number in digits"),
        ("regexp_like(grade, '(')", "regex"),
        ("hour(_time AT TIME ZONE 'Mars/Base')", "Mars/Base"),
        ("(" * 2000 + "a" + ")" * 2000, "nested too deeply|not an SQL expression"),
        ("a + " * 2000 + "a", "nested too deeply"),
        ("z + 1", "give the result a new name"),
    ],
    ids=lambda text: text[:20],
)
def test_what_could_not_be_run_again_alike_or_at_all_is_refused(text, message):
    with pytest.raises(InputError, match=rf"fields\.z: .*({message})"):
        ComputeStep(fields={"z": text})


VALUES = st.sampled_from([1, 2.5, -3, 0, "4", "x", "", True, None, math.nan, math.inf, 2**70, [1], {"k": 1}])


@given(st.lists(st.dictionaries(st.sampled_from("ab"), VALUES), min_size=2, max_size=5))
def test_a_result_does_not_depend_on_the_other_records(records):
    fields = {
        "p": "a / b",
        "q": "a || b",
        "r": "CASE WHEN a THEN b ELSE a END",
        "s": "a = b",
        "t": "p + hour(a)",
    }
    assert repr(computed(records, **fields)) == repr([computed([record], **fields)[0] for record in records])


async def test_missing_and_quality_apply_first_and_the_reason_names_the_input():
    rows = [(8, 2, "Good"), (-200, 2, "Good"), (8, 2, "Bad"), (8, 0, "Good"), ("n/a", 2, "Good")]
    records = [{"fuel": fuel, "air": air, "air_q": flag} for fuel, air, flag in rows]
    fields = {
        "ratio": "fuel / air",
        "twice": "2 * ratio",
        "lit": "CASE WHEN air > 1 THEN 1 ELSE 0 END",
        "spare": "coalesce(air, 5)",
    }
    found, _ = await run(
        records, ComputeStep(fields=fields), missing=[-200], quality=QualityFlags(field="{}_q")
    )
    assert [record["twice"] for record in found] == [8, None, None, None, None]
    assert [record.get("twice_reason") for record in found] == [
        None,
        "fuel is -200, which marks a missing value",
        "air has the quality flag 'Bad'",
        "ratio has no finite value",
        "fuel is not a usable number: 'n/a'",
    ]
    # The ELSE was taken only because nothing is known of the air. A fallback that was asked for is good.
    assert [found[2][name] for name in ("lit", "lit_quality", "spare", "spare_quality")] == [
        0,
        "suspect",
        5,
        "good",
    ]


class Model(Operator):
    added_fields = ("v",)

    async def process(self, batch, state):
        batch.qualities["v"] = np.array(batch.raw("quality"))
        batch.add("v", [1.0 if quality < WARMING_UP else None for quality in batch.raw("quality")])
        return batch


async def test_a_computed_field_carries_its_inputs_quality():
    step = ComputeStep(fields={"percent": "100 * v + x", "either": "coalesce(v, x)", "other": "x"})
    found, _ = await run([{"x": 1, "quality": quality} for quality in range(6)], Model(), step)
    assert tuple(record["percent_quality"] for record in found) == QUALITY_NAMES
    assert found[2]["percent_reason"] == "v is extrapolating"
    assert [record["either_quality"] for record in found] == [*QUALITY_NAMES[:4], "good", "good"]
    assert {record["other_quality"] for record in found} == {"good"}


async def test_filtered_records_are_counted_and_a_query_is_still_answered():
    records = [{"feed": feed} for feed in (9, 1, None, "6", 9999)]
    answers = MemorySink()
    queries = FlowInput(MemorySource([{"feed": 1}]), sink=answers)
    steps = FilterStep(where="feed > 5"), ComputeStep(fields={"half": "feed / 2"})
    found, flow = await run(records, *steps, missing=[9999], queries=queries)
    assert [record["half"] for record in found] == [4.5, 3]
    assert flow.meter.filtered == 3
    assert [(answer["half"], answer["half_quality"]) for answer in answers.records] == [(0.5, "suspect")]


async def test_an_unknown_field_is_named(tmp_path, caplog):
    (tmp_path / "t.csv").write_text("Fuel,air\n8,2\n")
    source = FileSource(path=tmp_path / "t.csv")
    assert (await run(source, ComputeStep(fields={"r": "fuel / air"})))[0][0]["r"] == 4
    with pytest.raises(InputError, match=r"no column 'fule' \(did you mean 'Fuel'"):
        await run(source, ComputeStep(fields={"r": "fule / air"}))
    for step in (ComputeStep(fields={"r": "fule / 2"}), FilterStep(where="fule > 5")):
        with pytest.raises(StreamcellError, match=r"'fule', which the records lack \(did you mean 'fuel'"):
            await run([{"fuel": 8}], step)
    with caplog.at_level(logging.WARNING):
        found, _ = await run([{"fuel": 8}], ComputeStep(fields={"r": "lab * 2"}))
    assert found[0]["r_reason"] == "lab is missing"
    assert "'lab', which the records lack so far" in caplog.text
    for rare in ("lab2 * 2", "coalesce(labb1, 0)"):
        assert (await run([{"lab1": 8}], ComputeStep(fields={"r": rare})))[0]
    with pytest.raises(InputError, match="which only a later step adds"):
        await run([], FilterStep(where="r > 1"), ComputeStep(fields={"r": "1"}))


async def test_another_field_of_times_is_read_as_the_flows_time_is():
    records = [{"at": "01.03.2024 13:00", "started": "01.03.2024 12:00"}]
    step = ComputeStep(fields={"hours": "(_time - CAST(started AS TIMESTAMP)) / 3600000"})
    found, _ = await run(records, step, time=TimeField(field="at", zone="Europe/Berlin"))
    assert found[0]["hours"] == 1


async def test_an_edited_step_goes_on_in_its_sinks_file(tmp_path):
    for rows, fields in (("1\n", {"r": "a + 1"}), ("1\n2\n", {"q": "a * 5", "r": "q"})):
        (tmp_path / "t.csv").write_text(f"a\n{rows}")
        last = Step(ComputeStep(fields=fields), FileSink(path=tmp_path / "o.csv", fields=["r"]))
        steps = [Step(FilterStep(where="a > 0")), Step(FilterStep(where="a < 9")), last]
        flow = Flow("f", FileSource(path=tmp_path / "t.csv"), steps)
        await Pipeline(name="p", flows=[flow], state_dir=tmp_path).run()
    assert (tmp_path / "o.csv").read_text("utf-8-sig").split() == ["r", "2.0", "10.0"]
