"""The kernels of a refit: a basis from the optimiser's settings, one block's gradient, and one step of Adam.

The settings are the logarithms of A0 to FAST, the smoothness, the logarithms of each coordinate's Gaussian
weight and then of its Matern weight, each input's bend, and the projections, one after another.
"""

import math

from streamcell.operators.learning.factor import WIDTH, load, spread
from streamcell.operators.learning.learner import Floats
from streamcell.operators.rbf import basis as b
from streamcell.operators.rbf.likelihood import add_gradient
from streamcell.operators.simd import fma, store, total
from streamcell.stream.jit import inner, lean

LOGS = b.FAST + 1
_WEIGHTS = b.SMOOTHNESS + 1

# The prior's standard deviations: of A0 to FAST, of a bend, of the weights' mean, and of each about it.
_LOG_SPREAD, _BEND_SPREAD, _SCALE_SPREAD, _WEIGHT_SPREAD = 2.0, 0.5, 1.5, 1.2

# Noise is at least this share of the signal, so that repeated points leave K positive definite.
_NOISE_FLOOR = 1e-10

_RATE = 0.3
_STEEPEST = 1e4


def settings_size(n_inputs: int) -> int:
    return _WEIGHTS + 2 * (n_inputs + b.PROJECTIONS) + n_inputs * (1 + b.PROJECTIONS)


def places_of(axis: int, n_inputs: int) -> tuple[list[int], list[int]]:
    """Among the settings: an input's two weights, and its part in each projection."""
    axes = n_inputs + b.PROJECTIONS
    bend = _WEIGHTS + 2 * axes + axis
    return [_WEIGHTS + axis, _WEIGHTS + axes + axis], [
        bend + (at + 1) * n_inputs for at in range(b.PROJECTIONS)
    ]


@lean
def apply(basis: Floats, settings: Floats, w_scales: Floats) -> None:
    """`w_scales` standardise the bent inputs."""
    n_inputs, axes = len(w_scales), len(w_scales) + b.PROJECTIONS
    for index in range(LOGS):
        basis[index] = math.exp(settings[index])
    for index in range(b.NOISE):
        basis[b.NOISE] += _NOISE_FLOOR * basis[index]
    basis[b.SMOOTHNESS] = settings[b.SMOOTHNESS]
    for axis in range(axes):
        at, bend = b.SCALARS + axis * b.STRIDE, _WEIGHTS + 2 * axes + axis
        basis[at + b.GAUSSIAN_WEIGHT] = math.exp(settings[_WEIGHTS + axis])
        basis[at + b.MATERN_WEIGHT] = math.exp(settings[_WEIGHTS + axes + axis])
        if axis < n_inputs:
            basis[at + b.Z_MIX], basis[at + b.W_MIX] = 1.0 - settings[bend], settings[bend] * w_scales[axis]
            for projection in range(b.PROJECTIONS):
                basis[at + b.PROJECTION + projection] = settings[bend + (projection + 1) * n_inputs]


