"""examples/plugins/mqtt.py against Mosquitto."""

import asyncio
import json
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import aiomqtt
import pytest

from streamcell import check_sink, check_source, load_pipeline
from streamcell.stream.registry import find_class
from tests.kafka.broker import free_ports
from tests.kafka.clients import eventually
from tests.streamcell.running import Command
from tests.tools import need

PLUGINS = Path(__file__).parents[2] / "examples/plugins"
RECORDS = [{"x": row} for row in range(40)]


@pytest.fixture
def port(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("PATH", "/usr/sbin", prepend=":")
    (number,) = free_ports(1)
    (tmp_path / "mosquitto.conf").write_text(
        f"listener {number} 127.0.0.1\nallow_anonymous true\nmax_queued_messages 0\nlog_dest none\n"
    )
    with subprocess.Popen([need("mosquitto"), "-c", tmp_path / "mosquitto.conf"]) as broker:
        for _ in range(500):
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", number)):
                    break
            time.sleep(0.01)
        yield number
        broker.kill()


async def publish(port, topic, payloads):
    async with aiomqtt.Client("127.0.0.1", port) as client:
        for payload in payloads:
            await client.publish(topic, payload, qos=1)


async def collect(port, topic, into, subscribed):
    async with aiomqtt.Client("127.0.0.1", port) as client:
        await client.subscribe(topic, qos=1)
        subscribed.set()
        async for message in client.messages:
            into.append(json.loads(message.payload))


@pytest.fixture
async def received(port):
    found, subscribed = [], asyncio.Event()
    collecting = asyncio.create_task(collect(port, "tanks/status", found, subscribed))
    await subscribed.wait()
    yield found
    collecting.cancel()
    await asyncio.wait([collecting])


async def test_the_source_and_the_sink_pass_the_kit(port, received):
    source, sink = (
        find_class("sources", f"mqtt:{name}", object, PLUGINS) for name in ("MQTTSource", "MQTTSink")
    )
    await asyncio.to_thread(
        check_source,
        lambda: source(port=port, topic="in", client_id="kit"),
        RECORDS,
        lambda: publish(port, "in", map(json.dumps, RECORDS)),
    )

    async def read():
        await eventually(lambda: any(record["x"] == 39 for record in received))
        return received.copy()

    await asyncio.to_thread(check_sink, lambda: sink(port=port, topic="tanks/status"), RECORDS, read)


@pytest.mark.parametrize("kills", [1, pytest.param(8, marks=pytest.mark.slow)])
async def test_no_message_is_lost_through_kill_9_and_check_takes_none(tmp_path, port, received, kills):
    folder = Path(shutil.copytree(PLUGINS, tmp_path / "plugins"))
    config = folder / "tanks.toml"
    text = config.read_text().replace('topic = "tanks/status"', f'port = {port}, topic = "tanks/status"')
    config.write_text(f"http.port = 0\n{text}".replace("client_id =", f"port = {port}\nclient_id ="))
    sent = 0

    async def send(count):
        nonlocal sent
        frames = [struct.pack(">HId", n % 5, 1_700_000_000 + n, n) for n in range(sent, sent + count)]
        sent += count
        await publish(port, "tanks/1/frame", frames)

    def levels():
        return {record["level"] for record in received if not record["silent"]}

    for _ in range(kills):
        with Command("run", config) as run:
            await run.says("is ready")
            await send(200)
            await eventually(lambda: sent - 1 in levels())
            # These wait in the socket, so that the kill finds them received and not yet committed.
            run.process.send_signal(signal.SIGSTOP)
            await send(100)
            run.process.send_signal(signal.SIGCONT)
            await eventually(lambda: len(levels()) > sent - 100)
            assert await run.stopped(signal.SIGKILL) == -signal.SIGKILL
        await send(50)
    with Command("check", config) as check:
        assert await check.exit_status() == 0
    with Command("run", config) as run:
        await eventually(lambda: sent - 1 in levels())
        assert await run.stopped() == 0
    assert levels() == set(range(sent))
    # A result may have been published before the kill. Every message must have been committed too.
    pipeline = load_pipeline(config)
    (state,) = await pipeline.backend(pipeline.flows[0]).read()
    assert state.commits[-1].positions["samples", "tanks/+/frame"] >= sent
