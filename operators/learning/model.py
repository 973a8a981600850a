"""The Python interface of the sample models, written once over one `Learner` per target."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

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
from streamcell.operators.learning.model_base import ModelBase
from streamcell.operators.learning.settings import require_choice, require_number, require_table
from streamcell.operators.learning.setup import Setup, gain_bounds, range_bounds
from streamcell.operators.learning.tables import as_sample
from streamcell.stream.errors import InputError, shown
from streamcell.stream.quality import QUALITY_NAMES, WARMING_UP

# Rows go to a learner in pieces of this many, which bounds the contexts' memory.
_PIECE = 2048

Table = Mapping[Any, Any]

_FLOATS, _WHOLE = (float, np.floating), (int, np.integer)
_PROMPT = np.array([[1.0, 0.0, math.nan, math.nan]])  # a schedule: the label of the one sample, after it


class SampleModel(ModelBase):
    """A regressor that learns from tables or from one sample at a time.

    A subclass keeps its own keywords, and then calls this constructor.

    Args:
        dynamics: "auto" finds, in a stream, which inputs matter and their dead times and time constants.
            "off" takes the inputs as they are, as `fit` always does.
        input_range: [lowest, highest] for some inputs, by name or position. A row outside is suspect.
        output_range: [lowest, highest] of the value.
        gains: "+", "-" or [lowest, highest] for some inputs: what their steady-state gain is known to be.
        ramp: The rows over which the change from a label is spread.
    """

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

    # Answers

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
