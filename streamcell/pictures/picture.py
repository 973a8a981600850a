"""Pictures in records. Connectors make them and steps read them.

PyAV and Pillow are imported on first use: flows of plain samples need neither.
"""

import functools
import io
import threading
import weakref
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from streamcell.pictures.limits import check_size, finite
from streamcell.pictures.stills import decode
from streamcell.stream.errors import InputError

Filter = tuple[str, str]
"""The name and arguments of an FFmpeg filter."""

JPEG_START, PNG_START = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pbm")
JPEG_QUALITY = 90
_MOST_KEPT = 128 * 2**20  # bytes
# At an odd column, FFmpeg's crop cuts through the samples of packed formats, and of deep ones with thinned chroma.
_CROPPABLE = "|".join(
    [
        *("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p", "gray", "rgb24", "rgb48le"),
        *(f"{name}{bits}le" for name in ("gray", "yuv444p") for bits in (9, 10, 12, 14, 16)),
    ]
)

# By the signs of the display matrix's upper left corner.
_UPRIGHT: dict[tuple[int, ...], tuple[Filter, ...]] = {
    (-1, 0, 0, 1): (("hflip", ""),),
    (1, 0, 0, -1): (("vflip", ""),),
    (-1, 0, 0, -1): (("hflip", ""), ("vflip", "")),
    (0, 1, -1, 0): (("transpose", "clock"),),
    (0, -1, 1, 0): (("transpose", "cclock"),),
    (0, 1, 1, 0): (("transpose", "cclock_flip"),),
    (0, -1, -1, 0): (("transpose", "clock_flip"),),
}


