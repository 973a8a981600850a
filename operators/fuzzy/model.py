"""The fuzzy approximator: a soft sensor made of rules that an engineer can read."""

import math
import sys
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast

import numpy as np

from streamcell.operators.fuzzy.history import INPUTS
from streamcell.operators.fuzzy.latent import FOLDS, DecidingLearner, RuleLearner, out_of_fold
from streamcell.operators.fuzzy.learner import TunedLearner
from streamcell.operators.fuzzy.migration import inherit
from streamcell.operators.fuzzy.net1 import Net1
from streamcell.operators.fuzzy.published.boxes import CUTTINGS
from streamcell.operators.fuzzy.published.learner import NetworkLearner
from streamcell.operators.fuzzy.published.net2 import MEMBERSHIPS
from streamcell.operators.fuzzy.sentences import Explanation, Firing, Rule
from streamcell.operators.fuzzy.surface import MOST_RULES, RuleSurface
from streamcell.operators.fuzzy.targets import class_codes, class_indexes, find_classes
from streamcell.operators.fuzzy.training import Progress
from streamcell.operators.learning.core import Kind
from streamcell.operators.learning.learner import DECISION, QUALITY, VALUE, Floats, is_finite
from streamcell.operators.learning.model import SampleModel, Table, r_squared
from streamcell.operators.learning.published import require_plain
from streamcell.operators.learning.restoring import MOST_COLUMNS
from streamcell.operators.learning.settings import require_choice, require_flag, require_number
from streamcell.operators.learning.setup import Setup
from streamcell.operators.learning.states import MISFITS, require
from streamcell.operators.learning.tables import as_labels, as_matrix, as_sample
from streamcell.operators.learning.tuning import Tuning
from streamcell.operators.learning.warm_up import exercise
from streamcell.stream.errors import InputError
from streamcell.stream.quality import QUALITY_NAMES

METHODS = ("tuned", "net2", "hlm")
FEWEST_ROWS = 10
MOST_INPUTS = 256
_USERS = dict.fromkeys(("eps", "membership"), ("net2",)) | dict.fromkeys(
    ("planes", "cutting", "fusion", "blend"), ("hlm",)
)
_USERS |= dict.fromkeys(("input_range", "output_range", "gains", "ramp"), ("tuned",))
_BUDGET = 64_000_000  # bytes, of which the archive of labels and the history of inputs take a share


