"""The contract between a model's arithmetic and everything that drives it.

A learner follows one target of one key. The Python classes and the stream steps both drive it through
`advance`, so prompt, late, sparse and corrected labels take one path. Everything passed is a writable,
C-ordered float64 array, so each kernel compiles once.
"""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# A number larger than this counts as not finite: sums of its squares would overflow.
LARGEST_NUMBER = 1e100

# Columns of an answer. VALUE is NaN where there is none. DETAIL is the model's own: a standard deviation
# or the strongest rule's number. DECISION is NaN unless the model has a decision network.
VALUE, QUALITY, DETAIL, DECISION = range(4)
ANSWER_WIDTH = 4

# Qualities, from best to worst. Only steps give STALE, because learners have no clock.
GOOD, STALE, EXTRAPOLATING, WARMING_UP, BAD_INPUT = range(5)
QUALITY_NAMES = ("good", "stale", "extrapolating", "warming_up", "bad_input")

# Columns of a receipt, which is all that a learner needs to learn a sample later: its row number, the value
# served for it, its inputs from INPUTS on, then the learner's own columns. The mean of several receipts is
# a receipt, for a label that averages a window.
ROW, SERVED, INPUTS = range(3)

# Columns of a label schedule, whose rows are sorted by DUE. A label is learned just before this call's
# sample number DUE is predicted, or after them all if DUE is their count. RECEIPT is its sample's row in
# `receipts`. REPLACES is NaN, or the label given earlier for that sample, which this one corrects.
DUE, RECEIPT, LABEL, REPLACES = range(4)
SCHEDULE_WIDTH = 4


def is_finite(numbers: Floats) -> NDArray[np.bool_]:
    return np.abs(numbers) <= LARGEST_NUMBER


class Learner(Protocol):
    """Results depend on the order of samples and labels alone, never on how calls divide them."""

    @property
    def n_inputs(self) -> int: ...

    @property
    def receipt_width(self) -> int: ...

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
        """How many labels were so wild that they had to wait for the next one to confirm them."""

    def advance(self, inputs: Floats, receipts: Floats, schedule: Floats) -> Floats:
        """Answer each row of `inputs` (there may be none) in turn, learning labels as they fall due.

        The last `len(inputs)` rows of `receipts` are written here. The rows before them come from earlier
        calls. Every sample takes a row number. One with an input that is not finite is answered BAD_INPUT,
        and neither its label nor a label that is not finite is ever learned.
        """

    def query(self, inputs: Floats) -> Floats:
        """Answer each row as if it were the next sample, and change nothing."""

    def state(self) -> dict[str, Any]:
        """Plain values and arrays from which the model restores an identical learner.

        The arrays may be live: the caller packs them before it next calls `advance`.
        """
