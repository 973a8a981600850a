from hypothesis import given
from hypothesis import strategies as st

from streamcell import Influx, InputError
from streamcell.connectors.formats.influx import record_of
from streamcell.connectors.tables import Table


async def test_lines_become_flat_records():
    message = (
        b"# from Telegraf\n"
        b'kiln,host=a\\ b,temp=north temp=61.2,n=3i,on=t,note="two\nlines, \\"quoted\\"" 1747202400000000000\r\n'
        b"kiln temp=6x\n"
        b"\n"
        b"dryer temp=1\n"
    )
    (first, bad, last), single = await Influx().decode([message, b"kiln temp=2 5"], None)
    assert first == {
        "measurement": "kiln",
        "host": "a b",
        "temp_1": "north",
        "temp": 61.2,
        "n": 3,
        "on": True,
        "note": 'two\nlines, "quoted"',
        "time": 1747202400000000000,
    }
    assert (bad.original, "is not InfluxDB line protocol" in str(bad)) == (b"kiln temp=6x", True)
    assert last == {"measurement": "dryer", "temp": 1.0}
    assert single == {"measurement": "kiln", "temp": 2.0, "time": 5}


async def test_other_bytes_get_a_reason():
    errors = await Influx().decode([b'{"temp": 1}', None, b"k t=1\0", b"k,a=\xff t=1"], None)
    assert all(isinstance(error, InputError) for error in errors)
    assert 'format = "json"' in str(errors[0])


def test_a_file_of_lines_is_a_table(tmp_path):
    (tmp_path / "metrics.out").write_text("# DML\nkiln,host=a temp=61.2 5\nkiln temp=\nkiln flow=3 6\n")
    table = Table(tmp_path / "metrics.out")
    first, bad, last = next(table.pieces()).records()
    assert (first["temp"], last["flow"], table.find("FLOW")) == (61.2, 3, "flow")
    assert "line 3 of metrics.out is not InfluxDB line protocol" in str(bad)


def escaped(text, letters):
    return "".join(f"\\{letter}" if letter in letters else letter for letter in text)


NAMES = st.text('ab,= "é', min_size=1, max_size=4).map("x{}".format)
VALUES = (
    st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(-1e300, 1e300)
    | st.text('a,= "\\\n', max_size=5)
)


@given(NAMES, st.dictionaries(NAMES.map("t{}".format), NAMES), st.dictionaries(NAMES, VALUES, min_size=1))
def test_any_point_comes_back_as_it_was_written(measurement, tags, fields):
    def spelt(value):
        if isinstance(value, str):
            return '"' + escaped(value, '"\\') + '"'
        return f"{value}i" if type(value) is int else str(value)

    series = [
        escaped(measurement, ", "),
        *(f"{escaped(k, ',= ')}={escaped(v, ',= ')}" for k, v in tags.items()),
    ]
    line = f"{','.join(series)} {','.join(escaped(k, ',= ') + '=' + spelt(v) for k, v in fields.items())} -5"
    assert record_of(line.encode()) == {"measurement": measurement, **tags, **fields, "time": -5}


@given(st.lists(st.sampled_from([b"k", b" ", b",", b"=", b"\\", b'"', b"1", b"i", b"t", b"\xff", b"a=1"])))
def test_a_damaged_line_is_a_record_or_a_dead_letter(parts):
    record = record_of(b"".join(parts))
    assert isinstance(record, InputError) or len(record) > 1
