"""The edge detector that users call."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.cellular import bands, thinning
from streamcell.operators.cellular.exposure import Contrast, Exposure, checked, expose, transfer
from streamcell.operators.cellular.field import Field
from streamcell.operators.cellular.frames import Floats, Frame, Raster, as_raster
from streamcell.operators.cellular.network import CellularNetwork
from streamcell.operators.cellular.plan import Plan
from streamcell.operators.cellular.pyramid import Pyramid
from streamcell.pictures.bitmap import Bitmap
from streamcell.stream import stored
from streamcell.stream.cpus import available_cpus
from streamcell.stream.errors import InputError

SHIPPED = ("fast", "accurate")
_KIND = "SOCeNN model"
_VERSION = 2


class SOCeNN:
    """Finds edges with a second-order cellular neural network. Safe to call from several threads.

    >>> frame = np.zeros((64, 64), np.uint8)
    >>> frame[:, 32:] = 200
    >>> edges = SOCeNN.load("fast").edges(frame)
    >>> int(edges.sum())  # one pixel in each row
    64

    A frame is an array (height x width for grey, height x width x 3 for RGB) or an `av.VideoFrame`.
    `contrast` is "auto", which follows the picture's own range as far as its noise allows; "off", which takes the
    format's whole range; or the grey values [black, white].
    `threads` limits the threads that share one frame; by default it follows the process's CPU quota.
    """

    def __init__(
        self,
        network: Pyramid | CellularNetwork,
        threshold: float = 0.5,
        threads: int | None = None,
        training: dict[str, Any] | None = None,
    ) -> None:
        if threads is not None and not (isinstance(threads, int | np.integer) and threads >= 1):
            raise InputError(f"threads must be a whole number of at least 1, not {threads!r}")
        self.network = network
        self.threshold = _checked(threshold)
        self.threads = available_cpus() if threads is None else int(threads)
        self.training = dict(training or {})
        """How the weights were made: the method, its settings and the error that it reached."""
        if isinstance(network, Pyramid):
            self._plan = functools.cache(functools.partial(Plan, network))

    @classmethod
    def load(cls, name: str | os.PathLike[str] = "fast", threads: int | None = None) -> "SOCeNN":
        """The network "fast" or "accurate", or a file that `save` or `streamcell train edges` wrote."""
        path = Path(__file__).parent / "weights" / f"{name}.socenn" if name in SHIPPED else Path(name)
        try:
            state = stored.load(path, _KIND, _VERSION)
        except OSError as error:
            raise InputError(
                f'cannot read the network {path} ({error.strerror}); give "fast", "accurate" or a trained file'
            ) from None
        try:
            network = (
                Pyramid.restore(state["pyramid"]) if "pyramid" in state else CellularNetwork(**state["cells"])
            )
            threshold, training = _checked(state["threshold"]), dict(state["training"])
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise InputError(f"{path} is not a usable {_KIND} ({error}); train it again") from None
        return cls(network, threshold, threads, training)

    @classmethod
    def train(
        cls,
        method: str = "gradient",
        *,
        network: str | None = None,
        start: "SOCeNN | str | os.PathLike[str] | None" = None,
        data: str | os.PathLike[str] | None = None,
        steps: int | None = None,
        seed: int = 0,
        progress: Callable[[str, int, int], None] | None = None,
    ) -> "SOCeNN":
        """Learn from generated scenes, or from the `images` and `masks` in the folder `data`.

        `method` is "gradient", which trains a pyramid of the size `network` ("fast" or "accurate") or goes on from
        the network `start`, or a rule of the thesis: "rpla", "sorpla", "ga", "gaso", "garpla" or "gasorpla".
        `progress` hears what is being done, how far it is and how far it goes.
        """
        from streamcell.operators.cellular.training.methods import train

        first = None
        if start is not None:
            first = (
                ("a network", start.network)
                if isinstance(start, SOCeNN)
                else (Path(start).name, cls.load(start).network)
            )
        trained, threshold, training = train(
            method, network, first, data, steps, seed, progress or (lambda *_: None)
        )
        return cls(trained, threshold, training=training)

    def save(self, path: str | os.PathLike[str]) -> None:
        form = "pyramid" if isinstance(self.network, Pyramid) else "cells"
        state = {form: self.network.state(), "threshold": self.threshold, "training": self.training}
        stored.save(path, _KIND, _VERSION, state)

    def strength(self, frame: Frame, *, contrast: Contrast = "auto") -> NDArray[np.uint8]:
        """Height x width: from 0 to 255, how sure the network is that an outline passes by each pixel."""
        raster = as_raster(frame)
        return self.strength_at(raster, expose(raster, checked(contrast)))

    def edges(
        self, frame: Frame, threshold: float | None = None, *, contrast: Contrast = "auto"
    ) -> NDArray[np.bool_]:
        """Height x width: lines, one pixel thin, along the ridges of `strength` that exceed `threshold` * 255."""
        raster = as_raster(frame)
        return self.edges_at(raster, expose(raster, checked(contrast)), threshold).pixels()

    def strength_at(self, raster: Raster, exposure: Exposure) -> NDArray[np.uint8]:
        if isinstance(self.network, CellularNetwork):
            return thinning.strength(self.network, thinning.cell_inputs(raster, exposure))
        return bands.strength(
            self._plan(exposure.halvings, True), raster, self._transfer(raster, exposure), self.threads
        )

    def edges_at(
        self,
        raster: Raster,
        exposure: Exposure,
        threshold: float | None = None,
        steady: Callable[[Field, float], None] | None = None,
    ) -> Bitmap:
        """`steady` is given a pyramid's log-odds and the threshold before lines are drawn, to change and keep."""
        # Below one step of `strength` lies only rounding, such as the dither of a converted frame.
        threshold = max(self.threshold if threshold is None else _checked(threshold), 1 / 255)
        if isinstance(self.network, CellularNetwork):
            return Bitmap.of(thinning.edges(self.network, thinning.cell_inputs(raster, exposure), threshold))
        plan = self._plan(exposure.halvings, False)
        field = bands.log_odds(
            plan, raster, self._transfer(raster, exposure), self.threads, steady is not None
        )
        if steady:
            steady(field, threshold)
        return bands.lines(field, plan.level, raster.height, raster.width, threshold)

    def _transfer(self, raster: Raster, exposure: Exposure) -> Floats:
        """A network that was trained without a gain gets one only where the picture is faint."""
        is_trained_without = isinstance(self.network, Pyramid) and not self.network.is_toned
        is_ample = raster.step and exposure.white - exposure.black > raster.white / 2
        if is_trained_without and is_ample and exposure.overshoot:
            exposure = Exposure(0.0, raster.white)
        return transfer(raster, exposure)

    def warm_up(self) -> None:
        """Compile, or load from the cache, every kernel that `edges` and `strength` use."""
        self.edges(np.zeros((4, 4), np.uint8))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.network, self.threshold, self.threads, self.training)


def _checked(threshold: float) -> float:
    if not (isinstance(threshold, float | np.floating) and 0 < threshold < 1):
        raise InputError(f"threshold must be a number above 0 and below 1, not {threshold!r}")
    return float(threshold)
