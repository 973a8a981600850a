"""The marginal likelihood of a basis on a few regions, and its gradient.

Each region has an amplitude of its own, integrated out, which makes it a Student-t process. With z the
labels less the trend, A the usual amplitude and n the region's nodes, the loss is

    (log det K + (n + CONFIDENCE) log(1 + z' K^-1 z / (CONFIDENCE A))) / 2
"""

import math

from streamcell.operators.learning.factor import WIDTH, extend, inverse_row, load, spread
from streamcell.operators.learning.learner import Floats
from streamcell.operators.rbf.basis import (
    A0,
    AG,
    AH,
    AM,
    AMPLITUDE,
    B0,
    BG,
    BM,
    FAST,
    GAUSSIAN_WEIGHT,
    MATERN_WEIGHT,
    NOISE,
    PASSING,
    SCALARS,
    SLOW,
    SMOOTHNESS,
    STRIDE,
    distances,
    eighth,
    evaluate,
    field,
    own_variance,
    roots,
)
from streamcell.operators.simd import first, fma, sqrt, store, total
from streamcell.stream.jit import inner

# How many labels' worth of trust a region puts in the usual amplitude.
CONFIDENCE = 6.0


@inner
def add_gradient(
    basis: Floats,
    axes: int,
    points: Floats,
    targets: Floats,
    factor: Floats,
    scratch: Floats,
    sums: Floats,
    pulls: Floats,
) -> float:
    """One region's loss. `scratch` has four rows.

    Adds the gradient for each number of the basis to its row of `sums`, spread over a lane, and the
    gradient for each node's coordinates to `pulls`, which is laid out as `points` is.
    """
    count, point, column, other, weights = len(targets), scratch[0], scratch[1], scratch[2], scratch[3]
    loss = energy = 0.0
    for node in range(count):
        for axis in range(axes + 1):
            point[axis] = points[field(axes, node, axis)]
        evaluate(basis, axes, points, weights, node, point, column)
        variance, residual = extend(
            factor, node, column, own_variance(basis), basis[NOISE], targets[node], weights, other
        )
        loss += math.log(variance)
        energy += residual * residual / variance
    prior = CONFIDENCE * basis[AMPLITUDE]
    loss += (count + CONFIDENCE) * math.log(1.0 + energy / prior)
    precision = (count + CONFIDENCE) / (prior + energy)

    # d loss = sum over pairs below the diagonal of (K^-1 - precision w w') dK, plus half of that on it.
    a0 = ag = am = ah = b0 = bg = bm = passing = slow = fast = smoothness = spread(0.0)
    diagonal = 0.0
    for node in range(count):
        inverse_row(factor, count, node, column)
        diagonal += 0.5 * (column[node] - precision * weights[node] * weights[node])
        for axis in range(axes + 1):
            point[axis] = points[field(axes, node, axis)]
        for at in range(0, node, WIDTH):
            g, m, age = distances(basis, axes, points, at, point)
            of_g, of_h, of_m, of_slow, of_fast = roots(
                g, m * 0.5, sqrt(m), age * basis[SLOW], age * basis[FAST]
            )
            m = sqrt(m)
            pair = first(fma(load(weights, at), -precision * weights[node], load(column, at)), node - at)
            drift, recent, smooth = pair * eighth(of_slow), pair * eighth(of_fast), pair * eighth(of_h)
            gaussian, tail = eighth(of_g), eighth(of_m)
            matern = tail * fma(m * of_m, basis[SMOOTHNESS], 1.0)
            a0, ag, am, ah = a0 + pair, fma(pair, gaussian, ag), fma(pair, matern, am), ah + smooth
            b0, bg, bm = b0 + drift, fma(drift, gaussian, bg), fma(drift, matern, bm)
            passing, fast = passing + recent, fma(recent * of_fast, age, fast)
            slow = fma(
                drift * of_slow * age, fma(gaussian, basis[BG], fma(matern, basis[BM], basis[B0])), slow
            )
            tail *= fma(pair, basis[AM], drift * basis[BM]) * of_m
            smoothness = fma(tail, m, smoothness)
            # The slopes against g^2 and m^2.
            store(column, at, gaussian * of_g * fma(pair, -basis[AG], drift * -basis[BG]))
            tail *= fma(of_m, -1.125 * basis[SMOOTHNESS], (basis[SMOOTHNESS] - 1.0) / (m + 1e-9))
            store(other, at, 0.5 * fma(smooth * of_h, -basis[AH], tail))
        for axis in range(axes):
            of_g, of_m = SCALARS + axis * STRIDE + GAUSSIAN_WEIGHT, SCALARS + axis * STRIDE + MATERN_WEIGHT
            g, m, pulled = load(sums, of_g * WIDTH), load(sums, of_m * WIDTH), spread(0.0)
            here, g_weight, m_weight = point[axis], 2.0 * basis[of_g], 2.0 * basis[of_m]
            for at in range(0, node, WIDTH):
                place = at * (axes + 1) + axis * WIDTH
                step = load(points, place) - here
                by_g, by_m = load(column, at) * step, load(other, at) * step
                g, m = fma(by_g, step, g), fma(by_m, step, m)
                pull = fma(by_g, g_weight, by_m * m_weight)
                pulled += pull
                store(pulls, place, load(pulls, place) + pull)
            pulls[field(axes, node, axis)] -= total(pulled)
            store(sums, of_g * WIDTH, g)
            store(sums, of_m * WIDTH, m)
    sums[A0, 0] += total(a0) + diagonal
    sums[AG, 0] += total(ag) + diagonal
    sums[AM, 0] += total(am) + diagonal
    sums[AH, 0] += total(ah) + diagonal
    sums[B0, 0] += total(b0) + diagonal
    sums[BG, 0] += total(bg) + diagonal
    sums[BM, 0] += total(bm) + diagonal
    sums[PASSING, 0] += total(passing) + diagonal
    sums[NOISE, 0] += diagonal
    sums[SLOW, 0] -= total(slow)
    sums[FAST, 0] -= total(fast) * basis[PASSING]
    sums[SMOOTHNESS, 0] += total(smoothness)
    return 0.5 * loss
