"""A model's learners, one for each target: the names of their columns, and the file that holds them."""

import functools
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from streamcell.operators.learning.estimator import Estimator
from streamcell.operators.learning.learner import (
    Floats,
    Learner,
)
from streamcell.operators.learning.setup import Setup
from streamcell.operators.learning.states import MISFITS, require
from streamcell.operators.learning.tables import Names, as_labels, as_matrix, as_sample, name_of
from streamcell.operators.learning.waiting import WaitingLabels
from streamcell.stream import stored
from streamcell.stream.errors import InputError, shown


class ModelBase(Estimator, ABC):
    kind: ClassVar[str]  # as stored files and their error messages name it, such as "LocalRBF model"
    version: ClassVar[int] = 2

    @abstractmethod
    def restore_learner(
        self, state: dict[str, Any], setup: Setup | None = None, columns: list[int] | None = None
    ) -> Learner:
        """The learner that gave `state`, under this model's settings and `setup`, or else its stored one.

        `columns` gives the stored place of each input, or -1 for a new one. Raises `InputError` if the state is
        not a valid one.
        """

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
        self._n_inputs = self.learners[0].n_inputs if self.learners else 0
        self._is_flat = len(self.learners) <= 1  # whether results have no axis for the targets
        self._waiting = [WaitingLabels.none(learner) for learner in self.learners]
        return self

    @property
    def n_features_in_(self) -> int:
        if not self._n_inputs:
            raise AttributeError("the model has learned nothing yet")
        return self._n_inputs

    def __sklearn_is_fitted__(self) -> bool:
        return bool(self.learners)

    @property
    def _raw_memory_usage(self) -> int:
        return sum(learner.nbytes for learner in self.learners)

    # Files

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything, waiting labels included. The file is replaced whole or not at all."""
        for name in (*(self.input_names or ()), *(self.target_names or ())):
            if not _is_storable(name):
                raise InputError(
                    f"a file cannot hold the column name {shown(name)}; name the columns with text"
                )
        try:
            stored.save(path, self.kind, self.version, self.__getstate__())
        except OSError as error:
            raise InputError(f"cannot write the model {path}: {error.strerror}") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            content = stored.load(path, cls.kind, cls.version)
        except OSError as error:
            raise InputError(f"cannot read the model {path}: {error.strerror}") from None
        model = cls.__new__(cls)
        try:
            model.__setstate__(content)
        except MISFITS as error:
            raise InputError(f"{path} is not a valid {cls.kind}: {error}") from None
        return model

    def __getstate__(self) -> dict[str, Any]:
        return {
            "settings": self.get_params(),
            "input_names": self.input_names,
            "target_names": self.target_names,
            "is_flat": self._is_flat,
            "learners": [learner.state() for learner in self.learners],
            "waiting": [vars(waiting) for waiting in self._waiting],
        }

    def __setstate__(self, content: dict[str, Any]) -> None:
        type(self).__init__(self, **content["settings"])
        learners = [self.restore_learner(state) for state in content["learners"]]
        names = [_hashable(content[key]) for key in ("input_names", "target_names")]
        self.adopt(learners, *names)
        self._is_flat &= bool(content["is_flat"])
        widths = {learner.n_inputs for learner in learners} | {len(self.input_names or ()) or self._n_inputs}
        require(widths == {self._n_inputs} and len(self._targets) == len(learners), "names")
        self._waiting = [
            WaitingLabels.restore(*pair) for pair in zip(content["waiting"], learners, strict=True)
        ]

    # Shapes and names

    def _begin(
        self,
        learners: Sequence[Learner],
        input_names: Names | None,
        target_names: Names | None,
        y: Any,
    ) -> None:
        self.adopt(learners, input_names, target_names or name_of(y))
        self._is_flat = target_names is None and np.ndim(y) == 1

    @property
    def _targets(self) -> Sequence[Hashable]:
        return self.target_names or range(len(self.learners))

    def _place_of(self, target: Hashable | None) -> int:
        """Of the learner for a target's name or number. None stands for the only one."""
        if not self.learners:
            raise InputError("the model has learned nothing yet")
        for known in (self._targets, range(len(self.learners)), [None] * (len(self.learners) == 1)):
            if target in known:
                return known.index(target)
        problem = "name a target" if target is None else f"{shown(target)} is not a target"
        raise InputError(f"{problem}: the model's are {list(self._targets)}")

    def _labels(self, y: Any, rows: int) -> tuple[Floats, Names | None]:
        labels, names = as_labels(y, self.target_names, rows)
        if self.learners and labels.shape[1] != len(self.learners):
            raise InputError(f"the model has {len(self.learners)} target(s), and y has {labels.shape[1]}")
        return labels, names

    def _inputs(self, X: Any) -> tuple[Floats, Names | None]:
        inputs, names = as_matrix(X, self.input_names, "input")
        if self._n_inputs and inputs.shape[1] != self._n_inputs:
            raise InputError(
                f"the model has {self._n_inputs} input(s), and X has {inputs.shape[1]}; "
                "give one row per sample and one column per input"
            )
        return inputs, names

    def _row(self, x: Any) -> Floats:
        if names := self.input_names:
            row = np.empty((1, len(names)))
            try:
                _packer(len(names))(row, 0, *map(x.get, names))
            except (AttributeError, TypeError, struct.error):
                pass  # the general path takes it, or names the cause
            else:
                return row
        return self._inputs([as_sample(x)])[0]


@functools.cache
def _packer(count: int) -> Callable[..., None]:
    return struct.Struct(f"{count}d").pack_into


def _is_storable(name: Hashable) -> bool:
    parts = name if isinstance(name, tuple | list) else (name,)
    return all(isinstance(part, (str, bytes, float, int, np.floating, np.integer)) for part in parts)


def _hashable(names: list[Any] | None) -> Names | None:
    """Stored tuples come back as lists."""
    require(names is None or all(map(_is_storable, names)), "names")
    return None if names is None else [tuple(name) if isinstance(name, list) else name for name in names]
