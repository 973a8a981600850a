import csv
import datetime
import io
import json
import zipfile

import numpy as np
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from streamcell.connectors.tables import Table, cells, text
from streamcell.stream.errors import InputError
from streamcell.stream.times import TimeField

CLEAN = (
    "time,unit,AT,AP,note,NOX\n"
    "2024-03-01T08:00:00,A,4.5878,1018.7,ok,81.952\n"
    '2024-03-01T09:00:00,A,-4.25,1018.3,"hot, wet",\n'
    "2024-03-13T10:00:00,B,3,1018.4,Köln,83.776\n"
)
NAMES = ["time", "unit", "AT", "AP", "note", "NOX"]
ROWS = [
    ["2024-03-01T08:00:00", "A", 4.5878, 1018.7, "ok", 81.952],
    ["2024-03-01T09:00:00", "A", -4.25, 1018.3, "hot, wet", None],
    ["2024-03-13T10:00:00", "B", 3, 1018.4, "Köln", 83.776],
]
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]


@pytest.fixture
def table(tmp_path):
    def make(content, name="t.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Table(path, **options)

    return make


def records(table):
    return [record for piece in table.pieces() for record in piece.records()]


def column(table, name):
    return [value for piece in table.pieces() for value in piece.column(name)]


def written(rows, number=str, **dialect):
    out = io.StringIO()
    spelt = ([number(cell) if isinstance(cell, float) else cell for cell in row] for row in rows)
    csv.writer(out, **dialect).writerows(spelt)
    return out.getvalue()


def with_comma(number):
    return str(number).replace(".", ",")


def grouped(thousands, point):
    return lambda number: f"{number:,}".translate({ord(","): thousands, ord("."): point})


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy hh:mm"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for line, row in enumerate(rows):
                sheet.write_row(line, 0, row)
    return path


HEADER, FIRST, *REST = CLEAN.splitlines(keepends=True)
BODY = FIRST + "".join(REST)
SAVED = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "byte-order mark": "\ufeff" + CLEAN,
    "unicode text": written([NAMES, *ROWS], with_comma, delimiter="\t").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "tabs": written([NAMES, *ROWS], delimiter="\t"),
    "bars": written([NAMES, *ROWS], delimiter="|"),
    "semicolons": written([NAMES, *ROWS], delimiter=";"),
    "decimal commas": written([NAMES, *ROWS], with_comma, delimiter=";"),
    "quoted decimal commas": written([NAMES, *ROWS], with_comma),
    "thousands commas": written([NAMES, *ROWS], grouped(",", ".")),
    "thousands points": written([NAMES, *ROWS], grouped(".", ","), delimiter=";"),
    "thousands spaces": written([NAMES, *ROWS], grouped("\xa0", ","), delimiter=";"),
    "thousands apostrophes": written([NAMES, *ROWS], grouped("'", "."), delimiter=";"),
    "all quoted": written([NAMES, *ROWS], quoting=csv.QUOTE_ALL),
    "padded": CLEAN.replace(",", ", ").replace(",  ", ", "),
    "padded after quotes": CLEAN.replace('wet"', 'wet" '),
    "typographic minus": CLEAN.replace("-4", "\u22124"),
    "trailing minus": CLEAN.replace("-4.25", "4.25-"),
    "negatives in brackets": CLEAN.replace("-4.25", "(4.25)"),
    "decomposed accent": CLEAN.replace("ö", "o\u0308"),
    "sep line": "sep=;\n" + written([NAMES, *ROWS], delimiter=";"),
    "title": "Turbine 3; March, draft\n\n" + CLEAN,
    "title with a stray quote": '"Turbine 3\n' + written([NAMES, *ROWS], delimiter=";"),
    "padded title": "Turbine 3,,,,,\n,,,,,\n" + CLEAN,
    "export details": "Exported:,2024-04-01\nRows,3\nSite,North\n" + CLEAN,
    "comments": "# Exported: 2024-04-01\n# Source: historian\n" + CLEAN,
    "header as comment": "# " + CLEAN,
    "groups": "When,,Inputs,,,Output\n" + CLEAN,
    "filled groups": "Id,Id,In,In,Id,Out\n" + CLEAN,
    "units": HEADER + ",,°C,mbar,,mg/m3\n" + BODY,
    "units and descriptions": HEADER + "Stamp,Unit,Air,Pressure,Note,Oxides\n-,-,°C,mbar,-,-\n" + BODY,
    "empty rows": HEADER + "\n" + FIRST + ",,,,,\n   \n" + "".join(REST) + ",,,,,\n\n",
    "empty columns": written([["", *row[:2], "", *row[2:], "", ""] for row in [NAMES, *ROWS]]),
    "two exports joined": HEADER + FIRST + "\ufeff" + HEADER + "".join(REST),
    "totals": CLEAN + "Total,,3.3,3055.4,,165.7\n",
    "json lines": "".join(json.dumps(record) + "\r\n\r\n" for record in RECORDS),
    "json lines with a mark": "\ufeff" + "\n".join(map(json.dumps, RECORDS)),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(table, form):
    saved = table(SAVED[form])
    assert saved.columns == NAMES
    assert records(saved) == RECORDS
    assert saved.numeric_columns == ["AT", "AP", "NOX"]
    np.testing.assert_array_equal(
        saved.read_numbers(["nox", "AT"]), [[81.952, 4.5878], [np.nan, -4.25], [83.776, 3]]
    )


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("1.5,2\n3,4.5\n", ["column_1", "column_2"]),
        ("1,5;2\n3;4,5\n", ["column_1", "column_2"]),
        (" \r\n\r\n  1.5000e+000  2.0000e+000\r\n  3.0000e+000  4.5000e+000\r\n", ["column_1", "column_2"]),
        ("Run 7\n1.5,2\n3,4.5\n", ["column_1", "column_2"]),
        ("a   b\n1.5 2\n3   4.5\n", ["a", "b"]),
        ("# a b\n1.5 2\n3 4.5\n", ["a", "b"]),
        ("flow,400\n1.5,2\n3,4.5\n", ["flow", "400"]),
        (",b\n1.5,2\n3,4.5\n", ["column_1", "b"]),
        ("T,T\n1.5,2\n3,4.5\n", ["T_1", "T_2"]),
        ("T, °C;p, bar\n1,5;2,0\n3,0;4,5\n", ["T, °C", "p, bar"]),
        ("T, °C\tp, bar\n1,5\t2,0\n3,0\t4,5\n", ["T, °C", "p, bar"]),
        ('"air\nflow",b\n1.5,2\n3,4.5\n', ["air flow", "b"]),
        ("Site:,North\na,b\n1.5,2\n3,4.5\n", ["a", "b"]),
        ("Site,North\n\na,b\n1.5,2\n3,4.5\n", ["a", "b"]),
        ("Exported,2024-01-01\na,b\n1.5,2\n3,4.5\n", ["a", "b"]),
        ("a,b\n\n1.5,2\n3,4.5\n", ["a", "b"]),
        ("a,b\nbar,K\n1.5,2\n3,4.5\n", ["a", "b"]),
    ],
)
def test_headers(table, content, names):
    found = table(content)
    assert found.columns == names
    assert found.read_numbers(names).tolist() == [[1.5, 2], [3, 4.5]]


