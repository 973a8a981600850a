"""The `rbf` step."""

from typing import Any, ClassVar, Literal

from pydantic import StrictFloat

from streamcell.operators.rbf.model import LocalRBF
from streamcell.operators.soft_sensor.layered import LayeredStep
from streamcell.stream.settings import settings


@settings
class RBFStep(LayeredStep):
    """Adds a local RBF network's prediction and its standard deviation to each record."""

    solver: Literal["ridge", "hdh", "qhdh"] | None = None
    max_megabytes: StrictFloat | None = None
    """For each key and target."""

    type_name: ClassVar[str] = "rbf"

    def make_model(self) -> LocalRBF:
        return self._load_or_make(LocalRBF, solver=self.solver, max_megabytes=self.max_megabytes)

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | {"solver": self.template.get_params()["solver"]}

    @property
    def can_change_inputs(self) -> bool:
        return bool(self.identity["solver"] == "ridge")
