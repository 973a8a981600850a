"""What the video benchmarks share: 1080p clips, a broker, an RTSP server, and readings of a process."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from tests.connectors.video.cameras import RtspServer
from tests.kafka.broker import Cluster
from tests.tools import need

CLIP_FRAMES = 150
# No file of the data is 1080p. Tiles keep a real camera's detail per pixel, which enlarging would smooth away.
CLIPS = {
    "campus, 4 Mbit/s": ("fixed_vtest_first300.avi", "tile=3x2:overlap=5:init_padding=0", "4M", 0),
    "street, 8 Mbit/s, B-frames": ("moving_bikes.mp4", "tile=3x4:overlap=11:init_padding=0", "8M", 2),
    "car park, enlarged, 2 Mbit/s": ("fixed_car-detection.mp4", "scale=1920:1080", "2M", 0),
}
CAMERA_CLIP = next(iter(CLIPS))


def clip(data, name):
    """Five seconds of 1080p H.264 at 30 fps with a keyframe each second, made once and kept."""
    original, filters, bit_rate, b_frames = CLIPS[name]
    path = platformdirs.user_cache_path("streamcell", ensure_exists=True) / f"1080p-{bit_rate}-{original}.mp4"
    if not path.exists():
        unfinished = path.with_name(f".{path.name}")
        picture = f"-vf {filters},crop=1920:1080:0:0,setpts=N/30/TB -r 30 -frames:v {CLIP_FRAMES}"
        coding = f"-pix_fmt yuv420p -an -c:v libx264 -preset veryfast -g 30 -bf {b_frames} -b:v {bit_rate}"
        command = [need("ffmpeg"), "-nostdin", "-v", "error", "-y", "-i", data / "video" / original]
        subprocess.run([*command, *picture.split(), *coding.split(), unfinished], check=True)
        unfinished.replace(path)
    return path


@contextmanager
def broker():
    if address := os.environ.get("KAFKA_BOOTSTRAP"):
        yield address.split(",")
    else:
        with Cluster() as cluster:
            yield cluster.brokers


@contextmanager
def rtsp_server():
    with (
        tempfile.TemporaryDirectory() as folder,
        RtspServer(need("mediamtx"), need("ffmpeg"), Path(folder)) as server,
    ):
        yield server


def footprint(process="self"):
    """Resident megabytes, threads and open descriptors."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process}/status").read_text().splitlines())
    descriptors = len(list(Path(f"/proc/{process}/fd").iterdir()))
    return int(status["VmRSS"].split()[0]) * 1024 / 1e6, int(status["Threads"]), descriptors
