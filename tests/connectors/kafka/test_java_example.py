import asyncio
from pathlib import Path

import pytest

from streamcell.config import load_pipeline
from tests.kafka.broker import QUICK_START, classpath
from tests.kafka.clients import eventually, running

EXAMPLE = Path(__file__).parents[3] / "examples" / "java"


async def test_a_java_program_sends_samples_and_decodes_the_results(brokers, name, monkeypatch):
    monkeypatch.setenv("PIPELINE", name)
    monkeypatch.setenv("BROKER", brokers[0])
    pipeline = load_pipeline(EXAMPLE / "pipeline.toml")
    command = ["java", *QUICK_START, "-cp", classpath(EXAMPLE / "pom.xml"), EXAMPLE / "PlantClient.java"]
    async with running(pipeline):
        await eventually(lambda: all(flow.meter.is_ready for flow in pipeline.flows), seconds=200)
        java = await asyncio.create_subprocess_exec(
            *command, brokers[0], name, stdout=asyncio.subprocess.PIPE
        )
        printed, _ = await java.communicate()
    assert java.returncode == 0
    said = dict(line.split() for line in printed.decode().splitlines())
    assert float(said["prediction"]) == pytest.approx(float(said["pressure"]), rel=0.01)
    assert (said["quality"], said["frame"]) == ("good", "160x120")
    assert int(said["edge_pixels"]) == pytest.approx(4 * 60, rel=0.3)
