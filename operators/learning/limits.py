"""The last layer: the bounds of a value, how far it lies from the data, and its deviation."""

import math

from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.records import Record, Records, record_type
from streamcell.stream.jit import inlined, inner, lean

# `mean` and `variance` are those of the labels less their unit's jump, which lie from `net_low` to `net_high`.
# `at_lowest` and `at_highest` count the labels that equal those extremes. `floor` and `ceiling` are the user's.
# `to_prove` more must be predicted beyond the channels' proven bounds. `repeats` counts the labels
# between the extremes that equal the `last` but one, as rounded ones do.
LABELS = record_type(
    "count", "mean", "variance", "lowest", "highest", "at_lowest", "at_highest", "net_low", "net_high",
    "floor", "ceiling", "to_prove", "repeats", last=2,
)  # fmt: skip

# `scale` is the mean absolute error where the surface is as sure as usual, and `stretch` the logarithm of a factor.
# `persistence` is how many labels say as much as one independent label would. `served_novelty` is the surface's
# mean variance where rows are served, over that where their labels are learned, by when it may know more.
CALIBRATION = record_type(
    "scale", "stretch", "usual_variance", "last_error", "error_variance", "lag1_autocovariance", "persistence",
    "served_novelty",
)  # fmt: skip

_PILE = 3  # labels at one extreme that show a bound of the plant
_ROUNDED_PILE = 0.3  # and so many more for each repeat, since rounding makes piles too
_FARTHEST = 1e6  # standard deviations


@inlined
def widen(labels: Record, channels: Records, point: Floats, label: float, jump: float, memory: float) -> None:
    """Take a learned label and its point into the ranges and the moments."""
    labels.count += 1.0
    rate, step = 1.0 / min(labels.count, memory), label - jump - labels.mean
    labels.mean += rate * step
    labels.variance = (1.0 - rate) * (labels.variance + rate * step * step)
    if label <= labels.lowest:
        labels.lowest, labels.at_lowest = label, labels.at_lowest + 1.0 if label == labels.lowest else 1.0
    if label >= labels.highest:
        labels.highest, labels.at_highest = label, labels.at_highest + 1.0 if label == labels.highest else 1.0
    labels.repeats += label == labels.last[1] and labels.lowest < label < labels.highest
    labels.last[0], labels.last[1] = label, labels.last[0]
    labels.net_low, labels.net_high = min(labels.net_low, label - jump), max(labels.net_high, label - jump)
    for index in range(len(channels)):
        channel, value = channels[index], point[index]
        step = value - channel.centre
        channel.origin = value if labels.count == 1.0 else channel.origin
        channel.centre += rate * step
        channel.variance = (1.0 - rate) * (channel.variance + rate * step * step)
        channel.low, channel.high = min(channel.low, value), max(channel.high, value)
        # An input that seldom moves must not outshout the rest.
        spread = max(math.sqrt(channel.variance), 0.1 * (channel.high - channel.low))
        channel.per_spread = 1.0 / spread if spread > 1e-12 * abs(value) + 1e-150 else 0.0


@lean
def widen_all(labels: Record, channels: Records, points: Floats, values: Floats) -> None:
    for row in range(len(values)):
        widen(labels, channels, points[row], values[row], 0.0, math.inf)


@inlined
def overshoot(channel: Record, value: float) -> float:
    """How far a value lies beyond those learned, in their range."""
    beyond = max(channel.low - value, value - channel.high) - 1e-9 * abs(value)
    return float(min(beyond / (channel.high - channel.low), _FARTHEST)) if beyond > 0.0 else 0.0


@inlined
def is_beyond(labels: Record, ranges: float, tuning: Record) -> bool:
    """Whether such an overshoot is extrapolation. Few labels have not yet shown an input's whole range."""
    return bool(ranges > tuning.input_margin + 5.0 / labels.count)


@inner
def unproven_channel(labels: Record, channels: Records, point: Floats) -> int:
    """One in which the point lies where the model has not yet shown that it can predict, or -1."""
    for index in range(len(channels) if labels.to_prove else 0):
        if not channels[index].proven_low <= point[index] <= channels[index].proven_high:
            return index
    return -1


@inner
def prove(
    labels: Record, channels: Records, point: Floats, is_far: bool, is_met: bool, tuning: Record
) -> bool:
    """Before `widen`. A few far labels stretch a range, but say little of the slopes there. True for such a place."""
    for index in range(len(channels) if is_far else 0):
        channel = channels[index]
        if overshoot(channel, point[index]) > tuning.far_ranges:
            margin = tuning.input_margin * (channel.high - channel.low) + 1e-9 * abs(channel.high)
            channel.proven_low = max(channel.proven_low, channel.low - margin)
            channel.proven_high = min(channel.proven_high, channel.high + margin)
            labels.to_prove = tuning.proving_labels
    if unproven_channel(labels, channels, point) < 0:
        return False
    labels.to_prove = labels.to_prove - 1.0 if is_met and not is_far else tuning.proving_labels
    for index in range(0 if labels.to_prove else len(channels)):
        channels[index].proven_low, channels[index].proven_high = -math.inf, math.inf
    return True


