"""`run --workers N`: a supervisor that serves HTTP, and N worker processes among which Kafka deals the tasks.

Each worker holds one end of a socket pair. The supervisor asks over it for reports and views, a line of JSON
each way. A worker stops when the asking end closes, so none outlives its supervisor.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import orjson

from streamcell.monitoring import views
from streamcell.monitoring.metrics import read_flows, read_process
from streamcell.monitoring.report import Report
from streamcell.monitoring.settings import Http
from streamcell.pipeline import Pipeline, uses_kafka
from streamcell.process import DEADLINE_SECONDS, POOL_VARIABLES, Shutdown
from streamcell.service import http_settings, stop_event
from streamcell.stream.cpus import available_cpus
from streamcell.stream.errors import InputError, StreamcellError
from streamcell.stream.threads import unless_stopped
from streamcell.supervised import line_of

log = logging.getLogger("streamcell")

MOST_DEATHS_BEFORE_READY = 3
_LONGEST_LINE = 256 * 2**20
_ANSWER_SECONDS = 2.0
# What a worker has counted since its last report is lost if it is killed.
_SECONDS_BETWEEN_REPORTS = 2.0
# Signals are taken from the first line on, before the slow imports.
_WORKER_PROGRAM = """\
from streamcell.process import Shutdown, tune_process
tune_process()
with Shutdown() as shutdown:
    from streamcell.supervised import work
    work(shutdown)
