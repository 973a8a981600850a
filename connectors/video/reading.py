"""Video files and images, read in order with nothing left out."""

import hashlib
import itertools
import logging
import os
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from streamcell.connectors.video.decoding import PIXEL_LIMIT, Decoder, Packet, video_stream
from streamcell.pictures.picture import IMAGE_SUFFIXES, Frame, Still
from streamcell.pictures.stills import as_array, explaining_damage, open_image, page_numbers, upright
from streamcell.stream.batch import Record
from streamcell.stream.errors import InputError, UnreadableRecord

log = logging.getLogger("streamcell")

LARGEST_IMAGE_FILE = 256 * 2**20
DEFAULT_FPS = 25.0
_PAGED_SUFFIXES = (".tif", ".tiff", ".png", ".apng", ".webp")
_DIGESTED_BYTES = 2**16
_LONGEST_GLITCH = 1.0


class Shot(NamedTuple):
    """One frame of a recording."""

    number: int
    seconds: float
    value: Record | UnreadableRecord
    nbytes: int


class Recording(ABC):
    count: int | None
    """How many frames it says that it has."""
    period: float
    """The usual seconds between frames."""
    note: str | None = None
    """What was found and not read."""

    @abstractmethod
    def digest(self, stored: str | None = None) -> str:
        """Of its start. It equals the stored one if reading can go on from a position stored with that."""

    @abstractmethod
    def shots(self, start: int = 0) -> Generator[Shot, None, None]:
        """From frame `start` or some way before it. A frame has the same number and time wherever this starts."""


def open_recording(path: Path, fps: float | None = None, threads: int = 1) -> Recording:
    if not path.is_dir() and len(pages := _pages(path)) > 1:
        return Pages(path, pages, fps)
    if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES:
        return Images(path, fps)
    if path.suffix.lower() in (".heic", ".heif"):
        # FFmpeg would give one of its tiles.
        raise InputError(f"cannot read {path}: HEIC is not supported; save it as JPEG or PNG")
    return VideoFile(path, fps, threads)


def frames_as_jpeg(path: Path) -> Iterator[bytes]:
    """Each frame of a video, a folder of images or an image, upright. Deep greys are PNG or TIFF instead.

    A video's corrupt frames are left out.
    """
    recording = open_recording(path)
    for shot in recording.shots():
        if isinstance(shot.value, dict):
            try:
                yield Frame(shot.value["image"].pixels()).encoded()
            except InputError as error:
                raise InputError(f"{shot.value.get('file', path.name)}: {error}") from None
        elif isinstance(recording, Images):
            raise shot.value


class Images(Recording):
    """One image, or those of a folder in natural order: 2.jpg comes before 10.jpg."""

    def __init__(self, path: Path, fps: float | None) -> None:
        self.files = sorted(filter(_is_image, path.iterdir()), key=_natural) if path.is_dir() else [path]
        if not self.files:
            raise InputError(f"{path} holds no images; their names must end in {', '.join(IMAGE_SUFFIXES)}")
        self._first = _digest(self.files[0])
        self.count = len(self.files)
        self.period = 1 / (fps or DEFAULT_FPS)

    def digest(self, stored: str | None = None) -> str:
        """Images may be added after those of the first run. One among them would shift every position."""
        known = stored.partition("-")[2] if stored else ""
        count = int(known) if known.isdecimal() else len(self.files)
        names = os.fsencode("/".join([self._first, *(file.name for file in self.files[:count])]))
        return f"{hashlib.sha256(names).hexdigest()[:12]}-{count}"

    def shots(self, start: int = 0) -> Generator[Shot, None, None]:
        # The one before tells a rate limit where it stands.
        for number in range(max(0, min(start, len(self.files)) - 1), len(self.files)):
            file = self.files[number]
            name = _name(file)
            value: Record | UnreadableRecord
            try:
                if (size := file.stat().st_size) > LARGEST_IMAGE_FILE:
                    value = UnreadableRecord(
                        f"{name} has {size:,} bytes; the limit is {LARGEST_IMAGE_FILE:,}"
                    )
                else:
                    value = {"image": Still(file.read_bytes()), "file": name}
                    if self.note is None and (count := len(_pages(file))) > 1:
                        self.note = (
                            f"{name} has {count} pages, and of a folder's files only the first page is read"
                        )
                        log.warning("%s; give such a file as a source of its own", self.note)
            except OSError as error:
                size, value = 0, UnreadableRecord(f"cannot read {name}: {error.strerror}")
            yield Shot(number, number * self.period, value, size)


