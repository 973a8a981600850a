import asyncio

import polars as pl
import pytest

from streamcell.connectors.files import order
from streamcell.connectors.files.sink import FileSink
from streamcell.connectors.files.source import FileSource
from streamcell.connectors.memory import MemorySink
from streamcell.connectors.tables import text
from streamcell.connectors.tables.grid import GridPiece
from streamcell.pipeline import Pipeline
from streamcell.stream.contracts import Operator
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow, FlowInput, Reading, Step
from streamcell.stream.times import TimeField

SECONDS = TimeField(field="t", unit="s")


class Witness(Operator):
    """Gives each sample the labels that came just before it."""

    added_fields = ("seen",)

    def __init__(self, *needs):
        self.needs = needs

    def fields_read(self, flow, feed):
        return Reading(self.needs) if feed.role == "samples" else Reading(optional=["y"])

    async def process(self, batch, state):
        labels = (
            list(zip(batch.labels_due.tolist(), batch.labels.column("y"), strict=True))
            if batch.labels
            else []
        )
        for row, record in enumerate(batch.records):
            record["seen"] = state[""].pop("early", []) + [label for due, label in labels if due == row]
        state[""].setdefault("early", []).extend(label for due, label in labels if due == len(batch))
        return batch


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(text, "PIECE_SIZE", 200)


@pytest.fixture
def file(tmp_path):
    def write(header, rows=(), name="s.csv"):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in (header, *rows)))
        return FileSource(path=tmp_path / name)

    return write


async def run(source, *needs, sink=None, dead=None, state_dir=None, stop_after=None, **settings):
    sink, stop = sink or MemorySink(), asyncio.Event()
    flow = Flow("f", source, [Step(Witness(*needs), sink)], dead_letters=dead or MemorySink(), **settings)
    if stop_after:
        flow.meter.watchers.append(lambda step, batch: len(sink.records) >= stop_after and stop.set())
    await Pipeline(name="p", flows=[flow], state_dir=state_dir).run(stop)
    return sink


def arrivals(sink):
    return {label: row for row, seen in enumerate(sink.column("seen")) for label in seen}


async def test_rows_flow_and_a_bad_one_is_a_dead_letter(file):
    dead = MemorySink(fields=["_id", "reason", "data"])
    sink = await run(file("Report\n\nx;note", ["1,5;ok", "", "2;a;b", "3;"]), dead=dead)
    assert sink.records == [
        {"x": 1.5, "note": "ok", "_id": "s.csv:0", "_time": None, "seen": []},
        {"x": 3, "note": None, "_id": "s.csv:2", "_time": None, "seen": []},
    ]
    reason = "line 6 of s.csv has 3 cells, and the table has 2 columns"
    assert dead.records == [{"_id": "s.csv:1", "reason": reason, "data": b"2;a;b\n"}]


async def test_records_have_the_flows_spelling(file):
    source = file("WHEN,Unit ,ДАВЛЕНИЕ,Note,other", ["13/01/1970,a,1,hi,0", "02/01/1970,b,2,ho,0"])
    time = TimeField(field="when", zone="UTC")
    sink = await run(source, "давление", key="unit", time=time)
    assert list(sink.records[0])[:5] == ["when", "unit", "давление", "Note", "other"]
    assert sink.column("_time") == [12 * 86_400_000, 86_400_000]
    sink = await run(source, "unit", sink=MemorySink(fields=["note", "UNIT", "unit", "absent"]))
    assert sink.records[1] == {"note": "ho", "UNIT": "b", "unit": "b"}


async def test_nested_fields_match_too(file):
    sink = await run(file('{"Fields": {"Temp": 1.5}}', name="s.jsonl"), "fields.temp")
    assert sink.column("fields.temp") == [1.5]


@pytest.mark.parametrize(("needs", "settings"), [(["z"], {}), ([], {"key": "z"}), ([], {"time": "z"})])
async def test_a_missing_column_is_refused_at_once(file, needs, settings):
    with pytest.raises(StreamcellError, match=r"s\.csv has no column 'z'; its columns are a, b"):
        await run(file("a,b", ["1,2"]), *needs, **settings)


async def test_a_labels_file_without_any_target_is_refused_at_once(file):
    with pytest.raises(StreamcellError, match=r"l\.csv has no column 'y'"):
        await run(file("id,x", ["1,2"]), labels=FlowInput(file("id,z", ["1,2"], "l.csv"), id="id"))


@pytest.mark.parametrize("count", [3, 500])
async def test_a_grown_file_goes_on_and_a_replaced_one_is_noticed(file, tmp_path, count):
    rows, sink = [f"{row},1" for row in range(count + 200)], MemorySink()
    await run(file("x,y", rows[:count]), sink=sink, state_dir=tmp_path, stop_after=100)
    assert len(sink.records) < 500
    await run(file("x,y", rows), sink=sink, state_dir=tmp_path)
    assert sink.column("x") == list(range(count + 200))
    with pytest.raises(StreamcellError, match="no longer starts as it did"):
        await run(file("x,y", ["0,2", *rows[1:]]), sink=sink, state_dir=tmp_path)
    with pytest.raises(StreamcellError, match=f"has 150 rows, and {count + 200} were read before"):
        await run(file("x,y", rows[:150]), sink=sink, state_dir=tmp_path)


