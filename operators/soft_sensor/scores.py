"""The records of a step's `scores`: one for each label, beside what was served for it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamcell.operators.soft_sensor.layouts import OUTCOME_NAMES, Structs, joined
from streamcell.stream.batch import Batch, Record
from streamcell.stream.quality import QUALITY_NAMES

FIELDS = (
    "_id", "_time", "key", "target", "label", "value", "deviation", "quality", "residual", "outcome", "offset",
    "drift", "drifting",
)  # fmt: skip


class Decided(NamedTuple):
    """One target's labels that some turns decided."""

    keys: list[str]
    """Of each label."""
    start: int
    """Where the turns' samples begin."""
    labels: Structs


def score_records(
    batch: Batch, decided: Sequence[Decided], targets: Sequence[str], batch_rows: Callable[[Any], Any] | None
) -> tuple[list[Record], list[str]]:
    """With their keys. Each takes its place and its id from the record that decided it, so batches change neither.

    `batch_rows` finds the turns' samples in the batch. It is None at the end of the sources.
    """
    sizes = [len(each.labels) for each in decided]
    labels = joined([each.labels for each in decided])
    keys = np.array([key for each in decided for key in each.keys], object)
    causes = labels["cause"].astype(np.intp)
    if batch_rows is None or not (batch or batch.labels):
        origins = np.array(
            [f"end@{key}@{row}" for key, row in zip(keys, labels["row"].tolist(), strict=True)], object
        )
        order = np.arange(len(labels))
    else:
        is_sample = (causes < 0) & bool(batch)
        rows = np.repeat([each.start for each in decided], sizes)[is_sample] - 1 - causes[is_sample]
        rows, causes = batch_rows(np.minimum(rows, len(batch) - 1)), np.maximum(causes[~is_sample], 0)
        places, origins = np.empty((2, len(labels)), np.intp), np.empty(len(labels), object)
        places[0, is_sample], places[1, is_sample] = rows, np.iinfo(np.intp).max
        places[0, ~is_sample], places[1, ~is_sample] = batch.labels_due[causes], causes
        for part, chosen, found in ((batch, is_sample, rows), (batch.labels, ~is_sample, causes)):
            if part and len(found):
                ids = part.ids
                origins[chosen] = [ids[row] for row in found.tolist()]
        order = np.lexsort((labels["serial"], labels["target"], places[1], places[0]))
    labels, keys, origins = labels.take(order), keys[order].tolist(), origins[order].tolist()

    seen: Counter[str] = Counter()
    ids = []
    for origin in origins:
        ids.append(f"{origin}#{seen[origin]}")
        seen[origin] += 1
    columns = (
        ids,
        [None if math.isnan(time) else int(time) for time in labels["time"].tolist()],
        [key or None for key in keys],
        [targets[target] for target in labels["target"].tolist()],
        *map(_numbers, (labels["label"], labels["value"], labels["deviation"])),
        [QUALITY_NAMES[code] if row >= 0 else None for code, row in labels[["quality", "row"]].tolist()],
        _numbers(labels["label"] - labels["value"]),
        [OUTCOME_NAMES[outcome] for outcome in labels["outcome"].tolist()],
        _numbers(labels["new_offset"]),
        _numbers(np.where(labels["row"] >= 0, labels["drift"], np.nan)),
        [is_drifting if row >= 0 else None for is_drifting, row in labels[["is_drifting", "row"]].tolist()],
    )
    return [dict(zip(FIELDS, values, strict=True)) for values in zip(*columns, strict=True)], keys


def _numbers(column: Any) -> list[float | None]:
    return [number if math.isfinite(number) else None for number in column.tolist()]
