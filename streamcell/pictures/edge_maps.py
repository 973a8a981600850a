"""The `data` of an edge record: how a step writes it, and how sinks and consumers read it."""

import base64
import struct
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from streamcell.pictures.bitmap import Bitmap
from streamcell.pictures.limits import check_size
from streamcell.pictures.picture import PNG_START, Picture, Still, as_jpeg, filtered
from streamcell.stream.errors import InputError

Encoding = Literal["png", "bits", "strength"]

REGION_FIELDS = ("region_x", "region_y", "region_width", "region_height")
_OVERLAY_COLOUR = np.array([40, 255, 80], np.uint16)


def edges_as_png(edges: Bitmap) -> bytes:
    return _png(edges.rows, edges.width, depth=1)


def edges_as_bits(edges: Bitmap) -> bytes:
    """A zlib stream of the pixels in reading order, eight to a byte, the first in the highest bit."""
    packed = np.packbits(edges.pixels()) if edges.width % 8 else edges.rows[:, 1:].copy()
    return isal_zlib.compress(packed.data)


def strength_as_image(strength: NDArray[np.uint8], most_bytes: int) -> bytes:
    """An exact PNG if that fits, or else the best JPEG that does."""
    data = _png(np.pad(strength, ((0, 0), (1, 0))), strength.shape[1], depth=8)
    for quality in (90, 70, 40, 15):
        if len(data) > most_bytes:
            data = as_jpeg(strength, quality)
    if len(data) > most_bytes:
        # Noise is too large at any quality. With one value to each of JPEG's blocks, nothing is.
        blocks = strength[::8, ::8].repeat(8, 0).repeat(8, 1)
        data = as_jpeg(blocks[: len(strength), : strength.shape[1]], 40)
    return data


def read_edges(record: Mapping[str, Any]) -> NDArray[np.uint8]:
    """An edge record's picture, height x width: 255 on edges and 0 elsewhere, or the strength."""
    if missing := [name for name in ("data", "encoding", "width", "height") if name not in record]:
        raise InputError(f"the record has no {missing[0]!r}, so it is not an edge record")
    width, height, data = record["width"], record["height"], record["data"]
    try:
        data = base64.b64decode(data) if isinstance(data, str) else data
        if record["encoding"] != "bits":
            return Still(data).pixels()
        check_size(width, height)
        packed = isal_zlib.decompressobj().decompress(data, width * height // 8 + 1)
        bits = np.unpackbits(np.frombuffer(packed, np.uint8))[: width * height]
        return bits.reshape(height, width) * np.uint8(255)
    except (isal_zlib.error, ValueError, TypeError) as error:  # type: ignore[misc]
        raise InputError(f"the record's edge data cannot be read: {error}") from None


def overlay(picture: Picture, record: Mapping[str, Any]) -> NDArray[np.uint8]:
    """The picture, dimmed, with the record's edges drawn where they were found, and any tools' marks."""
    if "encoding" not in record:
        return picture.with_marks(picture.rgb())
    edges = read_edges(record)
    original = picture.rgb()
    drawn = original >> 2
    np.subtract(original, drawn, out=drawn)
    whole = (0, 0, drawn.shape[1], drawn.shape[0])
    x, y, width, height = map(record.get, REGION_FIELDS, whole)
    if edges.shape != (height, width):
        edges = filtered(edges, (("scale", f"{width}:{height}:flags=neighbor"),)).to_ndarray()
    rows, columns = np.divmod(np.flatnonzero(edges != 0), width)
    weights = edges[rows, columns, None].astype(np.uint16)
    region = drawn[y : y + height, x : x + width]
    region[rows, columns] = (region[rows, columns] * (255 - weights) + _OVERLAY_COLOUR * weights) // 255
    return picture.with_marks(np.asarray(drawn, np.uint8))


def _png(rows: NDArray[np.uint8], width: int, depth: int) -> bytes:
    """Each row starts with filter 0, none. Libraries spend most of a frame's time on filters and on zlib."""
    header = struct.pack(">IIBBBBB", width, len(rows), depth, 0, 0, 0, 0)
    parts = [PNG_START]
    for chunk in (b"IHDR" + header, b"IDAT" + isal_zlib.compress(rows.data), b"IEND"):
        parts += [struct.pack(">I", len(chunk) - 4), chunk, struct.pack(">I", isal_zlib.crc32(chunk))]
    return b"".join(parts)
