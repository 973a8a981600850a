import asyncio
import sys
import time
import wave

import av
import numpy as np
import pytest
from PIL import Image

from streamcell.connectors.memory import MemorySink
from streamcell.connectors.video import playback
from streamcell.connectors.video.decoding import Decoder
from streamcell.connectors.video.reading import VideoFile, frames_as_jpeg, open_recording
from streamcell.connectors.video.source import VideoSource
from streamcell.operators.cellular.model import SOCeNN
from streamcell.pictures.edge_maps import read_edges
from streamcell.pictures.picture import Still
from streamcell.pipeline import Pipeline
from streamcell.stream.errors import InputError, StreamcellError
from tests.connectors.video.cameras import Relay, serving
from tests.connectors.video.clips import (
    agreement,
    damage,
    edge_flow,
    edge_records,
    image_file,
    results,
    run,
    scene,
    write_clip,
)


def edges_of(picture):
    return SOCeNN.load().edges(np.ascontiguousarray(picture))


def column(records, name):
    return [record[name] for record in records]


async def run_until(flow, count, **options):
    stop = asyncio.Event()
    flow.meter.watchers.append(lambda _, batch: len(results(flow)) + len(batch) >= count and stop.set())
    await Pipeline(name="p", flows=[flow], **options).run(stop)
    flow.meter.watchers.clear()


async def test_a_file_gives_one_edge_record_a_frame(tmp_path):
    records = await edge_records(write_clip(tmp_path / "yard: 100%d.mp4", 25, rate=10))
    assert column(records, "frame") == list(range(25))
    assert column(records, "seconds") == pytest.approx(np.arange(25) / 10)
    wanted = {"_id": "yard: 100%d.mp4:7", "_time": None, "source": "gate", "width": 96, "height": 64}
    assert records[7].items() >= (wanted | {"encoding": "png", "damaged": False}).items()
    assert "image" not in records[7]
    assert agreement(read_edges(records[7]), edges_of(scene(7))) > 0.85
    assert agreement(read_edges(records[7]), edges_of(scene(14))) < 0.8


async def test_a_start_time_dates_the_frames(tmp_path):
    source = VideoSource(
        url=write_clip(tmp_path / "a.mp4", 3, rate=10), start_time="2024-01-01T01:00:00+01:00"
    )
    assert column(await edge_records(source), "_time") == [1704067200000, 1704067200100, 1704067200200]


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("full.mp4", (96, 64), {"full_range": True}),
        ("ten-bit.mp4", (96, 64), {"pix_fmt": "yuv420p10le"}),
        ("422.mkv", (96, 64), {"pix_fmt": "yuv422p"}),
        ("444-odd.mp4", (97, 65), {"pix_fmt": "yuv444p"}),
        ("420-odd.webm", (97, 65), {"codec": "libvpx-vp9"}),
        ("mjpeg-odd.avi", (97, 65), {"codec": "mjpeg", "pix_fmt": "yuvj422p"}),
        ("grey.mkv", (98, 66), {"codec": "ffv1", "pix_fmt": "gray16le", "full_range": True}),
        ("rgb.mkv", (96, 64), {"codec": "ffv1", "pix_fmt": "bgr0", "full_range": True}),
    ],
)
async def test_every_pixel_format_gives_the_same_edges_and_a_flat_frame_none(tmp_path, name, size, options):
    picture = scene(0, *size)
    path = write_clip(tmp_path / name, [picture, np.full_like(picture, 200)], g="1", **options)
    shapes, flat = await edge_records(path)
    assert agreement(read_edges(shapes), edges_of(picture)) > 0.8
    assert flat["density"] == 0
    sent = Still(next(frames_as_jpeg(path))).pixels()
    assert np.median(np.abs(sent * (255 / np.iinfo(sent.dtype).max) - 70)) < 3
    halved, _ = await edge_records(path, region=(1, 3, 90, 60), scale=0.5)
    assert agreement(read_edges(halved), edges_of(picture[3:63:2, 1:91:2])) > 0.8


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", [0, 1, 2, 3])
async def test_a_rotation_tag_is_obeyed(tmp_path, turns, is_mirrored):
    stored = np.rot90(scene()[:, ::-1] if is_mirrored else scene(), -turns)
    path = write_clip(
        tmp_path / "phone.mp4",
        [stored],
        prepare=lambda stream: stream.set_display_rotation(90 * turns, is_mirrored),
    )
    (record,) = await edge_records(path)
    assert agreement(read_edges(record), edges_of(scene())) > 0.85


