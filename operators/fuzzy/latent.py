"""An approximator that supplies NET1's latent input, together with NET1."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, Self

import numpy as np

from streamcell.operators.fuzzy.net1 import Net1
from streamcell.operators.fuzzy.sentences import Rule
from streamcell.operators.fuzzy.targets import decoded
from streamcell.operators.learning.learner import (
    CONTEXT,
    DECISION,
    LABEL,
    REPLACES,
    VALUE,
    Floats,
    Learner,
    is_finite,
)
from streamcell.operators.learning.setup import Setup

FOLDS = 5


class RuleLearner(Learner, Protocol):
    @property
    def inputs_at(self) -> int: ...

    @property
    def setup(self) -> Setup: ...

    def rules(self, input_names: Sequence[Hashable], target_name: Hashable) -> list[Rule]: ...

    def fired(self, sample: Floats) -> tuple[Floats, Floats]: ...


def out_of_fold(fit: Callable[[Floats, Floats], Learner], inputs: Floats, labels: Floats) -> Floats:
    """Each row's value from a learner that has not seen its label."""
    values = np.empty(len(labels))
    order = np.random.default_rng(0).permutation(len(labels))
    for rows in np.array_split(order, FOLDS):
        values[rows] = fit(np.delete(inputs, rows, axis=0), np.delete(labels, rows)).query(inputs[rows])[
            :, VALUE
        ]
    return values


class DecidingLearner:
    """Its value is the latent feature. Labels are NET1's: the teacher turns each into a latent value."""

    def __init__(
        self, approximator: RuleLearner, teacher: Net1, decider: Net1, classes: list[Any] | None
    ) -> None:
        self._approximator, self._teacher, self._decider, self.classes = (
            approximator,
            teacher,
            decider,
            classes,
        )
        self.n_inputs, self.context_width = approximator.n_inputs, approximator.context_width
        self.answer_width, self.inputs_at = approximator.answer_width, approximator.inputs_at
        self.fired, self.values, self.effects = approximator.fired, approximator.values, approximator.effects
        self.start_unit, self.migrated_contexts = approximator.start_unit, approximator.migrated_contexts
        self.setup = approximator.setup
        self.row_ms = self.offset = math.nan

    @classmethod
    def trained(
        cls,
        fit: Callable[[Floats, Floats], RuleLearner],
        inputs: Floats,
        labels: Floats,
        classes: list[Any] | None,
    ) -> tuple[Self, Floats]:
        """The learner, and the rows' out-of-fold values. With `classes`, labels are indexes into it."""
        count = len(classes or ())
        teacher = Net1.fit_teacher(inputs, labels, count)
        latent = teacher.latent_values(inputs, labels)
        values = out_of_fold(fit, inputs, latent)
        decider = Net1.fit(np.column_stack([inputs, values]), labels, count)
        return cls(fit(inputs, latent), teacher, decider, classes), values

    @property
    def nbytes(self) -> int:
        return self._approximator.nbytes + 2 * (self._decider.first.nbytes + self._decider.second.nbytes)

    @property
    def parts(self) -> int:
        return self._approximator.parts

    @property
    def labels_learned(self) -> int:
        return self._approximator.labels_learned

    @property
    def labels_held(self) -> int:
        return self._approximator.labels_held

    @property
    def outcomes(self) -> Floats:
        return self._approximator.outcomes

    def advance(self, inputs: Floats, contexts: Floats, schedule: Floats, *more: Any, **named: Any) -> Floats:
        if len(schedule):
            columns = slice(self.inputs_at, self.inputs_at + inputs.shape[1])
            contexts[len(contexts) - len(inputs) :, columns] = inputs
            samples, schedule = contexts[schedule[:, CONTEXT].astype(np.intp), columns], schedule.copy()
            for column in (LABEL, REPLACES):
                is_given = is_finite(schedule[:, column])
                given = schedule[is_given, column]
                labels = decoded(given, self.classes) if self.classes else given
                schedule[is_given, column] = self._teacher.latent_values(samples[is_given], labels)
        return self._decided(inputs, self._approximator.advance(inputs, contexts, schedule, *more, **named))

    def query(self, inputs: Floats, horizons: Floats | None = None) -> Floats:
        return self._decided(inputs, self._approximator.query(inputs, horizons))

    def _decided(self, inputs: Floats, answers: Floats) -> Floats:
        answers[:, DECISION] = self._decider.decide(np.column_stack([inputs, answers[:, VALUE]]))
        return answers

    def rules(self, input_names: Sequence[Hashable], target_name: Hashable) -> list[Rule]:
        return self._approximator.rules(input_names, f"latent {target_name}")

    def state(self) -> dict[str, Any]:
        return {
            "approximator": self._approximator.state(),
            "teacher": self._teacher._asdict(),
            "decider": self._decider._asdict(),
            "classes": self.classes,
        }
