"""NET2, and HLM with its clustering, cutting, fusion and membership."""

import numpy as np
import pytest

from streamcell import FuzzyApproximator
from streamcell.operators.fuzzy.published.boxes import choose_cut, cluster_planes, cut_boxes, fuse, penalties
from streamcell.operators.fuzzy.published.hlm import Hlm
from streamcell.operators.fuzzy.published.layers import misses_of
from streamcell.operators.fuzzy.published.net2 import Net2, cluster_by_error

UNIT = np.array([[0.0, 0, 0], [1, 1, 1]])


def roof(count, seed=0):
    X = np.random.default_rng(seed).uniform(0, 1, (count, 2))
    return X, 2 * np.abs(X[:, 0] - 0.5) + 0.3 * X[:, 1]


def inside(points, box):
    return ((points >= box[0]) & (points <= box[1])).all(axis=1)


class TestNet2:
    def test_linear_data_collapses_to_one_plane(self):
        X, _ = roof(200)
        y = 5 + 3 * X[:, 0] - 2 * X[:, 1]
        model = FuzzyApproximator("net2").fit(X, y)
        assert str(model.rules()) == "[Always, y = 5 + 3 * x0 - 2 * x1.]"
        np.testing.assert_allclose(model.predict(X), y)

    @pytest.mark.parametrize("eps", [0.1, 0.001])
    def test_every_row_ends_within_eps_of_its_plane(self, eps):
        X, y = roof(300)
        X[:40] = X[0]  # one point with many labels
        clusters = cluster_by_error(X, y, eps)
        assert sorted(np.concatenate([rows for _, rows in clusters])) == list(range(300))
        assert all(np.abs(misses_of(plane[None], X[rows], y[rows])).max() <= eps for plane, rows in clusters)

    @pytest.mark.parametrize(
        ("membership", "shape"),
        [
            ("rectangle", lambda away: away <= 1),
            ("triangle", lambda away: np.maximum(1 - away, 0)),
            ("gaussian", lambda away: np.exp(-(away**2) / 2)),
        ],
    )
    def test_the_value_is_the_fuzzy_or(self, membership, shape):
        random = np.random.default_rng(0)
        planes, peaks, (X, _) = random.uniform(0, 0.6, (20, 3)), random.uniform(0, 1, 20), roof(300)
        memberships = shape(np.abs(X @ planes[:, :2].T + planes[:, 2] - peaks) / 0.01)
        values, _, is_outside = Net2(UNIT, planes, peaks, 0.01, membership).answer(X)
        np.testing.assert_allclose(values, (peaks * memberships).max(axis=1), atol=1e-12)
        assert is_outside[memberships.max(axis=1) < 0.01].all()
        assert 0 < is_outside.mean() < 1


class TestCutting:
    def test_the_papers_first_example(self):
        """d = (3, 11), and a cut on the second axis parts nothing."""
        first = np.array([[0.0, -50], [0, -40], [0, 40], [0, 50]])
        second = first + np.array([3, 11])
        assert choose_cut(first, second, "cshl") == (0, 1.5)
        assert choose_cut(first, second, "arc") == (1, 5.5)

    def test_the_papers_second_example(self):
        """d = (5, 5.5) and tau = (1.285, 1)."""
        first = np.column_stack([np.repeat([-13.0, 187], [187, 13]) / 10, np.tile([-9.0, -1, 1, 9], 50)])
        second = np.tile([5, 5.5], (100, 1))
        np.testing.assert_allclose(second.mean(axis=0) - first.mean(axis=0), [5, 5.5])
        purities = (first <= [2.5, 2.75]).mean(axis=0)
        np.testing.assert_allclose(penalties(purities) * [5, 5.5], [6.425, 5.5])
        assert [choose_cut(first, second, cutting)[0] for cutting in ("cshl", "arc")] == [0, 1]

    def test_with_no_useful_axis_cshl_cuts_as_arc(self):
        first = np.array([[-50.0, -50], [50, 50]])
        assert choose_cut(first, first + np.array([3, 11]), "cshl") == (1, 5.5)

    @pytest.mark.parametrize("cutting", ["cshl", "arc"])
    def test_boxes_are_pure_and_cover_every_row_before_and_after_fusion(self, cutting):
        X, _ = roof(400)
        owners = (3 * X[:, 0] * X[:, 1] + (np.arange(400) % 23 == 0)).astype(np.intp)
        cut = cut_boxes(X, owners, cutting)
        fused = fuse(*cut)
        assert len(fused[0]) < len(cut[0])
        for boxes, labels in (cut, fused):
            holds = np.array([inside(X, box) for box in boxes])
            assert (holds.sum(axis=0) == 1).all()
            np.testing.assert_array_equal(labels[holds.argmax(axis=0)], owners)

    def test_points_that_coincide_or_share_a_centre_end_the_cutting(self):
        X = np.array([[0.0, 0], [1, 1], [0, 1], [1, 0], [1, 0], [1, 0], [0, 1], [0, 1]])
        boxes, labels = cut_boxes(X, np.array([0, 0, 1, 1, 1, 0, 1, 0]), "cshl")
        assert sorted(zip(boxes[:, 0].tolist(), labels, strict=True)) == [
            ([0, 0], 0), ([0, 1], 1), ([1, 0], 1), ([1, 1], 0),
        ]  # fmt: skip


