"""A step that reads pictures, on the live page: a camera's latest frame, its state and its measurements."""

import base64
import io
import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from streamcell.monitoring.backlog import Backlog
from streamcell.monitoring.history import VALUE, History
from streamcell.monitoring.panel import Panel
from streamcell.monitoring.query import Query
from streamcell.monitoring.units import newest_of, past_of
from streamcell.operators.cellular.frame_step import PICTURE_FIELD, STATE_FIELD, FrameStep
from streamcell.operators.measure.step import MeasureStep
from streamcell.pictures.edge_maps import read_edges
from streamcell.pictures.picture import Frame, Picture, size_of
from streamcell.stream.batch import Batch, Record
from streamcell.stream.flow import Flow
from streamcell.stream.quality import GOOD, QUALITY_NAMES, SUSPECT
from streamcell.stream.values import number_of

_WIDTH, _WIDTH_ALONE = 640, 1280
_BACKLOG_FRAMES = 256


class _Shot(NamedTuple):
    key: str
    time: int | None
    seen: float
    doubt: str | None
    fields: tuple[Any, ...]
    """Each output's value, quality and reason."""


class CameraPanel(Panel):
    def __init__(self, step: FrameStep) -> None:
        self._step, self.name = step, step.state_name
        tools = step.tools if isinstance(step, MeasureStep) else {}
        outputs = {f"{name}_{output}": name for name, tool in tools.items() for output in tool.outputs}
        self._listed = [f"{name}_{tool.outputs[0]}" for name, tool in tools.items()] or ["density"]
        self.histories = {output: History() for output in outputs or self._listed}
        self._fields: list[Any] = [] if tools else ["density", None, None]
        for output, tool in outputs.items():
            self._fields += [output, f"{tool}_quality", f"{tool}_reason"]
        self.backlog = Backlog(self._write, _BACKLOG_FRAMES)
        self._followed: Collection[str] = ()
        self._records: dict[str, Record] = {}
        """The newest frame of a flow without keys, or those of the followed keys."""
        self._drawn: dict[str, tuple[Record, dict[str, Any]]] = {}

    @contextmanager
    def watching(self, flow: Flow, after_batch: Callable[[], None]) -> Iterator[None]:
        def watch(step: str, batch: Batch) -> None:
            if step == self.name:
                self.take(batch)
                after_batch()

        flow.meter.watchers.append(watch)
        try:
            yield
        finally:
            flow.meter.watchers.remove(watch)

    def take(self, batch: Batch) -> None:
        for row, (key, record) in enumerate(zip(batch.keys, batch.records, strict=True)):
            # The records of a source without pictures pass the step by.
            if STATE_FIELD in record:
                fields = tuple(map(record.get, self._fields))
                self.backlog.add(_Shot(key, record["_time"], time.time(), batch.suspect.get(row), fields), 1)
                if not key or key in self._followed:
                    self._records[key] = record

    def follow(self, keys: Collection[str]) -> None:
        self._followed = keys
        for key in self._records.copy().keys() - {"", *keys}:
            self._records.pop(key, None)
            self._drawn.pop(key, None)

    def listed(self) -> Iterator[tuple[str, str | None]]:
        return ((output, None) for output in self._listed)

    def unit(self, key: str, query: Query, now: float) -> dict[str, Any]:
        charted = query.chart if query.chart in self.histories else self._listed[0]
        with self.backlog.written():
            outputs = [
                {
                    "output": output,
                    "newest": newest_of(history, key, now),
                    "past": past_of(history, key) if output == charted else None,
                }
                for output, history in self.histories.items()
            ]
        record, drawn = self._records.get(key), self._drawn.get(key)
        if record and (drawn is None or drawn[0] is not record):
            drawn = self._drawn[key] = record, self._frame(record)
        return {
            "type": "measure" if isinstance(self._step, MeasureStep) else "edges",
            "name": self.name,
            "is_first": self._step.is_first,
            "frame": drawn and drawn[1],
            "outputs": outputs,
        }

    def _write(self, shots: list[_Shot]) -> None:
        keys, times, seen, doubts, fields = zip(*shots, strict=True)
        columns = zip(*fields, strict=True)
        for history in self.histories.values():
            numbers, qualities, reasons = next(columns), next(columns), next(columns)
            values = np.zeros(len(shots), VALUE)
            values["time"], values["deviation"], values["rule"] = np.array(times, float), np.nan, -1
            values["value"] = [number if isinstance(number, int | float) else np.nan for number in numbers]
            values["quality"] = [
                QUALITY_NAMES.index(quality) if quality else SUSPECT if doubt else GOOD
                for quality, doubt in zip(qualities, doubts, strict=True)
            ]
            why = {row: reasons[row] or doubts[row] or "" for row in values["quality"].nonzero()[0].tolist()}
            history.add_values(keys, 1000 * np.array(seen), values, why)

    def _frame(self, record: Record) -> dict[str, Any]:
        fields = (record.get(self._step.field or PICTURE_FIELD), *record.values())
        picture = next(value for value in fields if isinstance(value, Picture))
        width, height = size_of(pixels := picture.pixels())
        if isinstance(step := self._step, MeasureStep):
            # Enlarged too, so that the words can be read.
            shrink, edges, readings = max(width, height) / _WIDTH_ALONE, None, step.readings_in(record)
        else:
            shrink, edges = -(-max(width, height) // _WIDTH), _edges(record)
            readings = [("density", f"{100 * record['density']:.3g}%")]
        shown = Frame(pixels).rgb(math.ceil(width / shrink), math.ceil(height / shrink))
        return {
            "number": number_of(record.get("frame")),
            "width": width,
            "height": height,
            "state": record[STATE_FIELD],
            "readings": readings,
            "picture": _address(picture.with_marks(shown), "jpeg", quality=80),
            "edges": edges,
        }


def _edges(record: Record) -> str:
    edges = Image.fromarray(read_edges(record))
    factor = -(-max(edges.size) // _WIDTH)
    # Lines one pixel wide would fade as they shrink.
    bright = np.minimum(np.asarray(edges.reduce(factor), np.uint16) * factor, 255).astype(np.uint8)
    return _address(bright, "png", compress_level=1)


def _address(pixels: NDArray[np.uint8], kind: str, **options: int) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
