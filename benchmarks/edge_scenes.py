"""Generated pictures with exact truth, and the ways in which cameras spoil a photograph."""

import numpy as np
from PIL import Image
from scipy import ndimage, special


def camera(scene, rng, blur=1.0, noise=2.0):
    blurred = ndimage.gaussian_filter(np.asarray(scene, np.float32), (blur, blur, 0)[: np.ndim(scene)])
    return (
        np.clip(blurred + noise * rng.standard_normal(blurred.shape, np.float32), 0, 255)
        .round()
        .astype(np.uint8)
    )


def enlarged(rgb, factor):
    size = round(rgb.shape[1] * factor), round(rgb.shape[0] * factor)
    return np.asarray(Image.fromarray(rgb).resize(size, Image.Resampling.BICUBIC))


def belt(rng, shape, deviation):
    texture = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), 1.5)
    return texture * deviation / texture.std()


def step(rng, height, blur, noise=2.0):
    """A slanted step of `height` grey levels, and each pixel's distance from it."""
    down, across = np.mgrid[:160, :256]
    distance = across - 128.3 - 0.05 * (down - 80)
    return camera(128 + height / 2 * special.erf(distance / blur / 2**0.5), rng, 0, noise), distance


def plates(rng, ground=70, face=170, noise=2.0, texture=0.0, motion=1, hole=0.0):
    """Six turned plates under uneven light. Gives the picture, and a point in each plate and at its middle."""
    down, across = np.mgrid[:480, :640].astype(np.float32)
    cover, points = np.zeros((480, 640), np.float32), []
    for middle in (
        complex(x, y) + complex(*rng.uniform(-8, 8, 2)) for y in (120, 360) for x in (110, 320, 530)
    ):
        turn = np.exp(1j * rng.uniform(-0.5, 0.5))
        place = (across + 1j * down - middle) / turn
        distance = np.maximum(np.abs(place.real) - rng.uniform(40, 50), np.abs(place.imag) - 65)
        cover += np.clip(0.5 - (np.maximum(distance, hole / 2 - np.abs(place)) if hole else distance), 0, 1)
        points.append((middle + 42j * turn, middle))
    scene = (ground + belt(rng, cover.shape, texture)) * (1 - cover) + face * cover
    return camera(ndimage.uniform_filter1d(scene * (1 - 0.35 * across / 640), motion), rng, 1, noise), points


def closed(edges, points):
    """How many of the plates are cut off from the ground."""
    regions = ndimage.label(~edges)[0]
    ground = np.bincount(regions[regions > 0]).argmax()
    return sum(regions[round(inside.imag), round(inside.real)] != ground for inside, _ in points)


def holes_found(edges, points, diameter):
    """How many holes have edges along half of their rim."""
    rows, columns = np.nonzero(edges)
    distances = (np.abs(columns + 1j * rows - middle) for _, middle in points)
    return sum(np.sum(distance < diameter / 2 + 4) > 1.5 * diameter for distance in distances)
