"""The whole `streamcell backtest` command on a million rows, beside its model alone on arrays in memory."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import best_times, print_table
from benchmarks.kafka_rig import INPUTS, stream
from streamcell.operators.rbf.model import LocalRBF

ROWS = 1_000_000
DELAY = 30


def command(path: Path) -> tuple[float, float]:
    """Its seconds, start-up included, and its peak memory in MB."""
    arguments = ["-m", "streamcell", "backtest", str(path), "--target", "y", "--delay", str(DELAY), "--json"]
    start, peak = time.perf_counter(), 0.0
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, int(f"{status}VmHWM: 0".partition("VmHWM:")[2].split()[0]) / 1000)
            time.sleep(0.02)
        assert json.load(process.stdout)["rows"]
    return time.perf_counter() - start, peak


def run(data: Path) -> None:
    table = np.concatenate([[list(record.values()) for record in records] for records in stream(ROWS)])
    LocalRBF().warm_up()
    with tempfile.TemporaryDirectory() as folder:
        tiny, short, long = (Path(folder, f"{name}.csv") for name in ("tiny", "short", "long"))
        for path, rows in ((tiny, table[:3000]), (short, table[: ROWS // 4]), (long, table)):
            np.savetxt(path, rows, "%.5f", ",", header=",".join([*INPUTS, "y"]), comments="")
        start_up, short_memory, runs = min(command(tiny)[0] for _ in range(2)), command(short)[1], []
        seconds, alone = best_times(
            lambda: runs.append(command(long)),
            lambda: LocalRBF().predict_learn(table[:, :-1], table[:, -1], DELAY),
            rounds=3,
        )
    memory = max(peak for _, peak in runs)
    print_table(
        f"`streamcell backtest`, {ROWS:,} rows of 10 inputs, labels {DELAY} rows late",
        ["Measure", "Backtest", "Beside", "Ratio", "Target"],
        [
            ("Seconds, beside `predict_learn`", seconds, alone, seconds / alone, "at most 1.5"),
            (
                "The same, less a run on 3,000 rows",
                seconds - start_up,
                alone,
                (seconds - start_up) / alone,
                "",
            ),
            ("Peak MB, beside a quarter of the rows", memory, short_memory, memory / short_memory, "flat"),
        ],
    )
