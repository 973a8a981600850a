"""The learner of both default models: one unit, and the core that it may share with others.

inputs -> checks -> dynamics -> surface -> offset -> limits -> value, deviation, quality
label  -> screening -> offset; then, less the unit's jump, the planes and the surface
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from streamcell.operators.learning import effects, loop, relearning
from streamcell.operators.learning import learner as a
from streamcell.operators.learning import state as s
from streamcell.operators.learning.audit import are_plausible
from streamcell.operators.learning.checks import new_checks
from streamcell.operators.learning.core import NO_AHEAD, NO_DOUBTS, NO_ROWS, NO_TIMES, Core, Kind
from streamcell.operators.learning.dynamics import Path, new_filters, point_at, restart_filters
from streamcell.operators.learning.learner import Doubts, Effect, Floats
from streamcell.operators.learning.setup import Layout, Setup
from streamcell.operators.learning.state import Call, Unit
from streamcell.operators.learning.states import require
from streamcell.operators.learning.surface import Surface
from streamcell.operators.learning.unit import copied, dump_unit, load_unit, new_unit, resized, with_columns
from streamcell.operators.learning.upkeep import Upkeep
from streamcell.stream.errors import InputError

_MOST_REPLAYED = 300  # labels, up to which a correction is learned as if it had been right at once


class LayeredLearner:
    inputs_at = s.POINT
    """Where a context holds the inputs, while there are no dynamics."""

    def __init__(self, core: Core, upkeep: Upkeep | None = None, unit: Unit | None = None) -> None:
        self.core, self.upkeep = core, upkeep or Upkeep(core)
        self.outcomes = NO_ROWS
        if unit is None:
            unit = new_unit(core.n_columns, len(core.arrays.channels), core.context_width)
            unit.own["version"], unit.own["generation"] = core.version, core.generation
        self.take(unit)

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
        self.upkeep.skip_youth()

    def take(self, unit: Unit) -> None:
        self.unit, self._own = unit, unit.own[0]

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

    def attend(self, stop: int, call: Call, entry: int) -> tuple[int, int]:
        """Do what the kernel stopped for. Returns the entry to go on from, and its `as_new`."""
        if stop == loop.OUTDATED:
            self._catch_up()
        elif stop != loop.CORRECTION:
            self._attend(stop)
        elif self._correct(
            call.contexts[int(call.schedule[entry, a.CONTEXT])], *call.schedule[entry, [a.REPLACES, a.LABEL]]
        ):
            call.outcomes[entry] = a.CORRECTED, math.nan
            return entry + 1, -1
        else:
            return entry, entry
        return entry, -1

    def query(self, inputs: Floats, horizons: Floats | None = None) -> Floats:
        return self._query(inputs, horizons, loop.QUERY, self.core.answer_width)

    def query_extras(self, inputs: Floats) -> tuple[Floats, Layout]:
        return self._query(inputs, None, loop.QUERY, self.core.extras.width), self.core.extras

    def _query(self, inputs: Floats, horizons: Floats | None, mode: int, width: int) -> Floats:
        answers = np.empty((len(inputs), width))
        times = NO_TIMES if horizons is None else horizons
        call = inputs, NO_ROWS, NO_ROWS, times, NO_DOUBTS, NO_AHEAD, answers, NO_ROWS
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

    # Slow work

    def _attend(self, stop: int) -> None:
        core, own = self.core, self._own
        if stop == loop.SURFACE_DUE:
            with self._without_bump():
                self._note_refit(core.surface.attend(core.pace))
            return
        if own["row"] >= own["pause_row"]:
            # A ring that grows before it wraps has lost nothing, so its snapshots can wait.
            size, own["pause_row"] = len(self.unit.ring), math.inf
            self._fit_ring()
            if core.setup.share or len(self.unit.ring) == size or own["row"] - own["first_row"] > size:
                self._keep_history()
            else:
                own["pause_row"] = own["first_row"] + len(self.unit.ring)
        core.make_room()
        if own["run"]["ready"]:
            return
        if own["wants_refit"]:
            own["wants_refit"] = 0
            core.surface.refit(core.pace)
            self._note_refit(True)
            self.upkeep.hasten()
        if core.count >= core.model["pause"]:
            with self._without_bump():
                if paths := self.upkeep.work(self.unit):
                    self.relearn(paths)
            self._fit_ring()

    def _note_refit(self, has_changed: bool) -> None:
        if has_changed:
            self.core.model["serial"] += 1
            self.core.version += 1
            self._catch_up()

    @contextmanager
    def _without_bump(self) -> Iterator[None]:
        """Let in over one interval between labels whatever the block changes. A ramp does so itself."""
        core, own = self.core, self._own
        if core.is_dense or core.setup.ramp_ms or core.count < core.kind.tuning.warm_labels:
            yield
            return
        before = core.at_points(self.unit, self.unit.filters["served"][None]).item()
        yield
        change = before - core.at_points(self.unit, self.unit.filters["served"][None]).item()
        if math.isfinite(change):
            own["bump"] += change
            own["bump_rate"] = abs(own["bump"]) / (
                0.5 * core.model["spacing"] * (own["clock"]["interval"] or 1)
            )

    def _keep_history(self) -> None:
        core = self.core
        if core.setup.share and not self._own["number"]:
            # Only now, since a query makes a unit too and must change nothing.
            self._own["number"] = core.units = core.units + 1
            core.archive.entries["unit"][core.archive.completed : int(core.model["archived"])] = core.units
        core.fit_reach()
        core.archive.complete(int(core.model["archived"]), self.unit.ring, self._own["row"], core.edges)
        self._own["pause_row"] = math.inf
        self._fit_ring()

    def _fit_ring(self) -> None:
        """The ring grows with the rows, until it holds the history of a label that comes as late as they do."""
        core, own, size = self.core, self._own, len(self.unit.ring)
        slack = 16 if core.setup.share else 256 if core.is_dense else 4 * core.model["spacing"]
        depth = max(core.model["reach"] + own["delay"] + slack, core.arrays.columns["depth"].max() + 1)
        wanted, held = int(min(depth, core.most_ring_rows)), own["row"] - own["first_row"]
        if size < wanted and held >= size:
            ring = resized(self.unit.ring, int(own["row"]), min(4 * size, wanted + wanted // 16))
            self.take(self.unit._replace(ring=ring))
        if len(self.unit.ring) < wanted:
            own["pause_row"] = min(
                own["pause_row"], max(own["first_row"] + len(self.unit.ring), own["row"] + 1)
            )

    def relearn(self, paths: list[Path]) -> None:
        """Learn the archive again, through these channels."""
        core, own = self.core, self._own
        if paths != core.paths:
            self._keep_history()
        if core.setup.share:
            self.upkeep.relearn_fleet(paths)
        else:
            replayed = relearning.replay(core, paths)
            for name in ("levels", "recent", "previous_jump", "offset_base", "slow_level"):
                own[name] = replayed.own[0][name]
            own["run"]["is_provisional"], own["learned"] = 0, own["learned"] * bool(core.count)
            filters = self.unit.filters if own["generation"] == core.generation else self._new_filters()
            filters["smoothed"] = replayed.filters["smoothed"]
            own["version"], own["generation"] = core.version, core.generation
            self.take(self.unit._replace(filters=filters, recent=replayed.recent))
        self.upkeep.after_restart()
        if own["version"] != core.version:
            self._catch_up()

    def _new_filters(self) -> Any:
        """For the core's channels, which have changed. Labels that wait have points of the old ones, and go."""
        filters = new_filters(len(self.core.arrays.channels))
        restart_filters(self.core.arrays.channels, filters, self.unit.ring, self._own["row"])
        self._own["run"]["waiting"] = self._own["run"]["dispute"] = 0
        return filters

    def _catch_up(self) -> None:
        core, own, channels = self.core, self._own, self.core.arrays.channels
        if own["generation"] != core.generation:
            recent = np.zeros((s.RECENT, s.RECENT_POINT + len(channels)))
            recent[:, : s.RECENT_POINT] = self.unit.recent[:, : s.RECENT_POINT]
            for label in recent[: int(own["recent"])]:
                if (
                    point_at(
                        channels,
                        self.unit.ring,
                        own["row"],
                        label[s.RECENT_ROW] // 1,
                        label[s.RECENT_POINT :],
                    )
                    > 0.1
                ):
                    label[s.RECENT_LABEL] = math.nan
            filters = self._new_filters()
            # In case none of them is left, the planes' levels start from the unit's jump.
            filters["smoothed"], own["run"]["is_provisional"] = channels["centre"][:, None], 0
            own["levels"]["labels"] = core.model["labels"]["mean"] + own["levels"]["errors"][0]
            self.take(self.unit._replace(filters=filters, recent=recent))
        relearning.recentre(core, self.unit)
        own["version"], own["generation"] = core.version, core.generation

    def _correct(self, context: Floats, old: float, new: float) -> bool:
        """Replace a label that was learned. False if it is to be screened as a new one."""
        core, own, run, tick = self.core, self._own, self._own["run"], context[s.TICK]
        for slot in np.flatnonzero(self.unit.queue[: int(run["waiting"]), s.TICK] == tick):
            run["labels"][slot], run["errors"][slot], run["is_far"][slot] = math.nan, 0, 0
        seen = core.model["labels"]
        margin = core.kind.tuning.familiar_margin * (seen["highest"] - seen["lowest"]) + abs(
            old - seen["mean"]
        )
        entries = core.archive.entries[: int(core.model["archived"])]
        is_entry = (entries["tick"] == tick) & (entries["is_set_aside"] == 0)
        is_recent = self.unit.recent[:, s.RECENT_TICK] == tick
        # It may have been cut to a plausible size before it was learned.
        old = entries["label"][is_entry][-1] if is_entry.any() else old
        if not seen["lowest"] - margin <= new <= seen["highest"] + margin:
            return False
        if not (core.surface.relabel(tick, new - old) or is_entry.any()):
            return False
        entries["label"][is_entry] = new
        self.unit.recent[is_recent & (np.arange(s.RECENT) < own["recent"]), s.RECENT_LABEL] = new
        if len(entries) == core.lost + core.count <= _MOST_REPLAYED and not core.setup.share:
            self.relearn(core.paths)
        else:
            seen["lowest"], seen["highest"] = min(seen["lowest"], new), max(seen["highest"], new)
            own["levels"]["count"] = (
                min(own["levels"]["count"], s.RECENT) if is_recent.any() else own["levels"]["count"]
            )
            core.model["serial"] += 1
            self._catch_up()
        return True

    # Units

    def new_unit(self) -> Self:
        """Another unit of a fleet."""
        return type(self)(self.core, self.upkeep)

    def start_unit(self) -> None:
        """Keep what was learned, for rows that have nothing to do with those seen so far."""
        core, own = self.core, self._own
        self._keep_history()
        fresh = new_unit(core.n_columns, len(core.arrays.channels), core.context_width)
        for name in ("clock", "run", "last_value", "has_taps", "bump"):
            own[name] = fresh.own[0][name]
        own["row"] = own["first_row"] = max(own["row"], core.model["tick"])
        own["levels"]["last_row"], own["segment"] = -math.inf, own["segment"] + bool(own["learned"])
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
