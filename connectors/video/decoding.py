"""What files and cameras share: opening a decoder, telling damaged frames, and keeping to a rate."""

import math
from collections import deque
from typing import Any, TypeAlias

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from streamcell.pictures.limits import MOST_PIXELS, check_size
from streamcell.stream.errors import InputError

Packet: TypeAlias = "av.Packet[Any]"

# With this, FFmpeg refuses a picture by its header, before it allocates one. It counts padded rows.
PIXEL_LIMIT = {"max_pixels": str(MOST_PIXELS + MOST_PIXELS // 32)}


def video_stream(container: InputContainer, threads: int) -> VideoStream:
    stream = container.streams.best("video")
    # FFmpeg takes a song's cover for a video, and renders text files as one.
    if (
        not isinstance(stream, VideoStream)
        or stream.disposition & av.stream.Disposition.attached_pic
        or container.format.name in ("tty", "bin")
    ):
        raise InputError("it holds no video")
    if stream.codec_context is None:
        raise InputError("FFmpeg has no decoder for its video")
    check_size(stream.width, stream.height)
    stream.codec_context.options = dict(PIXEL_LIMIT)
    # Slice threads would turn off the check for damage.
    stream.thread_type, stream.thread_count = "FRAME", threads
    return stream


class Decoder:
    def __init__(self, stream: VideoStream) -> None:
        self._codec = stream.codec_context
        self._suspects: deque[int | None] = deque(maxlen=32)
        self.is_damaged = False
        """Something since the last keyframe was corrupt or lost, so frames built on it may be wrong."""

    def decode(self, packet: Packet) -> list[av.VideoFrame | None]:
        """The frames that this packet releases, with None for each that is corrupt."""
        if packet.is_corrupt:
            if self._codec.codec.intra_only:
                return [None]
            # Demuxers also blame the packet next to a loss, so the decoder gets to judge.
            self._suspects.append(packet.pts)
        try:
            return [None if frame.is_corrupt else frame for frame in self._codec.decode(packet)]
        except av.EOFError:
            return []
        except av.FFmpegError:
            return [None]

    def note(self, frame: av.VideoFrame | None) -> None:
        """Take each result of `decode` in turn."""
        if frame is not None and frame.pts in self._suspects:
            self._suspects.remove(frame.pts)
            frame = None
        self.is_damaged = frame is None or (self.is_damaged and not frame.key_frame)

    def restart(self) -> None:
        self._codec.flush_buffers()


class RateLimit:
    """Admits the first frame in each period, so that a file gives the same frames from wherever it resumes."""

    def __init__(self, per_second: float | None) -> None:
        self._per_second = per_second
        self._period: int | None = None

    def admits(self, seconds: float) -> bool:
        if self._per_second is None:
            return True
        # The margin is for times that a container has rounded to milliseconds.
        previous, self._period = self._period, math.floor((seconds + 0.0006) * self._per_second)
        return previous != self._period
