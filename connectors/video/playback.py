"""The partition of a recording: at full speed or at its own pace, once or for ever."""

import asyncio
import time
from collections.abc import Generator

from streamcell.connectors.video.decoding import RateLimit
from streamcell.connectors.video.reading import Recording, Shot
from streamcell.connectors.video.settings import VideoSettings
from streamcell.stream.contracts import Chunk, SourcePartition
from streamcell.stream.threads import off_loop

_CHUNK_BYTES = 12 * 2**20
_CHUNK_FRAMES = 64
_CHUNK_SECONDS = 0.1
_LONGEST_PAUSE = 10.0


class Playback(SourcePartition):
    def __init__(self, source: VideoSettings, recording: Recording, name: str, start: int) -> None:
        self.name, self.start = name, start
        self._source = source
        self._recording = recording
        self._limit = RateLimit(source.max_fps)
        self._shots = self._looped() if source.loop else recording.shots(start)
        self._end = start
        self._has_ended = False
        self._due: tuple[float, float] | None = None
        """The last frame's time in the recording, and on the monotonic clock."""

    def close(self) -> None:
        self._shots.close()

    async def read(self) -> Chunk | None:
        if self._has_ended:
            return None
        source = self._source
        shots = await off_loop(self._take, 1 if source.paced else _CHUNK_FRAMES)
        if source.paced and shots:
            await self._wait_for(shots[0].seconds)
        times = None
        if source.start_time:
            times = [round(1000 * (source.start_time.timestamp() + shot.seconds)) for shot in shots]
        for shot in shots:
            if isinstance(shot.value, dict):
                shot.value.update(frame=shot.number, seconds=round(shot.seconds, 6))
        backlog = 0 if source.paced or self._has_ended else max(1, (self._recording.count or 0) - self._end)
        numbers, values = [shot.number for shot in shots], [shot.value for shot in shots]
        return Chunk(source.label, numbers, values, self._end, backlog, times)

    def _take(self, most: int) -> list[Shot]:
        """It returns soon, even with nothing, so that a stop never waits for a long search."""
        meter, shots, size = self._source.meter, [], 0
        deadline = time.monotonic() + _CHUNK_SECONDS
        for shot in self._shots:
            is_good = isinstance(shot.value, dict)
            is_wanted = not is_good or self._limit.admits(shot.seconds)
            if shot.number >= self._end:
                self._end = shot.number + 1
                meter.frames += 1
                meter.corrupt += not is_good
                meter.skipped += not is_wanted
                meter.last_frame = time.monotonic()
                if is_wanted:
                    shots.append(shot)
                    size += shot.nbytes
            if len(shots) >= most or size >= _CHUNK_BYTES or time.monotonic() > deadline:
                return shots
        self._has_ended = True
        return shots

    def _looped(self) -> Generator[Shot, None, None]:
        """Numbers and times go on rising. A resumed run reads the first lap to learn how long a lap is."""
        for last in self._recording.shots(self.start):
            yield last
        frames, seconds = last.number + 1, last.seconds + self._recording.period
        lap = max(1, (self.start - 1) // frames)
        while True:
            for shot in self._recording.shots(max(0, self.start - lap * frames)):
                yield shot._replace(number=shot.number + lap * frames, seconds=shot.seconds + lap * seconds)
            lap += 1

    async def _wait_for(self, seconds: float) -> None:
        now = time.monotonic()
        due = self._due[1] + min(seconds - self._due[0], _LONGEST_PAUSE) if self._due else now
        # After a hold-up it goes on at its pace, and does not rush to catch up.
        self._due = seconds, max(due, now - 0.5)
        await asyncio.sleep(due - now)
