import logging
import threading
import time

import numpy as np
import pytest

from streamcell.connectors.memory import MemorySink
from streamcell.operators.fuzzy.model import FuzzyApproximator
from streamcell.operators.preparation.flags import QualityFlags
from streamcell.operators.rbf.model import LocalRBF
from streamcell.operators.soft_sensor.config_warnings import pooling_notice
from streamcell.operators.soft_sensor.fuzzy import FuzzyStep
from streamcell.operators.soft_sensor.rbf import RBFStep
from streamcell.stream.errors import InputError, StreamcellError
from streamcell.stream.flow import FlowInput
from tests.operators.soft_sensor.kit import (
    MINUTE,
    START,
    Pupil,
    labels,
    outputs,
    pipeline,
    pupil,
    run,
    source,
)


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    inputs = rng.random((rows, 2))
    return inputs, np.sin(3 * inputs[:, 0]) + inputs[:, 1] + 0.02 * rng.normal(size=rows)


def as_records(inputs, targets):
    return [{"a": a, "b": b, "y": y} for (a, b), y in zip(inputs.tolist(), targets.tolist(), strict=True)]


def with_labels(values, **fields):
    return [{"at": START + row * MINUTE, "x": row, "y": y, **fields} for row, y in enumerate(values)]


@pytest.mark.parametrize(("kind", "model"), [(RBFStep, LocalRBF), (FuzzyStep, FuzzyApproximator)])
async def test_each_key_gets_the_values_of_its_own_model(kind, model):
    tables = {"one": table(300, 1), "two": table(300, 2)}
    rows = zip(
        *([record | {"unit": key} for record in as_records(*t)] for key, t in tables.items()), strict=True
    )
    step = kind(inputs=["a", "b"], target="y", output="value")
    sink = await run(step, [record for pair in rows for record in pair], key="unit")
    for place, (inputs, targets) in enumerate(tables.values()):
        served = np.array(sink.column("value")[place::2], float)
        np.testing.assert_array_equal(served, model().predict_learn(inputs, targets))
    assert sink.records[0]["value_quality"] == "warming_up"
    assert sink.records[0]["value_reason"] == "too few labels have been learned"
    assert "value_reason" not in sink.records[-1]
    meter = step.meter.targets[0]
    assert (meter.scored, sum(meter.qualities.values())) == (598, 600)
    assert meter.squared_error < 0.1 * meter.hold_last_squared_error


async def test_a_late_label_is_the_same_as_a_delay():
    inputs, targets = table(300)
    samples = [{"at": 10 * row, "n": row, "a": a, "b": b} for row, (a, b) in enumerate(inputs.tolist())]
    late = [{"at": 10 * row + 305, "n": row, "y": y} for row, y in enumerate(targets.tolist())]
    sink = await run(RBFStep(inputs=["a", "b"], target="y"), samples, labels=labels(late, id="n"))
    served = np.array(sink.column("prediction"), float)
    np.testing.assert_array_equal(served, LocalRBF().predict_learn(inputs, targets, delay=30))


async def test_several_targets_each_have_their_fields_and_range():
    step = pupil(target=["y", "z"], label_range={"z": [0, 1]})
    sink = await run(step, [{"x": 1, "y": 5}, {"x": 2, "z": 5}, {"x": 3, "z": 0.5}, {"x": 4}])
    assert sink.column("prediction_y_quality") == ["warming_up", "good", "good", "good"]
    assert sink.column("prediction_z_quality") == ["warming_up"] * 3 + ["good"]


@pytest.mark.parametrize("run_length", [5, 480, 28_800])
async def test_a_held_lab_value_is_learned_once(run_length):
    results = [8.5, 8.7, 8.6, 8.5, 8.6, 8.7, 8.6, 8.5, 9.0, 8.9][: 2 if run_length > 1000 else 10]
    values = [value for value in results for _ in range(run_length)]
    values[2] = None
    step = pupil()
    await run(step, with_labels(values))
    assert [lesson[1] for lesson in step.lessons] == results


