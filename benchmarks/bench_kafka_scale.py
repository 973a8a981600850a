"""How an exactly-once flow grows with its keys, inputs and records, and what its page and metrics then cost."""

import asyncio
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import best_times, print_table
from benchmarks.kafka_rig import backlog, flow_config, new_name, one_broker, watch, worker
from benchmarks.operations_rig import fetch
from streamcell.connectors.codecs import Format
from tests.kafka.broker import free_ports
from tests.kafka.clients import admin_client


class Case(NamedTuple):
    steps: str
    keys: int = 1
    inputs: int = 10
    labelled: float = 1.0
    form: Format = "msgpack"
    records: int = 200_000
    partitions: int = 1


CASES = [
    *(Case(steps) for steps in ("rbf", "fuzzy", "fuzzy rbf")),
    Case("rbf", form="json"),
    Case("rbf", records=2_000_000),
    Case("rbf", inputs=1),
    *(Case(steps, inputs=100, records=50_000) for steps in ("rbf", "fuzzy")),
    Case("rbf", inputs=100, form="json", records=50_000),
    *(Case("rbf", keys, labelled=0.02) for keys in (1, 100, 1000, 10_000)),
    Case("rbf", 1000, labelled=0.02, partitions=48),
    *(Case(steps, keys, records=50_000) for steps in ("rbf", "fuzzy") for keys in (100, 1000)),
]
HEADER = ("Steps", "Keys", "Inputs", "Labelled", "Format", "Records", "Partitions")
HEADER += ("Records/s", "CPU µs", "Peak MB", "Longest pause, s", "/metrics, ms", "Page, ms")


async def measure(broker: str, case: Case) -> tuple[object, ...]:
    """From the first result to the last, so a new model's training counts and the start of the process does not."""
    source = await backlog(
        broker,
        case.records,
        case.form,
        case.partitions,
        inputs=case.inputs,
        keys=case.keys,
        labelled=case.labelled,
    )
    name, (port,) = new_name(), free_ports(1)
    key = 'key = "unit"' if case.keys > 1 else ""
    with flow_config(
        broker, source, name, case.form, steps=case.steps.split(), inputs=case.inputs, flow=key, port=port
    ) as config:
        async with worker(broker, name, "streamcell", "run", config) as process:
            readings = [r for r in await watch(broker, name, process, case.records) if r.records]
            requests = best_times(
                lambda: fetch(f"http://127.0.0.1:{port}/metrics"),
                lambda: fetch(f"http://127.0.0.1:{port}/view"),
            )
            process.kill()
    async with admin_client([broker]) as admin:
        await admin.delete_topics([source, name, f"{name}.f.state"])
    first, last = readings[0], readings[-1]
    records = last.records - first.records
    advances = [next(same).wall for _, same in groupby(readings, lambda reading: reading.records)]
    return (
        *case,
        records / (last.wall - first.wall),
        1e6 * (last.cpu - first.cpu) / records,
        max(reading.memory for reading in readings) / 1e6,
        max(after - before for before, after in pairwise(advances)),
        *(1000 * seconds for seconds in requests),
    )


def run(data: Path) -> None:
    with one_broker() as broker:
        rows = [asyncio.run(measure(broker, case)) for case in CASES]
    print_table("An exactly-once flow at several sizes", HEADER, rows)
