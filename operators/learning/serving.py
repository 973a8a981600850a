"""One row through all the layers: its checks, its point, its value, and that value's deviation and quality."""

import math
from typing import Any

from streamcell.operators.learning import checks, limits, offset, pace, ties, transients
from streamcell.operators.learning import learner as a
from streamcell.operators.learning import state as s
from streamcell.operators.learning.dynamics import SPEEDS, refilter, roll
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.offset import CANDIDATES, ON_PLANE, ON_SURFACE, STEADY
from streamcell.operators.learning.plane import plane_of
from streamcell.operators.learning.records import Record
from streamcell.operators.learning.state import Call, Shared, Unit
from streamcell.operators.learning.surface import (
    DRIFTING_PART,
    IS_NOVEL,
    PASSING_PART,
    STEADY_VALUE,
    STRONGEST_RULE,
    VARIANCE,
    estimate,
)
from streamcell.stream.jit import inlined, inner
from streamcell.stream.quality import BAD_INPUT, EXTRAPOLATING, GOOD, SUSPECT, WARMING_UP

_CHANCE_MISFIT = 1.0  # what chance adds now and then to that of a unit which fits
_TIMING_SPANS = 32.0  # a label's span, over the error of timing that it hides


@inlined
def take_row(
    shared: Shared,
    unit: Unit,
    call: Call,
    sample: int,
    horizon: float,
    is_real: bool,
    context: Floats,
    scratch: Floats,
) -> None:
    """Check a row and write its point and its doubt to `context`. Only a real row enters the history.

    Leaves in the scratch each input as it is used (NOW), the same within its largest step (BOUNDED), and its fault.
    """
    own, tuning, ring = unit.own[0], shared.model[0].tuning, unit.ring
    now, bounded, faults = scratch[s.NOW], scratch[s.BOUNDED], scratch[s.FAULTS]
    row, since_gap, doubt, doubted, has_leapt = own.row, own.clock.since_gap, a.NO_REASON, -1, False
    age, is_off_pace = row - own.first_row, pace.is_off(own.clock.pace, shared.model[0].scan, tuning)
    if is_real:
        pace.count_row(own.clock.pace, is_off_pace)
        if own.clock.pace.off_rows >= tuning.pace_rows and not shared.model[0].settings.is_fleet:
            shared.model[0].pause = 0.0
    for at in range(len(unit.checks)):
        column, check, value = shared.columns[at], unit.checks[at], call.inputs[sample, at]
        fault = checks.plain_fault(column, check, value, tuning)
        if len(call.doubts) and call.doubts[sample, at] and fault < a.INHERITED:
            fault = a.INHERITED
        limit, trusted = checks.leap_limit(column, check, age, tuning), check.trusted
        if fault == a.MISSING or fault == a.OUT_OF_RANGE:
            value = (
                min(max(value, column.low), column.high)
                if math.isnan(trusted) and fault != a.MISSING
                else trusted
            )
        now[at] = value
        bounded[at] = min(max(value, trusted - limit), trusted + limit) if limit < math.inf else value
        if is_real:
            fault = checks.admit(check, ring, at, call.inputs[sample, at], fault, limit, row, tuning)
            has_leapt |= fault < 0
        faults[at] = fault
        if column.depth and fault < a.HOLE and row >= own.first_row:
            source = unit.checks[int(column.source)]
            fault = max(
                fault, checks.derived_fault(column, source, ring, row, since_gap), a.OFF_PACE * is_off_pace
            )
        # A freeze makes a hole in the lags, and is the better reason.
        if fault > doubt + (doubt == a.FROZEN) and (column.effect or fault == a.INHERITED):
            doubt, doubted = fault, at
    if is_real:
        ring[int(row) % len(ring), len(unit.checks)] = min(since_gap, 1e7)

    for index in range(len(shared.channels)):
        channel, state, at = shared.channels[index], unit.filters[index], int(shared.channels[index].column)
        if at < 0 or math.isnan(now[at]):
            context[s.POINT + index] = channel.centre
            continue
        fault, effect = faults[at], shared.columns[at].effect
        value, held, hole = now[at], now[at], 0.0
        if channel.dead_time or channel.time_constant:
            value, held, hole = roll(channel, state, ring, row, since_gap, now[at], horizon)
            if hole * effect > tuning.hole_errors and doubt < a.FROZEN:
                doubt, doubted = a.HOLE, at
            if is_off_pace and effect and doubt < a.OFF_PACE:
                doubt, doubted = a.OFF_PACE, at
        if fault > 0 and not effect:
            # One that had already gone far stays there, so that bridging does not hide it.
            trusted = unit.checks[at].trusted
            is_away = limits.overshoot(channel, trusted) > tuning.far_ranges
            value = trusted if is_away else limits.confine(channel, False, value)
        context[s.POINT + index] = value
        if is_real:
            state.served = value
            if fault > 0 and not channel.dead_time:
                # The filter's memory must not take a value that may prove a spike.
                value, held, hole = roll(channel, state, ring, row, since_gap, bounded[at], 0.0)
                hole += channel.rate * (fault != a.SPIKE)
            elif has_leapt and fault < 0 and channel.time_constant:
                value, held, hole = refilter(channel, ring, row + 1.0, row)
            state.value, state.held, state.hole = value, held, hole
    context[s.DOUBT], context[s.DOUBTED], context[s.PARTED] = doubt, doubted, 0.0
    if shared.model[0].has_ties:
        _note_parting(shared, own, horizon, is_real, context, scratch)
    elif is_real:
        own.parted = 0.0


