"""The Python interface of the sample models, written once over one `Learner` per target."""

import inspect
import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from operators.learning.learner import (
    ANSWER_WIDTH,
    DETAIL,
    LARGEST_NUMBER,
    QUALITY,
    QUALITY_NAMES,
    VALUE,
    WARMING_UP,
    Floats,
    Learner,
)
from operators.learning.tables import Names, as_matrix, pick
from operators.learning.waiting import WaitingLabels
from stream import stored
from stream.errors import InputError

# Rows go to a learner in pieces of this many, which bounds the receipts' memory.
_PIECE = 2048


class SampleModel(ABC):
    """A regressor that learns from tables or from one sample at a time.

    A subclass keeps each constructor keyword as an attribute of the same name, and implements `new_learner`,
    `restore_learner` and `warm_up`. It may override `_fit_learner`, `_deviations`, `_predict_row` and
    `_learn_row`.
    """

    kind: ClassVar[str]  # as stored files and their error messages name it, such as "LocalRBF model"
    version: ClassVar[int] = 1

    def __init__(self) -> None:
        self.adopt([], None, None)

    @abstractmethod
    def new_learner(self, n_inputs: int) -> Learner: ...

    @abstractmethod
    def restore_learner(self, state: dict[str, Any]) -> Learner:
        """The learner that gave `state`. Raises `InputError` if the state is not a valid one."""

    @abstractmethod
    def warm_up(self) -> None:
        """Compile or load every kernel that a stream can reach, refits included."""

    def adopt(
        self,
        learners: Sequence[Learner],
        input_names: Sequence[Any] | None,
        target_names: Sequence[Any] | None,
    ) -> Self:
        """Replace all that is learned with `learners`, one per target."""
        self.learners = list(learners)
        self.input_names: Names | None = None if input_names is None else list(input_names)
        self.target_names: Names | None = None if target_names is None else list(target_names)
        self._n_inputs = len(self.input_names or ())  # 0 where unknown
        self._is_flat = len(self.learners) <= 1  # whether results have no axis for the targets
        self._waiting = [WaitingLabels.none(learner) for learner in self.learners]
        return self

    # Tables

    def fit(self, X: Any, y: Any) -> Self:
        """Forget everything, then learn a table whose rows may be in any order."""
        inputs, input_names = as_matrix(X, None, "input")
        labels, target_names = as_matrix(y, None, "target")
        _check_table(inputs, labels)
        is_usable = (np.abs(inputs) <= LARGEST_NUMBER).all(axis=1)
        if not (np.abs(labels[is_usable]) <= LARGEST_NUMBER).any(axis=0).all():
            raise InputError("fit needs a row whose inputs and label are all numbers, and there is none")
        learners = [self._fit_learner(inputs, np.ascontiguousarray(column)) for column in labels.T]
        self._begin(learners, inputs.shape[1], input_names, target_names, _is_flat(y, target_names))
        return self

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Learn the next rows of a stream."""
        self.predict_learn(X, y)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Each row's value as if it were the next sample, or NaN if there is none. Changes nothing."""
        return self._results(self._query(X), return_std)

    def qualities(self, X: Any) -> NDArray[np.str_]:
        """For each value of `predict`: "good", "warming_up", "extrapolating" or "bad_input"."""
        codes = self._column(self._query(X), QUALITY)
        return np.array(QUALITY_NAMES)[codes.astype(np.intp)]

    def predict_learn(self, X: Any, y: Any, delay: int = 0, return_std: bool = False) -> Any:
        """Predict row t knowing the labels of rows before t - `delay`. The rest wait for the next call."""
        if not isinstance(delay, Integral) or delay < 0:
            raise InputError(f"delay must be a whole number of rows, 0 or more, not {delay!r}")
        inputs, input_names = self._inputs(X)
        labels, target_names = as_matrix(y, self.target_names, "target")
        _check_table(inputs, labels)
        if not self.learners:
            learners = [self.new_learner(inputs.shape[1]) for _ in labels.T]
            self._begin(learners, inputs.shape[1], input_names, target_names, _is_flat(y, target_names))
        if labels.shape[1] != len(self.learners):
            raise InputError(f"the model has {len(self.learners)} target(s), and y has {labels.shape[1]}")
        self.input_names = self.input_names or input_names
        answers = [np.empty((len(inputs), ANSWER_WIDTH)) for _ in self.learners]
        for target, (learner, waiting) in enumerate(zip(self.learners, self._waiting, strict=True)):
            for start in range(0, len(inputs), _PIECE):
                rows = slice(start, start + _PIECE)
                answers[target][rows] = waiting.advance(learner, inputs[rows], labels[rows, target], delay)
        return self._results(answers, return_std)

    def score(self, X: Any, y: Any) -> float:
        """R squared over the rows that have a label and a prediction, averaged over the targets."""
        labels, _ = as_matrix(y, self.target_names, "target")
        values = self.predict(X).reshape(len(labels), -1)
        labels[np.isnan(values)] = np.nan
        return float(np.mean(1 - np.nanmean((labels - values) ** 2, axis=0) / np.nanvar(labels, axis=0)))

    # One sample at a time

    def predict_one(self, x: Mapping[Any, Any]) -> Any:
        """A number, or None if there is none; with several targets, a dict of them. Changes nothing."""
        if not self.learners:
            return None
        row = self._row(x)
        if self._is_flat:
            return self._predict_row(self.learners[0], row)
        names = self.target_names or range(len(self.learners))
        return {name: self._predict_row(each, row) for name, each in zip(names, self.learners, strict=True)}

    def learn_one(self, x: Mapping[Any, Any], y: Any) -> None:
        """Learn the next sample. `y` is a number or None; with several targets, a dict of them."""
        is_ready = self._is_flat and self.learners and self.input_names and not len(self._waiting[0].labels)
        if is_ready and isinstance(y, (float, int, np.floating, np.integer)):
            self._learn_row(self.learners[0], self._row(x), float(y))
        elif isinstance(y, Mapping) and self.target_names:
            if unknown := [name for name in y if name not in self.target_names]:
                raise InputError(f"{unknown[0]!r} is not one of the model's targets, {self.target_names}")
            self.predict_learn([x], [[y.get(name) for name in self.target_names]])
        else:
            self.predict_learn([x], [y])

    # Files

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything, waiting labels included. The file is replaced whole or not at all."""
        stored.save(path, self.kind, self.version, self.__getstate__())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            content = stored.load(path, cls.kind, cls.version)
        except OSError as error:
            raise InputError(f"cannot read the model {path}: {error.strerror}") from None
        model = cls.__new__(cls)
        try:
            model.__setstate__(content)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a valid {cls.kind}: {error}") from None
        return model

    def __getstate__(self) -> dict[str, Any]:
        return {
            "settings": self.get_params(),
            "input_names": self.input_names,
            "target_names": self.target_names,
            "n_inputs": self._n_inputs,
            "is_flat": self._is_flat,
            "learners": [learner.state() for learner in self.learners],
            "waiting": [vars(waiting) for waiting in self._waiting],
        }

    def __setstate__(self, content: dict[str, Any]) -> None:
        type(self).__init__(self, **content["settings"])
        learners = [self.restore_learner(state) for state in content["learners"]]
        names = [_hashable(content[key]) for key in ("input_names", "target_names")]
        self._begin(learners, int(content["n_inputs"]), names[0], names[1], bool(content["is_flat"]))
        self._waiting = [WaitingLabels(**waiting) for waiting in content["waiting"]]

    # Hooks

    def _fit_learner(self, inputs: Floats, labels: Floats) -> Learner:
        """A learner of one target. Both arrays may hold numbers that are not finite."""
        learner = self.new_learner(inputs.shape[1])
        WaitingLabels.none(learner).advance(learner, inputs, labels, 0)
        return learner

    def _deviations(self, learner: Learner, answers: Floats) -> Floats:
        """The standard deviation of each answer."""
        return answers[:, DETAIL]

    def _predict_row(self, learner: Any, row: Floats) -> float | None:
        """`row` is a matrix of one row."""
        value = float(learner.query(row)[0, VALUE])
        return None if math.isnan(value) else value

    def _learn_row(self, learner: Any, row: Floats, label: float) -> None:
        schedule = np.array([[1.0, 0.0, label, math.nan]])
        learner.advance(row, np.empty((1, learner.receipt_width)), schedule)

    # scikit-learn and River, neither of which is imported unless it is the caller

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **settings: Any) -> Self:
        """Change settings, and forget what was learned under the old ones."""
        if unknown := settings.keys() - self.get_params().keys():
            raise InputError(f"{type(self).__name__} has no setting {min(unknown)!r}")
        type(self).__init__(self, **self.get_params() | settings)
        return self

    def clone(self) -> Self:
        """A model with the same settings that has learned nothing."""
        return type(self)(**self.get_params())

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        changed = (f"{k}={v!r}" for k, v in self.get_params().items() if v != defaults[k].default)
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_is_fitted__(self) -> bool:
        return bool(self.learners)

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, RegressorTags, Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type="regressor",
            target_tags=TargetTags(required=True, multi_output=True),
            transformer_tags=TransformerTags() if hasattr(self, "transform") else None,
            regressor_tags=RegressorTags(),
            input_tags=InputTags(allow_nan=True),
        )

    _supervised = True

    @property
    def _raw_memory_usage(self) -> int:
        return sum(learner.nbytes for learner in self.learners)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        # River accepts only its own Regressor, and isinstance() reads this first. Registering here works
        # whether River is imported before or after the model is made.
        if regressor := getattr(sys.modules.get("river.base"), "Regressor", None):
            regressor.register(SampleModel)
        return type(self)

    # Shapes and names

    def _begin(
        self,
        learners: list[Learner],
        n_inputs: int,
        input_names: Names | None,
        target_names: Names | None,
        is_flat: bool,
    ) -> None:
        self.adopt(learners, input_names, target_names)
        self._n_inputs, self._is_flat = n_inputs, is_flat

    def _inputs(self, X: Any) -> tuple[Floats, Names | None]:
        inputs, names = as_matrix(X, self.input_names, "input")
        if self._n_inputs and inputs.shape[1] != self._n_inputs:
            raise InputError(
                f"the model has {self._n_inputs} input(s), and X has {inputs.shape[1]}; "
                "give one row per sample and one column per input"
            )
        return inputs, names

    def _row(self, x: Mapping[Any, Any]) -> Floats:
        if self.input_names:
            try:
                return np.array([pick(x, self.input_names, "input")], dtype=np.float64)
            except (TypeError, ValueError, IndexError, OverflowError):
                pass  # the general path names the cause
        return self._inputs([x])[0]

    def _query(self, X: Any) -> list[Floats]:
        inputs, _ = self._inputs(X)
        if self.learners:
            return [learner.query(inputs) for learner in self.learners]
        nothing = np.full((len(inputs), ANSWER_WIDTH), np.nan)
        nothing[:, QUALITY] = WARMING_UP
        return [nothing]

    def _column(self, answers: list[Floats], column: int) -> Floats:
        return self._join([each[:, column] for each in answers])

    def _join(self, columns: list[Floats]) -> Floats:
        return columns[0].copy() if self._is_flat else np.column_stack(columns)

    def _results(self, answers: list[Floats], return_std: bool) -> Any:
        values = self._column(answers, VALUE)
        if not return_std:
            return values
        if not self.learners:
            return values, values.copy()
        return values, self._join(list(map(self._deviations, self.learners, answers)))


def _check_table(inputs: Floats, labels: Floats) -> None:
    if len(inputs) != len(labels):
        raise InputError(f"X has {len(inputs)} row(s) and y has {len(labels)}; use NaN for a missing label")
    if not inputs.shape[1] or not labels.shape[1]:
        raise InputError("a model needs at least one input and one target")


def _is_flat(y: Any, target_names: Names | None) -> bool:
    return target_names is None and np.ndim(y) == 1


def _hashable(names: list[Any] | None) -> Names | None:
    """Stored tuples come back as lists."""
    return None if names is None else [tuple(name) if isinstance(name, list) else name for name in names]