def test_a_row_of_words_among_the_data_is_no_header(table):
    assert column(table("1,2\n3,4\nOff,Shutdown\n5,6\n"), "column_1") == [1, 3, "Off", 5]
    assert column(table(",a,b\nr1,1,2\nr2,x,y\nr3,3,4\n"), "a") == [1, "x", 3]
    assert column(table("a,b\nNaN,n/a\n1,2\n"), "b") == ["n/a", 2]


def test_settings_overrule_what_is_detected(table):
    assert table("1,2\n3,4\n", header_row=1).columns == ["1", "2"]
    assert len(records(table("a,b\n3,4\n", header_row=0))) == 2
    assert records(table("a:b\n3:4\n", separator=":")) == [{"a": 3, "b": 4}]
    assert records(table(CLEAN.encode("cp1252"), encoding="cp1252")) == RECORDS


@pytest.mark.parametrize(
    ("header", "typed"),
    [
        ("AFDP ", "afdp"),
        ("Давление", " ДАВЛЕНИЕ"),
        ("Größe", "GRÖSSE"),
        ("ISI", "\u0131s\u0131"),
        ("温度", "温度\u3000"),
        ("\uff34\uff11", "t1"),
        ("de\u0301bit", "DÉBIT"),
        ("air\xa0 flow", "Air flow"),
        ("µm", "\u03bcm"),
    ],
)
def test_names_match_whatever_their_padding_and_case(table, header, typed):
    found = table(f"{header},y\n1,2\n")
    assert found.read_numbers([typed]).tolist() == [[1]]


