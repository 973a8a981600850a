"""A step that reads pictures, on the live page: its latest frame beside its edges, or under its tools."""

import base64
import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from streamcell.operators.cellular.frame_step import PICTURE_FIELD, STATE_FIELD, FrameStep
from streamcell.operators.measure.step import MeasureStep
from streamcell.pictures.edge_maps import read_edges
from streamcell.pictures.picture import Frame, Picture, size_of
from streamcell.stream.batch import Record

_WIDTH, _WIDTH_ALONE = 640, 1280


class CameraPanel:
    def __init__(self, step: FrameStep) -> None:
        self._step = step
        self._record: Record | None = None
        self._drawn: tuple[str, dict[str, Any]] | None = None

    @property
    def record(self) -> Record | None:
        return self._record

    @record.setter
    def record(self, record: Record | None) -> None:
        """One from a source without pictures leaves the last frame on show."""
        if record is None or STATE_FIELD in record:
            self._record = record

    def content(self) -> dict[str, Any]:
        record, drawn = self.record, self._drawn
        if record and (drawn is None or drawn[0] != record["_id"]):
            drawn = self._drawn = record["_id"], self._frame(record)
        return {
            "type": "edges",
            "name": self._step.state_name,
            "has_edges": not isinstance(self._step, MeasureStep),
            "is_first": self._step.is_first,
            "frame": drawn[1] if record and drawn else None,
        }

    def _frame(self, record: Record) -> dict[str, Any]:
        fields = (record.get(self._step.field or PICTURE_FIELD), *record.values())
        picture = next(value for value in fields if isinstance(value, Picture))
        width, height = size_of(pixels := picture.pixels())
        step, state = self._step, record.get(STATE_FIELD)
        if isinstance(step, MeasureStep):
            # Enlarged too, so that the words can be read.
            shrink, edges, facts = max(width, height) / _WIDTH_ALONE, None, step.readings_in(record)
        else:
            shrink, edges = -(-max(width, height) // _WIDTH), _edges(record)
            facts = [("Edge density", f"{100 * record['density']:.3g}%")]
        shown = Frame(pixels).rgb(math.ceil(width / shrink), math.ceil(height / shrink))
        return {
            "number": record.get("frame"),
            "width": width,
            "height": height,
            "density": record.get("density"),
            "state": state,
            "facts": [("Camera state", state), *facts],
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
