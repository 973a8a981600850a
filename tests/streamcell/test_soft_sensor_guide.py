"""Runs docs/soft-sensor.md: its own commands, configuration and query."""

import asyncio
import json
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

from streamcell.cli import main
from streamcell.config import load_pipeline
from tests.kafka.clients import messages, produce, running

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "soft_sensor"
GUIDE = (ROOT / "docs" / "soft-sensor.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def succeeds(arguments):
    with pytest.raises(SystemExit) as ended:
        main(arguments)
    return not ended.value.code


async def test_the_guide_ends_in_a_live_soft_sensor(tmp_path, monkeypatch, capsys, brokers, name):
    monkeypatch.chdir(tmp_path)
    plant = runpy.run_path(str(EXAMPLE / "plant.py"))
    plant["write_history"](tmp_path)
    assert succeeds(shlex.split(blocks("sh")[1].replace("\\\n", ""))[1:])
    assert "below hold-last" in (tmp_path / "butane.html").read_text()

    (config,) = blocks("toml")
    assert config == (EXAMPLE / "column.toml").read_text()
    config = config.replace('["127.0.0.1:9092"]', json.dumps(brokers)).replace('"column"', f'"{name}"')
    (tmp_path / "column.toml").write_text(config.replace('topic = "', f'topic = "{name}-'))
    await plant["send_live"](brokers, f"{name}-")
    assert await asyncio.to_thread(succeeds, ["check", "column.toml"])
    assert "step butane" in capsys.readouterr().out

    pipeline = load_pipeline("column.toml")
    refused, query = map(json.loads, blocks("json"))
    async with running(pipeline):
        rows = [json.loads(m.value) for m in await messages(brokers, f"{name}-butane", at_least=2 * 1440 - 1)]
        await produce(brokers, f"{name}-what-if", [json.dumps(query).encode()])
        usual, warmer = (json.loads(m.value) for m in await messages(brokers, f"{name}-what-if-answers", 2))

    truth = plant["simulate"]()[1][plant["PAST"] :][: len(rows)]
    served = np.array([row["butane"] for row in rows], float)
    assert np.sqrt(np.nanmean((served - truth)[20:] ** 2)) < 0.15 * truth.std()
    is_good = np.array([row["butane_quality"] == "good" for row in rows])
    assert {row["butane_quality"] for row in rows[:10]} == {"suspect"}
    assert is_good[120:].mean() > 0.95
    assert sum(refused.items() <= row.items() for row in rows) == 10
    meter = pipeline.flows[0].steps[1].operator.meter.targets[0]
    assert meter.labels["learned"] >= meter.scored > 15
    assert meter.squared_error < 0.05 * meter.hold_last_squared_error
    assert (warmer["request"], usual["request"]) == ("r2", "r1")
    assert warmer["butane"] - usual["butane"] == pytest.approx(1.2 * (np.exp(-0.25 / 1.5) - 1), rel=0.1)
