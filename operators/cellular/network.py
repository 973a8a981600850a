"""The general second-order cellular network: one plane of cells, integrated until it settles."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamcell.operators.cellular.simd import BLOCK, Block, any_greater, filled, load, load_bytes, saturate
from streamcell.operators.simd import absolute, fma, store
from streamcell.stream.errors import InputError
from streamcell.stream.jit import inlined, lean

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

TIME_STEP = 0.1
MAX_TIME = 10.0
TOLERANCE = 1e-3
COPY = math.nan
"""The kernels' boundary value for "copy the nearest cell inside"."""


class Settling(NamedTuple):
    state: Floats
    output: Floats
    time: float
    settled: bool


@dataclass(frozen=True, init=False, eq=False)
class CellularNetwork:
    """Over each cell's 3x3 neighbourhood, numbered row by row, with y = clip(x, -1, 1):

        dx/dt = -x + sum a1[k] y[k] + sum b1[k] u[k] + sum a2[k, m] y[k] y[m] + sum b2[k, m] u[k] u[m] + bias

    Without `a2` and `b2` it is the network of Chua and Yang. Beyond the border, inputs and outputs copy the
    nearest cell inside (zero flux), or hold the value `boundary` if one is given.

    >>> outline = CellularNetwork(a1=[0, 0, 0, 0, 2, 0, 0, 0, 0], b1=[-1, -1, -1, -1, 8, -1, -1, -1, -1], bias=-1)
    >>> outline.settle([[-1, 1, 1, 1, -1]]).output
    array([[-1.,  1., -1.,  1., -1.]], dtype=float32)
    """

    a1: Floats
    b1: Floats
    a2: Floats
    b2: Floats
    bias: float
    boundary: float | None

    def __init__(
        self,
        a1: ArrayLike | None = None,
        b1: ArrayLike | None = None,
        a2: ArrayLike | None = None,
        b2: ArrayLike | None = None,
        bias: float = 0.0,
        boundary: float | None = None,
    ) -> None:
        if not math.isfinite(bias) or not (boundary is None or -1 <= boundary <= 1):
            raise InputError("bias must be finite, and boundary None or between -1 and 1")
        vars(self).update(
            a1=_template("a1", a1, (9,)),
            b1=_template("b1", b1, (9,)),
            a2=_template("a2", a2, (9, 9)),
            b2=_template("b2", b2, (9, 9)),
            bias=float(bias),
            boundary=None if boundary is None else float(boundary),
        )

    def settle(
        self,
        inputs: ArrayLike,
        initial: ArrayLike = 0.0,
        max_time: float = MAX_TIME,
        time_step: float = TIME_STEP,
    ) -> Settling:
        """Take Euler steps from x = `initial` until no output can move any more, or until `max_time`."""
        if not (0 < time_step <= 1 and 0 <= max_time < math.inf):
            raise InputError("time_step must be above 0 and at most 1, and max_time finite and not negative")
        grid = Grid(_cells("inputs", inputs, 1.0), self._boundary)
        drive = grid.respond(self.b1, self.b2, self.bias, grid.inputs)
        state, output = grid.padded(_cells("initial", initial, math.inf, grid.cells_shape)), grid.zeros()
        limit = round(max_time / time_step)
        steps, settled = integrate(
            self.a1, self.a2, drive, state, output, grid.inside, grid.shape, grid.boundary, time_step, limit
        )
        return Settling(grid.cells(state), grid.cells(output), steps * time_step, settled)

    def energy(self, inputs: ArrayLike, output: ArrayLike) -> float:
        """sum y (y / 2 - A1 y / 2 - A2 y y / 3 - B1 u - B2 u u - bias).

        It never rises along a trajectory if `boundary` is 0 and the feedback is symmetric: exchanging the
        cells of any pair (a1) or triple (a2) leaves their weight unchanged.
        """
        grid = Grid(_cells("inputs", inputs, 1.0), self._boundary)
        y = _cells("output", output, 1.0, grid.cells_shape)
        drive = grid.respond(self.b1, self.b2, self.bias, grid.inputs)
        feedback = grid.respond(self.a1 / np.float32(2), self.a2 / np.float32(3), 0.0, grid.padded(y))
        return float(np.sum(y * (y / 2 - grid.cells(drive + feedback)), dtype=np.float64))

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def _boundary(self) -> float:
        return COPY if self.boundary is None else self.boundary


