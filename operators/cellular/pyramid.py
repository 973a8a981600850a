"""The weights of a pyramid of SOCeNN layers.

A layer is a grid with several planes of cells, at `level` halvings of the frame. With * a 3x3 filter bank:

    g     = (luma * Y, chroma * UV)
    drive = bias + sqrt(g[0::2]^2 + g[1::2]^2 + FLOOR) @ contrast + layer before @ previous + twin @ skip
    f     = loop * y, each plane by its own filter
    dx/dt = -x + drive + f @ feedback[0] + f^2 @ feedback[1] + (f y) @ feedback[2]

The sums of squares are B2, in sensing cells whose output is the root of their state. The links to them and
to other layers are B1. With `loop`, `feedback[0]` is A1 and the other two are A2. A layer's twin is the last
one on its level. It starts at x = drive and takes `steps` Euler steps of length 1, with y = clip(x, -1, 1).
"""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Weights = NDArray[np.float32]

GROUP = 4
"""Planes and filters come in multiples of this: the kernel computes that many at once."""
FLOOR = 0.01
MAX_PLANES = 64
MAX_LEVEL = 6
MAX_STEPS = 8
MAX_LAYERS = 32


@dataclass(frozen=True)
class Layer:
    level: int
    steps: int
    luma: Weights  # 3, 3, 1, filters
    chroma: Weights  # 3, 3, 2, filters
    contrast: Weights  # pairs of filters, planes
    previous: Weights  # the previous layer's planes, planes
    skip: Weights  # the twin's planes, planes
    bias: Weights  # planes
    loop: Weights  # 3, 3, planes
    feedback: Weights  # 3, planes, planes

    @property
    def planes(self) -> int:
        return len(self.bias)


def layer_shapes(planes: int, luma: int, chroma: int, previous: int, skip: int) -> dict[str, tuple[int, ...]]:
    return {
        "luma": (3, 3, 1, luma),
        "chroma": (3, 3, 2, chroma),
        "contrast": ((luma + chroma) // 2, planes),
        "previous": (previous, planes),
        "skip": (skip, planes),
        "bias": (planes,),
        "loop": (3, 3, planes),
        "feedback": (3, planes, planes),
    }


@dataclass(frozen=True)
class Pyramid:
    """Layers that go down from level 1 and back up to level 2, a level at a time.

    An edge's log-odds is a weighted sum of the last layer's outputs, which know whether it matters, and of the
    first layer's, which know just where it is.
    """

    layers: tuple[Layer, ...]
    readout: Weights  # the first layer's planes, the last layer's, and a bias
    is_toned: bool = False
    """Whether it sees pictures through the curve of `tone.py`."""
    coarse_share: float = 0.0
    """Of the log-odds, which a second pass gives, on the picture at half its size."""

    def __post_init__(self) -> None:
        """Kernels index by these sizes without checking them."""
        _require(0 < len(self.layers) <= MAX_LAYERS, "the number of layers")
        level = previous = 0
        planes_at: dict[int, int] = {}
        for layer in self.layers:
            _require(type(layer.level) is type(layer.steps) is int, "a level or a count of steps")
            _require(abs(layer.level - level) == 1 and 1 <= layer.level <= MAX_LEVEL, "a layer's level")
            _require(0 <= layer.steps <= MAX_STEPS, "a layer's count of steps")
            sizes = layer.planes, layer.luma.shape[-1], layer.chroma.shape[-1]
            _require(all(size % GROUP == 0 and size <= MAX_PLANES for size in sizes), "a layer's size")
            _require(layer.planes > 0 and (layer.level > 1 or not sizes[2]), "a layer's size")
            for name, shape in layer_shapes(*sizes, previous, planes_at.get(layer.level, 0)).items():
                require_weights(getattr(layer, name), shape, name)
            level, previous = layer.level, layer.planes
            planes_at[level] = layer.planes
        _require(0 <= self.coarse_share < 1, "the coarse pass's share")
        _require(level == 2, "the last layer's level")
        require_weights(self.readout, (self.layers[0].planes + previous + 1,), "readout")

    def without_second_order_feedback(self) -> "Pyramid":
        only_linear = np.array([1, 0, 0], np.float32)[:, None, None]
        layers = (replace(layer, feedback=layer.feedback * only_linear) for layer in self.layers)
        return replace(self, layers=tuple(layers))

    def without_feedback(self) -> "Pyramid":
        return replace(self, layers=tuple(replace(layer, steps=0) for layer in self.layers))

    def state(self) -> dict[str, Any]:
        layers = [
            {field.name: getattr(layer, field.name) for field in fields(layer)} for layer in self.layers
        ]
        return {
            "layers": layers,
            "readout": self.readout,
            "is_toned": self.is_toned,
            "coarse_share": self.coarse_share,
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Pyramid":
        layers = tuple(Layer(**layer) for layer in state["layers"])
        return cls(layers, state["readout"], bool(state.get("is_toned")), state.get("coarse_share", 0.0))


def require_weights(weights: NDArray[Any], shape: tuple[int, ...], name: str) -> None:
    is_sound = weights.shape == shape and weights.dtype == np.float32 and bool(np.isfinite(weights).all())
    _require(is_sound, f"the array {name!r}")


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is not valid")
