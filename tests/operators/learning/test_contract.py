"""What every sample model promises, through its Python interface and through its learner."""

import copy
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest

from streamcell.operators.fuzzy.model import FuzzyApproximator
from streamcell.operators.learning.learner import (
    QUALITY,
    ROW,
    SERVED,
    VALUE,
)
from streamcell.operators.rbf.model import LocalRBF
from streamcell.stream import stored
from streamcell.stream.errors import InputError
from streamcell.stream.quality import BAD_INPUT

NAMES = ["a", "b", "c"]
MODELS = {
    "ridge": LocalRBF,
    "tuned": FuzzyApproximator,
    "hdh": partial(LocalRBF, "hdh", region_size=32),
    "qhdh": partial(LocalRBF, "qhdh", region_size=32),
}

# The published solvers copy noise and sag between nodes, so no accuracy is asked of them.
accurate = pytest.mark.parametrize("make", ["ridge", "tuned"], indirect=True)


@pytest.fixture(params=MODELS)
def make(request):
    return MODELS[request.param]


def is_published(model):
    return getattr(model, "solver", "") in ("hdh", "qhdh")


def truth(X):
    return np.sin(2 * X[:, 0]) + X[:, 1] ** 2 + 0.5 * X[:, 2]


def stream(count, seed=0, noise=0.05):
    random = np.random.default_rng(seed)
    X = random.integers(-1000, 1000, (count, 3)) / 1000  # a grid, as qhdh needs
    return X, truth(X) + noise * random.normal(size=count)


def rmse(values, labels):
    return np.sqrt(np.mean((values - labels) ** 2))


def as_dict(row):
    return dict(zip(NAMES, row.tolist(), strict=True))


def packed(learner):
    return stored.pack("state", 1, learner.state())


def restored(model, learner):
    return model.restore_learner(stored.unpack(packed(learner), "state", 1, "the test"))


def messy_schedule(y, seed):
    """Rows of (due, sample, label, replaces): sparse, late, out of order, and some corrected."""
    random = np.random.default_rng(seed)
    rows = []
    for sample in np.flatnonzero(random.random(len(y)) < 0.7):
        due = sample + 1 + random.integers(40)
        if random.random() < 0.05:
            rows += [(due, sample, y[sample] + 0.5, np.nan), (due + 25, sample, y[sample], y[sample] + 0.5)]
        else:
            rows.append((due, sample, y[sample], np.nan))
    return np.array(sorted((row for row in rows if row[0] <= len(y)), key=lambda row: row[0]))


def drive(learner, X, schedule, cuts=(), between=lambda learner: learner):
    contexts = np.empty((len(X), learner.context_width))
    answers = []
    for start, stop in zip([0, *cuts], [*cuts, len(X)], strict=True):
        part = schedule[(schedule[:, 0] > start) & (schedule[:, 0] <= stop)] - [start, 0, 0, 0]
        answers.append(learner.advance(X[start:stop], contexts[:stop], part))
        learner = between(learner)
    return np.concatenate(answers), contexts, learner


