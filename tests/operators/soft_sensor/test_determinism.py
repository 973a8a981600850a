"""A flow's results depend on the order of its records: not on batches, crashes, spills or queries."""

import contextlib
import random

import pytest

from streamcell.connectors.memory import MemorySink, SimulatedCrash
from streamcell.connectors.state_file import FileStore
from streamcell.operators.soft_sensor.fuzzy import FuzzyStep
from streamcell.operators.soft_sensor.rbf import RBFStep
from streamcell.stream.flow import FlowInput
from streamcell.stream.times import TimeField
from tests.operators.soft_sensor.kit import DAY, MINUTE, START, PupilStep, labels, outputs, pipeline, source
from tests.stream.rig import snapshots_when


class Case:
    """A messy plant, and a random choice of settings."""

    def __init__(self, seed, rows=250):
        rng = random.Random(seed)
        units = "abcd"[: rng.choice([1, 2, 4])]
        self.samples, self.late, self.queries = [], [], []
        now, held, is_frozen = START, 0.0, False
        for row in range(rows):
            now += rng.choice([0, MINUTE, MINUTE, MINUTE, 3 * MINUTE]) + DAY * (rng.random() < 0.003)
            unit = rng.choice(units[: 1 + row // 30])
            is_frozen ^= rng.random() < (0.2 if is_frozen else 0.02)
            x = rng.random()
            held = held if rng.random() < 0.7 else round(3 * x, 1)
            time = (
                now
                - rng.choice([0, 0, 0, 2 * MINUTE])
                + rng.choice([1, -1]) * 900 * DAY * (rng.random() < 0.02)
            )
            sample = {
                "at": now,
                "t": time,
                "unit": unit,
                "n": row // rng.choice([1, 1, 3]),
                "stop": is_frozen,
            }
            sample |= {"x": None if rng.random() < 0.05 else x, "v": rng.random()}
            self.samples.append(sample | ({"y": held} if row % 100 < 25 else {}))
            while rng.random() < 0.35:
                arrives = now + rng.choice([-40, -2, 0, 1, 5, 5, 20, 90]) * MINUTE
                report = {"at": arrives, "taken": now + rng.randint(-MINUTE, MINUTE), "n": sample["n"]}
                report |= {
                    "unit": unit if rng.random() < 0.9 else "e",
                    rng.choice("yyz"): round(3 * x + rng.random()),
                }
                self.late.append(report)
            if rng.random() < 0.1:
                self.queries.append(
                    {"at": now, "unit": rng.choice("abe"), "x": 5.0, "v": 1.0, "horizon": row % 4}
                )
        self.late.sort(key=lambda report: report["at"])
        self.join = rng.choice([{}, {}, {"id": "n"}, {"id": "n"}, None])
        self.options = {
            "inputs": ["x", "v"],
            "target": rng.choice(["y", ["y", "z"]]),
            "lags": rng.choice([[], [1, 4]]),
            "averages": rng.choice([[], {"x": [5]}]),
            "changes": [2] * (seed % 2),
            "freeze_if": rng.choice([None, "stop"]),
            "max_label_age": rng.choice([None, "10m"]),
            "tolerance": rng.choice(["40s", "5m"]),
            "dead_time": rng.choice([0, 0, "4m"]),
            "window": rng.choice([0, 0, "8m"]),
            "max_wait": rng.choice(["30m", "3d"]),
            "max_waiting": rng.choice([3, 12, 1000]),
        }

    async def run(self, kind, batch_size, crash_at=None, asks=False, **options):
        scores = MemorySink()
        step = kind(**self.options, scores=scores)
        built = pipeline(
            step,
            source(self.samples, batch_size, crash_at),
            key="unit",
            time=TimeField(field="t"),
            labels=None if self.join is None else labels(self.late, batch_size, **self.join),
            queries=FlowInput(source(self.queries), sink=MemorySink()) if asks else None,
            **options,
        )
        with contextlib.nullcontext() if crash_at is None else pytest.raises(SimulatedCrash):
            await built.run()
        if crash_at is not None:
            await built.run()
        return (outputs(built).records, scores.records), step.meter.targets[0]


@pytest.mark.parametrize("seed", range(24))
async def test_batches_and_queries_change_nothing(seed):
    case = Case(seed)
    expected, meter = await case.run(PupilStep, 1000)
    assert meter.labels["learned"]
    for batch_size, asks in ((1, False), (7, True)):
        records, other = await case.run(PupilStep, batch_size, asks=asks)
        assert records == expected
        assert (other.labels, other.qualities) == (meter.labels, meter.qualities)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [(PupilStep, seed) for seed in range(12)]
    + [(RBFStep, 1), (RBFStep, 2), (FuzzyStep, 3), (RBFStep, 21), (FuzzyStep, 22)],
)
async def test_crashes_and_spills_change_nothing(tmp_path, monkeypatch, kind, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(FileStore, "commit_interval", 0.0)
    monkeypatch.setattr(FileStore, "snapshot_policy", snapshots_when(lambda: rng.random() < 0.2))
    case = Case(100 + seed)
    case.options |= {"share": True} if seed > 20 else {}
    expected, _ = await case.run(kind, 1000)
    megabytes = 0.001 if seed % 2 else 1024
    records, _ = await case.run(
        kind, 9, rng.randrange(50, 250), state_dir=tmp_path, model_megabytes=megabytes
    )
    assert records == expected
