"""What a model has found out about each input."""

import math

import numpy as np

from streamcell.operators.learning import loop, ties
from streamcell.operators.learning.checks import UNKNOWN_EFFECT
from streamcell.operators.learning.core import Core
from streamcell.operators.learning.dynamics import Path
from streamcell.operators.learning.learner import Effect, Floats
from streamcell.operators.learning.state import Unit

_EVALUATIONS = 1000  # of the surface, in one measurement
_MANY_LABELS, _TIE_ROWS = 400, 4096
_SIGNIFICANT = 3.0  # standard errors
_INFLATION = 5.0  # of a gain's standard error, by the inputs that move with it


def labelled_points(core: Core, most: int) -> Floats:
    count = int(core.model["archived"])
    points = core.archive.points[:count]
    if count < min(core.count // 2, most):
        points = core.surface.examples().points
        points = np.where(core.arrays.channels["is_stated"] > 0, core.arrays.channels["centre"], points)
    return points[:: -(-len(points) // most) or 1]


def measure_effects(core: Core, unit: Unit) -> Floats:
    """For each column, how far shuffling it moves the steady value, in usual errors; NaN if it has never varied."""
    channels, effects = core.arrays.channels, np.zeros(core.n_columns)
    used = np.unique(channels["column"][channels["column"] >= 0]).astype(int)
    points = labelled_points(core, int(np.clip(_EVALUATIONS // len(used), 16, 100)))
    order = np.random.default_rng(0).permutation(len(points))
    is_shuffled = channels["column"] == np.append(-2, used)[:, None]
    tables = np.where(is_shuffled[:, None], points[order], points)
    values = core.at_points(unit, tables.reshape(-1, len(channels))).reshape(len(tables), -1)
    error = math.sqrt(core.model["screening"]["variance"]) + 1e-9 * math.sqrt(
        core.model["labels"]["variance"]
    )
    effects[used] = np.sqrt(np.mean((values[1:] - values[0]) ** 2, axis=1) / 2) / (error or math.inf)
    is_still = np.ptp(points, axis=0) == 0
    effects[channels["column"][is_still & (channels["column"] >= 0)].astype(int)] = np.nan
    return effects


def note_effects(core: Core, unit: Unit) -> None:
    """Tell the checks which inputs matter."""
    # A model that still misses much may simply not have found an input's part yet.
    is_settled = (
        core.count >= _MANY_LABELS
        or core.model["screening"]["variance"] < 0.05 * core.model["labels"]["variance"]
    )
    if (
        core.count >= 20 + 3 * len(core.arrays.channels)
        and core.model["labels"]["variance"] > 0
        and is_settled
    ):
        effects, channels = measure_effects(core, unit), core.arrays.channels
        effects[effects < core.kind.tuning.least_effect] = 0
        stated = channels["column"][channels["is_stated"] > 0].astype(int)
        effects[stated] = np.maximum(effects[stated], 1)
        core.arrays.columns["effect"] = np.minimum(np.nan_to_num(effects, nan=UNKNOWN_EFFECT), 1e4)


def note_ties(core: Core, unit: Unit) -> None:
    count, columns = int(core.model["archived"]), core.arrays.columns
    if core.paths == list(map(Path, range(core.n_columns))):
        rows = labelled_points(core, _TIE_ROWS)
    elif count >= ties.FEWEST_ROWS:
        core.archive.complete(count, unit.ring, unit.own[0]["row"], core.edges)
        rows = core.archive.snapshots[:count, 0].astype(float)
    else:
        return
    if len(rows) >= ties.FEWEST_ROWS:
        columns["tie"] = ties.find(rows, (columns["depth"] == 0) & (columns["is_indicator"] == 0))
        core.model["has_ties"] = columns["tie"]["spread"].any()


def describe(core: Core, unit: Unit) -> list[Effect]:
    model, columns, channels = core.model, core.arrays.columns, core.arrays.channels
    n_sources = int(model["settings"]["inputs"])
    unused = Effect(False, 0.0, math.nan, math.nan, math.nan, (math.nan, math.nan), 0.0, False, False)
    if core.count < 2:
        return [unused] * n_sources
    effects, best = np.nan_to_num(measure_effects(core, unit)), int(model["plane"]["noise"].argmin())
    gains = core.at_points(unit, labelled_points(core, 40), loop.GAINS)[:, 1:].mean(axis=0)
    of_channel, labels = columns[channels["column"].astype(int)], max(model["plane"]["equations"], 1)
    # The plane forgets, so its standard errors stop shrinking.
    noise = math.sqrt(model["plane"]["noise"][best] / min(labels, 2 * core.kind.tuning.plane_memory))
    found = []
    for source, gain in enumerate(gains.tolist()):
        own = channels[(of_channel["source"] == source) & (channels["column"] >= 0)]
        if not len(own):
            found.append(unused._replace(is_unexcited=bool(unit.checks["moves"][source] < 2)))
            continue
        main = own[np.argmax(np.abs(own["slopes"][:, best]) * np.sqrt(own["variance"]))]
        error, effect = float(main["slope_errors"][best]), effects[columns["source"] == source].max()
        # A curve can matter where its mean slope is nothing.
        score = max(abs(gain) / (error or math.inf), 0.3 * effect * math.sqrt(labels))
        is_used = bool(
            main["is_stated"] or (effect >= core.kind.tuning.least_effect and score > _SIGNIFICANT)
        )
        by_tie = math.sqrt(model["plane"]["noise"][best]) / (
            columns[int(main["column"])]["tie"]["spread"] or math.inf
        )
        tolerable = max(0.2 * abs(gain), _INFLATION * noise * main["per_spread"])
        is_unexcited = not main["per_spread"] or max(error, by_tie) > tolerable
        lag = columns["depth"][int(main["column"])] * (1 - 0.5 * columns["is_average"][int(main["column"])])
        dead_times = [float(main[name] + lag) for name in ("dead_time", "earliest", "latest")]
        found.append(
            Effect(
                is_used,
                gain,
                error,
                dead_times[0],
                float(main["time_constant"]),
                (dead_times[1], dead_times[2]),
                math.erf(score / math.sqrt(2)) ** n_sources,
                bool(own["is_against"].any() and main["is_stated"]),
                bool(is_unexcited and len(own) == 1),
            )
        )
    return found
