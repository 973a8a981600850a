"""Edges from a `CellularNetwork`, whose outputs saturate and so have no ridge to follow."""

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.exposure import Exposure
from streamcell.operators.cellular.frames import Raster, grey
from streamcell.operators.cellular.network import Bytes, CellularNetwork, Floats
from streamcell.stream.jit import lean


def cell_inputs(raster: Raster, exposure: Exposure) -> Floats:
    """At full size, with black as +1 as in the thesis."""
    black, white = exposure.black, exposure.white
    return np.asarray(np.clip(1 - (grey(raster) - black) * (2 / (white - black)), -1, 1), np.float32)


def strength(network: CellularNetwork, inputs: Floats) -> Bytes:
    """The settled output. Zero wherever the picture is flat."""
    output = network.settle(inputs).output
    result = np.empty(inputs.shape, np.uint8)
    _quantise(np.pad(inputs, 1, mode="edge"), np.ascontiguousarray(output), result)
    return result


def edges(network: CellularNetwork, inputs: Floats, threshold: float) -> NDArray[np.bool_]:
    marked = np.pad(strength(network, inputs) > 255 * threshold, 1)
    _thin(marked.ravel(), marked.shape[1], np.flatnonzero(marked))
    return marked[1:-1, 1:-1].copy()


@lean
def _quantise(padded_inputs: Floats, output: Floats, result: Bytes) -> None:
    for row in range(output.shape[0]):
        for column in range(output.shape[1]):
            varies = False
            for k in range(9):
                varies |= padded_inputs[row + k // 3, column + k % 3] != padded_inputs[row, column]
            result[row, column] = 127.5 * output[row, column] + 128 if varies else 0


@lean
def _thin(marked: NDArray[np.bool_], width: int, pixels: NDArray[np.intp]) -> None:
    """Peel `pixels` from each side in turn, keeping line ends and every connection (Rosenfeld's rule)."""
    ring = (1, 1 - width, -width, -1 - width, -1, width - 1, width, width + 1)
    count, changed = len(pixels), True
    while changed:
        changed = False
        for side in (-width, width, 1, -1):
            for index in range(count):
                pixel = pixels[index]
                if marked[pixel + side]:
                    continue
                neighbours = branches = 0
                for k in range(0, 8, 2):
                    beside, corner = marked[pixel + ring[k]], marked[pixel + ring[k + 1]]
                    neighbours += beside + corner
                    branches += not beside and (corner or marked[pixel + ring[(k + 2) % 8]])
                if branches == 1 and neighbours > 1:
                    pixels[index], changed = -pixel, True
            kept = 0
            for index in range(count):
                if pixels[index] < 0:
                    marked[-pixels[index]] = False
                else:
                    pixels[kept] = pixels[index]
                    kept += 1
            count = kept
