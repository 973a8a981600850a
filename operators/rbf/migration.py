"""Reads what format 1 stored of a `ridge` learner: its regions and their scales, which are today's."""

import math
from typing import Any

import numpy as np

from streamcell.operators.learning.records import flat
from streamcell.operators.learning.restoring import Inherited
from streamcell.operators.learning.states import checked, require
from streamcell.operators.learning.surface import Examples
from streamcell.operators.rbf import regions as r
from streamcell.operators.rbf.stepping import COUNTERS

# Places in format 1's arrays.
_NEXT_ROW, _LEARNED, _HELD_COUNT, _GUARD_ERROR, _SERVED_ERROR, _USUAL_VARIANCE = 0, 2, 0, 7, 6, 11


def inherit(state: dict[str, Any]) -> Inherited:
    n_inputs, tracker, guard = state["n_inputs"], state["tracker"], state["guard"]
    rows, learned = checked(state["counters"][[_NEXT_ROW, _LEARNED]], (2,), "counts").tolist()
    nodes = checked(state["surface"]["nodes"], (None, r.NODE_INPUTS + n_inputs), "nodes")
    require(rows >= 0 and bool(learned) == bool(len(nodes)), "counts")
    counters = np.zeros(1, COUNTERS)
    counters["learned"], counters["kept"], counters["is_tuned"] = learned, 1, len(state["settings"]) > 0
    surface = {name: state[name] for name in ("settings", "times", "refit")}
    surface |= {"forest": state["surface"], "counters": flat(counters)}
    error = math.sqrt(tracker[_SERVED_ERROR] or guard[_GUARD_ERROR])
    examples = Examples(nodes[:, r.NODE_INPUTS :], nodes[:, r.NODE_LABEL])
    return Inherited(
        n_inputs, rows, learned, int(guard[_HELD_COUNT]), examples, surface, error, tracker[_USUAL_VARIANCE]
    )
