"""Whatever a release could have stored must open, whole, in every later one."""

import json
import shutil
from pathlib import Path

import msgpack
import pytest
from aiokafka import AIOKafkaProducer

from streamcell import Kafka, KafkaSink
from streamcell.connectors.kafka.admin import NO_EXPIRY
from streamcell.state.models import import_backup
from tests.kafka.clients import create_topic, records
from tests.stored.samples import answers_of, pipeline

FOLDERS = sorted(Path(__file__).parent.glob("format-*"))
MODELS = [
    path
    for folder in FOLDERS
    for path in sorted(folder.iterdir())
    if path.suffix in (".rbf", ".fuzzy", ".socenn")
]


def expected(folder, name):
    # Another CPU rounds differently. A model that had lost what it learned would be far further off.
    tolerance = 2 if "socenn" in name else 0.02
    if (folder.name, name) == ("format-1", "flow"):
        tolerance = 0.2  # It goes on learning, and did so by another method. Its target's deviation is 1.6.
    return pytest.approx(json.loads((folder / "expected.json").read_text())[name], abs=tolerance)


def test_there_are_samples():
    assert len(MODELS) >= 9


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_model_file_answers_as_it_did(path):
    assert answers_of(path) == expected(path.parent, path.name)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("stored", ["stored.f.state", "flow.backup"])
async def test_a_flow_goes_on_from_a_state_file_or_a_backup(folder, stored, tmp_path):
    resumed = pipeline(tmp_path)
    if stored == "flow.backup":
        await import_backup(resumed.backend(resumed.flows[0]), folder / stored)
    else:
        shutil.copy(folder / stored, tmp_path)
    await resumed.run()
    predictions = resumed.flows[0].sinks[0].column("prediction")
    assert len(predictions) < 100
    assert "warming_up" not in resumed.flows[0].sinks[0].column("prediction_quality")
    assert predictions[-10:] == expected(folder, "flow")


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
async def test_a_flow_goes_on_from_a_state_topic(folder, brokers, name):
    await create_topic(brokers, f"{name}.f.state", settings=NO_EXPIRY)
    async with AIOKafkaProducer(bootstrap_servers=brokers) as producer:
        for key, value in msgpack.unpackb((folder / "state-topic.msgpack").read_bytes()):
            await producer.send_and_wait(f"{name}.f.state", value, key)
    await pipeline(sink=KafkaSink(topic=name), name=name, kafka=Kafka(brokers=brokers)).run()
    predictions = [record["prediction"] for record in await records(brokers, name)]
    assert len(predictions) < 100
    assert predictions[-10:] == expected(folder, "flow")
