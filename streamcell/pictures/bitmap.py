"""An edge map with one bit for each pixel. At 1080p it fits a core's cache, where a byte for each does not."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FIRST_BIT = 8
"""Of a row, that holds a pixel."""


class Bitmap(NamedTuple):
    rows: NDArray[np.uint8]
    """As in a PNG: a zero for "no filter", then eight pixels to a byte, the first in the highest bit."""
    width: int

    @classmethod
    def blank(cls, height: int, width: int) -> "Bitmap":
        return cls(np.zeros((height, -(-(FIRST_BIT + width) // 8)), np.uint8), width)

    @classmethod
    def of(cls, pixels: NDArray[np.bool_]) -> "Bitmap":
        bitmap = cls.blank(*pixels.shape)
        bitmap.rows[:, 1:] = np.packbits(pixels, axis=1)
        return bitmap

    def pixels(self) -> NDArray[np.bool_]:
        return np.unpackbits(self.rows[:, 1:], axis=1, count=self.width).view(np.bool_)