def test_a_name_that_fits_no_column_or_two_is_refused(table):
    found = table("Temp,TEMP,pressure\n1,2,3\n")
    assert found.find("TEMP ") == "TEMP"
    with pytest.raises(InputError, match="'temp' could be the column 'Temp' or 'TEMP'"):
        found.find("temp")
    with pytest.raises(
        InputError, match=r"did you mean 'pressure'\?\); its columns are Temp, TEMP, pressure"
    ):
        found.find("presure")


def test_only_numbers_are_read_as_numbers(table):
    odd = ["21.5", "", "2N.5", "1_0", "<0.05", "NaN", "inf", "1e999", "0x10", "10²", "-200", "-200.0", "007"]
    found = table("id,x\n" + "".join(f"{row},{cell}\n" for row, cell in enumerate(odd)), missing=[-200])
    np.testing.assert_array_equal(found.read_numbers(["x"])[:, 0], [21.5, *[np.nan] * 11, 7])
    assert column(found, "x")[1:5] == [None, "2N.5", "1_0", "<0.05"]


def test_codes_keep_their_spelling(table):
    found = table(
        f"lot,ns,serial,x\nA1,1700000000123456789,{'9' * 25},1\n1.10,1,007,2\n12E3,2,8,3\nB,3,9,4\nC,4,1,5\n"
    )
    assert column(found, "lot")[:3] == ["A1", "1.10", "12E3"]
    assert column(found, "ns")[0] == 1700000000123456789
    assert column(found, "serial")[:2] == ["9" * 25, "007"]


@pytest.mark.parametrize(("content", "example"), [("a;b\n1.234;2\n", "1.234"), ('a,b\n"1,234",2\n', "1,234")])
def test_thousands_or_decimals_must_be_said_if_nothing_shows_it(table, content, example):
    with pytest.raises(InputError, match=f"{example}.*`decimal`"):
        records(table(content))
    assert {column(table(content, decimal=mark), "a")[0] for mark in ".,"} == {1.234, 1234}


def test_any_cell_can_show_the_decimal_mark(table):
    assert column(table("a,b\n1.234,2\n"), "a") == [1.234]
    assert column(table("a;b\n1.234;2,5\n"), "a") == [1234]
    assert column(table("a;b\n1.234;2,5\n1.25;3,5\n1;4,5\n"), "a") == [1.234, 1.25, 1]
    assert column(table("a;b\n1,234;2\n" + "1;2\n" * 40_000 + "0,5;2\n"), "a")[::40_001] == [1.234, 0.5]


