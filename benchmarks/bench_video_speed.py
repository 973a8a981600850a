"""A 1080p H.264 file to edge records on Kafka, per CPU-second, beside OpenCV with confluent-kafka."""

import asyncio
import math
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import cv2
import msgpack
from confluent_kafka import Producer

from benchmarks.harness import print_table
from benchmarks.video_rig import CLIP_FRAMES, CLIPS, broker, clip
from streamcell.connectors.kafka.settings import Kafka
from streamcell.connectors.kafka.sink import KafkaSink
from streamcell.connectors.video.source import VideoSource
from streamcell.operators.cellular.operator import EdgeStep
from streamcell.pipeline import Pipeline
from streamcell.stream.flow import Flow, Step
from tests.kafka.clients import create_topic, messages
from tests.tools import need

ROUNDS = 3
LAPS = 3
"""Of a clip in one file, so that frames outweigh connecting to the broker."""
FRAMES = LAPS * CLIP_FRAMES


def with_streamcell(path, brokers, topic):
    """A whole run, from connecting to its last commit, exactly once."""
    flow = Flow("gate", VideoSource(url=path), [Step(EdgeStep(), KafkaSink(topic=topic))])
    asyncio.run(Pipeline(name=f"v{uuid.uuid4().hex[:8]}", flows=[flow], kafka=Kafka(brokers=brokers)).run())


def with_opencv(path, brokers, topic, is_tuned=False):
    """Without transactions. Tuned, each choice is the cheapest in CPU time: one thread, and a 1-bit PNG."""
    cv2.setNumThreads(1 if is_tuned else -1)
    png = [cv2.IMWRITE_PNG_BILEVEL, 1] if is_tuned else []
    producer = Producer({"bootstrap.servers": ",".join(brokers), "enable.idempotence": True, "log_level": 3})
    capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1] if is_tuned else [])
    frame = None
    for number in range(FRAMES):
        _, frame = capture.read(frame)
        edges = cv2.Canny(cv2.GaussianBlur(cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY), (5, 5), 0), 100, 200)
        data = cv2.imencode(".png", edges, png)[1].tobytes()
        record = {"frame": number, "density": cv2.countNonZero(edges) / edges.size, "data": data}
        producer.produce(topic, msgpack.packb(record), b"gate")
        producer.poll(0)
    producer.flush()


def with_tuned_opencv(path, brokers, topic):
    with_opencv(path, brokers, topic, is_tuned=True)


def repeated(path, folder):
    longer = Path(folder, path.name)
    command = [need("ffmpeg"), "-nostdin", "-v", "error", "-stream_loop", str(LAPS - 1), "-i", path]
    subprocess.run([*command, "-c", "copy", longer], check=True)
    return longer


def compare(path, brokers):
    contenders = {
        way: f"v{uuid.uuid4().hex[:8]}" for way in (with_streamcell, with_opencv, with_tuned_opencv)
    }
    best = dict.fromkeys(contenders, math.inf)
    for topic in contenders.values():
        asyncio.run(create_topic(brokers, topic))
    for _ in range(ROUNDS):
        for way, topic in contenders.items():
            start = time.process_time()
            way(path, brokers, topic)
            best[way] = min(best[way], time.process_time() - start)
    for topic in contenders.values():
        assert len(asyncio.run(messages(brokers, topic))) == ROUNDS * FRAMES
    ours, usual, tuned = (FRAMES / seconds for seconds in best.values())
    return ours, usual, ours / usual, tuned, ours / tuned


def run(data: Path) -> None:
    with broker() as brokers, tempfile.TemporaryDirectory() as folder:
        rows = [(name, *compare(repeated(clip(data, name), folder), brokers)) for name in CLIPS]
    print_table(
        "1080p H.264 file to edge records on Kafka, frames per CPU-second (target: at least 1.5x)",
        ["clip", "streamcell", "OpenCV, defaults", "ratio", "OpenCV, tuned", "ratio"],
        rows,
    )
