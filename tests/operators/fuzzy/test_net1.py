"""NET1 and the approximator that supplies its latent input."""

import numpy as np
import pandas as pd
import pytest

from streamcell import FuzzyApproximator
from streamcell.operators.fuzzy.net1 import Net1
from streamcell.operators.fuzzy.targets import find_classes
from streamcell.stream.errors import InputError


def rings(count, seed=0):
    X = np.random.default_rng(seed).uniform(-1, 1, (count, 2))
    return X, np.array(["core", "rim", "outside"])[np.digitize(np.hypot(*X.T), [0.55, 0.9])]


@pytest.fixture(scope="module")
def classifier():
    return FuzzyApproximator(latent=True, max_rules=8).fit(*rings(300))


def test_a_latent_value_encodes_its_label():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(200, 3)), random.normal(50, 5, 200)
    teacher = Net1.fit_teacher(X, y, 0)
    decisions = teacher.decide(np.column_stack([X, teacher.latent_values(X, y)]))
    assert np.abs(decisions - y).max() < 0.1 * y.std()


def test_labels_that_are_noise_are_not_memorised():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(300, 2)), random.choice(["a", "b"], 300)
    model = FuzzyApproximator(latent=True, max_rules=4)
    virtual = model.fit_transform(X, y)[:, -1]
    assert abs(np.corrcoef(virtual, y == "a")[0, 1]) < 0.2
    assert model.score(X, y) < 0.75


def test_classes_are_decided(classifier):
    X, y = rings(300, seed=1)
    assert (classifier.decides, classifier.classes) == (True, ["core", "outside", "rim"])
    assert np.mean(classifier.decide(X) == y) == classifier.score(X, y) > 0.88
    assert classifier.decide([[0, 0], [np.nan, 0]]).tolist() == ["core", None]
    assert "latent y = " in str(classifier.rules()[0])


def test_classes_that_are_numbers_are_learned_as_those_numbers():
    X = np.random.default_rng(0).normal(size=(200, 1))
    y = np.where(X[:, 0] > 0, 1, 7)
    model = FuzzyApproximator(latent=True, max_rules=2).fit(X[:50], y[:50])
    learner, rows = model.learners[0], np.arange(200.0)
    learner.advance(
        X, np.empty((200, learner.context_width)), np.column_stack([rows + 1, rows, y, np.nan * y])
    )
    assert learner.labels_learned + learner.labels_held == 250
    assert model.decide([[1], [-1]]).tolist() == [1, 7]


def test_numbers_are_decided():
    X, _ = rings(400)
    y = 100 + 10 * np.abs(X[:, 0]) + X[:, 1]
    model = FuzzyApproximator(latent=True, max_rules=4).fit(X[:200], y[:200])
    assert model.classes is None
    assert model.score(X[200:], y[200:]) > 0.98


def test_a_saved_model_goes_on_learning_from_classes(classifier, tmp_path):
    classifier.save(tmp_path / "model")
    whole, by_one = (FuzzyApproximator.load(tmp_path / "model") for _ in range(2))
    X, y = rings(200, seed=2)
    np.testing.assert_array_equal(whole.decide(X), classifier.decide(X))
    y[5] = "other"
    whole.warm_up()
    whole.partial_fit(X, y)
    for row, label in zip(X, y, strict=True):
        by_one.learn_one(dict(enumerate(row)), label)
    np.testing.assert_array_equal(whole.predict(X), by_one.predict(X))
    assert whole.learners[0].labels_learned + whole.learners[0].labels_held == 499
    assert whole.score(*rings(300, seed=1)) > 0.88


@pytest.mark.parametrize(
    ("y", "classify", "classes"),
    [
        (["on ", "off", None, np.nan, "", "on"], None, ["off", "on"]),
        (pd.Series(["b", pd.NA, "a"], dtype="string"), None, ["a", "b"]),
        (np.array([2.0, 1, np.nan]), None, [1, 2]),
        (np.array([2.0, 1]), False, None),
        ({"alarm": [True, False]}, None, [False, True]),
        (np.arange(11), None, None),
        ([0.5, 1.5], None, None),
        ([0.5, 1.5], True, [0.5, 1.5]),
    ],
)
def test_the_values_say_whether_they_are_classes(y, classify, classes):
    assert find_classes(y, classify) == classes


@pytest.mark.parametrize(("y", "message"), [([1.5, "<0.05"], "mixes numbers with text"), (["a"], "2 to 100")])
def test_unusable_classes_are_named(y, message):
    with pytest.raises(InputError, match=message):
        find_classes(y, None)
