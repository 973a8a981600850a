"""A plant's bad week: shifts, wild labels, spikes, shutdowns and broken transmitters, beside ridge regression."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table
from benchmarks.plants import Plant, lagged, measured, ridge, rmse, static_plant, wander, with_bias_update
from benchmarks.rivals import Floats
from streamcell import FuzzyApproximator, LocalRBF
from streamcell.operators.learning.learner import QUALITY, VALUE
from streamcell.operators.learning.waiting import WaitingLabels
from streamcell.stream.quality import GOOD, WARMING_UP

Sensor = Callable[[Plant], tuple[Floats, Floats]]
"""Gives each row's value and quality."""

SEEDS = range(100, 104)
AFTER = 40  # labels that follow a fault


def layered(make: Callable) -> Sensor:
    def run(plant: Plant) -> tuple[Floats, Floats]:
        learner = make().new_learner(plant.inputs.shape[1])
        answers = WaitingLabels.none(learner).advance(learner, plant.inputs, plant.labels, plant.delay)
        return answers[:, VALUE], answers[:, QUALITY]

    return run


def rival(plant: Plant) -> tuple[Floats, Floats]:
    inputs = np.where(np.isnan(plant.inputs), np.nanmean(plant.inputs, axis=0), plant.inputs)
    values = with_bias_update(
        ridge, inputs, plant.labels, plant.delay, max(10, len(inputs) // plant.every // 20)
    )
    return values, np.where(np.isnan(values), WARMING_UP, GOOD)


SENSORS = {"`rbf`": layered(LocalRBF), "`fuzzy`": layered(FuzzyApproximator), "Ridge, bias update": rival}


def plants(before: int, seeds: range) -> Iterator[Plant]:
    """Straight and curved, with a label in 20 rows and in every row."""
    for seed in seeds:
        yield static_plant(seed, before + AFTER, every=(20, 20, 1)[seed % 3], is_curved=seed % 2 == 1)


def served_after(plant: Plant, first: int, last: int) -> slice:
    """The rows served while so many labels were known."""
    return slice((first - 1) * plant.every + plant.delay + 1, last * plant.every + plant.delay + 1)


def shift_left(sensor: Sensor, before: int, noises: float, seeds: range = SEEDS) -> float:
    """The mean share of a shift that is missing after four labels."""
    shares = []
    for plant in plants(before, seeds):
        shift = noises * plant.noise * (np.arange(len(plant.truth)) >= before * plant.every)
        moved = sensor(plant._replace(labels=plant.labels + shift))[0] - sensor(plant)[0]
        shares.append(1 - moved[served_after(plant, before + 4, before + 4)].mean() / shift[-1])
    return float(np.mean(np.abs(shares)))


def wild_labels(count: int, value: Callable[[float], float]) -> Callable[[Plant, int], tuple[Plant, int]]:
    def spoil(plant: Plant, at: int) -> tuple[Plant, int]:
        labels, rows = plant.labels.copy(), (at + np.arange(count)) * plant.every
        labels[rows] = value(labels[rows])
        return plant._replace(labels=labels), at + count

    return spoil


def spike(value: float) -> Callable[[Plant, int], tuple[Plant, int]]:
    def spoil(plant: Plant, at: int) -> tuple[Plant, int]:
        inputs = plant.inputs.copy()
        inputs[at * plant.every, 0] = value
        return plant._replace(inputs=inputs), at + 1

    return spoil


def broken_input(reading: float, is_noisy: bool) -> Callable[[Plant, int], tuple[Plant, int]]:
    def spoil(plant: Plant, at: int) -> tuple[Plant, int]:
        inputs, rows = plant.inputs.copy(), slice(at * plant.every, (at + 8) * plant.every)
        inputs[rows, 0] = reading * (1 + 0.01 * is_noisy * inputs[rows, 3] / 100)
        return plant._replace(inputs=inputs), at + 8

    return spoil


def shutdown(plant: Plant, at: int) -> tuple[Plant, int]:
    inputs, labels, rows = (
        plant.inputs.copy(),
        plant.labels.copy(),
        slice(at * plant.every, (at + 12) * plant.every),
    )
    inputs[rows, :2] = 0.02 * (inputs[rows, :2] - [80, 50]) * [1, 0] + [20, 0]
    labels[rows] *= 0
    return plant._replace(inputs=inputs, labels=labels), at + 12


def idle_input_starts(plant: Plant, at: int) -> tuple[Plant, int]:
    inputs, is_idle = plant.inputs.copy(), np.arange(len(plant.inputs)) < at * plant.every
    inputs[is_idle, 3] = 1e-4 * (inputs[is_idle, 3] - 100)
    effect = 0.4 * np.tanh(inputs[:, 3] / 100)
    return plant._replace(inputs=inputs, labels=plant.labels + effect, truth=plant.truth + effect), at


FAULTS = {
    "A label 30 noises off": (wild_labels(1, lambda label: label + 0.9), (2, 30, 300)),
    "A label of 3.4e38": (wild_labels(1, lambda label: 3.4e38), (0, 2, 300)),
    "Two labels 30 noises off": (wild_labels(2, lambda label: label + 0.9), (2, 30, 300)),
    "Two labels of -9999": (wild_labels(2, lambda label: -9999), (0, 30, 300)),
    "An input 8 deviations off": (spike(88), (2, 30, 300)),
    "An input of 3.4e38": (spike(3.4e38), (0, 2, 300)),
    "An input at -9999 for eight labels": (broken_input(-9999, False), (30, 300)),
    "An input near full scale for eight labels": (broken_input(850, True), (30, 300)),
    "A shutdown, with 12 labels of 0": (shutdown, (30, 300)),
    "An idle input starts": (idle_input_starts, (30, 300)),
}


def harm(sensor: Sensor, spoil: Callable, at: int, seeds: range = SEEDS) -> float:
    """The error from 10 to 25 labels after a fault, over that of the same run without it."""
    errors = []
    for plant in plants(at, seeds):
        spoiled, end = spoil(plant, at)
        rows = served_after(plant, end + 10, end + 25)
        # A plant that is down has no results to give either way.
        plant = plant._replace(labels=np.where(spoiled.labels == 0, np.nan, plant.labels))
        errors.append([rmse((sensor(each)[0] - each.truth)[rows]) for each in (spoiled, plant)])
    return float(np.divide(*np.mean(errors, axis=0)))


def harm_of_many(sensor: Sensor, seeds: range = SEEDS) -> float:
    """With 1% of the labels ten times too large, or 30 noises off."""
    errors = []
    for seed, plant in zip(seeds, plants(800, seeds), strict=True):
        is_wild = np.random.default_rng(seed).random(len(plant.labels)) < 0.01
        labels = np.where(is_wild, plant.labels * 10 if seed % 4 < 2 else plant.labels + 0.9, plant.labels)
        rows = served_after(plant, 30, 840)
        errors.append(
            [rmse((sensor(each)[0] - plant.truth)[rows]) for each in (plant._replace(labels=labels), plant)]
        )
    return float(np.divide(*np.mean(errors, axis=0)))


def wrong_and_good(sensor: Sensor, fault: str, seeds: range = SEEDS) -> float:
    """The share of values that are good and ten noises off, while an input is frozen or just after an outage."""
    shares = []
    for seed in seeds:
        random, start = np.random.default_rng(seed), 4000
        inputs = wander(random, 5000, 0.98, 2)
        truth = lagged(inputs[:, 0], 20, 5) - 0.5 * inputs[:, 1]
        inputs[start : start + 600, 0] = inputs[start, 0] if fault == "frozen" else np.nan
        values, qualities = sensor(Plant(inputs, truth, measured(random, truth, 0.03, 20), 0.03, 20, 10))
        rows = slice(start, start + 600) if fault == "frozen" else slice(start + 600, start + 640)
        shares.append(np.mean(((np.abs(values - truth) > 0.3) & (qualities == GOOD))[rows]))
    return float(np.mean(shares))


def good_when_healthy(sensor: Sensor, kind: str, seeds: range = SEEDS) -> float:
    shares = []
    for seed, plant in zip(seeds, plants(300, seeds), strict=True):
        inputs, random = plant.inputs.copy(), np.random.default_rng(seed)
        if kind == "set points":
            inputs[:, 2] = inputs[
                np.maximum.accumulate(
                    np.arange(len(inputs)) * (random.random(len(inputs)) < 0.2 / plant.every)
                ),
                2,
            ]
        for row in range(1, len(inputs)) if kind == "compressed" else ():
            inputs[row] = np.where(
                np.abs(inputs[row] - inputs[row - 1])
                < 0.1 * plant.inputs[:50].std(axis=0) + [0.1, 0.3, 0.02, 0.5],
                inputs[row - 1],
                inputs[row],
            )
        moved = (inputs[:, 2] - plant.inputs[:, 2]) * (kind == "set points")
        qualities = sensor(plant._replace(inputs=inputs, labels=plant.labels + moved))[1]
        shares.append(np.mean(qualities[qualities != WARMING_UP] == GOOD))
    return float(np.mean(shares))


def run(data: Path, sensors: dict[str, Sensor] = SENSORS) -> None:
    def table(title: str, cases: dict[str, Callable[[Sensor], str]]) -> None:
        print_table(
            title, ["", *sensors], [[name, *map(case, sensors.values())] for name, case in cases.items()]
        )

    table(
        "The share of a lasting shift that is left after four labels",
        {
            f"{noises} noises, after {before:,} labels": lambda s, b=before, n=noises: (
                f"{shift_left(s, b, n):.0%}"
            )
            for noises, before in itertools.product((5, 50), (60, 300, 1000))
        },
    )
    faults = {
        f"{name}, after {' / '.join(map(str, places))} labels": (
            lambda s, spoil=spoil, places=places: " / ".join(f"{harm(s, spoil, at):.3g}" for at in places)
        )
        for name, (spoil, places) in FAULTS.items()
    }
    faults["1% of the labels wild, throughout"] = lambda s: f"{harm_of_many(s):.3g}"
    table("The error ten labels after a fault, over that without it", faults)
    table(
        "Values that are good, and ten noises off",
        {
            "While an input is frozen": lambda s: f"{wrong_and_good(s, 'frozen'):.1%}",
            "In the 40 rows after an outage": lambda s: f"{wrong_and_good(s, 'outage'):.1%}",
        },
    )
    table(
        "Values that are good on a healthy plant",
        {
            kind: lambda s, kind=kind: f"{good_when_healthy(s, kind):.1%}"
            for kind in ("plain", "set points", "compressed")
        },
    )
