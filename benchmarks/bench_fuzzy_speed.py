"""The speed of tuned rules beside gradient boosting and River's Hoeffding tree."""

from functools import partial
from pathlib import Path
from typing import Any

from sklearn.ensemble import HistGradientBoostingRegressor

from benchmarks.fuzzy_tables import DRIFTING, Floats, friedman, real
from benchmarks.harness import best_times, print_table
from benchmarks.rivals import RIVER, as_samples
from streamcell import FuzzyApproximator


def run(data: Path) -> None:
    FuzzyApproximator().warm_up()
    _tables(data)
    rows = []
    for name, inputs, labels in real(data, DRIFTING):
        samples = list(zip(as_samples(inputs), labels.tolist(), strict=True))
        tree, whole, by_one = best_times(
            partial(_one_by_one, RIVER["Hoeffding tree"], samples),
            partial(_whole, inputs, labels),
            partial(_one_by_one, FuzzyApproximator, samples),
            rounds=max(1, min(5, 30_000 // len(labels))),
        )
        rows.append((name, len(labels) / tree, len(labels) / whole, tree / whole, tree / by_one))
    header = (
        "table",
        "tree, rows/s",
        "predict_learn, rows/s",
        "ratio (target: 4)",
        "ratio of predict_one + learn_one",
    )
    print_table(
        "Fuzzy rules: test-then-train, rebuilds included, against River's Hoeffding tree", header, rows
    )


def _tables(data: Path) -> None:
    rows, seconds = [], []
    turbine = next(real(data, ("gas_turbine_nox",)))
    for name, X, y in (
        ("Friedman, 10,000 x 10", *friedman(10_000)),
        ("Friedman, 40,000 x 10", *friedman(40_000)),
        ("gas_turbine_nox, 10,000 x 9", turbine[1][:10_000], turbine[2][:10_000]),
    ):
        models = HistGradientBoostingRegressor(random_state=0), FuzzyApproximator()
        boosting, fuzzy = best_times(*(partial(model.fit, X, y) for model in models), rounds=2)
        predictions = best_times(*(partial(model.predict, X) for model in models), rounds=3)
        rows.append(
            (
                name,
                len(models[1].rules()),
                fuzzy,
                fuzzy / boosting,
                len(X) / predictions[1],
                predictions[0] / predictions[1],
            )
        )
        seconds.append(fuzzy)
    header = (
        "table",
        "rules",
        "fit, s",
        "over boosting's (target: 10 at most)",
        "predict, rows/s",
        "ratio (target: 10)",
    )
    print_table("Fuzzy rules against HistGradientBoostingRegressor", header, rows)
    print(f"\nFour times the rows take {seconds[1] / seconds[0]:.1f} times as long (target: at most 4).")


def _whole(inputs: Floats, labels: Floats) -> None:
    FuzzyApproximator().predict_learn(inputs, labels)


def _one_by_one(make: Any, samples: list[tuple[dict[str, float], float]]) -> None:
    model = make()
    for sample, label in samples:
        model.predict_one(sample)
        model.learn_one(sample, label)
