"""A camera's packets on their way to being frames.

All cameras take turns, a packet each, on as many threads as there are cores. With a thread each, too many
cameras would spend all the time on decoding frames that nothing is left to look at.
"""

import functools
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import av
from av.video.stream import VideoStream

from streamcell.connectors.video.decoding import Decoder, Packet
from streamcell.stream.cpus import available_cpus

_STALE_SECONDS = 0.1
_MOST_BYTES = 16 * 2**20
_MOST_PACKETS = 1000


class Receiver(Protocol):
    def offer(self, frame: av.VideoFrame | None, is_damaged: bool, received: float) -> None: ...

    def pass_over(self, count: int) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Backlog:
    """One connection's packets. When decoding falls behind, it goes on at the newest keyframe."""

    def __init__(self, stream: VideoStream, may_lose_packets: bool, camera: Receiver) -> None:
        self._camera = camera
        self._decoder = Decoder(stream)
        self._is_intra_only = stream.codec_context.codec.intra_only
        self._gaps = _Gaps() if may_lose_packets else None
        self._changed = threading.Condition()
        self._packets: deque[tuple[float, Packet]] = deque()
        self._bytes = 0
        self._dropped = 0
        self._needs_keyframe = False
        self._has_turn = False
        # Some decoders paint on grey when they join between keyframes.
        self._decoder.is_damaged = not self._is_intra_only

    def put(self, packet: Packet) -> None:
        now = time.monotonic()
        is_entry = packet.is_keyframe or self._is_intra_only
        with self._changed:
            is_stale = self._packets and (self._is_intra_only or now - self._packets[0][0] > _STALE_SECONDS)
            if self._bytes > _MOST_BYTES or len(self._packets) > _MOST_PACKETS or (is_stale and is_entry):
                self._drop_all()
            if self._needs_keyframe and not is_entry:
                self._dropped += 1
                return
            self._needs_keyframe = False
            self._packets.append((now, packet))
            self._bytes += packet.size
            if not self._has_turn:
                self._has_turn = True
                _threads().submit(self._take_turn)

    def close(self, should_finish: bool) -> None:
        """Returns when the decoder is no longer in use."""
        with self._changed:
            self._changed.wait_for(lambda: not self._has_turn, _STALE_SECONDS * should_finish)
            self._drop_all()
            self._changed.wait_for(lambda: not self._has_turn)
        self._camera.pass_over(self._dropped)

    def _drop_all(self) -> None:
        self._dropped += len(self._packets)
        self._packets.clear()
        self._bytes, self._needs_keyframe = 0, True

    def _take_turn(self) -> None:
        try:
            self._decode_next()
        except Exception as error:
            self._camera.fail(error)
        with self._changed:
            if self._packets:
                _threads().submit(self._take_turn)
            else:
                self._has_turn = False
                self._changed.notify()

    def _decode_next(self) -> None:
        with self._changed:
            if not self._packets:
                return
            received, packet = self._packets.popleft()
            self._bytes -= packet.size
            dropped, self._dropped = self._dropped, 0
        decoder = self._decoder
        if dropped:
            self._camera.pass_over(dropped)
            decoder.restart()
        for frame in decoder.decode(packet):
            if frame is not None and self._gaps and self._gaps.precede(frame):
                decoder.note(None)
            decoder.note(frame)
            self._camera.offer(frame, decoder.is_damaged, received)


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


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(available_cpus(), "decode")
