import asyncio
import gc
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from streamcell.connectors.kafka.settings import Kafka
from streamcell.connectors.kafka.sink import KafkaSink
from streamcell.connectors.video import camera
from streamcell.connectors.video.backlog import Backlog
from streamcell.connectors.video.decoding import Decoder
from streamcell.connectors.video.source import VideoSource
from streamcell.operators.cellular.model import SOCeNN
from streamcell.pictures.edge_maps import read_edges
from streamcell.pipeline import Pipeline
from streamcell.stream.contracts import Operator
from streamcell.stream.flow import Step
from tests.connectors.video.camera_flows import JPEG, SECRETS, camera_flow, http_url, until_records, watching
from tests.connectors.video.cameras import Relay, free_port, mjpeg, serving
from tests.connectors.video.clips import agreement, edge_flow, image_file, results, scene, write_clip
from tests.kafka.clients import eventually, records, running


@pytest.fixture(scope="module", autouse=True)
def model():
    (model := SOCeNN.load()).warm_up()
    return model


def assert_all_counted(flow):
    meter = flow.source.meter
    # One may have been on its way from the camera to the step at the stop.
    assert meter.frames - len(results(flow)) - meter.drops - meter.skipped - meter.corrupt in (0, 1)


class Slow(Operator):
    def __init__(self):
        self.waits = []

    async def process(self, batch, state):
        # How many newer frames exist: an age that a busy machine does not stretch.
        self.waits += [self.meter.frames - 1 - frame for frame in batch.column("frame")]
        await asyncio.sleep(0.1)
        return batch


@pytest.mark.parametrize("transport", ["tcp", "udp"])
async def test_an_rtsp_camera_gives_whole_frames_from_the_first(rtsp, model, transport):
    flow = camera_flow(rtsp.url("gate"), transport=transport)
    start = time.time()
    async with watching(flow):
        await until_records(flow, 15)
        assert flow.source.meter.is_connected
    truths = [model.edges(scene(number)) for number in range(24)]
    for record in results(flow)[:3]:
        assert max(agreement(read_edges(record), truth) for truth in truths) > 0.85
        assert not record["damaged"]
        assert start < record["_time"] / 1000 < time.time()
    assert_all_counted(flow)
    assert not flow.source.meter.is_connected
    assert not flow.source.meter.is_reading


async def test_a_slow_flow_gets_the_newest_frame_and_drops_are_counted(rtsp):
    flow = camera_flow(rtsp.url("gate"), after=[Step(slow := Slow())])
    slow.meter = flow.source.meter
    async with watching(flow):
        await until_records(flow, 15)
    assert sorted(slow.waits)[-3] <= 2
    assert flow.source.meter.drops > 20
    assert_all_counted(flow)


async def test_a_decoder_that_cannot_keep_up_skips_to_the_newest_keyframe(rtsp, monkeypatch):
    behind, decode, put, newest = [], Decoder.decode, Backlog.put, [0]

    def slowly(self, packet):
        behind.append((newest[0] - (packet.pts or 0)) / 90_000)
        time.sleep(0.1)
        return decode(self, packet)

    monkeypatch.setattr(Decoder, "decode", slowly)
    monkeypatch.setattr(
        Backlog, "put", lambda self, packet: newest.insert(0, packet.pts or 0) or put(self, packet)
    )
    flow = camera_flow(rtsp.url("gate"))
    async with watching(flow):
        await until_records(flow, 20)
    assert max(behind[-10:]) < 0.7
    assert not any(record["damaged"] for record in results(flow))
    assert flow.source.meter.drops > 20


async def test_a_rate_limit_holds_for_a_camera(rtsp):
    flow = camera_flow(rtsp.url("gate"), max_fps=5)
    async with watching(flow):
        await until_records(flow, 7)
    assert results(flow)[6]["_time"] - results(flow)[0]["_time"] >= 995
    assert flow.source.meter.skipped > 15
    assert_all_counted(flow)


