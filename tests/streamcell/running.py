"""The command in a process of its own, seen as an operator sees it: by its log, its port and its exit."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.kafka.clients import eventually

STREAMCELL = str(Path(sys.executable).with_name("streamcell"))
# A first start compiles the kernels.
START_SECONDS = 240


class Metrics:
    def __init__(self, text):
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]
        self.series = {(sample.name, *sorted(sample.labels.items())) for sample in self.samples}

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        found = [
            sample.value
            for sample in self.samples
            if sample.name.removeprefix("streamcell_") == name and labels.items() <= sample.labels.items()
        ]
        assert found, f"there is no series {name} {labels}"
        return sum(found)


class Endpoint:
    def __init__(self, address=None):
        self.address = address

    async def get(self, path, **options):
        async with aiohttp.request("GET", self.address + path, **options) as response:
            return response.status, await response.text()

    async def status(self, path):
        return (await self.get(path))[0]

    async def metrics(self):
        return Metrics((await self.get("/metrics"))[1])

    async def view(self, **keys):
        async with aiohttp.request("GET", self.address + "/view", params=keys) as response:
            return await response.json()

    async def reaches(self, name, value, seconds=60, **labels):
        async def holds():
            metrics = await self.metrics()
            return metrics(name, **labels) >= value and metrics

        return await eventually(holds, seconds)

    async def answers(self, path, status, seconds=60):
        async def holds():
            return await self.status(path) == status

        await eventually(holds, seconds)


class Command(Endpoint):
    """Ends with its `with` block, and takes its workers with it."""

    def __init__(self, *arguments, program=(STREAMCELL,), env=None, **options):
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*program, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            env=os.environ | (env or {}),
            start_new_session=True,
            **options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.log)
        self._output.close()

    @property
    def log(self):
        return Path(self._output.name).read_text()

    async def shares_four_tasks(self):
        """Two workers may join at once, or one after the other."""
        for worker in range(2):
            await self.says(rf"\[worker {worker}\].* runs task \d, \d of 4")
        await self.ready()

    async def says(self, pattern, seconds=START_SECONDS):
        def holds():
            has_ended = self.process.poll() is not None
            found = re.search(pattern, self.log)
            assert found or not has_ended, f"it ended without saying {pattern!r}"
            return found

        return await eventually(holds, seconds)

    async def listening(self):
        self.address = (await self.says(r"serving (http://\S+)"))[1]

    async def ready(self):
        await self.listening()

        async def holds():
            assert self.process.poll() is None, "it ended before it was ready"
            return await self.status("/readyz") == 200

        await eventually(holds, START_SECONDS)

    async def exit_status(self, seconds=START_SECONDS):
        await eventually(lambda: self.process.poll() is not None, seconds)
        return self.process.returncode

    async def stopped(self, number=signal.SIGTERM, seconds=15):
        self.process.send_signal(number)
        return await self.exit_status(seconds)


def samples(count, first=0, units=1):
    return [
        {"unit": f"u{n % units}", "a": n % 17 / 17, "b": n % 23 / 23, "y": n % 17 / 17 + (n % 23 / 23) ** 2}
        for n in range(first, first + count)
    ]


def kafka_config(folder, brokers, name, tables="", flow="", http=""):
    """One rbf step from the topic `<name>-in` to `<name>-out`."""
    path = folder / "pipeline.toml"
    path.write_text(
        f"""
        name = "{name}"
        {tables}
        [http]
        port = 0
        {http}
        [kafka]
        brokers = {brokers}
        session_seconds = 3
        [flows.main]
        source = {{ type = "kafka", topic = "{name}-in" }}
        {flow}
        [[flows.main.steps]]
        type = "rbf"
        inputs = ["a", "b"]
        target = "y"
        sink = {{ type = "kafka", topic = "{name}-out" }}
        """
    )
    return path


class Relay:
    """Stands before a broker and gives out its own port as the broker's, so that a test can cut the line."""

    def __init__(self, broker):
        self._port = int(broker.rpartition(":")[2])
        self._writers = set()
        self.is_cut = False

    def cut(self):
        self.is_cut = True
        for writer in self._writers:
            writer.close()

    @asynccontextmanager
    async def open(self):
        server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self._own_port = server.sockets[0].getsockname()[1]
        try:
            yield [f"127.0.0.1:{self._own_port}"]
        finally:
            server.close()
            self.cut()

    async def _connect(self, reader, writer):
        if self.is_cut:
            writer.close()
            return
        broker_reader, broker_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers |= {writer, broker_writer}
        await asyncio.gather(self._pass(reader, broker_writer), self._pass(broker_reader, writer))

    async def _pass(self, reader, writer):
        theirs, ours = (b"127.0.0.1" + port.to_bytes(4) for port in (self._port, self._own_port))
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while size := await reader.readexactly(4):
                writer.write(size + (await reader.readexactly(int.from_bytes(size))).replace(theirs, ours))
        writer.close()


def is_running(pid):
    """An orphan that has ended may stay a zombie where nothing reaps it."""
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
