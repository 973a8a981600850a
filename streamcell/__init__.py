"""A stream engine that learns while it runs."""

from importlib import import_module
from typing import Any

# Imported on first use, so that the command line starts without NumPy and numba.
_HOMES = {
    "FuzzyApproximator": "operators.fuzzy.model",
    "LocalRBF": "operators.rbf.model",
    "SOCeNN": "operators.cellular.model",
    "StreamcellError": "stream.errors",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'streamcell' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
