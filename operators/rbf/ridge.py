"""The learner of the `ridge` solver. Its kernel does the work of each sample, and returns here for the rest."""

import math
from typing import Any

import numpy as np

from streamcell.operators.learning.guard import HELD_COUNT, are_plausible, new_guard, prime
from streamcell.operators.learning.learner import (
    ANSWER_WIDTH,
    INPUTS,
    LABEL,
    RECEIPT,
    REPLACES,
    ROW,
    SCHEDULE_WIDTH,
    VALUE,
    Floats,
)
from streamcell.operators.learning.refit import Job, Refit
from streamcell.operators.learning.states import checked, require
from streamcell.operators.learning.waiting import WaitingLabels
from streamcell.operators.rbf import features as f
from streamcell.operators.rbf import regions as r
from streamcell.operators.rbf import stepping
from streamcell.operators.rbf import tracker as t
from streamcell.operators.rbf.basis import AMPLITUDE, HIGH, LOW, columns
from streamcell.operators.rbf.descent import settings_size
from streamcell.operators.rbf.factor import WIDTH
from streamcell.operators.rbf.likelihood import CONFIDENCE
from streamcell.operators.rbf.relevance import relevance
from streamcell.operators.rbf.stepping import FIRST_REFIT, LEARNED
from streamcell.operators.rbf.surface import Surface, scratch
from streamcell.operators.rbf.tree import Region, describe
from streamcell.operators.rbf.tuning import tune, unsettled

_NOTHING = np.empty((0, SCHEDULE_WIDTH))

# Counts of labels.
_FIRST_TRACKING = 12
_LONGEST_INTERVAL = 32_768
_CHECK_INTERVAL = 128
_KEEP_ALL = 6000  # after which a falling share of the labels become nodes, down to a fifth

_SPARSE = 8  # rows a label, beyond which there is time to refit twice as often
_STEPS = 22  # of the optimiser, in each refit
_EXACT_REGIONS = 12  # beyond which a stream estimates the surface's variance from the nearest node