@inner
def _note_parting(
    shared: Shared, own: Record, horizon: float, is_real: bool, context: Floats, scratch: Floats
) -> None:
    """Inputs that meet again have parted for as long as the dynamics remember it."""
    variance, culprit = ties.parting(shared.model[0], shared.columns, scratch[s.NOW], scratch[s.FAULTS])
    memory = 1e-9
    for channel in shared.channels:
        memory = max(memory, channel.dead_time + channel.time_constant)
    remembered = own.parted * math.exp(-2.0 * (1.0 + horizon) / memory)
    context[s.PARTED] = max(variance, remembered)
    context[s.PARTED_INPUT] = culprit if variance >= remembered else own.parted_input
    if is_real:
        own.parted, own.parted_input = context[s.PARTED], context[s.PARTED_INPUT]


@inner
def look(
    shared: Shared, surface: Any, point: Floats, tick: float, is_exact: bool, out: Floats, scratch: Floats
) -> None:
    """The surface's estimate. It never sees an input with a stated gain, whose part is added here."""
    stated = mask(shared, point, scratch[s.MASKED])
    estimate(surface, scratch[s.MASKED], tick, is_exact, out)
    out[STEADY_VALUE] += stated


@inlined
def mask(shared: Shared, point: Floats, masked: Floats) -> float:
    stated = 0.0
    for index in range(len(shared.channels)):
        channel = shared.channels[index]
        masked[index] = 0.0 if channel.is_stated else point[index]
        stated += channel.stated_slope * (point[index] - channel.origin) if channel.is_stated else 0.0
    return stated


@inlined
def jump_of(model: Record, own: Record) -> float:
    """A unit without labels is taken to be like the others."""
    return float(own.levels.errors[0] if own.learned else model.screening.mean_jump)


