import base64
import csv
import io
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.edge_scenes import camera, enlarged
from benchmarks.measure_scenes import discs, scatter
from streamcell import (
    AssembleStep,
    Batch,
    EdgeStep,
    Flow,
    InputError,
    KeyedState,
    MeasureStep,
    MemorySink,
    MemorySource,
    Operator,
    Step,
    VideoSink,
    load_pipeline,
)
from streamcell.monitoring.camera_panel import CameraPanel
from streamcell.monitoring.query import Query
from streamcell.pictures import picture
from streamcell.pictures.picture import Frame
from streamcell.stream.entries import dump_entry, dumped_in, load_entry
from streamcell.stream.quality import BAD_INPUT, GOOD, SUSPECT
from tests.connectors.video.clips import image_file, run

RNG = np.random.default_rng(0)
TOOLS = {
    "web": {"type": "edge", "from": [10, 60], "to": [100, 60]},
    "strip": {"type": "width", "from": [10, 60], "to": [100, 60]},
    "discs": {"type": "objects", "region": [110, 0, 130, 120]},
    "bore": {"type": "circle", "region": [110, 0, 130, 120]},
}
WANTED = {"web_position": 4.875, "strip_width": 10, "discs_count": 2, "bore_diameter": 9, "bore_x": 37.5}


def scene(blur=1.0):
    cover = discs([(150, 40, 36), (200, 85, 24)], (120, 240))
    cover[:, 30:70] = 1
    return camera(50 + 140 * cover, RNG, blur)


def records_of(frames):
    return [
        {"image": Frame(frame), "seconds": number / 5, "_id": f"t:{number}", "_time": None}
        for number, frame in enumerate(frames)
    ]


async def measured(records, before=(), sink=None, after=(), **options):
    step = Step(MeasureStep(**{"tools": TOOLS, "mm_per_pixel": 0.25} | options), sink or MemorySink())
    flow = await run(Flow("line", MemorySource(records), [*before, step, *after], dead_letters=MemorySink()))
    return getattr(step.sink, "records", None), flow


async def test_each_tool_adds_its_fields_at_any_resolution():
    first = scene()
    records, _ = await measured(records_of([first, enlarged(first, 2), enlarged(first, 0.75)]))
    for record in records:
        assert {name: record[name] for name in WANTED} == pytest.approx(WANTED, abs=0.06)
        assert (record["discs_quality"], record["discs_reason"], record["camera_state"]) == (
            "good",
            None,
            "good",
        )
    assert "image" not in records[0]


@pytest.mark.parametrize("has_edges", [False, True])
async def test_quality_follows_the_camera_and_nothing_found_is_null(has_edges):
    class Later(Operator):
        async def process(self, batch, state):
            batch.add("inherited", batch.inherited_quality(["web_position"])[0].tolist())
            return batch

    frames = (
        [scene() for _ in range(20)] + [camera(np.full((120, 240), 50), RNG)] + [scene(3) for _ in range(12)]
    )
    later = Step(Later(), MemorySink())
    await measured(records_of(frames), [Step(EdgeStep())] * has_edges, after=[later])
    fields = ("web_position", "web_quality", "web_reason", "inherited")
    good, empty, blurred = ([later.sink.records[number][name] for name in fields] for number in (19, 20, -1))
    assert good == [pytest.approx(4.875, abs=0.02), "good", None, GOOD]
    assert empty == [None, "bad_input", "no edge on the line", BAD_INPUT]
    assert blurred == [pytest.approx(4.875, abs=0.05), "suspect", "the camera is blurred", SUSPECT]


def yard(number, shift=0):
    view = discs(scatter(np.random.default_rng(1), (120, 240), 16, 0.25, 3), (120, 240))
    view[45:75, :110], view[45:75, 30:70] = 0, 1
    return camera(np.roll(50 + 140 * view, shift, 1), np.random.default_rng(number % 7))


async def through(steps, states, frames, first=0, period=2.0):
    """The last step's records."""
    batch = Batch.of(
        [record | {"seconds": period * (first + at)} for at, record in enumerate(records_of(frames))]
    )
    for step, state in zip(steps, states, strict=True):
        batch = await step.process(batch, state)
    return batch.records


