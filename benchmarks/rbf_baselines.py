"""The test function of Dang Thi Thu Hien's thesis (2009), and the trainings that it compares HDH with.

Each training takes nodes and labels and returns a function of points. As in the thesis, the gradient methods
start from small random weights, and raise their rate by 4% after a step that lowers the error and cut it by
8% after one that does not. Inputs are scaled to the unit cube, which the rules for the radius assume.
"""

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.spatial.distance import cdist, pdist

DOMAIN = np.array([3.0, 4.0, 5.0])


def _labelled(X):
    return X, X[:, 0] ** 2 * X[:, 1] + np.sin(X[:, 1] + X[:, 2] + 1) + 4


def random_nodes(count, seed):
    return _labelled(np.random.default_rng(seed).random((count, 3)) * DOMAIN)


def grid_nodes(side):
    return _labelled(np.indices((side,) * 3).reshape(3, -1).T * DOMAIN / (side - 1))


def _bumps(X, centres, radii):
    return np.exp(-cdist(X / DOMAIN, centres, "sqeuclidean") / (2 * radii**2))


def _descend(slopes, start, rates, rounds):
    """`slopes(*parameters)` gives the squared error and its gradient for each parameter."""
    parameters, (error, gradients), gain = start, slopes(*start), 1.0
    for _ in range(rounds):
        trial = [p - gain * rate * g for p, rate, g in zip(parameters, rates, gradients, strict=True)]
        trial_error, trial_gradients = slopes(*trial)
        if trial_error < error:
            parameters, error, gradients, gain = trial, trial_error, trial_gradients, gain * 1.04
        else:
            gain *= 0.92
    return parameters


def _quick(X, y, radius, rounds):
    """A centre on every node, one radius, and the weights by gradient descent."""
    matrix, targets = _bumps(X, X / DOMAIN, radius), y - y.mean()

    def slopes(weights):
        errors = matrix @ weights - targets
        return errors @ errors, [matrix @ errors]

    start = np.random.default_rng(0).uniform(-0.5, 0.5, len(y))
    (weights,) = _descend(slopes, [start], [matrix.sum(axis=0).max() ** -2], rounds)
    return lambda points: y.mean() + _bumps(points, X / DOMAIN, radius) @ weights


def looney(X, y, rounds=1000):
    return _quick(X, y, (2 * len(y)) ** (-1 / X.shape[1]), rounds)


def haykin(X, y, rounds=1000):
    return _quick(X, y, pdist(X / DOMAIN).max() / np.sqrt(2 * len(y)), rounds)


def k_means(X, y, count=200):
    """Centres by k-means, each radius its cluster's mean distance, and the weights by the pseudo-inverse."""
    centres, owners = kmeans2(X / DOMAIN, count, minit="++", rng=0)
    distances = np.linalg.norm(X / DOMAIN - centres[owners], axis=1)
    radii = np.bincount(owners, distances, count) / np.maximum(np.bincount(owners, minlength=count), 1)
    radii = np.where(radii > 0, radii, distances.mean())
    weights = np.linalg.lstsq(_bumps(X, centres, radii), y - y.mean())[0]
    return lambda points: y.mean() + _bumps(points, centres, radii) @ weights


def full_gradient(X, y, count=200, rounds=1000):
    """Random centres, then weights, centres and radii all by gradient descent."""
    random, scale = np.random.default_rng(0), y.std()
    unit, targets = X / DOMAIN, (y - y.mean()) / scale

    def slopes(weights, centres, radii):
        squares = cdist(unit, centres, "sqeuclidean")
        bumps = np.exp(-squares / (2 * radii**2))
        errors = bumps @ weights - targets
        pulls = errors[:, None] * bumps * (weights / radii**2)
        on_centres = pulls.T @ unit - pulls.sum(axis=0)[:, None] * centres
        return errors @ errors, [errors @ bumps, on_centres, (pulls * squares).sum(axis=0) / radii]

    start = [
        random.uniform(-0.5, 0.5, count),
        random.random((count, 3)),
        np.full(count, (2 * count) ** (-1 / 3)),
    ]
    weights, centres, radii = _descend(slopes, start, np.array([1, 0.03, 0.01]) / len(y), rounds)
    return lambda points: y.mean() + scale * _bumps(points, centres, radii) @ weights


def multiquadric(X, y):
    """sqrt(r^2 + s^2) grows with r, so no radius meets HDH's bound. A dense solve, with Looney's radius."""

    def matrix(points):
        return np.sqrt(cdist(points / DOMAIN, X / DOMAIN, "sqeuclidean") + (2 * len(y)) ** (-2 / X.shape[1]))

    weights = np.linalg.solve(matrix(X), y - y.mean())
    return lambda points: y.mean() + matrix(points) @ weights
