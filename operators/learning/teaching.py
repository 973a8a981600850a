"""A label that screening has passed, through all the layers that learn."""

import math
from typing import Any

from streamcell.operators.learning import learner as a
from streamcell.operators.learning import limits, offset, pace, plane, set_points, transients
from streamcell.operators.learning import state as s
from streamcell.operators.learning.checks import CONFIRMING_ROWS, past
from streamcell.operators.learning.dynamics import SPEEDS
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.records import Record
from streamcell.operators.learning.screening import save_levels, surface_error, take_back
from streamcell.operators.learning.serving import look, mask, steady_candidates, unit_variance
from streamcell.operators.learning.state import Shared, Unit
from streamcell.operators.learning.surface import DRIFTING_PART, STEADY_VALUE, VARIANCE, teach
from streamcell.stream.jit import inlined, inner

_MISS_SPEED = 2  # of the level after which a surface is told what it missed
_TRACKING_GAIN = 0.25


@inlined
def teach_first(shared: Shared, unit: Unit, surface: Any, is_archived: bool, scratch: Floats) -> bool:
    """Learn or drop the first waiting label. True if the surface wants attention."""
    run, wants_attention = unit.own[0].run, False
    if not math.isnan(run.labels[0]) and _is_confirmed(shared, unit, unit.queue[0]):
        wants_attention = _learn(shared, unit, surface, is_archived, scratch)
    elif run.set_aside[0] and is_archived:
        _archive(shared, unit, run.set_aside[0], 0.0, 0.0, True)
    run.waiting, run.ready = run.waiting - 1.0, run.ready - 1.0
    for slot in range(int(run.waiting)):
        run.labels[slot], run.errors[slot] = run.labels[slot + 1], run.errors[slot + 1]
        run.deviations[slot], run.spans[slot] = run.deviations[slot + 1], run.spans[slot + 1]
        run.is_far[slot], run.is_upset[slot] = run.is_far[slot + 1], run.is_upset[slot + 1]
        run.set_aside[slot] = run.set_aside[slot + 1]
        for column in range(unit.queue.shape[1]):
            unit.queue[slot, column] = unit.queue[slot + 1, column]
    return wants_attention


@inlined
def _is_confirmed(shared: Shared, unit: Unit, context: Floats) -> bool:
    """False if an input leapt in the label's row, and later rows showed that to be a spike."""
    for at in range(len(unit.checks) if context[s.DOUBT] else 0):
        if shared.columns[at].effect and math.isnan(
            past(unit.ring, unit.own[0].row, math.floor(context[a.ROW]), at)
        ):
            return False
    return True


@inlined
def _learn(shared: Shared, unit: Unit, surface: Any, is_archived: bool, scratch: Floats) -> bool:
    model, own, context = shared.model[0], unit.own[0], unit.queue[0]
    levels, tuning, label = own.levels, model.tuning, own.run.labels[0]
    point, found, row = context[s.POINT :], context[s.ESTIMATE :], context[a.ROW]
    is_jump, work = math.isnan(own.run.errors[0]), scratch[s.WORK :]
    if not (own.learned or is_jump):
        _begin(model, own)
    if own.misfit > tuning.misfit:
        error = surface_error(context, label, levels.errors[0])
        offset.follow(levels, unit.filters, point, label, error, row, jump_gain(model, own, is_jump))
        own.learned, own.held = own.learned + 1.0, own.held - 1.0
        return False
    if row > levels.last_row > -math.inf:
        model.spacings += 1.0
        model.spacing += (row - levels.last_row - model.spacing) / min(model.spacings, 32.0)
    if is_archived:
        model.span += (own.run.spans[0] - model.span) / min(model.labels.count + 1.0, 32.0)
    pace.learn(own.clock.pace, model.scan)
    candidates = scratch[s.TRIAL_CANDIDATES]
    steady_candidates(shared, unit, point, found, candidates, scratch)
    if model.labels.count and not is_jump:
        _note_error(model, own, found, candidates[offset.ON_PLANE + 1])
        set_points.note_error(shared, unit)
    if row >= own.jump_row and not (math.isnan(context[a.SERVED]) or math.isnan(context[s.LOG_AGE])):
        _score(shared, context, label, work)
    if len(shared.drift_covariances) and own.learned and levels.count:
        transients.drifting_candidates(model.transients, shared.channels, point, candidates)
        transients.drift(
            model.transients,
            shared.drift_covariances,
            shared.channels,
            point,
            candidates,
            label,
            work[0],
            work[1],
        )

    if not (is_jump or model.settings.is_fleet):
        _track(model, own)
    plane.observe(
        model.plane, shared.plane_moments, unit.filters, levels, point, label, tuning.plane_memory, work[0]
    )
    error = surface_error(context, label, levels.errors[0])
    miss = error - levels.errors[_MISS_SPEED] if levels.count else 0.0
    count, before = levels.count, levels.errors[0]
    offset.follow(levels, unit.filters, point, label, error, row, jump_gain(model, own, is_jump))
    jump = levels.errors[0]
    is_met = abs(own.run.errors[0]) <= tuning.surprise * own.run.deviations[0]
    is_new = limits.prove(model.labels, shared.channels, point, own.run.is_far[0] > 0.0, is_met, tuning)
    limits.widen(model.labels, shared.channels, point, label, jump, tuning.plane_memory)
    if (
        model.plane.equations >= model.plane.next_solve or own.wants_refit or is_new
    ) and model.plane.equations:
        plane.solve(model.plane, shared.plane_moments, shared.channels, shared.columns, tuning, work)
    if model.settings.is_fleet:
        model.screening.mean_jump += (jump - model.screening.mean_jump) / min(model.labels.count, 200.0)
    model.screening.runs *= 1.0 - 1.0 / tuning.run_memory
    own.learned, own.held, own.offset_base = own.learned + 1.0, own.held - 1.0, found[DRIFTING_PART]
    _remember(shared, unit, label)
    if is_archived:
        _archive(shared, unit, label, before, count, False)

    calibration, novelty = model.calibration, math.inf
    if found[VARIANCE]:
        rate = (
            max(4.0 / (model.mix.scored + 4.0), 1.0 / tuning.error_memory)
            if calibration.usual_variance
            else 1.0
        )
        calibration.usual_variance += rate * (found[VARIANCE] - calibration.usual_variance)
        if is_met:
            novelty = found[VARIANCE] / calibration.usual_variance
    if context[s.PARTED] > tuning.surprise**2 * model.screening.variance:
        model.has_parted, model.pause, model.plane.next_solve = 1.0, 0.0, 0.0
    model.serial += 1.0
    stated = mask(shared, point, scratch[s.MASKED])
    return teach(surface, scratch[s.MASKED], context[s.TICK], label - jump - stated, miss, novelty)


