"""The slow work on a model, each at fixed counts of labels: audits, searches for dynamics, and a fleet's refits."""

import math
from typing import Any

import numpy as np

from streamcell.operators.learning import relearning
from streamcell.operators.learning.audit import is_dead, wild_rows
from streamcell.operators.learning.checks import FIRST_ROWS
from streamcell.operators.learning.core import FEWEST_FOR_MOMENTS, Core
from streamcell.operators.learning.dynamics import Path
from streamcell.operators.learning.effects import measure_effects, note_effects, note_ties
from streamcell.operators.learning.fleet import stretches, without_offsets
from streamcell.operators.learning.identification import Finding, identify
from streamcell.operators.learning.refit import Job, Refit
from streamcell.operators.learning.state import Unit
from streamcell.operators.learning.states import checked, require

# Counts of labels.
_AUDITS = (2, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24, 32, 48, math.inf)
_FIRST_SEARCH, _FIRST_DENSE_SEARCH, _LONGEST_INTERVAL = 28, 256, 20_000
_MOST_DENSE_LABELS, _HUNTING_LABELS = 400, 150
_FIRST_EFFECTS, _FIRST_FLEET_REFIT = 32, 64
_STILL_LABELS, _LIVE_LABELS = 3, 8
_FIRST_DUE = {"audit": 2.0, "effects": _FIRST_EFFECTS, "search": _FIRST_SEARCH, "fleet": _FIRST_FLEET_REFIT}

_PROMPT_ROWS = 2.5  # between labels, with their delay
_POOR = 0.02  # of the labels' variance
# Up to which the surface keeps the inputs that the search passes over.
_FEW_COLUMNS, _FEW_DENSE_COLUMNS = 12, 64