@inlined
def confine(channel: Record, matters: bool, value: float) -> float:
    """A plane is followed for one range beyond the data, and a stated gain everywhere."""
    margin = (channel.high - channel.low) * matters
    if channel.is_stated or not margin >= 0.0:
        return value
    return float(min(max(value, channel.low - margin), channel.high + margin))


@inner
def distance(labels: Record, channels: Records, point: Floats, error: float) -> tuple[float, float, int]:
    """The variance that lying far from the data adds, the largest overshoot, and the channel that has it."""
    leverage = beyond = farthest = 0.0
    culprit = 0
    for index in range(len(channels)):
        channel = channels[index]
        leverage += min(((point[index] - channel.centre) * channel.per_spread) ** 2, _FARTHEST)
        ranges = overshoot(channel, point[index])
        if ranges > 0.0:
            # Beyond the data a slope may be off by a third, and a curve may begin.
            effect = (channel.slopes[1] * (channel.high - channel.low)) ** 2
            beyond += min(ranges, labels.count) ** 2 * (
                0.1 * effect + labels.variance / len(channels) + error * error
            )
            if ranges > farthest:
                farthest, culprit = ranges, index
    return error * error * max(leverage - len(channels), 0.0) / labels.count + beyond, farthest, culprit


@inlined
def bound(
    labels: Record, jump: float, levels: Record, value: float, deviation: float, tuning: Record
) -> tuple[float, bool]:
    """The value within its limits, and whether it lies, or would lie, well outside all labels."""
    span, youth = labels.highest - labels.lowest, 1.0 / labels.count
    reach = min(tuning.value_reach + 20.0 * youth, 1.0) * span
    low = min(labels.lowest, labels.net_low + jump) - reach
    high = max(labels.highest, labels.net_high + jump) + reach
    if levels.last_row > -math.inf:  # In an upset the newest label may be one that still waits.
        newest, step = levels.last_labels[0], abs(levels.last_labels[0] - levels.last_labels[1])
        low, high = min(low, newest - step), max(high, newest + step)
    pile = _PILE + _ROUNDED_PILE * labels.repeats
    if labels.at_lowest >= pile and span > 0.0:
        low = labels.lowest
    if labels.at_highest >= pile and span > 0.0:
        high = labels.highest
    bounded = min(max(min(max(value, low), high), labels.floor), labels.ceiling)
    margin = min(tuning.value_margin + 3.0 * youth, 0.3) * span + 1e-9 * abs(bounded)
    is_outside = not labels.lowest - margin <= bounded <= labels.highest + margin
    # Many quantities cannot change sign, and only a label can show that this one does.
    is_outside |= (bounded < -deviation and labels.lowest >= 0.0) or (
        bounded > deviation and labels.highest <= 0.0
    )
    return bounded, is_outside


@inlined
def shape(calibration: Record, variance: float, tuning: Record) -> float:
    if not (variance > 0.0 and calibration.usual_variance > 0.0):
        return 1.0
    return float((min(variance / calibration.usual_variance, 30.0) + 0.03) ** tuning.variance_power)


@inlined
def usual_deviation(calibration: Record, labels: Record, scored: float, shape: float) -> float:
    if scored < 4.0:
        # One label says nothing of the spread, so its size stands in.
        return float(labels.highest - labels.lowest) if labels.count > 1.0 else abs(labels.lowest)
    unsure = 1.0 + 5.0 * calibration.persistence / (scored + calibration.persistence)
    return float(1.3 * unsure * calibration.scale * shape * math.exp(calibration.stretch))


@inlined
def calibrate(
    calibration: Record,
    mix: Record,
    error: float,
    deviation: float,
    shape: float,
    slow_error: float,
    tuning: Record,
) -> None:
    """Learn from a served value's error."""
    count = mix.scored
    rate = max(4.0 / (count + 3.0), 1.0 / tuning.error_memory)
    calibration.error_variance += rate * (slow_error * slow_error - calibration.error_variance)
    calibration.lag1_autocovariance += rate * (
        slow_error * calibration.last_error - calibration.lag1_autocovariance
    )
    calibration.last_error = slow_error
    calibration.served_novelty += rate * (shape ** (1.0 / tuning.variance_power) - calibration.served_novelty)

    # Labels that err alike say less than their number, as far as the last label could not foretell them.
    echo = min(max(calibration.lag1_autocovariance / (calibration.error_variance + 1e-300), 0.0), 0.99)
    calibration.persistence = persistence = min((1.0 + echo) / (1.0 - echo), math.exp(mix.age))
    calibration.scale += max(rate, 0.02 / persistence) * (abs(error) / shape - calibration.scale)
    if count > 8.0:
        # Steers the share of labels outside the 95% interval to one in twenty, whatever the errors' shape.
        gain = max(0.6 / math.sqrt(count), 0.02) / persistence**0.25
        stretch = calibration.stretch + gain * ((abs(error) > 1.96 * deviation) - 0.05)
        most = 0.4 * math.log1p(count / (10.0 * persistence))  # few labels must not move it far
        calibration.stretch = min(max(stretch, -most), most)