@pytest.mark.parametrize("count", [1, 3, 150])
@pytest.mark.parametrize(
    ("name", "header", "line"), [("s.csv", "x,y\n", "%d,83.75\n"), ("s.jsonl", "", '{"x": %d, "y": 83.75}\n')]
)
@pytest.mark.parametrize("cut", [1, 5, 7])
async def test_a_half_written_last_line_is_read_again(tmp_path, count, name, header, line, cut):
    sink, path = MemorySink(), tmp_path / name
    half = (header + "".join(line % row for row in range(count + 1)))[:-cut]
    for content in (half, half, header + "".join(line % row for row in range(count + 3))):
        path.write_text(content)
        await run(FileSource(path=path), sink=sink, state_dir=tmp_path)
    assert [record["x"] for record in sink.records if record["y"] == 83.75] == list(range(count + 3))
    assert len(sink.records) <= count + 4


async def test_files_merge_by_time(file):
    labels = file("t,y", [f"{10 * row},{row}" for row in range(60)], "l.csv")
    sink = await run(
        file("t,x", [f"{row},0" for row in range(600)]), time=SECONDS, labels=FlowInput(labels, time=SECONDS)
    )
    assert arrivals(sink) == {row: 10 * row + 1 for row in range(60)}


@pytest.mark.parametrize("wild", [4_000_000_000, -5000, "never"])
@pytest.mark.parametrize("place", [0, 33, 34, 35])
async def test_wild_dates_move_no_other_row(file, wild, place):
    samples = [f"{wild if row in (place, place + 1) else row},0" for row in range(600)]
    labels = [f"{wild if row == place else 10 * row + 8},{row}" for row in range(59)]
    feed = FlowInput(file("t,y", labels, "l.csv"), time=SECONDS)
    sink = await run(file("t,x", samples), time=SECONDS, labels=feed)
    times = sink.column("t")
    found = {label: times[row] for label, row in arrivals(sink).items() if label != place}
    assert found == {row: 10 * row + 9 for row in range(59) if row != place}


async def test_labels_come_when_they_arrived(file, tmp_path):
    samples = [f"{row},0" for row in range(40)]
    lab = ["8,15,1", "10,13,2", "11,,3", "12,30,4"]
    sink, dead = MemorySink(), MemorySink()

    async def run_with(samples, lab):
        feed = FlowInput(
            file("t,Reported,y", lab, "l.csv"), time=SECONDS, arrived=TimeField(field="reported", unit="s")
        )
        await run(file("t,x", samples), time=SECONDS, labels=feed, sink=sink, dead=dead, state_dir=tmp_path)

    await run_with(samples, lab)
    assert arrivals(sink) == {2: 14, 1: 16, 4: 31}
    assert "'Reported' is missing or empty" in dead.records[0]["reason"]
    # A result added afterwards is read once, though it is dated before others.
    await run_with([*samples, "40,0"], [*lab, "9,14,5"])
    assert sink.column("seen")[40:] == [[5]]


async def test_a_file_with_the_newest_row_first_is_read_oldest_first(file, monkeypatch):
    source = file("t,x", [f"{row},0" for row in reversed(range(300))])
    assert (await run(source, time=SECONDS)).column("t") == list(range(300))
    monkeypatch.setattr(order, "MOST_SORTED_CELLS", 100)
    with pytest.raises(StreamcellError, match="sort it, oldest first"):
        await run(source, time=SECONDS)


@pytest.mark.parametrize("every", [1, 10])
async def test_files_without_times_advance_together(file, every):
    labels = file("id,y", [f"0,{row}" for row in range(600 // every)], "l.csv")
    sink = await run(file("id,x", ["0,0"] * 600), labels=FlowInput(labels, id="id"))
    assert arrivals(sink) == {row: every * (row + 1) for row in range(600 // every - 1)}
    assert set(sink.column("_time")) == {None}


async def test_a_folder_of_parquet_goes_on_with_new_files_and_notices_one_out_of_order(tmp_path):
    (folder := tmp_path / "history").mkdir()
    sink, source = MemorySink(), FileSource(path=folder)
    for name, rows in (("b", range(150)), ("d", range(150, 160))):
        pl.DataFrame({"X": rows}).write_parquet(folder / f"{name}.parquet")
        await run(source, "x", sink=sink, state_dir=tmp_path)
    assert sink.column("x") == list(range(160))
    pl.DataFrame({"X": [-1]}).write_parquet(folder / "c.parquet")
    with pytest.raises(StreamcellError, match="must come after the others"):
        await run(source, "x", sink=sink, state_dir=tmp_path)


async def test_a_table_stays_in_columns_until_records_are_asked_for(file, monkeypatch):
    class Sum(Operator):
        async def process(self, batch, state):
            batch.add("sum", batch.numbers(["a", "absent", "b"])[:, ::2].sum(axis=1))
            return batch

    monkeypatch.setattr(GridPiece, "records", None)
    source = file("t,unit,a,b", [f"{60 - row},u{row % 3},{row},0.5" for row in range(60)])
    sink = FileSink(path=source.path.with_name("out.csv"), fields=["unit", "sum"])
    await Pipeline(name="p", flows=[Flow("f", source, [Step(Sum(), sink)], key="unit", time=SECONDS)]).run()
    assert sink.path.read_text().split()[1:3] == ["u2,59.5", "u1,58.5"]
