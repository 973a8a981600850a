"""Decides what a label means before anything learns it.

A label near its prediction is learned at once. A surprise waits, in a run, while the next labels weigh four
hypotheses, as a sequential test for a change point does (Page, 1954; Adams and MacKay, 2007):

    wild   the next label is back at the prediction. The surprise is dropped, or cut to a plausible size.
    upset  it came with an unusual input, which a laboratory's mistake has no reason to. It is learned as it is.
    jump   three labels err alike. The unit's offset takes the shift, and the surface never sees it.
    idle   three labels stand still, at a level or at inputs never seen, as in a shutdown. Nothing is learned.

Meanwhile the served value follows the likeliest hypothesis, from levels that can be taken back.
"""

import math
from typing import Any

from streamcell.operators.learning import learner as a
from streamcell.operators.learning import limits, offset, set_points
from streamcell.operators.learning import state as s
from streamcell.operators.learning.audit import MOST_MOVED
from streamcell.operators.learning.checks import CONFIRMING_ROWS, UNKNOWN_EFFECT, weigh_rest
from streamcell.operators.learning.dynamics import SPEEDS, point_at
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.records import Record
from streamcell.operators.learning.serving import is_stood_in, look, steady_candidates, unit_variance
from streamcell.operators.learning.state import Shared, Unit
from streamcell.operators.learning.surface import STEADY_VALUE, VARIANCE
from streamcell.stream.jit import inlined, inner

_FEWEST_TESTED, _GROWN = 5, 200  # labels
_SURE, _BROKEN_RANGES = 5.0, 10.0  # standard errors; an input's ranges
_RESTING_END = 0.1  # of an input's range
_MOST_ABSURD = 10  # labels in a row, after which the target has really changed its scale


