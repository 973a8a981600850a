"""Image files as arrays, at their own depth. Pillow is imported on first use."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.pictures.limits import SIZE_LIMIT, check_size, finite
from streamcell.stream.errors import InputError

_STRIP_ROWS = 32
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
_ORIENTATION = 0x0112

# These would come on top of our own refusal, or once for each odd tag in a camera's pictures.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")
warnings.filterwarnings("ignore", r"Image size \(\d+ pixels\) exceeds limit", module="PIL")


@contextmanager
def open_image(file: bytes | Path) -> Iterator[Any]:
    """As a Pillow image that is not decoded yet."""
    from PIL import Image

    with (
        explaining_damage(),
        Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_FORMATS) as image,
    ):
        check_size(*image.size)
        yield image


@contextmanager
def explaining_damage() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"the picture is too large: {SIZE_LIMIT}; scale it down") from None
    except UnidentifiedImageError:
        raise InputError("the picture is damaged, or is not JPEG, PNG, BMP, TIFF, WebP, GIF or PNM") from None
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, struct.error) as error:
        raise InputError(f"the picture is damaged: {error}") from None


def upright(image: Any) -> Any:
    from PIL import ImageOps

    return image if image.getexif().get(_ORIENTATION, 1) == 1 else ImageOps.exif_transpose(image)


def decode(data: bytes) -> NDArray[Any]:
    """The first page, upright: grey or RGB, in uint8, uint16, int32 or float32."""
    with open_image(data) as image:
        is_deep_colour = image.mode == "RGB" and any("RGB;16" in str(tile.args) for tile in image.tile)
        if is_deep_colour and image.getexif().get(_ORIENTATION, 1) == 1:
            pixels = _deep_colour(data, image.format.lower())
            if pixels is not None:
                return pixels
        return as_array(upright(image))


def _deep_colour(data: bytes, codec: str) -> NDArray[Any] | None:
    """Pillow keeps only the high byte of each colour, which is next to nothing of a 10-bit camera's."""
    import av

    try:
        decoder: Any = av.CodecContext.create(codec, "r")
        decoder.thread_count = 1
        return np.asarray(decoder.decode(av.Packet(data))[0].to_ndarray(format="rgb48le"))
    except (av.FFmpegError, IndexError):
        return None


def as_array(image: Any) -> NDArray[Any]:
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        return (
            finite(values) if image.mode == "F" else values.astype(values.dtype.newbyteorder("="), copy=False)
        )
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


def page_numbers(image: Any) -> list[int]:
    """The pages of a TIFF stack or an animation. A TIFF's previews are smaller, and a JPEG's are never pages."""
    if image.format in ("JPEG", "MPO") or not getattr(image, "is_animated", False):
        return [0]
    if image.format != "TIFF":
        return list(range(image.n_frames))
    size, numbers = image.size, []
    for number in range(image.n_frames):
        image.seek(number)
        numbers += [number] * (image.size == size)
    return numbers
