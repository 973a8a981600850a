"""A user's own model as a step."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from streamcell import FlowInput, FuzzyStep, MemorySink, ModelStep, RBFStep, check_step
from tests.operators.soft_sensor.kit import MINUTE, START, labels, run, source

EXAMPLE = Path(__file__).parents[3] / "examples" / "plugins" / "river_step.py"


def plant(rows=400):
    rng = np.random.default_rng(0)
    inputs = rng.random((rows, 2))
    truth = 3 * inputs[:, 0] - inputs[:, 1]
    samples = [{"at": START + row * MINUTE, "a": a, "b": b} for row, (a, b) in enumerate(inputs.tolist())]
    late = [
        {"at": sample["at"] + 5 * MINUTE, "taken": sample["at"], "y": y + 0.05 * rng.normal()}
        for sample, y in zip(samples, truth.tolist(), strict=True)
    ]
    return samples, late, truth


async def test_a_river_model_gets_the_join_qualities_a_deviation_and_scores():
    samples, late, truth = plant()
    samples[390]["a"], samples[392]["a"], samples[394]["b"] = None, 2.0, -1.0
    scores = MemorySink()
    step = runpy.run_path(str(EXAMPLE))["RiverStep"](
        inputs=["a", "b"],
        target="y",
        output="v",
        scores=scores,
        input_range={"b": [0, 1]},
        output_range=[-5, 4],
    )
    sink = await run(step, samples, labels=labels(late))
    served = np.array(sink.column("v"), float)
    assert np.abs(served - truth)[300:390].max() < 0.1
    assert sink.records[389]["v_std"] == pytest.approx(0.06, abs=0.03)
    assert sink.column("v_quality")[:17] == ["warming_up"] * 15 + ["good"] * 2
    assert [(record["v_quality"], record["v_reason"]) for record in sink.records[390:395:2]] == [
        ("bad_input", "a is null"),
        ("extrapolating", "a lies outside what has been learned"),
        ("suspect", "b is outside its input_range"),
    ]
    assert served[392] == 4
    assert scores.column("outcome")[394] == "suspect"
    assert step.meter.targets[0].squared_error < 0.2 * step.meter.targets[0].hold_last_squared_error


class Counter:
    """Its answers change it, and it sometimes has none."""

    def __init__(self, asked=0):
        self.asked = asked

    def predict_one(self, x):
        self.asked += 1
        return {3: None, 4: float("inf")}.get(self.asked, self.asked)

    def learn_one(self, x, y):
        pass


class CounterStep(ModelStep):
    def new_model(self):
        return Counter()

    def dump_model(self, model):
        return model.asked

    def load_model(self, dumped):
        return Counter(dumped)


async def test_a_null_is_never_good_and_a_query_leaves_no_trace_in_a_model_that_notes_it():
    samples, answers = [{"at": 10 * row, "x": 1, "y": row / 2} for row in range(7)], MemorySink()
    queries = FlowInput(source([{"at": 15, "x": 1}] * 2), sink=answers)
    sink = await run(CounterStep(inputs=["x"], target="y", warm_up_labels=1), samples, queries=queries)
    assert sink.column("prediction") == [None, 1, 2, None, None, 5, 6]
    assert [quality == "good" for quality in sink.column("prediction_quality")] == [0, 1, 1, 0, 0, 1, 1]
    assert answers.column("prediction") == [2, 2]


@pytest.mark.parametrize("kind", [None, RBFStep, FuzzyStep], ids=["river", "rbf", "fuzzy"])
def test_a_model_step_keeps_the_engines_contract(kind):
    samples, late, _ = plant(50)
    samples, late = (
        [record | {"unit": row % 2} for row, record in enumerate(each)] for each in (samples, late)
    )
    settings = {"share": True} if kind is RBFStep else {}
    kind = kind or runpy.run_path(str(EXAMPLE))["RiverStep"]
    results = check_step(
        lambda: kind(inputs=["a", "b"], target="y", output="v", lags=[1], **settings),
        samples,
        key="unit",
        time="at",
        labels=labels(late),
    )
    assert results[-1]["v"] is not None
