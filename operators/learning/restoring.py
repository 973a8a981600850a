"""A stored learner, under settings and inputs that may have been edited since."""

from typing import Any, NamedTuple, TypeVar

import numpy as np

from streamcell.operators.learning import relearning
from streamcell.operators.learning.core import NO_TIMES, Core, Kind
from streamcell.operators.learning.layered import LayeredLearner
from streamcell.operators.learning.records import flat
from streamcell.operators.learning.setup import Setup
from streamcell.operators.learning.states import require
from streamcell.operators.learning.surface import Errors, Examples
from streamcell.operators.learning.upkeep import Upkeep

MOST_COLUMNS = 1000

Layered = TypeVar("Layered", bound=LayeredLearner)


class Inherited(NamedTuple):
    """What a learner of format 1 hands on. Without a `surface` state, one is fitted to the examples."""

    n_inputs: int
    rows: float
    learned: float
    held: int
    examples: Examples
    surface: dict[str, Any] | None
    error: float
    usual_variance: float


def restore(
    cls: type[Layered], kind: Kind, state: dict[str, Any], setup: Setup, columns: list[int] | None
) -> Layered:
    """`columns` gives the stored place of each of the setup's columns, or -1 for a new one."""
    stored, n_columns = state["core"], len(state["core"]["columns"])
    require(0 < n_columns <= MOST_COLUMNS, "inputs")
    core = Core(kind, n_columns, Setup(share=setup.share) if columns else setup)
    before = core.restore(stored)
    upkeep = Upkeep(core)
    upkeep.restore(state["upkeep"])
    if columns:
        _change_columns(core, setup, columns)
        upkeep.cancel_search()
        upkeep.hasten()
    learner = cls(core, upkeep).restore_unit(state["unit"], columns)
    if before.is_fleet != setup.share:
        # One unit's labels and a fleet's are not learned again in the same way, so they stay with the surface alone.
        core.model["archived"] = core.archive.keep(np.arange(0), len(core.archive.entries))
        core.replace()
    if setup.dynamics != state["setup"]["dynamics"]:
        upkeep.hasten()
    _apply_gains(learner, before.channels)
    return learner


def inherit(cls: type[Layered], kind: Kind, old: Inherited, setup: Setup) -> Layered:
    require(0 < old.n_inputs <= MOST_COLUMNS, "inputs")
    learner = cls(Core(kind, old.n_inputs, setup, is_table=True))
    core, own = learner.core, learner.unit.own
    core.model["tick"] = own["row"] = own["first_row"] = old.rows
    own["pause_row"] += old.rows
    if old.learned:
        examples = old.examples
        if old.surface is None or setup.gains:
            relearning.learn_table(core, *examples, lambda share: None)
        else:
            core.surface.restore(old.surface)
            relearning.learn_planes(core, *examples)
            relearning.calibrate(core, Errors(np.full(1, old.error), np.full(1, old.usual_variance)))
        core.model["labels"]["count"] = old.learned
        learner.begin_after_table(old.held)
    return learner


def _change_columns(core: Core, setup: Setup, columns: list[int]) -> None:
    """The surface stays. An input that is gone stands at its mean, and the next search takes up a new one."""
    places = np.full(core.n_columns + 1, -1)
    places[columns] = np.arange(len(columns))
    places[-1] = -1
    channels, archive, edges = core.arrays.channels, core.archive, core.edges
    used = channels["column"][channels["column"] >= 0].astype(int)
    _expect_errors(core, np.linalg.norm(core.arrays.columns["effect"][np.unique(used[places[used] < 0])]))
    channels["column"] = places[channels["column"].astype(int)]
    require((channels["column"] >= 0).any(), "inputs")
    core.n_columns, core.setup = len(columns), setup
    core.most_channels = max(Core(core.kind, len(columns), setup).most_channels, len(channels))
    archive.rebin(edges, core.edges)
    if archive.completed:
        archive.snapshots = np.ascontiguousarray(
            np.where(np.array(columns) < 0, np.nan, archive.snapshots[:, :, columns])
        )
    core.replace(columns=core.arrays.columns[columns], regression_moments=NO_TIMES)
    core.arrays.columns["tie"], core.model["has_ties"] = 0, 0
    core.configure()


def _expect_errors(core: Core, effect: Any) -> None:
    """What the inputs that are gone explained is now error, until labels show how much of it is left."""
    model, screening = core.model, core.model["screening"]
    if effect and screening["variance"]:
        factor = min(1 + effect**2, max(model["labels"]["variance"] / screening["variance"], 1))
        model["calibration"]["scale"] *= factor**0.5
        screening["variance"] *= factor
        model["mix"]["scored"], screening["tested"] = (
            min(model["mix"]["scored"], 20),
            min(screening["tested"], 20),
        )


def _apply_gains(learner: LayeredLearner, before: Any) -> None:
    """An input enters the surface or its own term, so a change of stated gains means learning again."""
    core, channels = learner.core, learner.core.arrays.channels
    stated = [
        flat(each[["is_stated", "least_gain", "greatest_gain"]].astype("f8,f8,f8"))
        for each in (before, channels)
    ]
    if not core.count or np.array_equal(*(each * (each[:, :1] > 0) for each in np.nan_to_num(stated))):
        return
    if core.model["archived"] >= min(core.count / 2, core.archive_room / 2):
        learner.relearn(core.paths)
        return
    points, labels = core.surface.examples()
    points = np.where(before["is_stated"] > 0, before["origin"], points)
    count = core.count
    relearning.restart(core, core.paths)
    relearning.learn_table(core, points, labels, lambda share: None)
    core.lost, core.model["labels"]["count"] = core.lost - count, count
    learner.upkeep.after_restart()
