"""Tuned rules as a surface. Between rebuilds the boxes stand still, and each label moves the planes that fired."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from streamcell.operators.fuzzy import history as past
from streamcell.operators.fuzzy import stepping
from streamcell.operators.fuzzy.firing import PARTS, SLOPE, WIDTH, Array, from_table, to_table
from streamcell.operators.fuzzy.rebuilding import Built, finish, rebuild
from streamcell.operators.fuzzy.scaling import FRAME_HEIGHT, to_points
from streamcell.operators.fuzzy.training import train
from streamcell.operators.learning.factor import padded
from streamcell.operators.learning.kalman import new_covariances
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.refit import Job, Refit
from streamcell.operators.learning.states import checked, require
from streamcell.operators.learning.surface import Errors, Examples, Pace
from streamcell.operators.simd import aligned_zeros

MOST_RULES = 256
_FEWEST_LABELS = 24  # for a rebuild out of turn
_NO_RULES, _NO_TABLE = np.empty((0, 0, 0)), np.empty((0, 0, 0, 0))


class RuleSurface:
    def __init__(self, n_inputs: int, budget: int, max_rules: int) -> None:
        self.n_inputs, self._max_rules = n_inputs, max_rules
        self.history, self._ledger = past.new_history(n_inputs), np.zeros(past.LEDGER_SIZE)
        self.frame = np.zeros((FRAME_HEIGHT, n_inputs))
        self._built = np.zeros((1, n_inputs + 1, PARTS))
        """The rules before any label moved them, which the next rebuild can judge fairly."""
        self._table, self._support, self._covariances = _NO_TABLE, _NO_RULES, _NO_RULES
        self._rebuild: Refit[Built] | None = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays()[:6]) + self._built.nbytes

    @property
    def parts(self) -> int:
        return len(self._built)

    @property
    def is_built(self) -> bool:
        return len(self._support) > 0

    @property
    def rules(self) -> Array:
        return from_table(self._table, self.parts)

    @property
    def _learned(self) -> int:
        return int(self._ledger[past.LABELS])

    def handle(self) -> tuple[Any, ...]:
        return stepping.KERNELS.handle(self._arrays())

    def _arrays(self) -> tuple[Any, ...]:
        scratch = _scratch(threading.get_ident(), len(self._table), self.n_inputs)
        return self.frame, self._table, self._support, self._covariances, self.history, self._ledger, *scratch

    def examples(self) -> Examples:
        history = self.history[: self._learned]
        return Examples(history[:, past.INPUTS :], history[:, past.LABEL])

    def fit(self, points: Floats, labels: Floats, progress: Callable[[float], None]) -> Errors:
        frame, rules, error = train(points, labels, self._max_rules, progress)
        self.history, self._ledger = past.history_of(points, labels)
        self._install(finish(frame, 0.0, rules, points, to_points(points, frame)))
        return Errors(np.full(1, error), np.ones(1))

    def attend(self, pace: Pace) -> bool:
        self.history = past.with_room(self.history, self._learned)
        if not past.needs_attention(self.history, self._ledger):
            return False
        if self._rebuild is None:
            job = self._job()
            job["new_rows"] = (
                min(job["new_rows"], 4 * job["new_labels"]) if pace.is_replay else job["new_rows"]
            )
            self._rebuild = Refit(rebuild, job, int(self._ledger[past.DUE]), background=not pace.is_replay)
            return False
        self._install(self._rebuild.result())
        return True

    def refit(self, pace: Pace) -> None:
        if self._learned >= _FEWEST_LABELS:
            job = self._job()
            labels = max(job["new_labels"], min(self._learned // 2, 256), 16)
            self._install(
                rebuild(job | {"new_labels": labels, "new_rows": int(labels * pace.rows_per_label)})
            )

    def relabel(self, tick: float, change: float) -> bool:
        slot = past.find(self.history, self._ledger, tick)
        if slot >= 0:
            self.history[slot, past.LABEL] += change
        return slot >= 0

    def _job(self) -> Job:
        rules = {"rules": self._built, "frame": self.frame.copy(), "level": 0.0, "max_rules": self._max_rules}
        return past.start_rebuild(self.history, self._ledger) | rules

    def _install(self, built: Built) -> None:
        self.frame, self._built, self._support = built.frame, built.rules.astype(float), built.support
        self._built[:, -1, SLOPE] += built.level
        self._table = to_table(self._built, np.float64)
        self._covariances = new_covariances([stepping.FILTER_NOISE] * self.parts, self.n_inputs)
        self._rebuild, self._ledger[past.DUE] = None, 0

    def state(self) -> dict[str, Any]:
        return {
            "frame": self.frame,
            "built": self._built,
            "rules": self.rules if self.is_built else None,
            "support": self._support,
            "covariances": self._covariances,
            "ledger": self._ledger,
            "history": self.history[: self._learned],
            "rebuild": self._rebuild and self._rebuild.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        n_inputs, width = self.n_inputs, self.n_inputs + 1
        self.history, self._ledger = past.restore_history(state, n_inputs)
        self.frame = checked(state["frame"], (FRAME_HEIGHT, n_inputs), "scales")
        self._built = checked(state["built"], (None, width, PARTS), "rules")
        require(0 < self.parts <= MOST_RULES, "rules")
        if state["rules"] is not None or len(state["support"]):
            self._table = to_table(checked(state["rules"], self._built.shape, "rules"), np.float64)
            self._support = checked(state["support"], (self.parts, 2, n_inputs), "rules")
            self._covariances = checked(state["covariances"], (self.parts, width, padded(width)), "planes")
        if state["rebuild"]:
            job = state["rebuild"]["job"]
            checked(job["frame"], self.frame.shape, "rebuild")
            checked(job["rules"], self._built.shape, "rebuild")
            require(math.isfinite(job["level"]), "rebuild")
            self._rebuild = Refit.restore(
                rebuild, state["rebuild"] | {"job": job | {"max_rules": self._max_rules}}
            )
        if self.parts > self._max_rules:  # the setting has been lowered
            frame, rules, _ = train(*self.examples(), self._max_rules, lambda share: None)
            points = self.examples().points
            self._install(finish(frame, 0.0, rules, points, to_points(points, frame)))


@functools.lru_cache(maxsize=256)
def _scratch(_thread: int, blocks: int, n_inputs: int) -> tuple[Array, Array]:
    """Shared by the surfaces of one shape on one thread."""
    return aligned_zeros(1, blocks, 3, WIDTH), aligned_zeros(1 + blocks * WIDTH, padded(n_inputs + 1))