@inner
def steady_candidates(
    shared: Shared, unit: Unit, point: Floats, found: Floats, out: Floats, scratch: Floats
) -> None:
    model, own, confined = shared.model[0], unit.own[0], scratch[s.CONFINED]
    for index in range(len(shared.channels)):
        channel = shared.channels[index]
        confined[index] = limits.confine(
            channel, shared.columns[int(channel.column)].effect > 0.0, point[index]
        )
    if own.learned:
        offset.plane_candidates(own.levels, shared.channels, unit.filters, confined, out)
    else:
        for speed in range(SPEEDS):
            out[speed] = model.labels.mean + model.screening.mean_jump
            for index in range(len(shared.channels)):
                channel = shared.channels[index]
                out[speed] += channel.slopes[plane_of(speed)] * (confined[index] - channel.centre)
    for speed in range(SPEEDS):
        level = own.levels.errors[speed] if own.learned else model.screening.mean_jump
        out[ON_SURFACE + speed] = found[STEADY_VALUE] + level if found[VARIANCE] else out[ON_PLANE + speed]


@inner
def steady_value(
    shared: Shared, unit: Unit, surface: Any, point: Floats, age: float, scratch: Floats
) -> float:
    """Without the quick part of the offset, and without limits."""
    model, found, candidates = shared.model[0], scratch[s.TRIAL_ESTIMATE], scratch[s.TRIAL_CANDIDATES]
    look(shared, surface, point, model.tick, False, found, scratch)
    steady_candidates(shared, unit, point, found, candidates, scratch)
    value = offset.combine(model.mix.steady_shares, candidates, STEADY)
    return _faded(model.mix, candidates, value, offset.trust_at(model.mix, age))


@inlined
def _faded(mix: Record, candidates: Floats, value: float, trust: float) -> float:
    return value if trust == 1.0 else value + (1.0 - trust) * (offset.slowly(mix, candidates) - value)


@inner
def offset_of(shared: Shared, unit: Unit, drifting: float) -> float:
    """The part of the steady value that the inputs do not explain."""
    model, own = shared.model[0], unit.own[0]
    if not own.learned:
        return float(model.screening.mean_jump + drifting)
    total = 0.0
    for speed in range(SPEEDS):
        share = model.mix.steady_shares[ON_PLANE + speed]
        total += model.mix.steady_shares[ON_SURFACE + speed] * (own.levels.errors[speed] + drifting)
        total += share * (own.levels.labels[speed] - model.labels.mean)
        for index in range(len(shared.channels) if share else 0):
            channel = shared.channels[index]
            total += (
                share
                * channel.slopes[plane_of(speed)]
                * (channel.centre - unit.filters[index].smoothed[speed])
            )
    return total


@inlined
def unit_variance(model: Record) -> float:
    """Of the offsets among a fleet's units."""
    return float(max(model.screening.first_variance - model.screening.variance, 0.0))


@inlined
def deviation_at(model: Record, own: Record, shape: float, trust: float) -> float:
    variance = limits.usual_deviation(model.calibration, model.labels, model.mix.scored, shape) ** 2
    variance += (1.0 - trust * trust) * max(model.mix.slow_error - variance, 0.0)
    variance *= max(own.lasting_misfit - _CHANCE_MISFIT, 1.0)
    return math.sqrt(variance if own.learned else variance + unit_variance(model))


@inlined
def is_stood_in(doubt: float) -> bool:
    """Whether an old value stands in for an input."""
    return doubt in (a.FROZEN, a.OUT_OF_RANGE)


@inlined
def label_age(own: Record) -> float:
    return float(max(own.row - own.levels.last_row, 1.0))


