"""The `video` sink: edge records as a video file, a folder of images, or one image."""

import os
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Annotated, Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BeforeValidator

from streamcell.connectors.video.encoding import CODECS, Spool, finish, spool_of
from streamcell.connectors.video.reading import DEFAULT_FPS, Images, VideoFile
from streamcell.connectors.video.source import VideoSource
from streamcell.pictures.edge_maps import overlay, read_edges
from streamcell.pictures.picture import IMAGE_SUFFIXES, JPEG_QUALITY, PNG_START, Picture
from streamcell.stream.batch import Batch, Record
from streamcell.stream.contracts import Sink, TaskContext, Writer
from streamcell.stream.errors import InputError, StreamcellError
from streamcell.stream.settings import LocalPath, settings
from streamcell.stream.threads import off_loop

_NUMBERED = re.compile(r"([0-9]{6,})\.png")
_SAVING: dict[str, dict[str, Any]] = {
    ".png": {"compress_level": 1},
    ".webp": {"lossless": True},
    **{suffix: {"quality": JPEG_QUALITY} for suffix in (".jpg", ".jpeg", ".jfif")},
}


def _no_address(path: Any) -> Any:
    # A Path has already made one slash of the two.
    if re.match(r"\s*[A-Za-z][A-Za-z0-9+.-]+:/", str(path)):
        raise InputError("it must be a file or a folder; streamcell does not send video to an address")
    return path


@settings
class VideoSink(Sink):
    path: Annotated[LocalPath, BeforeValidator(_no_address)]
    """Its ending chooses a video format or a single image. A folder has none."""
    overlay: bool = False
    """Draw the edges on the picture."""

    def __post_init__(self) -> None:
        self._suffix = "" if self.path.is_dir() else self.path.suffix.lower()
        if self._suffix not in ("", *CODECS, *IMAGE_SUFFIXES):
            raise InputError(
                f"{self.path.name} must end in {', '.join(CODECS)} for a video, in .png or .jpg for one image, "
                "or in nothing for a folder of images"
            )

    @property
    def is_single_image(self) -> bool:
        return self._suffix in IMAGE_SUFFIXES

    @asynccontextmanager
    async def open(self, task: TaskContext, mark: Any) -> AsyncIterator[Writer]:
        if task.count > 1:
            raise StreamcellError(f"flow {task.flow.name} writes to {self.path}, so it needs one_task = true")
        source = task.flow.source
        url = source.url if isinstance(source, VideoSource) else None
        if isinstance(url, Path) and self.path.resolve() == url.resolve():
            raise StreamcellError(f"{self.path} is the input; choose another output")
        is_ours = mark is not None and mark["file"] == self.path.name
        if not (is_ours or task.overwrite) and (taken := self._existing_output()):
            raise StreamcellError(f"{taken} exists; move it away, or pass --overwrite")
        kind = _VideoWriter if self._suffix in CODECS else _ImageWriter
        with self.explaining_errors():
            (self.path.parent if self._suffix else self.path).mkdir(parents=True, exist_ok=True)
            writer = await off_loop(kind, self, task, mark if is_ours else None)
        has_failed = True
        try:
            yield writer
            has_failed = False
        finally:
            with self.explaining_errors():
                await off_loop(writer.close, has_failed)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, av.FFmpegError) as error:
            raise StreamcellError(f"cannot write {self.path}: {error.strerror or error}") from None

    def _existing_output(self) -> Path | None:
        if self.path.is_dir():
            return self.path if any(self.path.iterdir()) else None
        return next((path for path in (self.path, spool_of(self.path)) if path.exists()), None)


