"""Online regressors to compare with: holding the last label, and River's at their default settings."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from river import forest, linear_model, neighbors, preprocessing, tree

Floats = NDArray[np.float64]

# Each stands behind a scaler, as River's documentation advises.
RIVER: dict[str, Callable[[], Any]] = {
    "linear": lambda: preprocessing.StandardScaler() | linear_model.LinearRegression(),
    "Hoeffding tree": lambda: preprocessing.StandardScaler() | tree.HoeffdingTreeRegressor(),
    "k-NN": lambda: preprocessing.StandardScaler() | neighbors.KNNRegressor(),
    "adaptive forest": lambda: preprocessing.StandardScaler() | forest.ARFRegressor(seed=0),
    "Mondrian forest": lambda: preprocessing.StandardScaler() | forest.AMFRegressor(seed=0),
}


def as_samples(inputs: Floats) -> list[dict[str, float]]:
    names = [f"x{column}" for column in range(inputs.shape[1])]
    return [dict(zip(names, row, strict=True)) for row in inputs.tolist()]


def one_at_a_time(model: Any, samples: list[dict[str, float]], labels: list[float]) -> None:
    for sample, label in zip(samples, labels, strict=True):
        model.predict_one(sample)
        model.learn_one(sample, label)


def hold_last(labels: Floats, delay: int = 0) -> Floats:
    """For row t, the last label of the rows before t - `delay`. A NaN label is no label."""
    latest = np.maximum.accumulate(np.where(np.isnan(labels), 0, np.arange(len(labels))))
    return np.concatenate([np.full(delay + 1, np.nan), labels[latest]])[: len(labels)]


def river_predictions(name: str, inputs: Floats, labels: Floats, delays: Sequence[int] = (0,)) -> Floats:
    """Test-then-train predictions of `RIVER[name]`, a row for each delay, from one pass of training."""
    model, samples = RIVER[name](), as_samples(inputs)
    values = np.full((len(delays), len(labels)), np.nan)
    for row, label in enumerate(labels.tolist()):
        for index, delay in enumerate(delays):
            if row + delay < len(samples):
                values[index, row + delay] = model.predict_one(samples[row + delay])
        if not np.isnan(label):
            model.learn_one(samples[row], label)
    return values


def scored_rmse(values: Floats, labels: Floats) -> float:
    """RMSE without the first tenth. A missing prediction counts as the labels' mean."""
    errors = np.where(np.isnan(values), np.nanmean(labels), values) - labels
    return float(np.sqrt(np.nanmean(errors[len(labels) // 10 :] ** 2)))
