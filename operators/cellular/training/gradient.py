"""Trains a pyramid by gradient descent, with JAX."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray
from scipy import ndimage, special

from streamcell.operators.cellular import tone
from streamcell.operators.cellular.cells import half_size
from streamcell.operators.cellular.exposure import Exposure, expose, transfer
from streamcell.operators.cellular.frames import as_raster
from streamcell.operators.cellular.pyramid import FLOOR, Layer, Pyramid, layer_shapes
from streamcell.operators.cellular.training.recipes import Recipe, Shape
from streamcell.operators.cellular.training.scenes import Example
from streamcell.operators.cellular.training.soap import scale_by_soap
from streamcell.stream.errors import StreamcellError

Parameters = list[dict[str, Any]]
"""Each layer's arrays that are not empty, then the readout's, all scaled to be of order one."""
Sample = tuple[NDArray[np.float16], bool]
"""Height x width x (Y, U, V, target) at half size, and whether it is toned."""

_BATCH = 8
_REPEATS = 2
_CROP = 64
_OUTLINE_SIGMA = 1.1  # pixels
_EDGE_WEIGHT = 2.0
_NOISE = np.array([1, 0.7, 0.7], np.float32) / 100  # about one grey level
_GAIN_NOISE = 0.01
_GAINS = {"luma": 5.0, "chroma": 20.0}
_READOUT_GAIN = 4.0
_TUNING_RATE = 0.5  # of a recipe's, from trained weights


def learn(
    recipe: Recipe,
    examples: Iterable[Example],
    start: Pyramid | None,
    steps: int,
    seed: int,
    on_step: Callable[[int], None],
) -> tuple[Pyramid, float, float]:
    """The pyramid, its threshold, and the mean loss of the last tenth of the steps."""
    rng = np.random.default_rng(seed)
    samples = list(map(_sample, examples))
    parameters = _first_parameters(recipe.layers, rng) if start is None else as_parameters(start)
    rate, warm_up = recipe.rate * (1 if start is None else _TUNING_RATE), min(50, steps // 2)
    rates = optax.linear_schedule(0, rate, warm_up), optax.linear_schedule(rate, 0, steps - warm_up)
    optimiser = optax.chain(
        optax.clip_by_global_norm(1.0),
        scale_by_soap(),
        optax.scale_by_learning_rate(optax.join_schedules(rates, [warm_up])),
    )

    @jax.jit
    def descend(
        parameters: Parameters, state: Any, batch: jax.Array
    ) -> tuple[Parameters, Any, jax.Array, jax.Array]:
        (loss, guess), gradients = jax.value_and_grad(_loss, has_aux=True)(parameters, recipe, batch)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, loss, guess

    state, losses = jax.jit(optimiser.init)(parameters), []
    recent = collections.deque[tuple[Any, Any]](maxlen=min(200, 1 + steps // 10))
    for step in range(steps):
        batch = _batch(samples, rng)
        parameters, state, loss, guess = descend(parameters, state, batch)
        recent.append((guess, batch[:_BATCH, ..., 3]))
        losses.append(float(loss))
        if not np.isfinite(losses[-1]):
            raise StreamcellError(f"training diverged at step {step}; try another seed")
        on_step(step + 1)
    pyramid = as_pyramid(jax.device_get(parameters), recipe.layers)
    return (
        pyramid,
        _best_threshold(*map(np.ravel, zip(*recent, strict=True))),
        float(np.mean(losses[-1 - steps // 10 :])),
    )


def log_odds(parameters: Parameters, shapes: tuple[Shape, ...], pictures: jax.Array) -> jax.Array:
    """The network of `pyramid.py` on a batch of half-size pictures whose sides halve evenly."""
    picture_at = functools.cache(lambda level: pictures if level == 1 else _pool(picture_at(level - 1)))
    outputs: list[jax.Array] = []
    twins: dict[int, jax.Array] = {}
    for index, (shape, layer) in enumerate(zip(shapes, parameters[:-1], strict=True)):
        drive = layer["bias"]
        if "contrast" in layer:
            planes = {"luma": picture_at(shape.level)[..., :1], "chroma": picture_at(shape.level)[..., 1:]}
            responses = [_filter(planes[name], _sensing(layer, name)) for name in _GAINS if name in layer]
            power = jnp.concatenate(responses, axis=-1) ** 2
            drive += jnp.sqrt(power[..., ::2] + power[..., 1::2] + FLOOR) @ layer["contrast"]
        if index and shapes[index - 1].level < shape.level:
            drive += _pool(outputs[-1]) @ layer["previous"]
        elif index:
            drive += _spread(outputs[-1] @ layer["previous"])
        if "skip" in layer:
            drive += twins[shape.level] @ layer["skip"]
        output = jnp.clip(drive, -1, 1)
        for _ in range(shape.steps):
            response = _filter_each(output, layer["loop"])
            terms = jnp.concatenate([response, response**2, response * output], axis=-1)
            output = jnp.clip(drive + terms @ layer["feedback"].reshape(-1, shape.planes), -1, 1)
        outputs.append(output)
        twins[shape.level] = output
    readout = _READOUT_GAIN * parameters[-1]["readout"]
    fine, coarse, bias = readout[: shapes[0].planes], readout[shapes[0].planes : -1], readout[-1]
    return (
        jnp.sum(outputs[0] * fine, axis=-1)
        + _spread(outputs[-1] @ coarse[:, None])[..., 0]
        + jnp.asarray(bias)
    )


def as_pyramid(parameters: Parameters, shapes: tuple[Shape, ...]) -> Pyramid:
    layers = []
    for shape, layer, sizes in zip(shapes, parameters[:-1], _sizes(shapes), strict=True):
        trained = layer | {name: _sensing(layer, name) for name in _GAINS if name in layer}
        arrays = {
            name: np.asarray(trained.get(name, np.zeros(size)), np.float32) for name, size in sizes.items()
        }
        layers.append(Layer(shape.level, shape.steps, **arrays))
    return Pyramid(
        tuple(layers), np.asarray(_READOUT_GAIN * parameters[-1]["readout"], np.float32), is_toned=True
    )


def as_parameters(pyramid: Pyramid) -> Parameters:
    parameters: Parameters = []
    for layer in pyramid.layers:
        unused = ("level", "steps") if layer.steps else ("level", "steps", "loop", "feedback")
        arrays = {name: array for name, array in vars(layer).items() if name not in unused and array.size}
        parameters.append({name: array / np.float32(_GAINS.get(name, 1)) for name, array in arrays.items()})
    return [*parameters, {"readout": pyramid.readout / np.float32(_READOUT_GAIN)}]


def _sizes(shapes: tuple[Shape, ...]) -> list[dict[str, tuple[int, ...]]]:
    sizes, previous, twins = [], 0, dict[int, int]()
    for shape in shapes:
        sizes.append(
            layer_shapes(shape.planes, shape.luma, shape.chroma, previous, twins.get(shape.level, 0))
        )
        previous = twins[shape.level] = shape.planes
    return sizes


def _first_parameters(shapes: tuple[Shape, ...], rng: np.random.Generator) -> Parameters:
    spreads = {
        "luma": 1.2,
        "chroma": 1.2,
        "contrast": 0.5,
        "previous": 0.7,
        "skip": 0.7,
        "bias": 0,
        "loop": 1,
        "feedback": 0.3,
    }
    parameters: Parameters = []
    for shape, sizes in zip(shapes, _sizes(shapes), strict=True):
        unused = () if shape.steps else ("loop", "feedback")
        layer = {
            name: rng.normal(0, spreads[name] / np.sqrt(np.prod(size[:-1])), size)
            for name, size in sizes.items()
            if 0 not in size and name not in unused
        }
        if "contrast" in layer:
            layer["contrast"] += 0.5 / len(layer["contrast"])
        parameters.append(layer)
    parameters.append({"readout": np.append(rng.normal(0, 0.3, shapes[0].planes + shapes[-1].planes), -0.5)})
    return [{name: array.astype(np.float32) for name, array in layer.items()} for layer in parameters]


def _sensing(layer: dict[str, Any], name: str) -> Any:
    """Filters that sum to zero, so that neither brightness nor a range's offset matters."""
    return _GAINS[name] * (layer[name] - layer[name].mean(axis=(0, 1)))