class _PictureWriter(Writer):
    def __init__(self, sink: VideoSink, task: TaskContext) -> None:
        self._sink = sink
        self._keeps_state = task.store.keeps_state
        source = task.flow.source
        self._recording = source.recording if isinstance(source, VideoSource) else None

    async def write(self, batch: Batch) -> Mapping[int, str]:
        refused = {}
        for row, record in enumerate(batch.records):
            try:
                with self._sink.explaining_errors():
                    await off_loop(self._add, record)
            except InputError as error:
                refused[row] = str(error)
        return refused

    async def flush(self) -> dict[str, Any]:
        if self._keeps_state:
            with self._sink.explaining_errors():
                await off_loop(self._sync)
        return {"file": self._sink.path.name, **self._progress()}

    def _draw(self, record: Record) -> NDArray[np.uint8]:
        if not self._sink.overlay and "encoding" in record:
            return read_edges(record)
        for value in record.values():
            if isinstance(value, Picture):
                return overlay(value, record)
        raise InputError("the record has neither edges nor a picture to draw on")

    @abstractmethod
    def _add(self, record: Record) -> None: ...

    @abstractmethod
    def _sync(self) -> None: ...

    @abstractmethod
    def _progress(self) -> dict[str, int]: ...

    def close(self, has_failed: bool) -> None:
        """Called once, in a thread."""


class _VideoWriter(_PictureWriter):
    """A finished video cannot be added to, so each resumed run writes a part: edges.mp4, edges.2.mp4, ..."""

    def __init__(self, sink: VideoSink, task: TaskContext, mark: dict[str, Any] | None) -> None:
        super().__init__(sink, task)
        self._period = self._recording.period if self._recording else 1 / DEFAULT_FPS
        self._part = 1
        if mark:
            self._part = mark["part"]
            if spool_of(self._path).exists():
                finish(self._path, mark["frames"], self._period)
            self._part += mark["frames"] > 0
            while self._path.exists() and not task.overwrite:
                self._part += 1
        aspect = self._recording.pixel_aspect if isinstance(self._recording, VideoFile) else None
        self._spool = Spool(self._path, self._period, aspect)

    @property
    def _path(self) -> Path:
        path = self._sink.path
        return path if self._part == 1 else path.with_suffix(f".{self._part}{path.suffix}")

    def _add(self, record: Record) -> None:
        if self._recording:
            seconds = record.get("seconds")
        else:
            seconds = None if record["_time"] is None else record["_time"] / 1000
        self._spool.add(self._draw(record), seconds)

    def _sync(self) -> None:
        self._spool.sync()

    def _progress(self) -> dict[str, int]:
        return {"part": self._part, "frames": self._spool.frames}

    def close(self, has_failed: bool) -> None:
        self._spool.close()
        # After a failure, only the next run knows how many of the frames were committed.
        if not (has_failed and self._keeps_state):
            finish(self._path, self._spool.frames, self._period)


class _ImageWriter(_PictureWriter):
    """Images keep the names of an input folder's, and are otherwise numbered."""

    def __init__(self, sink: VideoSink, task: TaskContext, mark: dict[str, Any] | None) -> None:
        super().__init__(sink, task)
        self._count: int = mark["frames"] if mark else 0
        self._unsynced: list[Path] = []
        self._inputs = self._recording.files if isinstance(self._recording, Images) else []
        self._stems = Counter(file.stem.casefold() for file in self._inputs)
        if not (sink.is_single_image or self._inputs):
            for path in sink.path.iterdir():
                if (match := _NUMBERED.fullmatch(path.name)) and int(match[1]) >= self._count:
                    path.unlink()

    def _add(self, record: Record) -> None:
        path = self._sink.path if self._sink.is_single_image else self._sink.path / self._name(record)
        # Whoever watches the file never sees half of a picture.
        unfinished = path.with_name(f".{path.name}")
        data = record.get("data")
        is_png = isinstance(data, bytes) and data.startswith(PNG_START)
        if is_png and path.suffix.lower() == ".png" and not self._sink.overlay:
            unfinished.write_bytes(record["data"])
        else:
            Image.fromarray(self._draw(record)).save(unfinished, **_SAVING.get(path.suffix.lower(), {}))
        unfinished.replace(path)
        self._count += 1
        if self._keeps_state:
            self._unsynced.append(path)

    def _name(self, record: Record) -> str:
        number = record.get("frame")
        if not (isinstance(number, int) and 0 <= number < len(self._inputs)):
            return f"{self._count:06}.png"
        file = self._inputs[number]
        return f"{file.stem if self._stems[file.stem.casefold()] == 1 else file.name}.png"

    def _sync(self) -> None:
        for path in {*self._unsynced, *(path.parent for path in self._unsynced)}:
            if path.exists():
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
        self._unsynced = []

    def _progress(self) -> dict[str, int]:
        return {"frames": self._count}