class Upkeep:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._due = dict(_FIRST_DUE)
        self._began = 0
        """The count at which the plant last changed. Work grows rarer from then on."""
        self._search: Refit[Finding] | None = None
        self._ranges: dict[Path, tuple[float, float]] = {}
        self.publish()

    @property
    def _total(self) -> int:
        return self._core.lost + self._core.count

    @property
    def _age(self) -> int:
        """Never under a share of all labels, lest a plant that often changes keep the search running."""
        return max(self._total - self._began, self._total // 50, min(self._total, _FIRST_SEARCH))

    def skip_youth(self) -> None:
        """After a table."""
        self._due = {name: self._total + due for name, due in self._due.items()} | {
            "effects": self._total + 1000
        }
        self.publish()

    def hasten(self) -> None:
        """The plant or the setup has changed, so inputs that were idle may now matter."""
        self._core.forget_effects()
        self._began = self._total
        for name in ("effects", "search"):
            self._due[name] = min(
                self._due[name], self._total + (_FIRST_SEARCH if name == "search" else _FIRST_EFFECTS)
            )
        self.publish()

    def publish(self) -> None:
        due = self._due | ({"search": self._search.due} if self._search else {})
        self._core.model["pause"] = min(due.values()) - self._core.lost

    def work(self, unit: Unit) -> list[Path] | None:
        """Do what is due. Returns the channels with which the model must learn its archive again, if it must."""
        core, due, total, paths = self._core, self._due, self._total, None
        if unit.own[0]["clock"]["pace"]["off_rows"] >= core.kind.tuning.pace_rows and not core.setup.share:
            self.cancel_search()
            relearning.change_pace(core, unit)
        core.fit_reach()
        core.add_transients()
        if core.model["has_parted"]:
            core.model["has_parted"] = 0
            note_ties(core, unit)
            self.hasten()
        if total >= due["audit"]:
            due["audit"] = next(count for count in _AUDITS if count > total)
            is_unfitted = not len(core.arrays.plane_moments) and core.model["archived"] >= FEWEST_FOR_MOMENTS
            paths = core.paths if self._drop_dead_start(unit) or self._audit(unit) or is_unfitted else None
            total = self._total
        if total >= due["effects"]:
            due["effects"] = (
                total + 1 + min(self._age * (3 if core.is_dense else 0.7), _LONGEST_INTERVAL) // 1
            )
            note_effects(core, unit)
            note_ties(core, unit)
        if self._search is None and total >= due["search"]:
            self._start_search(unit)
        if self._search and total >= self._search.due and not unit.own[0]["run"]["waiting"]:
            found, self._search = self._search.result(), None
            self._ranges, chosen = found.dead_time_ranges, self._chosen(found, unit)
            self._note_ranges()
            # What two searches agree on can wait longer for the third.
            is_settled = not (chosen or core.is_dense or self._is_hunting(unit))
            due["search"] += min(self._age // 3, _LONGEST_INTERVAL) * is_settled
            paths, self._ranges = chosen or paths, self._ranges if chosen else {}
        elif self._search and total >= self._search.due:
            self._search.due += 1
        if total >= due["fleet"]:
            due["fleet"] = total + min(total // 2, core.archive_room) if core.setup.share else math.inf
            paths = paths or (core.paths if core.setup.share else None)
        self.publish()
        return paths

    def after_restart(self) -> None:
        self._note_ranges()
        self._ranges = {}
        self._due["effects"] = min(self._due["effects"], self._total + 1)
        self.publish()

    def _note_ranges(self) -> None:
        for channel, path in zip(self._core.arrays.channels, self._core.paths, strict=True):
            channel["earliest"], channel["latest"] = self._ranges.get(
                path, (channel["earliest"], channel["latest"])
            )

    def _audit(self, unit: Unit) -> bool:
        core, count = self._core, int(self._core.model["archived"])
        learned = np.flatnonzero(core.archive.entries["is_set_aside"][:count] == 0)
        # Once most labels have been dropped, it is the rest that agree by chance.
        if len(learned) < max(4, unit.own[0]["held"]) or len(learned) != self._total:
            return False
        entries = core.archive.entries[learned]
        is_wild = wild_rows(core.archive.points[learned], entries["label"], entries["row"] < FIRST_ROWS)
        if entries["segment"].any() or not 0 < is_wild.sum() < len(learned) / 2:
            return False
        self._unlearn(unit, learned[is_wild], is_wild.sum().item())
        self._due["audit"] = min(self._due["audit"], len(learned))
        return True

    def _drop_dead_start(self, unit: Unit) -> bool:
        """Labels that stood still from the first, far from those that follow, were an analyser's that was down."""
        core = self._core
        labels = core.archive.entries["label"][: int(core.model["archived"])]
        still = int(np.argmax(np.append(labels != labels[:1], True)))
        if still < _STILL_LABELS or core.setup.share:
            return False
        if len(labels) - still < _LIVE_LABELS:
            self._due["audit"] = min(self._due["audit"], self._total + _LIVE_LABELS)
            return False
        if not is_dead(labels[0], labels[still:]):
            return False
        live = np.sum(core.archive.entries["is_set_aside"][still : len(labels)] == 0).item()
        self._unlearn(unit, np.arange(still), self._total - live)
        core.archive.entries["segment"] = unit.own["segment"] = 0
        self._due, self._search, self._began = dict(_FIRST_DUE), None, 0
        core.model["stride"] = 0
        return True

    def _unlearn(self, unit: Unit, entries: Any, labels: int) -> None:
        core = self._core
        kept = np.delete(np.arange(int(core.model["archived"])), entries)
        core.model["archived"] = core.archive.keep(kept, len(core.archive.entries))
        core.lost -= labels
        unit.own["held"] += labels
        unit.own["learned"] = max(unit.own[0]["learned"] - labels, 1)

    def _is_prompt(self, unit: Unit) -> bool:
        """Whether labels follow their rows so closely that the autoregression stands in for the dynamics."""
        return bool(self._core.model["spacing"] + unit.own[0]["delay"] < _PROMPT_ROWS)

    def _is_hunting(self, unit: Unit) -> bool:
        """While labels are few and much is unexplained, each of them may be the one that shows a dead time."""
        model = self._core.model
        is_poor = model["mix"]["squared_error"] > _POOR * model["labels"]["variance"]
        return bool(self._total < _HUNTING_LABELS and is_poor and not self._is_prompt(unit))

    def _start_search(self, unit: Unit) -> None:
        core, total, count = self._core, self._total, int(self._core.model["archived"])
        is_young = total < 300 and not self._is_prompt(unit)
        growth = 0.12 if self._is_hunting(unit) else 0.3 if is_young else 3 if core.is_dense else 0.7
        self._due["search"] = total + min(int(growth * self._age), _LONGEST_INTERVAL)
        if count < (fewest := _FIRST_DENSE_SEARCH if self._is_prompt(unit) else _FIRST_SEARCH):
            self._due["search"] = total + fewest - count
            return
        if not core.setup.dynamics and core.paths == [Path(column) for column in range(core.n_columns)]:
            return
        core.archive.complete(count, unit.ring, unit.own[0]["row"], core.edges)
        entries, columns = core.archive.entries[:count], core.arrays.columns
        groups = stretches(entries)
        order = np.lexsort((entries["row"], groups))
        tuning, is_every_row = core.kind.tuning, bool(core.model["spacing"] < 2)
        if is_every_row:
            # Neighbouring labels say little that is new, and a gain shows over longer times.
            order = order[:: 1 + count // _MOST_DENSE_LABELS]
        if len(order) - len(np.unique(groups[order])) < _FIRST_SEARCH // 2:
            return
        is_static = is_every_row and all(path.is_plain for path in core.paths)
        job: Job = {
            "snapshots": core.archive.snapshots[order],
            "labels": entries["label"][order],
            "rows": entries["row"][order],
            "stretches": 1.0 * groups[order],
            "is_set_aside": entries["is_set_aside"][order],
            "reach": int(core.model["reach"]),
            "paths": np.array(core.paths, float),
            "may_lag": 1.0 * (columns["depth"] == 0) * core.setup.dynamics,
            "is_stated": 1.0 * np.isin(columns["source"], list(core.setup.gains)),
            "most_paths": core.most_channels,
            "finds_products": core.kind.tuning.finds_products,
            "least_improvement": tuning.dense_improvement if is_static else tuning.least_improvement,
            "is_cursory": is_static and len(core.paths) <= min(count // 4, _FEW_DENSE_COLUMNS),
            "term_charge": core.kind.tuning.term_charge,
        }
        self._search = Refit(identify, job, total + min(total // (8 if core.is_dense else 50), 256))

    def _chosen(self, found: Finding, unit: Unit) -> list[Path] | None:
        """The channels to change to, if any."""
        core, columns = self._core, self._core.arrays.columns
        chosen = found.paths if core.setup.dynamics else []
        rows = np.median(core.archive.entries["row"][: int(core.model["archived"])])
        if any(path.dead_time + 2 * path.time_constant > rows for path in chosen):
            return None  # Most labels had no such history, so it stands for something else, such as a season.
        # Labels in every row are soon plentiful enough for the surface to tell idle inputs itself.
        most = _FEW_DENSE_COLUMNS if core.model["spacing"] < 2 else _FEW_COLUMNS
        is_few = np.sum(columns["is_indicator"] == 0) <= most
        is_kept = (columns["is_indicator"] > 0) | np.isin(columns["source"], list(core.setup.gains))
        is_kept |= is_few or not core.setup.dynamics
        if not is_few:
            # The surface may have found what a polynomial cannot.
            is_kept |= np.nan_to_num(measure_effects(core, unit)) >= core.kind.tuning.kept_effect
        is_kept[[path.column for path in chosen]] = False
        paths = sorted([*chosen, *map(Path, np.flatnonzero(is_kept).tolist())][: core.most_channels])
        if paths == sorted(core.paths):
            return None
        archived, total = core.model["archived"], self._total
        is_edited = is_kept[
            [column for column in range(core.n_columns) if not _has(core.paths, column)]
        ].any()
        is_edited |= not core.setup.dynamics
        # Labels beyond the archive would be lost, so a change must then be a great gain.
        is_better = found.error_ratio < 0.7
        is_cheap = archived >= min(
            0.7 * total, core.archive_room / 2 if is_edited or not core.is_dense else math.inf
        )
        return paths if is_cheap or is_better else None

    def relearn_fleet(self, paths: list[Path]) -> None:
        """Fit the surface anew, to labels less their units' offsets. How errors have run so far still holds."""
        core, before = self._core, self._core.model.copy()
        relearning.restart(core, paths)
        count, model = int(core.model["archived"]), core.model
        points, entries = core.archive.points[:count], core.archive.entries[:count]
        labels = (
            without_offsets(points, entries) if count >= _FIRST_FLEET_REFIT // 2 else entries["label"].copy()
        )
        relearning.learn_table(core, points, labels, lambda share: None)
        core.lost -= core.count
        seen = model["labels"]
        seen["lowest"], seen["highest"] = entries["label"].min(), entries["label"].max()
        # In the table the units were alike, which hides part of the error.
        screening, offsets = model["screening"], entries["label"] - labels
        screening["variance"] = max(
            1.2 * screening["variance"],
            0.5 * min(before["screening"]["variance"], 10 * screening["variance"]),
        )
        screening["firsts"], screening["first_variance"] = 20, screening["variance"] + offsets.var()
        model["serial"] += 1
        core.add_transients()

    def state(self) -> dict[str, Any]:
        due = {name: float(count) for name, count in self._due.items()}
        return {"due": due, "began": int(self._began), "search": self._search and self._search.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._due = {name: float(state["due"][name]) for name in self._due}
        self._began = int(state["began"])
        require(all(count >= 0 for count in (*self._due.values(), self._began)), "counts")
        if state["search"]:
            job, core = state["search"]["job"], self._core
            count = len(checked(job["labels"], (None,), "search"))
            for name in ("rows", "stretches", "is_set_aside"):
                checked(job[name], (count,), "search")
            paths = checked(job["paths"], (None, 3), "search")
            require(np.sum(job["is_set_aside"] == 0) > 4, "search")
            require(
                job["reach"] in 2 ** np.arange(8, 17) and job["most_paths"] == core.most_channels, "search"
            )
            require((paths[:, 0] < core.n_columns).all() and (paths[:, 1:] >= 0).all(), "search")
            shape = count, len(core.edges) - 1, core.n_columns
            require(
                job["snapshots"].dtype == np.float32 and job["snapshots"].shape[::2] == shape[::2], "search"
            )
            for name in ("may_lag", "is_stated"):
                checked(job[name], (core.n_columns,), "search")
            require(
                all(
                    0 <= job[name] <= 10
                    for name in ("finds_products", "least_improvement", "term_charge", "is_cursory")
                ),
                "search",
            )
            self._search = Refit.restore(identify, state["search"])
        self.publish()

    def cancel_search(self) -> None:
        self._search = None


def _has(paths: list[Path], column: int) -> bool:
    return any(path.column == column for path in paths)
