"""Draws docs/images/measure.jpg: `python -m benchmarks.measure_picture`. The photograph comes with scikit-image."""

import asyncio
from pathlib import Path

from skimage import data

from benchmarks.edge_scenes import enlarged
from streamcell import Flow, MeasureStep, MemorySource, Pipeline, Step, VideoSink
from streamcell.pictures.picture import Frame

TOOLS = {
    "rim": {"type": "edge", "from": [5, 54], "to": [50, 54], "band": 9},
    "coin": {"type": "width", "from": [243, 51], "to": [299, 51], "band": 9, "polarity": "rising"},
    "large": {"type": "circle", "region": [298, 12, 78, 70]},
    "coins": {"type": "objects", "region": [4, 92, 350, 207]},
}


def main() -> None:
    sink = VideoSink(path=Path(__file__).parent.parent / "docs/images/measure.jpg", overlay=True)
    step = Step(MeasureStep(tools=TOOLS, mm_per_pixel=0.4, size=(384, 303)), sink)
    flow = Flow("coins", MemorySource([{"image": Frame(enlarged(data.coins(), 2))}]), [step])
    asyncio.run(Pipeline(name="coins", flows=[flow]).run(overwrite=True))


if __name__ == "__main__":
    main()
