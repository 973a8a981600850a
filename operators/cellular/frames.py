"""Arrays and video frames as the kernels read them: in place wherever their layout allows."""

import functools
import re
import sys
import threading
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamcell.pictures.limits import check_size, finite
from streamcell.stream.errors import InputError

if TYPE_CHECKING:
    import av

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Frame: TypeAlias = "NDArray[Any] | av.VideoFrame"
Samples = tuple[Bytes, Bytes, Bytes, int, int, int]
"""Three planes of read-only rows, which may be padded; the layout; the bytes of a sample; and the width."""

GREY, YUV420, YUV422, YUV444, RGB = range(5)

_LUMA = np.array([0.299, 0.587, 0.114])
_FROM_RGB = np.c_[np.array([_LUMA, ([0, 0, 1] - _LUMA) / 1.772, ([1, 0, 0] - _LUMA) / 1.402]), np.zeros(3)]
_FROM_BGR = _FROM_RGB[:, [2, 1, 0, 3]]
_FROM_GREY = np.diag([1.0, 0, 0, 0])[:3]
_UNCLIPPED = np.full((4, 4), np.inf, np.float32)
_LIMITED_TAG, _FULL_TAG = 1, 2  # FFmpeg's AVColorRange

_IN_PLACE = re.compile(r"(?:yuv[ja]?(42[02]|444)p|(gray))(?:(?:9|1[0246])le)?|(rgb|bgr)(?:24|48le)|grayf32le")
_LAYOUTS = {"420": YUV420, "422": YUV422, "444": YUV444, "rgb": RGB, "bgr": RGB}
_PLANAR = {(1, 1): "yuv420p", (1, 2): "yuv422p"}  # by the chroma samples of 2x2 pixels
_converters = threading.local()
# PyAV rewrites a frame's tags while it converts it, so threads that share a frame take turns.
_frame_locks = [threading.Lock() for _ in range(61)]


class Raster(NamedTuple):
    height: int
    width: int
    samples: Samples
    colour: NDArray[np.float64]
    """3 x 4. It takes a pixel's samples, and a 1, to its grey value and two chromas that are 0 for grey."""
    white: float
    """The format's largest grey value, or 1 for floats."""
    step: float
    """Between two greys that the format can hold, or 0 for floats."""

    def transfer(self) -> Floats:
        """For `read_row`, in the frame's own greys."""
        matrix = _UNCLIPPED.copy()
        matrix[:3] = self.colour
        return matrix


def as_raster(frame: Frame) -> Raster:
    if isinstance(frame, np.ndarray):
        return _from_array(frame)
    if (pyav := sys.modules.get("av")) and isinstance(frame, pyav.VideoFrame):
        return _from_video(frame)
    raise InputError(
        f"a frame must be a NumPy array or an av.VideoFrame, not {type(frame).__name__}; "
        'for a Pillow image, pass numpy.asarray(image.convert("RGB"))'
    )


def grey(raster: Raster, rows: slice = slice(None), columns: slice = slice(None)) -> Floats:
    """The grey values of a part of the picture, at full size."""
    plane, _, _, layout, depth, width = raster.samples
    values = plane.view({1: np.uint8, 2: np.uint16, 4: np.float32}[depth])[rows]
    gains = raster.colour[0].astype(np.float32)
    if layout == RGB:
        return np.asarray(values[:, : 3 * width].reshape(-1, width, 3)[:, columns] @ gains[:3], np.float32)
    return np.asarray(values[:, :width][:, columns] * gains[0] + gains[3], np.float32)


def _require_pixels(width: int, height: int) -> None:
    if min(width, height) < 1:
        raise InputError(f"a frame of {width}x{height} has no pixels")
    check_size(width, height)


