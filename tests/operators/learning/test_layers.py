"""A plant's bad week, for both models with default settings. The benchmarks use other seeds."""

import numpy as np
import pytest

from benchmarks import bench_situations as situations
from benchmarks.bench_control import closed_loop
from benchmarks.plants import dynamic_plant, lagged, measured, rmse, static_plant, wander
from streamcell import FuzzyApproximator, LocalRBF
from streamcell.operators.learning.learner import (
    CULPRIT,
    DEVIATION,
    OFF_PACE,
    QUALITY,
    REASON,
    REASONS,
    VALUE,
)
from streamcell.stream.quality import GOOD, SUSPECT

pytestmark = pytest.mark.parametrize("make", [LocalRBF, FuzzyApproximator])

SEEDS = range(2)


def taught(make, labels=120, **settings):
    plant, model = static_plant(6, labels), make(**settings)
    model.predict_learn(plant.inputs, plant.labels, plant.delay)
    return model, plant


@pytest.mark.parametrize("noises", [6, 50])
def test_a_shift_is_followed_within_four_labels(make, noises):
    assert situations.shift_left(situations.layered(make), 150, noises, range(0, 4, 2)) < 0.25


def test_so_is_one_too_small_for_any_single_label_to_show(make):
    assert situations.shift_left(situations.layered(make), 300, 3, range(0, 9, 3)) < 0.4


def test_the_error_at_a_new_set_point_is_no_shift_but_a_shift_there_is_followed(make):
    random, model = np.random.default_rng(2), make()
    inputs = random.normal(random.uniform(-1, 1, (150, 3)).repeat(20, axis=0), 0.05)
    labels = random.normal(2 * inputs[:, 0] + inputs[:, 1] ** 2 + np.sin(2 * inputs[:, 2]), 0.05)
    usual = model.predict_learn(inputs, labels)
    assert model.learners[0].unit.own["segment"] <= 2
    shifted = make().predict_learn(inputs, labels + (np.arange(3000) >= 2400))
    assert (shifted - usual)[2404] == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("start", ["fit", "file"])
def test_a_shift_is_followed_after_fit_and_from_a_file(make, start, tmp_path):
    plant, later = static_plant(4, 300, every=1), static_plant(8, 5)
    model = make().fit(plant.inputs, plant.labels)
    if start == "file":
        model.save(tmp_path / "model")
        model = make.load(tmp_path / "model")
    values = model.predict_learn(later.inputs, later.labels + 0.3, later.delay)
    assert abs(np.mean((later.truth + 0.3 - values)[situations.served_after(later, 4, 4)])) < 0.075


@pytest.mark.parametrize("fault", [name for name in situations.FAULTS if "idle" not in name])
def test_a_fault_does_no_lasting_harm(make, fault):
    assert situations.harm(situations.layered(make), situations.FAULTS[fault][0], 60, SEEDS) < 1.5


@pytest.mark.parametrize("fault", ["A label of 3.4e38", "Two labels of -9999", "An input of 3.4e38"])
def test_nor_does_one_among_the_first_labels(make, fault):
    assert situations.harm(situations.layered(make), situations.FAULTS[fault][0], 0, range(2, 6)) < 1.5


@pytest.mark.parametrize("code", [-9999, 1e20, 3.4e38])
def test_an_error_code_that_lasts_is_never_taken_for_a_reading(make, code):
    plant = static_plant(2, 130)
    inputs = plant.inputs.copy()
    inputs[2000:2200, 0] = code
    answers = served(make().new_learner(4), inputs, plant.labels)
    assert (answers[2000:2200, QUALITY] == SUSPECT).all()
    assert (answers[2000:2200, CULPRIT] == 0).all()
    assert rmse((answers[:, VALUE] - plant.truth)[2220:]) < plant.noise


def test_an_input_that_has_barely_stirred_is_believed_when_it_goes_far(make):
    random = np.random.default_rng(1)
    inputs, dose = random.normal(size=(200, 2)), np.zeros(200)
    dose[[1, 3]], dose[70:] = 1, random.uniform(12, 30, 130)
    labels = random.normal(inputs.sum(axis=1) + 2 * np.tanh(2 * dose), 0.1)
    values = make().predict_learn(np.column_stack([inputs, dose]), labels)
    assert rmse((values - labels)[90:130]) < 0.5