class RidgeLearner:
    def __init__(self, n_inputs: int, budget: int) -> None:
        self.n_inputs = n_inputs
        self._plan = f.plan_for(n_inputs)
        self.receipt_width = INPUTS + n_inputs + t.receipt_width(self._plan)
        reserved = 24 * min(self.receipt_width, 180) ** 2 + 1000 * n_inputs
        self.surface = Surface(n_inputs, budget - reserved)
        self._guard = new_guard(self.receipt_width)
        self._tracker = t.new_tracker(self._plan)
        self._regressions = np.empty(0)
        self._counters = np.zeros(stepping.RANGES + 2 * n_inputs)
        self._counters[stepping.TICK] = 1
        self.ranges[:] = np.inf, -np.inf
        self._settings = np.empty(0)
        self._refit: Refit[tuple[Floats, Floats]] | None = None
        # In labels learned: when the stream began or last changed, when the next refit starts, when the next stale
        # region is refreshed, and when to look for a change next. Beside them, the surface's usual squared error.
        self._times: dict[str, float] = {
            "began": 0,
            "refit": FIRST_REFIT,
            "refresh": math.inf,
            "check": math.inf,
            "error": 0.0,
        }
        self._publish()

    @property
    def ranges(self) -> Floats:
        """The least and the greatest value learned of each input."""
        return self._counters[stepping.RANGES :].reshape(-1, 2)

    @property
    def nbytes(self) -> int:
        arrays = (self._guard, self._tracker, self._regressions, self._counters, self._settings)
        return self.surface.nbytes + sum(array.nbytes for array in arrays)

    @property
    def parts(self) -> int:
        return self.surface.size

    @property
    def labels_learned(self) -> int:
        return int(self._counters[LEARNED])

    @property
    def labels_held(self) -> int:
        return int(self._guard[HELD_COUNT])

    def advance(self, inputs: Floats, receipts: Floats, schedule: Floats) -> Floats:
        answers = np.empty((len(inputs), ANSWER_WIDTH))
        sample, entry, as_new = 0, 0, -1
        while True:
            stop, sample, entry = self._run(
                inputs, receipts, schedule, answers, stepping.ADVANCE, sample, entry, as_new
            )
            if stop == stepping.FINISHED:
                return answers
            if stop != stepping.CORRECTION:
                self._maintain(stop == stepping.FULL)
            elif self._correct(receipts[int(schedule[entry, RECEIPT])], *schedule[entry, [REPLACES, LABEL]]):
                entry += 1
            else:
                as_new = entry

    def query(self, inputs: Floats) -> Floats:
        answers = np.empty((len(inputs), ANSWER_WIDTH))
        self._run(inputs, _NOTHING, _NOTHING, answers, stepping.QUERY, 0, 0, -1)
        return answers

    def values(self, inputs: Floats) -> Floats:
        """The values of `query`, without the cost of their deviations."""
        answers = np.empty((len(inputs), ANSWER_WIDTH))
        self._run(inputs, _NOTHING, _NOTHING, answers, stepping.VALUES_ONLY, 0, 0, -1)
        return answers[:, VALUE]

    def fit(self, inputs: Floats, labels: Floats) -> None:
        """Learn a finite table as a new learner. Its rows share one row number: their order means nothing."""
        self._counters[[stepping.NEXT_ROW, stepping.TICK]] = -1, 0
        tame = np.flatnonzero(are_plausible(labels))
        order = np.random.default_rng(0).permutation(tame)
        for rows in np.array_split(order, len(order) // 4096 + 1):
            WaitingLabels.none(self).advance(self, inputs[rows], labels[rows], 0)
        self._counters[[stepping.NEXT_ROW, stepping.TICK]] = 0, 1
        learned = self.labels_learned
        self._refit = None
        self._install(tune(self._job(steps=4 * _STEPS if learned >= FIRST_REFIT else 0)))
        while self.surface.refresh():
            pass
        self._calibrate()
        prime(self._guard, labels[tame], self._tracker[t.USUAL_VARIANCE], len(labels) - len(tame))
        if learned >= _FIRST_TRACKING:
            self._start_tracking()
        self._tracker[t.MEMORY :][[f.HAS_HISTORY, f.LAST_ROW]] = 0, -np.inf
        self._times |= {"began": max(learned - 200, 0), "refit": learned + min(max(learned // 4, 6), 64)}
        self._publish()

    def regions(self) -> list[Region]:
        tree = self.surface.tree[: self.surface.size].copy()
        return describe(tree, tree[:, r.COUNT].astype(int).tolist(), self.n_inputs)

    def relevance(self) -> Floats:
        return relevance(self.values, self.surface.sample(500)[:, r.NODE_INPUTS :])

    def _scratch(self) -> Floats:
        return scratch(self.receipt_width + 2 * WIDTH)

    def _run(self, *arguments: Any) -> tuple[int, int, int]:
        surface = self.surface
        return stepping.run(
            self._counters, surface.tree, surface.heap, surface.bases, self._guard, self._tracker, self._plan,
            self._regressions, self._scratch(), *arguments,
        )  # fmt: skip

    def _maintain(self, is_full: bool) -> None:
        times, learned = self._times, self.labels_learned
        if is_full:
            self.surface.make_room()
        if learned >= self._counters[stepping.PAUSE]:
            if learned >= _FIRST_TRACKING and not len(self._regressions):
                self._start_tracking()
            if learned >= times["check"]:
                times["check"] = learned + _CHECK_INTERVAL
                if self._has_changed():
                    times["refit"], times["began"] = learned, max(times["began"], learned - 900)
                    self._settings = unsettled(self._settings)
            if self._refit is None and learned >= times["refit"] and times["refresh"] == math.inf:
                self._start_refit()
            if self._refit is not None and learned >= self._refit.due:
                self._install(self._refit.result())
                self._refit = None
            if learned >= times["refresh"]:
                # In a large tree most regions split, and so refresh, before a slow pace reaches them.
                pace = 2 if learned >= times["refit"] else 2 + self.surface.size // 8
                times["refresh"] = learned + pace if self.surface.refresh() else math.inf
        self._publish()

    def _start_tracking(self) -> None:
        nodes, inputs = self.surface.sample(1000), slice(r.NODE_INPUTS, None)
        bounds = columns(self.surface.bases[self.surface.generation])[[LOW, HIGH], : self.n_inputs]
        bounded = np.clip(nodes[:, inputs], *bounds)
        self._regressions = t.new_regressions(self._plan, bounded, nodes[:, r.NODE_LABEL])

    def _has_changed(self) -> bool:
        """Whether the basis has stopped fitting, or inputs have left the bounds that it was made for."""
        error, usual = self._tracker[t.SURFACE_ERROR], self._times["error"]
        self._times["error"] = min(usual + (error - usual) / 8, 2 * error)
        return bool(self._counters[stepping.OUTSIDE] >= 8 or error > 4 * usual > 0)

    def _start_refit(self) -> None:
        learned = self.labels_learned
        age = learned - self._times["began"]
        growth = 0.3 if age < 1000 else 0.5 if age < 10_000 else 1
        # Time for the work at a thousand labels a second, but never so long that the result is out of date.
        shortest, wait = FIRST_REFIT, min(age // 8 + 2, 256)
        if not self._counters[stepping.TICK]:
            growth = 2
        elif self._counters[stepping.NEXT_ROW] > _SPARSE * learned:
            growth, shortest, wait = growth / 2, 2, min(age // 64 + 1, 256)
        interval = min(max(int(age * growth), shortest), _LONGEST_INTERVAL)
        if learned < _FIRST_TRACKING:
            wait = 0
        job = self._job(steps=_STEPS if wait else 0)
        self._refit = Refit(
            tune, job, learned + int(wait), background=bool(wait and self._counters[stepping.TICK])
        )
        error = float(self._tracker[t.SURFACE_ERROR])
        self._times |= {
            "refit": learned + interval,
            "check": learned + wait + 2 * _CHECK_INTERVAL,
            "error": error,
        }

    def _job(self, steps: int) -> Job:
        surface = self.surface
        chosen = [surface.nodes(region) for region in surface.active_regions(16)]
        return {
            "sample": surface.sample(2048),
            "nodes": np.concatenate(chosen),
            "counts": [len(nodes) for nodes in chosen],
            "basis": surface.bases[surface.generation].copy(),
            "settings": self._settings,
            "steps": steps,
        }

    def _install(self, result: tuple[Floats, Floats]) -> None:
        basis, self._settings = result
        self.surface.install(basis)
        self._times["refresh"] = self.labels_learned
        self._counters[stepping.OUTSIDE] = 0

    def _publish(self) -> None:
        """Tell the kernel about the surface, and when to return next."""
        times, surface = self._times, self.surface
        start = times["refit"] if times["refresh"] == math.inf else math.inf
        pause = min(start if self._refit is None else self._refit.due, times["refresh"], times["check"])
        kept = max(_KEEP_ALL / (self.labels_learned + 1), 0.2) if self._counters[stepping.TICK] else 1
        is_exact = surface.size <= _EXACT_REGIONS or (
            self._counters[stepping.TICK] and not self._tracker[t.SCORED]
        )
        settings = pause, surface.limit, surface.reach, surface.generation, is_exact, kept
        self._counters[stepping.PAUSE : stepping.KEPT + 1] = settings

    def _calibrate(self) -> None:
        """Stretch the deviations until 95% of the errors on left-out nodes lie within the interval."""
        surface, scores, variances = self.surface, [], []
        for region in surface.active_regions(64):
            errors, spread = surface.left_out(region)
            prior = CONFIDENCE * surface.bases[surface.generation, AMPLITUDE]
            variances.append(spread * (surface.tree[region, r.ENERGY] + prior) / (len(errors) + CONFIDENCE))
            scores.append(np.abs(errors) / np.sqrt(variances[-1]))
        self._tracker[t.USUAL_VARIANCE] = np.concatenate(variances).mean()
        if self.labels_learned >= 20:
            self._tracker[t.STRETCH] = np.log(
                np.clip(np.quantile(np.concatenate(scores), 0.95) / 1.96, 0.3, 5)
            )

    def _correct(self, receipt: Floats, old: float, new: float) -> bool:
        """Replace a label that was learned. False if it was held, or is not a node."""
        serial = self.surface.relabel(receipt[ROW], old, new)
        if serial < 0:
            return False
        own, since = receipt[INPUTS + self.n_inputs :], self.labels_learned - 1 - serial
        t.relabel(self._tracker, self._plan, self._regressions, own, since, old, new)
        if self._tracker[t.SCORED]:
            t.solve_due(self._tracker, self._plan, self._regressions, self._scratch())
        return True

    def state(self) -> dict[str, Any]:
        return {
            "n_inputs": self.n_inputs,
            "surface": self.surface.state(),
            "counters": self._counters,
            "guard": self._guard,
            "tracker": self._tracker,
            "regressions": self._regressions,
            "settings": self._settings,
            "times": {name: float(time) for name, time in self._times.items()},
            "refit": None if self._refit is None else self._refit.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.surface.restore(state["surface"])
        self._counters = checked(state["counters"], self._counters.shape, "counters", finite=False)
        self._guard = checked(state["guard"], self._guard.shape, "held labels", finite=False)
        self._tracker = checked(state["tracker"], self._tracker.shape, "weights", finite=False)
        is_tracking = len(state["regressions"]) or self._tracker[t.SCORED] != 0
        shape = (t.regressions_size(self._plan) if is_tracking else 0,)
        self._regressions = checked(state["regressions"], shape, "weights", finite=False)
        self._settings = self._checked_settings(state["settings"])
        self._times = {name: float(state["times"][name]) for name in self._times}
        require(
            all(time >= 0 for time in self._times.values()) and self._times["began"] <= self.labels_learned,
            "counts",
        )
        require(np.isfinite(self._counters[: stepping.PAUSE]).all(), "counts")
        if state["refit"] is not None:
            job, width = state["refit"]["job"], r.NODE_INPUTS + self.n_inputs
            checked(job["basis"], self.surface.bases.shape[1:], "refit", finite=False)
            self._checked_settings(job["settings"])
            require(
                len(checked(job["sample"], (None, width), "refit")) and job["steps"] in range(1000), "refit"
            )
            require(len(checked(job["nodes"], (None, width), "refit")) == sum(job["counts"]) > 0, "refit")
            self._refit = Refit.restore(tune, state["refit"])
        require(self._counters[stepping.LIMIT] == self.surface.limit, "counters")
        require(self._counters[stepping.GENERATION] == self.surface.generation, "counters")

    def _checked_settings(self, settings: Any) -> Floats:
        return checked(settings, (settings_size(self.n_inputs) if len(settings) else 0,), "scales")
