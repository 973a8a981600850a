"""Labels at one operating point err alike. Just after a step of the inputs, that is no sign of a shift of the plant."""

import math

from streamcell.operators.learning import state as s
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.state import Shared, Unit
from streamcell.stream.jit import inlined, inner

_REMEMBERED_STEPS = 20.0


@inner
def note_error(shared: Shared, unit: Unit) -> None:
    """Of the first waiting label, if it is the first after a step."""
    model, own = shared.model[0], unit.own[0]
    was_at_rest, own.is_at_rest = own.is_at_rest, _move_to(shared, unit, 0) < model.tuning.step_spreads
    if was_at_rest and not own.is_at_rest:
        screening = model.screening
        screening.steps += 1.0
        rate = 1.0 / min(screening.steps, _REMEMBERED_STEPS)
        screening.step_variance += rate * (own.run.errors[0] ** 2 - screening.step_variance)


@inner
def explains(shared: Shared, unit: Unit, first: int, end: int) -> bool:
    """Whether these waiting labels lie at a new point, and err as the surface often does at one."""
    model, error = shared.model[0], unit.own[0].run.errors[first]
    usual = model.screening.step_variance + model.labels.variance / (1.0 + model.screening.steps)
    if model.settings.is_fleet or abs(error) > model.tuning.step_errors * math.sqrt(usual):
        return False
    within = _apart(shared, unit.queue[first, s.POINT :], unit.queue[end - 1, s.POINT :])
    move = _move_to(shared, unit, first)
    return bool(within < model.tuning.step_spreads < move and within < 0.5 * move)


@inlined
def _move_to(shared: Shared, unit: Unit, slot: int) -> float:
    """From the last label that was learned."""
    count = int(unit.own[0].recent)
    last = unit.recent[(count - 1) % s.RECENT, s.RECENT_POINT :]
    return _apart(shared, unit.queue[slot, s.POINT :], last) if count else 0.0


@inlined
def _apart(shared: Shared, point: Floats, other: Floats) -> float:
    farthest = 0.0
    for index in range(len(shared.channels)):
        farthest = max(farthest, abs(point[index] - other[index]) * shared.channels[index].per_spread)
    return farthest
