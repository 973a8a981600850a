"""The thesis's experiment, for each of its learning rules: five 8x8 binary pairs, trained to E <= 10."""

import time
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table
from streamcell.operators.cellular.training import thesis

SEEDS = 20


def run(data: Path) -> None:
    unseen, outlines = thesis.binary_shapes(np.random.default_rng(SEEDS), 100, size=16)
    rows = []
    for name, rule in thesis.RULES.items():
        outcomes, seconds, wrong = [], [], []
        for seed in range(SEEDS):
            rng = np.random.default_rng(seed)
            start = time.process_time()
            outcomes.append(thesis.learn(rule, *thesis.binary_shapes(rng, 5), rng, rule.max_rounds))
            seconds.append(time.process_time() - start)
            output = thesis.network_of(outcomes[-1].weights).settle(unseen).output
            wrong.append(100 * np.mean(output * outlines <= 0))
        rows.append(
            [
                name,
                rule.order,
                sum(outcome.error <= outcome.goal for outcome in outcomes),
                sum(outcome.settled for outcome in outcomes),
                *(float(np.median(values)) for values in ([x.rounds for x in outcomes], seconds, wrong)),
            ]
        )
    print_table(
        f"Learning rules, {SEEDS} seeds (medians; marking no edge gets {np.mean(outlines > 0):.1%} wrong)",
        ["Method", "Order", "Reached E <= 10", "Settled", "Rounds", "CPU seconds", "Unseen cells wrong, %"],
        rows,
    )
