"""Tuned rules from a table: their accuracy, and that what they say is what they do."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression

from streamcell import FuzzyApproximator
from streamcell.stream.errors import InputError


def rmse(values, labels):
    return np.sqrt(np.mean((values - labels) ** 2))


def boiler(count, seed=0):
    """Steam rises with fuel, and faster once the feed is above 350 K. The valve does nothing."""
    random = np.random.default_rng(seed)
    X = pd.DataFrame(
        random.uniform([300, 1e5, 0], [400, 3e5, 1], (count, 3)), columns=["feed", "fuel", "valve"]
    )
    steam = 20 + 1e-4 * X.fuel + 0.5 * np.maximum(X.feed - 350, 0) + random.normal(0, 0.5, count)
    return X, steam.to_frame("steam")


@pytest.fixture(scope="module")
def sensor():
    return FuzzyApproximator().fit(*boiler(600))


def by_the_attributes(rules, x):
    def distance(c):
        below = (c.low - x[c.name]) / (c.low - c.half_low) if x[c.name] < c.low else 0
        return below**2 + ((x[c.name] - c.high) / (c.half_high - c.high) if x[c.name] > c.high else 0) ** 2

    planes = [rule.intercept + sum(slope * x[name] for name, slope in rule.slopes.items()) for rule in rules]
    return np.average(planes, weights=[2 ** -sum(map(distance, rule.conditions)) for rule in rules])


def by_the_sentences(rules, x):
    weights, planes = [], []
    for text in map(str, rules):
        distance = 0
        for name, kind, edges, halves in re.findall(r"(\w+) is (\w+) ([-\d. and]+) \(half at (.*?)\)", text):
            edges, halves = ([float(n) for n in part.split(" and ")] for part in (edges, halves))
            if kind != "below" and x[name] < edges[0]:
                distance += ((edges[0] - x[name]) / (edges[0] - halves[0])) ** 2
            if kind != "above" and x[name] > edges[-1]:
                distance += ((edges[-1] - x[name]) / (edges[-1] - halves[-1])) ** 2
        weights.append(2**-distance)
        planes.append(eval(text.partition(" = ")[2][:-1], dict(x)))
    return np.average(planes, weights=weights)


class TestAccuracy:
    def test_a_smooth_function_beats_boosting(self):
        X, y = make_friedman1(1500, noise=1, random_state=0)
        errors = [
            rmse(model.fit(X[:1000], y[:1000]).predict(X[1000:]), y[1000:])
            for model in (FuzzyApproximator(), HistGradientBoostingRegressor())
        ]
        assert errors[0] < 0.85 * errors[1]

    def test_steps_discrete_and_skewed_inputs_and_wild_values(self):
        random = np.random.default_rng(0)
        X = np.column_stack(
            [random.integers(0, 4, 1500), random.normal(size=1500), random.lognormal(0, 1.5, 1500)]
        )
        truth = np.array([0, 3, 1, 2])[X[:, 0].astype(int)] + 2 * (X[:, 1] > 0.3) + np.log(X[:, 2])
        y = random.normal(truth, 0.2)
        X[5, 1], y[6] = 1e9, 850
        model = FuzzyApproximator().fit(X[:1000], y[:1000])
        assert rmse(model.predict(X[1000:]), truth[1000:]) < 0.12 * truth.std()
        assert model.learners[0].labels_held == 1

    @pytest.mark.parametrize("noise", [0, 1])
    def test_linear_data_gives_the_least_squares_plane(self, noise):
        random = np.random.default_rng(0)
        X = random.lognormal(size=(400, 4))
        y = random.normal(X @ [3, -2, 1, 0], noise)
        model = FuzzyApproximator().fit(X[:300], y[:300])
        assert len(model.rules()) == 1
        np.testing.assert_allclose(
            model.predict(X), LinearRegression().fit(X[:300], y[:300]).predict(X), atol=1e-6
        )

    @pytest.mark.parametrize(("rows", "inputs"), [(10, 1), (12, 30), (300, 100)])
    def test_tiny_and_wide_tables(self, rows, inputs):
        X = np.random.default_rng(0).normal(size=(rows + 200, inputs))
        y = X.sum(axis=1) + 0.1 * np.sin(9 * X[:, 0])
        assert FuzzyApproximator().fit(X[:rows], y[:rows]).score(X[rows:], y[rows:]) > (
            0.9 if rows > inputs else 0
        )

    def test_a_constant_target(self):
        model = FuzzyApproximator().fit(boiler(30)[0], np.full(30, 0.1))
        assert model.predict(boiler(5, seed=1)[0]) == pytest.approx(0.1)
        assert str(model.rules()) == "[Always, y = 0.1.]"

    def test_units_change_nothing(self, sensor):
        (X, y), (new, _) = boiler(600), boiler(100, seed=1)
        other = FuzzyApproximator().fit(X * [1, 1e-5, 100] - [273.15, 0, 0], 3600 * y)
        values = other.predict(new * [1, 1e-5, 100] - [273.15, 0, 0]) / 3600
        np.testing.assert_allclose(values, sensor.predict(new), atol=1e-3)

    def test_the_rules_are_no_more_than_asked_for(self):
        X, y = make_friedman1(300, random_state=0)
        assert 1 < len(FuzzyApproximator(max_rules=3).fit(X, y).rules()) <= 3

    def test_a_sample_between_the_rules_is_bounded_and_flagged(self):
        random = np.random.default_rng(0)
        X = random.normal(0, 0.3, (300, 2)) + np.repeat([[0, 0], [10, 10]], 150, axis=0)
        y = np.where(X[:, 0] < 5, X[:, 1], 20 - 3 * X[:, 0] + X[:, 1])
        model = FuzzyApproximator().fit(X, y)
        assert model.qualities([[0, 0], [10, 10], [0, 10]]).tolist() == ["good", "good", "extrapolating"]
        assert abs(model.predict([[0, 10]])[0] - y.mean()) < np.ptp(y)


class TestReading:
    def test_rules_are_few_and_name_only_what_matters(self, sensor):
        rules = sensor.rules()
        assert 2 <= len(rules) <= 4
        assert sum(rule.share for rule in rules) == pytest.approx(1)
        for number, rule in enumerate(rules):
            assert rule.number == number
            assert re.fullmatch(r"If feed is .*, then steam = .* \* fuel\.", str(rule))
            assert "valve" not in str(rule)

    @pytest.mark.parametrize("streamed", [False, True])
    def test_the_rules_are_the_model(self, sensor, streamed):
        X, y = boiler(900, seed=2)
        model = FuzzyApproximator().partial_fit(X, y.steam + np.linspace(0, 9, 900)) if streamed else sensor
        rules = model.rules()
        assert len(rules) > 1
        for x, value in zip(X[:40].to_dict("records"), model.predict(X[:40], horizon=1).ravel(), strict=True):
            assert by_the_attributes(rules, x) == pytest.approx(value, rel=1e-9)
            assert by_the_sentences(rules, x) == pytest.approx(value, abs=0.3)

    def test_an_explanation_adds_up(self, sensor):
        x = {"fuel": 2e5, "feed": 352.0, "valve": 0.5}
        explanation = sensor.explain(x)
        weights = [firing.weight for firing in explanation.firings]
        assert explanation.value == sensor.predict_one(x)["steam"]
        assert sum(each.weight * each.value for each in explanation.firings) == pytest.approx(
            explanation.value
        )
        assert weights == sorted(weights, reverse=True)
        assert str(explanation.firings[0].rule) in str(explanation)
        assert explanation == sensor.explain([352.0, 2e5, 0.5]) == sensor.explain(pd.Series(x))
        assert str(sensor.explain(x | {"feed": np.nan})) == "No value (bad_input)."
        assert str(FuzzyApproximator().explain(x)) == "No value (warming_up)."


class TestVirtualFeature:
    def test_transform_appends_it(self, sensor):
        X, _ = boiler(5, seed=1)
        np.testing.assert_array_equal(sensor.transform(X.to_numpy()), np.column_stack([X, sensor.predict(X)]))
        assert list(sensor.transform(X.assign(note="a"))) == [*X, "note", "virtual_steam"]

    def test_fit_transform_leaks_no_label(self):
        X, y = (each.to_numpy() for each in boiler(40))
        changed = y.ravel() + 3 * (np.arange(40) == 7)
        model = FuzzyApproximator()
        first, second = model.fit_transform(X, y.ravel()), model.fit_transform(X, changed)
        np.testing.assert_array_equal(first[:, :-1], X)
        assert first[7, -1] == second[7, -1]
        assert np.mean(first[:, -1] != second[:, -1]) == 0.8
        np.testing.assert_array_equal(model.predict(X), FuzzyApproximator().fit(X, changed).predict(X))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda X, y: FuzzyApproximator().fit(X[:9], y[:9]), "too few rows: fit needs 10 .* there are 9"),
        (lambda X, y: FuzzyApproximator().fit(X, ["high", "low"] * 10), "must be numbers.*latent=True"),
        (lambda X, y: FuzzyApproximator().fit(np.ones((20, 300)), y), "1 to 256 inputs, not 300"),
        (lambda X, y: FuzzyApproximator("anfis"), "one of tuned, net2, hlm"),
        (lambda X, y: FuzzyApproximator(max_rules=0), "max_rules must be"),
        (lambda X, y: FuzzyApproximator(planes=3), "planes needs method 'hlm'"),
        (lambda X, y: FuzzyApproximator(eps=0), "eps must be"),
        (lambda X, y: FuzzyApproximator().partial_fit(X, y).explain(X), "one sample, not 20"),
        (lambda X, y: FuzzyApproximator().partial_fit(X, y).decide(X), "no NET1"),
        (lambda X, y: FuzzyApproximator(latent=True).partial_fit(X, y), "cannot start from nothing"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(*boiler(20))
