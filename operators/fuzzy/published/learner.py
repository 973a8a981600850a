"""A published network as a stream's learner. It changes only when it is rebuilt from the history."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from streamcell.operators.fuzzy import history as past
from streamcell.operators.fuzzy.published.hlm import Hlm
from streamcell.operators.fuzzy.published.layers import Network
from streamcell.operators.fuzzy.published.net2 import Net2
from streamcell.operators.fuzzy.sentences import Rule
from streamcell.operators.learning import published as guard
from streamcell.operators.learning.learner import HELD, LEARNED, QUALITY, ROW, RULE, VALUE, Floats
from streamcell.operators.learning.published import INPUTS, PublishedLearner
from streamcell.operators.learning.refit import Refit
from streamcell.operators.learning.states import checked, require
from streamcell.stream.quality import EXTRAPOLATING, GOOD


def fit_network(
    inputs: Floats, labels: Floats, settings: dict[str, Any], progress: Callable[[float], None]
) -> Network:
    """`settings` are a `FuzzyApproximator`'s."""
    if settings["method"] == "net2":
        return Net2.fit(inputs, labels, settings["eps"], settings["membership"])
    names = ("max_rules", "planes", "cutting", "fusion", "blend")
    return Hlm.fit(inputs, labels, **{name: settings[name] for name in names}, progress=progress)


def _rebuild(settings: dict[str, Any], job: dict[str, Any]) -> Network:
    history = job["history"]
    return fit_network(history[:, INPUTS:], history[:, past.LABEL], settings, lambda share: None)


class NetworkLearner(PublishedLearner):
    """Until its first network is built, it serves the mean label."""

    _rows_ahead = 256

    def __init__(self, n_inputs: int, settings: dict[str, Any]) -> None:
        self.network: Network | None = None
        super().__init__(n_inputs)
        self._settings = settings
        self._history, self._ledger = past.new_history(n_inputs), np.zeros(past.LEDGER_SIZE)
        self._rows = 0.0
        self._rebuild: Refit[Network] | None = None

    @classmethod
    def trained(
        cls, inputs: Floats, labels: Floats, settings: dict[str, Any], progress: Callable[[float], None]
    ) -> Self:
        self = cls(inputs.shape[1], settings)
        self.network = fit_network(inputs, labels, settings, progress)
        self._history, self._ledger = past.history_of(inputs, labels)
        guard.prime(self._guard, labels, float(labels.var()))
        return self

    @property
    def nbytes(self) -> int:
        arrays = vars(self.network).values() if self.network else ()
        return self._history.nbytes + sum(getattr(array, "nbytes", 0) for array in arrays)

    @property
    def parts(self) -> int:
        return self.network.parts if self.network else 0

    @property
    def labels_learned(self) -> int:
        return int(self._ledger[past.LABELS])

    def _take(self, context: Floats, label: float, replaces: float) -> tuple[int, bool]:
        network, self._ledger[past.ROWS] = self.network, self._rows
        verdict = guard.screen(self._guard, context, label)
        if verdict == guard.CONFIRMED:
            self._remember(self._guard[guard.HELD_CONTEXT :], float(self._guard[guard.HELD_LABEL]), True)
        if verdict != guard.HELD:
            self._remember(context, label, not math.isnan(replaces))
        return HELD if verdict == guard.HELD else LEARNED, network is None or network is not self.network

    def _remember(self, context: Floats, label: float, may_correct: bool) -> None:
        if may_correct and (slot := past.find(self._history, self._ledger, context[ROW])) >= 0:
            self._history[slot, past.LABEL] = label
            return
        past.remember(self._history, self._ledger, context[ROW], context[INPUTS:], label)
        self._history = past.with_room(self._history, self.labels_learned)
        if not past.needs_attention(self._history, self._ledger):
            return
        if self._rebuild:
            self.network, self._rebuild, self._ledger[past.DUE] = self._rebuild.result(), None, 0
        else:
            job = past.start_rebuild(self._history, self._ledger)
            self._rebuild = Refit(partial(_rebuild, self._settings), job, int(self._ledger[past.DUE]))

    def query(self, inputs: Floats, horizons: Floats | None = None) -> Floats:
        answers, is_usable = self._no_answers(inputs)
        if self.network:
            values, strongest, is_outside = self.network.answer(inputs[is_usable])
            answers[is_usable, VALUE], answers[is_usable, RULE] = values, strongest
            answers[is_usable, QUALITY] = np.where(is_outside, EXTRAPOLATING, GOOD)
        elif self.labels_learned:
            answers[is_usable, VALUE] = self._history[: self.labels_learned, past.LABEL].mean()
        return answers

    def rules(self, input_names: Sequence[Hashable], target_name: Hashable) -> list[Rule]:
        if not self.network:
            return []
        strongest = self.network.answer(self._history[: self.labels_learned, INPUTS:])[1]
        return self.network.rules(
            input_names, target_name, np.bincount(strongest, minlength=self.parts) / len(strongest)
        )

    def fired(self, sample: Floats) -> tuple[Floats, Floats]:
        """Each rule's weight and value for one sample, which is a matrix of one row."""
        if not self.network:
            return np.empty(0), np.empty(0)
        points, weights = self.network.points(sample), np.zeros((1, self.parts))
        self.network.run(points, weights)
        return weights[0], self.network.in_units(self.network.rule_values(points[0]))

    def state(self) -> dict[str, Any]:
        self._ledger[past.ROWS] = self._rows
        return {
            "settings": self._settings,
            "network": self.network and self.network.state(),
            "ledger": self._ledger,
            "history": self._history[: self.labels_learned],
            "guard": self._guard,
            "rebuild": self._rebuild and self._rebuild.state(),
        }

    @classmethod
    def restore(cls, state: dict[str, Any], settings: dict[str, Any]) -> Self:
        n_inputs = state["history"].shape[1] - INPUTS
        self = cls(n_inputs, settings)
        self._history, self._ledger = past.restore_history(state, n_inputs)
        self._rows = self._ledger[past.ROWS]
        self._guard = checked(state["guard"], self._guard.shape, "held labels", finite=False)
        if state["network"]:
            self.network = (Net2 if self._settings["method"] == "net2" else Hlm)(**state["network"])
            require(self.network.planes.shape[1] == n_inputs + 1, "planes")
        if state["rebuild"]:
            self._rebuild = Refit.restore(partial(_rebuild, settings), state["rebuild"])
        return self
