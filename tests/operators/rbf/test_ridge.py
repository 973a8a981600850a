"""What the default solver promises beyond the shared contract."""

import doctest

import numpy as np
import pytest
from scipy.signal import lfilter

from streamcell.operators.rbf import model as model_module
from streamcell.operators.rbf import regions as r
from streamcell.operators.rbf.model import LocalRBF
from streamcell.stream import stored
from streamcell.stream.errors import InputError


def friedman(count, seed=0, noise=1.0):
    random = np.random.default_rng(seed)
    X = random.random((count, 10))
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3] + 5 * X[:, 4]
    return X, y + noise * random.normal(size=count)


def plant(count, seed=0, drift=0.03):
    """Slowly moving inputs, and a label whose offset wanders."""
    random = np.random.default_rng(seed)
    X = lfilter([0.2], [1, -0.98], random.normal(size=(count, 4)), axis=0)
    return X, 2 * X[:, 0] + np.sin(X[:, 1]) + np.cumsum(random.normal(0, drift, count)) + random.normal(
        0, 0.05, count
    )


def rmse(values, labels):
    return np.sqrt(np.mean((values - labels) ** 2))


def copy_of(model):
    state = stored.unpack(stored.pack("state", 1, model.learners[0].state()), "state", 1, "the test")
    return model.clone().adopt([model.restore_learner(state)], None, None)


def test_the_docstring_example_runs():
    assert doctest.testmod(model_module) == (0, 4)


def test_a_smooth_function_is_learned_almost_exactly():
    X = np.random.default_rng(0).random((3000, 3)) * [3, 4, 5]
    y = X[:, 0] ** 2 * X[:, 1] + np.sin(X[:, 1] + X[:, 2] + 1) + 4
    assert rmse(LocalRBF().fit(X[:2000], y[:2000]).predict(X[2000:]), y[2000:]) < 5e-4


def test_a_grid_is_interpolated_between_its_planes():
    X = np.vstack(
        [np.indices((15,) * 3).reshape(3, -1).T / 14, np.random.default_rng(0).random((500, 3))]
    ) * [3, 4, 5]
    y = X[:, 0] ** 2 * X[:, 1] + np.sin(X[:, 1] + X[:, 2] + 1) + 4
    assert rmse(LocalRBF().fit(X[:3375], y[:3375]).predict(X[3375:]), y[3375:]) < 0.005


def test_irrelevant_inputs_are_found_within_a_few_hundred_labels():
    X, y = friedman(600)
    model = LocalRBF()
    assert rmse(model.predict_learn(X, y)[300:], y[300:]) < 1.3
    shares = np.array(list(model.relevance().values()))
    assert shares[:5].min() > 0.03 > shares[5:].sum()


@pytest.mark.parametrize("delay", [0, 30])
@pytest.mark.parametrize("noise", ["even", "heavy", "uneven"])
def test_intervals_cover(delay, noise):
    (X, y), random = friedman(3000, noise=0), np.random.default_rng(1)
    y += {"even": 1, "heavy": random.lognormal(size=3000), "uneven": 3 * X[:, 0]}[noise] * random.normal(
        size=3000
    )
    values, deviations = LocalRBF().predict_learn(X, y, delay, return_std=True)
    assert 0.93 < np.mean((np.abs(values - y) < 1.96 * deviations)[300:]) < 0.97


def test_intervals_cover_after_fit():
    X, y = friedman(4000)
    values, deviations = LocalRBF().fit(X[:3000], y[:3000]).predict(X[3000:], return_std=True)
    assert 0.92 < np.mean(np.abs(values - y[3000:]) < 1.96 * deviations) < 0.98


def test_the_surface_is_continuous_across_regions():
    model = LocalRBF().partial_fit(*friedman(4000))
    assert len(model.regions()) > 20

    def largest_jump(steps):
        return np.abs(np.diff(model.predict(np.linspace(np.zeros(10), np.ones(10), steps)))).max()

    assert largest_jump(200_000) < 0.12 * largest_jump(20_000)


