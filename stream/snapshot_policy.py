"""When a commit also stores the state. Between snapshots, recovery runs the logged records again."""

from dataclasses import dataclass
from typing import NamedTuple


class SinceSnapshot(NamedTuple):
    age: float
    """Seconds since the last one."""
    replay_seconds: float
    """What running the records since then again would take."""
    idle_seconds: float
    """Since the last record."""
    can_replay: bool
    last_seconds: float
    """What the last one took."""
    last_bytes: int


@dataclass(frozen=True)
class SnapshotPolicy:
    least_replay_seconds: float = 3.0
    most_replay_seconds: float = 9.0
    """One is due when a replay would take nine times as long as the last snapshot did, within these limits."""
    idle_seconds: float = 2.0
    longest_age: float = 300.0
    """A replay needs its input, so a snapshot must follow long before a topic's retention could take that away."""
    bytes_per_second: float = 200_000
    """Those that are not urgent keep to this average rate, or a slow stream would write its model per record."""
    few_entries: int = 16
    """No more than these commit together with the records."""
    last_seconds: float = 4.0
    """How long a stop waits for one of many entries."""

    def is_due(self, since: SinceSnapshot) -> bool:
        if since.replay_seconds > min(
            max(9 * since.last_seconds, self.least_replay_seconds), self.most_replay_seconds
        ):
            return True
        if since.age < max(self.idle_seconds, since.last_bytes / self.bytes_per_second):
            return False
        return not since.can_replay or since.idle_seconds > self.idle_seconds or since.age > self.longest_age
