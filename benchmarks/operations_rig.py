"""What the operations benchmarks share: `streamcell run` on Kafka, from its start to its readiness."""

import os
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.kafka_rig import new_name
from tests.kafka.broker import free_ports
from tests.streamcell.running import STREAMCELL

ALL_MODELS = ("fuzzy", "rbf", "edges")


class Started(NamedTuple):
    process: psutil.Process
    seconds: float
    log: str


def fetch(address: str) -> bytes:
    with urllib.request.urlopen(address, timeout=10) as response:
        return response.read()


@contextmanager
def started(broker: str, models: Sequence[str], is_cold: bool = False) -> Iterator[Started]:
    """A new pipeline with a flow for each model, once it is ready."""
    name, (port,) = new_name(), free_ports(1)
    text = f'name = "{name}"\nkafka.brokers = ["{broker}"]\nhttp.port = {port}\n'
    for model in models:
        fields = "" if model == "edges" else 'inputs = ["a", "b"]\ntarget = "y"'
        text += f"""
            [flows.{model}]
            source = {{ type = "kafka", topic = "{name}-{model}" }}
            [[flows.{model}.steps]]
            type = "{model}"
            {fields}
            sink = {{ type = "kafka", topic = "{name}" }}
        """
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        Path(folder, "bench.toml").write_text(text)
        variables = os.environ | ({"NUMBA_CACHE_DIR": folder} if is_cold else {})
        start = time.perf_counter()
        process = subprocess.Popen([STREAMCELL, "run", "bench.toml"], cwd=folder, env=variables, stderr=log)
        try:
            while process.poll() is None:
                time.sleep(0.03)
                with suppress(OSError):
                    fetch(f"http://127.0.0.1:{port}/readyz")
                    break
            else:
                raise RuntimeError(Path(log.name).read_text())
            yield Started(
                psutil.Process(process.pid), time.perf_counter() - start, Path(log.name).read_text()
            )
        finally:
            process.terminate()
            process.wait()
