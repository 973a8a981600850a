"""Which worker gets which task: sticky (as in KIP-54), even over a pipeline's flows, and never back to an older
configuration while a worker with the newer one is there."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import msgpack
from aiokafka.coordinator.assignors.abstract import AbstractPartitionAssignor
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata


@dataclass
class Share:
    """What one worker holds of one flow."""

    is_live: bool = False
    """Cameras are spread among themselves, apart from the other flows."""
    tasks: int = 1
    held: list[int] = field(default_factory=list)
    epoch: int = 0
    """Counts the flow's assignments. A worker that was paused comes back with claims from an old one."""
    revision: str = ""
    """A digest of the flow's settings in this worker."""
    newest: str = ""
    upgraded: list[int] = field(default_factory=list)
    """The tasks that the revision `newest` has run, which was the newest at the last assignment."""
    born: float = field(default_factory=time.time)


Placement = dict[str, Share]
"""One worker's shares, by flow."""


def deal(flow: str, workers: Mapping[str, Placement]) -> dict[str, Share]:
    """Each worker's next share of `flow`.

    Every flow has a group of its own, whose leader plans all the flows and carries out its own part.
    """
    own = {
        worker: workers[worker][flow] for worker in sorted(workers, key=lambda w: (workers[w][flow].born, w))
    }
    # Revisions in the order in which they came to the group.
    newest = list(dict.fromkeys(share.revision for share in own.values()))[-1]
    upgraded = {task for share in own.values() if share.newest == newest for task in share.upgraded}
    is_live = next(iter(own.values())).is_live
    plan = _Plan(
        list(own), {(flow, task) for task in upgraded}, {w for w in own if own[w].revision == newest}
    )
    claims = [(name, worker, share) for worker in own for name, share in workers[worker].items()]
    for name, worker, share in sorted(claims, key=lambda claim: -claim[2].epoch):
        if share.is_live == is_live:
            plan.keep(name, worker, share)
    plan.complete()
    held = {worker: sorted(plan.held[flow][worker]) for worker in own}
    upgraded.update(task for worker in plan.up_to_date for task in held[worker])
    epoch = max(share.epoch for share in own.values()) + 1
    return {
        worker: replace(share, held=held[worker], epoch=epoch, newest=newest, upgraded=sorted(upgraded))
        for worker, share in own.items()
    }


class _Plan:
    def __init__(self, workers: list[str], upgraded: set[tuple[str, int]], up_to_date: set[str]) -> None:
        self.up_to_date = up_to_date
        self.held: dict[str, dict[str, list[int]]] = {}
        self._workers, self._upgraded = workers, upgraded
        self._tasks: Counter[str] = Counter()
        self._taken: set[tuple[str, int]] = set()
        self._totals: Counter[str] = Counter()

    def keep(self, flow: str, worker: str, share: Share) -> None:
        self._tasks[flow] = max(self._tasks[flow], share.tasks)
        self.held.setdefault(flow, {worker: [] for worker in self._workers})
        for task in share.held:
            if task < share.tasks and (flow, task) not in self._taken and self._may_run(flow, task, worker):
                self._give(flow, task, worker)

    def complete(self) -> None:
        # The groups do not rebalance at the same moment. Favouring each flow's own worker makes their plans agree.
        favoured = {
            flow: self._workers[turn % len(self._workers)] for turn, flow in enumerate(sorted(self.held))
        }
        for flow, favourite in favoured.items():
            for task in range(self._tasks[flow]):
                if (flow, task) not in self._taken:
                    self._give(flow, task, self._taker(flow, task, favourite))
        while self._even_out_all(favoured):
            pass

    def _even_out_all(self, favoured: dict[str, str]) -> bool:
        moves = sum(self._even_out(flow, [favourite]) for flow, favourite in favoured.items())
        return bool(moves) or any(self._even_out(flow, self._workers) for flow in favoured)

    def _taker(self, flow: str, task: int, favourite: str) -> str:
        has_room = self._totals[favourite] < math.ceil(self._tasks.total() / len(self._workers))
        return min(
            (worker for worker in self._workers if self._may_run(flow, task, worker)),
            key=lambda w: (len(self.held[flow][w]), not (w == favourite and has_room), self._totals[w]),
        )

    def _even_out(self, flow: str, takers: list[str]) -> bool:
        """Move one task, if that makes the flow more even, or leaves it so and makes the totals more even."""
        held = self.held[flow]

        def load(worker: str) -> tuple[int, int]:
            return len(held[worker]), self._totals[worker]

        least = min(map(load, self._workers))
        for taker in sorted(takers, key=load):
            if len(takers) == 1 and load(taker) > least:
                return False
            for giver in sorted(self._workers, key=load, reverse=True):
                if (len(held[giver]) - len(held[taker]), self._totals[giver] - self._totals[taker]) < (1, 2):
                    break
                for task in reversed(held[giver]):
                    if self._may_run(flow, task, taker):
                        held[giver].remove(task)
                        self._totals[giver] -= 1
                        self._give(flow, task, taker)
                        return True
        return False

    def _may_run(self, flow: str, task: int, worker: str) -> bool:
        return worker in self.up_to_date or (flow, task) not in self._upgraded

    def _give(self, flow: str, task: int, worker: str) -> None:
        self.held[flow][worker].append(task)
        self._taken.add((flow, task))
        self._totals[worker] += 1


class Assignor(AbstractPartitionAssignor):  # type: ignore[misc]
    """Shares travel as the user data of the group's protocol."""

    name = "streamcell"

    def __init__(self, flow: str, topic: str, placement: Placement) -> None:
        self._flow, self._topic, self._placement = flow, topic, placement

    def metadata(self, topics: Iterable[str]) -> ConsumerProtocolMemberMetadata:
        shares = {flow: asdict(share) for flow, share in self._placement.items()}
        return ConsumerProtocolMemberMetadata(0, list(topics), msgpack.packb(shares))

    def assign(self, cluster: Any, members: Mapping[str, Any]) -> dict[str, ConsumerProtocolMemberAssignment]:
        workers = {member: self._read(told.user_data) for member, told in members.items()}
        return {
            member: ConsumerProtocolMemberAssignment(
                0, [(self._topic, share.held)], msgpack.packb(asdict(share))
            )
            for member, share in deal(self._flow, workers).items()
        }

    def on_assignment(self, assignment: ConsumerProtocolMemberAssignment) -> None:
        share = self._placement[self._flow]
        share.held = [partition.partition for partition in assignment.partitions()]
        if assignment.user_data:
            told = Share(**msgpack.unpackb(assignment.user_data))
            share.epoch, share.newest, share.upgraded = told.epoch, told.newest, told.upgraded

    def _read(self, user_data: bytes) -> Placement:
        """A member that tells nothing counts as the oldest."""
        shares = msgpack.unpackb(user_data) if user_data else {}
        silent = Share(self._placement[self._flow].is_live, born=0)
        return {self._flow: silent} | {flow: Share(**share) for flow, share in shares.items()}
