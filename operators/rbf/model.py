"""A local RBF network: a k-d tree of regions, each with its own small network."""

from collections.abc import Hashable
from typing import Any, Self, cast

import numpy as np

from streamcell.operators.learning.core import Kind
from streamcell.operators.learning.effects import labelled_points
from streamcell.operators.learning.layered import LayeredLearner
from streamcell.operators.learning.learner import Floats, is_finite
from streamcell.operators.learning.model import SampleModel, Table
from streamcell.operators.learning.published import require_plain
from streamcell.operators.learning.restoring import MOST_COLUMNS
from streamcell.operators.learning.settings import require_choice, require_number
from streamcell.operators.learning.setup import Setup
from streamcell.operators.learning.states import MISFITS, require
from streamcell.operators.learning.tables import as_labels, as_matrix
from streamcell.operators.learning.tuning import Tuning
from streamcell.operators.learning.warm_up import exercise
from streamcell.operators.rbf.migration import inherit
from streamcell.operators.rbf.published.kernels import KERNELS
from streamcell.operators.rbf.published.learner import InterpolatingLearner
from streamcell.operators.rbf.published.network import Method
from streamcell.operators.rbf.relevance import relevance
from streamcell.operators.rbf.ridge import RidgeSurface
from streamcell.operators.rbf.tree import Region
from streamcell.stream.errors import InputError


class RidgeLearner(LayeredLearner):
    """Regions and ranges are in the inputs' own space. An input with several channels shows its first."""

    def regions(self) -> list[Region]:
        regions = cast(RidgeSurface, self.surface).regions()
        return [
            Region(self._by_input(r.low, -np.inf), self._by_input(r.high, np.inf), r.nodes) for r in regions
        ]

    @property
    def ranges(self) -> Floats:
        channels = self.core.arrays.channels
        return np.column_stack(
            [self._by_input(channels["low"], np.inf), self._by_input(channels["high"], -np.inf)]
        )

    def relevance(self) -> Floats:
        shares, columns = (
            relevance(self.steady_values, labelled_points(self.core, 500)),
            np.array(self.channel_inputs),
        )
        return np.bincount(columns[columns >= 0], shares[columns >= 0], self.n_inputs).astype(float)

    def _by_input(self, of_channels: Floats, otherwise: float) -> Floats:
        spread = np.full(self.n_inputs + 1, otherwise)
        spread[self.channel_inputs[::-1]] = of_channels[::-1]
        return spread[:-1]


RBFLearner = RidgeLearner | InterpolatingLearner

_PUBLISHED = ("hdh", "qhdh")
_USERS = {"kernel": ("hdh",)} | dict.fromkeys(("region_size", "q", "alpha", "tolerance"), _PUBLISHED)
_USERS |= dict.fromkeys(("input_range", "output_range", "gains", "ramp"), ("ridge",))
_LARGEST_DENSE_REGION = 4096