async def test_a_size_change_with_restarting_times(tmp_path):
    small = write_clip(tmp_path / "small.ts", 25, rate=10)
    large = write_clip(tmp_path / "large.ts", [scene(0, 128, 96)] * 5, rate=10)
    (joined := tmp_path / "joined.ts").write_bytes(small.read_bytes() + large.read_bytes())
    records = await edge_records(joined)
    assert column(records, "width") == [96] * 25 + [128] * 5
    assert column(records, "seconds") == pytest.approx(np.arange(30) / 10)
    assert agreement(read_edges(records[-1]), edges_of(scene(0, 128, 96))) > 0.85


@pytest.mark.parametrize(
    ("name", "options", "milliseconds"),
    [
        ("no-times.h264", {"rate": 25}, [0, 40, 80, 120, 160, 200]),
        ("negative.mkv", {"times": [-80, -40, 0, 40, 80, 120]}, [0, 40, 80, 120, 160, 200]),
        ("late.mkv", {"times": [9000, 9040, 9500, 9540, 9600, 9700]}, [0, 40, 500, 540, 600, 700]),
        ("b-frames.avi", {"rate": 25, "bf": "2"}, [0, 40, 80, 120, 160, 200]),
        ("b-frames.mp4", {"rate": 25, "bf": "2"}, [0, 40, 80, 120, 160, 200]),
    ],
)
async def test_times_start_at_zero_and_rise(tmp_path, name, options, milliseconds):
    records = await edge_records(write_clip(tmp_path / name, 6, **options))
    assert [round(1000 * seconds) for seconds in column(records, "seconds")] == milliseconds


def noisy(count):
    noise = np.random.default_rng(0).integers(0, 20, (count, 64, 96, 3), np.uint8)
    return [scene(number) // 2 + noise[number] for number in range(count)]


async def test_a_corrupt_frame_is_a_dead_letter_and_those_built_on_it_are_flagged(tmp_path):
    damage(path := write_clip(tmp_path / "torn.mp4", noisy(30), crf="10", coder="0"), 14)
    flow = await run(edge_flow(path))
    assert column(results(flow), "frame") == [*range(14), *range(15, 30)]
    assert [record["frame"] for record in results(flow) if record["damaged"]] == [15, 16, 17, 18, 19]
    assert flow.dead_letters.column("_id") == ["torn.mp4:14"]
    assert (flow.source.meter.frames, flow.source.meter.corrupt) == (30, 1)


@pytest.mark.parametrize("name", ["cut.mkv", "cut.avi", "cut.ts"])
async def test_a_recording_that_was_cut_short_gives_what_it_has(tmp_path, name):
    path = write_clip(tmp_path / name, noisy(30), crf="10")
    whole = await edge_records(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    records = await edge_records(path)
    assert 10 < len(records) < 20
    assert records[:-1] == whole[: len(records) - 1]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain.mp4", {}),
        ("b-frames.mp4", {"bf": "3"}),
        ("open-gop.mkv", {"bf": "3", "x264-params": "open-gop=1:b-adapt=0"}),
        ("stream.ts", {"bf": "2"}),
        ("old.avi", {"codec": "mpeg4", "bf": "2"}),
        ("old.mpg", {"codec": "mpeg2video", "bf": "2"}),
        ("every-frame-a-key.avi", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}),
        ("torn.mp4", {"crf": "10", "coder": "0"}),
        ("restarting.ts", {}),
    ],
)
def test_a_frame_is_the_same_wherever_reading_starts(tmp_path, name, options):
    path = write_clip(tmp_path / name, noisy(15 if name == "restarting.ts" else 45), **options)
    if name == "torn.mp4":
        damage(path, 14)
    if name == "restarting.ts":
        path.write_bytes(path.read_bytes() * 3)

    def described(start):
        return [
            (
                number,
                seconds,
                isinstance(value, dict) and (value["damaged"] or value["image"].rgb().tobytes()),
            )
            for number, seconds, value, _ in VideoFile(path, None, 1).shots(start)
            if number >= start
        ]

    whole = described(0)
    assert [shot[0] for shot in whole] == list(range(45))
    for start in (1, 10, 11, 12, 17, 23, 33, 44, 45):
        assert described(start) == whole[start:]


