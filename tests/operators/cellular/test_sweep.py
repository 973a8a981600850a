"""The streaming kernel against whole-plane NumPy, with each layer written out as A1, B1, A2 and B2."""

import os
import subprocess
import sys

import numpy as np
import pytest

from streamcell.operators.cellular.exposure import Exposure
from streamcell.operators.cellular.frames import as_raster
from streamcell.operators.cellular.model import SOCeNN
from streamcell.operators.cellular.pyramid import FLOOR, Layer, Pyramid, layer_shapes

SHAPES = [
    (1, 8, 4, 0, 1),
    (2, 4, 8, 0, 0),
    (3, 8, 0, 4, 2),
    (4, 4, 4, 4, 1),
    (3, 4, 0, 0, 0),
    (2, 8, 4, 0, 1),
]


def strength(network, frame, halvings=0):
    return network.strength_at(as_raster(frame), Exposure(0, 255, halvings))


def random_pyramid(shapes=SHAPES):
    rng = np.random.default_rng(0)
    layers, previous, twins = [], 0, {}
    for level, planes, luma, chroma, steps in shapes:
        sizes = layer_shapes(planes, luma, chroma, previous, twins.get(level, 0))
        layers.append(
            Layer(level, steps, **{k: rng.normal(0, 0.2, s).astype("f4") for k, s in sizes.items()})
        )
        previous = twins[level] = planes
    return Pyramid(tuple(layers), rng.normal(0, 0.6, shapes[0][1] + previous + 1).astype("f4"))


def around(planes):
    """Height x width x (row, column, plane), flattened."""
    height, width, _ = planes.shape
    padded = np.pad(planes, ((1, 1), (1, 1), (0, 0)), mode="edge")
    return np.concatenate([padded[i : i + height, j : j + width] for i in range(3) for j in range(3)], axis=2)


def pool(planes):
    planes = np.pad(planes, [(0, len(planes) % 2), (0, planes.shape[1] % 2), (0, 0)], mode="edge")
    return (planes[::2, ::2] + planes[1::2, ::2] + planes[::2, 1::2] + planes[1::2, 1::2]) / 4


def spread(planes, shape):
    for axis, size in enumerate(shape[:2]):
        cells = np.arange(size)
        far = np.clip(cells // 2 + np.where(cells % 2, 1, -1), 0, planes.shape[axis] - 1)
        planes = 0.75 * planes.take(cells // 2, axis) + 0.25 * planes.take(far, axis)
    return planes


def quadratic(values, template):
    return np.einsum("hwk,kmc,hwm->hwc", values, template, values, optimize=True)


def sensed(planes, bank):
    filters = bank.reshape(9 * bank.shape[2], -1, 2) if bank.size else np.zeros((9 * bank.shape[2], 0, 2))
    b2 = np.einsum("kcp,mcp->kmc", filters, filters, dtype=float)
    return np.sqrt(quadratic(around(planes), b2) + FLOOR)


def reference_log_odds(pyramid, rgb, halvings=0):
    red, green, blue = np.moveaxis(rgb - 127.5, 2, 0)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    pictures = [np.dstack([luma, (blue - luma) / 1.772, (red - luma) / 1.402]) / 127.5]
    for _ in range(halvings):
        pictures = [pool(pictures[0])]
    for level in range(1, 8):
        pictures.append(picture := pool(pictures[-1]))
        held = picture[..., :1].clip(-1, 1)
        if pyramid.is_toned and level == 1:
            picture[..., :1] += 0.133 * held**3 - 0.3 * held**2
        if pyramid.is_toned and level == 2:
            picture[..., 1:] += picture[..., 1:].clip(-0.3, 0.3) * (0.2 * held**2 - 0.55 * held + 0.15)
    own = one_pass(pyramid, pictures)
    return own + pyramid.coarse_share * (spread(one_pass(pyramid, pictures[1:]), own.shape) - own)


def one_pass(pyramid, pictures):
    outputs, twins, level = [], {}, 0
    for layer in pyramid.layers:
        picture = pictures[layer.level]
        contrasts = np.dstack([sensed(picture[..., :1], layer.luma), sensed(picture[..., 1:], layer.chroma)])
        drive = layer.bias + contrasts @ layer.contrast
        if outputs:
            before = pool(outputs[-1]) if layer.level > level else spread(outputs[-1], picture.shape)
            drive += before @ layer.previous
        if layer.level in twins:
            drive += twins[layer.level] @ layer.skip
        loop = np.vstack([np.diag(tap) for tap in layer.loop.reshape(9, layer.planes)])
        own = np.eye(9 * layer.planes, layer.planes, -4 * layer.planes)
        a1 = loop @ layer.feedback[0]
        a2 = np.einsum("kf,mf,fc->kmc", loop, loop, layer.feedback[1])
        a2 = a2 + np.einsum("kf,mf,fc->kmc", loop, own, layer.feedback[2])
        x = drive
        for _ in range(layer.steps):
            y = around(np.clip(x, -1, 1))
            x = x + (-x + drive + y @ a1 + quadratic(y, a2))
        outputs.append(np.clip(x, -1, 1))
        twins[layer.level], level = outputs[-1], layer.level
    fine, coarse, bias = np.split(pyramid.readout, [pyramid.layers[0].planes, -1])
    return outputs[0] @ fine + spread(outputs[-1], outputs[0].shape) @ coarse + bias


@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 9), (7, 1), (2, 2), (3, 5), (33, 97), (96, 192), (131, 50), (17, 395)]
)
def test_strength_follows_the_equation(shape):
    pyramid = random_pyramid()
    rgb = np.random.default_rng(1).integers(0, 256, (*shape, 3), np.uint8)
    expected = 255 / (1 + np.exp(-spread(reference_log_odds(pyramid, rgb), shape)))
    np.testing.assert_allclose(strength(SOCeNN(pyramid), rgb), expected, atol=0.52)