def test_a_rare_label_is_numeric(table):
    found = table("a,lab,note,none\n" + "1,,,\n" * 30_000 + "1,2.5,ok,\n")
    assert found.numeric_columns == ["a", "lab"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"1,2\n", "has 2 cells, and the table has 3"),
        (b"1,2,5,3\r\n", "has 4 cells"),
        (b'1,"2,3\n', "quote that is never closed"),
        (b"1,\xff,3\n", "is not UTF-8 text; set `encoding`"),
        (b"1,2," + b"x" * 140_000 + b"\n", "cell longer than the limit of 131,072"),
    ],
    ids=["short", "long", "quote", "bytes", "huge cell"],
)
@pytest.mark.parametrize("before", [2, 25_000])
def test_a_bad_row_spoils_only_itself(table, line, reason, before):
    read = records(table(b"a,b,c\n" + b"7,8,9\n" * before + line + b'7,8,9\n7,"8",9\n'))
    bad = read.pop(before)
    assert read == [{"a": 7, "b": 8, "c": 9}] * (before + 2)
    assert f"line {before + 2} of t.csv" in str(bad)
    assert reason in str(bad)
    assert bad.original == line


def test_a_row_past_the_limit_is_cut_and_the_next_is_read(table):
    read = records(table("a,b\n1,2\n" + "x" * 3_000_000 + "\n3,4\n"))
    assert read[::2] == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    assert "longer than the limit of 1,048,576" in str(read[1])


def test_a_writer_may_leave_out_empty_last_cells(table):
    assert column(table("a,b,lab\n1,2\n1,2\n1,2,5\n1,2\n"), "lab") == [None, None, 5, None]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "it is empty"),
        ("\n ,,\n", {}, "it is empty"),
        ("Größe,b\n1,2\n".encode("cp1252"), {}, "its header is not UTF-8 text; set `encoding`"),
        (("a,b\n" + "Köln,2\n" * 3).encode("cp1252"), {}, "line 2 is not UTF-8 text; set `encoding`"),
        (CLEAN.encode("utf-16")[:-1], {}, "cut short"),
        (bytes(range(1, 256)) * 9, {}, "it is not text"),
        (b"\xd0\xcf\x11\xe0....", {}, "old .xls workbook"),
        (b"PK\x03\x04....", {}, "not a readable xlsx"),
        ('[\n {"a": 1},\n {"a": 2}\n]', {}, "one JSON object on each line"),
        ("1," * 5000 + "1\n", {}, "5,001 columns; the limit is 4,096"),
        ("a" * 2**21, {}, "first line is longer than the limit"),
        (CLEAN, {"encoding": "rot13"}, "not the name of one"),
        (CLEAN, {"decimal": ";"}, "`decimal` must be"),
        (CLEAN, {"separator": "::"}, "`separator` must be"),
        (CLEAN, {"header_row": 9}, "`header_row` is 9"),
        (CLEAN, {"sheet": "x"}, "not an xlsx workbook"),
    ],
    ids=range(16),
)
def test_refusals_name_the_cause(table, content, options, message):
    with pytest.raises(InputError, match=message):
        table(content, **options)


def test_a_path_is_only_a_path(table, tmp_path):
    table("a,b\n9,9\n", "t1.csv")
    assert records(table("a,b\n1,2\n", "t[1]*.CSV")) == [{"a": 1, "b": 2}]
    with pytest.raises(InputError, match="No such file"):
        Table(tmp_path / "t?.csv")
    with pytest.raises(InputError, match="a folder"):
        Table(tmp_path)


def test_a_header_alone_is_a_table_without_rows(table):
    assert table("a,b").columns == ["a", "b"]
    assert table("a,b\n").read_numbers(["b"]).shape == (0, 1)


def test_json_lines_have_nested_and_late_fields(table):
    lines = '{"fields": {"Temp": "1.5"}}\n' * 6000 + 'oops\n[1]\n{"fields": {"Temp": NaN}, "lab": 2}\n'
    found = table(lines, "t.jsonl")
    assert found.columns == ["fields.Temp"]
    assert found.find("Fields") == "fields"
    numbers = found.read_numbers(["fields.temp", "LAB"])
    np.testing.assert_array_equal(numbers[[0, -1]], [[1.5, np.nan], [np.nan, 2]])
    bad = records(found)[6000]
    assert (bad.original, str(bad)[:41]) == (b"oops", "line 6001 of t.jsonl is not a JSON object")


