import json

import pytest

from streamcell import (
    ComputeStep,
    FileSink,
    Flow,
    InputError,
    MemorySource,
    Pipeline,
    SimulatedCrash,
    Step,
    StreamcellError,
    TimeField,
)
from streamcell.connectors.state_file import FileStore


def pipeline(records, *sinks, state_dir=None, key=None, **source):
    step = Step(ComputeStep(fields={"v": "x + 0"}), sinks)
    flow = Flow(
        "f", MemorySource(records, **source), [step], key=key, time=key and TimeField(field="t", unit="s")
    )
    return Pipeline(name="p", flows=[flow], state_dir=state_dir)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_fields_are_renamed_for_that_sink_alone(tmp_path):
    renamed = FileSink(path=tmp_path / "a.jsonl", rename={"v": "x", "v_quality": "AI-1.Q"})
    chosen = FileSink(
        path=tmp_path / "b.csv", fields=["v", "v_reason", "at.y"], rename={"v_reason": "why", "at.y": "y"}
    )
    await pipeline([{"x": "1.5", "at": {"y": 2}}, {"x": None}], renamed, chosen).run()
    first = lines(tmp_path / "a.jsonl")[0]
    assert (first["x"], first["input_x"], first["AI-1.Q"], "v" in first) == (1.5, "1.5", "good", False)
    assert (tmp_path / "b.csv").read_text("utf-8-sig").split() == [
        "v,why,y",
        "1.5,,2",
        ",x",
        "is",
        "missing,",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rename": {"a": "c", "b": "c"}}, "two fields the name 'c'"),
        ({"fields": ["a", "b"], "rename": {"a": "b"}}, "two fields the name 'b'"),
        ({"fields": ["new"], "rename": {"a": "new"}}, "both take the flow's names"),
        ({"heartbeat": "1m"}, "needs a deadband"),
        ({"deadband": {"v": -1}}, "deadband.v"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        FileSink(path="out.csv", **settings)


@pytest.mark.parametrize("size", [1, 3, 100])
async def test_a_deadband_reports_drift_loss_and_silence_alike_through_a_crash(tmp_path, monkeypatch, size):
    monkeypatch.setattr(FileStore, "commit_interval", 0.0)
    values = [10, 10.3, 10.5, 10.6, 10.2, None, None, 10.6, 10.6, 10.6, 10.6, 10.6, 10.6]
    records = [
        {"t": t, "unit": unit, "x": x if unit == "a" else 5} for t, x in enumerate(values) for unit in "ab"
    ]
    gated = FileSink(path=tmp_path / "gated.jsonl", deadband={"v": 0.5}, heartbeat="5s")
    whole = FileSink(path=tmp_path / "all.jsonl")
    built = pipeline(records, gated, whole, state_dir=tmp_path, key="unit", batch_size=size, crash_at=9)
    with pytest.raises(SimulatedCrash):
        await built.run()
    await built.run()
    written = lines(tmp_path / "gated.jsonl")
    assert [record["t"] for record in written if record["unit"] == "a"] == [0, 3, 5, 7, 12]
    assert [record["t"] for record in written if record["unit"] == "b"] == [0, 5, 10]
    assert len(lines(tmp_path / "all.jsonl")) == len(records)


async def test_a_change_of_quality_alone_is_written(tmp_path):
    records = [{"x": 1, "on": on} for on in (0, 0, None, None, 0)]
    step = ComputeStep(fields={"v": 'CASE WHEN "on" THEN 0 ELSE x END'})
    flow = Flow(
        "f", MemorySource(records), [Step(step, FileSink(path=tmp_path / "o.jsonl", deadband={"v": 9}))]
    )
    await Pipeline(name="p", flows=[flow]).run()
    assert [record["v_quality"] for record in lines(tmp_path / "o.jsonl")] == ["good", "suspect", "good"]


async def test_a_deadband_on_no_field_stops_a_new_flow(tmp_path):
    with pytest.raises(StreamcellError, match="deadband names 'w', which the records lack"):
        await pipeline([{"x": 1, "t": 0}], FileSink(path=tmp_path / "o.jsonl", deadband={"w": 1})).run()
