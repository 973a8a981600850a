"""Writes three hours of a simulated flotation cell into a folder, for `cell.toml` to read: `python cell.py FOLDER`.

A camera sees bubbles and a sight glass every ten seconds, and is covered for five minutes near the end. The historian
has the reagent flow each minute. The lab samples the grade every three minutes and reports it ten minutes later.
"""

import shutil
import sys
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from scipy import ndimage

START = datetime(2027, 1, 4, 6, tzinfo=UTC)
PERIOD, FRAMES = 10, 1080
COVERED = range(990, 1020)
HEIGHT, WIDTH = 240, 320


def process(seconds: float) -> tuple[float, float, float]:
    """The bubbles' size and the level in millimetres, and the reagent's flow, which is set once a minute."""
    minutes = seconds / 60
    return (
        2.4 + 0.7 * np.sin(minutes / 4.1),
        12 + 6 * np.sin(minutes / 6.7 + 1),
        50 + 9 * np.sin(minutes // 1 / 2.9),
    )


def grade(seconds: float) -> float:
    size, level, reagent = process(seconds)
    return 24 - 3 * (size - 2.4) + 0.25 * (level - 12) + 0.15 * (reagent - 50)


def picture(number: int, rng: np.random.Generator) -> np.ndarray:
    size, level, _ = process(number * PERIOD)
    down, across = np.ogrid[:HEIGHT, :WIDTH]
    dark = np.clip(0.5 + down - (235 - 10 * level), 0, 1) * (across > 272)
    amount = 0.55 + 0.3 * np.sin(number / 31)
    for top, left in np.ndindex(6, 6):
        if rng.random() < amount:
            y, x = rng.normal(20, 3, 2)
            radius = 5 * size * rng.lognormal(0, 0.06)
            cell = dark[40 * top : 40 * top + 40, 42 * left : 42 * left + 40]
            cell += np.clip(radius + 0.5 - np.hypot(down[:40] - y, across[:, :40] - x), 0, 1)
    light = (0.8 + 0.2 * np.sin(number / 97)) * (1 - 0.25 * across / WIDTH)
    scene = np.full(dark.shape, 15.0) if number in COVERED else light * (220 - 120 * dark)
    return np.clip(ndimage.gaussian_filter(scene, 0.8) + rng.normal(0, 2, dark.shape), 0, 255).astype(
        np.uint8
    )


def write(folder: Path) -> None:
    def stamp(seconds: float) -> str:
        return (START + timedelta(seconds=seconds)).isoformat()

    folder.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("cell.toml"), folder)
    rng = np.random.default_rng(0)
    with av.open(folder / "froth.mkv", "w") as video:
        stream = video.add_stream("mjpeg", Fraction(1, PERIOD), {"qmin": "3", "qmax": "3"})
        stream.height, stream.width, stream.pix_fmt = HEIGHT, WIDTH, "yuvj420p"
        for number in range(FRAMES):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number, rng), "gray")))
        video.mux(stream.encode())
    end = FRAMES * PERIOD
    tags = [f"{stamp(at)},{process(at)[2]:.2f}" for at in range(0, end, 60)]
    (folder / "tags.csv").write_text("\n".join(["time,reagent", *tags, ""]))
    lab = [
        f"{stamp(at)},{stamp(at + 600)},{grade(at) + rng.normal(0, 0.1):.2f}"
        for at in range(0, end - 600, 180)
    ]
    (folder / "lab.csv").write_text("\n".join(["sampled,reported,grade", *lab, ""]))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
