"""Reaches every kernel of the layers once, so that none is compiled after a flow is ready."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from streamcell.operators.learning.core import Kind
from streamcell.operators.learning.layered import LayeredLearner
from streamcell.operators.learning.learner import Learner
from streamcell.operators.learning.setup import Setup
from streamcell.operators.learning.tuning import Tuning
from streamcell.operators.learning.waiting import WaitingLabels

_LABELS, _SPACING, _DEAD_TIME = 40, 10, 3


def exercise(learner: Learner, restore: Callable[[dict[str, Any]], Learner]) -> None:
    """A learner of two inputs finds a dead time, learns its labels again, and takes a correction."""
    inputs = np.sin(np.arange(2.0 * _LABELS * _SPACING).reshape(-1, 2) ** 2)
    labels = np.where(np.arange(len(inputs)) % _SPACING, np.nan, np.roll(inputs[:, 0], _DEAD_TIME))
    WaitingLabels.none(learner).advance(learner, inputs, labels, 0)
    contexts = np.empty((1, learner.context_width))
    learner.advance(inputs[:1].copy(), contexts, np.array([[1.0, 0.0, 0.0, np.nan], [1.0, 0.0, 0.1, 0.0]]))
    restore(learner.state()).effects()


def compile_loop() -> None:
    """The layers' loop alone, which is half of all that a model compiles."""
    nothing: Any = SimpleNamespace(handle=lambda: (np.zeros(2, np.int64), None))
    LayeredLearner.new(Kind(lambda *_: nothing, Tuning(), 10**6), 1, Setup()).values(np.empty((0, 1)))


def compile_surface(kind: Kind) -> None:
    """Most of the other half, without the loop."""
    surface, points = kind.new_surface(2, kind.budget // 2), np.sin(np.arange(80.0).reshape(-1, 2) ** 2)
    surface.handle()
    surface.fit(points, np.abs(points[:, 0]), lambda share: None)
