import asyncio
import gc
from contextlib import asynccontextmanager

import pytest

from streamcell.connectors.codecs import JSONCodec
from streamcell.connectors.memory import MemorySink, MemorySource, SimulatedCrash
from streamcell.connectors.state_file import FileStore
from streamcell.pipeline import Pipeline
from streamcell.stream import commits
from streamcell.stream.batch import Batch
from streamcell.stream.contracts import Chunk, SourcePartition
from streamcell.stream.errors import StreamcellError, UnreadableRecord
from streamcell.stream.flow import Flow, FlowInput, Step
from tests.kafka.clients import eventually
from tests.stream.rig import invert, ran, snapshots_when, step
from tests.stream.trace import Trace, samples


def pipeline(source, sink, dead=None, operator=None, state_dir=None, model_megabytes=1024, **flow):
    steps = [Step(operator or Trace(), sink)]
    flows = [Flow("f", source, steps, dead_letters=dead or MemorySink(), **flow)]
    return Pipeline(name="p", flows=flows, state_dir=state_dir, model_megabytes=model_megabytes)


async def outputs(source, **options):
    sink = MemorySink()
    await pipeline(source, sink, **options).run()
    return sink.records


async def test_records_get_ids_and_keep_their_own():
    records = await outputs(MemorySource([{"x": 1, "_id": "theirs", "_time": 5}], times=[7]))
    assert records == [
        {"x": 1, "input_id": "theirs", "input_time": 5, "_id": "samples:0", "_time": 7, "trace": 1}
    ]


async def test_a_run_collects_garbage_rarely_and_gives_the_setting_back():
    built, during, usual = pipeline(MemorySource(samples(1)), MemorySink()), [], gc.get_threshold()
    built.flows[0].meter.watchers.append(lambda *_: during.append(gc.get_threshold()[0]))
    await built.run()
    assert (during, gc.get_threshold()) == ([50_000], usual)


async def test_a_key_is_one_model_as_number_or_text():
    records = await outputs(MemorySource([{"x": 1, "unit": unit} for unit in (7, "7", 7.0)]), key="unit")
    assert [record["trace"] for record in records] == [1, 32, 993]


async def test_unusable_records_become_dead_letters_and_the_rest_flow():
    good = {"x": 1, "unit": "a"}
    source = MemorySource([good, UnreadableRecord("torn", b"\xff"), {"x": 1}, good | {"trace": 0}, good])
    sink, dead = MemorySink(), MemorySink(fields=["_id", "reason", "data"])
    await pipeline(source, sink, dead, key="unit").run()
    assert sink.column("_id") == ["samples:0", "samples:4"]
    assert sink.column("trace") == [1, 32]
    assert dead.column("_id") == ["samples:1", "samples:2", "samples:3"]
    assert dead.column("data")[:2] == [b"\xff", b'{"x":1}']
    assert "'unit' is missing" in dead.records[1]["reason"]
    assert "already has a field 'trace'" in dead.records[2]["reason"]


@pytest.mark.parametrize("bad", [3, 100, 250])
async def test_a_flow_that_can_use_nothing_stops_and_loses_nothing(tmp_path, eager_commits, bad):
    sink, dead = MemorySink(), MemorySink()
    with pytest.raises(StreamcellError, match=f"none of its first {min(bad, 100)} records.*'unti'"):
        await pipeline(MemorySource(samples(bad)), sink, dead, state_dir=tmp_path, key="unti").run()
    assert not dead.records
    await pipeline(MemorySource(samples(bad)), sink, dead, state_dir=tmp_path, key="unit").run()
    assert len(sink.records) == bad


async def test_99_unusable_records_do_not_stop_a_flow():
    sink, dead = MemorySink(), MemorySink()
    await pipeline(MemorySource([{}] * 99 + samples(1) + [{}] * 200), sink, dead, key="unit").run()
    assert (len(sink.records), len(dead.records)) == (1, 299)


