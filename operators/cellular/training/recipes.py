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
            Shape(4, 12, luma=4, chroma=4, steps=1),
            Shape(3, 4, steps=1),
            Shape(2, 4),
        ),
        steps=16_000,
        scenes=4000,
        rate=0.006,
        steadiness=0.6,
        threshold=0.11,
    ),
    "accurate": Recipe(
        (
            Shape(1, 4, luma=8),
            Shape(2, 12, luma=12, chroma=8, steps=1),
            Shape(3, 24, luma=12, chroma=8, steps=1),
            Shape(4, 24, luma=8, chroma=8, steps=2),
            Shape(3, 16, steps=2),
            Shape(2, 12, steps=1),
        ),
        steps=30_000,
        scenes=4000,
        rate=0.004,
        steadiness=0.2,
        threshold=0.12,
    ),
}
