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
    for title, every, delay in (("prompt labels", 1, 0), ("one label in 50 rows, 20 rows late", 50, 20)):
        _streamed(data, title, every, delay)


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


def _streamed(data: Path, title: str, every: int, delay: int) -> None:
    rows, rivals = [], "River's best" if every == 1 else "hold-last or linear"
    for name, inputs, labels in real(data, DRIFTING):
        given = np.where(np.arange(len(labels)) % every, np.nan, labels)
        values = [
            hold_last(given, delay),
            *(river_predictions(rival, inputs, given, [delay])[0] for rival in ("linear", "Hoeffding tree")),
            FuzzyApproximator().predict_learn(inputs, given, delay),
        ]
        errors = [scored_rmse(each, labels) / labels.std() for each in values]
        rows.append((name, *errors, errors[-1] / min(errors[1:3] if every == 1 else errors[:2])))
    header = (
        "table",
        "hold-last",
        "River linear",
        "Hoeffding tree",
        "fuzzy",
        f"over {rivals} (target: under 1)",
    )
    print_table(f"Fuzzy rules in a stream, {title}: RMSE over the target's standard deviation", header, rows)