def with_labels(batch_size, crash_at=None):
    source = MemorySource(samples(600), batch_size, times=range(0, 6000, 10), crash_at=crash_at)
    labels = MemorySource(samples(200), batch_size + 3, times=range(5, 6005, 30))
    return source, {"key": "unit", "labels": FlowInput(labels)}


async def test_sources_merge_by_time_whatever_their_batches():
    expected, traces = [], {}
    events = [(10 * row, True, row) for row in range(600)] + [
        (5 + 30 * row, False, row) for row in range(200)
    ]
    for _, is_sample, row in sorted(events):
        traces[row % 3] = (traces.get(row % 3, 0) * 31 + row) % 1_000_003
        if is_sample:
            expected.append(traces[row % 3])
    for batch_size in (1, 7, 1000):
        source, options = with_labels(batch_size)
        assert [record["trace"] for record in await outputs(source, **options)] == expected


@pytest.mark.parametrize("crash_at", [0, 1, 333, 599])
@pytest.mark.parametrize("model_megabytes", [1024, 0.001])
async def test_a_crash_changes_nothing(tmp_path, eager_commits, crash_at, model_megabytes):
    source, options = with_labels(7)
    expected = await outputs(source, **options)
    source, options = with_labels(7, crash_at)
    sink = MemorySink()
    crashing = pipeline(source, sink, state_dir=tmp_path, model_megabytes=model_megabytes, **options)
    with pytest.raises(SimulatedCrash):
        await crashing.run()
    if crash_at > 300:
        (stored,) = await crashing.backend(crashing.flows[0]).read()
        assert len(stored.commits) > 1, "recovery must have something to replay"
    await crashing.run()
    assert sink.records == expected


async def test_a_stop_checkpoints_and_the_next_run_goes_on(tmp_path):
    stop, sink = asyncio.Event(), MemorySink()
    running = pipeline(MemorySource(samples(500), 10), sink, state_dir=tmp_path, key="unit")
    running.flows[0].meter.watchers.append(lambda step, batch: len(sink.records) > 100 and stop.set())
    await running.run(stop)
    assert 100 < len(sink.records) < 500
    await running.run()
    assert sink.records == await outputs(MemorySource(samples(500)), key="unit")


async def test_queries_are_answered_in_their_place_and_change_nothing():
    answers = MemorySink()
    queries = FlowInput(MemorySource([{"x": 0}, {"x": 5}], times=[15, 15]), sink=answers)
    records = await outputs(MemorySource(samples(4), times=[0, 10, 20, 30]), queries=queries)
    assert [record["trace"] for record in records] == [0, 1, 33, 1026]
    assert answers.column("trace") == [31, 36]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"key": None}, "its key was 'unit' and is now None"),
        ({"key": "unit", "operator": Trace("unit")}, "had field 'x' and now has 'unit'.*--step Trace"),
    ],
)
async def test_state_that_does_not_fit_is_refused(tmp_path, edit, message):
    await outputs(MemorySource(samples(5)), state_dir=tmp_path, key="unit")
    with pytest.raises(StreamcellError, match=message):
        await outputs(MemorySource(samples(9)), state_dir=tmp_path, **edit)


async def test_one_failing_flow_checkpoints_the_others(tmp_path):
    sink = MemorySink()

    class Later(Trace):
        async def process(self, batch, state):
            await eventually(lambda: sink.records)
            return await super().process(batch, state)

    flows = [
        Flow("long", MemorySource(samples(50_000), 1), [Step(Trace(), sink)]),
        Flow("failing", MemorySource(samples(90), 1, crash_at=80), [Step(Later(), MemorySink())]),
    ]
    both = Pipeline(name="p", flows=flows, state_dir=tmp_path)
    with pytest.raises(SimulatedCrash):
        await both.run()
    (stored,) = await both.backend(flows[0]).read()
    assert stored.commits[-1].is_snapshot
    assert 0 < stored.commits[-1].positions["samples", "samples"] == len(sink.records) < 50_000


