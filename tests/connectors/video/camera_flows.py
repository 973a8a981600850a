"""Flows that read the cameras of `cameras.py`."""

from streamcell.connectors.video.source import VideoSource
from streamcell.pipeline import Pipeline
from tests.connectors.video.cameras import PASSWORD, TOKEN, USER
from tests.connectors.video.clips import edge_flow, image_file, results, scene
from tests.kafka.clients import eventually, running

JPEG = image_file(scene(), "JPEG")
# Parts of the password that stay the same when it is percent-encoded, and its Basic header.
SECRETS = ("zz9", "zz:9", "zz%3A9", TOKEN, "dmlld2Vy")


def watching(*flows, **options):
    return running(Pipeline(name="p", flows=flows, **options))


def camera_flow(url, name="gate", after=(), **settings):
    return edge_flow(VideoSource(url=url, **{"max_back_off": 0.3} | settings), name=name, after=after)


def http_url(port, password=PASSWORD, scheme="http"):
    return f"{scheme}://{USER}:{password}@127.0.0.1:{port}/video?token={TOKEN}"


async def until_records(flow, count):
    wanted = len(results(flow)) + count
    await eventually(lambda: len(results(flow)) >= wanted, 30)
