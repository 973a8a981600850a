"""Whether a unit's offset has left its own past: an EWMA control chart (Roberts, 1959).

It differs from the textbook chart in that it starts itself, as Hawkins's does (1987), clips each step so that a
wild label cannot trip it, and takes out what all the units of a fleet do together.
"""

import math
from typing import Any, NamedTuple

from streamcell.operators.soft_sensor.layouts import FROZEN, HELD, LEARNED, Struct, Structs, blank, layout
from streamcell.stream.jit import inner, quick
from streamcell.stream.quality import EXTRAPOLATING, WARMING_UP


class Tuning(NamedTuple):
    weight: float = 0.25
    """Of the newest label in a unit's level."""
    largest_step: float = 3.0
    """In deviations of the noise."""
    alarm: float = 4.2
    clear: float = 2.5
    """In standard errors."""
    past_labels: float = 30.0
    """How many labels make a unit's past."""
    memory: float = 300.0
    """Over how many labels a new level then becomes the usual one."""
    noise_memory: float = 50.0
    least_noise: float = 0.01
    """As a share of the value's usual change between labels. Exact labels would make an alarm of any rounding."""
    echo: float = 5.0
    """The power by which steps that keep their sign widen the limits. They tell of it before the level does."""
    most_echo: float = 0.45
    agreement: float = 0.7
    fewest_labels: int = 4
    fewest_for_noise: int = 12


TUNING = Tuning()

DRIFT = layout(
    count=float, level=float, past=float, past_weight=float, score=float, last_value=float, last_sign=float,
    last_offset=float, miss=float, is_drifting=bool,
)  # fmt: skip
"""One unit. Its level and its past are measured from the fleet's. `miss` is its largest recent error."""
FLEET = layout(
    count=float, units=float, level=float, noise=float, wander=float, push=float, last_gap=float, change=float,
    echo=float,
)  # fmt: skip
"""What a unit is compared with. A unit that shares nothing has one of its own, whose level stays at zero."""
BLANK_DRIFT = blank(DRIFT, count=0, level=0, past=0, past_weight=0, score=0, last_sign=0, miss=0)
BLANK_FLEET = blank(FLEET, count=0, units=0, level=0, noise=0, wander=1, push=0, last_gap=0, change=0, echo=0)

_FEWEST_UNITS = 3  # that have a level in common
_MEAN_TO_DEVIATION = math.sqrt(math.pi / 2)


@quick
def follow_drift(unit: Struct, fleet: Struct, labels: Structs, learns: bool) -> None:
    """Take a key's decided labels, and write its score after each into it."""
    for label in labels:
        is_usual = label.outcome in (LEARNED, HELD) or (label.outcome == FROZEN and not learns)
        offset = label.label - label.value + (0.0 if math.isnan(label.offset) else label.offset)
        if math.isfinite(offset):
            _note_served(unit, fleet, label)
        if (
            is_usual
            and math.isfinite(offset)
            and label.quality != EXTRAPOLATING
            and label.quality < WARMING_UP
        ):
            _take(unit, fleet, offset - fleet.level, label.outcome == HELD)
        label.drift, label.is_drifting = unit.score, unit.is_drifting


@inner
def _note_served(unit: Struct, fleet: Struct, label: Struct) -> None:
    if not math.isnan(unit.last_value):
        change = math.fabs(label.value - unit.last_value)
        fleet.change += (change - fleet.change) / min(fleet.count + 1, TUNING.noise_memory)
    # A model that learns its labels again may part them otherwise into surface and offset. No error led to that
    # move, so the plant has not made it. In a fleet all units make it, and the fleet's level takes it out.
    moved, miss = label.offset - unit.last_offset, math.fabs(label.label - label.value)
    if fleet.units < _FEWEST_UNITS and math.fabs(moved) > TUNING.largest_step * max(
        miss, unit.miss, fleet.noise
    ):
        unit.level, unit.past = unit.level + moved, unit.past + moved
    unit.miss = max(miss, (1 - TUNING.weight) * unit.miss)
    unit.last_value, unit.last_offset = label.value, label.offset


