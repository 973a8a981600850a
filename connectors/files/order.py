"""The order in which a file's rows enter a flow, among themselves and beside other sources' records."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from streamcell.stream.errors import InputError

MOST_SORTED_CELLS = 3_000_000
_AT_ONCE = -(2**62)
"""The rank of a row that goes as soon as the one before it has."""
_WITNESSES = 16
_SORTED_BLOCK_CELLS = 16_384


class Rows(NamedTuple):
    first: int
    values: list[Any]
    times: list[Any] | None
    """None for a row without a time; after ranking, what lanes merge by."""
    progress: float


def ranked_by_time(blocks: Iterator[Rows]) -> Iterator[Rows]:
    """A row dated later than most of those after it goes at once, or one wild date would hold all others back."""
    for rows, following in pairwise(chain(blocks, [None])):
        assert rows
        assert rows.times
        timed = [row for row, time in enumerate(rows.times) if time is not None]
        ranks = np.full(len(rows.times), _AT_ONCE)
        if timed:
            later = [time for time in (following and following.times) or () if time is not None][:_WITNESSES]
            times = np.array([rows.times[row] for row in timed] + later)
            own = times[: len(timed)]
            padded = np.pad(times[1:], (0, _WITNESSES + 1), constant_values=times.max())
            earlier = (sliding_window_view(padded, _WITNESSES)[: len(own)] < own[:, None]).sum(axis=1)
            is_wild = 2 * earlier > np.minimum(_WITNESSES, len(times) - 1 - np.arange(len(own)))
            ranks[timed] = np.where(is_wild, _AT_ONCE, own)
        yield rows._replace(times=ranks.tolist())


def ranked_by_share(blocks: Iterator[Rows], count: int) -> Iterator[Rows]:
    """Files without times advance together: a row's rank is the share of its file that ends with it."""
    for rows in blocks:
        ends = range(rows.first + 1, rows.first + len(rows.values) + 1)
        yield rows._replace(times=[(end << 40) // max(1, count) for end in ends])


def is_newest_first(times: Sequence[int | InputError]) -> bool:
    steps = np.diff([time for time in times[:200] if isinstance(time, int)])
    return bool((steps < 0).sum() > max(1, 3 * (steps > 0).sum()))


def sorted_by_time(read: Callable[[], Iterator[Rows]], count: int, name: str) -> Iterator[Rows]:
    """The first `count` rows by time, then the rest as they were appended, so that positions keep their meaning."""
    times = (time for rows in read() for time in rows.times or () if time is not None)
    if all(earlier <= later for earlier, later in pairwise(times)):
        yield from read()
        return
    values: list[Any] = []
    own_times: list[int | None] = []
    width = 1
    for rows in read():
        values += rows.values
        own_times += rows.times or ()
        width = max(width, *(len(value) if isinstance(value, dict) else 1 for value in rows.values))
        if len(values) * width > MOST_SORTED_CELLS:
            raise InputError(
                f"{name} is not in order of time, and has over {MOST_SORTED_CELLS:,} cells, the most that are "
                "sorted in memory; sort it, oldest first"
            )
    # A row without a time stays behind the one above it.
    keys = list(
        accumulate(own_times[:count], lambda last, time: last if time is None else time, initial=_AT_ONCE)
    )
    order = [*np.argsort(np.array(keys[1:]), kind="stable").tolist(), *range(count, len(values))]
    size = max(1, _SORTED_BLOCK_CELLS // width)
    for first in range(0, len(order), size):
        part = order[first : first + size]
        progress = (first + len(part)) / len(order)
        yield Rows(first, [values[row] for row in part], [own_times[row] for row in part], progress)
