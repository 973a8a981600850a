"""A soft sensor with thirty tags, a few hundred late lab results and no hints, beside regressions on lagged tags."""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import geometric_mean, print_table
from benchmarks.plants import Plant, dynamic_plant, measured, ridge, rmse, wander, with_bias_update
from benchmarks.rivals import Floats
from streamcell import FuzzyApproximator, LocalRBF

TABLES = [
    "tabular/debutanizer", "tabular/sru_y1", "tabular/gas_turbine_nox", "dynamic/cstr", "dynamic/evaporator",
    "dynamic/exchanger", "dynamic/glass_furnace",
]  # fmt: skip
LAGS = (0, 1, 2, 3, 5, 8, 13, 20, 40)
SEEDS = range(10, 13)
TAGS, MODELS = 30, {"`rbf`": LocalRBF, "`fuzzy`": FuzzyApproximator}


def among_tags(data: Path, table: str, labels: int, seed: int = 0) -> Plant:
    """The real inputs, noisy copies of four, and slow noise. Labels have 5% noise, and are one interval late."""
    rows = np.genfromtxt(data / f"{table}.csv", delimiter=",", skip_header=1, max_rows=12_000)
    random, inputs, truth = np.random.default_rng(seed), rows[:, :-1], rows[:, -1]
    copied = inputs[:, np.arange(4) % inputs.shape[1]]
    copies = random.normal(copied, 0.3 * copied.std(axis=0))
    inputs = np.column_stack([inputs, copies, wander(random, len(rows), 0.99, TAGS - inputs.shape[1] - 4)])
    every, noise = len(rows) // labels, 0.05 * truth.std()
    return Plant(
        inputs, truth, measured(random, truth, noise, every, int(0.38 * seed * every)), noise, every, every
    )


def cases(data: Path, labels: int) -> Iterator[tuple[str, list[Plant]]]:
    """Each seed draws other tags and noise, and labels other rows."""
    for table in TABLES:
        yield table.split("/")[1], [among_tags(data, table, labels, seed) for seed in SEEDS]
    for is_curved, name in enumerate(("simulated, linear", "simulated, curved")):
        yield name, [dynamic_plant(200 + seed, labels, 40, TAGS, bool(is_curved))[0] for seed in SEEDS]


def error_of(values: Floats, plant: Plant) -> float:
    """On every row of the second half, over the target's standard deviation."""
    return rmse((values - plant.truth)[len(values) // 2 :]) / plant.truth.std()


def cross_validated(make: Callable, choices: list) -> Callable:
    """The estimator whose setting best predicts held-out stretches of time."""
    from sklearn.model_selection import cross_val_score

    def fit(features: Floats, labels: Floats) -> Callable:
        centre, spread, unit = features.mean(axis=0), features.std(axis=0) + 1e-12, labels.std()
        z, y = (features - centre) / spread, labels / unit
        best = max(
            choices,
            key=lambda c: cross_val_score(make(c), z, y, cv=4, scoring="neg_mean_squared_error").mean(),
        )
        model = make(best).fit(z, y)
        return lambda rows: unit * model.predict((rows - centre) / spread).ravel()

    return fit


def rivals(plant: Plant) -> dict[str, float]:
    from sklearn.cross_decomposition import PLSRegression
    from sklearn.linear_model import Lasso

    rows = np.arange(len(plant.inputs))
    features = np.column_stack([plant.inputs[np.maximum(rows - lag, 0)] for lag in LAGS])
    fits = {
        "ridge": ridge,
        "lasso": cross_validated(lambda alpha: Lasso(alpha, tol=1e-3), [0.3, 0.1, 0.03, 0.01, 0.003]),
        "dynamic PLS": cross_validated(lambda count: PLSRegression(count, scale=False), [1, 2, 3, 5, 8, 12]),
    }
    # Only the second half is scored, so earlier labels need no model of their own.
    with warnings.catch_warnings(action="ignore"):
        return {
            name: error_of(
                with_bias_update(fit, features, plant.labels, plant.delay, 12, len(rows) // 2), plant
            )
            for name, fit in fits.items()
        }


def accuracy(data: Path, labels: int) -> None:
    rows = []
    for name, plants in cases(data, labels):
        found = [rivals(plant) for plant in plants]
        best, rival = min((geometric_mean(each[rival] for each in found), rival) for rival in found[0])
        ours = [
            geometric_mean(error_of(make().predict_learn(p.inputs, p.labels, p.delay), p) for p in plants)
            for make in MODELS.values()
        ]
        rows.append([name, rival, best, *ours, *(error / best for error in ours)])
    means = [
        [f"Geometric mean, {title}", *[""] * 4, *(geometric_mean(row[at] for row in part) for at in (-2, -1))]
        for title, part in (("tables", rows[: len(TABLES)]), ("all", rows))
    ]
    header = ["Plant", "Best rival", "Its error", *MODELS, *(f"{name} over it" for name in MODELS)]
    print_table(f"RMSE over the standard deviation, with {labels} labels", header, rows + means)


def findings(make: Callable, labels: int, seeds: range = range(300, 308)) -> tuple[float, float]:
    """The shares of dead times found within 20% or two rows, and of idle tags that are reported as used."""
    found, false = [], []
    for seed in seeds:
        plant, responses = dynamic_plant(seed, labels, 40, TAGS, is_curved=seed % 2 == 1)
        model = make()
        model.predict_learn(plant.inputs, plant.labels, plant.delay)
        effects = list(model.effects().values())
        for effect, true in zip(effects, responses, strict=False):
            found.append(
                effect.is_used and abs(effect.dead_time - true.dead_time) <= max(0.2 * true.dead_time, 2)
            )
        false += [effect.is_used for effect in effects[len(responses) :]]
    return float(np.mean(found)), float(np.mean(false))


def run(data: Path) -> None:
    for labels in (250, 100):
        accuracy(data, labels)
    print_table(
        "On eight simulated plants of 30 tags: dead times found, and idle tags reported as used",
        ["Labels", *MODELS],
        [
            [n, *("{:.0%}, {:.1%}".format(*findings(make, n)) for make in MODELS.values())]
            for n in (30, 100, 250)
        ],
    )
