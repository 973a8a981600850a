"""LocalRBF's accuracy beside River's regressors, regressions on lags, and SciPy. The rivals take some minutes."""

from pathlib import Path

import numpy as np
from scipy.interpolate import RBFInterpolator

from benchmarks.harness import geometric_mean, print_table, read_table
from benchmarks.rbf_baselines import random_nodes
from benchmarks.rivals import (
    RIVER,
    Floats,
    hold_last,
    lagged_table,
    recursive_least_squares,
    retrained_boosting,
    river_predictions,
    scored_rmse,
)
from streamcell.operators.rbf.model import LocalRBF

TABLES = [
    "air_quality_co", "airfoil", "ccpp", "concrete", "debutanizer", "gas_furnace", "gas_turbine_nox", "kin8nm",
    "sru_y1",
]  # fmt: skip
DELAYS = (0, 30)


def rival_errors(inputs: Floats, labels: Floats) -> dict[int, dict[str, float]]:
    """By delay. Recursive least squares gets the best of three memories, chosen afterwards."""
    river, errors = {rival: river_predictions(rival, inputs, labels, DELAYS) for rival in RIVER}, {}
    for index, delay in enumerate(DELAYS):
        table = lagged_table(inputs, labels, delay)
        values = {rival: each[index] for rival, each in river.items()}
        values |= {
            "hold-last": hold_last(labels, delay),
            "LightGBM": retrained_boosting(table, labels, delay),
        }
        errors[delay] = {rival: scored_rmse(each, labels) for rival, each in values.items()}
        errors[delay]["recursive least squares"] = min(
            scored_rmse(recursive_least_squares(table, labels, delay, kept), labels)
            for kept in (1, 0.999, 0.995)
        )
    return errors


def run(data: Path) -> None:
    rows = {delay: [] for delay in DELAYS}
    for name in TABLES:
        _, inputs, labels = read_table(data, name)
        for delay, errors in rival_errors(inputs, labels).items():
            best, rival = min((error, rival) for rival, error in errors.items())
            values, deviations = LocalRBF().predict_learn(inputs, labels, delay, return_std=True)
            ours, scale = scored_rmse(values, labels), labels.std()
            covered = np.mean((np.abs(values - labels) <= 1.96 * deviations)[len(labels) // 10 :])
            rows[delay].append([name, rival, best / scale, ours / scale, ours / best, f"{covered:.1%}"])
    for delay in DELAYS:
        mean = geometric_mean((row[4] for row in rows[delay]), floor=0.3)
        print_table(
            f"Test-then-train RMSE over the labels' deviation, labels {delay} rows late",
            [
                "Table",
                "Best rival",
                "Its error",
                "LocalRBF",
                "Ratio",
                "95% interval",
            ],
            [*rows[delay], ["Geometric mean", "", "", "", mean, ""]],
        )

    rows = []
    for seed in range(3):
        nodes, (points, truth) = random_nodes(2000, seed), random_nodes(5000, 100 + seed)
        predictions = RBFInterpolator(*nodes)(points), LocalRBF().fit(*nodes).predict(points)
        theirs, ours = (float(np.sqrt(np.mean((values - truth) ** 2))) for values in predictions)
        rows.append([seed, theirs, ours, theirs / ours])
    print_table(
        "RMSE on the thesis's function, 2,000 random nodes",
        ["Seed", "SciPy RBFInterpolator", "LocalRBF", "Times lower"],
        rows,
    )
