"""From a table to pure boxes: hyperplane clustering, cutting and fusion (Nguyen and Ngo, 2008)."""

import numpy as np

from streamcell.operators.fuzzy.firing import Array
from streamcell.operators.fuzzy.published.layers import least_squares, misses_of
from streamcell.operators.learning.learner import Floats
from streamcell.stream.jit import kernel

CUTTINGS = ("cshl", "arc")

# CSHL's eps1, eps2 and Delta. The paper's values are lost; these give its second example.
_USELESS, _CLEAN, _REWARD = 0.05, 0.9, 0.35
_MOST_ROUNDS = 100


def cluster_planes(points: Floats, targets: Floats, count: int) -> tuple[Floats, Array]:
    """At most `count` planes, and the nearest to each row."""
    joint = np.column_stack([points, targets])
    joint -= joint.mean(axis=0)
    longest = np.linalg.eigh(joint.T @ joint)[1][:, -1]
    owners = np.argsort(np.argsort(joint @ longest, kind="stable")) * count // len(targets)
    before = np.inf
    for _ in range(_MOST_ROUNDS):
        planes = np.array(
            [least_squares(points[owners == k], targets[owners == k]) for k in np.unique(owners)]
        )
        distances = np.abs(misses_of(planes, points, targets)) / np.sqrt(
            1 + (planes[:, :-1] ** 2).sum(axis=1)
        )
        owners, mean = distances.argmin(axis=1), distances.min(axis=1).mean()
        if abs(before - mean) <= 0.01 * mean + 1e-12:
            break
        before = mean
    used, owners = np.unique(owners, return_inverse=True)
    return planes[used], owners


def penalties(purities: Floats) -> Floats:
    """CSHL's tau: a cut that separates nothing is barred, and a clean one is rewarded."""
    return np.where(purities <= _USELESS, 0, np.where(purities >= _CLEAN, purities + _REWARD, 1))


def choose_cut(first: Floats, second: Floats, cutting: str) -> tuple[int, float]:
    """The axis and the place at which to part the points of a box's two commonest labels."""
    centres = first.mean(axis=0), second.mean(axis=0)
    scores, places = np.abs(centres[0] - centres[1]), (centres[0] + centres[1]) / 2
    if cutting == "cshl":
        weighted = scores * penalties(
            np.abs((first <= places).mean(axis=0) - (second <= places).mean(axis=0))
        )
        scores = weighted if weighted.any() else scores
    axis = int(scores.argmax())
    return axis, float(places[axis])


def cut_boxes(points: Floats, owners: Array, cutting: str) -> tuple[Floats, Array]:
    """Boxes [box, low or high, input] that each hold the points of one label, and those labels."""
    boxes, labels, mixed = [], [], [(points, owners)]
    while mixed:
        points, owners = mixed.pop()
        counts = np.bincount(owners)
        low, high = points.min(axis=0), points.max(axis=0)
        # Points that coincide cannot be parted, and take their commonest label.
        if counts.max() == len(owners) or (low == high).all():
            boxes.append((low, high))
            labels.append(counts.argmax())
            continue
        first, second = np.argsort(-counts, kind="stable")[:2]
        axis, place = choose_cut(points[owners == first], points[owners == second], cutting)
        if not low[axis] <= place < high[axis]:  # the two centres coincide
            axis = int((high - low).argmax())
            place = low[axis]
        is_left = points[:, axis] <= place
        mixed += [(points[side], owners[side]) for side in (is_left, ~is_left)]
    return np.array(boxes), np.array(labels, np.intp)


def fuse(boxes: Floats, labels: Array) -> tuple[Floats, Array]:
    """Join boxes of one label wherever the box around them overlaps no other."""
    boxes, is_kept = boxes.copy(), np.ones(len(boxes), bool)
    _fuse(boxes, labels, is_kept, np.empty_like(boxes[0]))
    return boxes[is_kept], labels[is_kept]


@kernel()
def _fuse(boxes: Floats, labels: Array, is_kept: Array, joined: Floats) -> None:
    count, _, inputs = boxes.shape
    obstacle, has_changed = 0, True
    while has_changed:
        has_changed = False
        for first in range(count):
            for second in range(first + 1, count if is_kept[first] else 0):
                if not is_kept[second] or labels[first] != labels[second]:
                    continue
                for j in range(inputs):
                    joined[0, j] = min(boxes[first, 0, j], boxes[second, 0, j])
                    joined[1, j] = max(boxes[first, 1, j], boxes[second, 1, j])
                # Boxes come in the order of the cuts, so what blocked the last pair often blocks this one.
                for _ in range(count):
                    if is_kept[obstacle] and obstacle != first and obstacle != second:
                        j = 0
                        while (
                            j < inputs
                            and boxes[obstacle, 0, j] <= joined[1, j]
                            and boxes[obstacle, 1, j] >= joined[0, j]
                        ):
                            j += 1
                        if j == inputs:
                            break
                    obstacle = obstacle + 1 if obstacle + 1 < count else 0
                else:
                    for j in range(inputs):
                        boxes[first, 0, j], boxes[first, 1, j] = joined[0, j], joined[1, j]
                    is_kept[second], has_changed = False, True
