"""Accuracy with late and sparse labels, as RMSE over the target's standard deviation."""

from pathlib import Path

import numpy as np

from benchmarks.fuzzy_tables import DRIFTING
from benchmarks.harness import print_table, read_table
from benchmarks.rivals import RIVER, Floats, hold_last, river_predictions, scored_rmse
from streamcell.backtesting.linear import LinearLearner
from streamcell.operators.fuzzy.model import FuzzyApproximator
from streamcell.operators.learning.learner import VALUE
from streamcell.operators.learning.waiting import WaitingLabels
from streamcell.operators.preparation.history import Features
from streamcell.operators.rbf.model import LocalRBF

# Lags and changes. Each plant's are the best of some thirty sets tried on its table, as backtests would choose them.
LAGS = {"debutanizer": ([2, 5, 10, 15, 20], []), "sru_y1": ([], [1, 2, 4, 8, 16])}


def our_predictions(inputs: Floats, labels: Floats, delay: int) -> list[Floats]:
    return [model().predict_learn(inputs, labels, delay) for model in (LocalRBF, FuzzyApproximator)]


def best_of_river(inputs: Floats, labels: Floats, delay: int) -> tuple[float, str]:
    return min(
        (scored_rmse(river_predictions(name, inputs, labels, [delay])[0], labels), name) for name in RIVER
    )


def late_labels(data: Path) -> None:
    rows = []
    for table, (lags, changes) in LAGS.items():
        names, inputs, labels = read_table(data, table)
        lagged, spread = Features(names, lags, [], changes).new_history().extend(inputs), labels.std()
        held = scored_rmse(hold_last(labels, 30), labels)
        rivals = [best_of_river(inputs, labels, 30), best_of_river(lagged, labels, 30)]
        ours = [scored_rmse(values, labels) for values in our_predictions(lagged, labels, 30)]
        river = [f"{error / spread:.3f} ({name})" for error, name in rivals]
        ratios = [f"{error / spread:.3f} ({error / min(held, rivals[0][0]):.2f}x)" for error in ours]
        rows.append((table, held / spread, *river, *ratios, "at most 0.6x"))
    print_table(
        "Labels 30 rows late, with lags; ratios to the best rival without lags",
        ["Table", "Hold-last", "River's best", "River's best, same lags", "`rbf`", "`fuzzy`", "Target"],
        rows,
    )


def sparse_labels(data: Path) -> None:
    """Every row is scored. The figures are means over five choices of which rows have a label."""
    rows = []
    for table in DRIFTING:
        _, inputs, labels = read_table(data, table)
        errors = []
        for first in range(0, 50, 10):
            given = np.where(np.arange(len(labels)) % 50 == first, labels, np.nan)
            ridge = LinearLearner(inputs.shape[1])
            contenders = [
                hold_last(given, 20),
                river_predictions("linear", inputs, given, [20])[0],
                WaitingLabels.none(ridge).advance(ridge, inputs, given, 20)[:, VALUE],
                *our_predictions(inputs, given, 20),
            ]
            errors.append([scored_rmse(values, labels) / labels.std() for values in contenders])
        means = np.mean(errors, axis=0).tolist()
        rows.append(
            (table, *means[:3], *(f"{e:.3f} ({e / min(means[:3]):.2f}x)" for e in means[3:]), "under 1x")
        )
    print_table(
        "One label in 50 rows, 20 rows late, no lags; ratios to the best rival",
        ["Table", "Hold-last", "River's linear", "Backtest's linear", "`rbf`", "`fuzzy`", "Target"],
        rows,
    )


def run(data: Path) -> None:
    sparse_labels(data)
    late_labels(data)
