"""Follows docs/guides/soft-sensor.md to its end, on a real broker."""

import asyncio
import json
import runpy

import numpy as np
import pytest

from streamcell.cli import main
from streamcell.config import load_pipeline
from tests.docs.manual import ROOT, blocks, figures_agree, follow
from tests.kafka.clients import messages, produce, running

GUIDE = ROOT / "docs" / "guides" / "soft-sensor.md"


async def test_the_guide_ends_in_a_live_soft_sensor(tmp_path, monkeypatch, capsys, brokers, name):
    monkeypatch.chdir(tmp_path)
    ((backtest, printed),) = follow(GUIDE, tmp_path)
    assert figures_agree(backtest, printed), printed
    folder = tmp_path / "examples" / "soft_sensor"
    assert "below hold-last" in (folder / "butane.html").read_text()

    plant, config = runpy.run_path("plant.py"), (folder / "column.toml").read_text()
    config = config.replace('["127.0.0.1:9092"]', json.dumps(brokers)).replace('"column"', f'"{name}"')
    (folder / "column.toml").write_text(config.replace('topic = "', f'topic = "{name}-'))
    await plant["send_live"](brokers, f"{name}-")
    with pytest.raises(SystemExit) as ended:
        await asyncio.to_thread(main, ["check", "column.toml"])
    assert not ended.value.code
    assert "step butane" in capsys.readouterr().out

    pipeline = load_pipeline("column.toml")
    refused, query = (json.loads(block.code) for block in blocks(GUIDE, "json"))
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
