"""A step for a model of the user's own, which takes one sample at a time as River's do."""

import math
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Protocol

import numpy as np
from pydantic import Field

from streamcell.operators.learning import learner
from streamcell.operators.learning.learner import (
    ANSWER_WIDTH,
    CONTEXT,
    CULPRIT,
    DEVIATION,
    DUE,
    LABEL,
    OFFSET,
    QUALITY,
    REASON,
    REPLACES,
    VALUE,
    Floats,
    is_finite,
)
from streamcell.operators.soft_sensor.settings import range_of
from streamcell.operators.soft_sensor.step import SampleStep
from streamcell.operators.soft_sensor.stored import Columns
from streamcell.stream.quality import BAD_INPUT, EXTRAPOLATING, GOOD, SUSPECT, WARMING_UP
from streamcell.stream.settings import settings

_ERROR_MEMORY = 50.0  # labels
# An input may lie this share of its learned range beyond that range.
_MARGIN = 0.25
# A sample's context is the value that was served, whether it can teach, and then its inputs.
_SERVED, _IS_USABLE, _INPUTS = range(3)


class Regressor(Protocol):
    def predict_one(self, x: dict[str, float]) -> float | None: ...

    def learn_one(self, x: dict[str, float], y: float) -> object: ...


@settings
class ModelStep(SampleStep):
    """Gives a model for each key and target the label join, lags, qualities, a deviation, scores and metrics.

    A subclass says how to make a model and how to store one. The model must give the same results whenever it is
    given the same samples in the same order, so seed whatever is random in it.
    """

    warm_up_labels: Annotated[int, Field(ge=1, strict=True)] = 10
    """Until it has learned so many, its values are `warming_up`."""

    type_name: ClassVar[str] = "model"
    # Some models note what they are asked.
    is_read_only_in_queries = False

    @abstractmethod
    def new_model(self) -> Regressor: ...

    @abstractmethod
    def dump_model(self, model: Any) -> Any:
        """As plain values, bytes and NumPy arrays."""

    @abstractmethod
    def load_model(self, dumped: Any) -> Regressor: ...

    def model_bytes(self, model: Any) -> int:
        """About how much memory a model holds. It is asked often."""
        return 10_000

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | {"type": type(self).__name__}

    def warm_up(self) -> None:
        self.load_model(self.dump_model(self.new_model()))
        super().warm_up()

    def new_learner(self, target: int) -> Any:
        return _OneAtATime(self, target, self.new_model())

    def restore_learner(self, target: int, state: dict[str, Any], columns: Columns = None) -> Any:
        restored = _OneAtATime(self, target, self.load_model(state["model"]))
        restored.labels_learned, restored.errors, restored.variance = state["counts"]
        restored.seen[:] = state["seen"]
        return restored


