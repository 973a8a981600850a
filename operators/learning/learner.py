"""The contract between a model's arithmetic and everything that drives it.

A learner follows one target of one key. The Python classes and the stream steps both drive it through
`advance`, so prompt, late, sparse and corrected labels take one path. Everything passed is a writable,
C-ordered array, so each kernel compiles once.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Doubts = NDArray[np.uint8]

# A number larger than this counts as not finite: sums of its squares would overflow.
LARGEST_NUMBER = 1e100

# Columns of an answer. VALUE is NaN where there is none. RULE is the strongest fuzzy rule, and DECISION that of
# a decision network. REASON is a place in REASONS, and CULPRIT the input that it names, or -1. Extras follow.
VALUE, QUALITY, DEVIATION, RULE, DECISION, REASON, CULPRIT, OFFSET = range(8)
ANSWER_WIDTH = 8

# Up to MISSING they are faults of an input, from the least to the most grave.
NO_REASON, SPIKE, FROZEN, HOLE, OFF_PACE, OUT_OF_RANGE, INHERITED, MISSING = range(8)
FAR_INPUT, FAR_POINT, FAR_VALUE, DISPUTED, STUCK_LABEL, PARTED, CONTRADICTED, MISFIT = range(8, 16)
REASONS = (
    "",
    "{input} has leapt further than it ever did",
    "{input} has stood still for far longer than it ever did",
    "the history of {input} has a hole",
    "the rows no longer come as often as when the delay of {input} was learned",
    "{input} is outside its input_range",
    "{input} is suspect",
    "{input} is not a number",
    "{input} lies outside what has been learned",
    "the inputs form a combination far from all that have been learned",
    "the value lies outside the labels that have been learned",
    "the last labels lie far from the value, and the next will show which is right",
    "the labels stand still at a level that the inputs do not explain",
    "{input} has parted from an input that it always moved with, so its own gain is not known",
    "the last labels lie far from the value, and the model is set not to learn",
    "the unit's labels do not fit the fleet's curve",
)

# A sample's prediction context is all that a learner needs to learn it later. It begins with the sample's row
# number and the value served. The mean of several contexts is a context, for a label that averages a window.
ROW, SERVED = range(2)

# Columns of a label schedule, whose rows are sorted by DUE. A label is learned just before this call's
# sample number DUE is predicted, or after them all if DUE is their count. CONTEXT is its sample's row in
# `contexts`. REPLACES is NaN, or the label given earlier for that sample, which this one corrects.
# SPAN is optional: how many rows the label averages.
DUE, CONTEXT, LABEL, REPLACES, SPAN = range(5)
SCHEDULE_WIDTH = 4

# Columns of `outcomes`. A held label is a surprise, on which later labels decide. An ignored one has a row or a
# value that cannot be trusted.
OUTCOME, LABEL_OFFSET = range(2)
LEARNED, HELD, IGNORED, CORRECTED = range(4)
OUTCOME_NAMES = ("learned", "held", "ignored", "corrected")


def is_finite(numbers: Floats) -> NDArray[np.bool_]:
    return np.abs(numbers) <= LARGEST_NUMBER


class Effect(NamedTuple):
    """How one input acts on the target. Times are in rows, and the gain in the target's units per input unit."""

    is_used: bool
    gain: float
    """At steady state, averaged over the labelled rows."""
    gain_error: float
    """Its standard error."""
    dead_time: float
    time_constant: float
    dead_time_range: tuple[float, float]
    """The dead times that the labels cannot tell from it."""
    confidence: float
    """That the input matters at all, from 0 to 1."""
    is_against_stated: bool
    """The labels pull the gain beyond the bounds that were stated for it."""
    is_unexcited: bool
    """The input has hardly moved on its own, so its gain is not known."""


class Learner(Protocol):
    """Results depend on the order of samples and labels alone, never on how calls divide them."""

    @property
    def outcomes(self) -> Floats:
        """What became of each label in the last call's schedule."""

    @property
    def n_inputs(self) -> int: ...

    @property
    def context_width(self) -> int: ...

    @property
    def answer_width(self) -> int: ...

    @property
    def nbytes(self) -> int:
        """The memory held."""

    @property
    def parts(self) -> int:
        """How many regions or rules there are."""

    @property
    def labels_learned(self) -> int: ...

    @property
    def labels_held(self) -> int:
        """How many labels were wild, or still wait for the next ones to confirm them."""

    def advance(
        self,
        inputs: Floats,
        contexts: Floats,
        schedule: Floats,
        times: Floats | None = None,
        doubts: Doubts | None = None,
        ahead: Floats | None = None,
    ) -> Floats:
        """Answer each row of `inputs` (there may be none) in turn, learning labels as they fall due.

        The last `len(inputs)` rows of `contexts` are written here. The rows before them come from earlier
        calls. `times` show gaps and pace the ramp; without them a row takes one unit of time. `doubts` is not 0
        where the caller distrusts an input. `ahead` [row, horizon, input] is the inputs at each of the forecast's
        horizons, where lags make them differ from the row's own.
        """

    def query(self, inputs: Floats, horizons: Floats | None = None) -> Floats:
        """Answer each row as if it came next and then stayed for its horizon in rows. Changes nothing."""

    def values(self, inputs: Floats) -> Floats:
        """Those of `query`, as fast as may be."""

    def effects(self) -> list[Effect]:
        """For each input; none if the method cannot tell."""

    def start_unit(self) -> None:
        """Keep what was learned, for rows that have nothing to do with those seen so far."""

    def migrated_contexts(self, old: Floats, columns: list[int] | None = None) -> Floats:
        """Its contexts from before its inputs changed to `columns`; without those, the ones that format 1 stored."""

    def state(self) -> dict[str, Any]:
        """Plain values and arrays from which the model restores an identical learner.

        The arrays may be live: the caller packs them before it next calls `advance`.
        """
