"""Arrays and video frames as the kernels read them: in place wherever their layout allows."""

import sys
import threading
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.simd import (
    BLOCK,
    load_byte_squares,
    load_bytes,
    load_colour_squares,
    prefetch,
)
from streamcell.operators.jit import inlined, inner, lean
from streamcell.operators.simd import fma, store
from streamcell.pictures.picture import check_size
from streamcell.stream.errors import InputError

if TYPE_CHECKING:
    import av

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Frame: TypeAlias = "Bytes | av.VideoFrame"


GREY, YUV420, YUV422, YUV444, RGB = range(5)

# Each matrix takes a layout's bytes, less 128, to luma and two chromas in [-1, 1].
_FULL_RANGE = np.eye(3, dtype=np.float32) / 127.5
_LIMITED_RANGE = np.diag(np.array([2 / 219, 2 / 224, 2 / 224], np.float32))
_LUMA = np.array([0.299, 0.587, 0.114])
_FROM_RGB = (np.array([_LUMA, ([0, 0, 1] - _LUMA) / 1.772, ([1, 0, 0] - _LUMA) / 1.402]) / 127.5).astype(
    np.float32
)
_FROM_BGR = _FROM_RGB[:, ::-1].copy()
_LIMITED_TAG, _FULL_TAG = 1, 2  # FFmpeg's AVColorRange

_IN_PLACE = {
    **dict.fromkeys(("yuv420p", "yuvj420p", "yuva420p"), YUV420),
    **dict.fromkeys(("yuv422p", "yuvj422p", "yuva422p"), YUV422),
    **dict.fromkeys(("yuv444p", "yuvj444p", "yuva444p"), YUV444),
    "gray": GREY,
    "rgb24": RGB,
    "bgr24": RGB,
}
_PLANAR = {(1, 1): "yuv420p", (1, 2): "yuv422p"}  # by the chroma samples of 2x2 pixels
_converters = threading.local()
# PyAV rewrites a frame's tags while it converts it, so threads that share a frame take turns.
_frame_locks = [threading.Lock() for _ in range(61)]


class Picture(NamedTuple):
    height: int
    width: int
    planes: tuple[Bytes, Bytes, Bytes]  # read-only rows, which may be padded
    layout: int
    colour: Floats


def as_picture(frame: Frame) -> Picture:
    if isinstance(frame, np.ndarray):
        return _from_array(frame)
    if (pyav := sys.modules.get("av")) and isinstance(frame, pyav.VideoFrame):
        return _from_video(frame)
    raise InputError(
        f"a frame must be a uint8 array or an av.VideoFrame, not {type(frame).__name__}; "
        'for a Pillow image, pass numpy.asarray(image.convert("RGB"))'
    )


def half_size(frame: Frame) -> Floats:
    """Height x width x (Y, U, V), exactly as a pyramid's first level receives it."""
    picture = as_picture(frame)
    rows = np.empty(((picture.height + 1) // 2, 3, (picture.width + 1) // 2), np.float32)
    _read_rows(picture.planes, picture.layout, picture.colour, picture.width, rows)
    return rows.transpose(0, 2, 1)


def luma(picture: Picture) -> Floats:
    """At full size, from -1 for black to 1 for white."""
    pixels, gains = picture.planes[0], picture.colour[0]
    if picture.layout == RGB:
        channels = [pixels[:, channel : 3 * picture.width : 3] for channel in range(3)]
        values = sum(gain * channel for gain, channel in zip(gains, channels, strict=True))
    else:
        values = gains[0] * pixels[:, : picture.width]
    black = 16 * gains[0] if picture.colour is _LIMITED_RANGE else 0
    return np.asarray(np.clip(values - black - 1, -1, 1), np.float32)


def _require_pixels(width: int, height: int) -> None:
    if min(width, height) < 1:
        raise InputError(f"a frame of {width}x{height} has no pixels")
    check_size(width, height)


def _from_array(array: NDArray[Any]) -> Picture:
    if array.dtype != np.uint8:
        raise InputError(f"a frame must be uint8, not {array.dtype}; scale it to 0..255 and convert it")
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,)):
        raise InputError(
            f"a frame must be height x width (grey) or height x width x 3 (RGB), not {array.shape}"
        )
    height, width = array.shape[:2]
    _require_pixels(width, height)
    layout, colour = (RGB, _FROM_RGB) if array.shape[2:] == (3,) else (GREY, _FULL_RANGE)
    if layout == RGB and array.strides[2] == -1:  # OpenCV's bgr[..., ::-1], which is slow to copy
        array, colour = array[..., ::-1], _FROM_BGR
    rows = np.ascontiguousarray(array).reshape(height, -1)
    rows.flags.writeable = False
    return Picture(height, width, (rows, rows, rows), layout, colour)


def _from_video(frame: "av.VideoFrame") -> Picture:
    _require_pixels(frame.width, frame.height)
    name, planes = frame.format.name, frame.planes
    if name not in _IN_PLACE or any(plane.line_size < 0 for plane in planes):
        return _from_video(_convert(frame))
    layout = _IN_PLACE[name]
    if layout == RGB:
        colour = _FROM_RGB if name == "rgb24" else _FROM_BGR
    elif layout == GREY:
        colour = _LIMITED_RANGE if frame.color_range == _LIMITED_TAG else _FULL_RANGE
    else:
        colour = _FULL_RANGE if _is_full_range(frame) else _LIMITED_RANGE
    rows = [
        np.ndarray((plane.height, plane.line_size), np.uint8, memoryview(plane).toreadonly())
        for plane in planes
    ]
    y, u, v = rows[:1] * 3 if layout in (GREY, RGB) else rows[:3]
    return Picture(frame.height, frame.width, (y, u, v), layout, colour)


