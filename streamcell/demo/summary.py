"""Runs the demo to its end, and prints what was measured."""

import asyncio
import math
import time

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from streamcell.compiling import compile_side_by_side
from streamcell.demo import conveyor, flows, plant
from streamcell.monitoring.logs import configure_logging
from streamcell.monitoring.settings import Logging
from streamcell.operators.soft_sensor.step import SampleStep
from streamcell.pictures.edge_maps import read_edges
from streamcell.pipeline import Pipeline
from streamcell.stream.batch import Batch
from streamcell.stream.flow import Flow

SAMPLES, FRAMES = 40_000, 320
_RULES_SHOWN = 2
# The bit of each dot of a Braille character, four down and two across.
_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])


def run_and_summarise() -> None:
    # The summary itself tells of the dead letters.
    configure_logging(Logging(level="error"))
    console = Console(highlight=False, markup=False)
    reactors = flows.reactors(plant.PlantSource(SAMPLES))
    camera = flows.conveyor(conveyor.ConveyorSource(FRAMES))
    console.print("Loading the kernels. The first run compiles them, which takes a while.", style="dim")
    compile_side_by_side([reactors, camera])
    for step in (*reactors.steps, *camera.steps):
        step.operator.warm_up()
    _show_plant(console, reactors)
    _show_video(console, camera)
    console.print(Text.assemble("\nWatch it learn with ", ("streamcell demo --live", "bold cyan"), "."))


def _timed(flow: Flow) -> float:
    start = time.perf_counter()
    asyncio.run(Pipeline(name="demo", flows=[flow]).run())
    return time.perf_counter() - start


def _show_plant(console: Console, flow: Flow) -> None:
    steps = [step.operator for step in flow.steps if isinstance(step.operator, SampleStep)]
    models = {}

    def hold_models(name: str, batch: Batch) -> None:
        models[name] = flow.meter.tasks[0].states[name].in_memory(plant.UNITS[0])

    flow.meter.watchers.append(hold_models)
    seconds = _timed(flow)
    read = flow.meter.records_in
    _heading(
        console,
        "Two simulated reactors",
        f"{read:,} samples in {seconds:.2f} s, {read / seconds:,.0f} a second",
    )
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    table.add_column("Model")
    table.add_column("Target")
    for header in ("Labels", "RMSE", "Hold-last", "Gain"):
        table.add_column(header, justify="right")
    for step, title in zip(steps, ("Fuzzy soft sensor", "Local RBF network"), strict=True):
        (meter,) = step.meter.targets
        ours, held = (
            math.sqrt(total / meter.scored) for total in (meter.squared_error, meter.hold_last_squared_error)
        )
        gain = Text(f"{held / ours:.1f}x", "bold green")
        table.add_row(title, meter.target, f"{meter.scored:,}", f"{ours:.2f}", f"{held:.2f}", gain)
    console.print(Padding(table, (1, 2), expand=False))
    _note(
        console,
        "Both began with nothing, and served each value before they saw its label. Hold-last is the RMSE of "
        f"repeating the last label. {flow.meter.dead_letters} garbled messages went to the dead letters.",
    )
    rules = steps[0].model_from(models[steps[0].state_name]).rules()  # type: ignore[attr-defined]
    console.print()
    _note(console, f"The soft sensor of {plant.UNITS[0]} has {len(rules)} rules. The most used:")
    for rule in sorted(rules, key=lambda rule: -rule.share)[:_RULES_SHOWN]:
        console.print(Padding(Text(str(rule)), (0, 4), expand=False))


def _show_video(console: Console, flow: Flow) -> None:
    seconds = _timed(flow)
    made = flow.meter.records_out
    size = f"{conveyor.WIDTH}x{conveyor.HEIGHT}"
    _heading(
        console,
        "A conveyor camera",
        f"{made} frames of {size} in {seconds:.2f} s, {made / seconds:,.0f} a second",
    )
    sink = flow.steps[0].sink
    assert isinstance(sink, flows.LastRecord)
    if not console.options.ascii_only:
        drawing = _as_braille(read_edges(sink.record), max(8, min(console.width - 4, 72)))
        console.print(Padding(Text(drawing, "cyan"), (0, 2), expand=False))
    _note(
        console,
        f"The cellular network found edges in {sink.record['density']:.1%} of the last frame, "
        f"and wrote them as a PNG of {len(sink.record['data']):,} bytes.",
    )


def _heading(console: Console, title: str, figures: str) -> None:
    console.print(Text.assemble("\n", (title, "bold cyan"), "  ", figures))


def _note(console: Console, text: str) -> None:
    console.print(Padding(Text(text, "dim"), (0, 2), expand=False))


def _as_braille(edges: NDArray[np.uint8], columns: int) -> str:
    rows = round(columns * len(edges) / edges.shape[1] / 2)
    small = np.asarray(Image.fromarray(edges).resize((2 * columns, 4 * rows), Image.Resampling.BOX))
    # A dot is set where a line crosses a good half of it.
    dots = (small > 0.55 * 255 * 2 * columns / edges.shape[1]).reshape(rows, 4, columns, 2)
    codes = (dots * _DOTS[:, None, :]).sum(axis=(1, 3))
    return "\n".join("".join(chr(0x2800 + code) if code else " " for code in line) for line in codes.tolist())