@inlined
def answer_row(
    shared: Shared, unit: Unit, surface: Any, horizon: float, elapsed: float, is_real: bool, is_exact: bool,
    context: Floats, answer: Floats, scratch: Floats,
) -> float:  # fmt: skip
    """After `take_row`. Fills the rest of the context, and the answer. Returns the value's bump and bias."""
    model, own = shared.model[0], unit.own[0]
    mix, tuning, point = model.mix, model.tuning, context[s.POINT :]
    found, candidates, doubt = context[s.ESTIMATE :], context[s.CANDIDATE_VALUES :], context[s.DOUBT]
    context[a.ROW], context[a.SERVED], context[s.TICK] = own.row, math.nan, model.tick
    context[s.GENERATION], context[s.SERIAL] = model.generation, -1.0
    answer[a.QUALITY], answer[a.REASON], answer[a.CULPRIT] = WARMING_UP, a.NO_REASON, -1.0
    if doubt == a.MISSING:
        answer[a.QUALITY], answer[a.REASON], answer[a.CULPRIT] = BAD_INPUT, doubt, context[s.DOUBTED]
    elif is_stood_in(doubt):  # which may be why nothing is learned
        answer[a.REASON], answer[a.CULPRIT] = doubt, context[s.DOUBTED]
    if doubt == a.MISSING or not model.labels.count:
        return 0.0

    look(shared, surface, point, model.tick, is_exact, found, scratch)
    steady_candidates(shared, unit, point, found, candidates, scratch)
    age = label_age(own)
    trust, value = offset.trust_at(mix, age), offset.combine(mix.steady_shares, candidates, STEADY)
    steady = value
    if is_real or not (horizon or mix.shares[ON_SURFACE] == 1.0):
        _transient_candidates(shared, unit, context, is_real, scratch)
        if not model.settings.ramp:
            # Errors that swap sign at every label, as when two instruments take turns, are noise and not process.
            echo = model.calibration.lag1_autocovariance / (model.calibration.error_variance + 1e-300)
            value += min(max(2.5 + 3.0 * echo, 0.0), 1.0) * (
                offset.combine(mix.shares, candidates, CANDIDATES) - value
            )
    value = _faded(mix, candidates, value, trust)
    bump = math.copysign(max(abs(own.bump) - own.bump_rate * elapsed, 0.0), own.bump)
    if is_real:
        own.last_value, own.bump, own.bias = value, bump, own.bias * is_stood_in(doubt)
    bias = own.bias * is_stood_in(doubt)
    value += bump + bias

    shape = limits.shape(model.calibration, found[VARIANCE], tuning)
    usual = deviation_at(model, own, shape, trust)
    added, farthest, far_channel = limits.distance(model.labels, shared.channels, point, usual)
    served, is_outside = limits.bound(model.labels, jump_of(model, own), own.levels, value, usual, tuning)
    added += context[s.PARTED]
    is_far = limits.is_beyond(model.labels, farthest, tuning)
    unproven = limits.unproven_channel(model.labels, shared.channels, point)
    run, quality, reason, culprit = own.run, GOOD, a.NO_REASON, -1.0
    if doubt:
        quality, reason, culprit = SUSPECT, int(doubt), context[s.DOUBTED]
    elif run.idle == s.IDLE_STUCK:
        quality, reason = SUSPECT, a.STUCK_LABEL
    elif is_far:
        quality, reason, culprit = EXTRAPOLATING, a.FAR_INPUT, shared.channels[far_channel].column
    elif run.dispute or own.misfit > 3.0 * tuning.misfit:
        quality, reason = SUSPECT, a.DISPUTED
    elif own.lasting_misfit > tuning.misfit:
        quality, reason = SUSPECT, a.MISFIT
    elif unproven >= 0:
        quality, reason, culprit = EXTRAPOLATING, a.FAR_INPUT, shared.channels[unproven].column
    elif context[s.PARTED] > (tuning.surprise * usual) ** 2:
        quality, reason, culprit = EXTRAPOLATING, a.PARTED, context[s.PARTED_INPUT]
    elif is_outside:
        quality, reason = EXTRAPOLATING, a.FAR_VALUE
    elif (
        found[IS_NOVEL]
        and found[VARIANCE]
        > 9.0 * model.calibration.usual_variance * max(model.calibration.served_novelty, 1.0)
        and offset.surface_share(mix) > 0.25
    ):
        quality, reason = EXTRAPOLATING, a.FAR_POINT
    if run.idle == s.IDLE_STUCK or (run.idle == s.IDLE_AWAY and is_far):
        served = min(max(run.idle_label, model.labels.floor), model.labels.ceiling)
    if not abs(served) <= a.LARGEST_NUMBER:
        return 0.0
    if model.labels.count >= tuning.warm_labels:
        answer[a.QUALITY], answer[a.REASON], answer[a.CULPRIT] = quality, reason, culprit
    answer[a.VALUE], answer[a.RULE] = served, found[STRONGEST_RULE]
    answer[a.DEVIATION] = math.sqrt(usual * usual + added + bump * bump + bias * bias + 0.25 * run.dispute**2)
    if is_exact:
        answer[a.OFFSET] = offset_of(shared, unit, found[DRIFTING_PART]) + (value - steady)
    context[a.SERVED], context[s.SERVED_DEVIATION], context[s.SHAPE] = served, answer[a.DEVIATION], shape
    if model.span > _TIMING_SPANS:
        answer[a.DEVIATION] = math.sqrt(answer[a.DEVIATION] ** 2 + _unrest(model, own, served, is_real))
    context[s.SERIAL], context[s.TRUST] = model.serial, trust
    context[s.LOG_AGE] = math.log(age) if age < math.inf else math.nan
    return float(bump + bias)


