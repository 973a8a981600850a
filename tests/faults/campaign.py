"""A seeded fault campaign on real Kafka: `python -m tests.faults.campaign --faults 300`.

The seed fixes the input and the sequence of faults. Where each fault lands is up to the scheduler.
"""

import argparse
import asyncio
import logging
import math
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import orjson
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError

from streamcell.connectors.kafka.admin import NO_EXPIRY, open_admin
from streamcell.state import models, positions
from tests.faults import plant
from tests.faults.feeder import Feeder
from tests.faults.verdict import Violation, judge, require
from tests.faults.workers import Worker
from tests.kafka.broker import Cluster
from tests.kafka.clients import admin_client, create_topic, delete_topic, eventually, set_password

# Each is a method of Campaign.
WEIGHTS = {
    "kill": 30,
    "join": 15,
    "leave": 17,
    "pause": 15,
    "rejected_batch": 15,
    "raising_record": 12,
    "rotated_secret": 6,
    "rolling_edit": 4,
    "abandoned_edit": 2,
    "full_disk": 4,
    "recreated_source": 2,
    "recreated_state": 2,
    "leader_change": 2,
    "broker_restart": 2,
}
MOST_WORKERS = 3


def draw_faults(count, seed):
    """Every kind once, then more by weight."""
    draw = random.Random(seed)
    faults = [*WEIGHTS, *draw.choices(list(WEIGHTS), list(WEIGHTS.values()), k=max(count - len(WEIGHTS), 0))]
    draw.shuffle(faults)
    return faults


def three_brokers():
    """Workers sign in on a listener of their own, and must do so again every few seconds."""
    login = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
    properties = {
        "sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.sasl.scram-sha-512.sasl.jaas.config": login,
        "connections.max.reauth.ms": 20_000,
    }
    return Cluster(3, listeners={"SASL": "SASL_PLAINTEXT"}, properties=properties)


