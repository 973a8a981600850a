"""How soon a worker is ready when it must compile every kernel."""

from pathlib import Path

from benchmarks.harness import print_table
from benchmarks.kafka_rig import one_broker
from benchmarks.operations_rig import ALL_MODELS, started


def run(data: Path) -> None:
    with one_broker() as broker, started(broker, ALL_MODELS, is_cold=True) as worker:
        rows = [
            ("Ready with no kernel cache, all three models, s", worker.seconds, "under 30"),
            ("It says that it is compiling", "yes" if "compiling" in worker.log else "no", "yes"),
        ]
    print_table("Starting cold", ("Measure", "streamcell", "Target"), rows)
