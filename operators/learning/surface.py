"""The third layer: what a model supplies. The RBF regions and the fuzzy rules are the two surfaces."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from numba.extending import overload

from streamcell.operators.jit import INNER
from streamcell.operators.learning.learner import Floats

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


class Surface(Protocol):
    @property
    def nbytes(self) -> int: ...

    @property
    def parts(self) -> int: ...

    def run(self, shared: Any, unit: Any, *arguments: Any) -> tuple[int, int, int]:
        """`loop.run`, compiled with this surface's kernels."""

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


def estimate(arrays: Any, point: Floats, tick: float, is_exact: bool, out: Floats) -> None:
    """In kernels only. Unless `is_exact`, the variance may be rough."""
    raise NotImplementedError


def teach(arrays: Any, point: Floats, tick: float, label: float, miss: float, novelty: float) -> bool:
    """In kernels only. True if `attend` must be called before the next label.

    `miss` is the label's error after the offset, and `novelty` the variance at its point in usual ones; infinite
    for a surprise.
    """
    raise NotImplementedError


def implements(function: Callable[..., Any], arrays: type) -> Callable[[Callable[..., Any]], None]:
    """Decorates the body of `estimate` or `teach` for the surface whose arrays are this named tuple."""

    def register(body: Callable[..., Any]) -> None:
        options: Any = INNER | {"error_model": "numpy"}
        overload(function, jit_options=options, strict=False)(
            lambda *kinds: body if getattr(kinds[0], "instance_class", None) is arrays else None
        )

    return register
