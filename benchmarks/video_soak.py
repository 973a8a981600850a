"""Is memory flat over a long run with reconnects? `python -m benchmarks.video_soak --data DIR`

`streamcell run` reads one 1080p RTSP camera into Kafka, through a relay that cuts each connection after 12 s.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
import uuid
from pathlib import Path

from benchmarks.harness import print_table
from benchmarks.video_rig import CAMERA_CLIP, broker, clip, footprint, rtsp_server
from tests.connectors.video.cameras import Relay, serving
from tests.kafka.clients import create_topic, records

CONFIGURATION = """
name = "{name}"
kafka.brokers = {brokers}
http.port = 0
logging.level = "error"
[flows.gate]
source = {{ type = "video", url = "{url}" }}
steps = [{{ type = "edges", sink = {{ type = "kafka", topic = "{name}" }} }}]
"""
PARTS = 10


async def soak(server, brokers, folder, minutes):
    name, relay, rows = f"soak{uuid.uuid4().hex[:8]}", Relay(server.port, lifetime=12), []
    await create_topic(brokers, name)
    async with serving(relay) as port:
        path = folder / "soak.toml"
        path.write_text(CONFIGURATION.format(name=name, brokers=brokers, url=server.url("gate", port=port)))
        worker = await asyncio.create_subprocess_exec(sys.executable, "-m", "streamcell", "run", path)
        try:
            start = time.monotonic()
            for part in range(1, PARTS + 1):
                readings = []
                while time.monotonic() < start + 60 * minutes * part / PARTS:
                    await asyncio.sleep(0.5)
                    readings.append(footprint(worker.pid))
                megabytes, threads, descriptors = zip(*readings, strict=True)
                memory = f"{statistics.median(megabytes):.1f}", f"{max(megabytes):.1f}"
                rows.append(
                    [
                        f"{minutes * part / PARTS:g}",
                        len(relay.attempts),
                        *memory,
                        max(threads),
                        max(descriptors),
                    ]
                )
        finally:
            worker.terminate()
            await worker.wait()
    title = f"One camera for {minutes:g} minutes, {len(await records(brokers, name)):,} edge records (target: flat)"
    print_table(
        title, ["up to minute", "connections", "median MB", "most MB", "threads", "descriptors"], rows
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.video_soak")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--fps", type=int, default=30, help="the clip is slowed to this rate")
    arguments = parser.parse_args()
    with broker() as brokers, rtsp_server() as server, tempfile.TemporaryDirectory() as folder:
        server.publish("gate", clip(arguments.data, CAMERA_CLIP), slowed=30 / arguments.fps)
        asyncio.run(soak(server, brokers, Path(folder), arguments.minutes))


if __name__ == "__main__":
    main()
