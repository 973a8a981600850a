import numpy as np
import pandas as pd
import pytest

from streamcell.operators.preparation.history import Features
from streamcell.stream.durations import duration_of, milliseconds, spelled
from streamcell.stream.errors import InputError
from tests.operators.soft_sensor.kit import pupil, run


def features():
    return Features(["a", "b"], [1, 7], {"b": [1, 3, 20]}, {"a": [4]})


def test_lags_and_averages_match_pandas_whatever_the_pieces_and_gaps():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(500, 2))
    inputs[rng.random((500, 2)) < 0.05] = np.nan
    inputs[200, 1] = 1e30
    history = features().new_history()
    made = np.concatenate([history.extend(piece) for piece in np.split(inputs, [1, 2, 50, 50, 333])])
    a, b = (pd.Series(column).ffill() for column in inputs.T)
    means = [b.rolling(rows).apply(np.mean, raw=True) for rows in (3, 20)]
    expected = np.column_stack([inputs, a.shift(1), a.shift(7), b.shift(1), b.shift(7), *means, a.diff(4)])
    np.testing.assert_allclose(made[25:], expected[25:], atol=1e-12)
    assert features().names[2:-1] == ["a[t-1]", "a[t-7]", "b[t-1]", "b[t-7]", "mean(b, 3)", "mean(b, 20)"]


@pytest.mark.parametrize("horizon", [0, 1, 6, 7, 19, 500])
def test_a_supposed_row_equals_that_row_repeated(horizon):
    history = features().new_history()
    history.extend(np.random.default_rng(0).normal(size=(33, 2)))
    row = np.array([[5.0, -3.0]])
    supposed = history.suppose(row, np.array([float(horizon)]))
    np.testing.assert_allclose(supposed[0], history.extend(row.repeat(horizon + 1, axis=0))[-1])


async def test_rows_that_reach_back_past_the_first_are_warming_up():
    step = pupil(lags=[3])
    sink = await run(step, [{"x": row + 1, "y": row} for row in range(5)])
    assert sink.column("prediction_quality") == ["warming_up"] * 3 + ["good"] * 2
    assert [lesson[0] for lesson in step.lessons] == [[1, 1], [2, 1], [3, 1], [4, 1], [5, 2]]


def test_durations_need_a_unit():
    assert [milliseconds(duration_of(text)) for text in ("250ms", "1.5s", "10 min", "1h30m", 0)] == [
        250, 1500, 600_000, 5_400_000, 0
    ]  # fmt: skip
    assert spelled(duration_of("48h")) == "2d"
    for wrong in (30, "30", "-1s", "1w", "", "99999d", None):
        with pytest.raises(InputError, match="duration"):
            duration_of(wrong)
