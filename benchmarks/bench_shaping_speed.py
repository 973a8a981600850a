"""What a `compute` step costs, and a backtest from Parquet beside one from CSV."""

import asyncio
import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import best_times, print_table
from streamcell import Batch, ComputeStep, FilterStep
from streamcell.cli import main

FIELDS = {
    "ratio": "fuel / air",
    "duty": "1.8 * feed * sqrt(abs(fuel)) + 32",
    "load": "CASE WHEN feed > 500 THEN feed - 500 ELSE 0 END",
}
NAMES = ["fuel", "air", "feed", *(f"x{number}" for number in range(7))]
ROWS = 200_000


def step_seconds(step, size: int, calls: int) -> float:
    """For each batch, from dicts of ten numbers."""
    rows = np.random.default_rng(0).normal(500, 100, (size, len(NAMES))).tolist()
    records = [dict(zip(NAMES, row, strict=True)) for row in rows]
    batches = [[Batch.of(map(dict, records)) for _ in range(calls)] for _ in range(5)]

    async def run() -> None:
        for batch in batches.pop():
            await step.process(batch, None)

    return best_times(lambda: asyncio.run(run()))[0] / calls


def backtest(path: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
        main(["backtest", str(path), "--target", "y", "--time", "time", "--json"])


def run(data: Path) -> None:
    rows = []
    for name, step in (
        ("compute, three expressions", ComputeStep(fields=FIELDS)),
        ("filter", FilterStep(where="feed > 400")),
    ):
        rows.append((name, 1e3 * step_seconds(step, 1000, 20), 1e3 * step_seconds(step, 1, 300)))
    print_table("Expressions", ["step", "µs a record in batches of 1,000", "ms for a lone record"], rows)

    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS, len(NAMES))).round(4)
    y = np.where(np.arange(ROWS) % 60, np.nan, x[:, 0] * x[:, 1] + x[:, 2])
    times = np.datetime64("2024-01-01", "ms") + np.arange(ROWS) * 60_000
    table = pl.DataFrame(x, NAMES).with_columns(
        y=pl.Series(y, nan_to_null=True), time=pl.Series(times).dt.replace_time_zone("UTC")
    )
    with tempfile.TemporaryDirectory() as folder:
        csv, parquet = Path(folder, "t.csv"), Path(folder, "t.parquet")
        table.write_csv(csv, datetime_format="%Y-%m-%dT%H:%M:%SZ")
        table.write_parquet(parquet)
        own, other = best_times(lambda: backtest(parquet), lambda: backtest(csv), rounds=3)
    header = ["Parquet, s", "CSV, s", "ratio"]
    print_table(f"A backtest of {ROWS:,} rows of ten inputs", header, [(own, other, own / other)])
