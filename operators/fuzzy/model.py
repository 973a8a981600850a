"""The fuzzy approximator."""

from typing import Any

import numpy as np

from operators.fuzzy.learner import TunedLearner
from operators.fuzzy.training import train
from operators.learning.learner import LARGEST_NUMBER, Floats, Learner
from operators.learning.model import SampleModel


class FuzzyApproximator(SampleModel):
    kind = "FuzzyApproximator model"
    classes = None
    decides = False

    def __init__(self, max_rules: int = 32) -> None:
        self.max_rules = max_rules
        super().__init__()

    def new_learner(self, n_inputs: int) -> Learner:
        return TunedLearner(n_inputs, self.max_rules)

    def restore_learner(self, state: dict[str, Any]) -> Learner:
        return TunedLearner.restore(state)

    def warm_up(self) -> None:
        inputs = np.random.default_rng(0).normal(size=(100, 2))
        FuzzyApproximator().partial_fit(inputs, np.abs(inputs[:, 0])).predict(inputs)

    def rules(self) -> list[Any]:
        names = self.input_names or [f"x{j}" for j in range(self._n_inputs)]
        return [rule for learner, target in zip(self.learners, self.target_names or ["y"] * len(self.learners)) for rule in learner.rules(names, target)]

    def _fit_learner(self, inputs: Floats, labels: Floats) -> Learner:
        is_usable = (np.abs(inputs) <= LARGEST_NUMBER).all(axis=1) & (np.abs(labels) <= LARGEST_NUMBER)
        inputs, labels = inputs[is_usable], labels[is_usable]
        trained = train(inputs, labels, self.max_rules, lambda share: None)
        return TunedLearner.trained(trained, inputs, labels, self.max_rules)

    def _deviations(self, learner: Any, answers: Floats) -> Floats:
        return answers[:, 0] * 0 + learner.usual_error
