"""The models' layers, as a flow's settings and records show them."""

import asyncio

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from streamcell import FlowInput, FuzzyStep, InputError, LocalRBF, MemorySink, Operator, RBFStep, backtest
from tests.operators.soft_sensor.kit import MINUTE, START, labels, pipeline, pupil, run, source

BOTH = pytest.mark.parametrize("kind", [RBFStep, FuzzyStep], ids=["rbf", "fuzzy"])
DEAD_TIME, KEPT, NOISE = 10, 0.8, 0.05


def plant(rows=1500, every=5, seed=0):
    """y = 2 a - b, where a acts through a dead time and a lag. `idle` does nothing."""
    rng = np.random.default_rng(seed)
    a, b, idle = lfilter([0.44], [1, -0.9], rng.normal(size=(3, rows)))
    truth = 2 * lfilter([0] * DEAD_TIME + [1 - KEPT], [1, -KEPT], a) - b
    records = [
        {"at": START + row * MINUTE, "a": a[row], "b": b[row], "idle": idle[row]} for row in range(rows)
    ]
    for row in range(0, rows, every):
        records[row]["y"] = truth[row] + NOISE * rng.normal()
    return [
        {name: value if name == "at" else float(value) for name, value in r.items()} for r in records
    ], truth


def step_of(kind, **settings):
    return kind(**{"inputs": ["a", "b", "idle"], "target": "y", "output": "v"} | settings)


def numbers(sink, name):
    return np.array(sink.column(name), float)


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


