"""How much each input matters to a model."""

from collections.abc import Callable

import numpy as np

from streamcell.operators.learning.learner import Floats


def relevance(predict: Callable[[Floats], Floats], samples: Floats) -> Floats:
    """Each input's share of the squared change in the values when it alone is shuffled among `samples`."""
    samples, changes = samples.copy(), np.zeros(samples.shape[1])
    values, order = predict(samples), np.random.default_rng(0).permutation(len(samples))
    for axis in range(len(changes)):
        shuffled = samples.copy()
        shuffled[:, axis] = samples[order, axis]
        changes[axis] = np.sum((predict(shuffled) - values) ** 2)
    return changes / changes.sum() if changes.any() else changes