class Campaign:
    def __init__(self, brokers, name, folder, seed, cluster=None, fencing=True):
        self.brokers, self.name, self.folder, self.cluster = brokers, name, folder, cluster
        self.seed = seed
        self.random = random.Random(seed)
        self.options = [] if fencing else ["--no-fencing"]
        self.workers = []
        self.started = 0
        self.feeder = Feeder(brokers, name, seed)
        self.revision = self.newest_revision = 0

    async def run(self, faults, report=lambda line: None, seconds=math.inf):
        """Gives the faults that it had the time for."""
        deadline, done = time.monotonic() + seconds, []
        for topic, partitions in (("in", 3), ("labels", 2)):
            await create_topic(self.brokers, f"{self.name}-{topic}", partitions)
        if self.cluster:
            self.options.append(f"--password-file={self.folder / 'password'}")
            await self.change_password()
        feeder = self.feeder
        feeder.start()
        try:
            await self.join()
            await self.join()
            for number, fault in enumerate(faults, 1):
                await asyncio.sleep(self.random.uniform(0, 1))
                report(f"{number}/{len(faults)} {fault}")
                await getattr(self, fault)()
                self.require_running()
                done.append(fault)
                if time.monotonic() > deadline:
                    break
            await self.progress()
            await self.drain()
            await feeder.close()
            await judge(
                self.brokers, self.name, feeder.samples, feeder.labels, feeder.unusable, self.revision
            )
            return done
        finally:
            feeder.task.cancel()
            for worker in self.workers:
                worker.kill()
                worker.wait()

    def require_running(self):
        for worker in self.workers:
            require(worker.is_alive(), f"a worker ended by itself:\n{worker.log.read_text()[-3000:]}")

    def backends(self):
        pipeline = plant.on_kafka(self.name, self.brokers, self.revision)
        return [pipeline.backend(flow) for flow in pipeline.flows]

    async def drain(self):
        """Stop the feed, and wait until each task has all of it in a snapshot."""
        await self.feeder.stop()
        sent = {"samples": self.feeder.on_topic, "labels": len(self.feeder.labels)}

        async def has_all():
            self.require_running()
            await asyncio.sleep(0.5)
            for backend in self.backends():
                states, taken = await backend.read(), Counter()
                for state in states:
                    if len(state.commits) != 1:
                        return False
                    for (role, _), offset in state.commits[0].positions.items():
                        taken[role] += offset
                if taken != sent | {"labels": sent["labels"] * len(states)}:
                    return False
            return True

        await eventually(has_all, seconds=300)

    def start_worker(self):
        self.started += 1
        brokers = (
            [f"127.0.0.1:{ports['SASL']}" for ports in self.cluster.ports] if self.cluster else self.brokers
        )
        arguments = (self.name, ",".join(brokers), f"--revision={self.revision}", *self.options)
        worker = Worker(self.folder / f"worker{self.started}.log", *arguments)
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
        """Wait until every task has committed again."""
        before = await eventually(self.committed, seconds=300)

        async def has_moved():
            await asyncio.sleep(0.2)
            now = await self.committed()
            self.require_running()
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
        await self.add_worker()

    async def add_worker(self):
        worker = self.start_worker()
        await eventually(
            lambda: "this worker" in worker.log.read_text() or not worker.is_alive(), seconds=300
        )

    async def leave(self):
        if len(self.workers) == 1:
            await self.join()
        await self.terminate(self.random.choice(self.workers))

    async def terminate(self, worker):
        self.workers.remove(worker)
        worker.terminate()
        await asyncio.to_thread(worker.wait, 60)
        # The first record that a step raises on is logged with its traceback.
        logged = worker.log.read_text()
        require(
            logged.count("Traceback") == logged.count("\nZeroDivisionError: poison"),
            f"a worker failed:\n{logged[-3000:]}",
        )

    async def raising_record(self):
        self.feeder.poisons += self.random.randint(1, 3)

    async def change_password(self):
        password = self.random.randbytes(8).hex()
        for side in self.random.sample(["broker", "file"], 2):
            if side == "broker":
                await set_password(self.brokers, plant.USER, password)
            else:
                (self.folder / "password").write_text(password)
            await asyncio.sleep(self.random.uniform(0, 3))

    async def rotated_secret(self):
        taken_up = "changed credentials are in use"
        before = self.logged(taken_up)
        await self.change_password()
        await eventually(lambda: self.logged(taken_up) >= before + len(self.workers), seconds=60)
        await self.progress()

    async def rolling_edit(self):
        """As Kubernetes does it: a new worker is up before an old one goes."""
        self.revision = self.newest_revision = self.newest_revision + 1
        for old in list(self.workers):
            await self.add_worker()
            await self.progress()
            await self.terminate(old)

    async def abandoned_edit(self):
        """A worker with an edited configuration runs some tasks and dies, and the old ones take them back."""
        if len(self.workers) == MOST_WORKERS:
            await self.leave()
        usual, self.newest_revision = self.revision, self.newest_revision + 1
        self.revision = self.newest_revision
        await self.add_worker()
        self.revision, new = usual, self.workers[-1]
        await eventually(lambda: not new.is_alive() or "goes on from" in new.log.read_text(), seconds=300)
        await self.progress()
        self.workers.pop().kill()
        new.wait()
        await self.progress()

    async def recreated_source(self):
        await self.drain()
        await self.recreate(f"{self.name}-in", 3, {}, "state skip")
        self.feeder.on_topic = 0
        self.feeder.start()
        for backend in self.backends():
            await positions.skip_lost_input(backend, to_end=False)
        await self.join()
        await self.progress()

    async def recreated_state(self):
        await self.drain()
        backend = self.random.choice(self.backends())
        await models.export_backup(backend, self.folder / "backup")
        await self.recreate(backend.names.state_topic, await backend.task_count(), NO_EXPIRY, "state import")
        self.feeder.start()
        await models.import_backup(backend, self.folder / "backup")
        await self.join()
        await self.progress()

    async def recreate(self, topic, partitions, settings, advice):
        """Under the running workers or between two runs. Either way each must stop, and name the fix."""
        if self.random.random() < 0.5:
            for worker in list(self.workers):
                await self.terminate(worker)
        await delete_topic(self.brokers, topic)
        await create_topic(self.brokers, topic, partitions, settings)
        for worker in self.workers or [self.start_worker()]:
            await asyncio.to_thread(worker.wait, 300)
            last = worker.log.read_text().splitlines()[-1]
            require(topic in last and advice in last, f"after {topic} was made again, a worker said: {last}")
        self.workers.clear()
        for backend in self.backends():
            async with open_admin(backend.kafka) as admin:
                while await admin.member_count(backend.names.group):
                    await asyncio.sleep(0.2)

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
            await (asyncio.sleep(2) if "--no-fencing" in self.options else self.progress())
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
        worker = Worker(self.folder / "files.log", folder, *options)
        await asyncio.to_thread(worker.wait)
        return worker.log.read_text().splitlines()[-1] if worker.exitcode else ""


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.campaign", description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--only", nargs="+", choices=WEIGHTS, help="run just these, in this order")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no fault after this long")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--no-fencing", action="store_true", help="give each worker its own transactional ids"
    )
    arguments = parser.parse_args()
    faults = (
        ["pause"] * arguments.faults
        if arguments.no_fencing
        else arguments.only or draw_faults(arguments.faults, arguments.seed)
    )
    folder, start = Path(tempfile.mkdtemp(prefix="streamcell-faults-")), time.monotonic()
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"The workers' logs are in {folder}.", flush=True)
    with three_brokers() as cluster:
        campaign = Campaign(
            cluster.brokers, "faults", folder, arguments.seed, cluster, not arguments.no_fencing
        )
        try:
            faults = asyncio.run(
                campaign.run(
                    faults,
                    lambda line: print(f"{time.monotonic() - start:5.0f} s  {line}", flush=True),
                    60 * arguments.minutes,
                )
            )
        except Violation as violation:
            sys.exit(f"FAILED: {violation}")
    shutil.rmtree(folder)
    print(
        f"Passed {len(faults)} faults in {time.monotonic() - start:.0f} s: {dict(Counter(faults).most_common())}"
    )
    feeder = campaign.feeder
    print(
        f"{len(feeder.samples):,} samples, {len(feeder.labels):,} late labels, {len(feeder.unusable):,} dead letters"
    )


if __name__ == "__main__":
    main()