@pytest.mark.parametrize(("has_edges", "period"), [(False, 600.0), (True, 5.0)])
async def test_a_knocked_camera_stays_suspect_until_it_is_back_or_aimed_again(has_edges, period):
    def steps_of(**options):
        return [EdgeStep(relearn="10s")] * has_edges + [MeasureStep(tools={"web": TOOLS["web"]}, **options)]

    steps, knocked = steps_of(), [yard(number, 9) for number in range(7)]
    states = [KeyedState(step) for step in steps]
    frames = (
        [yard(number) for number in range(10)] + knocked * 10 + [enlarged(frame, 1.5) for frame in knocked]
    )
    records = await through(steps, states, frames, 0, period)
    assert [record["web_quality"] for record in records] == ["good"] * 10 + ["suspect"] * (len(frames) - 10)
    assert (records[-1]["camera_state"], records[-1]["web_reason"]) == ("moved", "the camera is moved")
    entry, before = dump_entry(steps[-1], "", states[-1][""]), steps[-1].recorded_settings()

    back = await through(steps[-1:], states[-1:], [yard(number) for number in range(4)], len(frames))
    assert (back[-1]["web_quality"], back[-1]["web_position"]) == ("good", pytest.approx(19.5, abs=0.1))
    for options, quality in (({"mm_per_pixel": 2}, "suspect"), ({"aimed": "2027-01-05"}, "good")):
        state = KeyedState(step := steps_of(**options)[-1])
        state[""] = step.load_state("", step.edit_state("", dumped_in(step, entry), before))
        assert (await through([step], [state], knocked, len(frames)))[-1]["web_quality"] == quality


async def test_a_lens_that_is_dirty_for_hours_and_knocked_as_it_is_wiped():
    step = MeasureStep(tools={"web": TOOLS["web"]})
    frames = [yard(number) for number in range(10)] + [camera(yard(number), RNG, 3) for number in range(15)]
    records = await through([step], [KeyedState(step)], frames + [yard(n, 9) for n in range(15)], 0, 600.0)
    assert [record["camera_state"] for record in records] == ["good"] * 10 + ["blurred"] * 15 + ["moved"] * 15


async def test_readings_are_suspect_from_the_first_look_at_a_knock():
    records, _ = await measured(records_of([yard(number, 9 * (number >= 20)) for number in range(22)]))
    assert [(record["camera_state"], record["web_reason"]) for record in records[19:21]] == [
        ("good", None),
        ("good", "the camera may have moved"),
    ]
    assert not [name for name in records[-1] if name.startswith("_d")]


async def test_blur_is_told_though_the_scene_was_often_empty():
    step, rng = MeasureStep(tools={"web": TOOLS["web"]}), np.random.default_rng(0)
    for _ in range(10):
        frames = [
            scene(),
            scene(),
            camera(np.full((120, 240), 50), rng),
            camera(np.full((120, 240), 50), rng),
        ]
        records = await through([step], [KeyedState(step)], frames + [scene(n) for n in (1, 1, 1, 1, 1, 3)])
        assert records[-1]["web_reason"] == "the camera is blurred"


@pytest.mark.parametrize("fault", ["blocked", "blurred"])
async def test_a_reading_is_suspect_while_something_passes_the_lens(fault):
    step, frames = MeasureStep(tools={"web": TOOLS["web"]}), [yard(number) for number in range(24)]
    hand = np.where(np.arange(240) > 40, 20, frames[20])
    frames[20] = camera(hand, RNG, 0) if fault == "blocked" else camera(frames[20], RNG, 3)
    records = await through([step], [KeyedState(step)], frames, 0, 0.2)
    assert [record["web_quality"] for record in records] == ["good"] * 20 + ["suspect"] + ["good"] * 3
    assert (records[20]["camera_state"], records[20]["web_reason"]) == ("good", f"the camera may be {fault}")


@pytest.mark.parametrize(("options", "speed"), [({}, 5), ({"relearn": "1m"}, 0)])
async def test_a_belt_that_has_started_becomes_normal_and_so_does_any_view_with_relearn(options, speed):
    step = MeasureStep(tools={"web": TOOLS["web"]}, **options)
    frames = [yard(number, (9 + speed * (number - 10)) * (number >= 10)) for number in range(50)]
    records = await through([step], [KeyedState(step)], frames, 0, 10.0)
    found = [record["camera_state"] for record in records]
    assert (found[9], found[10], found[-1]) == ("good", "moved", "good")


async def test_an_image_is_decoded_once_for_both_steps(monkeypatch):
    decoded, decode = [], picture.decode
    monkeypatch.setattr(picture, "decode", lambda data: decoded.append(data) or decode(data))
    (record,), _ = await measured([{"image": image_file(scene())}], [Step(EdgeStep())])
    assert (len(decoded), record["discs_count"]) == (1, 2)


async def test_a_picture_that_a_tool_does_not_fit_is_a_dead_letter():
    records, flow = await measured(records_of([scene(), scene()[:, :105], scene()]))
    assert len(records) == 2
    assert "tool discs: the region [110, 0, 130, 120]" in flow.dead_letters.records[0]["reason"]


async def test_a_count_is_the_same_across_batches_and_restarts_and_outlives_an_edit():
    def counter(x):
        return MeasureStep(tools={"parts": {"type": "counter", "from": [x, 0], "to": [x, 59]}})

    frames = [
        40 + 150 * discs([(7 * n - 50 * part, 30, 20) for part in range(4)], (60, 160)) for n in range(32)
    ]
    step = counter(80)
    whole = (await step.process(Batch.of(records_of(frames)), KeyedState(step))).column("parts_count")
    state, parts = KeyedState(step), []
    for record in records_of(frames):
        parts += (await step.process(Batch.of([record]), state)).column("parts_count")
        state[""] = load_entry(step, entry := dump_entry(step, "", state[""]))
    assert parts == whole
    assert whole[-1] == 3
    moved = counter(20)
    state = KeyedState(moved)
    state[""] = moved.load_state("", moved.edit_state("", dumped_in(step, entry), step.recorded_settings()))
    assert (await moved.process(Batch.of(records_of(frames[-1:])), state)).column("parts_count") == [3]
    assert moved.with_settings(step.recorded_settings()).tools["parts"].start == (80, 0)


