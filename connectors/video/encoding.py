"""A video file that is written through a spool, so that a crash loses no frame before the last checkpoint.

MP4 is unreadable until its index is written. The spool is NUT, of which any beginning can be read.
"""

import itertools
import math
import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.stream import VideoStream
from numpy.typing import NDArray

from streamcell.pictures.picture import filtered

# Neither encoder holds a frame back, so all that has been written can be made durable.
_H264 = "libx264", {"preset": "superfast", "tune": "zerolatency", "crf": "20"}
_VP9 = "libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "lag-in-frames": "0", "crf": "28", "b": "0"}
CODECS = {
    ".mp4": _H264,
    ".m4v": _H264,
    ".mov": _H264,
    ".mkv": _H264,
    ".avi": _H264,
    ".ts": _H264,
    ".webm": _VP9,
}
_TICKS = 90_000


def spool_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.spool")


class Spool:
    def __init__(self, path: Path, period: float, pixel_aspect: Fraction | None) -> None:
        self._codec, self._options = CODECS[path.suffix.lower()]
        self._period = period
        self._pixel_aspect = pixel_aspect
        self._file = spool_of(path).open("wb", buffering=0)
        self._container = av.open(self._file, "w", "nut", container_options={"flush_packets": "1"})
        self._stream: VideoStream | None = None
        self._first_seconds = 0.0
        self._tick = -1
        self.frames = 0

    def add(self, pixels: NDArray[np.uint8], seconds: float | None) -> None:
        """A picture of another size than the first is fitted into it, with black bars."""
        if self._stream is None:
            self._stream = self._add_stream(pixels.shape[1], pixels.shape[0])
            self._first_seconds = seconds or 0.0
        stream = self._stream
        size = f"{stream.width}:{stream.height}"
        fitting = (("scale", f"{size}:force_original_aspect_ratio=decrease"), ("pad", f"{size}:-1:-1"))
        frame = filtered(
            pixels,
            (
                *(fitting if pixels.shape[:2] != (stream.height, stream.width) else ()),
                ("scale", "out_range=tv:out_color_matrix=bt709"),
                ("format", str(stream.pix_fmt)),
            ),
        )
        tick = -1 if seconds is None else round((seconds - self._first_seconds) * _TICKS)
        if tick <= self._tick:
            tick = self._tick + round(self._period * _TICKS) if self.frames else 0
        frame.pts, frame.time_base, self._tick = tick, Fraction(1, _TICKS), tick
        for packet in stream.encode(frame):
            self._container.mux(packet)
        self.frames += 1

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self._container.close()

    def _add_stream(self, width: int, height: int) -> VideoStream:
        rate = Fraction(1 / self._period).limit_denominator(1001)
        stream = self._container.add_stream(self._codec, rate, self._options)
        assert isinstance(stream, VideoStream)
        codec = stream.codec_context
        codec.width, codec.height = width, height
        # More players take 4:2:0, but it needs even sides.
        codec.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        codec.time_base = stream.time_base = Fraction(1, _TICKS)
        codec.color_range, codec.colorspace = 1, 1  # limited, BT.709
        if self._pixel_aspect:
            codec.sample_aspect_ratio = self._pixel_aspect
        return stream


def finish(path: Path, frames: int, period: float) -> None:
    """Make the spool's first frames the video file, without encoding them again, and remove the spool."""
    spool, unfinished = spool_of(path), path.with_name(f".{path.name}")
    if frames:
        with av.open(f"file:{spool}", format="nut") as source, av.open(f"file:{unfinished}", "w") as target:
            stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
            packets = itertools.islice((packet for packet in source.demux() if packet.size), frames)
            unit = _avi_slot(spool, period) if path.suffix.lower() == ".avi" else Fraction(1, _TICKS)
            stream.time_base = unit
            tick = -1
            for packet in packets:
                assert packet.pts is not None
                tick = max(tick + 1, round(packet.pts * packet.time_base / unit))
                packet.stream, packet.time_base = stream, unit
                packet.pts = packet.dts = tick
                packet.duration = round(period / unit)
                target.mux(packet)
        with unfinished.open("rb") as written:
            os.fsync(written.fileno())
        unfinished.replace(path)
    spool.unlink()


def _avi_slot(spool: Path, period: float) -> Fraction:
    """AVI has no times, only slots of one length, which may be empty. Uneven frames need short ones."""
    with av.open(f"file:{spool}", format="nut") as source:
        times = (float(packet.pts * packet.time_base) for packet in source.demux() if packet.pts)
        is_even = all(abs(math.remainder(time, period)) < 0.002 for time in times)
    return Fraction(period).limit_denominator(120_000) if is_even else Fraction(1, 200)
