"""What the `rbf` and `fuzzy` steps share: a learner for each key and target, driven by a batch's columns."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from operators.learning.learner import (
    ANSWER_WIDTH,
    BAD_INPUT,
    DUE,
    GOOD,
    LABEL,
    LARGEST_NUMBER,
    QUALITY,
    QUALITY_NAMES,
    RECEIPT,
    SCHEDULE_WIDTH,
    VALUE,
    Floats,
    Learner,
)
from operators.learning.model import SampleModel
from operators.samples.meter import SampleMeter, TargetMeter
from stream.batch import Batch
from stream.contracts import Operator
from stream.errors import InputError
from stream.settings import FieldName, LocalPath, settings
from stream.state import KeyedState
from stream.threads import off_loop
from stream.values import why_no_number

MOST_INPUTS = 256
# From about here a batch's arithmetic takes longer than the hop to a thread and back.
_OFF_LOOP_ROWS = 128
_QUALITY_TEXT = np.array(QUALITY_NAMES, object)
_REASONS = {
    "warming_up": "too few labels have been learned",
    "extrapolating": "the inputs lie outside what has been learned",
}


@dataclass
class KeyModels:
    learners: list[Learner]


@settings
class SampleStep(Operator):
    inputs: Annotated[list[FieldName], Field(min_length=1, max_length=MOST_INPUTS)]
    target: FieldName | Annotated[list[FieldName], Field(min_length=1)]
    output: FieldName = "prediction"
    name: FieldName | None = None
    model: LocalPath | None = None
    """A model file from which each new key starts."""

    type_name: ClassVar[str]

    def __post_init__(self) -> None:
        self.targets = [self.target] if isinstance(self.target, str) else self.target
        for name in self.targets:
            if name in self.inputs:
                raise InputError(
                    f"{name!r} is both the target and an input, so each output would see its own label"
                )
        for names in (self.inputs, self.targets):
            if twins := [name for name in names if names.count(name) > 1]:
                raise InputError(f"{twins[0]!r} is listed twice")
        self.outputs = (
            [self.output] if len(self.targets) == 1 else [f"{self.output}_{t}" for t in self.targets]
        )
        self.meter = SampleMeter(list(map(TargetMeter, self.targets, self.outputs)))
        self.template = self.make_model()
        if self.model:
            self._check_model_file()

    @abstractmethod
    def make_model(self) -> SampleModel:
        """The model that makes and restores learners. Loaded from `model`, it holds those to start from."""

    @abstractmethod
    def details(self, output: str, answers: Floats) -> dict[str, Any]:
        """The model's own fields beside the value, as columns."""

    @property
    def state_name(self) -> str:
        return self.name or self.output

    @property
    def identity(self) -> dict[str, Any]:
        return {"type": self.type_name, "inputs": self.inputs, "target": self.targets}

    @property
    def added_fields(self) -> Sequence[str]:
        nothing = np.empty((0, ANSWER_WIDTH))
        return [
            name
            for output in self.outputs
            for name in (output, *self.details(output, nothing), f"{output}_quality", f"{output}_reason")
        ]

    def warm_up(self) -> None:
        self.template.warm_up()

    def new_state(self, key: str | None) -> KeyModels:
        if self.model:
            return self.state_from(self.template)
        return KeyModels([self.template.new_learner(len(self.inputs)) for _ in self.targets])

    def dump_state(self, value: KeyModels) -> Any:
        return {"learners": [learner.state() for learner in value.learners]}

    def load_state(self, key: str | None, dumped: Any) -> KeyModels:
        return KeyModels([self.template.restore_learner(state) for state in dumped["learners"]])

    def state_bytes(self, value: KeyModels) -> int:
        return 1000 + sum(learner.nbytes for learner in value.learners)

    def state_from(self, model: SampleModel) -> KeyModels:
        """One key's state that starts as a copy of `model`."""
        return KeyModels([model.restore_learner(deepcopy(learner.state())) for learner in model.learners])

    def model_from(self, value: KeyModels) -> SampleModel:
        """One key's state as a model that can be saved."""
        return self.make_model().adopt(value.learners, self.inputs, self.targets)

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        if not batch:
            return batch
        inputs, labels = batch.numbers(self.inputs), batch.numbers(self.targets)
        if len(batch) < _OFF_LOOP_ROWS:
            answers = self._answer(batch, state, inputs, labels)
        else:
            answers = await off_loop(self._answer, batch, state, inputs, labels)
        for output, target_answers in zip(self.outputs, answers, strict=True):
            self._add_fields(batch, output, inputs, target_answers)
        return batch

    def _answer(self, batch: Batch, state: KeyedState, inputs: Floats, labels: Floats) -> Floats:
        answers = np.empty((len(self.targets), len(batch), ANSWER_WIDTH))
        for key, key_rows in batch.rows_by_key().items():
            rows = slice(None) if len(key_rows) == len(batch) else np.array(key_rows)
            own_inputs = inputs[rows]
            models: KeyModels = state.peek(key) if batch.is_query else state[key]
            for target, learner in enumerate(models.learners):
                if batch.is_query:
                    answers[target, rows] = learner.query(own_inputs)
                else:
                    receipts = np.empty((len(own_inputs), learner.receipt_width))
                    answers[target, rows] = learner.advance(
                        own_inputs, receipts, _prompt(labels[rows, target])
                    )
        return answers

    def _add_fields(self, batch: Batch, output: str, inputs: Floats, answers: Floats) -> None:
        quality = answers[:, QUALITY].astype(np.intp)
        reasons: dict[int, str] = {}
        for name in self.inputs:
            if (inherited := batch.qualities.get(name)) is not None:
                for row in np.flatnonzero(inherited > quality).tolist():
                    reasons[row] = f"{name} is {QUALITY_NAMES[inherited[row]]}"
                quality = np.maximum(quality, inherited)
        batch.qualities[output] = quality
        batch.add(output, answers[:, VALUE])
        for name, column in self.details(output, answers).items():
            batch.add(name, column)
        batch.add(f"{output}_quality", _QUALITY_TEXT[quality])
        for row in np.flatnonzero(quality != GOOD).tolist():
            record = batch.records[row]
            if row not in reasons and quality[row] == BAD_INPUT:
                unusable = np.flatnonzero(~(np.abs(inputs[row]) <= LARGEST_NUMBER))
                reasons[row] = "; ".join(
                    why_no_number(record, self.inputs[column]) for column in unusable[:5]
                )
            record[f"{output}_reason"] = reasons.get(row) or _REASONS[QUALITY_NAMES[quality[row]]]
        if quality.min() == BAD_INPUT:
            for name in self.inputs:
                if not batch.rows_with(name):
                    batch.unusable = (
                        f"step {self.state_name} needs the input {name!r}, and the record has no such field"
                    )

    def _check_model_file(self) -> None:
        model = self.template
        if model.input_names not in (None, self.inputs) or len(model.learners) != len(self.targets):
            raise InputError(
                f"{self.model} is for the inputs {model.input_names} and {len(model.learners)} target(s); "
                "list the same in the step"
            )


def _prompt(labels: Floats) -> Floats:
    """The schedule that learns each label just after its own sample is answered."""
    rows = np.flatnonzero(~np.isnan(labels))
    schedule = np.full((len(rows), SCHEDULE_WIDTH), np.nan)
    schedule[:, DUE], schedule[:, RECEIPT], schedule[:, LABEL] = rows + 1, rows, labels[rows]
    return schedule
