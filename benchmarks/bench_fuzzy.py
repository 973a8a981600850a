"""The accuracy of tuned rules: on held-out rows beside gradient boosting, and in a stream beside River."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression

from benchmarks.fuzzy_tables import DRIFTING, Floats, generated, held_out_rmse, real, split
from benchmarks.harness import geometric_mean, print_table
from benchmarks.rivals import hold_last, river_predictions, scored_rmse
from streamcell import FuzzyApproximator


def run(data: Path) -> None:
    _held_out("real tables", real(data), "at most 0.95")
    _held_out("generated tables", generated(), "none")
    _streamed(data)


def _held_out(title: str, tables: Iterable[tuple[str, Floats, Floats]], target: str) -> None:
    rows = []
    for name, inputs, labels in tables:
        rules = FuzzyApproximator()
        models = LinearRegression(), HistGradientBoostingRegressor(random_state=0), rules
        splits = [split(inputs, labels, seed) for seed in range(7, 10 if len(labels) < 2500 else 8)]
        linear, boosting, fuzzy = (
            float(np.mean([held_out_rmse(model, *parts) for parts in splits]) / labels.std())
            for model in models
        )
        rows.append((name, linear, boosting, fuzzy, len(rules.rules()), fuzzy / boosting, fuzzy / linear))
    header = "table", "linear", "boosting", "fuzzy", "rules", "over boosting", "over linear"
    print_table(f"Fuzzy rules, {title}: held-out RMSE over the target's standard deviation", header, rows)
    mean, worst = geometric_mean((row[5] for row in rows), floor=0.5), max(row[6] for row in rows)
    print(f"\nOver boosting, geometric mean: {mean:.3f} (target: {target}).")
    print(f"Over linear, worst: {worst:.3f} (target: at most 1).")


def _streamed(data: Path) -> None:
    rows = []
    for name, inputs, labels in real(data, DRIFTING):
        values = [
            hold_last(labels),
            *(river_predictions(rival, inputs, labels)[0] for rival in ("linear", "Hoeffding tree")),
            FuzzyApproximator().predict_learn(inputs, labels),
        ]
        errors = [scored_rmse(each, labels) / labels.std() for each in values]
        rows.append((name, *errors, errors[-1] / min(errors[1:3])))
    header = (
        "table",
        "hold-last",
        "River linear",
        "Hoeffding tree",
        "fuzzy",
        "over River's best (target: under 1)",
    )
    print_table("Fuzzy rules in a stream: RMSE over the target's standard deviation", header, rows)
