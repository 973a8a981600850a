"""What all units of a model share: its settings, channels, planes, surface and archive."""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streamcell.operators.learning import loop, regression, transients
from streamcell.operators.learning import state as s
from streamcell.operators.learning.archive import LEAST_REACH, MOST_REACH, Archive, bin_edges
from streamcell.operators.learning.checks import COLUMN, UNKNOWN_EFFECT
from streamcell.operators.learning.dynamics import CHANNEL, Path, new_channels, paths_of
from streamcell.operators.learning.factor import WIDTH, factor_size, padded
from streamcell.operators.learning.kalman import new_covariances
from streamcell.operators.learning.learner import ANSWER_WIDTH, Floats
from streamcell.operators.learning.offset import start_mix
from streamcell.operators.learning.plane import new_moments
from streamcell.operators.learning.records import Records, flat, from_flat, is_whole
from streamcell.operators.learning.setup import EXTRAS, Setup
from streamcell.operators.learning.state import Shared, Unit
from streamcell.operators.learning.states import checked, require
from streamcell.operators.learning.surface import Pace, Surface
from streamcell.operators.learning.tuning import Tuning
from streamcell.operators.learning.unit import copy_of
from streamcell.operators.simd import aligned_zeros

_MOST_PLAIN, _SPARE_CHANNELS, _SEARCHED_CHANNELS = 256, 8, 64
_NARROW = 16  # channels, up to which even a model without labels can afford its planes
FEWEST_FOR_MOMENTS = 12  # labels
# What a model keeps when it starts again.
_OUTLASTING = (
    "tick",
    "serial",
    "spacing",
    "spacings",
    "span",
    "archived",
    "stride",
    "reach",
    "scan",
    "has_ties",
)

NO_ROWS, NO_TIMES, NO_AHEAD = np.empty((0, 0)), np.empty(0), np.empty((0, 0, 0))
NO_DOUBTS, _NO_MOMENTS = np.empty((0, 0), np.uint8), np.empty((0, 0, 0))
WHOLE = np.empty(0, loop.TURN)

_threads = threading.local()


class Kind(NamedTuple):
    """What tells one model from another."""

    new_surface: Callable[[int, int], Surface]
    """From its number of channels and its budget in bytes."""
    tuning: Tuning
    budget: int


class Stored(NamedTuple):
    """What a restored model had before its setup was applied."""

    is_fleet: bool
    channels: Records


