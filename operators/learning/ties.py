"""Inputs that have always moved together, as under ratio control or from two transmitters on one line.

Labels then show the sum of their gains, and neither by itself. Once they part, the value's variance grows by that
row's leverage in least squares (Hoaglin and Welsch, 1978), taken here pair by pair so that a row costs little.
"""

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.records import Record, Records, record_type
from streamcell.stream.jit import inner

# An input's line on its `partner`. `spread` is the root of the sum of the labelled rows' squared gaps from that
# line, or 0 without a partner. `deviation` is the input's own.
TIE = record_type("partner", "ratio", "intercept", "spread", "deviation")

_TIED = 0.95  # the least share of an input's variance that its partner explains
_PROVING = 4  # rows off the line, which do not yet end a tie
FEWEST_ROWS = 20


def find(rows: Floats, is_eligible: NDArray[np.bool_]) -> Records:
    """Each column's tie, from its values in labelled rows."""
    ties, is_known = np.zeros(rows.shape[1], TIE), np.abs(rows) < 1e30
    centre = np.where(is_known, rows, 0).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1)
    steps = np.where(is_known, rows - centre, 0)
    deviation = np.sqrt(np.mean(steps**2, axis=0))
    is_eligible = is_eligible * (deviation > 1e-6 * np.abs(centre))
    z = steps * is_eligible / np.where(is_eligible, deviation, 1)
    likeness = np.abs(z.T @ z) / len(rows)
    np.fill_diagonal(likeness, 0)
    for column in np.flatnonzero(likeness.max(axis=1) > 0.7).tolist():
        partner = likeness[column].argmax()
        are_known = is_known[:, column] & is_known[:, partner]
        own, other = steps[are_known, column], steps[are_known, partner]
        if len(own) < FEWEST_ROWS:
            continue
        kept = np.argsort(np.abs(own - np.polyval(_line(other, own), other)), kind="stable")[:-_PROVING]
        ratio, level = _line(other[kept], own[kept])
        gaps = own[kept] - ratio * other[kept] - level
        if gaps.var() < (1 - _TIED) * own[kept].var():
            spread = np.sqrt(gaps @ gaps) + 1e-6 * (abs(centre[column]) + deviation[column])
            ties[column] = (
                partner,
                ratio,
                centre[column] + level - ratio * centre[partner],
                spread,
                deviation[column],
            )
    return ties


def _line(x: Floats, y: Floats) -> tuple[float, float]:
    ratio = np.mean((x - x.mean()) * y) / (x.var() or np.inf)
    return float(ratio), float(y.mean() - ratio * x.mean())


@inner
def parting(model: Record, columns: Records, now: Floats, faults: Floats) -> tuple[float, int]:
    """The variance that the pair adds which has parted most, and one of its inputs."""
    added, culprit = 0.0, 0
    for at in range(len(columns)):
        tie, partner = columns[at].tie, int(columns[at].tie.partner)
        is_sound = faults[at] <= 0.0 and faults[partner] <= 0.0
        if tie.spread and is_sound and (columns[at].effect or columns[partner].effect):
            gap = now[at] - tie.ratio * now[partner] - tie.intercept
            # However exact the tie, one input does not explain much more than all the labels' variance.
            variance = (
                gap
                * gap
                * min(model.screening.variance / tie.spread**2, model.labels.variance / tie.deviation**2)
            )
            if variance > added:
                added, culprit = variance, at
    return added, culprit
