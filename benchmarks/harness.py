"""What the benchmarks share: paired timing, tables of results and the data folder."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def best_times(*contenders: Callable[[], object], rounds: int = 5) -> list[float]:
    """Each contender's shortest wall time in seconds. They take turns, so that noise falls on all alike."""
    best = [math.inf] * len(contenders)
    for _ in range(rounds):
        for index, contender in enumerate(contenders):
            start = time.perf_counter()
            contender()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, as docs/benchmarks.md holds it."""
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n### {title}\n")
    for row in cells:
        padded = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)


def geometric_mean(ratios: Iterable[float], floor: float = 0.0) -> float:
    return float(np.exp(np.mean([math.log(max(ratio, floor)) for ratio in ratios])))


def read_table(data: Path, name: str) -> tuple[list[str], NDArray[np.float64], NDArray[np.float64]]:
    """The input names, inputs and target (the last column) of `data/tabular/<name>.csv`."""
    path = data / "tabular" / f"{name}.csv"
    with path.open(encoding="utf-8") as lines:
        names = next(lines).strip().split(",")
        values = np.genfromtxt(lines, delimiter=",")
    return names[:-1], np.ascontiguousarray(values[:, :-1]), np.ascontiguousarray(values[:, -1])


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
