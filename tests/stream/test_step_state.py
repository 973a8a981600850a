"""A step's state, from one run to the next."""

from collections import Counter, defaultdict, deque, namedtuple
from datetime import date, timedelta
from http import HTTPStatus

import numpy as np
import pytest

from streamcell import (
    StreamcellError,
)
from tests.stream.rig import count, ran, step, stored_keys, units
from tests.stream.trace import samples


async def test_state_comes_back_as_it_was_stored(tmp_path):
    kept = {
        ("a", 1): (1, (2, 3)),
        "kinds": [{1, 2}, deque([1], 5), Counter("aab"), defaultdict(list, a=[1]), 2**80, b"\0"],
        "more": [date(2027, 1, 5), timedelta(-1, 2, 3), np.float32(0.1), np.uint8(7), np.True_],
    }
    found = []

    def keeps(batch, state):
        found.append(repr(state[""]))
        state[""].update(kept)
        return batch

    for records in (1, 2):
        await ran([step(keeps)], samples(records), state_dir=tmp_path)
    assert found == ["{}", repr(kept)]


@pytest.mark.parametrize(
    "value",
    [
        object(),
        namedtuple("Pair", "a b")(1, 2),
        np.ma.masked_invalid([np.nan]),
        HTTPStatus.OK,
        defaultdict(lambda: 1),
    ],
)
async def test_state_that_would_come_back_changed_is_named(tmp_path, value):
    message = rf"step 'lambda' cannot be stored \(cannot store a {type(value).__name__}"
    with pytest.raises(StreamcellError, match=message):
        await ran(
            [step(lambda batch, state: state[""].update(a=value) or batch)], samples(1), state_dir=tmp_path
        )


@pytest.mark.parametrize("model_megabytes", [1024, 0.001])
async def test_deleted_state_stays_deleted(tmp_path, model_megabytes):
    def forgets(batch, state):
        for key, x in zip(batch.keys, batch.column("x"), strict=True):
            state[key]["seen"] = True
            if x >= 4:
                del state[key]
        return batch

    for names, left in (("abcd", "abcd"), ("abcdbde", "ac")):
        made = await ran(
            [step(forgets)], units(*names), key="unit", state_dir=tmp_path, model_megabytes=model_megabytes
        )
        assert await stored_keys(made, "forgets") == list(left)


async def test_state_migrates_by_version_and_a_newer_one_is_refused(tmp_path):
    def migrate_state(self, key, dumped, version):
        return {"n": dumped["n"] * 100 + version}

    await ran([step(count)], samples(2), state_dir=tmp_path)
    with pytest.raises(StreamcellError, match="has version 1, and the step has no migrate_state"):
        await ran([step(count, state_version=2)], samples(3), state_dir=tmp_path)
    made = await ran(
        [step(count, state_version=2, migrate_state=migrate_state)], samples(3), state_dir=tmp_path
    )
    assert made.out.column("n") == [202]
    with pytest.raises(StreamcellError, match="has version 2, and the step reads up to 1"):
        await ran([step(count)], samples(4), state_dir=tmp_path)