class FuzzyApproximator(SampleModel):
    """Takagi-Sugeno rules, each one soft box and one plane. docs/fuzzy.md and `SampleModel` describe the settings.

    >>> X = np.random.default_rng(0).uniform(0, 10, (500, 2))
    >>> FuzzyApproximator().fit(X, 3 + 2 * X[:, 0]).rules()
    [Always, y = 3 + 2 * x0.]
    """

    kind = "FuzzyApproximator model"
    tuning = Tuning(value_reach=0.1, surface_handicap=0.05)

    def __init__(
        self,
        method: str = "tuned",
        *,
        max_rules: int = 32,
        eps: float = 0.05,
        membership: str = "gaussian",
        planes: int | None = None,
        cutting: str = "cshl",
        fusion: bool = True,
        blend: bool | None = None,
        latent: bool = False,
        classify: bool | None = None,
        dynamics: str = "auto",
        input_range: Table | None = None,
        output_range: Any = None,
        gains: Table | None = None,
        ramp: float = 0,
    ) -> None:
        require_choice("method", method, METHODS)
        require_choice("membership", membership, MEMBERSHIPS)
        require_choice("cutting", cutting, CUTTINGS)
        require_number("max_rules", max_rules, 1, MOST_RULES)
        require_number("planes", 1 if planes is None else planes, 1, MOST_RULES)
        require_number("eps", eps, 1e-9, 1)
        for name, flag in {"fusion": fusion, "latent": latent, "blend": blend, "classify": classify}.items():
            if flag is not None or name in ("fusion", "latent"):
                require_flag(name, flag)
        if classify and not latent:
            raise InputError("classes need a network that decides: set latent=True")
        self.method: str = method
        self.max_rules: int = max_rules
        self.latent: bool = latent
        self.classify: bool | None = classify
        self.eps, self.membership = eps, membership
        self.planes, self.cutting, self.fusion, self.blend = planes, cutting, fusion, blend
        super().__init__(dynamics, input_range, output_range, gains, ramp)
        self._refuse_idle("method", _USERS)

    # Training

    def fit(self, X: Any, y: Any, progress: Progress | None = None) -> Self:
        """Forget everything, then learn a table. `progress` is called with the share of the work done."""
        self._fit(X, y, progress or _ignore, wants_values=False)
        return self

    def fit_transform(self, X: Any, y: Any) -> Any:
        """Fit, and return `X` with values that have not seen their rows' labels, to train the next model on."""
        return self._appended(X, self._join(self._fit(X, y, _ignore, wants_values=True)))

    def _fit(self, X: Any, y: Any, progress: Progress, wants_values: bool) -> list[Floats]:
        inputs, input_names = as_matrix(X, None, "input")
        classes = find_classes(y, self.classify) if self.latent else None
        labels, target_names = self._table_labels(y, classes, len(inputs))
        _check_width(inputs.shape[1], MOST_INPUTS)
        setup = self.setup_for(inputs.shape[1], input_names)
        is_usable = is_finite(labels) & is_finite(inputs).all(axis=1, keepdims=True)
        has_folds = self.latent or wants_values
        fewest, found = FEWEST_ROWS * (1 + has_folds), min(is_usable.sum(axis=0), default=0)
        if found < fewest:
            raise InputError(
                f"too few rows: fit needs {fewest} whose inputs and label are all numbers, and there "
                + (
                    f"are {found}; add rows, or learn them one by one with partial_fit"
                    if found
                    else "is none"
                )
            )

        fits, done = labels.shape[1] * (1 + FOLDS * has_folds), 0

        def fit_rules(inputs: Floats, labels: Floats) -> RuleLearner:
            nonlocal done
            learner = self._fit_rules(inputs, labels, setup, lambda share: progress((done + share) / fits))
            done += 1
            progress(done / fits)
            return learner

        learners: list[RuleLearner] = []
        columns = []
        for column, rows in zip(labels.T, is_usable.T, strict=True):
            learner: RuleLearner
            if self.latent:
                learner, unseen = DecidingLearner.trained(fit_rules, inputs[rows], column[rows], classes)
            else:
                learner = fit_rules(inputs[rows], column[rows])
            learners.append(learner)
            if wants_values:
                columns.append(learner.query(inputs)[:, VALUE])
                columns[-1][rows] = (
                    unseen if self.latent else out_of_fold(fit_rules, inputs[rows], column[rows])
                )
        self._begin(learners, input_names, target_names, y)
        return columns

    def _table_labels(
        self, y: Any, classes: list[Any] | None, rows: int
    ) -> tuple[Floats, list[Hashable] | None]:
        try:
            return as_labels(class_indexes(y, classes) if classes else y, None, rows)
        except InputError as error:
            hint = "; for a target of classes, set latent=True" if "must be numbers" in str(error) else ""
            raise InputError(f"{error}{hint * (not self.latent)}") from None

    def _fit_rules(self, inputs: Floats, labels: Floats, setup: Setup, progress: Progress) -> RuleLearner:
        if self.method == "tuned":
            return TunedLearner.of_table(
                self._kind(inputs.shape[1]), self._suited(setup), inputs, labels, progress
            )
        return NetworkLearner.trained(inputs, labels, self.get_params(), progress)

    def predict_learn(self, X: Any, y: Any, delay: int = 0, return_std: bool = False) -> Any:
        return super().predict_learn(
            X, class_codes(y, self.classes) if self.classes else y, delay, return_std
        )

    def learn_one(self, x: Mapping[Any, Any], y: Any) -> None:
        if self.classes:
            self.predict_learn([as_sample(x)], [y])
        else:
            super().learn_one(x, y)

    # The virtual feature and its rules

    def transform(self, X: Any) -> Any:
        """`X` with the virtual feature as its last column. In a data frame it is named "virtual"."""
        return self._appended(X, self.predict(X))

    def set_output(self, *, transform: str | None = None) -> Self:
        """For scikit-learn's pipelines. There is nothing to set: a data frame comes back as one."""
        return self

    def _appended(self, X: Any, values: Floats) -> Any:
        pandas = sys.modules.get("pandas")
        if not pandas or not isinstance(X, pandas.DataFrame):
            return np.column_stack([self._inputs(X)[0], values])
        names = (
            ["virtual"] if values.ndim == 1 else [f"virtual_{self._title(k)}" for k in range(values.shape[1])]
        )
        if taken := [name for name in names if name in X.columns]:
            raise InputError(f"X already has a column named {taken[0]!r}; rename it")
        return X.assign(**dict(zip(names, values.reshape(len(X), len(names)).T, strict=True)))

    def rules(self, target: Hashable | None = None) -> list[Rule]:
        """The rules as they are now. Each prints as one sentence. With several targets, name one or get all."""
        places = range(len(self.learners)) if target is None else [self._place_of(target)]
        names = self.input_names or [f"x{column}" for column in range(self._n_inputs)]
        return [rule for place in places for rule in self._learner(place).rules(names, self._title(place))]

    def explain(self, x: Any, target: Hashable | None = None) -> Explanation:
        """Which rules fire for one sample (a dict or a row), and what each gives. Changes nothing."""
        x = as_sample(x)
        sample = self._inputs([x] if isinstance(x, Mapping) or np.ndim(x) == 1 else x)[0]
        if len(sample) != 1:
            raise InputError(f"explain takes one sample, not {len(sample)}")
        if not self.learners:
            return Explanation(None, "warming_up", ())
        learner = self._learner(self._place_of(target))
        answer = learner.query(sample)[0]
        quality = QUALITY_NAMES[int(answer[QUALITY])]
        if math.isnan(answer[VALUE]):
            return Explanation(None, quality, ())
        (weights, values), rules = learner.fired(sample), self.rules(target)
        strongest_first = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        firings = tuple(Firing(rules[k], float(weights[k]), float(values[k])) for k in strongest_first)
        return Explanation(float(answer[VALUE]), quality, firings)

    def _title(self, place: int) -> Hashable:
        """What rules and columns call a target."""
        return self.target_names[place] if self.target_names else f"y{place}" if self.learners[1:] else "y"

    def _learner(self, place: int) -> RuleLearner:
        return cast(RuleLearner, self.learners[place])

    # NET1

    @property
    def decides(self) -> bool:
        return bool(self.latent)

    @property
    def classes(self) -> list[Any] | None:
        """What NET1 chooses among, or None if it gives numbers or there is no NET1."""
        return getattr(self.learners[0], "classes", None) if self.learners else None

    def decide(self, X: Any) -> Any:
        """NET1's decision from the inputs and the virtual feature: numbers, or classes with None for none."""
        if not self.latent or not self.learners:
            raise InputError("there is no NET1 to decide: fit a FuzzyApproximator(latent=True) first")
        decisions = self._column(self._query(X), DECISION)
        if not self.classes:
            return decisions
        if np.isfinite(decisions).all():
            return np.array(self.classes)[decisions.astype(np.intp)]
        return np.array([*self.classes, None], object)[np.nan_to_num(decisions, nan=-1).astype(np.intp)]

    def score(self, X: Any, y: Any) -> float:
        """R squared; with NET1, that of its decisions, or the share of classes that it gets right."""
        if not self.latent:
            return super().score(X, y)
        decisions = self._column(self._query(X), DECISION)
        labels = self._table_labels(y, self.classes, len(decisions))[0]
        if not self.classes:
            return r_squared(decisions, labels)
        misses = labels - decisions.reshape(labels.shape)
        return float(np.mean(misses[~np.isnan(misses)] == 0))

    # Learners

    def _kind(self, n_inputs: int) -> Kind:
        tuning = replace(self.tuning, warm_labels=10 + min(n_inputs, 40))
        return Kind(partial(RuleSurface, max_rules=int(self.max_rules)), tuning, _BUDGET)

    def _suited(self, setup: Setup) -> Setup:
        """NET1 takes the inputs as they are, so its latent feature must too."""
        return replace(setup, dynamics=False) if self.latent else setup

    def new_learner(self, n_inputs: int, setup: Setup | None = None) -> RuleLearner:
        setup = setup or Setup()
        _check_width(n_inputs, MOST_COLUMNS if self.method == "tuned" and setup.dynamics else MOST_INPUTS)
        if self.latent and self.learners:
            return self.restore_learner(self.learners[0].state(), setup)
        if self.latent:
            raise InputError("NET1 cannot start from nothing: fit it on a table, or use train fuzzy --latent")
        if self.method == "tuned":
            return TunedLearner.new(self._kind(n_inputs), n_inputs, setup)
        require_plain(setup, self.method)
        return NetworkLearner(n_inputs, self.get_params())

    def restore_learner(
        self, state: dict[str, Any], setup: Setup | None = None, columns: list[int] | None = None
    ) -> RuleLearner:
        try:
            if "approximator" not in state:
                stored = (
                    len(state["core"]["columns"]) if "core" in state else state["history"].shape[1] - INPUTS
                )
                _check_width(stored, MOST_COLUMNS if "core" in state else MOST_INPUTS)
                if "network" not in state:
                    kind = self._kind(len(columns or ()) or stored)
                    return self._restore_layered(TunedLearner, kind, inherit, state, setup, columns)
                require_plain(setup or Setup(), state["settings"]["method"], columns)
                return NetworkLearner.restore(state, FuzzyApproximator(**state["settings"]).get_params())
            if columns or (setup and setup.share):
                raise InputError("a model with a latent feature can neither be shared nor change its inputs")
            suited = replace(setup or Setup(), dynamics=False)
            approximator, classes = self.restore_learner(state["approximator"], suited), state["classes"]
            require(classes is None or classes == find_classes(classes, classify=True), "classes")
            teacher, decider = (
                Net1.restore(state[name], approximator.n_inputs + 1, len(classes or ()))
                for name in ("teacher", "decider")
            )
        except InputError:
            raise
        except MISFITS as error:
            raise InputError(
                f"the stored rules are incomplete ({error!r}); restore the model from a copy"
            ) from None
        return DecidingLearner(approximator, teacher, decider, classes)

    def warm_up(self) -> None:
        inputs = np.sin(np.arange(160.0).reshape(80, 2) ** 2)
        plain = FuzzyApproximator(
            self.method, **{name: getattr(self, name) for name in _USERS if _USERS[name] != ("tuned",)}
        )
        if self.method == "tuned":
            exercise(plain.new_learner(2), plain.restore_learner)
        plain.partial_fit(inputs, np.abs(inputs[:, 0])).rules()
        for learner in self.learners if self.latent else ():
            sample, label = np.zeros((1, self._n_inputs)), np.array([[1.0, 0.0, 0.0, math.nan]])
            self.restore_learner(learner.state()).advance(sample, np.empty((1, learner.context_width)), label)


def _check_width(n_inputs: int, most: int) -> None:
    if not 1 <= n_inputs <= most:
        hint = f", or let a stream choose among up to {MOST_COLUMNS:,}" * (1 <= n_inputs <= MOST_COLUMNS)
        raise InputError(f"a fuzzy model takes 1 to {most:,} inputs, not {n_inputs:,}; choose some{hint}")


def _ignore(_share: float) -> None:
    pass
