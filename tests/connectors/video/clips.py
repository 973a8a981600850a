"""Small pictures and videos whose right edges are known, and flows that read them."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image
from scipy.ndimage import binary_dilation

from streamcell.connectors.memory import MemorySink
from streamcell.connectors.video.source import VideoSource
from streamcell.operators.cellular.operator import EdgeStep
from streamcell.pipeline import Pipeline
from streamcell.stream.flow import Flow, Step


def scene(number=0, width=96, height=64):
    """No turn or mirror maps it to itself, and its bright block moves with `number`."""
    picture = np.full((height, width, 3), 70, np.uint8)
    left = width // 12 + number % (width // 4)
    picture[height // 8 : height // 2, left : left + width // 3] = 235, 225, 190
    picture[height * 5 // 8 : height * 7 // 8, width * 3 // 4 : width * 11 // 12] = 120, 220, 250
    return picture


def image_file(pixels, form="PNG", **options):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, form, **options)
    return file.getvalue()


def write_clip(
    path, pictures, codec="libx264", pix_fmt="yuv420p", rate=30, times=None, prepare=None, **options
):
    """`pictures` may be a count of scenes. `times` are in milliseconds, and `prepare` takes the stream."""
    pictures = [scene(number) for number in range(pictures)] if isinstance(pictures, int) else pictures
    is_full = options.pop("full_range", False) or pix_fmt.startswith("yuvj")
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream(
            codec,
            rate,
            {
                "g": "10",
                "bf": "0",
                "sc_threshold": "1000000000" if codec.startswith("mpeg") else "0",
                "threads": "1",
                **options,
            },
        )
        stream.height, stream.width = pictures[0].shape[:2]
        stream.pix_fmt = pix_fmt
        stream.codec_context.color_range = 2 if is_full else 1
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture))
            frame = frame.reformat(format=pix_fmt, dst_color_range=2 if is_full else 1, threads=1)
            frame.pts, frame.time_base = (
                (times[number], Fraction(1, 1000)) if times else (number, Fraction(1, rate))
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def damage(path, packet_number):
    """Overwrite the second half of one packet, as a bad disk would."""
    with av.open(path) as container:
        packet = list(container.demux())[packet_number]
    data = bytearray(path.read_bytes())
    data[packet.pos + packet.size // 2 : packet.pos + packet.size] = bytes(packet.size - packet.size // 2)
    path.write_bytes(data)


def read_clip(path):
    """Each frame's time and RGB pixels."""
    with av.open(path) as container:
        stamp = "dts" if container.format.name == "avi" else "pts"
        return [
            (float(getattr(frame, stamp) * frame.time_base), frame.to_ndarray(format="rgb24"))
            for frame in container.decode(video=0)
        ]


def agreement(found, expected):
    """The share of each map's edge pixels that lie next to one of the other's; the lower of the two."""
    assert found.shape == expected.shape
    found, expected = found > 127 if found.dtype != bool else found, expected > 0
    near = np.ones((3, 3), bool)
    return min(
        binary_dilation(a, near)[b].mean() if b.any() else 0
        for a, b in ((found, expected), (expected, found))
    )


def edge_flow(source, sink=None, name="gate", after=(), **step):
    source = VideoSource(url=source) if isinstance(source, str) or hasattr(source, "suffix") else source
    return Flow(
        name, source, [Step(EdgeStep(**step), sink or MemorySink()), *after], dead_letters=MemorySink()
    )


def results(flow):
    return flow.steps[0].sink.records


async def run(flow, overwrite=False, **options):
    await Pipeline(name="p", flows=[flow], **options).run(overwrite=overwrite)
    return flow


async def edge_records(source, **step):
    return results(await run(edge_flow(source, **step)))
