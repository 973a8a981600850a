import asyncio
import csv
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamcell.connectors.files.sink import DeadLetterFile, FileSink
from streamcell.connectors.files.source import FileSource
from streamcell.connectors.memory import MemorySource
from streamcell.connectors.tables import Table
from streamcell.stream.batch import Batch
from streamcell.stream.contracts import TaskContext
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import Flow


def task(source=None, **settings):
    return TaskContext(
        Flow("f", source or MemorySource([]), []), SimpleNamespace(keeps_state=False), **settings
    )


async def write(path, *batches, mark=None, kind=FileSink, fields=None, **settings):
    """The mark after each batch."""
    marks = []
    async with kind(path=path, fields=fields).open(task(**settings), mark) as writer:
        for records in batches:
            assert await writer.write(Batch.of(records)) == {}
            marks.append(await writer.flush())
    return marks


def read(path):
    return [record for piece in Table(path).pieces() for record in piece.records()]


def cells(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


async def test_text_stays_text_in_a_spreadsheet(tmp_path):
    texts = ["=1+1", "+49 30", "-x", "@SUM(A1)", "\t=1", " =1", "\uff1d1", "'=1"]
    await write(tmp_path / "o.csv", [{"=name": text, "x": -1.5} for text in texts])
    assert cells(tmp_path / "o.csv") == [["'=name", "x"], *([f"'{text}", "-1.5"] for text in texts)]
    assert (tmp_path / "o.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert [record["=name"] for record in read(tmp_path / "o.csv")] == texts


async def test_a_quoted_negative_number_is_no_formula(tmp_path):
    await write(tmp_path / "o.csv", [{"v": value} for value in ("-5.08", "5.08", "-5+A1", "a\0b")])
    assert cells(tmp_path / "o.csv")[1:] == [["-5.08"], ["5.08"], ["'-5+A1"], ["a\0b"]]


async def test_any_value_has_a_cell(tmp_path):
    values = [math.nan, math.inf, None, True, 2**70, np.float32(0.5), {"a": [1]}, b"\xff", "\ud800", "温度"]
    await write(tmp_path / "o.csv", [{"v": value} for value in values], fields=["v", "absent"])
    expected = ["", "", "", "true", str(2**70), "0.5", '{"a":[1]}', "/w==", "\\ud800", "温度"]
    assert cells(tmp_path / "o.csv")[1:] == [[cell, ""] for cell in expected]


TEXTS = st.text("=+-@'\"ab ,;|\t\r\né温", max_size=6).map(lambda text: f"{text}z".lstrip())
NUMBERS = st.none() | st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(2**63), 2**63)


@given(
    st.lists(st.fixed_dictionaries({"n": st.integers(0, 9), "text": TEXTS, "x": NUMBERS}), min_size=1),
    st.sampled_from(["o.csv", "o.jsonl"]),
)
def test_what_is_written_reads_back(tmp_path_factory, records, name):
    path = tmp_path_factory.getbasetemp() / name
    asyncio.run(write(path, records[:2], records[2:], overwrite=True))
    assert read(path) == records


LATE = [[{"a": 1, "b": 'x\r\n"y'}], [{"a": 2}, {"a": 3, "lab, 1": 4}], [{"more": 5}], [{"a": 6}]]


async def test_a_late_field_gets_its_column(tmp_path):
    await write(tmp_path / "o.csv", *LATE)
    await write(tmp_path / "once.csv", [record for batch in LATE for record in batch])
    assert cells(tmp_path / "o.csv")[:4] == [
        ["a", "b", "lab, 1", "more"],
        ["1", 'x\r\n"y', "", ""],
        ["2", "", "", ""],
        ["3", "", "4", ""],
    ]
    assert (tmp_path / "o.csv").read_bytes() == (tmp_path / "once.csv").read_bytes()
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("name", ["o.csv", "o.jsonl"])
@pytest.mark.parametrize("kept", range(5))
async def test_a_restart_undoes_what_came_after_the_checkpoint(tmp_path, name, kept):
    path = tmp_path / "new" / name
    marks = await write(path, [], *LATE)
    whole = path.read_bytes()
    path.write_bytes(whole + b'7,"torn')
    await write(path, *LATE[kept:], mark=marks[kept])
    assert path.read_bytes() == whole


@pytest.mark.parametrize("name", ["o.csv", "o.jsonl"])
async def test_a_file_that_is_not_ours_is_kept(tmp_path, name):
    empty, full = await write(tmp_path / "first" / name, [], [{"a": 1}])
    path = tmp_path / name
    theirs = "\ufeffa,b\r\n2,3\r\n".encode() * 9
    path.write_bytes(theirs)
    for mark, message in [
        (None, "exists"),
        (empty, "exists"),
        (full, "not as it was at the last checkpoint"),
    ]:
        with pytest.raises(StreamcellError, match=f"{message}.*--overwrite"):
            await write(path, [{"a": 2}], mark=mark)
        assert path.read_bytes() == theirs
    await write(path, [{"a": 2, "b": 3}], mark=full, overwrite=True)
    assert read(path) == [{"a": 2, "b": 3}]


async def test_a_moved_folder_goes_on(tmp_path):
    (mark,) = await write(tmp_path / "old" / "o.jsonl", [{"a": 1}])
    (tmp_path / "old").rename(tmp_path / "new")
    await write(tmp_path / "new" / "o.jsonl", [{"a": 2}], mark=mark)
    assert read(tmp_path / "new" / "o.jsonl") == [{"a": 1}, {"a": 2}]


async def test_a_file_has_one_writer_and_is_not_the_flows_input(tmp_path):
    path = tmp_path / "o.csv"
    async with FileSink(path=path).open(task(), None) as writer:
        for records in LATE:
            await writer.write(Batch.of(records))
            with pytest.raises(StreamcellError, match="another sink or process"):
                await write(path, overwrite=True)
    with pytest.raises(StreamcellError, match="give the sink another file"):
        await write(path, source=FileSource(path=path), overwrite=True)
    with pytest.raises(StreamcellError, match="one_task = true"):
        await write(path, count=2, overwrite=True)
    assert len(cells(path)) == 6


async def test_a_file_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StreamcellError, match=r"cannot write .*o\.csv"):
        await write(tmp_path / "file" / "o.csv", [{"a": 1}])


async def test_dead_letters_are_kept_across_runs_and_never_doubled(tmp_path):
    path = tmp_path / "p.f.dead"
    await write(path, kind=DeadLetterFile)
    assert not path.exists()
    await write(path, [{"_id": "1", "data": b"\xff"}], kind=DeadLetterFile)
    mark, _ = await write(path, [{"_id": "2"}], [{"_id": "undone"}], kind=DeadLetterFile)
    await write(path, [{"_id": "3"}], mark=mark, kind=DeadLetterFile)
    letters = list(map(json.loads, path.read_text().splitlines()))
    assert letters == [{"_id": "1", "data": "/w=="}, {"_id": "2"}, {"_id": "3"}]
