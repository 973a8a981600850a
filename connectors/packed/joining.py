"""Makes messages from pieces, a column of pieces at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streamcell.connectors.packed.primitives import DATA, PLACES, ROOM, compiled_for, copy
from streamcell.stream.packed import NULL, PADDING, Packed

_NO_ROOM = np.empty(0, np.uint8)


class Piece(NamedTuple):
    """Each item between `before` and `after`. A row whose item is None gets none of the three."""

    items: Packed
    before: bytes = b""
    after: bytes = b""


@compiled_for(ROOM, PLACES, DATA, PLACES, PLACES, DATA, DATA)
def _put(out: Any, cursors: Any, data: Any, starts: Any, ends: Any, before: Any, after: Any) -> None:
    """Write each row's piece at its cursor, and move that on. With an empty `out` it only measures."""
    for row in range(len(cursors)):
        at, start, length = cursors[row], starts[row], ends[row] - starts[row]
        if start != NULL:
            cursors[row] = at + len(before) + length + len(after)
            if len(out):
                at = copy(out, at, before, 0, len(before)) if len(before) else at
                at = copy(out, at, data, start, length)
                if len(after):
                    copy(out, at, after, 0, len(after))


def joined(pieces: Sequence[Piece]) -> Packed:
    """For each row its pieces in turn. The rows follow one another in a buffer of their own."""
    columns = [
        (
            items.data,
            items.starts,
            items.ends,
            np.frombuffer(before, np.uint8),
            np.frombuffer(after, np.uint8),
        )
        for items, before, after in pieces
    ]
    lengths = np.zeros(len(pieces[0].items), np.int64)
    if any(len(piece.items) != len(lengths) for piece in pieces):
        raise ValueError("the pieces differ in their numbers of rows")
    for column in columns:
        _put(_NO_ROOM, lengths, *column)
    starts = lengths.cumsum() - lengths
    out, cursors = np.empty(lengths.sum() + len(PADDING), np.uint8), starts.copy()
    out[-len(PADDING) :] = 0
    for column in columns:
        _put(out, cursors, *column)
    return Packed(out, starts, cursors)


def run_together(items: Packed, before: bytes = b"") -> memoryview:
    return joined([Piece(items, before)]).data[: -len(PADDING)].data