async def test_frames_after_a_lost_one_are_flagged_until_the_next_keyframe(rtsp):
    rtsp.publish("lossy", rtsp.clip, "-bsf:v", r"noise=amount=0:drop=eq(mod(n\,20)\,14)")
    flow = camera_flow(rtsp.url("lossy"), transport="udp")
    async with watching(flow):
        await eventually(lambda: sum(record["damaged"] for record in results(flow)) >= 8, 30)
    assert 0.1 < sum(record["damaged"] for record in results(flow)) / len(results(flow)) < 0.5


async def test_bad_cameras_leave_a_healthy_one_alone_and_recover(rtsp, caplog):
    closing, silent, frozen = Relay(rtsp.port, "closing"), Relay(rtsp.port, "silent"), Relay(rtsp.port)
    async with serving(closing) as first, serving(silent) as second, serving(frozen) as third:
        ports = {
            "healthy": None,
            "closing": first,
            "silent": second,
            "frozen": third,
            "refusing": free_port(),
        }
        deadlines = {"open_timeout": 1.5, "read_timeout": 1, "max_back_off": 1}
        flows = {
            name: camera_flow(rtsp.url("gate", port=port), name, **deadlines if port else {})
            for name, port in ports.items()
        }
        meters = {name: flow.source.meter for name, flow in flows.items()}
        async with watching(*flows.values()):
            await until_records(flows["frozen"], 3)
            await until_records(flows["healthy"], 1)
            frozen.mode = "silent"
            start, before = time.monotonic(), meters["healthy"].frames
            await eventually(lambda: meters["frozen"].problem, 30)
            assert meters["frozen"].problem == "it sent no video for 1 s"
            await eventually(lambda: len(closing.attempts) > 3 and len(silent.attempts) > 1, 30)
            assert meters["healthy"].frames - before > 20 * (time.monotonic() - start)
            assert [name for name, meter in meters.items() if meter.is_connected] == ["healthy"]
            assert meters["silent"].problem == "it did not answer with video in time"
            assert meters["refusing"].problem == "Connection refused"
            pauses = [later - earlier for earlier, later in itertools.pairwise(closing.attempts)]
            assert pauses[1] > 0.37
            assert pauses[2] > 0.74
            closing.mode = silent.mode = frozen.mode = "healthy"
            for name in ("closing", "silent", "frozen"):
                await until_records(flows[name], 3)
    assert meters["healthy"].reconnects == 0
    numbers = [record["frame"] for record in results(flows["frozen"])]
    assert numbers == sorted(set(numbers))
    assert sum("camera refusing" in message for message in caplog.messages) == 1


async def test_http_mjpeg_with_a_corrupt_frame_and_a_size_change(model):
    large = image_file(scene(0, 129, 97), "JPEG")
    async with serving(mjpeg([JPEG] * 30 + [JPEG[:40], *[large] * 30])) as port:
        flow = camera_flow(http_url(port))
        async with watching(flow):
            await eventually(lambda: results(flow) and results(flow)[-1]["width"] == 129, 30)
    assert agreement(read_edges(results(flow)[0]), model.edges(scene())) > 0.85
    assert flow.source.meter.corrupt == 1
    assert not any(record["damaged"] for record in results(flow))


