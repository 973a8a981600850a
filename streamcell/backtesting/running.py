"""Runs a backtest's flow on the engine."""

import asyncio
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from streamcell.process import collecting_rarely
from streamcell.stream.flow import Flow
from streamcell.stream.state import KeyedState
from streamcell.stream.worker import run_alone

_MOST_WARNINGS = 1000


def run(flow: Flow) -> tuple[dict[str, KeyedState], list[str]]:
    """Returns each step's state, and the warnings that a live flow would have logged."""
    with _warnings() as records, collecting_rarely():
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            has_loop = False
        else:
            has_loop = True
        if has_loop:  # as in a notebook
            with ThreadPoolExecutor(1) as thread:
                states = thread.submit(asyncio.run, run_alone(flow)).result()
        else:
            states = asyncio.run(run_alone(flow))
        return states, [record.getMessage() for record in records]


@contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    log, handler = logging.getLogger("streamcell"), BufferingHandler(_MOST_WARNINGS + 1)
    handler.setLevel(logging.WARNING)
    handler.addFilter(lambda _: len(handler.buffer) < _MOST_WARNINGS)
    log.addHandler(handler)
    propagates, log.propagate = log.propagate, False
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)
        log.propagate = propagates
