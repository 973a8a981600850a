"""The first release wrote the state beside this file, by running `pipeline` to `STOP`."""

import math
import shutil
from pathlib import Path

import pytest

import streamcell as sc

ROWS, STOP = 260, 181
UNITS = ("sound", "spoiled")


def truth(row):
    return 2 * math.sin(row / 9) + math.cos(row / 4)


def pipeline(state_dir, rows):
    """Lots joined by id. One label is ahead of its lot, and that of the unit "late" ahead of any sample."""
    samples, labels = [], [(0, {"unit": "late", "lot": 1, "y": 7.0})]
    for row in range(ROWS):
        for unit in UNITS:
            a = 3.4e38 if unit == "spoiled" and row in (20, 21) else math.sin(row / 9)
            samples.append((row, {"unit": unit, "lot": row // 2, "a": a, "b": math.cos(row / 4)}))
            if row % 2:
                lot = {"unit": unit, "lot": row // 2, "y": (truth(row - 1) + truth(row)) / 2}
                labels.append((170 if row == 191 else row + 10, lot))
        if row in (200, 201, 202):
            samples.append((row, {"unit": "late", "lot": row // 2 - 99, "a": 0.0, "b": 0.0}))

    def source(timed):
        timed = sorted((pair for pair in timed if pair[0] < rows), key=lambda pair: pair[0])
        return sc.MemorySource([record for _, record in timed], times=[60_000 * row for row, _ in timed])

    step = sc.FuzzyStep(inputs=["a", "b"], target="y", max_waiting=40)
    flow = sc.Flow(
        "f",
        source(samples),
        [sc.Step(step, sc.MemorySink())],
        key="unit",
        labels=sc.FlowInput(source(labels), id="lot"),
        dead_letters=sc.MemorySink(),
    )
    return sc.Pipeline(name="lots", flows=[flow], state_dir=state_dir)


async def test_waiting_samples_and_labels_of_version_1_are_joined_and_a_spoiled_key_stops_nothing(tmp_path):
    shutil.copy(Path(__file__).with_name("lots-version-1.state"), tmp_path / "lots.f.state")
    resumed = pipeline(tmp_path, ROWS)
    await resumed.run()
    (step,) = resumed.flows[0].steps
    outcomes = step.operator.meter.targets[0].labels
    # Each unit had the labels of 85 of its 125 lots.
    assert (outcomes["learned"] + outcomes["suspect"], outcomes["unmatched"]) == (2 * 40 + 1, 0)
    values = {
        unit: [r["virtual"] for r in step.sink.records if r["unit"] == unit] for unit in (*UNITS, "late")
    }
    assert values["sound"] == pytest.approx(list(map(truth, range(STOP, ROWS))), abs=0.2)
    assert values["spoiled"][-20:] == pytest.approx(list(map(truth, range(ROWS - 20, ROWS))), abs=0.3)
    assert values["late"] == [None, None, pytest.approx(7)]
