from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from streamcell.connectors.memory import MemorySource, SimulatedCrash
from streamcell.connectors.state_file import FileStore
from streamcell.connectors.video.reading import open_recording
from streamcell.connectors.video.sink import VideoSink
from streamcell.operators.cellular.model import SOCeNN
from streamcell.operators.cellular.video import VideoEdges
from streamcell.stream.errors import InputError, StreamcellError
from tests.connectors.video.clips import agreement, edge_flow, image_file, read_clip, run, scene, write_clip

UNEVEN = [0, 40, 80, 400, 440, 1000, 1040]


def pictures(count, **options):
    records = [{"image": image_file(scene(number))} for number in range(count)]
    return MemorySource(records, 2, times=range(5000, 5000 + 50 * count, 50), **options)


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".avi", ".ts", ".webm"])
@pytest.mark.parametrize("size", [(96, 64), (97, 65)])
async def test_a_video_keeps_the_size_and_the_timing(tmp_path, suffix, size):
    scenes = [scene(3 * number, *size) for number in range(7)]
    source = write_clip(tmp_path / "in.mkv", scenes, pix_fmt="yuv444p", rate=25, times=UNEVEN)
    await run(edge_flow(source, VideoSink(path=tmp_path / f"out{suffix}")))
    frames = read_clip(tmp_path / f"out{suffix}")
    assert [round(1000 * (time - frames[0][0])) for time, _ in frames] == UNEVEN
    assert [
        round(1000 * shot.seconds) for shot in open_recording(tmp_path / f"out{suffix}").shots()
    ] == UNEVEN
    assert agreement(frames[-1][1][..., 1], SOCeNN.load().edges(scenes[-1])) > 0.8
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.mkv", f"out{suffix}"]


async def test_an_avi_keeps_times_that_fit_no_frame_rate(tmp_path):
    await run(edge_flow(pictures(9), VideoSink(path=tmp_path / "out.avi")))
    assert [time for time, _ in read_clip(tmp_path / "out.avi")] == pytest.approx(np.arange(9) / 20)


async def test_wide_pixels_stay_wide(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    await run(
        edge_flow(write_clip(tmp_path / "in.mp4", 2, prepare=widen), VideoSink(path=tmp_path / "out.mp4"))
    )
    with av.open(tmp_path / "out.mp4") as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


async def test_a_picture_of_another_size_is_fitted_in(tmp_path):
    source = MemorySource([{"image": image_file(scene(0, *size))} for size in ((96, 64), (101, 203))])
    await run(edge_flow(source, VideoSink(path=tmp_path / "out.mp4", overlay=True)))
    _, (_, fitted) = read_clip(tmp_path / "out.mp4")
    assert fitted.shape == (64, 96, 3)
    assert fitted[:, :24].max() < 15 < fitted[:, 40:56].min(axis=2).mean()


@pytest.mark.parametrize("encoding", ["png", "bits"])
async def test_an_overlay_puts_a_scaled_region_back_in_its_place(tmp_path, encoding):
    picture = scene(0, 192, 128)
    sink = VideoSink(path=tmp_path / "out.png", overlay=True)
    source = MemorySource([{"image": image_file(picture)}])
    await run(edge_flow(source, sink, region=(120, 64, 72, 64), scale=0.5, encoding=encoding))
    drawn = np.asarray(Image.open(tmp_path / "out.png"))
    expected = SOCeNN.load().edges(picture)
    expected[:, :120] = False
    assert agreement((drawn == (40, 255, 80)).all(axis=2), expected) > 0.7
    assert np.abs(drawn[:, :120] - 0.75 * picture[:, :120]).max() < 1


async def test_a_crash_loses_and_repeats_no_frame_of_a_video(tmp_path, monkeypatch):
    monkeypatch.setattr(FileStore, "commit_interval", 0.0)
    flow = edge_flow(pictures(30, crash_at=20), VideoSink(path=tmp_path / "out.mp4"))
    with pytest.raises(SimulatedCrash):
        await run(flow, state_dir=tmp_path / "state")
    for _ in range(2):
        await run(flow, state_dir=tmp_path / "state")
    assert sorted(path.name for path in tmp_path.glob("*out*")) == ["out.2.mp4", "out.mp4"]
    first, second = read_clip(tmp_path / "out.mp4"), read_clip(tmp_path / "out.2.mp4")
    assert len(first) + len(second) == 30
    assert [time for time, _ in first] == pytest.approx(np.arange(len(first)) / 20)
    assert agreement(second[0][1][..., 1], SOCeNN.load().edges(scene(len(first)))) > 0.8


async def test_a_checkpointed_frame_is_on_disk_before_the_file_is_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(FileStore, "commit_interval", 0.0)
    flow, on_disk = edge_flow(pictures(6), VideoSink(path=tmp_path / "out.webm")), []

    def count(step, batch):
        if flow.meter.records_out:
            on_disk.append((len(read_clip(tmp_path / "out.webm.spool")), flow.meter.records_out))

    flow.meter.watchers.append(count)
    await run(flow, state_dir=tmp_path)
    assert on_disk
    assert all(found == written for found, written in on_disk)


async def test_a_folder_is_numbered_and_goes_on_after_a_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(FileStore, "commit_interval", 0.0)
    flow = edge_flow(pictures(12, crash_at=8), VideoSink(path=tmp_path / "out"))
    with pytest.raises(SimulatedCrash):
        await run(flow, state_dir=tmp_path)
    await run(flow, state_dir=tmp_path)
    files = sorted((tmp_path / "out").iterdir())
    assert [file.name for file in files] == [f"{number:06}.png" for number in range(12)]
    uninterrupted = VideoEdges(SOCeNN.load())
    for number, file in enumerate(files):
        assert np.array_equal(Image.open(file), uninterrupted.edges(scene(number), 5 + number / 20))


async def test_images_keep_their_names_unless_two_would_clash(tmp_path):
    (source := tmp_path / "in").mkdir()
    for name in ("door.jpg", "yard.jpg", "yard.png"):
        Image.fromarray(scene()).save(source / name)
    await run(edge_flow(source, VideoSink(path=tmp_path / "out")))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "door.png",
        "yard.jpg.png",
        "yard.png.png",
    ]


@pytest.mark.parametrize(
    ("output", "existing"), [("a.mp4", "a.mp4"), ("a.png", "a.png"), ("a", "a/000005.png")]
)
async def test_an_existing_output_is_kept(tmp_path, output, existing):
    (file := tmp_path / existing).parent.mkdir(exist_ok=True)
    file.write_text("mine")
    with pytest.raises(StreamcellError, match="--overwrite"):
        await run(edge_flow(pictures(1), VideoSink(path=tmp_path / output)))
    assert file.read_text() == "mine"
    await run(edge_flow(pictures(1), VideoSink(path=tmp_path / output)), overwrite=True)
    assert not file.exists() or file.read_bytes() != b"mine"


@pytest.mark.parametrize("kind", [str, Path])
def test_an_address_is_no_output_and_is_not_shown(kind):
    with pytest.raises(InputError, match="does not send video to an address") as refusal:
        VideoSink(path=kind("rtsp://viewer:secret@127.0.0.1/live"))
    assert "secret" not in str(refusal.value)
