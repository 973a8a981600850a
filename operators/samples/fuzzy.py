"""The `fuzzy` step."""

from typing import Any, ClassVar

from operators.fuzzy.model import FuzzyApproximator
from operators.learning.learner import DECISION, DETAIL, Floats
from operators.samples.step import SampleStep
from stream.settings import FieldName, settings


@settings
class FuzzyStep(SampleStep):
    """Adds the virtual feature and the number of the strongest rule to each record."""

    output: FieldName = "virtual"

    type_name: ClassVar[str] = "fuzzy"

    def make_model(self) -> FuzzyApproximator:
        return FuzzyApproximator.load(self.model) if self.model else FuzzyApproximator()

    def details(self, output: str, answers: Floats) -> dict[str, Any]:
        model = self.template
        assert isinstance(model, FuzzyApproximator)
        fields: dict[str, Any] = {f"{output}_rule": _whole_numbers(answers[:, DETAIL])}
        if getattr(model, "decides", False):
            decisions: Any = answers[:, DECISION]
            if model.classes:
                decisions = [
                    None if index is None else model.classes[index] for index in _whole_numbers(decisions)
                ]
            fields[f"{output}_decision"] = decisions
        return fields


def _whole_numbers(column: Floats) -> list[int | None]:
    return [int(number) if number == number else None for number in column.tolist()]
