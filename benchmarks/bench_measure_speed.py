"""What measuring adds to a 1080p frame, on one thread, beside Otsu's threshold with contours in OpenCV."""

import asyncio
from pathlib import Path

import av
import cv2
import numpy as np

from benchmarks.bench_measure import PEERS, peer_diameters
from benchmarks.harness import best_times, print_table
from benchmarks.measure_scenes import LOOKS, discs, photograph, scatter
from streamcell import (
    Batch,
    CircleTool,
    EdgeStep,
    EdgeTool,
    Flow,
    KeyedState,
    MeasureStep,
    MemorySink,
    MemorySource,
    ObjectsTool,
    Step,
    WidthTool,
)
from streamcell.pictures.picture import Frame

SHAPE = 1080, 1920
CALIPERS = {
    "left": EdgeTool(start=(100, 540), end=(900, 540)),
    "top": EdgeTool(start=(960, 40), end=(960, 500)),
    "across": WidthTool(start=(100, 400), end=(1800, 400)),
    "slanted": WidthTool(start=(300, 900), end=(1500, 100)),
}


def as_frame(grey):
    return av.VideoFrame.from_ndarray(grey, "gray").reformat(format="yuv420p")


def as_steps(frame, *operators):
    """A function that takes eight frames through the steps, one at a time as from a camera."""
    Flow("line", MemorySource([]), [Step(operator, MemorySink()) for operator in operators])
    states, loop = [KeyedState(operator) for operator in operators], asyncio.new_event_loop()

    async def process():
        for _ in range(8):
            batch = Batch.of([{"image": Frame(frame), "_id": "line:0", "_time": None}])
            for operator, state in zip(operators, states, strict=True):
                batch = await operator.process(batch, state)

    return lambda: loop.run_until_complete(process())


def run(data: Path) -> None:
    cv2.setNumThreads(1)
    rng, look = np.random.default_rng(0), LOOKS["Bright on dark"]
    plate = as_frame(photograph(np.pad(np.ones((600, 1000)), ((240,), (460,))), look, rng))
    assert not any(tool.measure(plate).reason for tool in CALIPERS.values())
    bore = CircleTool(region=(0, 0, 200, 200))
    disc = as_frame(photograph(discs([(100, 100, 120)], SHAPE), look, rng))
    calls, circle, alone, both = best_times(
        lambda: [tool.measure(plate) for tool in CALIPERS.values()],
        lambda: bore.measure(disc),
        as_steps(plate, EdgeStep()),
        as_steps(plate, EdgeStep(), MeasureStep(tools=CALIPERS)),
        rounds=25,
    )
    rows = [
        ["Four calipers, 460 to 1,700 px long, in Python", 1e3 * calls, "", 0.3],
        ["The same as a step after `edges`", 1e3 * (both - alone) / 8, "", 0.3],
        ["`circle` in 200 x 200 px", 1e3 * circle, "", ""],
    ]
    for size, share, gap in ((120, 0.15, 10), (40, 0.15, 6), (40, 0.25, -3)):
        circles = scatter(rng, SHAPE, size, share, gap)
        frame, tool = as_frame(grey := photograph(discs(circles, SHAPE), look, rng)), ObjectsTool()
        times = best_times(
            lambda t=tool, f=frame: t.measure(f), lambda g=grey: peer_diameters(g, PEERS[0], False), rounds=25
        )
        name = f"`objects`, {len(circles)} discs of {size} px" + ", some touching" * (gap < 0)
        rows.append([f"{name} ({tool.measure(frame).count} found)", *(1e3 * time for time in times), 3])
    print_table("Milliseconds a 1080p frame", ["Tool", "streamcell", "OpenCV", "Target"], rows)


if __name__ == "__main__":
    run(Path())
