"""Edges in the pictures that cameras give: spoilt photographs of BSDS500, faint steps, noise and plain parts."""

import sys
from pathlib import Path

import cv2
import numpy as np
from skimage.morphology import skeletonize

from benchmarks.bench_edges import CANNY_SIGMA, CANNY_THRESHOLD, canny
from benchmarks.boundaries import Photograph, f_score, quick_counts, read_photographs
from benchmarks.edge_scenes import belt, camera, closed, holes_found, plates, step
from benchmarks.harness import print_table
from streamcell.operators.cellular.model import SHIPPED, SOCeNN

PLATES = {
    "Plain": {"hole": 6},
    "Backlit": {"ground": 230, "face": 25, "hole": 6},
    "Faint, 125 on 90": {"ground": 90, "face": 125, "noise": 3, "texture": 3, "hole": 6},
    "Rough belt": {"noise": 4, "texture": 14, "hole": 6},
    "Motion blur of 9 px": {"motion": 9},
    "Faint, with that blur": {"ground": 90, "face": 125, "noise": 3, "motion": 9},
}


def at_size(edges, shape):
    """Lines from an enlarged picture, thin again at the size of its drawings."""
    if edges.shape == shape:
        return edges
    rows, columns = np.divmod(np.flatnonzero(edges), edges.shape[1])
    small = np.zeros(shape, bool)
    small[rows * shape[0] // edges.shape[0], columns * shape[1] // edges.shape[1]] = True
    return np.ascontiguousarray(skeletonize(small))


def photographs(photos: list[Photograph], detectors) -> None:
    rng, rows = np.random.default_rng(0), []
    spoilers = {
        "As they are": lambda rgb: rgb,
        "A sixth of the light, noise of 1": lambda rgb: camera(rgb / 6, rng, 0, 1),
        "Haze": lambda rgb: (0.3 * rgb + 150).round().astype(np.uint8),
        "Blur of 2 px": lambda rgb: cv2.GaussianBlur(rgb, (0, 0), 2),
        **{
            f"Enlarged {k} times": lambda rgb, k=k: cv2.resize(
                rgb, None, fx=k, fy=k, interpolation=cv2.INTER_CUBIC
            )
            for k in (2, 3, 4, 6, 8)
        },
    }
    for name, spoil in spoilers.items():
        counts = []
        for photo in photos:
            picture, shape = spoil(photo.rgb), photo.rgb.shape[:2]
            counts.append(
                [
                    quick_counts(at_size(detect(picture), shape), photo.drawings)
                    for detect in detectors.values()
                ]
            )
        by_detector = np.array(counts).transpose(1, 0, 2)
        rows.append([name, *map(f_score, by_detector)])
        if len(rows) == 1:
            rows.append(["The half that guided no choice", *map(f_score, by_detector[:, 1::2])])
    print_table(
        "Boundary F-score on BSDS500 val, at the default threshold", ["Photographs", *detectors], rows
    )


def generated(detectors, count: int) -> None:
    rng, rows = np.random.default_rng(0), []

    def is_found(detect, height, blur):
        picture, distance = step(rng, height, blur)
        return (detect(picture) & (np.abs(distance) <= max(2, blur)))[16:-16].any(axis=1).mean() > 0.9

    for blur in (1, 2, 3, 6):
        least = (
            next((h for h in range(5, 256, 5) if is_found(detect, h, blur)), "never")
            for detect in detectors.values()
        )
        rows.append([f"Least step at a blur of {blur} px", *least])
    empty = {
        "flat noise of 2 and 8, grey and dark": [
            camera(np.full((480, 640), grey), rng, 0, noise) for grey in (128, 10) for noise in (2, 8)
        ],
        "an empty belt": [camera(70 + belt(rng, (480, 640), texture), rng, 1, 4) for texture in (5, 14, 25)],
    }
    for name, pictures in empty.items():
        rows.append(
            [
                f"Most edges, %, in {name}",
                *(100 * max(detect(x).mean() for x in pictures) for detect in detectors.values()),
            ]
        )
    for name, scene in PLATES.items():
        scenes = [plates(rng, **scene) for _ in range(count)]
        maps = [[(detect(picture), points) for picture, points in scenes] for detect in detectors.values()]
        rows.append([f"{name}: closed of {6 * count}", *(sum(closed(*pair) for pair in own) for own in maps)])
        if "hole" in scene:
            rows.append(
                [f"{name}: holes of 6 px", *(sum(holes_found(*pair, 6) for pair in own) for own in maps)]
            )
    print_table("Generated pictures", ["", *detectors], rows)


def run(data: Path, count: int = 20) -> None:
    cv2.setNumThreads(1)
    networks = {name: SOCeNN.load(name, threads=1).edges for name in SHIPPED}
    generated(
        networks
        | {"Canny": lambda x: cv2.Canny(cv2.GaussianBlur(x, (0, 0), 2), 15, 35, L2gradient=True) > 0},
        count,
    )
    photographs(
        read_photographs(data), networks | {"Canny": lambda rgb: canny(CANNY_SIGMA)(rgb, CANNY_THRESHOLD)}
    )


if __name__ == "__main__":
    run(Path(sys.argv[1]))
