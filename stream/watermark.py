"""A watermark: an event time that one bad clock cannot advance.

It follows the earliest of the last three records' times. A leap further than a given length is believed only
once a run of records agrees with it, and it may be a leap back, so a false start is put right too.
"""

import math

_WITNESSES_OF_LEAP = 32


class Watermark:
    __slots__ = ("before_last", "doubts", "last", "leap", "now")

    def __init__(self, leap: float) -> None:
        self.leap = leap
        self.now = self.last = self.before_last = -math.inf
        self.doubts = 0

    def advance(self, time: float) -> float:
        """Take a record's time, and return the watermark."""
        last, before_last, now = self.last, self.before_last, self.now
        self.before_last, self.last = last, time
        # Twice as fast as min().
        agreed = time if time < last else last
        if before_last < agreed:
            agreed = before_last
        if now <= agreed <= now + self.leap or now == -math.inf:
            self.now, self.doubts = agreed, 0
        elif agreed < now and now - max(time, last, before_last) <= self.leap:
            self.doubts = 0
        elif self.doubts < _WITNESSES_OF_LEAP:
            self.doubts += 1
        else:
            self.now, self.doubts = agreed, 0
        return self.now

    def state(self) -> list[float]:
        return [self.now, self.last, self.before_last, self.doubts]

    def restore(self, state: list[float]) -> None:
        self.now, self.last, self.before_last, doubts = state
        self.doubts = int(doubts)
