"""Watches this process's flows from a thread of its own, so that a wedged engine can still be seen to be."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from typing import Any

from streamcell.monitoring.metrics import read_flows, read_process, step_seconds
from streamcell.monitoring.query import Query
from streamcell.monitoring.report import Report
from streamcell.monitoring.settings import Http
from streamcell.monitoring.views import FlowView
from streamcell.pipeline import Pipeline

_BEAT_SECONDS = 1.0


class Monitor:
    """Made in the engine's event loop. `report` and `view` are for the monitor's own."""

    def __init__(self, pipeline: Pipeline, stop: asyncio.Event) -> None:
        self._flows = pipeline.flows
        self._http = pipeline.http or Http()
        self._stop = stop
        self._engine = asyncio.get_running_loop()
        self._views = {flow.name: FlowView(flow, self._engine) for flow in self._flows}
        self._beat_due = time.monotonic()

    async def report(self) -> Report:
        report = Report(read_flows(self._flows) | read_process())
        delay = max(0.0, time.monotonic() - self._beat_due)
        for flow in self._flows:
            if (seconds := step_seconds(flow)) > self._http.stuck_seconds:
                report.stuck.append(f"a step of flow {flow.name} has held one batch for {seconds:.0f} s")
            if not flow.meter.is_ready:
                doing = "is starting" if flow.meter.is_connected else "cannot reach Kafka"
                if fault := flow.meter.fault:
                    doing = f"{'waits' if flow.meter.is_connected else doing}: {fault}"
                report.unready.append(f"flow {flow.name} {doing}")
        if delay > self._http.stuck_seconds:
            report.stuck.append(f"the event loop has been blocked for {delay:.0f} s")
        if self._stop.is_set():
            report.unready = ["stopping"]
        report.values |= {
            ("workers",): 1,
            ("stuck",): len(report.stuck) > 0,
            ("event_loop_delay_seconds",): delay,
        }
        return report

    async def view(self, parameters: Mapping[str, str]) -> dict[str, Any]:
        query = Query.of(parameters)
        flows = await asyncio.gather(*(view.content(query) for view in self._views.values()))
        return {"flows": dict(zip(self._views, flows, strict=True)), "unanswered": 0}

    @asynccontextmanager
    async def running(self, service: AbstractAsyncContextManager[None]) -> AsyncIterator[None]:
        """Keep `service` open in the monitor's thread."""
        opened, finish, closed = Future[None](), Future[None](), Future[None]()

        async def keep_open() -> None:
            try:
                async with service:
                    opened.set_result(None)
                    await asyncio.wrap_future(finish)
            except Exception as error:
                (closed if opened.done() else opened).set_exception(error)
            else:
                closed.set_result(None)

        threading.Thread(target=lambda: asyncio.run(keep_open()), name="monitor", daemon=True).start()
        await asyncio.wrap_future(opened)
        beating = asyncio.create_task(self._beat())
        try:
            with ExitStack() as stack:
                for view in () if self._http.withholds_page else self._views.values():
                    stack.enter_context(view.watching())
                yield
        finally:
            beating.cancel()
            finish.set_result(None)
            await asyncio.wrap_future(closed)

    async def _beat(self) -> None:
        while True:
            self._beat_due = time.monotonic() + _BEAT_SECONDS
            await asyncio.sleep(_BEAT_SECONDS)
