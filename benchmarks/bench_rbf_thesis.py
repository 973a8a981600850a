"""The comparisons of Dang Thi Thu Hien's thesis (2009) on its test function, with the default solver beside them."""

import time
from pathlib import Path

import numpy as np

from benchmarks import rbf_baselines as baselines
from benchmarks.harness import best_times, print_table
from streamcell.operators.rbf.model import LocalRBF

HEADER = ["Training", "Seconds", "RMSE at the nodes", "RMSE between them"]


def network(**settings):
    return lambda X, y: LocalRBF(**settings).fit(X, y).predict


def measure(name, train, X, y):
    start = time.process_time()
    predict = train(X, y)
    seconds = time.process_time() - start
    checks = (X[:: len(X) // 1331], y[:: len(X) // 1331]), baselines.random_nodes(2000, 0)
    return [name, seconds, *(float(np.sqrt(np.mean((predict(at) - truth) ** 2))) for at, truth in checks)]


def run(_data: Path) -> None:
    for solver in ("ridge", "hdh", "qhdh"):
        LocalRBF(solver).warm_up()

    X, y = baselines.grid_nodes(11)
    trainings = {
        "HDH": network(solver="hdh", region_size=len(y)),
        "HDH, inverse multiquadric": network(solver="hdh", region_size=len(y), kernel="inverse_multiquadric"),
        "HDH, Cauchy": network(solver="hdh", region_size=len(y), kernel="cauchy"),
        "QHDH": network(solver="qhdh", region_size=len(y)),
        "Quick, Looney's radius": baselines.looney,
        "Quick, Haykin's radius": baselines.haykin,
        "k-means, 200 centres": baselines.k_means,
        "Full gradient, 200 centres": baselines.full_gradient,
        "Multiquadric, dense solve": baselines.multiquadric,
        "ridge (local)": network(),
    }
    print_table(
        "Global networks on 1,331 grid nodes", HEADER, [measure(*pair, X, y) for pair in trainings.items()]
    )

    X, y = baselines.grid_nodes(27)
    trainings = {
        f"{solver.upper()}, {'global' if size == len(y) else f'regions of {size:,}'}": network(
            solver=solver, region_size=size
        )
        for solver in ("hdh", "qhdh")
        for size in (len(y), 1024, 128)
    } | {"ridge": network()}
    print_table(
        "Global against local on 19,683 grid nodes",
        HEADER,
        [measure(*pair, X, y) for pair in trainings.items()],
    )

    rows = [retraining(size, X, y) for size in (1024, 128)]
    print_table(
        "One more node among 19,683, HDH", ["Region size", "ms, its region", "ms, all anew", "Ratio"], rows
    )


def retraining(size, X, y):
    model, new = LocalRBF("hdh", region_size=size), zip(*baselines.random_nodes(20, 1), strict=True)
    (full,) = best_times(lambda: model.fit(X, y), rounds=1)
    (incremental,) = best_times(lambda: [model.partial_fit([x], [label]) for x, label in new], rounds=1)
    return [size, 1000 * incremental / 20, 1000 * full, 20 * full / incremental]