class Pages(Recording):
    """A TIFF stack, or an animated PNG or WebP with its own times."""

    def __init__(self, path: Path, pages: list[int], fps: float | None) -> None:
        self._path, self._pages, self._has_own_times = path, pages, fps is None
        self._as_image = Images(path, fps)
        self.count, self.period = len(pages), self._as_image.period

    def digest(self, stored: str | None = None) -> str:
        return self._as_image.digest()

    def shots(self, start: int = 0) -> Generator[Shot, None, None]:
        with open_image(self._path) as image:
            # An animation's frames are built on those before.
            first = max(0, min(start, len(self._pages)) - 1) if image.format == "TIFF" else 0
            elapsed = 0.0
            for number, page in enumerate(self._pages[first:], first):
                seconds = elapsed if self._has_own_times and image.format != "TIFF" else number * self.period
                try:
                    with explaining_damage():
                        image.seek(page)
                        pixels = as_array(upright(image))
                    shot = Shot(
                        number, seconds, {"image": Frame(pixels), "file": _name(self._path)}, pixels.nbytes
                    )
                except InputError as error:
                    shot = Shot(number, seconds, UnreadableRecord(str(error)), 0)
                elapsed += image.info.get("duration", 0) / 1000 or self.period
                yield shot


class VideoFile(Recording):
    def __init__(self, path: Path, fps: float | None, threads: int) -> None:
        self._path = path
        self._threads = threads
        self._has_own_times = fps is None
        self._digest = _digest(path)
        with self._open() as (container, stream):
            # A bare stream states its rate only to the decoder, and FFmpeg's 25 for it is a default.
            is_bare = av.format.Flags.no_timestamps in av.format.Flags(container.format.flags)
            rate = (
                fps
                or (is_bare and stream.codec_context.framerate)
                or stream.average_rate
                or stream.guessed_rate
            )
            self.period = 1 / float(rate if rate and rate < 1000 else DEFAULT_FPS)
            seconds = (container.duration or 0) / av.time_base
            self.count = stream.frames or round(seconds * float(stream.average_rate or 0)) or None
            self.pixel_aspect = stream.sample_aspect_ratio

    def digest(self, stored: str | None = None) -> str:
        return self._digest

    def shots(self, start: int = 0) -> Generator[Shot, None, None]:
        skipped = self._entry_before(start) if start else 0
        with self._open() as (container, stream):
            decoder = Decoder(stream)
            clock = _Timeline(container, stream, self.period)
            # A keyframe's number is at least the count of packets before it. That keeps numbers true after
            # lost frames, and lets a resumed run count packets without decoding them.
            keyframes: deque[tuple[int | None, int]] = deque(maxlen=64)
            number, stored = skipped - 1, 0
            for index, packet in enumerate(self._packets(container, stream)):
                clock.note(packet)
                if index < skipped:
                    continue
                stored = index
                if packet.is_keyframe and packet.size:
                    keyframes.append((packet.pts, index))
                for frame in decoder.decode(packet):
                    decoder.note(frame)
                    number += 1
                    if frame is None:
                        yield Shot(number, clock.seconds, UnreadableRecord("the frame is corrupt"), 0)
                        continue
                    if frame.key_frame and frame.pts in dict(keyframes):
                        while keyframes[0][0] != frame.pts:
                            keyframes.popleft()
                        number = max(number, keyframes.popleft()[1])
                    seconds = clock.advance(frame) if self._has_own_times else number * self.period
                    record = {"image": Frame(frame), "damaged": decoder.is_damaged}
                    yield Shot(number, seconds, record, sum(plane.buffer_size for plane in frame.planes))
            if number < 0:
                raise InputError(
                    f"cannot read {self._path}: none of its {stored} packets holds a whole frame"
                )

    def _entry_before(self, frame: int) -> int:
        """How many packets may be passed over undecoded: those before a keyframe that nothing reaches across."""
        with self._open() as (container, stream):
            entry, candidate, latest = 0, 0, None
            previous: tuple[int, int] | None = None
            for index, packet in enumerate(itertools.islice(self._packets(container, stream), frame)):
                if packet.pts is None or packet.is_corrupt or packet.is_discard:
                    break
                dts = packet.pts if packet.dts is None else packet.dts
                if previous and index > 16 and dts <= previous[1]:
                    break  # times restart here, and only decoding shows how the timeline fixes that
                if previous and candidate == index - 1 and packet.pts > previous[0]:
                    entry = candidate
                if packet.is_keyframe and (latest is None or packet.pts > latest):
                    candidate = index
                previous, latest = (packet.pts, dts), max(packet.pts, latest or packet.pts)
            # AVI has no presentation times, so it cannot show whether a keyframe's neighbours reach across it.
            return 0 if container.format.name == "avi" and stream.codec_context.has_b_frames else entry

    def _packets(self, container: InputContainer, stream: VideoStream) -> Iterator[Packet]:
        """The last is empty, and drains the decoder."""
        try:
            yield from (packet for packet in container.demux(stream) if packet.size)
        except av.InvalidDataError:
            broken = av.Packet(1)
            broken.is_corrupt = True
            yield broken
        except av.FFmpegError as error:
            raise InputError(f"cannot read {self._path}: {error.strerror}") from None
        end = av.Packet()
        if stream.time_base:
            end.time_base = stream.time_base
        yield end

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        # The prefix keeps a name with a colon a name, and the list keeps a playlist off the network.
        options = {"protocol_whitelist": "file", **PIXEL_LIMIT}
        try:
            container = av.open(f"file:{self._path}", options=options, metadata_errors="replace")
        except (av.InvalidDataError, av.EOFError):
            raise InputError(f"cannot read {self._path}: it is not a video, or it is cut short") from None
        except av.FFmpegError as error:
            raise InputError(f"cannot read {self._path}: {error.strerror}") from None
        with container:
            try:
                stream = video_stream(container, self._threads)
            except InputError as error:
                raise InputError(f"cannot read {self._path}: {error}") from None
            yield container, stream


