"""A video source's running counts."""

from dataclasses import dataclass


@dataclass
class VideoMeter:
    """Plain numbers that any thread may read. Each of `frames` is passed on, dropped, skipped or corrupt."""

    frames: int = 0
    drops: int = 0
    """Live frames that a newer one replaced before the flow was free."""
    skipped: int = 0
    """Frames left out to keep to `max_fps`."""
    corrupt: int = 0
    reconnects: int = 0
    """Attempts to open a camera after the first."""
    last_frame: float | None = None
    """When the last good frame was decoded, by the monotonic clock."""
    is_reading: bool = False
    """This worker owns the source."""
    is_connected: bool = False
    problem: str | None = None
    """Why a camera is not connected, without secrets."""
