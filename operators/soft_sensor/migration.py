"""Reads the state that version 1 of the model steps stored. The learners migrate their own."""

from typing import Any

import numpy as np

from streamcell.operators.soft_sensor.join import contexts_of
from streamcell.operators.soft_sensor.layouts import FROZEN, PENDING
from streamcell.stream.quality import BAD_INPUT, GOOD, WARMING_UP

# Version 1 kept matrices with these columns.
_LABEL_STATE = (
    "value", "marker", "change", "last_run", "held_last", "last_time", "time_before", "learned_at",
    "learned_before", "run", "had_gap", "changes", "honesty", "held_row",
)  # fmt: skip
_PENDING = ("arrival", "kind", "where", "target", "label", "deadline", "serial", "is_tried")
_FROZEN_THEN, _BAD_THEN = 4, 7
_SERVED_IN_CONTEXT = 1


def sensor_from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    return {
        "learners": old["learners"],
        "rows": old["rows"],
        "labels": [dict(zip(_LABEL_STATE, row.tolist(), strict=True)) for row in old["books"]],
        "history": old["history"],
        "join": old["join"] and _join(old["join"]),
        "has_old_contexts": True,
    }


def common_from_version_1(old: list[Any]) -> dict[str, Any]:
    pending = np.array([label[: len(_PENDING)] for _, own in old for label in own], float).reshape(
        -1, len(_PENDING)
    )
    keys = [key for key, own in old for _ in own]
    return {"strays": {"keys": keys, "labels": _labels(pending)}, "learners": []}


def _labels(pending: Any) -> dict[str, Any]:
    columns = dict(zip(_PENDING, pending.T, strict=True))
    del columns["arrival"]
    return columns | {"outcome": np.full(len(pending), PENDING)}


def _join(old: dict[str, Any]) -> dict[str, Any]:
    times, ids, elapsed, outcomes = old["samples"].T
    now, elapsed_now = old["clock"][:2]
    is_frozen, is_bad = outcomes == _FROZEN_THEN, outcomes == _BAD_THEN
    unknown, served = np.full(len(times), np.nan), []
    for pages, (labels, held_last) in zip(old["receipts"], old["notes"], strict=True):
        values = contexts_of(pages)[:, _SERVED_IN_CONTEXT] if pages else unknown
        served.append({
            "label": labels,
            "is_labelled": ~np.isnan(labels),
            "value": values,
            "held_last": held_last,
            "quality": np.where(is_bad, BAD_INPUT, np.where(np.isnan(values), WARMING_UP, GOOD)),
            **dict.fromkeys(("deviation", "offset", "mean"), unknown),
        })  # fmt: skip
    return {
        "samples": {
            "time": times,
            "id": ids,
            "watermark": now - (elapsed_now - elapsed),
            "barred": FROZEN * is_frozen,
            "has_gap": is_bad,
        },
        "served": served,
        "contexts": old["receipts"],
        "pending": _labels(old["early"]),
        "labels_seen": old["claims_seen"],
    }
