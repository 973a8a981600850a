"""The Python interface of the sample models, written once over one `Learner` per target."""

import copy
import functools
import inspect
import math
import os
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning import restoring
from streamcell.operators.learning.core import Kind
from streamcell.operators.learning.layered import LayeredLearner
from streamcell.operators.learning.learner import (
    ANSWER_WIDTH,
    DEVIATION,
    LABEL,
    OFFSET,
    QUALITY,
    VALUE,
    Effect,
    Floats,
    Learner,
    is_finite,
)
from streamcell.operators.learning.settings import require_choice, require_number, require_table
from streamcell.operators.learning.setup import Setup, gain_bounds, range_bounds
from streamcell.operators.learning.states import MISFITS, require
from streamcell.operators.learning.tables import Names, as_labels, as_matrix, as_sample, name_of
from streamcell.operators.learning.waiting import WaitingLabels
from streamcell.stream import stored
from streamcell.stream.errors import InputError, shown
from streamcell.stream.quality import QUALITY_NAMES, WARMING_UP

# Rows go to a learner in pieces of this many, which bounds the contexts' memory.
_PIECE = 2048

Table = Mapping[Any, Any]

_FLOATS, _WHOLE = (float, np.floating), (int, np.integer)
_PROMPT = np.array([[1.0, 0.0, math.nan, math.nan]])  # a schedule: the label of the one sample, after it


