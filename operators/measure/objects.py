"""Finds the objects in a region: what differs from the ground within a closed, sharp outline.

OpenCV traces the contours, in a mask at half size. It is imported on first use.
"""

import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.simd import BLOCK
from streamcell.operators.measure.circles import find_discs
from streamcell.operators.measure.ground import Ground, find_ground, mark_objects
from streamcell.operators.measure.outlines import SMALLEST, Objects, is_round, measure_outlines
from streamcell.operators.measure.sampling import FAINTEST_STEPS, SOFTEST, View
from streamcell.operators.measure.splitting import BORDER, cut_necks, shapes
from streamcell.pictures.regions import Region
from streamcell.stream.errors import InputError

MOST_CONTOURS = 20_000
_SEEN_WHEN_CUT = 0.2
_FRAME = 0.8  # of the region
_FEWEST_CELLS = 4  # of a contour
_SURE = 5.0  # deviations of the ground, across an outline
_CERTAIN = 8.0  # the same, for one with under half of the usual contrast
_FEW_CELLS = 4000  # of all contours, for which each gets a point
_SHARP = 0.6  # of the least difference that counts, across an outline
_SEEN, _SEEN_WHEN_PARTED, _SEEN_WHEN_ROUND = 0.75, 0.55, 0.3  # shares of an outline that must show
_SOFT, _SWELL = 2.5, 1.5
"""Glare has an outline of more pixels' blur, and goes on rising within it by so many times the outline's rise."""
_RAYS_SEE = 0.7  # of a blur that is wider than they are long
_MOSTLY_SOFT = 2.0  # the area of all contours, over that of the sharp ones

_local = threading.local()


class _Contours(NamedTuple):
    each: Sequence[Any]
    points: NDArray[np.int32]
    starts: NDArray[np.intp]

    @classmethod
    def of(cls, each: Sequence[Any]) -> "_Contours":
        # Ten times as quick as concatenating so many small arrays.
        points = np.frombuffer(bytearray().join(each), np.int32).reshape(-1, 2)
        return cls(each, points, np.cumsum([0, *map(len, each)]))

    @property
    def spans(self) -> NDArray[np.intp]:
        return np.column_stack([self.starts[:-1], self.starts[1:]])

    def where(self, is_wanted: NDArray[np.bool_]) -> list[Any]:
        return list(itertools.compress(self.each, is_wanted.tolist()))


