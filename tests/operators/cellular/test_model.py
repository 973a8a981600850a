import copy
import doctest
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from scipy import ndimage

from streamcell.operators.cellular import bands
from streamcell.operators.cellular import model as module
from streamcell.operators.cellular.model import SHIPPED, SOCeNN
from streamcell.operators.cellular.sweep import sweep
from streamcell.stream import stored
from streamcell.stream.errors import InputError
from tests.operators.cellular.pictures import half_size


def agreement(edges, other, reach=1.5):
    """The F-score of two edge maps, where pixels within `reach` of each other agree."""
    shares = [
        np.mean(ndimage.distance_transform_edt(~a)[b] <= reach) for a, b in ((edges, other), (other, edges))
    ]
    return 2 * shares[0] * shares[1] / sum(shares)


def video_frame(rgb, pixel_format, full_range=False):
    frame = av.VideoFrame.from_ndarray(rgb, format="rgb24")
    converter = av.video.reformatter.VideoReformatter()
    return converter.reformat(frame, format=pixel_format, dst_color_range="JPEG" if full_range else "MPEG")


@pytest.mark.parametrize(("name", "least"), [("fast", 0.68), ("accurate", 0.75)])
def test_shipped_networks_find_unseen_outlines_and_need_their_feedback(name, least, examples):
    network = SOCeNN.load(name)
    truth = np.hstack([outlines > 0.15 for _, outlines in examples])

    def score(net):
        found = [
            np.hstack([net.edges(rgb, level) for rgb, _ in examples])
            for level in (0.01, 0.06, 0.12, 0.25, 0.4)
        ]
        return max((agreement(edges, truth, 2) for edges in found if edges.any()), default=0)

    assert (whole := score(network)) > least
    assert score(SOCeNN(network.network.without_second_order_feedback())) < whole - 0.1
    assert score(SOCeNN(network.network.without_feedback())) < whole - 0.1
    assert (network.training["method"], network.training["data"]) == ("gradient", "generated")


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize("greys", [(0, 255), (200, 120)])
def test_a_clean_shape_gets_one_outline_in_the_right_place(name, greys):
    distance = np.hypot(*np.indices((150, 150)) - 74.3) - 45
    edges = SOCeNN.load(name).edges(np.where(distance < 0, *greys).astype(np.uint8))
    assert np.abs(distance[edges]).max() < 1.2
    assert np.abs(distance[edges]).mean() < 0.4
    assert ndimage.distance_transform_edt(~edges)[np.abs(distance) < 0.5].max() < 1.5


@pytest.mark.parametrize("name", SHIPPED)
def test_edges_are_thin_and_agree_with_strength(name, photo):
    network = SOCeNN.load(name)
    strength, loose, strict = network.strength(photo), network.edges(photo, 0.05), network.edges(photo, 0.4)
    assert (strength.dtype, loose.dtype, strength.shape) == (np.uint8, bool, photo.shape[:2])
    assert not (loose[1:, 1:] & loose[:-1, 1:] & loose[1:, :-1] & loose[:-1, :-1]).any()
    assert 0 < strict.sum() < loose.sum()
    assert ndimage.distance_transform_edt(~loose)[strict].mean() < 0.2
    # A line may cross a weak stretch, but as a whole it is above the threshold.
    lines, count = ndimage.label(strict, np.ones((3, 3)))
    assert ndimage.maximum(strength, lines, range(1, count + 1)).min() > 102
    assert np.mean(strength[strict] > 102) > 0.8 > 0.2 > np.mean(strength[loose & ~strict] > 102)


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (37, 1), (2, 3), (61, 99), (480, 640)])
def test_a_flat_frame_has_no_edges(name, shape):
    network = SOCeNN.load(name)
    for colour in ((0, 0, 0), (255, 255, 255), (200, 30, 90)):
        rgb = np.full((*shape, 3), colour, np.uint8)
        for frame in (rgb, rgb[..., 0], video_frame(rgb, "yuv420p"), video_frame(rgb, "yuv444p10le")):
            assert not network.edges(frame, 0.001).any()
            assert network.strength(frame).max() < 255 * network.threshold / 2


