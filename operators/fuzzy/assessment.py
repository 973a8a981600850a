"""How a way of training does on rows that it has not seen."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streamcell.operators.fuzzy.model import FuzzyApproximator
from streamcell.operators.fuzzy.net1 import Net1
from streamcell.operators.fuzzy.targets import class_indexes
from streamcell.operators.fuzzy.training import Progress
from streamcell.operators.learning.learner import Floats


@dataclass(frozen=True)
class Assessment:
    """Errors are RMSEs, or for classes the shares decided wrongly."""

    rows: int  # held out
    error: float
    baseline_error: float  # a linear fit's; with NET1, that of the same network without the latent feature


def assess(model: FuzzyApproximator, inputs: Floats, y: Any, progress: Progress | None = None) -> Assessment:
    """Train a copy of `model` on a random four fifths of the rows, which must all be usable."""
    held, known = np.split(np.random.default_rng(1).permutation(len(inputs)), [len(inputs) // 5])
    y = np.asarray(y)
    model = model.clone().fit(inputs[known], y[known], progress)
    classes = model.classes
    labels = class_indexes(y, classes) if classes else y.astype(np.float64)
    if model.decides:
        values = model.decide(inputs[held])
        baseline = Net1.fit(inputs[known], labels[known], len(classes or ())).decide(inputs[held])
    else:
        values = model.predict(inputs[held])
        baseline = FuzzyApproximator(max_rules=1).fit(inputs[known], labels[known]).predict(inputs[held])

    def error(values: Floats) -> float:
        return float(
            np.mean(values != labels[held]) if classes else np.sqrt(np.mean((values - labels[held]) ** 2))
        )

    return Assessment(
        len(held), error(class_indexes(values, classes) if classes else values), error(baseline)
    )
