"""The penalty of a ridge regression, by its marginal likelihood (MacKay, 1992). It suits very few labels."""

import numpy as np

from streamcell.operators.learning.learner import Floats


def best_ridge(features: Floats, labels: Floats, count: int, floor: float = 1e-30) -> tuple[float, float]:
    """The penalty, and minus twice the logarithm of its evidence. `floor` is a squared error that always stays.

    Both arrays are centred, and hold `count` labels' worth.
    """
    spectrum, axes = np.linalg.eigh(features.T @ features)
    spectrum = np.maximum(spectrum, 0)
    penalties = np.logspace(2, -5, 15) * (spectrum.mean() + 1e-30)
    inverses = 1 / (spectrum + penalties[:, None])
    squares = np.maximum(labels @ labels - inverses @ (labels @ features @ axes) ** 2, 0) + floor
    costs = count * np.log(squares) - np.log(inverses * penalties[:, None]).sum(axis=1)
    return float(penalties[costs.argmin()]), float(costs.min())
