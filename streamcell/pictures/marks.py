"""Lines and words that a step leaves on a picture, for the overlay and the live page to draw."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.pictures.picture import Picture

Role = Literal["tool", "found", "left out", "fault"]
_COLOURS: dict[Role, str] = {"tool": "#38c6ff", "found": "#ffd21f", "left out": "#b0b0b0", "fault": "#ff5a4d"}


class Mark(NamedTuple):
    """A line through `points`, in the picture's pixels; or `text` above its one point."""

    role: Role
    points: Sequence[Sequence[float]] | NDArray[np.float64]
    text: str = ""


class Marked(Picture):
    """A picture with marks, which are made only if somebody looks. Sinks write the picture as it came."""

    def __init__(self, picture: Picture, size: tuple[int, int], marks: Callable[[], Iterable[Mark]]) -> None:
        self._picture, self._size, self._marks = picture, size, marks

    def pixels(self) -> Any:
        return self._picture.pixels()

    def encoded(self) -> bytes:
        return self._picture.encoded()

    def keep(self, pixels: Any) -> None:
        self._picture.keep(pixels)

    def with_marks(self, rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
        from PIL import Image, ImageDraw, ImageFont

        image = Image.fromarray(self._picture.with_marks(rgb))
        draw, scales = ImageDraw.Draw(image), np.divide(image.size, self._size)
        thickness, font = max(1, round(image.width / 700)), ImageFont.load_default(max(12, image.width // 55))
        taken: list[Sequence[float]] = []
        for mark in sorted(self._marks(), key=lambda mark: bool(mark.text)):
            points = (np.asarray(mark.points) + 0.5) * scales
            if not mark.text:
                draw.line(points.ravel().tolist(), _COLOURS[mark.role], thickness)
                continue
            _, _, width, height = draw.multiline_textbbox((0, 0), mark.text, font)
            x = max(2, min(points[0, 0], image.width - width - 2))
            y = max(2, min(points[0, 1] - height - 6, image.height - height - 4))
            for left, top, right, bottom in sorted(taken, key=lambda box: box[1]):
                if x < right and left < x + width and y < bottom and top < y + height:
                    y = bottom + 2
            taken.append(box := (x - 2, y - 1, x + width + 2, y + height + 3))
            draw.rectangle(box, "black")
            draw.multiline_text((x, y), mark.text, _COLOURS[mark.role], font)
        return np.asarray(image)

    def __repr__(self) -> str:
        return repr(self._picture)
