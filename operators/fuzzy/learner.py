"""Tuned rules as a stream's learner."""

import functools
import math
import threading
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from streamcell.operators.fuzzy import online_update
from streamcell.operators.fuzzy.descent import fire
from streamcell.operators.fuzzy.filters import LEVEL_DOUBT, SLOPE_DOUBT, padded
from streamcell.operators.fuzzy.firing import (
    PARTS,
    SLOPE,
    WEIGHT,
    WIDTH,
    Array,
    boxes_of,
    from_table,
    to_table,
)
from streamcell.operators.fuzzy.history import (
    DUE,
    LABELS,
    LABELS_AT_START,
    LEDGER_SIZE,
    RECENT,
    history_of,
    needs_attention,
    new_history,
    restore_history,
    start_rebuild,
    with_room,
)
from streamcell.operators.fuzzy.reading import read_rules, served_rules
from streamcell.operators.fuzzy.rebuilding import Built, finish, rebuild
from streamcell.operators.fuzzy.scaling import FRAME_HEIGHT, reach_of, to_points
from streamcell.operators.fuzzy.sentences import Rule
from streamcell.operators.fuzzy.serving import (
    ALL_MIX,
    AS_BUILT,
    BACKLOG,
    FOLLOWERS,
    FORECASTS,
    GAINS,
    HIGHEST,
    IS_BUILT,
    LAST,
    LAST_ROW,
    LEVEL,
    LINE,
    LOWEST,
    MIX,
    NOTES_SIZE,
    POINT,
    PRODUCTS,
    REACH,
    SCORED,
    SHARED,
    SLOW_DRIFT,
    SQUARED_ERROR,
    STEADY,
    STEADY_MIX,
    Sensor,
)
from streamcell.operators.fuzzy.training import Progress, train
from streamcell.operators.learning.guard import HELD_COUNT, are_plausible, new_guard, prime
from streamcell.operators.learning.learner import ANSWER_WIDTH, INPUTS, Floats
from streamcell.operators.learning.refit import Refit
from streamcell.operators.learning.states import checked, require
from streamcell.operators.simd import aligned_zeros

MOST_RULES = 256

_CATCH_UP = 250_000  # numbers in one covariance, times labels
_NOTHING = np.empty((0, 0))


