import numpy as np
import pytest
from scipy import ndimage

from streamcell.operators.cellular.model import SOCeNN
from streamcell.operators.cellular.network import CellularNetwork
from streamcell.operators.cellular.training import thesis


def test_the_101_weights_are_a_case_of_the_general_network():
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.3, thesis.WEIGHTS).astype("f4")
    inputs, outputs = rng.uniform(-1, 1, (2, 30, 4, 4)).astype("f4")
    regressors = thesis.regressors(inputs, outputs)
    after_one_step = thesis.network_of(weights).settle(inputs, outputs, max_time=1, time_step=1).state
    np.testing.assert_allclose(regressors @ weights, after_one_step, atol=1e-4)
    assert np.linalg.matrix_rank(regressors.reshape(-1, thesis.WEIGHTS), tol=1e-3) == 81


def test_the_projection_makes_settled_outputs_bipolar():
    rng = np.random.default_rng(1)
    weights = rng.normal(0, 0.03, thesis.WEIGHTS).astype("f4")
    inputs = rng.uniform(-1, 1, (6, 6))
    assert np.abs(thesis.network_of(weights).settle(inputs, max_time=500).output).min() < 0.5
    thesis.keep_bipolar(weights)
    assert np.abs(thesis.network_of(weights).settle(inputs, max_time=500).output).min() > 0.99


@pytest.mark.parametrize("method", thesis.RULES)
def test_each_rule_learns_outlines_that_survive_saving(method, tmp_path):
    trained = SOCeNN.train(method, seed=1)
    inputs, wanted = thesis.binary_shapes(np.random.default_rng(1), 5)
    error = np.sum((wanted - trained.network.settle(inputs).output) ** 2) / 2
    assert error == pytest.approx(trained.training["error"], abs=1e-3)
    assert error <= 10
    assert trained.network.a2.any() == trained.network.b2.any() == (thesis.RULES[method].order == 2)

    trained.save(tmp_path / "net")
    loaded = SOCeNN.load(tmp_path / "net")
    disc = np.hypot(*np.indices((40, 40)) - 19.5) < 12
    frame = np.where(disc, 0, 255).astype(np.uint8)
    edges, outline = loaded.edges(frame), disc & ~ndimage.binary_erosion(disc)
    assert np.array_equal(edges, trained.edges(frame))
    assert ndimage.distance_transform_edt(~outline)[edges].max() <= 2
    assert edges.sum() > 0.7 * outline.sum()
    assert not any(loaded.edges(np.full((9, 9), grey, np.uint8)).any() for grey in (0, 100, 128, 255))


def test_the_genetic_rule_keeps_to_its_decimal_code():
    for method, limit in (("ga", 9.99), ("gaso", 99.99)):
        network = SOCeNN.train(method, steps=3).network
        weights = np.concatenate([network.a1, network.b1, network.a2.ravel(), network.b2.ravel()])
        evolved = weights[np.abs(weights) > 1.5]
        assert 0.3 * limit < np.abs(evolved).max() <= limit + 1e-4


def test_a_seed_repeats_and_a_short_budget_is_reported():
    first, again = (SOCeNN.train("garpla", steps=2, seed=5) for _ in range(2))
    assert np.array_equal(first.network.b1, again.network.b1)
    assert first.training["steps"] == 2
    assert first.training["error"] > first.training["goal"] == 10


def test_thick_outputs_are_thinned_and_stay_connected():
    copier = SOCeNN(CellularNetwork(b1=[0, 0, 0, 0, 3, 0, 0, 0, 0]))
    ring = np.abs(np.hypot(*np.indices((50, 60)) - 25) - 15) < 4
    frame = np.where(ring, 10, 240).astype(np.uint8) + np.indices(ring.shape).sum(axis=0).astype(np.uint8) % 2
    assert np.array_equal(copier.strength(frame) > 127, ring)
    edges = copier.edges(frame)
    assert not (edges[1:, 1:] & edges[:-1, 1:] & edges[1:, :-1] & edges[:-1, :-1]).any()
    assert (ndimage.label(edges, np.ones((3, 3)))[1], ndimage.label(~edges)[1]) == (1, 2)
