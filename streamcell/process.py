"""What a long-running command settles before it imports anything heavy: its signals, memory and pools."""

import atexit
import ctypes
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import NoReturn, Self

from streamcell.stream.cpus import available_cpus

log = logging.getLogger("streamcell")

# Longer than the engine waits for its last checkpoint, and shorter than Docker waits before it kills.
DEADLINE_SECONDS = 9.5
_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_NO_SIGNAL = 0
_M_ARENA_MAX = -8
POOL_VARIABLES = [f"{library}_NUM_THREADS" for library in ("OPENBLAS", "MKL", "OMP", "NUMBA")]
# Frequent collections over numba's heap would slow the start, the stream and its slowest records.
_GC_THRESHOLDS = (50_000, 20, 100)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """By default every batch of records sets off the cycle collector, which finds nothing."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _GC_THRESHOLDS[0]:
        yield
        return
    gc.set_threshold(*_GC_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def tune_process() -> None:
    gc.set_threshold(*_GC_THRESHOLDS)
    # By default a background refit keeps the GIL for 5 ms each time that the event loop wants it back.
    sys.setswitchinterval(0.0003)
    # glibc gives each thread a heap of its own, and each heap stays as large as it has ever been.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)
    # These libraries size their pools by the host's cores, whatever a container's quota is.
    for variable in POOL_VARIABLES:
        os.environ.setdefault(variable, str(available_cpus()))


class Shutdown:
    """The first SIGTERM or SIGINT calls `stop`. A second, or the deadline, ends the process at once.

    A thread of its own takes the signals, for Python's handlers wait while the main thread is in a kernel.
    """

    def __init__(self) -> None:
        self.stop: Callable[[], object] | None = None
        """Called in another thread. While it is None there is nothing to save, and a signal just exits."""
        self.before_abort: Callable[[], object] = lambda: None
        self.is_requested = False

    def __enter__(self) -> Self:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._usual_descriptor = signal.set_wakeup_fd(self._writer.fileno())
        self._usual_handlers = {number: signal.signal(number, lambda *_: None) for number in _SIGNALS}
        threading.Thread(target=self._watch, name="signals", daemon=True).start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self.is_requested:
            # The interpreter's clean-up is slow, and LLVM does not survive it if a thread is still compiling.
            if error is None:
                _exit(0)
            atexit.register(_exit, 1)  # once the error is printed
            return
        for number, handler in self._usual_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._usual_descriptor)
        self._writer.close()

    def request(self) -> None:
        """Stop as at a first signal. It never counts as a second one. Any thread may call it."""
        with suppress(OSError):
            self._writer.send(bytes([_NO_SIGNAL]))

    def _watch(self) -> None:
        signals = 0
        with self._reader:
            while received := self._reader.recv(1):
                if received[0] not in (*_SIGNALS, _NO_SIGNAL):
                    continue
                signals += received[0] != _NO_SIGNAL
                if signals > 1:
                    self._abort("stopped by a second signal", 128 + received[0])
                if not self.is_requested:
                    self._begin()

    def _begin(self) -> None:
        self.is_requested = True
        if self.stop is None:
            _exit(0)
        deadline = threading.Timer(
            DEADLINE_SECONDS, self._abort, [f"could not stop within {DEADLINE_SECONDS} s", 1]
        )
        deadline.daemon = True
        deadline.start()
        with suppress(RuntimeError):  # the event loop has just ended by itself
            self.stop()

    def _abort(self, cause: str, status: int) -> NoReturn:
        self.before_abort()
        log.error("%s; the next run goes on from the last commit", cause)
        _exit(status)


def _exit(status: int) -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)