@pytest.mark.parametrize("noise", [0.0, 0.1])
async def test_a_quantised_sensor_keeps_most_of_its_labels(noise):
    rng = np.random.default_rng(0)
    values = np.round(5 * np.sin(np.arange(3000) / 40) + noise * rng.normal(size=3000))
    assert np.mean(np.diff(values) == 0) > 0.8
    step = pupil()
    await run(step, with_labels(values.tolist()))
    assert len(step.lessons) > 0.85 * len(values)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, [0, 4, 6]),
        ({"repeats": "learn"}, [0, 1, 2, 3, 4, 6]),
        ({"repeats": "skip"}, [0, 4, 6]),
        ({"new_if": "fresh"}, [0, 2, 4]),
        ({"new_if_changed": "serial"}, [0, 2, 4, 6]),
    ],
)
async def test_a_field_or_a_setting_says_when_a_label_is_new(options, rows):
    samples = with_labels([1, 1, 1, 1, 2, None, 2])
    for sample, fresh in zip(samples, [True, False, "1", "false", 1, 0, None], strict=True):
        sample |= {"fresh": fresh, "serial": f"L{sample['x'] // 2}"}
    step = pupil(**options)
    await run(step, samples)
    assert [lesson[0][0] for lesson in step.lessons] == rows


async def test_values_go_stale_without_labels_and_a_bad_clock_spoils_only_its_own_row():
    samples = with_labels([1.0, 2.0, 3.0] + [None] * 12 + [4.0, None])
    samples[2]["at"] = 4_070_908_800_000
    sink = await run(pupil(max_label_age="10m"), samples)
    assert sink.column("prediction_quality")[2:] == ["stale"] + ["good"] * 9 + ["stale"] * 4 + ["good"]
    assert sink.records[14]["prediction_reason"] == "no label within 10m"


async def test_unusable_inputs_are_named_and_never_learned():
    bad = [float("nan"), float("inf"), 1e308, None, "", "2N.5", "1_0", -200]
    samples = [{"in": {"x": x}, "y": row} for row, x in enumerate(["21.5", *bad])] + [{"y": 9.5}]
    samples += [{"in": {"x": 1}, "y": y} for y in bad]
    step = pupil(inputs=["in.x"])
    sink = await run(step, samples, missing=[-200])
    assert step.lessons == [([21.5], 0.0, None)]
    assert sink.column("prediction_quality")[1:10] == ["bad_input"] * 9
    assert sink.column("prediction_reason")[4:10] == [
        "in.x is null",
        "in.x is empty",
        "in.x is not a usable number: '2N.5'",
        "in.x is not a usable number: '1_0'",
        "in.x is -200, which marks a missing value",
        "in.x is missing",
    ]
    assert step.outcomes == {"learned": 1, "bad_input": 9, "not_a_number": 5}


@pytest.mark.parametrize(
    ("flags", "good", "bad"),
    [
        ({"field": "{}_q"}, "Good", "Bad_NotConnected"),
        ({"field": "{}_q"}, "The operation succeeded. StatusGood (0x0)", "Uncertain"),
        ({"field": "{}_q"}, True, 0),
        ({"field": "{}_q", "good": [192]}, "192", ["odd"]),
        ({"fields": {"x": "x_q", "y": "y_q"}, "good": [0]}, 0.0, 2**31),
    ],
)
async def test_a_value_with_a_bad_flag_is_not_learned_and_its_tag_is_named(flags, good, bad):
    samples = [{"x": 1, "y": 1, "x_q": good}, {"x": 1, "y": 2, "x_q": bad}, {"x": 1, "y": 3, "y_q": bad}]
    step = pupil()
    sink = await run(step, samples, quality=QualityFlags(**flags))
    assert step.lessons == [([1], 1, None)]
    assert sink.column("prediction_quality")[1:] == ["bad_input", "good"]
    assert sink.records[1]["prediction_reason"].startswith(f"x has the quality flag {bad!r}")


