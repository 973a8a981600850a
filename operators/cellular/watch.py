"""Tells when a camera has frozen, is covered, has lost its focus or has been knocked, from its own history.

A few times a second, a frame's thumbnail is compared zone by zone with the running mean of earlier ones, by the
normalised correlation of their gradients, which no change of light lowers. Only normal frames are learned.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.frames import Floats
from streamcell.operators.cellular.survey import Survey
from streamcell.operators.jit import kernel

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
_FIXED = 0.7  # the usual correlation of a zone that shows fixed things
_MOST_RESTLESS, _MOST_REPEATS = 0.1, 0.3  # shares of the history, beyond which those faults cannot be told

_ZONE = np.dtype(
    [(name, np.float64) for name in ("detail", "likeness", "recency", "shift", "xx", "yy", "xy")]
)
"""The gradients' RMS; their correlation with the mean's and with the last look's; the RMS change of grey from
the mean; and their structure tensor."""


@dataclass
class CameraWatch:
    state: CameraState = "good"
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

    def is_due(self, elapsed: float) -> bool:
        """Whether a frame, `elapsed` seconds after the one before, should be looked at."""
        self.waited += elapsed
        return self.waited >= _LOOK_EVERY

    def look(self, seen: Survey, relearn: float = RELEARN) -> None:
        elapsed, self.waited = self.waited, 0.0
        last, self.last = self.last, seen.thumbnail
        if last is None:
            return
        if seen.size != self.size or last.shape != seen.thumbnail.shape:
            last = self._resize(last, seen)
        if self.mean is None:
            self.mean = seen.thumbnail.copy()
        zones = np.zeros(_ZONES**2, _ZONE)
        change, most_change = _compare(seen.thumbnail, self.mean, last, zones)
        is_repeat = change <= 0.03 * seen.resolution and most_change <= seen.resolution
        verdict, patience = self._judge(seen, zones, is_repeat)
        self._settle(verdict, elapsed)
        if verdict != "frozen":
            self.looks += 1
            rate = _rate(self.looks, elapsed, _HABIT_MEMORY)
            self.repeats += rate * (is_repeat - self.repeats)
            if verdict in ("good", "moved"):
                self.restless += rate * (bool(np.mean(zones["recency"] > 0.5) < 0.1) - self.restless)
        if verdict == "good" == self.state:
            self._learn(seen, zones, elapsed)
        elif self.state != "good":
            self.lasted = self.lasted + elapsed if patience < math.inf else 0.0
            if self.lasted > patience * relearn:
                self._forget_view()

    def _judge(self, seen: Survey, zones: NDArray[np.void], is_repeat: bool) -> tuple[CameraState, float]:
        """What this look shows, and how many times `relearn` it must last to become normal."""
        if self.view_looks < _LEAST_LOOKS:
            return "good", 1
        fixed, detail = self.likeness > _FIXED, zones["detail"]
        count, is_unlike = np.count_nonzero(fixed), zones["likeness"] < 0.5 * self.likeness
        # Less light leaves less detail, but that is no cover while it stands clear of the noise.
        dimming = min(1.0, max(0.1, seen.median / self.median)) if self.median > 0 else 1.0
        grain = 1.3 * seen.noise() * math.sqrt(2 / seen.step)
        is_unknown = np.count_nonzero(is_unlike & fixed) >= 0.75 * count
        usual = self.detail.mean()
        if detail.mean() < min(max(0.2 * dimming * usual, grain), 0.6 * usual) and is_unknown:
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
        self.view_looks, self.view_age, self.focus_looks = 0, 0.0, 0

    def _resize(self, last: Floats, seen: Survey) -> Floats:
        """Fine detail is another at a new resolution, and is learned again. Gives `last` at the new size."""
        self.size, self.mean, self.view_age, self.focus_looks = seen.size, None, 0.0, 0
        self.view_looks = min(self.view_looks, _LEAST_LOOKS)
        self.likeness[:] = 0
        rows, columns = (
            np.arange(new) * old // new for new, old in zip(seen.thumbnail.shape, last.shape, strict=True)
        )
        return np.ascontiguousarray(last[rows][:, columns])


def _rate(count: int, elapsed: float, memory: float) -> float:
    """A plain mean at first, and then an exponential one over `memory` seconds, but at least ten looks."""
    return max(1 / count, min(0.1, elapsed / memory))


def _runs_both_ways(zones: NDArray[np.void]) -> bool:
    """A level or a web's edge moves by itself, and a view of nothing else cannot show that the camera did."""
    xx, yy, xy = (float(zones[name].sum()) for name in ("xx", "yy", "xy"))
    return xx * yy - xy * xy > 0.03 * (xx + yy) ** 2


@kernel(fastmath=True)
def _compare(now: Floats, mean: Floats, last: Floats, zones: NDArray[np.void]) -> tuple[float, float]:
    """Fill `zones`, and give the mean and the largest change since the last look."""
    rows, columns = now.shape[0] - 1, now.shape[1] - 1
    for index, zone in enumerate(zones):
        top, bottom = rows * (index // _ZONES) // _ZONES, rows * (index // _ZONES + 1) // _ZONES
        left, right = columns * (index % _ZONES) // _ZONES, columns * (index % _ZONES + 1) // _ZONES
        with_mean = of_mean = with_last = of_last = shift = xx = yy = xy = np.float32(0)
        for row in range(top, bottom):
            for column in range(np.uint64(left), np.uint64(right)):
                after = column + np.uint64(1)
                x, y = now[row, after] - now[row, column], now[row + 1, column] - now[row, column]
                mean_x, mean_y = (
                    mean[row, after] - mean[row, column],
                    mean[row + 1, column] - mean[row, column],
                )
                last_x, last_y = (
                    last[row, after] - last[row, column],
                    last[row + 1, column] - last[row, column],
                )
                xx, yy, xy = xx + x * x, yy + y * y, xy + x * y
                with_mean, of_mean = (
                    with_mean + x * mean_x + y * mean_y,
                    of_mean + mean_x * mean_x + mean_y * mean_y,
                )
                with_last, of_last = (
                    with_last + x * last_x + y * last_y,
                    of_last + last_x * last_x + last_y * last_y,
                )
                shift += (now[row, column] - mean[row, column]) ** 2
        size, own = max(1, (bottom - top) * (right - left)), float(xx + yy)
        zone.detail, zone.shift = math.sqrt(own / size), math.sqrt(shift / size)
        zone.likeness = with_mean / (math.sqrt(own * of_mean) + 1e-30)
        zone.recency = with_last / (math.sqrt(own * of_last) + 1e-30)
        zone.xx, zone.yy, zone.xy = xx, yy, xy
    change = most = np.float32(0)
    for new, old in zip(now.ravel(), last.ravel()):  # noqa: B905
        change, most = change + abs(new - old), max(most, abs(new - old))
    return float(change) / now.size, float(most)
