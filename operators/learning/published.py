"""What the published methods share in a stream. They run as their authors gave them, without the layers.

Only wild labels are kept from them, such as 85.0 typed for 8.5, until another label confirms one. The guard
that does so is one array.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning import learner as a
from streamcell.operators.learning.learner import ROW, SERVED, Doubts, Effect, Floats
from streamcell.operators.learning.setup import Setup
from streamcell.stream.errors import InputError
from streamcell.stream.jit import kernel
from streamcell.stream.quality import BAD_INPUT, SUSPECT, WARMING_UP

INPUTS = 2
"""Where a context's inputs begin."""

ACCEPTED, HELD, CONFIRMED = range(3)

# HELD_COUNT is how many labels were held and never confirmed, the one still waiting included.
HELD_COUNT, HELD_LABEL, _HELD_ERROR, _HELD_AGE, _COUNT, _MEAN, _VARIANCE, _SQUARED_ERROR, _LAST = range(9)
_LOWEST, _HIGHEST, _STRIKES, HELD_CONTEXT = range(9, 13)

_FEWEST_LABELS = 5
_MEMORY = 200.0  # labels
_ERRORS = 8.0  # a wild label is this many usual errors from its prediction,
_DEVIATIONS = 2.5  # and this many of the labels' standard deviations.
_FAMILIAR_ERRORS = 30.0  # A value that has been seen before needs this many errors: plants do have upsets.
_RANGE_MEMORY = 50_000.0  # labels

# Wild labels that keep coming are part of the process. This many in the last thousand or so end the holding.
_MOST_STRIKES, _STRIKE_MEMORY = 5.0, 1000.0


class PublishedLearner(ABC):
    answer_width, inputs_at, row_ms, offset = a.ANSWER_WIDTH, INPUTS, math.nan, math.nan

    setup = Setup()

    def __init__(self, n_inputs: int) -> None:
        self.n_inputs, self.context_width = n_inputs, INPUTS + n_inputs
        self.outcomes = np.empty((0, 2))
        self._guard = np.zeros(HELD_CONTEXT + self.context_width)

    @property
    def labels_held(self) -> int:
        return int(self._guard[HELD_COUNT])

    def advance(
        self,
        inputs: Floats,
        contexts: Floats,
        schedule: Floats,
        times: Floats | None = None,
        doubts: Doubts | None = None,
        ahead: Floats | None = None,
    ) -> Floats:
        answers, own = np.empty((len(inputs), a.ANSWER_WIDTH)), contexts[len(contexts) - len(inputs) :]
        first_row, ready = self._rows, 0
        own[:, ROW], own[:, INPUTS:] = first_row + np.arange(len(inputs)), inputs
        self.outcomes = np.full((len(schedule), 2), (a.IGNORED, math.nan))
        labels = [*schedule[:, : a.SCHEDULE_WIDTH].tolist(), (len(inputs), 0, math.nan, math.nan)]
        for entry, (due, context, label, replaces) in enumerate(labels):
            if due > ready:  # answer well ahead, and again if a label changes the network
                rows = slice(ready, ready := max(int(due), min(ready + self._rows_ahead, len(inputs))))
                answers[rows] = self.query(inputs[rows])
                own[rows, SERVED] = answers[rows, a.VALUE]
            self._rows = first_row + due
            if abs(label) <= a.LARGEST_NUMBER and a.is_finite(contexts[int(context), INPUTS:]).all():
                self.outcomes[entry, a.OUTCOME], has_changed = self._take(
                    contexts[int(context)], label, replaces
                )
                ready = int(due) if has_changed else ready
        if doubts is not None:
            doubted = np.flatnonzero(doubts.any(axis=1) & (answers[:, a.QUALITY] < SUSPECT))
            answers[doubted, a.QUALITY], answers[doubted, a.REASON] = SUSPECT, a.INHERITED
            answers[doubted, a.CULPRIT] = doubts[doubted].argmax(axis=1)
            own[doubts.any(axis=1), INPUTS] = math.nan
        return answers

    _rows_ahead = 0
    _rows: float

    @abstractmethod
    def query(self, inputs: Floats, horizons: Floats | None = None) -> Floats: ...

    def values(self, inputs: Floats) -> Floats:
        return self.query(inputs)[:, a.VALUE]

    @abstractmethod
    def _take(self, context: Floats, label: float, replaces: float) -> tuple[int, bool]:
        """The label's outcome, and whether it may have changed any value."""

    def _no_answers(self, inputs: Floats) -> tuple[Floats, NDArray[np.bool_]]:
        """Answers without values, and which rows can have one."""
        answers, is_finite = np.full((len(inputs), a.ANSWER_WIDTH), np.nan), a.is_finite(inputs)
        is_usable = np.asarray(is_finite.all(axis=1))
        answers[:, a.QUALITY] = np.where(is_usable, WARMING_UP, BAD_INPUT)
        answers[:, a.REASON] = np.where(is_usable, a.NO_REASON, a.MISSING)
        answers[:, a.CULPRIT] = np.where(is_usable, -1, is_finite.argmin(axis=1))
        return answers, is_usable

    def effects(self) -> list[Effect]:
        return []

    def start_unit(self) -> None:  # noqa: B027
        """It keeps no history."""

    def migrated_contexts(self, old: Floats, columns: list[int] | None = None) -> Floats:
        return old


