from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamcell.connectors.tables import Table, frames
from streamcell.stream.errors import InputError
from streamcell.stream.times import TimeField

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)
INSTANT = 1_709_294_400_000


def records(table):
    return [record for piece in table.pieces() for record in piece.records()]


def times(table, name, **settings):
    time = table.time_field(TimeField(field=name, **settings))
    return [value for piece in table.pieces() for value in piece.times(time)]


def test_each_type_becomes_what_the_same_table_has_as_text(tmp_path):
    columns = {
        "at": pa.array([NOON, None], pa.timestamp("ns", "Asia/Tokyo")),
        "local": pa.array([NOON.replace(tzinfo=None)] * 2, pa.timestamp("ms")),
        "day": [date(2024, 3, 1), None],
        "span": [timedelta(seconds=1.5), None],
        "price": [Decimal("1.25"), None],
        "grade": pa.array(["A", None]).dictionary_encode(),
        "x": [2.5, float("nan")],
        "quoted": ["3.5", "Bad"],
        "on": [True, None],
        "fields": [{"FIC.PV": Decimal("4.5")}, None],
        "list": [[1, 2], None],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.dat")
    table = Table(tmp_path / "t.dat", missing=[1.25])
    first, second = records(table)
    assert first == {
        "at": "2024-03-01T12:00:00Z",
        "local": "2024-03-01T12:00:00",
        "day": "2024-03-01",
        "span": 1.5,
        "price": 1.25,
        "grade": "A",
        "x": 2.5,
        "quoted": "3.5",
        "on": True,
        "fields": {"FIC.PV": 4.5},
        "list": [1, 2],
    }
    assert second == dict.fromkeys(first) | {"local": first["local"], "quoted": "Bad"}
    numbers = table.read_numbers(["X", "quoted", "on", "fields.FIC.PV", "price"])
    np.testing.assert_array_equal(numbers, [[2.5, 3.5, 1, 4.5, np.nan], [np.nan] * 5])
    assert times(table, "at")[0] == INSTANT
    assert times(table, "local", zone="Europe/Berlin") == [INSTANT - 3_600_000] * 2
    with pytest.raises(InputError, match="`zone`"):
        times(table, "local")


def test_a_folder_is_one_table_in_the_order_of_its_names(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "PIECE_CELLS", 9)
    parts = {
        "unit=007/part-2.parquet": {"n": range(70)},
        "unit=007/part-10.parquet": {"n": [70.0], "lab": [1.5]},
        "unit=8/part-0.parquet": {"n": [71]},
        "_temporary/part-0.parquet": {"n": [-1]},
    }
    for name, columns in parts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pl.DataFrame(columns).write_parquet(tmp_path / name, row_group_size=16)
    table = Table(tmp_path)
    assert table.columns == ["n", "unit", "lab"]
    np.testing.assert_array_equal(
        table.read_numbers(["n", "lab"]).T, [range(72), [np.nan] * 70 + [1.5, np.nan]]
    )
    assert [record["unit"] for record in records(table)[-2:]] == ["007", 8]
    assert [piece.progress for piece in table.pieces()][-1] == 1


def test_a_path_is_only_a_path_and_a_cut_file_is_refused(tmp_path):
    pl.DataFrame({"x": [9]}).write_parquet(tmp_path / "t1.parquet")
    pl.DataFrame({"x": [1]}).write_parquet(path := tmp_path / "t[1]*.parquet")
    assert records(Table(path)) == [{"x": 1}]
    with pytest.raises(InputError, match="`decimal` is set"):
        Table(path, decimal=",")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="not readable Parquet, or is not yet whole"):
        Table(tmp_path)


def test_a_frames_row_numbers_are_no_input(tmp_path):
    pd.DataFrame({"x": [1.0, 2.0, 3.0], "y": 1.0}, index=[5, 2, 9]).to_parquet(tmp_path / "t.parquet")
    assert Table(tmp_path / "t.parquet").inputs("y", None) == ["x"]


def test_a_data_frame_is_a_table():
    index = pd.date_range(NOON, periods=3, freq="s").tz_convert("Asia/Tokyo")
    columns = {
        "x": [1.5, "Bad", None],
        7: pd.array([1, None, 3], "Int64"),
        "grade": pd.Categorical([*"AB", None]),
    }
    table = Table.of(pd.DataFrame(columns, index=index))
    assert table.columns == ["index", "x", "7", "grade"]
    assert times(table, "index") == [INSTANT, INSTANT + 1000, INSTANT + 2000]
    np.testing.assert_array_equal(table.read_numbers(["x", "7"]).T, [[1.5, np.nan, np.nan], [1, np.nan, 3]])
    assert [record["grade"] for record in records(table)] == ["A", "B", None]
    for frame in ({"x": np.array([1.5])}, pl.DataFrame({"x": [1.5]})):
        assert records(Table.of(frame)) == [{"x": 1.5}]
    with pytest.raises(InputError, match="the data frame cannot be read"):
        Table.of({"x": [1, 2], "y": [1, 2, 3]})


def test_long_ids_that_a_database_stores_as_decimals_keep_every_digit(tmp_path):
    ids = [2**53 + 1, 10**20 + 1, None]
    pl.DataFrame({"lot": pl.Series(ids, dtype=pl.Int128).cast(pl.Decimal(38, 0))}).write_parquet(
        tmp_path / "t.parquet"
    )
    (piece,) = Table(tmp_path / "t.parquet").pieces()
    assert piece.column("lot") == [record["lot"] for record in piece.records()] == ids
    assert np.array_equal(piece.numbers(["lot"])[:, 0], np.array(ids, float), equal_nan=True)
