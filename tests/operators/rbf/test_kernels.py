"""The ridge solver's kernels against dense NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamcell.operators.learning import factor
from streamcell.operators.learning.factor import padded
from streamcell.operators.rbf import basis as b
from streamcell.operators.rbf import regions as r
from streamcell.operators.rbf import tuning
from streamcell.operators.rbf.model import LocalRBF

seeded = settings(max_examples=20, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32)


def table(seed, count, n_inputs):
    random = np.random.default_rng(seed)
    X = random.lognormal(0, 0.7, (count, n_inputs))
    return X, np.sin(X[:, 0]) + np.cumsum(random.normal(0, 0.05, count)) + random.normal(0, 0.1, count)


def reference(basis, A, rows_a, B, rows_b):
    """The covariance and the trend at A, straight from the formulas."""
    fields, n_inputs = b.columns(basis), A.shape[1]
    own = fields[:, :n_inputs]

    def place(X):
        v = (X - own[b.PIVOT]) * own[b.PER_REACH]
        mixed = own[b.Z_MIX] * (X - own[b.CENTRE]) * own[b.PER_SCALE] + own[b.W_MIX] * v / (1 + np.abs(v))
        return np.hstack([mixed, mixed @ own[b.PROJECTION :].T])

    def e(x):
        return (1 + x / 8) ** -8

    squares, t = (place(A)[:, None] - place(B)) ** 2, np.abs(rows_a[:, None] - rows_b)
    m = np.sqrt(squares @ fields[b.MATERN_WEIGHT])
    G, M = e(squares @ fields[b.GAUSSIAN_WEIGHT]), e(m) * (1 + basis[b.SMOOTHNESS] * m / (1 + m / 8))
    k = basis[b.A0] + basis[b.AG] * G + basis[b.AM] * M + basis[b.AH] * e(m**2 / 2)
    k += (basis[b.B0] + basis[b.BG] * G + basis[b.BM] * M) * e(basis[b.SLOW] * t)
    z = (np.clip(A, own[b.LOW], own[b.HIGH]) - own[b.CENTRE]) * own[b.PER_SCALE]
    return k + basis[b.PASSING] * e(basis[b.FAST] * t), basis[b.LEVEL] + z @ own[b.TREND]


@seeded
@given(seeds, st.integers(1, 70))
def test_a_growing_factor_solves_like_numpy(seed, count):
    random = np.random.default_rng(seed)
    root, targets = random.normal(size=(count, count)), random.normal(size=count)
    matrix = root @ root.T + 0.1 * np.eye(count)
    rows = np.pad(matrix, [(0, 0), (0, padded(count) - count)])
    stored = np.full(factor.factor_size(padded(count)), np.nan)
    weights, out = np.full((2, padded(count)), np.nan)
    for row in range(count):
        factor.extend(stored, row, rows[row], matrix[row, row], 1e-9, targets[row], weights, out)
    np.testing.assert_allclose(weights[:count], np.linalg.solve(matrix, targets), atol=1e-9)
    factor.inverse_diagonal(stored, count, out)
    np.testing.assert_allclose(out[:count], np.diag(np.linalg.inv(matrix)))


@seeded
@given(seeds, st.integers(13, 150), st.integers(1, 12))
def test_a_region_is_a_dense_gaussian_process(seed, count, n_inputs):
    X, y = table(seed, count, n_inputs)
    surface = LocalRBF().partial_fit(X, y).learners[0].surface.forest
    basis, nodes = surface.bases[surface.generation], surface.nodes(0)
    inputs, rows = nodes[:, r.NODE_INPUTS :], nodes[:, r.NODE_ROW]
    matrix, trend = reference(basis, inputs, rows, inputs, rows)
    inverse = np.linalg.inv(matrix + basis[b.NOISE] * np.eye(len(nodes)))
    errors, variances = surface.left_out(0)
    np.testing.assert_allclose(variances, 1 / np.diag(inverse), rtol=1e-6)
    np.testing.assert_allclose(errors, inverse @ (nodes[:, r.NODE_LABEL] - trend) * variances, atol=1e-7)


@seeded
@given(seeds, st.integers(20, 150), st.integers(1, 12))
def test_a_fitted_model_predicts_as_a_dense_solve(seed, count, n_inputs):
    X, y = table(seed, count, n_inputs)
    model, points = LocalRBF().fit(X, y), (X[:10] + X[10:20]) / 2
    surface = model.learners[0].surface.forest
    basis, nodes = surface.bases[surface.generation], surface.nodes(0)
    inputs, rows = nodes[:, r.NODE_INPUTS :], nodes[:, r.NODE_ROW]
    matrix, trend = reference(basis, inputs, rows, inputs, rows)
    weights = np.linalg.solve(matrix + basis[b.NOISE] * np.eye(len(nodes)), nodes[:, r.NODE_LABEL] - trend)
    across, level = reference(basis, points, np.zeros(10), inputs, rows)
    np.testing.assert_allclose(model.predict(points), level + across @ weights, atol=1e-7)


@pytest.mark.parametrize(("count", "n_inputs"), [(9, 1), (37, 4), (64, 11)])
def test_the_likelihood_gradient_matches_differences(count, n_inputs):
    X, y = table(count, count, n_inputs)
    nodes = np.column_stack([np.arange(count) * 3.0, y, np.arange(count), X])
    problem = tuning.Problem(tuning.frame(nodes), [nodes], is_timed=True)
    point = problem.usual + np.random.default_rng(0).uniform(0, 0.15, len(problem.usual))
    steps = 1e-6 * np.eye(len(point))
    differences = [
        (problem.loss(point + step, 0)[0] - problem.loss(point - step, 0)[0]) / 2e-6 for step in steps
    ]
    np.testing.assert_allclose(problem.loss(point, 0)[1], differences, atol=1e-5, rtol=1e-5)
