"""The partition of a live source. Its thread does nothing but keep the connection open and drained.

So a backlog can form only in our own queue, where it is seen and cut, and never in a socket.
"""

import asyncio
import contextlib
import errno
import logging
import random
import threading
import time
from pathlib import Path

import av
import av.logging

from streamcell.connectors.video.backlog import Backlog
from streamcell.connectors.video.deadline import expire_when
from streamcell.connectors.video.decoding import RateLimit, video_stream
from streamcell.connectors.video.settings import VideoSettings
from streamcell.pictures.picture import Frame
from streamcell.stream.contracts import Chunk, SourcePartition
from streamcell.stream.errors import InputError

log = logging.getLogger("streamcell")

PARTITION = "camera"
FIRST_BACK_OFF = 0.25
SNAPSHOT_RATE = 1.0
"""How often a second an address that gives one picture is asked, without `max_fps`."""
_STEADY_SECONDS = 5.0
_KEYFRAME_PATIENCE = 3
"""How many read deadlines may pass with packets but no frame. Cameras send keyframes up to 20 s apart."""


class Camera(SourcePartition):
    def __init__(self, source: VideoSettings, flow: str, start: int, ca_file: Path | None) -> None:
        self.name, self.start = PARTITION, start
        self._source, self._ca_file = source, ca_file
        self._meter = source.meter
        self._title = f"camera {flow} ({source.label})"
        # Frame numbers after the last commit come again after a crash, and ids must not.
        self._origin = f"{flow}@{time.time_ns() // 10**6}"
        self._loop = asyncio.get_running_loop()
        self._limit = RateLimit(source.max_fps)
        self._has_frame = asyncio.Event()
        self._closing = threading.Event()
        self._lock = threading.Lock()
        self._newest: Chunk | None = None
        self._next_number = start
        self._frames_since = self._deadline = 0.0
        self._fault: BaseException | None = None
        self._receiver = threading.Thread(target=self._keep_connected, name=f"camera-{flow}", daemon=True)
        self._receiver.start()

    async def read(self) -> Chunk:
        while not self._fault:
            self._has_frame.clear()
            with self._lock:
                chunk, self._newest = self._newest, None
            if chunk:
                return chunk
            await self._has_frame.wait()
        raise self._fault

    async def close(self) -> None:
        """A name look-up or a device that hangs cannot be interrupted. Its thread is left to end by itself."""
        self._closing.set()
        deadline = time.monotonic() + 1.0
        while self._receiver.is_alive() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        with self._lock:
            self._meter.drops += self._newest is not None
            self._newest = None

    def _keep_connected(self) -> None:
        expire_when(self._closing.is_set)
        pause = FIRST_BACK_OFF
        # If the program turns FFmpeg's log on, it holds addresses and authorization headers.
        with av.logging.Capture() as self._ffmpeg_log:
            while not self._closing.is_set():
                began = time.monotonic()
                try:
                    problem, is_refusal = self._receive(), False
                except (av.FFmpegError, InputError) as error:
                    problem, is_refusal = self._explain(error)
                except Exception as error:
                    return self.fail(error)
                self._ffmpeg_log.clear()
                if self._closing.is_set():
                    break
                if problem is None:
                    pause, period = FIRST_BACK_OFF, 1 / (self._source.max_fps or SNAPSHOT_RATE)
                    self._limit = RateLimit(None)  # asking sets the pace
                    self._closing.wait(began + period - time.monotonic())
                    continue
                if self._meter.is_connected and time.monotonic() - self._frames_since > _STEADY_SECONDS:
                    pause = FIRST_BACK_OFF
                # Cameras lock an account after a few wrong passwords.
                pause = min(float("inf") if is_refusal else pause, self._source.max_back_off)
                level = logging.DEBUG if problem == self._meter.problem else logging.WARNING
                self._meter.is_connected, self._meter.problem = False, problem
                log.log(level, "%s: %s; trying again", self._title, problem)
                if not self._closing.wait(pause * random.uniform(0.75, 1)):
                    self._meter.reconnects += 1
                pause *= 2
        return None

    def _receive(self) -> str | None:
        """One connection. Returns why it ended, or None if it was for a single picture and gave that."""
        source = self._source
        url, form, options = source.ffmpeg_input(self._ca_file)
        corrupt = self._meter.corrupt
        deadlines = source.open_timeout, source.read_timeout
        self._deadline = time.monotonic() + source.open_timeout
        with av.open(url, "r", form, options, timeout=deadlines, metadata_errors="replace") as container:
            is_picture = container.format.name.endswith(("_pipe", "image2"))
            stream = video_stream(container, 1 if is_picture else source.threads)
            backlog = Backlog(stream, source.may_lose_packets, self)
            try:
                opened, packets = time.monotonic(), 0
                self._deadline = opened + source.read_timeout
                for packet in container.demux():
                    self._ffmpeg_log.clear()
                    now = time.monotonic()
                    if packet.stream_index == stream.index and packet.size:
                        self._deadline = now + source.read_timeout
                        backlog.put(packet)
                        packets += 1
                    if self._closing.is_set() or now > self._deadline:
                        break
                    patience = _KEYFRAME_PATIENCE * source.read_timeout
                    if now - max(opened, self._meter.last_frame or 0) > patience:
                        return f"it sent no whole frame for {patience:g} s"
                if time.monotonic() > self._deadline:
                    return self._silence()
            finally:
                backlog.close(should_finish=not self._closing.is_set())
        if not (is_picture and packets == 1):
            return "the stream ended"
        return None if self._meter.corrupt == corrupt else "its picture is damaged"

    def pass_over(self, count: int) -> None:
        with self._lock:
            self._next_number += count
            self._meter.frames += count
            self._meter.drops += count

    def offer(self, frame: av.VideoFrame | None, is_damaged: bool, received: float) -> None:
        """A decoded frame, or None for a corrupt one, whose packet came at `received` by the monotonic clock."""
        meter, now = self._meter, time.monotonic()
        with self._lock:
            number = self._next_number
            self._next_number += 1
            meter.frames += 1
        if frame is None:
            meter.corrupt += 1
            return
        meter.last_frame = now
        if not (meter.is_connected or self._closing.is_set()):
            self._frames_since, meter.is_connected, meter.problem = now, True, None
            log.info("%s sends %dx%d frames", self._title, frame.width, frame.height)
        if not self._limit.admits(received):
            meter.skipped += 1
            return
        record = {"image": Frame(frame), "damaged": is_damaged, "frame": number}
        chunk = Chunk(
            self._origin, [number], [record], number + 1, 0, [round(1000 * (time.time() - now + received))]
        )
        with self._lock:
            replaced, self._newest = self._newest, chunk
            meter.drops += replaced is not None
        if replaced is None:
            self._wake()

    def fail(self, error: Exception) -> None:
        """A fault of our own stops the flow."""
        self._fault = error
        self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._has_frame.set)

    def _explain(self, error: av.FFmpegError | InputError) -> tuple[str, bool]:
        """The cause, and whether it is a refused login. The error's own text holds the address."""
        if isinstance(error, InputError):
            return str(error), False
        if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
            return "it refused the login; check the user name, the password and any token", True
        if isinstance(error, av.HTTPNotFoundError):
            return "it has no stream at that path", False
        # At a deadline, each protocol fails in a way of its own.
        if time.monotonic() > self._deadline:
            return self._silence(), False
        if isinstance(error, av.InvalidDataError):
            return "what it sent is not a video stream", False
        if error.errno == errno.EIO and self._meter.is_connected:
            return "the stream ended", False
        if error.errno == errno.EIO:
            certificate = " and that its certificate is trusted (`ca_file`)" * self._source.uses_tls
            return f"it cannot be reached, or it hung up; check its address{certificate}", False
        return str(error.strerror), False

    def _silence(self) -> str:
        if self._meter.is_connected:
            return f"it sent no video for {self._source.read_timeout:g} s"
        hint = '; if a firewall is in the way, set transport = "tcp"' * (self._source.transport == "udp")
        return f"it did not answer with video in time{hint}"