@pytest.mark.parametrize("first_visit", [2, 100])
def test_a_far_grade_that_is_visited_for_one_label_at_a_time_is_learned(make, first_visit):
    random, label = np.random.default_rng(0), np.arange(200 * 20) // 20
    inputs = random.normal(size=(len(label), 3))
    is_away = (label >= first_visit) & (label % 5 == 2)
    inputs[is_away, 0] += 60
    truth = 200 + 2 * inputs[:, 0] + inputs[:, 1] - 0.01 * inputs[:, 0] ** 2
    labels = np.where(np.arange(len(label)) % 20 == 10, random.normal(truth, 0.1), np.nan)
    values, deviations = make().predict_learn(inputs, labels, return_std=True)
    errors, is_later = values - truth, label > first_visit + 25
    assert rmse(errors[is_away & is_later & (label < first_visit + 50)]) < 3
    assert (np.abs(errors) < 1.96 * deviations)[~is_away & is_later].mean() > 0.9


def test_an_idle_input_that_starts_is_learned(make):
    plant, end = situations.idle_input_starts(static_plant(0, 140), 100)
    errors = make().predict_learn(plant.inputs, plant.labels, plant.delay) - plant.truth
    assert rmse(errors[situations.served_after(plant, end + 10, end + 25)]) < plant.noise


def test_values_from_a_frozen_input_or_across_an_outage_are_not_good(make):
    sensor = situations.layered(make)
    assert situations.wrong_and_good(sensor, "frozen", range(1)) <= 0.05
    assert situations.wrong_and_good(sensor, "outage", range(1)) == 0


@pytest.mark.parametrize("kind", ["set points", "compressed"])
def test_a_healthy_plant_is_good(make, kind):
    assert situations.good_when_healthy(situations.layered(make), kind, range(1)) >= 0.98


def test_a_frozen_input_is_named_and_an_unused_one_costs_nothing(make):
    model, plant = taught(make)
    learner, rows = model.learners[0], plant.inputs[:-31:-1].copy()
    rows[:, 3] = np.nan
    assert model.qualities(rows[:1])[0] == "good"
    rows[:, 1] = rows[0, 1]
    last = learner.advance(rows, np.empty((30, learner.context_width)), np.empty((0, 4)))[-1]
    assert (last[QUALITY], last[CULPRIT]) == (SUSPECT, 1)
    assert "stood still" in REASONS[int(last[REASON])]


def test_the_deviation_grows_with_the_distance_from_the_data(make):
    queries = [[temperature, 50, 4, 100] for temperature in (80, 85, 90, 300)]
    values, deviations = taught(make)[0].predict(queries, return_std=True)
    assert (np.diff(deviations) > 0).all()
    assert (np.abs(values - 20 - 0.5 * (np.array(queries)[:, 0] - 80)) < 3 * deviations).all()


def test_no_value_passes_a_bound_at_which_labels_pile_up(make):
    wind = np.random.default_rng(0).uniform(-0.1, 1, 300)
    assert make().partial_fit(wind, 2000 * np.maximum(wind, 0)).predict(np.linspace(-1, 0, 20)).min() >= 0


def test_ranges_bound_the_value_and_mark_the_input(make):
    model, _ = taught(make, input_range={0: [70, 84]}, output_range=[19.8, 20.2])
    assert model.predict([[78, 50, 4, 100], [82, 50, 4, 100]]).tolist() == [19.8, 20.2]
    assert model.qualities([[85, 50, 4, 100]])[0] == "suspect"


def test_dead_times_gains_and_idle_tags_are_found(make):
    (plant, responses), model = dynamic_plant(1, 200, 40, tags=15), make()
    model.predict_learn(plant.inputs, plant.labels, plant.delay)
    effects = list(model.effects().values())
    assert [effect.is_used for effect in effects] == [True] * 3 + [False] * 12
    for effect, true in zip(effects, responses, strict=False):
        assert effect.gain == pytest.approx(true.gain, rel=0.1)
        assert effect.dead_time == pytest.approx(true.dead_time, rel=0.2, abs=2)
    moved = plant.inputs[-1] + np.outer([0, 0.5], np.arange(15) == 1)
    assert np.diff(model.predict(moved, horizon=1000)) == pytest.approx(0.5 * responses[1].gain, rel=0.1)


