"""What the frames of one camera share: a clock, a size, and their order while threads work on several at once."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

PERIOD = 1 / 25
"""The seconds between frames that have no usable times."""
_SAME_SHAPE, _STRETCHED = 1.03, 1.4  # ratios of two aspect ratios
_SETTLED = 10  # frames


@dataclass
class FrameClock:
    seconds: float | None = None

    def advance(self, seconds: float | None) -> float:
        """The time since the last frame."""
        last, self.seconds = self.seconds, seconds
        return (
            seconds - last
            if seconds is not None and last is not None and 0 < seconds - last < math.inf
            else PERIOD
        )


@dataclass
class ReferenceSize:
    """The size of picture in which places are given: the first one, unless a setting names another.

    A picture of another size shows the same scene at another resolution if it has the same shape. So does one that is
    a little stretched, once several of one size have shown that they come from a camera. Any other starts anew.
    """

    width: int = 0
    height: int = 0
    frames: int = 0

    def scales(self, width: int, height: int, fixed: tuple[int, int] | None) -> tuple[float, float]:
        """A picture's pixels to one of the reference, across and down."""
        if fixed:
            return width / fixed[0], height / fixed[1]
        stretch = width * self.height / (height * self.width) if self.frames else math.inf
        if max(stretch, 1 / stretch) > (_STRETCHED if self.frames >= _SETTLED else _SAME_SHAPE):
            return 1.0, 1.0
        return width / self.width, height / self.height

    def note(self, width: int, height: int) -> None:
        """A picture was used."""
        if (width, height) == (self.width, self.height):
            self.frames = min(self.frames + 1, _SETTLED)
        elif self.scales(width, height, None) == (1, 1):
            self.width, self.height, self.frames = width, height, 1


class Turn:
    """One frame's place in line. Its nth `with turn():` waits until the frame before has left its nth, or ended."""

    def __init__(self, before: "Turn | None" = None) -> None:
        self._before = before
        self._changed: threading.Condition = before._changed if before else threading.Condition()
        self._passed: float = 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        self._wait(self._passed)
        try:
            yield
        finally:
            self._reach(self._passed + 1)

    def end(self, sections: int) -> None:
        """Pass through what is left of so many `sections`, as a frame that failed must."""
        self._wait(sections - 1)
        self._reach(sections)
        self._before = None

    def _wait(self, section: float) -> None:
        if (before := self._before) and before._passed <= section:
            with self._changed:
                self._changed.wait_for(lambda: before._passed > section)

    def _reach(self, passed: float) -> None:
        with self._changed:
            self._passed = passed
            self._changed.notify_all()


def time_of(frame: object, seconds: float | None) -> float | None:
    """The given one, or else a decoded frame's own."""
    return getattr(frame, "time", None) if seconds is None else seconds
