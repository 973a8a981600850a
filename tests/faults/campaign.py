"""A seeded fault campaign on real Kafka: `python -m tests.faults.campaign --faults 200`.

The seed fixes the input and the sequence of faults. Where each fault lands is up to the scheduler.
"""

import argparse
import asyncio
import logging
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import msgpack
import orjson
from aiokafka import AIOKafkaProducer
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError

from tests.faults import plant
from tests.faults.verdict import Violation, judge, require
from tests.kafka.broker import Cluster
from tests.kafka.clients import admin_client, create_topic, eventually

# Each is a method of Campaign.
WEIGHTS = {
    "kill": 30,
    "join": 15,
    "leave": 17,
    "pause": 15,
    "rejected_batch": 15,
    "full_disk": 4,
    "leader_change": 2,
    "broker_restart": 2,
}
RECORDS_PER_SECOND = 100
MOST_WORKERS = 3
ROOT = Path(__file__).parents[2]


def draw_faults(count, seed):
    """Every kind once, then more by weight."""
    draw = random.Random(seed)
    faults = [*WEIGHTS, *draw.choices(list(WEIGHTS), list(WEIGHTS.values()), k=max(count - len(WEIGHTS), 0))]
    draw.shuffle(faults)
    return faults


class Campaign:
    def __init__(self, brokers, name, folder, seed, cluster=None, fencing=True):
        self.brokers, self.name, self.folder, self.cluster = brokers, name, folder, cluster
        self.seed = seed
        self.random = random.Random(seed)
        self.options = [] if fencing else ["--no-fencing"]
        self.workers = []
        self.started = 0
        self.samples, self.labels, self.torn = {}, {}, 0
        self.is_feeding = True

    async def run(self, faults, report=lambda line: None):
        for topic, partitions in (("in", 3), ("labels", 2)):
            await create_topic(self.brokers, f"{self.name}-{topic}", partitions)
        feeder = asyncio.create_task(self.feed())
        try:
            await self.join()
            await self.join()
            for number, fault in enumerate(faults, 1):
                await asyncio.sleep(self.random.uniform(0, 1))
                report(f"{number}/{len(faults)} {fault}")
                await getattr(self, fault)()
                for worker in self.workers:
                    require(
                        worker.poll() is None, f"a worker ended by itself:\n{worker.log.read_text()[-3000:]}"
                    )
            await self.progress()
            self.is_feeding = False
            await feeder
            await judge(self.brokers, self.name, self.samples, self.labels, self.torn)
        finally:
            feeder.cancel()
            for worker in self.workers:
                worker.kill()
                worker.wait()

    async def feed(self):
        draw, late, number = random.Random(self.seed), [], 0
        options = {"enable_idempotence": True, "request_timeout_ms": 300_000}
        async with AIOKafkaProducer(bootstrap_servers=self.brokers, **options) as producer:

            async def send_sample(record):
                self.samples[record["sample"]] = record
                return await producer.send(
                    f"{self.name}-in", msgpack.packb(record), key=b"%d" % record["unit"]
                )

            while self.is_feeding:
                sent = []
                for _ in range(RECORDS_PER_SECOND // 10):
                    number += 1
                    record, label = plant.sample(number, draw)
                    sent.append(await send_sample(record))
                    late += [label] if label else []
                while len(late) > 20:
                    label = late.pop(draw.randrange(10))
                    self.labels[label["sample"]] = label
                    partition = label["sample"] // 4 % 2
                    sent.append(
                        await producer.send(f"{self.name}-labels", msgpack.packb(label), partition=partition)
                    )
                if draw.random() < 0.1:
                    self.torn += 1
                    sent.append(
                        await producer.send(f"{self.name}-in", b"\xc1torn", partition=draw.randrange(3))
                    )
                await asyncio.gather(*sent, asyncio.sleep(0.1))
            # Only a later sample shows that a label was taken, so each unit gets one more when all have been.
            await self.progress()
            await asyncio.sleep(1)
            for unit in range(plant.UNITS):
                await (await send_sample(plant.sample(number + 1 + unit, draw)[0] | {"unit": unit}))

    def start_worker(self):
        self.started += 1
        log = self.folder / f"worker{self.started}.log"
        with log.open("w") as output:
            command = [
                sys.executable,
                "-m",
                "tests.faults.plant",
                self.name,
                ",".join(self.brokers),
                *self.options,
            ]
            worker = subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT)
        worker.log = log
        self.workers.append(worker)
        return worker

    def logged(self, text):
        return sum(worker.log.read_text().count(text) for worker in self.workers)

    async def committed(self):
        try:
            async with admin_client(self.brokers) as admin:
                groups = [
                    await admin.list_consumer_group_offsets(f"{self.name}.{flow}") for flow in plant.FLOWS
                ]
        except (KafkaError, TimeoutError):
            return {}
        return {(flow, *place): at.offset for flow, group in enumerate(groups) for place, at in group.items()}

    async def progress(self):
        """Wait until every task has committed again, or, once the feed has ended, all of it."""
        before = await eventually(self.committed, seconds=300)

        async def has_moved():
            await asyncio.sleep(0.2)
            now = await self.committed()
            if not self.is_feeding:
                return sum(now.values()) == len(plant.FLOWS) * (len(self.samples) + self.torn)
            return len(now) == 3 * len(plant.FLOWS) and all(
                now[place] > before.get(place, 0) for place in now
            )

        await eventually(has_moved, seconds=300)

    async def kill(self):
        """Half of the time the next fault follows at once, and so lands in the recovery from this one."""
        victim = self.workers.pop(self.random.randrange(len(self.workers)))
        victim.kill()
        victim.wait()
        await self.join()
        if self.random.random() < 0.5:
            await self.progress()

    async def join(self):
        if len(self.workers) == MOST_WORKERS:
            await self.leave()
        worker = self.start_worker()
        await eventually(
            lambda: "this worker" in worker.log.read_text() or worker.poll() is not None, seconds=300
        )

    async def leave(self):
        if len(self.workers) == 1:
            await self.join()
        worker = self.workers.pop(self.random.randrange(len(self.workers)))
        worker.terminate()
        await asyncio.to_thread(worker.wait, 20)
        require(
            "Traceback" not in worker.log.read_text(), f"a worker failed:\n{worker.log.read_text()[-3000:]}"
        )

    async def pause(self):
        """With three keyed tasks and at most three workers, each worker owns one."""
        if len(self.workers) == 1:
            await self.join()
        await self.progress()
        victim = self.random.choice(self.workers)
        takeovers = self.logged("goes on from its checkpoint")
        victim.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(plant.SESSION_SECONDS)
            await eventually(lambda: self.logged("goes on from its checkpoint") > takeovers, seconds=120)
            # Unfenced, the victim's open transaction can hold back the offsets that `progress` reads.
            await (asyncio.sleep(2) if self.options else self.progress())
        finally:
            victim.send_signal(signal.SIGCONT)

    async def rejected_batch(self):
        """For a moment a sink's topic refuses records from the future, which is where the workers' clocks are.

        Refusing old ones would be simpler, but a broker that refuses its own transaction marker never tries again.
        """
        topic = f"{self.name}-{self.random.choice(list(plant.FLOWS))}-{self.random.choice(plant.OUTPUTS)}"

        before = self.logged("InvalidTimestamp")
        async with admin_client(self.brokers) as admin:
            settings = {"message.timestamp.after.max.ms": str(plant.CLOCK_AHEAD_SECONDS * 1000 // 2)}
            await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, topic, settings)])
            await eventually(lambda: self.logged("InvalidTimestamp") > before, seconds=120)
            await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, topic, {})])

    async def leader_change(self):
        """Kill the leader of a partition in use, see the flows go on without it, and bring it back."""
        topic = self.random.choice(
            [f"{self.name}-in", f"{self.name}.keyed.state", f"{self.name}-pooled-prediction"]
        )
        await self.progress()
        async with admin_client(self.brokers) as admin:
            (described,) = await admin.describe_topics([topic])
        await self.restart(self.random.choice(described["partitions"])["leader"], signal.SIGKILL)

    async def broker_restart(self):
        await self.restart(self.random.randrange(len(self.brokers)), signal.SIGTERM)

    async def restart(self, node, how):
        await asyncio.to_thread(self.cluster.stop, node, how)
        if how == signal.SIGKILL:
            await self.progress()
        await asyncio.to_thread(self.cluster.start, node)

        async def is_in_sync():
            async with admin_client(self.brokers) as admin:
                topics = await admin.describe_topics()
            return all(
                len(part["isr"]) == len(self.brokers) for topic in topics for part in topic["partitions"]
            )

        await eventually(is_in_sync, seconds=120)

    async def full_disk(self):
        """A file flow runs out of room at a random size, then runs again with room."""
        whole, folder = self.folder / "whole", self.folder / "full"
        if not whole.exists():
            whole.mkdir()
            draw = random.Random(self.seed)
            lines = [orjson.dumps(plant.sample(number, draw)[0]) for number in range(6000)]
            (whole / "in.jsonl").write_bytes(b"\n".join(lines))
            require(await self.run_on_files(whole) == "", "the undisturbed file flow failed")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        shutil.copy(whole / "in.jsonl", folder)
        largest = max((whole / file).stat().st_size for file in ("out.jsonl", "files.keyed.state"))
        error = await self.run_on_files(folder, f"--size-limit={self.random.randrange(20_000, largest // 2)}")
        require(error.startswith("stopped: cannot"), f"a full disk gave {error!r}")
        require(await self.run_on_files(folder) == "", "the file flow did not resume")
        require((folder / "out.jsonl").read_bytes() == (whole / "out.jsonl").read_bytes(), "the file differs")

    async def run_on_files(self, folder, *options):
        """The last line that it printed if it failed."""
        command = [sys.executable, "-m", "tests.faults.plant", folder, *options]
        result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, cwd=ROOT)
        return result.stderr.splitlines()[-1] if result.returncode else ""


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.campaign", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--no-fencing", action="store_true", help="give each worker its own transactional ids"
    )
    arguments = parser.parse_args()
    faults = (
        ["pause"] * arguments.faults
        if arguments.no_fencing
        else draw_faults(arguments.faults, arguments.seed)
    )
    folder, start = Path(tempfile.mkdtemp(prefix="streamcell-faults-")), time.monotonic()
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"The workers' logs are in {folder}.", flush=True)
    with Cluster(3) as cluster:
        campaign = Campaign(
            cluster.brokers, "faults", folder, arguments.seed, cluster, not arguments.no_fencing
        )
        try:
            asyncio.run(
                campaign.run(
                    faults, lambda line: print(f"{time.monotonic() - start:5.0f} s  {line}", flush=True)
                )
            )
        except Violation as violation:
            sys.exit(f"FAILED: {violation}")
    shutil.rmtree(folder)
    print(
        f"Passed {len(faults)} faults in {time.monotonic() - start:.0f} s: {dict(Counter(faults).most_common())}"
    )
    print(
        f"{len(campaign.samples):,} samples, {len(campaign.labels):,} late labels, {campaign.torn} torn messages"
    )


if __name__ == "__main__":
    main()
