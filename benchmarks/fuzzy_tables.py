"""The tables that the fuzzy benchmarks use."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import make_friedman1

from benchmarks.harness import read_table

Floats = NDArray[np.float64]

REAL = ("ccpp", "concrete", "airfoil", "kin8nm", "gas_turbine_nox", "debutanizer", "sru_y1", "air_quality_co")
DRIFTING = ("gas_turbine_nox", "debutanizer", "sru_y1", "air_quality_co")


def real(data: Path, names: tuple[str, ...] = REAL) -> Iterator[tuple[str, Floats, Floats]]:
    for name in names:
        yield name, *read_table(data, name)[1:]


def friedman(rows: int) -> tuple[Floats, Floats]:
    """Ten inputs, five of them irrelevant."""
    return make_friedman1(rows, noise=1.0, random_state=1)


def generated() -> Iterator[tuple[str, Floats, Floats]]:
    """Shapes that favour trees or a linear fit, and faults that real tables have."""
    random = np.random.default_rng(1)
    yield "Friedman", *friedman(4000)
    X = np.column_stack([random.integers(0, 5, (4000, 3)), random.normal(size=(4000, 4))])
    steps = (
        np.array([0, 3, 1, 4, 2])[X[:, 0].astype(int)]
        + 2 * (X[:, 3] > 0.3) * (X[:, 1] > 1)
        + np.floor(X[:, 4])
    )
    yield "steps, discrete inputs", X, random.normal(steps, 0.3)
    X = random.lognormal(0, 1.5, (3000, 20))
    yield (
        "skewed, 17 of 20 irrelevant",
        X,
        random.normal(np.log(X[:, 0]) + X[:, 1] ** 0.5 * (X[:, 2] > 1), 0.3),
    )
    X = random.normal(size=(3000, 6))
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.2 * random.standard_t(2.5, 3000)
    yield "outliers", np.where(random.random(X.shape) < 0.003, 999, X), y
    X = random.normal(size=(1000, 8))
    yield "linear", X, random.normal(X @ random.normal(size=8))
    yield "Friedman, 100 rows", *friedman(100)


def split(inputs: Floats, labels: Floats, seed: int = 7) -> tuple[Floats, Floats, Floats, Floats]:
    """Three random quarters to train on, then the quarter held out."""
    held, known = np.split(np.random.default_rng(seed).permutation(len(labels)), [len(labels) // 4])
    return inputs[known], labels[known], inputs[held], labels[held]


def held_out_rmse(model: Any, X: Floats, y: Floats, held_X: Floats, held_y: Floats) -> float:
    return float(np.sqrt(np.mean((model.fit(X, y).predict(held_X) - held_y) ** 2)))
