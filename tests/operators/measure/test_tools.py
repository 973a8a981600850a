import doctest
import io
import pickle

import av
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, special

from benchmarks.edge_scenes import belt, camera, plates
from benchmarks.measure_scenes import LOOKS, conveyor, discs, froth, photograph, scatter, strip
from streamcell import CircleTool, CounterTool, EdgeTool, InputError, ObjectsTool, WidthTool
from streamcell.operators.measure import area_tools, line_tools
from streamcell.operators.measure.splitting import _chamfer
from tests.connectors.video.clips import image_file

ACROSS = {"start": (10, 60), "end": (310, 60)}
PLAIN = LOOKS["Bright on dark"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def bars(rng, *steps):
    """Grey 100, which changes by each step's height at its column."""
    across = np.arange(320.0) * np.ones((120, 1))
    return camera(100 + sum(height * np.clip(0.5 + across - place, 0, 1) for place, height in steps), rng)


@pytest.mark.parametrize("look", LOOKS)
def test_positions_and_widths_to_a_twentieth_of_a_pixel(rng, look):
    errors, line = [], {"start": (10, 100), "end": (310, 100)}
    for _ in range(12):
        cover, left, right = strip(rng, (200, 320))
        frame = photograph(cover, LOOKS[look], rng)
        width = WidthTool(**line).measure(frame)
        errors.append([EdgeTool(**line).measure(frame).position + 10 - left, width.width - (right - left)])
        assert width.position + 10 == pytest.approx((left + right) / 2, abs=0.15)
    assert max(map(rms, np.transpose(errors))) < 0.05


@pytest.mark.parametrize("aside", ["notch", "corner", "bow"])
def test_a_noisy_edge_is_followed_only_as_far_as_it_runs_on(rng, aside):
    down, across = np.indices((200, 320))
    away = np.abs(down - 100)
    shift = {"notch": 1.5 * (away > 14), "corner": 400 * (down > 118), "bow": away**2 / 4000}[aside]
    cover, tool = np.clip(0.5 + across - 110 - shift, 0, 1), EdgeTool(start=(10, 100), end=(310, 100))
    assert rms([tool.measure(photograph(cover, LOOKS["Faint"], rng)).position - 100 for _ in range(8)]) < 0.13


@pytest.mark.parametrize("degrees", [0, 30, 45, 90, 160, 270])
def test_a_line_in_any_direction_across_a_curved_edge(degrees):
    down, across = np.indices((200, 200))
    frame = (40 + 150 * special.ndtr(60.3 - np.hypot(across - 100, down - 100))).astype(np.float32)
    end = 100 + 90 * np.cos(np.radians(degrees)), 100 + 90 * np.sin(np.radians(degrees))
    assert EdgeTool(start=(100, 100), end=end).measure(frame, mm_per_pixel=0.5).position == pytest.approx(
        30.15, abs=0.025
    )


@pytest.mark.parametrize(
    ("tool", "options", "wanted"),
    [
        (EdgeTool, {}, 40.3),
        (EdgeTool, {"pick": "last"}, 240.5),
        (EdgeTool, {"pick": "strongest"}, 170),
        (EdgeTool, {"polarity": "falling"}, 100.8),
        (EdgeTool, {"polarity": "rising", "pick": "last"}, 170),
        (EdgeTool, {"min_contrast": 70}, 170),
        (WidthTool, {}, 200.2),
        (WidthTool, {"polarity": "falling"}, 69.2),
    ],
)
def test_the_choice_of_edge(rng, tool, options, wanted):
    frame = bars(rng, (50.3, 60), (110.8, -60), (180, 120), (250.5, -70))
    assert next(iter(tool(**ACROSS, **options).measure(frame).values())) == pytest.approx(wanted, abs=0.1)


def test_a_dull_outline_counts_although_the_part_glints(rng):
    frame = bars(rng, (80, 40), (150, 110), (160, -110), (240.5, -40))
    frame[:, 90:230] = camera(frame[:, 90:230] + belt(rng, (120, 140), 18), rng, 0, 0)
    assert WidthTool(**ACROSS).measure(frame).width == pytest.approx(160.5, abs=0.15)


@pytest.mark.parametrize("degrees", [20, 45, 56, 63])
def test_an_edge_that_crosses_the_line_at_a_slant(rng, degrees):
    down, across = np.indices((120, 320))
    away = (across - 150.4) * np.cos(np.radians(degrees)) - (down - 60) * np.sin(np.radians(degrees))
    for _ in range(8):
        frame = photograph(np.clip(0.5 + away, 0, 1), PLAIN, rng)
        assert EdgeTool(**ACROSS).measure(frame).position == pytest.approx(140.4, abs=0.15)


@pytest.mark.parametrize("diameter", [5, 9, 14])
def test_a_crumb_in_the_band_is_no_edge_unless_the_band_is_narrowed(rng, diameter):
    crumb, web = discs([(50, 60, diameter)], (120, 320)), np.arange(320) > 120
    alone, beside = (photograph(cover, PLAIN, rng) for cover in (crumb, crumb + web))
    assert EdgeTool(**ACROSS).measure(beside).position == pytest.approx(110.5, abs=0.1)
    assert "no edge crosses the whole band" in WidthTool(**ACROSS).measure(alone).reason
    assert WidthTool(**ACROSS, band=3).measure(alone).width == pytest.approx(diameter, abs=0.7)


@pytest.mark.parametrize("tool", [EdgeTool(**ACROSS), WidthTool(**ACROSS), ObjectsTool(), CircleTool()])
@pytest.mark.parametrize("radius", [35, 60])
def test_a_lamps_glare_on_an_empty_belt_is_not_measured(rng, tool, radius):
    down, across = np.indices((120, 320))
    frame = camera(80 + 150 * np.exp(-((across - 160) ** 2 + (down - 60) ** 2) / radius**2), rng)
    assert set(tool.measure(frame).values()) == {None}


def test_what_compression_makes_of_an_empty_belt_is_no_object(rng):
    part = discs([(100, 60, 40)], (120, 320))
    empty = image_file(photograph(0 * part, PLAIN, rng), "JPEG", quality=15)
    assert ObjectsTool().measure(np.asarray(Image.open(io.BytesIO(empty)))).count is None
    faint = camera(90 + 10 * part, rng, noise=0.5)
    assert ObjectsTool(min_contrast=10).measure(faint).d50 == pytest.approx(40, abs=0.3)


@pytest.mark.parametrize("aside", [0, 12])
def test_a_part_is_found_within_its_halo_or_shadow(rng, aside):
    part = discs([(160, 120, 80)], (240, 320))
    ground = 110 - 90 * ndimage.gaussian_filter(discs([(160 + aside, 120 + aside, 100)], (240, 320)), 12)
    frame = camera(ground + part * (220 - ground), rng)
    objects = ObjectsTool().measure(frame)
    assert (objects.count, objects.d50) == (1, pytest.approx(80, abs=0.3))
    assert CircleTool().measure(frame).diameter == pytest.approx(80, abs=0.3)


def test_a_small_soft_disc_is_round_and_keeps_its_size(rng):
    frames = [photograph(discs([(80, 80, 11)], (160, 160)), LOOKS["Soft"], rng) for _ in range(40)]
    assert rms([CircleTool().measure(frame).diameter - 11 for frame in frames]) < 0.5


def test_a_narrow_gap_and_a_line_along_the_border(rng):
    frame = bars(rng, (150.2, -80), (155.5, 80))
    for row in (0, 60, 119):
        assert WidthTool(start=(140, row), end=(166, row)).measure(frame).width == pytest.approx(
            5.3, abs=0.15
        )


def test_what_is_not_found_is_null_with_its_reason(rng):
    one_edge, square = (
        bars(rng, (100, 90)),
        camera(np.pad(np.full((50, 50), 200), 35, constant_values=50), rng),
    )
    cases = [
        (EdgeTool(**ACROSS, polarity="falling"), one_edge, "no falling edge on the line"),
        (WidthTool(**ACROSS), one_edge, "no second edge on the line"),
        (ObjectsTool(), one_edge, "every object is cut by the region's border"),
        (ObjectsTool(max_diameter=30), square, "no whole object has a diameter within the limits"),
        (ObjectsTool(polarity="dark"), square, "cut by the region's border|no object"),
        (CircleTool(), square, "no object is round"),
    ]
    empty = [np.full((120, 320), 90, np.uint8), np.zeros((120, 320), np.float32)]
    empty += [photograph(np.zeros((120, 320)), look, rng) for look in LOOKS.values() for _ in range(3)]
    for frame in empty:
        cases += [
            (EdgeTool(**ACROSS), frame, "no edge on the line"),
            (ObjectsTool(), frame, "no object in the region"),
        ]
    for tool, frame, reasons in cases:
        reading = tool.measure(frame)
        assert set(reading.values()) == {None}
        assert any(reason in reading.reason for reason in reasons.split("|"))


@pytest.mark.parametrize("look", LOOKS)
def test_diameters_and_centres(rng, look):
    errors = []
    for size in (14, 20, 45, 100):
        x, y = rng.uniform(70, 90, 2)
        circle = CircleTool().measure(photograph(discs([(x, y, size)], (160, 160)), LOOKS[look], rng))
        errors.append([circle.diameter - size, circle.x - x, circle.y - y])
    assert max(map(rms, np.transpose(errors))) < 0.3


def test_a_hole_in_a_part_and_the_parts_themselves(rng):
    frame, points = plates(rng, hole=24, texture=6)
    middle = points[4][1]
    for half in (25, 45, 90):
        region = round(middle.real) - half, round(middle.imag) - half, 2 * half, 2 * half
        hole = CircleTool(region=region).measure(frame)
        assert [hole.x, hole.y, hole.diameter] == pytest.approx([middle.real, middle.imag, 24], abs=0.25)
    parts = ObjectsTool(each=True).measure(frame)
    assert parts.count == len(parts.objects) == 6
    assert all(
        min(abs(own["x"] + 1j * own["y"] - middle) for _, middle in points) < 0.5 for own in parts.objects
    )


def test_sizes_cover_and_limits_in_millimetres(rng):
    circles = scatter(rng, (240, 320), 26, 0.25, 5, spread=0.25)
    frame, sizes = photograph(discs(circles, (240, 320)), PLAIN, rng), circles[:, 2] / 4
    reading = ObjectsTool(each=True).measure(frame, mm_per_pixel=0.25)
    assert [own["diameter"] for own in reading.objects] == pytest.approx(np.sort(sizes)[::-1], abs=0.05)
    assert reading.cover == pytest.approx(np.pi * np.sum(circles[:, 2] ** 2) / 4 / frame.size, rel=0.01)
    assert [reading.d10, reading.d50, reading.d90] == pytest.approx(
        np.percentile(sizes, (10, 50, 90)), rel=0.06
    )
    largest = reading.objects[0]
    radii = np.hypot(*(np.array(largest["outline"]) - (largest["x"], largest["y"])).T)
    assert radii == pytest.approx(largest["diameter"] / 2, abs=0.12)
    limited = ObjectsTool(min_diameter=5, max_diameter=8).measure(frame, mm_per_pixel=0.25)
    assert 0 < limited.count == np.sum((sizes > 5) & (sizes < 8)) < reading.count == len(sizes)


@pytest.mark.parametrize(
    "circles",
    [
        [(60, 60, 40), (92, 60, 40)],
        [(60, 60, 56), (95, 65, 18)],
        [(50, 50, 36), (85, 50, 36), (67.5, 80, 36)],
        [(50, 40, 40), (89, 40, 40), (50, 79, 40), (89, 79, 40)],
    ],
)
def test_discs_that_touch_or_overlap_keep_their_own_diameters(rng, circles):
    frame = photograph(discs(circles, (120, 140)), PLAIN, rng)
    found = ObjectsTool(each=True).measure(frame).objects
    assert [own["diameter"] for own in found] == pytest.approx([size for *_, size in circles], abs=0.4)
    assert ObjectsTool(split=False).measure(frame).count == 1


@pytest.mark.parametrize(
    "circles", [[(60, 60, 44), (87, 66, 18)], [(50, 50, 24), (72, 50, 24), (61, 69, 24)]]
)
def test_soft_discs_without_a_neck_or_ground_between_them(rng, circles):
    found = ObjectsTool(each=True).measure(photograph(discs(circles, (120, 140)), LOOKS["Soft"], rng)).objects
    assert [own["diameter"] for own in found] == pytest.approx([size for *_, size in circles], abs=1)


def test_parts_that_touch_and_are_not_round(rng):
    down, across = np.indices((120, 200))
    cover = sum(np.abs(down - 60) + np.abs(across - x) < 30 for x in (70, 124)) > 0
    found = ObjectsTool(each=True).measure(photograph(cover, PLAIN, rng)).objects
    assert [own["diameter"] for own in found] == pytest.approx([47.1, 47.1], abs=0.7)


def test_a_cut_circle_keeps_its_size_and_counts_if_its_centre_is_inside(rng):
    circles = [(60, 60, 20), (8, 30, 40), (120, 112, 50), (165, 40, 70)]
    reading = ObjectsTool().measure(photograph(discs(circles, (120, 160)), PLAIN, rng))
    assert (reading.count, reading.d10, reading.d50, reading.d90) == pytest.approx((1, 20, 40, 50), abs=0.3)


def test_froth_with_no_ground_in_sight(rng):
    frame, sizes = froth(rng, (120, 160), 20)
    reading = ObjectsTool(packed=True).measure(frame)
    assert (reading.count, reading.d50) == pytest.approx((len(sizes), np.median(sizes)), rel=0.06)
    assert ObjectsTool(packed=True, polarity="dark").measure(255 - frame).d50 == pytest.approx(
        reading.d50, rel=0.02
    )
    assert ObjectsTool().measure(frame).count is None
    assert ObjectsTool(packed=True).measure(camera(np.full((120, 160), 90), rng)).count is None


def test_bubbles_with_bright_middles_and_objects_of_both_kinds(rng):
    circles = np.array([(40, 40, 40), (79, 44, 40), (150, 70, 30), (0, 95, 40)])
    rings = discs(circles, (120, 260)) - discs(circles * (1, 1, 0.6), (120, 260))
    frame = camera(130 - 80 * rings + 90 * discs([(215, 50, 24)], (120, 260)), rng)
    sizes = {
        polarity: [
            round(own["diameter"]) for own in ObjectsTool(each=True, polarity=polarity).measure(frame).objects
        ]
        for polarity in ("any", "dark", "bright")
    }
    assert sizes == {"any": [40, 40, 30, 24], "dark": [40, 40, 30], "bright": [24]}


def test_min_contrast_finds_a_faint_object_among_strong_ones(rng):
    frame = camera(
        50 + 150 * discs([(40, 40, 50), (110, 60, 50)], (120, 240)) + 30 * discs([(190, 60, 30)], (120, 240)),
        rng,
    )
    assert [ObjectsTool(min_contrast=least).measure(frame).count for least in (None, 30)] == [2, 3]


def test_a_rim_around_the_picture_hides_nothing(rng):
    tray = np.pad(
        120 + 80 * discs([(40, 40, 30), (110, 60, 30), (139, 60, 30)], (120, 200)), 5, constant_values=10
    )
    assert ObjectsTool(polarity="any").measure(camera(tray, rng)).count == 3


def test_objects_may_cover_more_than_the_ground(rng):
    circles = [(x + y % 66 / 2, y, 28) for y in range(0, 200, 33) for x in range(0, 240, 31)]
    reading = ObjectsTool().measure(photograph(discs(circles, (200, 240)), LOOKS["Backlit"], rng))
    assert (reading.d50, reading.cover) == pytest.approx((28, 0.6), rel=0.04)


@pytest.mark.parametrize("is_round", [False, True])
def test_objects_cut_by_the_border_do_not_bias_the_sizes(rng, is_round):
    # As many small as large ones, but a large one lies whole in so narrow a region half as often.
    circles = np.array([(x, (x * 0.618034) % 1 * 100, (12, 56)[x // 70 % 2]) for x in range(70, 8000, 70)])
    frame = camera(50 + 150 * discs(circles, (100, 8100)), rng)
    found = ObjectsTool(each=True).measure(frame)
    assert {round(own["diameter"]) for own in found.objects} == {12, 56}
    every = area_tools.find_objects(area_tools.view_of(frame, 1), (0, 0, 8100, 100), 0, True).found
    every["is_circle"] &= is_round
    shares = np.linspace(0, 1, 101)
    weighed = np.array(area_tools.percentiles(every, (0, 0, 8100, 100), shares))
    assert (
        np.mean([own["diameter"] > 30 for own in found.objects]) < 0.36 < 0.45 < np.mean(weighed > 30) < 0.55
    )


@pytest.mark.parametrize("kind", ["rgb", "uint16", "float", "yuv420p"])
def test_every_kind_of_frame_gives_the_same_readings(rng, kind):
    grey = photograph(discs([(80.3, 60.6, 50)], (120, 160)), PLAIN, rng)
    frame = {
        "rgb": lambda: np.dstack([grey] * 3),
        "uint16": lambda: grey.astype(np.uint16) + 29_000,
        "float": lambda: grey / 1e4,
        "yuv420p": lambda: av.VideoFrame.from_ndarray(grey, "gray").reformat(format="yuv420p"),
    }[kind]()
    for tool in (CircleTool(), WidthTool(start=(10, 61), end=(150, 61))):
        assert tool.measure(frame) == pytest.approx(tool.measure(grey), abs=0.05)


def test_each_crossing_counts_once_on_a_belt_that_speeds_up_stops_and_shakes(rng):
    line = {"start": (160, 0), "end": (160, 159)}
    tools = [CounterTool(**line, towards=towards) for towards in (None, (300, 80), (0, 80))]
    truths = []
    for number, (circles, truth) in enumerate(conveyor(rng, 150)):
        if number % 10 != 7:  # a dropped frame
            frame = camera(60 + 120 * discs(circles, (160, 320)), rng, noise=0)
            counts = [tool.measure(frame, seconds=number / 25).count for tool in tools]
            truths.append(truth)
    assert counts == [truths[-1] - truths[0]] * 2 + [0]
    assert counts[0] > 30


def counted(speed, spacing, diameter, times):
    """Of six discs on a steady belt."""
    tool = CounterTool(start=(200, 0), end=(200, 59))
    for frame in range((6 * spacing + 300) // speed):
        circles = [(x, 30, diameter) for x in frame * speed - 20 - spacing * np.arange(6) if -20 < x < 340]
        picture = 50 + 150 * discs(np.reshape(circles, (-1, 3)), (60, 320))
        count = tool.measure(picture, seconds=times(frame)).count
    return count


@pytest.mark.parametrize(
    "times",
    [
        lambda n: n // 2 * 0.08 + n % 2 * 0.005,
        lambda n: n // 3 * 0.12 + n % 3 * 0.001,
        lambda n: n // 10,
        lambda n: 0.04 * n + 0.039 * (15 - n % 20) * (12 <= n % 20 < 15),
    ],
    ids=["in pairs", "in threes", "whole seconds", "a stall"],
)
def test_frames_that_are_stamped_as_they_arrive_count_alike(times):
    assert counted(20, 100, 30, times) == 6


def test_small_fast_objects_are_counted():
    assert counted(55, 300, 10, lambda n: n / 25) == 6


@pytest.mark.parametrize("polarity", ["any", "rising"])
def test_a_printed_strip_that_runs_off_the_line_has_no_width(rng, polarity):
    tool, edges = WidthTool(**ACROSS, polarity=polarity), [(100, 120), (150, -110), (160, 110), (260, -120)]
    assert tool.measure(bars(rng, *edges)).width == pytest.approx(160, abs=0.1)
    assert "only one end" in tool.measure(bars(rng, *edges[:-1])).reason


def test_an_object_that_goes_back_and_forth_or_past_the_end_of_the_line():
    tool, crossed = CounterTool(start=(80, 0), end=(80, 60)), []
    for x in (40, 50, 62, 74, 79, 81, 79, 86, 92, 84, 74, 82, 90):
        crossed.append(tool.measure(40 + 150 * discs([(x, 30, 20), (x, 90, 20)], (120, 160))).crossed)
    assert crossed == [0] * 7 + [1] + [0] * 5


def test_the_chamfer_distance_is_near_the_true_one(rng):
    mask = np.pad(belt(rng, (60, 80), 1) > -0.5, 2)
    depth = np.zeros(mask.size, np.uint16)
    _chamfer(5 * mask.ravel().astype(np.uint8), np.flatnonzero(mask), mask.shape[1], depth)
    assert depth.reshape(mask.shape) / 5 == pytest.approx(ndimage.distance_transform_edt(mask), rel=0.03)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda frame: EdgeTool(start=(0, 0), end=(3, 3)), "at least 8 pixels apart"),
        (lambda frame: EdgeTool(start=(0, np.nan), end=(30, 3)), "start"),
        (
            lambda frame: EdgeTool(start=(0, 5), end=(300, 5)).measure(frame),
            r"\[300, 5\] does not fit .* 60x40",
        ),
        (
            lambda frame: ObjectsTool(region=(50, 0, 20, 20)).measure(frame),
            "does not fit in a picture of 60x40",
        ),
        (lambda frame: ObjectsTool(region=(0, 0, 20, 3)).measure(frame), "at least 8 pixels"),
        (lambda frame: ObjectsTool(min_diameter=9, max_diameter=9), "must be below"),
        (lambda frame: CounterTool(start=(0, 0), end=(20, 0), towards=(30, 0)), "to one side"),
        (lambda frame: CounterTool(start=(30, 0), end=(30, 20), region=(0, 0, 20, 20)), "through `region`"),
        (lambda frame: CircleTool().measure(frame, mm_per_pixel=0), "mm_per_pixel"),
    ],
)
def test_mistakes_are_named(use, message):
    with pytest.raises(InputError, match=message):
        use(np.zeros((40, 60), np.uint8))


def test_random_pictures_and_places_give_finite_values_or_a_reason(rng):
    for _ in range(60):
        height, width = rng.integers(9, 90, 2).tolist()
        frame = (belt(rng, (height, width), 1) > rng.normal()) * rng.uniform(0, 255) + rng.normal(
            0, rng.integers(3), (height, width)
        )
        line = {"start": (0, rng.uniform(0, height)), "end": (width, rng.uniform(0, height))}
        for tool in (
            EdgeTool(**line),
            WidthTool(**line, band=3),
            CircleTool(),
            ObjectsTool(),
            ObjectsTool(packed=True),
            CounterTool(**line),
        ):
            reading = pickle.loads(pickle.dumps(tool.measure(frame)))
            assert (
                set(reading.values()) == {None}
                if reading.reason
                else np.isfinite(list(reading.values())).all()
            )


@pytest.mark.parametrize("module", [area_tools, line_tools])
def test_the_worked_examples(module):
    assert doctest.testmod(module).failed == 0
