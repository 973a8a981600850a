"""Edges in the frames of one camera: steadier than each frame's own, and with a watch on the camera."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular.exposure import Contrast, Exposure, checked
from streamcell.operators.cellular.field import Field
from streamcell.operators.cellular.frames import Frame, Raster, as_raster
from streamcell.operators.cellular.model import SOCeNN
from streamcell.operators.cellular.steadiness import SteadyExposure, SteadyField
from streamcell.operators.cellular.survey import Survey, survey
from streamcell.operators.cellular.watch import RELEARN, CameraState, CameraWatch
from streamcell.pictures.bitmap import Bitmap
from streamcell.pictures.sequence import FrameClock, ReferenceSize, time_of
from streamcell.stream.errors import InputError

InTurn = Callable[[], AbstractContextManager[Any]]


@dataclass
class History:
    """All that is remembered of one camera."""

    clock: FrameClock = field(default_factory=FrameClock)
    size: ReferenceSize = field(default_factory=ReferenceSize)
    watch: CameraWatch = field(default_factory=CameraWatch)
    exposure: SteadyExposure = field(default_factory=SteadyExposure)
    log_odds: SteadyField = field(default_factory=SteadyField)

    def edges(
        self,
        network: SOCeNN,
        raster: Raster,
        seconds: float | None,
        options: "Options",
        whole: "Frame | None" = None,
        zoom: float = 1.0,
        turn: InTurn = nullcontext,
        seen: Survey | None = None,
    ) -> tuple[Bitmap, Exposure, CameraState]:
        """`raster` may be a part of the `whole` frame, at `zoom` times the camera's usual resolution."""
        seen = seen or survey(raster)
        # With more pixels on the same scene, the network should see what it saw before.
        least_halvings = min(max(0, round(math.log2(zoom))), 3)
        with turn():
            elapsed = self.clock.advance(seconds)
            exposure, continues = self.exposure.follow(
                raster, seen, options.contrast, elapsed, least_halvings
            )
            if self.watch.is_due(elapsed):
                self.watch.look(seen if whole is None else survey(as_raster(whole)), options.relearn)
            state = self.watch.state

        def steady(log_odds: Field, threshold: float) -> None:
            with turn():
                self.log_odds.follow(log_odds, threshold, continues)

        return network.edges_at(raster, exposure, options.threshold, steady), exposure, state

    def dump(self, has_log_odds: bool) -> dict[str, Any]:
        parts = {name: vars(getattr(self, name)) for name in ("clock", "size", "watch", "exposure")}
        return parts | {"log_odds": self.log_odds.dump() if has_log_odds else None}

    @property
    def fault(self) -> CameraState:
        """What this step tells the log and the metric."""
        return self.watch.state

    @classmethod
    def load(cls, dumped: dict[str, Any]) -> "History":
        return cls(
            FrameClock(**dumped["clock"]),
            ReferenceSize(**dumped["size"]),
            CameraWatch(**dumped["watch"]),
            SteadyExposure(**dumped["exposure"]),
            SteadyField.load(dumped["log_odds"]),
        )

    @property
    def nbytes(self) -> int:
        arrays = self.watch.mean, self.watch.last, self.watch.stranger, self.exposure.last, self.log_odds.held
        return 2000 + sum(array.nbytes for array in arrays if array is not None)


@dataclass(frozen=True)
class Options:
    threshold: float | None
    contrast: Contrast
    relearn: float


class VideoEdges:
    """Finds edges in the frames of one camera, in their order, as the `edges` step does.

    >>> video = VideoEdges(SOCeNN.load("fast"))
    >>> frame = np.zeros((64, 64), np.uint8)
    >>> frame[:, 32:] = 200
    >>> int(video.edges(frame, seconds=0.0).sum()), video.camera_state
    (64, 'good')

    `threshold` and `contrast` are as in `SOCeNN.edges`. A moved camera's view is normal after `relearn` seconds.
    """

    def __init__(
        self,
        network: SOCeNN,
        threshold: float | None = None,
        *,
        contrast: Contrast = "auto",
        relearn: float = RELEARN,
    ) -> None:
        if not (isinstance(relearn, int | float) and relearn > 0):
            raise InputError(f"relearn must be a number of seconds above 0, not {relearn!r}")
        self.network = network
        self._options = Options(threshold, checked(contrast), relearn)
        self._history = History()

    @property
    def camera_state(self) -> CameraState:
        """After the last frame: "good", "frozen", "blocked", "blurred" or "moved"."""
        return self._history.watch.state

    def edges(self, frame: Frame, seconds: float | None = None) -> NDArray[np.bool_]:
        """Without `seconds`, a decoded frame has its own time, and arrays come 25 to a second."""
        return self._history.edges(self.network, as_raster(frame), time_of(frame, seconds), self._options)[
            0
        ].pixels()
