"""One key's samples that wait for late labels, and its labels that wait for their samples."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamcell.operators.learning.learner import Floats
from streamcell.operators.soft_sensor import matching
from streamcell.operators.soft_sensor.ids import ID_RANGE
from streamcell.operators.soft_sensor.layouts import (
    AT_TIME,
    BLANK_LABEL,
    BLANK_SAMPLE,
    FROZEN,
    NO_LABELS,
    NOT_A_NUMBER,
    OF_ROW,
    OUT_OF_RANGE,
    PENDING,
    SAMPLE,
    SERVED,
    SUSPECT_SAMPLE,
    WITH_ID,
    Struct,
    Structs,
    blank,
    filled,
    joined,
)
from streamcell.stream.errors import InputError

_STORED_OF_SAMPLES = ("time", "id", "watermark", "barred", "has_gap")
_STORED_OF_LABELS = ("label", "where", "deadline", "serial", "target", "kind", "is_tried", "outcome", "time")
_NO_SPAN = blank(matching.TIME_SPAN, least=np.inf, greatest=-np.inf)
_PAGE = 512


class Waiting(NamedTuple):
    """A join's arrays for one target."""

    samples: Structs
    served: Structs
    contexts: Floats
    blocks: Structs
    buckets: matching.Rows
    oldest: matching.Rows


