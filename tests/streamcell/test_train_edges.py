import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from streamcell.commands.train_edges import train_edges
from streamcell.operators.cellular.model import SOCeNN
from streamcell.stream.errors import InputError


def two_discs(rng):
    """A red disc, which the masks outline, and a grey one, which they ignore."""
    rgb, discs = np.full((90, 140, 3), 150.0), []
    for column, colour in zip(rng.permutation([35, 105]), [(220, 60, 60), (40, 40, 40)], strict=True):
        down, across = np.indices((90, 140))
        disc = np.hypot(down - rng.uniform(35, 55), across - column) < rng.uniform(15, 28)
        rgb[disc] = colour
        discs.append(disc & ~ndimage.binary_erosion(disc))
    return (rgb + rng.normal(0, 3, rgb.shape)).astype(np.uint8), *discs


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("images", "masks"):
        (tmp_path / "data" / name).mkdir(parents=True)
    for index in range(4):
        rgb, wanted, _ = two_discs(rng)
        Image.fromarray(rgb).save(tmp_path / f"data/images/{index}.JPG", quality=95)
        Image.fromarray(wanted).save(tmp_path / f"data/masks/{index}.png")
    return tmp_path / "data"


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fast", None])
def test_gradient_training_learns_what_the_masks_mark(folder, tmp_path, capsys, start):
    train_edges(tmp_path / "net", start=start, data=folder, steps=200)
    assert "after 200 steps" in capsys.readouterr().out
    rgb, wanted, ignored = two_discs(np.random.default_rng(1))
    edges = SOCeNN.load(tmp_path / "net").edges(rgb)
    assert np.mean(ndimage.distance_transform_edt(~edges)[wanted] <= 2) > 0.9
    assert np.mean(ndimage.distance_transform_edt(~edges)[ignored] <= 2) < 0.1


def test_a_thesis_rule_trains_on_a_folder_and_says_how_it_went(folder, tmp_path, capsys):
    train_edges(tmp_path / "net", method="SORPLA", data=folder, steps=3)
    assert "after 3 rounds, short of the goal of 40" in capsys.readouterr().out
    assert SOCeNN.load(tmp_path / "net").training["data"] == "folder"


def test_an_existing_file_is_kept_unless_overwritten(tmp_path, capsys):
    (output := tmp_path / "net").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        train_edges(output, method="rpla")
    assert output.read_text() == "mine"
    train_edges(output, method="rpla", overwrite=True)
    assert "within the goal of 10" in capsys.readouterr().out
    assert SOCeNN.load(output).training["method"] == "rpla"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "adam"}, "choose one of gradient, rpla"),
        ({"network": "huge"}, "choose fast or accurate"),
        ({"method": "ga", "network": "fast"}, "only the gradient method"),
        ({"start": "fast", "network": "fast"}, "give --start or --network, not both"),
        ({"start": "fast", "method": "ga"}, "only the gradient method can --start"),
        ({"start": "nowhere.socenn"}, "cannot read the network nowhere.socenn"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"seed": -1}, "seed between"),
        ({"data": "nowhere"}, "needs images/NAME.jpg and masks/NAME.png"),
    ],
)
def test_wrong_options_are_named(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train_edges(tmp_path / "net", **options)
    assert not list(tmp_path.iterdir())


def test_an_unwritable_output_is_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="there is no such folder"):
        train_edges(tmp_path / "missing" / "net")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda masks: (masks / "1.png").unlink(), "1.JPG has no mask"),
        (lambda masks: (masks / "1.png").write_text("text"), "cannot use .*1.png: the picture is damaged"),
        (lambda masks: Image.new("1", (9, 9)).save(masks / "1.png"), "1.png is 9x9"),
        (lambda masks: Image.new("1", (9, 9)).save(masks / "1.bmp"), "the same name"),
        (lambda masks: [Image.new("1", (140, 90)).save(path) for path in masks.iterdir()], "is blank"),
        (
            lambda masks: Image.fromarray(np.pad(np.ones((30, 80), bool), 30)).save(masks / "1.png"),
            "whole regions",
        ),
    ],
)
def test_a_wrong_folder_is_named(spoil, message, folder, tmp_path):
    spoil(folder / "masks")
    with pytest.raises(InputError, match=message):
        train_edges(tmp_path / "net", method="rpla", data=folder)
