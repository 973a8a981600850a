"""Tuned rules from a table.

Rules tuned straight on a table copy its noise, and swing in the gaps between its rows. So a committee of rule
sets is trained first and weighed on validation rows. One rule set then learns the committee's values, on the
table and on points between its rows (distillation: Bucilua, Caruana and Niculescu-Mizil, 2006).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from operators.fuzzy.descent import evaluate, tune
from operators.fuzzy.firing import SLOPE, Array
from operators.fuzzy.growth import fit_plane, grow, prune, single_rule, with_ones
from operators.fuzzy.scaling import find_frame, on_grid, to_points

Progress = Callable[[float], None]
T = dict(tv=1., sv=1., tol=.03, prune=.004, al=.5, sj=.25, nm=2., loc=.005, sclip=20., folds=0, syn=2., sbr=.03, rk=.2, sig=1.)


class Trained(NamedTuple):
    """`rules` take points in `frame` and give values in the target's units."""

    frame: Array
    rules: Array
    error: float  # RMSE on validation rows


@dataclass
class _Member:
    """One size of rule set in one view of the inputs, trained once for each fold."""

    view: int
    folds: list[Array]
    held_out: list[Array]  # its values at each fold's validation rows
    vote: float = 0.0


def train(inputs: Array, labels: Array, max_rules: int, progress: Progress) -> Trained:
    """All numbers must be finite."""
    random = np.random.default_rng(0)
    order = random.permutation(len(labels))
    inputs, labels = inputs[order], labels[order]
    plain, plain_misses = _train_plane(inputs, labels)
    level, unit = labels.mean(), labels.std()
    if max_rules == 1 or plain.error <= 1e-6 * unit or not unit > 1e-12 * abs(level):
        return plain

    frame = find_frame(inputs)
    points, targets = to_points(inputs, frame), on_grid((labels - level) / unit)
    committee = _Committee(points, targets, max_rules, lambda share: progress(0.6 * share))
    gains = (plain_misses[: len(committee.misses)] / unit) ** 2 - committee.misses**2
    if gains.mean() <= T["sig"] * gains.std() / np.sqrt(len(gains)):
        return plain
    rules, variance = _distil(committee, points, targets, random, lambda share: progress(0.6 + 0.4 * share))
    rules[:, :, SLOPE] *= unit
    rules[:, -1, SLOPE] += level
    return Trained(frame, rules, unit * float(np.sqrt(variance)))


def _train_plane(inputs: Array, labels: Array) -> tuple[Trained, Array]:
    """Least squares, shrunk only where that clearly helps, and each row's miss when it is left out."""
    frame = find_frame(inputs, fenced=False)
    points = (inputs - frame[0]) * frame[1]
    level = labels.mean()
    squares, axes = np.linalg.eigh(points.T @ points)
    turned = points @ axes
    ridges = len(labels) * np.array([1e-11, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0])
    inverses = 1 / (np.maximum(squares, 0)[:, None] + ridges)
    slopes = inverses * (turned.T @ (labels - level))[:, None]
    leverages = (turned * turned) @ inverses + 1 / len(labels)
    misses = ((labels - level)[:, None] - turned @ slopes) / np.maximum(1 - leverages, 1e-12)
    errors = np.sqrt(np.mean(misses**2, axis=0))
    best = int(np.argmax(errors <= 1.01 * errors.min()))
    rules = single_rule(np.append(axes @ slopes[:, best], level))
    return Trained(frame, rules, float(errors[best])), misses[:, best]


def _visits(rows: int) -> float:
    """The unit of effort: how many rows one stage of descent looks at."""
    return max(min(150.0 * rows, 3000.0 * rows**0.5), 5.0 * rows, 10_000.0)


