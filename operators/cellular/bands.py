"""Runs a pyramid on a frame, in horizontal bands that threads take."""

import contextlib
import functools
import itertools
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from streamcell.operators.cellular.frames import Bytes, Picture
from streamcell.operators.cellular.plan import Band, Plan
from streamcell.operators.cellular.pyramid import Weights
from streamcell.operators.cellular.sweep import sweep
from streamcell.operators.simd import aligned_zeros
from streamcell.stream.cpus import available_cpus

MIN_BAND_PIXELS = 250_000
MIN_BAND_ROWS = 128
"""Each band works out some rows of its neighbours again, so thinner ones gain nothing."""
_WAKING_WORK = 5e6
"""About the multiply-adds that the calling thread gets through while a helper wakes."""

_local = threading.local()


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(available_cpus(), "socenn")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)  # a child has none of the threads


def run(plan: Plan, picture: Picture, threads: int, threshold: float | None) -> Bytes:
    """Ridges above `threshold` as 1 or, without one, the strength."""
    height, width = picture.height, picture.width
    log_odds = math.nan if threshold is None else math.log(threshold / (1 - threshold))
    result = np.empty((height, width), np.uint8)

    def run_band(band: Band) -> None:
        scratch = _scratch(band.scratch)
        sweep(
            band.stages,
            plan.weights,
            picture.planes,
            picture.layout,
            picture.colour,
            log_odds,
            scratch,
            result,
        )

    count = max(1, min(threads, height * width // MIN_BAND_PIXELS, height // MIN_BAND_ROWS))
    pairs, head_start = (height + 1) // 2, int(_WAKING_WORK / plan.work / (2 * width))
    head_start = min(head_start, pairs // 4)
    cuts = [0, *(head_start + (pairs - head_start) * band // count for band in range(1, count)), pairs]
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
    return result


def _scratch(size: int) -> Weights:
    scratch: Weights | None = getattr(_local, "scratch", None)
    if scratch is None or len(scratch) < size:
        scratch = _local.scratch = aligned_zeros(size, dtype=np.float32)
    return scratch
