"""Makes sure that a key has one model, though its records may turn up in two partitions.

The first task to meet a key claims it. It releases the key some time after it has ceased to hold state for it.
"""

import asyncio
from collections.abc import Callable, Iterable

from streamcell.connectors.kafka.admin import Admin
from streamcell.connectors.kafka.claims import Claims
from streamcell.stream.batch import Batch
from streamcell.stream.contracts import Operator
from streamcell.stream.errors import shown
from streamcell.stream.state import KeyedState

# Claims are looked over whenever they have doubled and grown by this many.
SPARE_CLAIMS = 10_000
# For all of a flow's tasks together.
_CACHED_KEYS = 200_000


class OwnKeys(Operator):
    """Lets through only what belongs to one task."""

    def __init__(
        self, claims: Claims, task: int, tasks: int, admin: Admin, holds: Callable[[str], bool]
    ) -> None:
        self._claims, self._admin = claims, admin
        self._task, self._holds = task, holds
        self._own: set[str] = set()
        self._most_cached = _CACHED_KEYS // tasks
        self._kept = 0

    @property
    def state_name(self) -> str:
        return "(keys)"

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        if not batch.is_replay:
            await self._tidy()
        if batch.is_query:
            return await self._own_queries(batch)
        if not self._own.issuperset(batch.keys):
            batch = await self._own_samples(batch)
        if batch.labels and not self._own.issuperset(batch.labels.keys):
            owners = self._owners(set(batch.labels.keys) - self._own)
            rows = [row for row, key in enumerate(batch.labels.keys) if owners.get(key) in (self._task, None)]
            batch.labels, batch.labels_due = batch.labels.select(rows), batch.labels_due[rows]
        return batch

    async def _own_samples(self, batch: Batch) -> Batch:
        owners = self._owners(set(batch.keys) - self._own)
        while unclaimed := [key for key, owner in owners.items() if owner is None]:
            await self._claims.claim([("key", key) for key in unclaimed], self._task)
            owners |= self._owners(unclaimed)
        if len(self._own) > self._most_cached:
            self._own.clear()
        self._own.update(key for key, owner in owners.items() if owner == self._task)
        return batch.reject(
            {
                row: f"the key {shown(key)} has its model in partition {owners[key]} and also turned up in "
                f"partition {self._task}; produce each key to one partition, or set one_task = true in the flow"
                for row, key in enumerate(batch.keys)
                if owners.get(key, self._task) != self._task
            }
        )

    async def _own_queries(self, batch: Batch) -> Batch:
        """Every task reads every query, and exactly one must answer it."""
        first = self._claims.first
        pairs = [(("key", key), ("query", id_)) for key, id_ in zip(batch.keys, batch.ids, strict=True)]
        await self._claims.claim([pair[1] for pair in pairs if not any(map(first, pair))], self._task)
        places = [min(filter(None, map(first, pair)), default=None) for pair in pairs]
        return batch.select([row for row, place in enumerate(places) if place and place.task == self._task])

    def _owners(self, keys: Iterable[str]) -> dict[str, int | None]:
        return {key: place.task if (place := self._claims.first(("key", key))) else None for key in keys}

    async def _tidy(self) -> None:
        if self._claims.counts[self._task] > 2 * self._kept + SPARE_CLAIMS:
            self._own.clear()
            for page in self._claims.pages():
                await self._claims.release(
                    [key for key, place in page.items() if place.task == self._task and not self._holds(key)]
                )
                await asyncio.sleep(0)
            self._kept = self._claims.counts[self._task]
        if self._task == 0:
            await self._claims.trim(self._admin)
