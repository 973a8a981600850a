"""Parts of a picture."""

from streamcell.stream.errors import InputError

Region = tuple[int, int, int, int]
"""Left, top, width and height."""


def scaled_region(region: Region | None, scales: tuple[float, float], size: tuple[int, int]) -> Region:
    """The same part of the scene in a picture of `size`, which has `scales` pixels to each of the region's."""
    if region is None:
        return 0, 0, *size
    left, top = round(region[0] * scales[0]), round(region[1] * scales[1])
    right, bottom = round((region[0] + region[2]) * scales[0]), round((region[1] + region[3]) * scales[1])
    if right > size[0] or bottom > size[1]:
        width, height = (round(side / scale) for side, scale in zip(size, scales, strict=True))
        raise InputError(
            f"the region {list(region)} (left, top, width, height) does not fit in a picture of "
            f"{width}x{height}; change the `region`"
        )
    left, top = min(left, size[0] - 1), min(top, size[1] - 1)
    return left, top, max(1, right - left), max(1, bottom - top)
