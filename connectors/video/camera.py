"""The lane of a live source. One thread keeps the connection drained, and another decodes.

So a backlog can form only in our own queue, where it is seen and cut, and never in a socket.
"""

import asyncio
import contextlib
import logging
import random
import threading
import time
from collections import deque
from typing import TYPE_CHECKING

import av
import av.logging
from av.video.stream import VideoStream

from connectors.video.deadline import expire_when
from connectors.video.decoding import Decoder, RateLimit, video_stream
from stream.contracts import Chunk, Lane
from stream.errors import InputError
from stream.picture import Frame

if TYPE_CHECKING:
    from connectors.video.source import VideoSource

log = logging.getLogger("streamcell")

LANE = "camera"
FIRST_BACK_OFF = 0.25
_STALE_SECONDS = 0.1
_QUEUE_BYTES = 16 * 2**20
_QUEUE_PACKETS = 1000
_STEADY_SECONDS = 5.0
_KEYFRAME_PATIENCE = 3
"""How many read deadlines may pass with packets but no frame. Cameras send keyframes up to 20 s apart."""


class Camera(Lane):
    def __init__(self, source: "VideoSource", flow: str, start: int) -> None:
        self.name, self.start = LANE, start
        self._source = source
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
                try:
                    problem, is_refusal = self._receive(), False
                except (av.FFmpegError, InputError) as error:
                    problem, is_refusal = self._explain(error)
                except Exception as error:
                    return self._fail(error)
                self._ffmpeg_log.clear()
                if self._closing.is_set():
                    break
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

    def _receive(self) -> str:
        """One connection. Returns why it ended."""
        source = self._source
        url, form, options = source.ffmpeg_input()
        deadlines = source.open_timeout, source.read_timeout
        self._deadline = time.monotonic() + source.open_timeout
        with av.open(url, "r", form, options, timeout=deadlines, metadata_errors="replace") as container:
            stream = video_stream(container, source.threads)
            backlog = _Backlog(is_intra_only=stream.codec_context.codec.intra_only)
            decoding = threading.Thread(target=self._decode, args=(stream, backlog), daemon=True)
            decoding.start()
            try:
                opened = time.monotonic()
                self._deadline = opened + source.read_timeout
                for packet in container.demux():
                    self._ffmpeg_log.clear()
                    now = time.monotonic()
                    if packet.stream_index == stream.index and packet.size:
                        self._deadline = now + source.read_timeout
                        backlog.put(packet)
                    if self._closing.is_set() or now > self._deadline:
                        break
                    patience = _KEYFRAME_PATIENCE * source.read_timeout
                    if now - max(opened, self._meter.last_frame or 0) > patience:
                        return f"it sent no whole frame for {patience:g} s"
                return self._silence() if time.monotonic() > self._deadline else "the stream ended"
            finally:
                backlog.close()
                decoding.join()

    def _decode(self, stream: VideoStream, backlog: "_Backlog") -> None:
        decoder = Decoder(stream)
        gaps = _Gaps() if self._source.may_lose_packets else None
        has_keyframe = False
        try:
            while not self._closing.is_set():
                packet, dropped = backlog.take()
                if dropped:
                    self._pass_over(dropped)
                    decoder.restart()
                if packet is None:
                    break
                for frame in decoder.decode(packet):
                    if frame is not None and gaps and gaps.precede(frame):
                        decoder.note(None)
                    decoder.note(frame)
                    # Some decoders paint on grey when they join between keyframes.
                    has_keyframe = has_keyframe or (frame is not None and frame.key_frame)
                    self._offer(frame, decoder.is_damaged or not has_keyframe)
        except Exception as error:
            self._fail(error)

    def _pass_over(self, count: int) -> None:
        with self._lock:
            self._next_number += count
            self._meter.frames += count
            self._meter.drops += count

    def _offer(self, frame: av.VideoFrame | None, is_damaged: bool) -> None:
        meter, number, now = self._meter, self._next_number, time.monotonic()
        self._next_number += 1
        meter.frames += 1
        if frame is None:
            meter.corrupt += 1
            return
        meter.last_frame = now
        if not (meter.is_connected or self._closing.is_set()):
            self._frames_since, meter.is_connected, meter.problem = now, True, None
            log.info("%s sends %dx%d frames", self._title, frame.width, frame.height)
        if not self._limit.admits(now):
            meter.skipped += 1
            return
        record = {"image": Frame(frame), "damaged": is_damaged, "frame": number}
        chunk = Chunk(self._origin, [number], [record], number + 1, 0, [time.time_ns() // 10**6])
        with self._lock:
            replaced, self._newest = self._newest, chunk
            meter.drops += replaced is not None
        if replaced is None:
            self._wake()

    def _fail(self, error: Exception) -> None:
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
        if error.strerror == "Input/output error" and not self._meter.is_connected:
            certificate = " and that its certificate is trusted (`ca_file`)" * self._source.uses_tls
            return f"it cannot be reached; check its address{certificate}", False
        return str(error.strerror), False

    def _silence(self) -> str:
        if self._meter.is_connected:
            return f"it sent no video for {self._source.read_timeout:g} s"
        hint = '; if a firewall is in the way, set transport = "tcp"' * (self._source.transport == "udp")
        return f"it did not answer with video in time{hint}"


class _Backlog:
    """Packets that wait for the decoder. When it falls behind, it goes on at the newest keyframe."""

    def __init__(self, is_intra_only: bool) -> None:
        self._is_intra_only = is_intra_only
        self._changed = threading.Condition()
        self._packets: deque[tuple[float, av.Packet]] = deque()
        self._bytes = 0
        self._dropped = 0
        self._needs_keyframe = False
        self._is_closed = False

    def put(self, packet: av.Packet) -> None:
        now = time.monotonic()
        is_entry = packet.is_keyframe or self._is_intra_only
        with self._changed:
            is_stale = self._packets and (self._is_intra_only or now - self._packets[0][0] > _STALE_SECONDS)
            is_full = self._bytes > _QUEUE_BYTES or len(self._packets) > _QUEUE_PACKETS
            if is_full or (is_stale and is_entry):
                self._dropped += len(self._packets)
                self._packets.clear()
                self._bytes, self._needs_keyframe = 0, True
            if self._needs_keyframe and not is_entry:
                self._dropped += 1
                return
            self._needs_keyframe = False
            self._packets.append((now, packet))
            self._bytes += packet.size
            self._changed.notify()

    def take(self) -> tuple[av.Packet | None, int]:
        """The next packet, or None at the end, and how many were dropped before it."""
        with self._changed:
            self._changed.wait_for(lambda: self._packets or self._is_closed)
            dropped, self._dropped = self._dropped, 0
            if not self._packets:
                return None, dropped
            packet = self._packets.popleft()[1]
            self._bytes -= packet.size
            return packet, dropped

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()


class _Gaps:
    """Finds whole frames lost over UDP, of which a decoder says nothing, by the gaps in their times."""

    def __init__(self) -> None:
        self._stamp: int | None = None
        self._steps: deque[int] = deque(maxlen=15)

    def precede(self, frame: av.VideoFrame) -> bool:
        previous, self._stamp = self._stamp, frame.pts
        if previous is None or frame.pts is None or frame.pts <= previous:
            return False
        self._steps.append(frame.pts - previous)
        return self._steps[-1] > 1.75 * sorted(self._steps)[len(self._steps) // 2]
