"""Channels that have always moved together, as under ratio control or from two transmitters on one line.

Labels then show the sum of their gains, and neither by itself. Once they part, the value's variance grows by that
row's leverage in least squares (Hoaglin and Welsch, 1978), taken here pair by pair so that a row costs little.
"""

import math

from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.records import Record, Records
from streamcell.stream.jit import inner

_TIED = 0.95  # the least share of a channel's variance that its partner explains
_FEWEST_LABELS = 12.0


@inner
def find(plane: Record, moments: Floats, channels: Records, columns: Records) -> None:
    """Give each channel its closest partner, if it has one. An input's own lags do not count."""
    plane.has_ties = 0.0
    for index in range(len(channels)):
        channel, best, own = channels[index], _TIED, moments[index, index]
        channel.tie = 0.0
        for other in range(len(channels) if plane.equations >= _FEWEST_LABELS and channel.per_spread else 0):
            product = moments[max(index, other), min(index, other)]
            explained = (product / own) * (product / moments[other, other])
            is_apart = columns[int(channel.column)].source != columns[int(channels[other].column)].source
            if explained > best and is_apart and channels[other].per_spread:
                best, plane.has_ties = explained, 1.0
                channel.partner, channel.ratio = other, product / moments[other, other]
                channel.tie = math.sqrt(own * max(1.0 - explained, 1e-12))


@inner
def parting(
    model: Record, channels: Records, columns: Records, filters: Records, point: Floats, faults: Floats,
    error: float,
) -> tuple[float, int]:  # fmt: skip
    """The variance that the pair adds which has parted most, and one of its channels."""
    added, culprit = 0.0, 0
    for index in range(len(channels)):
        channel, other = channels[index], int(channels[index].partner)
        own, partner = int(channel.column), int(channels[other].column)
        if not channel.tie or min(own, partner) < 0 or faults[own] > 0.0 or faults[partner] > 0.0:
            continue
        if columns[own].effect or columns[partner].effect:
            moved = point[other] - filters[other].smoothed[0]
            gap = point[index] - filters[index].smoothed[0] - channel.ratio * moved
            by_labels = (
                error * error / (min(model.plane.equations, model.tuning.plane_memory) * channel.tie**2)
            )
            # However exact the tie, one input does not explain much more than all the labels' variance.
            variance = gap * gap * min(by_labels, model.labels.variance * channel.per_spread**2)
            if variance > added:
                added, culprit = variance, index
    return added, culprit