def _is_full_range(frame: "av.VideoFrame") -> bool:
    return frame.format.name.startswith("yuvj") or frame.color_range == _FULL_TAG


def _convert(frame: "av.VideoFrame") -> "av.VideoFrame":
    from av import FFmpegError
    from av.video.reformatter import VideoReformatter

    if not hasattr(_converters, "own"):
        _converters.own = VideoReformatter()
    pixels = frame.format
    is_yuv = not (pixels.is_rgb or pixels.has_palette) and len(pixels.components) >= 3
    if is_yuv and pixels.name not in _IN_PLACE:
        # Where FFmpeg also thins the chroma, its shortcuts leave an odd last row or column unwritten.
        target = _PLANAR.get((pixels.chroma_width(2), pixels.chroma_height(2)), "yuv444p")
        is_full = _is_full_range(frame)
    else:
        # A frame that is upside down in memory must change format, or PyAV hands it back as it is.
        target, is_full = "bgr24" if pixels.name == "rgb24" else "rgb24", True
    try:
        with _frame_locks[id(frame) % len(_frame_locks)]:
            converted: av.VideoFrame = _converters.own.reformat(
                frame, format=target, dst_color_range=_FULL_TAG if is_full else _LIMITED_TAG, threads=1
            )
    except FFmpegError as error:
        raise InputError(f"cannot read a frame in the pixel format {pixels.name}: {error}") from None
    return converted


@inner
def read_row(
    planes: tuple[Bytes, Bytes, Bytes],
    layout: int,
    colour: Floats,
    row: int,
    width: int,
    out: Floats,
    stride: int,
) -> None:
    """One row of Y, U and V at half size, `stride` apart in `out`."""
    cells = width + 1 >> 1
    if layout == RGB:
        _read_colours(
            planes[0][2 * row], planes[0][min(2 * row + 1, len(planes[0]) - 1)], width, colour, out, stride
        )
        return
    for index in range(3):
        source, cells_out, gain = planes[index], out[index * stride :], colour[index, index]
        upper, lower = source[min(2 * row, len(source) - 1)], source[min(2 * row + 1, len(source) - 1)]
        if index == 0 or layout == YUV444:
            _read_pairs(upper, lower, width, gain, cells_out)
        elif layout == GREY:
            for cell in range(cells):
                cells_out[cell] = 0
        elif layout == YUV420:
            _read_singles(source[row], source[row], cells, gain, cells_out)
        else:
            _read_singles(upper, lower, cells, gain, cells_out)


@inlined
def _read_colours(upper: Bytes, lower: Bytes, width: int, colour: Floats, out: Floats, stride: int) -> None:
    whole = width // (2 * BLOCK) * BLOCK
    for cell in range(0, whole, BLOCK):
        for at in range(6 * cell, 6 * (cell + BLOCK), 64):
            prefetch(upper, at + 2 * len(upper))
            prefetch(lower, at + 2 * len(upper))
        first, green, last = load_colour_squares(upper, 6 * cell, lower)
        means = fma(first, 0.25, -128.0), fma(green, 0.25, -128.0), fma(last, 0.25, -128.0)
        for plane in range(3):
            store(out, plane * stride + cell, _mixed(means, colour, plane))
    for cell in range(whole, width + 1 >> 1):
        at, step = 6 * cell, 3 * min(1, width - 1 - 2 * cell)
        mean = (
            _mean(upper, lower, at, step),
            _mean(upper, lower, at + 1, step),
            _mean(upper, lower, at + 2, step),
        )
        for plane in range(3):
            out[plane * stride + cell] = _mixed(mean, colour, plane)


@inlined
def _mixed(channels: tuple[Any, Any, Any], colour: Floats, plane: int) -> Any:
    """Green comes last, so that RGB and BGR round alike."""
    return channels[0] * colour[plane, 0] + channels[2] * colour[plane, 2] + channels[1] * colour[plane, 1]


@inlined
def _read_pairs(upper: Bytes, lower: Bytes, width: int, gain: np.float32, out: Floats) -> None:
    whole = width // (2 * BLOCK) * BLOCK
    for cell in range(0, whole, BLOCK):
        prefetch(upper, 2 * cell + 2 * len(upper))
        prefetch(lower, 2 * cell + 2 * len(upper))
        store(out, cell, fma(load_byte_squares(upper, 2 * cell, lower), 0.25, -128.0) * gain)
    for cell in range(whole, width + 1 >> 1):
        out[cell] = gain * _mean(upper, lower, 2 * cell, min(1, width - 1 - 2 * cell))


@inlined
def _read_singles(upper: Bytes, lower: Bytes, cells: int, gain: np.float32, out: Floats) -> None:
    whole = cells // BLOCK * BLOCK
    for cell in range(0, whole, BLOCK):
        prefetch(lower, cell + len(upper))
        store(out, cell, fma(load_bytes(upper, cell) + load_bytes(lower, cell), 0.5, -128.0) * gain)
    for cell in range(whole, cells):
        out[cell] = gain * _mean(upper, lower, cell, 0)


@inlined
def _mean(upper: Bytes, lower: Bytes, at: int, step: int) -> np.float32:
    left, right = np.uint64(at), np.uint64(at + step)
    total = np.int32(upper[left] + upper[right] + lower[left] + lower[right])
    return np.float32(total) * np.float32(0.25) - np.float32(128)


@lean
def _read_rows(
    planes: tuple[Bytes, Bytes, Bytes], layout: int, colour: Floats, width: int, rows: Floats
) -> None:
    for row in range(len(rows)):
        read_row(planes, layout, colour, row, width, rows[row].reshape(-1), rows.shape[2])
