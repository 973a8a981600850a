import numpy as np
import pytest

from streamcell.monitoring.region_map import region_map
from tests.streamcell.monitoring.flows import rbf


def learned(step, rows=3000):
    """A model of sin(6a) + the last input squared. Each lag repeats its input."""
    inputs = np.random.default_rng(0).random((rows, len(step.inputs)))
    model = step.make_model()
    model.partial_fit(inputs[:, step.derived.sources], np.sin(6 * inputs[:, 0]) + inputs[:, -1] ** 2)
    return model, inputs


@pytest.mark.parametrize(
    "settings", [{"inputs": ["a"]}, {"inputs": ["a", "b", "c"]}, {"inputs": ["a", "b"], "lags": [1]}]
)
def test_the_boxes_tile_the_slice(settings):
    step = rbf(**settings)
    model, inputs = learned(step)
    shown = region_map(model.learners[0], step, inputs)
    boxes = np.array(shown["boxes"])
    assert 1 < len(boxes) <= shown["regions"] == len(model.regions())
    assert np.prod(boxes[:, 1] - boxes[:, 0], axis=1).sum() == pytest.approx(
        np.prod(np.diff(shown["ranges"]))
    )


def test_the_surface_is_the_models_own_over_the_inputs_that_it_divides():
    step = rbf(inputs=["a", "idle", "c"])
    model, inputs = learned(step)
    shown = region_map(model.learners[0], step, np.vstack([inputs, [np.nan] * 3]))
    assert shown["names"] == ["a", "c"]
    (_, right), (bottom, _) = shown["ranges"]
    assert shown["surface"][0][-1] == pytest.approx(
        model.predict([[right, inputs[-1, 1], bottom]], horizon=10**6)[0]
    )


def test_a_model_that_has_learned_nothing_has_no_map():
    step = rbf()
    assert region_map(step.template.new_learner(2), step, np.empty((0, 2))) is None
