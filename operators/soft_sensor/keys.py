"""Deals a batch's samples and labels out to their keys."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from itertools import compress, pairwise
from operator import ne
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.soft_sensor.join import dump_labels, load_labels
from streamcell.operators.soft_sensor.layouts import NO_LABELS, NO_MODEL, Structs, joined
from streamcell.stream.state import KeyedState


class KeyGroups:
    """`order` brings each key's rows together, or is None if they are; `spans` gives their places after that."""

    def __init__(self, keys: list[str]) -> None:
        self.order: NDArray[np.intp] | None = None
        numbers = dict.fromkeys(keys, 0)
        self.edges = [0, len(keys)] if len(numbers) == 1 else list(range(len(keys) + 1))
        if 1 < len(numbers) < len(keys):
            numbers = dict(zip(numbers, range(len(numbers)), strict=True))
            codes = np.fromiter(map(numbers.__getitem__, keys), np.intp, len(keys))
            self.order = np.argsort(codes, kind="stable")
            self.edges = [0, *np.cumsum(np.bincount(codes)).tolist()]
        self.keys = list(numbers)

    @cached_property
    def spans(self) -> dict[str, tuple[int, int]]:
        return dict(zip(self.keys, pairwise(self.edges), strict=True))

    def gathered(self, rows: Any, axis: int = 0) -> Any:
        return rows if self.order is None else rows.take(self.order, axis)

    def scattered(self, rows: Any) -> Any:
        """The inverse of `gathered`."""
        return rows if self.order is None else rows.take(self._places, 0)

    @cached_property
    def _places(self) -> NDArray[np.intp]:
        assert self.order is not None
        return np.argsort(self.order)

    def batch_rows(self, places: Any) -> Any:
        """Where the rows at these places of the gathered order are in the batch."""
        return places if self.order is None else self.order[places]

    def rows_before(self, key: str, places: Any) -> Any:
        """How many of the key's rows lie before each of these places in the batch."""
        start, end = self.spans.get(key, (0, 0))
        if self.order is None:
            return np.minimum(np.maximum(places - start, 0), end - start)
        return np.searchsorted(self.order[start:end], places)


class Strays:
    """The labels of keys that have no model yet. Their first sample may be on its way, or go to another task."""

    def __init__(self) -> None:
        self.labels: OrderedDict[str, list[Structs]] = OrderedDict()
        self.count = 0

    def add(self, key: str, label: Structs, limit: int) -> Iterator[tuple[str, Structs]]:
        """Yields the labels that it pushes out, with their keys."""
        self.labels.setdefault(key, []).append(label.copy())
        self.count += 1
        while self.count > limit:
            oldest, waiting = next(iter(self.labels.items()))
            lost = waiting.pop(0)
            lost["outcome"], lost["cause"] = NO_MODEL, label["cause"]
            self.count -= 1
            if not waiting:
                del self.labels[oldest]
            yield oldest, lost

    def take(self, key: str) -> Structs:
        labels = joined(self.labels.pop(key))
        labels["arrival"], labels["cause"] = 0, -1
        self.count -= len(labels)
        return labels

    def state(self) -> dict[str, Any]:
        labels = joined([NO_LABELS, *(label for own in self.labels.values() for label in own)])
        return {"keys": [key for key, own in self.labels.items() for _ in own], "labels": dump_labels(labels)}

    def restore(self, state: dict[str, Any], targets: int) -> None:
        labels = load_labels(state["labels"], targets)
        for key, label in zip(state["keys"], labels[:, None], strict=True):
            self.labels.setdefault(key, []).append(label)
        self.count = len(labels)


class Turns(NamedTuple):
    """Keys that take their rows one after the other. Only a turn that stands alone has labels that `arrived`."""

    keys: list[str]
    edges: list[int]
    """Where each one's rows start, and then where the last one's end."""
    arrived: Structs = NO_LABELS


GivenUp = list[tuple[str, Structs]]


def turns_by_key(
    groups: KeyGroups, labels: Structs, keys: list[str], state: KeyedState, limit: int, given_up: GivenUp
) -> Iterator[Turns]:
    """One turn for each key, in the gathered order. `labels` arrive at places in the batch, and have `keys`."""
    dealt: dict[str, Structs] = {}
    # What happens to the strays, in order: (place in the batch, is it a key's first sample, number, key).
    events: list[tuple[int, bool, int, str]] = []
    by_key = KeyGroups(keys)
    for key, (start, end) in by_key.spans.items():
        numbers = by_key.batch_rows(np.arange(start, end))
        own = labels.take(numbers)
        own["arrival"] = groups.rows_before(key, own["arrival"])
        strays = 0 if key in state else int(np.count_nonzero(own["arrival"] == 0))
        events += [
            (int(labels[number]["arrival"]), False, number, key) for number in numbers[:strays].tolist()
        ]
        if strays < len(own):
            dealt[key] = own[strays:]
    if events or (None in state and state.peek(None).strays.count):
        firsts = ((key, start) for key, (start, _) in groups.spans.items() if key not in state)
        events += [(int(groups.batch_rows(start)), True, 0, key) for key, start in firsts]
    for _, is_first_sample, number, key in sorted(events):
        if not is_first_sample:
            given_up += state[None].strays.add(key, labels[number : number + 1], limit)
        elif key in state.peek(None).strays.labels:
            dealt[key] = joined([state[None].strays.take(key), dealt.get(key, NO_LABELS)])
    yield from _parted(groups.keys, groups.edges, dealt, dealt.pop)
    for key, own in dealt.items():
        yield Turns([key], [0, 0], own)


def _parted(
    keys: list[str], edges: list[int], labelled: Collection[str], take: Callable[[str], Structs]
) -> Iterator[Turns]:
    """Each key that is `labelled` stands alone in its first turn, with what `take` removes from there."""
    first = 0
    for turn in compress(range(len(keys)), map(labelled.__contains__, keys)) if labelled else ():
        if turn > first:
            yield Turns(keys[first:turn], edges[first : turn + 1])
        first = turn + 1
        yield Turns(keys[turn:first], edges[turn : first + 1], take(keys[turn]))
    if first < len(keys):
        yield Turns(keys[first:], edges[first:])


def turns_in_order(
    rows: list[str], labels: Structs, keys: list[str], state: KeyedState, limit: int, given_up: GivenUp
) -> Iterator[Turns]:
    """Where keys share a model, each sample and label must have its turn in the order of the batch."""
    strays, start = state[None].strays, 0
    for number, arrival in enumerate([*labels["arrival"].tolist(), len(rows)]):
        if arrival > start:
            is_change = map(ne, rows[start + 1 : arrival], rows[start:arrival])
            starts = [start, *compress(range(start + 1, arrival), is_change)]
            yield from _parted([rows[row] for row in starts], [*starts, arrival], strays.labels, strays.take)
            start = arrival
        if number < len(labels):
            label = labels[number : number + 1]
            label["arrival"] = 0
            if keys[number] in state:
                yield Turns([keys[number]], [start, start], label)
            else:
                given_up += strays.add(keys[number], label, limit)