class TunedLearner:
    def __init__(self, n_inputs: int, max_rules: int) -> None:
        self.n_inputs, self._max_rules = n_inputs, max_rules
        self.receipt_width = INPUTS + n_inputs + online_update.OWN_COLUMNS
        self._history = new_history(n_inputs)
        self._guard = new_guard(self.receipt_width)
        self._rebuild: Refit[Built] | None = None
        mixes, notes = np.zeros((PRODUCTS + FORECASTS, WIDTH)), np.zeros(NOTES_SIZE)
        mixes[:PRODUCTS, LINE] = 1
        notes[LOWEST : LAST_ROW + 1] = math.inf, -math.inf, 1.0, -1.0
        self._sensor = Sensor(
            np.zeros((FRAME_HEIGHT, n_inputs)),
            _empty_table(n_inputs),
            np.zeros((1, 2, n_inputs)),
            np.zeros((SHARED + 1, padded(n_inputs))),
            np.zeros((0, n_inputs + 1, padded(n_inputs))),
            mixes,
            notes,
            np.zeros(LEDGER_SIZE),
        )

    @classmethod
    def trained(cls, inputs: Floats, labels: Floats, max_rules: int, progress: Progress) -> Self:
        """A learner that serves exactly the rules trained on this table, until labels show a better mix."""
        is_plausible = are_plausible(labels)
        inputs, labels = inputs[is_plausible], labels[is_plausible]
        frame, rules, error = train(inputs, labels, max_rules, progress)
        self, level = cls(inputs.shape[1], max_rules), float(labels.mean())
        self._history, self._sensor.ledger[:] = history_of(inputs, labels)
        prime(self._guard, labels, error**2, len(is_plausible) - len(labels))
        rules[:, -1, SLOPE] -= level
        self._install(finish(frame, level, rules, inputs, to_points(inputs, frame), labels))
        mixes, notes = self._sensor.mixes, self._sensor.notes
        mixes[:PRODUCTS] = np.arange(WIDTH) == AS_BUILT
        mixes[PRODUCTS:, :FORECASTS] = 1 + np.diag(np.arange(FORECASTS) != AS_BUILT)
        notes[SCORED], notes[SQUARED_ERROR] = 20, error**2
        return self

    @property
    def nbytes(self) -> int:
        shared = 0 if self._sensor.notes[IS_BUILT] else self._sensor.table.nbytes
        return sum(array.nbytes for array in (*self._sensor, self._history, self._guard)) - shared

    @property
    def parts(self) -> int:
        return len(self._sensor.support)

    @property
    def labels_learned(self) -> int:
        return int(self._sensor.ledger[LABELS])

    @property
    def labels_held(self) -> int:
        return int(self._guard[HELD_COUNT])

    @property
    def usual_error(self) -> float:
        """The RMSE of recent values as they were served; after `fit`, that on the validation rows."""
        return math.sqrt(self._sensor.notes[SQUARED_ERROR]) if self._sensor.notes[SCORED] else math.nan

    def advance(self, inputs: Floats, receipts: Floats, schedule: Floats) -> Floats:
        if self._is_young and len(schedule):
            self._sensor = self._sensor._replace(covariances=_new_filters(1, self.n_inputs)[1])
            answers = self._run(inputs, receipts, schedule)
            if self._is_young:
                self._sensor = self._sensor._replace(covariances=self._sensor.covariances[:0].copy())
            return answers
        return self._run(inputs, receipts, schedule)

    @property
    def _is_young(self) -> bool:
        """Whether the next label starts the filters again, so that their covariances need not be kept."""
        return self.labels_learned < online_update.YOUNG and not self._sensor.notes[IS_BUILT]

    def _run(self, inputs: Floats, receipts: Floats, schedule: Floats) -> Floats:
        answers = np.empty((len(inputs), ANSWER_WIDTH))
        row = label = 0
        while True:
            fired, vectors = self._scratch()
            row, label = online_update.advance(
                self._sensor, self._history, self._guard, inputs, receipts, schedule, answers,
                fired, vectors, row, label
            )  # fmt: skip
            if row < 0:
                return answers
            self._attend()

    def query(self, inputs: Floats) -> Floats:
        return self._run(inputs, _NOTHING, _NOTHING)

    def rules(self, input_names: Sequence[Hashable], target_name: Hashable) -> list[Rule]:
        """The rules that would answer the next sample."""
        if not self.labels_learned:
            return []
        remembered = self._history[: self.labels_learned, INPUTS:]
        rules = self._served_rules()
        weights = fire(boxes_of(rules), to_points(remembered, self._sensor.frame))[1].astype(np.float64)
        return read_rules(self._sensor, rules, remembered, weights, input_names, target_name)

    def fired(self, sample: Floats) -> tuple[Floats, Floats]:
        """Each rule's weight and value for one sample, which is a matrix of one row."""
        self.query(sample)
        fired, vectors = self._scratch()
        weights, point = (
            fired[0, :, WEIGHT].flatten()[: self.parts],
            vectors[POINT, : sample.shape[1] + 1].copy(),
        )
        return weights, self._served_rules()[:, :, SLOPE] @ point

    def _served_rules(self) -> Array:
        self.query(np.empty((0, self.n_inputs)))
        return served_rules(self._sensor, self._scratch()[1][MIX, :WIDTH])

    def _scratch(self) -> tuple[Array, Array]:
        return _scratch(threading.get_ident(), len(self._sensor.table), self.n_inputs)

    def _attend(self) -> None:
        ledger = self._sensor.ledger
        self._history = with_room(self._history, self.labels_learned)
        if not needs_attention(self._history, ledger):
            return
        if self._rebuild:
            self._install(self._rebuild.result())
            # The fresh filters catch up on the labels that came meanwhile, as far as a short pause allows.
            affordable = max(_CATCH_UP // self._sensor.covariances[0].size, 16)
            self._sensor.notes[BACKLOG] = min(max(ledger[LABELS] - ledger[LABELS_AT_START], 16), affordable)
            self._sensor.notes[LAST_ROW] = -1
            self._rebuild, ledger[DUE] = None, 0
        else:
            job = start_rebuild(self._history, ledger) | {
                "rules": from_table(self._sensor.table, self.parts),
                "frame": self._sensor.frame.copy(),
                "level": float(self._sensor.notes[LEVEL]),
                "max_rules": self._max_rules,
            }
            self._rebuild = Refit(rebuild, job, int(ledger[DUE]))

    def _install(self, built: Built) -> None:
        old, notes, width = self._sensor, self._sensor.notes, len(built.line)
        planes, covariances = _new_filters(len(built.rules), width - 1)
        planes[:SLOW_DRIFT, :width] = built.line
        covariances[:SLOW_DRIFT, :, :width] = built.line_covariance
        doubts = online_update.TEMPERAMENTS[np.minimum(np.arange(SLOW_DRIFT, len(covariances)), FOLLOWERS)]
        diagonal = np.arange(width - 1)
        covariances[SLOW_DRIFT:, diagonal, diagonal] = doubts[:, SLOPE_DOUBT, None]
        covariances[SLOW_DRIFT:, -1, width - 1] = doubts[:, LEVEL_DOUBT]
        if self._rebuild:
            planes[LAST:SHARED, width - 1] = old.planes[LAST:SHARED, width - 1] + (notes[LEVEL] - built.level)
        if not notes[IS_BUILT]:
            # Until now there were no rules to judge. They start with the line's record.
            products = old.mixes[PRODUCTS:]
            products[AS_BUILT] = products[LINE]
            products[:, AS_BUILT] = products[:, LINE]
        notes[LEVEL], notes[IS_BUILT] = built.level, 1
        notes[LOWEST], notes[HIGHEST] = min(notes[LOWEST], built.lowest), max(notes[HIGHEST], built.highest)
        notes[REACH] = 1.0 if len(built.rules) == 1 else reach_of(self.labels_learned)
        self._sensor = Sensor(
            built.frame,
            to_table(built.rules, np.float64),
            built.support,
            planes,
            covariances,
            old.mixes,
            notes,
            old.ledger,
        )

    def state(self) -> dict[str, Any]:
        sensor, width = self._sensor, self.n_inputs + 1
        return {
            "max_rules": self._max_rules,
            "frame": sensor.frame,
            "rules": from_table(sensor.table, self.parts),
            "support": sensor.support,
            "planes": sensor.planes[:, :width],
            "covariances": sensor.covariances[:, :, :width],
            "mixes": sensor.mixes[:, :FORECASTS],
            "notes": sensor.notes,
            "ledger": sensor.ledger,
            "history": self._history[: self.labels_learned],
            "guard": self._guard,
            "rebuild": self._rebuild and self._rebuild.state(),
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Self:
        n_inputs = state["history"].shape[1] - INPUTS
        frame, width = checked(state["frame"], (FRAME_HEIGHT, n_inputs), "scales"), n_inputs + 1
        rules = checked(state["rules"], (None, width, PARTS), "rules")
        count = len(rules)
        require(0 < count <= state["max_rules"] <= MOST_RULES, "rules")
        self = cls(n_inputs, int(state["max_rules"]))
        self._history, ledger = restore_history(state, n_inputs)
        self._guard = checked(state["guard"], self._guard.shape, "held labels", finite=False)
        planes, covariances = _new_filters(count, n_inputs)
        planes[:, :width] = checked(state["planes"], (len(planes), width), "planes")
        mixes = self._sensor.mixes
        mixes[:, :FORECASTS] = checked(state["mixes"], (len(mixes), FORECASTS), "shares")
        require(mixes[ALL_MIX].max() > 0 and mixes[STEADY_MIX, :STEADY].max() > 0, "shares")
        notes = checked(state["notes"], (NOTES_SIZE,), "counts", finite=False)
        require(
            notes[BACKLOG] == 0 and (notes[IS_BUILT] or (count == 1 and ledger[LABELS] < RECENT)), "counts"
        )
        if ledger[LABELS] < online_update.YOUNG and not notes[IS_BUILT]:
            covariances = self._sensor.covariances
        else:
            covariances[:, :, :width] = checked(
                state["covariances"], (len(covariances), width, width), "planes"
            )
        support = checked(state["support"], (count, 2, n_inputs), "rules")
        self._sensor = Sensor(
            frame,
            to_table(rules, np.float64) if notes[IS_BUILT] else self._sensor.table,
            support,
            planes,
            covariances,
            mixes,
            notes,
            ledger,
        )
        if state["rebuild"]:
            job = state["rebuild"]["job"]
            checked(job["frame"], frame.shape, "rebuild")
            checked(job["rules"], rules.shape, "rebuild")
            require(math.isfinite(job["level"]) and job["max_rules"] == self._max_rules, "rebuild")
            self._rebuild = Refit.restore(rebuild, state["rebuild"])
        return self


def _new_filters(rules: int, n_inputs: int) -> tuple[Array, Array]:
    width = padded(n_inputs)
    return aligned_zeros(SHARED + rules, width), aligned_zeros(FOLLOWERS + rules, n_inputs + 1, width)


@functools.cache
def _empty_table(n_inputs: int) -> Array:
    return to_table(np.zeros((1, n_inputs + 1, PARTS)), np.float64)


@functools.lru_cache(maxsize=256)
def _scratch(_thread: int, blocks: int, n_inputs: int) -> tuple[Array, Array]:
    """Shared by the learners of one shape on one thread."""
    fired = aligned_zeros(1, blocks, 3, WIDTH)
    return fired, aligned_zeros(GAINS + blocks * WIDTH, padded(n_inputs))
