"""What a step may do, written in the obvious way, and what the task then sees to."""

import asyncio
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from streamcell import (
    Batch,
    FileSource,
    Flow,
    FlowInput,
    InputError,
    MemorySink,
    MemorySource,
    Operator,
    Pipeline,
    QualityFlags,
    SimulatedCrash,
    Step,
)
from streamcell.stream.quality import GOOD, STALE, SUSPECT, WARMING_UP
from tests.stream.rig import count, ran, step, units
from tests.stream.trace import Trace, samples

OWN_BATCHES = {
    "the same dicts": lambda batch, state: Batch.of(batch.records),
    "copies": lambda batch, state: Batch.of([{**record, "y": 1} for record in batch.records]),
    "new dicts without ids": lambda batch, state: Batch.of([{"x": x} for x in batch.column("x")]),
    "emitted": lambda batch, state: batch.emit(range(len(batch)), [{"x": x} for x in batch.column("x")]),
}


def reject_2(batch, state):
    return batch.reject({row: "two" for row, x in enumerate(batch.column("x")) if x == 2})


@pytest.mark.parametrize("rebuild", OWN_BATCHES.values(), ids=OWN_BATCHES)
async def test_a_batch_of_a_steps_own_making_keeps_its_keys_and_later_rejections(rebuild):
    made = await ran([step(rebuild), step(reject_2), step(count)], units(*"ababa"), key="unit")
    assert [(record["unit"], record["n"]) for record in made.out.records] == [
        ("a", 1),
        ("b", 1),
        ("b", 2),
        ("a", 2),
    ]
    assert [(letter["_id"].partition("#")[0], letter["reason"]) for letter in made.dead.records] == [
        ("samples:2", "two")
    ]


async def test_labels_keep_their_places_past_a_batch_of_a_steps_own_making():
    def flow(*first):
        labels = FlowInput(MemorySource(samples(5), times=range(5, 105, 20)))
        return ran(
            [*first, Trace()], MemorySource(samples(10), times=range(0, 100, 10)), key="unit", labels=labels
        )

    for rebuild in OWN_BATCHES.values():
        assert (await flow(step(rebuild))).out.column("trace") == (await flow()).out.column("trace")


async def test_rejections_count_wherever_they_are_made():
    def forgets_the_result(batch, state):
        reject_2(batch, state)
        return batch

    for rejecting in (forgets_the_result, lambda batch, state: reject_2(Batch.of(batch.records), state)):
        made = await ran([step(rejecting)], samples(4))
        assert (made.out.column("x"), made.dead.column("_id")) == ([0, 1, 3], ["samples:2"])


async def test_records_that_are_held_back_keep_their_keys():
    def delay(batch, state):
        released = []
        for record in batch.records:
            released += state[None].get("held", [])
            state[None]["held"] = [record]
        return Batch.of(released)

    holding = step(delay, finish=lambda self, state: Batch.of(state[None]["held"]))
    made = await ran([holding, step(count)], MemorySource(units(*"aabab"), 2), key="unit")
    assert [(r["_id"][-1], r["unit"], r["n"]) for r in made.out.records] == list(
        zip("01234", "aabab", [1, 2, 1, 3, 2], strict=True)
    )


async def test_a_query_changes_nothing_whatever_the_step_does():
    peak = runpy.run_path(str(Path(__file__).parents[2] / "examples/own_operator.py"))["Peak"]

    def careless(batch, state):
        for key in batch.keys if batch.is_query else ():
            state.peek(key)["n"] = state[None]["n"] = 99
            del state[key]
        return count(batch, state)

    answers = MemorySink()
    asked = MemorySource(
        [{"unit": unit, "temperature": t} for unit, t in (("a", 500), ("a", 1), ("new", 2))], times=[15] * 3
    )
    records = MemorySource([{"unit": "a", "temperature": t} for t in (10, 20, 15)], times=[0, 10, 20])
    made = await ran([peak(), step(careless)], records, key="unit", queries=FlowInput(asked, sink=answers))
    assert [(record["peak"], record["n"]) for record in made.out.records] == [(10, 1), (20, 2), (20, 3)]
    assert answers.column("peak") == [500, 20, 2]


