"""The basis functions of the `ridge` solver, and the coordinates that they act on.

An input x is standardised to z, and bent to w = v / (1 + |v|) with v = (x - pivot) / reach, which evens out
a skewed input. A node's coordinates are a mix of z and w for each input, then a few projections of those.
With g and m the distances between two nodes under two sets of scales, and t the rows between them:

    G = e(g^2),  H = e(m^2 / 2)                    nearly Gaussian
    M = e(m) (1 + smoothness m / (1 + m / 8))      nearly Matern, from order 1/2 to order 3/2
    k = (a0 + aG G + aM M + aH H) + (b0 + bG G + bM M) e(slow t) + c e(fast t)

Here e(x) = (1 + x / 8)^-8. It is the mean of exp(-a x) over a gamma-distributed scale a, so each function is
positive definite like its namesake, and it costs a quarter of what exp does.

The three terms are the lasting, drifting and passing parts of the surface. A plane lies under it, and each
node has noise. These numbers are one flat array, a basis: SCALARS of them, then STRIDE for each coordinate.
"""

# mypy: warn-return-any=False

from typing import Any

from streamcell.operators.learning.factor import WIDTH, load, spread
from streamcell.operators.learning.learner import Floats
from streamcell.operators.simd import absolute, first, fma, load_one, sqrt, store, total
from streamcell.stream.jit import inlined, lean

PROJECTIONS = 3

A0, AG, AM, AH, B0, BG, BM, PASSING, NOISE, SLOW, FAST, SMOOTHNESS, LEVEL, AMPLITUDE = range(14)
SCALARS = 14

GAUSSIAN_WEIGHT, MATERN_WEIGHT, CENTRE, PER_SCALE, PIVOT, PER_REACH, Z_MIX, W_MIX = range(8)
TREND, LOW, HIGH, CUT_WEIGHT, PROJECTION = range(8, 13)
STRIDE = PROJECTION + PROJECTIONS

FARTHEST = 1e6  # standard deviations


def basis_size(n_inputs: int) -> int:
    return SCALARS + (n_inputs + PROJECTIONS) * STRIDE


def columns(basis: Floats) -> Floats:
    """A view with a row for each field and a column for each coordinate."""
    return basis[SCALARS:].reshape(-1, STRIDE).T


@lean
def locate(basis: Floats, n_inputs: int, inputs: Floats, point: Floats) -> float:
    """Write the coordinates of `inputs` to `point`, and return the trend there."""
    trend = basis[LEVEL]
    for projection in range(PROJECTIONS):
        point[n_inputs + projection] = 0.0
    for axis in range(n_inputs):
        at, x = SCALARS + axis * STRIDE, inputs[axis]
        z = min(max((x - basis[at + CENTRE]) * basis[at + PER_SCALE], -FARTHEST), FARTHEST)
        v = (x - basis[at + PIVOT]) * basis[at + PER_REACH]
        w = v / (1.0 + abs(v))
        point[axis] = mixed = basis[at + Z_MIX] * z + basis[at + W_MIX] * w
        for projection in range(PROJECTIONS):
            point[n_inputs + projection] += basis[at + PROJECTION + projection] * mixed
        bounded = (min(max(x, basis[at + LOW]), basis[at + HIGH]) - basis[at + CENTRE]) * basis[
            at + PER_SCALE
        ]
        trend += basis[at + TREND] * bounded
    return trend


@lean
def own_variance(basis: Floats) -> float:
    return (
        basis[A0]
        + basis[AG]
        + basis[AM]
        + basis[AH]
        + basis[B0]
        + basis[BG]
        + basis[BM]
        + basis[PASSING]
        + basis[NOISE]
    )


@lean
def evaluate(
    basis: Floats, axes: int, points: Floats, weights: Floats, count: int, point: Floats, column: Floats
) -> tuple[float, float, float]:
    """Write k between `point` and each node to `column`, and return the surface's three parts there.

    A point is `axes` coordinates and a row number. `points` holds the nodes' eight at a time, field by field.
    """
    lasting = drifting = passing = spread(0.0)
    for at in range(0, count, WIDTH):
        g, m, age = distances(basis, axes, points, at, point)
        of_g, of_h, of_m, of_slow, of_fast = roots(g, m * 0.5, sqrt(m), age * basis[SLOW], age * basis[FAST])
        gaussian, matern = eighth(of_g), eighth(of_m) * fma(sqrt(m) * of_m, basis[SMOOTHNESS], 1.0)
        a = fma(gaussian, basis[AG], fma(matern, basis[AM], fma(eighth(of_h), basis[AH], basis[A0])))
        b = fma(gaussian, basis[BG], fma(matern, basis[BM], basis[B0])) * eighth(of_slow)
        c = eighth(of_fast) * basis[PASSING]
        store(column, at, first(a + b + c, count - at))
        weight = first(load(weights, at), count - at)
        lasting, drifting, passing = (
            fma(a, weight, lasting),
            fma(b, weight, drifting),
            fma(c, weight, passing),
        )
    return total(lasting), total(drifting), total(passing)


@inlined
def distances(basis: Floats, axes: int, points: Floats, node: int, point: Floats) -> tuple[Any, Any, Any]:
    """g^2, m^2 and t from `point` to the eight nodes from `node` on."""
    at = node * (axes + 1)
    g = m = spread(0.0)
    for axis in range(axes):
        step = load(points, at + axis * WIDTH) - load_one(point, axis)
        step *= step
        g = fma(step, load_one(basis, SCALARS + axis * STRIDE + GAUSSIAN_WEIGHT), g)
        m = fma(step, load_one(basis, SCALARS + axis * STRIDE + MATERN_WEIGHT), m)
    return g, m, absolute(load(points, at + axes * WIDTH) - point[axes])


@inlined
def field(axes: int, node: int, axis: int) -> int:
    """Where `points` holds one field of one node."""
    return (node & -WIDTH) * (axes + 1) + axis * WIDTH + (node & WIDTH - 1)


@inlined
def roots(g: Any, h: Any, m: Any, slow: Any, fast: Any) -> tuple[Any, Any, Any, Any, Any]:
    """1 / (1 + x / 8) of each, by two divisions."""
    g, h, m = fma(g, 0.125, 1.0), fma(h, 0.125, 1.0), fma(m, 0.125, 1.0)
    slow, fast = fma(slow, 0.125, 1.0), fma(fast, 0.125, 1.0)
    space, time = 1.0 / (g * h * m), 1.0 / (slow * fast)
    return space * m * h, space * m * g, space * (g * h), time * fast, time * slow


@inlined
def eighth(root: Any) -> Any:
    root *= root
    root *= root
    return root * root