class _OneAtATime:
    """A learner whose deviation is the model's recent RMSE."""

    parts = 1
    labels_held = 0
    answer_width = ANSWER_WIDTH

    def __init__(self, step: ModelStep, target: int, model: Regressor) -> None:
        self._step, self._model = step, model
        self.n_inputs = len(step.features)
        self.context_width = _INPUTS + self.n_inputs
        self.labels_learned, self.errors, self.variance = 0, 0, math.nan
        self.seen = np.array([[np.inf], [-np.inf]]).repeat(self.n_inputs, axis=1)
        """The least and the greatest of each input that it has learned from."""
        self.outcomes = np.empty((0, 2))
        self._output_range = range_of(step.output_range, step.targets[target]) or (-math.inf, math.inf)
        self._allowed = -self.seen
        for name, bounds in step.input_range.items():
            self._allowed[:, step.encoding.spans[name].start] = bounds

    @property
    def nbytes(self) -> int:
        return self._step.model_bytes(self._model)

    def advance(
        self,
        inputs: Floats,
        contexts: Floats,
        schedule: Floats,
        times: Any = None,
        doubts: Any = None,
        ahead: Any = None,
    ) -> Floats:
        answers, own = self._checked(inputs, doubts), contexts[len(contexts) - len(inputs) :]
        own[:, _IS_USABLE], own[:, _INPUTS:] = answers[:, QUALITY] == GOOD, inputs
        self.outcomes = np.zeros((len(schedule), 2))
        done = 0
        for entry, outcome in zip(schedule, self.outcomes, strict=True):
            self._answer(inputs[done : (due := int(entry[DUE]))], answers[done:due], own[done:due])
            outcome[learner.OUTCOME] = self._learn(
                contexts[int(entry[CONTEXT])], entry[LABEL], entry[REPLACES]
            )
            done = due
        self._answer(inputs[done:], answers[done:], own[done:])
        return answers

    def query(self, inputs: Floats, horizons: Any = None) -> Floats:
        answers = self._checked(inputs, None)
        self._answer(inputs, answers, np.empty((len(inputs), 1)))
        return answers

    def state(self) -> dict[str, Any]:
        counts = [self.labels_learned, self.errors, self.variance]
        return {"model": self._step.dump_model(self._model), "counts": counts, "seen": self.seen}

    def _checked(self, inputs: Floats, doubts: Any) -> Floats:
        """Answers without values, with the qualities that the inputs alone decide."""
        answers = np.full((len(inputs), ANSWER_WIDTH), np.nan)
        answers[:, [QUALITY, REASON, CULPRIT, OFFSET]] = GOOD, 0, -1, 0
        is_outside = (inputs < self._allowed[0]) | (inputs > self._allowed[1])
        reasons = np.where(
            is_outside, learner.OUT_OF_RANGE, 0 if doubts is None else learner.INHERITED * (doubts > 0)
        )
        _mark(answers, SUSPECT, reasons)
        _mark(answers, BAD_INPUT, ~is_finite(inputs))
        return answers

    def _answer(self, inputs: Floats, answers: Floats, contexts: Floats) -> None:
        if self.labels_learned:
            for row in (answers[:, QUALITY] != BAD_INPUT).nonzero()[0].tolist():
                value = self._model.predict_one(self._named(inputs[row]))
                if value is not None and math.isfinite(value):
                    answers[row, VALUE] = min(max(value, self._output_range[0]), self._output_range[1])
                    answers[row, DEVIATION] = math.sqrt(self.variance)
            least, greatest = self.seen
            margin = _MARGIN * (greatest - least)
            _mark(
                answers,
                EXTRAPOLATING,
                learner.FAR_INPUT * ((inputs < least - margin) | (inputs > greatest + margin)),
            )
        if self.labels_learned < self._step.warm_up_labels:
            is_better = answers[:, QUALITY] < WARMING_UP
            answers[is_better, QUALITY], answers[is_better, REASON] = WARMING_UP, 0
        contexts[:, _SERVED] = answers[:, VALUE]

    def _learn(self, context: Floats, label: float, replaces: float) -> int:
        if context[_IS_USABLE] < 1:
            return learner.IGNORED
        inputs = context[_INPUTS:]
        self._model.learn_one(self._named(inputs), float(label))
        np.minimum(self.seen[0], inputs, out=self.seen[0])
        np.maximum(self.seen[1], inputs, out=self.seen[1])
        if not math.isnan(replaces):
            return learner.CORRECTED
        self.labels_learned += 1
        if math.isfinite(squared := float(label - context[_SERVED]) ** 2):
            self.errors += 1
            before = self.variance if self.errors > 1 else 0.0
            self.variance = before + (squared - before) / min(self.errors, _ERROR_MEMORY)
        return learner.LEARNED

    def _named(self, inputs: Floats) -> dict[str, float]:
        return dict(zip(self._step.features, inputs.tolist(), strict=True))


def _mark(answers: Floats, quality: int, reasons: Any) -> None:
    """Give `quality` to the better rows that have a reason in some column, and blame the first such column."""
    if reasons.any():
        rows = (reasons.any(axis=1) & (answers[:, QUALITY] < quality)).nonzero()[0]
        culprits = (reasons[rows] > 0).argmax(axis=1)
        answers[rows, QUALITY], answers[rows, CULPRIT] = quality, culprits
        answers[rows, REASON] = 0 if quality == BAD_INPUT else reasons[rows, culprits]
