"""Charts that need no script. The marks are SVG that stretches, and the text is HTML that keeps its size."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

import numpy as np

from streamcell.operators.learning.learner import Floats

Ticks = Sequence[tuple[float, str]]
_SIZE = 1000
# Marks of points off the scale stand at least this far apart.
_MARK_SPACING = 12


def spelled_to(value: float, step: float, largest: float) -> str:
    """With enough digits to show differences of `step` among numbers up to `largest`."""
    decimals = max(0, -math.floor(math.log10(step)))
    if decimals <= 6 and largest < 1e10:
        return f"{round(value, decimals) + 0.0:,.{decimals}f}"
    digits = max(1, math.floor(math.log10(max(largest, step))) - math.floor(math.log10(step)) + 1)
    return f"{value + 0.0:.{min(digits, 17)}g}"


def round_ticks(low: float, high: float, most: int = 6, least_step: float = 0.0) -> list[tuple[float, str]]:
    rough = max((high - low) / most, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    values = [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return [(value, spelled_to(value, step, max(abs(low), abs(high)))) for value in values]


def extent(*columns: Floats) -> tuple[float, float]:
    """A range with a margin that holds all the values but wild ones."""
    tame = []
    for values in (column[np.isfinite(column)] for column in columns):
        if len(values):
            tail = 0.02 if len(values) > 100 else 0.1 * (len(values) > 10)
            low, high = np.quantile(values, (tail, 1 - tail), method="nearest")
            tame.append(values[(values >= 2 * low - high) & (values <= 2 * high - low)])
    if not tame:
        return 0.0, 1.0
    low, high = min(map(np.min, tame)), max(map(np.max, tame))
    margin = max(0.05 * (high - low), 1e-9 * abs(high)) if high > low else 0.05 * abs(high) or 1.0
    return float(low - margin), float(high + margin)


class Chart:
    """A value beyond the ranges is not drawn where it is not: an arrow marks it, and a caption gives the furthest."""

    def __init__(
        self, x: tuple[float, float], y: tuple[float, float], x_ticks: Ticks, style: str = ""
    ) -> None:
        self._x, self._y = (x[0], x[1] if x[1] > x[0] else x[0] + 1), y
        self._style, self._x_ticks, self._y_ticks = style, x_ticks, round_ticks(*y)
        self._marks = [
            f'<path class="grid" d="M0 {self._down(value):.1f}H{_SIZE}"/>' for value, _ in self._y_ticks
        ]
        self._arrows: dict[tuple[str, str, int, int], str] = {}
        self._beyond: list[float] = []

    def line(self, x: Floats, y: Floats, style: str) -> None:
        path = "".join(f"M{self._points(x[run], y[run])}h0" for run in _runs(y))
        self._marks.append(f'<path class="line {style}" d="{path}"/>')
        self._mark_beyond(x, y, style.split()[0])

    def band(self, x: Floats, low: Floats, high: Floats) -> None:
        path = "".join(
            f"M{self._points(x[run], low[run])} {self._points(x[run][::-1], high[run][::-1])}Z"
            for run in _runs(low)
        )
        self._marks.append(f'<path class="band" d="{path}"/>')

    def dots(self, x: Floats, y: Floats, style: str) -> None:
        inside = self._mark_beyond(x, y, style)
        path = "".join(f"M{point}h.01" for point in self._points(x[inside], y[inside]).split())
        size = 7 if len(x) < 150 else 4.5 if len(x) < 600 else 2.5
        self._marks.append(f'<path class="dots {style}" stroke-width="{size}" d="{path}"/>')

    def html(self, title: str) -> str:
        widest = max((text for _, text in self._y_ticks), key=len, default="")
        y_labels = "".join(
            f'<span style="top:{self._down(at) / 10:.1f}%">{text}</span>' for at, text in self._y_ticks
        )
        x_labels = "".join(
            f'<span style="left:{self._across(at) / 10:.1f}%">{escape(text)}</span>'
            for at, text in self._x_ticks
        )
        svg = (
            f'<svg viewBox="0 0 {_SIZE} {_SIZE}" preserveAspectRatio="none" role="img" aria-label="{escape(title)}">'
            f"{''.join(self._marks)}</svg>"
        )
        return (
            f'<figure class="chart {self._style}"><div class="y"><i>{widest}</i>{y_labels}</div>'
            f'<div class="plot">{svg}{"".join(self._arrows.values())}</div><div class="x">{x_labels}</div>'
            f"{self._caption()}</figure>"
        )

    def _caption(self) -> str:
        low, high = self._y
        ends = (
            [f"up to {self._spelled(max(self._beyond))}"] if self._beyond and max(self._beyond) > high else []
        )
        ends += (
            [f"down to {self._spelled(min(self._beyond))}"]
            if self._beyond and min(self._beyond) < low
            else []
        )
        return f"<figcaption>Arrows mark points off the scale, {' and '.join(ends)}.</figcaption>" * bool(
            ends
        )

    def _spelled(self, value: float) -> str:
        step = max(self._y[1] - self._y[0], abs(value - self._y[0])) / 30
        return spelled_to(value, step, abs(value))

    def _mark_beyond(self, x: Floats, y: Floats, style: str) -> Any:
        """Returns which points are on the scale."""
        sides = (("▲", y > self._y[1], y), ("▼", y < self._y[0], y))
        if self._x == self._y:
            sides += (("▶", x > self._x[1], x), ("◀", x < self._x[0], x))  # type: ignore[assignment]
        inside = np.isfinite(x + y)
        for arrow, is_beyond, values in sides:
            self._beyond += values[is_beyond & np.isfinite(values)].tolist()
            inside &= ~is_beyond
            across, down = (
                np.clip(at, 0, _SIZE) for at in (self._across(x[is_beyond]), self._down(y[is_beyond]))
            )
            for left, top in zip(across.tolist(), down.tolist(), strict=True):
                place = (arrow, style, round(left / _MARK_SPACING), round(top / _MARK_SPACING))
                self._arrows[place] = (
                    f'<b class="{style}" style="left:{left / 10:.1f}%;top:{top / 10:.1f}%">{arrow}</b>'
                )
        return inside

    def _points(self, x: Floats, y: Floats) -> str:
        # Far enough out to leave the picture steeply, and near enough to be drawn.
        pairs = zip(self._across(x).tolist(), self._down(y).clip(-5 * _SIZE, 6 * _SIZE).tolist(), strict=True)
        return " ".join(f"{across:.1f},{down:.0f}" for across, down in pairs)

    def _across(self, x: Any) -> Any:
        return _SIZE * (x - self._x[0]) / (self._x[1] - self._x[0])

    def _down(self, y: Any) -> Any:
        return _SIZE * (self._y[1] - y) / (self._y[1] - self._y[0])


def _runs(values: Floats) -> Iterator[slice]:
    """The stretches without a gap."""
    edges = np.flatnonzero(np.diff(np.isfinite(values), prepend=False, append=False)).tolist()
    return map(slice, edges[::2], edges[1::2])
