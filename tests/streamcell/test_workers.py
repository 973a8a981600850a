import os
import re
import shutil
import signal
import struct
from pathlib import Path

import pytest

from tests.kafka.clients import create_topic, eventually, messages, produce, records
from tests.streamcell.running import Command, is_running, kafka_config, samples
from tests.streamcell.test_run import file_config


def worker_ids(run):
    return [int(pid) for pid in re.findall(r"worker \d is process (\d+)", run.log)]


async def test_workers_share_a_flow_report_as_one_and_outlive_a_kill(tmp_path, brokers, name):
    await create_topic(brokers, f"{name}-in", partitions=4)
    config = kafka_config(tmp_path, brokers, name, flow='key = "unit"', http="stuck_seconds = 5")
    with Command("run", config, "--workers", 2) as run:
        await run.listening()
        at_start = await run.metrics()
        await run.shares_four_tasks()

        await produce(brokers, f"{name}-in", [*samples(1200, units=12), {"unit": ""}], key="unit")
        metrics = await run.reaches("records_in_total", 1201)
        assert metrics.series == at_start.series
        for metric, total in {
            "workers": 2,
            "tasks": 4,
            "records_in_total": 1201,
            "latency_seconds_count": 1201,
            "records_out_total": 1200,
            "dead_letters_total": 1,
            "answers_total": 1200,
            "keys": 12,
        }.items():
            assert metrics(metric) == total, metric

        # Whichever worker has a key, the page shows it.
        await produce(brokers, f"{name}-in", samples(48, 1200, units=12), key="unit")
        await run.reaches("records_in_total", 1249)
        for number in range(12):
            unit = (await run.view(flow="main", unit=f"u{number}"))["flows"]["main"]["unit"]
            past = unit["steps"][0]["outputs"][0]["past"]
            assert (len(past["value"]), past["labels"]["label"][-1]) == (
                104,
                samples(1, 1236 + number)[0]["y"],
            )
        flow = (await run.view())["flows"]["main"]
        assert (len(flow["tables"][0]["rows"]), len(flow["dead_letters"])) == (12, 1)

        os.kill(worker_ids(run)[0], signal.SIGKILL)
        await run.says("worker . was killed by SIGKILL; starting another")
        metrics = await run.metrics()
        assert (metrics("worker_restarts_total"), metrics("records_in_total")) == (1, 1249)
        assert (await run.status("/healthz"), await run.status("/readyz")) == (200, 503)
        await produce(brokers, f"{name}-in", samples(120, 1248, units=12), key="unit")
        written = await records(brokers, f"{name}-out", at_least=1368)
        assert len({record["_id"] for record in written}) == len(written) == 1368
        await run.ready()

        # As Ctrl-C does, to all of them at once.
        os.killpg(run.process.pid, signal.SIGINT)
        assert await run.exit_status(15) == 0
        assert not any(map(is_running, worker_ids(run)))
        assert run.log.count("has stopped") == 2


async def test_a_standby_is_ready_a_frozen_worker_shows_and_none_outlives_the_supervisor(
    tmp_path, brokers, name
):
    with Command(
        "run", kafka_config(tmp_path, brokers, name, http="stuck_seconds = 3"), "--workers", 2
    ) as run:
        await run.ready()
        metrics = await run.reaches("tasks", 1)
        assert (metrics("workers"), metrics("tasks")) == (2, 1)

        frozen = worker_ids(run)[1]
        os.kill(frozen, signal.SIGSTOP)
        await run.answers("/healthz", 503)
        assert "has not answered" in (await run.get("/healthz"))[1]
        os.kill(frozen, signal.SIGCONT)
        await run.answers("/healthz", 200)

        await run.stopped(signal.SIGKILL)
        await eventually(lambda: not any(map(is_running, worker_ids(run))), 15)


async def test_a_mistake_that_workers_find_stops_all_with_one_line(tmp_path, brokers, name):
    await produce(brokers, f"{name}-in", [b"\xc1 not msgpack"] * 100)
    with Command("run", kafka_config(tmp_path, brokers, name), "--workers", 2) as run:
        assert await run.exit_status() == 1
        assert run.log.splitlines()[-1].startswith(
            "streamcell: flow main could use none of its first 100 records"
        )
        assert run.log.count("could use none") == 1
        assert len(worker_ids(run)) == 2
        assert not any(map(is_running, worker_ids(run)))


async def test_workers_end_with_a_finite_source_and_write_it_once(tmp_path, brokers, name):
    config = file_config(tmp_path, f"kafka.brokers = {brokers}")
    sink = f'type = "kafka", topic = "{name}-out"'
    config.write_text(
        config.read_text().replace('type = "file", path = "out.jsonl"', sink).replace("files", name)
    )
    with Command("run", config, "--workers", 2) as run:
        assert await run.exit_status() == 0
    assert len(await records(brokers, f"{name}-out")) == 50


async def test_a_flow_without_kafka_is_refused(tmp_path):
    with Command("run", file_config(tmp_path), "--workers", 3) as run:
        assert await run.exit_status() == 1
        (line,) = run.log.splitlines()
    assert "would run flow main 3 times" in line
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.slow
async def test_workers_run_a_users_step_and_codec_from_beside_the_file(tmp_path, brokers, name):
    folder = Path(shutil.copytree(Path(__file__).parents[2] / "examples/plugins", tmp_path / "plugins"))
    (folder / "p.toml").write_text(
        f"""
        name = "{name}"
        http.port = 0
        kafka = {{ brokers = {brokers}, session_seconds = 3 }}
        [flows.main]
        source = {{ type = "kafka", topic = "{name}-in" }}
        key = "unit"
        [[flows.main.steps]]
        type = "silence:Silence"
        after = "1h"
        sink = {{ type = "kafka", topic = "{name}-out", format = {{ type = "packed:Packed", layout.a = "d" }} }}
        """
    )
    await create_topic(brokers, f"{name}-in", partitions=4)
    with Command("run", folder / "p.toml", "--workers", 2) as run:
        await run.ready()
        await produce(brokers, f"{name}-in", samples(120, units=12), key="unit")
        written = await messages(brokers, f"{name}-out", 120)
        assert await run.stopped() == 0
    assert sorted(m.value for m in written) == sorted(struct.pack(">d", r["a"]) for r in samples(120))
    with Command("state", "list", folder / "p.toml", "--keys") as listing:
        assert await listing.exit_status() == 0
        assert "u11" in listing.log