class TestLearning:
    @accurate
    def test_a_stream_is_learned(self, make):
        X, y = stream(1500)
        assert rmse(make().predict_learn(X, y)[-500:], y[-500:]) < 0.12

    @accurate
    def test_a_table_is_learned(self, make):
        model, (X, _) = make().fit(*stream(600)), stream(200, seed=1)
        assert rmse(model.predict(X), truth(X)) < 0.1
        assert model.score(X, truth(X)) > 0.98

    def test_fit_forgets(self, make):
        X, y = stream(200)
        np.testing.assert_array_equal(make().fit(X, -y).fit(X, y).predict(X), make().fit(X, y).predict(X))

    def test_no_prediction_has_seen_its_label(self, make):
        X, y = stream(300)
        changed = y + 0.1 * (np.arange(300) >= 200)
        first, second = (make().predict_learn(X, labels, delay=7) for labels in (y, changed))
        np.testing.assert_array_equal(first[:208], second[:208])
        assert first[208] != second[208]

    def test_a_repeated_point_gives_its_mean(self, make):
        model = make().partial_fit(np.ones((500, 2)), np.tile([9.0, 11.0], 250))
        assert model.predict([[1, 1]])[0] == pytest.approx(10, abs=0.25)
        assert model.learners[0].parts <= 2

    @pytest.mark.parametrize("count", [0, 1, 2, 200])
    def test_constant_and_collinear_inputs(self, make, count):
        x = np.random.default_rng(0).normal(size=201)
        X = np.column_stack([np.full(201, 3.0), x, 2 * x])
        model = make().partial_fit(X[:count], x[:count])
        assert np.isfinite(model.predict(X[200:])[0]) == (count > 0)
        assert model.qualities(X[200:])[0] == ("good" if count == 200 else "warming_up")

    @accurate
    def test_units_change_nothing(self, make):
        X, y = stream(800)
        plain = make().predict_learn(X, y)
        converted = make().predict_learn(X * [1e5, 1, 1e-4] + [1e5, 273.15, 0], 1000 * y + 273.15)
        assert rmse((converted[1:] - 273.15) / 1000, plain[1:]) < 0.2 * rmse(plain[80:], y[80:])

    def test_a_far_query_is_bounded_and_flagged(self, make):
        X, y = stream(600)
        model = make().partial_fit(X, y)
        far = np.array([[30.0, 0, 0], [0, 0, -30], [1e90, -1e90, 1e90]])
        assert np.all(np.abs(model.predict(far) - y.mean()) < 2 * np.ptp(y))
        assert set(model.qualities(far)) == {"extrapolating"}
        assert np.mean(model.qualities(stream(200, seed=1)[0]) == "good") > 0.95

    def test_a_valve_that_never_moved_moves(self, make):
        X, y = stream(2000)
        model = make().partial_fit(np.column_stack([X, np.full(2000, 40.0)]), y)
        moved = np.column_stack([X[:20], np.full(20, 55.0)])
        assert np.all(np.abs(model.predict(moved) - y.mean()) < np.ptp(y))
        assert set(model.qualities(moved)) == {"extrapolating"}

    def test_a_wild_label_is_held_and_a_lasting_shift_is_learned(self, make):
        X, y = stream(900)
        y = 8.5 + 0.1 * y + 3.5 * (np.arange(900) >= 600)
        wild, absent = y.copy(), y.copy()
        wild[400], absent[400] = 85.0, np.nan
        model = make()
        values = model.predict_learn(X, wild)
        np.testing.assert_array_equal(values, make().predict_learn(X, absent))
        assert model.learners[0].labels_learned == 899
        assert is_published(model) or rmse(values[-100:], y[-100:]) < 0.3

    def test_a_wild_label_is_held_straight_after_fit(self, make):
        X, y = stream(200)
        assert make().fit(X, y).partial_fit(X[:1], [85]).learners[0].labels_held == 1


