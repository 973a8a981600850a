"""Rules from a stream's history, with work bounded by the rows that came since the last time."""

from typing import Any, NamedTuple

import numpy as np

from streamcell.operators.fuzzy.descent import HASTY, assign, evaluate, tune
from streamcell.operators.fuzzy.firing import SLOPE, Array, boxes_of
from streamcell.operators.fuzzy.growth import fit_plane, grow, open_faint_sides, single_rule
from streamcell.operators.fuzzy.history import INPUTS, LABEL, ROW
from streamcell.operators.fuzzy.scaling import (
    CEILING,
    FLOOR,
    GAIN,
    ROUNDING,
    find_frame,
    on_grid,
    reframed,
    to_points,
)
from streamcell.operators.fuzzy.training import train
from streamcell.operators.learning.evidence import best_ridge

_ROWS_FOR_TRAINING = 100_000  # with labels this sparse, there is time to train as `fit` does
_VISITS_AT_LEAST, _VISITS_PER_ROW, _VISITS_AT_MOST = 4000, 14, 400_000
_PRICE_OF_DOUBLING = 0.99  # twice the rules must lower the squared error to this share
_MOST_EVIDENCE = 1000  # rows: with no committee, only the penalties hold planes steady where rows are few
_RIDGE = 1.0  # on a single plane, in rows
_FEW_ROWS_PER_INPUT = 20
_OUTGROWN = 5  # times the span of an input's frame
_SHORTEST_ERA, _MOST_ERAS = 128, 8


class Built(NamedTuple):
    """Values are in the target's units, relative to `level`."""

    frame: Array
    level: float
    rules: Array
    support: Array
    """[rule, low or high, input]: the range of the rows in which each rule is strongest."""


def finish(frame: Array, level: float, rules: Array, inputs: Array, points: Array) -> Built:
    owners = assign(boxes_of(rules), points)[1]
    order = np.argsort(owners, kind="stable")
    owned = np.flatnonzero(counts := np.bincount(owners))
    starts, grouped = (np.cumsum(counts) - counts)[owned], inputs[order]
    support = np.empty((len(rules), 2, inputs.shape[1]))
    support[:] = [[1e300], [-1e300]]
    support[owned, 0] = np.maximum(np.minimum.reduceat(grouped, starts), frame[FLOOR])
    support[owned, 1] = np.minimum(np.maximum.reduceat(grouped, starts), frame[CEILING])
    return Built(frame, level, rules, support)


