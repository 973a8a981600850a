"""Tells when a camera has frozen, is covered, has lost its focus or has been knocked, from its own history.

A few times a second, a frame's thumbnail is compared zone by zone with the running mean of earlier ones, by the
normalised correlation of their gradients, which no change of light lowers. Only normal frames are learned.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.frames import Floats
from streamcell.operators.cellular.survey import MOST_HALVINGS, Survey
from streamcell.operators.simd import first, of_width, total
from streamcell.stream.jit import inlined, quick

CameraState = Literal["good", "frozen", "blocked", "blurred", "moved"]
CAMERA_STATES: tuple[CameraState, ...] = ("good", "frozen", "blocked", "blurred", "moved")

RELEARN = 300.0
"""Seconds after which a moved camera's view is the normal one."""
IMPAIRED = 12
"""A view that is blurred or partly covered takes this many times as long. A blank or frozen one never does."""
_LOOK_EVERY = 0.19  # seconds
_TO_RAISE, _TO_FREEZE, _TO_CLEAR = 1.5, 2.0, 0.5  # seconds of evidence
_LEAST_LOOKS, _LEAST_AGE = 4, 2.5  # before a view is judged at all; and seconds before it counts as fixed
_VIEW_MEMORY, _FOCUS_MEMORY, _HABIT_MEMORY = 30.0, 3600.0, 86_400.0  # seconds
_ZONES = 5  # each way
_LEAST_STANDING = 3  # zones that show fixed things in new places
_FIXED = 0.7  # the usual correlation of a zone that shows fixed things
_MOST_RESTLESS, _MOST_REPEATS = 0.1, 0.3  # shares of the history, beyond which those faults cannot be told
_LANES = 16
_load, _spread = of_width(_LANES)

_ZONE = np.dtype(
    [(name, np.float64) for name in ("detail", "likeness", "recency", "shift", "xx", "yy", "xy")]
)
"""The gradients' RMS; their correlation with the mean's and with the last look's; the RMS change of grey from
the mean; and their structure tensor."""