class TestInterface:
    def test_predicting_changes_nothing(self, make):
        X, y = stream(300)
        model = make().partial_fit(pd.DataFrame(X, columns=NAMES), y)
        before = packed(model.learners[0])
        model.predict(X), model.qualities(X), model.predict_one(as_dict(X[0]))
        assert packed(model.learners[0]) == before

    def test_a_batch_equals_a_loop(self, make):
        X, y = stream(700)
        model, values = make(), []
        for row, label in zip(X, y, strict=True):
            values.append(model.predict_one(as_dict(row)))
            model.learn_one(as_dict(row), label)
        assert values[0] is None
        np.testing.assert_array_equal(np.array(values, dtype=float), make().predict_learn(X, y))
        np.testing.assert_array_equal(model.predict(X), make().partial_fit(X, y).predict(X))

    def test_waiting_labels_cross_calls_and_files(self, make, tmp_path):
        X, y = stream(500)
        model, values = make(), []
        for rows in np.split(np.arange(500), [0, 1, 10, 11, 140, 141, 333]):
            values.append(model.predict_learn(X[rows], y[rows], delay=30))
            model.save(tmp_path / "model")
            model = make().load(tmp_path / "model")
        np.testing.assert_array_equal(np.concatenate(values), make().predict_learn(X, y, delay=30))

    def test_copies_are_independent(self, make):
        X, y = stream(300)
        model = make().partial_fit(X[:150], y[:150])
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        values = model.predict_learn(X[150:], y[150:])
        for other in copies:
            np.testing.assert_array_equal(other.predict_learn(X[150:], y[150:]), values)

    def test_fields_are_found_by_name(self, make):
        X, y = stream(200)
        frame = pd.DataFrame(X, columns=NAMES)
        model = make().fit(frame, pd.Series(y))
        values = model.predict(X)
        np.testing.assert_array_equal(model.predict(frame[["c", "a", "b"]].assign(note="text")), values)
        np.testing.assert_array_equal(model.predict(frame.to_dict("records")), values)
        assert model.predict_one({"note": "text", **dict(reversed(as_dict(X[0]).items()))}) == values[0]
        with pytest.raises(InputError, match="'b' is missing"):
            model.predict(frame[["a", "c"]])
        with pytest.raises(InputError, match="'b' is missing"):
            model.learn_one({"a": 1.0, "c": 1.0}, 1.0)
        with pytest.raises(InputError, match="'b' must be numbers"):
            model.predict_one({"a": 1.0, "b": "open", "c": 1.0})

    def test_the_rows_and_columns_of_a_data_frame_keep_their_names(self, make):
        X, y = stream(200)
        frame, model = pd.DataFrame(X, columns=NAMES), make()
        for (_, row), label in zip(frame.iterrows(), y, strict=True):
            model.learn_one(row, label)
        assert model.predict_one(frame.iloc[0][::-1]) == model.predict(X[:1])[0]
        named = make().fit(frame, pd.Series(y, name="purity"))
        assert (named.target_names, named.predict(X).shape, named.n_features_in_) == (["purity"], (200,), 3)

    def test_masked_values_and_those_that_pandas_lacks_are_missing(self, make):
        X, y = stream(100)
        model = make().partial_fit(pd.DataFrame(X, columns=NAMES), np.ma.masked_greater(y, 1))
        assert model.learners[0].labels_learned == np.count_nonzero(y <= 1)
        assert model.qualities(np.ma.masked_equal([[0, 0.5, 0]], 0.5))[0] == "bad_input"
        model.learn_one(as_dict(X[0]), pd.NA)
        assert model.predict_one({"a": pd.NA, "b": 0, "c": 0}) is None

    def test_a_score_leaves_out_what_is_not_a_number(self, make):
        X, y = stream(100)
        model = make().fit(X, y)
        assert model.score(X, np.append(np.inf, y[1:])) == model.score(X[1:], y[1:])
        assert model.score(X, np.ones(100)) == 0

    def test_a_wrong_setting_is_named(self, make):
        for name in make().get_params():
            for value in ("no", -1, np.nan, [], np.arange(2), 10**400):
                with pytest.raises(InputError, match=f"^{name} must be"):
                    make().set_params(**{name: value})

    def test_any_numeric_array_is_taken(self, make):
        X, y = stream(200)
        whole = np.round(X * 100).astype(np.int32)
        values = make().predict_learn(whole.astype(float), y)
        frozen = np.asfortranarray(whole)
        frozen.flags.writeable = False
        for table in (frozen, np.repeat(whole, 2, axis=1)[:, ::2], whole.tolist()):
            np.testing.assert_array_equal(make().predict_learn(table, y), values)

    def test_several_targets_equal_one_model_each(self, make):
        X, y = stream(300)
        labels = pd.DataFrame({"first": y, "second": np.where(np.arange(300) % 3, np.nan, -y)})
        model = make()
        values = model.predict_learn(pd.DataFrame(X, columns=NAMES), labels, delay=2)
        for column, name in enumerate(labels):
            np.testing.assert_array_equal(values[:, column], make().predict_learn(X, labels[name], delay=2))
        model.learn_one(as_dict(X[0]), {"second": -y[0]})
        assert model.predict_one(as_dict(X[1])) == dict(zip(labels, model.predict(X[1:2])[0], strict=True))
        assert model.predict(X, return_std=True)[1].shape == model.qualities(X).shape == (300, 2)

    @pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e308, None])
    def test_what_is_not_a_number_is_never_learned(self, make, bad):
        X, y = stream(300)
        spoiled_X, spoiled_y, absent = X.astype(object), y.astype(object), y.copy()
        spoiled_X[[0, 100], 1], spoiled_y[[1, 200]], absent[[0, 1, 100, 200]] = bad, bad, np.nan
        model = make()
        values, gaps = model.predict_learn(spoiled_X, spoiled_y), X.copy()
        gaps[[0, 100]] = np.nan
        np.testing.assert_array_equal(values, make().predict_learn(gaps, absent))
        assert np.flatnonzero(np.isnan(values)).tolist() == [0, 1, 2, 100]
        assert model.learners[0].labels_learned == 296
        assert model.qualities(spoiled_X[:1])[0] == "bad_input"
        assert np.isfinite(make().fit(spoiled_X, spoiled_y).predict(X)).all()

    @pytest.mark.parametrize(
        ("mistake", "message"),
        [
            (lambda model, X, y: model.predict(X[:, :2]), "3 input"),
            (lambda model, X, y: model.partial_fit(X, y[:-1]), "100 row"),
            (lambda model, X, y: model.partial_fit(X, np.column_stack([y, y])), "1 target"),
            (lambda model, X, y: model.partial_fit(X, ["high"] * 100), "must be numbers"),
            (lambda model, X, y: model.predict_learn(X, y, delay=-1), "delay"),
            (lambda model, X, y: model.fit(X, np.nan * y), "there is none"),
            (lambda model, X, y: model.score(X, y[:50]), "100 row"),
            (lambda model, X, y: model.predict_one(dict.fromkeys(NAMES, (1, 2))), "must be a column"),
            (lambda model, X, y: model.predict_one(dict.fromkeys(NAMES, np.datetime64("2020"))), "dates"),
            (lambda model, X, y: model.learn_one(as_dict(X[0]), 10**400), "must be numbers"),
            (lambda model, X, y: model.set_params(depth=3), "no setting 'depth'"),
            (lambda model, X, y: model.save("no/such/folder"), "cannot write"),
        ],
    )
    def test_a_mistake_is_named_and_loses_nothing(self, make, mistake, message):
        X, y = stream(100)
        model = make().partial_fit(pd.DataFrame(X, columns=NAMES), y)
        before = packed(model.learners[0])
        with pytest.raises(InputError, match=message):
            mistake(model, X, y)
        assert packed(model.learners[0]) == before

    def test_a_bad_file_is_refused_by_name(self, make, tmp_path):
        path = tmp_path / "plant.model"
        make().partial_fit(*stream(100)).save(path)
        whole, content = path.read_bytes(), stored.load(path, make().kind, make().version)
        for data in (
            whole[:-9],
            stored.pack(make().kind, make().version + 1, content),
            stored.pack("checkpoint", 1, content),
            stored.pack(make().kind, make().version, content | {"learners": [{}]}),
        ):
            path.write_bytes(data)
            with pytest.raises(InputError, match=r"plant\.model"):
                make().load(path)

    @accurate
    def test_in_scikit_learn(self, make):
        from sklearn.base import clone, is_regressor
        from sklearn.model_selection import cross_val_score
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        X, y = stream(300)
        pipeline = make_pipeline(StandardScaler(), make()).set_output(transform="pandas")
        assert is_regressor(pipeline)
        assert cross_val_score(pipeline, X, y, cv=2).min() > 0.9
        assert not clone(make().fit(X, y)).learners

    def test_in_river(self, make):
        X, y = stream(400)
        model = make()
        from river import evaluate, metrics, preprocessing

        score = evaluate.progressive_val_score(zip(map(as_dict, X), y, strict=True), model, metrics.RMSE())
        assert score.get() == pytest.approx(rmse(make().predict_learn(X, y)[1:], y[1:]))
        assert not (preprocessing.StandardScaler() | model).clone()[-1].learners


