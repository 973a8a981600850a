"""Lets one thread end the FFmpeg call in which another waits.

PyAV has deadlines but no way to interrupt. While a call waits, PyAV checks its deadline ten times a second
against `time.monotonic` of its own module, so that module gets a clock that can leap ahead for one thread.
"""

import threading
import time
from collections.abc import Callable

import av.container.core


class _Clock(threading.local):
    is_cancelled: Callable[[], bool] | None = None
    _ahead = 0.0

    def monotonic(self) -> float:
        if self.is_cancelled and self.is_cancelled():
            self._ahead += 1e6
        return time.monotonic() + self._ahead


_clock = _Clock()
setattr(av.container.core, "time", _clock)  # noqa: B010


def expire_when(is_cancelled: Callable[[], bool]) -> None:
    """From now on, each of this thread's FFmpeg deadlines passes as soon as `is_cancelled()`."""
    _clock.is_cancelled = is_cancelled
