"""The second layer: each input reaches the surface through a dead time and a first-order lag.

One such path is a channel. Its filter has unit gain, so the surface is the plant's steady state, its slope is
the gain, and a forecast is the filters run on. `identification` finds the channels.
"""

import math
from typing import NamedTuple

import numpy as np

from streamcell.operators.learning.checks import Ring, past
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.records import Record, Records, record_type
from streamcell.stream.jit import inlined, inner, lean

SPEEDS = 6  # of the offset's smoothers
PLANES = 3
DRIFTING_PLANES = 2

# What all units share about a channel: its path, its values in the labelled rows, and its part in each plane.
# A `column` of -1 is an input that was removed, and stays at its `centre`. Beyond its proven bounds, which are
# infinite at most times, labels have been learned but not yet predicted.
CHANNEL = record_type(
    "column", "dead_time", "time_constant", "rate", "earliest", "latest",
    "centre", "variance", "per_spread", "low", "high", "proven_low", "proven_high", "origin",
    "is_stated", "least_gain", "greatest_gain", "stated_slope", "is_against",
    slopes=PLANES, slope_errors=PLANES, priors=PLANES, drifting_slopes=DRIFTING_PLANES,
)  # fmt: skip

# One unit's state of a channel. `held` is its last input outside a hole, and `hole` the share of `value` that
# comes from holes. `smoothed` is its values in the labelled rows, and `saved` a copy of those.
FILTER = record_type("value", "held", "hole", "served", smoothed=SPEEDS, saved=SPEEDS)


class Path(NamedTuple):
    """In rows. A time constant of 0 is no lag."""

    column: int
    dead_time: int = 0
    time_constant: float = 0.0

    @property
    def is_plain(self) -> bool:
        return not (self.dead_time or self.time_constant)


def rate_of(time_constants: Floats) -> Floats:
    return -np.expm1(-1 / np.maximum(time_constants, 1e-3))


def new_channels(paths: list[Path]) -> Records:
    channels = np.zeros(len(paths), CHANNEL)
    channels["column"], channels["dead_time"], channels["time_constant"] = np.array(paths, float).T
    channels["rate"] = rate_of(channels["time_constant"])
    channels["earliest"] = channels["latest"] = channels["dead_time"]
    channels["low"], channels["high"], channels["priors"] = np.inf, -np.inf, 1 / len(paths)
    channels["proven_low"], channels["proven_high"] = -np.inf, np.inf
    return channels


def paths_of(channels: Records) -> list[Path]:
    fields = (channels[name].tolist() for name in ("column", "dead_time", "time_constant"))
    return [Path(int(column), int(dead), lag) for column, dead, lag in zip(*fields, strict=True)]


def new_filters(count: int) -> Records:
    filters = np.zeros(count, FILTER)
    filters["value"] = filters["held"] = np.nan
    return filters


@inlined
def roll(
    channel: Record, state: Record, ring: Ring, row: float, since_gap: float, now: float, horizon: float
) -> tuple[float, float, float]:
    """A filter's value, held input and hole after row `row`, and `horizon` more in which the input stays `now`."""
    value, held, hole = state.value, state.held, state.hole
    if math.isnan(value) or (since_gap == 0.0 and channel.rate < 1.0):
        value, hole = now, 1.0
    if math.isnan(held) or since_gap == 0.0:
        held = now
    queued = min(channel.dead_time, horizon + 1.0)
    for step in range(int(queued)):
        back = channel.dead_time - step
        earlier = past(ring, row, row - back, int(channel.column)) if back <= since_gap else math.nan
        is_hole = math.isnan(earlier)
        held = held if is_hole else earlier
        value = held + (1.0 - channel.rate) * (value - held)
        hole += channel.rate * (is_hole - hole)
    if horizon + 1.0 > queued:
        kept = 1.0 - channel.rate if horizon == queued else (1.0 - channel.rate) ** (horizon + 1.0 - queued)
        value, held, hole = (now + kept * (value - now) if kept else now), now, hole * kept
    return value, held, hole if hole > 1e-9 else 0.0


@inner
def refilter(channel: Record, ring: Ring, rows: float, row: float) -> tuple[float, float, float]:
    """What `roll` gave for an earlier row, from the history alone."""
    value, held, hole = math.nan, math.nan, 1.0
    since_gap = past(ring, rows, row, ring.shape[1] - 1)
    last = row - channel.dead_time
    for earlier in range(int(last - 7.0 * channel.time_constant), int(last) + 1):
        entry = past(ring, rows, earlier, int(channel.column)) if row - earlier <= since_gap else math.nan
        if not math.isnan(entry):
            held, value = entry, entry if math.isnan(value) else value
        value = held + (1.0 - channel.rate) * (value - held)
        hole += channel.rate * (math.isnan(entry) - hole)
    return value, held, hole


@lean
def point_at(channels: Records, ring: Ring, rows: float, row: float, point: Floats) -> float:
    """Write the channels' values in an earlier row. Returns the largest share of any that comes from holes."""
    worst = 0.0
    for index in range(len(channels)):
        point[index] = channels[index].centre
        if channels[index].column >= 0:
            value, _, hole = refilter(channels[index], ring, rows, row)
            point[index] = point[index] if math.isnan(value) else value
            worst = max(worst, hole)
    return worst


@lean
def restart_filters(channels: Records, filters: Records, ring: Ring, rows: float) -> None:
    for index in range(len(channels)):
        if channels[index].column >= 0:
            state = filters[index]
            state.value, state.held, state.hole = refilter(channels[index], ring, rows, rows - 1.0)
            state.served = channels[index].centre if math.isnan(state.value) else state.value
