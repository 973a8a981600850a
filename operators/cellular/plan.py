"""Turns a pyramid into stages that pass rows to each other through small ring buffers.

The sweep counts frame rows. At count t, a stage makes its row (t + lead) / 2^level if that is whole. A
stage leads its readers by as many rows as they look ahead, and its ring is as deep as they look back.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.pyramid import GROUP, MAX_PLANES, Layer, Pyramid, Weights
from streamcell.operators.cellular.simd import BLOCK

READ, POOL, SPREAD, CONTROL, FEEDBACK, READOUT, FIELD, STRENGTH = range(8)
LUMA, CHROMA = 1, 2
"""What a stage of the picture passes through the tone curve."""
NONE = -1
PAD = 16
"""Floats before each row: room for the border cells, and a cache line's alignment."""
TERMS = 3 * MAX_PLANES * BLOCK
"""Floats at the start of the scratch space, for one block's filter responses."""

_FIELDS = (
    *("kind", "level", "planes", "source", "drive", "previous", "skip"),
    *("luma_filters", "chroma_filters", "weights", "output_at", "state_at", "ring_planes", "lead", "depth"),
    *("height", "width", "stride", "ring", "first", "stop", "tone"),
)
STAGE = np.dtype([(name, np.int64) for name in _FIELDS])
Stages = NDArray[np.void]


class Band(NamedTuple):
    """The stages, laid out for some rows of a frame of one size."""

    stages: Stages
    scratch: int


class _Read(NamedTuple):
    """Row r of `reader` needs the rows of `source` that lie from `back` before to `ahead` after it."""

    reader: int
    source: int
    back: int
    ahead: int


