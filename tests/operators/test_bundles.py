from typing import NamedTuple

import numpy as np
import pytest

from streamcell.operators.bundles import direct

POINT = np.dtype([("x", float), ("weight", float)])


class Part(NamedTuple):
    table: np.ndarray
    points: np.ndarray


class Whole(NamedTuple):
    first: Part
    others: tuple[Part, ...]


@direct
def weigh(whole: Whole, place: int) -> float:
    part = whole.others[place]
    part.points[0].x = whole.first.table[1, 2]
    return part.table[-1, 0] * part.points[1].weight + len(whole.others)


def part(scale=1.0):
    return scale * np.arange(6.0).reshape(2, 3), np.array([(0, 1), (0, 10)], POINT)


def test_a_kernel_reads_and_writes_the_arrays_of_a_bundle():
    others = Part(*part(2.0)), part(3.0)
    assert [weigh((part(), others), place) for place in (0, 1)] == [62.0, 92.0]
    assert others[0].points["x"].tolist() == [5.0, 0.0]
    with pytest.raises(IndexError):
        weigh((part(), others), 2)


@pytest.mark.parametrize(
    "misfit",
    [
        (np.zeros(6), part()[1]),
        (np.zeros((2, 3), np.float32), part()[1]),
        (np.zeros((3, 2)).T, part()[1]),
        (None, part()[1]),
        part()[:1],
        list(part()),
    ],
)
def test_what_a_kernel_was_not_compiled_for_is_refused(misfit):
    weigh((part(), (part(),)), 0)
    for whole in ((misfit, (part(),)), (part(), (misfit,))):
        with pytest.raises(TypeError, match="another type"):
            weigh(whole, 0)
