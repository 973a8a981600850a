"""A local RBF network: a k-d tree of regions, each with its own small network."""

from typing import Any

import numpy as np

from operators.learning.learner import Floats, Learner
from operators.learning.model import SampleModel
from operators.rbf.ridge import RidgeLearner
from stream.errors import InputError


class LocalRBF(SampleModel):
    kind = "LocalRBF model"

    def __init__(self, solver: str = "ridge", max_megabytes: float = 64) -> None:
        if solver != "ridge":
            raise InputError(f"solver must be 'ridge', not {solver!r}")
        self.solver, self.max_megabytes = solver, max_megabytes
        super().__init__()

    def new_learner(self, n_inputs: int) -> RidgeLearner:
        return RidgeLearner(n_inputs, int(self.max_megabytes * 1e6))

    def restore_learner(self, state: dict[str, Any]) -> Learner:
        learner = self.new_learner(state["n_inputs"])
        learner.restore(state)
        return learner

    def warm_up(self) -> None:
        inputs = np.random.default_rng(0).random((20, 2))
        learner = self._fit_learner(inputs, inputs[:, 0].copy())
        learner.surface.relabel(0.0, 0.0, 0.0)

    def _fit_learner(self, inputs: Floats, labels: Floats) -> RidgeLearner:
        learner = self.new_learner(inputs.shape[1])
        learner.fit(inputs, labels)
        return learner
