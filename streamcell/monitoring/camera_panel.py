"""An `edges` step on the live page: its latest frame beside that frame's edges."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from streamcell.operators.cellular.operator import PICTURE_FIELD, EdgeStep
from streamcell.pictures.edge_maps import read_edges
from streamcell.pictures.picture import Frame, Picture, size_of
from streamcell.stream.batch import Record

_WIDTH = 640


class CameraPanel:
    def __init__(self, step: EdgeStep) -> None:
        self._step = step
        self.record: Record | None = None
        self._drawn: tuple[str, dict[str, Any]] | None = None

    def content(self) -> dict[str, Any]:
        record, drawn = self.record, self._drawn
        if record and (drawn is None or drawn[0] != record["_id"]):
            drawn = self._drawn = record["_id"], self._frame(record)
        return {
            "type": "edges",
            "name": self._step.state_name,
            "frame": drawn[1] if record and drawn else None,
        }

    def _frame(self, record: Record) -> dict[str, Any]:
        fields = (record.get(self._step.field or PICTURE_FIELD), *record.values())
        pixels = next(value for value in fields if isinstance(value, Picture)).pixels()
        width, height = size_of(pixels)
        shrink = -(-max(width, height) // _WIDTH)
        edges = Image.fromarray(read_edges(record))
        factor = -(-max(edges.size) // _WIDTH)
        # Lines one pixel wide would fade as they shrink.
        bright = np.minimum(np.asarray(edges.reduce(factor), np.uint16) * factor, 255).astype(np.uint8)
        return {
            "number": record["frame"],
            "width": width,
            "height": height,
            "density": record["density"],
            "picture": _address(
                Frame(pixels).rgb(-(-width // shrink), -(-height // shrink)), "jpeg", quality=80
            ),
            "edges": _address(bright, "png", compress_level=1),
        }


def _address(pixels: NDArray[np.uint8], kind: str, **options: int) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