def test_a_mask_may_be_a_plc_flag_and_must_be_whole():
    batch = Batch.of({"x": x} for x in range(5))
    assert batch.keep([1, 0, None, 1.0, np.nan]).column("x") == [0, 3]
    with pytest.raises(ValueError, match="each of 5 records"):
        batch.keep([0, 3])


async def test_a_step_finishes_once_for_each_end_of_its_input(tmp_path):
    class Total(Operator):
        async def process(self, batch, state):
            state[None]["n"] = state[None].get("n", 0) + len(batch)
            return batch.select([])

        def finish(self, state):
            return [{"n": state[None]["n"]}]

    runs = [await ran([Total()], samples(count), state_dir=tmp_path) for count in (3, 3, 5, 5)]
    assert [made.out.column("n") for made in runs] == [[3], [], [5], []]


async def test_a_step_may_set_its_attributes_and_finish_with_a_record_of_no_key():
    class Total(Operator):
        def __init__(self):
            self.one_task, self.added_fields, self.keywords, self.secrets = True, (), ["trip"], 7

        async def process(self, batch, state):
            state[None]["n"] = state[None].get("n", 0) + len(batch)
            return batch

        def finish(self, state):
            return [{"n": state[None].pop("n")}]

    made = await ran([Total()], [{"unit": unit} for unit in "aab"], key="unit")
    assert (made.out.records[-1]["n"], made.flow.one_task) == (3, True)


async def test_a_step_sees_missing_and_quality():
    def reads(batch, state):
        batch.add(
            "seen", list(zip(batch.column("x"), batch.numbers(["x"])[:, 0] > 0, batch.raw("x"), strict=True))
        )
        batch.add_at("why", batch.faults("x"))
        batch.add("tags", batch.column("tag"))
        return batch

    records = [
        {"x": x, "status": status, "tag": "T"} for x, status in ((1, "Good"), (-200, "Good"), (3, "Bad"))
    ]
    made = await ran([step(reads)], records, missing=[-200], quality=QualityFlags(field="status"))
    assert made.out.column("seen") == [(1, True, 1), (None, False, -200), (None, False, 3)]
    assert made.out.column("why") == [
        None,
        "x is -200, which marks a missing value",
        "x has the quality flag 'Bad'",
    ]
    assert made.out.column("tags") == ["T"] * 3


async def test_a_dead_letter_says_whether_an_earlier_step_has_learned_from_it():
    for first, was_learned in ((count, True), (lambda batch, state: batch, False)):
        made = await ran([step(first), step(reject_2)], samples(4))
        assert made.dead.column("was_learned") == [was_learned]


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, dict])
async def test_a_memory_source_takes_a_table(table):
    times = [pd.Timestamp(f"2024-01-0{day}", tz="UTC").to_pydatetime() for day in (1, 2)]
    columns = {"t": times, "unit": ["a", "b"], "x": np.array([1.5, np.nan]), "note": ["hi", None]}
    made = await ran([step(count)], table(columns), key="unit", time="t")
    assert [(r["_time"], r["unit"], r["x"], r["note"]) for r in made.out.records] == [
        (1704067200000, "a", 1.5, "hi"),
        (1704153600000, "b", None, None),
    ]


async def test_qualities_and_suspicion_follow_their_rows():
    def doubts(batch, state):
        xs = batch.column("x")
        batch.qualities["x"] = np.array([{2: STALE, 4: WARMING_UP}.get(x, GOOD) for x in xs])
        batch.mark_suspect({row: "frozen" for row, x in enumerate(xs) if x in (3, 4)})
        return batch.keep(np.array(xs) > 0)

    def inherits(batch, state):
        codes, reasons = batch.inherited_quality(["x"])
        batch.add("quality", codes)
        batch.add_at("reason", reasons)
        return batch

    made = await ran([step(doubts), step(inherits)], samples(5))
    assert made.out.column("quality") == [GOOD, STALE, SUSPECT, WARMING_UP]
    assert made.out.column("reason") == [None, "x is stale", "frozen", "x is warming_up"]
    assert made.flow.meter.filtered == 1