@dataclass
class CameraWatch:
    state: CameraState = "good"
    verdict: CameraState = "good"
    """That of the last look alone."""
    waited: float = math.inf
    """Seconds since the last look."""
    evidence: float = 0.0
    """Seconds for which looks have disagreed with `state`."""
    lasted: float = 0.0
    """Seconds since the last normal look."""
    looks: int = 0
    view_looks: int = 0
    """Those since the view was last learned anew."""
    view_age: float = 0.0
    size: int = 0
    last: Floats | None = None
    mean: Floats | None = None
    detail: NDArray[np.float64] = field(default_factory=lambda: np.zeros(_ZONES**2))
    likeness: NDArray[np.float64] = field(default_factory=lambda: np.zeros(_ZONES**2))
    median: float = 0.0
    range: float = 0.0
    plain: float = 0.0
    """The share of the picture that is near its median."""
    focus: float = 0.0
    """The mean logarithm of the softness, over `focus_looks`."""
    focus_variance: float = 0.0
    focus_looks: int = 0
    repeats: float = 0.0
    restless: float = 0.0
    """The shares of looks that were the same as the one before, and that were nothing like it."""
    was_calm: bool = False
    """Whether `restless` was low at the last normal look."""
    stranger: Floats | None = None
    stood: float = 0.0
    """A moved camera's new view, and the seconds for which that has stood still."""

    def is_due(self, elapsed: float) -> bool:
        """Whether a frame, `elapsed` seconds after the one before, should be looked at."""
        self.waited += elapsed
        return self.waited >= _LOOK_EVERY

    def look(self, seen: Survey, relearn: float | None = RELEARN) -> None:
        """Without `relearn`, only a view whose fixed things have begun to move becomes normal, as a belt's does."""
        elapsed, self.waited = self.waited, 0.0
        last, self.last = self.last, seen.thumbnail
        if last is None:
            return
        if seen.size != self.size or last.shape != seen.thumbnail.shape:
            last = self._resize(last, seen, is_kept=relearn is None and self.state != "good")
        if self.mean is None:
            self.mean = seen.thumbnail.copy()
        zones, change, most_change = _compared(seen.thumbnail, self.mean, last)
        is_repeat = change <= 0.03 * seen.resolution and most_change <= seen.resolution
        verdict, patience = self._judge(seen, zones, is_repeat)
        if relearn is None and self.state != "good":
            verdict, patience = self._hold_on(seen, zones, verdict, elapsed)
        self._settle(verdict, elapsed)
        if verdict != "frozen":
            self.looks += 1
            rate = _rate(self.looks, elapsed, _HABIT_MEMORY)
            self.repeats += rate * (is_repeat - self.repeats)
            if verdict in ("good", "moved"):
                self.restless += rate * (
                    bool(np.count_nonzero(zones["recency"] > 0.5) < 0.1 * len(zones)) - self.restless
                )
        if verdict == "good" == self.state:
            self._learn(seen, zones, elapsed)
        elif self.state != "good":
            # One look of a slow camera cannot show whether its new view stands still.
            counted = elapsed if relearn else min(elapsed, _VIEW_MEMORY)
            self.lasted = self.lasted + counted if patience < math.inf else 0.0
            if self.lasted > patience * (relearn or RELEARN):
                self._forget_view()

    def _hold_on(
        self, seen: Survey, zones: NDArray[np.void], verdict: CameraState, elapsed: float
    ) -> tuple[CameraState, float]:
        """As `_judge`, where a new view that stands still never becomes normal. A passer-by does not end that."""
        assert self.mean is not None
        fixed = self.likeness > _FIXED
        found_again = np.count_nonzero(fixed & (zones["likeness"] > 0.5 * self.likeness))
        if self.state != "moved" or found_again > 0.25 * np.count_nonzero(fixed):
            self.stranger, self.stood = None, 0.0
            return verdict, math.inf
        if self.stranger is not None:
            zones = _compared(seen.thumbnail, self.mean, self.stranger)[0]
            standing = np.count_nonzero((zones["recency"] > _FIXED) & (zones["likeness"] < 0.5))
            self.stood = min(self.stood + (elapsed if standing >= _LEAST_STANDING else -elapsed), RELEARN)
        if self.stranger is None or self.stood <= 0:
            self.stranger, self.stood = seen.thumbnail, max(0.0, self.stood)
        if verdict == "good" and self.stood > _TO_RAISE:
            verdict = "moved"
        return verdict, 1 if verdict == "moved" and self.stood < _VIEW_MEMORY else math.inf

    def _judge(self, seen: Survey, zones: NDArray[np.void], is_repeat: bool) -> tuple[CameraState, float]:
        """What this look shows, and how many times `relearn` it must last to become normal."""
        if self.view_looks < _LEAST_LOOKS:
            return "good", 1
        fixed, detail = self.likeness > _FIXED, zones["detail"]
        count, is_unlike = np.count_nonzero(fixed), zones["likeness"] < 0.5 * self.likeness
        # Less light leaves less detail, but that is no cover while it stands clear of the noise.
        dimming = min(1.0, max(0.1, seen.median / self.median)) if self.median > 0 else 1.0
        # Compression takes the finest noise away, and leaves that at the thumbnail's scale, or steps of one level.
        coarse = seen.noise(min(seen.step.bit_length() - 2, MOST_HALVINGS))
        grain = 1.3 * max(seen.noise() * math.sqrt(2 / seen.step), coarse, seen.resolution)
        is_unknown = np.count_nonzero(is_unlike & fixed) >= 0.75 * count
        usual = sum(self.detail.tolist())
        if is_unknown and sum(detail.tolist()) < min(
            max(0.2 * dimming * usual, len(detail) * grain), 0.6 * usual
        ):
            # A belt that runs empty leaves most of the picture as it was.
            is_ground = self.plain > 0.5 and abs(seen.median - self.median) < 0.2 * self.range
            if count >= len(fixed) // 3 or not is_ground:
                return "blocked", math.inf
        is_lost = fixed & is_unlike & (detail < np.maximum(0.3 * dimming * self.detail, grain))
        is_lost &= zones["shift"] > self.detail
        is_calm = self.was_calm and self.restless < 3 * _MOST_RESTLESS
        is_judged = is_calm and self.view_age > _LEAST_AGE and count >= len(fixed) // 3
        if is_judged and np.count_nonzero(is_lost) >= 0.4 * count:
            return "blocked", IMPAIRED
        if is_repeat and self.repeats < _MOST_REPEATS:
            return "frozen", math.inf
        usual = math.exp(self.focus)
        sharp_enough = max(
            math.hypot(usual, 0.9), usual * math.exp(max(0.35, 3 * math.sqrt(self.focus_variance)))
        )
        if self.focus_looks >= _LEAST_LOOKS and seen.softness > sharp_enough:
            return "blurred", IMPAIRED
        if is_judged and is_unknown and _runs_both_ways(zones[fixed]):
            return "moved", 1
        return "good", 1

    def _settle(self, verdict: CameraState, elapsed: float) -> None:
        """A passer-by is no fault, and one odd frame does not end one."""
        self.verdict = verdict
        if verdict == self.state:
            self.evidence = max(0.0, self.evidence - 2 * elapsed)
            return
        self.evidence += elapsed
        if self.evidence >= {"good": _TO_CLEAR, "frozen": _TO_FREEZE}.get(verdict, _TO_RAISE):
            self.state, self.evidence = verdict, 0.0

    def _learn(self, seen: Survey, zones: NDArray[np.void], elapsed: float) -> None:
        assert self.mean is not None
        self.view_looks, self.lasted, self.was_calm = self.view_looks + 1, 0.0, self.restless < _MOST_RESTLESS
        rate = _rate(self.view_looks, elapsed, _VIEW_MEMORY)
        self.mean += np.float32(min(rate, 0.5)) * (seen.thumbnail - self.mean)
        self.detail += rate * (zones["detail"] - self.detail)
        self.likeness += rate * (zones["likeness"] - self.likeness)
        self.median += rate * (seen.median - self.median)
        self.range += rate * (seen.high - seen.low - self.range)
        near = np.count_nonzero(np.abs(seen.thumbnail - seen.median) < 0.15 * (seen.high - seen.low))
        self.plain += rate * (near / seen.thumbnail.size - self.plain)
        self.view_age += elapsed
        if seen.softness > 0:
            self.focus_looks += 1
            rate, error = (
                _rate(self.focus_looks, elapsed, _FOCUS_MEMORY),
                math.log(seen.softness) - self.focus,
            )
            self.focus += rate * error
            self.focus_variance = (1 - rate) * (self.focus_variance + rate * error**2)

    def _forget_view(self) -> None:
        self.state, self.mean, self.evidence, self.lasted = "good", None, 0.0, 0.0
        self.stranger, self.stood = None, 0.0
        self.view_looks, self.view_age, self.focus_looks = 0, 0.0, 0

    def _resize(self, last: Floats, seen: Survey, is_kept: bool) -> Floats:
        """Fine detail is another at a new resolution, so the view is learned again unless it `is_kept`.

        Gives `last` at the new size.
        """
        rows, columns = (
            np.arange(new) * old // new for new, old in zip(seen.thumbnail.shape, last.shape, strict=True)
        )
        if is_kept and self.mean is not None:
            self.mean, self.stranger = self.mean[np.ix_(rows, columns)], None
            self.focus += math.log(seen.size / self.size) / 2
        else:
            self.mean, self.stranger, self.view_age, self.focus_looks = None, None, 0.0, 0
            self.view_looks = min(self.view_looks, _LEAST_LOOKS)
            self.likeness[:] = 0
        self.size = seen.size
        return np.asarray(last[np.ix_(rows, columns)])


