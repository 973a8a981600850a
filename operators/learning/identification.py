"""Finds which inputs matter, and through what dead times and time constants.

It is stepwise regression with swaps over a grid of filters (after the orthogonal least squares of Chen, Billings
and Luo, 1989), by generalised least squares, under an information criterion that charges for the size of the
search. Squares, cubes and products are candidates too, so an input that acts only nonlinearly is found. They
serve the search alone: the surface learns the curves anew.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning.dynamics import Path
from streamcell.operators.learning.filter_search import best_filters
from streamcell.operators.learning.refit import Job
from streamcell.operators.learning.terms import Candidates, Regression, Term

Move = Callable[[list[Term]], list[Term]]

_MOST_TERMS, _MOST_PATHS_OF_INPUT, _MOST_ROUNDS = 26, 3, 3
_LEAST_GAIN = 0.012  # of the squared error: less is not worth a term, however many labels show it
_PAIRED_COLUMNS, _CURVED_COLUMNS = 24, 64  # up to which products and powers of unchosen inputs are tried
_PAIRED_PATHS = 6  # of the chosen ones, which are multiplied with every input
_CURSORY_LABELS = 160
_POOR, _FORESEEN = (
    0.3,
    0.3,
)  # a share of the labels' squares that is left; of a wild label's size that is predicted

# Minus twice the logarithms of priors and of odds.
_FILTER_CHARGE, _DEAD_TIME_CHARGE, _LIKENESS_CHARGE, _CURVE_CHARGE = 4.0, 3.0, 10.0, 5.0
_TIE, _CLEAR, _PLAUSIBLE = 1.0, 2.0, 5.0


class Finding(NamedTuple):
    paths: list[Path]
    dead_time_ranges: dict[Path, tuple[float, float]]
    error_ratio: float
    """Their squared error over that of the channels in use."""


def identify(job: Job) -> Finding:
    """The channels in use, less those that the labels do not need, or clearly better ones."""
    is_set_aside = job["is_set_aside"] > 0
    current = [
        Path(int(column), int(dead), lag) for column, dead, lag in job["paths"].tolist() if column >= 0
    ]
    if job["is_cursory"] and not _may_gain(job, [(path,) for path in current]):
        return Finding(current, {}, 1.0)
    search = _Search(job, ~is_set_aside)
    terms: list[Term] = [(path,) for path in current if not path.is_plain]
    for turn in range(2):
        if not (search.choose_noise(terms) and turn):
            terms = search.improved(terms)
    kept = terms if set(_paths(terms)) <= set(current) else search.among(current, terms)
    gained = search.cost(kept) - search.cost(terms)
    if search.squares(terms) > (1 - job["least_improvement"]) * search.squares(kept) or gained < _CLEAR:
        terms = kept
    data = search.data
    if is_set_aside.any() and search.squares(terms) > _POOR * data.total:
        # Labels that seemed wild may be the very upsets that show the dynamics.
        wider = _Search(job, np.ones(len(is_set_aside), bool))
        wider.choose_noise(terms)
        others = wider.improved(terms)
        if others and np.median(wider.data.foreseen(others, is_set_aside)) > _FORESEEN:
            return Finding(_paths(others), {}, wider.squares(others) / wider.squares(kept))
    paths = _paths(terms)
    if not paths or (all(path.is_plain for path in paths) and data.ridge_cost() < search.cost(terms)):
        # Many inputs each do a little, or none is known to do anything.
        paths = [Path(column) for column in range(data.n_columns)][: job["most_paths"]]
    ranges = {path: search.refined(terms, path)[1] for path in _paths(terms) if job["may_lag"][path.column]}
    return Finding(paths, ranges, search.squares(terms) / search.squares(kept))


def _may_gain(job: Job, lines: list[Term]) -> bool:
    """One step, on some of the labels, shows whether a search could gain enough."""
    count = len(job["labels"])
    stride = max(count // max(_CURSORY_LABELS, 4 * len(lines)), 1)
    search = _Search(job, (np.arange(count) % stride == 0) & (job["is_set_aside"] == 0))
    search.choose_noise(lines)
    steps = search.with_best_line(lines), search.with_best(lines, search.lagged_squares())
    return bool(min(map(search.squares, steps)) < (1 - job["least_improvement"] / 2) * search.squares(lines))


def _paths(terms: list[Term]) -> list[Path]:
    return sorted({path for term in terms for path in term})


class _Search:
    def __init__(self, job: Job, is_taken: NDArray[np.bool_]) -> None:
        self.data = Regression(job, is_taken)
        self._may_lag, self._is_stated = job["may_lag"] > 0, job["is_stated"] > 0
        self._most_paths, self._charge = job["most_paths"], job["term_charge"]
        self._finds_products = job["finds_products"]
        is_few = self.data.n_columns <= _CURVED_COLUMNS and self._finds_products
        self._curved = np.flatnonzero(~self._is_stated & bool(is_few)).tolist()
        self._known: dict[Any, Any] = {}

    def choose_noise(self, terms: list[Term]) -> bool:
        is_same = self.data.choose_noise(terms)
        self._known = self._known if is_same else {}
        return is_same

    def _once(self, key: Any, find: Callable[..., Any], *arguments: Any) -> Any:
        """The moves come back to the same sets of terms again and again."""
        if (find, key) not in self._known:
            self._known[find, key] = find(*arguments)
        return self._known[find, key]

    # The criterion

    def squares(self, terms: list[Term]) -> float:
        return self.data.fit(terms).squares

    def cost(self, terms: list[Term]) -> float:
        """About minus twice the logarithm of the posterior probability."""
        return float(self._once(frozenset(terms), self._cost, terms))

    def _cost(self, terms: list[Term]) -> float:
        count, size, paths = self.data.count, len(terms), _paths(terms)
        if size + 4 > count:
            return math.inf
        charge = 2 * math.log(self.data.n_columns) * len({path.column for path in paths})
        charge += sum(self._filter_charge(path) for path in paths if not path.is_plain) + size * max(
            math.log(count), _LEAST_GAIN * count
        )
        charge += _CURVE_CHARGE * sum(len(term) > 1 for term in terms)
        charge *= self._charge * (1 + 2 * size / (count - size))
        return float(count * math.log(self.squares(terms)) + charge)

    def _filter_charge(self, path: Path) -> float:
        """A dead time that is long beside its lag is one of very many. One that changes little needs clear proof."""
        length = math.log1p(path.dead_time / (3 + path.time_constant / 2))
        return _FILTER_CHARGE + _DEAD_TIME_CHARGE * length + _LIKENESS_CHARGE * self.data.likeness(path) ** 4

    # The moves

    def improved(self, terms: list[Term]) -> list[Term]:
        """A local minimum of the cost."""
        for turn in range(_MOST_ROUNDS):
            before = self.cost(terms)
            terms = self._pruned(self._grown(terms, self.with_best_line, self._with_best_curve))
            for path in _paths(terms):
                terms = min(terms, self.refined(terms, path)[0], key=self.cost)
            for path in _paths(terms):
                # Another input may do better, or one filter in place of two.
                others = [term for term in terms if path not in term]
                twins = [other for other in _paths(others) if other.column == path.column]
                swaps = [self.refined(others, twin)[0] for twin in twins]
                swaps += [self.with_best_line(others)] if turn == 0 and (path,) in terms else []
                terms = min([terms, *swaps], key=self.cost)
            terms = self._pruned(terms)
            if self.cost(terms) > before - 10:
                break
        return terms

    def among(self, paths: list[Path], terms: list[Term]) -> list[Term]:
        """The best terms of these channels only, starting from those of `terms`."""
        lines, free = self.data.lines(paths), [path for path in paths if not self._is_stated[path.column]]
        free = free[: _CURVED_COLUMNS * bool(self._finds_products)]
        curves = self.data.curves(free, len(free) * (len(free) <= _PAIRED_COLUMNS), len(free))
        start = [term for term in terms if set(term) <= set(paths)]
        return self._pruned(
            self._grown(
                start, lambda own: self.with_best(own, lines), lambda own: self.with_best(own, curves)
            )
        )

    def _grown(self, terms: list[Term], with_line: Move, with_curve: Move) -> list[Term]:
        """It looks one step past a rise, since two inputs may only show together."""
        best, rises = terms, 0
        while rises < 2 and len(terms) < min(_MOST_TERMS, self.data.count // 3):
            options = [with_line(terms)]
            if self._finds_products and self.cost(options[0]) > self.cost(terms) - 0.1 * self.data.count:
                options.append(with_curve(terms))
            options = [
                each for each in options if len(each) > len(terms) and len(_paths(each)) <= self._most_paths
            ]
            if not options:
                break
            terms = min(options, key=self.cost)
            best, rises = (terms, 0) if self.cost(terms) < self.cost(best) else (best, rises + 1)
        return best

    def _pruned(self, terms: list[Term]) -> list[Term]:
        while terms:
            options = ([term for term in terms if term != weak] for weak in self.data.least_useful(terms)[:3])
            fewer = min(options, key=self.cost)
            if self.cost(fewer) > self.cost(terms):
                break
            terms = fewer
        return terms

    def with_best(self, terms: list[Term], *banks: Candidates) -> list[Term]:
        options = []
        for bank in banks:
            gains = self.data.gains(terms, bank)
            if gains.any():
                options.append([*terms, bank.term(int(gains.argmax()))])
        return min(options, key=self.cost, default=terms)

    def with_best_line(self, terms: list[Term]) -> list[Term]:
        return list(self._once(frozenset(terms), self._with_best_line, terms))

    def _with_best_line(self, terms: list[Term]) -> list[Term]:
        data, gains = self.data, self.data.filter_gains(terms)
        gains[~self._may_lag, 1:] = 0
        taken = np.bincount([path.column for path in _paths(terms)], minlength=data.n_columns)
        gains[taken >= np.where(self._is_stated, 1, _MOST_PATHS_OF_INPUT)] = 0
        column, place = np.unravel_index(gains.argmax(), gains.shape)
        if not gains[column, place] > 0:
            return terms
        path = data.grid.path(int(column), int(place))
        options = [self.refined([*terms, (path,)], path)[0], [*terms, (Path(int(gains[:, 0].argmax())),)]]
        return min(options[: 1 + (gains[:, 0].max() > 0)], key=self.cost)

    def lagged_squares(self) -> Candidates:
        columns = [column for column in self._curved if self._may_lag[column]]
        found: Candidates = self._once(None, self.data.lagged_squares, columns)
        return found

    def _with_best_curve(self, terms: list[Term]) -> list[Term]:
        """Of the chosen channels, and of inputs that may have no linear effect at all."""
        plain, curves = list(map(Path, self._curved)), self.data.curves
        chosen = [path for path in _paths(terms) if not self._is_stated[path.column]]
        paths = chosen + [path for path in plain if path not in chosen]
        return self.with_best(
            terms,
            self._once((*chosen, 0), curves, chosen, len(chosen), len(chosen)),
            self._once((*chosen, 1), curves, paths, min(len(chosen), _PAIRED_PATHS), len(paths)),
            self._once(None, curves, plain, len(plain) * (len(plain) <= _PAIRED_COLUMNS), len(plain)),
            self.lagged_squares(),
        )

    def refined(self, terms: list[Term], path: Path) -> tuple[list[Term], tuple[float, float]]:
        """One Gauss-Newton step in a channel's filter, and the dead times that do about as well."""
        own, others = [term for term in terms if path in term], [term for term in terms if path not in term]
        if not (own and self._may_lag[path.column]):
            return terms, (path.dead_time, path.dead_time)
        is_line = own == [(path,)]
        key = frozenset(others if is_line else terms), path.column if is_line else path
        best, earliest, latest = self._once(key, self._best_filter, [] if is_line else terms, others, path)
        moved = [tuple(sorted(best if each == path else each for each in term)) for term in terms]
        return list(dict.fromkeys(moved)), (min(earliest, path.dead_time), max(latest, path.dead_time))

    def _best_filter(self, curved: list[Term], others: list[Term], path: Path) -> tuple[Path, float, float]:
        """`curved` is all terms if the channel is in a product, and otherwise empty."""
        data = self.data
        bins, target, basis = data.bins[:, path.column], data.target, data.fit(others).basis
        if curved:
            slope, part = np.zeros(len(target)), np.zeros(len(target))
            for term, weight in zip(curved, data.weights(curved), strict=True):
                if path in term:
                    rest = term[: term.index(path)] + term[term.index(path) + 1 :]
                    slope += weight * term.count(path) * data.product(rest)
                    part += weight * data.product(term)
            bins = data.whiten(data.snapshots[:, path.column] * slope[:, None].astype(np.float32))
            target = target - data.whiten(part - slope * data.channel(path))
        target, basis32 = target - (basis @ target) @ basis, basis.astype(np.float32)
        bins = bins - basis32.T @ (basis32 @ bins)
        gram, moments = (bins.T @ bins).astype(float), (target.astype(np.float32) @ bins).astype(float)
        total, found = target @ target + data.floor, best_filters(gram, moments, data.edges)
        explained = np.append(found[:, 0], moments[0] ** 2 / (gram[0, 0] + 1e-8 * gram.trace() + 1e-30))
        costs = data.count * np.log(np.maximum(total - explained, 1e-6 * total + 1e-30))
        plain, costs, place = costs[-1], costs[:-1], int(costs[:-1].argmin())
        # Labels that keep step with an input's moves cannot tell some dead times apart. The middle one errs least.
        ties = np.flatnonzero(costs < costs[place] + _TIE)
        place = int(ties[len(ties) // 2]) if ties[-1] - ties[0] < len(ties) else place
        best = Path(path.column, int(found[place, 1]), found[place, 2].item())
        likely = found[costs < costs[place] + _PLAUSIBLE, 1]
        if plain < costs[place] + self._charge * self._filter_charge(best):
            best = Path(path.column)
        return best, float(likely.min()), float(likely.max())