async def test_all_sinks_and_side_outputs_commit_together(tmp_path, eager_commits):
    def scores(batch, state):
        batch.send("scores", [{"_id": id_, "score": 1} for id_ in batch.ids])
        return count(batch, state)

    sinks, side = [MemorySink(), MemorySink(fields=["n"])], MemorySink()
    steps = [Step(step(scores, side_outputs=("scores",), scores=side), sinks)]
    flow = Flow("f", MemorySource(samples(20), 3, crash_at=10), steps, dead_letters=MemorySink())
    pipeline = Pipeline(name="p", flows=[flow], state_dir=tmp_path)
    with pytest.raises(SimulatedCrash):
        await pipeline.run()
    await pipeline.run()
    assert sinks[0].column("n") == sinks[1].column("n") == list(range(1, 21))
    assert side.column("_id") == sinks[0].column("_id")


@pytest.mark.parametrize("batch_size", [1, 100])
async def test_new_keys_past_the_limit_are_refused_and_known_ones_go_on(batch_size):
    made = await ran([step(count)], MemorySource(units(*"abacdbcea"), batch_size), key="unit", max_keys=3)
    assert made.out.column("unit") == list("abacbca")
    assert ["key_expiry" in reason for reason in made.dead.column("reason")] == [True, True]


def test_a_flow_splits_only_if_all_its_parts_can():
    class Parallel(MemorySource):
        is_parallel = True

    class Shared(MemorySink):
        is_parallel = True

    def is_parallel(source=None, sink=Shared, **attributes):
        return Flow(
            "f", source or Parallel([]), [Step(step(count, **attributes), sink())], key="unit"
        ).is_parallel

    assert is_parallel()
    assert not any(
        (is_parallel(sink=MemorySink), is_parallel(one_task=True), is_parallel([Parallel([])] * 2))
    )
    with pytest.raises(InputError, match="list of sources is empty"):
        Flow("f", [], [])


@pytest.mark.parametrize(
    "derive",
    [
        lambda batch, state: batch.add("y", batch.column("x")) or batch,
        lambda batch, state: [record.update(y=record["x"]) for record in batch.records] and batch,
        lambda batch, state: Batch.of([{"_id": record["_id"], "y": record["x"]} for record in batch.records]),
    ],
)
async def test_what_a_users_step_makes_of_a_doubtful_field_is_doubtful(derive):
    def doubts(batch, state):
        batch.qualities["x"] = np.array([GOOD, STALE, WARMING_UP])
        return batch

    def unrelated(batch, state):
        batch.add("z", batch.column("unit"))
        return batch

    def shows(batch, state):
        for name in "yz":
            batch.add(f"{name}_code", batch.inherited_quality([name])[0])
        return batch

    made = await ran(
        [step(doubts), step(unrelated), step(derive, added_fields=("y",)), step(shows)], samples(3)
    )
    assert (made.out.column("y_code"), made.out.column("z_code")) == ([GOOD, STALE, SUSPECT], [GOOD] * 3)


async def test_a_cancelled_wait_in_a_sink_is_an_error_and_not_the_end():
    class Cancelled(MemorySink):
        async def write(self, batch):
            raise asyncio.CancelledError

    flow = Flow("f", MemorySource(samples(3)), [Step(Trace(), Cancelled())], dead_letters=MemorySink())
    with pytest.raises(RuntimeError, match="was cancelled"):
        await Pipeline(name="p", flows=[flow]).run()


async def test_two_files_of_one_name_give_different_ids(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "in.csv").write_text("x\n1\n")
    made = await ran(
        [step(count)], [], source=[FileSource(path=tmp_path / folder / "in.csv") for folder in "ab"]
    )
    assert made.out.column("_id") == ["in.csv:0", "samples.2/in.csv:0"]