@pytest.mark.parametrize("rows", [200, 150_000])
def test_only_inputs_that_never_move_on_their_own_have_an_unknown_gain(make, rows):
    random, model = np.random.default_rng(0), make()
    inputs = random.random((rows, 5))
    inputs[:, 3], inputs[:, 4] = random.normal(inputs[:, 2], 1e-4), 7
    model.predict_learn(inputs, random.normal(3 * inputs[:, 0] + inputs[:, 2], 0.1))
    assert [effect.is_unexcited for effect in model.effects().values()] == [False, False, True, True, True]


@pytest.mark.parametrize("seed", [2, 4, 16])
def test_where_an_idle_input_has_gone_no_value_is_good_until_labels_were_predicted_there(make, seed):
    plant, _ = situations.idle_input_starts(static_plant(500 + seed, 85), 60)
    inputs = plant.inputs.copy()
    inputs[1310:1320] = inputs[1100:1110]
    values, qualities = situations.layered(make)(plant._replace(inputs=inputs))
    is_good = qualities == GOOD
    # Its first two rows cannot be told from a spike.
    assert not is_good[1202:1310].any()
    assert is_good[1313:1320].all()
    assert is_good[1500:].mean() > 0.95
    assert np.abs(values - plant.truth)[1323:][is_good[1323:]].max() < 10 * plant.noise


@pytest.mark.parametrize("jitter", [0, 1e-6])
def test_first_labels_that_repeat_do_not_make_all_later_ones_wild(make, jitter):
    random, model = np.random.default_rng(0), make(dynamics="off")
    rows = random.normal(size=(64, 4))
    rows[:, 3] = rows[:, 0] + 0.3 * rows[:, 3]
    rows[:6] = random.normal(rows[[0, 0, 0, 0, 1, 1]], jitter)
    model.predict_learn(rows[:, :3], rows[:, 3])
    assert model.learners[0].labels_learned > (40 if jitter else 60)


@pytest.mark.parametrize(("level", "noise", "is_grade"), [(25, 0.1, True), (25, 0, False), (0.5, 0.1, False)])
def test_a_plant_that_runs_steadily_at_far_inputs_is_told_from_one_that_is_down(make, level, noise, is_grade):
    random = np.random.default_rng(0)
    inputs, is_away = wander(random, 1400, 0.9, 2), np.arange(1400) >= 1000
    inputs[is_away, 0] += 40
    labels = measured(random, 20 + 0.1 * inputs[:, 0], 0.1, 10)
    labels[1000::10] = random.normal(level, noise, 40)
    answers = served(make().new_learner(2), inputs, labels)[1250:]
    assert np.mean(answers[:, QUALITY] == GOOD) == pytest.approx(float(is_grade), abs=0.1)
    assert np.median(answers[:, VALUE]) == pytest.approx(level, abs=0.15)


def test_a_stated_gain_holds_whatever_the_labels_show(make):
    model, plant = taught(make, gains={0: [-2, -0.1]})
    assert (model.extras(plant.inputs[::50])["gains"][:, 0] <= -0.1 + 1e-9).all()
    assert model.effects()[0].is_against_stated


def test_a_stated_gain_keeps_a_loop_off_its_limits_after_a_misleading_history(make):
    error, at_limit, operators = closed_loop(make(gains={0: [-2, -0.5]}), 5, is_misleading=True)
    assert at_limit == 0
    assert error < operators


def test_a_ramp_spreads_a_shift(make):
    steps = []
    for ramp in (0, 60):
        plant, model = static_plant(6, 130), make(ramp=ramp)
        labels = plant.labels + 0.6 * (np.arange(len(plant.labels)) >= 2400)
        errors = (model.predict_learn(plant.inputs, labels, plant.delay) - plant.truth)[2400:]
        steps.append(np.abs(np.diff(errors)).max())
        assert errors[-1] == pytest.approx(0.6, abs=0.1)
    assert steps[1] < 0.1 * steps[0]


def good_and_wrong(answers, truth, noise):
    return np.mean((answers[:, QUALITY] == GOOD) & (np.abs(answers[:, VALUE] - truth) > 10 * noise))


