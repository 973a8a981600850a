import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.kafka.broker import free_ports
from tests.kafka.clients import eventually, produce, records
from tests.streamcell.running import Command, Relay, is_running, kafka_config, samples

WEDGED = """
import time
from streamcell import process
with process.Shutdown() as shutdown:
    process.DEADLINE_SECONDS = {deadline}
    shutdown.stop = lambda: print("asked to stop", flush=True)
    print("wedged", flush=True)
    # Like a kernel, this never returns to the interpreter, so no Python signal handler can run.
    import hashlib
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
"""


def file_config(folder, tables=""):
    (folder / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in samples(50)))
    path = folder / "pipeline.toml"
    path.write_text(
        f"""
        name = "files"
        {tables}
        [flows.main]
        source = {{ type = "file", path = "in.jsonl" }}
        [[flows.main.steps]]
        type = "rbf"
        inputs = ["a", "b"]
        target = "y"
        sink = {{ type = "file", path = "out.jsonl" }}
        """
    )
    return path


def test_help_imports_nothing_heavy():
    program = "import sys; from streamcell.cli import build; build(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "streamcell.commands.run" in loaded
    assert not {"numpy", "numba", "pydantic", "aiohttp", "aiokafka", "av", "asyncio", "scipy"} & set(loaded)


async def test_a_finite_run_serves_nothing_and_keeps_an_output_unless_told(tmp_path):
    config, output = file_config(tmp_path, 'logging.format = "json"'), tmp_path / "out.jsonl"
    output.write_text("precious\n")
    with Command("run", config) as run:
        assert await run.exit_status() == 1
        last = json.loads(run.log.splitlines()[-1])
    assert last["level"] == "error"
    assert "--overwrite" in last["message"]
    assert output.read_text() == "precious\n"

    with Command("run", config, "--overwrite") as run:
        assert await run.exit_status() == 0
        messages = [json.loads(line)["message"] for line in run.log.splitlines()]
    assert messages[-1] == "flow main has stopped: 50 records in, 50 out, 0 dead letters"
    assert not any("serving" in message for message in messages)
    assert len(output.read_text().splitlines()) == 50


async def test_a_busy_port_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Command("run", file_config(tmp_path, f"http.port = {port}")) as run:
            assert await run.exit_status() == 1
            assert run.log == (
                f"streamcell: cannot serve HTTP on 127.0.0.1:{port} (address already in use); "
                "set another port or host in [http]\n"
            )
    assert not (tmp_path / "out.jsonl").exists()


async def test_it_is_alive_but_not_ready_while_it_compiles_and_a_signal_ends_that(tmp_path):
    cold = {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    config = file_config(tmp_path, "http.port = 0")
    config.write_text(
        config.read_text() + '[[flows.main.steps]]\ntype = "fuzzy"\ninputs = ["a"]\ntarget = "y"'
    )
    with Command("run", config, env=cold | {"STREAMCELL_CPUS": "2"}) as run:
        await run.listening()
        await run.says("compiling")
        (helper,) = await eventually(psutil.Process(run.process.pid).children)
        assert await run.get("/readyz") == (503, "flow main is starting\n")
        assert await run.status("/healthz") == 200
        assert await run.stopped(seconds=4) == 0
        await eventually(lambda: not is_running(helper.pid), 4)
    assert not (tmp_path / "out.jsonl").exists()


async def test_a_signal_when_busy_or_idle_checkpoints_and_nothing_is_lost(tmp_path, brokers, name):
    count = 15_000
    await produce(brokers, f"{name}-in", samples(count))
    config = kafka_config(tmp_path, brokers, name)
    with Command("run", config) as run:
        await run.ready()
        await run.reaches("records_in_total", 1)
        assert await run.stopped() == 0
        first = int((await run.says(r"stopped: (\d+) records in"))[1])
    assert len(await records(brokers, f"{name}-out")) == first

    with Command("run", config) as run:
        await run.ready()
        await run.reaches("records_out_total", count - first)
        assert await run.stopped(signal.SIGINT) == 0
        assert "aiokafka" not in run.log
        assert "compiling" not in run.log
    ids = [record["_id"] for record in await records(brokers, f"{name}-out")]
    assert len(ids) == len(set(ids)) == count


async def test_in_a_broker_outage_it_stays_alive_says_why_and_stops_promptly(tmp_path, brokers, name):
    relay = Relay(brokers[0])
    async with relay.open() as relayed:
        with Command("run", kafka_config(tmp_path, relayed, name, http="stuck_seconds = 3")) as run:
            await run.ready()
            idle = await run.metrics()
            assert (idle("broker_connected"), idle("tasks"), idle("lag_records"), idle("stuck")) == (
                1,
                1,
                0,
                0,
            )

            relay.cut()
            await run.answers("/readyz", 503)
            await run.says("warning flow main")
            assert await run.get("/readyz") == (503, "flow main cannot reach Kafka\n")
            assert await run.status("/healthz") == 200
            outage = await run.metrics()
            assert (outage("broker_connected"), outage("stuck")) == (0, 0)
            assert outage.series == idle.series
            assert await run.stopped(seconds=10) == 0
            assert "Traceback" not in run.log


async def test_debug_shows_the_kafka_client_and_no_secret(tmp_path):
    (port,) = free_ports(1)
    config = kafka_config(
        tmp_path, [f"127.0.0.1:{port}"], "quiet", 'logging.level = "debug"', http='token = "${TOKEN}"'
    )
    config.write_text(config.read_text() + '[kafka.sasl]\nusername = "me"\npassword = "${PASSWORD}"\n')
    with Command("run", config, env={"TOKEN": "page-0123456789abcdef", "PASSWORD": "kafka-hunter2"}) as run:
        await run.listening()
        await run.says(r"debug +aiokafka")
        assert await run.stopped(seconds=5) == 0
        assert "hunter2" not in run.log
        assert "0123456789abcdef" not in run.log
        assert "numba" not in run.log


async def test_a_second_signal_ends_even_a_wedged_process():
    with Command("-c", WEDGED.format(deadline=60), program=[sys.executable]) as run:
        await run.says("wedged")
        run.process.send_signal(signal.SIGTERM)
        await run.says("asked to stop")
        assert run.process.poll() is None
        assert await run.stopped(signal.SIGINT, seconds=3) == 128 + signal.SIGINT


async def test_the_deadline_ends_a_wedged_process():
    with Command("-c", WEDGED.format(deadline=0.2), program=[sys.executable]) as run:
        await run.says("wedged")
        assert await run.stopped(seconds=3) == 1
        assert "could not stop within 0.2 s" in run.log


@pytest.mark.parametrize(
    ("given", "threads"), [({}, 1), ({"OPENBLAS_NUM_THREADS": "2"}, min(2, os.cpu_count()))]
)
def test_blas_follows_the_cpu_share_unless_it_is_set(given, threads):
    program = (
        "from streamcell.process import tune_process; tune_process(); import numpy, threadpoolctl; "
        "print(max(pool['num_threads'] for pool in threadpoolctl.threadpool_info()))"
    )
    plain = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    found = subprocess.check_output(
        [sys.executable, "-c", program], env=plain | given | {"STREAMCELL_CPUS": "1"}
    )
    assert int(found) == threads
