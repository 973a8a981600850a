"""Kernels over a k-d tree of regions, each a small RBF network with its own nodes and factor.

A region's influence fades over a band beyond each cut that bounds it. With o the distances by which a point
oversteps those cuts, in bands, its weight there is (1 - |o|^2)^3. Weights are normalised, and the region
that holds the point has weight 1, so the blend is continuous everywhere.

Each region has a stretch of one heap: its weights, points, nodes and factor, in that order.
"""

from operators.learning.learner import Floats
from operators.rbf.basis import (
    AMPLITUDE,
    NOISE,
    PROJECTIONS,
    SCALARS,
    STRIDE,
    evaluate,
    field,
    locate,
    own_variance,
)
from operators.rbf.factor import extend, inlined, inner, lean, solve
from operators.rbf.likelihood import CONFIDENCE

# Row i of the tree describes region i and cut i. A cut's sides hold a cut's number, or ~ a region's.
# Cut 0 has only a LOWER side, the root. GENERATION says which of the two bases a region is factored under.
# TOUCHED is the serial number of its newest node. WEIGHTS to FACTOR are places in the heap.
AXIS, POSITION, PER_BAND, LOWER, UPPER, COUNT, GENERATION, TOUCHED = range(8)
ENERGY, WEIGHTS, POINTS, NODES, FACTOR = range(8, 13)
TREE_WIDTH = 13

# A node: its sample's row number, its label, how many labels came before it, and its inputs.
NODE_ROW, NODE_LABEL, NODE_SERIAL, NODE_INPUTS = range(4)

# Rows of the scratch matrix.
COLUMN, SOLUTION, FOUND, OVERSTEP, POINT, SCRATCH_ROWS = range(6)

# A region also learns the nodes within this share of a band beyond its cuts.
SHARED = 0.75
_MOST_BLENDED = 64


@inlined
def _n_inputs(bases: Floats) -> int:
    return (bases.shape[1] - SCALARS) // STRIDE - PROJECTIONS  # type: ignore[no-any-return]


@inner
def _visit(tree: Floats, inputs: Floats, reach: float, scratch: Floats) -> int:
    """List the regions within `reach` bands and their |o / reach|^2, first the one that holds `inputs`."""
    scratch[FOUND, 0], scratch[OVERSTEP, 0] = tree[0, LOWER], 0.0
    done, found, per_reach = 0, 1, 1.0 / reach
    while done < found:
        branch = int(scratch[FOUND, done])
        while branch >= 0:
            beyond = inputs[int(tree[branch, AXIS])] - tree[branch, POSITION]
            side = int(beyond > 0)
            overstep = scratch[OVERSTEP, done] + (beyond * tree[branch, PER_BAND] * per_reach) ** 2
            if overstep < 1.0 and found < _MOST_BLENDED:
                scratch[FOUND, found], scratch[OVERSTEP, found] = tree[branch, UPPER - side], overstep
                found += 1
            branch = int(tree[branch, LOWER + side])
        scratch[FOUND, done] = ~branch
        done += 1
    return found


@inner
def blend(
    tree: Floats,
    heap: Floats,
    bases: Floats,
    inputs: Floats,
    row: float,
    reach: float,
    with_variance: bool,
    scratch: Floats,
) -> tuple[float, float, float, float, float]:
    """The surface's three parts at (`inputs`, `row`), a label's variance there, and the share of the signal
    that no node explains. The last two are those of the region that holds the point."""
    n_inputs, point, column = _n_inputs(bases), scratch[POINT], scratch[COLUMN]
    axes = n_inputs + PROJECTIONS
    point[axes] = row
    lasting = drifting = passing = shares = trend = variance = unexplained = 0.0
    located = -1
    for index in range(_visit(tree, inputs, reach, scratch)):
        region = tree[int(scratch[FOUND, index])]
        generation, count = int(region[GENERATION]), int(region[COUNT])
        basis = bases[generation]
        if generation != located:
            trend, located = locate(basis, n_inputs, inputs, point), generation
        points, weights = heap[int(region[POINTS]) :], heap[int(region[WEIGHTS]) :]
        a, b, c = evaluate(basis, axes, points, weights, count, point, column)
        share = (1.0 - scratch[OVERSTEP, index]) ** 3
        lasting += share * (a + trend)
        drifting += share * b
        passing += share * c
        shares += share
        if with_variance and index == 0:
            own = own_variance(basis)
            left = max(
                own - solve(heap[int(region[FACTOR]) :], count, column, scratch[SOLUTION]), basis[NOISE]
            )
            variance = left * (region[ENERGY] + CONFIDENCE * basis[AMPLITUDE]) / (count + CONFIDENCE)
            unexplained = (left - basis[NOISE]) / own
    return lasting / shares, drifting / shares, passing / shares, variance, unexplained


@lean
def train(region: Floats, heap: Floats, bases: Floats, start: int, scratch: Floats) -> None:
    """Factor a region's nodes from `start` on. The result depends on the nodes, their order and the basis."""
    n_inputs, point, column = _n_inputs(bases), scratch[POINT], scratch[COLUMN]
    axes, basis = n_inputs + PROJECTIONS, bases[int(region[GENERATION])]
    points, weights = heap[int(region[POINTS]) :], heap[int(region[WEIGHTS]) :]
    factor, own = heap[int(region[FACTOR]) :], own_variance(basis)
    if start == 0:
        region[ENERGY] = 0.0
    for node in range(start, int(region[COUNT])):
        at = int(region[NODES]) + node * (NODE_INPUTS + n_inputs)
        target = heap[at + NODE_LABEL] - locate(basis, n_inputs, heap[at + NODE_INPUTS :], point)
        point[axes] = heap[at + NODE_ROW]
        evaluate(basis, axes, points, weights, node, point, column)
        for axis in range(axes + 1):
            points[field(axes, node, axis)] = point[axis]
        variance, residual = extend(
            factor, node, column, own, basis[NOISE], target, weights, scratch[SOLUTION]
        )
        region[ENERGY] += residual * residual / variance


@inner
def insert(
    tree: Floats,
    heap: Floats,
    bases: Floats,
    inputs: Floats,
    row: float,
    label: float,
    serial: float,
    reach: float,
    scratch: Floats,
) -> float:
    """Add a node to the regions that share it, each of which has room. Returns the fullest one's count."""
    n_inputs, fullest = _n_inputs(bases), 0.0
    for index in range(_visit(tree, inputs, SHARED * reach, scratch)):
        region = tree[int(scratch[FOUND, index])]
        node = int(region[COUNT])
        at = int(region[NODES]) + node * (NODE_INPUTS + n_inputs)
        heap[at + NODE_ROW], heap[at + NODE_LABEL], heap[at + NODE_SERIAL] = row, label, serial
        for axis in range(n_inputs):
            heap[at + NODE_INPUTS + axis] = inputs[axis]
        region[COUNT], region[TOUCHED] = node + 1, serial
        train(region, heap, bases, node, scratch)
        fullest = max(fullest, region[COUNT])
    return fullest


@lean
def relabel(
    tree: Floats, heap: Floats, width: int, row: float, old: float, new: float, changed: Floats
) -> float:
    """Replace a label wherever it is stored, marking those regions. Returns its serial number, or -1."""
    serial = -1.0
    for index in range(len(changed)):
        start = int(tree[index, NODES])
        for at in range(start, start + int(tree[index, COUNT]) * width, width):
            if heap[at + NODE_ROW] == row and heap[at + NODE_LABEL] == old:
                heap[at + NODE_LABEL], changed[index], serial = new, 1.0, heap[at + NODE_SERIAL]
    return serial
