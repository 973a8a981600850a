"""Generated scenes of a production line: plain parts, holes and scratches on a ground that may be a belt.

Every outline in them counts, however faint or soft, and no texture does. Some are empty.
"""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from streamcell.operators.cellular.training.textures import Field, log_uniform

SIZE = 128
_SALIENCE = 0.75
_PLACES = np.indices((SIZE, SIZE), np.float32)[::-1].transpose(1, 2, 0) @ np.array([1, 1j], np.complex64)


def photograph(rng: np.random.Generator, patterns: list[Field]) -> tuple[NDArray[np.float32], Field]:
    """RGB in grey levels, as it would be after a stretch of its contrast; and its outlines."""
    blur = log_uniform(rng, 0.4, 1.3) if rng.random() < 0.72 else rng.uniform(1.3, 3.5)
    motion = rng.uniform(3, 14) if rng.random() < 0.25 else 0.0
    noise = log_uniform(rng, 0.7, 20)
    roughness = log_uniform(rng, 3, 45) if rng.random() < 0.4 else 0.0
    softness = max(1.0, blur, motion / 3.5)
    faintest = min(200, max(16 * softness**0.7, 4 * noise * softness**0.5, 4.2 * roughness))
    canvas = _Canvas(rng, faintest)
    canvas.grey += roughness * _belt(rng, patterns)
    if rng.random() > (0.3 if roughness else 0.08):
        canvas.fill(is_sharp=softness < 1.3)
    if rng.random() < 0.45:
        canvas.dust()
    scene = ndimage.gaussian_filter(canvas.grey, blur)
    if motion:
        angle = rng.integers(2) * np.pi / 2 if rng.random() < 0.6 else rng.uniform(0, np.pi)
        scene = ndimage.convolve(scene, _streak(motion, angle), mode="nearest")
    light = 1 + rng.normal(0, 0.07) * _turned(rng, complex(SIZE / 2, SIZE / 2)).real / SIZE * 2
    return _camera(rng, scene * light, noise), _SALIENCE * canvas.outlines


class _Canvas:
    def __init__(self, rng: np.random.Generator, faintest: float) -> None:
        self.rng, self.faintest = rng, faintest
        self.sign = rng.choice([-1, 1])
        step = log_uniform(rng, faintest, 220) if rng.random() < 0.5 else rng.uniform(max(faintest, 130), 260)
        self.step = step * (rng.uniform(1, 2) if rng.random() < 0.1 else 1)
        self.ground = 128 - self.sign * self.step / 2 + rng.normal(0, 0.3) * max(20, 220 - self.step)
        self.grey = np.full((SIZE, SIZE), self.ground, np.float32)
        self.outlines = np.zeros((SIZE, SIZE), np.float32)

    def fill(self, is_sharp: bool) -> None:
        rng, kind = self.rng, self.rng.random()
        if kind < 0.12:
            self._paint(_turned(rng, _anywhere(rng)).real, self._tone())
        elif kind < 0.27:
            size = log_uniform(rng, 5 if is_sharp else 10, 24)
            for _ in range(rng.integers(3, 4 + int(160 / size))):
                self._paint(np.abs(_PLACES - _anywhere(rng)) - size * rng.lognormal(0, 0.15), self._tone(), 1)
        elif kind < 0.92 or not is_sharp:
            for _ in range(rng.integers(1, 5)):
                self._part(is_sharp)
        if is_sharp and (kind >= 0.92 or rng.random() < 0.12):
            for _ in range(rng.integers(1, 4)):
                self._scratch()
        if is_sharp and self.step > 60 and rng.random() < 0.6:
            for _ in range(rng.integers(1, 30)):
                self._punch()

    def dust(self) -> None:
        """Specks, which are fainter the larger they are."""
        rng = self.rng
        for _ in range(rng.integers(2, 25)):
            radius = log_uniform(rng, 0.7, 2.5)
            cover = np.clip(radius + 0.5 - np.abs(_PLACES - _anywhere(rng)), 0, 1)
            self.grey += cover * rng.uniform(-1, 1) * min(200, 250 / radius**2)

    def _tone(self) -> float:
        return float(self.ground + self.sign * max(self.faintest, self.step * self.rng.uniform(0.7, 1)))

    def _part(self, is_sharp: bool) -> None:
        rng, centre, size = self.rng, _anywhere(self.rng), log_uniform(self.rng, 12, 55)
        places, kind = _turned(rng, centre), rng.random()
        if kind < 0.6:
            distance = np.maximum(
                np.abs(places.real) - size, np.abs(places.imag) - size * rng.uniform(0.3, 1)
            )
        elif kind < 0.8:
            sides = int(rng.integers(3, 7))
            turns = np.exp(2j * np.pi * (np.arange(sides) + rng.normal(0, 0.05, sides)) / sides)
            distance = np.max([(places * turn).real for turn in turns], axis=0) - 0.7 * size
        else:
            distance = np.abs(places) - size
        for _ in range(rng.poisson(size / 20)):
            radius = log_uniform(rng, 4 if is_sharp else 6, 18)
            hole = radius - np.abs(_PLACES - centre - size * complex(*rng.uniform(-0.8, 0.8, 2)))
            if distance[hole > -5].max(initial=-1) < 0:
                distance = np.maximum(distance, hole)
        self._paint(distance, self._tone(), 5)

    def _punch(self) -> None:
        """A small hole in a part, or a small part on the ground."""
        centre = _anywhere(self.rng)
        there = self.grey[int(centre.imag), int(centre.real)]
        grey = self.ground if abs(there - self.ground) > 0.5 * self.step else self._tone()
        self._paint(np.abs(_PLACES - centre) - log_uniform(self.rng, 2.6, 4.5), grey, 5)

    def _paint(self, distance: NDArray[np.floating], grey: float, gap: float = 0) -> None:
        """A shape, by each pixel's signed distance from its outline, unless an outline lies within `gap`."""
        if self.outlines[distance < gap].any():
            return
        self.grey += np.clip(0.5 - distance, 0, 1) * (grey - self.grey)
        self.outlines = np.maximum(self.outlines, np.clip(1 - np.abs(distance), 0, 1), dtype=np.float32)

    def _scratch(self) -> None:
        """Too thin for two outlines, it has one along its middle."""
        rng = self.rng
        places, width = _turned(rng, _anywhere(rng)), rng.uniform(0.9, 3)
        bend = rng.normal(0, 0.002)
        across = np.abs(places.imag - bend * places.real**2) / np.hypot(1, 2 * bend * places.real)
        along = np.clip(log_uniform(rng, 25, 150) - np.abs(places.real), 0, 1)
        step = max(self.step * rng.uniform(0.3, 1), 2.5 * self.faintest / width) * rng.choice([-1, 1])
        self.grey += step * along * np.clip(width / 2 + 0.5 - across, 0, 1)
        self.outlines = np.maximum(self.outlines, 0.7 * along * np.clip(1 - across, 0, 1), dtype=np.float32)


