"""Runs the example of docs/guides/control-loop.md on a real broker."""

import asyncio
import json
import runpy

import numpy as np
import pytest

from streamcell.config import load_pipeline
from streamcell.stream.threads import cancel_all
from tests.docs.manual import ROOT, blocks
from tests.kafka.clients import create_topic, running

EXAMPLE = ROOT / "examples" / "closed_loop"


def test_the_guide_shows_the_examples_step():
    (step,) = blocks(ROOT / "docs" / "guides" / "control-loop.md", "toml")
    assert (EXAMPLE / "loop.toml").read_text().endswith(step.code)


@pytest.mark.slow
async def test_the_loop_beats_the_operators_and_holds_while_a_transmitter_is_frozen(
    tmp_path, brokers, name, capsys
):
    plant, controller = (runpy.run_path(str(EXAMPLE / f"{part}.py")) for part in ("plant", "controller"))
    config = (EXAMPLE / "loop.toml").read_text().replace('["127.0.0.1:9092"]', json.dumps(brokers))
    (tmp_path / "loop.toml").write_text(
        config.replace('"loop"', f'"{name}"').replace('topic = "', f'topic = "{name}-')
    )
    await create_topic(brokers, f"{name}-moves")
    async with running(load_pipeline(tmp_path / "loop.toml")):
        controlling = asyncio.create_task(controller["run"](brokers, f"{name}-"))
        try:
            errors = await plant["run"](brokers, f"{name}-") - 90
        finally:
            await cancel_all([controlling])
    start = plant["OPERATORS_UNTIL"]
    assert np.sqrt(np.mean(errors[start + 60 :] ** 2)) < 0.3 * np.sqrt(np.mean(errors[:start] ** 2))
    assert abs(errors[-200:].mean()) < 0.15
    printed = capsys.readouterr().out
    assert "holding, because feed has stood still" in printed
    assert printed.endswith("controlling\n")


def test_the_controller_holds_on_a_doubt_and_resumes_without_a_bump():
    controller = runpy.run_path(str(EXAMPLE / "controller.py"))["Controller"]()
    good = {"_time": 1, "auto": True, "reflux": 50, "estimate_quality": "good", "estimate_ahead_8": 90}
    assert controller.move(good) == 50
    assert controller.move(good | {"estimate_quality": "suspect", "estimate_reason": "why"}) is None
    assert controller.move(good | {"estimate_ahead_8": 89}) == 50.5
