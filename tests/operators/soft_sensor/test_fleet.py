"""`share`, `scores` and drift."""

import asyncio
import re

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from streamcell import FuzzyStep, LocalRBF, MemorySink, RBFStep, load_pipeline
from streamcell.cli import main
from streamcell.monitoring.metrics import read_flows
from streamcell.operators.soft_sensor.drift import BLANK_DRIFT, BLANK_FLEET, follow_drift
from streamcell.operators.soft_sensor.layouts import BLANK_LABEL, LEARNED, filled
from tests.operators.soft_sensor.kit import MINUTE, START, labels, outputs, pipeline, pupil, run, source

NOISE = 0.1


def pumps(units, rounds, seed=0, every=2):
    rng = np.random.default_rng(seed)
    flow, speed = rng.random((2, rounds, units))
    truth = 8 * np.tanh(3 * flow - 1) + 3 * flow * speed + rng.normal(0, 2, units)
    return flow, speed, truth, np.where((np.arange(rounds)[:, None] + np.arange(units)) % every, np.nan, 0)


def as_records(flow, speed, truth, gaps, seed=1):
    given = truth + gaps + np.random.default_rng(seed).normal(0, NOISE, truth.shape)
    return [
        {
            "at": START + row * MINUTE,
            "unit": f"p{unit}",
            "flow": flow[row, unit].item(),
            "speed": speed[row, unit].item(),
        }
        | ({} if np.isnan(given[row, unit]) else {"y": given[row, unit].item()})
        for row, unit in np.ndindex(truth.shape)
    ]


def step_of(kind=RBFStep, **settings):
    return kind(inputs=["flow", "speed"], target="y", output="v", **settings)


@pytest.mark.parametrize("kind", [RBFStep, FuzzyStep])
async def test_units_learn_from_each_other_and_a_new_one_is_served_at_once(kind):
    plant = pumps(40, 30)
    records, truth = as_records(*plant), plant[2]
    for record in records[5::40]:
        record["y"] = 1e6 * record["flow"]
    new = [{"at": START + 99 * MINUTE, "unit": "new", "flow": 0.5, "speed": 0.5}]
    errors = []
    for share in (False, True):
        sink = await run(step_of(kind, share=share), records + new, key="unit")
        served = np.array(sink.column("v")[:-1], float).reshape(truth.shape)
        errors.append(np.sqrt(np.mean(np.delete(served - truth, 5, axis=1)[20:] ** 2)))
    assert errors[1] < min(0.3 * errors[0], 2 * NOISE)
    first = sink.records[-1]
    assert first["v"] == pytest.approx(8 * np.tanh(0.5) + 0.75, abs=1)
    assert 1 < first["v_std"] < 4


