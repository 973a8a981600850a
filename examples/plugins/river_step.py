"""A River model as a step. It gets the label join, lags, qualities, scores and metrics of the built-in models.

[[flows.plant.steps]]
type = "river_step:RiverStep"
inputs = ["temperature", "flow"]
target = "purity"
learning_rate = 0.02
"""

import pickle
from typing import Any

from river import linear_model, optim, preprocessing

from streamcell import ModelStep, settings


@settings
class RiverStep(ModelStep):
    learning_rate: float = 0.02

    def new_model(self) -> Any:
        regression = linear_model.LinearRegression(optimizer=optim.SGD(self.learning_rate), intercept_lr=0.1)
        return preprocessing.StandardScaler() | regression

    # Pickle is River's only format. Loading it can run code, so let only this pipeline write its state.
    def dump_model(self, model: Any) -> bytes:
        return pickle.dumps(model)

    def load_model(self, dumped: bytes) -> Any:
        return pickle.loads(dumped)

    def check_edit(self, before: Any) -> str | None:
        if before.get("learning_rate", self.learning_rate) != self.learning_rate:
            return "has another learning_rate, and its stored models keep the former one"
        return super().check_edit(before)
