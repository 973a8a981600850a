"""The offset's quick part: candidates that forecast the next error, for plants whose errors last for some rows.

Two planes with drifting slopes are Kalman filters on the errors. Where labels are dense, an autoregression with
the inputs' recent changes as exogenous terms (ARX) forecasts the next label. They earn a share only by missing
less, and have none in a steady state, so they never change a gain.
"""

import math

import numpy as np

from streamcell.operators.learning import regression
from streamcell.operators.learning.checks import TAP_STAGES
from streamcell.operators.learning.dynamics import DRIFTING_PLANES
from streamcell.operators.learning.factor import WIDTH, spread
from streamcell.operators.learning.kalman import FilterNoise, find_gains, narrow
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.offset import ON_PLANE, ON_SURFACE, STEADY
from streamcell.operators.learning.records import Record, Records, record_type
from streamcell.operators.simd import store
from streamcell.stream.jit import inlined, inner

# The candidates after the steady ones: the surface with its passing part, the planes, and three nested ARX.
PASSING, DRIFTING, AUTOREGRESSIVE = STEADY, STEADY + 1, STEADY + 1 + DRIFTING_PLANES

# For each drifting plane: the candidate that it corrects, and its noise.
_BASES = (ON_SURFACE, ON_PLANE)
FILTER_NOISE = (FilterNoise(0.1, 1.0, 1e-4, 1e-2), FilterNoise(0.5, 1.0, 2e-3, 0.1))
MOST_DRIFTING_CHANNELS = 64

# Each input has a chain of taps, in which every tap follows the one before at its own rate.
_RATES = (1.0, 1.0, 0.6, 0.4, 0.25, 0.15, 0.1, 0.07)
_MOST_TAPS = 72
_OWN_FEATURES = 12  # in the label's units; the inputs and their taps' differences follow

TRANSIENTS = record_type("inputs", "stages", rates=TAP_STAGES, sizes=3, drifting_levels=DRIFTING_PLANES)


def plan(transients: Record, n_inputs: int) -> None:
    """The more inputs, the shorter and coarser their chains."""
    used = n_inputs if n_inputs < _MOST_TAPS else 0
    stages = min(_MOST_TAPS // (used + 1), TAP_STAGES)
    rates = _RATES if stages == TAP_STAGES else (1.0, *np.geomspace(0.08, 0.8, stages - 1)[::-1])
    transients["inputs"], transients["stages"] = used, stages
    transients["rates"][..., :stages] = rates
    direct = _OWN_FEATURES + used
    transients["sizes"] = _OWN_FEATURES, direct + min(stages, 2) * (used + 1), direct + stages * (used + 1)


@inlined
def _standard(channel: Record, value: float) -> float:
    return 0.0 if channel.is_stated else min(max((value - channel.centre) * channel.per_spread, -5.0), 5.0)


@inlined
def drifting_candidates(transients: Record, channels: Records, point: Floats, candidates: Floats) -> None:
    first, second = transients.drifting_levels
    for index in range(len(channels)):
        z, slopes = _standard(channels[index], point[index]), channels[index].drifting_slopes
        first, second = first + z * slopes[0], second + z * slopes[1]
    candidates[DRIFTING], candidates[DRIFTING + 1] = (
        candidates[_BASES[0]] + first,
        candidates[_BASES[1]] + second,
    )


@inlined
def drift(
    transients: Record, covariances: Floats, channels: Records, point: Floats, candidates: Floats, label: float,
    z: Floats, gains: Floats,
) -> None:  # fmt: skip
    count = len(channels)
    store(z, covariances.shape[2] - WIDTH, spread(0.0))
    for index in range(count):
        z[index] = _standard(channels[index], point[index])
    z[count] = 1.0
    for plane in range(len(covariances)):
        share = 1.0 / (1.0 + find_gains(covariances[plane], z, gains))
        narrow(covariances[plane], gains, share, FILTER_NOISE[plane], 1.0)
        step = (label - candidates[DRIFTING + plane]) * share
        for index in range(count):
            channels[index].drifting_slopes[plane] += step * gains[index]
        transients.drifting_levels[plane] += step * gains[count]


@inner
def describe(
    transients: Record, levels: Record, checks: Records, surface_taps: Floats, has_taps: bool, inputs: Floats,
    candidates: Floats, drifting: float, out: Floats,
) -> None:  # fmt: skip
    """Write the autoregression's features. None changes with the unit's jump."""
    surface, last, jump = candidates[PASSING], levels.last_labels, levels.errors[0]
    out[0], out[1], out[2] = surface - candidates[ON_SURFACE], drifting, surface - jump
    out[3], out[4] = last[0] - surface, levels.labels[2] - surface
    out[5], out[6], out[7] = last[0] - last[1], last[1] - last[2], last[2] - last[3]
    out[8], out[9] = levels.last_errors[0], levels.last_errors[1]
    out[10], out[11] = levels.errors[3] - jump, candidates[ON_PLANE + 1] - surface
    used = int(transients.inputs)
    for signal in range(used + 1):
        taps = checks[signal].taps if signal < used else surface_taps
        before = inputs[signal] if signal < used else candidates[ON_SURFACE] - jump
        if signal < used:
            out[_OWN_FEATURES + signal] = before
        for stage in range(int(transients.stages)):
            # Rounded to 24 bits, so that waiting contexts can be stored as float32.
            change = (before - taps[stage]) * has_taps
            scaled = change * (2.0**29 + 1.0)
            out[_OWN_FEATURES + used + stage * (used + 1) + signal] = scaled - (scaled - change)
            before = taps[stage]


@inlined
def step_taps(transients: Record, taps: Floats, has_taps: bool, value: float) -> None:
    for stage in range(int(transients.stages)):
        held = taps[stage] if has_taps else value
        taps[stage], value = held + transients.rates[stage] * (value - held), held


@inlined
def autoregressive_candidates(
    transients: Record, moments: Floats, levels: Record, features: Floats, slack: float, candidates: Floats
) -> None:
    surface, last = candidates[PASSING], levels.last_labels[0]
    shifted, plane = candidates[ON_SURFACE + 5], candidates[ON_PLANE + 1]
    # A regression knows nothing of an upset larger than any before. It must stay near the plain guesses.
    slack += abs(last - levels.last_labels[1])
    low, high = min(surface, last, shifted, plane) - slack, max(surface, last, shifted, plane) + slack
    changes = regression.estimate(moments, features, int(transients.sizes[2]))
    for index in range(3):
        candidates[AUTOREGRESSIVE + index] = min(max(surface + changes[index], low), high)


@inlined
def regress(
    transients: Record, moments: Floats, features: Floats, error: float, weight: float, persistence: float,
    memory: float, scratch: Floats,
) -> None:  # fmt: skip
    regression.observe(moments, features, int(transients.sizes[2]), error, weight, memory, scratch[0])
    seen = moments[regression.SEEN]
    if seen >= max(moments[regression.NEXT_SOLVE], 8.0) and not math.isnan(error):
        moments[regression.NEXT_SOLVE] = seen + min(seen / 16.0, 128.0)
        regression.refit(
            moments, transients.sizes, min(seen, 2.0 * memory), persistence, _OWN_FEATURES, scratch
        )