def require_plain(setup: Setup, method: str, columns: list[int] | None = None) -> None:
    given = {
        "input_range": setup.input_ranges, "output_range": setup.output_range, "gains": setup.gains,
        "ramp": setup.ramp_ms, "forecast": setup.forecast, "extras": setup.extras, "share": setup.share,
        "a change of the inputs": columns,
    }  # fmt: skip
    if name := next((name for name, value in given.items() if value), None):
        raise InputError(f"{name} does not apply to the published method {method!r}; use the default one")


def prime(guard: Floats, labels: Floats, squared_error: float) -> None:
    """Start a new guard from a table that was learned without it."""
    guard[_COUNT], guard[_SQUARED_ERROR] = len(labels), squared_error
    guard[[_MEAN, _LAST]], guard[_VARIANCE] = labels.mean(), labels.var()
    guard[[_LOWEST, _HIGHEST]] = labels.min(), labels.max()


@kernel()
def screen(guard: Floats, context: Floats, label: float) -> int:
    """Judge a finite label. The next label confirms a held one by erring the same way."""
    count = guard[_COUNT]
    expected = context[SERVED] if math.isfinite(context[SERVED]) else guard[_MEAN]
    error = label - expected if count > 0 else 0.0
    usual = math.sqrt(guard[_SQUARED_ERROR])
    margin = 0.25 * (guard[_HIGHEST] - guard[_LOWEST])
    is_familiar = guard[_LOWEST] - margin <= label <= guard[_HIGHEST] + margin
    errors = _FAMILIAR_ERRORS if is_familiar else _ERRORS
    limit = max(errors * usual, _DEVIATIONS * math.sqrt(guard[_VARIANCE]), 1e-9 * abs(expected))
    limit *= 1.0 + _FEWEST_LABELS / max(count, 1.0)
    is_wild = count >= _FEWEST_LABELS and abs(error) > limit and abs(label - guard[_LAST]) > 0.5 * limit

    # Labels that have never varied give no scale to judge by, so there the second exception is believed.
    guard[_STRIKES] *= 1.0 - 1.0 / _STRIKE_MEMORY
    is_wild &= guard[_STRIKES] < (_MOST_STRIKES - 0.5 if guard[_VARIANCE] > 0.0 else 0.5)

    verdict = HELD if is_wild else ACCEPTED
    if guard[_HELD_ERROR] != 0.0:
        if guard[HELD_CONTEXT + ROW] == context[ROW]:  # corrected
            guard[_HELD_ERROR] = 0.0
        elif guard[_HELD_AGE] == 0 and error / guard[_HELD_ERROR] > 0.4:
            verdict = CONFIRMED
            guard[HELD_COUNT] -= 1
            guard[_STRIKES] = max(guard[_STRIKES] - 1.0, 0.0)
            guard[_HELD_ERROR] = 0.0
        guard[_HELD_AGE] += 1

    if verdict == HELD:
        guard[_STRIKES] += 1.0
        guard[HELD_COUNT] += 1
        guard[HELD_LABEL], guard[_HELD_ERROR], guard[_HELD_AGE] = label, error, 0.0
        for column in range(len(context)):
            guard[HELD_CONTEXT + column] = context[column]
        return verdict

    rate = 1.0 / min(count + 1.0, _MEMORY)
    step = label - guard[_MEAN]
    guard[_MEAN] += rate * step
    guard[_VARIANCE] = (1.0 - rate) * (guard[_VARIANCE] + rate * step * step)
    guard[_SQUARED_ERROR] += rate * (error * error - guard[_SQUARED_ERROR])
    closing = (guard[_HIGHEST] - guard[_LOWEST]) / _RANGE_MEMORY
    guard[_LOWEST] = min(guard[_LOWEST] + closing, label) if count else label
    guard[_HIGHEST] = max(guard[_HIGHEST] - closing, label) if count else label
    guard[_COUNT], guard[_LAST] = count + 1.0, label
    return verdict
