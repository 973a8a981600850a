"""Dead times and lags count rows, so they hold only while rows come as often as when they were learned.

A unit smooths the time between its rows. The model keeps that period's usual value and its usual scatter. Rows at
another pace are suspect, until that pace has lasted and the dynamics are restated in it.
"""

import math

from streamcell.operators.learning.records import Record, record_type
from streamcell.stream.jit import inlined

# One unit's smoothed `period`, of `count` intervals. It has been unusual for `off_rows`, with the mean `off_period`.
PACE = record_type("count", "period", "off_rows", "off_period")
# The model's, as logarithms, over `count` labels.
SCAN = record_type("count", "mean", "variance")

_SMOOTHED_ROWS = 16
# A period this many times another is that of a backlog stamped as it was sent, and says nothing of the plant.
_UNRELATED = math.log(100)


@inlined
def note_interval(pace: Record, interval: float) -> None:
    pace.count += 1.0
    pace.period += (max(interval, 0.0) - pace.period) / min(pace.count, _SMOOTHED_ROWS)


@inlined
def _change(pace: Record, scan: Record) -> float:
    return math.log(pace.period + 1e-9) - float(scan.mean)


@inlined
def is_off(pace: Record, scan: Record, tuning: Record) -> bool:
    if pace.count < _SMOOTHED_ROWS or scan.count < tuning.warm_labels:
        return False
    # Dense labels see the same few intervals many times, which hides their scatter at first.
    scatter = (4.0 + 200.0 / scan.count) * math.sqrt(scan.variance)
    return bool(max(tuning.pace_change, scatter) < abs(_change(pace, scan)) < _UNRELATED)


@inlined
def count_row(pace: Record, is_unusual: bool) -> None:
    pace.off_rows = (pace.off_rows + 1.0) * is_unusual
    # The first rows of a new pace still carry the old one.
    pace.off_period += (pace.period - pace.off_period) / max(pace.off_rows - 6 * _SMOOTHED_ROWS, 1.0)


@inlined
def learn(pace: Record, scan: Record) -> None:
    if pace.count >= _SMOOTHED_ROWS and not pace.off_rows:
        step = _change(pace, scan)
        scan.count = scan.count * (abs(step) < _UNRELATED) + 1.0
        rate = 1.0 / min(scan.count, 2000.0)
        scan.mean += rate * step
        scan.variance = (1.0 - rate) * (scan.variance + rate * step * step)
