"""Reaches every kernel of the layers once, so that none is compiled after a flow is ready."""

from collections.abc import Callable
from typing import Any

import numpy as np

from streamcell.operators.learning.learner import Learner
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
