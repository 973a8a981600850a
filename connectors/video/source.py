"""The `video` source: a camera, a video file, or a folder of images."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

from streamcell.connectors.video.camera import PARTITION, Camera
from streamcell.connectors.video.playback import Playback
from streamcell.connectors.video.reading import open_recording
from streamcell.connectors.video.settings import VideoSettings
from streamcell.connectors.video.trust import system_authorities
from streamcell.stream.contracts import SourcePartition, TaskContext
from streamcell.stream.flow import FlowInput
from streamcell.stream.settings import settings
from streamcell.stream.threads import off_loop


@settings
class VideoSource(VideoSettings):
    @asynccontextmanager
    async def open(
        self, task: TaskContext, feed: FlowInput, positions: Mapping[str, int]
    ) -> AsyncIterator[list[SourcePartition]]:
        self.meter.is_reading = True
        try:
            if isinstance(self.url, Path):
                self.recording = await off_loop(open_recording, self.url, self.fps, self.threads)
                stored = next((name.rpartition("#")[2] for name in positions), None)
                name = f"{self.label}#{self.recording.digest(stored)}"
                playback = Playback(self, self.recording, name, positions.get(name, 0))
                self.meter.is_connected = True
                try:
                    yield [playback]
                finally:
                    playback.close()
            else:
                origin = task.flow.name if feed.name == "samples" else f"{task.flow.name}.{feed.name}"
                needs_system = self._address and not self.ca_file
                with system_authorities() if needs_system else nullcontext(self.ca_file) as ca_file:
                    camera = Camera(self, origin, positions.get(PARTITION, 0), ca_file)
                    try:
                        yield [camera]
                    finally:
                        await camera.close()
        finally:
            self.meter.is_reading = self.meter.is_connected = False
