"""The regions of the `ridge` solver: their memory, and how they split, merge and forget."""

# mypy: warn-return-any=False

import functools
import threading
from typing import Any

import numpy as np

from streamcell.operators.learning.factor import WIDTH, factor_size, inverse_diagonal, padded
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.states import checked, require
from streamcell.operators.rbf import basis as b
from streamcell.operators.rbf import regions as r
from streamcell.operators.rbf import tree as kd
from streamcell.operators.rbf.tuning import cut_merit
from streamcell.operators.simd import aligned_zeros

# In nodes.
_LARGEST_REGION, _SMALLEST_REGION, _FIRST_CAPACITY = 384, 96, 16

# A cut's band, as a share of the span of the middle three quarters of its nodes.
_BAND = 0.1

# The columns of the tree that are stored. The rest, and the heap, follow from them and the nodes.
_STORED = r.TOUCHED + 1

_threads = threading.local()


def scratch(width: int) -> Floats:
    """This thread's working space, for points and receipts of up to `width` numbers."""
    space: Floats | None = getattr(_threads, "space", None)
    if space is None or space.shape[1] < width:
        space = _threads.space = aligned_zeros(64, padded(max(width, _LARGEST_REGION)))
    return space


def _footprint(capacity: int, n_inputs: int) -> int:
    return capacity * (2 + b.PROJECTIONS + r.NODE_INPUTS + 2 * n_inputs) + factor_size(capacity)


@functools.lru_cache(maxsize=256)
def _capacities(n_inputs: int, budget: int) -> tuple[int, ...]:
    """The room in each region that fits in `budget` bytes.

    Large regions are more accurate and cost their size squared a label. So the first are large, while labels
    are few, and later ones smaller. A tight budget shrinks them all, to leave room for several.
    """
    largest = _LARGEST_REGION
    while largest > 2 * _FIRST_CAPACITY and 12 * 8 * _footprint(largest, n_inputs) > budget:
        largest -= WIDTH
    capacities: list[int] = []
    while True:
        capacity = padded(int(max(largest * (len(capacities) + 1) ** -0.2, min(largest, _SMALLEST_REGION))))
        budget -= 8 * (_footprint(capacity, n_inputs) + r.TREE_WIDTH)
        if budget < 0 and capacities:
            return tuple(capacities)
        capacities.append(capacity)


@functools.lru_cache(maxsize=256)
def _layout(n_inputs: int, capacities: tuple[int, ...]) -> tuple[Floats, int]:
    """A tree of one empty region that holds each region's places in the heap, and the heap's size."""
    sizes, ends = np.array(capacities), np.cumsum([_footprint(size, n_inputs) for size in capacities])
    tree = np.zeros((len(sizes), r.TREE_WIDTH))
    tree[0, kd.LOWER], tree[1:, r.WEIGHTS] = ~0, ends[:-1]
    tree[:, r.POINTS] = tree[:, r.WEIGHTS] + sizes
    tree[:, r.NODES] = tree[:, r.POINTS] + sizes * (n_inputs + b.PROJECTIONS + 1)
    tree[:, r.FACTOR] = tree[:, r.NODES] + sizes * (r.NODE_INPUTS + n_inputs)
    return tree, int(ends[-1])


class OtherBudget(Exception):
    """Stored regions do not have the sizes that this budget gives."""


