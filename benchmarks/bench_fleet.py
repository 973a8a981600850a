"""Fleets with `share`: accuracy beside pooled models, new units, drift, and the cost of 10,000 keys."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from benchmarks.harness import print_table
from streamcell import Flow, FuzzyStep, MemorySink, MemorySource, RBFStep, Step
from streamcell.stream.worker import run_alone

UNITS, NOISE = 200, 0.1
STEPS = {"`rbf`": RBFStep, "`fuzzy`": FuzzyStep}
INPUTS = ["flow", "speed", "viscosity"]


def pumps(seed: int, rounds: int, every: int, units: int = UNITS) -> pd.DataFrame:
    """Each unit has an offset of its own. The head falls off sharply past a flow that depends on the speed."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((rounds * units, 3)), columns=INPUTS)
    frame["round"], frame["unit"] = np.divmod(frame.index, units)
    knee = np.tanh(4 * (frame.flow - 0.3 - 0.4 * frame.speed))
    frame["truth"] = (
        12 * frame.speed - 5 * knee + 3 * np.exp(-2 * frame.viscosity) + rng.normal(0, 2, units)[frame.unit]
    )
    frame["noise"] = np.where((frame["round"] + frame.unit) % every, np.nan, rng.normal(0, NOISE, len(frame)))
    return frame.assign(y=frame.truth + frame.noise)


def served(kind: Any, frame: pd.DataFrame, inputs: list[str] = INPUTS, **settings: Any) -> np.ndarray:
    step, parts = kind(inputs=inputs, target="y", output="v", repeats="learn", **settings), []
    flow = Flow("fleet", MemorySource(frame[["unit", *inputs, "y"]]), [Step(step)], key="unit")
    flow.meter.watchers.append(lambda _, batch: parts.append(batch.numbers(["v"])[:, 0]))
    asyncio.run(run_alone(flow))
    return np.concatenate(parts)


def pooled(make: Callable[[], Any], frame: pd.DataFrame, rounds: range) -> np.ndarray:
    """Refitted before each of these rounds, with the units' offsets found by backfitting."""
    values = np.full(len(frame), np.nan)
    for start in rounds:
        known = frame[(frame["round"] < start) & frame.y.notna()]
        offsets = pd.Series(0.0, range(UNITS))
        for _ in range(8):
            model = make().fit(known[INPUTS], known.y - offsets[known.unit].to_numpy())
            offsets = (
                (known.y - model.predict(known[INPUTS]))
                .groupby(known.unit)
                .mean()
                .reindex(range(UNITS), fill_value=0)
            )
        rows = frame[frame["round"].between(start, start + rounds.step - 1)]
        values[rows.index] = model.predict(rows[INPUTS]) + offsets[rows.unit].to_numpy()
    return values


def rmse(values: np.ndarray, truth: Any, rows: Any) -> float:
    return float(np.sqrt(np.nanmean((values - np.asarray(truth))[rows] ** 2)))


def accuracy(data: Path) -> None:
    frame = pumps(0, 50, 5)
    late = frame["round"] >= 30
    rivals = (
        lambda: make_pipeline(PolynomialFeatures(2), LinearRegression()),
        lambda: lightgbm.LGBMRegressor(n_estimators=200, min_child_samples=5, n_jobs=1, verbose=-1),
    )
    quadratic, boosted = (rmse(pooled(make, frame, range(30, 50, 5)), frame.truth, late) for make in rivals)
    engines = pd.read_csv(data / "fleet" / "turbofans.csv")
    engines = engines.rename(columns={engines.columns[-1]: "truth"})
    engines["y"] = engines.truth.where(engines.groupby("unit").cumcount() % 15 == 0)
    sensors, second_half = list(engines.columns[2:-2]), engines.index >= len(engines) // 2
    newcomers = frame[(frame.unit >= 20) | (frame["round"] >= 25)].reset_index(drop=True)
    labels_before = newcomers.y.notna().groupby(newcomers.unit).transform(lambda has: has.cumsum() - has)
    rows = []
    for name, kind in STEPS.items():
        alone, shared = (rmse(served(kind, frame, share=share), frame.truth, late) for share in (False, True))
        values = served(kind, newcomers, share=True)
        new = rmse(values, newcomers.truth, (newcomers.unit < 20) & (labels_before == 3))
        fans = [
            rmse(served(kind, engines, sensors, share=share), engines.truth, second_half)
            for share in (False, True)
        ]
        ratios = (shared / other for other in (alone, quadratic, boosted))
        rows.append((name, shared, *ratios, new / shared, *fans))
    print_table(
        f"{UNITS} pumps with ten labels each, scored against the truth from the sixth on",
        ["Step", "RMSE", "Over a model each", "Over a pooled quadratic", "Over pooled LightGBM",
         "A new unit after three labels", "Turbofans: a model each", "Shared"],
        rows,
    )  # fmt: skip


def drift() -> None:
    """The fleet follows a season of ten times the noise. One unit moves by five times the noise from label 20 on."""
    rows = []
    for name, kind in STEPS.items():
        for title, length in (("at once", 1), ("over ten labels", 10)):
            frame, scores = pumps(length, 40, 1), MemorySink()
            frame["y"] += 10 * NOISE * np.sin(frame["round"] / 6)
            frame["y"] -= 5 * NOISE * (frame.unit == 17) * ((frame["round"] - 19) / length).clip(0, 1)
            served(kind, frame, share=True, scores=scores)
            found = pd.DataFrame(scores.records).assign(round=frame["round"])
            begins = found[found.drifting & ~found.groupby("key").drifting.shift(fill_value=False)]
            flagged = begins["round"][(begins.key == "17") & (begins["round"] >= 20)].min() - 19
            ranks = found[found["round"] == 29].set_index("key").drift.abs().rank(ascending=False)
            rows.append(
                (name, title, flagged, int(ranks["17"]), 1000 * (begins.key != "17").sum() / len(found))
            )
    print_table(
        "Drift",
        ["Step", "Move", "Labels until flagged", "Rank after ten", "False alarms in 1,000 labels"],
        rows,
    )


def cost() -> None:
    """From dicts in memory, with one label in 50."""
    fleet, rng = pumps(0, 20, 50, 10_000), np.random.default_rng(0)
    wide = pd.DataFrame(rng.random((200_000, 40))).add_prefix("x").assign(unit=0)
    wide["y"] = (np.sin(3 * wide.x0) + wide.x1 + rng.normal(0, NOISE, len(wide)))[::50]
    rows = []
    for title, frame, inputs, share in (
        ("10,000 keys", fleet, INPUTS, False),
        ("10,000 keys with `share`", fleet, INPUTS, True),
        ("One key, 40 inputs", wide, list(wide.columns[:40]), False),
    ):
        step = RBFStep(inputs=inputs, target="y", share=share)
        records = frame[["unit", *inputs]].to_dict("records")
        for row, label in frame.y.dropna().items():
            records[row]["y"] = label
        step.warm_up()
        start = time.process_time()
        state = asyncio.run(run_alone(Flow("fleet", MemorySource(records), [Step(step)], key="unit")))[
            "prediction"
        ]
        rows.append(
            (title, len(frame) / (time.process_time() - start), state.nbytes / frame.unit.nunique() / 1000)
        )
    print_table("An `rbf` flow with one label in 50", ["Flow", "Records per CPU-second", "KB a key"], rows)


def run(data: Path) -> None:
    accuracy(data)
    drift()
    cost()
