"""The third layer: what a model supplies. The RBF regions and the fuzzy rules are the two surfaces."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.bundles import address_of, call_at
from streamcell.operators.learning.learner import Floats
from streamcell.stream.jit import inlined

# Columns of an estimate. STEADY_VALUE includes the DRIFTING part, and leaves out the PASSING one. VARIANCE is in
# any unit, and 0 while there is no surface yet. IS_NOVEL marks a point far from all that were learned.
STEADY_VALUE, DRIFTING_PART, PASSING_PART, VARIANCE, IS_NOVEL, STRONGEST_RULE, ESTIMATE_WIDTH = range(7)


class Examples(NamedTuple):
    points: Floats
    labels: Floats


class Errors(NamedTuple):
    """On labels that the surface had not seen, with its variance at each."""

    errors: Floats
    variances: Floats


class Pace(NamedTuple):
    """How labels come, which decides how much work a refit may take."""

    rows_per_label: float
    is_replay: bool


class Handle(NamedTuple):
    """A surface, as the layers' kernels hold it. They call its own by address, and so are compiled once for all."""

    addresses: NDArray[np.int64]
    arrays: object


class Kernels:
    """A surface's versions of `estimate` and `teach`, which take its arrays in place of a handle."""

    def __init__(self, estimate: Callable[..., bool], teach: Callable[..., bool]) -> None:
        self._estimate, self._teach = estimate, teach
        self._addresses: NDArray[np.int64] | None = None

    def handle(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        if self._addresses is None:
            row = np.empty(0)
            self._addresses = np.array(
                [
                    address_of(self._estimate, arrays, row, 0.0, False, row),
                    address_of(self._teach, arrays, row, 0.0, 0.0, 0.0, 0.0),
                ]
            )
        return self._addresses, arrays


class Surface(Protocol):
    @property
    def nbytes(self) -> int: ...

    @property
    def parts(self) -> int: ...

    def handle(self) -> tuple[Any, ...]:
        """A `Handle` for this thread, which holds until the next call of another method."""

    def attend(self, pace: Pace) -> bool:
        """Do what `teach` asked for. True if the surface has changed everywhere."""

    def refit(self, pace: Pace) -> None:
        """At once, from all that was learned."""

    def fit(self, points: Floats, labels: Floats, progress: Callable[[float], None]) -> Errors:
        """Learn a finite table, as a new surface. The order of its rows means nothing."""

    def relabel(self, tick: float, change: float) -> bool:
        """Correct the label of one row. False if it is not stored."""

    def examples(self) -> Examples:
        """Some thousands at most, spread over what is stored."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


@inlined
def estimate(surface: Handle, point: Floats, tick: float, is_exact: bool, out: Floats) -> None:
    """Unless `is_exact`, the variance may be rough."""
    call_at(surface.addresses[0], (surface.arrays, point, float(tick), is_exact, out))


@inlined
def teach(surface: Handle, point: Floats, tick: float, label: float, miss: float, novelty: float) -> bool:
    """True if `attend` must be called before the next label.

    `miss` is the label's error after the offset, and `novelty` the variance at its point in usual ones; infinite
    for a surprise.
    """
    numbers = float(tick), float(label), float(miss), float(novelty)
    return bool(call_at(surface.addresses[1], (surface.arrays, point) + numbers))  # noqa: RUF005
