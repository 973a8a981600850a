"""Writes a sample of each stored format: `python -m tests.stored.samples FOLDER BROKER`.

Add a folder when a format's version changes. Never rewrite one that a release could have written.
"""

import asyncio
import json
import math
import shutil
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import msgpack
import numpy as np

import streamcell as sc
from benchmarks.plants import dynamic_plant
from streamcell.connectors.state_file import FileStore
from streamcell.state.models import export_backup
from tests.kafka.clients import messages

GRID = np.stack(np.meshgrid(np.linspace(0, 3, 12), np.linspace(0, 2, 12)), axis=-1).reshape(-1, 2)
HEIGHTS = np.sin(2 * GRID[:, 0]) * GRID[:, 1]
QUERIES = [[0.4, 1.3], [2.2, 0.7], [1.5, 1.9]]
FRAME = np.pad(np.full((24, 24), 220, np.uint8), 20, constant_values=30)
MODELS = {
    **{f"{solver}.rbf": lambda solver=solver: sc.LocalRBF(solver) for solver in ("ridge", "hdh", "qhdh")},
    **{f"{way}.fuzzy": lambda way=way: sc.FuzzyApproximator(way) for way in ("tuned", "net2", "hlm")},
    "latent.fuzzy": lambda: sc.FuzzyApproximator(latent=True),
}
ROWS, CRASH_AT = 200, 150


def answers_of(path):
    if path.suffix == ".socenn":
        return sc.SOCeNN.load(path).strength(FRAME)[32, 16:24].tolist()
    return (
        (sc.LocalRBF if path.suffix == ".rbf" else sc.FuzzyApproximator).load(path).predict(QUERIES).tolist()
    )


def pipeline(state_dir=None, crash_at=None, sink=None, name="stored", kafka=None):
    """Tags assembled into rows, two keys, lags, and labels that come late."""
    tags = [{"unit": n % 2, "a": math.sin(n / 7), "b": math.cos(n / 5)} for n in range(ROWS)]
    times = [1000 * (n // 2) for n in range(ROWS)]
    labels = [
        {"unit": tag["unit"], "y": tag["a"] * 2 + tag["b"], "at": at}
        for tag, at in zip(tags, times, strict=True)
    ]
    late = sc.MemorySource(labels, 10, times=[at + 5500 for at in times])
    steps = [
        sc.Step(sc.AssembleStep(tags=["a", "b"], every="1s", max_age="5s")),
        sc.Step(sc.FuzzyStep(inputs=["a", "b"], target="y", tolerance="100ms")),
        sc.Step(
            sc.RBFStep(inputs=["a", "virtual"], target="y", lags=[1], tolerance="100ms"),
            sink or sc.MemorySink(),
        ),
    ]
    flow = sc.Flow(
        "f",
        sc.MemorySource(tags, 10, times=times, crash_at=crash_at),
        steps,
        key="unit",
        labels=sc.FlowInput(late, time=sc.TimeField(field="at", unit="ms")),
        dead_letters=sc.MemorySink() if kafka is None else None,
    )
    return sc.Pipeline(name=name, flows=[flow], state_dir=state_dir, kafka=kafka)


async def write_flow_state(folder, broker):
    """A snapshot in mid-stream, with commits after it that recovery must replay."""
    FileStore.commit_interval = 0.0
    stop, crashing = asyncio.Event(), pipeline(folder, CRASH_AT)
    meter = crashing.flows[0].meter
    meter.watchers.append(lambda *_: meter.records_in > 200 and stop.set())
    await crashing.run(stop)
    with suppress(sc.SimulatedCrash):
        await crashing.run()
    home = crashing.backend(crashing.flows[0])
    states = await home.read()
    assert states[0].entries
    assert len(states[0].commits) > 1
    await export_backup(home, folder / "flow.backup")
    (folder / "stored.f.state.lock").unlink()

    name = uuid.uuid4().hex
    on_kafka = pipeline(sink=sc.KafkaSink(topic=name), name=name, kafka=sc.Kafka(brokers=[broker]))
    await on_kafka.backend(on_kafka.flows[0]).rewrite(states)
    held = [(message.key, message.value) for message in await messages([broker], f"{name}.f.state")]
    (folder / "state-topic.msgpack").write_bytes(msgpack.packb(held))

    whole = pipeline()
    await whole.run()
    return whole.flows[0].sinks[0].column("prediction")[-10:]


def main(folder, broker):
    folder.mkdir()
    for name, make in MODELS.items():
        make().fit(GRID, HEIGHTS).save(folder / name)
    plant = dynamic_plant(0, 90, 10)[0]
    for name, model in (("streamed.rbf", sc.LocalRBF()), ("streamed.fuzzy", sc.FuzzyApproximator())):
        model.predict_learn(plant.inputs[:, :2], plant.labels, plant.delay)
        model.save(folder / name)
    weights = Path(__file__).parents[2] / "operators/cellular/weights"
    shutil.copy(weights / "fast.socenn", folder / "pyramid.socenn")
    shutil.copy(weights / "accurate.socenn", folder / "coarse.socenn")
    sc.SOCeNN.train("sorpla", seed=1).save(folder / "plane.socenn")
    expected = {path.name: answers_of(path) for path in sorted(folder.iterdir())}
    expected["flow"] = asyncio.run(write_flow_state(folder, broker))
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
