"""SOCeNN's edges beside Canny's: the boundary F-score on BSDS500, and flicker on fixed cameras."""

import itertools
from collections.abc import Callable
from pathlib import Path

import av
import cv2
import numpy as np

from benchmarks.boundaries import (
    Mask,
    Photograph,
    climb,
    exact_counts,
    f_score,
    quick_counts,
    read_photographs,
)
from benchmarks.harness import print_table
from streamcell.operators.cellular.model import SOCeNN
from streamcell.operators.cellular.video import VideoEdges

Detector = Callable[[np.ndarray, float], Mask]
TARGETS = {"fast": 0.06, "accurate": 0.11}
THRESHOLDS = [round(0.02 * 1.15**step, 3) for step in range(28)]
SIGMAS = (1.5, 2.0, 2.5, 3.0, 3.5, 4.0)
CANNY_SIGMA, CANNY_THRESHOLD = 3.0, 0.123  # its best on BSDS500
MOTION = 15
"""A pixel is still if no luma within four pixels of it changes by more than this."""


def canny(sigma: float) -> Detector:
    def detect(picture: np.ndarray, threshold: float) -> Mask:
        grey = picture if picture.ndim == 2 else cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)
        high = 400 * threshold
        return cv2.Canny(cv2.GaussianBlur(grey, (0, 0), sigma), 0.4 * high, high, L2gradient=True) > 0

    return detect


def quick_score(detect: Detector, threshold: float, photographs: list[Photograph]) -> float:
    return f_score(quick_counts(detect(photo.rgb, threshold), photo.drawings) for photo in photographs)


def best_threshold(detect: Detector, photographs: list[Photograph]) -> tuple[float, float]:
    index, score = climb(lambda step: quick_score(detect, THRESHOLDS[step], photographs), 13, len(THRESHOLDS))
    return THRESHOLDS[index], score


def exact_scores(detect: Detector, threshold: float, photographs: list[Photograph]) -> list[float]:
    """On all images, on the half that guided the design, and on the half that was kept unseen."""
    counts = [exact_counts(detect(photo.rgb, threshold), photo.drawings) for photo in photographs]
    return [f_score(counts), f_score(counts[::2]), f_score(counts[1::2])]


def quality(photographs: list[Photograph]) -> None:
    trials = {sigma: best_threshold(canny(sigma), photographs) for sigma in SIGMAS}
    sigma = max(trials, key=lambda sigma: trials[sigma][1])
    peer = exact_scores(canny(sigma), trials[sigma][0], photographs)
    rows = [[f"Canny, sigma {sigma:g}, high threshold {400 * trials[sigma][0]:.0f}", *peer, "", ""]]
    for name, target in TARGETS.items():
        network = SOCeNN.load(name, threads=1)
        scores = exact_scores(network.edges, best_threshold(network.edges, photographs)[0], photographs)
        rows.append([name, *scores, f"{scores[0] - peer[0]:+.3f}", f"{target:+.2f}"])
    header = ["Detector", "All 100", "Seen half", "Unseen half", "Over Canny", "Target"]
    print_table("Boundary F-score (ODS) on BSDS500 val, by pyEdgeEval", header, rows)


def ablations(photographs: list[Photograph]) -> None:
    rows = []
    for name in TARGETS:
        whole = SOCeNN.load(name, threads=1)
        cut = whole.network.without_second_order_feedback(), whole.network.without_feedback()
        scores = [
            best_threshold(net.edges, photographs)[1] for net in (whole, *(SOCeNN(x, threads=1) for x in cut))
        ]
        rows.append([name, scores[0], quick_score(whole.edges, whole.threshold, photographs), *scores[1:]])
    header = [
        "Network",
        "Best threshold",
        "Default threshold (within 0.02)",
        "Without A2",
        "Without feedback",
    ]
    print_table("Boundary F-score by the quick matcher", header, rows)


def flicker_of(edges: list[Mask], regions: list[Mask]) -> float:
    """Of the edge pixels in a region of two successive frames, the percentage that only one of them has."""
    pairs = [
        (a[region], b[region]) for (a, b), region in zip(itertools.pairwise(edges), regions, strict=True)
    ]
    return 100 * sum(np.sum(a ^ b) for a, b in pairs) / sum(a.sum() + b.sum() for a, b in pairs)


def canny_at_density(lumas: list[np.ndarray], density: float) -> list[Mask]:
    detect, low, high = canny(2.0), 0.0, 1.0
    for _ in range(10):
        middle = (low + high) / 2
        is_denser = np.mean([detect(luma, middle).mean() for luma in lumas[::5]]) > density
        low, high = (middle, high) if is_denser else (low, middle)
    return [detect(luma, middle) for luma in lumas]


def flicker(data: Path) -> None:
    rows = []
    for file in ("fixed_vtest_first300.avi", "fixed_car-detection.mp4"):
        with av.open(data / "video" / file) as video:
            frames = list(itertools.islice(video.decode(video=0), 150))
        lumas = [frame.to_ndarray()[: frame.height] for frame in frames]
        changes = [cv2.dilate(cv2.absdiff(*pair), np.ones((9, 9))) for pair in itertools.pairwise(lumas)]
        regions = [change <= 255 for change in changes], [change <= MOTION for change in changes]
        for name, is_video in itertools.product(TARGETS, (True, False)):
            network = SOCeNN.load(name, threads=1)
            ours = list(map((VideoEdges(network) if is_video else network).edges, frames))
            density = float(np.mean([edges.mean() for edges in ours]))
            both = ours, canny_at_density(lumas, density)
            title = name if is_video else f"{name}, frame by frame"
            rows.append(
                [file, title, 100 * density, *(flicker_of(x, region) for region in regions for x in both)]
            )
    header = ["Video", "Network", "Density", "Whole frame", "Canny", "Still parts", "Canny"]
    print_table(
        "Edge pixels that come or go between frames, % (target: fewer than Canny at sigma 2)", header, rows
    )


def run(data: Path) -> None:
    cv2.setNumThreads(1)
    photographs = read_photographs(data)
    flicker(data)
    ablations(photographs)
    quality(photographs)
