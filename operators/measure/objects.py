"""Finds the objects in a region: what differs from the ground within a closed, sharp outline.

OpenCV traces the contours, in a mask at half size. It is imported on first use.
"""

import itertools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.simd import BLOCK
from streamcell.operators.cellular.survey import survey
from streamcell.operators.measure.ground import Ground, find_ground, mark_objects
from streamcell.operators.measure.outlines import OBJECT, is_round, measure_outlines
from streamcell.operators.measure.sampling import View
from streamcell.operators.measure.splitting import BORDER, cut_necks, shapes
from streamcell.pictures.regions import Region
from streamcell.stream.errors import InputError

SMALLEST = 5.0
"""The diameter, in the frame's pixels, below which nothing is an object."""
MOST_CONTOURS = 20_000
_SEEN_WHEN_CUT = 0.2
_FRAME = 0.8  # of the region
_FEWEST_CELLS = 4  # of a contour
_SURE = 5.0  # deviations of the ground, across an outline
_SHARP = 0.6  # of the least difference that counts, across an outline
_SEEN, _SEEN_WHEN_PARTED, _SEEN_WHEN_ROUND = 0.75, 0.55, 0.3  # shares of an outline that must show

_local = threading.local()


class Objects(NamedTuple):
    found: NDArray[np.void]
    """Of the type `OBJECT`."""
    points: NDArray[np.float64]

    def outline(self, index: int) -> NDArray[np.float64]:
        return self.points[self.found["start"][index] : self.found["stop"][index]]


class _Contours(NamedTuple):
    each: Sequence[Any]
    points: NDArray[np.int32]
    starts: NDArray[np.intp]

    @classmethod
    def of(cls, each: Sequence[Any]) -> "_Contours":
        points = np.concatenate(each).reshape(-1, 2) if each else np.empty((0, 2), np.int32)
        return cls(each, points, np.cumsum([0, *map(len, each)]))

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
    softness = survey(view.raster).softness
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
    whole = contours.where(is_outer & ~is_cluster)
    if is_for_circle:
        whole += [hole[::-1] for hole in contours.where(areas < -_FEWEST_CELLS)]
    parts: Sequence[Any] = ()
    cut_boxes = _cut_boxes(contours, is_cluster, mask.shape)
    if is_cluster.any():
        is_pocket = pockets & is_cluster[parents]
        whole += contours.where((parents >= 0) & is_pocket[parents])
        parts = _parted(contours.where(is_cluster | is_pocket), mask)
    contours = _Contours.of([*whole, *parts])
    if not contours.each:
        return Objects(np.empty(0, OBJECT), np.empty((0, 2)))
    is_parted = np.arange(len(contours.each)) >= len(whole)
    firsts = contours.points[contours.starts[:-1], None]
    is_beside_cut = is_parted & np.any(
        np.all((cut_boxes[0] <= firsts) & (firsts <= cut_boxes[1]), axis=2), axis=1
    )
    found, points = measure_outlines(
        view.raster.samples,
        view.gains,
        contours.points,
        contours.starts,
        is_parted,
        region,
        view.scales,
        pitch,
        1 if is_for_circle else 3,
    )
    # A cut object may fall to pieces, as a bubble does whose bright middle lies open to the border.
    found["is_cut"] |= is_beside_cut & ~is_round(found)
    is_real = _has_sharp_outline(found, is_parted, ground)
    return Objects(found[is_real & (found["diameter"] * np.sqrt(np.prod(view.scales)) >= SMALLEST)], points)


def _has_sharp_outline(
    found: NDArray[np.void], is_parted: NDArray[np.bool_], ground: Ground
) -> NDArray[np.bool_]:
    """A shadow has none, and neither has a patch of the belt or of light that the ground's fit missed."""
    least_rise = max(_SURE * ground.deviation, _SHARP * ground.floor, _SHARP * ground.contrast / 2)
    least_seen = np.where(is_parted, np.where(is_round(found), _SEEN_WHEN_ROUND, _SEEN_WHEN_PARTED), _SEEN)
    least_seen[found["is_cut"]] = _SEEN_WHEN_CUT
    return np.asarray((np.abs(found["rise"]) > least_rise) & (found["seen"] >= least_seen))


def _cut_boxes(contours: _Contours, is_wanted: NDArray[np.bool_], shape: tuple[int, ...]) -> tuple[Any, Any]:
    """The upper left and the lower right corners of the wanted contours that touch the border."""
    if not is_wanted.any():
        return contours.points[:0], contours.points[:0]
    lows, highs = (pick.reduceat(contours.points, contours.starts[:-1]) for pick in (np.minimum, np.maximum))
    is_cut = is_wanted & np.any((lows == 0) | (highs + 1 == shape[::-1]), axis=1)
    return lows[is_cut], highs[is_cut]


def _mask(view: View, region: Region, ground: Ground, sign: int) -> NDArray[np.uint8]:
    left, top, width, height = region
    mask = np.empty(((top + height + 1) // 2 - top // 2, (left + width + 1) // 2 - left // 2), np.uint8)
    transfer = np.full((4, 4), np.inf, np.float32)
    transfer[:3] = view.raster.colour
    line = np.zeros(3 * (view.raster.width // 2 + 2 * BLOCK), np.float32)
    mark_objects(view.raster.samples, transfer, region, ground, sign, line, mask)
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

    mask = np.zeros((graded.shape[0] + 2 * BORDER, graded.shape[1] + 2 * BORDER), np.uint8)
    cv2.fillPoly(mask, clusters, (1,), offset=(BORDER, BORDER))
    if len(getattr(_local, "depth", ())) < mask.size:
        _local.depth, _local.basin = np.zeros(mask.size, np.uint16), np.empty(mask.size, np.int32)
    cells = np.flatnonzero(mask.view(np.bool_))
    inside = mask[BORDER:-BORDER, BORDER:-BORDER]
    np.maximum(inside, inside * graded, out=inside)
    cut_necks(mask, cells, _local.depth, _local.basin)
    each, tree = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE, offset=(-BORDER, -BORDER))
    return [
        own
        for own, links in zip(each, tree[0].tolist(), strict=True)
        if links[3] < 0 and len(own) >= _FEWEST_CELLS
    ]


def percentiles(found: NDArray[np.void], width: float, height: float, shares: Sequence[float]) -> list[float]:
    """Of whole objects' diameters by number, in a region of that size.

    A large object is likelier to be cut by the border, so each counts by the inverse of its chance to lie whole within
    it (Miles, 1974; Lantuejoul, 1978).
    """
    found = found[np.argsort(found["diameter"])]
    weights = 1 / np.maximum(0.05, (1 - found["width"] / width) * (1 - found["height"] / height))
    below = (np.cumsum(weights) - weights / 2) / weights.sum()
    return [float(value) for value in np.interp(shares, below, found["diameter"])]