async def test_a_later_step_is_never_better_than_its_inputs():
    first = pupil(target="c", output="virtual", max_label_age="2m")
    second = pupil(inputs=["virtual", "w"], output="final")
    samples = with_labels(range(8), w=1.0)
    samples[1]["c"], samples[0]["w"], samples[6]["x"] = 1.0, None, None
    sink = await run([first, second], samples)
    assert list(zip(sink.column("final_quality"), sink.column("final_reason"), strict=True))[:7] == [
        ("bad_input", "w is null"),
        ("warming_up", "virtual is warming_up"),
        ("warming_up", "too few labels have been learned"),
        ("good", None),
        ("stale", "virtual is stale"),
        ("stale", "virtual is stale"),
        ("bad_input", "virtual is null: x is null"),
    ]
    assert second.lessons[0][0] == [sink.records[2]["virtual"], 1.0]
    with pytest.raises(InputError, match="reads 'virtual' before it is made"):
        pipeline([second, first], samples)


async def test_a_query_echoes_its_id_and_gives_the_plants_response_to_a_moved_input():
    # The outlet follows the valve three rows late, and a catalyst ages.
    rng = np.random.default_rng(0)
    valve, feed = np.repeat(rng.uniform(30, 70, 600), 5), np.repeat(rng.uniform(8, 12, 300), 10)
    valve[-10:], feed[-10:] = 50, 10

    def steady(valve, feed):
        return 20 * np.sqrt(valve) / feed

    outlet = steady(np.roll(valve, 3), feed) + np.linspace(0, 1, 3000) + 0.05 * rng.normal(size=3000)
    columns = enumerate(zip(valve.tolist(), feed.tolist(), outlet.tolist(), strict=True))
    samples = [{"at": row, "valve": v, "feed": f, "y": y} for row, (v, f, y) in columns]
    asked = [(50, 0), (56, 0), (50, 10), (56, 10)]
    queries = [{"at": 3000, "request": f"r{v}/{h}", "valve": v, "feed": 10, "horizon": h} for v, h in asked]
    for kind in (RBFStep, FuzzyStep):
        answers = MemorySink()
        step = kind(inputs=["valve", "feed"], target="y", output="y_hat", lags={"valve": [3]})
        await run(step, samples, queries=FlowInput(source(queries), sink=answers))
        assert answers.column("request") == ["r50/0", "r56/0", "r50/10", "r56/10"]
        now, moved_now, later, moved_later = answers.column("y_hat")
        response = steady(56, 10) - steady(50, 10)
        assert moved_later - later == pytest.approx(response, rel=0.1)
        assert abs(moved_now - now) < 0.1 * response
        assert sum(step.meter.targets[0].qualities.values()) == 3000


@pytest.mark.parametrize(("kind", "model"), [(RBFStep, LocalRBF), (FuzzyStep, FuzzyApproximator)])
async def test_every_key_starts_from_the_model_file_and_learning_can_be_off(tmp_path, kind, model):
    inputs, targets = table(200)
    trained = model().partial_fit(dict(zip("ab", inputs.T, strict=True)), {"y": targets})
    trained.save(tmp_path / "m")
    samples = [{"a": 0.5, "b": 0.5, "y": 50.0 + row, "unit": row % 2} for row in range(6)]
    step = kind(inputs=["a", "b"], target="y", output="value", model=tmp_path / "m", learn=False)
    sink = await run(step, samples, key="unit")
    assert sink.column("value")[:2] == pytest.approx([trained.predict([[0.5, 0.5]]).item()] * 2, abs=0.01)
    assert max(sink.column("value")) < 2
    assert step.meter.targets[0].labels["frozen"] == 6
    for options in ({"inputs": ["b", "a"]}, {"lags": [1]}, {"target": "z"}):
        with pytest.raises(ValueError, match="m is for the"):
            kind(**{"inputs": ["a", "b"], "target": "y", "model": tmp_path / "m"} | options)
    model().partial_fit(inputs, targets).save(tmp_path / "unnamed")
    with pytest.raises(ValueError, match="has 2 input"):
        kind(inputs=["a"], target="y", model=tmp_path / "unnamed")


async def test_one_absurd_label_does_not_swamp_the_live_error():
    step = pupil()
    await run(step, with_labels([1.0, 2.0, 3.0, 1e38, 4.0, 5.0]))
    assert (step.meter.targets[0].scored, step.meter.targets[0].hold_last_squared_error) == (3, 3.0)