class Picture(ABC):
    """A frame or a still. Like other binary input, a sink writes it only if its `fields` list it."""

    findings: Any = None
    """What a step has found out about the whole picture, and leaves for the next."""

    @abstractmethod
    def pixels(self) -> Any:
        """Upright, as an av.VideoFrame or an array. It may decode, so call it off the event loop.

        Raises InputError if the picture is damaged or past the size limit.
        """

    def rgb(self, width: int | None = None, height: int | None = None) -> NDArray[np.uint8]:
        """Height x width x 3, at its own size unless both are given. It is for people to look at."""
        scale = (("scale", f"{width}:{height}:flags=area"),) if width and height else ()
        array: NDArray[np.uint8] = filtered(
            visible(self.pixels()), (*scale, ("format", "rgb24"))
        ).to_ndarray()
        return array

    def keep(self, pixels: Any) -> None:  # noqa: B027
        """Its `pixels` will be asked for once more."""

    def with_marks(self, rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """`rgb`, which shows this picture at any size, with whatever steps have marked on it."""
        return rgb

    def encoded(self) -> bytes:
        """As a JPEG file, or as a PNG or TIFF where that keeps more than eight bits of grey."""
        from PIL import Image

        pixels = _deep_array(self.pixels())
        if not (isinstance(pixels, np.ndarray) and pixels.ndim == 2 and pixels.itemsize > 1):
            return as_jpeg(Frame(pixels).rgb() if isinstance(pixels, np.ndarray) else self.rgb())
        file = io.BytesIO()
        if pixels.dtype == np.uint16:
            Image.fromarray(pixels).save(file, "PNG", compress_level=1)
        else:
            Image.fromarray(finite(pixels)).save(file, "TIFF")
        return file.getvalue()


class Frame(Picture):
    """A decoded av.VideoFrame, or an array that is grey or RGB."""

    def __init__(self, frame: Any) -> None:
        self._frame, self._is_upright = frame, False

    def pixels(self) -> Any:
        frame = self._frame
        if self._is_upright:
            return frame
        check_size(*size_of(frame))
        if isinstance(frame, np.ndarray) or (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            self._is_upright = True
            return frame
        corner = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].astype(float)
        signs = np.rint(corner / max(1.0, np.abs(corner).max())).astype(int)
        return filtered(frame, _UPRIGHT.get(tuple(signs.tolist()), ()))

    def __repr__(self) -> str:
        return "a frame of {}x{}".format(*size_of(self._frame))


class Still(Picture):
    """An image file, which is decoded each time that its pixels are needed."""

    _kept: ClassVar = weakref.WeakKeyDictionary["Still", NDArray[Any]]()
    _lock: ClassVar = threading.Lock()

    def __init__(self, data: bytes) -> None:
        self.data = data

    def pixels(self) -> NDArray[Any]:
        with self._lock:
            kept = self._kept.pop(self, None)
        return decode(self.data) if kept is None else kept

    def keep(self, pixels: Any) -> None:
        # A batch of small files would fill the memory as pixels.
        with self._lock:
            if sum(kept.nbytes for kept in self._kept.values()) < _MOST_KEPT:
                self._kept[self] = pixels

    def encoded(self) -> bytes:
        return self.data if self.data.startswith((JPEG_START, PNG_START)) else super().encoded()

    def __repr__(self) -> str:
        return f"an image of {len(self.data):,} bytes"


class ResultBytes(bytes):
    """Binary data that a step made. Unlike plain `bytes` from the input, sinks write it by default."""


def size_of(pixels: Any) -> tuple[int, int]:
    """Width and height."""
    return (
        (pixels.shape[1], pixels.shape[0])
        if isinstance(pixels, np.ndarray)
        else (pixels.width, pixels.height)
    )


def visible(pixels: Any) -> Any:
    """A deep grey or RGB picture seldom fills its range, so it is stretched to eight bits. Others stay as they are."""
    pixels = _deep_array(pixels)
    if not isinstance(pixels, np.ndarray) or pixels.dtype == np.uint8:
        return pixels
    values = finite(pixels)
    low, high = np.percentile(
        values[:: 1 + len(values) // 256, :: 1 + values.shape[1] // 256], (0.1, 99.9)
    ).tolist()
    return np.clip((values - low) * (255 / (high - low or 1)) + 0.5, 0, 255).astype(np.uint8)


def cropped(pixels: Any, left: int, top: int, width: int, height: int) -> Any:
    pixels = _floats_as_array(pixels)
    if isinstance(pixels, np.ndarray):
        return pixels[top : top + height, left : left + width]
    return filtered(pixels, (("format", _CROPPABLE), ("crop", f"{width}:{height}:{left}:{top}:exact=1")))


def shrunk(pixels: Any, width: int, height: int) -> Any:
    """Each pixel is the mean of those that it covers."""
    from PIL import Image

    pixels = _floats_as_array(pixels)
    if not isinstance(pixels, np.ndarray) or pixels.dtype == np.uint8:
        return filtered(pixels, (("scale", f"{width}:{height}:flags=area"),))
    # FFmpeg would clip floats to [0, 1].
    planes = (Image.fromarray(plane) for plane in np.atleast_3d(finite(pixels)).transpose(2, 0, 1))
    small = np.dstack([np.asarray(plane.resize((width, height), Image.Resampling.BOX)) for plane in planes])
    return small if pixels.dtype.kind == "f" else np.rint(small).astype(pixels.dtype)


def _floats_as_array(pixels: Any) -> Any:
    return (
        pixels.to_ndarray()
        if not isinstance(pixels, np.ndarray) and pixels.format.name.startswith("grayf32")
        else pixels
    )


def _deep_array(pixels: Any) -> Any:
    """A frame of deep greys or deep RGB as an array of its own values. Any other picture stays as it is."""
    if isinstance(pixels, np.ndarray) or pixels.format.components[0].bits <= 8:
        return pixels
    if pixels.format.is_rgb:
        return filtered(pixels, (("format", "rgb48le"),)).to_ndarray()
    return pixels.to_ndarray() if pixels.format.name.startswith("gray") else pixels


def as_jpeg(pixels: NDArray[np.uint8], quality: int = JPEG_QUALITY) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality)
    return file.getvalue()


def filtered(pixels: Any, filters: tuple[Filter, ...]) -> Any:
    """An av.VideoFrame or array after FFmpeg's filters, as an av.VideoFrame; without filters, as it came."""
    if not filters:
        return pixels
    import av

    frame = pixels
    if isinstance(pixels, np.ndarray):
        frame = av.VideoFrame.from_ndarray(pixels, "gray" if pixels.ndim == 2 else "rgb24")
    source = (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1000:"
        f"colorspace={frame.colorspace}:range={frame.color_range}"
    )
    try:
        graph, lock = _graph(source, filters)
        with lock:
            graph.vpush(frame)
            return graph.vpull()
    except av.FFmpegError as error:
        raise InputError(f"cannot convert a picture in {frame.format.name}: {error.strerror}") from None


@functools.lru_cache(32)
def _graph(source: str, filters: tuple[Filter, ...]) -> tuple[Any, threading.Lock]:
    """Kept, because building one takes longer than a frame does, and only the cycle collector frees it."""
    from av.filter import Graph

    graph = Graph()
    graph.threads = 1
    chain = [("buffer", source), *filters, ("buffersink", "")]
    graph.link_nodes(*(graph.add(name, arguments or None) for name, arguments in chain)).configure()
    return graph, threading.Lock()
