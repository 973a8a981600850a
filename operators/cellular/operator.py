"""The `edges` step: a picture in, an edge record out."""

import asyncio
import base64
import functools
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, ValidationInfo

from streamcell.operators.cellular.density import densities
from streamcell.operators.cellular.model import SHIPPED, SOCeNN
from streamcell.pictures.edge_maps import (
    REGION_FIELDS,
    Encoding,
    edges_as_bits,
    edges_as_png,
    strength_as_image,
)
from streamcell.pictures.picture import (
    JPEG_START,
    PNG_START,
    Filter,
    Picture,
    ResultBytes,
    Still,
    filtered,
    size_of,
)
from streamcell.stream.batch import Batch, Record
from streamcell.stream.contracts import Operator
from streamcell.stream.cpus import available_cpus
from streamcell.stream.errors import InputError, shown
from streamcell.stream.flow import Flow
from streamcell.stream.settings import FieldName, beside_configuration, settings
from streamcell.stream.state import KeyedState

PICTURE_FIELD = "image"
_BASE64_STARTS = ("/9j/", "iVBORw0KGg", "data:image/")
_OPTIONAL_FIELD = re.compile("|".join((*REGION_FIELDS, r"density_\d+_\d+")))
_CROPPABLE = "yuv420p|yuvj420p|yuv422p|yuvj422p|yuv444p|yuvj444p|gray|rgb24"
_Cells = Annotated[int, Field(ge=1, le=16)]


def _name_or_path(network: str | Path, info: ValidationInfo) -> str | Path:
    return network if network in SHIPPED else beside_configuration(Path(network), info)


@settings
class EdgeStep(Operator):
    network: Annotated[str | Path, AfterValidator(_name_or_path)] = "fast"
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    region: tuple[NonNegativeInt, NonNegativeInt, PositiveInt, PositiveInt] | None = None
    """Left, top, width and height, in pixels of the upright picture."""
    scale: Annotated[float, Field(gt=0, le=1)] = 1.0
    encoding: Encoding = "png"
    max_bytes: PositiveInt = 750_000
    """For a strength image. As base64, the default still fits Kafka's default limit."""
    grid: tuple[_Cells, _Cells] = (3, 3)
    """Rows and columns of `density_<row>_<column>` fields."""
    field: FieldName | None = None
    """Where the picture is. By default `image`, or else the record's only picture."""
    name: FieldName = "edges"

    def __post_init__(self) -> None:
        self._source = ""
        cells = itertools.product(*map(range, self.grid)) if self.grid != (1, 1) else ()
        self._cell_fields = [f"density_{row}_{column}" for row, column in cells]

    @property
    def state_name(self) -> str:
        return self.name

    def attach(self, flow: Flow) -> None:
        self._source = flow.name

    @functools.cached_property
    def model(self) -> SOCeNN:
        # Whole frames go to the threads, which wastes less than splitting each.
        return SOCeNN.load(self.network, threads=1)

    def warm_up(self) -> None:
        self.model.warm_up()
        densities(np.zeros((2, 2), np.bool_), 1, 1)

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        loop = asyncio.get_running_loop()
        work = [loop.run_in_executor(_threads(), self._fill, record) for record in batch.records]
        problems = await asyncio.gather(*work)
        batch = batch.reject({row: problem for row, problem in enumerate(problems) if problem})
        batch.message_keys = [self._source.encode()] * len(batch)
        return batch

    def _fill(self, record: Record) -> str | None:
        """Make it an edge record, or say why it cannot be one."""
        try:
            field = self._picture_field(record)
            picture = _as_picture(record[field], field)
            result = {"source": self._source, "frame": _frame_number(record), **self._detect(picture)}
        except InputError as error:
            return str(error)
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
        return None

    def _picture_field(self, record: Record) -> str:
        if (named := self.field or PICTURE_FIELD) in record and (self.field or _is_picture(record[named])):
            return named
        found = [] if self.field else [name for name, value in record.items() if _is_picture(value)]
        if len(found) > 1:
            raise InputError(
                f"the record has pictures in {found[0]!r} and {found[1]!r}; set the step's `field`"
            )
        if not found and named not in record:
            raise InputError(f"the record has no picture in {named!r}; send one, or set the step's `field`")
        return found[0] if found else named

    def _detect(self, picture: Picture) -> Record:
        pixels = picture.pixels()
        filters, placement = self._framing(*size_of(pixels))
        pixels = filtered(pixels, filters)
        edges = self.model.edges(pixels, self.threshold)
        if self.encoding == "strength":
            data = strength_as_image(self.model.strength(pixels), self.max_bytes)
        else:
            data = edges_as_png(edges) if self.encoding == "png" else edges_as_bits(edges)
        density, cells = densities(edges, *self.grid)
        return {
            "width": edges.shape[1],
            "height": edges.shape[0],
            **placement,
            "density": density,
            **dict(zip(self._cell_fields, cells, strict=False)),
            "encoding": self.encoding,
            "data": ResultBytes(data),
        }

    def _framing(self, width: int, height: int) -> tuple[tuple[Filter, ...], Record]:
        """What crops and scales a picture of this size, and the fields that say where the result lies in it."""
        if not self.region and self.scale == 1:
            return (), {}
        filters = []
        x, y, wanted_width, wanted_height = self.region or (0, 0, width, height)
        if x + wanted_width > width or y + wanted_height > height:
            raise InputError(
                f"the region {[x, y, wanted_width, wanted_height]} (left, top, width, height) "
                f"does not fit in a picture of {width}x{height}; change the step's `region`"
            )
        width, height = wanted_width, wanted_height
        if self.region:
            # At an odd column, FFmpeg's crop cuts through the samples of 10-bit and packed formats.
            filters.append(("format", _CROPPABLE))
            filters.append(("crop", f"{width}:{height}:{x}:{y}:exact=1"))
        if self.scale != 1:
            sides = (str(max(1, round(side * self.scale))) for side in (width, height))
            filters.append(("scale", ":".join(sides) + ":flags=area"))
        return tuple(filters), dict(zip(REGION_FIELDS, (x, y, width, height), strict=True))


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """Shared by all flows, so no more pictures are decoded at once than there are cores."""
    return ThreadPoolExecutor(available_cpus(), "edges")


def _is_picture(value: Any) -> bool:
    if type(value) is bytes:
        return value.startswith((JPEG_START, PNG_START))
    return isinstance(value, Picture) or (isinstance(value, str) and value.startswith(_BASE64_STARTS))


def _as_picture(value: Any, field: str) -> Picture:
    if isinstance(value, Picture):
        return value
    if isinstance(value, bytes):
        return Still(value)
    if not isinstance(value, str):
        raise InputError(f"the field {field!r} holds {shown(value)}, not a JPEG or PNG")
    try:
        return Still(base64.b64decode(value.rpartition(",")[2]))
    except ValueError:
        raise InputError(f"the field {field!r} holds text that is not a JPEG or PNG in base64") from None


def _frame_number(record: Record) -> int:
    """The input's own, or else its position in the source."""
    own = record.get("frame")
    return own if type(own) is int else int(record["_id"].rpartition(":")[2])
