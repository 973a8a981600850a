from dataclasses import replace

import jax
import numpy as np
import pytest
from PIL import Image

from streamcell.operators.cellular.model import SHIPPED, SOCeNN
from streamcell.operators.cellular.training import folder, gradient, scenes
from streamcell.operators.cellular.training.recipes import RECIPES, Shape
from tests.operators.cellular.pictures import half_size


def test_the_kernel_computes_what_the_trainer_trains(photo):
    shapes = Shape(1, 4, luma=4), Shape(2, 8, 4, 4, steps=2), Shape(3, 4, chroma=4), Shape(2, 4, steps=1)
    parameters = gradient._first_parameters(shapes, np.random.default_rng(1))
    rgb = photo[:64, :96]
    log_odds = jax.jit(
        lambda pictures: gradient._spread(gradient.log_odds(parameters, shapes, pictures)[..., None])
    )
    expected = 255 / (1 + np.exp(-np.asarray(log_odds(half_size(rgb)[None]))[0, ..., 0]))
    assert np.ptp(expected) > 50
    untoned = replace(gradient.as_pyramid(parameters, shapes), is_toned=False)
    np.testing.assert_allclose(SOCeNN(untoned).strength(rgb, contrast="off"), expected, atol=0.52)


@pytest.mark.parametrize("name", SHIPPED)
def test_training_goes_on_from_just_the_weights_that_a_network_has(name, photo):
    network = SOCeNN.load(name)
    again = gradient.as_pyramid(gradient.as_parameters(network.network), RECIPES[name].layers)
    again = replace(again, coarse_share=RECIPES[name].coarse_share)
    np.testing.assert_allclose(SOCeNN(again).strength(photo), network.strength(photo).astype(int), atol=1)


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_weights_come_from_the_default_recipe(name):
    network, recipe = SOCeNN.load(name), RECIPES[name]
    shapes = [
        (x.level, x.planes, x.luma.shape[-1], x.chroma.shape[-1], x.steps) for x in network.network.layers
    ]
    assert shapes == list(recipe.layers)
    assert (network.training["steps"], network.training["seed"]) == (recipe.tuning_steps, 0)
    assert network.threshold == recipe.threshold


def test_a_seed_gives_the_same_scenes():
    first, again, other = (next(scenes.generate(1, seed)) for seed in (3, 3, 4))
    assert all(map(np.array_equal, first, again))
    assert not np.array_equal(first[0], other[0])


def test_pictures_and_masks_read_alike_however_they_were_saved(photo, tmp_path):
    grey, mask = photo[:40, :60, 1], np.eye(40, 60, dtype=np.uint8)
    on_nothing = np.dstack([0 * mask] * 3 + [255 * mask])
    turned = Image.Exif()
    turned[0x0112] = 6
    pictures = [
        (grey, 255 * mask, None),
        (grey, mask, None),
        (grey, 255 - 255 * mask, None),
        (np.dstack([grey] * 3), on_nothing, None),
        (grey.astype(np.uint16) * 257, mask.astype(np.uint16) * 65535, None),
        (np.rot90(grey), 255 * mask, turned),
    ]
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "._0.png").write_text("a Mac's side file")
        (tmp_path / name / "Thumbs.db").write_text("")
    for index, (picture, drawn, exif) in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"images/{index}.png", exif=exif)
        Image.fromarray(drawn).save(tmp_path / f"masks/{index}.png")
    examples = list(folder.read_pairs(folder.find_pairs(tmp_path)))
    assert len(examples) == len(pictures)
    for pixels, edges, *_ in examples:
        assert (np.atleast_3d(pixels) // (257 if pixels.itemsize == 2 else 1) == grey[..., None]).all()
        assert np.array_equal(edges, mask)
