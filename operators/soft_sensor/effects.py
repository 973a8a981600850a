"""What a model has found of its inputs, in the user's own names, units and times."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from streamcell.operators.learning.learner import Effect
from streamcell.operators.soft_sensor.categories import Categories, Known

_MOST_NAMED = 5
_UNITS = (("d", 86_400_000, 2), ("h", 3_600_000, 2), ("min", 60_000, 2), ("s", 1000, 1), ("ms", 1, 0))


class InputEffect(NamedTuple):
    name: str
    effect: Effect
    row_ms: float
    """The usual time between rows, or NaN."""

    def duration(self, rows: float) -> str:
        """Such as "20 min", or "20 rows" where rows have no times."""
        if not math.isfinite(rows):
            return ""
        if not self.row_ms > 0:
            return f"{_short(rows)} row{'s' * (_short(rows) != '1')}"
        length = rows * self.row_ms
        unit, size = next((unit, size) for unit, size, least in _UNITS if length >= least * size)
        return f"{_short(length / size)} {unit}" if length else "0"

    def words(self) -> dict[str, str]:
        """Under the heads of a table."""
        effect, (earliest, latest) = self.effect, self.effect.dead_time_range
        spread = f" ({self.duration(earliest)} to {self.duration(latest)})" if latest - earliest >= 1 else ""
        error = f" ± {_amount(effect.gain_error, 2)}" if math.isfinite(effect.gain_error) else ""
        return {
            "Input": self.name,
            "Gain": "+" * (effect.gain > 0) + _amount(effect.gain, 3) + error,
            "Dead time": self.duration(effect.dead_time) + spread,
            "Time constant": self.duration(effect.time_constant),
            "Confidence": f"{effect.confidence:.0%}",
        }

    def figures(self) -> dict[str, Any]:
        """Plain values. Times are in rows, and in seconds too where rows have times."""
        figures = self.effect._asdict()
        for name in ("dead_time", "time_constant"):
            figures[f"{name}_seconds"] = figures[name] * self.row_ms / 1000
        return {name: None if value != value else value for name, value in figures.items()}


def _amount(number: float, digits: int) -> str:
    text = f"{number:.{digits}g}"
    return f"{float(text):,.0f}" if "e+" in text and abs(number) < 1e12 else text


def _short(number: float) -> str:
    return f"{number:,.0f}" if number >= 9.95 else f"{number:.1f}".removesuffix(".0")


def effects_of(
    found: Sequence[Effect], encoding: Categories, known: Known, row_ms: float
) -> list[InputEffect]:
    """One for each numeric input, and for each value that a category has had."""
    names = encoding.column_names(known)
    return [
        InputEffect(names[column], found[column], row_ms)
        for name, span in encoding.spans.items()
        for column in range(
            span.start, span.start + len(known.get(name, ())) if name in encoding.slots else span.stop
        )
    ]


def gain_warnings(effects: Sequence[InputEffect], stated: Mapping[str, Any], target: str) -> Iterator[str]:
    for name, effect, _ in effects:
        if effect.is_against_stated:
            yield (
                f"the data pull against the stated gain of {name} on {target}, {stated.get(name)!r}. It holds all the "
                f"same; if {name} is moved in answer to {target}, the history misleads, and else check the statement"
            )
    if names := [name for name, effect, _ in effects if effect.is_unexcited]:
        listed = ", ".join(names[:_MOST_NAMED]) + " and others" * (len(names) > _MOST_NAMED)
        yield f"the gain on {target} is not known for what has hardly moved on its own: {listed}"
