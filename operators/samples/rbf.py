"""The `rbf` step."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat

from operators.learning.learner import DETAIL, Floats
from operators.rbf.model import LocalRBF
from operators.samples.step import SampleStep
from stream.settings import settings


@settings
class RBFStep(SampleStep):
    """Adds a local RBF network's prediction and its standard deviation to each record."""

    solver: Literal["ridge", "hdh", "qhdh"] = "ridge"
    max_megabytes: PositiveFloat = 64

    type_name: ClassVar[str] = "rbf"

    def make_model(self) -> LocalRBF:
        if self.model:
            return LocalRBF.load(self.model)
        return LocalRBF(solver=self.solver, max_megabytes=self.max_megabytes / len(self.targets))

    def details(self, output: str, answers: Floats) -> dict[str, Any]:
        return {f"{output}_std": answers[:, DETAIL]}