async def test_a_record_nested_too_deeply_to_print_is_one_dead_letter():
    deep = []
    for _ in range(1500):
        deep = [deep]
    sink, dead = MemorySink(), MemorySink()
    await pipeline(MemorySource([*samples(1), {"x": 1, "unit": deep}]), sink, dead, key="unit").run()
    assert (len(sink.records), dead.column("_id")) == (1, ["samples:1"])


async def test_a_bad_label_does_not_end_the_trial_of_a_new_flow():
    labels = FlowInput(MemorySource([UnreadableRecord("torn")] * 5, times=[0] * 5))
    source = MemorySource([{}] * 300, batch_size=1, times=range(1, 301))
    flow = pipeline(source, MemorySink(), key="unit", labels=labels)
    with pytest.raises(StreamcellError, match="none of its first 100"):
        await flow.run()


class Compacted(MemorySource):
    """Records whose `x` is their offset, with gaps."""

    @asynccontextmanager
    async def open(self, task, feed, positions):
        class Gapped(SourcePartition):
            name, start = "samples", positions.get("samples", 0)

            async def read(self):
                return Chunk("samples", [record["x"] for record in left], left, left[-1]["x"] + 1, 0)

        left = [record for record in self.records if record["x"] >= Gapped.start]
        yield [Gapped()]


async def test_recovery_never_takes_new_records_for_lost_ones(tmp_path, eager_commits):
    with pytest.raises(SimulatedCrash):
        await outputs(MemorySource(samples(20), 10, crash_at=10), state_dir=tmp_path)
    with pytest.raises(StreamcellError, match="records that recovery needs are gone"):
        await outputs(Compacted(samples(15)[:1] + samples(15)[11:]), state_dir=tmp_path)


@pytest.mark.parametrize("is_routine", [False, True])
async def test_a_stop_does_not_wait_out_a_slow_snapshot_and_loses_nothing(tmp_path, monkeypatch, is_routine):
    stop, sink, put = asyncio.Event(), MemorySink(), FileStore.put
    running = pipeline(MemorySource(samples(500, 50), 10), sink, state_dir=tmp_path, key="unit")
    commit_if_due = commits.Committer.commit_if_due

    async def promptly(committer):
        await committer.wait_for_commit()
        return await commit_if_due(committer)

    async def stalling(store, entry):
        await put(store, entry)
        stop.set()
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(FileStore, "put", stalling)
        policy = snapshots_when(lambda: is_routine and len(sink.records) > 100, last_seconds=0.01)
        patch.setattr(FileStore, "snapshot_policy", policy)
        if is_routine:
            patch.setattr(FileStore, "commit_interval", 0.0)
            patch.setattr(commits.Committer, "commit_if_due", promptly)
        else:
            running.flows[0].meter.watchers.append(lambda *_: len(sink.records) > 100 and stop.set())
        await running.run(stop)
    (stored,) = await running.backend(running.flows[0]).read()
    assert not stored.entries
    assert 100 < stored.commits[-1].positions["samples", "samples"] == len(sink.records) < 500
    await running.run()
    assert sink.records == await outputs(MemorySource(samples(500, 50)), key="unit")


@pytest.mark.parametrize("trouble", [None, b"torn", b'{"x":0}'])
async def test_records_are_freed_without_the_garbage_collector(trouble):
    """It runs rarely, and a backlog of large records would fill the memory first."""

    def count_batches(batch, state):
        held.append(sum(type(each) in (Chunk, Batch) for each in gc.get_objects()))
        return batch

    values, held = [trouble if row % 2 and trouble else b'{"x":1}' for row in range(200)], []
    values[-2] = b'{"x":2}'
    operators = [
        step(invert),
        step(lambda batch, state: count_batches(batch, state) if 2 in batch.raw("x") else batch),
    ]
    gc.collect()
    gc.disable()
    try:
        await ran(operators, MemorySource(values, 2, codec=JSONCodec()))
    finally:
        gc.enable()
    assert 0 < max(held) < 30
