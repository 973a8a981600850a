"""Simulated plants whose truth is known, and the soft sensors that engineers use on them today."""

from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from benchmarks.rivals import Floats


class Plant(NamedTuple):
    inputs: Floats
    truth: Floats
    labels: Floats
    """NaN in the rows that the laboratory does not measure."""
    noise: float
    every: int
    delay: int


def wander(random: np.random.Generator, rows: int, kept: float, columns: int = 1) -> Floats:
    """First-order autoregressive signals of unit variance."""
    shocks = random.normal(size=(rows, columns))
    shocks[0] /= np.sqrt(1 - kept**2)
    return lfilter([np.sqrt(1 - kept**2)], [1, -kept], shocks, axis=0)


def lagged(signal: Floats, dead_time: int, time_constant: float) -> Floats:
    kept = np.exp(-1 / time_constant) if time_constant else 0.0
    delayed = np.concatenate([np.full(dead_time, signal[0]), signal])[: len(signal)]
    return signal[0] + lfilter([1 - kept], [1, -kept], delayed - signal[0])


def measured(random: np.random.Generator, truth: Floats, noise: float, every: int, first: int = 0) -> Floats:
    return np.where((np.arange(len(truth)) - first) % every, np.nan, random.normal(truth, noise))


def static_plant(
    seed: int, labels: int, every: int = 20, is_curved: bool = False, drift: float = 0.0
) -> Plant:
    """Four inputs in a plant's units, of which the last does nothing."""
    random, rows = np.random.default_rng(seed), labels * every
    z = wander(random, rows, 0.95 ** (1 / max(every / 5, 1)), 4)
    truth = (
        20
        + 0.5 * z[:, 0]
        - 0.3 * z[:, 1]
        + 0.2 * z[:, 2]
        + drift * wander(random, rows, 1 - 0.02 / every)[:, 0]
    )
    truth += is_curved * (0.25 * np.sin(1.5 * z[:, 1]) + 0.12 * z[:, 0] * z[:, 2])
    inputs = z * [1, 3, 0.2, 5] + [80, 50, 4, 100]
    return Plant(inputs, truth, measured(random, truth, 0.03, every), 0.03, every, every // 2)


class Response(NamedTuple):
    gain: float
    dead_time: int
    time_constant: float


def dynamic_plant(
    seed: int, labels: int, every: int, tags: int = 3, is_curved: bool = False, drift: float = 0.05
) -> tuple[Plant, list[Response]]:
    """The first three tags act through dead times and lags. The first is stepped, and the others wander."""
    random, rows = np.random.default_rng(seed), labels * every
    inputs = np.column_stack([wander(random, rows, kept) for kept in random.uniform(0.95, 0.99, tags)])
    inputs[:, 0] = np.repeat(random.normal(size=rows // 45 + 1), 45)[:rows]
    responses = [
        Response(
            random.choice([-1, 1]) * random.uniform(0.5, 1.5),
            int(random.integers(longest)),
            random.uniform(3, 25),
        )
        for longest in (30, 60, 110)
    ]
    parts = [gain * lagged(inputs[:, at], dead, lag) for at, (gain, dead, lag) in enumerate(responses)]
    truth = sum(parts) + drift * wander(random, rows, 1 - 0.02 / every)[:, 0]
    truth += is_curved * (0.25 * parts[0] * parts[1] + 0.2 * parts[2] ** 2)
    return Plant(inputs, truth, measured(random, truth, 0.05, every), 0.05, every, every), responses


def with_bias_update(
    fit, features: Floats, labels: Floats, delay: int, refit_every: int = 10, first_row: int = 0
) -> Floats:
    """A model refitted as labels come, plus 0.3 of each new error. `fit(X, y)` gives a predicting function."""
    rows, values = np.flatnonzero(~np.isnan(labels)), np.full(len(labels), np.nan)
    predict, bias = None, 0.0
    for count, row in enumerate(rows.tolist(), 1):
        is_due = count >= 10 and (count == len(rows) or rows[count] + delay >= first_row)
        if is_due and (predict is None or count % refit_every == 0):
            predict, bias = fit(features[rows[:count]], labels[rows[:count]]), 0.0
            recent = rows[max(count - 12, 0) : count - 1]
            for error in labels[recent] - predict(features[recent]):
                bias += 0.3 * (error - bias)
        if predict:
            bias += 0.3 * (labels[row] - predict(features[row : row + 1])[0] - bias)
            served = slice(row + delay + 1, rows[count] + delay + 1 if count < len(rows) else None)
            if len(features[served]):
                values[served] = predict(features[served]) + bias
    return values


def ridge(features: Floats, labels: Floats):
    """On standardised features, with the penalty that leaves the least leave-one-out error."""
    from sklearn.linear_model import RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    fitted = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 4, 15))).fit(features, labels)
    slopes = fitted[1].coef_ / fitted[0].scale_
    return lambda rows: (rows - fitted[0].mean_) @ slopes + fitted[1].intercept_


def rmse(errors: Floats) -> float:
    return float(np.sqrt(np.nanmean(errors**2)))
