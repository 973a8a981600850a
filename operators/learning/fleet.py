"""Parts a fleet's labels into one curve and an offset for each unit, so that the surface can learn the curve alone.

It is a linear mixed model (Henderson, 1950): ridge regression on radial features and on time, with a random
intercept for each unit.
"""

import numpy as np

from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.records import Records
from streamcell.operators.learning.refit import on_one_thread

_CENTRES, _SEASONS, _ROUNDS = 160, 8, 4
_PENALTIES = np.logspace(-7, 0, 8)  # for each label


def stretches(entries: Records) -> np.ndarray:
    """A number for each unit's labels between two of its jumps."""
    numbers: np.ndarray = np.unique(
        entries["unit"] * 65536 + entries["segment"] % 65536, return_inverse=True
    )[1]
    return numbers


@on_one_thread()
def without_offsets(points: Floats, entries: Records) -> Floats:
    """The labels as the mean unit would give them now."""
    groups, labels = stretches(entries), entries["label"]
    sizes, firsts = np.bincount(groups), np.unique(groups, return_index=True)[1]
    # What a unit's earlier labels, which the archive no longer holds, said of its offset.
    known, earlier = np.minimum(entries["count"][firsts], 30), entries["jump"][firsts]
    earlier = earlier - np.average(earlier, weights=known + 1e-9)
    curve, season = _features(points), _seasons(entries["tick"])
    table = np.column_stack([curve, season, labels - labels.mean()])
    table -= table.mean(axis=0)
    sums = np.zeros((len(sizes), table.shape[1]))
    np.add.at(sums, groups, table)

    ratio = 0.1  # the noise's variance over the offsets'
    for _ in range(_ROUNDS):
        prior = earlier * known / (known + ratio)
        totals = sums.copy()
        totals[:, -1] -= sizes * prior
        shrunk = (1 - np.sqrt((known + ratio) / (known + ratio + sizes))) / sizes
        white = table - (totals * shrunk[:, None])[groups]
        white[:, -1] -= prior[groups]
        weights, noise = _ridge(white[:, :-1], white[:, -1])
        offsets = prior + (totals[:, -1] - totals[:, :-1] @ weights) / (sizes + known + ratio)
        ratio = float(
            np.clip(noise / (np.mean(offsets**2 + noise / (sizes + known + ratio)) + 1e-300), 1e-4, 100)
        )
    drift = season @ weights[curve.shape[1] :]
    net: Floats = labels - offsets[groups] - (drift - drift[entries["tick"].argmax()])
    return net


def _features(points: Floats) -> Floats:
    centred = points - points.mean(axis=0)
    z = centred / (centred.std(axis=0) + 1e-12 * np.abs(points).max(axis=0) + 1e-300)
    centres = z[:: -(-len(z) // min(_CENTRES, len(z) // 4 + 1))]
    distances = (z * z).sum(axis=1)[:, None] + (centres * centres).sum(axis=1) - 2 * z @ centres.T
    return np.column_stack([z, 0.3 * z * z, 0.03 * z**3, np.exp(-distances / (1.5 * z.shape[1]))])


def _seasons(ticks: Floats) -> Floats:
    """Hat functions of time."""
    places = (ticks - ticks.min()) * (_SEASONS - 1) / (np.ptp(ticks) + 1e-9)
    hats: Floats = np.maximum(1 - np.abs(places[:, None] - np.arange(_SEASONS)), 0)
    return 0.1 * hats


def _ridge(features: Floats, labels: Floats) -> tuple[Floats, float]:
    """The weights and the noise's variance, under the penalty that generalised cross-validation prefers."""
    spectrum, axes = np.linalg.eigh(features.T @ features)
    moments, inverses = (
        labels @ features @ axes,
        1 / (np.maximum(spectrum, 0) + len(labels) * _PENALTIES[:, None]),
    )
    squares = labels @ labels - (moments**2 * inverses * (2 - spectrum * inverses)).sum(axis=1)
    freedom = np.maximum(len(labels) - 1.2 * (spectrum * inverses).sum(axis=1), 1)
    best = int(np.argmin(squares / freedom**2))
    return axes @ (moments * inverses[best]), max(float(squares[best] / freedom[best]), 0.0)
