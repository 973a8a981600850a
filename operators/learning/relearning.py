"""Starts a model again: from a table, or from its archive when its channels change or a label proves wild."""

import math
from collections.abc import Callable

import numpy as np

from streamcell.operators.learning import limits, loop, plane, regression
from streamcell.operators.learning import state as s
from streamcell.operators.learning.archive import MOST_REACH
from streamcell.operators.learning.core import NO_AHEAD, NO_DOUBTS, NO_ROWS, NO_TIMES, Core
from streamcell.operators.learning.dynamics import Path, rate_of, restart_filters
from streamcell.operators.learning.factor import factor_size, padded
from streamcell.operators.learning.learner import ANSWER_WIDTH, Floats
from streamcell.operators.learning.offset import trust_surface
from streamcell.operators.learning.state import Unit
from streamcell.operators.learning.surface import Errors, Pace
from streamcell.operators.learning.unit import new_unit

_LABELS_OF_OLD_MOMENTS = 30


def recentre(core: Core, unit: Unit) -> None:
    call = NO_ROWS, NO_ROWS, NO_ROWS, NO_TIMES, NO_DOUBTS, NO_AHEAD, NO_ROWS, NO_ROWS
    core.run(tuple(unit), call, loop.RECENTRE, 0, 0, -1)


def restart(core: Core, paths: list[Path]) -> None:
    """Forget the surface, and move the archive to these channels."""
    core.lost += core.count
    core.generation += paths != core.paths
    core.version += 1
    core.archive.move_to(core.paths, paths, core.edges)
    core.start(paths)


def change_pace(core: Core, unit: Unit) -> None:
    """Restate the dynamics in the unit's new period. The surface is the steady state, and holds at any."""
    model, channels, pace = core.model, core.arrays.channels, unit.own[0]["clock"]["pace"]
    factor, old = math.exp(model["scan"]["mean"]) / pace["off_period"], core.edges
    core.archive.complete(int(model["archived"]), unit.ring, unit.own[0]["row"], old)
    longest = factor * (channels["dead_time"] + channels["time_constant"]).max()
    while model["reach"] < min(1.5 * longest, MOST_REACH, core.most_ring_rows / 2):
        model["reach"] *= 2
    core.archive.rebin(factor * old, core.edges)
    for name in ("dead_time", "earliest", "latest"):
        channels[name] = np.minimum(factor * channels[name], model["reach"]).round()
    channels["time_constant"] = np.minimum(factor * channels["time_constant"], model["reach"]).round(2)
    channels["rate"] = rate_of(channels["time_constant"])
    restart_filters(channels, unit.filters, unit.ring, unit.own[0]["row"])
    model["scan"]["mean"], model["spacing"] = math.log(pace["off_period"]), max(factor * model["spacing"], 1)
    unit.own["clock"]["interval"], pace["off_rows"] = pace["off_period"], 0
    core.replace(regression_moments=NO_TIMES)