@lean
def block_loss(
    basis: Floats,
    settings: Floats,
    usual: Floats,
    share: float,
    block: tuple[Floats, Floats, Floats, Floats],
    space: tuple[Floats, Floats, Floats, Floats],
    gradient: Floats,
) -> float:
    """After `apply`: a block's loss with `share` of the prior around `usual`. Writes its `gradient`.

    A block is its inputs standardised, what bending adds to those, its points and its targets, the first three in
    groups of eight nodes. `space` is the last four arguments of `add_gradient`.
    """
    (z, bent, points, targets), (factor, scratch, sums, pulls) = block, space
    groups, n_inputs, _ = z.shape
    axes = n_inputs + b.PROJECTIONS
    bends = _WEIGHTS + 2 * axes
    for group in range(groups):
        start = group * (axes + 1) * WIDTH
        for projection in range(n_inputs, axes):
            store(points, start + projection * WIDTH, spread(0.0))
        for axis in range(n_inputs):
            mixed = fma(load(bent, (group, axis)), settings[bends + axis], load(z, (group, axis)))
            store(points, start + axis * WIDTH, mixed)
            for projection in range(b.PROJECTIONS):
                at, weight = (
                    start + (n_inputs + projection) * WIDTH,
                    settings[bends + (projection + 1) * n_inputs + axis],
                )
                store(points, at, fma(mixed, weight, load(points, at)))
    loss = add_gradient(basis, axes, points, targets, factor, scratch, sums, pulls)
    loss += _prior(settings, usual, n_inputs, share, gradient)

    for index in range(LOGS):
        through_floor = _NOISE_FLOOR * sums[b.NOISE, 0] if index < b.NOISE else 0.0
        gradient[index] += (sums[index, 0] + through_floor) * math.exp(settings[index])
    gradient[b.SMOOTHNESS] += sums[b.SMOOTHNESS, 0]
    for axis in range(axes):
        for kind in (b.GAUSSIAN_WEIGHT, b.MATERN_WEIGHT):
            at = b.SCALARS + axis * b.STRIDE + kind
            gradient[_WEIGHTS + kind * axes + axis] += total(load(sums, at * WIDTH)) * basis[at]
    for group in range(groups):
        start = group * (axes + 1) * WIDTH
        for axis in range(n_inputs):
            pull = load(pulls, start + axis * WIDTH)
            for projection in range(b.PROJECTIONS):
                at, projected = (
                    bends + (projection + 1) * n_inputs + axis,
                    load(pulls, start + (n_inputs + projection) * WIDTH),
                )
                gradient[at] += total(projected * load(points, start + axis * WIDTH))
                pull = fma(projected, settings[at], pull)
            gradient[bends + axis] += total(pull * load(bent, (group, axis)))
    return loss


@inner
def _prior(settings: Floats, usual: Floats, n_inputs: int, share: float, gradient: Floats) -> float:
    """Keeps a few labels from being explained by accident. Many labels outweigh it."""
    axes = n_inputs + b.PROJECTIONS
    bends = _WEIGHTS + 2 * axes
    gaussian = matern = loss = 0.0
    for at in range(_WEIGHTS, _WEIGHTS + axes):
        gaussian += (settings[at] - usual[at]) / axes
        matern += (settings[at + axes] - usual[at + axes]) / axes
    for at in range(len(settings)):
        away = settings[at] - usual[at]
        if at < _WEIGHTS:
            slope = away / _LOG_SPREAD**2 if at < LOGS else 0.0
        elif at < bends:
            # Each set of weights varies about its own mean, and a coordinate's two weights vary together.
            mean, other, twin = (
                (gaussian, matern, at + axes) if at < bends - axes else (matern, gaussian, at - axes)
            )
            own, twins = away - mean, settings[twin] - usual[twin] - other
            slope = mean / (_SCALE_SPREAD**2 * axes) + ((own + twins) / 4 + own - twins) / _WEIGHT_SPREAD**2
        elif at < bends + n_inputs:
            slope = away / _BEND_SPREAD**2
        else:
            away = settings[at]
            slope = away * 4 * n_inputs
        gradient[at] = share * slope
        loss += 0.5 * away * gradient[at]
    return loss


@lean
def descend(
    settings: Floats, gradient: Floats, limits: Floats, moments: Floats, step: int, steps: int
) -> bool:
    """False, with nothing moved, if the gradient is absurd. `limits` has rows of units, least and most."""
    for at in range(len(settings)):
        if not abs(gradient[at] * limits[0, at]) < _STEEPEST:
            return False
    rate = _RATE * min(1.0, 1.5 * (1 - step / steps)) / (1 - 0.7 ** (step + 1.0))
    filled = 1 - 0.9 ** (step + 1.0)
    for at in range(len(settings)):
        slope = gradient[at] * limits[0, at]
        moments[0, at] += 0.3 * (slope - moments[0, at])
        moments[1, at] += 0.1 * (slope * slope - moments[1, at])
        move = rate * limits[0, at] * moments[0, at] / (math.sqrt(moments[1, at] / filled) + 0.05)
        settings[at] = min(max(settings[at] - move, limits[1, at]), limits[2, at])
    return True