@inlined
def _track(model: Record, own: Record) -> None:
    """A shift too small for any one label to show, by an EWMA chart (Roberts, 1959). The levels then start again."""
    screening, tuning = model.screening, model.tuning
    error = min(max(own.run.errors[0] / own.run.deviations[0], -tuning.surprise), tuning.surprise)
    own.tracking += _TRACKING_GAIN * (error - own.tracking) if error == error else 0.0
    # Errors that last would move the chart by themselves, so its limits follow its own past.
    square = own.tracking**2 * (2.0 - _TRACKING_GAIN) / _TRACKING_GAIN
    limit = tuning.shift_signal**2 * max(screening.tracking_variance, 1.0)
    screening.tracking_variance += 0.01 * (square - screening.tracking_variance)
    is_calm = model.labels.count >= tuning.warm_labels and screening.runs < tuning.restless_runs
    is_slow = model.spacing >= 2.0 and offset.mean_gain(model.mix) < _TRACKING_GAIN / 2
    if square > limit and is_calm and is_slow:
        own.levels.count, own.levels.is_settling, own.tracking = 0.0, 1.0, 0.0
        own.previous_jump, own.segment = own.levels.errors[0], own.segment + 1.0
        screening.runs += 1.0


@inlined
def _begin(model: Record, own: Record) -> None:
    for speed in range(SPEEDS):
        own.levels.errors[speed] = model.screening.mean_jump
    own.levels.count, own.levels.is_settling = 0.0, model.screening.firsts > 0.0


@inlined
def jump_gain(model: Record, own: Record, is_jump: bool) -> float:
    """The share of a label's error that goes to the jump: the gain of a running mean, or of a random effect."""
    count, is_settling = own.levels.count + 1.0, own.levels.is_settling
    if is_jump or not (model.settings.is_fleet or (is_settling and count <= model.tuning.settling_labels)):
        return 0.0
    prior = 0.0 if own.segment else model.screening.variance / (unit_variance(model) + 1e-300)
    return float(max(1.0 / (count + prior), model.tuning.unit_drift * model.settings.is_fleet))


@inlined
def _note_error(model: Record, own: Record, found: Floats, on_plane: float) -> None:
    screening, error = model.screening, own.run.errors[0]
    if own.run.is_far[0]:
        return
    if not own.learned:
        screening.firsts += 1.0
        rate = max(4.0 / (screening.firsts + 3.0), 0.01)
        screening.first_variance += rate * (error * error - screening.first_variance)
    if own.learned or screening.tested < 8.0:
        screening.tested += 1.0
        scaled = (error / max(limits.shape(model.calibration, found[VARIANCE], model.tuning), 0.8)) ** 2
        # The first errors were those of a model that knew nothing.
        rate = max(6.0 / (screening.tested + 5.0), 0.01)
        screening.variance += rate * (scaled - screening.variance)
        lasting = found[STEADY_VALUE] - found[DRIFTING_PART] + own.levels.errors[0]
        slow = own.run.labels[0] - lasting - own.slow_level if found[VARIANCE] else error
        own.slow_level += 0.05 * slow
        slow += (1.0 - offset.surface_share(model.mix)) * (own.run.labels[0] - on_plane - slow)
        rate = max(4.0 / (screening.tested + 3.0), 0.002)
        screening.slow_variance += rate * (slow * slow - screening.slow_variance)
        screening.slow_autocovariance += rate * (slow * own.slow_error - screening.slow_autocovariance)
        own.slow_error = slow
        is_surprise = scaled > model.tuning.surprise**2 * screening.variance
        screening.surprise_rate += (is_surprise - screening.surprise_rate) / min(
            screening.tested + 100.0, 1000.0
        )