async def test_the_unit_that_drifts_is_named_while_the_fleet_follows_the_season(caplog):
    flow, speed, truth, gaps = pumps(30, 60, every=1)
    truth += 10 * NOISE * np.sin(np.arange(60) / 12)[:, None]
    truth[45:, 17] -= 5 * NOISE
    scores, counts = MemorySink(), []
    built = pipeline(step_of(share=True, scores=scores), as_records(flow, speed, truth, gaps), key="unit")
    built.flows[0].meter.watchers.append(
        lambda *_: counts.append(read_flows(built.flows)["drifting_keys", "f", "v"])
    )
    await built.run()
    flagged = [
        (record["key"], (record["_time"] - START) // MINUTE)
        for record in scores.records
        if record["drifting"]
    ]
    assert {key for key, _ in flagged} == {"p17"}
    assert 45 <= flagged[0][1] < 55
    assert max(scores.records[-30:], key=lambda record: abs(record["drift"]))["key"] == "p17"
    assert (counts[0], counts[-1]) == (0, 1)
    assert "the offset of 'p17' has moved by more than noise explains" in caplog.text
    served = np.array(outputs(built).column("v"), float).reshape(truth.shape)
    assert abs(np.mean(served[55:, 17] - truth[55:, 17])) < 2 * NOISE


def test_healthy_units_raise_under_one_alarm_in_a_thousand_labels_wild_ones_included():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(50):
        offsets = rng.normal(size=200) + 1e6 * (rng.random(200) < 0.01) * (np.arange(200) > 15)
        given = filled(BLANK_LABEL, 200, label=offsets, value=0, offset=0, outcome=LEARNED)
        follow_drift(BLANK_DRIFT.copy()[0], BLANK_FLEET.copy()[0], given, True)
        alarms += np.count_nonzero(np.diff(given["is_drifting"].astype(int)) > 0)
    assert alarms < 10


@pytest.mark.parametrize("shift", [0.0, 0.2])
async def test_one_key_drifts_only_if_its_plant_moves(shift):
    """Exact labels have no noise to measure by, and the model learns these again with another offset."""
    rows, scores = np.arange(700), MemorySink()
    a, b = rows % 17 / 17, rows % 23 / 23
    samples = np.column_stack([a, b, a + b * b + shift * (rows >= 650)]).tolist()
    step = RBFStep(inputs=["a", "b"], target="y", scores=scores)
    await run(step, [dict(zip("aby", sample, strict=True)) for sample in samples])
    flagged = np.flatnonzero(scores.column("drifting"))
    assert 650 <= flagged[0] < 660 if shift else not len(flagged)


def test_errors_that_last_for_some_labels_are_no_drift():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        errors = lfilter([1], [1, -0.85], rng.normal(size=200))
        given = filled(BLANK_LABEL, 200, label=errors, value=0, offset=0, outcome=LEARNED)
        follow_drift(BLANK_DRIFT.copy()[0], BLANK_FLEET.copy()[0], given, True)
        alarms += np.count_nonzero(np.diff(given["is_drifting"].astype(int)) > 0)
    assert alarms < 20


async def test_scores_have_each_label_beside_what_was_served_for_it():
    samples = [{"at": START + row * MINUTE, "x": None if row == 6 else row} for row in range(20)]
    reports = [(1, 1.0), (4, 2.0), (4, 2.0), (4, 2.5), (5, 99.0), (6, 3.0), (7, "<0.05"), (-60, 4.0)]
    late = [
        {"at": START + (2 if row == 1 else 15) * MINUTE, "taken": START + row * MINUTE, "y": y}
        for row, y in reports
    ]
    scores = MemorySink()
    sink = await run(pupil(scores=scores, label_range=[0, 9], tolerance="1s"), samples, labels=labels(late))
    assert scores.column("outcome") == [
        "learned", "learned", "repeated", "corrected", "out_of_range", "bad_input", "not_a_number", "unmatched"
    ]  # fmt: skip
    assert scores.column("_time") == [START + row * MINUTE for row, _ in reports]
    served = sink.records[4]["prediction"]
    assert scores.records[1] == {
        "_id": "labels:1#0",
        "_time": START + 4 * MINUTE,
        "key": None,
        "target": "y",
        "label": 2.0,
        "value": served,
        "deviation": 0.0,
        "quality": "good",
        "residual": 2.0 - served,
        "outcome": "learned",
        "offset": 0.0,
        "drift": 0.0,
        "drifting": False,
    }


async def test_delayed_labels_are_scored_when_the_source_ends():
    scores = MemorySink()
    step = pupil(delay=3, scores=scores)
    await run(step, source([{"x": row, "y": row / 2} for row in range(8)], 3))
    assert scores.column("label") == [row / 2 for row in range(8)]
    assert len(set(scores.column("_id"))) == 8
    assert step.outcomes == {"learned": 8}


def test_the_state_commands_rank_the_units_and_move_the_shared_model(tmp_path, monkeypatch, capsys):
    def command(*arguments):
        with pytest.raises(SystemExit):
            main(["state", *arguments])
        return "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    flow, speed, truth, gaps = pumps(12, 50, every=1)
    truth[40:, 7] += 10 * NOISE
    pd.DataFrame(as_records(flow, speed, truth, gaps)).to_csv("pumps.csv", index=False)
    (tmp_path / "p.toml").write_text("""
        name = "p"
        state_dir = "state"
        [flows.f]
        source = { type = "file", path = "pumps.csv" }
        key = "unit"
        [[flows.f.steps]]
        type = "rbf"
        inputs = ["flow", "speed"]
        target = "y"
        share = true
        scores = { type = "file", path = "scores.csv" }
        sink = { type = "file", path = "out.jsonl" }
    """)
    asyncio.run(load_pipeline("p.toml").run())
    assert len(pd.read_csv("scores.csv")) == 600
    ranked = re.findall(r"'(p\d+)': .*?(drifting)?$", command("list", "p.toml", "--keys"), re.MULTILINE)
    assert ranked[0] == ("p7", "drifting")
    assert [is_drifting for _, is_drifting in ranked[1:]] == [""] * 11
    assert "leave out --key" in command("export", "p.toml", "f", "m", "--step", "prediction", "--key", "p1")
    command("export", "p.toml", "f", "m", "--step", "prediction")
    low, high = LocalRBF.load("m").predict([[0.2, 0.5], [0.6, 0.5]], horizon=1000)
    assert high - low == pytest.approx(8 * (np.tanh(0.8) - np.tanh(-0.4)) + 0.6, abs=0.2)
    assert "Imported" in command("import", "p.toml", "f", "m", "--step", "prediction", "--yes")
    assert "0 key(s) that share a model" in command("list", "p.toml")
