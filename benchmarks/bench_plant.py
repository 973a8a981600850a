"""Accuracy with late and sparse labels, as RMSE over the target's standard deviation."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from benchmarks.fuzzy_tables import DRIFTING
from benchmarks.harness import print_table, read_table
from benchmarks.rivals import RIVER, Floats, hold_last, river_predictions, scored_rmse
from streamcell.backtesting.linear import LinearLearner
from streamcell.operators.fuzzy.model import FuzzyApproximator
from streamcell.operators.learning.learner import VALUE
from streamcell.operators.learning.model import SampleModel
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


def simulated_plant(kind: str, seed: int, rows: int = 3000) -> tuple[Floats, Floats]:
    """Four inputs, and a label with noise and an offset that wanders."""
    random = np.random.default_rng(seed)
    kept = 0.998 if kind == "slow inputs" else 0.98
    inputs = lfilter([np.sqrt(1 - kept**2)], [1, -kept], random.normal(size=(rows, 4)), axis=0)
    if kind == "set points":
        inputs = random.normal(random.normal(size=(rows // 40, 4)).repeat(40, axis=0), 0.02)
    drift, noise = (0.005, 0.3) if kind == "noisy labels" else (0.03, 0.05)
    return inputs, random.normal(response(kind, inputs) + np.cumsum(random.normal(0, drift, rows)), noise)


def response(kind: str, inputs: Floats) -> Floats:
    a, b, c, d = inputs.T
    return (
        2 * a + np.sin(b) + (kind not in ("additive", "slow inputs")) * (0.7 * a * np.tanh(b) + 0.4 * c * d)
    )


def gain_errors(model: SampleModel, kind: str, seed: int, delay: int) -> Iterator[float]:
    """Every 100 rows from half way on, the first input moves 0.3 deviations down and up from where it is."""
    inputs, labels = simulated_plant(kind, seed)
    for stop in range(100, len(labels) + 1, 100):
        model.predict_learn(inputs[stop - 100 : stop], labels[stop - 100 : stop], delay)
        if 2 * stop > len(labels):
            queries = inputs[stop - 1] + np.outer([-0.3, 0, 0.3], [1, 0, 0, 0])
            yield from np.abs(np.diff(model.predict(queries)) / np.diff(response(kind, queries)) - 1)


def what_if() -> None:
    rows = []
    for kind in ("additive", "interactions", "noisy labels", "slow inputs", "set points"):
        rows.append([kind])
        for model, delay in itertools.product((LocalRBF, FuzzyApproximator), (0, 30)):
            errors = np.array([e for seed in range(10, 14) for e in gain_errors(model(), kind, seed, delay)])
            rows[-1].append(f"{np.median(errors):.1%} ({np.mean(errors < 0.1):.0%})")
    print_table(
        "What-if: the median error of the response to a moved input (and the share within the target, 10%)",
        ["Plant", "`rbf`", "30 rows late", "`fuzzy`", "30 rows late"],
        rows,
    )


def run(data: Path) -> None:
    what_if()
    sparse_labels(data)
    late_labels(data)
