"""The records that the label join's kernels pass around. Times are in milliseconds, and NaN is unknown."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Structs = NDArray[np.void]
Struct = Any
"""One item of such an array, which writes through to it."""

# What can become of a label. The last two are stages on its way, and are never counted.
LEARNED, CORRECTED, HELD, REPEATED, FROZEN, SUSPECT_SAMPLE, BAD_SAMPLE = range(7)
OUT_OF_RANGE, NOT_A_NUMBER, UNMATCHED, NO_MODEL, PENDING, MATCHED = range(7, 13)
OUTCOME_NAMES = (
    "learned",
    "corrected",
    "held",
    "repeated",
    "frozen",
    "suspect",
    "bad_input",
    "out_of_range",
    "not_a_number",
    "unmatched",
    "unknown_key",
)

CONFIRMED = len(OUTCOME_NAMES)
"""Among the counts of outcomes: held labels that later ones have borne out."""

# How a label in a row is known to be new, and not a held value.
BY_HABIT, ALWAYS, WHEN_CHANGED, BY_FLAG, BY_MARKER = range(5)
# How a label names its sample.
AT_TIME, WITH_ID, OF_ROW = range(3)


def layout(**fields: Any) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


RULES = layout(
    newness=int,
    lowest=float,
    highest=float,
    learns=bool,
    max_label_age=float,
    tolerance=float,
    dead_time=float,
    window=float,
    max_wait=float,
    max_waiting=int,
    delay=int,  # in rows
)
"""One target's settings."""

SAMPLE = layout(
    time=float,
    id=float,
    marker=float,  # the flag or stamp that says when the row's label is new
    sampled_at=float,
    watermark=float,  # its key's, once it had come
    run_start=np.int32,  # where its run of one id starts
    link=np.int32,  # where the previous run in its id's bucket ends
    barred=np.int8,  # FROZEN or SUSPECT_SAMPLE if its label must not be learned, else 0
    inherited=np.int8,  # the worst quality that earlier steps gave its inputs
    has_gap=bool,  # some input is no number
)
"""What is known of a sample beside its inputs."""

_SERVED: dict[str, Any] = {
    "value": float,
    "deviation": float,
    "offset": float,
    "held_last": float,  # what holding the last label would have served
    "mean": float,  # what the mean of the labels so far would have
    "quality": np.int8,
}
SERVED = layout(label=float, **_SERVED, is_labelled=bool)
"""What one target served for a sample, and the sample's label so far."""

LABEL = layout(
    label=float,
    where=float,  # an instant, an id or a row, as `kind` says
    deadline=float,
    serial=int,
    target=np.int16,
    kind=np.int8,
    is_tried=bool,  # its sample had not come when it was first looked for
    outcome=np.int8,
    needs_answers=bool,  # its samples can be chosen only once they are answered
    arrival=np.int32,  # how many of the call's samples came before it
    cause=np.int32,  # what decided it: a label's place in the batch, or -1 less a sample's place in the call
    met=np.int32,  # twice the count of the call's samples that are answered before it, to sort by
    first=np.int32,  # its samples' rows, or -1
    last=np.int32,
    instant=float,  # the time that it describes, unless it goes by id or row
    replaces=float,
    time=float,  # its sample's; without one, its own
    row=int,  # its sample's number in the key
    new_offset=float,  # once it was learned
    drift=float,  # its key's score after it
    is_drifting=bool,
    is_scored=bool,  # it is its sample's first, and the model and hold-last both had a value
    **_SERVED,
)
"""A label, from its arrival to its score."""

LABEL_STATE = layout(
    # The latest label in a row, and how such labels have been changing.
    value=float,
    marker=float,
    change=float,
    run=float,
    last_run=float,
    had_gap=float,
    changes=float,
    honesty=float,
    # The rivals.
    held_last=float,
    held_row=float,
    mean=float,
    count=float,
    # The times of the last two samples, now and when a label was last learned.
    last_time=float,
    time_before=float,
    learned_at=float,
    learned_before=float,
    misses=float,  # the share of recent labels that a model which does not learn has missed
)
"""What one key remembers of one target's labels."""


def blank(dtype: np.dtype[np.void], **values: Any) -> Structs:
    """One record to repeat: NaN in each float, and zero in the rest, but for `values`."""
    record = np.zeros(1, dtype)
    for name in dtype.names or ():
        record[name] = values.get(name, np.nan if dtype[name].kind == "f" else 0)
    return record


BLANK_SAMPLE = blank(SAMPLE, watermark=-np.inf)
BLANK_LABEL = blank(LABEL, outcome=PENDING, first=-1, last=-1, row=-1)
BLANK_STATE = blank(LABEL_STATE, run=0, had_gap=0, changes=0, honesty=0, held_row=0, count=0, misses=0)
NO_LABELS = BLANK_LABEL[:0]


def filled(record: Structs, count: int, **columns: Any) -> Structs:
    records = record.repeat(count)
    for name, column in columns.items():
        records[name] = column
    return records


def joined(parts: list[Structs]) -> Structs:
    """As bytes, which is several times quicker than letting NumPy compare the fields."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


def as_fields(record: Struct) -> dict[str, Any]:
    return dict(zip(record.dtype.names, record.item(), strict=True))


def from_fields(record: Struct, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        record[name] = value
