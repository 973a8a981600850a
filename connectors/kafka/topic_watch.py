"""Knows topics by their ids. A topic that is deleted and made again keeps its name, but not its offsets."""

import asyncio
import math
import time
from collections.abc import Mapping

from streamcell.connectors.kafka.admin import Admin, Topic
from streamcell.connectors.kafka.source import PartitionsChanged
from streamcell.stream.checkpoint import Checkpoint

# An answer serves for this many times as long as it took, up to the limit. Replacing a topic takes longer.
_FRESH_TIMES, _MOST_FRESH_SECONDS = 10, 0.25


def is_replaced(stored_id: str | None, present: Topic | None) -> bool:
    """Where the broker gives no ids, only a missing topic shows."""
    return stored_id is not None and (
        present is None or bool(stored_id and present.id and stored_id != present.id)
    )


def replaced_inputs(checkpoint: Checkpoint, inputs: list[str], present: Mapping[str, Topic]) -> list[str]:
    """Those of `inputs` in which the checkpoint's positions no longer mean anything."""
    begun = {name.rpartition(":")[0] for (_, name), offset in checkpoint.positions.items() if offset}
    return [
        topic
        for topic in inputs
        if topic in begun and is_replaced(checkpoint.topic_ids.get(topic, ""), present.get(topic))
    ]


class TopicWatch:
    """Notices a change under a running flow. The flow then starts again, and its start decides what that means."""

    def __init__(self, admin: Admin, topics: dict[str, Topic], inputs: list[str]) -> None:
        self._admin = admin
        self._topics = self._latest = topics
        self._asking = asyncio.Lock()
        self._asked = self._fresh_until = -math.inf
        self.input_ids = {topic: topics[topic].id for topic in inputs if topic in topics}

    async def confirm(self) -> None:
        """All of a worker's tasks of the flow share the answer."""
        called = time.monotonic()
        async with self._asking:
            if called > self._fresh_until:
                asked = time.monotonic()
                self._latest = await self._admin.describe(self._topics)
                for name, topic in self._topics.items():
                    if is_replaced(topic.id, self._latest.get(name)):
                        raise PartitionsChanged(f"the topic {name} was deleted")
                self._asked = asked
                self._fresh_until = asked + min(
                    _FRESH_TIMES * (time.monotonic() - asked), _MOST_FRESH_SECONDS
                )

    def weakness(self, within_seconds: float) -> str | None:
        """Why writes may hang though the cluster answers."""
        if time.monotonic() - self._asked > within_seconds:
            return None
        for name, topic in self._latest.items():
            for number, partition in enumerate(topic.partitions):
                if partition["leader"] < 0:
                    return f"partition {number} of {name} has no leader"
                if (in_sync := len(partition["isr"])) < len(partition["replicas"]):
                    return (
                        f"partition {number} of {name} has {in_sync} of {len(partition['replicas'])} replicas "
                        "in sync, which may be fewer than its min.insync.replicas"
                    )
        return None