def find_objects(
    view: View,
    region: Region,
    sign: int,
    splits: bool,
    least: float | None = None,
    is_for_circle: bool = False,
) -> Objects:
    """`sign` is 1 for those brighter than the ground, -1 for the darker and 0 for both.

    `least` is the contrast of the faintest. For a circle, holes count too, and outlines get more points.
    """
    softness = view.survey.softness
    pitch = min(max(1.0, softness / 1.2), 6.0) if softness > 0 else 1.0
    ground = find_ground(view, region, sign, least, is_soft=pitch > 1.3)
    mask = _mask(view, region, ground, sign)
    contours, parents = _trace(mask)
    areas, dents, pockets = shapes(contours.points, contours.starts, parents)
    if not sign and areas.max(initial=0) > _FRAME * mask.size and np.sum(areas < -4) > 2 * np.sum(areas > 4):
        # Objects cover more than the ground does, and were taken for it.
        return find_objects(view, region, -ground.sign, splits, least, is_for_circle)
    # What lies within another's outline belongs to it, unless that is a frame around all, such as a tray's rim.
    is_frame = np.append((areas > _FRAME * mask.size) | (areas < -0.5 * mask.size), True)
    is_outer = is_frame[parents] & ~is_frame[:-1] & (areas >= 0) & (np.diff(contours.starts) >= _FEWEST_CELLS)
    is_cluster = is_outer & dents & splits
    spans, cells = contours.spans, contours.points
    whole, parts, cut_boxes = spans[is_outer & ~is_cluster], spans[:0], None
    discs = find_discs(cells, contours.starts, areas, is_cluster, mask)
    if is_for_circle:
        cells, holes = _appended(
            cells, [hole[::-1].copy() for hole in contours.where(areas < -_FEWEST_CELLS)]
        )
        whole = np.concatenate([whole, holes])
    if is_cluster.any():
        is_pocket, cut_boxes = pockets & is_cluster[parents], _cut_boxes(contours, is_cluster, mask.shape)
        whole = np.concatenate([whole, spans[(parents >= 0) & is_pocket[parents]]])
        # Where blur has filled the ground between three discs, the watershed leaves them one.
        pieces = _Contours.of(_parted(contours.where(is_cluster | is_pocket), mask))
        areas, is_knot, _ = shapes(pieces.points, pieces.starts, np.full(len(pieces.each), -1))
        is_plain = ~is_knot
        discs = np.concatenate([discs, find_discs(pieces.points, pieces.starts, areas, is_knot, mask)])
        cells, parts = _appended(cells, pieces.where(is_plain | is_knot))
    spacing = 1 if is_for_circle else min(4, 1 + len(cells) // _FEW_CELLS)
    spans = np.concatenate([whole, parts])
    found, points = measure_outlines(view, region, cells, spans, discs, len(whole), pitch, spacing)
    if cut_boxes:
        # A cut object may fall to pieces, as a bubble does whose bright middle lies open to the border.
        firsts, own = cells[parts[:, 0], None], found[len(whole) : len(spans)]
        is_beside_cut = np.all((cut_boxes[0] <= firsts) & (firsts <= cut_boxes[1]), axis=2).any(axis=1)
        own["is_cut"] |= is_beside_cut & ~is_round(own)
    is_real = _has_sharp_outline(found, np.arange(len(found)) >= len(whole), ground)
    is_real &= np.abs(found["rise"]) > (0 if least else FAINTEST_STEPS * view.raster.step)
    is_real &= found["diameter"] * math.sqrt(math.prod(view.scales)) >= SMALLEST
    readings = [Objects(found.compress(is_real), points)]
    if not sign and found["area"].sum() > _MOSTLY_SOFT * _area(readings[0]):
        # A halo or a shadow may have swallowed an object of the other kind.
        readings += [find_objects(view, region, own, splits, least, is_for_circle) for own in (1, -1)]
    return max(readings, key=_area)


def _area(objects: Objects) -> float:
    return float(objects.found["area"].sum())


def _appended(cells: NDArray[np.int32], more: Sequence[Any]) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """With more contours, and the spans of those."""
    added = _Contours.of(more)
    return np.concatenate([cells, added.points]), added.spans + len(cells)


def _has_sharp_outline(
    found: NDArray[np.void], is_parted: NDArray[np.bool_], ground: Ground
) -> NDArray[np.bool_]:
    """A shadow has none, and neither has a patch of the belt or of light that the ground's fit missed."""
    least_rise = max(_SURE * ground.deviation, _SHARP * ground.floor, _SHARP * ground.contrast / 2)
    least_rise = max(least_rise, min(_CERTAIN * ground.deviation, ground.contrast / 2))
    least_seen = np.where(is_parted, np.where(is_round(found), _SEEN_WHEN_ROUND, _SEEN_WHEN_PARTED), _SEEN)
    least_seen[found["is_cut"]] = _SEEN_WHEN_CUT
    is_glare = (found["blur"] > _SOFT) & (found["swell"] * found["rise"] > _SWELL * found["rise"] ** 2)
    is_glare |= found["blur"] > _RAYS_SEE * SOFTEST
    return np.asarray((np.abs(found["rise"]) > least_rise) & (found["seen"] >= least_seen) & ~is_glare)


def _cut_boxes(contours: _Contours, is_wanted: NDArray[np.bool_], shape: tuple[int, ...]) -> tuple[Any, Any]:
    """The upper left and the lower right corners of the wanted contours that touch the border."""
    lows, highs = (pick.reduceat(contours.points, contours.starts[:-1]) for pick in (np.minimum, np.maximum))
    is_cut = is_wanted & np.any((lows == 0) | (highs + 1 == shape[::-1]), axis=1)
    return lows[is_cut], highs[is_cut]


def _mask(view: View, region: Region, ground: Ground, sign: int) -> NDArray[np.uint8]:
    left, top, width, height = region
    mask = np.empty(((top + height + 1) // 2 - top // 2, (left + width + 1) // 2 - left // 2), np.uint8)
    line = np.zeros(3 * (view.raster.width // 2 + 2 * BLOCK), np.float32)
    mark_objects(view.raster.samples, view.raster.transfer(), region, ground, sign, line, mask)
    return mask


def _trace(mask: NDArray[np.uint8]) -> tuple[_Contours, NDArray[np.intp]]:
    """Outlines and holes, and the number of the contour that each lies in, or -1."""
    import cv2

    each, tree = cv2.findContours(mask, cv2.RETR_TREE, cv2.CHAIN_APPROX_NONE)
    if len(each) > MOST_CONTOURS:
        raise InputError(f"there are over {MOST_CONTOURS:,} outlines; choose a smaller `region`")
    return _Contours.of(each), np.empty(0, np.intp) if tree is None else tree[0, :, 3].astype(np.intp)


def _parted(clusters: list[Any], graded: NDArray[np.uint8]) -> Sequence[Any]:
    import cv2

    left, top, width, height = cv2.boundingRect(np.concatenate(clusters))
    mask = np.zeros((height + 2 * BORDER, width + 2 * BORDER), np.uint8)
    cv2.fillPoly(mask, clusters, (1,), offset=(BORDER - left, BORDER - top))
    if len(getattr(_local, "depth", ())) < mask.size:
        _local.depth, _local.basin = np.zeros(mask.size, np.uint16), np.empty(mask.size, np.int32)
    cells = np.flatnonzero(mask.view(np.bool_))
    inside = mask[BORDER:-BORDER, BORDER:-BORDER]
    np.maximum(inside, inside * graded[top : top + height, left : left + width], out=inside)
    cut_necks(mask, cells, _local.depth, _local.basin)
    each, tree = cv2.findContours(
        mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE, offset=(left - BORDER, top - BORDER)
    )
    return [
        own
        for own, links in zip(each, tree[0].tolist(), strict=True)
        if links[3] < 0 and len(own) >= _FEWEST_CELLS
    ]


def percentiles(found: NDArray[np.void], region: tuple[float, ...], shares: Sequence[float]) -> list[float]:
    """Of the diameters by number, in a region in which one at least lies whole.

    A large object is likelier to be cut by the border. Where most are circles, each of those counts if its centre is
    inside. Any other counts by the inverse of its chance to lie whole (Miles, 1974; Lantuejoul, 1978).
    """
    (left, top, width, height), is_whole = region, ~found["is_cut"]
    weights = is_whole / np.maximum(0.05, (1 - found["width"] / width) * (1 - found["height"] / height))
    if np.count_nonzero(found["is_circle"] & is_whole) > 0.9 * np.count_nonzero(is_whole):
        x, y = found["x"] + 0.5 - left, found["y"] + 0.5 - top
        weights = np.where(found["is_circle"], (x > 0) & (x < width) & (y > 0) & (y < height), weights)
    diameters, weights = found["diameter"][weights > 0], weights[weights > 0]
    order = np.argsort(diameters)
    below = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
    return [float(value) for value in np.interp(shares, below, diameters[order])]
