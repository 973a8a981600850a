"""Draws docs/images/edges.jpg: `python -m benchmarks.edges_picture`.

The photographs come with scikit-image: Eileen Collins by NASA (public domain), and a cup by Rachel Michetti (CC0).
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from skimage import data

from benchmarks.bench_edges import CANNY_SIGMA, CANNY_THRESHOLD, canny
from streamcell.operators.cellular.model import SHIPPED, SOCeNN

WIDTH, GAP, HEADING = 448, 8, 40


def main() -> None:
    photographs = [
        data.astronaut()[:400, :WIDTH],
        np.asarray(Image.fromarray(data.coffee()).resize((WIDTH, 298))),
    ]
    columns = {
        "Photograph": photographs,
        "Canny, best blur": [~canny(CANNY_SIGMA)(rgb, CANNY_THRESHOLD) for rgb in photographs],
        **{f"SOCeNN {name}": [~SOCeNN.load(name).edges(rgb) for rgb in photographs] for name in SHIPPED},
    }
    height = HEADING + sum(len(rgb) + GAP for rgb in photographs)
    sheet = Image.new("RGB", (len(columns) * (WIDTH + GAP) + GAP, height), "#e8ebef")
    for index, (title, pictures) in enumerate(columns.items()):
        left, top = GAP + index * (WIDTH + GAP), HEADING
        ImageDraw.Draw(sheet).text(
            (left + WIDTH / 2, top / 2), title, "black", ImageFont.load_default(24), "mm"
        )
        for picture in pictures:
            sheet.paste(Image.fromarray(picture), (left, top))
            top += len(picture) + GAP
    sheet.save(Path(__file__).parent.parent / "docs/images/edges.jpg", quality=90)


if __name__ == "__main__":
    main()
