"""Reads what format 1 stored of tuned rules. It served a mix of planes, which are folded into the rules here."""

import math
from typing import Any

import numpy as np

from streamcell.operators.fuzzy import history as past
from streamcell.operators.fuzzy.firing import PARTS, SLOPE
from streamcell.operators.fuzzy.stepping import FILTER_NOISE
from streamcell.operators.learning.audit import are_plausible
from streamcell.operators.learning.kalman import new_covariances
from streamcell.operators.learning.restoring import Inherited
from streamcell.operators.learning.states import checked
from streamcell.operators.learning.surface import Examples

# Places in format 1's `notes`, its `planes` from the rules' shifts on, and its `mixes`.
_LEVEL, _SQUARED_ERROR, _IS_BUILT, _SHIFTS, _STEADY_MIX = 0, 6, 8, 8, 1
_SLOW_LINE, _SLOW_DRIFT, _LONG_MEAN = 0, 2, 7


def inherit(state: dict[str, Any]) -> Inherited:
    n_inputs = state["history"].shape[1] - past.INPUTS
    history, ledger = past.restore_history(state, n_inputs)
    history = history[: int(ledger[past.LABELS])]
    # An input of 3.4e38 could be learned, and turned every plane to NaN. The other labels are still sound.
    is_sound = (
        np.all([are_plausible(column) for column in history[:, past.LABEL :].T], axis=0)
        if len(history)
        else []
    )
    examples = Examples(history[is_sound, past.INPUTS :], history[is_sound, past.LABEL])
    notes, surface = checked(state["notes"], (10,), "counts", finite=False), None
    numbers = np.concatenate(
        [state[name].ravel() for name in ("rules", "planes", "mixes", "frame", "support")]
    )
    if (
        notes[_IS_BUILT]
        and np.all(is_sound)
        and np.isfinite([*numbers, notes[_LEVEL], notes[_SQUARED_ERROR]]).all()
    ):
        rules = _served(checked(state["rules"], (None, n_inputs + 1, PARTS), "rules"), state, notes[_LEVEL])
        ledger[past.DUE] = 0
        surface = {name: state[name] for name in ("frame", "support", "history")} | {
            "built": rules,
            "rules": rules,
            "covariances": new_covariances([FILTER_NOISE] * len(rules), n_inputs),
            "ledger": ledger,
            "rebuild": None,
        }
    learned = ledger[past.LABELS] - (len(history) - len(examples.labels)) if len(examples.labels) else 0
    error = math.sqrt(notes[_SQUARED_ERROR]) if surface else 0.0
    return Inherited(
        n_inputs, ledger[past.ROWS], learned, int(state["guard"][0]), examples, surface, error, 1.0
    )


def _served(rules: Any, state: dict[str, Any], level: float) -> Any:
    planes, (as_built, adapted, line, mean) = state["planes"], state["mixes"][_STEADY_MIX, :4]
    rules[:, :, SLOPE] *= as_built + adapted
    rules[:, :, SLOPE] += adapted * (planes[_SHIFTS:] + planes[_SLOW_DRIFT])
    rules[:, :, SLOPE] += line * planes[_SLOW_LINE] + mean * planes[_LONG_MEAN]
    rules[:, -1, SLOPE] += level
    return rules
