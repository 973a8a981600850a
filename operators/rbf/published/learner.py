"""The thesis's local network: boxes of at most so many nodes, each with its own interpolating network."""

import math
from typing import Any

import numpy as np

from streamcell.operators.learning import published as guard
from streamcell.operators.learning.learner import (
    CORRECTED,
    DEVIATION,
    HELD,
    LEARNED,
    QUALITY,
    SERVED,
    VALUE,
    Floats,
)
from streamcell.operators.learning.published import INPUTS, PublishedLearner
from streamcell.operators.learning.states import checked, require
from streamcell.operators.rbf import tree as kd
from streamcell.operators.rbf.published import network as n
from streamcell.operators.rbf.published.network import Method, Network
from streamcell.operators.rbf.relevance import relevance
from streamcell.stream.errors import InputError
from streamcell.stream.quality import EXTRAPOLATING, GOOD

_NEXT_ROW, _LEARNED, _STORED, _SCORED, _SQUARED_ERROR = range(5)
_WARM, _ERROR_MEMORY = 20, 200  # labels
_REGION_BYTES = 400  # beside its nodes


class InterpolatingLearner(PublishedLearner):
    """A label retrains only its box. Once the budget is spent, it takes the place of that box's oldest node."""

    def __init__(self, n_inputs: int, budget: int, method: Method, region_size: int) -> None:
        super().__init__(n_inputs)
        self.ranges = np.tile([np.inf, -np.inf], (n_inputs, 1))
        self.networks = [Network(method, np.empty((0, n.INPUTS + n_inputs)))]
        self._budget, self._method, self._region_size = budget, method, region_size
        self._tree = np.array([[0.0, 0.0, ~0, 0.0]])
        self._counters = np.zeros(5)
        self._rows = 0.0

    @property
    def nbytes(self) -> int:
        return 8 * int(self._counters[_STORED]) * (n.INPUTS + self.n_inputs) + _REGION_BYTES * (
            self.parts + 1
        )

    @property
    def parts(self) -> int:
        return len(self.networks)

    @property
    def labels_learned(self) -> int:
        return int(self._counters[_LEARNED])

    def query(self, inputs: Floats, horizons: Floats | None = None) -> Floats:
        answers, is_usable = self._no_answers(inputs)
        if not self.labels_learned:
            return answers
        for region, rows in self._route(inputs, np.flatnonzero(is_usable)):
            answers[rows, VALUE] = self.networks[region].values(inputs[rows])
        answers[is_usable, DEVIATION] = math.sqrt(self._counters[_SQUARED_ERROR])
        if self.labels_learned >= _WARM:
            low, high = self.ranges.T
            is_near = (np.abs(inputs[is_usable] - (low + high) / 2) <= 0.75 * (high - low)).all(axis=1)
            answers[is_usable, QUALITY] = np.where(is_near, GOOD, EXTRAPOLATING)
        return answers

    def fit(self, inputs: Floats, labels: Floats) -> None:
        """Learn a finite table as a new learner: merge repeated points, cut the boxes, and train each once."""
        if self._method.on_grid:
            _require_grid(inputs)
        keys = np.round(inputs / n.rounding(inputs) / 2)
        _, first, owners, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True, axis=0
        )
        nodes = n.new_nodes(inputs[first], labels[first])
        nodes[:, n.LABEL], nodes[:, n.LABELS] = np.bincount(owners, labels) / counts, counts
        np.minimum.at(nodes[:, n.LEAST], owners, labels)
        np.maximum.at(nodes[:, n.GREATEST], owners, labels)
        if nodes.nbytes + 2 * _REGION_BYTES * len(nodes) / self._region_size > self._budget:
            raise InputError(
                f"{len(nodes):,} nodes do not fit in {self._budget / 1e6:g} MB; raise max_megabytes"
            )
        self.ranges = np.column_stack([inputs.min(axis=0), inputs.max(axis=0)])
        self._counters[[_LEARNED, _STORED, _SQUARED_ERROR]] = len(labels), len(nodes), labels.var()
        guard.prime(self._guard, labels, float(labels.var()))
        self.networks[0].nodes = nodes[np.argsort(first)]
        self._split(0)

    def regions(self) -> list[kd.Region]:
        return kd.describe(self._tree, [len(network.nodes) for network in self.networks], self.n_inputs)

    def relevance(self) -> Floats:
        inputs = np.concatenate([network.nodes[:, n.INPUTS :] for network in self.networks])
        return relevance(self.values, inputs[:: len(inputs) // 500 + 1])

    def _route(self, inputs: Floats, rows: Any) -> list[tuple[int, Any]]:
        """Each region that holds some of `rows`, with those rows."""
        pending, routed = [(int(self._tree[0, kd.LOWER]), rows)], []
        while pending:
            branch, rows = pending.pop()
            if branch < 0:
                routed.append((~branch, rows))
            else:
                axis, position, lower, upper = self._tree[branch].tolist()
                is_above = inputs[rows, int(axis)] > position
                sides = (int(lower), rows[~is_above]), (int(upper), rows[is_above])
                pending += [side for side in sides if len(side[1])]
        return routed

    def _home(self, inputs: Floats) -> int:
        return self._route(inputs[None], np.arange(1))[0][0]

    def _take(self, context: Floats, label: float, replaces: float) -> tuple[int, bool]:
        if not math.isnan(replaces) and self.labels_learned:
            network = self.networks[self._home(context[INPUTS:])]
            node = network.find(context[INPUTS:])
            if node is not None and node[n.LEAST] <= replaces <= node[n.GREATEST]:
                _relabel(network, node, label, replaces)
                return CORRECTED, True
        verdict = guard.screen(self._guard, context, label)
        if verdict == guard.CONFIRMED:
            self._learn(self._guard[guard.HELD_CONTEXT :], self._guard[guard.HELD_LABEL])
        if verdict != guard.HELD:
            self._learn(context, label)
        return HELD if verdict == guard.HELD else LEARNED, True

    def _learn(self, context: Floats, label: float) -> None:
        counters, inputs = self._counters, context[INPUTS:]
        counters[_LEARNED] += 1
        if not math.isnan(context[SERVED]):
            counters[_SCORED] += 1
            change = (label - context[SERVED]) ** 2 - counters[_SQUARED_ERROR]
            counters[_SQUARED_ERROR] += change / min(counters[_SCORED], _ERROR_MEMORY)
        self.ranges = np.column_stack(
            [np.minimum(self.ranges[:, 0], inputs), np.maximum(self.ranges[:, 1], inputs)]
        )

        region = self._home(inputs)
        network = self.networks[region]
        if (node := network.find(inputs)) is not None:
            node[n.LABELS] += 1
            _relabel(network, node, label, node[n.LABEL])
            return
        is_spent = self.nbytes + _REGION_BYTES + 8 * (n.INPUTS + self.n_inputs) > self._budget
        kept = network.nodes[1:] if is_spent else network.nodes
        counters[_STORED] += len(kept) + 1 - len(network.nodes)
        network.nodes = np.vstack([kept, n.new_nodes(inputs[None], np.array([label]))])
        if len(network.nodes) > self._region_size:
            self._split(region)
        else:
            network.train(known=len(kept))

    def _split(self, region: int) -> None:
        """Halve a box across its longest side until its parts are small enough, and train them afresh."""
        pending = [region]
        while pending:
            network = self.networks[region := pending.pop()]
            inputs = network.nodes[:, n.INPUTS :]
            if len(inputs) <= self._region_size:
                network.train()
                continue
            axis, new = int(np.ptp(inputs, axis=0).argmax()), len(self.networks)
            position = kd.middle_gap(np.sort(inputs[:, axis]))[1]
            kd.redirect(self._tree, ~region, new)
            self._tree = np.vstack([self._tree, [axis, position, ~region, ~new]])
            is_above = inputs[:, axis] > position
            self.networks.append(Network(self._method, network.nodes[is_above]))
            network.nodes = network.nodes[~is_above]
            pending += [region, new]

    def state(self) -> dict[str, Any]:
        self._counters[_NEXT_ROW] = self._rows
        return {
            "n_inputs": self.n_inputs,
            "tree": self._tree,
            "nodes": [network.nodes for network in self.networks],
            "bounds": [network.bound for network in self.networks],
            "ranges": self.ranges,
            "counters": self._counters,
            "guard": self._guard,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._tree = checked(state["tree"], (len(state["nodes"]), kd.CUT_WIDTH), "regions")
        kd.require_tree(self._tree, self.n_inputs)
        self.networks = [
            Network(self._method, checked(nodes, (None, n.INPUTS + self.n_inputs), "nodes"), float(bound))
            for nodes, bound in zip(state["nodes"], state["bounds"], strict=True)
        ]
        require(all((network.nodes[:, n.RADIUS] > 0).all() for network in self.networks), "radii")
        places = np.concatenate([network.nodes[:, n.INPUTS :] for network in self.networks])
        require(len(np.unique(places, axis=0)) == len(places), "nodes")
        self.ranges = checked(state["ranges"], self.ranges.shape, "ranges", finite=False)
        self._counters = checked(state["counters"], self._counters.shape, "counters")
        require((self._counters >= 0).all(), "counters")
        self._rows = self._counters[_NEXT_ROW]
        self._guard = checked(state["guard"], self._guard.shape, "held labels", finite=False)


def _relabel(network: Network, node: Floats, new: float, old: float) -> None:
    node[n.LABEL] += (new - old) / node[n.LABELS]
    node[n.LEAST], node[n.GREATEST] = min(node[n.LEAST], new), max(node[n.GREATEST], new)
    network.train(known=len(network.nodes))


def _require_grid(inputs: Floats) -> None:
    steps = np.diff(np.sort(inputs, axis=0), axis=0) / n.grid_steps(inputs)
    if (is_uneven := np.abs(steps - steps.round()) > 0.05).any():
        raise InputError(
            f"solver 'qhdh' needs nodes on an evenly spaced grid, and input {is_uneven.any(axis=0).argmax()} "
            "is not on one; use solver 'hdh' or 'ridge'"
        )