class Core:
    def __init__(self, kind: Kind, n_columns: int, setup: Setup, is_table: bool = False) -> None:
        """A table has no order, so its model takes every input as it is."""
        self.kind, self.n_columns, self.setup = kind, n_columns, setup
        is_plain = n_columns <= _MOST_PLAIN or is_table or not setup.dynamics
        self.most_channels = n_columns + _SPARE_CHANNELS if is_plain else _SEARCHED_CHANNELS
        first = np.linspace(0, n_columns - 1, n_columns if is_plain else _NARROW).round()
        paths = [Path(int(column)) for column in first]
        self.archive = Archive(len(paths))
        self._version = np.zeros(1)
        self.generation = self.units = 0
        self.lost = 0
        """How many labels were learned before the model last started again, and not learned again."""
        model, columns = np.zeros(1, s.MODEL), np.zeros(n_columns, COLUMN)
        model["reach"], model["spacing"] = LEAST_REACH, 1
        self.arrays = Shared(
            model, columns, new_channels(paths), _NO_MOMENTS, _NO_MOMENTS, NO_TIMES, *self._archived()
        )
        self.start(paths)

    def twin(self) -> "Core":
        """Of a core that has seen nothing. It is several times quicker than making one."""
        twin, count = object.__new__(Core), len(self.arrays.channels)
        vars(twin).update(vars(self))
        twin.archive, twin._version = Archive(count), np.zeros(1)
        twin.surface = self.kind.new_surface(count, self.surface_budget)
        own = [copy_of(array) if len(array) else array for array in self.arrays[:6]]
        twin.arrays = Shared._make([*own, *twin._archived()])
        twin.model = twin.arrays.model[0]
        return twin

    def start(self, paths: list[Path]) -> None:
        """Forget all but the archive and the autoregression, and take these channels."""
        model, count = np.zeros(1, s.MODEL), len(paths)
        for name in _OUTLASTING:
            model[name] = self.arrays.model[name]
        model["generation"] = self.generation
        for name in ("lowest", "net_low", "highest", "net_high"):
            model["labels"][name] = math.inf if "low" in name else -math.inf
        model["calibration"]["persistence"] = 1
        start_mix(model["mix"])
        has_moments = count <= _NARROW or model["archived"] >= FEWEST_FOR_MOMENTS
        self.surface = self.kind.new_surface(count, self.surface_budget)
        self.replace(
            model=model,
            channels=new_channels(paths),
            plane_moments=new_moments(count) if has_moments else _NO_MOMENTS,
            drift_covariances=_NO_MOMENTS,
        )
        self.forget_effects()
        self.configure()

    def configure(self) -> None:
        """Write the setup and the tuning where kernels read them."""
        setup, (model, columns, channels) = self.setup, self.arrays[:3]
        count, layout, settings = self.n_columns, setup.layout(self.n_columns), model["settings"]
        model["tuning"] = tuple(vars(self.kind.tuning).values())
        model["labels"]["floor"], model["labels"]["ceiling"] = setup.output_range or (-math.inf, math.inf)
        transients.plan(model["transients"], count)
        columns["source"] = setup.sources if len(setup.sources) else range(count)
        for name, given in (
            ("depth", setup.depths),
            ("is_change", setup.changes),
            ("is_average", setup.averages),
        ):
            columns[name] = given if len(given) else 0
        columns["low"], columns["high"], columns["is_indicator"] = -math.inf, math.inf, 0
        for source, (low, high) in setup.input_ranges.items():
            columns["low"][source], columns["high"][source] = low, high
        for source in setup.indicators:
            columns["is_indicator"][columns["source"] == source] = 1
        channels["is_stated"] = 0
        for source, (low, high) in setup.gains.items():
            of_channel = columns[channels["column"].astype(int)]
            is_own = (
                (of_channel["source"] == source) & (of_channel["is_change"] == 0) & (channels["column"] >= 0)
            )
            (
                channels["is_stated"][is_own],
                channels["least_gain"][is_own],
                channels["greatest_gain"][is_own],
            ) = 1, low, high
        settings["is_fleet"], settings["ramp"], settings["inputs"] = (
            setup.share,
            setup.ramp_ms,
            setup.n_sources(count),
        )
        self.answer_width = layout.width
        if layout.width == ANSWER_WIDTH:
            layout = replace(setup, extras=frozenset(EXTRAS)).layout(count)
        self.extras = layout
        """Where the extras stand. With none in the setup, a query can still ask for all."""
        settings["features_at"], settings["steady_at"] = s.POINT + self.most_channels, max(layout.steady, 0)
        for name in ("gains", "contributions", "forecast"):
            span = getattr(layout, name)
            settings[f"{name}_at"] = span.start * (span.stop > span.start)
        settings["horizon_count"], settings["horizons"][0, : len(setup.forecast)] = (
            len(setup.forecast),
            setup.forecast,
        )
        features = int(model["transients"]["sizes"][0, 2])
        self.context_width = s.POINT + self.most_channels + padded(features)
        width = padded(max(self.context_width, count + 1) + 2 * WIDTH)
        self._scratch_shape = (
            int(s.WORK) + 7 + factor_size(padded(max(self.most_channels, features))) // width,
            width,
        )
        if setup.gains or setup.ramp_ms:
            self.replace(regression_moments=NO_TIMES)

    def replace(self, **arrays: Any) -> None:
        self.arrays = self.arrays._replace(
            **arrays, **dict(zip(("entries", "points"), self._archived(), strict=True))
        )
        self.model = self.arrays.model[0]

    def _archived(self) -> tuple[Any, Floats]:
        return self.archive.entries, self.archive.points

    @property
    def version(self) -> int:
        """Counts the changes to the surface after which each unit must find its levels again."""
        return int(self._version.item())

    @version.setter
    def version(self, version: int) -> None:
        self._version[0] = version

    @property
    def count(self) -> int:
        return int(self.model["labels"]["count"])

    @property
    def paths(self) -> list[Path]:
        return paths_of(self.arrays.channels)

    @property
    def edges(self) -> Any:
        return bin_edges(int(self.model["reach"]), self.n_columns)

    @property
    def pace(self) -> Pace:
        return Pace(float(self.model["spacing"]), False)

    @property
    def is_dense(self) -> bool:
        return bool(self.model["spacing"] <= self.kind.tuning.dense_rows)

    @property
    def archive_room(self) -> int:
        """In labels. Wide snapshots may take more of the budget, since a search needs some hundreds."""
        each = 4 * (len(self.edges) - 1) * self.n_columns + 8 * self.most_channels + s.ENTRY.itemsize
        share = self.kind.budget * (0.4 if self.n_columns > _MOST_PLAIN else 0.125)
        return int(min(max(share // each, 16), 4096 if self.setup.share else 1024))

    @property
    def most_ring_rows(self) -> int:
        return max(self.kind.budget // 8 // (4 * self.n_columns + 4), 64)

    @property
    def surface_budget(self) -> int:
        columns = min(self.most_channels, self.n_columns + 4)
        moments = 8 * (3 * columns + 2 * min(columns, transients.MOST_DRIFTING_CHANNELS)) * (columns + WIDTH)
        share = 0.45 if self.n_columns > _MOST_PLAIN else 0.8
        return int(share * self.kind.budget) - moments - 120_000

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays[:6]) + self.archive.nbytes + self.surface.nbytes

    def for_kernel(self) -> Any:
        """A `loop.Model` for this thread, which holds until the core or its surface is next changed."""
        scratch, (rows, width) = getattr(_threads, "scratch", NO_ROWS), self._scratch_shape
        if len(scratch) < rows or scratch.shape[1] < width:
            scratch = _threads.scratch = aligned_zeros(max(len(scratch), rows), max(scratch.shape[1], width))
        return self.arrays, self.surface.handle(), self._version, scratch

    def run(
        self, unit: Any, call: Any, mode: int, sample: int = 0, entry: int = 0, as_new: int = -1
    ) -> tuple[int, int, int]:
        """`loop.run` for one unit."""
        turns = WHOLE, (self.for_kernel(),), (unit,)
        stop, _, sample, entry = loop.run(turns, call, mode, 0, sample, entry, as_new)
        return stop, sample, entry

    def last_point(self) -> Floats:
        """That of this thread's last query."""
        point: Floats = _threads.scratch[
            s.CONTEXT_SPACE, s.POINT : s.POINT + len(self.arrays.channels)
        ].copy()
        return point

    def at_points(self, unit: Unit, points: Floats, mode: int = loop.STEADY_VALUES) -> Floats:
        """A unit's steady values, and with `loop.GAINS` its gains after them."""
        answers = np.empty((len(points), 1 + int(self.model["settings"]["inputs"]) * (mode == loop.GAINS)))
        call = np.ascontiguousarray(points), NO_ROWS, NO_ROWS, NO_TIMES, NO_DOUBTS, NO_AHEAD, answers, NO_ROWS
        self.run(unit, call, mode)
        return answers

    def add_transients(self) -> None:
        """Once there are labels enough, and dense enough, to pay for their memory."""
        arrays, setup, count = self.arrays, self.setup, len(self.arrays.channels)
        if self.count < FEWEST_FOR_MOMENTS or setup.ramp_ms:
            return
        is_affordable = count <= transients.MOST_DRIFTING_CHANNELS and self.kind.tuning.has_drifting_planes
        if is_affordable and not len(arrays.drift_covariances):
            self.replace(drift_covariances=new_covariances(list(transients.FILTER_NOISE), count))
        if self.is_dense and not (setup.gains or len(arrays.regression_moments)):
            self.replace(regression_moments=np.zeros(self._regression_size))

    @property
    def _regression_size(self) -> int:
        return int(regression.size(int(self.model["transients"]["sizes"][2])))

    def forget_effects(self) -> None:
        """Every input that has a channel may matter."""
        used, effects = self.arrays.channels["column"].astype(int), self.arrays.columns["effect"]
        effects[:] = 0
        effects[used[used >= 0]] = UNKNOWN_EFFECT

    def fit_reach(self) -> None:
        """History reaches back four intervals between labels, and 256 rows at least."""
        wanted = min(4 * self.model["spacing"], MOST_REACH, self.most_ring_rows / 2)
        if wanted > 1.2 * self.model["reach"]:
            old, self.model["reach"] = self.edges, 2 ** round(math.log2(wanted) + 0.25)
            self.archive.rebin(old, self.edges)

    def make_room(self) -> None:
        """Grow a full archive. At its limit dense labels are thinned, to span more time, and then the oldest go."""
        count, room = int(self.model["archived"]), self.archive_room
        if count < min(len(self.archive.entries), room):
            return
        kept = np.arange(count)
        if count >= room:
            stride = max(self.model["stride"], self.model["spacing"])
            if stride < 32 and self.is_dense and not self.setup.share:
                kept, self.model["stride"] = kept[1::2], 2 * stride
            kept = kept[-(3 * room // 4) :]
        self.model["archived"] = self.archive.keep(kept, min(2 * count, room))
        self.replace()

    def state(self) -> dict[str, Any]:
        arrays = {name: flat(getattr(self.arrays, name)) for name in Shared._fields[:3]}
        arrays |= {name: getattr(self.arrays, name) for name in Shared._fields[3:6]}
        counts = [self.most_channels, self.version, self.generation, self.units, self.lost]
        archive = self.archive.state(int(self.model["archived"]))
        return arrays | {"counts": counts, "archive": archive, "surface": self.surface.state()}

    def restore(self, state: dict[str, Any]) -> "Stored":
        require(all(type(count) is int and count >= 0 for count in state["counts"]), "counts")
        self.most_channels, self.version, self.generation, self.units, self.lost = state["counts"]
        model, channels = (
            from_flat(state["model"], s.MODEL, 1, "counts"),
            from_flat(state["channels"], CHANNEL, None, "channels"),
        )
        count, lags = len(channels), np.array([channels["dead_time"], channels["time_constant"]])
        require(0 < count <= self.most_channels <= self.n_columns + _MOST_PLAIN + 1000, "channels")
        require(
            is_whole(channels["column"], -1, self.n_columns - 1)
            and is_whole(np.ceil(lags), 0, 2 * MOST_REACH),
            "channels",
        )
        require(
            is_whole(np.array([model["archived"], model["labels"]["count"], model["tick"]]), 0, 2**53),
            "counts",
        )
        require(
            is_whole(model["reach"], LEAST_REACH, 2 * MOST_REACH) and model["generation"] == self.generation,
            "counts",
        )
        require(
            0 < model["spacing"] < math.inf and np.isfinite([model["pause"], model["stride"]]).all(), "counts"
        )
        self.archive = Archive(count)
        self.replace(
            model=model,
            channels=channels,
            columns=from_flat(state["columns"], COLUMN, self.n_columns, "inputs"),
        )
        require(is_whole(self.arrays.columns["tie"]["partner"], 0, self.n_columns - 1), "inputs")
        self.archive.restore(
            state["archive"], int(self.model["archived"]), (len(self.edges) - 1, self.n_columns)
        )
        transients.plan(model["transients"], self.n_columns)
        shapes = (
            new_moments(count).shape,
            (len(transients.FILTER_NOISE), count + 1, padded(count + 1)),
            (self._regression_size,),
        )
        for name, shape in zip(Shared._fields[3:6], shapes, strict=True):
            moments = checked(
                state[name], shape if len(state[name]) else (0,) * len(shape), "weights", finite=False
            )
            self.replace(**{name: moments})
        self.surface = self.kind.new_surface(count, self.surface_budget)
        self.surface.restore(state["surface"])
        before = Stored(bool(self.model["settings"]["is_fleet"]), channels.copy())
        self.configure()
        return before
