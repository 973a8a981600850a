"""The order in which a file's rows enter a flow, among themselves and beside other sources' records."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from streamcell.stream.errors import InputError
from streamcell.stream.rows import Rows

MOST_SORTED_CELLS = 25_000_000
_AT_ONCE = -(2**62)
"""The rank of a row that goes as soon as the one before it has."""
_WITNESSES = 16
_LEAP = 60_000


class Block(NamedTuple):
    first: int
    values: Rows
    times: list[Any] | None
    """None for a row without a time; after ranking, what partitions merge by."""
    progress: float


def ranked_by_time(blocks: Iterator[Block]) -> Iterator[Block]:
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


def ranked_by_share(blocks: Iterator[Block], count: int) -> Iterator[Block]:
    """Files without times advance together: a row's rank is the share of its file that ends with it."""
    for rows in blocks:
        ends = range(rows.first + 1, rows.first + len(rows.values) + 1)
        yield rows._replace(times=[(end << 40) // max(1, count) for end in ends])


def is_newest_first(times: Sequence[int | InputError]) -> bool:
    steps = np.diff([time for time in times[:200] if isinstance(time, int)])
    return bool((steps < 0).sum() > max(1, 3 * (steps > 0).sum()))


def is_ordered(pieces: Iterable[list[Any]]) -> bool:
    last = np.empty(0, np.int64)
    for times in pieces:
        own = np.concatenate([last, np.array([time for time in times if type(time) is int], np.int64)])
        if (np.diff(own) < 0).any():
            return False
        last = own[-1:]
    return True


def goes_over_again(pieces: Iterable[tuple[list[Any], list[str]]]) -> bool:
    """Whether a key's rows return to a time that it has passed, as those of a history listed tag after tag do."""
    spans: dict[str, _Span] = {}
    for times, keys in pieces:
        for time, key in zip(times, keys, strict=True):
            if type(time) is int:
                span = spans.get(key) or spans.setdefault(key, _Span(time))
                if span.is_revisited_at(time):
                    return True
    return False


class _Span:
    """One wild date, a little jitter, or a clock that is reset to long ago is no return."""

    def __init__(self, time: int) -> None:
        self._start = self._end = self._last = time
        self._behind = 0

    def is_revisited_at(self, time: int) -> bool:
        self._end, self._last = max(self._end, min(self._last, time)), time
        length, lag = self._end - self._start, self._end - time
        self._behind = self._behind + 1 if min(_LEAP, length / 2) < lag <= 100 * length else 0
        return self._behind >= (2 if lag > _LEAP else _WITNESSES)


def order_by_time(times: list[Any], count: int) -> NDArray[np.intp]:
    """The first `count` rows by time, then the rest as they were appended, so that positions keep their meaning."""
    keys = np.array([time if type(time) is int else _AT_ONCE for time in times[:count]], np.int64)
    # A row without a time stays behind the one above it.
    above = np.maximum.accumulate(np.where(keys > _AT_ONCE, np.arange(len(keys)), 0))
    return np.concatenate([np.argsort(keys[above], kind="stable"), np.arange(len(keys), len(times))])