@pytest.mark.parametrize("name", ["fast", "accurate"])
@pytest.mark.parametrize("halvings", [0, 1, 2])
def test_shipped_networks_follow_the_equation_at_each_working_scale(name, halvings, photo):
    network, rgb = SOCeNN.load(name), photo[:121, :201]
    field = reference_log_odds(network.network, rgb, halvings)
    for level in range(halvings, -1, -1):
        field = spread(field, [-(-side >> level) for side in rgb.shape])
    np.testing.assert_allclose(strength(network, rgb, halvings), 255 / (1 + np.exp(-field)), atol=0.55)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_bands_join_without_a_seam(threads):
    rgb = np.random.default_rng(2).integers(0, 256, (1531, 1201, 3), np.uint8)
    alone, shared = SOCeNN(random_pyramid(), threads=1), SOCeNN(random_pyramid(), threads=threads)
    assert np.array_equal(alone.strength(rgb), shared.strength(rgb))
    assert np.array_equal(alone.edges(rgb), shared.edges(rgb))


def test_the_deepest_pyramid_follows_the_equation():
    pyramid = random_pyramid([(level, 4, 4, 0, 1) for level in (1, 2, 1, 2, 3, 4, 5, 6, 5, 4, 3, 2)])
    rgb = np.random.default_rng(3).integers(0, 256, (701, 70, 3), np.uint8)
    expected = 255 / (1 + np.exp(-spread(reference_log_odds(pyramid, rgb), rgb.shape)))
    np.testing.assert_allclose(strength(SOCeNN(pyramid), rgb), expected, atol=0.52)


def test_narrow_vectors_give_the_same_strength(fast, photo, tmp_path):
    np.save(tmp_path / "in.npy", photo)
    script = (
        "import sys, numpy as np; from streamcell.operators.cellular import model, simd; assert simd.LANES == 4;"
        "np.save(sys.argv[2], model.SOCeNN.load().strength(np.load(sys.argv[1])))"
    )
    command = [sys.executable, "-c", script, tmp_path / "in.npy", tmp_path / "out.npy"]
    subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), fast.strength(photo).astype(int), atol=1)