class Plan:
    """Ends in the log-odds of each cell or, `for_strength`, in the strength of each of the frame's pixels.

    The frame is first halved `halvings` times.
    """

    def __init__(self, pyramid: Pyramid, halvings: int, for_strength: bool) -> None:
        self._stages: list[dict[str, int]] = []
        self._reads: list[_Read] = []
        self._weights: list[Weights] = []
        self.work = 8.0  # multiply-adds a pixel; reading takes about as long as this many
        self._pictures = [self._add(READ, 1, 3)]
        if pyramid.is_toned:
            self._stages[self._picture(1 + halvings)]["tone"] = LUMA
            self._stages[self._picture(2 + halvings)]["tone"] = CHROMA
        level, self._read_outs = 1 + halvings, list[tuple[int, int]]()
        field = self._add_pyramid(pyramid, halvings, 1 - pyramid.coarse_share)
        if pyramid.coarse_share:
            coarse = self._add_pyramid(pyramid, halvings + 1, pyramid.coarse_share)
            field = self._add(SPREAD, level, 1, source=coarse, drive=field)
        while for_strength and level > 1:
            level -= 1
            field = self._add(SPREAD, level, 1, source=field)
        self._add(STRENGTH if for_strength else FIELD, level, 1, source=field)
        self.level = level
        """Of the rows that bands share out."""
        self.least_rows = 128 << halvings
        """Of the frame, in a band. Each works out some of its neighbours' again, so thinner ones gain nothing."""
        self._set_leads()
        # Read out at once, one plane waits for the coarse layers in place of all the first layer's.
        for detail, first in self._read_outs:
            self._stages[detail]["lead"] = self._stages[first]["lead"]
        self._set_depths()
        self.weights = np.concatenate(self._weights)
        self.band = functools.lru_cache(256)(self._band)

    def _add_pyramid(self, pyramid: Pyramid, halvings: int, share: float) -> int:
        """Gives the stage that holds that `share` of its log-odds."""
        first, last, last_at = NONE, NONE, dict[int, int]()
        for layer in pyramid.layers:
            last = last_at[layer.level] = self._add_layer(
                layer, halvings, last, last_at.get(layer.level, NONE)
            )
            first = last if first == NONE else first
        fine, coarse = np.split(np.float32(share) * pyramid.readout, [pyramid.layers[0].planes])
        detail = self._add(READOUT, 1 + halvings, 1, np.append(fine, np.float32(0)), previous=first)
        context = self._add(READOUT, 2 + halvings, 1, coarse, previous=last)
        self._read_outs.append((detail, first))
        return self._add(SPREAD, 1 + halvings, 1, source=context, drive=detail)

    def _add_layer(self, layer: Layer, halvings: int, previous: int, skip: int) -> int:
        level, planes = layer.level + halvings, layer.planes
        drive, links = NONE, [layer.previous, layer.skip]
        if previous != NONE and self._stages[previous]["level"] < level:
            previous = self._add(POOL, level, len(layer.previous), source=previous)
        elif previous != NONE:
            # Weighing before spreading takes a quarter of the work.
            weights = _grouped(np.zeros(planes, np.float32), links.pop(0))
            weighed = self._add(
                CONTROL, level + 1, planes, weights, previous=previous, output_at=NONE, state_at=0
            )
            drive, previous = self._add(SPREAD, level, planes, source=weighed, state_at=0), NONE
        drive = last = self._add(
            CONTROL,
            level,
            planes,
            np.concatenate(
                [_filters(layer.luma), _filters(layer.chroma), _grouped(layer.bias, layer.contrast, *links)]
            ),
            source=self._picture(level) if len(layer.contrast) else NONE,
            drive=drive,
            previous=previous,
            skip=skip,
            luma_filters=layer.luma.shape[-1],
            chroma_filters=layer.chroma.shape[-1],
            state_at=planes if layer.steps else NONE,
        )
        for _ in range(layer.steps):
            weights = np.concatenate([layer.loop.transpose(2, 0, 1).ravel(), _grouped(*layer.feedback)])
            last = self._add(FEEDBACK, level, planes, weights, source=last, drive=drive)
        return last

    def _picture(self, level: int) -> int:
        while len(self._pictures) < level:
            self._pictures.append(self._add(POOL, len(self._pictures) + 1, 3, source=self._pictures[-1]))
        return self._pictures[level - 1]

    def _add(self, kind: int, level: int, planes: int, weights: Weights | None = None, **fields: int) -> int:
        stage = dict.fromkeys(_FIELDS, 0) | dict.fromkeys(
            ("source", "drive", "previous", "skip", "state_at"), NONE
        )
        stage |= {
            "kind": kind,
            "level": level,
            "planes": planes,
            "weights": sum(map(len, self._weights)),
        } | fields
        stage["ring_planes"] = planes + max(0, stage["state_at"])
        if weights is not None:
            self._weights.append(weights)
            self.work += len(weights) / 4**level
        row = 1 << level
        reach = {POOL: (0, row // 2), SPREAD: (2 * row, row), FIELD: (0, 0)}.get(kind, (row, row))
        for name in ("source", "drive", "previous", "skip"):
            if stage[name] != NONE:
                self._reads.append(
                    _Read(len(self._stages), stage[name], *(reach if name == "source" else (0, 0)))
                )
        self._stages.append(stage)
        return len(self._stages) - 1

    def _set_leads(self) -> None:
        for read in reversed(self._reads):
            reader, source = self._stages[read.reader], self._stages[read.source]
            source["lead"] = max(source["lead"], reader["lead"] + read.ahead)

    def _set_depths(self) -> None:
        self._stages[-1]["depth"] = 1
        for read in self._reads:
            reader, source = self._stages[read.reader], self._stages[read.source]
            span = source["lead"] - reader["lead"] + read.back
            source["depth"] = max(source["depth"], (span >> source["level"]) + 1)

    def _band(self, height: int, width: int, top: int, bottom: int) -> Band:
        stages, scratch = [], TERMS
        for stage in self._stages:
            rows, columns = (-(-size >> stage["level"]) for size in (height, width))
            stride = -(-columns // (2 * BLOCK)) * 2 * BLOCK + PAD
            stages.append(
                stage
                | {"height": rows, "width": columns, "stride": stride, "ring": scratch + PAD, "first": rows}
            )
            scratch += stage["depth"] * stage["ring_planes"] * stride
        stages[-1] |= {"first": top, "stop": bottom}
        for read in reversed(self._reads):
            reader, source = stages[read.reader], stages[read.source]
            first = -(read.back - (reader["first"] << reader["level"]) >> source["level"])
            last = (reader["stop"] - 1 << reader["level"]) + read.ahead >> source["level"]
            source["first"] = max(0, min(source["first"], first))
            source["stop"] = min(source["height"], max(source["stop"], last + 1))
        return Band(np.array([tuple(stage.values()) for stage in stages], STAGE), scratch + PAD)


def _filters(bank: Weights) -> Weights:
    """In the order that the kernel visits them: plane, row, column."""
    return _grouped(bank.transpose(2, 0, 1, 3).reshape(9 * bank.shape[2], bank.shape[3]))


def _grouped(*rows: Weights) -> Weights:
    """Terms by outputs, flattened so that each group of outputs finds its weights side by side."""
    matrix = np.vstack(rows)
    return matrix.reshape(len(matrix), matrix.shape[1] // GROUP, GROUP).transpose(1, 0, 2).ravel()