@BOTH
async def test_dead_times_are_found_and_extras_forecasts_and_queries_follow_them(kind):
    records, truth = plant()
    extras = ["gains", "steady", "offset", "contributions"]
    step, answers = step_of(kind, extras=extras, forecast=[DEAD_TIME // 2, 100]), MemorySink()
    last = {name: records[-1][name] for name in ("at", "a", "b", "idle")}
    queries = [
        last | {"a": last["a"] + move, "horizon": horizon} for horizon in (0, 200) for move in (0, 0.5)
    ]
    sink = await run(step, records, queries=FlowInput(source(queries), sink=answers))
    late = slice(1000, None)
    values, deviations = numbers(sink, "v")[late], numbers(sink, "v_std")[late]
    assert rms(values - truth[late]) < 2 * NOISE
    assert np.mean(np.abs(values - truth[late]) < 2 * deviations) > 0.9
    assert sink.column("v_quality")[late].count("good") > 490
    gains = [np.median(numbers(sink, f"v_gain_{name}")[late]) for name in step.inputs]
    assert gains == pytest.approx([2, -1, 0], abs=0.15)
    steady = np.array([2 * record["a"] - record["b"] for record in records])
    for name in ("v_steady", "v_ahead_100"):
        assert rms(numbers(sink, name)[late] - steady[late]) < 0.15 * steady.std()
    assert (numbers(sink, "v_ahead_5_std")[late] > 0).all()
    assert np.abs(numbers(sink, "v_offset")[late]).max() < 0.3
    assert np.corrcoef(numbers(sink, "v_contribution_b")[late], numbers(sink, "b")[late])[0, 1] < -0.95
    now, moved_now, later, moved_later = answers.column("v")
    assert (moved_now - now, moved_later - later) == pytest.approx((0, 1), abs=0.12)


@BOTH
async def test_a_faulty_input_is_named_and_one_that_is_not_used_costs_nothing(kind):
    records, _ = plant()
    for record in records[1200:1300]:
        record["b"] = records[1199]["b"]
    records[1000]["a"], records[1100]["b"], records[1150]["idle"] = 9.5, None, None
    step = step_of(kind, input_range={"a": [-9, 9]})
    sink = await run(step, records)
    told = list(zip(sink.column("v_quality"), sink.column("v_reason"), strict=True))
    assert ("suspect", "a is outside its input_range") in told[1000 : 1001 + DEAD_TIME]
    assert told[1100] == ("bad_input", "b is null")
    assert told[1150] == ("good", None)
    assert set(told[1230:1300]) == {("suspect", "b has stood still for far longer than it ever did")}
    meter = step.meter.targets[0]
    assert meter.qualities["suspect"] == sink.column("v_quality").count("suspect")
    assert meter.labels["suspect"] >= 14


@BOTH
async def test_the_value_keeps_to_output_range_and_a_stated_gain_holds_against_the_data(kind, caplog):
    step = step_of(kind, output_range=[-1, 1.5], gains={"b": "+"}, extras=["gains"])
    sink = await run(step, plant(800)[0])
    assert (np.nanmin(numbers(sink, "v")), np.nanmax(numbers(sink, "v"))) == (-1, 1.5)
    assert np.nanmin(numbers(sink, "v_gain_b")) >= 0
    assert "the data pull against the stated gain of b on y" in caplog.text


@BOTH
async def test_a_ramp_spreads_what_a_label_changes(kind):
    rng = np.random.default_rng(0)
    records = [{"at": START + row * MINUTE, "a": np.sin(row / 50).item()} for row in range(1500)]
    for row in range(0, 1500, 30):
        records[row]["y"] = records[row]["a"] + 0.05 * rng.normal() + 2 * (row > 1000)
    steps = [
        kind(inputs=["a"], target="y", output=name, ramp=ramp, forecast=[5], extras=["steady"])
        for name, ramp in (("now", 0), ("slow", "20m"))
    ]
    sink = await run(steps, records)
    for suffix in ("", "_ahead_5", "_steady"):
        jumps = [np.abs(np.diff(numbers(sink, name + suffix)[900:])).max() for name in ("now", "slow")]
        assert jumps[1] < 0.15 * jumps[0]
    assert sink.records[-1]["slow"] == pytest.approx(records[-1]["a"] + 2, abs=0.2)


async def test_an_input_range_in_other_units_is_named_while_nothing_is_learned():
    records = [{"at": START + row * MINUTE, "a": 50 + row % 7, "y": row % 7} for row in range(60)]
    sink = await run([RBFStep(inputs=["a"], target="y", output="v", input_range={"a": [0, 1]})], records)
    assert (sink.records[-1]["v_quality"], sink.records[-1]["v_reason"]) == (
        "warming_up", "a is outside its input_range",
    )  # fmt: skip
    with pytest.raises(InputError, match="check the `input_range` of a"):
        await asyncio.to_thread(backtest, pd.DataFrame(records)[["a", "y"]], "y", input_range={"a": [0, 1]})


async def test_a_model_that_may_not_learn_is_suspect_while_the_labels_contradict_it(tmp_path):
    rng = np.random.default_rng(0)
    inputs = rng.random(230)
    labels = rng.normal(inputs, 0.05) + 3 * np.isin(range(230), [205, *range(210, 220)])
    LocalRBF().fit({"a": inputs[:200]}, labels[:200]).save(tmp_path / "m")
    step = RBFStep(inputs=["a"], target="y", output="v", model=tmp_path / "m", learn=False)
    records = [{"at": START + row * MINUTE, "a": inputs[row], "y": labels[row]} for row in range(200, 230)]
    sink = await run([step], records)
    assert [row for row, name in enumerate(sink.column("v_quality")) if name != "good"] == [*range(13, 26)]
    assert "set not to learn" in sink.records[15]["v_reason"]


async def test_a_unit_that_does_not_fit_its_fleet_stays_suspect():
    rng = np.random.default_rng(0)
    records = []
    for row in range(3200):
        unit, a = row % 8, rng.normal()
        records.append({"at": START + row * MINUTE, "unit": unit, "a": a})
        if row // 8 % 4 == 0:
            records[-1]["y"] = rng.normal(unit + a * (1 + (unit == 0)), 0.05)
    sink = await run([RBFStep(inputs=["a"], target="y", output="v", share=True)], records, key="unit")
    qualities = np.reshape(sink.column("v_quality"), (-1, 8))[200:]
    assert set(qualities[:, 0]) == {"suspect"}
    assert np.mean(qualities[:, 1:] == "good") > 0.98


class Doubter(Operator):
    async def process(self, batch, state):
        batch.mark_suspect({row: "the camera is blocked" for row, x in enumerate(batch.raw("x")) if x == 3})
        return batch


async def test_a_row_that_an_earlier_step_doubts_is_suspect_and_teaches_nothing():
    samples = [{"at": START + row * MINUTE, "x": row} for row in range(30)]
    late = [{"at": START + 20 * MINUTE, "taken": START + row * MINUTE, "y": row / 10} for row in (1, 3)]
    prompt, joined, averaged = pupil(), pupil(), pupil(window="3m")
    sink = await run([Doubter(), prompt], [sample | {"y": sample["x"] / 10} for sample in samples[:5]])
    assert (sink.records[3]["prediction_quality"], sink.records[3]["prediction_reason"]) == (
        "suspect",
        "the camera is blocked",
    )
    assert [lesson[0] for lesson in prompt.lessons] == [[0], [1], [2], [4]]
    for step in (joined, averaged):
        await run([Doubter(), step], samples, labels=labels(late))
    assert (joined.lessons, joined.outcomes) == ([([1], 0.1, None)], {"learned": 1, "suspect": 1})
    assert averaged.lessons[1] == ([1.5], 0.3, None)


@BOTH
async def test_categories_are_learned_as_they_come_and_kept_in_a_model_file(kind, tmp_path):
    rng, levels = np.random.default_rng(0), {"A": 0, 7: 3, "new": -2}
    grades = [list(levels)[row // 20 % (2 if row < 400 else 3)] for row in range(1000)]
    records = [{"a": a, "grade": grade} for a, grade in zip(rng.random(1000).tolist(), grades, strict=True)]
    truth = np.array([2 * record["a"] + levels[record["grade"]] for record in records])
    for row in range(0, 1000, 3):
        records[row]["y"] = truth[row].item() + 0.02 * rng.normal()
    records += [{"a": 0.5, "grade": grade} for grade in ("7", None, "one too many")]
    settings = {"inputs": ["grade", "a"], "target": "y", "output": "v", "categories": {"grade": 3}}
    step = kind(**settings)
    built, kept = pipeline(step, records), []
    meter = built.flows[0].meter
    meter.watchers.append(lambda name, _: kept.append(meter.tasks[0].states[name].peek("")))
    await built.run()
    sink = built.flows[0].steps[0].sink
    assert rms(numbers(sink, "v")[800:1000] - truth[800:]) < 0.1
    assert sink.records[grades.index("new")]["v_quality"] != "good"
    assert sink.records[-3]["v"] == pytest.approx(4, abs=0.1)
    assert sink.column("v_quality")[-2:] == ["bad_input"] * 2
    assert sink.records[-1]["v_reason"].endswith("allow more with categories = { grade = 6 }")

    model = step.model_from(kept[-1])
    assert model.input_names == ["grade=A", "grade=7", "grade=new", "a"]
    model.save(tmp_path / "m")
    again = await run(kind(**settings, model=tmp_path / "m"), [{"a": 0.5, "grade": "new"}])
    assert again.records[0]["v"] == pytest.approx(-1, abs=0.15)


@pytest.mark.slow
@BOTH
async def test_a_step_takes_a_thousand_inputs(kind):
    rng = np.random.default_rng(0)
    names, inputs = [f"t{number}" for number in range(1000)], rng.normal(size=(600, 1000))
    truth = 2 * inputs[:, 700] - np.roll(inputs[:, 3], 4)
    records = [dict(zip(names, row, strict=True)) for row in inputs.tolist()]
    for row in range(0, 600, 2):
        records[row]["y"] = truth[row].item() + NOISE * rng.normal()
    sink = await run(kind(inputs=names, target="y", output="v"), records)
    assert rms(numbers(sink, "v")[450:] - truth[450:]) < 0.2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gains": {"c": "+"}}, "gains names 'c', which is not one of the numeric inputs"),
        ({"gains": {"a": [2, 1]}}, "gains"),
        ({"input_range": {"a": [0, 1]}, "categories": ["a"]}, "not one of the numeric inputs"),
        ({"output_range": [1, 0]}, r"\[lowest, highest\]"),
        ({"categories": ["grade"]}, "categories names 'grade', which is not one of the inputs"),
        ({"inputs": [f"t{n}" for n in range(600)], "lags": [1]}, "has 1,200 inputs; the limit is 1,000"),
        ({"share": True}, "needs a `key`"),
        ({"delay": 3, "dead_time": "5m"}, "`delay` counts rows"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        pipeline(step_of(RBFStep, **settings), [])