@inlined
def receive(
    shared: Shared, unit: Unit, surface: Any, context: Floats, label: float, span: float, scratch: Floats
) -> int:
    """Queue a label, and decide those that can now be decided. Returns its outcome so far."""
    model, own = shared.model[0], unit.own[0]
    run, tuning, slot = own.run, model.tuning, int(own.run.waiting)
    if not abs(label) <= a.LARGEST_NUMBER:
        return a.IGNORED
    if (
        is_stood_in(context[s.DOUBT])
        and not math.isnan(context[a.SERVED])
        and _is_familiar(model, own, label)
    ):
        missed = label - offset.combine(model.mix.steady_shares, context[s.CANDIDATE_VALUES :], offset.STEADY)
        own.bias += tuning.bias_gain * (missed - own.bias)
    if context[s.DOUBT] > a.HOLE:
        return a.IGNORED
    queued = unit.queue[slot]
    for column in range(len(queued)):
        queued[column] = context[column]
    own.delay = max(0.99 * own.delay, own.row - queued[a.ROW])
    if queued[s.GENERATION] != model.generation:
        queued[a.SERVED], queued[s.SERIAL] = math.nan, -1.0
        if point_at(shared.channels, unit.ring, own.row, math.floor(queued[a.ROW]), queued[s.POINT :]) > 0.1:
            return a.IGNORED
    take_back(unit)
    own.serial = -1.0
    error, deviation, noise, is_far = _test(shared, unit, surface, queued, label, scratch)
    is_surprise = abs(error) > tuning.surprise * deviation
    run.belied = (run.belied + 1.0) * (is_far and _belies(shared, own, queued[s.POINT :], label))
    patience = max(tuning.belying_labels, tuning.belying_rows / model.spacing)
    if 0.0 < run.belied <= min(model.labels.count, patience):
        return a.IGNORED
    if is_surprise and not is_far and queued[a.ROW] < own.levels.last_row - model.spacing:
        # Newer labels have been learned, so whatever it shows is over.
        if abs(error) > tuning.first_clip * deviation:
            return a.IGNORED
        is_surprise = False
    if queued[s.DOUBT] > a.SPIKE:
        # Such a row teaches only where its label bears it out.
        is_borne_out = not (is_surprise or is_far or deviation == math.inf)
        if queued[s.DOUBT] <= a.FROZEN and 0.0 <= queued[s.DOUBTED] < len(unit.checks):
            is_borne_out &= weigh_rest(unit.checks[int(queued[s.DOUBTED])], error / deviation, tuning)
        if not is_borne_out:
            return a.IGNORED
        queued[s.DOUBT] = a.NO_REASON
    if model.settings.is_fleet:
        if model.labels.count and label == model.labels.lowest == model.labels.highest:
            return a.IGNORED  # Units that all read alike have an analyser that is down.
        squared = (error / deviation) ** 2 if error else 0.0
        own.misfit += 0.25 * (min(squared, 50.0) - own.misfit)
        own.lasting_misfit += 0.06 * (min(squared, 20.0) - own.lasting_misfit)

    may_rescale = run.absurd >= _MOST_ABSURD and label != run.last_label and not model.settings.is_fleet
    if is_surprise and _is_absurd(model, label) and not may_rescale:
        run.absurd, run.last_label, own.held = run.absurd + 1.0, label, own.held + 1.0
        run.dispute = model.labels.highest - model.labels.lowest if run.absurd > 1.0 else run.dispute
        return a.HELD
    run.last_label, run.absurd = label, run.absurd * is_surprise
    if run.idle and (is_surprise or is_far) and abs(label - run.idle_label) <= run.idle_tolerance:
        run.idle_moves += abs(label - run.idle_label) > 1e-9 * abs(label) and _may_be_grade(model, label)
        if run.idle == s.IDLE_STUCK or run.idle_moves < tuning.grade_labels:
            return a.IGNORED
    run.was_idle, run.idle = max(run.was_idle, run.idle) * (is_surprise or is_far), s.NOT_IDLE
    if slot:
        before = run.errors[slot - 1]
        is_surprise |= abs(before) > tuning.surprise * run.deviations[slot - 1] and abs(error - before) < abs(
            error
        )
        if slot == 1 and _is_familiar(model, own, run.labels[0]) and not run.is_far[0]:
            screening = model.screening
            screening.followed_up += 1.0
            rate = 1.0 / min(screening.followed_up + tuning.first_confirmed, 10.0)
            screening.confirmed += rate * ((error / before > 0.4) - screening.confirmed)
    run.labels[slot], run.errors[slot], run.deviations[slot] = label, error, deviation
    run.spans[slot], run.is_far[slot], run.set_aside[slot] = span, is_far, 0.0
    is_upset = not is_far and _is_upset(shared, queued[s.POINT :], label, error, is_surprise)
    # Two wild labels in a row must not vouch for each other.
    run.is_upset[slot] = is_upset and (not slot or run.is_upset[slot - 1] or run.is_far[slot - 1])
    run.waiting, own.held, run.dispute = slot + 1.0, own.held + 1.0, 0.0

    is_unconfirmed = queued[s.DOUBT] > 0.0 and own.row - queued[a.ROW] < CONFIRMING_ROWS
    if not (is_surprise or is_far or is_unconfirmed):
        _release(model, own, slot + 1)
        return a.LEARNED
    if slot + 1 >= CONFIRMING_ROWS and _is_run(run, slot + 1 - CONFIRMING_ROWS, tuning):
        return _conclude(shared, unit, noise)
    if slot + 1 == s.QUEUE:
        _release(model, own, 1)
    if abs(error) > tuning.dispute * deviation:
        run.dispute = min(abs(error), model.labels.highest - model.labels.lowest)
    return a.HELD


@inlined
def _test(
    shared: Shared, unit: Unit, surface: Any, queued: Floats, label: float, scratch: Floats
) -> tuple[float, float, float, bool]:
    """A label's error under what is known now, that error's deviation, the usual one, and whether it lies far out."""
    model, own, point, found = shared.model[0], unit.own[0], queued[s.POINT :], queued[s.ESTIMATE :]
    if queued[s.SERIAL] != model.serial:
        look(shared, surface, point, queued[s.TICK], True, found, scratch)
    if not model.labels.count:
        return 0.0, math.inf, math.inf, False
    candidates, screening = scratch[s.TRIAL_CANDIDATES], model.screening
    steady_candidates(shared, unit, point, found, candidates, scratch)
    error = label - offset.combine(model.mix.steady_shares, candidates, offset.STEADY)
    if screening.tested < _FEWEST_TESTED:
        return error, math.inf, math.inf, False
    noise = (1.0 + 4.0 / screening.tested) * math.sqrt(screening.variance) + 1e-9 * abs(label - error)
    usual = noise * max(limits.shape(model.calibration, found[VARIANCE], model.tuning), 0.8)
    if not model.settings.is_fleet:
        usual = max(usual, model.tuning.wander_share * math.sqrt(screening.slow_variance))
    added, farthest, channel = limits.distance(model.labels, shared.channels, point, usual)
    added += queued[s.PARTED]
    if not own.learned:
        added += unit_variance(model) + (model.labels.variance if screening.firsts < _FEWEST_TESTED else 0.0)
    elif model.settings.is_fleet:
        added += usual * usual / own.levels.count
    is_far = farthest > model.tuning.far_ranges * (1.0 + 40.0 / model.labels.count)
    is_far &= model.labels.count >= model.tuning.warm_labels
    if is_far and shared.columns[int(shared.channels[channel].column)].is_indicator:
        is_far, own.wants_refit = False, 1.0
    return error, math.sqrt(usual * usual + added), noise, is_far


