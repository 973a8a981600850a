"""The curve through which a network sees a picture. As in Weber's law, a step counts for more in the dark.

The functions take arrays and lanes alike. `held` is luma, limited to [-1, 1].
"""

from typing import Any

import numpy as np

MOST_CHROMA = 0.3
"""Chroma beyond this is not scaled, or a strong colour cast would turn the noise of luma into colour."""


def luma_change(held: Any) -> Any:
    return held * held * (held * np.float32(0.133) - np.float32(0.3))


def chroma_change(held: Any) -> Any:
    """As a share of the chroma. It leaves a surface more nearly one colour in light and in shade."""
    return held * (held * np.float32(0.2) - np.float32(0.55)) + np.float32(0.15)