def rebuild(job: dict[str, Any]) -> Built:
    """The best on validation rows of: one plane, the rules in use, those tuned further, and more of them."""
    history = job["history"][np.argsort(job["history"][:, ROW], kind="stable")]
    inputs, labels, count = history[:, INPUTS:], history[:, LABEL], len(history)
    frame, old = find_frame(inputs), job["frame"].copy()
    is_outgrown = (np.ptp(inputs, axis=0) > _OUTGROWN * (old[CEILING] - old[FLOOR])) & old[GAIN].any()
    frame[:, is_outgrown] = find_frame(inputs, fenced=False)[:, is_outgrown] if is_outgrown.any() else 0
    old[GAIN, is_outgrown] = 0
    points = to_points(inputs, frame)
    level, unit = float(labels.mean()), float(labels.std())
    if not unit > ROUNDING * abs(level) + 1e-100:
        return finish(frame, level, single_rule(np.zeros(inputs.shape[1] + 1)), inputs, points)
    current = reframed(job["rules"], old, frame)
    current[:, -1, SLOPE] += job["level"] - level
    current[:, :, SLOPE] /= unit
    current = np.rint(current * 2.0**24) / 2.0**24  # as `on_grid` does, for the same reason
    targets = on_grid((labels - level) / unit)
    misses = targets - evaluate(current, points)
    if is_outgrown.any():
        # What the rules made of an idle input was noise. Its effect is one slope for now.
        current[:, np.append(is_outgrown, True), SLOPE] += fit_plane(points[:, is_outgrown], misses, 0.01)
        misses = targets - evaluate(current, points)
    targets = on_grid(targets - _drift(history[:, ROW], points, misses))

    if job["new_rows"] >= _ROWS_FOR_TRAINING:
        trained = train(inputs, unit * targets.astype(np.float64), job["max_rules"], lambda share: None)
        return finish(trained.frame, level, trained.rules, inputs, to_points(inputs, trained.frame))

    # Validation rows are new to every candidate, and come in runs, since neighbours in time are alike.
    new = min(job["new_labels"], count)
    is_held = np.zeros(count, bool)
    is_held[-new:] = np.arange(new) * 20 // new % 5 == 2
    order = np.flatnonzero(~is_held)
    np.random.default_rng(count).shuffle(order)
    known, held = (points[order], targets[order]), (points[is_held], targets[is_held])

    plane = _plane(*known)
    effort = min(_VISITS_AT_LEAST + _VISITS_PER_ROW * job["new_rows"], _VISITS_AT_MOST)
    evidence = min(len(order) ** 2 / (len(order) + 300), _MOST_EVIDENCE)
    size = min(max(2 * len(current), 4), job["max_rules"], len(order) // (2 * inputs.shape[1] + 8))
    visits = effort / ((len(current) > 1) + (size > len(current)) or 1)
    candidates = [plane]
    if len(current) > 1:
        candidates += [current, tune(current, *known, visits, evidence, HASTY)]
    if size > len(current):
        candidates.append(tune(grow(candidates[-1], *known, size), *known, visits, evidence, HASTY))
    columns = np.ascontiguousarray(points.T)
    extremes = np.column_stack([columns.min(axis=1), columns.max(axis=1)])
    for rules in candidates[1:]:
        open_faint_sides(rules, extremes)
    rules = min(candidates, key=lambda rules: _cost(rules, *held))
    if rules is plane:
        rules = _plane(points, targets)
    rules[:, :, SLOPE] *= unit
    return finish(frame, level, rules, inputs, points)


def _plane(points: Array, targets: Array) -> Array:
    """With nearly as many inputs as labels, a small penalty would fit the noise."""
    ridge = _RIDGE
    if len(points) < _FEW_ROWS_PER_INPUT * points.shape[1]:
        centred = points - points.mean(axis=0, dtype=float)
        ridge = max(best_ridge(centred, targets - targets.mean(dtype=float), len(points) - 1)[0], ridge)
    return single_rule(fit_plane(points, targets, ridge))


def _cost(rules: Array, points: Array, targets: Array) -> float:
    misses = evaluate(rules, points) - targets
    return float(misses @ misses / _PRICE_OF_DOUBLING ** np.log2(len(rules)))


def _drift(rows: Array, points: Array, misses: Array) -> Array:
    """How far each row's era lay above the latest one, beyond what a plane in the inputs explains.

    Left in the labels, a drift or a lasting shift would be learned as if the inputs had caused it.
    """
    unordered = int(np.searchsorted(rows, 0))
    length = max(_SHORTEST_ERA, (len(rows) - unordered) // _MOST_ERAS)
    starts = np.arange(len(rows) - length, unordered + length // 2, -length)[::-1]
    starts = np.concatenate([[0, unordered] if 0 < unordered < len(rows) else [0], starts])
    counts = np.diff(starts, append=len(rows))
    both = np.column_stack([points, misses]).astype(np.float64)
    means = np.add.reduceat(both, starts) / counts[:, None]
    both -= np.repeat(means, counts, axis=0)
    gram = both.T @ both
    slopes = np.linalg.solve(gram[:-1, :-1] + 0.01 * np.eye(len(gram) - 1), gram[:-1, -1])
    levels = means[:, -1] - means[:, :-1] @ slopes
    # Keep the part of the differences between eras that noise does not account for.
    noise = (gram[-1, -1] - slopes @ gram[:-1, -1]) / len(rows) / length
    trust = max(0.0, 1 - 2 * noise / (levels.var() + 1e-30))
    return np.repeat(trust * (levels - levels[-1]), counts)
