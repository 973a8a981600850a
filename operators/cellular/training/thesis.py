"""The learning rules of the SOCeNN thesis (2024), on its centrally symmetric templates.

With S(v) = (v1 + v9, v2 + v8, v3 + v7, v4 + v6, v5), a settled cell has x = W . Y, where
Y = [S(y), y1 S(y) .. y9 S(y), S(u), u1 S(u) .. u9 S(u), 1]. W has 101 weights, of which first order uses 11.
Every rule lowers E = sum (d - y)^2 / 2 over the settled outputs y and the wanted outputs d.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.network import (
    MAX_TIME,
    TIME_STEP,
    Bytes,
    CellularNetwork,
    Floats,
    Grid,
    integrate,
    respond,
)
from streamcell.stream.jit import lean

WEIGHTS = 101
_CONTROL = 50  # where B starts in W
_CENTRE = 4
_FIRST_ORDER = np.r_[0:5, _CONTROL : _CONTROL + 5, 100]
_MAX_STEPS = round(MAX_TIME / TIME_STEP)

ERROR_PER_CELL = 10 / 320
"""The thesis stops at E <= 10 on five pictures of 8 x 8."""
_RATE = 0.01
_PARENT_PAIRS = 5
_MUTATION = 0.02
_GENETIC_TURN = 3
_PATIENCE = 100


class Rule(NamedTuple):
    order: int
    genetic: bool
    perceptron: bool
    max_rounds: int


RULES = {
    "rpla": Rule(1, genetic=False, perceptron=True, max_rounds=5000),
    "sorpla": Rule(2, genetic=False, perceptron=True, max_rounds=5000),
    "ga": Rule(1, genetic=True, perceptron=False, max_rounds=1000),
    "gaso": Rule(2, genetic=True, perceptron=False, max_rounds=150),
    "garpla": Rule(1, genetic=True, perceptron=True, max_rounds=5000),
    "gasorpla": Rule(2, genetic=True, perceptron=True, max_rounds=3000),
}


@dataclass(frozen=True)
class Outcome:
    weights: Floats
    error: float
    goal: float
    rounds: int
    settled: bool


def network_of(weights: Floats) -> CellularNetwork:
    feedback, control = np.empty((2, 10, 9), np.float32)
    _expand(weights, feedback, control)
    return CellularNetwork(feedback[0], control[0], feedback[1:], control[1:], float(weights[-1]))


def binary_shapes(rng: np.random.Generator, count: int, size: int = 8) -> tuple[Floats, Floats]:
    """Black (+1) boxes and discs on white, and their outlines: the black cells that touch a white one."""
    down, across = np.indices((size, size))
    shapes = np.zeros((count, size, size), bool)
    for shape in shapes:
        for _ in range(rng.integers(1, 3)):
            row, column = rng.uniform(0.2, 0.8, 2) * (size - 1)
            height, width = rng.uniform(0.18, 0.42, 2) * size
            power = rng.choice([1.3, 2, 20])
            shape |= np.abs((down - row) / height) ** power + np.abs((across - column) / width) ** power <= 1
    outlines = shapes & ~_neighbourhoods(shapes).all(axis=-1)
    return np.where(shapes, np.float32(1), np.float32(-1)), np.where(outlines, np.float32(1), np.float32(-1))


def learn(
    rule: Rule,
    inputs: Floats,
    wanted: Floats,
    rng: np.random.Generator,
    max_rounds: int,
    on_round: Callable[[int], None] = lambda _: None,
) -> Outcome:
    """The best weights met before E reached its goal or the rounds ran out."""
    search = _Search(rule.order, inputs, wanted, rng)
    goal, rounds = ERROR_PER_CELL * wanted.size, 0
    steps = (
        search.hybrid()
        if rule.genetic and rule.perceptron
        else search.evolve()
        if rule.genetic
        else search.descend()
    )
    while search.least_error > goal and rounds < max_rounds:
        next(steps)
        rounds += 1
        on_round(rounds)
    return Outcome(
        search.best, search.least_error, goal, rounds, network_of(search.best).settle(inputs).settled
    )


def regressors(inputs: Floats, outputs: Floats) -> Floats:
    """Y for each cell."""
    halves = []
    for around in (_neighbourhoods(outputs), _neighbourhoods(inputs)):
        symmetric = around[..., :5] + around[..., :3:-1] * np.array([1, 1, 1, 1, 0], np.float32)
        halves += [symmetric, *(around[..., k, None] * symmetric for k in range(9))]
    return np.concatenate([*halves, np.ones_like(inputs)[..., None]], axis=-1)


def keep_bipolar(weights: Floats) -> None:
    """Raise the centre feedback until its slope exceeds 1 whatever the neighbours do, so outputs end at +-1."""
    a2 = network_of(weights).a2
    weights[_CENTRE] = max(weights[_CENTRE], 1.05 + np.abs(a2[_CENTRE] + a2[:, _CENTRE]).sum())


def _neighbourhoods(cells: NDArray[np.generic]) -> NDArray[np.generic]:
    padded = np.pad(cells, ((0, 0), (1, 1), (1, 1)), mode="edge")
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2)).reshape(*cells.shape, 9)


class _Search:
    """Each rule is a generator that takes one round per step, starting from the best weights so far."""

    def __init__(self, order: int, inputs: Floats, wanted: Floats, rng: np.random.Generator) -> None:
        self.rng, self.inputs, self.wanted = rng, inputs, wanted
        self.free = _FIRST_ORDER if order == 1 else np.arange(WEIGHTS)
        self.grid = Grid(inputs)
        self.padded_wanted = self.grid.padded(wanted)
        self.drive, self.state, self.output = (self.grid.zeros() for _ in range(3))
        self.templates = np.empty((2, 10, 9), np.float32)
        # A chromosome is a sign gene and then decimal digits: x.xx at first order, xx.xx at second.
        self.places = 10.0 ** np.arange(order - 1, -3, -1)
        self.parents = rng.integers(10, size=(len(self.free), 2 * _PARENT_PAIRS, 1 + len(self.places)))
        self.best, self.least_error = np.zeros(WEIGHTS, np.float32), np.inf
        self.best[self.free] = rng.normal(0, 0.1, len(self.free))
        keep_bipolar(self.best)
        self.error(self.best)

    def error(self, weights: Floats) -> float:
        grid = self.grid
        error = _error(
            weights,
            self.templates,
            grid.inputs,
            self.padded_wanted,
            grid.inside,
            grid.shape,
            self.drive,
            self.state,
            self.output,
        )
        if error < self.least_error:
            self.best, self.least_error = weights.copy(), error
        return error

    def descend(self) -> Iterator[None]:
        """RPLA and SORPLA: settle, then W += rate * sum (d - y) Y, which only wrong cells add to."""
        weights = self.best.copy()
        rate = _RATE * max(1.0, float(np.abs(weights[self.free]).mean())) * 320 / self.wanted.size
        self.error(weights)
        while True:
            outputs = self.grid.cells(self.output)
            change = np.tensordot(self.wanted - outputs, regressors(self.inputs, outputs), 3)
            weights[self.free] += rate * change[self.free]
            keep_bipolar(weights)
            self.error(weights)
            yield

    def evolve(self) -> Iterator[None]:
        """GA: sweep the weights in order, giving each the best child of its own parents; then mutate some."""
        weights = self.best.copy()
        while True:
            error = self.error(weights)
            children = self._cross()
            for index, family, litter in zip(self.free, self.parents, children, strict=True):
                kept = weights[index]
                for child, value in zip(litter, self._decode(litter), strict=True):
                    weights[index] = value
                    if (trial := self.error(weights)) < error:
                        error, kept = trial, value
                        family[self.rng.integers(len(family))] = child
                weights[index] = kept
            yield
            mutated = self.rng.random(self.parents.shape) < 0.2
            self.parents[mutated] = self.rng.integers(10, size=mutated.sum())
            for slot in np.flatnonzero(self.rng.random(len(self.free)) < _MUTATION):
                weights[self.free[slot]] = self._decode(self.parents[slot])[0]

    def hybrid(self) -> Iterator[None]:
        """GARPLA and GASORPLA: the GA finds a basin, and the perceptron rule descends it until it stalls."""
        while True:
            yield from itertools.islice(self.evolve(), _GENETIC_TURN)
            descent, stalled = self.descend(), 0
            while stalled < _PATIENCE:
                before = self.least_error
                yield next(descent)
                stalled = 0 if self.least_error < before else stalled + 1

    def _cross(self) -> NDArray[np.int64]:
        """One child for each pair of parents, by a cut at one random gene."""
        self.parents[:] = self.parents[:, self.rng.permutation(2 * _PARENT_PAIRS)]
        genes = self.parents.shape[2]
        cuts = self.rng.integers(1, genes, size=(len(self.free), _PARENT_PAIRS, 1))
        return np.where(np.arange(genes) < cuts, self.parents[:, ::2], self.parents[:, 1::2])

    def _decode(self, chromosomes: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.where(chromosomes[:, 0] < 5, 1, -1) * (chromosomes[:, 1:] @ self.places)


@lean
def _expand(weights: Floats, feedback: Floats, control: Floats) -> None:
    """Row 0 of each is the first-order template, and rows 1 to 9 the second-order matrix."""
    for row in range(10):
        for m in range(9):
            feedback[row, m] = weights[5 * row + min(m, 8 - m)]
            control[row, m] = weights[_CONTROL + 5 * row + min(m, 8 - m)]


@lean
def _error(
    weights: Floats,
    templates: Floats,
    inputs: Floats,
    wanted: Floats,
    inside: Bytes,
    shape: tuple[int, int, int],
    drive: Floats,
    state: Floats,
    output: Floats,
) -> float:
    """E after settling from x = 0. Leaves the outputs in `output`."""
    feedback, control = templates[0], templates[1]
    _expand(weights, feedback, control)
    respond(control[0], control[1:], np.float64(weights[-1]), inputs, shape[2], drive)
    for at in range(len(state)):
        state[at] = 0
    integrate(
        feedback[0],
        feedback[1:],
        drive,
        state,
        output,
        inside,
        shape,
        np.nan,
        TIME_STEP,
        int(_MAX_STEPS),
    )
    error = 0.0
    for at in range(len(state)):
        error += inside[at] * (wanted[at] - output[at]) ** 2
    return error / 2
