"""A camera above a conveyor that carries machine parts."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from streamcell.connectors.video.meter import VideoMeter
from streamcell.pictures.picture import Frame
from streamcell.stream.contracts import Chunk, Source, SourcePartition, TaskContext
from streamcell.stream.flow import FlowInput

WIDTH, HEIGHT = 640, 360
FRAMES_PER_SECOND = 15
_BELT_LENGTH = 1280
_PIXELS_PER_FRAME = 4
_SMOOTHING = 2

Pixels = NDArray[np.uint8]


def frame(number: int) -> Pixels:
    belt, grain = _scene()
    left = -number * _PIXELS_PER_FRAME % _BELT_LENGTH
    shift = number * 37 % WIDTH
    return belt[:, left : left + WIDTH] + grain[:, shift : shift + WIDTH]


@functools.cache
def _scene() -> tuple[Pixels, Pixels]:
    """The whole belt with its start again at its end, and the sensor's noise."""
    size = (_BELT_LENGTH * _SMOOTHING, HEIGHT * _SMOOTHING)
    belt, parts = Image.new("RGB", size, (44, 52, 60)), Image.new("RGBA", size)
    for top in (0, HEIGHT - 26):
        ImageDraw.Draw(belt).rectangle(
            (0, top * _SMOOTHING, size[0], (top + 26) * _SMOOTHING), (150, 158, 168)
        )

    def outline(x: float, y: float, radii: list[float], turn: float, colour: tuple[int, ...]) -> None:
        angles = turn + np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
        corners = _SMOOTHING * (np.column_stack([np.cos(angles), np.sin(angles)]) * np.c_[radii] + (x, y))
        ImageDraw.Draw(parts).polygon(corners.ravel().tolist(), (*colour, 255) if colour else (0, 0, 0, 0))

    def disc(x: float, y: float, radius: float, colour: tuple[int, ...] = ()) -> None:
        outline(x, y, [radius] * 90, 0, colour)

    def holes(x: float, y: float, ring: float, count: int, radius: float) -> None:
        for angle in 0.4 + np.linspace(0, 2 * np.pi, count, endpoint=False):
            disc(x + ring * np.cos(angle), y + ring * np.sin(angle), radius)

    steel, brass, copper, blue = (196, 204, 214), (218, 176, 84), (206, 122, 80), (96, 160, 214)
    for x, y, radius, colour in ((140, 176, 116, brass), (560, 140, 84, steel), (1010, 196, 108, copper)):
        outline(x, y, [radius, radius, radius - 18, radius - 18] * (radius // 7), x, colour)
        holes(x, y, radius * 0.5, 5, radius * 0.16)
        disc(x, y, radius * 0.15)
    for x, y, radius, colour in ((380, 232, 76, blue), (790, 124, 72, brass)):
        disc(x, y, radius, colour)
        holes(x, y, radius * 0.72, 6, 9)
        disc(x, y, radius * 0.38)
    for x, y, colour in (
        (340, 88, steel),
        (560, 278, copper),
        (740, 264, steel),
        (1200, 110, blue),
        (1210, 258, steel),
    ):
        outline(x, y, [42] * 6, x, colour)
        disc(x, y, 19)

    shadows = ImageChops.offset(parts.getchannel("A"), 8, 10).filter(ImageFilter.BoxBlur(12))
    belt.paste((26, 31, 38), mask=shadows)
    belt.paste(parts, mask=parts)
    light = np.linspace(0.96, 0.74, HEIGHT)[:, None, None]
    lit = (np.asarray(belt.reduce(_SMOOTHING)) * light).astype(np.uint8)
    grain = np.random.default_rng(0).integers(0, 9, (HEIGHT, 2 * WIDTH, 1), np.uint8).repeat(3, axis=2)
    return np.concatenate([lit, lit[:, :WIDTH]], axis=1), grain


@dataclass
class ConveyorSource(Source):
    frames: int | None = None
    """So many, as fast as they are taken. None is a live camera."""
    meter: VideoMeter = field(default_factory=VideoMeter)

    @property
    def identity(self) -> str:
        return "generated video"

    @property
    def is_live(self) -> bool:
        return self.frames is None

    @property
    def is_finite(self) -> bool:
        return not self.is_live

    @asynccontextmanager
    async def open(
        self, task: TaskContext, feed: FlowInput, positions: Mapping[str, int]
    ) -> AsyncIterator[list[SourcePartition]]:
        await asyncio.to_thread(_scene)
        self.meter.is_reading = self.meter.is_connected = True
        yield [ConveyorPartition(self)]


class ConveyorPartition(SourcePartition):
    name, start = "camera", 0

    def __init__(self, source: ConveyorSource) -> None:
        self._frames, self._meter = source.frames, source.meter
        self._next = 0
        self._opened = time.monotonic()

    async def read(self) -> Chunk | None:
        number = self._next
        if number == self._frames:
            return None
        if self._frames is None:
            await asyncio.sleep(self._opened + number / FRAMES_PER_SECOND - time.monotonic())
            number = max(number, int((time.monotonic() - self._opened) * FRAMES_PER_SECOND))
        self._meter.drops += number - self._next
        self._meter.frames = self._next = number + 1
        self._meter.last_frame = time.monotonic()
        backlog = (self._frames or self._next) - self._next
        record = {"image": Frame(frame(number))}
        return Chunk(self.name, [number], [record], self._next, backlog, [round(time.time() * 1000)])
