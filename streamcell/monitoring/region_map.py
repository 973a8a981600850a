"""A slice through an RBF model: its steady values and its regions over two inputs, the others held where they are."""

from typing import Any

import numpy as np

from streamcell.operators.learning.learner import VALUE, Floats
from streamcell.operators.soft_sensor.step import SampleStep

_COLUMNS, _ROWS = 36, 20
_STEADY = 1e9  # rows


def region_map(learner: Any, step: SampleStep, recent: Floats) -> dict[str, Any] | None:
    """`recent` has the step's numeric inputs in the latest records. None until an input has varied."""
    least, greatest = learner.ranges.T
    owners, numeric = step.encoding.owners, [step.encoding.spans[name].start for name in step.numeric_inputs]
    count = len(owners)
    varied = np.array([column for column in numeric if least[column] < greatest[column]], np.intp)
    if not len(varied):
        return None
    regions = learner.regions()
    lows, highs = (np.array([getattr(region, side) for region in regions]) for side in ("low", "high"))
    cuts = [len(np.unique(lows[:, axis])) for axis in varied]
    axes = np.sort(varied[np.argsort(np.negative(cuts), kind="stable")[:2]])

    # Lags and averages are not in the records. They stand at their inputs' values, as in a steady state.
    origins = np.array(step.derived.sources)
    point = np.zeros(count)
    point[varied] = (least[varied] + greatest[varied]) / 2
    point[[step.encoding.spans[name].start for name in step.categories]] = 1
    for column, values in zip(numeric, recent.T, strict=True):
        if len(known := values[np.isfinite(values)]):
            point[column] = known[-1]
    lines = [
        np.linspace(least[axis], greatest[axis], size)
        for axis, size in zip(axes, (_COLUMNS, _ROWS), strict=False)
    ]
    grid = np.meshgrid(*lines)
    queries = np.tile(point, (grid[0].size, 1))
    queries[:, axes] = np.column_stack([each.ravel() for each in grid])
    surface = learner.query(np.ascontiguousarray(queries[:, origins]), np.full(len(queries), _STEADY))[
        :, VALUE
    ]

    # A cut along one of an input's lags crosses the slice as one along the input itself does.
    lows = np.column_stack([lows[:, origins == own].max(axis=1) for own in range(count)])
    highs = np.column_stack([highs[:, origins == own].min(axis=1) for own in range(count)])
    holds_point = np.delete((lows < point) & (point <= highs), axes, axis=1).all(axis=1)
    boxes = np.stack([lows, highs], axis=1)[holds_point][:, :, axes].clip(least[axes], greatest[axes])
    return {
        "regions": len(regions),
        "point": point[axes].tolist() if len(recent) and np.isfinite(recent[-1]).all() else None,
        "names": [owners[axis] for axis in axes],
        "ranges": learner.ranges[axes].tolist(),
        "surface": surface.reshape(-1, _COLUMNS).tolist(),
        "boxes": boxes[(boxes[:, 0] < boxes[:, 1]).all(axis=1)].tolist(),
    }
