"""An edited setting is applied to stored state, or refused."""

import numpy as np
import pytest

from streamcell import FuzzyStep, LocalRBF, RBFStep, StreamcellError
from tests.operators.soft_sensor.kit import MINUTE, START, labels, outputs, pipeline

ROWS = 400


def records():
    rng = np.random.default_rng(0)
    inputs = rng.random((ROWS + 40, 3))
    truth = np.sin(3 * inputs[:, 0]) + inputs[:, 1]
    samples = [
        {"at": START + row * MINUTE, "unit": row % 2, **dict(zip("abc", own, strict=True))}
        for row, own in enumerate(inputs.tolist())
    ]
    late = [
        {
            "at": sample["at"] + 9 * MINUTE,
            "taken": sample["at"],
            "unit": sample["unit"],
            "y": y + 0.01 * rng.normal(),
        }
        for sample, y in zip(samples, truth.tolist(), strict=True)
    ]
    return samples, late, truth


async def run_edited(tmp_path, kind, before, after):
    """Returns the step and its errors after the edit. Some samples wait for their labels across it."""
    samples, late, truth = records()
    for settings, rows in ((before, ROWS), (before | after, None)):
        step = kind(**{"inputs": ["a", "b"], "target": "y", "output": "v"} | settings)
        known = late[: rows and rows - 9]
        built = pipeline(step, samples[:rows], tmp_path, key="unit", labels=labels(known))
        await built.run()
    return step, np.array(outputs(built).column("v")[-40:], float) - truth[ROWS:]


@pytest.mark.parametrize("kind", [RBFStep, FuzzyStep])
@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize(("before", "after"), [("ab", "cba"), ("acb", "ab")], ids=["added", "removed"])
async def test_other_inputs_keep_what_was_learned(tmp_path, kind, share, before, after):
    step, errors = await run_edited(
        tmp_path, kind, {"inputs": list(before), "share": share}, {"inputs": list(after)}
    )
    assert np.sqrt(np.mean(errors**2)) < 0.25 * records()[2].std()
    assert step.meter.targets[0].labels["learned"] > 45


async def test_a_limit_applies_to_every_stored_key(tmp_path):
    _, errors = await run_edited(tmp_path, RBFStep, {}, {"output_range": [-1, 0.5]})
    assert (errors + records()[2][ROWS:]).max() == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("kind", "before", "after", "message"),
    [
        (RBFStep, {}, {"dead_time": "2m"}, "another dead_time"),
        (RBFStep, {}, {"share": True}, "share"),
        (RBFStep, {"share": True}, {"share": False}, "share"),
        (RBFStep, {}, {"solver": "hdh"}, "solver"),
        (RBFStep, {"solver": "hdh"}, {"lags": [1]}, "cannot take others"),
        (RBFStep, {}, {"inputs": ["c"]}, "none of its former inputs"),
        (FuzzyStep, {}, {"method": "net2"}, "method"),
    ],
)
async def test_an_edit_that_cannot_be_applied_is_refused(tmp_path, kind, before, after, message):
    with pytest.raises(StreamcellError, match=message):
        await run_edited(tmp_path, kind, before, after)


async def test_a_new_model_file_is_never_passed_over(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("old", "new"):
        LocalRBF().partial_fit(rng.random((20, 2)), rng.random(20)).save(tmp_path / name)
    (tmp_path / "moved").write_bytes((tmp_path / "old").read_bytes())
    for number, before in enumerate(({"model": tmp_path / "old"}, {})):
        with pytest.raises(StreamcellError, match=r"did not start from .*new"):
            await run_edited(tmp_path / str(number), RBFStep, before, {"model": tmp_path / "new"})
    await run_edited(tmp_path / "2", RBFStep, {"model": tmp_path / "old"}, {"model": tmp_path / "moved"})