async def test_a_misspelt_input_stops_a_new_flow_and_a_misspelt_target_is_reported(caplog):
    with pytest.raises(StreamcellError, match="needs the input 'X'"):
        await run(pupil(inputs=["X"]), with_labels([1.0] * 200))
    await run(pupil(target="Y", freeze_if="stop"), with_labels([1.0] * 1100))
    assert "none of the first 1,000 records has the target 'Y'; did you mean 'y'?" in caplog.text
    assert "found no field 'stop'" in caplog.text


async def test_damaged_state_is_refused_by_name():
    step = pupil(dead_time="1m")
    dumped = step.dump_state(step.new_state("k"))
    dumped["join"]["pending"] = {"label": np.ones(1), "where": np.ones(1), "kind": np.full(1, 7)}
    with pytest.raises(StreamcellError, match="not valid for key 'k'"):
        step.load_state("k", dumped)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (lambda row: {"unit": row % 40}, "40 values of 'unit'"),
        (lambda row: {"tags": {"loc": f"GT-{row % 40}"}}, "40 values of 'tags.loc'"),
        (lambda row: {"DeviceId": "ab"[row // 150]}, "2 values of 'DeviceId'"),
        (lambda row: {"shift": "ABC"[row // 20 % 3], "serial": f"S{row}", "count": row % 7, "unit": 1}, None),
        (lambda row: {"status": "ab"[row % 2], "quoted": f"{row % 9}.5", "stamp": f"{row % 24}:00"}, None),
    ],
)
async def test_units_without_a_key_are_reported_as_pooled(caplog, fields, named):
    samples = [{"x": row % 5, "y": 1.0, **fields(row)} for row in range(300)]
    built = pipeline([pupil(), pupil(output="again")], samples)
    with caplog.at_level(logging.WARNING):
        await built.run()
    notice = pooling_notice(built.flows[0], samples)
    assert len(outputs(built).records) == 300
    assert caplog.text.count("pooled") == bool(named)
    assert notice is None if named is None else named in notice and "set key = " in notice


async def test_a_deciding_model_gives_classes_and_learns_labels_that_are_classes(tmp_path):
    inputs, targets = table(150)
    grades = np.where(targets > 1.2, "high", "low").tolist()
    model = FuzzyApproximator(latent=True, max_rules=2).fit(dict(zip("ab", inputs.T, strict=True)), grades)
    model.save(tmp_path / "m")
    samples = [
        record | {"y": grade} for record, grade in zip(as_records(inputs, targets), grades, strict=True)
    ]
    samples[0]["y"] = "other"
    step = FuzzyStep(inputs=["a", "b"], target="y", model=tmp_path / "m", repeats="learn")
    sink = await run(step, samples)
    assert np.mean(np.array(sink.column("virtual_decision")) == grades) > 0.85
    meter = step.meter.targets[0]
    assert (meter.labels["not_a_number"], meter.scored) == (1, 0)
    assert meter.labels["learned"] > 140
    with pytest.raises(ValueError, match="has its own max_rules, 2"):
        FuzzyStep(inputs=["a", "b"], target="y", model=tmp_path / "m", max_rules=8)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(RBFStep, {"solver": "hdh"}), (FuzzyStep, {"method": "net2"}), (FuzzyStep, {"method": "hlm"})],
)
async def test_the_published_methods_learn_late_labels(kind, options):
    inputs, targets = table(300)
    samples = [{"at": 10 * row, "n": row, "a": a, "b": b} for row, (a, b) in enumerate(inputs.tolist())]
    late = [{"at": 10 * row + 55, "n": row, "y": y} for row, y in enumerate(targets.tolist())]
    step = kind(inputs=["a", "b"], target="y", output="value", **options)
    sink = await run(step, samples, labels=labels(late, id="n"))
    expected = step.template.clone().predict_learn(inputs, targets, delay=5)
    np.testing.assert_array_equal(np.array(sink.column("value"), float), expected)


async def test_after_a_slow_batch_even_small_ones_leave_the_event_loop_free(monkeypatch):
    threads, advance = [], Pupil.advance

    def slow_once(*arguments):
        threads.append(threading.current_thread())
        time.sleep(0.06 * (len(threads) == 1))
        return advance(*arguments)

    monkeypatch.setattr(Pupil, "advance", slow_once)
    await run(pupil(), source(with_labels([1.0, 2.0, 3.0]), 1))
    assert [thread is threading.current_thread() for thread in threads] == [True, False, False]
