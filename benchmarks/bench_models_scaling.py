"""Both sample models from few inputs and rows to many, in CPU time, beside River's Hoeffding tree and boosting."""

import time
from pathlib import Path

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

from benchmarks.harness import print_table
from benchmarks.rivals import RIVER, as_samples, one_at_a_time
from streamcell import FuzzyApproximator, LocalRBF

MODELS = LocalRBF, FuzzyApproximator
_LOOPED = 2000  # rows


def table(rows, n_inputs):
    random = np.random.default_rng(n_inputs)
    X = random.random((rows, n_inputs))
    return X, np.sin(3 * X[:, 0]) * (1 + X[:, n_inputs // 2]) + X[:, -1] + random.normal(0, 0.1, rows)


def cost(rows, work, *arguments):
    """Microseconds a row."""
    start = time.process_time()
    work(*arguments)
    return 1e6 * (time.process_time() - start) / rows


def run(_data: Path) -> None:
    for model in MODELS:
        model().warm_up()
    streams, tables = [], []
    for n_inputs in (1, 10, 100):
        X, y = table(10_000, n_inputs)
        looped = as_samples(X[:_LOOPED]), y[:_LOOPED].tolist()
        row = [n_inputs, cost(_LOOPED, one_at_a_time, RIVER["Hoeffding tree"](), *looped)]
        for model in MODELS:
            row.append(cost(_LOOPED, one_at_a_time, model(), *looped))
            row.append(
                " / ".join(
                    f"{cost(n, model().predict_learn, X[:n], y[:n]):,.0f}" for n in (100, 1000, 10_000)
                )
            )
        streams.append(row)
        row = [n_inputs]
        for model in (HistGradientBoostingRegressor(random_state=0), *(model() for model in MODELS)):
            row += [cost(len(X), model.fit, X, y), cost(len(X), model.predict, X)]
        tables.append(row)
    print_table(
        f"A stream, in us a row: {_LOOPED:,} dicts one at a time, and batches of 100 / 1,000 / 10,000 rows",
        ["Inputs", "Hoeffding tree", "LocalRBF, dicts", "batches", "Fuzzy, dicts", "batches"],
        streams,
    )
    print_table(
        "A table of 10,000 rows, in us a row",
        ["Inputs", "Boosting, fit", "predict", "LocalRBF, fit", "predict", "Fuzzy, fit", "predict"],
        tables,
    )