def _anywhere(rng: np.random.Generator) -> complex:
    return complex(*rng.uniform(0, SIZE, 2))


def _turned(rng: np.random.Generator, centre: complex) -> NDArray[np.complex64]:
    """Each pixel's place from `centre`, in axes that are often nearly the picture's."""
    angle = (
        rng.uniform(0, np.pi) if rng.random() < 0.65 else rng.integers(2) * np.pi / 2 + rng.normal(0, 0.03)
    )
    return np.asarray((_PLACES - centre) * np.exp(1j * angle), np.complex64)


def _belt(rng: np.random.Generator, patterns: list[Field]) -> Field:
    if rng.random() < 0.25:
        return 0.5 * patterns[rng.integers(len(patterns))][:SIZE, :SIZE]
    grain = log_uniform(rng, 0.7, 3) * rng.lognormal(0, 0.2, 2)
    texture = ndimage.gaussian_filter(rng.standard_normal((SIZE, SIZE), np.float32), grain, mode="wrap")
    return np.asarray(texture / texture.std(), np.float32)


def _streak(length: float, angle: float) -> NDArray[np.float64]:
    down, across = np.mgrid[-8:9, -8:9]
    places = (across + 1j * down) * np.exp(-1j * angle)
    weights = np.clip(1 - np.abs(places.imag), 0, 1) * np.clip(length / 2 + 0.5 - np.abs(places.real), 0, 1)
    return np.asarray(weights / weights.sum())


def _camera(rng: np.random.Generator, scene: NDArray[np.floating], noise: float) -> NDArray[np.float32]:
    """Noise, and sometimes the compression of a picture that was much darker."""
    is_grey = rng.random() < 0.55
    grain = rng.standard_normal((SIZE, SIZE, 1 if is_grey else 3), np.float32)
    if rng.random() < 0.3:
        grain = ndimage.gaussian_filter(grain, (*[rng.uniform(0.5, 1.2)] * 2, 0))
        grain *= 0.8 / grain.std()
    tint = 1 + rng.normal(0, 0 if is_grey else 0.12, 3)
    rgb = scene[..., None] * tint + noise * (1 if is_grey else 1.3) * grain
    if rng.random() < 0.35:
        gain, file = log_uniform(rng, 2, 6), io.BytesIO()
        dark = np.rint(np.clip(128 + (rgb - 128) / gain, 0, 255)).astype(np.uint8)
        Image.fromarray(dark).save(file, "JPEG", quality=int(rng.integers(70, 96)))
        rgb = 128 + gain * (np.asarray(Image.open(file), np.float32) - 128)
    return np.asarray(rgb, np.float32)
