"""Gives each training method its examples, and checks what the user asked for."""

import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from streamcell.operators.cellular.exposure import expose
from streamcell.operators.cellular.frames import as_raster
from streamcell.operators.cellular.network import CellularNetwork, Floats
from streamcell.operators.cellular.pyramid import Pyramid
from streamcell.operators.cellular.thinning import cell_inputs
from streamcell.operators.cellular.training import folder, scenes, thesis
from streamcell.operators.cellular.training.recipes import RECIPES, recipe_for
from streamcell.operators.cellular.training.scenes import Example
from streamcell.stream.errors import InputError

Progress = Callable[[str, int, int], None]
Trained = tuple[Pyramid | CellularNetwork, float, dict[str, Any]]
"""A network, its threshold, and a record of its training."""

METHODS = ("gradient", *thesis.RULES)
_TILE = 8
_TILES = 20


def train(
    method: str,
    network: str | None,
    start: tuple[str, Pyramid | CellularNetwork] | None,
    data: str | os.PathLike[str] | None,
    steps: int | None,
    seed: int,
    progress: Progress,
) -> Trained:
    """`start` is a trained network with its name."""
    if method not in METHODS:
        raise InputError(f"there is no method {method!r}; choose one of {', '.join(METHODS)}")
    if network is not None and method != "gradient":
        raise InputError(f"only the gradient method takes a network size; {method} trains one plane of cells")
    if network is not None and network not in RECIPES:
        raise InputError(f"there is no network size {network!r}; choose {' or '.join(RECIPES)}")
    if start is not None and network is not None:
        raise InputError("a network to start from has its size already; give `start` or `network`, not both")
    if start is not None and not (method == "gradient" and isinstance(start[1], Pyramid)):
        raise InputError(
            "only the gradient method can `start` from a network, and only from one that it trained"
        )
    if (steps is not None and steps < 1) or not 0 <= seed < 2**63:
        raise InputError("steps must be at least 1, and seed between 0 and 2**63")
    examples = None
    if data is not None:
        pairs = folder.find_pairs(Path(data))
        examples = _reported(folder.read_pairs(pairs), "Reading pictures", len(pairs), progress)
    if method == "gradient":
        trained, threshold, record = _by_gradient(network or "fast", start, examples, steps, seed, progress)
    else:
        trained, threshold, record = _by_rule(thesis.RULES[method], examples, steps, seed, progress)
    return (
        trained,
        threshold,
        {"method": method, "data": "generated" if data is None else "folder", "seed": seed} | record,
    )


def _by_gradient(
    name: str,
    start: Any,
    examples: Iterable[Example] | None,
    steps: int | None,
    seed: int,
    progress: Progress,
) -> Trained:
    if not all(map(importlib.util.find_spec, ("jax", "optax"))):
        raise InputError("the gradient method needs JAX; install it with: pip install 'streamcell[train]'")
    from streamcell.operators.cellular.training import gradient

    name, recipe = recipe_for(start[1]) if start else (name, RECIPES[name])
    steps = steps or (recipe.tuning_steps if start else recipe.steps)
    is_generated = examples is None
    if examples is None:
        count = min(recipe.scenes, 8 + steps // 2)
        examples = _reported(scenes.generate(count, seed), "Generating scenes", count, progress)
    pyramid, threshold, loss = gradient.learn(
        recipe, examples, start and start[1], steps, seed, lambda step: progress("Training", step, steps)
    )
    return (
        replace(pyramid, coarse_share=recipe.coarse_share * is_generated),
        recipe.threshold if is_generated else threshold,
        {"network": name, "steps": steps, "loss": loss} | ({"start": start[0]} if start else {}),
    )


def _by_rule(
    rule: thesis.Rule, examples: Iterable[Example] | None, steps: int | None, seed: int, progress: Progress
) -> Trained:
    rng = np.random.default_rng(seed)
    inputs, wanted = thesis.binary_shapes(rng, 5) if examples is None else _tiles(examples, rng)
    limit = steps or rule.max_rounds
    outcome = thesis.learn(rule, inputs, wanted, rng, limit, lambda done: progress("Training", done, limit))
    record = {
        "steps": outcome.rounds,
        "error": outcome.error,
        "goal": outcome.goal,
        "settled": outcome.settled,
    }
    return thesis.network_of(outcome.weights), 0.5, record


def _tiles(examples: Iterable[Example], rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Small tiles around edge pixels, since the thesis's rules settle every example at every trial."""
    tiles = []
    for picture, edges, *_ in examples:
        raster = as_raster(picture)
        planes = np.stack(
            [
                cell_inputs(raster, expose(raster, "auto")),
                np.where(edges > 0.5, np.float32(1), np.float32(-1)),
            ]
        )
        planes = np.pad(planes, ((0, 0), *((0, max(0, _TILE - side)) for side in edges.shape)), mode="edge")
        for centre in rng.permutation(np.argwhere(edges > 0.5))[:_TILES]:
            top, left = np.clip(centre - _TILE // 2, 0, np.array(planes.shape[1:]) - _TILE)
            tiles.append(planes[:, top : top + _TILE, left : left + _TILE].copy())
    chosen = rng.permutation(np.stack(tiles))[:_TILES]
    return chosen[:, 0], chosen[:, 1]


def _reported(examples: Iterable[Example], task: str, count: int, progress: Progress) -> Iterator[Example]:
    for done, example in enumerate(examples, 1):
        yield example
        progress(task, done, count)