class TestLearner:
    def test_contexts_hold_row_value_and_inputs(self, make):
        X, y = stream(100)
        X[50, 0] = np.inf
        answers, contexts, learner = drive(make().new_learner(3), X, messy_schedule(y, 0))
        np.testing.assert_array_equal(contexts[:, ROW], np.arange(100))
        np.testing.assert_array_equal(contexts[:, SERVED], answers[:, VALUE])
        np.testing.assert_array_equal(contexts[:50, learner.inputs_at :][:, :3], X[:50])
        assert answers[50, QUALITY] == BAD_INPUT

    @pytest.mark.parametrize("seed", range(2))
    def test_any_division_into_calls_and_any_restore_change_nothing(self, make, seed):
        X, y = stream(1500, seed)
        model, schedule = make(), messy_schedule(y, seed)
        whole, _, learner = drive(model.new_learner(3), X, schedule)
        assert rmse(whole[-300:, VALUE], y[-300:]) < (y.std() if is_published(model) else 0.2)
        one_by_one, _, _ = drive(model.new_learner(3), X, schedule, range(1, 1500))
        np.testing.assert_array_equal(one_by_one, whole)
        # Cuts this close together fall inside refits too.
        cuts = np.sort(np.random.default_rng(seed).integers(1500, size=60)).tolist()
        answers, _, last = drive(model.new_learner(3), X, schedule, cuts, lambda each: restored(model, each))
        np.testing.assert_array_equal(answers, whole)
        assert packed(last) == packed(learner)

    def test_a_query_is_the_next_answer(self, make):
        X, y = stream(400)
        _, _, learner = drive(make().new_learner(3), X[:399], messy_schedule(y[:399], 0))
        asked = learner.query(X[390:])[-1]
        answered = learner.advance(X[399:], np.empty((1, learner.context_width)), np.empty((0, 4)))
        np.testing.assert_array_equal(asked, answered[0])

    def test_a_correction_undoes_a_wrong_label(self, make):
        X, y = stream(300)
        prompt = np.column_stack([np.arange(1, 301), np.arange(300), y, np.full(300, np.nan)])
        wrong = prompt.copy()
        wrong[280:290, 2] += 0.5
        corrections = np.column_stack([np.full(10, 300), np.arange(280, 290), y[280:290], wrong[280:290, 2]])
        right, uncorrected, corrected = (
            drive(make().new_learner(3), X, schedule)[2].query(X[280:290])[:, VALUE]
            for schedule in (prompt, wrong, np.concatenate([wrong, corrections]))
        )
        assert rmse(corrected, right) < 0.5 * rmse(uncorrected, right)

    @accurate
    def test_a_label_may_average_a_window(self, make):
        X, _ = stream(200)
        X = np.repeat(X, 4, axis=0) + np.random.default_rng(1).normal(0, 0.01, (800, 3))
        learner = make().new_learner(3)
        contexts = np.empty((4, learner.context_width))
        for window in np.split(X, 200):
            learner.advance(window, contexts, np.empty((0, 4)))
            label = np.array([[0, 0, truth(window).mean(), np.nan, len(window)]])
            learner.advance(np.empty((0, 3)), contexts.mean(axis=0, keepdims=True), label)
        assert learner.labels_learned == 200
        assert rmse(learner.query(X)[:, VALUE], truth(X)) < 0.2

    def test_a_key_with_ten_samples_costs_kilobytes(self, make):
        """That includes each input's history, checks and channel."""
        for n_inputs, most in ((3, 24_000), (100, 200_000)):
            X = np.random.default_rng(0).normal(size=(10, n_inputs))
            learner = make().partial_fit(X, X[:, 0]).learners[0]
            assert max(learner.nbytes, len(packed(learner))) < most

    def test_adopted_learners_make_a_model_file(self, make, tmp_path):
        X, y = stream(200)
        _, _, learner = drive(make().new_learner(3), X, messy_schedule(y, 0))
        make().adopt([learner], NAMES, ["y"]).save(tmp_path / "model")
        model = make().load(tmp_path / "model")
        assert (model.input_names, model.target_names) == (NAMES, ["y"])
        np.testing.assert_array_equal(model.predict(X), learner.query(X)[:, VALUE])
