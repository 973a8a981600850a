"""Cameras on loopback: MediaMTX fed by FFmpeg, an MJPEG server, and a relay that fails on demand."""

import asyncio
import base64
import hashlib
import json
import socket
import subprocess
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

USER, PASSWORD, TOKEN = "viewer", "p@ss/w#rd%zz:9", "t0ken5ecret"
# MediaMTX refuses every password that holds a colon.
RTSP_PASSWORD = PASSWORD.replace(":", "")
LONGEST_RUN = 1800
_UDP_LIMIT = Path("/proc/sys/net/core/rmem_max")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _free_udp_pair():
    while True:
        port = free_port() & ~1
        with (
            suppress(OSError),
            socket.socket(type=socket.SOCK_DGRAM) as rtp,
            socket.socket(type=socket.SOCK_DGRAM) as rtcp,
        ):
            rtp.bind(("127.0.0.1", port))
            rtcp.bind(("127.0.0.1", port + 1))
            return port


class RtspServer:
    """It speaks only RTSP, and reading needs the password."""

    def __init__(self, mediamtx, ffmpeg, folder):
        self._mediamtx, self._ffmpeg, self._folder = mediamtx, ffmpeg, folder
        self._log = folder / "mediamtx.log"
        self._processes = []
        self.port = free_port()

    def __enter__(self):
        rtp = _free_udp_pair()
        # MediaMTX takes a password with these characters only as a hash.
        hashed = "sha256:" + base64.b64encode(hashlib.sha256(RTSP_PASSWORD.encode()).digest()).decode()
        settings = dict.fromkeys(
            ("api", "metrics", "pprof", "playback", "rtmp", "hls", "webrtc", "srt"), False
        )
        settings |= {
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp", "udp"],
            "rtpAddress": f"127.0.0.1:{rtp}",
            "rtcpAddress": f"127.0.0.1:{rtp + 1}",
            "writeQueueSize": 2048,
            "udpReadBufferSize": min(2**20, int(_UDP_LIMIT.read_text())) if _UDP_LIMIT.exists() else 0,
            "authInternalUsers": [
                {"user": USER, "pass": hashed, "permissions": [{"action": "read"}]},
                {"user": "feeder", "pass": "feeder", "permissions": [{"action": "publish"}]},
            ],
            "paths": {"all_others": {}},
        }
        (self._folder / "mediamtx.yml").write_text(json.dumps(settings))
        self._start([self._mediamtx, "mediamtx.yml"], "listener opened")
        return self

    def __exit__(self, *error):
        for process in reversed(self._processes):
            process.kill()
            process.wait()

    def publish(self, path, clip, *options, slowed=1):
        """Send a clip again and again, at its own pace."""
        address = f"rtsp://feeder:feeder@127.0.0.1:{self.port}/{path}"
        reading = ["-nostdin", "-v", "error", "-readrate", str(1 / slowed), "-stream_loop", "-1", "-i", clip]
        # Over TCP, FFmpeg holds a frame's tail back for up to 40 ms, so that frames come in pairs.
        sending = ["-c", "copy", *options, "-t", str(LONGEST_RUN), "-f", "rtsp", "-rtsp_transport", "udp"]
        self._start([self._ffmpeg, *reading, *sending, address], f"is publishing to path '{path}'")

    def url(self, path, password=RTSP_PASSWORD, port=None):
        return f"rtsp://{USER}:{password}@127.0.0.1:{port or self.port}/{path}?token={TOKEN}"

    def _start(self, command, sign):
        with self._log.open("a") as log:
            self._processes.append(subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log))
        deadline = time.monotonic() + 30
        while sign not in self._log.read_text():
            if self._processes[-1].poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise RuntimeError(f"{command[0]} did not start: {self._log.read_text()[-2000:]}")
            time.sleep(0.02)


@asynccontextmanager
async def serving(handle, tls=None):
    """Yields the port. `handle` takes a reader and a writer."""
    handlers = set()

    async def guarded(reader, writer):
        handlers.add(asyncio.current_task())
        try:
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                await handle(reader, writer)
        finally:
            writer.transport.abort()
            handlers.discard(asyncio.current_task())

    server = await asyncio.start_server(guarded, "127.0.0.1", 0, ssl=tls)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for handler in handlers:
            handler.cancel()
        await asyncio.gather(*handlers)


class Relay:
    """Passes connections on to a port. Its `mode` is "healthy", "closing", or "silent", which also freezes them."""

    def __init__(self, target, mode="healthy", lifetime=None):
        self.target, self.mode, self.lifetime = target, mode, lifetime
        self.attempts = []

    async def __call__(self, reader, writer):
        self.attempts.append(time.monotonic())
        if self.mode == "closing":
            return
        if self.mode == "silent":
            await reader.read()
            return
        answers, requests = await asyncio.open_connection("127.0.0.1", self.target)
        copies = [asyncio.create_task(self._copy(*ends)) for ends in ((reader, requests), (answers, writer))]
        try:
            await asyncio.wait(copies, timeout=self.lifetime, return_when=asyncio.FIRST_COMPLETED)
        finally:
            requests.close()
            for copy in copies:
                copy.cancel()

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                if self.mode == "healthy":
                    writer.write(data)
                    await writer.drain()


def mjpeg(pictures, period=0.02):
    """A handler that sends these JPEGs over HTTP to whoever has the password, and hangs up."""

    async def handle(reader, writer):
        request = await reader.readuntil(b"\r\n\r\n")
        if base64.b64encode(f"{USER}:{PASSWORD}".encode()) not in request:
            writer.write(b'HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="camera"\r\n\r\n')
        else:
            writer.write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=next\r\n\r\n")
            for picture in pictures:
                head = f"--next\r\nContent-Type: image/jpeg\r\nContent-Length: {len(picture)}\r\n\r\n"
                writer.write(head.encode() + picture + b"\r\n")
                await writer.drain()
                await asyncio.sleep(period)
        writer.close()
        await writer.wait_closed()

    return handle
