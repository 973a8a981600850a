import pytest

from tests.connectors.video.cameras import RtspServer
from tests.connectors.video.clips import write_clip
from tests.tools import need


@pytest.fixture(scope="session")
def rtsp(tmp_path_factory):
    """A server whose path "gate" is a 30 fps camera with a keyframe in every ten."""
    folder = tmp_path_factory.mktemp("rtsp")
    with RtspServer(need("mediamtx"), need("ffmpeg"), folder) as server:
        server.clip = write_clip(folder / "gate.mp4", 240)
        server.publish("gate", server.clip)
        yield server
