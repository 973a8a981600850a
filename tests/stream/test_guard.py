"""A step that raises: the record is a dead letter, and leaves no trace."""

import asyncio

import pytest

from streamcell import (
    FileSink,
    Flow,
    FlowInput,
    MemorySink,
    MemorySource,
    Pipeline,
    QualityFlags,
    RBFStep,
    SimulatedCrash,
    Step,
)
from streamcell.connectors.codecs import JSONCodec
from tests.stream.rig import built, count, invert, ran, step
from tests.stream.trace import Trace, samples


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
@pytest.mark.parametrize("model_megabytes", [1024, 0.001])
async def test_a_record_that_makes_a_step_raise_is_a_dead_letter_and_leaves_no_trace(
    batch_size, model_megabytes
):
    records = [
        record | {"x": 0 if row % 97 in (5, 6) else row + 1} for row, record in enumerate(samples(300))
    ]
    options = {"key": "unit", "model_megabytes": model_megabytes}
    made = await ran([Trace(), step(count), step(invert)], MemorySource(records, batch_size), **options)
    clean = await ran(
        [Trace(), step(count), step(invert)], [record for record in records if record["x"]], **options
    )
    for name in ("trace", "n"):
        assert made.out.column(name) == clean.out.column(name)
    assert made.dead.column("_id") == [f"samples:{row}" for row in range(300) if row % 97 in (5, 6)]
    assert set(made.dead.column("reason")) == {"step invert raised ZeroDivisionError: division by zero"}
    assert not any(made.dead.column("was_learned"))


async def test_an_earlier_steps_sink_never_sees_that_record_and_meters_count_the_rest_once():
    first, counted = MemorySink(), []

    def metered(batch, state):
        batch.on_success(lambda: counted.extend(batch.column("x")))
        return batch

    flow = Flow(
        "f",
        MemorySource(samples(9)[::-1]),
        [Step(step(metered), first), Step(step(invert))],
        dead_letters=MemorySink(),
    )
    await Pipeline(name="p", flows=[flow]).run()
    assert first.column("x") == counted == [8, 7, 6, 5, 4, 3, 2, 1]


async def test_a_label_and_a_query_that_make_a_step_raise_are_dead_letters_too():
    def flow(labels, asked):
        labels = FlowInput(MemorySource(labels, times=[15] * len(labels)))
        queries = FlowInput(MemorySource(asked, times=[25] * len(asked)), sink=MemorySink())
        return ran([Trace()], MemorySource(samples(4), times=[0, 10, 20, 30]), labels=labels, queries=queries)

    made, clean = (
        await flow([{"x": 1}, {}, {"x": 2}], [{}, {"x": 3}]),
        await flow([{"x": 1}, {"x": 2}], [{"x": 3}]),
    )
    assert made.dead.column("_id") == ["labels:1", "queries:0"]
    assert made.out.records == clean.out.records
    assert made.flow.queries.sink.column("trace") == clean.flow.queries.sink.column("trace")


async def test_of_the_rows_that_a_step_emits_only_the_guilty_one_is_set_aside():
    def twice(batch, state):
        count(batch, state)
        rows = [
            (row, {"x": x - shift, "seen": n})
            for row, (x, n) in enumerate(zip(batch.column("x"), batch.column("n"), strict=True))
            for shift in (1, 10)
        ]
        return batch.emit(*zip(*rows, strict=True))

    made = await ran([step(twice), step(count), step(invert)], samples(3))
    assert [(record["seen"], record["n"]) for record in made.out.records] == [
        (1, 1),
        (1, 2),
        (2, 3),
        (3, 4),
        (3, 5),
    ]
    assert [(letter["_id"], letter["was_learned"]) for letter in made.dead.records] == [("samples:1#0", True)]


async def test_recovery_agrees_with_what_was_set_aside_though_the_step_no_longer_raises(
    tmp_path, eager_commits
):
    def fussy(batch, state):
        assert 3 not in batch.column("x") or batch.is_replay
        return batch

    made = built([step(count), step(fussy)], MemorySource(samples(20), 2, crash_at=10), state_dir=tmp_path)
    with pytest.raises(SimulatedCrash):
        await made.pipeline.run()
    await made.pipeline.run()
    assert (made.out.column("n"), made.dead.column("_id")) == (list(range(1, 20)), ["samples:3"])


@pytest.mark.parametrize("records", [5, 500])
async def test_a_step_that_raises_on_everything_stops_a_new_flow_with_its_own_error(tmp_path, records):
    made = built([step(invert)], [{"x": 0}] * records, state_dir=tmp_path)
    with pytest.raises(ZeroDivisionError, match="Nothing was committed") as raised:
        await made.pipeline.run()
    assert "invert" in [entry.name for entry in raised.traceback]
    assert not made.dead.records
    assert len((await ran([step(count)], [{"x": 0}] * records, state_dir=tmp_path)).out.records) == records


async def test_one_that_comes_to_raise_on_everything_stops_the_flow_but_not_every_restart(tmp_path):
    made = built(
        [step(invert)], MemorySource([{"x": 1}] + [{"x": 0}] * 150 + [{"x": 2}], 10), state_dir=tmp_path
    )
    with pytest.raises(ZeroDivisionError, match="100 records in a row"):
        await made.pipeline.run()
    await made.pipeline.run()
    assert (made.out.column("x"), len(made.dead.records)) == ([1, 2], 150)


async def test_a_cancelled_look_up_in_a_step_is_a_fault_like_any_other():
    class LooksUp(Trace):
        async def process(self, batch, state):
            if 5 in batch.column("x"):
                (look_up := asyncio.ensure_future(asyncio.sleep(9))).cancel()
                await look_up
            return batch

    made = await ran([LooksUp()], samples(10))
    assert (len(made.out.records), made.dead.column("_id")) == (9, ["samples:5"])


@pytest.mark.parametrize("field", ["n", "x_status", "other"])
async def test_a_value_nested_1000_deep_is_one_dead_letter(tmp_path, field):
    deep = []
    for _ in range(1000):
        deep = [deep]
    good = [{"n": k, "x": k, "y": k} for k in range(3)]
    text = [
        b'{"n":1,"x":1}',
        b'{"x":1,"%b":%b}' % (field.encode(), b"[" * 1000 + b"]" * 1000),
        b'{"n":2,"x":2}',
    ]
    for number, source in enumerate(
        (MemorySource([good[0], good[1] | {field: deep}, good[2]]), MemorySource(text, codec=JSONCodec()))
    ):
        path, dead = tmp_path / f"{number}.csv", MemorySink()
        options = {"labels": FlowInput(MemorySource([]), id="n"), "quality": QualityFlags(field="{}_status")}
        steps = [Step(RBFStep(inputs=["x"], target="y"), FileSink(path=path))]
        await Pipeline(name="p", flows=[Flow("f", source, steps, dead_letters=dead, **options)]).run()
        assert (dead.column("_id"), len(path.read_text().splitlines())) == (["samples:1"], 3)
