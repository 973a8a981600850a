import contextlib
import shutil
from datetime import UTC, datetime
from types import SimpleNamespace

import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamcell import Batch, FileSink, StreamcellError
from streamcell.connectors.files import parquet_writer
from streamcell.connectors.tables import Table
from streamcell.stream.checkpoint import NoStore
from streamcell.stream.contracts import TaskContext

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)


def opened(path, position=None, overwrite=False):
    flow = SimpleNamespace(name="f", feeds=[], added_fields=[])
    sink = FileSink(path=path, format=None if path.suffix else "parquet")
    return sink.open(TaskContext(flow, NoStore(), overwrite=overwrite), position)


def numbered(numbers):
    return Batch.of([{"n": n} for n in numbers])


async def test_columns_are_typed_and_widen_without_loss(tmp_path):
    path, position = tmp_path / "out.parquet", None
    first = {"n": 1, "x": 2, "v": None, "flow": 1.5, "at": NOON, "^a.*$": True, "nested": {"a": [1]}}
    for record in (first, first | {"x": 2.5, "v": 3.5, "flow": "Bad", "late": "why"}):
        async with opened(path, position) as writer:
            assert await writer.write(Batch.of([record, {"n": object()}])) == {
                1: "the result cannot be written as parquet: it holds a object"
            }
            position = await writer.flush()
    same = {"n": 1, "at": NOON, "^a.*$": True, "nested": '{"a":[1]}'}
    assert pq.read_table(path).to_pylist() == [
        same | {"x": 2.0, "v": None, "flow": "1.5", "late": None},
        same | {"x": 2.5, "v": 3.5, "flow": "Bad", "late": "why"},
    ]
    assert [file.name for file in tmp_path.iterdir()] == ["out.parquet"]


async def test_a_folders_files_all_have_the_same_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_writer, "PART_ROWS", 2)
    monkeypatch.setattr(parquet_writer, "SECONDS_BETWEEN_MERGES", 0)
    async with opened(tmp_path / "out") as writer:
        await writer.write(numbered([0, 1]))
        await writer.flush()
        assert pd.read_parquet(tmp_path / "out")["n"].tolist() == [0, 1]
        await writer.write(Batch.of([{"n": 2, "lab": 1.5}]))
    assert len(list((tmp_path / "out").iterdir())) == 2
    assert pd.read_parquet(tmp_path / "out")["lab"].tolist()[2] == 1.5
    assert Table(tmp_path / "out").read_numbers(["n"]).ravel().tolist() == [0, 1, 2]


@settings(max_examples=25)
@given(st.sampled_from(["out.parquet", "out"]), st.lists(st.sampled_from("wwwcmk"), max_size=12))
async def test_after_a_crash_it_holds_exactly_the_committed_rows(tmp_path_factory, name, events):
    """Write, commit, merge, or kill. A kill is a copy of the folder as it is, with a torn end on the log."""
    folder, position, committed = tmp_path_factory.mktemp("sink"), None, 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet_writer, "PART_ROWS", 3)
        patch.setattr(parquet_writer, "SECONDS_BETWEEN_MERGES", 0)
        for life in ("c" + "".join(events)).split("k"):
            async with opened(folder / name, position) as writer:
                written = committed
                for event in life:
                    patch.setattr(parquet_writer, "SHARE_OF_TIME", 1e9)
                    if event == "w":
                        await writer.write(numbered([written, written + 1]))
                        written += 2
                        continue
                    clock = SimpleNamespace(monotonic=lambda event=event: 1e18 if event == "m" else -1.0)
                    patch.setattr(parquet_writer, "time", clock)
                    reached = await writer.flush()
                    if event == "c":
                        position, committed = reached, written
                folder = shutil.copytree(folder, tmp_path_factory.mktemp("sink"), dirs_exist_ok=True)
                with (folder / f".{name}.log").open("ab") as log:
                    log.write(b"\x81\xa1n")
            for file in folder.rglob("*.parquet"):
                pq.read_table(file)
        async with opened(folder / name, position) as writer:
            await writer.write(numbered([committed]))
    assert pl.read_parquet(folder / name)["n"].to_list() == list(range(committed + 1))


async def test_anothers_file_is_never_cut_or_replaced_unasked(tmp_path):
    async with opened(path := tmp_path / "out.parquet") as writer:
        await writer.write(numbered([0]))
        position = await writer.flush()
        with pytest.raises(StreamcellError, match="another sink or process"):
            await contextlib.AsyncExitStack().enter_async_context(opened(path, position))
    pl.DataFrame({"n": [7, 8]}).write_parquet(path)
    for given_position, message in ((None, "exists"), (position, "not as it was at the last checkpoint")):
        with pytest.raises(StreamcellError, match=message):
            await contextlib.AsyncExitStack().enter_async_context(opened(path, given_position))
    assert pl.read_parquet(path)["n"].to_list() == [7, 8]
    async with opened(path, position, overwrite=True) as writer:
        await writer.write(numbered([1]))
    assert pl.read_parquet(path)["n"].to_list() == [1]
