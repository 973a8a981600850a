"""Solves K w = z for a positive definite K that grows a row at a time, in O(n^2) a row.

The factor is R, the inverse of K's Cholesky factor, so K^-1 = R'R and no step waits for the one before it.
R is lower triangular. It lies in tiles of 8 x 8, each in C order, a row of tiles after another.
"""

import math

from streamcell.operators.learning.learner import Floats
from streamcell.operators.simd import fma, load_one, of_width, store, total
from streamcell.stream.jit import lean

WIDTH = 8  # lanes
TILE = WIDTH * WIDTH
load, spread = of_width(WIDTH)


def padded(count: int) -> int:
    return -(-count // WIDTH) * WIDTH


def factor_size(capacity: int) -> int:
    blocks = capacity // WIDTH
    return blocks * (blocks + 1) // 2 * TILE


@lean
def solve(factor: Floats, count: int, column: Floats, solution: Floats) -> float:
    """Set `solution` to K^-1 column and return column' K^-1 column. `column` is finite up to a whole lane."""
    explained = 0.0
    for block in range((count + WIDTH - 1) // WIDTH):
        start = block * (block + 1) // 2 * TILE
        store(solution, block * WIDTH, spread(0.0))
        a = b = c = d = e = f = g = h = spread(0.0)
        for tile in range(block + 1):
            at, part = start + tile * TILE, load(column, tile * WIDTH)
            a = fma(load(factor, at), part, a)
            b = fma(load(factor, at + 8), part, b)
            c = fma(load(factor, at + 16), part, c)
            d = fma(load(factor, at + 24), part, d)
            e = fma(load(factor, at + 32), part, e)
            f = fma(load(factor, at + 40), part, f)
            g = fma(load(factor, at + 48), part, g)
            h = fma(load(factor, at + 56), part, h)
        s, t, u, v, w, x, y, z = (
            total(a),
            total(b),
            total(c),
            total(d),
            total(e),
            total(f),
            total(g),
            total(h),
        )
        explained += (s * s + t * t + u * u + v * v) + (w * w + x * x + y * y + z * z)
        for tile in range(block + 1):
            at = start + tile * TILE
            a = fma(load(factor, at), s, load(solution, tile * WIDTH))
            b = fma(load(factor, at + 16), u, load(factor, at + 8) * t)
            a = fma(load(factor, at + 32), w, fma(load(factor, at + 24), v, a))
            b = fma(load(factor, at + 48), y, fma(load(factor, at + 40), x, b))
            store(solution, tile * WIDTH, fma(load(factor, at + 56), z, a) + b)
    return explained


@lean
def extend(
    factor: Floats,
    count: int,
    column: Floats,
    diagonal: float,
    floor: float,
    target: float,
    weights: Floats,
    scratch: Floats,
) -> tuple[float, float]:
    """Give K the row (column, diagonal) and z the entry `target`, and bring `weights` up to date.

    Returns the new entry's variance given the earlier ones, which in exact arithmetic is `floor` at least,
    and its residual.
    """
    block, lane = count // WIDTH, count % WIDTH
    start = block * (block + 1) // 2 * TILE
    explained = solve(factor, count, column, scratch)
    if lane == 0:
        store(scratch, count, spread(0.0))
        store(weights, count, spread(0.0))
        for at in range(start, start + (block + 1) * TILE, WIDTH):
            store(factor, at, spread(0.0))
    fitted = spread(0.0)
    for at in range(0, count, WIDTH):
        fitted = fma(load(column, at), load(weights, at), fitted)
    variance, residual = diagonal - explained, target - total(fitted)
    if not variance > 0.5 * floor:
        # Rounding has swamped the entry, so the others explain it wholly. It is left out of the solution.
        variance, residual = diagonal, 0.0
        for at in range(0, count + 1, WIDTH):
            store(scratch, at, spread(0.0))
    root, step = 1.0 / math.sqrt(variance), residual / variance
    for tile in range(block + 1):
        part = load(scratch, tile * WIDTH)
        store(factor, start + tile * TILE + lane * WIDTH, part * -root)
        store(weights, tile * WIDTH, fma(part, -step, load(weights, tile * WIDTH)))
    factor[start + block * TILE + lane * WIDTH + lane] = root
    weights[count] = step
    return variance, residual


@lean
def inverse_row(factor: Floats, count: int, row: int, out: Floats) -> None:
    """Row `row` of K^-1, as far as the lane that holds its diagonal."""
    home, lane = row // WIDTH, row % WIDTH
    for tile in range(home + 1):
        even = odd = spread(0.0)
        for block in range(home, (count + WIDTH - 1) // WIDTH):
            start = block * (block + 1) // 2 * TILE
            at, own = start + tile * TILE, start + home * TILE + lane
            for line in range(0, TILE, 2 * WIDTH):
                even = fma(load(factor, at + line), load_one(factor, own + line), even)
                odd = fma(load(factor, at + line + WIDTH), load_one(factor, own + line + WIDTH), odd)
        store(out, tile * WIDTH, even + odd)


@lean
def inverse_diagonal(factor: Floats, count: int, out: Floats) -> None:
    """The diagonal of K^-1: one over each entry's variance given all the others."""
    blocks = (count + WIDTH - 1) // WIDTH
    for tile in range(blocks):
        squares = spread(0.0)
        for block in range(tile, blocks):
            start = (block * (block + 1) // 2 + tile) * TILE
            for at in range(start, start + TILE, WIDTH):
                squares = fma(load(factor, at), load(factor, at), squares)
        store(out, tile * WIDTH, squares)
