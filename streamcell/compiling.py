"""A first start says that it compiles. numba uses one core, so another process compiles the layers' loop."""

import logging
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from numba.core.event import Event, Listener, install_listener

from streamcell.operators.learning.warm_up import compile_surface
from streamcell.operators.soft_sensor.layered import LayeredStep
from streamcell.operators.soft_sensor.step import SampleStep
from streamcell.stream.cpus import available_cpus
from streamcell.stream.flow import Flow

log = logging.getLogger("streamcell")

# Its input closes if we end first.
_HELPER_PROGRAM = """\
import os, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
from streamcell.process import tune_process
tune_process()
from streamcell.operators.learning.warm_up import compile_loop
compile_loop()
os._exit(0)
"""


@contextmanager
def announcing_compilation(say: Callable[[str], None] = log.info) -> Iterator[None]:
    message = "compiling the models' kernels; they are cached, so the next start is quick"
    with install_listener("numba:compile", _AtFirstMiss(lambda _: say(message))):
        yield


def compile_side_by_side(flows: Iterable[Flow]) -> None:
    """With a warm cache it starts nothing. Whatever it leaves undone, the engine's own warm-up does."""
    operators = [step.operator for flow in flows for step in flow.steps]
    kinds = [each.layered_kind if isinstance(each, LayeredStep) else None for each in operators]
    if not (any(kinds) and available_cpus() > 1):
        return
    command = [sys.executable, "-P", "-c", _HELPER_PROGRAM]
    helpers = []

    def start_helper(dispatcher: Any) -> None:
        if dispatcher.stats.cache_path:
            helpers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL))

    with install_listener("numba:compile", _AtFirstMiss(start_helper)):
        for operator, kind in zip(operators, kinds, strict=True):
            if kind and isinstance(operator, SampleStep):
                SampleStep.warm_up(operator)  # its own kernels, and not its model's
            else:
                operator.warm_up()
    for kind in filter(None, kinds) if helpers else ():
        compile_surface(kind)
    for helper in helpers:
        with helper:
            helper.wait()


class _AtFirstMiss(Listener):
    """Calls `action` with the first kernel that is not in the cache."""

    def __init__(self, action: Callable[[Any], None]) -> None:
        self._action: Callable[[Any], None] | None = action

    def on_start(self, event: Event) -> None:
        action, self._action = self._action, None
        if action:
            action(event.data["dispatcher"])

    def on_end(self, event: Event) -> None:
        pass
