"""Generated scenes for the measuring tools, with exact truth, noise, blur, uneven light and belt texture."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import cKDTree

from benchmarks.edge_scenes import belt, camera


class Look(NamedTuple):
    ground: float
    face: float
    noise: float
    texture: float
    blur: float = 1.0


LOOKS = {
    "Bright on dark": Look(50, 190, 3, 3),
    "Backlit": Look(230, 25, 2, 0),
    "Faint": Look(90, 125, 3, 3),
    "Rough belt": Look(70, 170, 4, 14),
    "Soft": Look(60, 180, 3, 3, 2.5),
}


def photograph(cover, look, rng):
    """The light falls off by a third to one side, and further in the corners."""
    down, across = np.ogrid[-1 : 1 : cover.shape[0] * 1j, -1 : 1 : cover.shape[1] * 1j]
    angle = rng.uniform(0, 2 * np.pi)
    light = 0.88 + 0.12 * (across * np.cos(angle) + down * np.sin(angle)) - 0.06 * (across**2 + down**2)
    ground = look.ground + (belt(rng, cover.shape, look.texture) if look.texture else 0)
    return camera((ground + cover * (look.face - ground)) * light, rng, look.blur, look.noise)


def strip(rng, shape=(120, 320)):
    """Its cover, and where its two slightly slanted sides cross the middle row."""
    down, across = np.indices(shape, np.float32)
    left, right, slope = rng.uniform(60, 120), rng.uniform(180, 260), rng.uniform(-0.15, 0.15)
    places = across - slope * (down - shape[0] // 2)
    return np.clip(0.5 + np.minimum(places - left, right - places) / np.hypot(1, slope), 0, 1), left, right


def discs(circles, shape):
    """The cover of circles given as x, y and diameter."""
    cover = np.zeros(shape, np.float32)
    for x, y, diameter in circles:
        rows, columns = (
            slice(max(0, int(at - diameter / 2 - 2)), max(0, int(at + diameter / 2 + 3))) for at in (y, x)
        )
        part = cover[rows, columns]
        down, across = np.indices(part.shape) + np.array([rows.start, columns.start])[:, None, None]
        np.maximum(part, np.clip(diameter / 2 + 0.5 - np.hypot(across - x, down - y), 0, 1), out=part)
    return cover


def scatter(rng, shape, diameter, share, gap, spread=0.15, is_cut=False):
    """Circles that cover about `share` of the picture, at least `gap` pixels apart. Below 0 they may overlap."""
    circles, area = np.empty((0, 3)), 0.0
    margin = 2 * diameter * is_cut
    while area < share * (shape[0] + 2 * margin) * (shape[1] + 2 * margin):
        size = diameter * rng.lognormal(0, spread)
        inset = -margin if is_cut else size / 2 + 5
        for x, y in rng.uniform(inset, (shape[1] - inset, shape[0] - inset), (200, 2)):
            if np.all(np.hypot(circles[:, 0] - x, circles[:, 1] - y) > (circles[:, 2] + size) / 2 + gap):
                circles = np.vstack([circles, (x, y, size)])
                break
        area += np.pi * size**2 / 4
    return circles


def conveyor(rng, frames, shape=(160, 320), line=160):
    """Each frame's circles on a belt that changes speed and stops, and how many of them have crossed the line."""
    speeds = np.clip(9 + 10 * np.sin(np.arange(frames) / 23), 0, None) + rng.normal(0, 0.5, frames)
    travel = np.cumsum(speeds)
    parts = scatter(rng, (shape[0], int(travel[-1]) + 100), 26, 0.13, -1)
    for distance in travel:
        moved = parts + np.array([distance - travel[-1], 0, 0])
        yield moved[np.abs(moved[:, 0] - shape[1] / 2) < shape[1] / 2 + 30], int(np.sum(moved[:, 0] > line))


def froth(rng, shape, diameter, spread=0.25, glare=80):
    """Bubbles that fill the view, with dark seams and a highlight each. Also gives the sizes of the whole ones."""
    circles = scatter(rng, shape, diameter, 0.75, -0.25 * diameter, spread, is_cut=True)
    down, across = np.indices(shape, np.float32)
    # A power diagram: each pixel belongs to the bubble with the shortest tangent.
    lifted = np.c_[circles[:, :2], np.sqrt(circles[:, 2].max() ** 2 - circles[:, 2] ** 2) / 2]
    cells = cKDTree(lifted).query(np.c_[across.ravel(), down.ravel(), 0 * down.ravel()])[1].reshape(shape)
    x, y, size = np.moveaxis(circles[cells], 2, 0)
    is_inside = ndimage.maximum_filter(cells, 2) == ndimage.minimum_filter(cells, 2)
    dome = 1 - np.exp(-ndimage.distance_transform_edt(is_inside) / (0.1 * size))
    highlight = np.exp(
        -(((across - x + 0.1 * size) ** 2 + (down - y + 0.1 * size) ** 2) / (0.09 * size) ** 2)
    )
    grey = 45 + dome * rng.uniform(70, 110, len(circles))[cells] + glare * highlight
    areas = np.bincount(cells.ravel())
    areas[np.r_[cells[0], cells[-1], cells[:, 0], cells[:, -1]]] = 0
    return camera(grey * (1 - 0.35 * across / shape[1]), rng, 1, 3), 2 * np.sqrt(areas[areas > 20] / np.pi)
