"""A user's own examples: `images/NAME.*`, each with its edges in `masks/NAME.*`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.training.scenes import Example
from streamcell.pictures.picture import IMAGE_SUFFIXES, size_of
from streamcell.pictures.stills import decode, open_image, upright
from streamcell.stream.errors import InputError

_SUFFIXES = (*IMAGE_SUFFIXES, ".gif")


def find_pairs(folder: Path) -> list[tuple[Path, Path]]:
    images, masks = _pictures(folder, "images"), _pictures(folder, "masks")
    if lone := sorted(images.keys() - masks.keys()):
        raise InputError(f"{images[lone[0]]} has no mask; add {folder / 'masks' / lone[0]}.png or remove it")
    return [(image, masks[name]) for name, image in images.items()]


def read_pairs(pairs: list[tuple[Path, Path]]) -> Iterator[Example]:
    has_edges = False
    for image_path, mask_path in pairs:
        pixels, edges = _read(image_path, decode), _read(mask_path, _edges)
        if pixels.shape[:2] != edges.shape:
            mask_size, image_size = ("{}x{}".format(*size_of(picture)) for picture in (edges, pixels))
            raise InputError(
                f"{mask_path} is {mask_size} and {image_path} is {image_size}; a mask must have its image's size"
            )
        has_edges |= bool(edges.any())
        yield Example(pixels, edges)
    if not has_edges:
        raise InputError(f"every mask in {pairs[0][1].parent} is blank; draw the edges on them")


def _pictures(folder: Path, name: str) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in sorted((folder / name).glob("[!.]*")):
        if path.suffix.lower() in _SUFFIXES and found.setdefault(path.stem, path) != path:
            raise InputError(f"{found[path.stem]} and {path} have the same name; keep one")
    if not found:
        raise InputError(
            f"no pictures in {folder / name}; the data folder needs images/NAME.jpg and masks/NAME.png"
        )
    return found


def _read(path: Path, as_array: Callable[[bytes], NDArray[Any]]) -> NDArray[Any]:
    try:
        return as_array(path.read_bytes())
    except (OSError, InputError) as error:
        raise InputError(f"cannot use {path}: {error}") from None


def _edges(data: bytes) -> NDArray[np.float32]:
    """Whatever differs from the ground, which is the usual value: light on dark, dark on light, or on nothing."""
    with open_image(data) as image:
        mask = upright(image)
        if mask.mode.startswith(("I", "F")):
            values = np.asarray(mask, np.float32)[..., None]
        else:
            values = np.asarray(mask.convert("RGBA"), np.float32)
            values[..., :3] *= values[..., 3:] / 255
    distance = np.abs(values - np.median(values, axis=(0, 1))).max(axis=2)
    edges = distance / distance.max() if distance.any() else distance
    edges[edges < 0.1] = 0  # the ringing of a mask saved as JPEG
    solid = edges > 0.5
    inner = solid[2:-2, 2:-2] & solid[:-4, 2:-2] & solid[4:, 2:-2] & solid[2:-2, :-4] & solid[2:-2, 4:]
    if inner.sum() > 0.6 * solid.sum():
        raise InputError("it marks whole regions; a mask must mark only their outlines, as thin lines")
    return np.asarray(edges, np.float32)
