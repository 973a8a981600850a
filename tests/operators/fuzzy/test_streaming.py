"""Tuned rules in a stream, beyond the contract that every sample model passes."""

import copy

import numpy as np
import pytest

from streamcell import FuzzyApproximator
from streamcell.operators.fuzzy import rebuilding
from streamcell.stream.errors import InputError


def rmse(values, labels):
    return np.sqrt(np.mean((values - labels) ** 2))


def response(X):
    return 2 * X[:, 0] + X[:, 1] ** 2 + np.sin(2 * X[:, 2])


def plant(count, seed=0, drift=0.01):
    """Set points that are held for 20 rows, and a level that wanders."""
    random = np.random.default_rng(seed)
    X = random.normal(np.repeat(random.uniform(-1, 1, (count // 20, 3)), 20, axis=0), 0.05)
    return X, random.normal(response(X) + np.cumsum(random.normal(0, drift, count)), 0.05)


@pytest.mark.parametrize("delay", [0, 30])
def test_a_moved_input_gets_the_true_response_on_a_drifting_plant(delay):
    X, y = plant(5000)
    model = FuzzyApproximator()
    model.predict_learn(X, y, delay)
    points = 0.7 * X[-400:]
    for move in 0.2 * np.eye(3):
        truth = response(points + move) - response(points)
        predicted = model.predict(points + move, horizon=500) - model.predict(points, horizon=500)
        assert predicted @ truth / (truth @ truth) == pytest.approx(1, abs=0.1)


def test_sparse_late_labels_beat_holding_the_last_and_any_plane():
    X, y = plant(10_000)
    values = FuzzyApproximator().predict_learn(X, np.where(np.arange(10_000) % 50, np.nan, y), delay=20)
    design = np.column_stack([X, np.ones(10_000)])[1000:]
    plane = design @ np.linalg.lstsq(design, y[1000:])[0]
    held = y[(np.arange(1000, 10_000) - 21) // 50 * 50]
    assert rmse(values[1000:], y[1000:]) < 0.9 * min(rmse(plane, y[1000:]), rmse(held, y[1000:]))


def test_very_sparse_labels_get_a_full_training(monkeypatch):
    X = np.random.default_rng(0).uniform(-1, 1, (300, 3))
    hasty = FuzzyApproximator().partial_fit(X[:90], response(X[:90]))
    monkeypatch.setattr(rebuilding, "_ROWS_FOR_TRAINING", 50)
    thorough = FuzzyApproximator().partial_fit(X[:90], response(X[:90]))
    assert rmse(thorough.predict(X), response(X)) < 0.8 * rmse(hasty.predict(X), response(X))


def test_a_trained_model_goes_on_learning_and_is_guarded_at_once():
    X, y = plant(3000, drift=0)
    model = FuzzyApproximator().fit(X[:1000], y[:1000])
    frozen, shifted = model.predict(X[1000:]), y[1000:] + 0.5 * (np.arange(2000) >= 1000)
    values = model.predict_learn(X[1000:], np.append(85.0, shifted[1:]))
    np.testing.assert_array_equal(values[:2], frozen[:2])
    assert rmse(values[:1000], shifted[:1000]) < 1.05 * rmse(frozen[:1000], shifted[:1000])
    assert rmse(values[1050:], shifted[1050:]) < 0.1


def test_when_labels_stop_the_last_one_fades():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(3000, 2)), np.sin(np.arange(3000) / 40)
    model = FuzzyApproximator().partial_fit(X[:2953], y[:2953])
    values = model.predict_learn(X, np.full(3000, np.nan))
    assert values[0] == pytest.approx(y[2952], abs=0.05)
    assert abs(values[-100:].mean()) < 0.75 * abs(y[2952])


@pytest.mark.parametrize("seed", [0, 7, 10])
def test_an_input_that_stood_still_does_not_wind_up_and_is_learned_once_it_moves(seed):
    random = np.random.default_rng(seed)
    X = random.uniform(-1, 1, (31_000, 3))
    X[500:30_000, 2] = 0.3
    y = random.normal(response(X), 0.05)
    model = FuzzyApproximator()
    values = model.predict_learn(X, y)
    assert np.abs(values - y)[30_000:].max() < 1
    assert rmse(values[-200:], y[-200:]) < 0.2
    assert model.learners[0].surface.nbytes < 300_000
    assert model.learners[0].nbytes < 2_000_000  # with the archive of labels


def test_inputs_that_move_to_new_ground_are_followed():
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (4000, 2)) + 40 * (np.arange(4000) >= 3000)[:, None]
    y = random.normal(X[:, 0] - X[:, 1], 0.05)
    model = FuzzyApproximator()
    assert rmse(model.predict_learn(X, y)[-500:], y[-500:]) < 0.1
    assert set(model.qualities(X[-50:])) == {"good"}


@pytest.mark.parametrize("inputs", [1, 15, 16, 100])
def test_any_number_of_inputs(inputs):
    X = np.random.default_rng(0).normal(size=(900, inputs))
    y = X.sum(axis=1) / np.sqrt(inputs) + 0.2 * np.abs(X[:, 0])
    assert rmse(FuzzyApproximator().predict_learn(X, y)[-200:], y[-200:]) < 0.2


def test_state_whose_parts_do_not_fit_is_refused():
    model = FuzzyApproximator().partial_fit(*plant(200))
    whole = model.learners[0].state()
    state = whole["core"]["surface"]
    assert state["rebuild"]

    def restore(surface):
        model.restore_learner(whole | {"core": whole["core"] | {"surface": surface}})

    for name, value in state.items():
        for spoiled in (value[:-1], value[..., :-1]) if isinstance(value, np.ndarray) else ():
            with pytest.raises(InputError, match="stored"):
                restore(state | {name: spoiled})
        with pytest.raises(InputError, match="stored"):
            restore(state | {name: None})
    damaged = copy.deepcopy(state)
    damaged["rebuild"]["job"]["rules"] = np.zeros((1, 9, 6))
    with pytest.raises(InputError, match="stored"):
        restore(damaged)
