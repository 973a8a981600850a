"""What a control loop needs of a soft sensor: its gains, its forecasts, and the loop's own error."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table
from benchmarks.plants import dynamic_plant, lagged, rmse, wander
from benchmarks.rivals import Floats
from streamcell import FuzzyApproximator, LocalRBF

MODELS = {"`rbf`": LocalRBF, "`fuzzy`": FuzzyApproximator}


def served_gains(make: Callable, every: int, seeds: range = range(400, 406)) -> Floats:
    """Each input's gain over its true one, at twenty places in the second half of each run."""
    ratios = []
    for seed in seeds:
        plant, responses = dynamic_plant(seed, 300 if every > 1 else 6000, every)
        model, edges = make(), np.linspace(0.5, 1, 21) * len(plant.truth)
        for start, end in itertools.pairwise([0, *edges.astype(int)]):
            model.predict_learn(plant.inputs[start:end], plant.labels[start:end], plant.delay * (every > 1))
            ratios.append(
                model.extras(plant.inputs[end - 1 : end])["gains"][0] / [each.gain for each in responses]
            )
    return np.array(ratios)


def forecast_error(make: Callable, seeds: range = range(400, 404), rows_ahead: int = 20) -> float:
    """Within the dead time, over the error of assuming no change."""
    errors = []
    for seed in seeds:
        random, model = np.random.default_rng(seed), make()
        inputs = wander(random, 10_000, 0.97, 2)
        truth = lagged(inputs[:, 0], 25, 8) - 0.7 * lagged(inputs[:, 1], 40, 15)
        labels = np.where(np.arange(len(truth)) % 40, np.nan, random.normal(truth, 0.05))
        for start, end in itertools.pairwise([0, *range(5000, 9900, 70)]):
            model.predict_learn(inputs[start:end], labels[start:end], 40)
            later = truth[end + rows_ahead]
            errors.append(
                [model.predict(inputs[end : end + 1], horizon=rows_ahead)[0] - later, truth[end] - later]
            )
    return float(np.divide(*map(rmse, np.transpose(errors))))


class LeastSquares:
    """Fitted once on the step tests, and then given a bias update of 0.3. It may be told the plant's dynamics."""

    def __init__(self, dead_time: int = 0, time_constant: float = 1e-9) -> None:
        self.dead_time, self.time_constant = dead_time, time_constant
        self.weights, self.bias, self.state, self.waiting, self.row, self.past = None, 0.0, None, [], 0, []

    def predict_learn(self, inputs: Floats, labels: Floats, delay: int) -> Floats:
        if self.weights is None:
            columns = [lagged(column, self.dead_time, self.time_constant) for column in inputs.T]
            seen = np.column_stack([*columns, np.ones(len(inputs))])
            self.weights = np.linalg.lstsq(seen[~np.isnan(labels)], labels[~np.isnan(labels)])[0]
            self.state, self.past = seen[-1, :-1], list(inputs[len(inputs) - self.dead_time :])
            return seen @ self.weights
        if self.waiting and self.waiting[0][0] <= self.row:
            self.bias += 0.3 * (self.waiting.pop(0)[1] - self.bias)
        self.past.append(inputs[0].copy())
        self.state = self.state + (1 - np.exp(-1 / self.time_constant)) * (self.past.pop(0) - self.state)
        value, self.row = self.state @ self.weights[:-1] + self.weights[-1], self.row + 1
        if not np.isnan(labels[0]):
            self.waiting.append((self.row + delay, labels[0] - value))
        return np.array([value + self.bias])

    def qualities(self, inputs: Floats) -> list[str]:
        return ["good"]


LAG, EVERY, DELAY, HISTORY = (3, 6.0), 48, 24, 8000