class Join:
    """Rows `oldest` to `end` of its arrays are waiting. A labelled sample stays, for it may be corrected."""

    __slots__ = (
        "_labels_seen", "_oldest", "blocks", "buckets", "contexts", "end", "first_row", "nbytes", "pending",
        "samples", "served", "waiting",
    )  # fmt: skip

    def __init__(self, context_widths: Sequence[int]) -> None:
        self.samples = np.empty(0, SAMPLE)
        self.served = [np.empty(0, SERVED) for _ in context_widths]
        self.contexts = [np.empty((0, width)) for width in context_widths]
        """For each target, what its learner needs to learn each sample later."""
        self._oldest, self.end = np.zeros(1, np.int32), 0
        self.first_row = 0
        """The row number, in its key, of the arrays' first row."""
        self.pending = NO_LABELS
        self._labels_seen = 0
        self.make_room(0)

    @property
    def oldest(self) -> int:
        return int(self._oldest.item())

    def take(self, new: Structs, labels: Structs, rules: Struct, is_last: bool = False) -> Structs:
        """Add samples, and labels in order of arrival. Returns the labels that are decided, in that order.

        A label that names a row means one of these samples. The caller writes their contexts and what was served.
        """
        if self.end + len(new) > len(self.samples):
            self.make_room(len(new))
        start = self.end
        self.end += len(new)
        moments = np.empty(len(new) + 1, matching.MOMENT)
        self._oldest[0] = matching.enter(
            self.samples, self.blocks, self.buckets, rules, self.oldest, start, new, moments
        )
        if len(labels):
            labels["serial"] = np.arange(self._labels_seen, self._labels_seen + len(labels))
            labels["where"] += start * (labels["kind"] == OF_ROW)
            self._labels_seen += len(labels)
        elif not len(self.pending):
            return labels
        labels = joined([self.pending, labels])
        pending = matching.match(
            labels, self.samples, self.served[0], self.blocks, self.buckets, rules, moments, start, is_last
        )
        if pending == len(labels):
            self.pending, labels = labels, NO_LABELS
        else:
            is_pending = labels["outcome"] == PENDING
            self.pending, labels = labels.compress(is_pending), labels.compress(~is_pending)
        self.pending["arrival"], self.pending["cause"] = 0, -1
        return labels.take(labels["met"].argsort(kind="stable")) if len(labels) > 1 else labels

    def state(self) -> dict[str, Any]:
        rows = slice(self.oldest, self.end)
        if pending := dump_labels(self.pending) if len(self.pending) else None:
            pending["where"] = pending["where"] - self.oldest * (pending["kind"] == OF_ROW)
        return {
            "samples": {name: self.samples[name][rows] for name in _STORED_OF_SAMPLES},
            "served": [{name: own[name][rows] for name in SERVED.names or ()} for own in self.served],
            "contexts": [pages_of(contexts[rows]) for contexts in self.contexts],
            "pending": pending,
            "labels_seen": self._labels_seen,
        }

    def restore(self, state: dict[str, Any], rows_seen: int) -> None:
        count = len(state["samples"]["time"])
        self.make_room(count)
        samples = self.samples[:count]
        samples[:] = filled(BLANK_SAMPLE, count, **state["samples"])
        for served, columns in zip(self.served, state["served"], strict=True):
            for name, column in columns.items():
                served[name][:count] = column
        for contexts, pages in zip(self.contexts, state["contexts"], strict=True):
            contexts[:count] = contexts_of(pages) if count else 0
        self.pending = load_labels(state["pending"], len(self.served)) if state["pending"] else NO_LABELS
        self.end, self.first_row, self._labels_seen = count, rows_seen - count, int(state["labels_seen"])
        rows = self.pending["where"][self.pending["kind"] == OF_ROW]
        if not (
            np.isin(samples["barred"], (0, FROZEN, SUSPECT_SAMPLE)).all()
            and not ((samples["id"] < 0) | (samples["id"] > ID_RANGE)).any()
            and (rows < count).all()
            and (np.diff(self.pending["serial"], append=self._labels_seen) >= 1).all()
        ):
            raise InputError("its waiting samples are not valid")
        matching.index(self.samples, self.blocks, self.buckets, count)

    def make_room(self, extra: int) -> None:
        """Move the waiting samples to the front of arrays that have room for `extra` more, and to spare."""
        rows, count = slice(self.oldest, self.end), self.end - self.oldest
        size = count + extra + max(count // 4, extra // 2, 8)
        if size <= len(self.samples) <= 2 * size:
            size = len(self.samples)
        self.samples = _moved(self.samples, rows, size)
        self.served = [_moved(served, rows, size) for served in self.served]
        self.contexts = [_moved(contexts, rows, size) for contexts in self.contexts]
        for served in self.served:
            served["is_labelled"][count:] = False
        if len(self.pending):
            self.pending["where"] -= self.oldest * (self.pending["kind"] == OF_ROW)
        self.first_row += self.oldest
        self._oldest[0], self.end = 0, count
        self.blocks = _NO_SPAN.repeat(size // matching.BLOCK + 1)
        self.buckets = np.full(size, -1, np.int32)
        matching.index(self.samples, self.blocks, self.buckets, count)
        self.waiting = [
            (self.samples, served, contexts, self.blocks, self.buckets, self._oldest)
            for served, contexts in zip(self.served, self.contexts, strict=True)
        ]
        self.nbytes = sum(each.nbytes for each in (self.samples, self.buckets, *self.served, *self.contexts))


def _moved(array: Any, rows: slice, size: int) -> Any:
    new = array if len(array) == size else np.empty((size, *array.shape[1:]), array.dtype)
    # Flat bytes may overlap without a copy being made.
    kept = array[rows].reshape(-1).view(np.uint8)
    new.reshape(-1).view(np.uint8)[: len(kept)] = kept
    return new


def dump_labels(labels: Structs) -> dict[str, Any]:
    return {name: labels[name] for name in _STORED_OF_LABELS}


def load_labels(columns: dict[str, Any], targets: int) -> Structs:
    labels = filled(BLANK_LABEL, len(columns["label"]), cause=-1, **columns)
    kinds, where = labels["kind"], labels["where"]
    is_numbered = np.isin(kinds, (WITH_ID, OF_ROW)) & (where >= 0) & (where <= ID_RANGE)
    is_known = np.isin(labels["outcome"], (PENDING, OUT_OF_RANGE, NOT_A_NUMBER))
    is_placed = is_numbered | ((kinds == AT_TIME) & np.isfinite(where))
    if not (is_known & is_placed & (labels["target"] >= 0) & (labels["target"] < targets)).all():
        raise InputError("its waiting labels are not valid")
    return labels


def pages_of(contexts: Floats) -> list[object]:
    """Each page is made only as it is packed."""
    return [partial(_page, contexts[first : first + _PAGE]) for first in range(0, len(contexts), _PAGE)]


def _page(contexts: Floats) -> tuple[Any, Any, Floats]:
    """Columns that lose nothing by it take four bytes."""
    with np.errstate(over="ignore", invalid="ignore"):
        short = contexts.astype(np.float32)
    is_short = (short == contexts).all(axis=0)
    return is_short, short.compress(is_short, axis=1), contexts.compress(~is_short, axis=1)


def contexts_of(pages: list[Any]) -> Floats:
    pages = [page() if callable(page) else page for page in pages]
    contexts = np.empty((sum(len(short) for _, short, _ in pages), len(pages[0][0])))
    for first, (is_short, short, long) in zip(range(0, len(contexts), _PAGE), pages, strict=True):
        page = contexts[first : first + _PAGE]
        page[:, is_short], page[:, ~is_short] = short, long
    return contexts
