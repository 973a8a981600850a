"""The settings of the `video` source, and what follows from them."""

from dataclasses import field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, Field, PositiveFloat, ValidationInfo

from streamcell.connectors.video.address import is_address, parse_address
from streamcell.connectors.video.decoding import PIXEL_LIMIT
from streamcell.connectors.video.meter import VideoMeter
from streamcell.connectors.video.reading import Recording
from streamcell.stream.contracts import Source
from streamcell.stream.errors import InputError
from streamcell.stream.settings import LocalPath, beside_configuration, settings

_Seconds = Annotated[float, Field(gt=0, le=86_400)]
_Rate = Annotated[PositiveFloat, Field(le=10_000)]
_DEVICES = ("/dev/video", "/dev/v4l/")
# A server must not be able to lead FFmpeg to a local file.
_NETWORK_PROTOCOLS = "http,https,tcp,tls,udp,rtp,srtp,rtmp,rtmps,crypto,httpproxy"


def _locate(url: str | Path, info: ValidationInfo) -> str | Path:
    """A Path for a recording, and text for a live source."""
    text = str(url)
    if isinstance(url, str) and (is_address(text) or info.data.get("format")):
        return text
    if text.startswith(_DEVICES):
        return text
    if not text.strip():
        raise InputError("it is empty")
    path = beside_configuration(Path(url), info)
    # It is probably an address that was mistyped, and a missing file's name would be shown.
    if ":" in text and ("@" in text or "?" in text or "=" in text) and not path.exists():
        raise InputError("it is neither a file nor an address like rtsp://user:password@host/path")
    return path


@settings
class VideoSettings(Source):
    format: str | None = None
    """An FFmpeg input device or demuxer, such as "v4l2" or "avfoundation". It makes the source live."""
    url: Annotated[str | Path, AfterValidator(_locate)] = field(repr=False)
    max_fps: _Rate | None = None
    threads: Annotated[int, Field(ge=1, le=16)] = 1
    """For decoding. Each one past the first delays a frame by one."""

    paced: bool = False
    loop: bool = False
    fps: _Rate | None = None
    """The rate of a folder of images, or one to use in place of a file's own times."""
    start_time: AwareDatetime | None = None
    """When a recording began. Without it, `_time` is null."""

    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    transport: Literal["tcp", "udp"] = "tcp"
    ca_file: LocalPath | None = None
    verify_tls: bool = True
    open_timeout: _Seconds = 10.0
    read_timeout: _Seconds = 10.0
    max_back_off: _Seconds = 30.0
    options: dict[str, str | int] = field(default_factory=dict, repr=False)
    """For FFmpeg, such as a device's `video_size`."""

    def __post_init__(self) -> None:
        self.meter = VideoMeter()
        self.recording: Recording | None = None
        """Set while a file or a folder is open."""
        self._address = None
        if isinstance(self.url, str) and is_address(self.url):
            self._address = parse_address(self.url, self.username, self.password)
        others = (
            ("paced", "loop", "fps", "start_time") if self.is_live else ("username", "password", "options")
        )
        if misplaced := [name for name in others if getattr(self, name)]:
            kind = "files and folders" if self.is_live else "cameras"
            raise InputError(f"`{misplaced[0]}` is only for {kind}; leave it out")

    @property
    def is_live(self) -> bool:
        return isinstance(self.url, str)

    @property
    def is_finite(self) -> bool:
        return not (self.is_live or self.loop)

    @property
    def keeps_time(self) -> bool:
        return True

    @property
    def label(self) -> str:
        """A name that is safe to show."""
        if isinstance(self.url, Path):
            return self.url.absolute().name.encode(errors="replace").decode()
        return self._address.shown if self._address else self.url

    @property
    def identity(self) -> str:
        return f"video {self.label}"

    @property
    def uses_tls(self) -> bool:
        return bool(self._address and self._address.scheme in ("rtsps", "https", "rtmps"))

    @property
    def may_lose_packets(self) -> bool:
        return self.transport == "udp" or bool(self._address and self._address.scheme in ("udp", "rtp"))

    def ffmpeg_input(self, ca_file: Path | None = None) -> tuple[str, str | None, dict[str, str]]:
        """The address with its secrets, the format and the options."""
        # No time goes on guessing a frame rate, which we do not use.
        options = {"fpsprobesize": "0", "analyzeduration": "500000", **PIXEL_LIMIT}
        if address := self._address:
            options |= {"protocol_whitelist": _NETWORK_PROTOCOLS, "tls_verify": str(int(self.verify_tls))}
            if ca_file:
                options["ca_file"] = str(ca_file)
            if address.scheme.startswith("rtsp"):
                options |= {"rtsp_transport": self.transport, "allowed_media_types": "video"}
            if self.may_lose_packets:
                # Room for a keyframe's burst, and at most 0.1 s of waiting for a packet that is out of order.
                options |= {"buffer_size": str(4 * 2**20), "max_delay": "100000"}
        options |= {name: str(value) for name, value in self.options.items()}
        if address:
            return address.secret, self.format, options
        return str(self.url), self.format or "v4l2", options
