"""What a camera's history gives: steady edges, its state, and the same fields at any resolution."""

import doctest
import itertools

import av
import numpy as np
import pytest
from scipy import ndimage

from benchmarks.edge_scenes import camera, enlarged
from benchmarks.measure_scenes import discs, scatter
from streamcell import (
    Batch,
    EdgeStep,
    KeyedState,
    MemorySink,
    MemorySource,
    Operator,
    Step,
    VideoEdges,
    read_edges,
)
from streamcell.monitoring.metrics import read_flows
from streamcell.operators.cellular import video as module
from streamcell.pictures.picture import Frame, Still, as_jpeg
from streamcell.stream.entries import dump_entry, load_entry
from tests.connectors.video.clips import agreement, edge_flow, edge_records, image_file, results, run, scene

RATE = 5
RNG = np.random.default_rng(0)
NOISE = RNG.normal(0, 2, (7, 120, 160))


@pytest.fixture(scope="module")
def yard(photo):
    return photo[:240, :320].mean(axis=2).reshape(120, 2, 160, 2).mean(axis=(1, 3))


def shot(view, number):
    return np.clip(view + NOISE[number % len(NOISE)], 0, 255).astype(np.uint8)


def bubbles(number):
    return 200 - 100 * discs(scatter(np.random.default_rng(number), (120, 160), 20, 0.2, 2), (120, 160))


def states(network, frames, rate=RATE, **options):
    video, found = VideoEdges(network, **options), []
    for number, frame in enumerate(frames):
        video.edges(frame, number / rate)
        found.append(video.camera_state)
    return found


def spells(found):
    return [(state, len(list(run)) / RATE) for state, run in itertools.groupby(found)]


