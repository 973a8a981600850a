"""Tuned rules in the layers, and the rules that they add up to."""

import math
from collections.abc import Hashable, Sequence
from typing import cast

import numpy as np

from streamcell.operators.fuzzy.descent import fire
from streamcell.operators.fuzzy.firing import HIGH, HIGH_STEEPNESS, LOW, LOW_STEEPNESS, SLOPE, Array, boxes_of
from streamcell.operators.fuzzy.growth import single_rule, with_ones
from streamcell.operators.fuzzy.readout import read_rules
from streamcell.operators.fuzzy.scaling import CEILING, FLOOR, GAIN, MEAN, to_points
from streamcell.operators.fuzzy.sentences import Rule
from streamcell.operators.fuzzy.surface import RuleSurface
from streamcell.operators.learning.dynamics import Path
from streamcell.operators.learning.effects import labelled_points
from streamcell.operators.learning.layered import LayeredLearner
from streamcell.operators.learning.learner import Floats


class TunedLearner(LayeredLearner):
    def rules(self, input_names: Sequence[Hashable], target_name: Hashable) -> list[Rule]:
        """Those of the steady value."""
        model = self.core.model
        if not self.core.count:
            return []
        frame, rules = self._steady_rules()
        remembered = labelled_points(self.core, 4096)
        weights = fire(boxes_of(rules), to_points(remembered, frame))[1].astype(np.float64)
        width = model["labels"]["highest"] - model["labels"]["lowest"]
        tolerance = min(max(0.25 * math.sqrt(model["mix"]["squared_error"]), 1e-4 * width), 0.02 * width)
        tolerance = max(tolerance, 1e-9 * abs(model["labels"]["mean"]), 1e-100)
        names = [_name(path, input_names) for path in self.core.paths]
        return read_rules(frame, rules, remembered, weights, names, target_name, tolerance)

    def fired(self, sample: Floats) -> tuple[Floats, Floats]:
        """Each rule's weight and value for one sample, which is a matrix of one row. They add up to its value."""
        value, point = self.values(sample).item(), self.core.last_point()
        weights, values = _fired(*self._steady_rules(), point)
        return weights, values + (value - weights @ values)

    def _steady_rules(self) -> tuple[Array, Array]:
        """The surface's rules, with the planes and the offset folded into theirs."""
        surface, channels = cast(RuleSurface, self.surface), self.core.arrays.channels
        on_plane, on_surface = self.core.model["mix"]["steady_shares"].reshape(3, -1)[:2]
        frame = np.array([channels["centre"], channels["per_spread"], channels["low"], channels["high"]])
        frame[FLOOR:] += np.outer([-1, 1], channels["high"] - channels["low"])
        if surface.is_built:
            rules, is_known = surface.rules, surface.frame[GAIN] > 0
            frame[:, is_known] = surface.frame[:, is_known]
            rules[:, :-1][:, ~is_known] = 0
        else:
            rules, on_plane, on_surface = (
                single_rule(np.zeros(len(channels) + 1)),
                on_plane + on_surface,
                0 * on_surface,
            )
        slopes = (
            channels["slopes"] @ on_plane.reshape(-1, 2).sum(axis=1)
            + on_surface.sum() * channels["stated_slope"]
        )
        rules[:, :, SLOPE] *= on_surface.sum()
        rules[:, :-1, SLOPE] += slopes / np.where(frame[GAIN] > 0, frame[GAIN], np.inf)
        weights, values = _fired(frame, rules, channels["centre"])
        rules[:, -1, SLOPE] += self.steady_values(channels["centre"][None]).item() - weights @ values
        return frame, rules


def _fired(frame: Array, rules: Array, point: Floats) -> tuple[Floats, Floats]:
    z = (np.clip(point, frame[FLOOR], frame[CEILING]) - frame[MEAN]) * frame[GAIN]
    below, above = np.maximum(rules[:, :-1, LOW] - z, 0), np.maximum(z - rules[:, :-1, HIGH], 0)
    distances = (below**2 * rules[:, :-1, LOW_STEEPNESS] + above**2 * rules[:, :-1, HIGH_STEEPNESS]).sum(
        axis=1
    )
    weights = np.exp2(distances.min() - distances) * (distances < distances.min() + 40)
    return weights / weights.sum(), rules[:, :, SLOPE] @ with_ones(z[None])[0]


def _name(path: Path, input_names: Sequence[Hashable]) -> Hashable:
    if path.column < 0:
        return "(removed)"
    delayed = (
        f"{input_names[path.column]}[t-{path.dead_time}]" if path.dead_time else input_names[path.column]
    )
    return f"lag({delayed}, {path.time_constant:.3g})" if path.time_constant else delayed
