"""The learner of both default models: one unit, and the core that it may share with others.

inputs -> checks -> dynamics -> surface -> offset -> limits -> value, deviation, quality
label  -> screening -> offset; then, less the unit's jump, the planes and the surface
"""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from streamcell.operators.learning import effects, loop, relearning
from streamcell.operators.learning import learner as a
from streamcell.operators.learning import state as s
from streamcell.operators.learning.attending import AttendedUnit
from streamcell.operators.learning.audit import are_plausible
from streamcell.operators.learning.checks import new_checks
from streamcell.operators.learning.core import NO_AHEAD, NO_DOUBTS, NO_ROWS, NO_TIMES, Core, Kind
from streamcell.operators.learning.learner import Doubts, Effect, Floats
from streamcell.operators.learning.offset import unsettle
from streamcell.operators.learning.setup import Layout, Setup
from streamcell.operators.learning.state import Call
from streamcell.operators.learning.states import require
from streamcell.operators.learning.surface import Surface
from streamcell.operators.learning.unit import copied, dump_unit, load_unit, new_unit, with_columns
from streamcell.stream.errors import InputError


class LayeredLearner(AttendedUnit):
    inputs_at = s.POINT
    """Where a context holds the inputs, while there are no dynamics."""
    outcomes = NO_ROWS

    @classmethod
    def new(cls, kind: Kind, n_columns: int, setup: Setup) -> Self:
        return cls(Core(kind, n_columns, setup))

    @classmethod
    def of_table(
        cls, kind: Kind, setup: Setup, inputs: Floats, labels: Floats, progress: Callable[[float], None]
    ) -> Self:
        """All numbers must be finite. It serves the surface alone, until labels show something better."""
        self, is_plausible = cls(Core(kind, inputs.shape[1], setup, is_table=True)), are_plausible(labels)
        for source, (low, high) in setup.input_ranges.items():
            is_plausible &= (low <= inputs[:, source]) & (inputs[:, source] <= high)
        if not is_plausible.any():
            raise InputError("fit needs a row whose inputs are all within input_range, and there is none")
        relearning.learn_table(self.core, inputs[is_plausible], labels[is_plausible], progress)
        self.begin_after_table(len(labels) - int(is_plausible.sum()))
        return self

    def begin_after_table(self, held: int) -> None:
        relearning.adopt_table(self.core, self.unit)
        self._own["held"] = held
        effects.note_effects(self.core, self.unit)
        effects.note_ties(self.core, self.unit)
        unsettle(self._own["levels"])
        self.upkeep.skip_youth()

    # What it has learned

    @property
    def n_inputs(self) -> int:
        return self.core.n_columns

    @property
    def context_width(self) -> int:
        return self.core.context_width

    @property
    def answer_width(self) -> int:
        return self.core.answer_width

    @property
    def setup(self) -> Setup:
        return self.core.setup

    @property
    def surface(self) -> Surface:
        return self.core.surface

    @property
    def unit_nbytes(self) -> int:
        return sum(array.nbytes for array in self.unit)

    @property
    def nbytes(self) -> int:
        return self.unit_nbytes + self.core.nbytes

    @property
    def parts(self) -> int:
        return self.core.surface.parts

    @property
    def labels_learned(self) -> int:
        return int(self._own["learned"])

    @property
    def labels_held(self) -> int:
        return int(self._own["held"])

    @property
    def row_ms(self) -> float:
        return float(self._own["clock"]["interval"]) or math.nan

    @property
    def channel_inputs(self) -> list[int]:
        return [path.column for path in self.core.paths]

    @property
    def offset(self) -> float:
        return float(self.query(self.current()._last_inputs())[0, a.OFFSET])

    def _last_inputs(self) -> Floats:
        return np.array([np.nan_to_num(self.unit.checks["trusted"])], float)

    def steady_values(self, points: Floats) -> Floats:
        """At points of the channels, without limits."""
        return self.core.at_points(self.current().unit, points)[:, 0]

    def effects(self) -> list[Effect]:
        return effects.describe(self.core, self.current().unit)

    # Rows and labels

    def advance(
        self,
        inputs: Floats,
        contexts: Floats,
        schedule: Floats,
        times: Floats | None = None,
        doubts: Doubts | None = None,
        ahead: Floats | None = None,
    ) -> Floats:
        answers = np.empty((len(inputs), self.core.answer_width))
        self.outcomes = outcomes = np.empty((len(schedule), 2))
        call = (
            inputs, contexts, schedule, NO_TIMES if times is None else times, NO_DOUBTS if doubts is None else doubts,
            NO_AHEAD if ahead is None else ahead, answers, outcomes,
        )  # fmt: skip
        stop, sample, entry = self.core.run(self.unit, call, loop.ADVANCE)
        while stop != loop.FINISHED:
            entry, as_new = self.attend(stop, Call(*call), entry)
            stop, sample, entry = self.core.run(self.unit, call, loop.ADVANCE, sample, entry, as_new)
        return answers

    def query(self, inputs: Floats, horizons: Floats | None = None) -> Floats:
        return self._query(inputs, horizons, loop.QUERY, self.core.answer_width)

    def query_extras(self, inputs: Floats) -> tuple[Floats, Layout]:
        return self._query(inputs, None, loop.QUERY, self.core.extras.width), self.core.extras

    def _query(self, inputs: Floats, horizons: Floats | None, mode: int, width: int) -> Floats:
        answers = np.empty((len(inputs), width))
        times = NO_TIMES if horizons is None else horizons
        call = inputs, NO_ROWS, NO_ROWS, times, NO_DOUBTS, NO_AHEAD, answers, NO_ROWS
        if self.core.run(self.unit, call, mode)[0] == loop.OUTDATED:
            self.core.run(self.current().unit, call, mode)
        return answers

    def values(self, inputs: Floats) -> Floats:
        """The values of `query`, without the cost of exact deviations."""
        return self._query(inputs, None, loop.VALUES_ONLY, a.ANSWER_WIDTH)[:, a.VALUE]

    def current(self) -> Self:
        """Itself; or, if the surface has changed since it last ran, a copy that has caught up."""
        if self._own["version"] == self.core.version:
            return self
        other = type(self)(self.core, self.upkeep, copied(self.unit))
        other._catch_up()
        return other

    # Units

    def twin(self) -> Self:
        """Of a learner that has seen nothing: another, which shares nothing with it."""
        return type(self)(self.core.twin())

    def new_unit(self) -> Self:
        """Another unit of a fleet."""
        return type(self)(self.core, self.upkeep)

    def start_unit(self) -> None:
        """Keep what was learned, for rows that have nothing to do with those seen so far."""
        core, own = self.core, self._own
        self._keep_history()
        fresh = new_unit(core.n_columns, len(core.arrays.channels), core.context_width)
        for name in ("clock", "run", "last_value", "has_taps", "bump", "parted", "unrest"):
            own[name] = fresh.own[0][name]
        own["row"] = own["first_row"] = max(own["row"], core.model["tick"])
        own["levels"]["last_row"], own["segment"] = -math.inf, own["segment"] + bool(own["learned"])
        unsettle(own["levels"])
        own["pause_row"] = own["row"] + len(fresh.ring)
        fresh.filters["smoothed"] = self.unit.filters["smoothed"]
        self.take(
            self.unit._replace(checks=new_checks(core.n_columns), ring=fresh.ring, filters=fresh.filters)
        )

    def unit_state(self) -> dict[str, Any]:
        return dump_unit(self.unit)

    def restore_unit(self, state: dict[str, Any], columns: list[int] | None = None) -> Self:
        """A unit of this core. `columns` is as for `restore_learner`."""
        unit = load_unit(state, len(state["checks"]) if columns else self.core.n_columns)
        if columns:
            unit = with_columns(unit, columns)
        if unit.queue.shape[1] != self.context_width:
            require(columns, "held labels")
            unit = unit._replace(queue=self.migrated_contexts(unit.queue, columns))
        is_current = unit.own["generation"] == self.core.generation
        require(len(unit.filters) == len(self.core.arrays.channels) or not is_current, "filters")
        require(is_current or unit.own["version"] != self.core.version, "counts")
        return type(self)(self.core, self.upkeep, unit)

    def migrated_contexts(self, old: Floats, columns: list[int] | None = None) -> Floats:
        """Contexts of this learner before its inputs changed to `columns`; without those, of format 1."""
        contexts = np.zeros((len(old), self.context_width))
        if columns is not None:
            end = min(s.POINT + self.core.most_channels, old.shape[1])
            contexts[:, :end], contexts[:, s.DOUBTED] = old[:, :end], -1
            return contexts
        count = len(self.core.arrays.channels)
        contexts[:, a.ROW] = contexts[:, s.TICK] = old[:, a.ROW]
        contexts[:, a.SERVED], contexts[:, s.SERIAL], contexts[:, s.LOG_AGE] = old[:, a.SERVED], -1, math.nan
        contexts[:, s.POINT : s.POINT + count] = points = old[:, 2 : 2 + count]
        contexts[:, s.DOUBT] = a.MISSING * ~(np.abs(points) < 1e37).all(axis=1)
        return contexts

    def state(self) -> dict[str, Any]:
        shared = {"setup": self.core.setup.state(), "core": self.core.state(), "upkeep": self.upkeep.state()}
        return shared | {"unit": self.unit_state()}
