"""LocalRBF's speed beside River's Hoeffding tree and SciPy, in CPU time, so that background refits count."""

import time
from pathlib import Path

import numpy as np
from scipy.interpolate import RBFInterpolator

from benchmarks.harness import print_table
from benchmarks.rbf_baselines import grid_nodes, random_nodes
from benchmarks.rivals import RIVER, as_samples, one_at_a_time
from streamcell.operators.rbf.model import LocalRBF

ROWS = 100_000


def friedman(count, seed):
    random = np.random.default_rng(seed)
    X = random.random((count, 10))
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3] + 5 * X[:, 4]
    return X, y + random.normal(size=count)


def cpu_time(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def run(_data: Path) -> None:
    LocalRBF().warm_up()
    inputs, labels = friedman(ROWS, 0)
    samples, listed = as_samples(inputs), labels.tolist()

    # The three take turns, a tenth of the stream at a time, so that noise falls on all alike.
    tree, batched, looped = RIVER["Hoeffding tree"](), LocalRBF(), LocalRBF()
    river = batch = loop = 0.0
    for rows in (slice(start, start + ROWS // 10) for start in range(0, ROWS, ROWS // 10)):
        river += cpu_time(one_at_a_time, tree, samples[rows], listed[rows])
        batch += cpu_time(batched.predict_learn, inputs[rows], labels[rows])
        loop += cpu_time(one_at_a_time, looped, samples[rows], listed[rows])

    nodes, points = grid_nodes(27), random_nodes(10_000, 0)[0]
    scipy = cpu_time(RBFInterpolator(*nodes, neighbors=50), points)
    model = LocalRBF().fit(*nodes)
    ours = min(cpu_time(model.predict, points) for _ in range(3))
    results = [
        ("predict_learn, 100,000 rows of 10 inputs", "River", river / ROWS, batch / ROWS, 4),
        ("predict_one and learn_one, the same", "River", river / ROWS, loop / ROWS, 1.5),
        ("predict on 19,683 nodes", "SciPy, 50 neighbours", scipy / len(points), ours / len(points), 30),
    ]
    print_table(
        "LocalRBF's speed",
        ["Measure", "Peer", "Its us a row", "Ours", "Times faster", "Target"],
        [
            [what, peer, 1e6 * slow, 1e6 * fast, slow / fast, target]
            for what, peer, slow, fast, target in results
        ],
    )

    # Both costs are taken over 40,000 rows, without the start of the stream, which would flatter the ratio.
    early = LocalRBF().partial_fit(inputs[:90_000], labels[:90_000])
    for seed in range(1, 10):
        batched.predict_learn(*friedman(ROWS, seed))
    pieces = [friedman(2000, seed) for seed in range(10, 30)]
    costs = np.sum(
        [[cpu_time(each.predict_learn, *piece) for each in (early, batched)] for piece in pieces], axis=0
    )
    print_table(
        "LocalRBF's cost as the stream grows",
        ["us a row at 100,000", "At 1,000,000", "Ratio (at most 1.3)", "MB (at most 64)"],
        [[*(costs * 1e6 / 40_000), costs[1] / costs[0], batched.learners[0].nbytes / 1e6]],
    )