@pytest.mark.parametrize(("delay", "every", "ratio"), [(0, 1, 0.3), (30, 1, 0.2), (20, 50, 0.3)])
def test_drift_is_followed_whenever_labels_come(delay, every, ratio):
    X, y = plant(6000)
    labels = np.where(np.arange(6000) % every, np.nan, y)
    rows = np.arange(1000, 6000)
    held = y[(rows - delay - 1) // every * every]
    assert rmse(LocalRBF().predict_learn(X, labels, delay)[rows], y[rows]) < ratio * rmse(held, y[rows])


def test_a_plants_dynamics_are_learned_without_lags():
    random = np.random.default_rng(0)
    X = random.normal(size=(3000, 2))
    y = lfilter([0, 0, 0.2], [1, -0.8], X[:, 0]) + random.normal(0, 0.02, 3000)
    assert rmse(LocalRBF().predict_learn(X, y, delay=30)[1000:], y[1000:]) < 0.3 * y.std()


@pytest.mark.parametrize("delay", [0, 30])
@pytest.mark.parametrize("seed", range(3))
def test_the_response_to_a_moved_input_is_the_plants(seed, delay):
    X, y = plant(4000, seed)
    model = LocalRBF()
    model.predict_learn(X, y, delay)
    low, high = model.predict(X[-1] + [[-0.5, 0, 0, 0], [0.5, 0, 0, 0]])
    assert high - low == pytest.approx(2, rel=0.1)


def test_the_last_label_fades_when_labels_stop():
    X, y = plant(3000, drift=0)
    y += lfilter([0.1], [1, -0.95], np.random.default_rng(1).normal(size=3000))
    y[1990:2000] += np.linspace(0, 1.5, 10)
    labels = np.where(np.arange(3000) < 2000, y, np.nan)
    values, deviations = LocalRBF().predict_learn(X, labels, return_std=True)
    assert rmse(values[2200:], y[2200:]) < 0.6
    assert deviations[2200:].mean() > 2 * deviations[1500:1990].mean()


def test_a_model_taught_with_prompt_labels_adapts_to_late_ones():
    X, y = plant(4000)
    switched = LocalRBF().partial_fit(X[:3000], y[:3000]).predict_learn(X[3000:], y[3000:], delay=30)
    always = LocalRBF().predict_learn(X, y, delay=30)
    assert rmse(switched[100:], y[3100:]) < 1.3 * rmse(always[3100:], y[3100:])


def test_a_valve_that_starts_to_move_is_learned():
    X, y = friedman(6000)
    X[:5000, 9] = 0.5
    y += 20 * X[:, 9]
    model = LocalRBF()
    assert rmse(model.predict_learn(X, y)[-300:], y[-300:]) < 1.5
    assert set(model.qualities(X[-100:])) == {"good"}


def test_a_wild_input_does_no_lasting_harm():
    X, y = friedman(1500)
    X[[100, 700], [0, 3]] = 1e9, -1e90
    assert rmse(LocalRBF().predict_learn(X, y)[710:], y[710:]) < 1.3


def test_a_few_settings_repeated_for_ever_stay_in_a_few_regions():
    random = np.random.default_rng(0)
    X = random.integers(2, size=(8000, 2)).astype(float)
    model = LocalRBF().partial_fit(X, 5 * (X[:, 0] != X[:, 1]) + random.normal(size=8000))
    np.testing.assert_allclose(model.predict([[0, 0], [0, 1], [1, 0], [1, 1]]), [0, 5, 5, 0], atol=0.4)
    assert len(model.regions()) == 4


def test_a_wandering_stream_stays_accurate_within_its_memory_and_restores_exactly():
    random = np.random.default_rng(0)
    X = random.random((30_000, 2)) + np.arange(30_000)[:, None] / 3000
    y = np.sin(6 * X[:, 0]) * np.cos(5 * X[:, 1]) + random.normal(0, 0.05, 30_000)
    model = LocalRBF(max_megabytes=1).partial_fit(X[:25_000], y[:25_000])
    copy, values = copy_of(model), model.predict_learn(X[25_000:], y[25_000:])
    np.testing.assert_array_equal(copy.predict_learn(X[25_000:], y[25_000:]), values)
    assert rmse(values, y[25_000:]) < 0.075
    assert 0.7e6 < model.learners[0].nbytes <= 1e6
    # Regions have followed the stream, and are not left where it began.
    assert sum(region.high.min() > 7 for region in model.regions()) > len(model.regions()) / 3


@pytest.mark.parametrize("n_inputs", [1, 10])
def test_regions_tile_the_space(n_inputs):
    X, y = friedman(3000)
    X, y = (X, y) if n_inputs == 10 else (X[:, :1], np.sin(6 * X[:, 0]))
    regions = LocalRBF().partial_fit(X, y).regions()
    owners = sum(((region.low < X) & (region.high >= X)).all(axis=1) for region in regions)
    assert set(owners) == {1}
    assert sum(region.nodes for region in regions) >= 3000


@pytest.mark.parametrize("n_inputs", [1, 100, 200])
def test_any_number_of_inputs(n_inputs):
    X = np.random.default_rng(0).normal(size=(700, n_inputs))
    y = np.tanh(X[:, 0]) + 0.5 * X[:, -1]
    assert rmse(LocalRBF().predict_learn(X, y)[500:], y[500:]) < 0.1 * y.std()


# A power of two leaves every digit as it is. Rounding can tip the choice between candidates that do equally well.
@pytest.mark.parametrize("scale", [2.0**-200, 2.0**200])
def test_extreme_units(scale):
    X, y = friedman(500)
    scaled = LocalRBF().predict_learn(X * scale, y / scale) * scale
    np.testing.assert_allclose(scaled[1:], LocalRBF().predict_learn(X, y)[1:], atol=1e-9)


def test_a_constant_label_is_returned():
    values, deviations = LocalRBF().predict_learn(friedman(600)[0], np.full(600, 7.3), return_std=True)
    np.testing.assert_allclose(values[1:], 7.3)
    assert deviations[2:].max() < 1e-6


@pytest.mark.parametrize(("column", "value"), [(0, 10), (2, 1), (3, -99), (r.COUNT, 5000), (r.GENERATION, 2)])
def test_a_damaged_tree_is_refused_before_a_kernel_reads_it(column, value):
    model = LocalRBF().partial_fit(*friedman(900))
    state = model.learners[0].state()
    state["core"]["surface"]["forest"]["tree"][1, column] = value
    with pytest.raises(InputError, match="do not fit together"):
        model.restore_learner(state)


def test_nothing_compiles_after_warm_up():
    from numba.core import event

    LocalRBF().warm_up()
    X, y = friedman(3000)
    with event.install_recorder("numba:compile") as recorder:
        model = LocalRBF(max_megabytes=1).partial_fit(np.asfortranarray(X * 99).astype(int), y)
        copy_of(model).predict(X[::2]), model.relevance(), model.fit(X[:50], y[:50])
    assert not recorder.buffer


def test_fit_learns_rare_events_and_leaves_out_a_wild_label():
    X = friedman(3000)[0][:, :2]
    assert LocalRBF().fit(X, X[:, 0] > 0.97).predict([[0.99, 0.5], [0.5, 0.5]]) == pytest.approx(
        [1, 0], abs=0.1
    )
    y = 8.5 + X[:, 0]
    y[7] = 85
    model = LocalRBF().fit(X, y)
    assert model.predict(X[7:8]) == pytest.approx(8.5 + X[7, 0], abs=1e-3)
    assert model.partial_fit(X[:1], [85]).learners[0].labels_held == 2


@pytest.mark.parametrize("count", [1, 2, 5, 13])
def test_fit_on_a_tiny_table_and_then_a_stream(count):
    X, y = friedman(400)
    model = LocalRBF().fit(X[:count], y[:count])
    assert np.isfinite(model.predict(X, return_std=True)).all()
    assert rmse(model.predict_learn(X[count:], y[count:])[-100:], y[-100:]) < 1.5


def test_a_smaller_memory_cap_is_applied_to_stored_state_and_keeps_what_was_learned():
    (X, y), small = friedman(1200), LocalRBF(max_megabytes=1)
    learner = small.restore_learner(LocalRBF().partial_fit(X[:900], y[:900]).learners[0].state())
    assert learner.surface.nbytes < 1e6
    assert rmse(small.adopt([learner], None, None).predict(X[900:]), y[900:]) < 1.4