@inner
def _belies(shared: Shared, own: Record, point: Floats, label: float) -> bool:
    """Whether a label is as usual although an input that is known to matter reads far out, as a broken one does.

    A transmitter breaks alone. Where several inputs are far out, the plant has moved. And an input that has mostly
    rested at one end of its range has shown neither how far it goes nor what it does.
    """
    labels, far_source, is_belied = shared.model[0].labels, -1.0, False
    for index in range(len(shared.channels) if _is_familiar(shared.model[0], own, label) else 0):
        channel = shared.channels[index]
        ranges, column = limits.overshoot(channel, point[index]), shared.columns[int(channel.column)]
        if ranges > shared.model[0].tuning.far_ranges:
            to_end = min(channel.centre - channel.low, channel.high - channel.centre)
            if 0.0 <= far_source != column.source or to_end < _RESTING_END * (channel.high - channel.low):
                return False
            far_source = column.source
        slope = abs(channel.slopes[1]) * (abs(channel.slopes[1]) > _SURE * channel.slope_errors[1])
        is_belied |= ranges * slope * (channel.high - channel.low) > 2.0 * (labels.highest - labels.lowest)
        is_belied |= ranges > _BROKEN_RANGES and 1.0 < column.effect != UNKNOWN_EFFECT
    return is_belied


@inner
def _is_upset(shared: Shared, point: Floats, label: float, error: float, is_surprise: bool) -> bool:
    """Notes whether labels surprise at the extremes of the inputs, too."""
    labels, tuning, is_explained = shared.model[0].labels, shared.model[0].tuning, False
    if labels.count < tuning.warm_labels:
        return False
    farthest, column, side = tuning.upset_spreads + 0.1 * math.log(len(shared.channels)), -1, 0
    for index in range(len(shared.channels)):
        channel = shared.channels[index]
        z = (point[index] - channel.centre) * channel.per_spread
        if abs(z) > farthest and not shared.columns[int(channel.column)].is_indicator:
            farthest, column, side = abs(z), int(channel.column), int(z > 0.0)
    if column >= 0:
        surprises = shared.columns[column].surprises
        is_explained = farthest > tuning.rare_spreads or surprises[side] > 0.1
        surprises[side] += 0.25 * (is_surprise - surprises[side])
    # After a spike in an input it is the prediction that is unusual.
    is_unusual = abs(label - error - labels.mean) < abs(label - labels.mean)
    return is_surprise and is_explained and is_unusual and _may_be_upset(shared.model[0], label)


@inlined
def _may_be_upset(model: Record, label: float) -> bool:
    """A zero is a plant or an analyser that is down."""
    labels = model.labels
    return bool(
        label and abs(label - labels.mean) < model.tuning.upset_ranges * (labels.highest - labels.lowest)
    )


@inlined
def _may_be_grade(model: Record, label: float) -> bool:
    return bool(abs(label - model.labels.mean) <= MOST_MOVED * max(abs(label), abs(model.labels.mean)))


@inlined
def _is_absurd(model: Record, label: float) -> bool:
    labels = model.labels
    size = max(labels.highest - labels.lowest, 0.1 * abs(labels.mean))
    return bool(size > 0.0 and abs(label - labels.mean) > model.tuning.absurd_ranges * size)


@inlined
def _is_familiar(model: Record, own: Record, label: float) -> bool:
    labels = model.labels
    margin = (model.tuning.familiar_margin + 3.0 / labels.count) * (labels.highest - labels.lowest)
    # Labels that have never varied give no scale to judge by, so there the second exception is believed.
    is_second = margin == 0.0 and own.held > own.run.waiting
    return bool(is_second or labels.lowest - margin <= label <= labels.highest + margin)


