"""Which inputs a model leans on."""

import numpy as np

from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.model import SampleModel
from streamcell.operators.preparation.history import Features


def influences(model: SampleModel, features: Features, inputs: Floats) -> list[float]:
    """For each input, how far predictions move (RMS) when it and its lags are taken from other rows."""
    history = features.new_history()
    rows = history.extend(np.ascontiguousarray(inputs)) if history else inputs
    rows = rows[np.isfinite(rows).all(axis=1)]
    if not len(rows):
        return [0.0] * inputs.shape[1]
    rng = np.random.default_rng(0)
    own, others = (rows[rng.integers(len(rows), size=1000)] for _ in range(2))
    usual, sources = model.predict(own), np.array(features.sources)
    moves = (
        model.predict(np.where(sources == column, others, own)) - usual for column in range(inputs.shape[1])
    )
    # Two rows differ by the square root of two times what one differs from the mean.
    return [float(np.sqrt(np.mean(np.nan_to_num(move) ** 2) / 2)) for move in moves]
