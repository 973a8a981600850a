"""The shapes of the shipped networks, and how long they train."""

from typing import NamedTuple


class Shape(NamedTuple):
    level: int
    planes: int
    luma: int = 0  # filters
    chroma: int = 0
    steps: int = 0


class Recipe(NamedTuple):
    layers: tuple[Shape, ...]
    steps: int
    scenes: int
    rate: float
    steadiness: float
    """The weight of flicker in the loss."""
    threshold: float
    """After training on generated scenes. Outlines in photographs are fainter than in those."""


RECIPES = {
    "fast": Recipe(
        (
            Shape(1, 4, luma=4),
            Shape(2, 4, luma=4, chroma=4),
            Shape(3, 8, luma=4, chroma=4, steps=1),
            Shape(4, 8, luma=4, chroma=4, steps=1),
            Shape(3, 4, steps=1),
            Shape(2, 4),
        ),
        steps=6000,
        scenes=1008,
        rate=0.008,
        steadiness=0.4,
        threshold=0.12,
    ),
    "accurate": Recipe(
        (
            Shape(1, 4, luma=4),
            Shape(2, 12, luma=4, chroma=4, steps=1),
            Shape(3, 16, luma=8, chroma=4, steps=1),
            Shape(4, 16, luma=4, chroma=4, steps=2),
            Shape(3, 16, steps=1),
            Shape(2, 8, steps=1),
        ),
        steps=24_000,
        scenes=4000,
        rate=0.004,
        steadiness=0.05,
        threshold=0.12,
    ),
}
