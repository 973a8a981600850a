"""A worker process of `run --workers N`: it runs the pipeline, and answers its supervisor."""

import asyncio
import logging
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import orjson

from streamcell.config import load_pipeline
from streamcell.monitoring.logs import failures_logged
from streamcell.monitoring.monitor import Monitor
from streamcell.process import Shutdown
from streamcell.service import run_watched, start_logging
from streamcell.stream.errors import StreamcellError

log = logging.getLogger("streamcell")


def work(shutdown: Shutdown) -> None:
    number, descriptor, config, overwrite = sys.argv[1:]
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)

    def tell(kind: str, content: object) -> None:
        try:
            channel.setblocking(True)
            channel.sendall(line_of([None, kind, content]))
        except OSError:
            log.warning("the supervisor has gone, and was not told: %s", content or kind)

    def watched(stop: asyncio.Event) -> AbstractAsyncContextManager[None]:
        monitor = Monitor(pipeline, stop)
        return monitor.running(_answering(channel.dup(), monitor, shutdown))

    with failures_logged(None):
        try:
            pipeline = load_pipeline(config)
            start_logging(pipeline, int(number))
            run_watched(pipeline, shutdown, overwrite == "overwrite", watched)
        except (StreamcellError, OSError) as error:
            tell("error", str(error))
            sys.exit(1)
    if not shutdown.is_requested:
        tell("finished", None)


@asynccontextmanager
async def _answering(channel: socket.socket, monitor: Monitor, shutdown: Shutdown) -> AsyncIterator[None]:
    reader, writer = await asyncio.open_connection(sock=channel)

    async def send_report(number: int | None) -> None:
        writer.write(line_of([number, "report", (await monitor.report()).to_plain()]))

    async def answer() -> None:
        try:
            with suppress(ConnectionError):
                await send_report(None)
                async for line in reader:
                    number, question, *arguments = orjson.loads(line)
                    if question == "report":
                        await send_report(number)
                    else:
                        writer.write(line_of([number, "view", await monitor.view(*arguments)]))
                    await writer.drain()
        except Exception:
            log.exception("the worker cannot answer its supervisor")
        shutdown.request()

    answering = asyncio.create_task(answer())
    try:
        yield
    finally:
        answering.cancel()
        with suppress(ConnectionError):
            await send_report(None)
            writer.close()
            await writer.wait_closed()


def line_of(message: list[Any]) -> bytes:
    return orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE)
