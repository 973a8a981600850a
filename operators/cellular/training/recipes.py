"""The shapes of the shipped networks, and how long they train."""

from typing import NamedTuple

from streamcell.operators.cellular.pyramid import Pyramid


class Shape(NamedTuple):
    level: int
    planes: int
    luma: int = 0  # filters
    chroma: int = 0
    steps: int = 0


class Recipe(NamedTuple):
    layers: tuple[Shape, ...]
    steps: int
    tuning_steps: int
    """When it starts from a trained network."""
    scenes: int
    rate: float
    steadiness: float
    """The weight of flicker in the loss."""
    threshold: float
    """After training on generated scenes. Outlines in photographs are fainter than in those."""
    coarse_share: float = 0.0
    """After such training too. Photographs hold things of more sizes than those scenes do."""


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
        tuning_steps=10_000,
        scenes=4000,
        rate=0.006,
        steadiness=0.5,
        threshold=0.1,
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
        tuning_steps=10_000,
        scenes=4000,
        rate=0.004,
        steadiness=0.2,
        threshold=0.09,
        coarse_share=0.2,
    ),
}


def recipe_for(pyramid: Pyramid) -> tuple[str, Recipe]:
    """That of the size nearest to it, with its own layers."""
    layers = tuple(
        Shape(layer.level, layer.planes, layer.luma.shape[-1], layer.chroma.shape[-1], layer.steps)
        for layer in pyramid.layers
    )
    name = min(RECIPES, key=lambda name: abs(_planes(RECIPES[name].layers) - _planes(layers)))
    return name, RECIPES[name]._replace(layers=layers)


def _planes(layers: tuple[Shape, ...]) -> int:
    return sum(layer.planes for layer in layers)