def served(learner, inputs, labels, times=None):
    """Each label is known at once."""
    rows = np.flatnonzero(~np.isnan(labels))
    schedule = np.column_stack([rows + 1, rows, labels[rows], np.full(len(rows), np.nan)])
    return learner.advance(inputs, np.empty((len(inputs), learner.context_width)), schedule, times)


def test_rare_upsets_at_an_extreme_of_an_input_are_learned_and_not_dropped_as_wild(make):
    random = np.random.default_rng(1)
    inputs = random.normal(size=(6000, 3))
    inputs[3::400, 1] = random.normal(-4.5, 0.2, 15)
    truth = 20 + inputs[:, 0] + 12 * (inputs[:, 1] < -4)
    values = make().predict_learn(inputs, measured(random, truth, 0.1, 10, 3))
    assert rmse((values - truth)[-1997::400]) < 4


def test_dropped_labels_still_show_the_search_a_dead_time(make):
    random, model = np.random.default_rng(0), make()
    inputs = random.normal(size=(4000, 14))
    inputs[1200 - 9 :: 500, 0] = 7
    truth = 20 + 0.3 * lagged(inputs[:, 0], 9, 0) ** 3 / 10 + 0.1 * lagged(inputs[:, 0], 9, 0)
    model.predict_learn(inputs, measured(random, truth, 0.6, 20))
    assert model.effects()[0].dead_time == 9


def test_while_an_input_is_frozen_the_value_follows_the_labels(make):
    plant = static_plant(3, 130)
    inputs, rows = plant.inputs.copy(), np.arange(len(plant.truth))
    is_frozen = (rows >= 2000) & (rows < 2300)
    inputs[is_frozen, 0] = inputs[2000, 0]
    truth = plant.truth + is_frozen * (0.5 * (inputs[2000, 0] - plant.inputs[:, 0]) + 0.6)
    answers = served(make().new_learner(4), inputs, plant.labels + truth - plant.truth)
    assert (answers[2100:2300, QUALITY] == SUSPECT).all()
    assert rmse((answers[:, VALUE] - truth)[2100:2300]) < 0.06
    assert rmse((answers[:, VALUE] - truth)[2305:2400]) < 0.03


@pytest.mark.parametrize("step", [2, 0.5, 6])
def test_dead_times_keep_their_length_in_time_when_rows_come_at_another_pace(make, step):
    random, learner = np.random.default_rng(2), make().new_learner(2)
    inputs = wander(random, 8000, 0.97, 2)
    truth = lagged(inputs[:, 0], 18, 0) + 0.5 * inputs[:, 1]
    rows = np.append(np.arange(2000), 2000 + (step * np.arange(900)).astype(int))
    labels = np.where(rows < 2000, measured(random, truth[rows], 0.03, 10), np.nan)
    answers = served(learner, inputs[rows], labels, 60_000.0 * rows)
    assert good_and_wrong(answers[2000:], truth[rows[2000:]], 0.03) < 0.015
    assert "no longer come as often" in REASONS[int(answers[2100, REASON])]
    assert (answers[2400:, QUALITY] == GOOD).mean() > 0.97
    assert learner.effects()[0].dead_time == 18 / step


def test_uneven_scans_are_no_change_of_pace(make):
    random, (plant, _) = np.random.default_rng(0), dynamic_plant(1, 200, 20)
    times = np.cumsum(random.exponential(1000, len(plant.truth)))
    answers = served(make().new_learner(3), plant.inputs, plant.labels, times)
    assert np.mean(answers[:, REASON] == OFF_PACE) < 0.002


def test_the_deviation_after_one_label_is_about_that_label(make):
    answers = served(make().new_learner(2), np.array([[1.0, 5], [2, 7]]), np.array([30, np.nan]))
    assert 10 < answers[1, DEVIATION] < 100


def test_thirty_labels_of_noise_are_not_taken_for_signal(make):
    used, errors = [], []
    for seed in range(10):
        random, model = np.random.default_rng(seed), make()
        values = model.predict_learn(
            wander(random, 700, 0.97, 30), measured(random, np.zeros(700), 1, 20), 20
        )
        used += [effect.is_used for effect in model.effects().values()]
        errors.append(rmse(values[-40:]))
    assert np.mean(used) <= 0.05
    assert np.mean(errors) < 0.7