class SampleModel(ABC):
    """A regressor that learns from tables or from one sample at a time.

    A subclass keeps each of its own keywords as an attribute of the same name, and then calls this constructor.

    Args:
        dynamics: "auto" finds, in a stream, which inputs matter and their dead times and time constants.
            "off" takes the inputs as they are, as `fit` always does.
        input_range: [lowest, highest] for some inputs, by name or position. A row outside is suspect.
        output_range: [lowest, highest] of the value.
        gains: "+", "-" or [lowest, highest] for some inputs: what their steady-state gain is known to be.
        ramp: The rows over which the change from a label is spread.
    """

    kind: ClassVar[str]  # as stored files and their error messages name it, such as "LocalRBF model"
    version: ClassVar[int] = 2

    def __init__(
        self, dynamics: str, input_range: Table | None, output_range: Any, gains: Table | None, ramp: float
    ) -> None:
        require_choice("dynamics", dynamics, ("auto", "off"))
        require_table("input_range", input_range, functools.partial(range_bounds, "input_range"))
        require_table("gains", gains, gain_bounds)
        require_number("ramp", ramp, 0.0, 1e12)
        if output_range is not None:
            range_bounds("output_range", output_range)
        self.dynamics, self.input_range, self.output_range = dynamics, input_range, output_range
        self.gains, self.ramp = gains, ramp
        self.adopt([], None, None)

    @abstractmethod
    def new_learner(self, n_inputs: int, setup: Setup | None = None) -> Learner: ...

    @abstractmethod
    def restore_learner(
        self, state: dict[str, Any], setup: Setup | None = None, columns: list[int] | None = None
    ) -> Learner:
        """The learner that gave `state`, under this model's settings and `setup`, or else its stored one.

        `columns` gives the stored place of each input, or -1 for a new one. Raises `InputError` if the state is
        not a valid one.
        """

    def setup_for(self, n_inputs: int, names: Sequence[Any] | None) -> Setup:
        def by_place(setting: str, bounds: Callable[[Any], Any]) -> dict[int, Any]:
            places = {place: place for place in range(n_inputs)} | {
                name: at for at, name in enumerate(names or ())
            }
            given = getattr(self, setting) or {}
            if unknown := [name for name in given if name not in places]:
                raise InputError(f"{setting} names {shown(unknown[0])}, which is not one of the inputs")
            return {places[name]: bounds(value) for name, value in given.items()}

        return Setup(
            input_ranges=by_place("input_range", functools.partial(range_bounds, "input_range")),
            output_range=self.output_range and range_bounds("output_range", self.output_range),
            dynamics=self.dynamics == "auto",
            gains=by_place("gains", gain_bounds),
            ramp_ms=float(self.ramp),
        )

    def _restore_layered(
        self,
        cls: type[restoring.Layered],
        kind: Kind,
        inherit: Callable[[dict[str, Any]], restoring.Inherited],
        state: dict[str, Any],
        setup: Setup | None,
        columns: list[int] | None,
    ) -> restoring.Layered:
        if "core" not in state:  # format 1
            learner = restoring.inherit(cls, kind, inherit(state), Setup() if columns else setup or Setup())
            if not columns:
                return learner
            state = learner.state()
        stored = Setup.restore(state["setup"], len(state["core"]["columns"]))
        return restoring.restore(
            cls, kind, state, setup or replace(stored, ramp_ms=float(self.ramp)), columns
        )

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
        self._n_inputs = self.learners[0].n_inputs if self.learners else 0
        self._is_flat = len(self.learners) <= 1  # whether results have no axis for the targets
        self._waiting = [WaitingLabels.none(learner) for learner in self.learners]
        return self

    # Tables

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Learn the next rows of a stream."""
        self.predict_learn(X, y)
        return self

    def predict(self, X: Any, return_std: bool = False, horizon: int = 0) -> Any:
        """Each row's value if it came next and then stayed for `horizon` rows, or NaN. Changes nothing."""
        require_number("horizon", horizon, 0, 10**12)
        if return_std or horizon or not self.learners:
            return self._results(self._query(X, horizon), return_std)
        inputs = self._inputs(X)[0]
        return self._join([learner.values(inputs) for learner in self.learners])

    def qualities(self, X: Any) -> NDArray[np.str_]:
        """For each value of `predict`: "good", "extrapolating", "suspect", "warming_up" or "bad_input"."""
        codes = self._column(self._query(X), QUALITY)
        return np.array(QUALITY_NAMES)[codes.astype(np.intp)]

    def extras(self, X: Any, target: Hashable | None = None) -> dict[str, Floats]:
        """For each row: its "offset" and "steady" value, and each input's "gains" and "contributions"."""
        answers, layout = self._layered(target).query_extras(self._inputs(X)[0])
        places: dict[str, Any] = {
            "offset": OFFSET,
            "steady": layout.steady,
            "gains": layout.gains,
            "contributions": layout.contributions,
        }
        return {name: answers[:, place] for name, place in places.items()}

    def effects(self, target: Hashable | None = None) -> dict[Any, Effect]:
        """For each input: whether it is used, its gain, and its dead time and time constant in rows."""
        found = self._layered(target).effects()
        return dict(zip(self.input_names or range(len(found)), found, strict=False))

    def _layered(self, target: Hashable | None) -> LayeredLearner:
        learner = self.learners[self._place_of(target)]
        if not isinstance(learner, LayeredLearner):
            raise InputError("only the default method, with no latent feature, knows gains and dead times")
        return learner

    def predict_learn(self, X: Any, y: Any, delay: int = 0, return_std: bool = False) -> Any:
        """Predict row t knowing the labels of rows before t - `delay`. The rest wait for the next call."""
        require_number("delay", delay, 0, 10**12)
        inputs, input_names = self._inputs(X)
        labels, target_names = self._labels(y, len(inputs))
        if not self.learners:
            setup = self.setup_for(inputs.shape[1], input_names)
            learners = [self.new_learner(inputs.shape[1], setup) for _ in labels.T]
            self._begin(learners, input_names, target_names, y)
        self.input_names = self.input_names or input_names
        answers = [np.empty((len(inputs), learner.answer_width)) for learner in self.learners]
        for target, (learner, waiting) in enumerate(zip(self.learners, self._waiting, strict=True)):
            for start in range(0, len(inputs), _PIECE):
                rows = slice(start, start + _PIECE)
                answers[target][rows] = waiting.advance(learner, inputs[rows], labels[rows, target], delay)
        return self._results(answers, return_std)

    def score(self, X: Any, y: Any) -> float:
        """R squared over the rows that have a label and a prediction, averaged over the targets."""
        values = self.predict(X)
        return r_squared(values, self._labels(y, len(values))[0])

    # One sample at a time

    def predict_one(self, x: Mapping[Any, Any]) -> Any:
        """A number, or None if there is none; with several targets, a dict of them. Changes nothing."""
        if not self.learners:
            return None
        row = self._row(x)
        if self._is_flat:
            return _value(self.learners[0], row)
        return {name: _value(each, row) for name, each in zip(self._targets, self.learners, strict=True)}

    def learn_one(self, x: Mapping[Any, Any], y: Any) -> None:
        """Learn the next sample. `y` is a number or None; with several targets, a dict of them."""
        is_ready = self._is_flat and self.learners and self.input_names and not len(self._waiting[0].labels)
        if is_ready and (isinstance(y, _FLOATS) or (isinstance(y, _WHOLE) and abs(int(y)) < 2**63)):
            learner, schedule = self.learners[0], _PROMPT.copy()
            schedule[0, LABEL] = y
            learner.advance(self._row(x), np.empty((1, learner.context_width)), schedule)
        elif isinstance(y, Mapping) and (self.target_names or not self._is_flat):
            labels = {self._place_of(name): label for name, label in y.items()}
            self.predict_learn([as_sample(x)], [[labels.get(place) for place in range(len(self.learners))]])
        else:
            self.predict_learn([as_sample(x)], [y])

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

    # scikit-learn and River, neither of which is imported unless it is the caller

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _defaults(type(self))}

    def set_params(self, **settings: Any) -> Self:
        """Change settings, and forget what was learned under the old ones."""
        if unknown := settings.keys() - self.get_params().keys():
            raise InputError(f"{type(self).__name__} has no setting {min(unknown)!r}")
        vars(self).update(vars(self.clone(settings)))
        return self

    def clone(self, new_params: Mapping[str, Any] | None = None, include_attributes: bool = False) -> Self:
        """A model with the same settings, but for `new_params`, that has learned nothing unless asked to."""
        if include_attributes and not new_params:
            return copy.deepcopy(self)
        return type(self)(**self.get_params() | dict(new_params or {}))

    def __repr__(self) -> str:
        changed = (f"{name}={getattr(self, name)!r}" for name in self._changed())
        return f"{type(self).__name__}({', '.join(changed)})"

    @property
    def n_features_in_(self) -> int:
        if not self._n_inputs:
            raise AttributeError("the model has learned nothing yet")
        return self._n_inputs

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

    def _changed(self) -> list[str]:
        """The settings that differ from their defaults."""
        return [name for name, usual in _defaults(type(self)).items() if getattr(self, name) != usual]

    def _refuse_idle(self, choice: str, users: Mapping[str, tuple[str, ...]]) -> None:
        """`users` gives, for some settings, the values of the setting `choice` under which they have any effect."""
        for name in self._changed():
            if name in users and getattr(self, choice) not in users[name]:
                raise InputError(f"{name} needs {choice} {' or '.join(map(repr, users[name]))}")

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
                struct.pack_into(f"{len(names)}d", row, 0, *map(x.get, names))  # type: ignore[arg-type]
            except (AttributeError, TypeError, struct.error):
                pass  # the general path takes it, or names the cause
            else:
                return row
        return self._inputs([as_sample(x)])[0]

    def _query(self, X: Any, horizon: int = 0) -> list[Floats]:
        inputs, _ = self._inputs(X)
        if self.learners:
            return [learner.query(inputs, np.full(len(inputs), float(horizon))) for learner in self.learners]
        nothing = np.full((len(inputs), ANSWER_WIDTH), np.nan)
        nothing[:, QUALITY] = WARMING_UP
        return [nothing]

    def _column(self, answers: list[Floats], column: int) -> Floats:
        return self._join([each[:, column] for each in answers])

    def _join(self, columns: list[Floats]) -> Floats:
        return columns[0].copy() if self._is_flat else np.column_stack(columns)

    def _results(self, answers: list[Floats], return_std: bool) -> Any:
        values = self._column(answers, VALUE)
        return (values, self._column(answers, DEVIATION)) if return_std else values


