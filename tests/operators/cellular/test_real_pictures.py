"""Edges in the pictures that cameras give: dark, hazy, soft, large, deep, and of plain parts."""

from pathlib import Path

import av
import numpy as np
import pytest
from scipy import ndimage

from benchmarks.edge_scenes import belt, camera, closed, enlarged, holes_found, plates, step
from streamcell.operators.cellular.exposure import expose
from streamcell.operators.cellular.frames import as_raster
from streamcell.operators.cellular.model import SHIPPED, SOCeNN
from streamcell.operators.cellular.survey import survey
from streamcell.stream.errors import InputError
from tests.connectors.video.clips import agreement

SHAPE = np.zeros((120, 160))
SHAPE[30:90, 40:110] = 1
SHAPE = ndimage.gaussian_filter(SHAPE, 1)
OUTLINE = (SHAPE > 0.5) ^ ndimage.binary_erosion(SHAPE > 0.5)


@pytest.fixture(scope="module", params=SHIPPED)
def network(request):
    return SOCeNN.load(request.param, threads=1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(("gain", "offset"), [(1 / 6, 0), (0.3, 150)])
def test_darkness_and_haze_change_little(network, photo, gain, offset):
    spoilt = (gain * photo + offset).round().astype(np.uint8)
    assert agreement(network.edges(spoilt), network.edges(photo)) > 0.85
    assert network.edges(spoilt, contrast="off").sum() < 0.6 * network.edges(photo).sum()


@pytest.mark.parametrize(("height", "blur"), [(25, 1), (30, 2), (40, 3), (70, 6)])
def test_faint_and_soft_steps_give_one_line(network, rng, height, blur):
    picture, distance = step(rng, height, blur)
    edges = network.edges(picture)[16:-16]
    assert (edges & (np.abs(distance[16:-16]) <= max(2, blur))).any(axis=1).all()
    assert edges.sum() < 1.1 * len(edges)


def test_noise_and_an_empty_belt_are_passed_over(network, rng):
    flat = [
        camera(np.full((240, 320, 3)[:size], grey), rng, 0, noise)
        for size, grey, noise in ((2, 128, 2), (2, 128, 8), (2, 8, 2), (3, 12, 4))
    ]
    belts = [camera(70 + belt(rng, (240, 320), texture), rng, 1, 4) for texture in (5, 14)]
    assert max(network.edges(picture).mean() for picture in flat + belts) < 0.001


@pytest.mark.parametrize(
    "scene",
    [
        {"hole": 6},
        {"ground": 90, "face": 125, "noise": 3, "texture": 3},
        {"texture": 14, "noise": 4},
        {"motion": 9},
    ],
)
def test_plain_parts_have_closed_outlines_and_small_holes_show(network, rng, scene):
    picture, points = plates(rng, **scene)
    edges = network.edges(picture)
    assert closed(edges, points) == 6
    assert holes_found(edges, points, 6) == 6 * ("hole" in scene)
    assert edges.sum() < 2800


def test_a_faint_line_of_one_pixel_is_found(network, rng):
    distance = np.abs(step(rng, 0, 1)[1])
    edges = network.edges(camera(200 - 40 * np.clip(1 - distance, 0, 1), rng, 0.7))
    assert (edges & (distance < 3)).any(axis=1).mean() > 0.95


def test_an_enlarged_picture_is_halved_and_keeps_its_size_and_thin_closed_lines(fast, rng):
    large = enlarged(camera(60 + 120 * SHAPE, rng, 0), 8)
    assert expose(as_raster(large), "auto").halvings == 2
    edges = fast.edges(large)
    assert edges.shape == large.shape
    regions = ndimage.label(~edges)[0]
    assert np.sum(regions == regions[480, 600]) == pytest.approx(480 * 560, rel=0.02)
    assert edges.sum() == pytest.approx(8 * 260, rel=0.05)
    assert (
        ndimage.distance_transform_edt(~OUTLINE)[::1][ndimage.maximum_filter(edges, 8)[4::8, 4::8]].max() < 3
    )


def test_edges_in_a_picture_without_noise_are_not_taken_for_noise():
    board = (100 + 40 * (np.indices((96, 128)) // 24).sum(axis=0) % 80).astype(np.uint8)
    for picture in (board, board[:40, :40]):
        exposure = expose(as_raster(picture), "auto")
        assert exposure.white - exposure.black < 60


def test_a_tiny_drawing_is_not_taken_for_noise():
    exposure = expose(as_raster(np.pad(np.zeros((4, 4), np.uint8), 2, constant_values=255)), "auto")
    assert exposure.white - exposure.black < 350


def test_a_sharp_large_picture_is_not_halved(rng):
    assert expose(as_raster(np.tile(plates(rng, hole=6)[0], (2, 3))), "auto").halvings == 0


@pytest.mark.parametrize("blur", [0.7, 1.5, 3])
def test_the_survey_measures_noise_and_blur(rng, blur):
    seen = survey(as_raster(step(rng, 150, blur, noise=3)[0]))
    assert (seen.noise(), seen.softness) == pytest.approx((3, blur), rel=0.25)
    assert (seen.low, seen.high) == pytest.approx((53, 203), abs=6)


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        ("u2", 60, 980),
        ("u2", 29_315, 30_815),
        (">u2", 7800, 8600),
        ("i2", -500, 300),
        ("i4", 0, 4000),
        ("f4", 20, 21),
        ("f8", 1e-6, 3e-6),
    ],
)
def test_deep_and_float_arrays_whatever_their_range(fast, rng, kind, low, high):
    picture = (low + (high - low) * (SHAPE + rng.normal(0, 0.01, SHAPE.shape))).astype(kind)
    for frame in (picture, np.dstack([picture] * 3)[:, :-1]):
        assert agreement(fast.edges(frame)[:, :159], OUTLINE[:, :159]) > 0.97
    assert agreement(fast.edges(picture, contrast=(low, high)), OUTLINE) > 0.97
    assert not fast.edges(picture, contrast=(2 * high - low, 3 * high - 2 * low)).any()


@pytest.mark.parametrize("pixel_format", ["gray16le", "gray16be", "rgb48le", "yuv444p16le", "p016le"])
def test_a_thermal_video_frame(fast, pixel_format):
    frame = av.VideoFrame.from_ndarray((29_315 + 200 * SHAPE).astype(np.uint16), "gray16le")
    assert agreement(fast.edges(frame.reformat(format=pixel_format)), OUTLINE) > 0.97


def test_dead_pixels_and_a_hot_spot_hide_nothing(fast, rng):
    picture = (20 + 5 * SHAPE + rng.normal(0, 0.05, SHAPE.shape)).astype(np.float32)
    picture[5, 5], picture[60, 70], picture[10, 100], picture[104:110, 140:146] = np.nan, np.inf, -3.4e38, 900
    assert agreement(fast.edges(picture)[:96], OUTLINE[:96]) > 0.97


@pytest.mark.parametrize("contrast", ["on", (5, 5), (9, 2), (0, np.nan), (0, "9"), (1, 2, 3), None])
def test_a_wrong_contrast_is_refused(fast, photo, contrast):
    with pytest.raises(InputError, match="contrast must be"):
        fast.edges(photo, contrast=contrast)


def test_a_network_of_the_first_format_still_finds_outlines(rng):
    for path in (paths := list(Path(__file__).parents[2].glob("stored/format-1/**/*.socenn"))):
        assert agreement(SOCeNN.load(path).edges(camera(10 + 30 * SHAPE.round(), rng, 0, 0)), OUTLINE) > 0.9
    assert paths
