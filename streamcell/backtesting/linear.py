"""The linear model that a backtest compares with: ridge regression that forgets old labels.

Units that share it each keep their own means, which is the fixed-effects estimator.
"""

import math
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import StrictBool

from streamcell.operators.learning.learner import (
    ANSWER_WIDTH,
    CONTEXT,
    DUE,
    LABEL,
    LARGEST_NUMBER,
    ROW,
    SERVED,
    VALUE,
    Effect,
    Floats,
)
from streamcell.operators.soft_sensor.layouts import Struct, layout
from streamcell.operators.soft_sensor.step import SampleStep
from streamcell.operators.soft_sensor.stored import Columns
from streamcell.stream.jit import kernel
from streamcell.stream.settings import settings

_MEMORY = 1000.0  # labels
_INPUTS = SERVED + 1
_COUNTS = layout(learned=float, next_solve=float)


class LinearLearner:
    """A learner without qualities. The label is the last variable of `means` and `covariances`."""

    parts = 1
    labels_held = 0

    def __init__(self, n_inputs: int, fleet: Self | None = None) -> None:
        self.n_inputs, self.context_width, self.answer_width = n_inputs, _INPUTS + n_inputs, ANSWER_WIDTH
        self._own = [np.zeros(2), np.full(n_inputs + 1, np.nan)]
        self._shared: list[Floats] = (
            fleet._shared if fleet else [np.zeros(2), np.zeros((n_inputs + 1,) * 2), np.zeros(n_inputs)]
        )
        self._counts = [arrays[0].view(_COUNTS)[0] for arrays in (self._own, self._shared)]
        self.unit_nbytes = self._own[1].nbytes
        self.nbytes = self.unit_nbytes + self._shared[1].nbytes
        self.outcomes: Floats = np.zeros((0, 2))

    @property
    def labels_learned(self) -> int:
        return int(self._counts[0]["learned"])

    def advance(
        self,
        inputs: Floats,
        contexts: Floats,
        schedule: Floats,
        times: Floats | None = None,
        doubts: Any = None,
        ahead: Floats | None = None,
    ) -> Floats:
        answers, self.outcomes = np.zeros((len(inputs), ANSWER_WIDTH)), np.zeros((len(schedule), 2))
        (own, shared), (_, covariances, slopes) = self._counts, self._shared
        _advance(own, shared, self._own[1], covariances, slopes, inputs, contexts, schedule, answers)
        return answers

    def values(self, inputs: Floats) -> Floats:
        return self.query(inputs)[:, VALUE]

    def effects(self) -> list[Effect]:
        return []

    def start_unit(self) -> None:
        """It keeps no history."""

    def migrated_contexts(self, old: Floats, columns: Columns = None) -> Floats:
        return old

    def query(self, inputs: Floats, horizons: Floats | None = None) -> Floats:
        return self.advance(inputs, np.empty((len(inputs), self.context_width)), np.empty((0, 4)))

    def state(self) -> dict[str, Any]:
        return {"own": self._own, "shared": self._shared}

    def restore(self, state: dict[str, Any]) -> Self:
        for array, stored in zip(
            (*self._own, *self._shared), (*state["own"], *state["shared"]), strict=False
        ):
            array[:] = stored
        return self

    def new_unit(self) -> Self:
        return type(self)(self.n_inputs, self)

    def unit_state(self) -> dict[str, Any]:
        return {"own": self._own, "shared": []}

    def restore_unit(self, state: dict[str, Any], columns: Columns = None) -> Self:
        return self.new_unit().restore(state)


@settings
class LinearStep(SampleStep):
    share: StrictBool = False

    type_name: ClassVar[str] = "linear"

    @property
    def is_shared(self) -> bool:
        return self.share

    def new_learner(self, target: int) -> LinearLearner:
        return LinearLearner(len(self.features))

    def restore_learner(self, target: int, state: dict[str, Any], columns: Columns = None) -> LinearLearner:
        return self.new_learner(target).restore(state)


@kernel()
def _advance(
    own: Struct,
    shared: Struct,
    means: Floats,
    covariances: Floats,
    slopes: Floats,
    inputs: Floats,
    contexts: Floats,
    schedule: Floats,
    answers: Floats,
) -> None:
    """A missing input stands at its mean, so that every label that the other model had a value for is scored."""
    width, first, entry = len(slopes), len(contexts) - len(inputs), 0
    steps = np.empty(width + 1)
    for row in range(len(inputs) + 1):
        while entry < len(schedule) and schedule[entry, DUE] <= row:
            own.learned += 1
            shared.learned += 1
            own_rate, rate = 1.0 / min(own.learned, _MEMORY), 1.0 / min(shared.learned, _MEMORY)
            sample = int(schedule[entry, CONTEXT])
            for one in range(width + 1):
                value = contexts[sample, _INPUTS + one] if one < width else schedule[entry, LABEL]
                if math.isnan(means[one]):
                    means[one] = value
                steps[one] = 0.0 if math.isnan(value) else value - means[one]
                means[one] += own_rate * steps[one]
                weighted = rate * (1.0 - own_rate) * steps[one]
                for other in range(one + 1):
                    covariances[one, other] = (1.0 - rate) * covariances[one, other] + weighted * steps[other]
            if shared.learned >= shared.next_solve:
                shared.next_solve = shared.learned + max(min(shared.learned // 16, 64.0), width**2 // 100_000)
                _solve(covariances, 1e-4 + width / shared.learned**1.5, slopes)
            entry += 1
        if row < len(inputs):
            value = means[width]
            for one in range(width):
                x = inputs[row, one] if abs(inputs[row, one]) <= LARGEST_NUMBER else math.nan
                contexts[first + row, _INPUTS + one] = x
                if not math.isnan(x - means[one]):
                    value += slopes[one] * (x - means[one])
            answers[row, VALUE] = contexts[first + row, SERVED] = value
            contexts[first + row, ROW] = 0.0


@kernel(fastmath={"reassoc", "contract"})
def _solve(covariances: Floats, ridge: float, slopes: Floats) -> None:
    """By Cholesky's method. The label's row of the factor is the forward substitution."""
    width = len(slopes)
    factor = np.zeros((width + 1, width + 1))
    for one in range(width + 1):
        for other in range(min(one + 1, width)):
            rest = covariances[one, other] * (1.0 + ridge * (one == other))
            for earlier in range(other):
                rest -= factor[one, earlier] * factor[other, earlier]
            if one == other:
                factor[one, one] = math.sqrt(rest) if rest > 0.0 else math.inf  # a constant input
            else:
                factor[one, other] = rest / factor[other, other]
    for one in range(width - 1, -1, -1):
        rest = factor[width, one]
        for later in range(one + 1, width):
            rest -= factor[later, one] * slopes[later]
        slopes[one] = rest / factor[one, one]
