"""Shortens a first start: numba compiles on one core, so another process fills the cache with the RBF kernels."""

import logging
import subprocess
import sys
from collections.abc import Iterable, Sequence

from numba.core.event import Event, Listener, install_listener

from operators.samples.rbf import RBFStep
from stream.cpus import available_cpus
from stream.flow import Flow

log = logging.getLogger("streamcell")

# Its input closes if we end first.
_HELPER_PROGRAM = """\
import os, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
from streamcell.process import tune_process
tune_process()
from streamcell import LocalRBF
for solver in sys.argv[1:]:
    LocalRBF(solver=solver).warm_up()
os._exit(0)
"""


def compile_side_by_side(flows: Iterable[Flow]) -> None:
    """With a warm cache it starts nothing. Whatever it leaves undone, the engine's own warm-up does."""
    operators = [step.operator for flow in flows for step in flow.steps]
    solvers = {each.template.get_params()["solver"] for each in operators if isinstance(each, RBFStep)}
    others = [each for each in operators if not isinstance(each, RBFStep)]
    if not (solvers and others and available_cpus() > 1):
        return
    helper = _Helper(sorted(solvers))
    with install_listener("numba:compile", helper):
        for operator in others:
            operator.warm_up()
    if helper.process:
        with helper.process:
            helper.process.wait()


class _Helper(Listener):
    """Starts at the first kernel that is not in the cache, if there is a cache."""

    def __init__(self, solvers: Sequence[str]) -> None:
        self._command = [sys.executable, "-P", "-c", _HELPER_PROGRAM, *solvers]
        self.process: subprocess.Popen[bytes] | None = None
        self._has_begun = False

    def on_start(self, event: Event) -> None:
        if not self._has_begun:
            self._has_begun = True
            log.info("compiling the models' kernels; they are cached, so the next start is quick")
            if event.data["dispatcher"].stats.cache_path:
                self.process = subprocess.Popen(
                    self._command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
                )

    def on_end(self, event: Event) -> None:
        pass
