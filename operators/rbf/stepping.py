"""The kernels by which the layers use the regions."""

import math
from typing import NamedTuple

from streamcell.operators.bundles import direct
from streamcell.operators.learning import surface as protocol
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.records import Records, record_type
from streamcell.operators.rbf.basis import HIGH, LEVEL, LOW, SCALARS, STRIDE
from streamcell.operators.rbf.regions import blend, insert
from streamcell.stream.jit import inner

# Counts are of labels. Attention is due when `learned` reaches `pause`, or a region's count reaches `limit`.
# `kept` is the share of labels that become nodes, and `novelty` the logarithm of the variance, in usual ones, that
# they need. `outside` counts labels beyond the basis's bounds, and `error` is the recent squared one.
COUNTERS = record_type(
    "learned",
    "pause",
    "limit",
    "reach",
    "generation",
    "is_exact",
    "is_tuned",
    "kept",
    "novelty",
    "outside",
    "error",
)


class Arrays(NamedTuple):
    counters: Records
    tree: Floats
    heap: Floats
    bases: Floats
    scratch: Floats


def _estimate(arrays: Arrays, point: Floats, tick: float, is_exact: bool, out: Floats) -> bool:
    counters = arrays.counters[0]
    lasting = drifting = passing = variance = unexplained = 0.0
    if counters.is_tuned:
        lasting, drifting, passing, variance, unexplained = blend(
            arrays.tree, arrays.heap, arrays.bases, point, tick, counters.reach, is_exact and counters.is_exact > 0,
            arrays.scratch,
        )  # fmt: skip
    out[protocol.STEADY_VALUE], out[protocol.DRIFTING_PART] = lasting + drifting, drifting
    out[protocol.PASSING_PART], out[protocol.VARIANCE] = passing, variance
    out[protocol.IS_NOVEL], out[protocol.STRONGEST_RULE] = unexplained > 0.5, math.nan
    return True


def _teach(arrays: Arrays, point: Floats, tick: float, label: float, miss: float, novelty: float) -> bool:
    counters, is_node = arrays.counters[0], True
    counters.error += (miss * miss - counters.error) * max(4.0 / (counters.learned + 4.0), 0.005)
    if counters.kept < 1.0 and novelty < math.inf:
        is_node = novelty >= math.exp(counters.novelty)
        counters.novelty += 0.02 * (is_node - counters.kept)
    return _add(arrays, point, tick, label, is_node)


@inner
def _add(arrays: Arrays, point: Floats, tick: float, label: float, is_node: bool) -> bool:
    counters = arrays.counters[0]
    basis, serial, is_outside = arrays.bases[int(counters.generation)], counters.learned, False
    if serial == 0:
        basis[LEVEL] = label
    for at in range(SCALARS, len(basis) - 3 * STRIDE, STRIDE):
        is_outside |= not basis[at + LOW] <= point[(at - SCALARS) // STRIDE] <= basis[at + HIGH]
    counters.outside, counters.learned = counters.outside + is_outside, serial + 1.0
    is_full = is_node and insert(
        arrays.tree, arrays.heap, arrays.bases, point, tick, label, serial, counters.reach, counters.limit,
        arrays.scratch,
    )  # fmt: skip
    return bool(is_full or counters.learned >= counters.pause)


KERNELS = protocol.Kernels(_estimate, _teach)


@direct
def add_rows(arrays: Arrays, table: protocol.Examples, start: int) -> int:
    """A table's rows from `start` on, until attention is due. Returns where to go on."""
    for row in range(start, len(table.labels)):
        if _add(arrays, table.points[row], -1.0, table.labels[row], True):
            return row + 1
    return len(table.labels)
