"""LocalRBF's accuracy beside hold-last, River's regressors and SciPy. Takes a few minutes, nearly all River's."""

from pathlib import Path

import numpy as np
from scipy.interpolate import RBFInterpolator

from benchmarks.harness import geometric_mean, print_table, read_table
from benchmarks.rbf_baselines import random_nodes
from benchmarks.rivals import RIVER, hold_last, river_predictions, scored_rmse
from streamcell.operators.rbf.model import LocalRBF

TABLES = [
    "air_quality_co", "airfoil", "ccpp", "concrete", "debutanizer", "gas_furnace", "gas_turbine_nox", "kin8nm",
    "sru_y1",
]  # fmt: skip
TARGETS = {0: 0.70, 30: 0.80}  # by delay


def run(data: Path) -> None:
    rows = {delay: [] for delay in TARGETS}
    for name in TABLES:
        _, inputs, labels = read_table(data, name)
        rivals = {rival: river_predictions(rival, inputs, labels, list(TARGETS)) for rival in RIVER}
        rivals["hold-last"] = [hold_last(labels, delay) for delay in TARGETS]
        for index, delay in enumerate(TARGETS):
            best, rival = min((scored_rmse(values[index], labels), rival) for rival, values in rivals.items())
            values, deviations = LocalRBF().predict_learn(inputs, labels, delay, return_std=True)
            ours, scale = scored_rmse(values, labels), labels.std()
            covered = np.mean((np.abs(values - labels) <= 1.96 * deviations)[len(labels) // 10 :])
            rows[delay].append([name, rival, best / scale, ours / scale, ours / best, f"{covered:.1%}"])
    for delay, target in TARGETS.items():
        mean = geometric_mean((row[4] for row in rows[delay]), floor=0.3)
        print_table(
            f"Test-then-train RMSE over the labels' deviation, labels {delay} rows late",
            [
                "Table",
                "Best rival",
                "Its error",
                "LocalRBF",
                "Ratio (at most 1.02)",
                "95% interval (90% to 98%)",
            ],
            [*rows[delay], [f"Geometric mean (at most {target:.2f})", "", "", "", mean, ""]],
        )

    rows = []
    for seed in range(3):
        nodes, (points, truth) = random_nodes(2000, seed), random_nodes(5000, 100 + seed)
        predictions = RBFInterpolator(*nodes)(points), LocalRBF().fit(*nodes).predict(points)
        theirs, ours = (float(np.sqrt(np.mean((values - truth) ** 2))) for values in predictions)
        rows.append([seed, theirs, ours, theirs / ours])
    print_table(
        "RMSE on the thesis's function, 2,000 random nodes",
        ["Seed", "SciPy RBFInterpolator", "LocalRBF", "Times lower (at least 20)"],
        rows,
    )
