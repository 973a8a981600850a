"""1080p, 30 fps RTSP cameras into Kafka on one core: the age of a frame, memory, and how many fit."""

import asyncio
import functools
import multiprocessing
import os
import time
import uuid
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from aiokafka import AIOKafkaProducer

from benchmarks.harness import print_table
from benchmarks.video_rig import CAMERA_CLIP, broker, clip, footprint, rtsp_server
from streamcell.connectors.kafka.settings import Kafka
from streamcell.connectors.kafka.sink import KafkaSink
from streamcell.connectors.video import camera
from streamcell.connectors.video.source import VideoSource
from streamcell.operators.cellular.operator import EdgeStep
from streamcell.pictures.picture import Frame
from streamcell.pipeline import Pipeline
from streamcell.stream.flow import Flow, Step
from tests.kafka.clients import eventually, running

FPS = 30
MOST_DROPPED = 0.01


class Reading(NamedTuple):
    cameras: int
    fps: float
    dropped: float
    median_age: float
    p99_age: float
    p99_age_from_receipt: float
    cores: float
    megabytes: float


class SlowedStep(EdgeStep):
    """Takes three frame times for each frame."""

    async def process(self, batch, state):
        batch, _ = await asyncio.gather(super().process(batch, state), asyncio.sleep(3 / FPS))
        return batch


class DatedFrame(Frame):
    def __init__(self, frame):
        super().__init__(frame)
        self.decoded = 1000 * time.time()


def time_acknowledgements(decoded, ages):
    """`decoded` holds, for each topic, when its unacknowledged frames were decoded and received."""
    send_batch = AIOKafkaProducer.send_batch

    async def timed(producer, batch, topic, **options):
        answer = await send_batch(producer, batch, topic, **options)
        if topic in decoded:
            times = np.array([decoded[topic].popleft() for _ in range(batch.record_count())])
            answer.add_done_callback(lambda _: ages.extend(1000 * time.time() - times))
        return answer

    AIOKafkaProducer.send_batch, camera.Frame = timed, DatedFrame


def note_times(waiting, step, batch):
    waiting.extend((record["image"].decoded, record["_time"]) for record in batch.records)


async def watch(url, brokers, cameras, step, seconds):
    name, flows, decoded, ages = f"v{uuid.uuid4().hex[:8]}", [], {}, []
    for number in range(cameras):
        flows.append(
            Flow(f"c{number}", VideoSource(url=url), [Step(step(), KafkaSink(topic=f"{name}-{number}"))])
        )
        decoded[f"{name}-{number}"] = deque()
        flows[-1].meter.watchers.append(functools.partial(note_times, decoded[f"{name}-{number}"]))
    time_acknowledgements(decoded, ages)

    def counts():
        meters = [flow.source.meter for flow in flows]
        frames, drops = sum(meter.frames for meter in meters), sum(meter.drops for meter in meters)
        return np.array([time.monotonic(), time.process_time(), frames, drops])

    async with running(Pipeline(name=name, flows=flows, kafka=Kafka(brokers=brokers))):
        await eventually(lambda: all(flow.meter.records_out for flow in flows))
        await asyncio.sleep(1)
        ages.clear()
        before = counts()
        await asyncio.sleep(seconds)
        wall, cpu, frames, drops = counts() - before
        (median, _), p99s = np.percentile(ages, [50, 99], axis=0)
        return Reading(
            cameras, len(ages) / wall / cameras, drops / frames, median, *p99s, cpu / wall, footprint()[0]
        )


def on_one_core(*arguments):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    return asyncio.run(watch(*arguments))


def measure(url, brokers, cameras, step=EdgeStep, seconds=4):
    """In a process of its own, so that the memory is this run's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(on_one_core, url, brokers, cameras, step, seconds).result()


def report(readings):
    print_table(
        "RTSP cameras on one core (p99 age from decoded frame to acknowledgement: under 33 ms; 300 ms in overload)",
        [
            "load",
            "cameras",
            "records/s each",
            "share dropped",
            "median age, ms",
            "p99",
            "p99 from receipt",
            "cores",
            "MB",
        ],
        [(load, *reading) for load, reading in readings],
    )


def run(data: Path) -> None:
    with broker() as brokers, rtsp_server() as server:
        server.publish("gate", clip(data, CAMERA_CLIP))
        url = server.url("gate")
        one = measure(url, brokers, 1, seconds=8)
        slowed = measure(url, brokers, 1, SlowedStep)
        rising = [one]
        while rising[-1].dropped < MOST_DROPPED:
            rising.append(measure(url, brokers, len(rising) + 1))
        crowded = measure(url, brokers, round(3 / one.cores))
    overloads = [("step slowed threefold", slowed), ("work for three cores", crowded)]
    report([*(("as it comes", reading) for reading in rising), *overloads])
    added = (crowded.megabytes - one.megabytes) / (crowded.cameras - 1)
    print_table(
        "Capacity",
        ["measure", "figure", "target"],
        [
            ("cameras that one core holds with under 1% dropped", len(rising) - 1, ""),
            ("the same by CPU time alone", 1 / one.cores, ""),
            ("MB per added camera", added, "under 100"),
        ],
    )
