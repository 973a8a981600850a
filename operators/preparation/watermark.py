"""An event time that one bad clock cannot advance.

It follows the earliest of the last three records' times. A leap further than a given length is believed only
once a run of records agrees with it, and it may be a leap back, so a false start is fixed too.
"""

import math

import numpy as np

from streamcell.operators.jit import kernel
from streamcell.operators.learning.learner import Floats

# ELAPSED adds up the steps forward, so it never falls. FAULTS counts times that went back by over a leap.
NOW, ELAPSED, FAULTS, _LAST, _BEFORE_LAST, _DOUBTED = range(6)
CLOCK_WIDTH = 6
_WITNESSES = 3
_WITNESSES_OF_LEAP = 32


def new_clock() -> Floats:
    clock = np.zeros(CLOCK_WIDTH)
    clock[[NOW, _LAST, _BEFORE_LAST]] = -math.inf
    return clock


@kernel()
def tick(clock: Floats, time: float, leap: float) -> int:
    """Take a record's time. Returns how many of the latest records the clock has now caught up with."""
    if math.isnan(time):
        return 0
    if clock[_LAST] - time > leap:
        clock[FAULTS] += 1
    agreed, latest = (
        min(time, clock[_LAST], clock[_BEFORE_LAST]),
        max(time, clock[_LAST], clock[_BEFORE_LAST]),
    )
    clock[_BEFORE_LAST], clock[_LAST] = clock[_LAST], time
    if clock[NOW] == -math.inf:
        clock[NOW] = agreed
        return _WITNESSES
    step = agreed - clock[NOW]
    is_leap = step > leap or clock[NOW] - latest > leap
    if is_leap and clock[_DOUBTED] < _WITNESSES_OF_LEAP:
        clock[_DOUBTED] += 1
        return 0
    clock[_DOUBTED] = 0
    if is_leap or step > 0:
        clock[NOW] = agreed
        clock[ELAPSED] += max(step, 0.0)
    return _WITNESSES + _WITNESSES_OF_LEAP if is_leap else _WITNESSES


@kernel()
def readings(clock: Floats, times: Floats, leap: float) -> Floats:
    """The clock's time after each of `times`."""
    now = np.empty(len(times))
    for row in range(len(times)):
        tick(clock, times[row], leap)
        now[row] = clock[NOW]
    return now
