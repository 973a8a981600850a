"""Tuned rules from a table.

Rules tuned straight on a table copy its noise, and swing in the gaps between its rows. So a committee of rule
sets is trained first and weighed on validation rows. One rule set then learns the committee's values, on the
table and on points between its rows (distillation: Bucilua, Caruana and Niculescu-Mizil, 2006).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamcell.operators.fuzzy.descent import POLISHING, evaluate, fire, tune
from streamcell.operators.fuzzy.firing import SLOPE, Array
from streamcell.operators.fuzzy.growth import fit_plane, grow, prune, single_rule
from streamcell.operators.fuzzy.scaling import GAIN, MEAN, ROUNDING, find_frame, on_grid, to_points

Progress = Callable[[float], None]

_SHORTFALL = 0.03  # of the validation MSE: fewer rules are kept if they are this near the committee
_PRUNING = 0.004  # of the validation MSE: the allowance for each kind of pruning
_LABEL_SHARE = 0.7  # of what the final rules learn at a real row; the rest is the committee's value
_BORROWED = 0.25  # of a made-up row's inputs come from its neighbour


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
    level, unit = labels.mean(), labels.std()
    if not unit > ROUNDING * abs(level) + 1e-100:
        return Trained(find_frame(inputs), single_rule(np.append(np.zeros(inputs.shape[1]), level)), 0.0)
    plain, plain_misses = _train_plane(inputs, labels)
    if max_rules == 1 or plain.error <= 1e-6 * unit:
        return plain

    frame = find_frame(inputs)
    points, targets = to_points(inputs, frame), on_grid((labels - level) / unit)
    committee = _Committee(points, targets, max_rules, lambda share: progress(0.6 * share))
    gains = (plain_misses[: len(committee.misses)] / unit) ** 2 - committee.misses**2
    if gains.mean() <= gains.std() / np.sqrt(len(gains)):
        return plain
    rules, variance = _distil(committee, points, targets, random, lambda share: progress(0.6 + 0.4 * share))
    rules[:, :, SLOPE] *= unit
    rules[:, -1, SLOPE] += level
    return Trained(frame, rules, unit * float(np.sqrt(variance)))


def _train_plane(inputs: Array, labels: Array) -> tuple[Trained, Array]:
    """Least squares, shrunk only where that clearly helps, and each row's miss when it is left out."""
    frame = find_frame(inputs, fenced=False)
    points = (inputs - frame[MEAN]) * frame[GAIN]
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
    return max(min(150.0 * rows, 4500.0 * rows**0.5), 8.0 * rows, 10_000.0)


class _Committee:
    """Rule sets of several sizes, on the inputs as they are and on their ranks, which undo any skew."""

    def __init__(self, points: Array, targets: Array, max_rules: int, progress: Progress) -> None:
        rows = len(points)
        self.sizes = sorted({1, min(4, max_rules), min(12, max_rules), max_rules})
        self._limits = targets.min(), targets.max()
        self._knots = [_rank_knots(column) for column in points[:20_000].T]
        held = min(-(-rows // 5), max(2000, rows // 10))
        starts = range(0, min(rows, held * max(2, min(5, 25_000 // rows))), held)
        self.members: list[_Member] = []
        for view, seen in enumerate(self._views(points)):
            members = [_Member(view, [], []) for _ in self.sizes]
            for fold, start in enumerate(starts):
                validation = np.s_[start : start + held]
                known = np.delete(seen, validation, axis=0), np.delete(targets, validation)
                rules = single_rule(fit_plane(*known, 1.0))
                for size, member in zip(self.sizes, members, strict=True):
                    if size > 1:
                        visits = _visits(rows) * (1.0 if size == max_rules else 0.5)
                        rules = tune(grow(rules, *known, size), *known, visits, len(known[1]))
                    member.folds.append(rules)
                    member.held_out.append(self._values(rules, seen[validation]))
                progress((view + (fold + 1) / len(starts)) / 2)
            self.members += members
        held_out = np.column_stack([np.concatenate(member.held_out) for member in self.members])
        misses = held_out - targets[: len(held_out), None].astype(np.float64)
        votes = _votes(misses)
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


def _votes(misses: Array) -> Array:
    """The shares of the columns, positive and adding up to 1, that miss least."""
    products = misses.T @ misses
    products += 1e-3 * products.diagonal().min() * np.eye(len(products))
    voters, votes = np.arange(len(products)), np.zeros(len(products))
    while (shares := np.linalg.solve(products[np.ix_(voters, voters)], np.ones(len(voters)))).min() < 0:
        voters = np.delete(voters, shares.argmin())
    votes[voters] = shares / shares.sum()
    return votes.round(6)


def _rank_knots(column: Array) -> tuple[Array, Array]:
    """A few values of an input, and the share of rows below each."""
    ordered = np.sort(column)
    values = np.unique(ordered[np.linspace(0, len(ordered) - 1, 33).astype(np.intp)])
    return values, (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / (
        2 * len(ordered)
    )


def _distil(
    committee: _Committee, points: Array, targets: Array, random: np.random.Generator, progress: Progress
) -> tuple[Array, float]:
    """The fewest rules that nearly match the committee, and their mean squared error on validation rows."""
    rows, variance = len(points), float(np.mean(committee.misses**2))
    between = _between(points, int(np.clip(20 * rows, 2000, 20_000)), random)
    copies = max(1, len(between) // rows // 2)
    smooth = committee(points)
    measured = smooth + np.float32(_LABEL_SHARE) * (targets - smooth)
    order = random.permutation(copies * rows + len(between))
    lessons = np.concatenate([points] * copies + [between])[order]
    made_up = committee(between)
    taught = np.concatenate([measured] * copies + [made_up])[order]
    smooth = np.concatenate([smooth] * copies + [made_up])[order[:8000]]
    visits, evidence, most = _visits(rows), 2.0 * rows, committee.sizes[-1]

    rules = single_rule(fit_plane(lessons, taught, 1.0))
    for size in [size for size in (2, 4, 8, 16) if size < most] + [most]:
        effort = visits * (0.5 if size < 8 else 1.0)
        rules = tune(grow(rules, lessons, taught, size), lessons, taught, effort, evidence)
        if np.mean((evaluate(rules, lessons[:8000]) - smooth) ** 2) <= _SHORTFALL * variance:
            break
    progress(0.3)
    rules = prune(tune(rules, lessons, taught, 7 * visits, evidence), lessons, _PRUNING * variance)
    progress(0.8)
    rules = tune(rules, lessons, taught, 2 * visits, evidence, POLISHING)
    rules = prune(rules, lessons, 0.1 * _PRUNING * variance)
    commonest_first = np.argsort(-fire(rules, points[:8000])[1].sum(axis=0), kind="stable")
    return rules[commonest_first], variance


def _between(points: Array, count: int, random: np.random.Generator) -> Array:
    """Rows with some inputs taken from a nearby row, so that every value is one that occurs."""
    made = points[random.integers(len(points), size=count)]
    for part in np.array_split(made, max(1, count // 200)):
        others = points[random.integers(len(points), size=32)]
        nearest = others[((others * others).sum(axis=1) - 2 * part @ others.T).argmin(axis=1)]
        np.copyto(part, nearest, where=random.random(part.shape) < _BORROWED)
    return made