def _from_array(array: NDArray[Any]) -> Raster:
    if array.dtype.kind not in "uif":
        raise InputError(f"a frame must hold whole numbers or floats, not {array.dtype}; convert it to uint8")
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,)):
        raise InputError(
            f"a frame must be height x width (grey) or height x width x 3 (RGB), not {array.shape}"
        )
    height, width = array.shape[:2]
    _require_pixels(width, height)
    white = 1.0 if array.dtype.kind == "f" else float(min(np.iinfo(array.dtype).max, 65535))
    step = float(array.dtype.kind != "f")
    if array.dtype not in (np.uint8, np.uint16):
        array = finite(array)
    layout, colour = (RGB, _FROM_RGB) if array.shape[2:] == (3,) else (GREY, _FROM_GREY)
    if layout == RGB and array.strides[2] < 0:  # OpenCV's bgr[..., ::-1], which is slow to copy
        array, colour = array[..., ::-1], _FROM_BGR
    rows = np.ascontiguousarray(array).reshape(height, -1).view(np.uint8)
    rows.flags.writeable = False
    return Raster(height, width, (rows, rows, rows, layout, array.itemsize, width), colour, white, step)


def _from_video(frame: "av.VideoFrame") -> Raster:
    _require_pixels(frame.width, frame.height)
    planes, match = frame.planes, _IN_PLACE.fullmatch(frame.format.name)
    if not match or any(plane.line_size < 0 for plane in planes):
        return _from_video(_convert(frame))
    if not match.lastindex:
        return _from_array(frame.to_ndarray())
    kind, bits = match[match.lastindex], frame.format.components[0].bits
    layout, white = _LAYOUTS.get(kind, GREY), (1 << bits) - 1
    if layout == RGB:
        colour = _FROM_RGB if kind == "rgb" else _FROM_BGR
    elif layout == GREY:
        colour = _from_yuv(bits, frame.color_range != _LIMITED_TAG) * [[1], [0], [0]]
    else:
        colour = _from_yuv(bits, _is_full_range(frame))
    rows = [
        np.ndarray((plane.height, plane.line_size), np.uint8, memoryview(plane).toreadonly())
        for plane in planes
    ]
    y, u, v = rows[:1] * 3 if layout in (GREY, RGB) else rows[:3]
    samples = y, u, v, layout, 1 + (bits > 8), frame.width
    return Raster(frame.height, frame.width, samples, colour, float(white), 1.0)


@functools.cache
def _from_yuv(bits: int, is_full_range: bool) -> NDArray[np.float64]:
    unit, white = 1 << bits - 8, (1 << bits) - 1
    luma, chroma, black = (1, 1, 0) if is_full_range else (white / 219 / unit, white / 224 / unit, 16 * unit)
    middle = -128 * unit * chroma
    return np.array([[luma, 0, 0, -black * luma], [0, chroma, 0, middle], [0, 0, chroma, middle]], float)


def _is_full_range(frame: "av.VideoFrame") -> bool:
    return frame.format.name.startswith("yuvj") or frame.color_range == _FULL_TAG


def _convert(frame: "av.VideoFrame") -> "av.VideoFrame":
    """To the nearest format that is read in place, and keeps the frame's depth."""
    from av import FFmpegError
    from av.video.reformatter import VideoReformatter

    if not hasattr(_converters, "own"):
        _converters.own = VideoReformatter()
    pixels = frame.format
    bits = 16 if "bayer" in pixels.name and "16" in pixels.name else pixels.components[0].bits
    is_yuv = not (pixels.is_rgb or pixels.has_palette) and len(pixels.components) >= 3
    depth = f"{bits if bits in (9, 10, 12, 14) else 16}le" if bits > 8 else ""
    is_full = True
    if is_yuv:
        # Where FFmpeg also thins the chroma, its shortcuts leave an odd last row or column unwritten.
        target = _PLANAR.get((pixels.chroma_width(2), pixels.chroma_height(2)), "yuv444p") + depth
        is_full = _is_full_range(frame)
    else:
        target = f"gray{depth}" if len(pixels.components) < 3 and not pixels.has_palette else ""
    if target in ("", pixels.name):
        # A frame that is upside down in memory must change format, or PyAV hands it back as it is.
        target = ("bgr" if pixels.name.startswith("rgb") else "rgb") + ("48le" if depth else "24")
        is_full = True
    try:
        with _frame_locks[id(frame) % len(_frame_locks)]:
            converted: av.VideoFrame = _converters.own.reformat(
                frame, format=target, dst_color_range=_FULL_TAG if is_full else _LIMITED_TAG, threads=1
            )
    except FFmpegError as error:
        raise InputError(f"cannot read a frame in the pixel format {pixels.name}: {error}") from None
    return converted
