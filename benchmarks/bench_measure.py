"""The measuring tools beside OpenCV, on generated scenes with exact truth.

OpenCV gets contours from Otsu's threshold or from Canny, after a blur. Each table shows the one setting that did best
over all its scenes.
"""

import itertools
import sys
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import print_table
from benchmarks.measure_scenes import LOOKS, Look, conveyor, discs, froth, photograph, scatter, strip
from streamcell import CircleTool, CounterTool, EdgeTool, ObjectsTool, WidthTool

PEERS = [("Otsu", sigma, 0) for sigma in (1, 2)] + list(
    itertools.product(["Canny"], (1.5, 2.5), (20, 35, 60))
)


def peer_mask(grey, peer, is_dark):
    method, sigma, high = peer
    smooth = cv2.GaussianBlur(grey, (0, 0), sigma)
    if method == "Otsu":
        return cv2.threshold(smooth, 0, 1, cv2.THRESH_OTSU | (cv2.THRESH_BINARY_INV if is_dark else 0))[1]
    return cv2.morphologyEx(
        cv2.Canny(smooth, 0.4 * high, high, L2gradient=True), cv2.MORPH_CLOSE, np.ones((3, 3))
    )


def peer_diameters(grey, peer, is_dark):
    """Of the contours that are clear of the border. One of a mask runs half a pixel inside its object."""
    found = []
    for contour in cv2.findContours(peer_mask(grey, peer, is_dark), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[
        0
    ]:
        x, y, width, height = cv2.boundingRect(contour)
        if min(x, y) > 0 and x + width < grey.shape[1] and y + height < grey.shape[0]:
            found.append(2 * np.sqrt(cv2.contourArea(contour) / np.pi) + 0.9 * (peer[0] == "Otsu"))
    return np.array([size for size in found if size > 8])


def peer_sides(grey, peer, is_dark):
    """Where the longest contours cross the 21 middle rows, on average."""
    mask = peer_mask(grey, peer, is_dark)
    count, labels, stats, _ = cv2.connectedComponentsWithStats(mask)
    tall = [label for label in range(1, count) if stats[label, cv2.CC_STAT_HEIGHT] > 0.6 * len(grey)]
    band = np.isin(labels, tall)[len(grey) // 2 - 10 : len(grey) // 2 + 11]
    if not band.any(axis=1).all():
        return np.nan, np.nan
    half = 0.5 * (peer[0] == "Otsu")
    return band.argmax(axis=1).mean() - half, band.shape[1] - 1 - band[:, ::-1].argmax(axis=1).mean() + half


def rms(errors, miss=10.0):
    """A miss counts as an error of `miss`."""
    return float(np.sqrt(np.mean(np.nan_to_num(np.array(errors, float), nan=miss) ** 2)))


def compare(title, cases, ours, peer, score=rms, names=("",)):
    """`cases` has a list of (picture, is dark, truth) for each row; `ours` and `peer` give values like the truth."""

    def scores(read):
        rows = [
            np.array([read(grey, dark) for grey, dark, _ in own], float) - [case[2] for case in own]
            for own in cases.values()
        ]
        return np.array([[score(column) for column in row.reshape(len(row), -1).T] for row in rows])

    trials = {
        setting: scores(lambda grey, dark, setting=setting: peer(grey, setting, dark)) for setting in PEERS
    }
    best = min(trials, key=lambda setting: trials[setting].mean())
    rows = [
        [name, *own, *other]
        for name, own, other in zip(cases, scores(lambda grey, _: ours(grey)), trials[best], strict=True)
    ]
    print_table(
        f"{title}; OpenCV's best is {best}",
        ["Scene", *(f"{who} {name}" for who in ("ours", "OpenCV") for name in names)],
        rows,
    )


def by_look(make, count, rng):
    cases = {}
    for name, look in LOOKS.items():
        scenes = (make() for _ in range(count))
        cases[name] = [
            (photograph(cover, look, rng), look.face < look.ground, truth) for cover, truth in scenes
        ]
    return cases


def calipers(rng, count):
    def make():
        cover, left, right = strip(rng)
        return cover, (left - 10, right - left)

    def peer(grey, setting, is_dark):
        left, right = peer_sides(grey, setting, is_dark)
        return left - 10, right - left

    edge, width = (tool(start=(10, 60), end=(310, 60)) for tool in (EdgeTool, WidthTool))
    ours = lambda grey: (edge.measure(grey).position, width.measure(grey).width)  # noqa: E731
    compare("RMS error, px (target 0.05)", by_look(make, count, rng), ours, peer, names=("position", "width"))


def diameters(rng, count):
    def make():
        size = 10 * 10 ** rng.random()
        return discs([(*rng.uniform(70, 90, 2), size)], (160, 160)), (size, size)

    def ours(grey):
        return CircleTool().measure(grey).diameter, ObjectsTool(min_diameter=8).measure(grey).d50

    def peer(grey, setting, is_dark):
        return [max(peer_diameters(grey, setting, is_dark), default=np.nan)] * 2

    compare(
        "RMS error of diameters from 10 to 100 px (target 0.3)",
        by_look(make, count, rng),
        ours,
        peer,
        names=("circle", "objects"),
    )


def counts(rng, count):
    for title, gap in (("apart", 5), ("touching, and overlapping by up to 3 px", -3)):

        def make(gap=gap):
            circles = scatter(rng, (240, 320), rng.uniform(24, 40), rng.uniform(0.05, 0.3), gap)
            return discs(circles, (240, 320)), len(circles)

        compare(
            f"Frames with a wrong count, %, of discs {title} (target 5)",
            by_look(make, count, rng),
            lambda grey: ObjectsTool(min_diameter=8).measure(grey).count,
            lambda *case: len(peer_diameters(*case)),
            score=lambda errors: 100 * float(np.mean(errors != 0)),
        )


def crossings(rng, frames):
    rows = []
    for name, look in LOOKS.items():
        tool, truths = CounterTool(start=(160, 0), end=(160, 159), min_diameter=8), []
        for circles, truth in conveyor(rng, frames):
            counted = tool.measure(photograph(discs(circles, (160, 320)), look, rng)).count
            truths.append(truth)
        rows.append([name, truths[-1] - truths[0], counted])
    print_table(
        "Crossings on a belt that changes speed and stops (target: within 1%)",
        ["Scene", "True", "Counted"],
        rows,
    )


def processes(rng, count):
    bubbles = {}
    scenes = (
        ("Bubbles apart, all whole", 5, False),
        ("Bubbles apart", 5, True),
        ("Bubbles that touch", -3, True),
    )
    for name, gap, is_cut in scenes:
        bubbles[name] = []
        for _ in range(count // 2):
            size, lamp = rng.uniform(15, 37), rng.uniform(0.5, 1.1)
            circles = scatter(rng, (480, 640), size, rng.uniform(0.1, 0.32), gap, 0.1, is_cut=is_cut)
            grey = photograph(discs(circles, (480, 640)), Look(200 * lamp, 100 * lamp, 2, 2, 0.8), rng)
            is_seen = np.all((circles[:, :2] > 0) & (circles[:, :2] < (640, 480)), axis=1)
            bubbles[name].append((grey, True, np.median(circles[is_seen, 2])))
    compare(
        "RMS error of the median bubble, px (target: half of OpenCV's)",
        bubbles,
        lambda grey: ObjectsTool().measure(grey).d50,
        lambda *case: np.median(sizes) if len(sizes := peer_diameters(*case)) else np.nan,
    )

    frames = (froth(rng, (240, 320), rng.uniform(18, 40)) for _ in range(count // 5))
    compare(
        "RMS error of the median bubble in froth with no ground in sight, px",
        {"`packed`": [(grey, False, np.median(sizes)) for grey, sizes in frames]},
        lambda grey: ObjectsTool(packed=True).measure(grey).d50,
        lambda *case: np.median(sizes) if len(sizes := peer_diameters(*case)) else np.nan,
    )

    def tank():
        level = rng.uniform(30, 290)
        return np.clip(0.5 + np.arange(320.0) - level, 0, 1) * np.ones((120, 1)), level

    tool = EdgeTool(start=(60, 0), end=(60, 319))
    compare(
        "RMS error of a fill level, px (target: OpenCV's)",
        by_look(tank, count // 2, rng),
        lambda grey: tool.measure(grey.T).position,
        lambda *case: peer_sides(*case)[0],
    )


def run(data: Path, count: int = 100) -> None:
    cv2.setNumThreads(1)
    for part in (calipers, diameters, counts, processes):
        part(np.random.default_rng(0), count)
    crossings(np.random.default_rng(0), 8 * count)


if __name__ == "__main__":
    run(Path(), int(sys.argv[1]))