def test_resuming_decodes_only_from_the_last_keyframe(tmp_path, monkeypatch):
    decoded, decode = [], Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda self, packet: decoded.append(1) or decode(self, packet))
    assert next(VideoFile(write_clip(tmp_path / "a.mp4", 60), None, 1).shots(55)).number == 50
    assert len(decoded) == 1


@pytest.mark.parametrize("settings", [{}, {"max_fps": 7}, {"loop": True, "max_fps": 12}])
async def test_a_stopped_run_goes_on_to_the_same_records(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(playback, "_CHUNK_FRAMES", 3)
    source = VideoSource(url=write_clip(tmp_path / "a.mp4", 47, bf="2"), **settings)
    whole, resumed = edge_flow(source), edge_flow(source)
    await run_until(whole, 80)
    for count in (4, 9, 30, 50, 80):
        await run_until(resumed, count, state_dir=tmp_path)
    assert len(results(whole)) >= 11
    assert results(resumed)[:80] == results(whole)[:80]


async def test_a_replaced_file_is_not_resumed(tmp_path):
    await run(edge_flow(write_clip(tmp_path / "a.mp4", 5)), state_dir=tmp_path)
    with pytest.raises(StreamcellError, match="no longer starts as it did"):
        await run(edge_flow(write_clip(tmp_path / "a.mp4", noisy(9))), state_dir=tmp_path)


async def test_a_rate_limit_keeps_frames_evenly_and_counts_the_rest(tmp_path):
    flow = await run(edge_flow(VideoSource(url=write_clip(tmp_path / "a.mkv", 30), max_fps=10)))
    assert column(results(flow), "frame") == list(range(0, 30, 3))
    assert flow.source.meter.skipped == 20


async def test_a_paced_loop_keeps_time_and_drops_nothing(tmp_path):
    flow = edge_flow(VideoSource(url=write_clip(tmp_path / "a.mp4", 4, rate=25), paced=True, loop=True))
    flow.steps[0].operator.warm_up()
    start = time.monotonic()
    await run_until(flow, 12)
    assert time.monotonic() - start > 0.39
    assert column(results(flow), "frame")[:11] == list(range(11))
    assert column(results(flow), "seconds")[:11] == pytest.approx(np.arange(11) / 25)
    assert agreement(read_edges(results(flow)[9]), read_edges(results(flow)[1])) == 1


async def test_a_folder_is_read_in_natural_order_and_a_bad_image_is_a_dead_letter(tmp_path):
    files = {"10.PNG": image_file(scene()), "2.jpg": image_file(scene(), "JPEG"), "3.jpg": b"\xff\xd8\xff"}
    for name, data in (
        files | {"._2.jpg": b"junk", "Thumbs.db": b"junk", "4.bmp": image_file(scene(), "BMP")}
    ).items():
        (tmp_path / name).write_bytes(data)
    flow = await run(edge_flow(tmp_path))
    assert column(results(flow), "file") == ["2.jpg", "4.bmp", "10.PNG"]
    (letter,) = flow.dead_letters.records
    assert letter["_id"] == f"{tmp_path.name}:1"
    assert "damaged" in letter["reason"]


async def test_a_folder_goes_on_with_later_images_but_not_past_an_inserted_one(tmp_path):
    (folder := tmp_path / "shots").mkdir()
    flow = edge_flow(folder)
    for names in (["1.png", "5.png"], ["6.png"]):
        for name in names:
            (folder / name).write_bytes(image_file(scene()))
        await run(flow, state_dir=tmp_path)
    assert column(results(flow), "file") == ["1.png", "5.png", "6.png"]
    (folder / "3.png").write_bytes(image_file(scene()))
    with pytest.raises(StreamcellError, match="no longer starts as it did"):
        await run(flow, state_dir=tmp_path)


async def test_a_sink_gets_the_picture_only_if_it_lists_it(tmp_path):
    sink = MemorySink(fields=["image"])
    await run(edge_flow(write_clip(tmp_path / "a.mp4", 1), sink))
    assert np.abs(Still(sink.records[0]["image"].encoded()).pixels().astype(int) - scene()).mean() < 5


def test_frames_as_jpeg(tmp_path):
    frames = list(frames_as_jpeg(write_clip(tmp_path / "a.mp4", 9)))
    assert len(frames) == 9
    assert np.abs(Still(frames[8]).pixels().astype(int) - scene(8)).mean() < 5


def sound(path):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16000))


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("gone.mp4", lambda path: None, "No such file"),
        ("empty.mp4", lambda path: path.touch(), "not a video"),
        ("page.mp4", lambda path: path.write_text("<html>Sign in</html>" * 99), "not a video"),
        ("notes.txt", lambda path: path.write_text("some words\n" * 999), "no video|not a video"),
        ("cut.mp4", lambda path: path.write_bytes(write_clip(path, 30).read_bytes()[:1500]), "cut short"),
        ("sound.wav", sound, "no video"),
        ("folder", lambda path: path.mkdir(), "holds no images"),
        ("wide.mkv", lambda path: write_clip(path, [scene(0, 8200, 16)], "ffv1"), "8200x16.*limit is 8K"),
    ],
)
async def test_an_unreadable_file_is_named_with_the_cause(tmp_path, name, make, message):
    make(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}.*({message})"):
        await edge_records(tmp_path / name)


