"""How soon the command answers, and how little an idle worker costs."""

import subprocess
import time
from pathlib import Path

from benchmarks.harness import best_times, print_table
from benchmarks.kafka_rig import one_broker
from benchmarks.operations_rig import ALL_MODELS, started
from tests.streamcell.running import STREAMCELL

_IDLE_SECONDS = 8


def run(data: Path) -> None:
    (help_seconds,) = best_times(
        lambda: subprocess.run([STREAMCELL, "--help"], capture_output=True, check=True)
    )
    rows = [("`streamcell --help`, s", help_seconds, "under 0.3")]
    with one_broker() as broker:
        # This run also fills the kernel cache.
        with started(broker, ALL_MODELS) as worker:
            time.sleep(2)
            before = sum(worker.process.cpu_times()[:2])
            time.sleep(_IDLE_SECONDS)
            idle = 100 * (sum(worker.process.cpu_times()[:2]) - before) / _IDLE_SECONDS
        for title, models in (("an `rbf` flow", ["rbf"]), ("all three models", ALL_MODELS)):
            times = []
            for _ in range(2):
                with started(broker, models) as worker:
                    times.append(worker.seconds)
            rows.append((f"Ready with a warm cache, {title}, s", min(times), "under 3"))
    rows.append(("Idle worker with three Kafka flows, % of a core", idle, "under 2"))
    print_table("Starting and idling", ("Measure", "streamcell", "Target"), rows)
