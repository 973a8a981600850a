"""The pipeline that the campaign disturbs, its input, and a worker that runs it.

python -m tests.faults.plant NAME BROKERS [--revision N] [--password-file FILE] [--no-fencing]
python -m tests.faults.plant FOLDER --size-limit BYTES, from FOLDER/in.jsonl to FOLDER/out.jsonl
"""

import argparse
import asyncio
import logging
import math
import os
import resource
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from streamcell.connectors.files.sink import FileSink
from streamcell.connectors.files.source import FileSource
from streamcell.connectors.kafka import login, producer_queue, publish
from streamcell.connectors.kafka.settings import SASL, FlowNames, Kafka
from streamcell.connectors.kafka.sink import KafkaSink
from streamcell.connectors.kafka.source import KafkaSource
from streamcell.connectors.packed.loading import KERNELS
from streamcell.connectors.state_file import FileStore
from streamcell.operators.soft_sensor.fuzzy import FuzzyStep
from streamcell.operators.soft_sensor.rbf import RBFStep
from streamcell.pipeline import Pipeline
from streamcell.stream.checkpoint import Store
from streamcell.stream.contracts import Operator
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow, FlowInput, Step
from streamcell.stream.settings import settings
from streamcell.stream.snapshot_policy import SnapshotPolicy
from streamcell.stream.times import TimeField

FLOWS = {"keyed": "unit", "pooled": None}
OUTPUTS = ("virtual", "prediction")
SESSION_SECONDS = 3
UNITS = 9
USER = "worker"
CLOCK_AHEAD_SECONDS = 600


def sample(number, random):
    """A sample, with its label taken out of one in four: that comes late, on another topic."""
    unit, a, b = random.randrange(UNITS), random.uniform(-2, 2), random.uniform(0, 5)
    label = math.sin(a + unit) * b + random.gauss(0, 0.05)
    record = {"sample": number, "unit": unit, "a": a, "b": b, "at": 1_000_000_000_000 + number}
    if number % 4:
        return record | {"y": label}, None
    return record, {"sample": number, "unit": unit, "y": label, "at": record["at"]}


class Witness(Operator):
    """Writes into each sample which labels came since the one before, so the output shows the whole order."""

    added_fields = ("labels_before",)

    async def process(self, batch, state):
        waiting = state[None].setdefault("waiting", [])
        due = {}
        if batch.labels:
            for row, number in zip(batch.labels_due.tolist(), batch.labels.column("sample"), strict=True):
                due.setdefault(row, []).append(number)
        for row, record in enumerate(batch.records):
            record["labels_before"] = waiting + due.get(row, [])
            waiting.clear()
        waiting += due.get(len(batch), [])
        return batch


@settings
class Tally(Operator):
    """Counts each key's samples, and stops the flow if an edit has passed a key by."""

    number: int
    revision: int

    @property
    def state_name(self):
        return f"tally{self.number}"

    def new_state(self, key):
        return {"count": 0, "revision": self.revision}

    def edit_state(self, key, dumped, before):
        return dumped | {"revision": self.revision}

    async def process(self, batch, state):
        counts = []
        for key in batch.keys:
            own = state[key]
            if own["revision"] != self.revision:
                raise StreamcellError(f"key {key} is at revision {own['revision']}, not {self.revision}")
            own["count"] += 1
            counts.append(own["count"])
        batch.add(self.state_name, counts)
        return batch


class Fuse(Operator):
    """It comes last, so what it raises on has passed every model and every sink."""

    async def process(self, batch, state):
        if any(batch.raw("poison")):
            raise ZeroDivisionError("poison")
        return batch


def flow(name, source, labels, sink_for, revision=0, **options):
    """The second model learns from what the first emitted. Each revision edits the steps, and adds one."""
    # With the defaults, an hour's waiting samples would make a gigabyte of state, and each recovery slow.
    shared = {"target": "y", "max_wait": f"{30 + revision}d", "max_waiting": 500}
    steps = [
        Step(Witness()),
        *(Step(Tally(number=number, revision=revision)) for number in range(revision + 1)),
        Step(FuzzyStep(inputs=["a", "b"], **shared), sink_for("virtual")),
        Step(RBFStep(inputs=["a", "b", "virtual"], max_megabytes=4, **shared), sink_for("prediction")),
        Step(Fuse()),
    ]
    return Flow(
        name,
        source,
        steps,
        FLOWS[name],
        "at",
        labels and FlowInput(labels, time=TimeField(field="at"), id="sample"),
        **options,
    )


def on_kafka(name, brokers, revision=0, password_file=None):
    flows = [
        flow(
            each,
            KafkaSource(topic=f"{name}-in"),
            KafkaSource(topic=f"{name}-labels"),
            lambda output, each=each: KafkaSink(topic=f"{name}-{each}-{output}"),
            revision,
        )
        for each in FLOWS
    ]
    sasl = password_file and SASL(username=USER, password_file=password_file)
    return Pipeline(
        name=name, flows=flows, kafka=Kafka(brokers=brokers, sasl=sasl, session_seconds=SESSION_SECONDS)
    )


def on_files(folder):
    # One narrow sink, so that a size limit is reached now by the output and now by the state.
    sink = FileSink(path=folder / "out.jsonl", fields=["_id", "virtual", "prediction"])
    keyed = flow("keyed", FileSource(path=folder / "in.jsonl"), None, {"prediction": sink}.get)
    pipeline = Pipeline(name="files", flows=[keyed], state_dir=folder)
    pipeline.folder = folder
    return pipeline


async def work(pipeline):
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    await pipeline.run(stop)


def main(words=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("name")
    parser.add_argument("brokers", nargs="?")
    parser.add_argument("--no-fencing", action="store_true")
    parser.add_argument("--revision", type=int, default=0)
    parser.add_argument("--password-file")
    parser.add_argument("--size-limit", type=int)
    arguments = parser.parse_args(words)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    # Far more often than in production, so that faults fall inside commits and snapshots too.
    Store.snapshot_policy = SnapshotPolicy(
        least_replay_seconds=0.3 if arguments.brokers else 0.02,
        bytes_per_second=math.inf,
        # Keyed tasks then snapshot in a transaction of their own, and the others with their records.
        few_entries=4,
    )
    if arguments.brokers:
        # What piles up during a fault then goes through the kernels, and the steady trickle does not.
        KERNELS.fewest = 8
        KERNELS.load()
    login.POLL_SECONDS = 1.0
    FileStore.commit_interval = 0.0
    producer_queue.time = publish.time = SimpleNamespace(time=lambda: time.time() + CLOCK_AHEAD_SECONDS)
    if arguments.no_fencing:
        FlowNames.transactional_id = lambda names, task: f"{names.group}.{task}.{os.getpid()}"
    if arguments.brokers:
        pipeline = on_kafka(
            arguments.name, arguments.brokers.split(","), arguments.revision, arguments.password_file
        )
        # Unfenced, nobody else ends what a worker leaves open, and until then the verdict cannot read past it.
        pipeline.kafka.transaction_seconds = 30 if arguments.no_fencing else 300
    else:
        pipeline = on_files(Path(arguments.name))
    if arguments.size_limit:
        # Writes past it fail as on a full disk, after writing what fits.
        resource.setrlimit(resource.RLIMIT_FSIZE, (arguments.size_limit,) * 2)
    try:
        asyncio.run(work(pipeline))
    except StreamcellError as error:
        sys.exit(f"stopped: {error}")


if __name__ == "__main__":
    main()
