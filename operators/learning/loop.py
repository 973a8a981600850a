"""The kernel that takes a call's rows and labels in order, and returns to `LayeredLearner` for the slow work."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.bundles import direct
from streamcell.operators.learning import checks
from streamcell.operators.learning import learner as a
from streamcell.operators.learning import state as s
from streamcell.operators.learning.extras import add_extras, gain
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.screening import presume, receive
from streamcell.operators.learning.serving import answer_row, offset_of, start_ramp, steady_value, take_row
from streamcell.operators.learning.state import Call, Shared, Unit
from streamcell.operators.learning.surface import Handle
from streamcell.operators.learning.teaching import recentre, teach_first
from streamcell.stream.jit import inlined

# A query's `times` are its horizons. From REPLAY on the inputs are points, and a replay's `times` their rows.
# STEADY_VALUES gives the steady value at each, and GAINS the gains after it.
ADVANCE, QUERY, VALUES_ONLY, REPLAY, STEADY_VALUES, GAINS, RECENTRE = range(7)
FINISHED, PAUSED, SURFACE_DUE, CORRECTION, OUTDATED = range(5)

TURN = np.dtype([("samples", np.int64), ("entries", np.int64)])
"""Where one unit's turn ends, among a call's samples and in its schedule."""


class Model(NamedTuple):
    shared: Shared
    surface: Handle
    version: Floats
    """One number, which a unit's own must equal."""
    scratch: Floats


class Turns(NamedTuple):
    """With no `ends`, one unit takes the whole call. A fleet has one model for all its units."""

    ends: NDArray[np.void]
    models: tuple[Model, ...]
    units: tuple[Unit, ...]


@direct
def run(
    turns: Turns, call: Call, mode: int, turn: int, sample: int, entry: int, as_new: int
) -> tuple[int, int, int, int]:
    """Go on from `turn`, from `sample` and from `entry` of the schedule. Returns why it stopped, and where.

    It stops before a correction, unless that is entry number `as_new`.
    """
    while turn < len(turns.units):
        model, unit = turns.models[turn if len(turns.models) > 1 else 0], turns.units[turn]
        shared, own = model.shared, unit.own[0]
        is_behind = mode <= VALUES_ONLY and own.version != model.version[0]
        if is_behind and (mode != ADVANCE or own.generation != shared.model[0].generation):
            return OUTDATED, turn, sample, entry
        if is_behind or mode == RECENTRE:
            recentre(shared, unit, model.surface, model.scratch)
            own.version = model.version[0] if is_behind else own.version
        count, entries = len(call.inputs), (0, len(call.schedule))
        if len(turns.ends):
            count = turns.ends[turn].samples
            entries = turns.ends[turn - 1].entries if turn else 0, turns.ends[turn].entries
        stop, sample, entry = _take_turn(
            shared, unit, model.surface, call, model.scratch, mode, sample, count, entry, entries, as_new
        )
        if stop != FINISHED:
            return stop, turn, sample, entry
        turn += 1
    return FINISHED, turn, sample, entry


