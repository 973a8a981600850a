"""Exports of historians, loggers and databases, whose layout or times take more than a header and rows."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from streamcell.connectors.tables import Table, delimited, text
from streamcell.connectors.tables.typed import TypedPiece
from streamcell.stream.errors import InputError
from streamcell.stream.times import TimeField


@pytest.fixture
def table(tmp_path):
    def make(*lines, **options):
        (tmp_path / "t.csv").write_text("".join(f"{line}\n" for line in lines))
        return Table(tmp_path / "t.csv", **options)

    return make


def records(table):
    return [record for piece in table.pieces() for record in piece.records()]


def times(table, **settings):
    time = table.time_field(TimeField(field="t", **settings))
    return [value for piece in table.pieces() for value in piece.times(time)]


GROUP, TYPES = "#group,false,true,false,false", "#datatype,string,long,dateTime:RFC3339,double"


@pytest.mark.parametrize("annotations", [[GROUP, TYPES], [TYPES, GROUP]])
@pytest.mark.parametrize("result", ["", "mean"])
def test_influxdbs_annotations_are_no_data_above_any_of_its_tables(table, annotations, result):
    head = [*annotations, "#default,_result,,,", ",result,table,_time,temp"]
    rows = [f",{result},{row // 6},2025-05-14T06:{row:02}:00Z,{row}.5" for row in range(12)]
    found = table(*head, *rows[:6], "", *head, *rows[6:])
    assert found.columns == ["result", "table", "_time", "temp"]
    assert [record["temp"] for record in records(found)] == [row + 0.5 for row in range(12)]


def test_a_loggers_rows_of_units_may_be_mostly_empty(table):
    found = table(
        '"TOA5","shed","CR300","1","os.1","Minute"',
        '"TIMESTAMP","RECORD",' + ",".join(f'"x{n}"' for n in range(7)),
        '"TS","RN"' + ',""' * 7,
        '"",""' + ',"Avg"' * 7,
        *(f'"2025-05-14 06:0{row}:00",{row}' + ",1.5" * 7 for row in range(9)),
    )
    assert [record["RECORD"] for record in records(found)] == list(range(9))


@pytest.mark.parametrize("word", ["?", "--", "Shutdown"])
def test_a_word_for_a_value_makes_no_header_of_the_first_row(table, word):
    found = table(f"B1,60.5,4.0,{word},46.0", *(f"B{row},61.5,3.9,8,46.4" for row in range(2, 9)))
    assert found.columns == [f"column_{number}" for number in range(1, 6)]
    assert len(records(found)) == 8


def test_wavelengths_are_still_names(table):
    assert table("assay,900.5,901,901.5", "1,2,3,4", "2,3,4,5").columns == ["assay", "900.5", "901", "901.5"]
    with pytest.raises(InputError, match="set `header_row`"):
        table("900,901", "1,2").find("assay")


def test_a_unit_that_is_the_same_down_a_column_is_read(table):
    rows = [f"{row}A;6{row},5 °C;1 234,5 m3/h;4{row}%;$1{row},25;{row} bar" for row in range(8)]
    found = table("unit;temp;flow;moist;cost;p", *rows)
    first = {"unit": "0A", "temp": 60.5, "flow": 1234.5, "moist": 40, "cost": 10.25, "p": 0}
    assert records(found)[0] == first
    assert found.inputs("moist", None) == ["temp", "flow", "cost", "p"]


def test_a_cell_in_another_unit_is_no_number(table):
    found = table("p,y", *["900.5 W,1"] * 300, "1.2 kW,2")
    np.testing.assert_array_equal(found.read_numbers(["p"])[-2:, 0], [900.5, np.nan])
    with pytest.raises(InputError, match=r"p holds text such as '900\.5 W', and its unit is not the same"):
        table("p,y", *["900.5 W,1", "1.2 kW,2"] * 4).inputs("y", None)
    with pytest.raises(InputError, match="`decimal`"):
        records(table("p;y", *["1,234 kg;1"] * 4))


def test_more_columns_than_a_model_takes_are_not_chosen_in_silence(table):
    found = table(",".join(f"w{n}" for n in range(301)), ",".join(["1"] * 301))
    with pytest.raises(InputError, match=r"300 other numeric columns, and a model takes 256.*`inputs`"):
        found.inputs("w0", None)


def written(table, form, step, count=60, start=datetime(2025, 5, 14, 6, tzinfo=UTC)):
    moments = [start + step * row for row in range(count)]
    return table("t,x", *(f"{moment:{form}},1" for moment in moments)), [
        1000 * m.timestamp() for m in moments
    ]


@pytest.mark.parametrize(
    "form",
    [
        *(
            f"{date} %H:%M"
            for date in ("%y/%m/%d", "%y-%m-%d", "%y.%m.%d", "%d/%m/%y", "%m/%d/%y", "%d.%m.%y")
        ),
        *("%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%y%m%d%H%M", "%y%m%d%H%M%S"),
    ],
)
def test_the_rows_show_the_form_of_their_dates(table, form):
    found, expected = written(table, form, timedelta(hours=1))
    assert times(found, zone="UTC") == expected


@pytest.mark.parametrize("form", ["%y/%m/%d", "%d/%m/%y", "%Y%m%d"])
def test_dates_alone_show_it_over_months(table, form):
    found, expected = written(table, form, timedelta(days=1), start=datetime(2025, 5, 14, tzinfo=UTC))
    assert times(found, zone="UTC") == expected


@pytest.mark.parametrize(("form", "step"), [("%y/%m/%d %H:%M", 1), ("%y/%m/%d", 1440)])
def test_a_year_that_could_be_first_or_last_is_asked_for(table, form, step):
    found, _ = written(table, form, timedelta(minutes=step), count=9)
    with pytest.raises(InputError, match=r"year first or last.*`format`"):
        times(found, zone="UTC")
    assert times(found, zone="UTC", year_first=True)[0] // 86_400_000 == 20_222


def test_a_date_in_one_number_is_never_taken_for_seconds(table):
    found, _ = written(table, "%Y%m%d%H", timedelta(hours=1))
    with pytest.raises(InputError, match="dates written as one number"):
        times(found)
    assert times(found, unit="s")[0] == 2025051406_000
    for number, form in ((2025051406, "%Y%m%d%H"), (202505140600, "%Y%m%d%H%M")):
        assert f'`format` to "{form}"' in str(TimeField(field="t", zone="UTC").milliseconds([number])[0])
    # Seconds of our own time may spell a date by chance.
    assert times(table("t,x", "1701011200,1", "1701011201,1"), zone="UTC")[0] == 1701011200_000


CELLS = st.sampled_from(
    ["1.5", "-2", "1e3", "", "Bad", "nan", "007", "1.234", "1,5", "4-", "(2)", "true", " 3", "+.5"]
)
STAMPS = [
    "2024-03-31T01:59:59.9999Z",
    "2024-03-31 02:30",
    "2024-03-30 02:30",
    "1969-12-31T23:59:59.9995+01:00",
]
LINES = st.one_of(
    st.tuples(st.just("{}"), st.sampled_from(["A", "n/a", "1.10", ""]), CELLS, CELLS).map(";".join),
    st.sampled_from(["", "t;unit;x;y", "Total;;1;2", "{};A;1", "{};A;1;2;3", ";;;", "soon;A;1;2"]),
    st.sampled_from(
        ['"{}";"A";"1";""', '{};"A;B";1', '{};"A;B";1;2', '{};"A""B";1;2', '{};A"B";1;2', '{};"A\nB";1;2']
    ),
)


@settings(max_examples=25)
@example(["{};A;1.5;007", "{};A;1.5;(2)"], STAMPS[0], ".", "\n")
@given(
    st.lists(LINES, max_size=3),
    st.sampled_from(STAMPS),
    st.sampled_from(".,"),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_a_large_file_reads_as_a_small_one_does(tmp_path_factory, odd, stamp, mark, end):
    usual = ['"{}";"A";2.25;Bad'.replace(".", mark), "{};B;3;4.5".replace(".", mark)] * 12
    path = tmp_path_factory.getbasetemp() / "large.csv"
    path.write_bytes(
        end.join(["\ufeffKöln", "t;unit;x;y", *usual, *odd, *usual]).replace("{}", stamp).encode()
    )

    def read():
        pieces = list(Table(path).pieces())
        time = TimeField(field="t", zone="Europe/Berlin")
        readings = (
            lambda piece: piece.numbers(["y", "x"]).tolist(),
            lambda piece: piece.column("unit"),
            lambda piece: piece.times(time),
            lambda piece: piece.records(),
        )
        return repr([[value for piece in pieces for value in read(piece)] for read in readings]), pieces

    expected, _ = read()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "LARGE_FILE", 0)
        patch.setattr(text, "PIECE_SIZE", 60)
        found, pieces = read()
    assert found == expected
    assert isinstance(pieces[0], TypedPiece) == (end != "\r")