class _Timeline:
    """Seconds from the start, always rising, whatever times the frames carry."""

    def __init__(self, container: InputContainer, stream: VideoStream, period: float) -> None:
        self._period = period
        self._unit = float(stream.time_base or 0)
        # AVI has no presentation times, and FFmpeg's guesses at them are out of order or a frame late.
        self._is_by_dts = container.format.name == "avi"
        self._is_delayed = self._is_by_dts and stream.codec_context.has_b_frames
        self._shift: float | None = None
        self._stamp: int | None = None
        self._has_begun = False
        self.seconds = 0.0

    def note(self, packet: Packet) -> None:
        """The first packet that is shown sets the zero, even in a resumed run that does not decode it."""
        stamp = packet.dts if self._is_by_dts else packet.pts
        if self._shift is None and stamp is not None and not (packet.is_discard or self._is_delayed):
            self._shift = -stamp * self._unit

    def advance(self, frame: av.VideoFrame) -> float:
        stamp = frame.dts if self._is_by_dts else frame.pts
        seconds = self.seconds + self._period if self._has_begun else 0.0
        if stamp is not None and stamp != self._stamp:
            if self._shift is None or stamp * self._unit + self._shift < self.seconds - _LONGEST_GLITCH:
                self._shift = seconds - stamp * self._unit
            earliest = self.seconds + 1e-5 if self._has_begun else 0.0
            seconds = max(stamp * self._unit + self._shift, earliest)
        self._stamp, self._has_begun, self.seconds = stamp, True, seconds
        return seconds


def _pages(path: Path) -> list[int]:
    if path.suffix.lower() in _PAGED_SUFFIXES:
        # What is wrong with a file is told when it is decoded.
        with suppress(InputError), open_image(path) as image:
            return page_numbers(image)
    return [0]


def _name(path: Path) -> str:
    return path.name.encode(errors="replace").decode()


def _is_image(path: Path) -> bool:
    # macOS leaves a hidden "._name.jpg" beside each file on a foreign disk.
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".") and not path.is_dir()


def _natural(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", path.name.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path.name


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(_DIGESTED_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return hashlib.sha256(start).hexdigest()[:12]