def _bordered(planes: jax.Array) -> jax.Array:
    planes = jnp.concatenate([planes[:, :1], planes, planes[:, -1:]], axis=1)
    return jnp.concatenate([planes[:, :, :1], planes, planes[:, :, -1:]], axis=2)


def _filter(planes: jax.Array, bank: jax.Array) -> jax.Array:
    return jax.lax.conv_general_dilated(
        _bordered(planes), bank, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _filter_each(planes: jax.Array, filters: jax.Array) -> jax.Array:
    """Each plane by its own filter. JAX runs this sum faster than a grouped convolution."""
    bordered, (height, width) = _bordered(planes), planes.shape[1:3]
    taps = (bordered[:, y : y + height, x : x + width] * filters[y, x] for y, x in np.ndindex(3, 3))
    return functools.reduce(jnp.add, taps)


def _pool(planes: Any) -> Any:
    count, height, width, depth = planes.shape
    return planes.reshape(count, height // 2, 2, width // 2, 2, depth).mean(axis=(2, 4))


def _spread(planes: jax.Array) -> jax.Array:
    def interpolation(size: int) -> Any:
        cells, coarse = np.arange(2 * size), np.eye(size, dtype=np.float32)
        return 0.75 * coarse[cells // 2] + 0.25 * coarse[np.clip(cells // 2 + cells % 2 * 2 - 1, 0, size - 1)]

    return jnp.einsum("nhwc,Hh,Ww->nHWc", planes, *map(interpolation, planes.shape[1:3]))


def _loss(parameters: Parameters, recipe: Recipe, batch: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Cross-entropy, plus how far noise lifts or tilts the log-odds near edges, which would make them flicker."""
    guesses = log_odds(parameters, recipe.layers, batch[..., :3])
    guess, target = guesses[:_BATCH], batch[:_BATCH, ..., 3]
    change = guesses[_BATCH:] - guess[:_REPEATS]
    tilt = jnp.abs(change[:, 2:, 1:-1] - change[:, :-2, 1:-1])
    tilt += jnp.abs(change[:, 1:-1, 2:] - change[:, 1:-1, :-2])
    nearness = jax.lax.stop_gradient(jnp.minimum(1, 4 * jax.nn.sigmoid(guess[:_REPEATS, 1:-1, 1:-1])))
    flicker = nearness * (tilt + jnp.abs(change[:, 1:-1, 1:-1]))
    misses = _EDGE_WEIGHT * target * jax.nn.softplus(-guess) + (1 - target) * jax.nn.softplus(guess)
    return misses.mean() + recipe.steadiness * flicker.mean(), guess


def _best_threshold(guesses: NDArray[Any], targets: NDArray[Any]) -> float:
    """The strength above which cells agree best with their targets, by F-score."""
    order = np.argsort(-guesses)
    scores = np.cumsum(targets[order], dtype=float) / (np.arange(1, len(order) + 1) + targets.sum())
    return round(float(np.clip(special.expit(guesses[order[scores.argmax()]]), 0.02, 0.9)), 2)


def _sample(example: Example) -> Sample:
    """Outlines become soft ridges of height 1, so that a near miss is a small mistake."""
    raster = as_raster(example.picture)
    exposure = Exposure(0, 255) if example.is_stretched else expose(raster, "auto")
    ridges = ndimage.gaussian_filter(example.outlines, _OUTLINE_SIGMA) * _OUTLINE_SIGMA * np.sqrt(2 * np.pi)
    ridges = np.pad(np.minimum(1, ridges), [(0, side % 2) for side in ridges.shape], mode="edge")
    cells = half_size(raster.samples, transfer(raster, exposure))
    sample = np.dstack([cells, _pool(ridges[None, ..., None])[0]]).astype(np.float16)
    padding = [*((0, max(0, _CROP - side)) for side in sample.shape[:2]), (0, 0)]
    return np.pad(sample, padding, mode="symmetric"), example.is_toned


def _batch(samples: list[Sample], rng: np.random.Generator) -> NDArray[np.float32]:
    """Crops, turned and changed in contrast; and last, the first ones again with a camera's noise."""
    batch = np.empty((_BATCH + _REPEATS, _CROP, _CROP, 4), np.float32)
    for crop in batch[:_BATCH]:
        sample, is_toned = samples[rng.integers(len(samples))]
        top, left = rng.integers(np.array(sample.shape[:2]) - _CROP + 1)
        turned = np.rot90(sample[top : top + _CROP, left : left + _CROP], int(rng.integers(4)))
        crop[:] = turned[::-1] if rng.random() < 0.5 else turned
        crop[..., :3] *= np.float32(rng.lognormal(0.1 * is_toned, 0.15))
        if not is_toned:
            _tone(crop)
    grain, blotches = rng.standard_normal((2, _REPEATS, _CROP, _CROP, 3), np.float32)
    batch[_BATCH:] = batch[:_REPEATS] * np.float32(rng.normal(1, _GAIN_NOISE))
    batch[_BATCH:, ..., :3] += _NOISE * (0.6 * grain + 2 * ndimage.uniform_filter(blotches, (1, 3, 3, 1)))
    return batch


def _tone(cells: NDArray[np.float32]) -> None:
    cells[..., 0] += tone.luma_change(cells[..., 0].clip(-1, 1))
    chroma = cells[..., 1:3]
    chroma += chroma.clip(-tone.MOST_CHROMA, tone.MOST_CHROMA) * tone.chroma_change(
        cells[..., :1].clip(-1, 1)
    )
