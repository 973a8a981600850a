"""The regression in which a search tries its terms: their columns, whitened, and what they leave of the labels."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from streamcell.operators.learning.archive import bin_edges, path_weights
from streamcell.operators.learning.dynamics import Path
from streamcell.operators.learning.evidence import best_ridge
from streamcell.operators.learning.filter_search import coarse_grid
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.refit import Job
from streamcell.operators.learning.whitening import Whitening

Term = tuple[Path, ...]
"""The product of these channels."""

_EXACT = 2e-5  # of the labels' variance: bins and float32 cannot tell smaller errors apart
_CLIP = 3  # standard deviations, of a factor in a product


class Fit(NamedTuple):
    basis: Floats
    """Orthonormal rows that span the terms."""
    residual: Floats
    squares: float
    losses: Floats
    """What leaving out each term would add to `squares`."""


class Candidates(NamedTuple):
    """Many terms at once. Each column of `factors` holds one's places in `paths`, filled up with -1."""

    paths: list[Path]
    factors: NDArray[np.intp]
    white: NDArray[np.float32]
    norms: NDArray[np.float32]

    def term(self, at: int) -> Term:
        return tuple(sorted(self.paths[place] for place in self.factors[:, at].tolist() if place >= 0))


class Regression:
    def __init__(self, job: Job, is_taken: NDArray[np.bool_]) -> None:
        labels, rows = job["labels"][is_taken], job["rows"][is_taken]
        self.snapshots, self.n_columns = _standardised(job["snapshots"][is_taken]), job["snapshots"].shape[2]
        self._labels = (labels - labels.mean()) / (float(labels.std()) or 1.0)
        intervals, is_first = (
            np.abs(np.diff(rows, prepend=0)),
            np.diff(job["stretches"][is_taken], prepend=-1) != 0,
        )
        intervals = np.where(
            is_first, math.inf, intervals / np.median(np.append(intervals[~is_first], 1)).clip(1)
        )
        self.reach = job["reach"]
        self.edges, self.grid = bin_edges(self.reach, self.n_columns), coarse_grid(self.reach, self.n_columns)
        self.whiten = Whitening(intervals)
        self.count = self.whiten.count
        self._channels: dict[Path, NDArray[Any]] = {}
        self._white: dict[Term, Floats] = {}

    def choose_noise(self, terms: list[Term]) -> bool:
        """Fit the offset's model to what `terms` leave. True if it is as it was."""
        whiten = self.whiten.fitted(self._table(terms, self.product).T, self._labels)
        if self._white and whiten.model == self.whiten.model:
            return True
        self.whiten, self.target = whiten, whiten(self._labels).astype(float)
        self._white, self.bins = {(): self.target}, whiten(self.snapshots)
        self._fits: dict[frozenset[Term], tuple[list[Term], Fit]] = {}
        self.total = float(self.target @ self.target)
        self.floor = _EXACT * self.total + 1e-30
        self._norms = np.stack([_squares(bins @ self.grid.weights) for bins in self.bins.transpose(1, 0, 2)])
        return False

    def channel(self, path: Path) -> Floats:
        if path not in self._channels:
            self._channels[path] = self.snapshots[:, path.column] @ path_weights(self.edges, path)
        return self._channels[path]

    def likeness(self, path: Path) -> float:
        """The share of a channel's variance that its plain input explains."""
        filtered, plain = self.white((path,)), self.white((Path(path.column),))
        return float((filtered @ plain) ** 2 / ((filtered @ filtered) * (plain @ plain) + 1e-300))

    def product(self, term: Term) -> Any:
        if len(term) == 1:
            return self.channel(term[0])
        return math.prod(np.minimum(np.maximum(self.channel(path), -_CLIP), _CLIP) for path in term)

    def white(self, term: Term) -> Floats:
        if term not in self._white:
            self._white[term] = self.whiten(self.product(term)).astype(float)
        return self._white[term]

    def _table(self, terms: list[Term] | list[Path], row: Any) -> Floats:
        return np.array(list(map(row, terms))).reshape(-1, len(self._labels))

    def fit(self, terms: list[Term]) -> Fit:
        return self._fitted(terms)[1]

    def least_useful(self, terms: list[Term]) -> list[Term]:
        terms, fit = self._fitted(terms)
        return [terms[at] for at in fit.losses.argsort().tolist()]

    def weights(self, terms: list[Term]) -> list[float]:
        return list(np.linalg.lstsq(self._table(terms, self.white).T, self.target)[0].tolist())

    def _fitted(self, terms: list[Term]) -> tuple[list[Term], Fit]:
        key = frozenset(terms)
        if key not in self._fits:
            table = self._table(terms, self.white)
            gram = table @ table.T
            diagonal = gram.ravel()[:: len(terms) + 1]
            diagonal += 1e-10 * diagonal + 1e-20
            # NumPy's own wrappers cost five times what these small factors do.
            inverse = lapack.dtrtri(lapack.dpotrf(gram, lower=1)[0], lower=1)[0] if terms else gram
            basis = inverse @ table
            explained = basis @ self.target
            residual = self.target - explained @ basis
            losses = (explained @ inverse) ** 2 / ((inverse * inverse).sum(axis=0) + 1e-300)
            self._fits[key] = terms, Fit(basis, residual, float(residual @ residual) + self.floor, losses)
        return self._fits[key]

    def filter_gains(self, terms: list[Term]) -> Floats:
        """[column, filter of the grid]: how much each would lower the squared error."""
        fit = self.fit(terms)
        products = np.vstack([fit.basis, fit.residual], dtype=np.float32) @ self.bins.reshape(
            len(self.bins), -1
        )
        products = (products.reshape(-1, self.bins.shape[2]) @ self.grid.weights).reshape(
            -1, *self._norms.shape
        )
        return _gains(products, self._norms)

    def gains(self, terms: list[Term], candidates: Candidates) -> Floats:
        fit = self.fit(terms)
        return _gains(
            np.vstack([fit.basis, fit.residual], dtype=np.float32) @ candidates.white, candidates.norms
        )

    def lines(self, paths: list[Path]) -> Candidates:
        return self._candidates(paths, np.arange(len(paths))[None], self._table(paths, self.channel).T)

    def curves(self, paths: list[Path], paired: int, partners: int) -> Candidates:
        """Squares and cubes, and the products of the first `paired` paths with the first `partners`."""
        factors = _curve_factors(len(paths), paired, partners)
        values = np.ones((len(paths) + 1, len(self._labels)), np.float32)
        values[:-1] = self._table(paths, self.channel).clip(-_CLIP, _CLIP)
        return self._candidates(
            paths, factors, (values[factors[0]] * values[factors[1]] * values[factors[2]]).T
        )

    def lagged_squares(self, columns: list[int]) -> Candidates:
        # A quick input shows only at its very dead time, so few inputs get every filter.
        stride = 1 + len(columns) // 6
        weights = self.grid.weights[:, 1::stride]
        values = self.snapshots[:, columns].reshape(-1, len(weights)) @ weights
        paths = _lagged_paths(self.reach, self.n_columns, tuple(columns), stride)
        factors = np.tile(np.arange(len(paths)), (2, 1))
        return self._candidates(paths, factors, values.reshape(len(self._labels), -1) ** 2)

    def _candidates(self, paths: list[Path], factors: NDArray[np.intp], values: NDArray[Any]) -> Candidates:
        white = self.whiten(values)
        return Candidates(paths, factors, white, _squares(white))

    def foreseen(self, terms: list[Term], is_hidden: NDArray[np.bool_]) -> Floats:
        """For each hidden label, the share of its distance from the others that a fit to those predicts."""
        table = np.column_stack([self._table(terms, self.product).T, self._labels])
        table -= table[~is_hidden].mean(axis=0)
        weights = np.linalg.lstsq(table[~is_hidden, :-1], table[~is_hidden, -1], rcond=1e-4)[0]
        shares: Floats = table[is_hidden, :-1] @ weights / (table[is_hidden, -1] + 1e-30)
        return shares

    def ridge_cost(self) -> float:
        """Minus twice the logarithm of the evidence for all plain inputs under a common prior."""
        plain = self.bins[:, :, 0].astype(float)
        # A wide table has the same evidence as its leading components, which are far fewer.
        plain = plain if self.n_columns <= len(plain) else np.linalg.qr(plain.T).R.T
        return best_ridge(plain, self.target, self.count, self.floor)[1]


@functools.lru_cache(maxsize=256)
def _curve_factors(count: int, paired: int, partners: int) -> NDArray[np.intp]:
    powers = [(at, at, last) for at in range(count) for last in (-1, at)]
    pairs = [(a, b, -1) for a, b in itertools.combinations(range(partners), 2) if a < paired]
    return np.array(powers + pairs, np.intp).reshape(-1, 3).T


@functools.lru_cache(maxsize=16)
def _lagged_paths(reach: int, n_columns: int, columns: tuple[int, ...], stride: int) -> list[Path]:
    grid = coarse_grid(reach, n_columns)
    return [
        grid.path(column, place) for column in columns for place in range(1, len(grid.dead_times), stride)
    ]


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


def _gains(products: NDArray[Any], norms: NDArray[Any]) -> Floats:
    """From the candidates' products with a basis and, last, the residual. One that the basis repeats gains nothing."""
    left = norms - _squares(products[:-1])
    gains = np.zeros(left.shape)
    np.divide(products[-1] ** 2, left, out=gains, where=left > 1e-4 * norms + 1e-12)
    return gains
