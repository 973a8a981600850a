"""Whatever is done to a model file, it is refused by name or gives a model that runs."""

import copy
import functools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamcell.operators.fuzzy.model import FuzzyApproximator
from streamcell.operators.rbf.model import LocalRBF
from streamcell.stream import stored
from streamcell.stream.errors import InputError

MODELS = {
    "ridge": lambda: LocalRBF(max_megabytes=1),
    "hdh": lambda: LocalRBF("hdh", region_size=32),
    "tuned": lambda: FuzzyApproximator(),
    "net2": lambda: FuzzyApproximator("net2"),
    "hlm": lambda: FuzzyApproximator("hlm", planes=2),
    "latent": lambda: FuzzyApproximator(latent=True, max_rules=2).fit(X[:40], Y[:40]),
}
X = np.random.default_rng(0).uniform(-1, 1, (300, 2))
Y = np.abs(X[:, 0]) + X[:, 1]
NUMBERS = [0, 1, -1, 0.5, 3, 1000, -1e9, 2**62, 1e300, np.inf, np.nan]
VALUES = [*NUMBERS, None, True, "text", [], [1], {}, np.zeros(0), np.zeros((2, 2)), np.zeros(3, int)]

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@functools.cache
def trained(name):
    """With labels waiting, several regions or rules, and a refit under way."""
    model = MODELS[name]()
    rows = {"ridge": 170, "latent": 75}.get(name, 200)
    model.predict_learn(X[:rows], Y[:rows], delay=5)
    return type(model), stored.pack(model.kind, model.version, model.__getstate__())


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "plant.model"


def places(content):
    """Each container and key."""
    for key in content if isinstance(content, dict) else range(len(content)):
        yield content, key
        if isinstance(content[key], dict | list):
            yield from places(content[key])


def alter(content, random):
    holder, key = random.choice(list(places(content)))
    value = holder[key]
    if isinstance(value, np.ndarray) and value.size and value.dtype.kind == "f" and random.random() < 0.8:
        way = random.randrange(8)
        if way < 6:
            value.flat[random.randrange(min(value.size, 16) if way < 3 else value.size)] = random.choice(
                NUMBERS
            )
        else:
            holder[key] = np.delete(value, 0, axis=-1) if way == 6 else np.concatenate([value, value])
    elif random.random() < 0.1:
        del holder[key]
    else:
        holder[key] = copy.copy(random.choice(VALUES))


@pytest.mark.parametrize("name", ["ridge", "tuned"])
@seeded
@given(st.randoms(use_true_random=True))
def test_a_file_that_is_cut_or_has_a_changed_byte_is_refused(name, path, random):
    model, data = trained(name)
    at = random.randrange(len(data))
    for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], data + data[at:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"plant\.model"):
            model.load(path)


@pytest.mark.parametrize("name", MODELS)
@seeded
@given(st.randoms(use_true_random=True))
def test_altered_content_with_a_right_checksum_is_refused_or_runs(name, path, random):
    model, data = trained(name)
    content = stored.unpack(data, model.kind, model.version, "the test")
    alter(content, random)
    path.write_bytes(stored.pack(model.kind, model.version, content))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # absurd numbers overflow
        try:
            loaded = model.load(path)
        except InputError as error:
            assert "plant.model" in str(error)  # noqa: PT017
        else:
            assert len(loaded.predict_learn(X[200:], Y[200:], return_std=True)[0]) == 100
