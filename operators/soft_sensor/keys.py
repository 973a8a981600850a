"""Deals a batch's samples and labels out to their keys."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning.learner import Floats
from streamcell.operators.soft_sensor.join import NO_CLAIMS
from streamcell.operators.soft_sensor.matching import ARRIVAL, CLAIM_WIDTH, TARGET
from streamcell.stream.state import KeyedState


class Shares:
    """`order` brings each key's rows together, or is None if they are; `spans` gives their places after that."""

    def __init__(self, keys: list[str]) -> None:
        self.order: NDArray[np.intp] | None = None
        numbers = dict.fromkeys(keys, 0)
        edges: Any = range(len(keys) + 1)
        if len(numbers) == 1:
            edges = (0, len(keys))
        elif len(numbers) < len(keys):
            numbers = dict(zip(numbers, range(len(numbers)), strict=True))
            codes = np.fromiter(map(numbers.__getitem__, keys), np.intp, len(keys))
            self.order = np.argsort(codes, kind="stable")
            edges = [0, *np.cumsum(np.bincount(codes)).tolist()]
        self.spans: dict[str, tuple[int, int]] = dict(zip(numbers, pairwise(edges), strict=True))

    def gathered(self, rows: Floats) -> Floats:
        return rows if self.order is None else rows[self.order]

    def scattered(self, rows: Floats) -> Floats:
        """The inverse of `gathered`."""
        if self.order is None:
            return rows
        restored = np.empty_like(rows)
        restored[self.order] = rows
        return restored

    def first_row(self, key: str) -> int:
        start = self.spans[key][0]
        return start if self.order is None else int(self.order[start])

    def rows_before(self, key: str, places: Floats) -> Any:
        """How many of the key's rows lie before each of these places in the batch."""
        start, end = self.spans.get(key, (0, 0))
        if self.order is None:
            return np.minimum(np.maximum(places - start, 0), end - start)
        return np.searchsorted(self.order[start:end], places)


class Strays:
    """The claims of keys that have no model yet. Their first sample may be on its way, or go to another task."""

    def __init__(self, claims: dict[str, list[list[float]]]) -> None:
        self.claims = OrderedDict(claims)
        self.count = sum(map(len, claims.values()))

    def add(self, key: str, claim: list[float], limit: int) -> Iterator[int]:
        """Yields the targets of the claims that it pushes out."""
        self.claims.setdefault(key, []).append(claim)
        self.count += 1
        while self.count > limit:
            oldest, waiting = next(iter(self.claims.items()))
            yield int(waiting.pop(0)[TARGET])
            self.count -= 1
            if not waiting:
                del self.claims[oldest]

    def take(self, key: str) -> Floats:
        claims = np.array(self.claims.pop(key, []), np.float64).reshape(-1, CLAIM_WIDTH)
        claims[:, ARRIVAL] = 0
        self.count -= len(claims)
        return claims


def deal_claims(
    claims: Floats, keys: list[str], shares: Shares, state: KeyedState, limit: int
) -> tuple[dict[str, Floats], list[int]]:
    """Each key's claims, with arrivals counted in its own rows, and the targets of the strays given up."""
    dealt: dict[str, Floats] = {}
    # What happens to the strays, in order: (place in the batch, is it a key's first sample, number, key).
    events: list[tuple[int, bool, int, str]] = []
    by_key = Shares(keys)
    numbers = np.arange(len(keys)) if by_key.order is None else by_key.order
    for key, (start, end) in by_key.spans.items():
        own = claims[numbers[start:end]]
        places, own[:, ARRIVAL] = own[:, ARRIVAL].copy(), shares.rows_before(key, own[:, ARRIVAL])
        strays = 0 if key in state else int(np.count_nonzero(own[:, ARRIVAL] == 0))
        events += [(int(places[row]), False, int(numbers[start + row]), key) for row in range(strays)]
        if strays < len(own):
            dealt[key] = own[strays:]
    given_up: list[int] = []
    if events or (None in state and state.peek(None).count):
        events += [(shares.first_row(key), True, 0, key) for key in shares.spans if key not in state]
    for _, is_first_sample, number, key in sorted(events):
        if not is_first_sample:
            given_up += state[None].add(key, claims[number].tolist(), limit)
        elif key in state.peek(None).claims:
            dealt[key] = np.concatenate([state[None].take(key), dealt.get(key, NO_CLAIMS)])
    return dealt, given_up