@inner
def _take(unit: Struct, fleet: Struct, offset: float, is_held: bool) -> None:
    tuning = TUNING
    is_new = unit.count < tuning.fewest_labels
    if is_held and (is_new or fleet.count < tuning.fewest_for_noise):
        return
    unit.count += 1
    if unit.count == 1:
        unit.level = unit.past = offset
        fleet.units += 1
        return
    step, weight = offset - unit.level, max(tuning.weight, 1 / unit.count)
    # Errors that last for several labels move the level further than their size would suggest.
    wander = max(fleet.wander, (1 - min(max(fleet.echo, 0.0), tuning.most_echo)) ** -tuning.echo)
    reach = tuning.largest_step * fleet.noise if fleet.count >= 3 and fleet.noise > 0 else math.inf
    size = _MEAN_TO_DEVIATION * min(abs(step), reach) * math.sqrt(1 - weight / 2)
    step = math.copysign(min(abs(step), reach * math.sqrt(wander)), step)
    fleet.count += 1
    fleet.noise += (size - fleet.noise) / min(
        fleet.count, 20 + fleet.count / 5, tuning.noise_memory + 2 * fleet.units
    )
    fleet.noise = max(fleet.noise, tuning.least_noise * fleet.change)
    sign = 0.0 if abs(step) < 0.1 * fleet.noise else math.copysign(1.0, step)
    if abs(unit.score) < tuning.clear:
        fleet.echo += (sign * unit.last_sign - fleet.echo) / min(fleet.count + 3, tuning.memory)
    seen, unit.last_sign = unit.level + step, sign
    unit.level += weight * step
    if not fleet.noise > 0:
        return
    if fleet.units >= _FEWEST_UNITS and not is_new:
        _follow_fleet(fleet, offset - unit.past)

    # Early labels, served by a surface that knew little, count for less.
    precision = fleet.noise**-2
    unit.past_weight = unit.past_weight or 0.25 * precision
    is_like_past = abs(seen - unit.past) < tuning.clear * math.sqrt(1 / precision + 1 / unit.past_weight)
    is_calm = is_new or (is_like_past and abs(unit.score) < tuning.clear)
    if is_calm and unit.past_weight < tuning.past_labels * precision:
        unit.past_weight += precision
        unit.past += (seen - unit.past) * precision / unit.past_weight
    else:
        unit.past += (seen - unit.past) / tuning.memory
    if is_new:
        unit.level = unit.past
    variance = weight / (2 - weight) / precision + 1 / unit.past_weight
    squared = (unit.level - unit.past) ** 2 / variance
    unit.score = (unit.level - unit.past) / math.sqrt(variance * wander)
    memory = min(fleet.count + 100, 2000) * (10 if unit.is_drifting else 1)
    if fleet.count > tuning.past_labels and not is_new:
        fleet.wander += (min(squared, 9 * fleet.wander) - fleet.wander) / memory
    if not is_new and fleet.count >= tuning.fewest_for_noise:
        unit.is_drifting = abs(unit.score) > (tuning.clear if unit.is_drifting else tuning.alarm)


@inner
def _follow_fleet(fleet: Struct, gap: float) -> None:
    """Follow the median unit, by one unit's gap from its own past."""
    pull = min(max(gap / fleet.noise, -1.0), 1.0)
    fleet.push += 0.2 * (pull - fleet.push)
    if fleet.push * pull > TUNING.agreement and gap * fleet.last_gap > 0:
        # Unit after unit says the same, as after a refit or a change in the lab.
        fleet.level += 0.5 * math.copysign(min(abs(gap), abs(fleet.last_gap)), gap)
    else:
        fleet.level += pull * fleet.noise * min(max(2 / fleet.units, 0.05), 0.5)
    fleet.last_gap = gap


def drift_in(stored: dict[str, Any]) -> tuple[float, bool]:
    """Of a key's stored sensor: the largest of its targets' scores, and whether any is drifting."""
    drifts = stored.get("drifts", ())
    score: float = max((drift["score"] for drift in drifts), key=abs, default=0.0)
    return score, any(drift["is_drifting"] for drift in drifts)
