"""Runs a pyramid on a frame, in horizontal bands that threads take."""

import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from operators.cellular.frames import Bytes, Picture
from operators.cellular.plan import PAD, Band, Plan
from operators.cellular.pyramid import Weights
from operators.cellular.sweep import sweep

MIN_BAND_PIXELS = 250_000
MIN_BAND_ROWS = 128
"""Each band works out some rows of its neighbours again, so thinner ones gain nothing."""
_WAKING_PIXELS = 60_000
"""About what the calling thread gets through while a helper wakes."""

_helpers = ThreadPoolExecutor(64, "socenn")  # threads start only as calls need them
_local = threading.local()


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
    pairs, head_start = (height + 1) // 2, _WAKING_PIXELS // (2 * width)
    cuts = [0, *(head_start + (pairs - head_start) * band // count for band in range(1, count)), pairs]
    own, *others = (plan.band(height, width, *rows) for rows in itertools.pairwise(cuts))
    futures = [_helpers.submit(run_band, band) for band in others]
    run_band(own)
    for band, future in zip(others, futures, strict=True):
        if future.cancel():  # no helper has started it, as on a busy machine
            run_band(band)
        else:
            future.result()
    return result


def _scratch(size: int) -> Weights:
    """This thread's scratch space, aligned to a cache line."""
    scratch: Weights | None = getattr(_local, "scratch", None)
    if scratch is None or len(scratch) < size:
        space = np.zeros(size + PAD, np.float32)
        scratch = _local.scratch = space[-space.ctypes.data // 4 % PAD :]
    return scratch
