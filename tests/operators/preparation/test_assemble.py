import random
import statistics

import numpy as np
import pytest

from streamcell import FileSource, Flow, MemorySink, Operator, Pipeline, Step, StreamcellError
from streamcell.connectors.memory import SimulatedCrash
from streamcell.connectors.state_file import FileStore
from streamcell.operators.preparation.assemble import AssembleStep
from streamcell.operators.preparation.flags import QualityFlags
from streamcell.stream.quality import QUALITY_NAMES
from tests.operators.soft_sensor.kit import START, labels, outputs, pipeline, pupil, run, source
from tests.stream.rig import snapshots_when


def message(second, tag, value, **fields):
    return {"t": START + round(1000 * second), "tag": tag, "value": value, **fields}


def assembler(**options):
    return AssembleStep(**{"tags": ["a", "b"], "tag": "tag", "every": "10s", "max_age": "25s"} | options)


def seconds(sink):
    return [(time - START) // 1000 for time in sink.column("_time")]


def stream(seed, count=600):
    rng, messages, second = random.Random(seed), [], 0.0
    for number in range(count):
        second += rng.choice([0, 1, 2.5, 5]) + 50 * (rng.random() < 0.01)
        messages.append(message(second, rng.choice("aaaabc"), number, unit=rng.choice("uv")))
    return messages


@pytest.mark.parametrize("seed", range(3))
async def test_a_row_has_each_tags_latest_value_that_is_not_too_old_and_nothing_later(seed):
    messages, step = stream(seed), assembler(max_age={"a": "12s", "*": "1m"})
    sink = await run(step, messages, time="t", key="unit")
    assert len(sink.records) > 200
    for row in sink.records:
        for tag, age in (("a", 12_000), ("b", 60_000)):
            own = [m for m in messages if (m["tag"], m["unit"]) == (tag, row["unit"])]
            usable = [m["value"] for m in own if 0 <= row["_time"] - m["t"] <= age]
            assert row[tag] == (usable[-1] if usable else None)
            assert (f"{tag}_reason" in row) == (not usable)
    assert len(set(sink.column("_id"))) == len(sink.records) == step.meter.counts["rows"]
    assert step.meter.counts["other_tag"] == sum(m["tag"] == "c" for m in messages)
    assert step.meter.counts["folded"] + step.meter.counts["other_tag"] == len(messages)


@pytest.mark.parametrize("seed", range(4))
async def test_batches_and_crashes_change_nothing(tmp_path, monkeypatch, seed):
    rng, messages = random.Random(seed), stream(seed, 300)
    monkeypatch.setattr(FileStore, "commit_interval", 0.0)
    monkeypatch.setattr(FileStore, "snapshot_policy", snapshots_when(lambda: rng.random() < 0.2))
    for each in messages:
        each["at"] = each["t"]
        each["t"] += rng.choice([0, 0, 0, -15_000]) + 10**12 * (rng.random() < 0.02)
    late = [
        {"at": m["at"] + 60_000, "taken": m["at"], "y": m["value"], "unit": m["unit"]} for m in messages[::9]
    ]

    def built(size, crash_at=None, state_dir=None):
        steps = [assembler(wait="5s"), pupil(inputs=["a", "b"])]
        options = {"time": "t", "key": "unit", "labels": labels(late, size)}
        return pipeline(steps, source(messages, size, crash_at), state_dir, **options)

    whole, crashing = built(1000), built(seed * 3 + 1, 200, tmp_path)
    await whole.run()
    with pytest.raises(SimulatedCrash):
        await crashing.run()
    await crashing.run()
    assert "good" in outputs(whole).column("prediction_quality")
    assert outputs(crashing).records == outputs(whole).records


async def test_telegraf_messages_reach_a_model_and_a_bad_flag_names_its_tag():
    def telegraf(second, name, value, quality="The operation succeeded. StatusGood (0x0)"):
        fields = {name: value, "Quality": quality}
        return {
            "fields": fields,
            "name": "opcua",
            "tags": {"id": "ns=2"},
            "timestamp": START // 1000 + second,
        }

    messages = [telegraf(s, name, s + 0.5) for s in range(0, 80, 10) for name in ("TI101.PV", "FI7")]
    messages[6] = telegraf(30, "TI101.PV", 20.5, "StatusBadNotConnected (0x808A0000)")
    messages[8] = {**messages[8], "fields": {"TI101.PV": "-200"}}
    messages.insert(2, telegraf(3, "LAB", 8.5))
    tags = {"T": "TI101.PV", "F": "FI7", "y": "LAB"}
    rows = AssembleStep(tags=tags, value="fields", every="10s", max_age="30s", once=["y"])
    step = pupil(inputs=["T", "F"])
    options = {"time": "timestamp", "quality": QualityFlags(field="fields.Quality"), "missing": [-200]}
    sink = await run([rows, step], messages, **options)
    assert seconds(sink) == list(range(0, 80, 10)), "the last row is complete, and need not wait"
    assert sink.column("y") == [None, 8.5] + [None] * 6
    assert sink.column("prediction_reason")[2:6] == [
        None,
        "T has the quality flag 'StatusBadNotConnected (0x808A0000)'",
        "T is -200, which marks a missing value",
        None,
    ]
    assert step.lessons == [([10.5, 10.5], 8.5, None)]


@pytest.mark.parametrize("places", [[0], [50], range(50, 70), range(50, 150, 2)])
@pytest.mark.parametrize("error", [2 * 10**9, 3600, -(10**9)])
async def test_a_bad_clock_costs_no_rows(places, error):
    messages = [message(5 * n + 1, "ab"[n % 2], n) for n in range(200)]
    expected = await run(assembler(), messages, time="t")
    for place in places:
        messages.insert(place, message(5 * place + error, "a", -1))
    sink = await run(assembler(), messages, time="t")
    rows = [(row["_time"], row["a"], row["b"]) for row in sink.records if row["_time"] >= START]
    assert rows == [(row["_time"], row["a"], row["b"]) for row in expected.records]


async def test_rows_resume_after_a_clock_that_was_believed_comes_back():
    messages = [message(5 * n + 10**9 * (100 <= n < 200), "ab"[n % 2], n) for n in range(400)]
    assert seconds(await run(assembler(), messages, time="t"))[-70:] == list(range(1310, 2010, 10))


async def test_wait_lets_late_messages_into_their_row():
    messages = [message(s, "a", s) for s in range(1, 40)]
    messages.insert(14, message(9, "b", 7))
    for wait, first, late in (("0s", None, 1), ("5s", 7, 0)):
        step = assembler(wait=wait)
        assert (await run(step, messages, time="t")).column("b")[:2] == [first, 7]
        assert step.meter.counts["late"] == late


async def test_every_message_is_counted_or_a_dead_letter(caplog):
    messages = [message(n, "a", {"nested": 1} if n == 10 else n) for n in range(5100)]
    messages += [{"t": START, "value": 1}] + [
        m for n in range(1100) for m in (message(10**9 + 10 * n, "a", 0), message(5100, "a", 0))
    ]
    step = assembler()
    built = pipeline(step, messages, time="t")
    await built.run()
    reasons, counts = built.flows[0].dead_letters.column("reason"), step.meter.counts
    assert reasons[0] == "the message has no tag in the field 'tag'"
    assert "check its sender's clock" in reasons[-1]
    assert len(reasons) + counts["folded"] + counts["late"] + counts["other_tag"] == len(messages)
    assert outputs(built).records[1]["a_reason"] == "a is not a single value: {'nested': 1}"
    assert "no message for 'b'" in caplog.text


@pytest.mark.parametrize("units", [1, 40])
@pytest.mark.parametrize("tag", ["tag", None])
async def test_tags_are_not_taken_for_pooled_units_but_units_are(caplog, units, tag):
    messages = [
        message(n, name, 1.5, origin=f"GT-{n % units}", address=f"ns=2;s={name}", **{name: 1.5})
        for n in range(300)
        for name in "ab"
    ]
    await run([assembler(tag=tag), pupil(inputs=["a", "b"])], messages, time="t")
    assert caplog.text.count("pooled") == caplog.text.count("40 values of 'origin'") == (units > 1)


async def test_no_row_is_lost_after_an_outage():
    messages = [message(5 * n + 86_400 * (n >= 100), "ab"[n % 2], n) for n in range(200)]
    assert seconds(await run(assembler(), messages, time="t")) == [
        *range(0, 530, 10),
        *range(86_900, 87_410, 10),
    ]


@pytest.mark.parametrize("gap", [0, 86_400])
async def test_the_last_rows_are_written_once_when_the_source_ends(tmp_path, gap):
    messages = [
        message(second + gap * (second > 20) + lag, tag, second, unit=unit)
        for second in (1, 11, 21)
        for lag, tag in enumerate("ab")
        for unit in (7, 8)
    ]
    steps = [assembler(wait="5s", max_age="9s"), pupil(inputs=["a", "b"])]
    built = pipeline(steps, messages, tmp_path, time="t", key="unit")
    for _ in range(2):
        await built.run()
        rows = [row for row in outputs(built).records if row["unit"] == 8]
        assert [(row["a"], row["b"]) for row in rows] == [(1, 1), (11, 11), (21, 21)]
        assert rows[-1]["_time"] == START + 1000 * (30 + gap)
        assert rows[-1]["prediction_quality"] == "warming_up"
        assert len(set(outputs(built).column("_id"))) == 6


@pytest.mark.parametrize("size", [1, 1000])
async def test_aggregates_are_those_of_the_periods_usable_values(size):
    messages = stream(1, 300)
    for each in messages[::7]:
        each["value"] = -200
    step = assembler(aggregates={"a": ["mean", "min", "max", "sum", "std"], "*": "count"})
    sink = await run(step, source(messages, size), time="t", missing=[-200])
    assert len(sink.records) > 50
    for row in sink.records:
        own = [m for m in messages if 0 <= row["_time"] - m["t"] < 10_000]
        given = [m["value"] for m in own if m["tag"] == "a"]
        values = [value for value in given if value != -200]
        expected = {
            "a_mean": statistics.mean(values) if values else None,
            "a_min": min(values, default=None),
            "a_max": max(values, default=None),
            "a_sum": sum(values) if given == values != [] else None,
            "a_std": statistics.stdev(values) if len(values) > 1 else None,
            "b_count": sum(m["tag"] == "b" and m["value"] != -200 for m in own),
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected)
        assert all((f"{name}_reason" in row) == (value is None) for name, value in expected.items())


def gateway(second, **values):
    entries = [
        {"id": tag, "v": value, "q": value >= 0, "t": START + 1000 * (second - 4)}
        for tag, value in values.items()
    ]
    return {"t": START + 1000 * second, "values": [*entries, "stray"]}


@pytest.mark.parametrize(
    ("settings", "quality"),
    [
        ({"tag": None, "value": "values"}, None),
        ({"tag": "values.id"}, None),
        ({"tag": "values.id", "value": "values.v"}, QualityFlags(field="values.q")),
    ],
)
async def test_a_message_may_hold_a_list_of_tags_with_their_flags(settings, quality):
    messages = [gateway(0, a=1, b=2, c=3), gateway(10, a=-1), gateway(20, a=4)]
    sink = await run(assembler(**settings), messages, time="t", quality=quality)
    assert [(row["a"], row["b"]) for row in sink.records] == [(1, 2), (None, 2), (4, 2)]
    assert sink.records[1]["a_reason"] == "a has the quality flag False"


async def test_entries_may_have_times_of_their_own():
    step = assembler(tag="values.id", entry_time="values.t", wait="5s", aggregates={"a": "sum"})
    sink = await run(step, [gateway(second, a=second) for second in (8, 12, 16)], time="t")
    assert sink.column("a_sum") == [8 + 12, 16]


@pytest.mark.parametrize(
    ("settings", "hint"),
    [
        ({"tags": ["x"]}, "tags such as ['a']"),
        ({"tag": None}, "the fields t, tag, value, items (a list)"),
        ({"tag": None, "value": "items"}, "items is a list of entries such as {'node': 'a'}"),
    ],
)
async def test_a_flow_that_matches_none_of_its_tags_says_what_there_is(caplog, settings, hint):
    with pytest.raises(StreamcellError, match="no message has any of the tags") as raised:
        await run(assembler(**settings), [message(0, "a", 1, items=[{"node": "a"}])], time="t")
    assert hint in str(raised.value)
    assert hint in caplog.text


@pytest.mark.parametrize("step", [60, 0.5])
async def test_a_history_listed_tag_after_tag_is_sorted_or_named(tmp_path, caplog, step):
    messages = [message(step * n, tag, n) for tag in "ab" for n in range(100)]
    (tmp_path / "h.csv").write_text(
        "t,tag,value\n" + "".join("{t},{tag},{value}\n".format(**m) for m in messages)
    )
    options = {"every": f"{step}s", "max_age": f"{5 * step}s"}
    sink, history = MemorySink(), FileSource(path=tmp_path / "h.csv")
    await Pipeline(name="p", flows=[Flow("f", history, [Step(assembler(**options), sink)], time="t")]).run()
    assert [(row["a"], row["b"]) for row in sink.records] == [(n, n) for n in range(100)]
    assert not caplog.text
    if step == 60:
        await run(assembler(**options), messages, time="t")
        assert "listed tag after tag" in caplog.text


class Grader(Operator):
    """Gives `value` the quality that a record's `grade` names, as a model would, and doubts those with a `doubt`."""

    async def process(self, batch, state):
        batch.qualities["value"] = np.array([QUALITY_NAMES.index(g or "good") for g in batch.raw("grade")])
        batch.mark_suspect({row: why for row, why in enumerate(batch.raw("doubt")) if why})
        return batch


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize("settings", [{"tags": ["a"]}, {"tags": {"a": "value"}, "tag": None}])
@pytest.mark.parametrize(
    ("grade", "held", "served"),
    [
        ("good", 7, "good"),
        ("stale", 7, "stale"),
        ("extrapolating", 7, "extrapolating"),
        ("suspect", None, "bad_input"),
        ("warming_up", None, "warming_up"),
        ("bad_input", None, "bad_input"),
    ],
)
async def test_an_earlier_steps_value_is_held_with_its_quality_or_not_at_all(
    size, settings, grade, held, served
):
    messages = [
        message(second, "a", value, grade=own, unit=unit)
        for second, value, own in ((0, 1, "good"), (10, 7, grade), (30, 2, "good"), (35, 7, grade))
        for unit in "uv"
    ]
    labelled = [{"at": START + 1, "taken": START, "y": 1, "unit": unit} for unit in "uv"]
    steps = [Grader(), assembler(**settings), pupil(inputs=["a"])]
    messages = [each | {"at": each["t"]} for each in messages]
    sink = await run(steps, source(messages, size), time="t", key="unit", labels=labels(labelled))
    for unit in "uv":
        rows = [row for row in sink.records if row["unit"] == unit][1:]
        assert [row["a"] for row in rows] == [held, held, 2, held]
        assert [row["prediction_quality"] for row in rows] == [served, served, "good", served]
        assert rows[0].get("a_quality", "good") == grade
        assert rows[0].get("prediction_reason") == (None if grade == "good" else f"a is {grade}")


async def test_an_aggregate_has_the_worst_quality_of_its_values_and_leaves_out_suspect_ones():
    graded = [(1, "good"), (9, "extrapolating"), (2, "stale"), (50, "suspect"), (3, "good")]
    messages = [message(1 + 2 * n, "a", value, grade=grade) for n, (value, grade) in enumerate(graded)]
    step = assembler(tags=["a"], aggregates={"a": "max"})
    (row,) = (await run([Grader(), step], messages, time="t")).records
    assert (row["a"], row.get("a_quality")) == (3, None)
    assert (row["a_max"], row["a_max_quality"]) == (9, "extrapolating")


async def test_a_suspect_message_spoils_its_own_entries_and_not_the_row_that_it_completes():
    messages = [
        gateway(second, a=1) | {"doubt": "it rains" * (second in (11, 12, 13))} for second in range(1, 14)
    ]
    steps = [Grader(), assembler(tags=["a"], tag="values.id"), pupil(inputs=["a"])]
    before, during = (await run(steps, messages, time="t")).records
    assert (before["a"], before["prediction_quality"]) == (1, "warming_up")
    assert (during["a"], during["prediction_reason"]) == (None, "a is in doubt, as it rains")


async def test_a_models_output_may_be_assembled_under_its_own_name():
    samples = [{"t": START + 10_000 * n, "x": n, "y": 1} for n in range(3)]
    sink = await run([pupil(), assembler(tags=["prediction"], tag=None)], samples, time="t")
    assert sink.column("prediction_reason") == ["prediction is warming_up", None, None]
    assert [value is None for value in sink.column("prediction")] == [True, False, False]
