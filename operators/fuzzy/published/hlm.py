"""HLM: Takagi-Sugeno rules whose premises are pure boxes (Nguyen and Ngo, 2008).

Simpson's membership in the box [v, w] is  mean_j (1 - f(x_j - w_j) - f(v_j - x_j)),  f(z) = clip(gamma z, 0, 1).
A plane's membership is the greatest among its boxes. The value is the winner's plane, or the weighted mean.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from streamcell.operators.fuzzy.firing import FIRST, PLANE, WIDTH, Array, measure
from streamcell.operators.fuzzy.published.boxes import cluster_planes, cut_boxes, fuse
from streamcell.operators.fuzzy.published.layers import Network, find_ranges, to_unit
from streamcell.operators.fuzzy.sentences import Condition, Rule, sentence
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.states import checked, require
from streamcell.stream.jit import lean

_PLANE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_GAMMAS = (4.0, 1.0, 2.0, 8.0, 16.0, 32.0)  # the search for the number of planes uses the first
_PATIENCE = 3  # counts of planes tried after the best
_FIRES = 0.5  # the least membership that counts


class Hlm(Network):
    """Each box is read out as a rule of its own, so rule numbers count boxes."""

    def __init__(
        self, ranges: Floats, planes: Floats, boxes: Floats, labels: Array, gamma: float, blend: bool
    ) -> None:
        super().__init__(ranges, planes)
        self.boxes = checked(boxes, (None, 2, planes.shape[1] - 1), "boxes")
        self.labels, self.gamma, self.blend = np.array(labels, np.intp), float(gamma), bool(blend)
        require(self.labels.shape == (len(boxes),) and len(boxes) and gamma > 0, "boxes")
        require(self.labels.min() >= 0 and self.labels.max() < len(planes), "boxes")
        self._edges = np.ascontiguousarray(self.boxes.transpose(1, 2, 0))

    @classmethod
    def build(cls, inputs: Floats, labels: Floats, planes: int, cutting: str, fusion: bool) -> "Hlm":
        ranges = find_ranges(inputs, labels)
        points = to_unit(inputs, ranges[:, :-1])
        found, owners = cluster_planes(points, to_unit(labels, ranges[:, -1]), planes)
        boxes = cut_boxes(points, owners, cutting)
        return cls(ranges, found, *(fuse(*boxes) if fusion else boxes), _GAMMAS[0], False)

    @classmethod
    def fit(
        cls,
        inputs: Floats,
        labels: Floats,
        max_rules: int,
        planes: int | None,
        cutting: str,
        fusion: bool,
        blend: bool | None,
        progress: Callable[[float], None],
    ) -> "Hlm":
        """Choose on validation rows the number of planes, then gamma and `blend`. Then build on all rows."""
        held, known = np.split(
            np.random.default_rng(0).permutation(len(labels)), [min(len(labels) // 5, 2000)]
        )

        def error(network: Hlm, gamma: float, blend: bool) -> float:
            network.gamma, network.blend = gamma, blend
            return float(np.mean((network.answer(inputs[held])[0] - labels[held]) ** 2))

        counts = [planes] if planes else [count for count in _PLANE_COUNTS if count <= max_rules]
        tried: list[tuple[float, int, Hlm]] = []
        for count in counts:
            network = cls.build(inputs[known], labels[known], count, cutting, fusion)
            tried.append((error(network, _GAMMAS[0], bool(blend)), count, network))
            progress(len(tried) / (len(counts) + 1))
            if min(tried) not in tried[-_PATIENCE:]:
                break
        _, count, network = min(tried)
        choices = [
            (gamma, each) for each in ((False, True) if blend is None else (blend,)) for gamma in _GAMMAS
        ]
        best = min(choices, key=lambda choice: error(network, *choice))
        network = cls.build(inputs, labels, count, cutting, fusion)
        network.gamma, network.blend = best
        return network

    @property
    def parts(self) -> int:
        return len(self.boxes)

    def state(self) -> dict[str, Any]:
        own = {"boxes": self.boxes, "labels": self.labels, "gamma": self.gamma, "blend": self.blend}
        return super().state() | own

    def run(self, points: Floats, weights: Floats) -> tuple[Floats, Array, Array]:
        found, fired = np.empty((3, len(points))), np.empty((1, len(self.table), 3, WIDTH))
        scratch = np.empty(len(self.boxes)), np.empty(len(self.planes), np.intp)
        _run(
            self.table,
            self._edges,
            self.labels,
            self.gamma,
            self.blend,
            points,
            fired,
            *scratch,
            found,
            weights,
        )
        return found[0], found[1].astype(np.intp), found[2] >= _FIRES

    def rule_values(self, point: Floats) -> Floats:
        values: Floats = self.planes[self.labels] @ np.append(point, 1)
        return values

    def rules(self, names: Sequence[Hashable], target: Hashable, shares: Floats) -> list[Rule]:
        planes = [self.read_plane(number, names) for number in range(len(self.planes))]
        smallest, width = self.ranges[:, :-1]
        found = []
        for number, (box, label) in enumerate(zip(self.boxes, self.labels, strict=True)):
            (low, high), half = (smallest + width * box).tolist(), (width / (2 * self.gamma)).tolist()
            conditions = tuple(
                Condition(names[j], low[j], high[j], low[j] - half[j], high[j] + half[j], width[j] / 100)
                for j in np.flatnonzero((box[1] - box[0] < 1) & (width > 0)).tolist()
            )
            slopes, intercept, plane = planes[label]
            text = sentence(conditions, target, plane, self.parts == 1)
            found.append(Rule(number, conditions, slopes, intercept, float(shares[number]), text))
        return found


@lean
def _run(
    table: Array,
    edges: Floats,
    labels: Array,
    gamma: float,
    blend: bool,
    points: Floats,
    fired: Array,
    memberships: Floats,
    best_boxes: Array,
    found: Floats,
    weights: Floats,
) -> None:
    """Writes each point's value, its winning box, and that one's membership."""
    _, inputs, boxes = edges.shape
    for row in range(len(points)):
        measure(table, points, row, fired, FIRST)
        for box in range(boxes):
            memberships[box] = inputs
        for j in range(inputs):
            x = points[row, j]
            for box in range(boxes):
                memberships[box] -= min(
                    gamma * (max(x - edges[1, j, box], 0.0) + max(edges[0, j, box] - x, 0.0)), 1.0
                )
        winner = 0
        for plane in range(len(best_boxes)):
            best_boxes[plane] = -1
        for box in range(boxes):
            rival = best_boxes[labels[box]]
            if rival < 0 or memberships[box] > memberships[rival]:
                best_boxes[labels[box]] = box
                winner = box if memberships[box] > memberships[winner] else winner
        is_mean = blend and memberships[winner] > 0
        total = value = 0.0
        for box in best_boxes:
            total += memberships[box] if box >= 0 else 0.0
        for plane, box in enumerate(best_boxes):
            if box >= 0:
                weight = memberships[box] / total if is_mean else 1.0 if box == winner else 0.0
                value += weight * fired[0, plane // WIDTH, PLANE, plane % WIDTH]
                if len(weights):
                    weights[row, box] = weight
        found[0, row], found[1, row], found[2, row] = value, winner, memberships[winner] / inputs