def closed_loop(
    model, seed: int, is_misleading: bool = False, holds: bool = True
) -> tuple[float, float, float]:
    """The true quality's RMS error under PI control, the share of time at a limit, and the error before control.

    Impurity is 2 - reflux + 0.6 feed + an unmeasured upset. With `holds`, the controller stops on a suspect value.
    """
    random, rows = np.random.default_rng(seed), 2 * HISTORY
    feed, noise, since = (
        0.5 * wander(random, rows, 0.995)[:, 0],
        random.normal(0, 0.05, rows),
        np.arange(rows) - HISTORY,
    )
    if is_misleading:  # operators answer an upset that no tag shows
        upset = 0.5 * wander(random, rows, 0.998)[:, 0]
        reflux, target = 0.6 * upset + 0.1 * wander(random, rows, 0.99)[:, 0], np.full(rows, 2.0)
    else:
        upset = 0.1 * wander(random, rows, 0.9995)[:, 0] + 0.6 * (since > 1500) - 0.9 * (since > 6500)
        reflux, target = np.repeat(random.normal(0, 0.5, rows // 80), 80), 2 - 0.5 * (since > 3000)
    read = feed.copy()
    if not is_misleading:
        read[HISTORY + 4500 : HISTORY + 4900] = read[HISTORY + 4500]
    rest = 2 + 0.6 * lagged(feed, *LAG) + upset
    effect, is_sampled = lagged(reflux, *LAG), np.arange(rows) % EVERY == 0
    before = rmse((rest - effect - target)[HISTORY:])
    labels = np.where(is_sampled, rest - effect + noise, np.nan)
    model.predict_learn(np.column_stack([reflux, read])[:HISTORY], labels[:HISTORY], DELAY)
    integral = output = 0.0
    for row in range(HISTORY, rows):
        reflux[row] = output
        effect[row] = effect[row - 1] + (1 - np.exp(-1 / LAG[1])) * (reflux[row - LAG[0]] - effect[row - 1])
        inputs, label = np.array([[output, read[row]]]), rest[row] - effect[row] + noise[row]
        is_frozen = holds and read[row] == read[row - 1] and model.qualities(inputs)[0] == "suspect"
        error = (
            model.predict_learn(inputs, np.array([label if is_sampled[row] else np.nan]), DELAY)[0]
            - target[row]
        )
        if not is_frozen:
            integral = float(np.clip(integral + 0.08 * error, -3, 3))
            output = float(np.clip(integral + 0.5 * error, -3, 3))
    return rmse((rest - effect - target)[HISTORY:]), float(np.mean(np.abs(reflux[HISTORY:]) > 2.99)), before


def static_plant(kind: str, seed: int, rows: int = 3000) -> tuple[Floats, Floats]:
    """Four inputs, and a label in every row, with noise and an offset that wanders."""
    random = np.random.default_rng(seed)
    inputs = wander(random, rows, 0.998 if kind == "slow inputs" else 0.98, 4)
    if kind == "set points":
        inputs = random.normal(random.normal(size=(rows // 40, 4)).repeat(40, axis=0), 0.02)
    drift, noise = (0.005, 0.3) if kind == "noisy labels" else (0.03, 0.05)
    return inputs, random.normal(response(kind, inputs) + np.cumsum(random.normal(0, drift, rows)), noise)


def response(kind: str, inputs: Floats) -> Floats:
    a, b, c, d = inputs.T
    return (
        2 * a + np.sin(b) + (kind not in ("additive", "slow inputs")) * (0.7 * a * np.tanh(b) + 0.4 * c * d)
    )


def what_if_errors(model, kind: str, seed: int, delay: int) -> Iterator[float]:
    """Every 100 rows from half way on, the first input moves 0.3 deviations down and up from where it is."""
    inputs, labels = static_plant(kind, seed)
    for stop in range(100, len(labels) + 1, 100):
        model.predict_learn(inputs[stop - 100 : stop], labels[stop - 100 : stop], delay)
        if 2 * stop > len(labels):
            queries = inputs[stop - 1] + np.outer([-0.3, 0, 0.3], [1, 0, 0, 0])
            moved = np.diff(model.predict(queries, horizon=1000))
            yield from np.abs(moved / np.diff(response(kind, queries)) - 1)


def what_if(make: Callable, kind: str, delay: int) -> float:
    return float(
        np.mean(
            [error < 0.1 for seed in range(10, 14) for error in what_if_errors(make(), kind, seed, delay)]
        )
    )


def run(data: Path, models: dict[str, Callable] = MODELS) -> None:
    rows = []
    for every in (1, 40):
        ratios = [served_gains(make, every) for make in models.values()]
        shares = [f"{np.mean(np.abs(each - 1) < 0.1):.0%}, {np.mean(each <= 0):.0%}" for each in ratios]
        rows.append([f"Gains within 10%, and of the wrong sign; a label per {every} row(s)", *shares])
    rows.append(["Forecast error over that of no change", *map(forecast_error, models.values())])
    rivals = [np.mean([closed_loop(LeastSquares(*lag), seed)[0] for seed in range(3)]) for lag in ((), LAG)]
    for holds in (True, False):
        errors = [
            np.mean([closed_loop(make(), seed, holds=holds)[0] for seed in range(3)])
            for make in models.values()
        ]
        title = f"A loop that {'holds' if holds else 'goes on'} while a value is suspect: error over least squares"
        shares = ("{:.2f} / {:.2f}".format(*np.divide(error, rivals)) for error in errors)
        rows.append([f"{title} with a bias update / the same given the true dynamics", *shares])
    loops = [
        np.mean([closed_loop(make(gains={0: [-2, -0.5]}), s, True) for s in range(3)], axis=0)
        for make in models.values()
    ]
    rows.append(
        ["After a misleading history, gain stated: error over the operators'", *(e / b for e, _, b in loops)]
    )
    rows.append(["The same: time with the valve at a limit", *(f"{limit:.1%}" for _, limit, _ in loops)])
    for kind in ("additive", "interactions", "noisy labels", "slow inputs", "set points"):
        shares = [
            " / ".join(f"{what_if(make, kind, delay):.0%}" for delay in (0, 30)) for make in models.values()
        ]
        rows.append([f"What-if within 10%, {kind}; prompt / 30 rows late", *shares])
    print_table("In a control loop", ["", *models], rows)
