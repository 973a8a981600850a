"""Objects that leave no ground in sight, as in froth: a watershed along the seams between them."""

import math
from typing import Any

import numpy as np

from streamcell.operators.cellular.frames import grey
from streamcell.operators.measure.outlines import OBJECT, SMALLEST, Objects
from streamcell.operators.measure.sampling import FAINTEST_STEPS, View
from streamcell.operators.measure.splitting import BORDER, cut_basins
from streamcell.pictures.regions import Region

_LARGE = 400_000  # pixels, from which a region is halved
_LEVELS = 1000
_LIT = 0.25
"""Of the region's shorter side, over which the light is taken to be even."""
_SEAM = 0.22  # of the deepest seams' depth
_INSIDE, _NECK = 0.2, 0.3
"""Of that depth: how far an object lies below the light's level at most, and what e times the clearance adds."""
_CLEAR = 2.2  # deviations of a pixel's noise


def find_packed(view: View, region: Region, sign: int, least: float | None) -> Objects:
    """`sign` is 1 if they are brighter than their seams, and otherwise -1. `least` is the faintest seam's depth."""
    import cv2

    left, top, width, height = region
    scale = 2 if width * height > _LARGE else 1
    picture = grey(view.raster, slice(top, top + height), slice(left, left + width))
    size = max(1, width // scale), max(1, height // scale)
    sharp = cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
    smooth: Any = cv2.GaussianBlur(sharp, (0, 0), 1.0)
    noise = 1.48 * float(np.median(np.abs(sharp[::3, ::3] - smooth[::3, ::3])))
    # Above the light's level lie highlights, of which one object may have several.
    relief = sign * (smooth - cv2.blur(smooth, (max(1, round(_LIT * min(size))),) * 2))
    floor, ceiling = np.percentile(relief[::2, ::2], (1, 60)).tolist()
    faintest = 0 if least else FAINTEST_STEPS * view.raster.step
    least = 0.7 * least if least else max(_SEAM * (ceiling - floor), _CLEAR * noise)
    if ceiling - floor <= max(least, faintest):
        return Objects.none()
    relief = np.clip((relief - ceiling) / (ceiling - floor), -1.5, 0)
    # A seam with a gap still parts two objects, by the neck that it leaves.
    clearance = cv2.distanceTransform((relief > -_INSIDE).view(np.uint8), cv2.DIST_L2, 5)
    relief += _NECK * np.log1p(clearance)
    depth, gain = np.pad((_LEVELS * (relief + 2)).astype(np.uint16), BORDER), _LEVELS / (ceiling - floor)
    mask, basins = (depth > 0).view(np.uint8), np.zeros(depth.size, np.int32)
    cut_basins(mask, np.flatnonzero(mask), depth.ravel(), basins, 1.0, gain * least)
    labels = basins.reshape(mask.shape)[BORDER:-BORDER, BORDER:-BORDER]
    areas = np.bincount(labels.ravel()) * scale**2 / math.prod(view.scales)
    contours = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(-BORDER, -BORDER))[0]
    # A basin's outline is its longest contour.
    outlines = {int(labels[own[0, 0, 1], own[0, 0, 0]]): own[:, 0] for own in sorted(contours, key=len)}
    outlines = {
        label: own for label, own in outlines.items() if areas[label] * math.prod(view.scales) > SMALLEST**2
    }
    if areas.max() > areas.sum() / 2:
        return Objects.none()
    found, cells = np.zeros(len(outlines), OBJECT), np.concatenate(list(outlines.values()))
    lengths = np.array([len(own) for own in outlines.values()])
    found["stop"] = np.cumsum(lengths)
    found["start"] = starts = found["stop"] - lengths
    points = ((cells + 0.5) * scale + (left, top)) / view.scales - 0.5
    lows, highs = np.minimum.reduceat(cells, starts), np.maximum.reduceat(cells, starts)
    found["is_cut"] = np.any((lows == 0) | (highs + 1 == size), axis=1)
    found["x"], found["y"] = (((lows + highs + 1) / 2 * scale + (left, top)) / view.scales - 0.5).T
    found["width"], found["height"] = ((highs - lows + 2) * scale / view.scales).T
    found["area"], found["unround"] = areas[list(outlines)], np.inf
    found["diameter"] = 2 * np.sqrt(found["area"] / np.pi)
    return Objects(found, points)