class TestHlm:
    def test_clustering_finds_both_sides_of_a_roof(self):
        X, y = roof(400)
        y += 3 * X[:, 0]
        planes, _ = cluster_planes(X, y, 2)
        np.testing.assert_allclose(sorted(planes.tolist()), [[1, 0.3, 1], [5, 0.3, -1]], atol=0.05)

    @pytest.mark.parametrize("blend", [False, True])
    def test_the_value_follows_simpsons_membership(self, blend):
        random = np.random.default_rng(0)
        boxes, labels = np.sort(random.random((9, 2, 2)), axis=1), np.arange(9) % 3
        planes, (X, _) = random.uniform(0, 0.3, (3, 3)), roof(100)
        above, below = (
            np.clip(2 * gap, 0, 1) for gap in (X[:, None] - boxes[:, 1], boxes[:, 0] - X[:, None])
        )
        in_boxes = (1 - above - below).mean(axis=2)
        weights = (
            in_boxes.reshape(100, 3, 3).max(axis=1) if blend else np.eye(3)[labels[in_boxes.argmax(axis=1)]]
        )
        expected = np.average(X @ planes[:, :2].T + planes[:, 2], axis=1, weights=weights)
        np.testing.assert_allclose(Hlm(UNIT, planes, boxes, labels, 2, blend).answer(X)[0], expected)

    def test_the_search_chooses_the_planes_on_validation_rows(self):
        X, y = roof(500)
        assert FuzzyApproximator("hlm").fit(X, y).score(*roof(200, seed=1)) > 0.97
        assert FuzzyApproximator("hlm", planes=1).fit(X, y).score(*roof(200, seed=1)) < 0.2


@pytest.mark.parametrize("method", ["net2", "hlm"])
class TestEitherMethod:
    def test_an_explanation_adds_up_and_a_far_sample_is_flagged(self, method):
        X, y = roof(200)
        model = FuzzyApproximator(method).fit(X, y)
        explanation = model.explain([0.3, 0.6])
        assert explanation.value == model.predict([[0.3, 0.6]])[0]
        assert sum(each.weight * each.value for each in explanation.firings) == pytest.approx(
            explanation.value
        )
        assert str(explanation.firings[0].rule).startswith("If ")
        far = [[50, 0.5], [1e90, -1e90]]
        assert set(model.qualities(far)) == {"extrapolating"}
        assert np.abs(model.predict(far) - y.mean()).max() < 2 * np.ptp(y)

    def test_a_stream_is_rebuilt_alike_across_calls_and_files(self, method, tmp_path):
        X, y = roof(400)
        X[100, 0], y[150] = np.nan, 85
        whole = FuzzyApproximator(method, planes=3 if method == "hlm" else None)
        expected, model, values = whole.predict_learn(X, y, delay=5), whole.clone(), []
        for rows in np.split(np.arange(400), [1, 30, 72, 73, 90, 205]):
            values.append(model.predict_learn(X[rows], y[rows], delay=5))
            model.save(tmp_path / "model")
            model = FuzzyApproximator.load(tmp_path / "model")
        np.testing.assert_array_equal(np.concatenate(values), expected)
        assert expected[20] == pytest.approx(y[:15].mean())
        assert (model.learners[0].labels_held, model.learners[0].labels_learned) == (1, 393)
        assert len(model.rules()) > 1
