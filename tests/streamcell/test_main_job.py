"""Samples and video in; virtual features, predictions and edges out. From files, and through Kafka with a restart."""

import base64
import csv
import json

import numpy as np
import pytest

from tests.connectors.video.clips import write_clip
from tests.kafka.clients import eventually, records
from tests.streamcell.running import Command

ROWS, FRAMES = 6000, 30
CONFIG = """
name = "{name}"
{tables}
[flows.turbine]
source = {samples}

[[flows.turbine.steps]]
type = "fuzzy"
inputs = ["AT", "TIT"]
target = "CO"
output = "co_virtual"
sink = {virtual}

[[flows.turbine.steps]]
type = "rbf"
inputs = ["AT", "co_virtual"]
target = "NOX"
sink = {predictions}

[flows.gate]
source = {{ type = "video", url = "gate.mp4" }}

[[flows.gate.steps]]
type = "edges"
sink = {edges}
"""
SINKS = ("virtual", "predictions", "edges")


def write_table(path, first=0, last=ROWS):
    random = np.random.default_rng(0)
    at, tit = random.uniform(0, 35, ROWS), random.uniform(1000, 1100, ROWS)
    co = np.exp((1050 - tit) / 40) + random.normal(0, 0.05, ROWS)
    nox = 80 - at + 3 * co + np.arange(ROWS) / 1000 + random.normal(0, 0.5, ROWS)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [["AT", "TIT", "CO", "NOX"], *np.c_[at, tit, co, nox][first:last].tolist()]
        )
    return path


async def succeeds(*arguments):
    with Command(*arguments) as command:
        assert await command.exit_status() == 0
        return command.log


def values(record):
    return {name: value for name, value in record.items() if name not in ("_id", "_time")}


@pytest.mark.timeout(480)
async def test_kafka_with_a_restart_gives_what_files_give(tmp_path, brokers, name):
    write_table(tmp_path / "turbine.csv")
    write_clip(tmp_path / "gate.mp4", FRAMES)
    files = {sink: f'{{ type = "file", path = "{sink}.jsonl" }}' for sink in SINKS}
    (tmp_path / "files.toml").write_text(
        CONFIG.format(name=name, tables="", samples='{ type = "file", path = "turbine.csv" }', **files)
    )
    await succeeds("run", tmp_path / "files.toml")
    expected = {
        sink: list(map(json.loads, (tmp_path / f"{sink}.jsonl").read_text().splitlines())) for sink in SINKS
    }
    assert [len(expected[sink]) for sink in SINKS] == [ROWS, ROWS, FRAMES]
    nox, predicted = np.array([(row["NOX"], row["prediction"]) for row in expected["predictions"][100:]]).T
    assert np.std(nox - predicted) < 0.2 * np.std(np.diff(nox))
    assert "prediction" not in expected["virtual"][-1]

    topics = {end: f'{{ type = "kafka", topic = "{name}-{end}" }}' for end in ("samples", *SINKS)}
    tables = f"kafka.brokers = {brokers}\nhttp.port = 0"
    (tmp_path / "kafka.toml").write_text(CONFIG.format(name=name, tables=tables, **topics))
    for first, last in ((0, 2500), (2500, ROWS)):
        table = write_table(tmp_path / "part.csv", first, last)
        await succeeds("feed", table, "--topic", f"{name}-samples", "--brokers", brokers[0])
        with Command("run", tmp_path / "kafka.toml") as run:
            await run.ready()
            # The first stop falls wherever the stream has got to.
            await eventually(lambda: records(brokers, f"{name}-predictions", last if first else 1))  # noqa: B023
            await records(brokers, f"{name}-edges", FRAMES if first else 0)
            assert await run.stopped() == 0
    for record in expected["edges"]:
        record["data"] = base64.b64decode(record["data"])
    for sink in SINKS:
        assert list(map(values, await records(brokers, f"{name}-{sink}"))) == list(
            map(values, expected[sink])
        )