class _Committee:
    """Rule sets of several sizes, on the inputs as they are and on their ranks, which undo any skew."""

    def __init__(self, points: Array, targets: Array, max_rules: int, progress: Progress) -> None:
        from scipy.optimize import nnls

        rows = len(points)
        self.sizes = sorted({1, min(4, max_rules), min(12, max_rules), max_rules})
        self._limits = targets.min(), targets.max()
        self._knots = [_rank_knots(column) for column in points[:20_000].T]
        held = min(-(-rows // 5), max(2000, rows // 10))
        starts = range(0, min(rows, held * (T["folds"] or max(2, min(5, 25_000 // rows)))), held)
        self.members: list[_Member] = []
        for view, seen in enumerate(self._views(points)):
            members = [_Member(view, [], []) for _ in self.sizes]
            for fold, start in enumerate(starts):
                validation = np.s_[start : start + held]
                known = np.delete(seen, validation, axis=0), np.delete(targets, validation)
                rules = single_rule(fit_plane(*known, 1.0))
                for size, member in zip(self.sizes, members, strict=True):
                    if size > 1:
                        visits = T["tv"] * _visits(rows) * (1.0 if size == max_rules else 0.5)
                        rules = tune(grow(rules, *known, size, 500), *known, visits, len(known[1]))
                    member.folds.append(rules)
                    member.held_out.append(self._values(rules, seen[validation]))
                progress((view + (fold + 1) / len(starts)) / 2)
            self.members += members
        held_out = np.column_stack([np.concatenate(member.held_out) for member in self.members])
        misses = held_out - targets[: len(held_out), None].astype(np.float64)
        # The votes that add up to 1 and miss least.
        votes = nnls(np.vstack([misses, np.ones(len(self.members))]), np.append(np.zeros(len(misses)), 1))[0]
        votes = np.round(votes / votes.sum(), 6)
        for member, vote in zip(self.members, votes, strict=True):
            member.vote = vote
        self.misses: Array = misses @ votes

    def __call__(self, points: Array) -> Array:
        views, values = self._views(points), np.zeros(len(points))
        for member in self.members:
            for rules in member.folds if member.vote else ():
                values += member.vote / len(member.folds) * self._values(rules, views[member.view])
        return values.astype(np.float32)

    def _values(self, rules: Array, points: Array) -> Array:
        return np.clip(evaluate(rules, points), *self._limits)

    def _views(self, points: Array) -> tuple[Array, Array]:
        ranks = [np.interp(column, *knots) for column, knots in zip(points.T, self._knots, strict=True)]
        return points, (2.8 * (np.column_stack(ranks) - 0.5) + 0.2 * points).astype(np.float32)


def _rank_knots(column: Array) -> tuple[Array, Array]:
    """A few values of an input, and the share of rows below each."""
    ordered = np.sort(column)
    values = np.unique(ordered[np.linspace(0, len(ordered) - 1, 33).astype(np.intp)])
    return values, (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / (2 * len(ordered))


def _distil(
    committee: _Committee, points: Array, targets: Array, random: np.random.Generator, progress: Progress
) -> tuple[Array, float]:
    """The fewest rules that nearly match the committee, and their mean squared error on validation rows."""
    rows, variance = len(points), float(np.mean(committee.misses**2))
    between = _between(points, int(np.clip(T["syn"] * 10 * rows, 2000, 20_000)), random)
    copies = max(1, len(between) // rows // 2)
    lessons = np.concatenate([np.tile(points, (copies, 1)), between])
    smooth = np.concatenate([np.tile(committee(points), copies), committee(between)])
    taught = smooth.copy()
    taught[: copies * rows] += np.float32(T["al"]) * (np.tile(targets, copies) - smooth[: copies * rows])
    order = random.permutation(len(lessons))
    lessons, smooth, taught = lessons[order], smooth[order], taught[order]
    visits, evidence = T["sv"] * _visits(rows), T["nm"] * rows
    kw = dict(loc=T["loc"], clip=T["sclip"], br=T["sbr"])

    def shortfall(rules: Array) -> float:
        return float(np.mean((evaluate(rules, lessons[:8000]) - smooth[:8000]) ** 2))

    most = committee.sizes[-1]
    rules = single_rule(fit_plane(lessons, taught, 1.0))
    for size in [size for size in (2, 4, 8, 16) if size < most] + [most]:
        rules = tune(grow(rules, lessons, taught, size, 1000), lessons, taught, visits * (0.5 if size < 8 else 1), evidence, **kw)
        if shortfall(rules) <= T["tol"] * variance:
            break
    progress(0.3)
    rules = tune(rules, lessons, taught, 6 * visits, evidence, **kw)
    progress(0.8)
    rules = prune(rules, lessons, T["prune"] * variance)
    rules = tune(rules, lessons, taught, 2 * visits, evidence, keep_zeros=True, **kw | dict(br=.01, pr=.02))
    rules = prune(rules, lessons, 0.1 * T["prune"] * variance)
    return rules, variance


def _between(points: Array, count: int, random: np.random.Generator) -> Array:
    """Rows with some inputs taken from a nearby row, so that every value is one that occurs."""
    made = points[random.integers(len(points), size=count)]
    for part in np.array_split(made, max(1, count // 200)):
        others = points[random.integers(len(points), size=32)]
        nearest = others[((others * others).sum(axis=1) - 2 * part @ others.T).argmin(axis=1)]
        np.copyto(part, nearest, where=random.random(part.shape) < T["sj"])
    return made