@pytest.mark.parametrize("size", [(256, 384), (255, 381)])
@pytest.mark.parametrize(
    "pixel_format",
    [
        "yuv420p",
        "yuvj420p",
        "yuv422p",
        "yuvj422p",
        "yuv444p",
        "yuva420p",
        "nv12",
        "yuyv422",
        "yuv420p10le",
        "p010le",
        "yuv444p12be",
        "rgb24",
        "bgr24",
        "rgba",
        "bgr0",
        "gbrp",
        "rgb48le",
    ],
)
def test_every_pixel_format_gives_nearly_the_same_edges(fast, photo, pixel_format, size):
    rgb = photo[: size[0], : size[1]].copy()
    expected = fast.strength(rgb).astype(float)
    for full_range in (True,) if "j" in pixel_format else (False, True):
        frame = video_frame(rgb, pixel_format, full_range)
        assert agreement(fast.edges(frame), fast.edges(rgb)) > 0.93
        assert fast.strength(frame).mean() == pytest.approx(expected.mean(), rel=0.05)


@pytest.mark.parametrize("pixel_format", ["yuyv422", "uyvy422", "nv16", "nv24", "nv42", "nv21", "yuv410p"])
def test_a_converted_frame_of_odd_size_keeps_its_colour_to_the_last_row_and_column(pixel_format):
    # The colours alternate, so that memory which the converter left unwritten cannot pass for the right one.
    for colour in ((200, 30, 90), (20, 180, 220)) * 3:
        frame = video_frame(np.full((34, 50, 3), colour, np.uint8), pixel_format)
        odd = av.VideoFrame(49, 33, pixel_format)
        for plane, whole in zip(odd.planes, frame.planes, strict=True):
            plane.update((bytes(whole)[:4] * plane.buffer_size)[: plane.buffer_size])
        assert np.ptp(half_size(odd), axis=(0, 1)).max() < 0.02


def test_grey_and_palette_frames(fast, photo):
    grey = photo[..., 1].copy()
    palette = np.stack([np.full(256, 255), *[np.arange(256)[::-1]] * 3], axis=1).astype(np.uint8)
    for frame in (
        av.VideoFrame.from_ndarray(grey, format="gray"),
        av.VideoFrame.from_ndarray(grey.astype(np.uint16) * 257, format="gray16le"),
        av.VideoFrame.from_ndarray((255 - grey, palette), format="pal8"),
        np.dstack([grey] * 3),
        grey[..., None],
    ):
        assert agreement(fast.edges(frame), fast.edges(grey), 0) > 0.97


@pytest.mark.parametrize("pixel_format", ["yuv420p", "rgb24", "gray"])
def test_a_frame_stored_bottom_up(fast, photo, pixel_format):
    frame, graph = video_frame(photo, pixel_format, full_range=True), av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=pixel_format, time_base=1)
    graph.link_nodes(source, graph.add("vflip"), graph.add("buffersink")).configure()
    graph.push(frame)
    flipped = graph.pull()
    assert flipped.planes[0].line_size < 0
    upright = video_frame(photo[::-1].copy(), pixel_format, full_range=True)
    assert agreement(fast.edges(flipped), fast.edges(upright)) > 0.9


def test_any_strides_give_the_same_edges_with_no_new_compile(fast, photo):
    fast.warm_up()
    compiled, writable = len(sweep.signatures), photo.copy()
    frozen = np.frombuffer(photo.tobytes(), np.uint8).reshape(photo.shape)
    for view in (
        frozen,
        writable[::-1, 3::2],
        photo[..., ::-1],
        np.asfortranarray(photo),
        photo[..., 0].T,
        writable,
    ):
        assert np.array_equal(fast.edges(view), fast.edges(view.copy(order="C")))
    fast.strength(video_frame(photo, "yuv420p"))
    assert len(sweep.signatures) == compiled == 1
    assert writable.flags.writeable


def test_threads_share_networks_and_frames(photo):
    large = np.tile(photo, (3, 3, 1))
    frames = [large, photo, video_frame(large, "nv12", full_range=True), video_frame(photo, "yuv420p")]
    jobs = [(network, frame) for network in (SOCeNN.load(name, 3) for name in SHIPPED) for frame in frames]
    expected = [network.edges(frame) for network, frame in jobs]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda job: job[0].edges(job[1]), jobs * 6))
    assert all(map(np.array_equal, results, expected * 6))


