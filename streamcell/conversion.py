"""Runs one video source through one edges step into a video sink, with a progress bar."""

import asyncio
import itertools
import logging
import signal
import tempfile
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from streamcell.connectors.video.reading import Images, open_recording
from streamcell.connectors.video.sink import VideoSink
from streamcell.connectors.video.source import VideoSource
from streamcell.operators.cellular.operator import EdgeStep
from streamcell.pipeline import Pipeline
from streamcell.stream.errors import InputError, StreamcellError, counted
from streamcell.stream.flow import Flow, Step


def convert(source: VideoSource, step: EdgeStep, sink: VideoSink, overwrite: bool) -> None:
    recording = open_recording(source.url) if isinstance(source.url, Path) else None
    total = recording.count if recording else None
    if sink.is_single_image and recording and len(list(itertools.islice(recording.shots(), 2))) > 1:
        raise InputError(
            f"{sink.path.name} holds one picture; for {source.label}, give a video such as "
            "edges.mp4 or a folder as the output"
        )
    flow = Flow("edges", source, [Step(step, sink)])
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = TextColumn("frames"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # The summary below tells what the engine's warnings would.
    logging.getLogger("streamcell").addHandler(logging.NullHandler())
    with (
        tempfile.TemporaryDirectory() as scratch,
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        pipeline = Pipeline(name="edges", flows=[flow])
        pipeline.folder = Path(scratch)
        has_ended = asyncio.run(_run(pipeline, source, sink, progress, total, overwrite))

    written, failed = flow.meter.records_out, flow.meter.dead_letters
    if source.meter.problem and not written:
        raise StreamcellError(f"{source.label}: {source.meter.problem}")
    summary = f"wrote {counted(written, 'frame')} to {sink.path}"
    if failed:
        summary += f"; left out {failed:,}, such as {_last_failure(flow, source)}"
    if source.recording and source.recording.note:
        summary += f"; {source.recording.note}"
    if source.meter.drops and not sink.is_single_image:
        summary += f"; dropped {source.meter.drops:,} to keep up"
    if not (has_ended or source.is_live):
        raise StreamcellError(f"stopped before the end; {summary}")
    console.print(summary)


async def _run(
    pipeline: Pipeline,
    source: VideoSource,
    sink: VideoSink,
    progress: Progress,
    total: int | None,
    overwrite: bool,
) -> bool:
    """Whether the source was read to its end."""
    flow, stop, signals = pipeline.flows[0], asyncio.Event(), []

    def interrupt() -> None:
        signals.append(True)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, interrupt)
    if sink.is_single_image:
        flow.meter.watchers.append(lambda step, batch: stop.set() if batch else None)
    bar = progress.add_task("", total=total)
    running = asyncio.create_task(pipeline.run(stop, overwrite=overwrite))
    while not running.done():
        await asyncio.wait([running], timeout=0.1)
        meter = source.meter
        progress.update(bar, completed=flow.meter.records_in + meter.skipped)
        # Someone is waiting, so a camera that has never answered is an error here.
        if meter.problem and meter.last_frame is None:
            stop.set()
    if (
        isinstance(running.exception(), StreamcellError)
        and flow.meter.dead_letters
        and not flow.meter.records_out
    ):
        raise InputError(_last_failure(flow, source))
    await running
    return not signals


def _last_failure(flow: Flow, source: VideoSource) -> str:
    position, reason, *_ = flow.meter.recent_dead_letters[-1]
    number = int(position.rpartition(":")[2])
    if isinstance(source.recording, Images):
        return f"{source.recording.files[number].name}: {reason}"
    return f"frame {number} of {source.label}: {reason}"
