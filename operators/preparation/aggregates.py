"""Statistics of a tag's values within one period, updated one value at a time by Welford's method."""

import math
from typing import Any, Literal

from streamcell.stream.quality import GOOD

Statistic = Literal["mean", "min", "max", "sum", "count", "std"]
Summary = list[Any]
"""The count, sum, mean, sum of squared deviations, least and greatest; why the last unusable value was so; and the
worst quality among the others."""


def new_summary() -> Summary:
    return [0, 0.0, 0.0, 0.0, math.inf, -math.inf, None, GOOD]


def add(summary: Summary, number: float, quality: int) -> None:
    count, total, mean, squares, least, greatest, _, worst = summary
    new_mean = mean + (number - mean) / (count + 1)
    squares += (number - mean) * (number - new_mean)
    summary[:6] = count + 1, total + number, new_mean, squares, min(least, number), max(greatest, number)
    summary[7] = max(worst, quality)


def pass_over(summary: Summary, fault: str) -> None:
    summary[6] = fault


def quality_of(summary: Summary) -> int:
    return int(summary[7])


def statistic_of(summary: Summary, statistic: Statistic) -> tuple[float | None, str | None]:
    """Its value, or why it has none. A sum that lacks a value would be too small, and so is not given."""
    count, total, mean, squares, least, greatest, fault, _ = summary
    if statistic == "count":
        return count, None
    if not count or (fault and statistic == "sum"):
        return None, fault or "had no value in the period"
    if statistic == "std":
        if count < 2:
            return None, "had only one value in the period"
        value = math.sqrt(max(squares, 0.0) / (count - 1))
    else:
        value = {"mean": mean, "min": least, "max": greatest, "sum": total}[statistic]
    return (value, None) if math.isfinite(value) else (None, "is too large")