def test_a_workbook_reads_as_the_clean_file(tmp_path):
    rows = [[None, datetime.datetime.fromisoformat(row[0]), *row[1:]] for row in ROWS]
    rows[0][3] = "4,5878"
    rows = [[], [None, "Turbine 3"], [], [None, *NAMES], rows[0], [], *rows[1:], [None, "Total", None, 3.3]]
    path = workbook(
        tmp_path / "t.xlsx", Cover=[["Read me"], ["Made in March"]], Data=rows, Old=[["z", "y"], [1, 2]]
    )
    assert records(Table(path)) == RECORDS
    assert records(Table(path, header_row=4, sheet="data")) == RECORDS
    assert records(Table(path, sheet="Old")) == [{"z": 1, "y": 2}]
    with pytest.raises(InputError, match="no sheet 'New', only Cover, Data, Old"):
        Table(path, sheet="New")


def test_a_sheets_error_is_reported_and_its_dates_are_times(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["day", "clock", "x"])
        sheet.write(1, 0, datetime.date(1970, 1, 2))
        sheet.write(1, 1, datetime.time(1, 0), book.add_format({"num_format": "hh:mm"}))
        sheet.write_formula(1, 2, "=1/0", None, "#DIV/0!")
    found = Table(tmp_path / "t.xlsx")
    (piece,) = found.pieces()
    assert piece.column("x") == ["#DIV/0!"]
    assert piece.times(found.time_field(TimeField(field="Day", clock="Clock", zone="UTC"))) == [90_000_000]


