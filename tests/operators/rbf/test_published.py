"""HDH and QHDH against the thesis's own steps in plain NumPy."""

import numpy as np
import pytest

from streamcell.operators.rbf.model import LocalRBF
from streamcell.operators.rbf.published import network as n
from streamcell.stream.errors import InputError

BUMPS = {
    "gaussian": lambda ratio: np.exp(-ratio),
    "inverse_multiquadric": lambda ratio: (1 + ratio) ** -0.5,
    "cauchy": lambda ratio: 1 / (1 + ratio),
}


def thesis(X):
    return X[:, 0] ** 2 * X[:, 1] + np.sin(X[:, 1] + X[:, 2] + 1) + 4


def scattered(count, seed=0):
    X = np.random.default_rng(seed).random((count, 3)) * [3, 4, 5]
    return X, thesis(X)


def grid(side):
    X = np.indices((side,) * 3).reshape(3, -1).T * [3, 4, 5] / (side - 1)
    return X, thesis(X)


def squares(A, B):
    return ((A[:, None] - B) ** 2).sum(axis=2)


def dense(network, kernel="gaussian", units=1):
    X = network.nodes[:, n.INPUTS :] * units
    return BUMPS[kernel](squares(X, X) / network.nodes[:, n.RADIUS] ** 2)


@pytest.mark.parametrize("kernel", BUMPS)
@pytest.mark.parametrize(("seed", "q", "alpha"), [(0, 0.9, 0.9), (1, 0.5, 0.7)])
def test_hdh_equals_the_published_steps(kernel, seed, q, alpha):
    X, y = scattered(60, seed)
    model = LocalRBF("hdh", kernel=kernel, q=q, alpha=alpha).fit(X, y)
    (network,) = model.learners[0].networks

    radii = np.full(60, 120 ** (-1 / 3))
    for node, distances in enumerate(squares(X, X)):
        while BUMPS[kernel](distances / radii[node] ** 2).sum() - 1 <= q:
            radii[node] /= alpha
        while BUMPS[kernel](distances / radii[node] ** 2).sum() - 1 > q:
            radii[node] *= alpha
    np.testing.assert_allclose(network.nodes[:, n.RADIUS], radii)

    exact = np.linalg.solve(dense(network, kernel), y - y.mean())
    assert np.abs(network.nodes[:, n.WEIGHT] - exact).sum() <= model.error_bound() <= 1e-6
    points, _ = scattered(50, 9)
    expected = y.mean() + BUMPS[kernel](squares(points, X) / radii**2) @ exact
    np.testing.assert_allclose(model.predict(points), expected, atol=model.error_bound(), rtol=0)


def test_qhdh_has_one_radius_in_grid_steps():
    X, y = grid(7)
    model = LocalRBF("qhdh", region_size=343).fit(X, y)
    (network,) = model.learners[0].networks
    matrix = dense(network, units=6 / np.array([3, 4, 5]))
    assert np.ptp(network.nodes[:, n.RADIUS]) == 0
    assert matrix.sum(axis=0).max() - 1 == pytest.approx(0.9, abs=1e-6)
    exact = np.linalg.solve(matrix, y - y.mean())
    assert np.abs(network.nodes[:, n.WEIGHT] - exact).sum() <= model.error_bound() <= 1e-6


@pytest.mark.parametrize(("solver", "table"), [("hdh", scattered(343)), ("qhdh", grid(7))])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_local_networks_interpolate_in_bounded_boxes(solver, table, method):
    order = np.random.default_rng(0).permutation(343)
    X, y = table[0][order], table[1][order]
    model = getattr(LocalRBF(solver, region_size=40), method)(X, y)
    np.testing.assert_allclose(model.predict(X), y, atol=1e-6, rtol=0)
    for region in model.regions():
        assert region.nodes == ((region.low < X) & (region.high >= X)).all(axis=1).sum() <= 40


def test_a_new_node_retrains_only_its_box_and_keeps_the_column_bound():
    model = LocalRBF("hdh", region_size=50).fit(*scattered(300))
    before = [network.nodes.copy() for network in model.learners[0].networks]
    model.partial_fit(*scattered(1, seed=5))
    pairs = zip(before, model.learners[0].networks, strict=True)
    ((old, network),) = [(old, new) for old, new in pairs if not np.array_equal(old, new.nodes)]
    assert dense(network).sum(axis=0).max() <= 1.9
    assert (network.nodes[:-1, n.RADIUS] <= old[:, n.RADIUS]).all()
    assert (network.nodes[:-1, n.RADIUS] == old[:, n.RADIUS]).mean() > 0.7


@pytest.mark.parametrize("solver", ["hdh", "qhdh"])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_repeated_points_merge(solver, method):
    X = np.tile([[0.3, 1.0], [0.1 + 0.2, 1.0]], (50, 1))
    model = getattr(LocalRBF(solver), method)(X, np.tile([9.0, 11.0], 50))
    assert model.predict(X[:1]) == pytest.approx(10)
    assert [region.nodes for region in model.regions()] == [1]


def test_the_memory_cap_holds():
    X = np.random.default_rng(0).random((400, 100))
    model = LocalRBF("hdh", max_megabytes=0.25, region_size=16).partial_fit(X, X[:, 0])
    assert 200_000 < model.learners[0].nbytes <= 250_000
    assert model.predict(X[-1:]) == pytest.approx(X[-1, 0], abs=1e-6)
    with pytest.raises(InputError, match="raise max_megabytes"):
        model.fit(X, X[:, 0])


def test_qhdh_refuses_scattered_nodes():
    with pytest.raises(InputError, match="evenly spaced grid"):
        LocalRBF("qhdh").fit(*scattered(50))


@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "svd"},
        {"solver": "qhdh", "kernel": "cauchy"},
        {"solver": "hdh", "kernel": "multiquadric"},
        {"solver": "hdh", "q": 1},
        {"solver": "hdh", "region_size": 2.5},
        {"region_size": 50},
        {"max_megabytes": "64"},
    ],
)
def test_a_wrong_setting_is_named(settings):
    with pytest.raises(InputError, match=list(settings)[-1]):
        LocalRBF(**settings)
