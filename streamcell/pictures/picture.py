"""Pictures in records. Connectors make them and steps read them.

PyAV and Pillow are imported on first use: flows of plain samples need neither.
"""

import functools
import io
import struct
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.stream.errors import InputError

Filter = tuple[str, str]
"""The name and arguments of an FFmpeg filter."""

LONGEST_SIDE = 8192
MOST_PIXELS = 8192 * 4320
SIZE_LIMIT = f"the limit is 8K ({LONGEST_SIDE} a side, {MOST_PIXELS:,} pixels)"
JPEG_START, PNG_START = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pbm")
JPEG_QUALITY = 90
_STRIP_ROWS = 32
_STILL_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")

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

    @abstractmethod
    def pixels(self) -> Any:
        """Upright, as an av.VideoFrame or a uint8 array. It may decode, so call it off the event loop.

        Raises InputError if the picture is damaged or past the size limit.
        """

    def rgb(self, width: int | None = None, height: int | None = None) -> NDArray[np.uint8]:
        """Height x width x 3, at its own size unless both are given."""
        scale = (("scale", f"{width}:{height}:flags=area"),) if width and height else ()
        array: NDArray[np.uint8] = filtered(self.pixels(), (*scale, ("format", "rgb24"))).to_ndarray()
        return array

    def encoded(self) -> bytes:
        """As a JPEG or PNG file."""
        return as_jpeg(self.rgb())


class Frame(Picture):
    """A decoded av.VideoFrame, or a uint8 array that is grey or RGB."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame

    def pixels(self) -> Any:
        frame = self._frame
        check_size(*size_of(frame))
        if isinstance(frame, np.ndarray) or (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return frame
        corner = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].astype(float)
        signs = np.rint(corner / max(1.0, np.abs(corner).max())).astype(int)
        return filtered(frame, _UPRIGHT.get(tuple(signs.tolist()), ()))

    def __repr__(self) -> str:
        return "a frame of {}x{}".format(*size_of(self._frame))


class Still(Picture):
    """An image file, which is decoded each time that its pixels are needed."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def pixels(self) -> NDArray[np.uint8]:
        with open_image(self.data) as image:
            return grey_or_rgb(image)

    def encoded(self) -> bytes:
        return self.data if self.data.startswith((JPEG_START, PNG_START)) else as_jpeg(self.pixels())

    def __repr__(self) -> str:
        return f"an image of {len(self.data):,} bytes"


class ResultBytes(bytes):
    """Binary data that a step made. Unlike plain `bytes` from the input, sinks write it by default."""


# These would come on top of our own refusal, or once for each odd tag in a camera's pictures.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")
warnings.filterwarnings("ignore", r"Image size \(\d+ pixels\) exceeds limit", module="PIL")


def check_size(width: int, height: int) -> None:
    if max(width, height) > LONGEST_SIDE or width * height > MOST_PIXELS:
        raise InputError(f"the picture is too large at {width}x{height}: {SIZE_LIMIT}; scale it down")


@contextmanager
def open_image(data: bytes) -> Iterator[Any]:
    """An image file, decoded and upright, as a Pillow image."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data), formats=_STILL_FORMATS) as image:
            check_size(*image.size)
            ImageOps.exif_transpose(image, in_place=True)
            yield image
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"the picture is too large: {SIZE_LIMIT}; scale it down") from None
    except UnidentifiedImageError:
        raise InputError("the picture is damaged, or is not JPEG, PNG, BMP, TIFF, WebP, GIF or PNM") from None
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, struct.error) as error:
        raise InputError(f"the picture is damaged: {error}") from None


def size_of(pixels: Any) -> tuple[int, int]:
    """Width and height."""
    return (
        (pixels.shape[1], pixels.shape[0])
        if isinstance(pixels, np.ndarray)
        else (pixels.width, pixels.height)
    )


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


def grey_or_rgb(image: Any) -> NDArray[np.uint8]:
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 1.0 if image.mode == "F" else 65535.0
        return np.asarray(np.rint(values.clip(0) * (255 / max(white, values.max()))), np.uint8)
    if image.has_transparency_data:
        # Transparent pixels hide colours that would give edges which nobody can see. A grey ground shows
        # both black and white drawings.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "grey"), image.convert("RGBA"))
    if image.mode not in ("L", "RGB"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    # All at once, Pillow makes two more copies, and fresh memory for them costs as much as decoding a JPEG.
    pixels = np.empty((image.height, image.width, 3)[: 2 + (image.mode == "RGB")], np.uint8)
    for top in range(0, image.height, _STRIP_ROWS):
        bottom = min(top + _STRIP_ROWS, image.height)
        pixels[top:bottom] = image.crop((0, top, image.width, bottom))
    return pixels
