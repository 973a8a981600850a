"""The `rbf` step."""

from typing import Any, ClassVar, Literal

from pydantic import StrictFloat

from streamcell.operators.learning.learner import DETAIL, Floats
from streamcell.operators.rbf.model import LocalRBF
from streamcell.operators.soft_sensor.step import SampleStep
from streamcell.stream.settings import settings


@settings
class RBFStep(SampleStep):
    """Adds a local RBF network's prediction and its standard deviation to each record."""

    solver: Literal["ridge", "hdh", "qhdh"] | None = None
    max_megabytes: StrictFloat | None = None
    """For each key and target."""

    type_name: ClassVar[str] = "rbf"

    def make_model(self) -> LocalRBF:
        return self._load_or_make(LocalRBF, solver=self.solver, max_megabytes=self.max_megabytes)

    def details(self, output: str, answers: Floats) -> dict[str, Any]:
        return {f"{output}_std": answers[:, DETAIL]}
