"""A pipeline as a process: its log, its signals, and its HTTP port."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from streamcell.compiling import announcing_compilation, compile_side_by_side
from streamcell.monitoring.logs import configure_logging
from streamcell.monitoring.monitor import Monitor
from streamcell.monitoring.settings import PORT_MEND, Http, Logging
from streamcell.pipeline import Pipeline
from streamcell.process import Shutdown
from streamcell.stream.cpus import available_cpus
from streamcell.stream.threads import abandonable, unless_stopped

log = logging.getLogger("streamcell")


def start_logging(pipeline: Pipeline, worker: int | None = None) -> None:
    token = pipeline.http and pipeline.http.token
    texts = [token.get_secret_value().strip()] if token else []
    texts += pipeline.kafka.secrets() if pipeline.kafka else []
    configure_logging(pipeline.logging or Logging(), texts, worker)


def http_settings(pipeline: Pipeline) -> Http | None:
    return pipeline.http or (None if pipeline.is_finite else Http())


@asynccontextmanager
async def monitored(
    pipeline: Pipeline, stop: asyncio.Event | None = None, *, fix: str = PORT_MEND
) -> AsyncIterator[str]:
    """Serve the pipeline's metrics, probes and live page, as its `http` says. Yields their address."""
    from streamcell.monitoring.server import address_of, listen, serving

    http = pipeline.http or Http()
    monitor = Monitor(pipeline, stop or asyncio.Event())
    with listen(http, fix) as listener:
        address = address_of(listener)
        async with monitor.running(serving(listener, http, pipeline.name, monitor)):
            yield address


def run_alone(pipeline: Pipeline, shutdown: Shutdown, overwrite: bool) -> None:
    def watched(stop: asyncio.Event) -> AbstractAsyncContextManager[object]:
        return monitored(pipeline, stop) if http_settings(pipeline) else nullcontext()

    run_watched(pipeline, shutdown, overwrite, watched)


def run_watched(
    pipeline: Pipeline,
    shutdown: Shutdown,
    overwrite: bool,
    watched: Callable[[asyncio.Event], AbstractAsyncContextManager[object]],
) -> None:
    """Run inside the context that `watched` makes from the stop event, until the end or a signal."""

    async def run() -> None:
        # Python's own size counts the host's cores. Each flow may also have a thread waiting on a file.
        threads = available_cpus() + len(pipeline.flows) + 2
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads))
        stop = stop_event(shutdown)
        async with watched(stop):
            announcing = asyncio.create_task(_announce_changes(pipeline))
            try:
                if await unless_stopped(abandonable(lambda: compile_side_by_side(pipeline.flows)), stop):
                    await pipeline.run(stop, overwrite=overwrite)
            finally:
                announcing.cancel()

    with announcing_compilation():
        asyncio.run(run())
    for flow in pipeline.flows:
        counts = (flow.meter.records_in, flow.meter.records_out, flow.meter.dead_letters)
        log.info("flow %s has stopped: %d records in, %d out, %d dead letters", flow.name, *counts)


def stop_event(shutdown: Shutdown) -> asyncio.Event:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    shutdown.stop = lambda: loop.call_soon_threadsafe(stop.set)
    return stop


async def _announce_changes(pipeline: Pipeline) -> None:
    while not all(flow.meter.is_ready for flow in pipeline.flows):
        await asyncio.sleep(0.1)
    log.info("pipeline %s is ready", pipeline.name)
    # An idle flow meets no error in an outage, and would leave no trace of it in the log.
    cut_off: set[str] = set()
    while True:
        await asyncio.sleep(1)
        before, cut_off = cut_off, {flow.name for flow in pipeline.flows if not flow.meter.is_connected}
        for name in cut_off - before:
            log.warning("flow %s cannot reach Kafka, and keeps trying", name)
        for name in before - cut_off:
            log.info("flow %s has reached Kafka again", name)
