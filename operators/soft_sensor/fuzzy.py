"""The `fuzzy` step."""

from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import StrictInt

from streamcell.operators.fuzzy.model import FuzzyApproximator
from streamcell.operators.fuzzy.targets import class_codes
from streamcell.operators.learning.learner import DECISION, RULE, Floats
from streamcell.operators.soft_sensor.layered import LayeredStep
from streamcell.stream.settings import FieldName, settings


@settings
class FuzzyStep(LayeredStep):
    """Adds the virtual feature, its standard deviation and the number of the strongest rule to each record."""

    output: FieldName = "virtual"
    method: Literal["tuned", "net2", "hlm"] | None = None
    max_rules: StrictInt | None = None

    type_name: ClassVar[str] = "fuzzy"

    def make_model(self) -> FuzzyApproximator:
        self._model = self._load_or_make(FuzzyApproximator, method=self.method, max_rules=self.max_rules)
        return self._model

    @property
    def estimates_label(self) -> bool:
        return not self._model.decides

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | {"method": self._model.method}

    @property
    def can_change_inputs(self) -> bool:
        return self._model.method == "tuned" and not self._model.decides

    @property
    def has_named_labels(self) -> bool:
        return bool(self._model.classes)

    def label_numbers(self, labels: list[Any]) -> Floats:
        return class_codes(
            [None if isinstance(y, list | dict) else y for y in labels], self._model.classes or []
        )

    def details(self, output: str, answers: Floats) -> dict[str, Any]:
        model = self._model
        fields = super().details(output, answers) | {f"{output}_rule": _whole_numbers(answers[:, RULE])}
        if model.decides:
            decisions: Any = answers[:, DECISION]
            if model.classes:
                decisions = [
                    None if index is None else model.classes[index] for index in _whole_numbers(decisions)
                ]
            fields[f"{output}_decision"] = decisions
        return fields


def _whole_numbers(column: Floats) -> list[Any]:
    if np.isfinite(column).all():
        return list(column.astype(int).tolist())
    return [int(number) if number == number else None for number in column.tolist()]