def replay(core: Core, paths: list[Path]) -> Unit:
    """Learn one unit's archive again, each label as late as it came. Returns a unit with the levels at its end."""
    mix, is_moved = core.model["mix"].copy(), paths != core.paths
    restart(core, paths)
    model, count = core.model, int(core.model["archived"])
    entries = core.archive.entries[:count]
    order = np.argsort(entries["tick"], kind="stable")
    ticks, places = entries["tick"][order], np.argsort(order)
    due = np.maximum(
        np.searchsorted(ticks, entries["tick"] + entries["arrival"] - entries["row"]), places + 1
    )
    schedule = np.column_stack([np.maximum.accumulate(due), places, entries["label"], np.full(count, np.nan)])
    unit = new_unit(core.n_columns, len(paths), core.context_width)
    unit.own["pause_row"], unit.own["generation"] = math.inf, core.generation
    contexts, answers = np.empty((count, core.context_width)), np.empty((count, ANSWER_WIDTH))
    call = (
        core.archive.points[order],
        contexts,
        schedule,
        ticks,
        NO_DOUBTS,
        NO_AHEAD,
        answers,
        np.empty((count, 2)),
    )

    kept = {name: float(model[name]) for name in ("tick", "spacing", "spacings")}
    pace, model["pause"] = Pace(kept["spacing"], is_moved), 12
    stop, sample, entry = loop.PAUSED, 0, 0
    while stop != loop.FINISHED:
        stop, sample, entry = core.run(tuple(unit), call, loop.REPLAY, sample, entry, -1)
        if stop == loop.SURFACE_DUE and core.surface.attend(pace):
            recentre(core, unit)
        elif stop == loop.PAUSED:
            if unit.own["wants_refit"]:
                core.surface.refit(pace)
                recentre(core, unit)
            core.add_transients()
            unit.own["wants_refit"], model["pause"] = 0, model["pause"] if core.count < 12 else math.inf
    if is_moved:
        core.surface.refit(core.pace)
        recentre(core, unit)
    for name, value in kept.items():
        model[name] = value
    model["serial"] += 1
    core.lost = max(core.lost - core.count, 0)
    if len(moments := core.arrays.regression_moments):
        # It took no part in the replay, so it keeps its share; but it has learned the errors of another surface.
        mix["steady_shares"], mix["scored"] = model["mix"]["steady_shares"], min(mix["scored"], 100)
        model["mix"] = mix
        # The more of those errors it explained, the less it leaned on that surface.
        worth = _LABELS_OF_OLD_MOMENTS / (1 - moments[regression.EXPLAINED])
        moments[regression.SEEN], moments[regression.NEXT_SOLVE] = min(moments[regression.SEEN], worth), 0
    return unit


def learn_table(core: Core, points: Floats, labels: Floats, progress: Callable[[float], None]) -> None:
    """For a model that has just started."""
    learn_planes(core, points, labels)
    channels = core.arrays.channels
    stated = (points - channels["origin"]) @ channels["stated_slope"]
    calibrate(core, core.surface.fit(points * (channels["is_stated"] == 0), labels - stated, progress))


def learn_planes(core: Core, points: Floats, labels: Floats) -> None:
    """And the ranges."""
    model, channels, count = core.model, core.arrays.channels, points.shape[1]
    seen = model["labels"]
    limits.widen_all(seen, channels, np.ascontiguousarray(points), np.ascontiguousarray(labels))
    channels["origin"] = channels["centre"]

    table = np.column_stack([points - channels["centre"], labels - seen["mean"]])
    moments = plane.new_moments(count)
    moments[:, :, : count + 1] = table.T @ table / len(labels)
    model["plane"]["equations"] = max(len(labels) - 1, 0.5)
    core.replace(plane_moments=moments)
    width = padded(count + 1)
    scratch = np.zeros((plane.SCRATCH_ROWS + 1 + factor_size(width) // width, width))
    plane.solve(model["plane"], moments, channels, core.arrays.columns, model["tuning"], scratch)


def calibrate(core: Core, found: Errors) -> None:
    """Serve the surface, with deviations such that 95% of these errors lie within 1.96 of them."""
    model, usual = core.model, float(found.variances.mean())
    shapes = (np.minimum(found.variances / (usual or 1), 30) + 0.03) ** core.kind.tuning.variance_power
    scaled, squared_error = np.abs(found.errors) / shapes, float(np.mean(found.errors**2))
    trust_surface(model["mix"], squared_error)
    deviation = np.quantile(scaled, 0.95) / 1.96 if len(scaled) >= 20 else math.sqrt(np.mean(scaled**2))
    unsure = 1 + 5 / (model["mix"]["scored"] + 1)
    model["calibration"]["scale"], model["calibration"]["usual_variance"] = deviation / 1.3 / unsure, usual
    model["screening"]["slow_variance"] = squared_error
    model["screening"]["tested"], model["screening"]["variance"] = min(core.count - 1, 50), np.mean(scaled**2)


def adopt_table(core: Core, unit: Unit) -> None:
    """Make `unit` the one that gave the table."""
    own, levels = unit.own[0], unit.own[0]["levels"]
    own["learned"], levels["count"], levels["labels"] = core.count, core.count, core.model["labels"]["mean"]
    unit.filters["smoothed"] = core.arrays.channels["centre"][:, None]
    unit.recent[:, s.RECENT_LABEL] = np.nan
