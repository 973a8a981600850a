"""Generated scenes whose outlines are known: textured objects that overlap, seen through a camera."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage

from streamcell.operators.cellular.training import parts, textures
from streamcell.operators.cellular.training.textures import Field, log_uniform

SIZE = 192
PHOTOGRAPH = 128
"""Scenes are painted at SIZE, and shrunk to this as a sensor would."""
_PARTS, _SOFT, _NOISY = 0.22, 0.1, 0.08  # shares of the scenes


class Example(NamedTuple):
    picture: NDArray[Any]
    outlines: Field
    """How much of an outline each pixel is, from 0 to 1."""
    is_stretched: bool = False
    """Whether its contrast needs no gain. Generated scenes stand for small parts of such a picture."""
    is_toned: bool = False
    """Whether its greys are those of the curve in `tone.py` already: equal steps are equally visible."""


def generate(count: int, seed: int) -> Iterator[Example]:
    rng = np.random.default_rng(seed)
    patterns = [textures.texture(rng) for _ in range(8 + count // 8)]
    swells = [textures.swell(rng, log_uniform(rng, 40, 300)) for _ in range(8 + count // 32)]
    for _ in range(count):
        if rng.random() < _PARTS:
            yield Example(*parts.photograph(rng, patterns), is_stretched=True)
        else:
            yield _Scene(rng, patterns, swells).photograph()


def _shrunk(plane: Field, method: Image.Resampling) -> Field:
    return np.asarray(Image.fromarray(plane).resize((PHOTOGRAPH, PHOTOGRAPH), method))


class _Scene:
    """Paints from back to front, in planes of luma and two chromas."""

    def __init__(self, rng: np.random.Generator, patterns: list[Field], swells: list[Field]) -> None:
        self.rng, self.patterns, self.swells = rng, patterns, swells
        self.saturation = 0.0 if rng.random() < 0.08 else log_uniform(rng, 0.4, 1.8)
        self.colours: list[NDArray[np.float64]] = []
        self.planes = self._surface(SIZE, SIZE)
        self.owner = np.zeros((SIZE, SIZE), np.uint8)
        self.salience = [0.0]
        for _ in range(rng.integers(0, 3)):
            self._add(radius=log_uniform(rng, 100, 400))
        self._clutter()
        if rng.random() < 0.25:
            defocus = log_uniform(rng, 0.8, 4)
            self.planes = ndimage.gaussian_filter(self.planes, (0, defocus, defocus), truncate=2.5)
            self.salience = [salience * min(1, 1.2 / defocus) for salience in self.salience]
        for _ in range(rng.integers(1, 7)):
            radius = log_uniform(rng, 12, 90)
            self._add(radius)
            whole = len(self.salience) - 1
            for _ in range(rng.poisson(radius / 40)):
                self._add(radius * rng.uniform(0.2, 0.9), part_of=whole)
        self._clutter()
        self._cast_shadow()

    def photograph(self) -> Example:
        rng = self.rng
        blur = rng.uniform(1.5, 3.6) if rng.random() < _SOFT else log_uniform(rng, 0.4, 1.2)
        planes = ndimage.gaussian_filter(self.planes, (0, blur, blur), truncate=2.5)
        planes = np.stack([_shrunk(plane, Image.Resampling.LANCZOS) for plane in planes])
        planes[0] = 0.4 + 1.2 * (planes[0] - 0.4)
        noise = log_uniform(rng, 0.015, 0.05) if rng.random() < _NOISY else log_uniform(rng, 0.002, 0.015)
        planes[0] += noise * rng.standard_normal(planes[0].shape, np.float32)
        planes[1:] += 0.5
        channels = [Image.fromarray(plane) for plane in np.clip(planes * 255, 0, 255).astype(np.uint8)]
        file = io.BytesIO()
        Image.merge("YCbCr", channels).save(file, "JPEG", quality=int(rng.integers(55, 96)))
        outlines = _shrunk(self._outlines(), Image.Resampling.BILINEAR) * (SIZE / PHOTOGRAPH)
        return Example(
            np.asarray(Image.open(file).convert("RGB")), outlines, is_stretched=True, is_toned=True
        )

    def _outlines(self) -> Field:
        """An outline counts for more where the nearer object is large and stands out from its ground."""
        owner = np.pad(self.owner, 1, mode="edge")
        above, below, left, right = owner[:-2, 1:-1], owner[2:, 1:-1], owner[1:-1, :-2], owner[1:-1, 2:]
        outlines = np.hypot(above != below, left != right, dtype=np.float32) / 2
        on = outlines > 0
        around = np.stack([above[on], below[on], left[on], right[on]]).astype(int)
        nearer = around.max(axis=0)
        pair = nearer * len(self.salience) + around.min(axis=0)
        slopes = np.gradient(ndimage.gaussian_filter(self.planes, (0, 2.5, 2.5), truncate=2.5), axis=(1, 2))
        step = 6 * np.sqrt(np.array([1, 2, 2]) @ sum(slope[:, on] ** 2 for slope in slopes))
        step = 0.3 * step + 0.7 * np.bincount(pair, step)[pair] / np.bincount(pair)[pair]
        outlines[on] *= np.array(self.salience)[nearer] * np.minimum(1, 1.3 * step / (step + 0.25))
        return np.asarray(outlines, np.float32)

    def _crop(self, bank: list[Field], height: int, width: int) -> Field:
        field = np.rot90(bank[self.rng.integers(len(bank))], int(self.rng.integers(4)))
        top, left = self.rng.integers(textures.SIZE - height), self.rng.integers(textures.SIZE - width)
        return field[top : top + height, left : left + width]

    def _surface(self, height: int, width: int) -> Field:
        rng = self.rng
        colour = np.array([rng.beta(1.8, 2.2) * 0.9 + 0.04, *(self.saturation * self._hue(0.04))])
        if self.colours and rng.random() < 0.35:
            colour = self.colours[rng.integers(len(self.colours))] + [
                rng.normal(0, 0.06),
                *self._hue(0.008) * self.saturation,
            ]
            colour[0] = np.clip(colour[0], 0.04, 0.95)
        self.colours.append(colour)
        roughness = log_uniform(rng, 0.004, 0.04) if rng.random() < 0.28 else log_uniform(rng, 0.03, 0.28)
        roughness *= min(1, 0.3 + 2.5 * float(colour[0]))
        surface = np.empty((3, height, width), np.float32)
        surface[:] = colour[:, None, None]
        for bank, amount in (
            (self.patterns, roughness),
            (self.patterns, roughness * log_uniform(rng, 0.15, 0.8)),
            (self.swells, log_uniform(rng, 0.01, 0.08)),
        ):
            # Shading scales a colour; pigment shifts it.
            tint = 0.6 * colour[1:] / (colour[0] + 0.15) + self.saturation * self._hue(0.16)
            surface += (amount * np.array([1, *tint])).astype(np.float32)[:, None, None] * self._crop(
                bank, height, width
            )
        stain = (self.saturation * self._hue(0.1 * roughness + 0.002)).astype(np.float32)
        surface[1:] += stain[:, None, None] * self._crop(self.patterns, height, width)
        if rng.random() < 0.5:
            # Clouds, folds, worn ground: patches of one surface whose borders come and go.
            field = self._crop(self.swells, height, width) + log_uniform(rng, 0.05, 0.8) * self._crop(
                self.patterns, height, width
            )
            patch = np.tanh(
                log_uniform(rng, 1.5, 15) * np.sin(log_uniform(rng, 0.8, 3) * field + rng.uniform(0, 6))
            )
            contrast = self._crop(self.swells, height, width) + rng.normal(0, 0.7) * self._crop(
                self.patterns, height, width
            )
            tint = np.array([1, *(self.saturation * self._hue(0.15))]) * log_uniform(rng, 0.01, 0.07)
            surface += tint.astype(np.float32)[:, None, None] * (patch * contrast)
        return np.clip(surface, -0.5, 1, out=surface)

    def _hue(self, spread: float) -> NDArray[np.float64]:
        """Natural colours vary most between blue and orange."""
        warm, green = self.rng.laplace(0, spread), self.rng.laplace(0, spread / 2)
        return np.array([-0.75 * warm - 0.66 * green, 0.66 * warm - 0.75 * green])

    def _contour(self, radius: float) -> NDArray[np.complex128]:
        rng = self.rng
        kind = rng.random()
        if kind < 0.12:
            points = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j]) * 0.8
        elif kind < 0.3:
            corners = int(rng.integers(3, 10))
            points = np.exp(1j * np.sort(rng.uniform(0, 2 * np.pi, corners))) * rng.uniform(0.6, 1.3, corners)
        else:
            harmonics = np.arange(1, 129)
            spectrum = rng.normal(size=(128, 2)).view(complex)[:, 0] * harmonics ** -rng.uniform(1.1, 2.2)
            wobble = np.fft.irfft(np.append(0, spectrum), 256) * 128 * rng.uniform(0.1, 0.45)
            points = np.exp(wobble + 2j * np.pi * np.arange(256) / 256)
        squeeze = log_uniform(rng, 0.08, 0.4) if rng.random() < 0.2 and radius < 100 else rng.uniform(0.5, 1)
        angle = rng.uniform(0, 2 * np.pi) if kind > 0.08 else rng.integers(2) * np.pi / 2
        return np.asarray(radius * (points.real + 1j * squeeze * points.imag) * np.exp(1j * angle))

    def _add(self, radius: float, part_of: int | None = None) -> None:
        rng = self.rng
        contour = self._contour(radius)
        centre = complex(*rng.uniform(0, SIZE, 2))
        if part_of is not None:
            inside = np.flatnonzero(self.owner == part_of)
            if not inside.size:
                return
            centre = complex(*divmod(int(rng.choice(inside)), SIZE)[::-1])
        elif radius >= 100:
            centre -= contour[0]  # a horizon, whose outline must cross the view
        canvas = Image.new("L", (2 * SIZE, 2 * SIZE))
        ImageDraw.Draw(canvas).polygon((2 * (contour + centre)).view(float).tolist(), fill=255)
        small = canvas.reduce(2)
        if (box := small.getbbox()) is None:
            return
        window = np.s_[max(0, box[1] - 8) : box[3] + 8, max(0, box[0] - 8) : box[2] + 8]
        cover = np.asarray(small)[window] / np.float32(255)
        if part_of is not None:
            cover *= self.owner[window] >= part_of
        surface, behind = self._surface(*cover.shape), self.planes[:, *window]
        self._light_rim(cover, surface, behind)
        self.owner[window][cover > 0.5] = len(self.salience)
        if rng.random() < 0.25:
            # Fur and foliage fray an outline that anyone would still draw smooth.
            spread = ndimage.gaussian_filter(cover, log_uniform(rng, 1, 4), truncate=2.5)
            fray = 0.9 * spread * (1 - spread) * self._crop(self.patterns, *cover.shape)
            cover = np.clip(0.5 + 4 * (spread - 0.5 + fray), 0, 1)
        elif rng.random() < 0.15:
            cover = ndimage.gaussian_filter(cover, rng.uniform(0.6, 1.6))
        behind += cover * (surface - behind)
        area = abs(np.sum(contour.conj() * np.roll(contour, 1)).imag) / 2
        salience = float(np.clip(np.log(np.sqrt(area + 1) / 7) / np.log(8), 0.05, 1))
        self.salience.append(salience * (1 if part_of is None else 0.7))

    def _light_rim(self, cover: Field, surface: Field, behind: Field) -> None:
        """A surface that turns away is darker or brighter at its rim, and shades what lies behind."""
        rng = self.rng
        if rng.random() < 0.6:
            spread = ndimage.gaussian_filter(cover, log_uniform(rng, 0.8, 5), truncate=2.5)
            side = self._crop(self.swells, *cover.shape)
            surface[0] *= np.exp((1 - spread) * (rng.normal(-0.3, 0.4) + 0.5 * side))
            behind[0] *= np.exp(-spread * np.maximum(0, rng.normal(0.1, 0.4) + 0.4 * side))

    def _clutter(self) -> None:
        """Specks and scratches that nobody would outline."""
        rng = self.rng
        canvas = Image.new("L", (2 * SIZE, 2 * SIZE), 128)
        draw = ImageDraw.Draw(canvas)
        for _ in range(rng.geometric(1 / 14) - 1):
            start = complex(*rng.uniform(0, 2 * SIZE, 2))
            grey = int(np.clip(rng.normal(120, 45), 0, 255))
            if rng.random() < 0.7:
                draw.polygon((start + self._contour(log_uniform(rng, 3, 16))).view(float).tolist(), fill=grey)
            else:
                heading = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.2, 8))
                path = start + np.cumsum(log_uniform(rng, 3, 16) * np.exp(1j * heading))
                draw.line(path.view(float).tolist(), fill=grey, width=int(rng.integers(1, 6)))
        self.planes[0] *= np.exp((np.asarray(canvas.reduce(2), np.float32) - 128) / 100)

    def _cast_shadow(self) -> None:
        rng = self.rng
        if rng.random() < 0.45:
            field = self._crop(self.swells, SIZE, SIZE) + log_uniform(rng, 0.02, 0.3) * self._crop(
                self.patterns, SIZE, SIZE
            )
            shade = 0.5 + 0.5 * np.tanh(log_uniform(rng, 2, 12) * (field - rng.uniform(0, 1.2)))
            self.planes *= 1 - rng.uniform(0.15, 0.55) * shade
