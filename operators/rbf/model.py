"""A local RBF network: a k-d tree of regions, each with its own small network."""

from collections.abc import Hashable
from typing import Any, Self, cast

import numpy as np

from streamcell.operators.learning.learner import is_finite
from streamcell.operators.learning.model import SampleModel
from streamcell.operators.learning.settings import require_choice, require_number
from streamcell.operators.learning.states import MISFITS, require
from streamcell.operators.learning.tables import as_labels, as_matrix
from streamcell.operators.rbf.published.kernels import KERNELS
from streamcell.operators.rbf.published.learner import InterpolatingLearner
from streamcell.operators.rbf.published.network import Method
from streamcell.operators.rbf.ridge import RidgeLearner
from streamcell.operators.rbf.tree import Region
from streamcell.stream.errors import InputError

RBFLearner = RidgeLearner | InterpolatingLearner

_PUBLISHED = ("hdh", "qhdh")
_USERS = {"kernel": ("hdh",)} | dict.fromkeys(("region_size", "q", "alpha", "tolerance"), _PUBLISHED)
_MOST_INPUTS = 1000
_LARGEST_DENSE_REGION = 4096


class LocalRBF(SampleModel):
    """An online regressor that needs no tuning and no scaling, and gives each value a standard deviation.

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

    def __init__(
        self,
        solver: str = "ridge",
        max_megabytes: float = 64,
        kernel: str = "gaussian",
        region_size: int = 128,
        q: float = 0.9,
        alpha: float = 0.9,
        tolerance: float = 1e-6,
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
        self._refuse_idle("solver", _USERS)
        super().__init__()

    def fit(self, X: Any, y: Any) -> Self:
        """Forget everything, then learn a table whose rows may be in any order."""
        inputs, input_names = as_matrix(X, None, "input")
        labels, target_names = as_labels(y, None, len(inputs))
        is_usable = is_finite(labels) & is_finite(inputs).all(axis=1, keepdims=True)
        if not is_usable.any(axis=0).all():
            raise InputError("fit needs a row whose inputs and label are all numbers, and there is none")
        learners = [self.new_learner(inputs.shape[1]) for _ in labels.T]
        for learner, column, rows in zip(learners, labels.T, is_usable.T, strict=True):
            learner.fit(inputs[rows], column[rows])
        self._begin(learners, input_names, target_names, y)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        if return_std or not self.learners:
            return super().predict(X, return_std)
        inputs = self._inputs(X)[0]
        return self._join([cast(RBFLearner, learner).values(inputs) for learner in self.learners])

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

    def new_learner(self, n_inputs: int) -> RBFLearner:
        if n_inputs > _MOST_INPUTS:
            raise InputError(f"LocalRBF takes up to {_MOST_INPUTS:,} inputs, not {n_inputs:,}; choose fewer")
        budget = int(self.max_megabytes * 1e6)
        if self.solver == "ridge":
            return RidgeLearner(n_inputs, budget)
        numbers = float(self.q), float(self.alpha), float(self.tolerance)
        method = Method(self.solver == "qhdh", KERNELS.index(self.kernel), *numbers)
        return InterpolatingLearner(n_inputs, budget, method, int(self.region_size))

    def restore_learner(self, state: dict[str, Any]) -> RBFLearner:
        try:
            require(state["n_inputs"] >= 1, "inputs")
            learner = self.new_learner(state["n_inputs"])
            learner.restore(state)
        except InputError:
            raise
        except MISFITS as error:
            raise InputError(
                f"the stored model is not a LocalRBF with solver {self.solver!r} ({error})"
            ) from None
        return learner

    def warm_up(self) -> None:
        inputs = np.indices((4, 4)).reshape(2, -1).T.astype(float, order="C")
        model = self.clone().partial_fit(inputs, inputs[:, 0]).fit(inputs, inputs[:, 0])
        learner = model.learners[0]
        correction = np.array([[1.0, 0.0, 0.0, 1.0]])
        learner.advance(inputs[:1].copy(), np.empty((1, learner.receipt_width)), correction)

    def _learner(self, target: Hashable | None) -> RBFLearner:
        return cast(RBFLearner, self.learners[self._place_of(target)])
