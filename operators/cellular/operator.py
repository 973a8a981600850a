"""The `edges` step: a picture in, an edge record out."""

import functools
import itertools
import math
import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeInt, PlainValidator, PositiveInt, ValidationInfo

from streamcell.operators.cellular.density import densities
from streamcell.operators.cellular.exposure import Contrast, checked
from streamcell.operators.cellular.frame_step import (
    PICTURE_FIELD,
    STATE_FIELD,
    FrameStep,
    Relearn,
    seconds_of,
)
from streamcell.operators.cellular.frames import as_raster
from streamcell.operators.cellular.model import SHIPPED, SOCeNN
from streamcell.operators.cellular.survey import survey
from streamcell.operators.cellular.video import History, InTurn, Options, VideoEdges
from streamcell.operators.cellular.watch import RELEARN
from streamcell.pictures.bitmap import Bitmap
from streamcell.pictures.edge_maps import (
    REGION_FIELDS,
    Encoding,
    edges_as_bits,
    edges_as_png,
    strength_as_image,
)
from streamcell.pictures.picture import Frame, Picture, ResultBytes, cropped, shrunk, size_of
from streamcell.pictures.regions import Region, scaled_region
from streamcell.stream.batch import Batch, Record
from streamcell.stream.settings import FieldName, beside_configuration, settings
from streamcell.stream.state import KeyedState

_OPTIONAL_FIELD = re.compile("|".join((*REGION_FIELDS, r"density_\d+_\d+")))
_Cells = Annotated[int, Field(ge=1, le=16)]


def _name_or_path(network: str | Path, info: ValidationInfo) -> str | Path:
    return network if network in SHIPPED else beside_configuration(Path(network), info)


@settings
class EdgeStep(FrameStep):
    network: Annotated[str | Path, AfterValidator(_name_or_path)] = "fast"
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    contrast: Annotated[Contrast, PlainValidator(checked)] = "auto"
    region: tuple[NonNegativeInt, NonNegativeInt, PositiveInt, PositiveInt] | None = None
    """Left, top, width and height, in pixels of the upright picture."""
    scale: Annotated[float, Field(gt=0, le=1)] = 1.0
    encoding: Encoding = "png"
    max_bytes: PositiveInt = 750_000
    """For a strength image. As base64, the default still fits Kafka's default limit."""
    grid: tuple[_Cells, _Cells] = (3, 3)
    """Rows and columns of `density_<row>_<column>` fields."""
    relearn: Relearn = timedelta(seconds=RELEARN)
    """How long a moved camera's view takes to become the normal one."""
    name: FieldName = "edges"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._options = Options(self.threshold, self.contrast, self.relearn.total_seconds())
        cells = itertools.product(*map(range, self.grid)) if self.grid != (1, 1) else ()
        self._cell_fields = [f"density_{row}_{column}" for row, column in cells]

    @functools.cached_property
    def model(self) -> SOCeNN:
        # Whole frames go to the threads, which wastes less than splitting each.
        return SOCeNN.load(self.network, threads=1)

    def warm_up(self) -> None:
        video = VideoEdges(self.model)
        for seconds in range(3):
            densities(Bitmap.of(video.edges(np.zeros((4, 4), np.uint8), seconds)), 1, 1)

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        batch = await self._fill_all(batch, state)
        batch.message_keys = [self._source.encode()] * len(batch)
        return batch

    def _fill(self, record: Record, history: History, turn: InTurn) -> None:
        field, picture = self._picture_in(record)
        found = self._detect(picture, seconds_of(record), history, turn)
        result = {"source": self._source, "frame": _frame_number(record), **found}
        if field in result:
            del record[field]
            field = PICTURE_FIELD
        # As a Picture, base64 text too goes on only where a sink lists it.
        record[field] = picture
        if type(record.get("data")) is ResultBytes:
            # An earlier edges step's fields are replaced.
            for name in list(filter(_OPTIONAL_FIELD.fullmatch, record)):
                del record[name]
        else:
            for name in [name for name in record if name in result or _OPTIONAL_FIELD.fullmatch(name)]:
                if name != "frame" or type(record[name]) is not int:
                    record[f"input_{name}"] = record.pop(name)
        record.update(result)

    def _detect(self, picture: Picture, seconds: float | None, history: History, turn: InTurn) -> Record:
        size = size_of(whole := self._pixels_of(picture))
        with turn():
            scales = history.size.scales(*size, self.size)
            region = scaled_region(self.region, scales, size)
            history.size.note(*size)
        pixels, zoom = self._framed(whole, region), math.sqrt(scales[0] * scales[1])
        seen = survey(raster := as_raster(pixels))
        if self._is_followed and pixels is whole:
            picture.findings = raster if isinstance(picture, Frame) else None, seen
        edges, exposure, state = history.edges(
            self.model, raster, seconds, self._options, None if pixels is whole else whole, zoom, turn, seen
        )
        if self.encoding == "strength":
            data = strength_as_image(self.model.strength_at(raster, exposure), self.max_bytes)
        else:
            data = edges_as_png(edges) if self.encoding == "png" else edges_as_bits(edges)
        # Lines stay one pixel thin at any resolution, so their share of the pixels falls as that rises.
        density, cells = densities(edges, *self.grid)
        return {
            "width": edges.width,
            "height": len(edges.rows),
            **({} if pixels is whole else dict(zip(REGION_FIELDS, region, strict=True))),
            "density": density * zoom,
            **{name: cell and cell * zoom for name, cell in zip(self._cell_fields, cells, strict=False)},
            STATE_FIELD: state,
            "encoding": self.encoding,
            "data": ResultBytes(data),
        }

    def _framed(self, pixels: Any, region: Region) -> Any:
        if self.region:
            pixels = cropped(pixels, *region)
        if self.scale != 1:
            pixels = shrunk(pixels, *(max(1, round(side * self.scale)) for side in region[2:]))
        return pixels


def _frame_number(record: Record) -> int:
    """The input's own, or else its position in the source."""
    own = record.get("frame")
    return own if type(own) is int else int(re.split(r"[.#]", record["_id"].rpartition(":")[2])[0])
