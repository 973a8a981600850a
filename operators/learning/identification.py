"""Finds which inputs matter, and through what dead times and time constants.

It is stepwise regression with swaps over a grid of filters (after the orthogonal least squares of Chen, Billings
and Luo, 1989), by generalised least squares, under an information criterion that charges for the size of the
search. Squares, cubes and products are candidates too, so an input that acts only nonlinearly is found. They
serve the search alone: the surface learns the curves anew.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.jit import lean
from streamcell.operators.learning.archive import bin_edges, bin_weights
from streamcell.operators.learning.dynamics import Path
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.refit import Job
from streamcell.operators.learning.whitening import Whitening

Term = tuple[Path, ...]
"""The product of these channels."""

_MOST_TERMS, _MOST_PATHS_OF_INPUT, _MOST_ROUNDS = 26, 3, 3
_LONGEST_DEAD_TIME = 0.75  # of the reach
_DISTINCT_FILTERS = 60  # of one input, as the criterion counts them
_LEAST_GAIN = 0.012  # of the squared error: less is not worth a term, however many labels show it
_EXACT = 2e-5  # of the labels' variance: bins and float32 cannot tell smaller errors apart
_PAIRED_COLUMNS, _CURVED_COLUMNS = 24, 64  # up to which products and powers of unchosen inputs are tried


class Finding(NamedTuple):
    paths: list[Path]
    dead_time_ranges: dict[Path, tuple[float, float]]
    error_ratio: float
    """Their squared error over that of the channels in use."""


class Grid(NamedTuple):
    dead_times: Floats
    time_constants: Floats
    weights: NDArray[np.float32]

    def path(self, column: int, place: int) -> Path:
        return Path(column, int(self.dead_times[place]), float(self.time_constants[place]))


def identify(job: Job) -> Finding:
    """The channels in use, less those that the labels do not need, or clearly better ones."""
    search, current = _Search(job), [Path(int(c), int(d), t) for c, d, t in job["paths"].tolist() if c >= 0]
    terms: list[Term] = [(path,) for path in current if not path.is_plain]
    if job["is_cursory"]:
        # One step shows whether a search could gain enough.
        lines: list[Term] = [(path,) for path in current]
        search.choose_noise(lines)
        steps = search.with_best_line(lines, None), search.with_best_lagged_square(lines)
        if min(map(search.squares, steps)) > (1 - job["least_improvement"] / 2) * search.squares(lines):
            return Finding(current, {}, 1.0)
        search.forget_noise()
    for _ in range(2):
        is_same = search.choose_noise(terms)
        terms = terms if is_same else search.improved(terms)
    kept = search.improved([term for term in terms if set(term) <= set(current)], among=current)
    gained = search.cost(kept) - search.cost(terms)
    if search.squares(terms) > (1 - job["least_improvement"]) * search.squares(kept) or gained < 2:
        terms = kept
    paths = _paths(terms)
    if not paths or (all(path.is_plain for path in paths) and search.ridge_cost() < search.cost(terms)):
        # Many inputs each do a little, or none is known to do anything.
        paths = [Path(column) for column in range(search.n_columns)][: job["most_paths"]]
    ranges = {path: search.refined(terms, path)[1] for path in _paths(terms) if job["may_lag"][path.column]}
    return Finding(paths, ranges, search.squares(terms) / search.squares(kept))


def _paths(terms: list[Term]) -> list[Path]:
    return sorted({path for term in terms for path in term})


@functools.cache
def _coarse_grid(reach: int, n_columns: int) -> Grid:
    """To choose from. It begins with the plain input."""
    edges = bin_edges(reach, n_columns)
    lags = [int(lag) for lag in (edges[:-1] + edges[1:] - 1) // 2 if lag <= _LONGEST_DEAD_TIME * reach]
    pairs = [(lag, 0.0) for lag in lags]
    for time_constant in np.geomspace(2.5, reach / 5, 4 if reach <= 1024 else 7).tolist():
        last = -math.inf
        for lag in lags:
            if lag - last >= max(0.6 * time_constant, 0.15 * lag):
                pairs.append((last := lag, time_constant))
    dead_times, time_constants = np.array(pairs, float).T
    weights = bin_weights(edges, dead_times, time_constants)
    return Grid(dead_times, time_constants, np.where(weights > 1e-9, weights, 0).astype(np.float32))


@functools.cache
def _time_constants(reach: int) -> Floats:
    return np.append(0.0, np.geomspace(0.5, reach / 3, 47).round(2))


@lean
def _best_filters(
    gram: Floats,
    moments: Floats,
    edges: NDArray[np.int64],
    time_constants: Floats,
    found: Floats,
    pulls: Floats,
) -> None:
    """For each bin, the filter with its dead time there that explains most: [what it explains, dead time, lag].

    A filter is its first bin plus a share of the filter that starts at the next, so one pass scores all dead times.
    """
    bins, floor = len(moments), 0.0
    for each in range(bins):
        floor += 1e-8 * gram[each, each] + 1e-30
    for time_constant in time_constants:
        kept, norm, moment = math.exp(-1.0 / time_constant), 0.0, 0.0
        for each in range(bins - 1, -1, -1):
            width, later_norm, later_moment = edges[each + 1] - edges[each], norm, moment
            places = min(width, 3) if time_constant else 1
            for place in range(places - 1, -1, -1):
                skipped = width * place // places
                older = kept ** (width - skipped) if each < bins - 1 else 0.0
                own = 1.0 - older
                norm = (
                    own * own * gram[each, each]
                    + 2.0 * own * older * pulls[each]
                    + older * older * later_norm
                )
                moment = own * moments[each] + older * later_moment
                if moment * moment > found[each, 0] * (norm + floor):
                    found[each, 0], found[each, 2] = moment * moment / (norm + floor), time_constant
                    found[each, 1] = edges[each] + (skipped if time_constant else (width - 1) // 2)
            for other in range(each):
                pulls[other] = own * gram[each, other] + older * pulls[other]


class _Search:
    def __init__(self, job: Job) -> None:
        self._snapshots, self.n_columns = _standardised(job["snapshots"]), job["snapshots"].shape[2]
        self._unit = float(job["labels"].std()) or 1.0
        self._labels = (job["labels"] - job["labels"].mean()) / self._unit
        self._edges = bin_edges(job["reach"], self.n_columns)
        self._coarse, self._charge = _coarse_grid(job["reach"], self.n_columns), job["term_charge"]
        self._may_lag, self._is_stated = job["may_lag"] > 0, job["is_stated"] > 0
        self._most_paths, self._finds_products = job["most_paths"], job["finds_products"]
        self._whiten = Whitening(job["intervals"])
        self._target: Floats = self._labels
        self._values: dict[Path, Floats] = {}
        self._white: dict[Term, Floats] = {}

    def choose_noise(self, terms: list[Term]) -> bool:
        """Fit the offset's model to what `terms` leave. True if it is as it was."""
        whiten = self._whiten.fitted(self._table(terms), self._labels)
        target = whiten(self._labels).astype(float)
        if self._white and np.array_equal(target, self._target):
            return True
        self._whiten, self._target, self._white = whiten, target, {(): target}
        self._projections: dict[frozenset[Term], tuple[Floats, Floats]] = {}
        self._costs: dict[frozenset[Term], float] = {}
        self._total = float(target @ target)
        self._bins = whiten(self._snapshots)
        self._norms = np.stack(
            [_squares(bins @ self._coarse.weights) for bins in self._bins.transpose(1, 0, 2)]
        )
        self._curves: tuple[list[Term], NDArray[np.float32]] | None = None
        return False

    def forget_noise(self) -> None:
        self._white = {}

    # The criterion

    def squares(self, terms: list[Term]) -> float:
        residual = self._project(terms)[1]
        return float(residual @ residual + _EXACT * self._total + 1e-30)

    def cost(self, terms: list[Term]) -> float:
        """About minus twice the logarithm of the posterior probability."""
        key = frozenset(terms)
        if key not in self._costs:
            self._costs[key] = self._cost(terms)
        return self._costs[key]

    def _cost(self, terms: list[Term]) -> float:
        count, size = self._whiten.count, len(terms)
        if size + 4 > count:
            return math.inf
        charge, columns = 0.0, set()
        for path in _paths(terms):
            charge += 2 * math.log(self.n_columns) * (path.column not in columns)
            charge += 2 * math.log(_DISTINCT_FILTERS) * (not path.is_plain)
            columns.add(path.column)
        charge += sum(max(math.log(count), _LEAST_GAIN * count) + 5.0 * (len(term) > 1) for term in terms)
        return float(
            count * math.log(self.squares(terms)) + self._charge * charge * (1 + 2 * size / (count - size))
        )

    def ridge_cost(self) -> float:
        """That of all plain inputs under a common prior."""
        left, sizes, _ = np.linalg.svd(self._bins[:, :, 0].astype(float), full_matrices=False)
        shrunk = 1 + np.outer(np.logspace(-2, 5, 15) / (np.mean(sizes**2) + 1e-30), sizes**2)
        total = (1 + _EXACT) * self._total + 1e-30
        squares = total - (1 - 1 / shrunk) @ (self._target @ left) ** 2
        return float(
            np.min(self._whiten.count * np.log(np.maximum(squares, 1e-30)) + np.log(shrunk).sum(axis=1))
        )

    # The moves

    def improved(self, terms: list[Term], among: list[Path] | None = None) -> list[Term]:
        """A local minimum of the cost. With `among`, of those channels only."""
        for turn in range(1 if among is not None else _MOST_ROUNDS):
            before, is_first = self.cost(terms), turn == 0
            terms = self._pruned(self._grown(terms, among))
            for path in _paths(terms) if among is None else ():
                terms = min(terms, self.refined(terms, path)[0], key=self.cost)
            for path in _paths(terms) if among is None else ():
                # Another input may do better, or one filter in place of two.
                others = [term for term in terms if path not in term]
                twins = [other for other in _paths(others) if other.column == path.column]
                swaps = [self.refined(others, twin)[0] for twin in twins]
                swaps += [self.with_best_line(others, None)] if is_first and (path,) in terms else []
                terms = min([terms, *swaps], key=self.cost)
            terms = self._pruned(terms)
            if self.cost(terms) > before - 10:
                break
        return terms

    def _grown(self, terms: list[Term], among: list[Path] | None) -> list[Term]:
        """It looks one step past a rise, since two inputs may only show together."""
        best, rises = terms, 0
        while rises < 2 and len(terms) < min(_MOST_TERMS, self._whiten.count // 3):
            options = [self.with_best_line(terms, among)]
            if self._finds_products and self.cost(options[0]) > self.cost(terms) - 0.1 * self._whiten.count:
                options.append(self._with_best_curve(terms, among))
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
            table = self._white_table(terms)
            gram = table.T @ table
            inverse = np.linalg.inv(gram + np.diag(1e-10 * gram.diagonal() + 1e-20))
            losses = (inverse @ (self._target @ table)) ** 2 / (inverse.diagonal() + 1e-300)
            fewer = min(
                (terms[:at] + terms[at + 1 :] for at in np.argsort(losses)[:3].tolist()), key=self.cost
            )
            if self.cost(fewer) > self.cost(terms):
                break
            terms = fewer
        return terms

    def with_best_line(self, terms: list[Term], among: list[Path] | None) -> list[Term]:
        if among is not None:
            lines: list[Term] = [(path,) for path in among]
            return self._with_best(terms, lines, self._white_table(lines))
        basis, residual = self._project(terms)
        products = np.column_stack([basis, residual]).T.astype(np.float32) @ self._bins.reshape(
            len(residual), -1
        )
        products = (products.reshape(-1, self._bins.shape[2]) @ self._coarse.weights).reshape(
            -1, *self._norms.shape
        )
        gains = _gains(products[-1], self._norms, _squares(products[:-1]))
        gains[~self._may_lag, 1:] = 0
        taken = np.bincount([path.column for path in _paths(terms)], minlength=self.n_columns)
        gains[taken >= np.where(self._is_stated, 1, _MOST_PATHS_OF_INPUT)] = 0
        column, place = np.unravel_index(gains.argmax(), gains.shape)
        if not gains[column, place] > 0:
            return terms
        path = self._coarse.path(int(column), int(place))
        options = [self.refined([*terms, (path,)], path)[0], [*terms, (Path(int(gains[:, 0].argmax())),)]]
        return min(options[: 1 + (gains[:, 0].max() > 0)], key=self.cost)

    def with_best_lagged_square(self, terms: list[Term]) -> list[Term]:
        others, white = self._curves = self._curves or self._unchosen_curves()
        lagged = [at for at, term in enumerate(others) if not term[0].is_plain]
        return self._with_best(terms, [others[at] for at in lagged], white[:, lagged])

    def _with_best_curve(self, terms: list[Term], among: list[Path] | None) -> list[Term]:
        chosen = [path for path in _paths(terms) if not self._is_stated[path.column]]
        unchosen = [
            path for path in self._plain_paths() if path not in chosen and (among is None or path in among)
        ]
        curves = [*itertools.combinations_with_replacement(chosen, 2), *((path,) * 3 for path in chosen)]
        curves += [tuple(sorted(pair)) for pair in itertools.product(chosen[:6], unchosen)]
        others, white = self._curves = self._curves or self._unchosen_curves()
        allowed = [at for at, term in enumerate(others) if among is None or set(term) <= set(among)]
        table = np.column_stack([self._whiten(self._table(curves)), white[:, allowed]])
        return self._with_best(terms, curves + [others[at] for at in allowed], table)

    def _with_best(self, terms: list[Term], candidates: list[Term], white: NDArray[Any]) -> list[Term]:
        basis, residual = self._project(terms)
        gains = _gains(residual @ white, _squares(white), _squares(basis.T @ white))
        return min(
            ([*terms, candidates[at]] for at in np.argsort(-gains)[:3] if gains[at] > 0),
            key=self.cost,
            default=terms,
        )

    def refined(self, terms: list[Term], path: Path) -> tuple[list[Term], tuple[float, float]]:
        """One Gauss-Newton step in a channel's filter, and the dead times that do about as well."""
        own, others = [term for term in terms if path in term], [term for term in terms if path not in term]
        if not (own and self._may_lag[path.column]):
            return terms, (path.dead_time, path.dead_time)
        bins, target = self._bins[:, path.column], self._target
        basis = self._project(others)[0]
        if own != [(path,)]:
            weights = np.linalg.lstsq(self._white_table(terms), target)[0]
            slope, part = np.zeros(len(target)), np.zeros(len(target))
            for term, weight in zip(terms, weights.tolist(), strict=True):
                if path in term:
                    rest = term[: term.index(path)] + term[term.index(path) + 1 :]
                    slope += weight * term.count(path) * self._product(rest)
                    part += weight * self._product(term)
            bins = self._whiten(self._snapshots[:, path.column] * slope[:, None].astype(np.float32))
            target = target - self._whiten(part - slope * self._channel(path))
        target, known = target - basis @ (target @ basis), basis.T.astype(np.float32) @ bins
        bins = bins - basis.astype(np.float32) @ known
        gram, moments = (bins.T @ bins).astype(float), (target.astype(np.float32) @ bins).astype(float)
        total, found = target @ target + _EXACT * self._total, np.zeros((len(moments), 3))
        _best_filters(
            gram, moments, self._edges, _time_constants(self._edges[-1]), found, np.zeros(len(moments))
        )
        found = found[self._edges[:-1] <= _LONGEST_DEAD_TIME * self._edges[-1]]
        explained = np.append(found[:, 0], moments[0] ** 2 / (gram[0, 0] + 1e-8 * gram.trace() + 1e-30))
        *costs, plain = (
            self._whiten.count * np.log(np.maximum(total - explained, 1e-6 * total + 1e-30))
        ).tolist()
        least, place = min(zip(costs, range(len(costs)), strict=True))
        likely = found[np.array(costs) < least + 5, 1]
        best = Path(path.column, int(found[place, 1]), float(found[place, 2]))
        if plain < least + 2 * math.log(_DISTINCT_FILTERS) * self._charge:
            best = Path(path.column)
        moved = [tuple(sorted(best if each == path else each for each in term)) for term in terms]
        bounds = min(float(likely.min()), path.dead_time), max(float(likely.max()), path.dead_time)
        return list(dict.fromkeys(moved)), bounds

    # Columns

    def _plain_paths(self) -> list[Path]:
        columns = np.flatnonzero(~self._is_stated).tolist() if self.n_columns <= _CURVED_COLUMNS else []
        return list(map(Path, columns))

    def _unchosen_curves(self) -> tuple[list[Term], NDArray[np.float32]]:
        """Of inputs that may have no linear effect at all."""
        plain = self._plain_paths() if self._finds_products else []
        terms: list[Term] = [(path,) * power for path in plain for power in (2, 3)]
        terms += itertools.combinations(plain, 2) if len(plain) <= _PAIRED_COLUMNS else []
        tables, places = [self._table(terms)], np.arange(1, len(self._coarse.dead_times))
        # A quick input shows only at its very dead time, so few inputs get every filter.
        places = places[:: 1 + len(plain) // 6]
        for column in (path.column for path in plain if self._may_lag[path.column]):
            tables.append((self._snapshots[:, column] @ self._coarse.weights[:, places]) ** 2)
            terms += [(self._coarse.path(column, place),) * 2 for place in places.tolist()]
        return terms, self._whiten(np.column_stack(tables))

    def _channel(self, path: Path) -> Floats:
        if path not in self._values:
            weights = bin_weights(self._edges, np.array([path.dead_time]), np.array([path.time_constant]))
            self._values[path] = self._snapshots[:, path.column] @ weights[:, 0]
        return self._values[path]

    def _product(self, term: Term) -> Any:
        return (
            math.prod(self._channel(path).clip(-3, 3) for path in term)
            if len(term) > 1
            else math.prod(map(self._channel, term))
        )

    def _table(self, terms: list[Term]) -> Floats:
        return np.array(list(map(self._product, terms))).reshape(-1, len(self._labels)).T

    def _white_table(self, terms: list[Term]) -> Floats:
        for term in terms:
            if term not in self._white:
                self._white[term] = self._whiten(self._product(term)).astype(float)
        return np.array([self._white[term] for term in terms]).reshape(-1, len(self._labels)).T

    def _project(self, terms: list[Term]) -> tuple[Floats, Floats]:
        """An orthonormal basis of the terms, and what they leave of the labels."""
        key = frozenset(terms)
        if key not in self._projections:
            table = self._white_table(terms)
            gram = table.T @ table
            factor = np.linalg.cholesky(gram + np.diag(1e-10 * gram.diagonal() + 1e-20))
            basis = table @ np.linalg.inv(factor).T
            self._projections[key] = basis, self._target - basis @ (self._target @ basis)
        return self._projections[key]


def _standardised(snapshots: NDArray[np.float32]) -> NDArray[np.float32]:
    """As [label, column, bin], scaled by quantiles. What is not known counts as the median."""
    sample = np.sort(snapshots[:, :: max(snapshots.shape[1] // 3, 1)].reshape(-1, snapshots.shape[2]), axis=0)
    last, columns = np.maximum((~np.isnan(sample)).sum(axis=0) - 1, 0), np.arange(sample.shape[1])
    least, low, median, high, most = (
        sample[(last * q).astype(int), columns].astype(float) for q in (0, 0.02, 0.5, 0.98, 1)
    )
    spread = np.where(high > low, high - low, most - least) / 4
    scale = np.divide(1, spread, out=np.zeros(len(spread)), where=spread > 1e-6 * np.abs(median) + 1e-30)
    with np.errstate(over="ignore", invalid="ignore"):
        standard = (snapshots - median.astype(np.float32)) * scale.astype(np.float32)
    np.clip(standard, -8, 8, out=standard)
    standard[np.isnan(standard)] = 0
    return np.ascontiguousarray(standard.transpose(0, 2, 1))


def _squares(table: NDArray[Any]) -> Any:
    return np.einsum("n...,n...->...", table, table)


def _gains(products: NDArray[Any], norms: NDArray[Any], explained: NDArray[Any]) -> Any:
    """How much each candidate would lower the squared error. One that the terms all but repeat gains nothing."""
    left = norms - explained
    return np.divide(products**2, left, out=np.zeros(left.shape), where=left > 1e-4 * norms + 1e-12)
