"""The campaign's workers. They are forked from a process that has loaded the kernels, which is most of a start."""

import multiprocessing
import os
import sys

from tests.faults import plant

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.faults.preloaded"])


class Worker(_FORKS.Process):
    """Runs `plant.main` with these arguments at once, and writes to `log`."""

    def __init__(self, log, *arguments):
        super().__init__()
        self.log, self.arguments = log, list(map(str, arguments))
        log.write_text("")
        self.start()

    def run(self):
        with self.log.open("a") as output:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(output.fileno(), stream.fileno())
        plant.main(self.arguments)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, seconds=None):
        self.join(seconds)
        if self.is_alive():
            raise TimeoutError(f"the worker with the log {self.log} has not ended")