async def test_a_playlist_cannot_reach_the_network(tmp_path):
    async with serving(relay := Relay(None, "closing")) as port:
        lines = [
            "#EXTM3U",
            "#EXT-X-TARGETDURATION:1",
            "#EXTINF:1,",
            f"http://127.0.0.1:{port}/a.ts",
            "#EXT-X-ENDLIST",
        ]
        (tmp_path / "list.m3u8").write_text("\n".join(lines))
        with pytest.raises(InputError):
            await edge_records(tmp_path / "list.m3u8")
    assert not relay.attempts


@pytest.mark.skipif(sys.platform != "linux", reason="Video4Linux")
def test_this_ffmpeg_reads_capture_devices():
    assert av.ContainerFormat("v4l2").is_input
    assert VideoSource(url="/dev/video7", options={"framerate": 15}).ffmpeg_input()[:2] == (
        "/dev/video7",
        "v4l2",
    )


@pytest.mark.parametrize(
    ("name", "options", "period"),
    [
        ("stack.tif", {}, 0.04),
        ("loop.png", {"duration": 250}, 0.25),
        ("loop.webp", {"duration": 250, "lossless": True}, 0.25),
    ],
)
async def test_every_page_of_a_stack_or_an_animation_is_a_frame(tmp_path, name, options, period):
    first, *others = (Image.fromarray(scene(4 * number)) for number in range(5))
    first.save(tmp_path / name, save_all=True, append_images=others, **options)
    records = await edge_records(tmp_path / name)
    assert column(records, "seconds") == pytest.approx(period * np.arange(5))
    assert all(agreement(read_edges(own), edges_of(scene(4 * own["frame"]))) > 0.95 for own in records)
    resumed = list(open_recording(tmp_path / name).shots(3))[-2:]
    assert [(shot.number, shot.seconds) for shot in resumed] == [(3, 3 * period), (4, 4 * period)]


async def test_a_preview_is_no_page_and_a_stack_in_a_folder_is_named(tmp_path, caplog):
    first, preview = Image.fromarray(scene()), Image.fromarray(scene(0, 24, 16))
    first.save(tmp_path / "a.tif", save_all=True, append_images=[preview])
    first.save(tmp_path / "b.tif", save_all=True, append_images=[first] * 2)
    assert len(await edge_records(tmp_path / "a.tif")) == 1
    assert len(await edge_records(tmp_path)) == 2
    assert "b.tif has 3 pages" in caplog.text


async def test_a_bare_stream_keeps_the_rate_that_it_states(tmp_path):
    records = await edge_records(write_clip(tmp_path / "bare.h264", 12, rate=10))
    assert column(records, "seconds") == pytest.approx(np.arange(12) / 10)


def test_feeding_keeps_deep_greys(tmp_path):
    deep = scene()[..., 0].astype(np.uint16) * 16
    for pixels in (deep, deep.astype(np.float32) - 300):
        (tmp_path / "deep.tif").write_bytes(image_file(pixels, "TIFF"))
        (sent,) = frames_as_jpeg(tmp_path / "deep.tif")
        assert np.array_equal(Still(sent).pixels(), pixels)
