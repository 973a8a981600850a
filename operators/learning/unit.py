"""What each unit of a model has of its own: making it, growing it, and storing it."""

import functools
import math
from typing import Any

import numpy as np

from streamcell.operators.learning import state as s
from streamcell.operators.learning.checks import CHECK, CONFIRMING_ROWS, Ring, new_checks
from streamcell.operators.learning.dynamics import FILTER, new_filters
from streamcell.operators.learning.records import flat, from_flat, is_whole
from streamcell.operators.learning.state import Unit
from streamcell.operators.learning.states import checked, require

_FIRST_RING = 16  # rows


def new_unit(n_columns: int, n_channels: int, context_width: int) -> Unit:
    return copied(_blank(n_columns, n_channels, context_width))


def copied(unit: Unit) -> Unit:
    return Unit._make(map(copy_of, unit))


def copy_of(array: Any) -> Any:
    """`copy` takes records field by field, which is far slower."""
    return array.repeat(1, 0)


@functools.lru_cache(maxsize=64)
def _blank(n_columns: int, n_channels: int, context_width: int) -> Unit:
    own = np.zeros(1, s.UNIT)
    own["levels"]["last_row"], own["last_value"], own["jump_row"] = -math.inf, math.nan, -math.inf
    own["pause_row"] = _FIRST_RING
    ring = np.full((_FIRST_RING, n_columns + 1), np.nan, np.float32)
    queue, recent = np.zeros((s.QUEUE, context_width)), np.zeros((s.RECENT, s.RECENT_POINT + n_channels))
    return Unit(own, new_checks(n_columns), ring, new_filters(n_channels), queue, recent)


def resized(ring: Ring, rows: int, size: int) -> Ring:
    other = np.full((size, ring.shape[1]), np.nan, np.float32)
    if rows == len(ring) <= size:  # as a new unit's is when it grows
        other[:rows] = ring
    else:
        held = np.arange(max(rows - min(len(ring), size), 0), rows)
        other[held % size] = ring[held % len(ring)]
    return other


def with_columns(unit: Unit, columns: list[int]) -> Unit:
    """`columns` gives the old place of each column, or -1 for a new one."""
    checks, ring, is_new = (
        unit.checks[columns],
        unit.ring[:, [*columns, -1]].copy(order="C"),
        np.array(columns) < 0,
    )
    checks[is_new], ring[:, :-1][:, is_new] = new_checks(1), np.nan
    unit.own["has_taps"] = unit.own["parted"] = 0
    return unit._replace(checks=checks, ring=ring)


def dump_unit(unit: Unit) -> dict[str, Any]:
    arrays = {name: flat(getattr(unit, name)) for name in ("own", "checks", "filters")}
    waiting = int(unit.own[0]["run"]["waiting"])
    return arrays | {"ring": unit.ring, "queue": unit.queue[:waiting], "recent": unit.recent}


def load_unit(state: dict[str, Any], n_columns: int) -> Unit:
    own, ring = from_flat(state["own"], s.UNIT, 1, "counts"), state["ring"]
    checks, filters = (
        from_flat(state["checks"], CHECK, n_columns, "checks"),
        from_flat(state["filters"], FILTER, None, "filters"),
    )
    require(
        ring.dtype == np.float32 and ring.shape[1:] == (n_columns + 1,) and len(ring) >= _FIRST_RING, "inputs"
    )
    run, waiting = own["run"], checked(state["queue"], (None, None), "held labels", finite=False)
    counts = [
        own[name] for name in ("number", "row", "first_row", "learned", "recent", "version", "generation")
    ]
    require(
        is_whole(np.array([*counts, own["levels"]["count"], own["clock"]["since_gap"]]), 0, 2**53), "counts"
    )
    require(run["waiting"] == len(waiting) < s.QUEUE and run["ready"] == 0, "held labels")
    require(
        np.isfinite(waiting[:, 0]).all() and is_whole(checks["leaping"], 0, CONFIRMING_ROWS - 1), "checks"
    )
    require(np.isfinite([own["delay"], own["held"]]).all() and own["first_row"] <= own["row"], "counts")
    queue = np.zeros((s.QUEUE, waiting.shape[1]))
    queue[: len(waiting)] = waiting
    recent = checked(state["recent"], (s.RECENT, s.RECENT_POINT + len(filters)), "labels", finite=False)
    return Unit(own, checks, ring.copy(), filters, queue, recent)