class Grid:
    """Pictures of one size as the kernels hold them: each with a border, all in one flat array."""

    def __init__(self, inputs: Floats, boundary: float = COPY) -> None:
        self.cells_shape, self.boundary = inputs.shape, boundary
        self.shape = (math.prod(inputs.shape[:-2]), inputs.shape[-2] + 2, inputs.shape[-1] + 2)
        self.inputs = self.padded(inputs)
        self.inside = np.zeros(len(self.inputs), np.uint8)
        self.cells(self.inside)[:] = 1

    def zeros(self) -> Floats:
        return np.zeros(math.prod(self.shape) + BLOCK, np.float32)

    def cells(self, flat: NDArray[Any]) -> NDArray[Any]:
        return flat[:-BLOCK].reshape(*self.cells_shape[:-2], *self.shape[1:])[..., 1:-1, 1:-1]

    def padded(self, cells: Floats) -> Floats:
        flat = self.zeros()
        self.cells(flat)[:] = cells
        _fill_border(flat, self.shape, self.boundary)
        return flat

    def respond(self, linear: Floats, quadratic: Floats, bias: float, values: Floats) -> Floats:
        result = self.zeros()
        respond(linear, quadratic, bias, values, self.shape[2], result)
        return result


def _numbers(name: str, values: ArrayLike) -> Floats:
    try:
        array = np.asarray(values, np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers") from None
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite")
    return array


def _template(name: str, values: ArrayLike | None, shape: tuple[int, ...]) -> Floats:
    array = np.zeros(shape, np.float32) if values is None else _numbers(name, values)
    if array.size != math.prod(shape):
        raise InputError(f"{name} must have {math.prod(shape)} weights, not {array.size}")
    return array.reshape(shape).copy()


def _cells(name: str, values: ArrayLike, limit: float, shape: tuple[int, ...] | None = None) -> Floats:
    array = _numbers(name, values)
    if shape is None and (array.ndim not in (2, 3) or not array.size):
        raise InputError(f"{name} must be height x width, or a stack of such pictures, not {array.shape}")
    if shape is not None and array.shape not in ((), shape):
        raise InputError(f"{name} must have the inputs' shape {shape}, not {array.shape}")
    if max(array.max(), -array.min()) > limit:
        raise InputError(f"{name} must lie between -1 and 1; scale them")
    return array if shape is None else np.broadcast_to(array, shape)


@inlined
def _response(linear: Floats, quadratic: Floats, values: Floats, at: int, width: int) -> Block:
    total = filled(0.0)
    for k in range(9):
        factor = filled(linear[k])
        for m in range(9):
            factor = fma(load(values, at + (m // 3 - 1) * width + m % 3 - 1), quadratic[k, m], factor)
        total = fma(load(values, at + (k // 3 - 1) * width + k % 3 - 1), factor, total)
    return total


@lean
def respond(
    linear: Floats, quadratic: Floats, bias: float, values: Floats, width: int, result: Floats
) -> None:
    for at in range(width + 1, len(values) - BLOCK - width - 1, BLOCK):
        store(result, at, _response(linear, quadratic, values, at, width) + bias)


@lean
def integrate(
    a1: Floats,
    a2: Floats,
    drive: Floats,
    state: Floats,
    output: Floats,
    inside: Bytes,
    shape: tuple[int, int, int],
    boundary: float,
    time_step: float,
    max_steps: int,
) -> tuple[int, bool]:
    """Advance `state` in place and fill `output`. Gives the steps taken, and whether the outputs settled.

    A state heads for `drive + feedback`. Once that would give each cell the output that it has, none changes again.
    """
    width, steps, settled = shape[2], 0, False
    while True:
        for at in range(0, len(state) - BLOCK, BLOCK):
            store(output, at, saturate(load(state, at)))
        _fill_border(output, shape, boundary)
        if settled or steps == max_steps:
            return steps, settled
        steps, settled = steps + 1, True
        for at in range(width + 1, len(state) - BLOCK - width - 1, BLOCK):
            goal, x = load(drive, at) + _response(a1, a2, output, at, width), load(state, at)
            if any_greater(absolute(saturate(goal) - load(output, at)) * load_bytes(inside, at), TOLERANCE):
                settled = False
            store(state, at, fma(goal - x, time_step, x))


@lean
def _fill_border(flat: Floats, shape: tuple[int, int, int], boundary: float) -> None:
    count, height, width = shape
    copies = np.isnan(boundary)
    for top in range(0, count * height * width, height * width):
        bottom = top + (height - 1) * width
        for left in range(top + width, bottom, width):
            flat[left] = flat[left + 1] if copies else boundary
            flat[left + width - 1] = flat[left + width - 2] if copies else boundary
        for column in range(width):
            flat[top + column] = flat[top + width + column] if copies else boundary
            flat[bottom + column] = flat[bottom - width + column] if copies else boundary
