"""What each heuristic of the layers is worth: `rbf`'s error without it, over that with it."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks import bench_situations as situations
from benchmarks.bench_dynamics import among_tags, error_of
from benchmarks.harness import print_table, read_table
from benchmarks.rivals import scored_rmse
from streamcell import LocalRBF

WITHOUT = {
    "Jumps": {"restless_runs": 0},
    "The chart for small shifts": {"shift_signal": math.inf},
    "No jump at a new set point": {"step_errors": 0},
    "Upsets": {"upset_ranges": 0},
    "Dropping a lone surprise": {"common_surprises": 0},
    "The wandering offset as the least error": {"wander_share": 0},
    "Spike checks": {"spike_steps": 1e300},
    "The surface's handicap": {"surface_handicap": 0},
    "The transients' handicap": {"transient_handicap": 0},
    "Drifting planes": {"has_drifting_planes": 0},
    "The autoregression": {"dense_rows": 0},
    "Products in the search": {"finds_products": 0},
    "Keeping what the surface uses": {"kept_effect": math.inf},
}


def errors(data: Path, make: Callable) -> list[float]:
    found, sensor = [], situations.layered(make)
    for table, delay in (("air_quality_co", 0), ("concrete", 0), ("debutanizer", 0), ("airfoil", 30)):
        _, inputs, labels = read_table(data, table)
        found.append(scored_rmse(make().predict_learn(inputs, labels, delay), labels))
    for table in ("tabular/gas_turbine_nox", "dynamic/exchanger"):
        plant = among_tags(data, table, 250)
        found.append(error_of(make().predict_learn(plant.inputs, plant.labels, plant.delay), plant))
    faults = [
        situations.FAULTS[name][0] for name in ("Two labels 30 noises off", "An input 8 deviations off")
    ]
    return [
        *found,
        situations.shift_left(sensor, 60, 10),
        situations.shift_left(sensor, 300, 3),
        *(situations.harm(sensor, each, 60) for each in faults),
    ]


def run(data: Path) -> None:
    def make(changes: dict) -> LocalRBF:
        model = LocalRBF()
        model.tuning = replace(model.tuning, **changes)
        return model

    usual, rows = errors(data, LocalRBF), []
    for name, changes in WITHOUT.items():
        found = errors(data, lambda changes=changes: make(changes))
        rows.append([name, *(own / other for own, other in zip(found, usual, strict=True))])
    tables = [
        "air_quality_co",
        "concrete",
        "debutanizer",
        "airfoil, late",
        "turbine, 30 tags",
        "exchanger, 30 tags",
    ]
    print_table(
        "The error without each heuristic",
        ["Without", *tables, "Shift", "Small shift", "Wild labels", "Spike"],
        rows,
    )
