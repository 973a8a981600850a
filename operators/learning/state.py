"""All that the layers' kernels read and write: what a model's units share, and what each has of its own."""

from typing import NamedTuple

import numpy as np

from streamcell.operators.learning.checks import CLOCK, CONFIRMING_ROWS, TAP_STAGES, Ring
from streamcell.operators.learning.learner import Doubts, Floats
from streamcell.operators.learning.limits import CALIBRATION, LABELS
from streamcell.operators.learning.offset import CANDIDATES, LEVELS, MIX
from streamcell.operators.learning.pace import SCAN
from streamcell.operators.learning.plane import PLANE
from streamcell.operators.learning.records import Records, record_type
from streamcell.operators.learning.setup import MOST_FORECASTS
from streamcell.operators.learning.surface import ESTIMATE_WIDTH
from streamcell.operators.learning.transients import TRANSIENTS
from streamcell.operators.learning.tuning import TUNING

QUEUE = CONFIRMING_ROWS + 1  # labels that can wait
RECENT = 16  # labels that a unit keeps, to find its levels again under a new surface

# Columns of a context, after ROW and SERVED. TICK is the row's number among those of all units. DOUBT is the
# gravest fault of an input that matters, and DOUBTED that input. The point is in the channels of GENERATION, and
# the surface's ESTIMATE is as it was at SERIAL. The autoregression's features follow the room for the point.
TICK, SERVED_DEVIATION, SHAPE, DOUBT, DOUBTED, GENERATION, SERIAL, TRUST, LOG_AGE = range(2, 11)
# The variance that a broken tie adds, and one of its inputs.
PARTED, PARTED_INPUT, ESTIMATE = range(11, 14)
CANDIDATE_VALUES = ESTIMATE + ESTIMATE_WIDTH
POINT = CANDIDATE_VALUES + CANDIDATES

# Columns of a unit's recent labels.
RECENT_ROW, RECENT_TICK, RECENT_LABEL, RECENT_POINT = range(4)

# From the `Setup`. The last four are columns of an answer, or 0.
SETTINGS = record_type(
    "is_fleet", "ramp", "inputs", "features_at", "horizon_count",
    "steady_at", "gains_at", "contributions_at", "forecast_at", horizons=MOST_FORECASTS,
)  # fmt: skip

# `slow_variance` is that of a label about the lasting surface and a unit's `slow_level`.
# `variance` is that of a label about the steady value, where the surface is as sure as usual. `first_variance` is
# the same for a unit's first label. `runs` counts recent runs of surprises, and `confirmed` is the share of
# surprises that the next label bore out, of `followed_up`. `tracking_variance` is that of a unit's `tracking`, over
# what independent errors would give. `step_variance` is that of the first label after each of the inputs' `steps`.
SCREENING = record_type(
    "tested", "variance", "slow_variance", "slow_autocovariance", "surprise_rate", "firsts", "first_variance",
    "mean_jump", "runs", "confirmed", "followed_up", "tracking_variance", "steps", "step_variance",
)  # fmt: skip

# `serial` counts all changes to the surface. The loop returns to its caller when `labels.count` reaches `pause`.
# `spacing` is the rows between a unit's labels. `archived` labels are in the archive, which takes one every `stride`
# ticks at most. It `has_parted` from a label at a broken tie until upkeep. `span` is the rows that a label usually
# averages.
MODEL = record_type(
    "tick", "serial", "generation", "pause", "spacing", "spacings", "archived", "stride", "reach",
    "has_ties", "has_parted", "span",
    labels=LABELS, screening=SCREENING, plane=PLANE, mix=MIX, calibration=CALIBRATION, transients=TRANSIENTS,
    scan=SCAN, settings=SETTINGS, tuning=TUNING,
)  # fmt: skip

# Labels that wait, of which the first `ready` are decided. A label of NaN is one to drop. While `is_provisional`,
# the unit's levels include the waiting ones, and `saved` holds those from before. `belied` counts the labels in a row
# that show a far input to be wrong. Once they are many, the input is believed.
# `idle_moves` counts the labels of an idle plant that might be a running one's.
# `visits` counts the lone far labels that lay near the last one, `visited`.
RUN = record_type(
    "waiting", "ready", "is_provisional", "dispute", "absurd", "belied", "last_label",
    "idle", "idle_label", "idle_tolerance", "idle_moves", "was_idle", "visits", "visited",
    labels=QUEUE, errors=QUEUE, deviations=QUEUE, spans=QUEUE, is_far=QUEUE, is_upset=QUEUE, set_aside=QUEUE,
)  # fmt: skip
NOT_IDLE, IDLE_STUCK, IDLE_AWAY = range(3)

# In a fleet, `misfit` is the recent mean square of its errors, in usual ones. `lasting_misfit` is a slower one, which
# a jump does not end.
# `bump` is added to the value and falls by `bump_rate` in each unit of time. `last_value` is the last row's, without
# it. Rows before `jump_row` were served before the last jump was known. The loop returns at row `pause_row`.
# `bias` is what the labels say is missing while an input is frozen or out of range. `tracking` is its smoothed
# error, in usual ones. `unrest` is the value's mean squared gap from its `trailing_value`. `parted` and its
# input are as in its last context.
UNIT = record_type(
    "number", "row", "first_row", "learned", "held", "recent", "segment", "jump_row", "previous_jump", "delay",
    "pause_row", "wants_refit", "version", "generation", "offset_base",
    "misfit", "lasting_misfit", "slow_level", "slow_error", "tracking", "is_at_rest", "has_taps",
    "bump", "bump_rate", "bias", "last_value", "serial", "trailing_value", "unrest", "parted", "parted_input",
    clock=CLOCK, run=RUN, levels=LEVELS, saved=LEVELS, taps=TAP_STAGES,
)  # fmt: skip

# A label in the archive. It arrived at its unit's row `arrival`, when that had `count` labels since its last jump.
# One that `is_set_aside` was dropped as wild, and is kept in case other dynamics explain it.
ENTRY = record_type(
    "unit", "segment", "row", "tick", "arrival", "span", "label", "jump", "count", "is_set_aside"
)


class Shared(NamedTuple):
    """An array of moments is empty until it is of use."""

    model: Records
    columns: Records
    channels: Records
    plane_moments: Floats
    drift_covariances: Floats
    regression_moments: Floats
    entries: Records
    points: Floats


class Unit(NamedTuple):
    own: Records
    checks: Records
    ring: Ring
    filters: Records
    queue: Floats
    """The contexts of the labels that wait."""
    recent: Floats


class Call(NamedTuple):
    """The arguments and results of `Learner.advance`. An argument that was not given is empty."""

    inputs: Floats
    contexts: Floats
    schedule: Floats
    times: Floats
    doubts: Doubts
    ahead: Floats
    answers: Floats
    outcomes: Floats


# Rows of the scratch matrix. NumPy's integers, since numba compiles a kernel anew for each constant of Python's.
(
    NOW, BOUNDED, FAULTS, CONTEXT_SPACE, CONFINED, MASKED, TRIAL, TRIAL_ESTIMATE, TRIAL_CANDIDATES, WORK,
) = map(np.intp, range(10))  # fmt: skip
