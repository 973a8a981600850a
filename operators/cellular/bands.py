"""Runs a pyramid on a frame, in horizontal bands that threads take."""

import contextlib
import functools
import itertools
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.field import OUTSIDE, Field, code_of, field_shape, mark_anchors
from streamcell.operators.cellular.frames import Bytes, Floats, Raster
from streamcell.operators.cellular.plan import Band, Plan
from streamcell.operators.cellular.ridges import LONGEST_STEP, PATH_LENGTH, SEGMENTS_SIZE, TABLE_SIZE
from streamcell.operators.cellular.sweep import sweep
from streamcell.operators.cellular.tracing import trace
from streamcell.operators.simd import aligned_zeros
from streamcell.pictures.bitmap import Bitmap
from streamcell.stream.cpus import available_cpus

MIN_BAND_PIXELS = 250_000
_WAKING_WORK = 5e6
"""About the multiply-adds that the calling thread gets through while a helper wakes."""

_local = threading.local()
_NO_FIELD, _NO_STRENGTH = np.empty((0, 0), np.uint16), np.empty((0, 0), np.uint8)


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(available_cpus(), "socenn")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)  # a child has none of the threads


def strength(plan: Plan, raster: Raster, transfer: Floats, threads: int) -> Bytes:
    result = np.empty((raster.height, raster.width), np.uint8)
    _sweep(plan, raster, transfer, threads, _NO_FIELD, result)
    return result


def log_odds(plan: Plan, raster: Raster, transfer: Floats, threads: int, is_kept: bool) -> Field:
    """Unless it `is_kept`, this thread's next call overwrites it."""
    shape = field_shape(-(-raster.height >> plan.level), -(-raster.width >> plan.level))
    field = np.empty(shape, np.uint16) if is_kept else _scratch("field", shape, np.uint16)
    _sweep(plan, raster, transfer, threads, field, _NO_STRENGTH)
    field[0] = field[-1] = OUTSIDE
    return field


def lines(field: Field, level: int, height: int, width: int, threshold: float) -> Bitmap:
    """It sets the field's flags."""
    flat, stride, columns, code = field.ravel(), field.shape[1], -(-width >> level), code_of(threshold)
    mark_anchors(flat, stride, columns, code, np.empty(stride, np.uint16))
    bitmap = Bitmap.blank(height, width)
    room = (
        _scratch("path", (PATH_LENGTH,), np.int32),
        _scratch("table", (TABLE_SIZE,), np.float32),
        _scratch("segments", (SEGMENTS_SIZE,), np.int32),
        _scratch("pixels", (LONGEST_STEP * PATH_LENGTH << level,), np.int32),
    )
    canvas = bitmap.rows.ravel(), 8 * bitmap.rows.shape[1], width, height
    trace((flat, stride, columns, len(field) - 2), level, code, room, canvas)
    return bitmap


def _sweep(plan: Plan, raster: Raster, transfer: Floats, threads: int, field: Field, result: Bytes) -> None:
    height, width = raster.height, raster.width

    def run_band(band: Band) -> None:
        scratch = _scratch("rings", (band.scratch,), np.float32)
        sweep(band.stages, plan.weights, raster.samples, transfer, scratch, field, result)

    count = max(1, min(threads, height * width // MIN_BAND_PIXELS, height // plan.least_rows))
    cells = -(-height >> plan.level)
    head_start = min(int(_WAKING_WORK / plan.work / (width << plan.level)), cells // 4)
    cuts = [0, *(head_start + (cells - head_start) * band // count for band in range(1, count)), cells]
    own, *others = (plan.band(height, width, *rows) for rows in itertools.pairwise(cuts))
    futures = []
    with contextlib.suppress(RuntimeError):  # the pool takes no work once the main thread has ended
        for band in others:
            futures.append(_helpers().submit(run_band, band))
    run_band(own)
    for band, future in itertools.zip_longest(others, futures):
        if future is None or future.cancel():  # no helper has started it, as on a busy machine
            run_band(band)
        else:
            future.result()


def _scratch(name: str, shape: tuple[int, ...], kind: Any) -> NDArray[Any]:
    """This thread's own, kept from frame to frame."""
    size = math.prod(shape)
    scratch: NDArray[Any] | None = getattr(_local, name, None)
    if scratch is None or len(scratch) < size:
        setattr(_local, name, scratch := aligned_zeros(size, dtype=kind))
    return scratch[:size].reshape(shape)
