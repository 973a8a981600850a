"""A bounded sample of labelled rows to rebuild from, and when to rebuild.

The history is an array of [row number, label, inputs...]. It holds the latest RECENT labels and a sample of
as many older ones, in which the old slowly give way. A *ledger* is an array that counts them.
"""

from typing import Any

import numpy as np

from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.states import checked, require
from streamcell.stream.jit import inner, lean

ROW, LABEL, INPUTS = range(3)
RECENT = 2048
CAPACITY = 2 * RECENT
UNORDERED = -1.0  # the row number of every row that `fit` was given

# STRAYS counts labelled rows outside the range that the rules know. DUE is the count of labels at which a
# running rebuild takes effect, or 0. The counts AT_START are as the last rebuild started.
ROWS, LABELS, ROWS_AT_START, LABELS_AT_START, STRAYS, DUE = range(6)
LEDGER_SIZE = 6

_FIRST_REBUILD = 64  # labels
_FEWEST_NEW = 16  # labels
_MANY_ROWS = 256


def new_history(n_inputs: int) -> Floats:
    return np.zeros((16, INPUTS + n_inputs))


def history_of(inputs: Floats, labels: Floats) -> tuple[Floats, Floats]:
    """The history and the ledger of a table that has just been trained on."""
    count = len(labels)
    kept = np.arange(min(count, CAPACITY))
    if count > CAPACITY:
        kept[:RECENT] = np.random.default_rng(0).choice(count - RECENT, RECENT, replace=False)
        kept[RECENT:] = np.roll(np.arange(count - RECENT, count), count)
    ledger = np.zeros(LEDGER_SIZE)
    ledger[[LABELS, LABELS_AT_START]] = count
    history = np.column_stack([np.full(len(kept), UNORDERED), labels[kept], inputs[kept]])
    return with_room(history, count), ledger


def with_room(history: Floats, labels: int) -> Floats:
    """A history that can take the next two labels."""
    if min(labels + 2, CAPACITY) <= len(history):
        return history
    longer = np.zeros((min(2 * labels + 2, CAPACITY), history.shape[1]))
    longer[: len(history)] = history
    return longer


def restore_history(state: dict[str, Any], n_inputs: int) -> tuple[Floats, Floats]:
    """The history and the ledger in a learner's stored state, whose rebuild is checked as well."""
    ledger = checked(state["ledger"], (LEDGER_SIZE,), "counts")
    require(((ledger >= 0) & (ledger < 2.0**53) & (ledger % 1 == 0)).all(), "counts")
    require(
        ledger[LABELS_AT_START] <= ledger[LABELS] and bool(ledger[DUE]) == bool(state["rebuild"]), "counts"
    )
    labels = int(ledger[LABELS])
    history = checked(state["history"], (min(labels, CAPACITY), INPUTS + n_inputs), "labels")
    if state["rebuild"]:
        job = state["rebuild"]["job"]
        remembered = checked(job["history"], (None, INPUTS + n_inputs), "rebuild")
        require(type(job["new_labels"]) is type(job["new_rows"]) is int and job["new_rows"] >= 0, "rebuild")
        require(min(len(remembered), job["new_labels"]) >= _FEWEST_NEW, "rebuild")
    return with_room(history, labels), ledger


def start_rebuild(history: Floats, ledger: Floats) -> dict[str, Any]:
    """Note the start in the ledger. Returns the history so far, and the labels and rows new since the last."""
    labels = int(ledger[LABELS])
    job: dict[str, Any] = {
        "history": history[:labels].copy(),
        "new_labels": labels - int(ledger[LABELS_AT_START]),
        "new_rows": int(ledger[ROWS] - ledger[ROWS_AT_START]),
    }
    ledger[ROWS_AT_START:] = ledger[ROWS], labels, 0, labels + min(max(job["new_labels"] // 5, 2), 256)
    return job


@lean
def needs_attention(history: Floats, ledger: Floats) -> bool:
    """Whether the history is out of room, or else a rebuild must start or take effect.

    Rebuilds come as the labels treble; sooner if labels are sparse, or the inputs have moved away.
    """
    if len(history) < CAPACITY and ledger[LABELS] + 2 > len(history):
        return True
    if ledger[DUE]:
        return bool(ledger[LABELS] >= ledger[DUE])
    known = ledger[LABELS_AT_START]
    usual = _FIRST_REBUILD if known < _FIRST_REBUILD else RECENT if 2 * known > RECENT else 2 * known
    new, new_rows = ledger[LABELS] - known, ledger[ROWS] - ledger[ROWS_AT_START]
    is_sparse = (
        (new_rows >= _MANY_ROWS)
        & (new_rows >= 2 * new)
        & (8 * new >= usual)
        & (ledger[LABELS] >= _FIRST_REBUILD / 2)
        & (new >= _FEWEST_NEW)
    )
    has_moved = (known > 0) & (new >= _FEWEST_NEW) & (ledger[STRAYS] >= 16 + usual / 8)
    return bool((new >= usual) | is_sparse | has_moved)


@inner
def slot_of(label_number: int) -> int:
    """Where one of the latest RECENT labels is."""
    return label_number if label_number < CAPACITY else RECENT + label_number % RECENT


@lean
def remember(history: Floats, ledger: Floats, row: float, inputs: Floats, label: float) -> None:
    number = int(ledger[LABELS])
    slot = slot_of(number)
    if number >= CAPACITY:
        # Reservoir sampling with a hash for a die, at odds that never fall below 1 in 8.
        places = number - RECENT if number < 9 * RECENT else 8 * RECENT
        place = ((number & 0x7FFFFFFF) * 2654435761 >> 11) % places
        for column in range(history.shape[1] if place < RECENT else 0):
            history[place, column] = history[slot, column]
    for column in range(history.shape[1] - INPUTS):
        history[slot, INPUTS + column] = inputs[column]
    history[slot, ROW], history[slot, LABEL] = row, label
    ledger[LABELS] += 1


@lean
def find(history: Floats, ledger: Floats, row: float) -> int:
    """The slot that holds a sample's label, or -1."""
    for slot in range(int(ledger[LABELS]) if ledger[LABELS] < CAPACITY else CAPACITY):
        if history[slot, ROW] == row:
            return slot
    return -1
