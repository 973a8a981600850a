import numpy as np
import pytest

from streamcell.operators.cellular.model import SOCeNN
from streamcell.operators.cellular.training import scenes


@pytest.fixture(scope="session")
def fast():
    return SOCeNN.load("fast", threads=1)


@pytest.fixture(scope="session")
def examples():
    """Scenes from a seed that no shipped network has seen."""
    return [example[:2] for example in scenes.generate(20, seed=991) if example.is_toned][:12]


@pytest.fixture(scope="session")
def photo(examples):
    return np.vstack([np.hstack([rgb for rgb, _ in examples[start : start + 3]]) for start in (0, 3)])