def test_a_small_workbook_cannot_ask_for_all_memory(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", 1)
        sheet.write("XFD1048576", 1)
    with pytest.raises(InputError, match="1,048,576 rows by 16,384 columns"):
        Table(tmp_path / "t.xlsx")
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("t.csv", CLEAN)
    with pytest.raises(InputError, match="not a readable xlsx"):
        Table(tmp_path / "other.zip")


@pytest.mark.parametrize(("late", "day"), [("13/02/1970", 31), ("02/13/1970", 1)])
def test_the_whole_file_tells_day_from_month(table, late, day):
    early = "when,x\n" + "01/02/1970,1\n" * 12_000
    time = TimeField(field="when", zone="UTC")
    with pytest.raises(InputError, match=r"'01/02/1970'.*`day_first`"):
        table(early).time_field(time)
    found = table(early + f"{late},1\n")
    assert next(found.pieces()).times(found.time_field(time))[0] == day * 86_400_000


def test_long_files_come_in_bounded_pieces(table):
    found = table("a,b\n" + "".join(f"{row},0.5\n" for row in range(60_000)))
    pieces = list(found.pieces())
    assert len(pieces) > 3
    assert [piece.column("a")[0] for piece in pieces] == [piece.first for piece in pieces]
    assert 0 < pieces[0].progress < pieces[1].progress < pieces[-1].progress == 1
    assert column(found, "a") == list(range(60_000))


def test_the_rest_of_a_line_that_is_being_written_is_no_row(table):
    found = table("a\n1\n2")
    pieces = found.pieces()
    assert next(pieces).column("a") == [1, 2]
    with found.path.open("a") as file:
        file.write("5\n")
    assert list(pieces) == []


SPELLINGS = st.one_of(
    st.floats(allow_nan=False, allow_infinity=False).flatmap(
        lambda number: st.sampled_from([repr(number), f"{number:.25e}", f"{number:+.4f}"])
    ),
    st.integers(-(2**70), 2**70).map(str),
    st.from_regex(r"-?(0|[1-9][0-9]{0,25})(\.[0-9]{1,30})?([eE][-+]?0?[0-9]{1,2})?", fullmatch=True),
    st.sampled_from(["-0", "-0.0", ".5", "5.", "2.2250738585072011e-308", "9007199254740993"]),
)


@given(st.lists(SPELLINGS, min_size=1, max_size=5), st.sampled_from(".,"))
def test_numbers_are_exactly_pythons(tmp_path_factory, spelt, mark):
    path = tmp_path_factory.getbasetemp() / "exact.csv"
    path.write_text("x;y\n" + "".join(f"{number};0.5\n" for number in spelt).replace(".", mark))
    read = Table(path, decimal=mark).read_numbers(["x"])[:, 0].tolist()
    assert read == list(map(float, spelt))


@given(
    st.lists(SPELLINGS | st.text("0123456789-+.,eE \n_x", max_size=6), min_size=1, max_size=3),
    st.sampled_from(".,"),
)
def test_a_cells_value_does_not_depend_on_its_neighbours(spelt, mark):
    def read(column):
        return cells.values_of(column, lambda: mark, is_text=False)

    # JSON has no such number, so each cell beside it is read on its own.
    assert repr(read([*spelt, *"12345"])[:-5]) == repr(read([*spelt, "+1"])[:-1])


WORDS = st.text('ab é"\n\r,;\t|', max_size=6).map(lambda inner: f"x{inner}y")


@given(
    st.lists(st.tuples(st.integers(-99, 99), WORDS, st.floats(0.01, 0.99)), min_size=2, max_size=12),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 60),
)
def test_any_dialect_reads_alike_wherever_pieces_end(tmp_path_factory, rows, separator, line_end, size):
    path = tmp_path_factory.getbasetemp() / "dialect.csv"
    content = written(
        [["n", "word", "x"], *rows],
        lambda x: x,
        delimiter=separator,
        lineterminator=line_end,
        quoting=csv.QUOTE_NONNUMERIC,
    )
    path.write_bytes(content.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "PIECE_SIZE", size)
        assert [tuple(record.values()) for record in records(Table(path))] == rows


@given(
    st.lists(st.sampled_from([*(bytes([byte]) for byte in b'a1,.;"\n\r\t #{\0\xff'), b"sep=", b"Total"])).map(
        b"".join
    )
)
def test_any_bytes_are_read_or_refused(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(content)
    read_or_refused(path)


def read_or_refused(path):
    try:
        found = Table(path)
        numbers = found.read_numbers(found.columns)
        assert len(numbers) == len(records(found))
        assert not np.isinf(numbers).any()
    except InputError as error:
        assert "\n" not in str(error)  # noqa: PT017


DAMAGE = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=3)), min_size=1, max_size=3
)


def damaged(content, edits):
    content = bytearray(content)
    for share, length, new in edits:
        content[int(share * len(content)) : int(share * len(content)) + length] = new
    return bytes(content)


@given(st.sampled_from(list(SAVED)), DAMAGE)
def test_a_damaged_text_table_is_read_or_refused(tmp_path_factory, form, edits):
    path = tmp_path_factory.getbasetemp() / "damaged.csv"
    path.write_bytes(damaged(SAVED[form] if isinstance(SAVED[form], bytes) else SAVED[form].encode(), edits))
    read_or_refused(path)


@given(st.sampled_from(["", "sheet1", "workbook", "sharedStrings", "styles"]), DAMAGE)
def test_a_damaged_workbook_is_read_or_refused(tmp_path_factory, part, edits):
    whole = workbook(tmp_path_factory.getbasetemp() / "whole.xlsx", Data=[NAMES, *ROWS])
    path = whole.with_name("damaged.xlsx")
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, damaged(source.read(name), edits if part and part in name else ()))
    if not part:
        path.write_bytes(damaged(whole.read_bytes(), edits))
    read_or_refused(path)
