"""The sizes and values that a picture may have."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.stream.errors import InputError

LONGEST_SIDE = 8192
MOST_PIXELS = 8192 * 4320
SIZE_LIMIT = f"the limit is 8K ({LONGEST_SIDE} a side, {MOST_PIXELS:,} pixels)"
_LARGEST = 1e15  # its square fits a float32; "no data" is often 3.4e38


def check_size(width: int, height: int) -> None:
    if max(width, height) > LONGEST_SIDE or width * height > MOST_PIXELS:
        raise InputError(f"the picture is too large at {width}x{height}: {SIZE_LIMIT}; scale it down")


def finite(values: NDArray[Any]) -> NDArray[np.float32]:
    """As float32. Pixels without a usable value, such as a thermal camera's dead ones, copy one beside them."""
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False)
    if values.min() > -_LARGEST and values.max() < _LARGEST:
        return values
    usable = np.abs(values) < _LARGEST
    if not usable.any():
        raise InputError("the picture has no finite values")
    from scipy import ndimage

    nearest = ndimage.distance_transform_edt(~usable, return_distances=False, return_indices=True)
    return np.asarray(values[tuple(nearest)], np.float32)
