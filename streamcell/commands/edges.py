"""`streamcell edges`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from streamcell.commands.options import naming_options


def edges(
    source: Annotated[
        str,
        typer.Argument(metavar="INPUT", help="An image, a folder of images, a video or a camera's address."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="An image, a video, or a folder for images.")
    ],
    network: Annotated[str, typer.Option(help='"fast", "accurate" or a model file.')] = "fast",
    threshold: Annotated[
        float | None, typer.Option(help="Between 0 and 1; higher gives fewer edges.")
    ] = None,
    contrast: Annotated[
        str,
        typer.Option(metavar="auto|off|BLACK,WHITE", help="The greys that are stretched to black and white."),
    ] = "auto",
    overlay: Annotated[bool, typer.Option("--overlay", help="Draw the edges on the picture.")] = False,
    strength: Annotated[bool, typer.Option("--strength", help="Write edge strength in greys.")] = False,
    scale: Annotated[float, typer.Option(help="Shrink each picture first, by this factor.")] = 1.0,
    region: Annotated[
        str | None, typer.Option(metavar="X,Y,WIDTH,HEIGHT", help="Look only at these pixels.")
    ] = None,
    max_fps: Annotated[float | None, typer.Option(help="Take at most this many frames a second.")] = None,
    fps: Annotated[float | None, typer.Option(help="The frame rate of a folder of images.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")] = False,
) -> None:
    """Find the edges in an image or a video. A video keeps its timing."""
    from streamcell.connectors.video.sink import VideoSink
    from streamcell.connectors.video.source import VideoSource
    from streamcell.conversion import convert
    from streamcell.operators.cellular.operator import EdgeStep
    from streamcell.stream.errors import InputError

    with naming_options(url="INPUT", path="--output"):
        if region is not None and not re.fullmatch(r"( *[0-9]{1,9} *,){3} *[0-9]{1,9} *", region):
            raise InputError("--region must be four whole numbers, X,Y,WIDTH,HEIGHT, such as 0,100,640,360")
        step = EdgeStep(
            network=network,
            threshold=threshold,
            contrast=_contrast(contrast),
            scale=scale,
            region=region and tuple(map(int, region.split(","))),  # type: ignore[arg-type]
            encoding="strength" if strength else "png",
            max_bytes=2**31,
            grid=(1, 1),
        )
        convert(
            VideoSource(url=source, max_fps=max_fps, fps=fps),
            step,
            VideoSink(path=output, overlay=overlay),
            overwrite,
        )


def _contrast(text: str) -> Any:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        return text