@pytest.mark.parametrize("path", ["still.jpg", "cgi-bin/snapshot"])
async def test_an_address_that_gives_one_picture_is_asked_at_max_fps(path, caplog):
    asked = []

    async def snapshot(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        asked.append(time.monotonic())
        writer.write(
            b"HTTP/1.0 200 OK\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(JPEG) + JPEG
        )
        await writer.drain()
        writer.close()
        await writer.wait_closed()

    async with (
        serving(snapshot) as port,
        watching(flow := camera_flow(f"http://127.0.0.1:{port}/{path}", max_fps=20, max_back_off=30)),
    ):
        await until_records(flow, 12)
        assert (flow.source.meter.is_connected, flow.source.meter.reconnects) == (True, 0)
    assert asked[11] - asked[0] > 0.45
    assert "trying again" not in caplog.text


async def test_a_slow_camera_is_not_probed_past_its_deadline():
    async with serving(mjpeg([JPEG] * 30, period=0.5)) as port:
        flow = camera_flow(http_url(port), open_timeout=3)
        async with watching(flow):
            await eventually(lambda: results(flow) or flow.source.meter.problem)
    assert results(flow)


async def test_an_h265_camera_joined_between_keyframes_gives_no_wrong_frame_unflagged(rtsp, model, tmp_path):
    options = {"x265-params": "log-level=none:keyint=24:bframes=2:open-gop=0:scenecut=0"}
    rtsp.publish("h265", write_clip(tmp_path / "a.mp4", 72, "libx265", **options))
    async with watching(flow := camera_flow(rtsp.url("h265"))):
        await eventually(lambda: sum(not record["damaged"] for record in results(flow)) >= 5, 30)
    truths = [model.edges(scene(number)) for number in range(24)]
    first = next(record for record in results(flow) if not record["damaged"])
    assert max(agreement(read_edges(first), truth) for truth in truths) > 0.85


@pytest.mark.parametrize("scheme", ["tcp", "udp"])
async def test_a_bare_transport_stream(tmp_path, scheme):
    data = write_clip(tmp_path / "a.ts", 150).read_bytes()

    async def feed(send):
        for start in itertools.cycle(range(0, len(data), 1316)):
            send(data[start : start + 1316])
            await asyncio.sleep(0.02)

    async with serving(lambda reader, writer: feed(writer.write)) as port:
        with socket.socket(type=socket.SOCK_DGRAM) as datagrams:
            sending = asyncio.create_task(feed(lambda part: datagrams.sendto(part, ("127.0.0.1", port))))
            flow = camera_flow(f"{scheme}://127.0.0.1:{port}", options={"localaddr": "127.0.0.1"})
            try:
                async with watching(flow):
                    await until_records(flow, 3)
            finally:
                sending.cancel()
    assert results(flow)[-1]["density"] > 0


async def test_a_device_is_read_through_its_format():
    flow = camera_flow("testsrc=size=96x64:rate=50,realtime", format="lavfi")
    async with watching(flow):
        await until_records(flow, 3)
    assert results(flow)[0]["density"] > 0


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_200_reconnects_leak_nothing(monkeypatch):
    def footprint():
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return (
            pages * os.sysconf("SC_PAGE_SIZE") / 1e6,
            threading.active_count(),
            len(list(Path("/proc/self/fd").iterdir())),
        )

    monkeypatch.setattr(camera, "FIRST_BACK_OFF", 0.001)
    async with serving(mjpeg([image_file(scene(0, 480, 360), "JPEG")] * 2, 0)) as port:
        flow = camera_flow(http_url(port), max_back_off=0.001)
        flow.steps[0].sink.fields = ["frame"]
        meter = flow.source.meter
        gc.disable()  # what only the cycle collector frees piles up for long in a real worker
        try:
            async with watching(flow):
                await eventually(lambda: meter.reconnects >= 30)
                before = footprint()
                await eventually(lambda: meter.reconnects >= 230)
                after = footprint()
        finally:
            gc.enable()
    assert meter.frames >= 400
    assert after[0] - before[0] < 15
    assert after[1] - before[1] <= 2
    assert after[2] - before[2] <= 3


@pytest.mark.parametrize("is_mid_stream", [False, True])
async def test_closing_does_not_wait_for_a_deadline(rtsp, is_mid_stream):
    async with serving(relay := Relay(rtsp.port, "healthy" if is_mid_stream else "silent")) as port:
        flow = camera_flow(rtsp.url("gate", port=port), open_timeout=60, read_timeout=60)
        async with watching(flow):
            await eventually(lambda: results(flow) if is_mid_stream else relay.attempts)
            relay.mode = "silent"
            await asyncio.sleep(0.2)
        await eventually(lambda: "camera-gate" not in [thread.name for thread in threading.enumerate()], 2)


async def test_ids_stay_unique_and_frames_rise_across_restarts(rtsp, tmp_path):
    flow = camera_flow(rtsp.url("gate"))
    for state_dir in (tmp_path, tmp_path):
        async with watching(flow, state_dir=state_dir):
            await until_records(flow, 3)
    numbers = [record["frame"] for record in results(flow)]
    assert numbers == sorted(set(numbers))
    async with watching(forgetful := camera_flow(rtsp.url("gate"))):
        await until_records(forgetful, 3)
    assert {record["_id"] for record in results(flow)}.isdisjoint(
        record["_id"] for record in results(forgetful)
    )


async def test_workers_share_cameras_and_take_over_from_a_dead_one(rtsp, brokers, name, tmp_path):
    cameras = ["north", "east", "south", "west"]
    settings = f'name = "{name}"\nhttp.port = 0\nkafka = {{ brokers = {brokers}, session_seconds = 3 }}\n'
    for own in cameras:
        settings += f'[flows.{own}]\nsource = {{ type = "video", url = "{rtsp.url("gate")}", max_fps = 5 }}\n'
        settings += f'steps = [{{ type = "edges", sink = {{ type = "kafka", topic = "{name}" }} }}]\n'
    (path := tmp_path / "cameras.toml").write_text(settings)
    flows = [
        edge_flow(VideoSource(url=rtsp.url("gate"), max_fps=5), KafkaSink(topic=name), own) for own in cameras
    ]

    def mine():
        return [flow.name for flow in flows if flow.source.meter.is_connected]

    async def owners_since(moment):
        """An id's origin is new for each opening of a camera."""
        recent = [record for record in await records(brokers, name) if record["_time"] > 1000 * moment]
        return sorted({record["_id"].partition(":")[0] for record in recent})

    async def each_has_one_owner():
        moment = time.time()

        async def all_are_heard():
            owners = await owners_since(moment)
            return owners if {owner.partition("@")[0] for owner in owners} == set(cameras) else None

        assert len(await eventually(all_are_heard)) == 4

    other = await asyncio.create_subprocess_exec(sys.executable, "-m", "streamcell", "run", path)
    try:
        await records(brokers, name, 1)
        async with running(Pipeline(name=name, flows=flows, kafka=Kafka(brokers=brokers, session_seconds=3))):
            await eventually(lambda: len(mine()) == 2 and all(flow.meter.is_ready for flow in flows))
            await each_has_one_owner()
            assert len(mine()) == 2
            other.kill()
            await eventually(lambda: mine() == cameras)
            await each_has_one_owner()
    finally:
        if other.returncode is None:
            other.kill()
        await other.wait()
    ids = [record["_id"] for record in await records(brokers, name)]
    assert len(set(ids)) == len(ids)


async def test_sigterm_while_decoding_and_while_connecting_exits_at_once(rtsp, tmp_path):
    async with serving(Relay(None, "silent")) as port:
        settings = 'name = "p"\nhttp.port = 0\nlogging.level = "debug"\n'
        for own, url in {"good": rtsp.url("gate"), "silent": rtsp.url("gate", port=port)}.items():
            settings += f'[flows.{own}]\nsource = {{ type = "video", url = "{url}", open_timeout = 99 }}\n'
            settings += f'steps = [{{ type = "edges", sink = {{ type = "file", path = "{own}.jsonl" }} }}]\n'
        (path := tmp_path / "cameras.toml").write_text(settings)
        command = sys.executable, "-m", "streamcell", "run", path
        worker = await asyncio.create_subprocess_exec(*command, stderr=subprocess.PIPE)
        try:
            await eventually(lambda: (output := tmp_path / "good.jsonl").exists() and output.stat().st_size)
            worker.send_signal(signal.SIGTERM)
            _, log = await asyncio.wait_for(worker.communicate(), 7)
        finally:
            if worker.returncode is None:
                worker.kill()
    assert worker.returncode == 0
    assert not [secret for secret in (*SECRETS, "Traceback") if secret in log.decode()]
