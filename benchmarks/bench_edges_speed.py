"""SOCeNN's speed beside OpenCV's GaussianBlur plus Canny, on real video."""

import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import av
import cv2
import numpy as np

from benchmarks.harness import best_times, print_table
from streamcell.operators.cellular.frames import as_raster
from streamcell.operators.cellular.model import SOCeNN
from streamcell.operators.cellular.simd import LANES
from streamcell.operators.cellular.survey import survey
from streamcell.operators.cellular.video import VideoEdges
from streamcell.operators.cellular.watch import CameraWatch
from streamcell.pictures.bitmap import Bitmap
from streamcell.pictures.edge_maps import edges_as_png

VIDEOS = ("fixed_vtest_first300.avi", "fixed_car-detection.mp4", "moving_bikes.mp4")
TARGETS = {"fast": 2.0, "accurate": 0.5}
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2"}


def read_frames(data: Path, width: int, height: int) -> list[av.VideoFrame]:
    frames = []
    for name in VIDEOS:
        with av.open(data / "video" / name) as video:
            chosen = itertools.islice(video.decode(video=0), 30, 121, 90)
            frames += [frame.reformat(width, height, "yuv420p", interpolation="BICUBIC") for frame in chosen]
    return frames


def tiled_frames(data: Path) -> list[av.VideoFrame]:
    """1080p from mirrored copies: as sharp as the clips, with up to twice the edges of an enlarged frame."""
    frames = []
    for name in VIDEOS:
        with av.open(data / "video" / name) as video:
            rgb = next(itertools.islice(video.decode(video=0), 30, None)).to_ndarray(format="rgb24")
        tiled = np.pad(rgb, ((0, 1080 - len(rgb)), (0, 1920 - rgb.shape[1]), (0, 0)), mode="symmetric")
        frames.append(av.VideoFrame.from_ndarray(tiled, "rgb24").reformat(format="yuv420p"))
    return frames


def canny(luma: np.ndarray) -> np.ndarray:
    return cv2.Canny(cv2.GaussianBlur(luma, (0, 0), 2), 40, 100, L2gradient=True)


def lumas(frames: list[av.VideoFrame]) -> list[np.ndarray]:
    return [frame.to_ndarray()[: frame.height] for frame in frames]


def milliseconds(*contenders: tuple[Callable, Sequence], rounds: int = 25) -> list[float]:
    """For each function and its frames, the time per frame."""
    loops = [
        lambda f=function, frames=frames: [f(x).shape for x in frames] for function, frames in contenders
    ]
    times = best_times(*loops, rounds=rounds)
    return [1e3 * time / len(frames) for time, (_, frames) in zip(times, contenders, strict=True)]


def against_canny(data: Path) -> None:
    cv2.setNumThreads(1)
    rows = []
    for kind, frames in {"Enlarged": read_frames(data, 1920, 1080), "Tiled": tiled_frames(data)}.items():
        networks = [(SOCeNN.load(name, threads=1).edges, frames) for name in TARGETS]
        peer, *times = milliseconds((canny, lumas(frames)), *networks)
        rows += [
            [kind, name, time, peer, peer / time, TARGETS[name]]
            for name, time in zip(TARGETS, times, strict=True)
        ]
    title = f"Edges at 1080p, one thread, kernels with {32 * LANES}-bit vectors"
    print_table(title, ["Frames", "Network", "ms a frame", "Blur and Canny, ms", "Ratio", "Target"], rows)


def watching(data: Path) -> None:
    """A look at the camera beside the rest of the step's work. It looks five times a second, or at every frame."""
    rows = []
    for width, height in ((1920, 1080), (320, 240)):
        frames, watch = read_frames(data, width, height)[:2], CameraWatch()
        surveys, video = [survey(as_raster(frame)) for frame in frames], VideoEdges(SOCeNN.load(threads=1))

        def look(watch=watch, surveys=surveys):
            for seen in surveys:
                watch.is_due(0.2)
                watch.look(seen)

        looks, steps = best_times(
            look, lambda v=video, f=frames: [edges_as_png(Bitmap.of(v.edges(x, 0))) for x in f], rounds=50
        )
        rows.append(
            [f"{width}x{height}", 500 * looks, 500 * steps, 100 * looks / steps / 5, 100 * looks / steps]
        )
    print_table(
        "The cost of `camera_state` (target 10%)",
        ["Frame", "ms a look", "ms a frame", "% at 25 fps", "% at 5 fps"],
        rows,
    )


def run(data: Path) -> None:
    frames = read_frames(data, 1920, 1080)
    against_canny(data)
    watching(data)
    if LANES > 8:
        subprocess.run([sys.executable, "-m", __name__, str(data)], env=os.environ | AVX2, check=True)

    large, rows = read_frames(data, 3840, 2160)[::2], []
    for name in TARGETS:
        one, two = (SOCeNN.load(name, threads).edges for threads in (1, 2))
        alone, shared, same_scenes, at_4k = milliseconds(
            (one, frames), (two, frames), (one, frames[::2]), (one, large)
        )
        rows.append([name, alone / shared, at_4k / 4 / same_scenes])
    print_table(
        "Scaling", ["Network", "Two threads (target 1.7)", "Time a pixel, 4K over 1080p (at most 1.3)"], rows
    )

    fast, small = SOCeNN.load("fast", threads=1), read_frames(data, 320, 240)
    rgb = [frame.to_ndarray(format="rgb24") for frame in frames]
    cases = {
        "Grey array": ((fast.edges, lumas(frames)), (canny, lumas(frames))),
        "RGB array": ((fast.edges, rgb), (lambda x: canny(cv2.cvtColor(x, cv2.COLOR_RGB2GRAY)), rgb)),
        **{
            f"{name} frame": ((fast.edges, [x.reformat(format=name) for x in frames]), (canny, lumas(frames)))
            for name in ("nv12", "yuvj422p", "yuv420p10le")
        },
        "uint16 array": (
            (fast.edges, [x.astype(np.uint16) * 16 for x in lumas(frames)]),
            (canny, lumas(frames)),
        ),
        "320x240 frame": ((fast.edges, small), (canny, lumas(small))),
        "strength()": ((fast.strength, frames), (canny, lumas(frames))),
    }
    rows = [[name, *(times := milliseconds(*pair)), times[1] / times[0]] for name, pair in cases.items()]
    print_table(
        "Other inputs to `fast`, one thread", ["Input", "ms a frame", "Blur and Canny, ms", "Ratio"], rows
    )


if __name__ == "__main__":
    against_canny(Path(sys.argv[1]))
