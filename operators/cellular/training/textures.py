"""Generated surface patterns: the contrast that an edge detector must learn to ignore."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import fft, ndimage

Field = NDArray[np.float32]
SIZE = 320


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def swell(rng: np.random.Generator, wavelength: float) -> Field:
    """Smooth noise of unit variance, with no detail finer than `wavelength` pixels."""
    knots = rng.standard_normal((int(2 * SIZE / wavelength) + 2,) * 2, np.float32)
    smooth = Image.fromarray(knots).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
    return _standardised(np.asarray(smooth))


def texture(rng: np.random.Generator) -> Field:
    """One pattern of zero mean and unit variance, whose contrast varies from place to place."""
    makers = (_fractal, _grain, _blotches, _leaves, _lattice)
    pattern = _standardised(makers[rng.choice(5, p=[0.27, 0.2, 0.13, 0.3, 0.1])](rng))
    if rng.random() < 0.25:
        near = SIZE / rng.uniform(1.3, 2.5)
        pattern = np.asarray(
            Image.fromarray(pattern).resize((SIZE, SIZE), Image.Resampling.BICUBIC, (0, 0, near, near))
        )
    contrast = np.exp(rng.uniform(0.1, 0.7) * swell(rng, log_uniform(rng, 30, 200)))
    return _standardised(pattern * contrast)


def _standardised(values: NDArray[np.floating]) -> Field:
    return np.asarray((values - values.mean()) / (values.std() + 1e-6), np.float32)


def _frequencies(rng: np.random.Generator, stretch: float) -> Field:
    """Each Fourier coefficient's cycles per pixel, with one random direction stretched."""
    down, across = np.meshgrid(fft.fftfreq(SIZE), fft.rfftfreq(SIZE), indexing="ij", sparse=True)
    angle = rng.uniform(0, np.pi) if rng.random() < 0.6 else rng.normal(0, 0.1)
    cos, sin = np.cos(angle), np.sin(angle)
    return np.asarray(np.hypot(stretch * (cos * across + sin * down), cos * down - sin * across), np.float32)


def _noise(rng: np.random.Generator, gain: NDArray[np.floating]) -> Field:
    return _standardised(fft.irfft2(fft.rfft2(rng.standard_normal((SIZE, SIZE), np.float32)) * gain))


def _warped(rng: np.random.Generator, pattern: Field) -> Field:
    wavelength = log_uniform(rng, 40, 250)
    shift = rng.uniform(0, 0.06) * wavelength * np.stack([swell(rng, wavelength), swell(rng, wavelength)])
    return _standardised(
        ndimage.map_coordinates(pattern, np.indices(pattern.shape) + shift, order=1, mode="mirror")
    )


def _fractal(rng: np.random.Generator) -> Field:
    """Rock, cloud, bark, waves."""
    frequency = _frequencies(rng, 1 if rng.random() < 0.5 else log_uniform(rng, 1, 6))
    noise = _noise(rng, (frequency + 1 / log_uniform(rng, 15, 150)) ** -rng.uniform(0.9, 2))
    skew = rng.normal(0, 0.4)
    return np.asarray(noise + skew * np.abs(noise), np.float32)


def _grain(rng: np.random.Generator) -> Field:
    """Fur, grass, ripples."""
    frequency = _frequencies(rng, log_uniform(rng, 1.5, 12)) * log_uniform(rng, 3, 16)
    return _warped(rng, _noise(rng, frequency**0.5 * np.exp(-frequency * 1.5)))


def _blotches(rng: np.random.Generator) -> Field:
    """Spots, stripes and patches with crisp outlines."""
    frequency = _frequencies(rng, log_uniform(rng, 1, 5)) * log_uniform(rng, 6, 28)
    noise = _noise(rng, frequency / (1 + frequency ** rng.uniform(3, 6)))
    return np.asarray(np.tanh(log_uniform(rng, 1.5, 6) * (noise - rng.normal(0, 0.8))), np.float32)


def _leaves(rng: np.random.Generator) -> Field:
    """Foliage, gravel, twigs: small shapes that hide each other."""
    canvas = Image.new("L", (2 * SIZE, 2 * SIZE), 128)
    draw = ImageDraw.Draw(canvas)
    width, aspect = log_uniform(rng, 1.5, 9), log_uniform(rng, 1, 3)
    if rng.random() < 0.4:
        width, aspect = log_uniform(rng, 1, 3), log_uniform(rng, 4, 25)
    count = min(5000, int(log_uniform(rng, 0.1, 3) * SIZE**2 / (width**2 * aspect)))
    angle = rng.uniform(0, np.pi) + rng.normal(0, log_uniform(rng, 0.15, 3), (count, 1))
    corners = np.linspace(0, 2 * np.pi, 7)[:-1] + rng.normal(0, 0.3, (count, 6))
    outline = width * rng.lognormal(0, 0.4, (count, 1)) * (aspect * np.cos(corners) + 1j * np.sin(corners))
    points = outline * np.exp(1j * angle) + rng.uniform(0, 2 * SIZE, (count, 2)).view(complex)
    greys = np.clip(rng.normal(128 + rng.normal(0, 25), 40, count), 0, 255).astype(int)
    for leaf, grey in zip(points.view(float).tolist(), greys.tolist(), strict=True):
        draw.polygon(leaf, fill=grey)
    return _standardised(np.asarray(canvas.reduce(2), np.float32)) + 0.3 * _fractal(rng)


def _lattice(rng: np.random.Generator) -> Field:
    """Bricks, windows, planks, weave."""
    down, across = np.indices((SIZE, SIZE), np.float32)
    angle = rng.uniform(0, np.pi) if rng.random() < 0.5 else rng.normal(0, 0.05)
    period = log_uniform(rng, 4, 22)
    waves = np.full((SIZE, SIZE), np.inf)
    for turn in (0, np.pi / 2)[: rng.integers(1, 3)]:
        along = np.cos(angle + turn) * across + np.sin(angle + turn) * down
        waves = np.minimum(waves, np.sin(2 * np.pi * along / (period * rng.uniform(0.8, 1.5))))
    bars = np.tanh(log_uniform(rng, 1, 6) * (waves - rng.uniform(-0.9, 0.4)))
    return float(rng.choice([-1, 1])) * _warped(rng, _standardised(bars)) + 0.3 * _fractal(rng)