class Forest:
    """Regions split as they fill until the budget is spent. After that a full region takes the place of an
    idle one, which merges with a neighbour, or else drops its least useful nodes."""

    def __init__(self, n_inputs: int, budget: int) -> None:
        self.n_inputs = n_inputs
        self.capacities = _capacities(n_inputs, budget)
        self.bases = np.zeros((2, b.basis_size(n_inputs)))
        # Until the first refit the surface is flat, at the labels' mean.
        self.bases[:, b.A0], self.bases[:, b.NOISE] = 1e6, 1.0
        table = b.columns(self.bases[0])
        table[b.LOW], table[b.HIGH] = -np.inf, np.inf
        self.generation = 0
        self.size = 1
        self._allocate((_FIRST_CAPACITY,))

    @property
    def limit(self) -> int:
        """The count at which a region is full. One place is spare, for a label that confirms another."""
        return int(self.tree[self.size - 1, r.POINTS] - self.tree[self.size - 1, r.WEIGHTS]) - 1

    @property
    def reach(self) -> float:
        """The share of each band in use. It falls as the tree deepens, so that few regions overlap."""
        return float(min(1.0, (self.size / 8) ** -0.3))

    @property
    def nbytes(self) -> int:
        """The heap beyond the last region is never written, so the system gives it no memory."""
        used = self.tree[self.size - 1, r.FACTOR] + factor_size(self.limit + 1)
        return 8 * int(used) + self.tree.nbytes + self.bases.nbytes

    def nodes(self, region: int) -> Floats:
        start, count = int(self.tree[region, r.NODES]), int(self.tree[region, r.COUNT])
        width = r.NODE_INPUTS + self.n_inputs
        return self.heap[start : start + count * width].reshape(count, width)

    def sample(self, most: int) -> Floats:
        """Up to `most` nodes, spread evenly over all that are stored."""
        ends = np.cumsum(self.tree[: self.size, r.COUNT])
        picks = np.linspace(0, ends[-1] - 1, min(most, int(ends[-1]))).round()
        homes, width = np.searchsorted(ends, picks, side="right"), r.NODE_INPUTS + self.n_inputs
        starts = self.tree[homes, r.NODES] + (picks - ends[homes] + self.tree[homes, r.COUNT]) * width
        return np.lib.stride_tricks.sliding_window_view(self.heap, width)[starts.astype(np.intp)]

    def active_regions(self, most: int) -> list[int]:
        """Up to `most` regions, spread over the half that learned last."""
        recent = np.argsort(-self.tree[: self.size, r.TOUCHED], kind="stable")[
            : max(self.size // 2, 2 * most)
        ]
        return list(recent[:: -(-len(recent) // most)])

    def left_out(self, region: int) -> tuple[Floats, Floats]:
        """Each node's error when predicted from the others, and that error's variance in amplitudes."""
        count, weights = int(self.tree[region, r.COUNT]), self.heap[int(self.tree[region, r.WEIGHTS]) :]
        precisions = np.empty(padded(count))
        inverse_diagonal(self.heap[int(self.tree[region, r.FACTOR]) :], count, precisions)
        return weights[:count] / precisions[:count], 1 / precisions[:count]

    def install(self, basis: Floats) -> None:
        """Begin a generation. Regions keep the last one's basis until `refresh` reaches them."""
        while self.refresh():
            pass
        self.generation = 1 - self.generation
        self.bases[self.generation] = basis

    def refresh(self) -> bool:
        """Bring the most recently used stale region up to date. False if there is none."""
        tree = self.tree[: self.size]
        region = int(np.argmax(np.where(tree[:, r.GENERATION] != self.generation, tree[:, r.TOUCHED], -1)))
        if tree[region, r.GENERATION] == self.generation:
            return False
        tree[region, r.GENERATION] = self.generation
        self._train(region)
        return True

    def relabel(self, row: float, change: float) -> bool:
        """Move the label of one row's node. False if it is not stored."""
        changed = np.zeros(self.size)
        r.relabel(self.tree, self.heap, r.NODE_INPUTS + self.n_inputs, row, change, changed)
        for region in np.flatnonzero(changed).tolist():
            self._train(region)
        return bool(changed.any())

    def make_room(self) -> None:
        """Split or thin the regions that the kernel has marked as full."""
        for region in self.tree[: self.size, r.IS_FULL].nonzero()[0].tolist():
            self.tree[region, r.IS_FULL] = 0
            if self.tree[region, r.COUNT] < self.limit:  # it has just been merged
                continue
            if self.size == 1 and self.limit + 1 < self.capacities[0]:
                nodes = self.nodes(0)
                self._allocate((min(2 * (self.limit + 1), self.capacities[0]),))
                self._place(0, nodes)
            elif not self._split(region):
                self._place(region, self._most_useful(region, self.limit // 2))

    def _allocate(self, capacities: tuple[int, ...]) -> None:
        """Start again with one empty region, and room for as many as there are `capacities`."""
        tree, size = _layout(self.n_inputs, capacities)
        self.tree, self.heap = tree.copy(), aligned_zeros(size)

    def _train(self, region: int) -> None:
        r.train(self.tree[region], self.heap, self.bases, 0, scratch(self.n_inputs + WIDTH))

    def _place(self, region: int, nodes: Floats) -> None:
        """Make `nodes`, which are not a view of the heap, all that `region` holds."""
        self.tree[region, r.COUNT : r.TOUCHED + 1] = (
            len(nodes),
            self.generation,
            nodes[-1, r.NODE_SERIAL],
        )
        self.nodes(region)[:] = nodes
        self._train(region)

    def _most_useful(self, region: int, count: int) -> Floats:
        """The nodes that are newest and that the others predict least surely, in their order."""
        nodes, variances = self.nodes(region), self.left_out(region)[1]
        kept = (np.log(variances) + np.arange(len(nodes)) * (4 / len(nodes))).argsort()[-count:]
        kept.sort()
        return nodes.take(kept, axis=0)

    def _split(self, region: int) -> bool:
        """Cut a region near its median, across the input along which the surface varies most in it."""
        idle = self._idle_region() if self.size == len(self.capacities) else None
        if self.size == len(self.capacities) and idle in (None, region):
            return False
        nodes, axes = self.nodes(region).copy(), self.n_inputs + b.PROJECTIONS
        start, count = int(self.tree[region, r.POINTS]), len(nodes)
        points = self.heap[start : start + (count & -WIDTH) * (axes + 1)].reshape(-1, axes + 1, WIDTH)
        basis = b.columns(self.bases[int(self.tree[region, r.GENERATION])])
        variation = (points.var(axis=(0, 2))[:axes] * basis[b.CUT_WEIGHT])[: self.n_inputs]
        # An input with many equal values may not cut evenly. The next best is then weighed against it.
        best = -1.0
        for candidate in np.argsort(-variation, kind="stable").tolist():
            if variation[candidate] <= best:
                break
            ordered = np.sort(nodes[:, r.NODE_INPUTS + candidate])
            gap = kd.middle_gap(ordered)
            evenness = min(gap[0], count - gap[0]) / (count // 2)
            merit = variation[candidate] * evenness * cut_merit(ordered)
            if evenness >= 0.125 and merit > best:
                best, axis, values, (below, position) = merit, candidate, ordered, gap
        if best < 0:
            return False
        band = max(_BAND * (values[-1 - count // 8] - values[count // 8]), values[below] - position, 1e-200)

        if idle is None:
            if len(self.tree) == 1:
                self._allocate(self.capacities)
            cut = spare = self.size
            self.size += 1
        else:
            cut, spare = self._dissolve(idle, busy=region), idle
        beyond = nodes[:, r.NODE_INPUTS + axis] - position
        sides = [region, spare] if below >= count // 2 else [spare, region]
        kd.redirect(self.tree, ~region, cut)
        self.tree[cut, : r.PER_BAND + 1] = axis, position, ~sides[0], ~sides[1], 1 / band
        for side, is_own in zip(sides, (beyond <= 0, beyond > 0), strict=True):
            room = int(min(self.tree[side, r.POINTS] - self.tree[side, r.WEIGHTS], count)) - 4
            shared = is_own | (np.abs(beyond) < r.SHARED * self.reach * band)
            self._place(side, nodes[shared if shared.sum() <= 0.8 * room else is_own][-room:])
        return True

    def _idle_region(self) -> int | None:
        """The region that has gone longest without a label, if that is far longer than its share explains."""
        touched = self.tree[: self.size, r.TOUCHED]
        region, newest = int(touched.argmin()), touched[touched.argmax()]
        return region if newest - touched[region] > 64 * self.size + 2 * self.limit else None

    def _dissolve(self, region: int, busy: int) -> int:
        """Give a region's box and its most useful nodes to a neighbour. Returns the cut that is now free."""
        nodes, tree = self._most_useful(region, self.limit // 4), self.tree
        cut, side = np.argwhere(tree[:, kd.LOWER : kd.UPPER + 1] == ~region)[0].tolist()
        branch = int(tree[cut, kd.UPPER - side])
        kd.redirect(tree, cut, branch)
        tree[cut, kd.LOWER : kd.UPPER + 1] = 0
        centre = nodes[:, r.NODE_INPUTS :].mean(axis=0)
        while branch >= 0:
            branch = int(
                tree[branch, kd.LOWER + (centre[int(tree[branch, kd.AXIS])] > tree[branch, kd.POSITION])]
            )
        if ~branch != busy:
            nodes = np.concatenate([nodes, self._most_useful(~branch, self.limit // 2)])
            self._place(~branch, nodes[np.unique(nodes[:, r.NODE_SERIAL], return_index=True)[1]])
        return int(cut)

    def state(self) -> dict[str, Any]:
        return {
            "bases": self.bases,
            "generation": self.generation,
            "room": self.limit + 1,
            "tree": self.tree[: self.size, :_STORED],
            "nodes": np.concatenate([self.nodes(region) for region in range(self.size)]),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Factors are computed again, by the same steps that first made them."""
        tree = checked(state["tree"], (None, _STORED), "tree")
        nodes = checked(state["nodes"], (None, r.NODE_INPUTS + self.n_inputs), "nodes")
        self.bases = checked(state["bases"], self.bases.shape, "bases", finite=False)
        self.generation, self.size, room = state["generation"], len(tree), state["room"]
        require(
            type(self.generation) is type(room) is int and self.generation in (0, 1) and self.size, "regions"
        )
        usual = list(self.capacities[self.size - 1 : self.size])
        usual += [early for early in (16, 32, 64, 128, 256) if self.size == 1 and early < usual[0]]
        if self.size > len(self.capacities) or room not in usual:
            raise OtherBudget
        self._allocate(self.capacities if self.size > 1 else (room,))
        counts, rooms = tree[:, r.COUNT], (self.tree[:, r.POINTS] - self.tree[:, r.WEIGHTS])[: self.size]
        require(
            np.all((counts >= 0) & (counts <= rooms - 2))
            and counts.sum() == len(nodes)
            and not (counts % 1).any(),
            "counts",
        )
        kd.require_tree(tree, self.n_inputs)
        require(np.isin(tree[:, r.GENERATION], (0, 1)).all(), "tree")
        self.tree[: self.size, :_STORED] = tree
        for region, own in enumerate(np.split(nodes, np.cumsum(counts[:-1]).astype(int))):
            self.nodes(region)[:] = own
            self._train(region)

    def refill(self, state: dict[str, Any]) -> None:
        """After `restore` has found another budget: cut new regions, by adding the nodes again in their order."""
        nodes = state["nodes"][np.unique(state["nodes"][:, r.NODE_SERIAL], return_index=True)[1]]
        self.size, start = 1, 0
        self._allocate((_FIRST_CAPACITY,))
        self.tree[0, r.GENERATION] = self.generation
        while start < len(nodes):
            space = scratch(self.n_inputs + WIDTH)
            start = r.insert_all(
                self.tree, self.heap, self.bases, nodes, start, self.reach, float(self.limit), space
            )
            self.make_room()