FAULTS = {
    "frozen": lambda view, number: shot(view, 0),
    "blocked": lambda view, number: shot(0 * view + 20, number),
    "blurred": lambda view, number: shot(ndimage.gaussian_filter(view, 2), number),
    "moved": lambda view, number: shot(np.roll(view, (3, 7), (0, 1)), number),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_told_within_three_seconds_and_ends_with_its_cause(fast, yard, fault):
    frames = [
        FAULTS[fault](yard, number) if 25 <= number < 55 else shot(yard, number) for number in range(65)
    ]
    (first, until), (state, lasted), (last, _) = spells(states(fast, frames))
    assert (first, state, last) == ("good", fault, "good")
    assert 6 < until <= 8
    assert 11 <= until + lasted <= 12


@pytest.mark.parametrize("fault", ["frozen", "blocked", "blurred"])
def test_faults_in_a_scene_that_never_stands_still_at_one_frame_a_second(fast, fault):
    frames = [shot(bubbles(n), n) for n in range(12)] + [
        FAULTS[fault](bubbles(11 if fault == "frozen" else n), n) for n in range(12, 16)
    ]
    found = states(fast, frames, rate=1)
    assert (set(found[:12]), set(found[14:])) == ({"good"}, {fault})


def test_a_capped_lens_whose_noise_is_lost_in_compression(fast):
    frames = [shot(bubbles(n) if n < 12 else np.full((120, 160), 15), n) for n in range(16)]
    decoded = [Still(as_jpeg(frame, 60)).pixels() for frame in frames]
    assert states(fast, decoded, rate=0.1) == ["good"] * 12 + ["blocked"] * 4


def test_part_of_the_lens_covered(fast, yard):
    covered = np.where(np.arange(160) < 100, 25, yard)
    assert (
        states(fast, [shot(covered if number > 25 else yard, number) for number in range(40)])[-1]
        == "blocked"
    )


HARMLESS = {
    "a still scene": lambda yard, n: shot(yard, n),
    "a picture that never had noise": lambda yard, n: shot(yard, 0),
    "dusk": lambda yard, n: shot(yard * 0.96**n, n),
    "a lamp that dims at once": lambda yard, n: shot(yard * (1 if n < 25 else 0.3), n),
    "a camera that always pans": lambda yard, n: shot(np.roll(yard, 5 * n, 1), n),
    "a busy scene": lambda yard, n: shot(bubbles(n), n),
    "a belt that runs empty": lambda yard, n: shot(bubbles(n) if n < 25 else 0 * yard + 200, n),
    "a level that jumps": lambda yard, n: shot(
        np.where(np.indices(yard.shape)[0] > 40 + 40 * (n > 25), 60, 190), n
    ),
    "a hand that passes": lambda yard, n: shot(0 * yard + 20 if 25 < n < 31 else yard, n),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_no_fault_is_told_of(fast, yard, name):
    assert set(states(fast, (HARMLESS[name](yard, number) for number in range(50)))) == {"good"}


@pytest.mark.parametrize(
    ("fault", "lasts"), [("moved", 2), ("blurred", 24), ("blocked", None), ("frozen", None)]
)
def test_a_lasting_new_view_becomes_normal_and_a_dead_one_does_not(fast, yard, fault, lasts):
    spoilt = [FAULTS[fault](yard, number) for number in range(7)]
    frames = [spoilt[number % 7] if number >= 20 else shot(yard, number) for number in range(170)]
    found = spells(states(fast, frames, relearn=2))
    assert [state for state, _ in found] == ["good", fault, "good"][: 3 if lasts else 2]
    assert not lasts or found[1][1] == pytest.approx(lasts, abs=0.5)


def test_a_video_flickers_less_than_half_as_much_as_its_frames(fast, yard):
    frames, video = [shot(yard, number) for number in range(12)], VideoEdges(fast)
    steady, single = [video.edges(frame) for frame in frames], [fast.edges(frame) for frame in frames]
    flicker = [sum(np.sum(a ^ b) for a, b in itertools.pairwise(maps[2:])) for maps in (steady, single)]
    assert flicker[0] < flicker[1] / 2
    assert agreement(steady[-1], single[-1]) > 0.85


def test_moving_things_leave_no_trail_and_a_cut_starts_anew(fast, yard):
    video = VideoEdges(fast)
    for number in range(0, 20, 4):
        # The block moves four pixels at a time, and its sides are straight in these rows.
        columns = np.flatnonzero(video.edges(scene(number))[15:22].any(axis=0))
        assert np.abs(columns[:, None] - [7.5 + number, 39.5 + number]).min(axis=1).max() < 1
    for frame in (shot(yard, 0), shot(255 - yard, 1)):
        assert np.array_equal(video.edges(frame), fast.edges(frame))


def test_the_gain_does_not_pump_with_a_blinking_lamp(yard):
    history, spans = module.History(), []
    for number in range(20):
        frame = shot(60 + yard / 2, number)
        frame[:12, :12] = 250 if number % 2 else 120
        raster = module.as_raster(frame)
        exposure, _ = history.exposure.follow(raster, module.survey(raster), "auto", 0.04)
        spans.append(exposure.white - exposure.black)
    assert np.abs(np.diff(np.log(spans[2:]))).max() < 0.03


def records_of(frames, **fields):
    return [
        {"image": Frame(frame), "seconds": number / RATE, "_id": f"t:{number}", "_time": None, **fields}
        for number, frame in enumerate(frames)
    ]


async def test_results_depend_on_neither_batches_nor_restarts_nor_other_cameras(yard):
    frames = [shot(yard if number < 20 else np.roll(yard, 9, 1), number) for number in range(32)]
    step = EdgeStep()
    whole = (await step.process(Batch.of(records_of(frames)), KeyedState(step))).records
    state, parts = KeyedState(step), []
    for record, other in zip(records_of(frames), records_of(frames[::-1]), strict=True):
        parts += (await step.process(Batch.of([other, record], ["b", "a"]), state)).records[1:]
        state["a"] = load_entry(step, dump_entry(step, "a", state["a"]))
    assert [(own["data"], own["camera_state"]) for own in parts] == [
        (own["data"], own["camera_state"]) for own in whole
    ]
    assert whole[-1]["camera_state"] == "moved"


async def test_a_fault_makes_records_suspect_and_shows_in_the_metric_and_the_log(yard, caplog):
    class Later(Operator):
        async def process(self, batch, state):
            batch.add("doubt", [batch.suspect.get(row) for row in range(len(batch))])
            batch.on_success(lambda: metrics.update(read_flows([flow])))
            return batch

    metrics, later = {}, Step(Later(), MemorySink())
    records = records_of([shot(yard * (number < 20), number) for number in range(32)])
    records[3]["damaged"] = True
    flow = edge_flow(MemorySource(records), after=[later])
    await run(flow)
    doubts = later.sink.column("doubt")
    assert (doubts[2], doubts[3], doubts[-1]) == (None, "the frame is damaged", "the camera is blocked")
    assert (metrics["camera_state", "gate", "blocked"], metrics["camera_state", "gate", "moved"]) == (1, 0)
    assert "camera gate is blocked" in caplog.text


@pytest.mark.parametrize("factor", [2, 0.5])
async def test_a_new_resolution_keeps_the_densities_and_the_region(factor):
    first = camera(scene(0, 384, 256), RNG)
    frames = [first] * 3 + [enlarged(first, factor)]
    before, *_, after = await edge_records(
        MemorySource(records_of(frames)), region=(16, 16, 320, 160), grid=(1, 2)
    )
    assert [after[f"region_{name}"] / factor for name in ("x", "y", "width", "height")] == [16, 16, 320, 160]
    assert read_edges(after).shape == (160 * factor, 320 * factor)
    for name in ("density", "density_0_0"):
        assert after[name] == pytest.approx(before[name], rel=0.05)
    (pinned,) = await edge_records(
        MemorySource(records_of(frames[-1:])), region=(16, 16, 320, 160), size=(384, 256)
    )
    assert pinned["density"] == pytest.approx(after["density"], rel=0.02)


def deep_png(rgb):
    encoder = av.CodecContext.create("png", "w")
    encoder.height, encoder.width, encoder.pix_fmt = *rgb.shape[:2], "rgb48be"
    return bytes(encoder.encode(av.VideoFrame.from_ndarray(rgb, "rgb48le"))[0])


@pytest.mark.parametrize(
    "picture",
    [
        lambda deep: Still(image_file(deep[..., 0])),
        lambda deep: Still(image_file(deep[..., 0].astype(np.float32), "TIFF")),
        lambda deep: Still(image_file(deep[..., 0].astype(np.int32), "TIFF")),
        lambda deep: Still(deep_png(deep)),
        lambda deep: Frame(av.VideoFrame.from_ndarray(deep[..., 0].copy(), "gray16le")),
        lambda deep: Frame(av.VideoFrame.from_ndarray(deep[..., 0].astype(np.float32), "grayf32le")),
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"region": (3, 1, 180, 120), "scale": 0.5, "contrast": [29_700, 29_950]}]
)
async def test_the_step_reads_deep_pictures_whole_and_shows_them(picture, options):
    grey = np.dstack([scene(0, 192, 128)[..., 0]] * 3)
    deep = picture(grey.astype(np.uint16) + 29_696)
    flow = await run(edge_flow(MemorySource([{"image": deep}]), **options))
    (wanted,) = await edge_records(MemorySource([{"image": Frame(grey)}]), **options | {"contrast": "auto"})
    assert agreement(read_edges(results(flow)[0]), read_edges(wanted)) > 0.95
    assert np.ptp(deep.rgb()) == 255


def test_the_worked_example():
    assert doctest.testmod(module).failed == 0
