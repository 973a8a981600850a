"""The published fuzzy methods: their held-out error, CSHL against ARC, and what NET1 gains."""

from functools import partial
from pathlib import Path

import numpy as np
from sklearn import datasets

from benchmarks.fuzzy_tables import held_out_rmse, real, split
from benchmarks.harness import best_times, print_table
from streamcell import FuzzyApproximator
from streamcell.operators.fuzzy.assessment import assess
from streamcell.operators.fuzzy.published.boxes import CUTTINGS, cluster_planes, cut_boxes, fuse
from streamcell.operators.fuzzy.published.layers import find_ranges, to_unit

_TABLES = ("ccpp", "concrete", "airfoil", "kin8nm", "debutanizer")
_METHODS = {
    "NET2 Gaussian": {"method": "net2"},
    "NET2 triangle": {"method": "net2", "membership": "triangle"},
    "NET2 rectangle": {"method": "net2", "membership": "rectangle"},
    "HLM, CSHL": {"method": "hlm"},
    "HLM, ARC": {"method": "hlm", "cutting": "arc"},
    "one plane": {"max_rules": 1},
    "tuned": {},
}
_PLANES = 8


def run(data: Path) -> None:
    tables, rows = list(real(data, _TABLES)), []
    for method, settings in _METHODS.items():
        model, cells = FuzzyApproximator(**settings), []
        for _, X, y in tables:
            cells.append(f"{held_out_rmse(model, *split(X, y)) / y.std():.3f} ({model.learners[0].parts:,})")
        rows.append((method, *cells))
    print_table("Held-out RMSE over the target's standard deviation (and rules)", ("method", *_TABLES), rows)

    rows = []
    for name, X, y in tables:
        both = to_unit(np.column_stack([X, y]), find_ranges(X, y))
        points = both[:, :-1]
        owners = cluster_planes(points, both[:, -1], _PLANES)[1]
        cuts = [partial(cut_boxes, points, owners, cutting) for cutting in CUTTINGS]
        counts = [f"{len(boxes[0]):,} ({len(fuse(*boxes)[0]):,})" for boxes in (cut() for cut in cuts)]
        rows.append((name, *counts, *(1000 * seconds for seconds in best_times(*cuts, rounds=2))))
    header = "table", "CSHL boxes (fused)", "ARC boxes (fused)", "CSHL, ms", "ARC, ms"
    print_table(f"Cutting the rows of {_PLANES} planes into pure boxes", header, rows)

    rows = []
    loaders = datasets.load_breast_cancer, datasets.load_wine
    for name, X, y in tables + [(load.__name__[5:], *load(return_X_y=True)) for load in loaders]:
        found = assess(FuzzyApproximator(latent=True), X, y)
        unit, measure = (y.std(), "RMSE / sd") if name in _TABLES else (1.0, "share wrong")
        rows.append((name, measure, found.baseline_error / unit, found.error / unit))
    print_table("NET1 on held-out rows", ("table", "measure", "alone", "with the virtual feature"), rows)
