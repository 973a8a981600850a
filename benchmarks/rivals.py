"""Online regressors to compare with: the last label, River's, and regressions on lagged inputs and labels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from river import forest, linear_model, neighbors, preprocessing, tree

Floats = NDArray[np.float64]

LAGS = (0, 1, 2, 3, 5, 8, 13)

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


def lagged_table(inputs: Floats, labels: Floats, delay: int) -> Floats:
    """Each row's inputs at `LAGS`, and the last four labels that are known by then."""
    rows, known = np.arange(len(labels)), np.nan_to_num(hold_last(labels, delay), nan=labels[0])
    columns = [inputs[np.maximum(rows - lag, 0)] for lag in LAGS]
    return np.column_stack(columns + [known[np.maximum(rows - lag, 0)] for lag in range(4)])


def recursive_least_squares(table: Floats, labels: Floats, delay: int, forgetting: float) -> Floats:
    """With exponential forgetting, on columns standardised by the whole table's moments."""
    z = np.column_stack([(table - table.mean(axis=0)) / (table.std(axis=0) + 1e-12), np.ones(len(table))])
    weights, covariance, values = np.zeros(z.shape[1]), 10 * np.eye(z.shape[1]), np.full(len(z), np.nan)
    weights[-1] = labels[0]
    for row, label in enumerate(labels.tolist()):
        if row + delay < len(z):
            values[row + delay] = weights @ z[row + delay]
        gains = covariance @ z[row]
        share = 1 / (forgetting + z[row] @ gains)
        weights += gains * (share * (label - weights @ z[row]))
        covariance -= np.outer(gains, gains) * share
        covariance /= forgetting if covariance.trace() < 1e6 else 1.0  # against wind-up
    return values


def retrained_boosting(table: Floats, labels: Floats, delay: int, every: int = 200) -> Floats:
    """LightGBM at its defaults, on the newest 10,000 labels."""
    from lightgbm import LGBMRegressor

    values = hold_last(labels, delay)
    for start in range(every, len(labels), every):
        known = slice(max(start - delay - 10_000, 0), start - delay)
        model = LGBMRegressor(verbose=-1, n_jobs=1).fit(table[known], labels[known])
        values[start : start + every] = model.booster_.predict(table[start : start + every], num_threads=1)
    return values


def scored_rmse(values: Floats, labels: Floats) -> float:
    """RMSE without the first tenth. A missing prediction counts as the labels' mean."""
    errors = np.where(np.isnan(values), np.nanmean(labels), values) - labels
    return float(np.sqrt(np.nanmean(errors[len(labels) // 10 :] ** 2)))
