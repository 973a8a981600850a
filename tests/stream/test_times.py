import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamcell.stream.errors import InputError
from streamcell.stream.times import TimeField

INSTANT = 1_709_297_130_123  # 2024-03-01T12:45:30.123Z
MINUTE = INSTANT - 30_123
BERLIN = {"zone": "Europe/Berlin"}


def read(value, **settings):
    """The same alone, when a column is read at once, as beside a value that prevents that."""
    field = TimeField(field="t", **settings)
    (alone,), (beside, _) = field.milliseconds([value]), field.milliseconds([value, None])
    assert repr(alone) == repr(beside)
    return alone


@pytest.mark.parametrize("quoted", [False, True])
@pytest.mark.parametrize(
    "number",
    [1709297130.123, INSTANT, float(INSTANT), INSTANT * 1000 + 999, INSTANT * 10**6 + 999_999, INSTANT * 1e6],
)
def test_one_instant_in_any_unit(number, quoted):
    assert read(str(number) if quoted else number) == INSTANT


@pytest.mark.parametrize(
    ("value", "settings", "expected"),
    [
        (1709297130, {}, INSTANT - 123),
        ("2024-03-01T12:45:30.123Z", {}, INSTANT),
        (" 2024-03-01 18:15:30.123999999+05:30 ", BERLIN, INSTANT),
        ("20240301T124500Z", {}, MINUTE),
        ("2024-03-01 12:45:00 UTC", {}, MINUTE),
        (datetime(2024, 3, 1, 12, 45, tzinfo=UTC), {}, MINUTE),
        ("2024-03-01T13:45:30,123", BERLIN, INSTANT),
        ("2024-03-01 13.45", BERLIN, MINUTE),
        ("2024-03-01 13:45", {"zone": "+01:00"}, MINUTE),
        ("2024/3/1 13:45", BERLIN, MINUTE),
        ("2024年3月1日 13:45", BERLIN, MINUTE),
        ("01.03.2024 13:45:30,123", BERLIN, INSTANT),
        ("01/03/2024 13.45.00", BERLIN | {"day_first": True}, MINUTE),
        ("3/1/24 1:45 PM", BERLIN | {"day_first": False}, MINUTE),
        ("1/1/1970 12:00:01 AM", {"zone": "UTC", "day_first": False}, 1000),
        ("01-Mar-24 13:45:00", BERLIN, MINUTE),
        ("March 1, 2024 07:45 -0500", {}, MINUTE),
        ("1.1.1970 24:00", {"zone": "UTC"}, 86_400_000),
        (202403011345, BERLIN | {"format": "%Y%m%d%H%M"}, MINUTE),
        (45352.572916666664, BERLIN | {"unit": "spreadsheet"}, MINUTE),
        (5, {"unit": "s"}, 5000),
        (1.001, {"unit": "s"}, 1001),
        ("-5", {"unit": "ms"}, -5),
    ],
)
def test_forms(value, settings, expected):
    assert read(value, **settings) == expected


@pytest.mark.parametrize(
    ("value", "settings", "message"),
    [
        ("2024-03-01 13:45", {}, "set the time's `zone`"),
        ("01/03/2024", BERLIN, "`day_first`"),
        # Reading these and refusing the first twelve days of each month would be worse.
        ("13/03/2024", BERLIN, "`day_first`"),
        ("2024-10-27 02:30", BERLIN, "came twice"),
        ("2024-03-31 02:30", BERLIN, "was skipped"),
        *[(number, {}, "`unit`") for number in (0, 45352.5, 20240301, 202403011345, 10**30, float("nan"))],
        (INSTANT, {"unit": "s"}, "outside the years"),
        ("2024-03-01", {"format": "%d.%m.%Y"}, "does not fit the format"),
        *[(value, {}, "missing or empty") for value in (None, "")],
        *[
            (value, BERLIN, "not a time")
            for value in (True, [1], "soon", "31.02.2024", "1.1.2024 10:61", "1_0")
        ],
    ],
)
def test_what_is_unclear_gets_a_message(value, settings, message):
    error = read(value, **settings)
    assert isinstance(error, InputError)
    assert "'t'" in str(error)
    assert message in str(error)


@pytest.mark.parametrize(
    "settings",
    [
        {"zone": "Mars/Base"},
        {"zone": "localtime"},
        {"zone": "../x"},
        {"format": "%H:%M"},
        {"format": "%Y%m%d %Z"},
        {"unit": "spreadsheet"},
    ],
)
def test_wrong_settings_are_refused(settings):
    with pytest.raises(ValueError, match=r"zone|format"):
        TimeField(field="t", **settings)


def test_the_machines_zone_plays_no_part(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "America/New_York")
        time.tzset()
        found = read("2024-03-01 13:45", **BERLIN)
    time.tzset()
    assert found == MINUTE


def test_a_date_and_a_clock_may_be_two_nested_fields():
    field = TimeField(field="at.day", clock="at.clock", day_first=True, **BERLIN)
    good, bad = field.of_records(
        [{"at": {"day": "01/03/2024", "clock": "13.45.00"}}, {"at": {"day": "01/03/2024"}}]
    )
    assert good == MINUTE
    assert "'at.clock' is missing" in str(bad)


def test_units_may_differ_within_a_column():
    assert TimeField(field="t").milliseconds([MINUTE // 1000, MINUTE, MINUTE * 10**6]) == [MINUTE] * 3


@given(
    st.sampled_from(["Europe/Berlin", "America/Sao_Paulo", "Australia/Lord_Howe"]),
    st.sampled_from(["2018-03-24", "2018-10-27", "2018-02-17", "2018-11-03", "2018-03-31", "2018-10-06"]),
)
def test_local_times_around_a_change_of_the_clocks(zone, day):
    start = datetime.fromisoformat(f"{day}T00:00Z")
    moments = [(start + timedelta(minutes=20 * step)).astimezone(ZoneInfo(zone)) for step in range(150)]
    texts = [moment.replace(tzinfo=None).isoformat() for moment in moments]
    for moment, found in zip(moments, TimeField(field="t", zone=zone).milliseconds(texts), strict=True):
        if moment.replace(fold=0).utcoffset() == moment.replace(fold=1).utcoffset():
            assert found == moment.timestamp() * 1000
        else:
            assert "came twice" in str(found)


WRITTEN = ["%d.%m.%Y %H:%M:%S", "%d/%m/%y %I:%M:%S %p", "%b %d, %Y, %H:%M:%S", "%Y/%m/%d %H.%M.%S,%f"]


@given(st.lists(st.integers(0, 3 * 10**9), min_size=1, max_size=4), st.sampled_from(WRITTEN))
def test_written_times_read_alike_in_a_column_and_beside_a_bad_one(seconds, form):
    time = TimeField(field="t", zone="UTC", day_first=True)
    written = [datetime.fromtimestamp(second, UTC).strftime(form) for second in seconds]
    expected = [1000 * second for second in seconds]
    assert time.milliseconds(written) == time.milliseconds([*written, "soon"])[:-1] == expected
