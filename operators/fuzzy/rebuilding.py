"""Rules from a stream's history, with work bounded by the rows that came since the last time."""

from typing import Any, NamedTuple

import numpy as np

from operators.fuzzy.descent import evaluate, fire, tune
from operators.fuzzy.firing import SLOPE, Array
from operators.fuzzy.growth import fit_plane, grow, single_rule, with_ones
from operators.fuzzy.history import LABEL
from operators.fuzzy.scaling import CEILING, FLOOR, ROUNDING, find_frame, on_grid, reframed, to_points
from operators.learning.learner import INPUTS, ROW

R = dict(v=16., v0=3000, era=64, gain=.97, br=.03, pr=.05, per=2., ev=1., loc=.005, eras=16)


class Built(NamedTuple):
    """Rules, and what their followers start from. Values are in the target's units, relative to `level`."""

    frame: Array
    level: float
    rules: Array
    support: Array
    line: Array  # the best single plane
    line_covariance: Array
    lowest: float
    highest: float


def finish(frame: Array, level: float, rules: Array, inputs: Array, points: Array, labels: Array) -> Built:
    """Rules with the support and the line of these rows, of which the latest count most."""
    owners = fire(rules, points)[1].argmax(axis=1)
    order = np.argsort(owners.astype(np.int16), kind="stable")
    owned = np.flatnonzero(counts := np.bincount(owners))
    starts, grouped = (np.cumsum(counts) - counts)[owned], inputs[order]
    support = np.empty((len(rules), 2, inputs.shape[1]))
    support[:] = [[1e300], [-1e300]]
    support[owned, 0] = np.maximum(np.minimum.reduceat(grouped, starts), frame[FLOOR])
    support[owned, 1] = np.minimum(np.maximum.reduceat(grouped, starts), frame[CEILING])

    design = with_ones(points)
    weighted = design.T * np.exp(np.arange(-len(labels), 0) / 1000)
    covariance = np.linalg.inv(weighted @ design + 0.1 * np.eye(design.shape[1]))
    line = covariance @ (weighted @ (labels - level))
    return Built(frame, level, rules, support, line, (covariance + covariance.T) / 2, labels.min(), labels.max())


def rebuild(job: dict[str, Any]) -> Built:
    """The best on validation rows of: one plane, the rules in use, those tuned further, and more of them."""
    history = job["history"][np.argsort(job["history"][:, ROW], kind="stable")]
    inputs, labels, count = history[:, INPUTS:], history[:, LABEL], len(history)
    frame = find_frame(inputs)
    points = to_points(inputs, frame)
    level, unit = float(labels.mean()), float(labels.std())
    if not unit > ROUNDING * abs(level) + 1e-100:
        return finish(frame, level, single_rule(np.zeros(inputs.shape[1] + 1)), inputs, points, labels)
    current = reframed(job["rules"], job["frame"], frame)
    current[:, -1, SLOPE] += job["level"] - level
    current[:, :, SLOPE] /= unit
    current = np.rint(current * 2.0**24) / 2.0**24
    targets = on_grid((labels - level) / unit)
    misses = targets - evaluate(current, points)
    targets = on_grid(targets - _drift(history[:, ROW], points, misses))

    # Validation rows are new to every candidate, and come in runs, since neighbours in time are alike.
    new = min(job["new_labels"], count)
    is_held = np.zeros(count, bool)
    is_held[-new:] = np.arange(new) * 20 // new % 5 == 2
    order = np.flatnonzero(~is_held)
    np.random.default_rng(count).shuffle(order)
    known, held = (points[order], targets[order]), (points[is_held], targets[is_held])

    plane = single_rule(fit_plane(*known, 0.01))
    visits = min(R["v0"] + R["v"] * job["new_rows"], 400_000)
    size = min(max(2 * len(current), 4), job["max_rules"], int(len(order) / (R["per"] * (inputs.shape[1] + 4))))
    kw = dict(br=R["br"], pr=R["pr"], loc=R["loc"])
    candidates = [plane]
    if len(current) > 1:
        share = 0.4 if size > len(current) else 1.0
        candidates += [current, tune(current, *known, share * visits, R["ev"] * len(order), **kw)]
        visits *= 0.6
    if size > len(current):
        candidates.append(tune(grow(candidates[-1], *known, size, 256), *known, visits, R["ev"] * len(order), **kw))
    errors = [np.mean((evaluate(rules, held[0]) - held[1]) ** 2) / R["gain"] ** np.log2(len(rules)) for rules in candidates]
    rules = candidates[int(np.argmin(errors))]
    rules[:, :, SLOPE] *= unit
    return finish(frame, level, rules, inputs, points, labels)


def _drift(rows: Array, points: Array, misses: Array) -> Array:
    """How far each row's era lay above the latest one, beyond what a plane in the inputs explains.

    Left in the labels, a drift or a lasting shift would be learned as if the inputs had caused it.
    """
    unordered = int(np.searchsorted(rows, 0))
    length = max(R["era"], (len(rows) - unordered) // R["eras"])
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
