"""What the page is told of a history: its units in order, or one unit's past. Times are in milliseconds."""

from collections import Counter
from typing import Any

import numpy as np

from streamcell.monitoring.history import NO_VALUE, History
from streamcell.monitoring.query import Query
from streamcell.monitoring.rings import Slots
from streamcell.operators.learning.learner import Floats
from streamcell.operators.soft_sensor.layouts import OUTCOME_NAMES, Structs
from streamcell.stream.quality import BAD_INPUT, GOOD, QUALITY_NAMES, SUSPECT

# A value is old once so many of its unit's scans have failed to come.
_MISSED_SCANS = 5
_SHORTEST_PATIENCE, _FIRST_PATIENCE = 30_000, 600_000
_LARGE_ERROR = 3
"""Times the median of all units."""
_FIGURES = ("error", "hold_last_error", "scored", "drift", "is_drifting")


class Units:
    """One reading of a history, which must not change meanwhile."""

    def __init__(self, history: History, now: float, key: str | None = None) -> None:
        self._history, self._units = history, (units := history.units(now, key))
        self._here = np.flatnonzero(units["is_here"])
        # A clock that is ahead must not keep a silent unit young.
        self._born = np.minimum(units["time"], units["seen"])
        self._ages = now - self._born
        usual = _median(units["interval"][self._here])
        intervals = np.where(np.isnan(units["interval"]), usual, units["interval"])
        self._patience = np.nan_to_num(_MISSED_SCANS * intervals, nan=_FIRST_PATIENCE).clip(
            _SHORTEST_PATIENCE
        )
        self._is_old = self._ages > self._patience
        self._has_large_error = units["error"] > _LARGE_ERROR * _median(units["error"][self._here])

    def table(self, query: Query) -> dict[str, Any]:
        slots, keys, wanted = self._here, self._history.keys, query.search.strip().casefold()
        is_exact = np.zeros(len(self._units))
        if wanted:
            slots = np.array([slot for slot in slots.tolist() if wanted in keys[slot].casefold()], np.intp)
            is_exact[slots] = [len(keys[slot]) == len(wanted) for slot in slots.tolist()]
        ranks = np.array([column[slots] for column in (is_exact, *self._badness(query.sort))], float)
        ranks[np.isnan(ranks)] = -1e300
        first = np.lexsort(-ranks[::-1])[: query.rows]
        rows = zip(self.rows(slots[first]), ranks[:, first].T.tolist(), strict=True)
        return {
            "rows": [row | {"rank": rank} for row, rank in rows],
            "counts": {"units": len(self._here), "found": len(slots), "dropped": self._history.dropped},
            "states": self._states(),
        }

    def _badness(self, sort: str) -> tuple[Any, ...]:
        units = self._units
        quality, error = units["quality"], units["error"]
        # Nothing can be acted on that is old or absent, whatever its quality was.
        is_silent = self._is_old | (quality == NO_VALUE)
        needs_attention = is_silent | (quality == SUSPECT) | (quality == BAD_INPUT) | units["is_drifting"]
        orders = {
            "error": (error,),
            "drift": (units["is_drifting"], np.abs(units["drift"])),
            "quality": (np.where(is_silent, len(QUALITY_NAMES), quality), quality, error),
            "age": (quality == NO_VALUE, -self._born),
        }
        return orders.get(sort, (np.where(needs_attention | self._has_large_error, 2, quality > GOOD), error))

    def _states(self) -> dict[str, int]:
        units, is_old = self._units[["quality", "is_drifting"]], self._is_old[self._here]
        counts = np.bincount(
            units["quality"][self._here][~is_old] - NO_VALUE, minlength=len(QUALITY_NAMES) + 1
        )
        return {
            **dict(zip(("no_value", *QUALITY_NAMES), counts.tolist(), strict=True)),
            "old": int(is_old.sum()),
            "drifting": int(units["is_drifting"][self._here].sum()),
            "large_error": int(self._has_large_error[self._here].sum()),
        }

    def rows(self, slots: Slots) -> list[dict[str, Any]]:
        history, units = self._history, self._units[slots]
        values, exist = history.values.latest(slots, 1)
        values, exist = values[:, 0], exist[:, 0]
        columns = {
            "key": [history.keys[slot] for slot in slots.tolist()],
            "quality": [QUALITY_NAMES[code] if code >= 0 else None for code in units["quality"].tolist()],
            "reason": list(map(history.newest_reason, slots.tolist())),
            **{name: np.where(exist, values[name], np.nan).tolist() for name in ("value", "deviation")},
            "time": np.where(exist & values["is_timed"], values["time"], np.nan).tolist(),
            "seen": np.where(exist, units["seen"], np.nan).tolist(),
            "born": self._born[slots].tolist(),
            "patience": self._patience[slots].tolist(),
            "has_large_error": self._has_large_error[slots].tolist(),
            **{name: units[name].tolist() for name in ("is_here", *_FIGURES)},
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def newest_of(history: History, key: str, now: float) -> dict[str, Any] | None:
    """The unit's row of the table."""
    slot = history.slots.get(key)
    return None if slot is None else Units(history, now, key).rows(np.array([slot]))[0]


def past_of(history: History, key: str) -> dict[str, Any] | None:
    """In the order of arrival. If the records have no times, they are placed by number."""
    if (slot := history.slots.get(key)) is None:
        return None
    values, labels = history.values.of(slot), history.labels.of(slot)
    is_timed = bool(values["is_timed"].all())
    places, label_places = values["time"], labels["time"]
    if not is_timed:
        places = history.values.counts[slot] + np.arange(1 - len(values), 1)
        label_places = _numbers_of(labels, values, places)
    return {
        "is_timed": is_timed,
        "places": places.tolist(),
        **{name: values[name].tolist() for name in ("value", "deviation", "quality", "reason", "rule")},
        "quality_names": QUALITY_NAMES,
        "reasons": {
            str(code): text for code, text in history.reasons(np.unique(values["reason"]).tolist()).items()
        },
        "labels": {
            "places": label_places.tolist(),
            **{name: labels[name].tolist() for name in ("label", "value", "new_offset")},
            "outcome": [OUTCOME_NAMES[outcome] for outcome in labels["outcome"].tolist()],
        },
    }


def merged(tables: list[dict[str, Any]], query: Query) -> dict[str, Any]:
    """One table from those of several workers."""
    rows = sorted(
        (row for table in tables for row in table["rows"]), key=lambda row: row["rank"], reverse=True
    )
    totals = {}
    for name in ("counts", "states"):
        totals[name] = total = Counter[str]()
        for table in tables:
            total.update(table[name])
    return tables[0] | totals | {"rows": rows[: query.rows]}


def _numbers_of(labels: Structs, values: Structs, numbers: Any) -> Floats:
    """A label counts its key's rows from before this start too. The value that it was served shows by how many."""
    for label in labels[::-1]:
        if len(same := np.flatnonzero(values["value"] == label["value"])):
            return np.where(labels["row"] >= 0, labels["row"] - label["row"] + numbers[same[-1]], np.nan)
    return np.full(len(labels), np.nan)


def _median(numbers: Floats) -> float:
    known = numbers[~np.isnan(numbers)]
    return float(np.median(known)) if len(known) else np.nan
