"""What the kernel stops for: refits, growing the history, catching up with a changed surface, and corrections."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from streamcell.operators.learning import learner as a
from streamcell.operators.learning import loop, relearning
from streamcell.operators.learning import state as s
from streamcell.operators.learning.core import Core
from streamcell.operators.learning.dynamics import Path, new_filters, point_at, restart_filters
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.state import Call, Unit
from streamcell.operators.learning.unit import new_unit, resized
from streamcell.operators.learning.upkeep import Upkeep

_MOST_REPLAYED = 300  # labels, up to which a correction is learned as if it had been right at once


class AttendedUnit:
    """One unit, and the core that it may share with others."""

    def __init__(self, core: Core, upkeep: Upkeep | None = None, unit: Unit | None = None) -> None:
        self.core, self.upkeep = core, upkeep or Upkeep(core)
        if unit is None:
            unit = new_unit(core.n_columns, len(core.arrays.channels), core.context_width)
            unit.own["version"], unit.own["generation"] = core.version, core.generation
        self.take(unit)

    def take(self, unit: Unit) -> None:
        self.unit, self._own = unit, unit.own[0]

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