@inlined
def _score(shared: Shared, context: Floats, label: float, work: Floats) -> None:
    model, candidates, served = shared.model[0], context[s.CANDIDATE_VALUES :], context[a.SERVED]
    weight = max(context[s.TRUST] ** 2, 0.01)
    offset.score(model.mix, candidates, served, label, context[s.LOG_AGE], weight, model.tuning)
    missed = label - candidates[transients.PASSING]
    limits.calibrate(
        model.calibration, model.mix, label - served, context[s.SERVED_DEVIATION], context[s.SHAPE], missed,
        model.tuning,
    )  # fmt: skip
    features = context[int(model.settings.features_at) :]
    if len(shared.regression_moments) and features[2] != 0.0:
        transients.regress(
            model.transients, shared.regression_moments, features, missed, weight, model.calibration.persistence,
            model.tuning.autoregression_memory, work,
        )  # fmt: skip


@inlined
def _remember(shared: Shared, unit: Unit, label: float) -> None:
    own, context = unit.own[0], unit.queue[0]
    recent = unit.recent[int(own.recent) % s.RECENT]
    recent[s.RECENT_ROW], recent[s.RECENT_TICK], recent[s.RECENT_LABEL] = (
        context[a.ROW],
        context[s.TICK],
        label,
    )
    own.recent += 1.0
    for index in range(len(shared.channels)):
        recent[s.RECENT_POINT + index] = context[s.POINT + index]


@inner
def _archive(shared: Shared, unit: Unit, label: float, jump: float, count: float, is_set_aside: bool) -> None:
    """`jump` and `count` are as they were before the label."""
    model, own, context, slot = shared.model[0], unit.own[0], unit.queue[0], int(shared.model[0].archived)
    is_due = slot == 0 or abs(context[s.TICK] - shared.entries[slot - 1].tick) >= model.stride
    if is_due and slot < len(shared.entries):
        entry, model.archived = shared.entries[slot], slot + 1.0
        entry.unit, entry.segment, entry.row, entry.tick = (
            own.number,
            own.segment,
            context[a.ROW],
            context[s.TICK],
        )
        entry.arrival, entry.span, entry.label = own.row, own.run.spans[0], label
        entry.jump, entry.count, entry.is_set_aside = jump, count, is_set_aside
        for index in range(len(shared.channels)):
            shared.points[slot, index] = context[s.POINT + index]
        # Its history must be copied before the ring loses it, and before another unit has the model.
        last_safe = context[a.ROW] - 0.5 * entry.span - model.reach + len(unit.ring) - CONFIRMING_ROWS
        last_safe = max(last_safe, own.first_row + len(unit.ring))
        own.pause_row = -1.0 if model.settings.is_fleet else min(own.pause_row, last_safe)


@inner
def recentre(shared: Shared, unit: Unit, surface: Any, scratch: Floats) -> None:
    """Find the levels again from the recent labels, under a surface that has changed."""
    take_back(unit)
    model, own, context = shared.model[0], unit.own[0], scratch[s.CONTEXT_SPACE]
    levels, count = own.levels, int(min(own.recent, own.levels.count, s.RECENT))
    whole = levels.count
    if count == 0:
        return
    # The planes' levels do not depend on the surface, and more labels may stand behind them.
    is_partial = whole > count and own.generation == model.generation
    save_levels(unit)
    levels.count, levels.last_row = 0.0, -math.inf
    if model.settings.is_fleet:
        levels.errors[0] = model.screening.mean_jump
    for back in range(count, 0, -1):
        recent = unit.recent[(int(own.recent) - back) % s.RECENT]
        point, label = recent[s.RECENT_POINT :], recent[s.RECENT_LABEL]
        if not math.isnan(label):
            look(shared, surface, point, recent[s.RECENT_TICK], False, context[s.ESTIMATE :], scratch)
            error = surface_error(context, label, levels.errors[0])
            gain = jump_gain(model, own, not model.settings.is_fleet)
            offset.follow(levels, unit.filters, point, label, error, recent[s.RECENT_ROW], gain)
    if is_partial or not levels.count:
        for speed in range(SPEEDS):
            own.saved.errors[speed] = levels.errors[speed]
        own.run.is_provisional = 1.0
        take_back(unit)
