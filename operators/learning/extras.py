"""What a control loop wants beside the value: the steady state, its gains, and forecasts."""

import math
from typing import Any

from streamcell.operators.learning import learner as a
from streamcell.operators.learning import limits
from streamcell.operators.learning import state as s
from streamcell.operators.learning.dynamics import roll
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.offset import trust_at
from streamcell.operators.learning.records import Record
from streamcell.operators.learning.serving import deviation_at, jump_of, label_age, steady_value
from streamcell.operators.learning.state import Shared, Unit
from streamcell.stream.jit import inlined, inner
from streamcell.stream.quality import EXTRAPOLATING, GOOD

_STEP = 0.2  # standard deviations to each side, over which a gain is the slope


@inner
def add_extras(
    shared: Shared, unit: Unit, surface: Any, ahead: Floats, horizon: float, held: float, is_real: bool,
    context: Floats, answer: Floats, scratch: Floats,
) -> None:  # fmt: skip
    """For a row that has a value. A real one has entered the history. `ahead` may be empty.

    `held` is the value's bump and bias. A controller may act on any of these, so they take it too.
    """
    model, own, point, now = shared.model[0], unit.own[0], scratch[s.TRIAL], scratch[s.NOW]
    settings, age, jump, levels = model.settings, label_age(own), jump_of(model, own), own.levels
    for place in range(int(settings.horizon_count)):
        rows, at = settings.horizons[place], int(settings.forecast_at) + 2 * place
        for index in range(len(shared.channels)):
            channel, column = shared.channels[index], int(shared.channels[index].column)
            point[index] = context[s.POINT + index]
            if column >= 0 and shared.columns[column].depth and len(ahead):
                point[index] = ahead[place, column]
            elif column >= 0 and (channel.dead_time or channel.time_constant) and not math.isnan(now[column]):
                row, since_gap = own.row + is_real, own.clock.since_gap + is_real
                stays = horizon + rows - is_real
                point[index] = roll(
                    channel, unit.filters[index], unit.ring, row, since_gap, now[column], stays
                )[0]
        value = steady_value(shared, unit, surface, point, age, scratch) + held
        answer[at] = limits.bound(model.labels, jump, levels, value, 0.0, model.tuning)[0]
        usual = deviation_at(model, own, context[s.SHAPE], trust_at(model.mix, age + rows))
        added, farthest, far = limits.distance(model.labels, shared.channels, point, usual)
        answer[at + 1] = max(math.sqrt(usual * usual + added), answer[a.DEVIATION])
        if _is_good_but_far(model, answer, farthest):
            answer[a.QUALITY], answer[a.REASON] = EXTRAPOLATING, a.FAR_INPUT
            answer[a.CULPRIT] = shared.channels[far].column

    if not (settings.steady_at or settings.gains_at or settings.contributions_at):
        return
    for index in range(len(shared.channels)):
        column = shared.columns[int(shared.channels[index].column)]
        value = 0.0 if column.is_change else now[int(column.source)]
        point[index] = (
            context[s.POINT + index] if shared.channels[index].column < 0 or math.isnan(value) else value
        )
    steady = steady_value(shared, unit, surface, point, age, scratch)
    if settings.steady_at:
        bounded = limits.bound(model.labels, jump, levels, steady + held, 0.0, model.tuning)[0]
        # It has no quality of its own, and noise that a lag smooths must not lower the row's.
        farthest = limits.distance(model.labels, shared.channels, point, 0.0)[1]
        is_unknown = _is_good_but_far(model, answer, farthest)
        answer[int(settings.steady_at)] = math.nan if is_unknown else bounded
    for source in range(int(settings.inputs) if settings.gains_at else 0):
        answer[int(settings.gains_at) + source] = gain(shared, unit, surface, source, point, age, scratch)
    # One input after another goes to its mean, so that the contributions add up.
    for source in range(int(settings.inputs) if settings.contributions_at else 0):
        before, is_used = steady, False
        for index in range(len(shared.channels)):
            if _carries(shared, index, source):
                point[index], is_used = shared.channels[index].centre, True
        steady = steady_value(shared, unit, surface, point, age, scratch) if is_used else steady
        answer[int(settings.contributions_at) + source] = before - steady


@inlined
def _is_good_but_far(model: Record, answer: Floats, ranges: float) -> bool:
    """An input that stays goes further than its lag has let it, so the margin is wider than for a row."""
    return bool(answer[a.QUALITY] == GOOD and limits.is_beyond(model.labels, 0.6 * ranges, model.tuning))


@inner
def gain(
    shared: Shared, unit: Unit, surface: Any, source: int, point: Floats, age: float, scratch: Floats
) -> float:
    """The slope of the steady value at `point`, when all of one input's channels move together."""
    step, moved, difference = 0.0, scratch[s.WORK], 0.0
    for index in range(len(shared.channels)):
        channel = shared.channels[index]
        if _carries(shared, index, source) and (
            channel.is_stated or shared.columns[int(channel.column)].effect
        ):
            step = max(step, _STEP / channel.per_spread if channel.per_spread else float(channel.is_stated))
    for sign in (1.0, -1.0):
        for index in range(len(shared.channels) if step else 0):
            moved[index] = point[index] + sign * step * _carries(shared, index, source)
        difference += sign * steady_value(shared, unit, surface, moved, age, scratch) if step else 0.0
    return difference / (2.0 * step) if step else 0.0


@inlined
def _carries(shared: Shared, index: int, source: int) -> bool:
    """Whether a channel follows an input at steady state."""
    at = int(shared.channels[index].column)
    return bool(at >= 0 and shared.columns[at].source == source and not shared.columns[at].is_change)