@pytest.mark.parametrize("name", SHIPPED)
def test_8k_needs_about_a_byte_a_pixel_beyond_its_result(name, monkeypatch):
    # Large scratch space is mapped, which tracemalloc would not see.
    monkeypatch.setattr(bands, "aligned_zeros", np.zeros)
    network, frame = SOCeNN.load(name, threads=1), np.zeros((4320, 7680), np.uint8)
    frame[:, 7000:] = 200
    network.warm_up()
    tracemalloc.start()
    with ThreadPoolExecutor(1) as fresh_thread:
        edges = fresh_thread.submit(network.edges, frame).result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - edges.nbytes < 1.1 * frame.size  # five eighths of a byte for the log-odds and the bits
    assert edges.sum() == edges[:, 6998:7002].sum() == 4320


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (np.zeros((4, 4), bool), "whole numbers or floats, not bool"),
        (np.full((4, 4), np.nan), "no finite values"),
        (np.zeros((4, 4, 4), np.uint8), "height x width x 3"),
        (np.zeros(4, np.uint8), "height x width"),
        (np.zeros((0, 4), np.uint8), "no pixels"),
        (np.broadcast_to(np.uint8(0), (100_000, 100_000)), "too large.*8K"),
        (np.broadcast_to(np.uint8(0), (8000, 8000, 3)), "too large.*8K"),
        (av.VideoFrame(9000, 2, "nv12"), "too large.*8K"),
        ([[0, 1]], "not list"),
    ],
)
def test_bad_frames_are_refused(fast, frame, message):
    with pytest.raises(InputError, match=message):
        fast.edges(frame)


def test_bad_settings_are_refused(fast, photo):
    for threshold in (0, 1.0, 40, float("nan"), "0.5"):
        with pytest.raises(InputError, match="threshold"):
            fast.edges(photo, threshold)
    with pytest.raises(InputError, match="threads"):
        SOCeNN.load(threads=0)
    with pytest.raises(InputError, match=r'fastest.*give "fast", "accurate"'):
        SOCeNN.load("fastest")


def test_saving_and_copying_change_nothing(fast, photo, tmp_path):
    fast.save(tmp_path / "net")
    for twin in (SOCeNN.load(tmp_path / "net"), copy.deepcopy(fast)):
        assert np.array_equal(twin.edges(photo), fast.edges(photo))
        assert twin.training == fast.training


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state["pyramid"]["layers"][1].update(level=4),
        lambda state: state["pyramid"]["layers"][2].update(steps=10**9),
        lambda state: state["pyramid"]["layers"][2].update(loop=np.zeros((3, 3, 2, 2), "f4")),
        lambda state: state["pyramid"]["layers"][0]["bias"].fill(np.nan),
        lambda state: state["pyramid"]["layers"].pop(),
        lambda state: state["pyramid"].update(readout="weights"),
        lambda state: state.update(threshold=7.0),
        lambda state: state.pop("pyramid"),
    ],
)
def test_a_file_whose_parts_do_not_fit_is_refused_by_name(fast, spoil, tmp_path):
    fast.save(path := tmp_path / "spoilt")
    state = stored.load(path, "SOCeNN model", 2)
    spoil(state)
    stored.save(path, "SOCeNN model", 2, state)
    with pytest.raises(InputError, match="spoilt is not a usable SOCeNN model"):
        SOCeNN.load(path)


def test_a_cut_or_newer_file_is_refused_by_name(fast, tmp_path):
    fast.save(path := tmp_path / "net")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="net is cut short"):
        SOCeNN.load(path)
    stored.save(path, "SOCeNN model", 3, {})
    with pytest.raises(InputError, match="upgrade"):
        SOCeNN.load(path)


def test_importing_loads_no_heavy_library():
    script = (
        "import sys, numba; before = set(sys.modules); import streamcell.operators.cellular.model;"
        "assert not {name.split('.')[0] for name in set(sys.modules) - before} & {'jax', 'scipy', 'cv2', 'av', 'PIL'}"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_worked_example():
    assert doctest.testmod(module).failed == 0
