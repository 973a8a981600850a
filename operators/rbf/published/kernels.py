"""The two phases of HDH training (Dang Thi Thu Hien, 2009).

    f(x) = level + sum_k w_k phi(|x - x_k|^2 / s_k^2)

Phase 1 picks each radius s_k so that column k of Phi sums to at most q without its diagonal. Then
|Phi^-1| <= 1 / (1 - q) in the 1-norm, and phase 2's iteration converges at a known rate.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning.learner import Floats
from streamcell.stream.jit import kernel

KERNELS = ("gaussian", "inverse_multiquadric", "cauchy")
GAUSSIAN, INVERSE_MULTIQUADRIC, CAUCHY = range(3)

_NEGLIGIBLE = 40.0  # exp(-40) is below the rounding of 1


@kernel(forceinline=True)
def bump(shape: int, ratio: float) -> float:
    """phi of a squared distance in squared radii."""
    if shape == GAUSSIAN:
        return math.exp(-ratio) if ratio < _NEGLIGIBLE else 0.0
    return 1.0 / math.sqrt(1.0 + ratio) if shape == INVERSE_MULTIQUADRIC else 1.0 / (1.0 + ratio)


@kernel()
def _squared_distances(centres: Floats, point: Floats, out: Floats) -> None:
    """`centres` has a row for each axis."""
    out[:] = 0.0
    for axis in range(len(centres)):
        here = point[axis]
        for node in range(len(out)):
            out[node] += (centres[axis, node] - here) ** 2


@kernel()
def _spill(shape: int, squares: Floats, own: int, radius: float) -> float:
    spill, scale = 0.0, 1.0 / (radius * radius)
    for node in range(len(squares)):
        if node != own:
            spill += bump(shape, squares[node] * scale)
    return spill


@kernel()
def choose_radii(shape: int, centres: Floats, radii: Floats, known: int, q: float, alpha: float) -> None:
    """Phase 1: s_k is the largest (2N)^(-1/n) alpha^m whose column sums to at most q.

    The first `known` radii were chosen before the later nodes came, and only shrink, where they now break q.
    """
    n_inputs, count = centres.shape
    squares, start = np.empty(count), (2.0 * count) ** (-1.0 / n_inputs)
    for node in range(count):
        _squared_distances(centres, centres[:, node], squares)
        radius = radii[node] if node < known else start
        if node >= known and count > 1:
            # The sum only grows with the radius, so skipping whole steps ahead finds the same one.
            squares[node] = math.inf
            radius *= alpha ** np.rint(math.log(math.sqrt(squares.min()) / start) / math.log(alpha))
            while _spill(shape, squares, node, radius / alpha) <= q:
                radius /= alpha
        while _spill(shape, squares, node, radius) > q:
            radius *= alpha
        radii[node] = radius


@kernel()
def columns(
    shape: int, centres: Floats, radii: Floats
) -> tuple[NDArray[np.int64], NDArray[np.int32], Floats]:
    """Phi in compressed columns: where each starts, the entries' rows, and their values."""
    count = len(radii)
    squares, starts = np.empty(count), np.zeros(count + 1, np.int64)
    rows, values = np.empty(32 * count, np.int32), np.empty(32 * count)
    for node in range(count):
        at, scale = starts[node], 1.0 / radii[node] ** 2
        if at + count > len(rows):
            rows, values = np.concatenate((rows, rows)), np.concatenate((values, values))
        _squared_distances(centres, centres[:, node], squares)
        for other in range(count):
            value = bump(shape, squares[other] * scale)
            if value > 0.0:
                rows[at], values[at] = other, value
                at += 1
        starts[node + 1] = at
    return starts, rows, values


@kernel()
def settle(
    starts: NDArray[np.int64],
    rows: NDArray[np.int32],
    values: Floats,
    targets: Floats,
    weights: Floats,
    q: float,
    tolerance: float,
) -> float:
    """Phase 2: Seidel sweeps of w <- (I - Phi) w + z. Returns a bound on the 1-norm of the weights' error.

    The bound is |z - Phi w| / (1 - q), which is at most the thesis's q / (1 - q) |dw| for the plain iteration.
    """
    residuals = targets.copy()
    for node in range(len(weights)):
        for at in range(starts[node], starts[node + 1]):
            residuals[rows[at]] -= values[at] * weights[node]
    for _ in range(100_000):
        bound = np.abs(residuals).sum() / (1.0 - q)
        if not bound > tolerance:
            break
        for node in range(len(weights)):
            step = residuals[node]
            weights[node] += step
            for at in range(starts[node], starts[node + 1]):
                residuals[rows[at]] -= values[at] * step
    return float(bound)


@kernel()
def interpolate(shape: int, centres: Floats, radii: Floats, weights: Floats, points: Floats) -> Floats:
    squares, values = np.empty(len(radii)), np.zeros(len(points))
    for index in range(len(points)):
        _squared_distances(centres, points[index], squares)
        for node in range(len(radii)):
            values[index] += weights[node] * bump(shape, squares[node] / radii[node] ** 2)
    return values