@inner
def _release(model: Record, own: Record, count: int) -> None:
    """The first `count` waiting labels are no run."""
    run = own.run
    for slot in range(int(run.ready), count):
        if run.is_upset[slot] or (run.is_far[slot] and _is_revisited(model, own, run.labels[slot])):
            continue
        error, deviation = run.errors[slot], run.deviations[slot]
        label = run.labels[slot]
        is_rare = model.screening.surprise_rate < model.tuning.common_surprises
        # One label among few does most harm, and a young model's errors overstate the noise.
        youth = is_rare * max(1.0 - (model.labels.count / _GROWN) ** 2, 0.0)
        limit = deviation * (model.tuning.clip + youth * (model.tuning.first_clip - model.tuning.clip))
        limit = max(limit, 0.05 * math.sqrt(model.labels.variance))
        if run.is_far[slot] or (abs(error) > limit and not _is_familiar(model, own, run.labels[slot])):
            run.labels[slot] = math.nan
        elif abs(error) > limit and is_rare:
            run.labels[slot] = run.labels[slot] if model.labels.variance == 0.0 else math.nan
            model.screening.surprise_rate += 1.0 / min(model.screening.tested + 100.0, 1000.0)
        elif abs(error) > limit and model.labels.variance > 0.0:
            # A prediction may lie beyond a bound of the plant, and must not draw the label there.
            seen = model.labels
            cut = label + math.copysign(limit, error) - error
            run.labels[slot] = min(max(cut, min(label, seen.lowest)), max(label, seen.highest))
            run.errors[slot] = error + run.labels[slot] - label
        if math.isnan(run.labels[slot]) and not (run.is_far[slot] or model.settings.is_fleet):
            run.set_aside[slot] = label if _may_be_upset(model, label) else 0.0
    run.ready = count


@inlined
def _is_revisited(model: Record, own: Record, label: float) -> bool:
    """Counts lone far labels at one new level. The third shows a grade that the plant only visits briefly."""
    run, mean = own.run, model.labels.mean
    if _is_familiar(model, own, label) or not _may_be_grade(model, label):
        return False
    run.visits = run.visits * (abs(label - run.visited) < 0.5 * abs(label - mean)) + 1.0
    run.visited = label
    if run.visits < CONFIRMING_ROWS or model.settings.is_fleet:
        return False
    run.visits, own.wants_refit, own.jump_row = 0.0, 1.0, own.row
    return True


@inlined
def _is_run(run: Record, first: int, tuning: Record) -> bool:
    """Whether the labels from `first` on all lie far out, or all err to one side."""
    is_far = is_alike = True
    for slot in range(first, int(run.waiting)):
        is_far &= run.is_far[slot] > 0.0
        is_alike &= run.errors[slot] * run.errors[first] > 0.0 and not run.is_far[slot]
    return bool(
        is_far or (is_alike and abs(run.errors[first]) > 0.5 * tuning.surprise * run.deviations[first])
    )


@inlined
def _extent(numbers: Floats, first: int, end: int) -> tuple[float, float]:
    """Their mean and their range."""
    total, low, high = 0.0, math.inf, -math.inf
    for slot in range(first, end):
        total, low, high = total + numbers[slot], min(low, numbers[slot]), max(high, numbers[slot])
    return total / (end - first), high - low


@inner
def _conclude(shared: Shared, unit: Unit, noise: float) -> int:
    model, own = shared.model[0], unit.own[0]
    run, end = own.run, int(own.run.waiting)
    first = end - CONFIRMING_ROWS
    _release(model, own, first)
    run.ready = end
    level, label_range = _extent(run.labels, first, end)
    error_range, is_far = _extent(run.errors, first, end)[1], run.is_far[first] > 0.0
    tolerance = max(6.0 * noise, 0.25 * math.sqrt(model.labels.variance))
    is_new = not _is_familiar(model, own, level) and model.labels.variance > 0.0
    is_stuck = not is_far and (
        (is_new and label_range == 0.0) or error_range > 4.0 * max(label_range, 2.0 * noise)
    )
    is_stuck &= not model.labels.lowest <= level <= model.labels.highest or label_range == 0.0
    if is_stuck or (is_far and is_new and label_range < tolerance and run.was_idle != s.IDLE_AWAY):
        run.idle, run.idle_label = s.IDLE_STUCK if is_stuck else s.IDLE_AWAY, level
        run.idle_tolerance, run.idle_moves = tolerance if label_range or is_far else 0.0, 0.0
        for slot in range(first, end):
            run.labels[slot] = math.nan
        return a.IGNORED
    if is_far:
        own.wants_refit, own.jump_row = 1.0, own.row
        own.levels.count, own.segment = 0.0, own.segment + 1.0
    elif set_points.explains(shared, unit, first, end):
        return a.LEARNED  # The surface learns them.
    elif _is_jump(model, own, first, end):
        jump = _start_jump(unit, first, end)
        # A plant that goes back to where it was gets its old offset, which more labels stand behind.
        if abs(own.levels.errors[0] - own.previous_jump) < 1.5 * noise < abs(jump - own.previous_jump):
            own.levels.errors[0] = own.previous_jump
        own.previous_jump, own.jump_row, own.segment = jump, own.row, own.segment + 1.0
        own.misfit = 0.0
        for slot in range(first, end):
            run.errors[slot] = math.nan
    if not (is_far or model.settings.is_fleet):
        model.screening.runs += model.tuning.jump_runs if math.isnan(run.errors[first]) else 1.0
    return a.LEARNED


