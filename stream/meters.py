"""A flow's running counts. They are plain numbers, updated per batch and read when someone asks."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamcell.stream.batch import Batch

LATENCY_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
RECENT_LETTERS = 20


class Letter(NamedTuple):
    """A dead letter, as the log and the live page tell of it."""

    id: str
    reason: str
    time: int | None
    place: str | None
    """Where a person finds the record, if its id does not say."""
    seen: float
    """When it was set aside, in milliseconds."""


@dataclass
class FlowMeter:
    records_in: int = 0
    records_out: int = 0
    dead_letters: int = 0
    filtered: int = 0
    bad_clocks: int = 0
    """Records dated more than a leap before the one before them, in their key."""
    expired_keys: int = 0
    commits: int = 0
    snapshots: int = 0
    rebalances: int = 0
    restarts: int = 0
    """Tasks started again after a fault at the broker."""
    is_connected: bool = True
    """False from such a fault until the task runs again, and while the broker is silent."""
    fault: str | None = None
    """Its cause, while a task waits to try again."""
    is_placed: bool = False
    """Kernels are compiled, and this worker knows which tasks are its own. A standby has none."""
    expected_tasks: int = 0
    tasks: list[Any] = field(default_factory=list)
    """Those that have restored their state."""
    recent_dead_letters: deque[Letter] = field(default_factory=lambda: deque(maxlen=RECENT_LETTERS))
    watchers: list[Callable[[str, Batch], None]] = field(default_factory=list)
    """Called with each step's name and output."""
    latency_counts: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))
    """Records by the first of LATENCY_BOUNDS that they kept to. The last kept to none."""
    latency_seconds: float = 0.0

    @property
    def is_ready(self) -> bool:
        return self.is_placed and self.is_connected and len(self.tasks) >= self.expected_tasks

    def count(self, **increments: int) -> None:
        for name, increment in increments.items():
            setattr(self, name, getattr(self, name) + increment)

    def observe_latency(self, seconds: float, records: int) -> None:
        """The time from a batch's arrival to its last sink taking it."""
        self.latency_counts[bisect_left(LATENCY_BOUNDS, seconds)] += records
        self.latency_seconds += seconds * records
