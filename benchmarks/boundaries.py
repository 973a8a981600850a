"""The boundary F-score of BSDS500 (Arbelaez, Maire, Fowlkes and Malik).

pyEdgeEval's matcher gives the reported scores, and takes two seconds an image. A quick matcher, which
pairs as many pixels but not always the nearest, finds the threshold that is worth that time.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.io import loadmat

from streamcell.stream.jit import kernel

Mask = NDArray[np.bool_]
TOLERANCE = 0.0075  # of the image's diagonal


@dataclass
class Photograph:
    rgb: NDArray[np.uint8]
    drawings: list[Mask]


def read_photographs(data: Path) -> list[Photograph]:
    folder = data / "bsds500-val"
    return [
        Photograph(
            np.asarray(Image.open(path).convert("RGB")),
            [
                np.ascontiguousarray(drawing["Boundaries"][0, 0], bool)
                for drawing in loadmat(folder / "groundTruth" / f"{path.stem}.mat")["groundTruth"][0]
            ],
        )
        for path in sorted((folder / "images").glob("*.jpg"))
    ]


def f_score(counts: Iterable[Sequence[int]]) -> float:
    """From each image's drawn pixels found, drawn pixels, edge pixels matched, and edge pixels."""
    found, drawn, matched, marked = np.sum(list(counts), axis=0)
    return float(2 * found * matched / max(1, found * marked + matched * drawn))


def exact_counts(edges: Mask, drawings: list[Mask]) -> list[int]:
    from pyEdgeEval.common.binary_label.evaluate_boundaries import (
        evaluate_boundaries_threshold_multiple_gts as evaluate,
    )

    return [int(count[0]) for count in evaluate(np.array([0.5]), edges, drawings, TOLERANCE)]


def quick_counts(edges: Mask, drawings: list[Mask]) -> list[int]:
    reach = TOLERANCE * np.hypot(*edges.shape)
    margin = int(reach)
    padded = np.pad(edges, margin)
    down, across = np.mgrid[-margin : margin + 1, -margin : margin + 1].reshape(2, -1)
    distance = np.hypot(down, across)
    offsets = (down * padded.shape[1] + across)[np.argsort(distance)][: np.sum(distance <= reach)]
    matched = np.zeros(padded.size, bool)
    drawn = [np.flatnonzero(np.pad(drawing, margin)) for drawing in drawings]
    found = sum(_match(padded.ravel(), pixels, offsets, matched) for pixels in drawn)
    return [found, sum(map(len, drawn)), int(matched.sum()), int(edges.sum())]


def climb(score: Callable[[int], float], start: int, stop: int) -> tuple[int, float]:
    """The peak of a score with one maximum in `range(stop)`, and its height."""
    best, height = start, score(start)
    for step in (1, -1):
        while 0 <= best + step < stop and (trial := score(best + step)) > height:
            best, height = best + step, trial
        if best != start:
            break
    return best, height


@kernel()
def _match(edges: Mask, drawn: NDArray[np.intp], offsets: NDArray[np.intp], matched: Mask) -> int:
    """Pair nearest first, then along augmenting paths. Marks the paired edge pixels, and counts them."""
    partner = np.full(len(edges), -1, np.int32)
    paired_with = np.full(len(drawn), -1)
    for offset in offsets:
        for index, pixel in enumerate(drawn):
            if paired_with[index] < 0 and edges[pixel + offset] and partner[pixel + offset] < 0:
                paired_with[index], partner[pixel + offset] = pixel + offset, index
    reached_from = np.full(len(drawn), -1)
    queue = np.empty(len(drawn), np.intp)
    for root in np.flatnonzero(paired_with < 0):
        queue[0], head, tail, free = root, 0, 1, -1
        while head < tail and free < 0:
            index = queue[head]
            head += 1
            for offset in offsets:
                pixel = drawn[index] + offset
                if edges[pixel]:
                    if partner[pixel] < 0:
                        free = pixel
                        break
                    if reached_from[partner[pixel]] < 0:
                        reached_from[partner[pixel]], queue[tail] = index, partner[pixel]
                        tail += 1
        if free >= 0:
            while free >= 0:
                partner[free] = index
                free, paired_with[index] = paired_with[index], free
                index = reached_from[index]
            reached_from[queue[:tail]] = -1  # after a failure they stay marked, as dead ends
    matched[paired_with[paired_with >= 0]] = True
    return int(np.sum(paired_with >= 0))