@inlined
def _unrest(model: Record, own: Record, value: float, is_real: bool) -> float:
    """Labels that average many rows hide errors of timing. Those are as large as the value's moves in a few rows."""
    if is_real:
        gap = value - own.trailing_value if own.unrest else 0.0
        own.trailing_value = value - gap * (1.0 - _TIMING_SPANS / model.span)
        own.unrest += (gap * gap - own.unrest) / model.span + 1e-300
    return float(own.unrest)


@inlined
def _transient_candidates(
    shared: Shared, unit: Unit, context: Floats, is_real: bool, scratch: Floats
) -> None:
    model, own, found, candidates = (
        shared.model[0],
        unit.own[0],
        context[s.ESTIMATE :],
        context[s.CANDIDATE_VALUES :],
    )
    plan, passing = model.transients, candidates[ON_SURFACE] + found[PASSING_PART]
    for index in range(STEADY, CANDIDATES):
        candidates[index] = passing
    if len(shared.drift_covariances):
        transients.drifting_candidates(plan, shared.channels, context[s.POINT :], candidates)
    if len(shared.regression_moments) and own.levels.last_row > -math.inf and own.row > own.first_row:
        inputs, features = scratch[s.BOUNDED], context[int(model.settings.features_at) :]
        for at in range(int(plan.inputs)):
            inputs[at] = 0.0 if math.isnan(inputs[at]) else inputs[at]
        has_taps = own.has_taps > 0.0 and own.clock.since_gap > 0.0
        transients.describe(
            plan,
            own.levels,
            unit.checks,
            own.taps,
            has_taps,
            inputs,
            candidates,
            found[DRIFTING_PART],
            features,
        )
        slack = 3.0 * math.sqrt(model.mix.slow_error)
        transients.autoregressive_candidates(
            plan, shared.regression_moments, own.levels, features, slack, candidates
        )
        if is_real:
            own.has_taps = 1.0
            transients.step_taps(plan, own.taps, has_taps, candidates[ON_SURFACE] - own.levels.errors[0])
            for at in range(int(plan.inputs)):
                transients.step_taps(plan, unit.checks[at].taps, has_taps, inputs[at])


@inlined
def start_ramp(shared: Shared, unit: Unit, surface: Any, scratch: Floats) -> None:
    """Hold back what has been learned since the last row, to let it in over the ramp's time."""
    model, own, point = shared.model[0], unit.own[0], scratch[s.TRIAL]
    if own.serial != model.serial and not math.isnan(own.last_value):
        for index in range(len(unit.filters)):
            point[index] = unit.filters[index].served
        value = steady_value(shared, unit, surface, point, label_age(own), scratch)
        own.bump, own.last_value = own.bump + own.last_value - value, value
        own.bump_rate = abs(own.bump) / model.settings.ramp
    own.serial = model.serial
