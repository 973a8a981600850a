"""One call for the turns of many keys' learners. With thousands of keys most turns are a single row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamcell.operators.learning import loop
from streamcell.operators.learning.layered import LayeredLearner
from streamcell.operators.learning.learner import CONTEXT, DUE
from streamcell.operators.learning.state import Call


def advance_in_turns(learners: Sequence[Any], ends: Any, call: Call, is_fleet: bool) -> list[int]:
    """As if each learner's `advance` took its turn's part of `call`, whose schedule counts from the call's start.

    `ends` are `loop.TURN` records. Each sample has one context, and a learner may have several turns. Returns the
    turns in which a learner's size may have changed.
    """
    if not isinstance(learners[0], LayeredLearner):
        return _one_by_one(learners, ends, call)
    models = [learner.core.for_kernel() for learner in (learners[:1] if is_fleet else learners)]
    units, has_repeats = (
        [learner.unit for learner in learners],
        is_fleet and len(set(learners)) < len(learners),
    )
    turn, sample, entry, as_new = 0, 0, 0, -1
    attended: list[int] = []
    while True:
        turns = ends, tuple(models), tuple(units)
        stop, turn, sample, entry = loop.run(turns, call, loop.ADVANCE, turn, sample, entry, as_new)
        if stop == loop.FINISHED:
            return attended
        learner = learners[turn]
        entry, as_new = learner.attend(stop, call, entry)
        models[0 if is_fleet else turn] = learner.core.for_kernel()
        if has_repeats and learner.unit is not units[turn]:
            units = [learner.unit for learner in learners]
        units[turn] = learner.unit
        if turn not in attended[-1:]:
            attended.append(turn)


def _one_by_one(learners: Sequence[Any], ends: Any, call: Call) -> list[int]:
    start, first, taught = 0, 0, []
    for turn, (learner, (end, last)) in enumerate(zip(learners, ends.tolist(), strict=True)):
        rows, schedule = slice(start, end), call.schedule[first:last]
        if last > first:
            taught.append(turn)
            schedule = schedule - start * _IS_PLACE[: schedule.shape[1]]
        doubts, ahead = (each[rows] if len(each) else None for each in (call.doubts, call.ahead))
        call.answers[rows] = learner.advance(
            call.inputs[rows], call.contexts[rows], schedule, call.times[rows], doubts, ahead
        )
        if last > first:
            call.outcomes[first:last] = learner.outcomes
        start, first = end, last
    return taught


_IS_PLACE = np.isin(np.arange(8), (DUE, CONTEXT)).astype(float)