@inlined
def _is_jump(model: Record, own: Record, first: int, end: int) -> bool:
    """Where the offset wanders as far by itself, or upsets are common, the quick levels follow without one."""
    error, error_range = _extent(own.run.errors, first, end)
    screening, last_jump = model.screening, own.levels.errors[0] - own.previous_jump
    if abs(error + last_jump) < 0.4 * abs(last_jump):  # it undoes the last one
        return True
    is_level = error_range < 3.0 * own.run.deviations[first] + 0.3 * abs(error)
    is_level &= not (own.run.is_upset[first] and own.run.is_upset[end - 1])
    echo = screening.slow_autocovariance / (screening.slow_variance + 1e-300)
    size = model.tuning.jump_size / (1.0 - min(max(1.4 * echo - 0.2, 0.0), 0.8))
    is_large = error * error > size * size * screening.slow_variance or model.settings.is_fleet
    return bool(is_level and is_large and screening.runs < model.tuning.restless_runs)


@inner
def _start_jump(unit: Unit, first: int, end: int) -> float:
    """Start the levels again, with the jump that the run shows. Returns the one before."""
    levels, run = unit.own[0].levels, unit.own[0].run
    before, levels.errors[0] = levels.errors[0], 0.0
    for slot in range(first, end):
        found = unit.queue[slot, s.ESTIMATE :]
        error = run.labels[slot] - found[STEADY_VALUE] if found[VARIANCE] else before + run.errors[slot]
        levels.errors[0] += error / (end - first)
    levels.count, levels.is_settling = 0.0, 1.0
    return float(before)


@inlined
def presume(shared: Shared, unit: Unit) -> None:
    """Let the levels follow the waiting labels, as far as they are likely to be borne out."""
    model, own = shared.model[0], unit.own[0]
    run, end = own.run, int(own.run.waiting)
    save_levels(unit)
    first, run.is_provisional = end, 1.0
    if not own.learned:
        return
    if run.is_far[end - 1]:
        # It is the inputs that are in doubt, so the autoregression may still go on from the labels.
        for slot in range(end):
            if _is_familiar(model, own, run.labels[slot]):
                offset.note_newest(
                    own.levels, run.labels[slot], own.levels.last_errors[0], unit.queue[slot, a.ROW]
                )
        return
    if end >= 2 and _is_run(run, end - 2, model.tuning):
        first = end - 2
        if _is_jump(model, own, first, end) and not set_points.explains(shared, unit, first, end):
            _start_jump(unit, first, end)
    elif run.is_upset[end - 1] or (
        _chance_to_last(model) > 0.5 and _is_familiar(model, own, run.labels[end - 1])
    ):
        first = end - 1
    for slot in range(first, end):
        queued, label = unit.queue[slot], run.labels[slot]
        error = surface_error(queued, label, own.levels.errors[0])
        offset.follow(own.levels, unit.filters, queued[s.POINT :], label, error, queued[a.ROW], 0.0)


@inlined
def _chance_to_last(model: Record) -> float:
    """That the next label bears out a surprise. Until some have shown it, ordinary errors are the guide."""
    echo = model.calibration.lag1_autocovariance / (model.calibration.error_variance + 1e-300)
    unknown = model.tuning.first_confirmed / (model.screening.followed_up + model.tuning.first_confirmed)
    return float(model.screening.confirmed + unknown * min(max(echo, 0.0), 1.0) ** 4)


@inlined
def surface_error(context: Floats, label: float, jump: float) -> float:
    return float(label - context[s.ESTIMATE + STEADY_VALUE] if context[s.ESTIMATE + VARIANCE] else jump)


@inlined
def save_levels(unit: Unit) -> None:
    unit.own[0].saved = unit.own[0].levels
    for state in unit.filters:
        for speed in range(SPEEDS):
            state.saved[speed] = state.smoothed[speed]


@inlined
def take_back(unit: Unit) -> None:
    own = unit.own[0]
    if own.run.is_provisional:
        own.levels, own.run.is_provisional = own.saved, 0.0
        for state in unit.filters:
            for speed in range(SPEEDS):
                state.smoothed[speed] = state.saved[speed]