def r_squared(values: Floats, labels: Floats) -> float:
    """The mean over the columns of `labels`. As in scikit-learn, a constant one scores 1 if hit and else 0."""
    scores = []
    for given, wanted in zip(values.reshape(labels.shape).T, labels.T, strict=True):
        is_scored = is_finite(given) & is_finite(wanted)
        if not is_scored.any():
            raise InputError("a score needs a row with both a label and a prediction, and there is none")
        error, spread = np.mean((given[is_scored] - wanted[is_scored]) ** 2), wanted[is_scored].var()
        scores.append(1 - error / spread if spread else float(error == 0))
    return float(np.mean(scores))


def _value(learner: Learner, row: Floats) -> float | None:
    value: float = learner.values(row).item()
    return None if math.isnan(value) else value


@functools.cache
def _defaults(model: type) -> dict[str, Any]:
    return {name: keyword.default for name, keyword in inspect.signature(model).parameters.items()}


def _is_storable(name: Hashable) -> bool:
    parts = name if isinstance(name, tuple | list) else (name,)
    return all(isinstance(part, (str, bytes, *_FLOATS, *_WHOLE)) for part in parts)


def _hashable(names: list[Any] | None) -> Names | None:
    """Stored tuples come back as lists."""
    require(names is None or all(map(_is_storable, names)), "names")
    return None if names is None else [tuple(name) if isinstance(name, list) else name for name in names]
