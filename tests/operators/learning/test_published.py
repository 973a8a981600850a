"""The guard of the published methods."""

import numpy as np

from streamcell.operators.learning.published import (
    ACCEPTED,
    CONFIRMED,
    HELD,
    HELD_CONTEXT,
    HELD_COUNT,
    prime,
    screen,
)

USUAL = (8.5 + np.random.default_rng(0).normal(0, 0.1, 50)).tolist()


def verdicts(labels, served=8.5, guard=None, rows=None):
    guard = np.zeros(HELD_CONTEXT + 3) if guard is None else guard
    pairs = zip(rows or range(len(labels)), labels, strict=True)
    return [screen(guard, np.array([row, served, 0.0]), float(label)) for row, label in pairs], guard[
        HELD_COUNT
    ]


def test_a_lone_wild_label_is_held_and_counted():
    assert verdicts([*USUAL, 85, 8.5]) == ([ACCEPTED] * 50 + [HELD, ACCEPTED], 1)


def test_the_next_label_confirms_a_shift():
    assert verdicts([*USUAL, 12, 12.1, 12]) == ([ACCEPTED] * 50 + [HELD, CONFIRMED, ACCEPTED], 0)


def test_a_label_that_errs_otherwise_or_later_confirms_nothing():
    assert verdicts([*USUAL, 85, -200, 8.5, -200])[0][50:] == [HELD, HELD, ACCEPTED, HELD]


def test_a_correction_does_not_confirm_the_label_that_it_replaces():
    assert CONFIRMED not in verdicts([*USUAL, 85, 80], rows=[*range(51), 50])[0]


def test_wild_labels_that_keep_coming_are_learned():
    assert verdicts([*USUAL, *[*USUAL[:9], 85] * 20])[1] == 5


def test_rare_events_among_constant_labels_are_learned():
    assert verdicts([*[0] * 99, 1] * 10, served=0.0)[1] == 1


def test_a_primed_guard_judges_its_first_label():
    guard = np.zeros(HELD_CONTEXT + 3)
    prime(guard, np.array(USUAL), 0.01)
    assert verdicts([85, 8.6], guard=guard)[0] == [HELD, ACCEPTED]