@inlined
def _take_turn(
    shared: Shared, unit: Unit, surface: Handle, call: Call, scratch: Floats, mode: int, sample: int, count: int,
    entry: int, entries: tuple[int, int], as_new: int,
) -> tuple[int, int, int]:  # fmt: skip
    model, own, schedule = shared.model[0], unit.own[0], call.schedule
    for row in range(count if mode >= STEADY_VALUES else 0):
        call.answers[row, 0] = steady_value(shared, unit, surface, call.inputs[row], 1.0, scratch)
        for source in range(int(model.settings.inputs) if mode == GAINS else 0):
            call.answers[row, 1 + source] = gain(
                shared, unit, surface, source, call.inputs[row], 1.0, scratch
            )
    if mode >= STEADY_VALUES:
        return FINISHED, count, 0

    is_real = mode in (ADVANCE, REPLAY)
    while True:
        if is_real:
            while own.run.ready:
                if teach_first(shared, unit, surface, mode == ADVANCE, scratch):
                    return SURFACE_DUE, sample, entry
                if model.archived == len(shared.entries) and mode == ADVANCE:
                    return PAUSED, sample, entry
            is_full = model.archived == len(shared.entries) and mode == ADVANCE
            if is_full or model.labels.count >= model.pause or own.row >= own.pause_row or own.wants_refit:
                return PAUSED, sample, entry
            if own.run.waiting and not own.run.is_provisional:
                presume(shared, unit)
            if model.settings.ramp:
                start_ramp(shared, unit, surface, scratch)
            if entry > entries[0] and math.isnan(call.outcomes[entry - 1, a.LABEL_OFFSET]):
                call.outcomes[entry - 1, a.LABEL_OFFSET] = offset_of(shared, unit, own.offset_base)
        if entry < entries[1] and (schedule[entry, a.DUE] <= sample or sample == count):
            if not math.isnan(schedule[entry, a.REPLACES]) and entry != as_new:
                return CORRECTION, sample, entry
            context, label = call.contexts[int(schedule[entry, a.CONTEXT])], schedule[entry, a.LABEL]
            span = schedule[entry, a.SPAN] if schedule.shape[1] > a.SPAN else 1.0
            call.outcomes[entry, a.OUTCOME] = receive(shared, unit, surface, context, label, span, scratch)
            call.outcomes[entry, a.LABEL_OFFSET] = math.nan
            entry += 1
        elif sample == count:
            return FINISHED, sample, entry
        else:
            _serve(shared, unit, surface, call, scratch, mode, sample)
            sample += 1


@inlined
def _serve(
    shared: Shared, unit: Unit, surface: Handle, call: Call, scratch: Floats, mode: int, sample: int
) -> None:
    model, own, answer = shared.model[0], unit.own[0], call.answers[sample]
    is_real, horizon, elapsed = mode in (ADVANCE, REPLAY), 0.0, own.clock.interval or 1.0
    context = (
        call.contexts[len(call.contexts) - len(call.inputs) + sample] if is_real else scratch[s.CONTEXT_SPACE]
    )
    for column in range(len(context) if is_real else 0):
        context[column] = 0.0
    for column in range(len(answer)):
        answer[column] = math.nan
    if mode == REPLAY:
        own.row = own.first_row = model.tick = call.times[sample]
        for index in range(len(shared.channels)):
            context[s.POINT + index] = call.inputs[sample, index]
    else:
        if len(call.times) and is_real:
            passed = call.times[sample] - own.clock.time
            elapsed = max(passed, 0.0) if own.clock.scans and not math.isnan(passed) else elapsed
            checks.tick(own.clock, call.times[sample], model.tuning)
        elif len(call.times) and call.times[sample] >= 1.0:
            horizon = math.floor(min(call.times[sample], 1e9))
        take_row(shared, unit, call, sample, horizon, is_real, context, scratch)
    held = answer_row(
        shared, unit, surface, horizon, elapsed * (1.0 + horizon), is_real, mode != VALUES_ONLY, context, answer,
        scratch,
    )  # fmt: skip
    if len(answer) > a.ANSWER_WIDTH and not math.isnan(answer[a.VALUE]):
        ahead = call.ahead[sample] if len(call.ahead) else call.inputs[:0]
        add_extras(shared, unit, surface, ahead, horizon, held, is_real, context, answer, scratch)
    if is_real:
        own.last_value = own.last_value if answer[a.VALUE] == answer[a.VALUE] else math.nan
        own.row, model.tick, own.clock.since_gap = own.row + 1.0, model.tick + 1.0, own.clock.since_gap + 1.0
        for at in range(
            len(unit.checks) if mode == ADVANCE and own.row - own.first_row == checks.FIRST_ROWS else 0
        ):
            checks.review_start(unit.checks[at], unit.ring, at, int(own.first_row))
