"""One region's interpolating network, trained by HDH or, for nodes on a grid, by QHDH."""

# mypy: warn-return-any=False

import functools
from dataclasses import dataclass

import numpy as np

from streamcell.operators.learning.learner import Floats
from streamcell.operators.rbf.published import kernels

# A node: the mean of its labels, how many there were, their least and greatest, its radius and weight, and
# then its inputs.
LABEL, LABELS, LEAST, GREATEST, RADIUS, WEIGHT, INPUTS = range(7)


@dataclass(frozen=True)
class Method:
    on_grid: bool
    shape: int
    q: float
    alpha: float
    tolerance: float


def new_nodes(inputs: Floats, labels: Floats) -> Floats:
    zeros = np.zeros(len(labels))
    return np.column_stack([labels, zeros + 1, labels, labels, zeros, zeros, inputs])


def rounding(inputs: Floats) -> Floats:
    """For each input, the difference below which two values count as one."""
    return 1e-12 * np.abs(inputs).max(axis=0) + 1e-100


def grid_steps(inputs: Floats) -> Floats:
    """Each input's least step between distinct values, or infinity if it has one value."""
    gaps = np.diff(np.sort(inputs, axis=0), axis=0)
    return np.where(gaps > rounding(inputs), gaps, np.inf).min(axis=0, initial=np.inf)


@functools.cache
def grid_radius(n_inputs: int, q: float) -> float:
    """The largest s, in steps, with (1 + 2 sum_m exp(-m^2 / s^2))^n <= 1 + q. That bounds every column sum."""
    low, high, squares = 0.0, 2.0, np.arange(1, 20) ** 2
    for _ in range(50):
        middle = (low + high) / 2
        fits = n_inputs * np.log1p(2 * np.exp(-squares / middle**2).sum()) <= np.log1p(q)
        low, high = (middle, high) if fits else (low, middle)
    return low


class Network:
    """`bound` limits the summed error of the weights, and so the error at every node."""

    def __init__(self, method: Method, nodes: Floats, bound: float = 0.0) -> None:
        self.method, self.nodes, self.bound = method, nodes, bound

    def train(self, known: int = 0) -> None:
        """Fit the nodes. The first `known` were trained before, and start from their radii and weights."""
        method, nodes = self.method, self.nodes
        units, centres = self._centres()
        radii, weights = nodes[:, RADIUS].copy(), nodes[:, WEIGHT].copy()
        if method.on_grid:
            radii[:] = grid_radius(int(np.count_nonzero(units)) or 1, method.q)
        else:
            kernels.choose_radii(method.shape, centres, radii, known, method.q, method.alpha)
        targets = nodes[:, LABEL] - nodes[:, LABEL].mean()
        weights[known:] = targets[known:]
        matrix = kernels.columns(method.shape, centres, radii)
        self.bound = kernels.settle(*matrix, targets, weights, method.q, method.tolerance)
        nodes[:, RADIUS], nodes[:, WEIGHT] = radii, weights

    def values(self, inputs: Floats) -> Floats:
        units, centres = self._centres()
        radii, weights = self.nodes[:, RADIUS].copy(), self.nodes[:, WEIGHT].copy()
        bumps = kernels.interpolate(self.method.shape, centres, radii, weights, inputs * units)
        return bumps + float(self.nodes[:, LABEL].mean())

    def find(self, inputs: Floats) -> Floats | None:
        """The node at `inputs`, as a view."""
        stored = self.nodes[:, INPUTS:]
        same = (np.abs(stored - inputs) <= rounding(np.vstack([stored, inputs]))).all(axis=1)
        return self.nodes[same.argmax()] if same.any() else None

    def _centres(self) -> tuple[Floats, Floats]:
        """What each input is multiplied by, and the nodes so multiplied, a row for each input."""
        inputs = self.nodes[:, INPUTS:]
        units = 1 / grid_steps(inputs) if self.method.on_grid else np.ones(inputs.shape[1])
        return units, (inputs * units).T.copy()
