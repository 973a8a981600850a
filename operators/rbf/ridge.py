"""The surface of the `ridge` solver: local Gaussian processes, and when their scales are learned again."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from streamcell.operators.learning.factor import WIDTH
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.records import flat, from_flat
from streamcell.operators.learning.refit import Job, Refit
from streamcell.operators.learning.states import checked, require
from streamcell.operators.learning.surface import Errors, Examples, Pace
from streamcell.operators.rbf import regions as r
from streamcell.operators.rbf import stepping
from streamcell.operators.rbf.basis import AMPLITUDE
from streamcell.operators.rbf.descent import settings_size
from streamcell.operators.rbf.forest import Forest, OtherBudget, scratch
from streamcell.operators.rbf.likelihood import CONFIDENCE
from streamcell.operators.rbf.tree import Region, describe
from streamcell.operators.rbf.tuning import tune, unsettled

# Counts of labels.
_FIRST_REFIT, _FIRST_TUNING = 6, 12
_LONGEST_INTERVAL = 32_768
_CHECK_INTERVAL = 128
_KEEP_ALL = 6000  # after which a falling share of the labels become nodes, down to a fifth

_SPARSE = 8  # rows a label, beyond which there is time to refit twice as often
_STEPS = 22  # of the optimiser, in each refit
_EXACT_REGIONS = 12  # beyond which the variance is estimated from the nearest node
_TABLE = Pace(0.0, True)


class RidgeSurface:
    def __init__(self, n_inputs: int, budget: int) -> None:
        self.n_inputs, self._budget = n_inputs, budget
        self.forest = Forest(n_inputs, budget)
        self._records = np.zeros(1, stepping.COUNTERS)
        self._settings = np.empty(0)
        self._refit: Refit[tuple[Floats, Floats]] | None = None
        # In labels learned: when the stream began or last changed, when the next refit starts, when the next stale
        # region is refreshed, and when to look for a change next. Beside them, the usual squared error.
        self._times = {
            "began": 0.0,
            "refit": _FIRST_REFIT,
            "refresh": math.inf,
            "check": math.inf,
            "error": 0.0,
        }
        self._publish(is_table=False)

    @property
    def nbytes(self) -> int:
        return self.forest.nbytes + self._settings.nbytes

    @property
    def parts(self) -> int:
        return self.forest.size

    @property
    def ranges(self) -> Floats:
        """The least and the greatest value of each input, among a sample of the nodes."""
        points = self.examples().points
        return np.column_stack([points.min(axis=0, initial=np.inf), points.max(axis=0, initial=-np.inf)])

    @property
    def _learned(self) -> int:
        return int(self._records[0]["learned"])

    def handle(self) -> tuple[Any, ...]:
        return stepping.KERNELS.handle(self._arrays())

    def _arrays(self) -> tuple[Any, ...]:
        forest = self.forest
        return self._records, forest.tree, forest.heap, forest.bases, scratch(self.n_inputs + 2 * WIDTH)

    def regions(self) -> list[Region]:
        tree = self.forest.tree[: self.forest.size].copy()
        return describe(tree, tree[:, r.COUNT].astype(int).tolist(), self.n_inputs)

    def examples(self) -> Examples:
        nodes = self.forest.sample(4096)
        return Examples(nodes[:, r.NODE_INPUTS :], nodes[:, r.NODE_LABEL])

    def fit(self, points: Floats, labels: Floats, progress: Callable[[float], None]) -> Errors:
        order, row = np.random.default_rng(0).permutation(len(labels)), 0
        points, labels = np.ascontiguousarray(points[order]), labels[order]
        while row < len(labels):
            self._publish(is_table=True)
            row = stepping.add_rows(self._arrays(), (points, labels), row)
            self.attend(_TABLE)
        self._refit_now(4 * _STEPS if len(labels) >= _FIRST_REFIT else 0)
        self._times |= {
            "began": max(len(labels) - 200, 0),
            "refit": len(labels) + min(max(len(labels) // 4, 6), 64),
        }
        self._publish(is_table=True)
        return self._left_out()

    def refit(self, pace: Pace) -> None:
        if self._learned >= _FIRST_REFIT:
            self._refit_now(2 * _STEPS if self._learned >= _FIRST_TUNING else 0)
            self._times["refit"] = min(
                self._times["refit"], self._learned + max(self._learned // 6, 2), self._learned + 500
            )
            self._publish(is_table=False)

    def _refit_now(self, steps: int) -> None:
        self._refit = None
        self._install(tune(self._job(steps)))
        while self.forest.refresh():
            pass

    def attend(self, pace: Pace) -> bool:
        times, counters, learned = self._times, self._records[0], self._learned
        was_tuned = counters["is_tuned"]
        self.forest.make_room()
        if learned >= counters["pause"]:
            if learned >= times["check"]:
                times["check"] = learned + _CHECK_INTERVAL
                if self._has_changed():
                    times["refit"], times["began"] = learned, max(times["began"], learned - 900)
                    self._settings = unsettled(self._settings)
            if self._refit is None and learned >= times["refit"] and times["refresh"] == math.inf:
                self._start_refit(pace)
            if self._refit is not None and learned >= self._refit.due:
                self._install(self._refit.result())
                self._refit = None
            if learned >= times["refresh"]:
                # In a large tree most regions split, and so refresh, before a slow pace reaches them.
                wait = 2 if learned >= times["refit"] else 2 + self.forest.size // 8
                times["refresh"] = (
                    learned + wait if self.forest.refresh() and self.forest.size > 1 else math.inf
                )
        self._publish(is_table=False)
        return bool(counters["is_tuned"] != was_tuned)

    def relabel(self, tick: float, change: float) -> bool:
        return self.forest.relabel(tick, change)

    def _has_changed(self) -> bool:
        """Whether the basis has stopped fitting, or inputs have left the bounds that it was made for."""
        error, usual = float(self._records[0]["error"]), self._times["error"]
        self._times["error"] = min(usual + (error - usual) / 8, 2 * error)
        return bool(self._records[0]["outside"] >= 8 or error > 4 * usual > 0)

    def _start_refit(self, pace: Pace) -> None:
        learned = self._learned
        age = learned - self._times["began"]
        growth = 0.3 if age < 1000 else 0.5 if age < 10_000 else 1
        # Time for the work at a thousand labels a second, but never so long that the result is out of date.
        shortest, wait = _FIRST_REFIT, min(age // 8 + 2, 256)
        if pace.is_replay:
            growth, wait = (2 if pace is _TABLE else 0.8), 1
        elif pace.rows_per_label > _SPARSE:
            growth, shortest, wait = growth / 2, 2, min(age // 64 + 1, 256)
        interval = min(max(int(age * growth), shortest), _LONGEST_INTERVAL)
        if learned < _FIRST_TUNING:
            wait = 0
        job = self._job(steps=_STEPS if wait else 0)
        self._refit = Refit(tune, job, learned + int(wait), background=bool(wait and not pace.is_replay))
        error = float(self._records[0]["error"])
        self._times |= {
            "refit": learned + interval,
            "check": learned + wait + 2 * _CHECK_INTERVAL,
            "error": error,
        }

    def _job(self, steps: int) -> Job:
        forest = self.forest
        chosen = [forest.nodes(region) for region in forest.active_regions(16)]
        return {
            "sample": forest.sample(2048),
            "nodes": np.concatenate(chosen),
            "counts": [len(nodes) for nodes in chosen],
            "basis": forest.bases[forest.generation].copy(),
            "settings": self._settings,
            "steps": steps,
        }

    def _install(self, result: tuple[Floats, Floats]) -> None:
        basis, self._settings = result
        self.forest.install(basis)
        self._times["refresh"] = self._learned
        self._records["outside"], self._records["is_tuned"] = 0, 1

    def _publish(self, is_table: bool) -> None:
        """Tell the kernels about the regions, and when to ask for attention next."""
        times, forest, counters = self._times, self.forest, self._records[0]
        start = times["refit"] if times["refresh"] == math.inf else math.inf
        counters["pause"] = min(
            start if self._refit is None else self._refit.due, times["refresh"], times["check"]
        )
        counters["limit"], counters["reach"], counters["generation"] = (
            forest.limit,
            forest.reach,
            forest.generation,
        )
        counters["is_exact"] = is_table or forest.size <= _EXACT_REGIONS
        counters["kept"] = max(_KEEP_ALL / (counters["learned"] + 1), 0.2)

    def _left_out(self) -> Errors:
        forest, errors, variances = self.forest, [], []
        prior = CONFIDENCE * forest.bases[forest.generation, AMPLITUDE]
        for region in forest.active_regions(64):
            missed, spread = forest.left_out(region)
            errors.append(missed)
            variances.append(spread * (forest.tree[region, r.ENERGY] + prior) / (len(missed) + CONFIDENCE))
        return Errors(np.concatenate(errors), np.concatenate(variances))

    def state(self) -> dict[str, Any]:
        return {
            "forest": self.forest.state(),
            "counters": flat(self._records),
            "settings": self._settings,
            "times": {name: float(time) for name, time in self._times.items()},
            "refit": None if self._refit is None else self._refit.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._records = from_flat(state["counters"], stepping.COUNTERS, 1, "counters")
        self._settings = self._checked_settings(state["settings"])
        self._times = {name: float(state["times"][name]) for name in self._times}
        require(0 <= self._records["learned"] < 2**53 and self._records["kept"] > 0, "counts")
        require(
            all(time >= 0 for time in self._times.values()) and self._times["began"] <= self._learned,
            "counts",
        )
        try:
            self.forest.restore(state["forest"])
        except OtherBudget:
            self.forest.refill(state["forest"])
            self._publish(is_table=False)
        if state["refit"] is not None:
            job, width = state["refit"]["job"], r.NODE_INPUTS + self.n_inputs
            checked(job["basis"], self.forest.bases.shape[1:], "refit", finite=False)
            self._checked_settings(job["settings"])
            require(
                len(checked(job["sample"], (None, width), "refit")) and job["steps"] in range(1000), "refit"
            )
            require(len(checked(job["nodes"], (None, width), "refit")) == sum(job["counts"]) > 0, "refit")
            self._refit = Refit.restore(tune, state["refit"])
        kept = self._records["kept"].item()
        self._publish(is_table=bool(self._records["is_exact"]))
        self._records["kept"] = kept

    def _checked_settings(self, settings: Any) -> Floats:
        return checked(settings, (settings_size(self.n_inputs) if len(settings) else 0,), "scales")
