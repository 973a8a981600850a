"""What one step changes or keeps is out of the reach of the others."""

import pytest

from streamcell import (
    FlowInput,
    MemorySink,
    MemorySource,
)
from tests.stream.rig import built, invert, ran, step


async def test_a_change_within_a_nested_value_is_made_once_and_reaches_no_earlier_sink():
    def scale(batch, state):
        for record in batch.records:
            record["fields"]["readings"][0] *= 10
        return batch

    records = [{"x": row - 7, "fields": {"readings": [1]}} for row in range(12)]
    made, early = built([step(scale), step(scale, name="again"), step(invert)], records), MemorySink()
    made.flow.steps[0].sink = early
    await made.pipeline.run()
    assert len(made.dead.records) == 1
    assert made.out.column("fields") == [{"readings": [100]}] * 11
    assert early.column("fields") == [{"readings": [10]}] * 11
    assert {record["fields"]["readings"][0] for record in records} == {1}


@pytest.mark.parametrize(
    "read",
    [
        lambda batch: batch.raw("tags"),
        lambda batch: batch.column("tags"),
        lambda batch: [record["tags"] for record in batch.to_records()],
        lambda batch: [batch.record(row)["tags"] for row in range(len(batch))],
    ],
    ids=["raw", "column", "to_records", "record"],
)
async def test_a_nested_value_that_a_step_reads_is_its_own_to_change(read):
    def gather(batch, state):
        counts = []
        for tags in read(batch):
            tags += state[""].get("seen", [])
            state[""]["seen"] = tags
            counts.append(len(tags))
        batch.add("n", counts)
        return batch

    made = await ran([step(gather), step(invert)], [{"x": row - 2, "tags": ["a"]} for row in range(6)])
    assert made.out.column("n") == [1, 2, 3, 4, 5]
    assert made.out.column("tags") == [["a"]] * 5


async def test_a_later_step_cannot_reach_a_record_that_an_earlier_one_keeps():
    def remember(batch, state):
        for record in batch.records:
            record["before"] = sorted(state[""].get("last", ()))
            record["unit"] = state[""].setdefault("unit", {"factor": 1})
            state[""]["last"] = record
        return batch

    def scale(batch, state):
        for record in batch.records:
            record["unit"]["factor"] *= 10
        batch.add("is_scaled", [True] * len(batch))
        return batch

    made = await ran([step(remember), step(scale)], [{"x": row} for row in range(12)])
    assert made.out.column("before")[1:] == [["_id", "_time", "before", "unit", "x"]] * 11
    assert made.out.column("unit") == [{"factor": 10}] * 12


async def test_nor_can_it_reach_a_label_that_an_earlier_one_keeps():
    def remember(batch, state):
        batch.add("last", [state[""].get("label", {}).get("y")] * len(batch))
        for label in batch.labels.records if batch.labels else ():
            state[""]["label"] = label
        return batch

    def spoil(batch, state):
        for label in batch.labels.records if batch.labels else ():
            label["y"] = -1
        return batch

    samples = MemorySource([{"t": 1_700_000_000 + row} for row in range(30)], 1)
    labels = FlowInput(MemorySource([{"t": 1_700_000_002, "y": 7}]), time="t")
    made = await ran([step(remember), step(spoil)], samples, time="t", labels=labels)
    assert made.out.column("last")[-1] == 7