def has_colour(pixels, colour):
    return np.abs(np.asarray(pixels, int) - colour).max(axis=2) < 50


@pytest.mark.parametrize("has_edges", [False, True])
async def test_the_overlay_draws_the_tools_and_what_they_found(tmp_path, has_edges):
    sink = VideoSink(path=tmp_path / "aim.png", overlay=True)
    await measured(records_of([enlarged(scene(), 4)]), [Step(EdgeStep())] * has_edges, sink, size=(240, 120))
    drawn = Image.open(tmp_path / "aim.png")
    tools, found = has_colour(drawn, (56, 198, 255)), has_colour(drawn, (255, 210, 31))
    assert tools[282:286, 60:380].any(axis=0).mean() > 0.95  # the calipers' band
    assert found[230:280, 118:122].any(axis=1).all()  # the edge
    assert found[386:392, 795:808].any()  # the small disc's outline


async def test_the_live_page_gets_the_marked_picture_and_the_readings():
    step = MeasureStep(
        tools=TOOLS | {"gap": {"type": "edge", "from": [80, 110], "to": [170, 110]}}, mm_per_pixel=0.25
    )
    panel = CameraPanel(step)
    panel.take(await step.process(Batch.of(records_of([scene()])), KeyedState(step)))
    frame = panel.unit("", Query(), now=0)["frame"]
    facts = dict(frame["readings"])
    assert (frame["state"], facts["gap"], facts["web position"][:3]) == (
        "good",
        "no edge on the line",
        "4.8",
    )
    shown = Image.open(io.BytesIO(picture_bytes(frame["picture"])))
    assert has_colour(shown, (255, 210, 31)).sum() > 500


def picture_bytes(address):
    return base64.b64decode(address.partition(",")[2])


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ("tools = {}", "give at least one"),
        ('tools.web = { type = "ruler" }', "web.type should be one of edge, width"),
        ('tools.web = { type = "edge", from = [0, 0] }', "web.to is required"),
        (
            'tools.web = { type = "edge", from = [0, 0], to = [0, 50], bands = 9 }',
            "web.bands is not a setting; did you mean band",
        ),
        ('tools."a b" = { type = "circle" }', "letters, digits"),
    ],
)
def test_a_wrong_tool_in_a_configuration_is_named(tmp_path, tools, message):
    flow = 'name = "p"\n[flows.line]\nsource = { type = "video", url = "a.mp4" }\n[[flows.line.steps]]'
    (tmp_path / "p.toml").write_text(
        f'{flow}\ntype = "measure"\n{tools}\nsink = {{ type = "file", path = "a.csv" }}'
    )
    with pytest.raises(InputError, match=message):
        load_pipeline(tmp_path / "p.toml")


async def test_readings_join_process_tags_and_a_faulty_camera_holds_nothing():
    frames = [scene(1 if number < 8 else 3) for number in range(14)]
    frames[4] = camera(np.full((120, 240), 50), RNG)
    pictures = MemorySource([{"image": Frame(frame)} for frame in frames], times=range(0, 14_000, 1000))
    tags = MemorySource([{"speed": 7.0}] * 14, times=range(0, 14_000, 1000))
    rows = Step(AssembleStep(tags=["web_position", "speed"], every="1s", max_age="1m"), MemorySink())
    flow = Flow("line", [pictures, tags], [Step(MeasureStep(tools=TOOLS)), rows], dead_letters=MemorySink())
    await run(flow)
    assert not flow.dead_letters.records
    assert rows.sink.column("speed") == [7] * 14
    positions = rows.sink.column("web_position")
    assert [number for number, position in enumerate(positions) if position is None] == [4, *range(8, 14)]
    assert (
        rows.sink.records[-1]["web_position_reason"] == "web_position is in doubt, as the camera is blurred"
    )


@pytest.mark.slow
async def test_the_example_of_a_camera_in_a_soft_sensor(tmp_path):
    cell = runpy.run_path(str(Path(__file__).parents[3] / "examples/camera_sensor/cell.py"))
    cell["write"](tmp_path)
    await load_pipeline(tmp_path / "cell.toml").run()
    rows = list(csv.DictReader((tmp_path / "grade.csv").read_text("utf-8-sig").splitlines()))
    errors = [float(rows[number]["grade_now"]) - cell["grade"](10 * number) for number in range(540, 990)]
    assert np.sqrt(np.mean(np.square(errors))) < 0.2
    assert {rows[number]["grade_now_quality"] for number in cell["COVERED"]} == {"bad_input"}
