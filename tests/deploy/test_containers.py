"""The image and the Compose file, as far as they can be tried without a container engine."""

import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

from tests.kafka.clients import produce, records
from tests.streamcell.running import STREAMCELL, Command, kafka_config, samples
from tests.tools import need

ROOT = Path(__file__).parents[2]
COMPOSE = ROOT / "deploy/compose.yaml"
TOKEN = "0123456789abcdef"


def instruction(name):
    """The last of its kind in the Dockerfile, which is the final stage's."""
    text = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{name} (.*)", text, re.MULTILINE)[-1]


def compose_config(token):
    command = [need("docker-compose"), "--file", COMPOSE, "config", "--format", "json"]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"STREAMCELL_TOKEN": token}
    )


def test_compose_is_valid_and_publishes_on_loopback_only():
    result = compose_config(TOKEN)
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout)["services"]
    assert services.keys() == {"kafka", "streamcell", "feeder", "prometheus", "grafana"}
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
    mounts = [mount for service in services.values() for mount in service.get("volumes", ())]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")
    worker = services["streamcell"]
    assert worker["read_only"]
    assert Path(worker["build"]["context"], worker["build"]["dockerfile"]).is_file()
    assert json.loads(instruction("CMD"))[-1] in {mount["target"] for mount in worker["volumes"]}
    assert services["kafka"]["image"].partition(":")[2] in (ROOT / "tests/kafka/pom.xml").read_text()


def test_compose_has_no_default_password():
    result = compose_config("")
    assert result.returncode == 1
    assert "STREAMCELL_TOKEN" in result.stderr


def test_the_build_context_holds_all_that_the_package_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {
        *project["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"],
        project["project"]["readme"],
    }
    admitted = set(re.findall(r"^!([\w.]+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert admitted == needed | {"pyproject.toml", "constraints.txt"}


async def test_the_compose_pipeline_runs_on_what_the_feeder_sends(tmp_path, brokers, name):
    text = (ROOT / "deploy/pipeline.toml").read_text()
    text = text.replace('topic = "', f'topic = "{name}-').replace('"plant"', f'"{name}"')
    (tmp_path / "pipeline.toml").write_text(text.replace('host = "0.0.0.0"', "port = 0"))
    variables = {"KAFKA_BROKER": brokers[0], "STREAMCELL_TOKEN": TOKEN}
    with (
        Command(brokers[0], f"{name}-", program=[sys.executable, "-m", "streamcell.demo.feeder"]) as feeder,
        Command("run", tmp_path / "pipeline.toml", env=variables) as run,
    ):
        await run.ready()
        await run.reaches("answers_total", 100, step="prediction", quality="good")
        await run.reaches("records_out_total", 3, flow="conveyor")
        assert await feeder.stopped() == 0
        assert await run.stopped() == 0
    assert (await records(brokers, f"{name}-edges", 3))[0]["density"] > 0.005
    assert (await records(brokers, f"{name}-predictions", 100))[-1]["prediction"] > 0


@pytest.fixture
def public_folder():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.mark.slow
async def test_the_images_command_runs_as_a_stranger_who_can_write_nowhere(public_folder, brokers, name):
    assert json.loads(instruction("ENTRYPOINT")) == ["streamcell"]
    program, (user, group) = [STREAMCELL], instruction("USER").split(":")
    assert int(user) > 0
    if os.geteuid() == 0:
        # It may still read, for here Python may be installed in root's home.
        reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        program = [
            need("setpriv"),
            f"--reuid={user}",
            f"--regid={group}",
            "--clear-groups",
            *reading,
            STREAMCELL,
        ]
    read_only = public_folder / "root"
    read_only.mkdir(mode=0o555)
    variables = dict(pair.split("=") for pair in instruction("ENV").split() if not pair.startswith("PATH="))
    variables |= {name: str(read_only / "missing") for name in ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR")}
    config = kafka_config(public_folder, brokers, name)
    arguments = [*json.loads(instruction("CMD"))[:-1], config]

    await produce(brokers, f"{name}-in", samples(20))
    with Command(*arguments, program=program, env=variables, cwd=read_only) as run:
        await run.ready()
        assert len(await records(brokers, f"{name}-out", 20)) == 20
        _, *check = json.loads(instruction("HEALTHCHECK").partition("CMD ")[2])
        with Command(
            *(part.replace("http://127.0.0.1:9464", run.address) for part in check), program=[sys.executable]
        ) as probe:
            assert await probe.exit_status() == 0
        assert await run.stopped() == 0
        assert "warning" not in run.log
    assert not any(read_only.iterdir())