def _rate(count: int, elapsed: float, memory: float) -> float:
    """A plain mean at first, and then an exponential one over `memory` seconds, but at least ten looks."""
    return max(1 / count, min(0.1, elapsed / memory))


def _runs_both_ways(zones: NDArray[np.void]) -> bool:
    """A level or a web's edge moves by itself, and a view of nothing else cannot show that the camera did."""
    xx, yy, xy = (float(zones[name].sum()) for name in ("xx", "yy", "xy"))
    return xx * yy - xy * xy > 0.03 * (xx + yy) ** 2


def _compared(now: Floats, mean: Floats, last: Floats) -> tuple[NDArray[np.void], float, float]:
    """The zones, and the mean and the largest change since the `last` look."""
    zones = np.zeros(_ZONES**2, _ZONE)
    # The kernel reads whole lanes, past the end of the last row.
    planes = np.zeros((3, now.size + _LANES), np.float32)
    planes[0, :-_LANES], planes[1, :-_LANES], planes[2, :-_LANES] = now.ravel(), mean.ravel(), last.ravel()
    _compare(planes, len(now), now.shape[1], zones)
    change = np.abs(now - last)
    return zones, float(change.sum()) / now.size, float(change.max())


@quick
def _compare(planes: Floats, rows: int, columns: int, zones: NDArray[np.void]) -> None:
    for index in range(_ZONES**2):
        top, bottom = (rows - 1) * (index // _ZONES) // _ZONES, (rows - 1) * (index // _ZONES + 1) // _ZONES
        left, right = (
            (columns - 1) * (index % _ZONES) // _ZONES,
            (columns - 1) * (index % _ZONES + 1) // _ZONES,
        )
        with_mean = of_mean = with_last = of_last = shift = xx = yy = xy = _spread(np.float32(0))
        for row in range(top, bottom):
            for column in range(left, right, _LANES):
                at, count, plane = row * columns + column, right - column, planes.shape[1]
                now, x, y = _gradients(planes, at, columns, count)
                mean, mean_x, mean_y = _gradients(planes, at + plane, columns, count)
                _, last_x, last_y = _gradients(planes, at + 2 * plane, columns, count)
                xx, yy, xy, shift = xx + x * x, yy + y * y, xy + x * y, shift + (now - mean) * (now - mean)
                with_mean, of_mean = (
                    with_mean + x * mean_x + y * mean_y,
                    of_mean + mean_x * mean_x + mean_y * mean_y,
                )
                with_last, of_last = (
                    with_last + x * last_x + y * last_y,
                    of_last + last_x * last_x + last_y * last_y,
                )
        zone, size, own = zones[index], max(1, (bottom - top) * (right - left)), np.float64(total(xx + yy))
        zone.detail, zone.shift = math.sqrt(own / size), math.sqrt(total(shift) / size)
        zone.likeness = total(with_mean) / (math.sqrt(own * total(of_mean)) + 1e-30)
        zone.recency = total(with_last) / (math.sqrt(own * total(of_last)) + 1e-30)
        zone.xx, zone.yy, zone.xy = total(xx), total(yy), total(xy)


@inlined
def _gradients(planes: Floats, at: int, columns: int, count: int) -> tuple[Any, Any, Any]:
    """So many values, and their steps to the right and down."""
    own = _load(planes, at)
    return (
        first(own, count),
        first(_load(planes, at + 1) - own, count),
        first(_load(planes, at + columns) - own, count),
    )
