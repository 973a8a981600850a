"""Kernels over a k-d tree of regions, each a small RBF network with its own nodes and factor.

A region's influence fades over a band beyond each cut that bounds it. With o the distances by which a point
oversteps those cuts, in bands, its weight there is (1 - |o|^2)^3. Weights are normalised, and the region
that holds the point has weight 1, so the blend is continuous everywhere.

Each region has a stretch of one heap: its weights, points, nodes and factor, in that order.
"""

# mypy: warn-return-any=False

from streamcell.operators.learning.factor import WIDTH, extend, load, solve, spread
from streamcell.operators.learning.learner import Floats
from streamcell.operators.rbf.basis import (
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
from streamcell.operators.rbf.likelihood import CONFIDENCE
from streamcell.operators.rbf.tree import AXIS, CUT_WIDTH, LOWER, POSITION, UPPER
from streamcell.operators.simd import larger, largest
from streamcell.stream.jit import inlined, inner, lean

# Row i of the tree describes region i as well as cut i. GENERATION says which of the two bases a region is
# factored under. TOUCHED is the serial number of its newest node. ENERGY is z' K^-1 z. DOUBT and GAP are the
# newest nodes' mean variance given the earlier ones, and mean distance to the nearest, both without noise.
# WEIGHTS to FACTOR are places in the heap.
PER_BAND, COUNT, GENERATION, TOUCHED, IS_FULL, ENERGY, DOUBT, GAP = range(CUT_WIDTH, CUT_WIDTH + 8)
WEIGHTS, POINTS, NODES, FACTOR, TREE_WIDTH = range(GAP + 1, GAP + 6)

# A node: its sample's row number, its label, how many labels came before it, and its inputs.
NODE_ROW, NODE_LABEL, NODE_SERIAL, NODE_INPUTS = range(4)

# Rows of the scratch matrix.
COLUMN, SOLUTION, FOUND, OVERSTEP, POINT, SCRATCH_ROWS = range(6)

# A region also learns the nodes within this share of a band beyond its cuts.
SHARED = 0.75
_MOST_BLENDED = 64


@inlined
def _n_inputs(bases: Floats) -> int:
    return (bases.shape[1] - SCALARS) // STRIDE - PROJECTIONS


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


@inlined
def _gap(basis: Floats, column: Floats, count: int) -> float:
    nearest = spread(0.0)
    for at in range(0, count, WIDTH):
        nearest = larger(nearest, load(column, at))
    return max(own_variance(basis) - basis[NOISE] - largest(nearest), 0.0)


@inner
def blend(
    tree: Floats,
    heap: Floats,
    bases: Floats,
    inputs: Floats,
    row: float,
    reach: float,
    is_exact: bool,
    scratch: Floats,
) -> tuple[float, float, float, float, float]:
    """The surface's three parts at (`inputs`, `row`), a label's variance there, and the share of the signal
    that no node explains. The last two are those of the region that holds the point. Unless `is_exact` they
    are scaled from the distance to its nearest node, which spares reading its factor from memory."""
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
        if index == 0:
            own = own_variance(basis)
            if is_exact:
                left = own - solve(heap[int(region[FACTOR]) :], count, column, scratch[SOLUTION])
            else:
                gap = _gap(basis, column, count)
                left = basis[NOISE] + min(gap * region[DOUBT] / (region[GAP] + 1e-300), 2.0 * gap)
            left = min(max(left, basis[NOISE]), own)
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
        region[ENERGY] = region[DOUBT] = region[GAP] = 0.0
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
        rate = 8.0 / (node + 8.0)
        region[DOUBT] += rate * (variance - basis[NOISE] - region[DOUBT])
        region[GAP] += rate * (_gap(basis, column, node) - region[GAP])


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
    limit: float,
    scratch: Floats,
) -> bool:
    """Add a node to the regions that share it. Marks those that reach `limit`, and is true if any does."""
    n_inputs, is_full = _n_inputs(bases), False
    for index in range(_visit(tree, inputs, SHARED * reach, scratch)):
        region = tree[int(scratch[FOUND, index])]
        node = int(region[COUNT])
        at = int(region[NODES]) + node * (NODE_INPUTS + n_inputs)
        heap[at + NODE_ROW], heap[at + NODE_LABEL], heap[at + NODE_SERIAL] = row, label, serial
        for axis in range(n_inputs):
            heap[at + NODE_INPUTS + axis] = inputs[axis]
        region[COUNT], region[TOUCHED] = node + 1, serial
        train(region, heap, bases, node, scratch)
        if node + 1 >= limit:
            region[IS_FULL] = is_full = True
    return is_full


@lean
def insert_all(
    tree: Floats,
    heap: Floats,
    bases: Floats,
    nodes: Floats,
    start: int,
    reach: float,
    limit: float,
    scratch: Floats,
) -> int:
    """From `start` on, until a region is full. Returns where to go on."""
    for index in range(start, len(nodes)):
        node = nodes[index]
        row, label, serial = node[NODE_ROW], node[NODE_LABEL], node[NODE_SERIAL]
        if insert(tree, heap, bases, node[NODE_INPUTS:], row, label, serial, reach, limit, scratch):
            return index + 1
    return len(nodes)


@lean
def relabel(tree: Floats, heap: Floats, width: int, row: float, change: float, changed: Floats) -> None:
    """Move a row's label wherever it is stored, marking those regions."""
    for index in range(len(changed)):
        start = int(tree[index, NODES])
        for at in range(start, start + int(tree[index, COUNT]) * width, width):
            if heap[at + NODE_ROW] == row:
                heap[at + NODE_LABEL], changed[index] = heap[at + NODE_LABEL] + change, 1.0
