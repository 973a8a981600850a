"""Charts as SVG that needs no script. Colours come from the page's style sheet, by class."""

import math
from collections.abc import Iterator, Sequence
from html import escape

import numpy as np

from streamcell.operators.learning.learner import Floats

Ticks = Sequence[tuple[float, str]]
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 14, 10, 26


def round_ticks(low: float, high: float, most: int = 6, least_step: float = 0.0) -> list[tuple[float, str]]:
    rough = max((high - low) / most, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    values = [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
    digits = max(0, -math.floor(math.log10(step)))
    is_plain = digits <= 5 and max(abs(low), abs(high)) < 1e7
    return [(value, f"{value + 0.0:,.{digits}f}" if is_plain else f"{value:.4g}") for value in values]


def extent(*columns: Floats) -> tuple[float, float]:
    """A range with a margin that holds all the values but wild ones."""
    values = np.concatenate(columns)
    values = values[np.isfinite(values)]
    if not len(values):
        return 0.0, 1.0
    low, high = np.quantile(values, (0.02, 0.98))
    low, high = max(values.min(), 2 * low - high), min(values.max(), 2 * high - low)
    margin = max(0.05 * (high - low), 1e-9 * abs(high)) if high > low else 0.05 * abs(high) or 1.0
    return float(low - margin), float(high + margin)


class Chart:
    """Values beyond the y range are drawn at its edge."""

    def __init__(
        self,
        x: tuple[float, float],
        y: tuple[float, float],
        x_ticks: Ticks,
        size: tuple[int, int] = (1000, 250),
    ) -> None:
        self._x, self._y = (x[0], x[1] if x[1] > x[0] else x[0] + 1), y
        self._width, self._height = size
        self._marks: list[str] = []
        right, bottom = self._width - _RIGHT, self._height - _BOTTOM
        for value, text in round_ticks(*y):
            at = self._down(np.array([value]))[0]
            self._marks.append(f'<path class="grid" d="M{_LEFT} {at:.1f}H{right}"/>')
            self._marks.append(f'<text x="{_LEFT - 8}" y="{at + 4:.1f}" text-anchor="end">{text}</text>')
        for value, text in x_ticks:
            at = self._across(np.array([value]))[0]
            anchor = "end" if at > self._width - 4 * len(text) else "middle"
            self._marks.append(f'<path class="axis" d="M{at:.1f} {bottom}v5"/>')
            self._marks.append(
                f'<text x="{at:.1f}" y="{bottom + 19}" text-anchor="{anchor}">{escape(text)}</text>'
            )
        self._marks.append(f'<path class="axis" d="M{_LEFT} {bottom}H{right}"/>')

    def line(self, x: Floats, y: Floats, style: str) -> None:
        path = "".join(f"M{self._points(x[run], y[run])}h0" for run in _runs(y))
        self._marks.append(f'<path class="line {style}" d="{path}"/>')

    def band(self, x: Floats, low: Floats, high: Floats) -> None:
        path = "".join(
            f"M{self._points(x[run], low[run])} {self._points(x[run][::-1], high[run][::-1])}Z"
            for run in _runs(low)
        )
        self._marks.append(f'<path class="band" d="{path}"/>')

    def dots(self, x: Floats, y: Floats, style: str) -> None:
        path = "".join(f"M{point}h0" for point in self._points(x, y).split())
        size = 7 if len(x) < 150 else 4.5 if len(x) < 600 else 2.5
        self._marks.append(f'<path class="dots {style}" stroke-width="{size}" d="{path}"/>')

    def svg(self, title: str) -> str:
        box = f"0 0 {self._width} {self._height}"
        return f'<svg viewBox="{box}" role="img" aria-label="{escape(title)}">{"".join(self._marks)}</svg>'

    def _points(self, x: Floats, y: Floats) -> str:
        pairs = zip(self._across(x).tolist(), self._down(y).tolist(), strict=True)
        return " ".join(f"{across:.1f},{down:.1f}" for across, down in pairs)

    def _across(self, x: Floats) -> Floats:
        return np.interp(x, self._x, (_LEFT, self._width - _RIGHT))

    def _down(self, y: Floats) -> Floats:
        return np.interp(y, self._y, (self._height - _BOTTOM, _TOP))


def _runs(values: Floats) -> Iterator[slice]:
    """The stretches without a gap."""
    edges = np.flatnonzero(np.diff(np.isfinite(values), prepend=False, append=False)).tolist()
    return map(slice, edges[::2], edges[1::2])
