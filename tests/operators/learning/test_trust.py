"""Plants on which a value could look sure and be wrong, or be right and look unsure."""

import numpy as np
import pytest

from benchmarks.bench_situations import layered
from benchmarks.plants import Plant, lagged, measured, rmse, wander
from streamcell import FuzzyApproximator, LocalRBF
from streamcell.stream.quality import GOOD

pytestmark = pytest.mark.parametrize("make", [LocalRBF, FuzzyApproximator])


def plant(rows, every):
    """Two inputs with dead times and gains of 1 and -2, and a function that gives the truth and labels for them."""
    random = np.random.default_rng(0)
    inputs = wander(random, rows, 0.985, 2) * [2, 1] + [50, 10]

    def outputs():
        truth = lagged(inputs[:, 0], 10, 8) - 2 * lagged(inputs[:, 1], 3, 5)
        return truth, measured(random, truth, 0.1, every)

    return inputs, outputs


@pytest.mark.parametrize("seed", range(4))
def test_rounded_labels_make_no_bound_but_a_floor_among_them_does(make, seed):
    random = np.random.default_rng(seed)
    inputs, model, floored = random.normal(size=(300, 2)), make(dynamics="off"), make(dynamics="off")
    labels = np.round(random.normal(inputs[:, 0] - inputs[:, 1], 0.1) / 2) * 2
    model.predict_learn(inputs, labels)
    assert model.predict([[3, -3]]).item() > labels.max() or model.qualities([[3, -3]]) != ["good"]
    floored.predict_learn(inputs, np.maximum(labels, 0))
    assert floored.predict(inputs).min() == 0


def test_inputs_under_ratio_control_are_known_only_in_that_ratio(make):
    random, model = np.random.default_rng(0), make()
    flow = wander(random, 4000, 0.98)[:, 0]
    inputs = np.column_stack([flow, random.normal(0.5 * flow, 0.002)])
    model.predict_learn(inputs, measured(random, inputs @ [1, -1], 0.05, 20))
    asked = [[1, 0.5], [1, -0.5]]
    values, deviations = model.predict(asked, return_std=True)
    assert list(model.qualities(asked)) == ["good", "extrapolating"]
    assert deviations[0] < 0.1
    assert abs(values[1] - 1.5) < 2 * deviations[1]
    assert all(effect.is_unexcited for effect in model.effects().values())


def test_a_tie_is_seen_through_a_dead_time_and_ends_once_labels_show_both_gains(make):
    (inputs, outputs), random = plant(14_000, 30), np.random.default_rng(1)
    inputs[:6000, 1] = random.normal(10 + (inputs[:6000, 0] - 50) / 4, 0.005)
    truth, labels = outputs()
    labels[6000:6500] = np.nan
    values, qualities = layered(make)(Plant(inputs, truth, labels, 0.1, 30, 10))
    assert np.mean(((np.abs(values - truth) > 1) & (qualities == GOOD))[6000:6500]) < 0.05
    assert np.mean(qualities[12_000:] == GOOD) > 0.98
    assert rmse((values - truth)[12_000:]) < 0.3


@pytest.mark.parametrize("every", [1, 10])
def test_ties_and_a_dead_start_come_out_alike_through_saves(make, every, tmp_path):
    inputs, outputs = plant(3000, every)
    inputs[:2000, 1] = inputs[:2000, 0] / 5
    labels, model, parts = outputs()[1] * (np.arange(3000) >= 100), make(), []
    for start in range(0, 3000, 137):
        parts.append(
            model.predict_learn(inputs[start : start + 137], labels[start : start + 137], 5, return_std=True)
        )
        model.save(tmp_path / "model")
        model = make.load(tmp_path / "model")
    np.testing.assert_array_equal(np.hstack(parts), make().predict_learn(inputs, labels, 5, return_std=True))


def test_an_input_that_starts_late_gets_its_gain_and_its_dead_time(make):
    (inputs, outputs), model = plant(12_000, 1), make()
    inputs[:8000, 0] = 50
    model.predict_learn(inputs, outputs()[1], 20)
    effect = model.effects()[0]
    assert (effect.gain, effect.dead_time) == (pytest.approx(1, abs=0.1), pytest.approx(10, abs=2))
    assert list(model.qualities([[np.nan, 10]])) == ["bad_input"]


def test_a_transmitter_in_new_units_is_learned_again_however_old_the_model(make):
    (inputs, outputs), model = plant(36_000, 40), make()
    truth, labels = outputs()
    inputs[24_000:, 0] = 1.8 * inputs[24_000:, 0] + 32
    values = model.predict_learn(inputs, labels, 20)
    assert rmse((values - truth)[32_000:]) < 0.4 * truth.std()


def test_a_history_that_begins_with_a_dead_analyser_does_no_lasting_harm(make):
    inputs, outputs = plant(10_000, 40)
    truth, labels = outputs()
    labels[:3000] *= 0
    assert rmse((make().predict_learn(inputs, labels, 20) - truth)[8000:]) < 0.1


def test_a_tag_that_updates_slowly_is_no_new_combination(make):
    inputs, outputs = plant(9000, 1)
    truth, labels = outputs()
    inputs[:, 0] = inputs[::30, 0].repeat(30)
    qualities = layered(make)(Plant(inputs, truth, labels, 0.1, 1, 20))[1]
    assert np.mean(qualities[2000:] == GOOD) > 0.98
