"""Each kernel of tuned rules against plain NumPy."""

import numpy as np
import pytest

from streamcell.operators.fuzzy import descent, history
from streamcell.operators.fuzzy.firing import (
    HIGH,
    HIGH_STEEPNESS,
    LOW,
    LOW_STEEPNESS,
    PARTS,
    SLOPE,
    from_table,
    to_table,
)
from streamcell.operators.fuzzy.growth import grow, prune, single_rule
from streamcell.operators.fuzzy.scaling import find_frame, reframed, to_points


def random_rules(count, inputs, random):
    rules = np.zeros((count, inputs + 1, PARTS))
    rules[:, :-1, LOW] = random.normal(size=(count, inputs))
    rules[:, :-1, HIGH] = rules[:, :-1, LOW] + random.uniform(0.2, 1, (count, inputs))
    rules[:, :-1, LOW_STEEPNESS : HIGH_STEEPNESS + 1] = random.uniform(0.5, 2, (count, inputs, 2)) / inputs
    rules[:, :, SLOPE] = random.normal(size=(count, inputs + 1))
    return rules


def reference(rules, points):
    parts, z = rules[:, :-1], points[:, None].astype(float)
    below, above = np.maximum(parts[..., LOW] - z, 0), np.maximum(z - parts[..., HIGH], 0)
    distances = (parts[..., LOW_STEEPNESS] * below**2 + parts[..., HIGH_STEEPNESS] * above**2).sum(axis=2)
    weights = 2.0 ** (distances.min(axis=1, keepdims=True) - distances)
    weights /= weights.sum(axis=1, keepdims=True)
    return (weights * (points @ parts[..., SLOPE].T + rules[:, -1, SLOPE])).sum(axis=1), weights


@pytest.mark.parametrize(("count", "inputs"), [(1, 1), (5, 3), (16, 16), (17, 2), (40, 100)])
def test_firing_follows_the_formula(count, inputs):
    random = np.random.default_rng(count)
    rules, points = random_rules(count, inputs, random), random.normal(0, 3, (50, inputs)).astype(np.float32)
    values, weights = reference(rules, points)
    np.testing.assert_array_equal(from_table(to_table(rules, np.float64), count), rules)
    np.testing.assert_allclose(descent.evaluate(rules, points), values, atol=1e-3 * np.abs(values).max())
    np.testing.assert_allclose(descent.fire(rules, points)[1], weights, atol=1e-4)
    np.testing.assert_array_equal(descent.assign(rules, points)[1], weights.argmax(axis=1))


def test_a_first_step_moves_every_number_downhill():
    random = np.random.default_rng(0)
    rules, points = random_rules(18, 2, random), random.normal(size=(32, 2)).astype(np.float32)
    targets = (reference(rules, points)[0] + random.normal(0, 5, 32)).astype(np.float32)
    moves = descent.tune(rules, points, targets, 32, np.inf) - rules
    centres = (rules + moves)[:, :-1, -1]

    def loss(place, step):
        moved = rules.copy()
        moved[place] += step
        if place[2] == SLOPE:
            moved[place[0], -1, SLOPE] -= step * centres[place[:2]]
        return np.mean((reference(moved, points)[0] - targets) ** 2)

    slopes = {
        place: (loss(place, 1e-5) - loss(place, -1e-5)) / 2e-5 for place in np.ndindex(18, 2, SLOPE + 1)
    }
    clear = [place for place, slope in slopes.items() if abs(slope) > 0.02]
    assert {place[2] for place in clear} == set(range(SLOPE + 1))
    assert all(moves[place] * slopes[place] < 0 for place in clear)


def test_rules_mean_the_same_in_another_frame():
    random = np.random.default_rng(0)
    inputs, rules = random.uniform(5, 9, (200, 3)), random_rules(6, 3, random)
    old, new = find_frame(inputs), find_frame(np.concatenate([inputs, 3 * inputs]))
    values = descent.evaluate(reframed(rules, old, new), to_points(inputs, new))
    np.testing.assert_allclose(values, descent.evaluate(rules, to_points(inputs, old)), atol=5e-3)


def test_a_rule_is_split_on_the_input_that_bends():
    points = np.random.default_rng(0).normal(size=(400, 5)).astype(np.float32)
    rules = grow(single_rule(np.zeros(6)), points, np.abs(points[:, 3]) - np.float32(0.8), 2)
    assert np.argwhere(rules[:, :, LOW_STEEPNESS : HIGH_STEEPNESS + 1]).tolist() == [[0, 3, 1], [1, 3, 0]]


def test_pruning_drops_only_what_does_not_matter():
    random = np.random.default_rng(0)
    rules, points = random_rules(3, 2, random), random.normal(size=(500, 2)).astype(np.float32)
    rules[2, 0, LOW : HIGH + 1] = 30  # never fires
    rules[0, 1, LOW], rules[1, 0, SLOPE] = -30, 1e-5
    pruned = prune(rules, points, 1e-8)
    assert len(pruned) == 2
    assert np.argwhere(pruned[:, :-1, LOW_STEEPNESS : SLOPE + 1] == 0).tolist() == [[0, 1, 0], [1, 0, 2]]


def test_the_history_keeps_the_latest_labels_and_a_spread_of_older_ones():
    kept, ledger = history.with_room(history.new_history(1), history.CAPACITY), np.zeros(history.LEDGER_SIZE)
    for row in range(20_000):
        history.remember(kept, ledger, float(row), np.array([float(row)]), -float(row))
    rows = np.sort(kept[:, 0])
    np.testing.assert_array_equal(kept, kept[:, :1] * [1, -1, 1])
    np.testing.assert_array_equal(rows[history.RECENT :], np.arange(20_000 - history.RECENT, 20_000))
    assert np.histogram(rows[: history.RECENT], 4, (0, 18_000))[0].min() > 300
