"""What a user installs, in a new environment outside the checkout. `make test-install` runs these."""

import asyncio
import os
import re
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

import pytest

from tests.connectors.video.clips import scene, write_clip
from tests.kafka.clients import produce, records
from tests.streamcell.running import Command, kafka_config, samples

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[1]
PYTHON = os.environ.get("INSTALL_PYTHON", sys.executable)
TOOLING = ("test", "bench")
IMPORT_ALL = """
import importlib, pkgutil, streamcell
for module in pkgutil.walk_packages(streamcell.__path__, "streamcell."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""


def install(folder, origin):
    subprocess.run([PYTHON, "-m", "venv", folder / "env"], check=True)
    pip = [folder / "env/bin/python", "-m", "pip", "--quiet"]
    if origin == "wheel":
        # With the newest versions that the package allows, as most users get them.
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
        wanted = list(folder.glob("streamcell-*.whl"))
    elif origin == "lowest":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        extras = {
            name: needs for name, needs in project["optional-dependencies"].items() if name not in TOOLING
        }
        needs = chain(project["dependencies"], *extras.values())
        floors = [re.sub(r"(\[.*\])?>=([\d.]+).*", r"==\2", need) for need in needs if ">=" in need]
        (folder / "lowest.txt").write_text("\n".join(floors))
        wanted = ["--constraint", folder / "lowest.txt", f"{ROOT}[{','.join(extras)}]"]
    else:
        wanted = ["--constraint", ROOT / "constraints.txt", f"git+{ROOT.as_uri()}"]
    subprocess.run([*pip, "install", *wanted], check=True, cwd=folder)
    if origin == "lowest":
        subprocess.run([folder / "env/bin/python", "-I", "-c", IMPORT_ALL], check=True, cwd=folder)
    return folder / "env/bin/streamcell"


@pytest.mark.parametrize("origin", ["wheel", "git", "lowest"])
async def test_the_demo_a_video_and_a_kafka_flow_run(origin, tmp_path, brokers, name):
    program = await asyncio.to_thread(install, tmp_path, origin)
    options = {
        "program": [program],
        "cwd": tmp_path,
        "env": {"PYTHONPATH": "", "NUMBA_CACHE_DIR": str(tmp_path)},
    }
    with Command("demo", **options) as demo:
        assert await demo.exit_status() == 0
    write_clip(tmp_path / "in.mp4", [scene(place) for place in range(5)])
    with Command("edges", "in.mp4", "-o", "out.mp4", **options) as edges:
        assert await edges.exit_status() == 0
    await produce(brokers, f"{name}-in", samples(300))
    with Command("run", kafka_config(tmp_path, brokers, name), **options) as run:
        await run.ready()
        last = (await records(brokers, f"{name}-out", 300))[-1]
        assert await run.stopped() == 0
    assert last["prediction"] == pytest.approx(last["y"], abs=0.05)