"""


def run_workers(pipeline: Pipeline, config: Path, count: int, shutdown: Shutdown, overwrite: bool) -> None:
    for flow in pipeline.flows:
        if not uses_kafka(flow):
            raise InputError(
                f"--workers {count} would run flow {flow.name} {count} times, for it has no Kafka source or "
                "sink to share it out; run it in a pipeline of its own, without --workers"
            )
    asyncio.run(Supervisor(pipeline, config, count, overwrite).run(shutdown))


class Supervisor:
    def __init__(self, pipeline: Pipeline, config: Path, count: int, overwrite: bool) -> None:
        self._pipeline = pipeline
        self._arguments = [str(config), "overwrite" if overwrite else "keep"]
        self._count = count
        self._stuck_seconds = (pipeline.http or Http()).stuck_seconds
        self._workers: dict[int, _Worker] = {}
        self._unstarted = read_flows(pipeline.flows)
        self._past = Report()
        """The counts of workers that have gone, so that no total falls."""
        self._unfinished = set(range(count))

    async def run(self, shutdown: Shutdown) -> None:
        self._stop = stop_event(shutdown)
        shutdown.before_abort = self._kill_all
        async with AsyncExitStack() as stack:
            if http := http_settings(self._pipeline):
                from streamcell.monitoring.server import listen, serving

                listener = stack.enter_context(listen(http))
                await stack.enter_async_context(serving(listener, http, self._pipeline.name, self))
            keepers = [asyncio.create_task(self._keep_running(number)) for number in range(self._count)]
            await unless_stopped(asyncio.wait(keepers, return_when=asyncio.FIRST_EXCEPTION), self._stop)
            self._stop.set()
            for outcome in await asyncio.gather(*keepers, return_exceptions=True):
                if outcome:
                    raise outcome

    async def report(self) -> Report:
        await asyncio.gather(*(worker.refresh() for worker in self._workers.values()))
        reports = [self._past, Report(read_process())]
        for number in sorted(self._unfinished):
            worker = self._workers.get(number)
            report = worker.last_report if worker else None
            if worker is None or report is None:
                unready = {series: 0.0 for series in self._unstarted if series[0] == "ready"}
                report = Report(unready, unready=["its process is starting"])
            elif (silence := time.monotonic() - worker.last_answer) > self._stuck_seconds:
                values = report.values | {("stuck",): 1.0, ("workers",): 0.0}
                report = Report(values, [f"it has not answered for {silence:.0f} s"], report.unready)
            stuck, waits = (
                [f"worker {number}: {why}" for why in each] for each in (report.stuck, report.unready)
            )
            reports.append(Report(report.values, stuck, waits))
        total = Report.combined(reports)
        total.values = self._unstarted | total.values
        if self._stop.is_set():
            total.unready = ["stopping"]
        return total

    async def view(self, parameters: Mapping[str, str]) -> dict[str, Any]:
        answers = await asyncio.gather(*(worker.ask("view", parameters) for worker in self._workers.values()))
        return views.combined(answers, parameters)

    async def _keep_running(self, number: int) -> None:
        deaths_before_ready = 0
        while not self._stop.is_set():
            worker = self._workers[number] = await _Worker.start(number, self._count, self._arguments)
            status = await worker.wait(self._stop)
            del self._workers[number]
            self._past = Report.combined([self._past, (worker.last_report or Report()).counts()])
            if worker.error:
                raise StreamcellError(worker.error)
            end = f"worker {number} " + (
                f"was killed by {signal.Signals(-status).name}"
                if status < 0
                else f"ended with status {status}"
            )
            if self._stop.is_set():
                # A stop signal can kill a worker only before it has begun.
                if status not in (0, -signal.SIGTERM, -signal.SIGINT):
                    raise StreamcellError(f"{end} while stopping; the next run goes on from the last commit")
                return
            if status == 0 and worker.has_finished:
                self._unfinished.remove(number)
                return
            deaths_before_ready = 0 if worker.was_ready else deaths_before_ready + 1
            if deaths_before_ready == MOST_DEATHS_BEFORE_READY:
                raise StreamcellError(
                    f"{end}, and has died {deaths_before_ready} times in a row before it was ready"
                )
            # The pause also lets a signal sent to all our processes at once reach this one.
            if await unless_stopped(asyncio.sleep(0.5 * 2**deaths_before_ready), self._stop):
                log.warning("%s; starting another", end)
                self._past = Report.combined([self._past, Report({("worker_restarts_total",): 1})])

    def _kill_all(self) -> None:
        for worker in list(self._workers.values()):
            with suppress(ProcessLookupError):
                os.kill(worker.process.pid, signal.SIGKILL)


class _Worker:
    """The supervisor's end of one worker process."""

    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.process = process
        self._reader, self._writer = reader, writer
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._asked = 0
        self._takes_questions = True
        self.last_report: Report | None = None
        self.last_answer = time.monotonic()
        self.was_ready = self.has_finished = False
        self.error: str | None = None

    @classmethod
    async def start(cls, number: int, count: int, arguments: list[str]) -> "_Worker":
        ours, theirs = socket.socketpair()
        share = str(max(1, available_cpus() // count))
        pools = {name: share for name in POOL_VARIABLES if os.environ.get(name) == str(available_cpus())}
        with theirs:
            process = await asyncio.create_subprocess_exec(
                # -P keeps a user's own stream.py in the working folder from being imported.
                *(sys.executable, "-P", "-c", _WORKER_PROGRAM, str(number), str(theirs.fileno()), *arguments),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | pools | {"STREAMCELL_CPUS": share},
            )
        log.info("worker %d is process %d", number, process.pid)
        return cls(process, *await asyncio.open_connection(sock=ours, limit=_LONGEST_LINE))

    async def wait(self, stop: asyncio.Event) -> int:
        """Until the process ends, as it is told to once `stop` is set. Returns its exit status."""
        reading = asyncio.create_task(self._read())
        while not (reading.done() or stop.is_set()):
            await unless_stopped(asyncio.wait([reading], timeout=_SECONDS_BETWEEN_REPORTS), stop)
            await unless_stopped(self.refresh(), stop)
        self._takes_questions = False
        with suppress(OSError):
            self._writer.write_eof()
        _, late = await asyncio.wait([reading], timeout=DEADLINE_SECONDS + 1)
        if late:
            self.process.kill()
        await reading
        self._writer.close()
        return await self.process.wait()

    async def refresh(self) -> None:
        await self.ask("report")

    async def ask(self, question: str, *arguments: object) -> Any:
        """None if there is no prompt answer."""
        # A worker that has not read its last questions is frozen, and more would only pile up.
        if not (self._takes_questions and self.last_report) or self._writer.transport.get_write_buffer_size():
            return None
        number = self._asked = self._asked + 1
        answer = self._questions[number] = asyncio.get_running_loop().create_future()
        self._writer.write(line_of([number, question, *arguments]))
        try:
            await asyncio.wait([answer], timeout=_ANSWER_SECONDS)
            return answer.result() if answer.done() else None
        finally:
            del self._questions[number]

    async def _read(self) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                number, kind, content = orjson.loads(await self._reader.readuntil())
                self.last_answer = time.monotonic()
                if kind == "report":
                    self.last_report = Report.from_plain(content)
                    self.was_ready |= not self.last_report.unready
                elif kind == "error":
                    self.error = content
                elif kind == "finished":
                    self.has_finished = True
                if number in self._questions:
                    self._questions[number].set_result(content)
        self._takes_questions = False
        for answer in self._questions.values():
            if not answer.done():
                answer.set_result(None)
