"""Flows in which a value could be called good and be far outside its deviation."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.plants import lagged, measured, wander
from streamcell import RBFStep, backtest
from tests.operators.soft_sensor.kit import MINUTE, START, run


def frame(rows, seed=0):
    """With its true value in `truth`."""
    random = np.random.default_rng(seed)
    a, b = wander(random, rows, 0.985, 2).T
    truth = 20 + 2 * lagged(a, 10, 8) - lagged(b, 3, 5)
    table = {"at": START + MINUTE * np.arange(rows), "a": a, "b": b, "truth": truth}
    return pd.DataFrame(table | {"y": measured(random, truth, 0.1, 30)})


def records_of(table):
    return [
        {name: value for name, value in row.items() if value == value} for row in table.to_dict("records")
    ]


def joined(table, taken, arrived, results, **options):
    lab = pd.DataFrame({"taken": START + MINUTE * taken, "arrived": START + MINUTE * arrived, "y": results})
    lab = lab.sort_values("arrived", kind="stable")
    found = backtest(
        table[["at", "a", "b"]], "y", time="at", labels=lab, sampled="taken", arrived="arrived", **options
    )
    return pd.DataFrame(found.predictions)


def covered(values, deviations, qualities, truth):
    is_good = np.asarray(qualities) == "good"
    errors = np.abs(np.asarray(values, float) - np.asarray(truth))
    return np.mean((errors < 2 * np.asarray(deviations, float))[is_good])


def test_a_row_is_less_sure_than_the_composite_samples_that_taught_it():
    table, taken = frame(24_000), np.arange(240, 24_000, 240)
    results = np.random.default_rng(0).normal(table.truth.rolling(240).mean()[taken], 0.1)
    found = joined(table, taken, taken + 30, results, window="4h")[12_000:]
    assert covered(found.value, found.deviation, found.quality, table.truth[12_000:]) > 0.9
    assert found.deviation.median() < 0.5 * table.truth.std()


def test_old_results_that_come_late_do_not_undo_a_shift():
    table, taken = frame(6000), np.arange(30, 6000, 30)
    table.loc[4000:, "truth"] += 3
    arrived = np.where((taken > 3700) & (taken < 4000), 5000, taken + 10)
    found = joined(table, taken, arrived, table.y[taken].to_numpy() + 3 * (taken >= 4000))
    assert np.abs(found.value - table.truth)[4900:].max() < 0.5


@pytest.mark.parametrize("code", [0, -9999])
async def test_a_fleet_whose_analyser_was_down_at_first_is_not_harmed(code):
    units = [frame(1500, unit).assign(unit=unit) for unit in range(8)]
    table = pd.concat(units).sort_values("at", kind="stable", ignore_index=True)
    table.loc[:1000, "y"] = table.y[:1001] * 0 + code
    sink = await run(
        [RBFStep(inputs=["a", "b"], target="y", output="v", share=True)], records_of(table), key="unit"
    )
    found = pd.DataFrame(sink.records)[8000:]
    assert covered(found.v, found.v_std, found.v_quality, found.truth) > 0.95
    assert found.v_std.median() < 0.2


async def test_the_deviation_takes_up_what_a_removed_input_explained(tmp_path):
    records = records_of(frame(4300))
    await run([RBFStep(inputs=["a", "b"], target="y", output="v")], records[:4000], state_dir=tmp_path)
    sink = await run([RBFStep(inputs=["b"], target="y", output="v")], records, state_dir=tmp_path)
    found = pd.DataFrame(sink.records)[:60]
    assert np.mean(np.abs(found.v - found.truth) < 3 * found.v_std) > 0.95


async def test_what_lies_ahead_is_not_good_beyond_the_labels_while_the_value_still_is():
    table = frame(4030)
    table.loc[4000:, "a"] = np.minimum(table.a[4000:] + np.arange(30) / 3, 7)
    options = {"inputs": ["a", "b"], "target": "y"}
    steps = [RBFStep(**options, output="v", extras=["steady"]), RBFStep(**options, output="w", forecast=[40])]
    found = pd.DataFrame((await run(steps, records_of(table))).records)
    far = found[(found.a > 5.5) & (found.v_quality == "good")]
    assert len(far) >= 5
    assert far.v_steady.isna().all()
    assert set(far.w_quality) == {"extrapolating"}
    assert found.v_steady[2000:4000].notna().mean() > 0.98