class LocalRBF(SampleModel):
    """Local Gaussian process regression: an online regressor that needs no tuning and no scaling.

    Each region of a k-d tree has its own radial basis functions. `SampleModel` gives the other keywords.

    >>> import numpy as np
    >>> X = np.random.default_rng(0).uniform(0, 3, (500, 2))
    >>> model = LocalRBF().fit(X, np.sin(X[:, 0]) * X[:, 1])
    >>> model.predict([[np.pi / 2, 2.0]]).round(3)
    array([2.])

    Args:
        solver: "ridge" smooths noise, learns the inputs' scales and follows drift. "hdh" and, for nodes on
            a grid, "qhdh" interpolate exactly, as Dang Thi Thu Hien (2009) published them.
        max_megabytes: The most memory that each target takes.

    These apply to the published solvers alone:
        kernel: "gaussian", or with "hdh" also "inverse_multiquadric" or "cauchy".
        region_size: The most nodes in a region. A number no smaller than the table gives the global network.
        q: The bound on each column's sum, which sets the radii.
        alpha: The factor by which "hdh" moves a radius.
        tolerance: The bound on the summed error of a region's weights.
    """

    kind = "LocalRBF model"
    tuning = Tuning()

    def __init__(
        self,
        solver: str = "ridge",
        max_megabytes: float = 64,
        kernel: str = "gaussian",
        region_size: int = 128,
        q: float = 0.9,
        alpha: float = 0.9,
        tolerance: float = 1e-6,
        *,
        dynamics: str = "auto",
        input_range: Table | None = None,
        output_range: Any = None,
        gains: Table | None = None,
        ramp: float = 0,
    ) -> None:
        require_choice("solver", solver, ("ridge", *_PUBLISHED))
        require_choice("kernel", kernel, KERNELS)
        require_number("max_megabytes", max_megabytes, 0.25, 4000)
        require_number(
            "region_size", region_size, 2, 10**9 if kernel == "gaussian" else _LARGEST_DENSE_REGION
        )
        require_number("q", q, 0.001, 0.999)
        require_number("alpha", alpha, 0.001, 0.999)
        require_number("tolerance", tolerance, 1e-100, 1e100)
        self.solver: str = solver
        self.max_megabytes: float = max_megabytes
        self.kernel: str = kernel
        self.region_size: int = region_size
        self.q: float = q
        self.alpha: float = alpha
        self.tolerance: float = tolerance
        super().__init__(dynamics, input_range, output_range, gains, ramp)
        self._refuse_idle("solver", _USERS)

    def fit(self, X: Any, y: Any) -> Self:
        """Forget everything, then learn a table whose rows may be in any order."""
        inputs, input_names = as_matrix(X, None, "input")
        labels, target_names = as_labels(y, None, len(inputs))
        is_usable = is_finite(labels) & is_finite(inputs).all(axis=1, keepdims=True)
        if not is_usable.any(axis=0).all():
            raise InputError("fit needs a row whose inputs and label are all numbers, and there is none")
        setup = self.setup_for(inputs.shape[1], input_names)
        learners = [
            self._fitted(inputs[rows], y[rows], setup) for y, rows in zip(labels.T, is_usable.T, strict=True)
        ]
        self._begin(learners, input_names, target_names, y)
        return self

    def _fitted(self, inputs: Floats, labels: Floats, setup: Setup) -> RBFLearner:
        learner = self.new_learner(inputs.shape[1], setup)
        if isinstance(learner, RidgeLearner):
            return RidgeLearner.of_table(self._kind, setup, inputs, labels, lambda share: None)
        learner.fit(inputs, labels)
        return learner

    def regions(self, target: Hashable | None = None) -> list[Region]:
        """Each region's box and number of nodes."""
        return self._learner(target).regions()

    def relevance(self, target: Hashable | None = None) -> dict[Any, float]:
        """How much each input matters, as shares that sum to 1."""
        shares = self._learner(target).relevance()
        return dict(zip(self.input_names or range(len(shares)), shares.tolist(), strict=True))

    def error_bound(self, target: Hashable | None = None) -> float:
        """With "hdh" or "qhdh": no value, at a node or elsewhere, is further than this from the exact network's."""
        learner = self._learner(target)
        if not isinstance(learner, InterpolatingLearner):
            raise InputError(
                "solver 'ridge' does not interpolate; use predict(X, return_std=True) for its errors"
            )
        return max(network.bound for network in learner.networks)

    @property
    def _kind(self) -> Kind:
        return Kind(RidgeSurface, self.tuning, int(self.max_megabytes * 1e6))

    def new_learner(self, n_inputs: int, setup: Setup | None = None) -> RBFLearner:
        if n_inputs > MOST_COLUMNS:
            raise InputError(f"LocalRBF takes up to {MOST_COLUMNS:,} inputs, not {n_inputs:,}; choose fewer")
        if self.solver == "ridge":
            return RidgeLearner.new(self._kind, n_inputs, setup or Setup())
        return self._published(n_inputs, setup, None)

    def _published(
        self, n_inputs: int, setup: Setup | None, columns: list[int] | None
    ) -> InterpolatingLearner:
        require_plain(setup or Setup(), self.solver, columns)
        numbers = float(self.q), float(self.alpha), float(self.tolerance)
        method = Method(self.solver == "qhdh", KERNELS.index(self.kernel), *numbers)
        return InterpolatingLearner(n_inputs, self._kind.budget, method, int(self.region_size))

    def restore_learner(
        self, state: dict[str, Any], setup: Setup | None = None, columns: list[int] | None = None
    ) -> RBFLearner:
        try:
            if self.solver == "ridge":
                return self._restore_layered(RidgeLearner, self._kind, inherit, state, setup, columns)
            require(state["n_inputs"] in range(1, MOST_COLUMNS + 1), "inputs")
            learner = self._published(state["n_inputs"], setup, columns)
            learner.restore(state)
        except InputError:
            raise
        except MISFITS as error:
            raise InputError(
                f"the stored model is not a LocalRBF with solver {self.solver!r} ({error})"
            ) from None
        return learner

    def warm_up(self) -> None:
        if self.solver == "ridge":
            exercise(self.new_learner(2), self.restore_learner)
        else:
            inputs = np.indices((4, 4)).reshape(2, -1).T.astype(float, order="C")
            self.clone().partial_fit(inputs, inputs[:, 0]).fit(inputs, inputs[:, 0])

    def _learner(self, target: Hashable | None) -> RBFLearner:
        return cast(RBFLearner, self.learners[self._place_of(target)])
