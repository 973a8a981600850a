import tracemalloc
from collections import defaultdict

import numpy as np
import pytest

from streamcell.monitoring.history import LABEL, MOST_UNITS, MOST_VALUES, VALUE, History
from streamcell.monitoring.query import MOST_ROWS, Query
from streamcell.monitoring.rings import Rings
from streamcell.monitoring.units import Units, merged, newest_of, past_of
from streamcell.stream.quality import BAD_INPUT, EXTRAPOLATING, GOOD, SUSPECT

MINUTE = 60_000
NOW = 1000 * MINUTE


def serve(history, keys, time=NOW, value=1.0, quality=GOOD, reasons=None, seen=None):
    values = np.zeros(len(keys), VALUE)
    values["time"], values["value"], values["quality"] = time, value, quality
    arrivals = np.broadcast_to(np.array(time if seen is None else seen, float), len(keys))
    history.add_values(keys, arrivals, values, reasons or {})


def label(history, keys, **fields):
    labels = np.zeros(len(keys), LABEL)
    for name, column in ({"is_scored": True} | fields).items():
        labels[name] = column
    history.add_labels(keys, labels)


def order(history, now=NOW, **query):
    return [row["key"] for row in Units(history, now).table(Query(**query))["rows"]]


def test_each_ring_keeps_its_own_latest_records_as_their_number_grows():
    rng, kind = np.random.default_rng(0), np.dtype([("n", "i8")])
    rings, given, count = Rings(kind, nbytes=8 * 240, deepest=30), defaultdict(list), 0
    for size in (1, 3, 8, 9, 40, 240):
        rings.grow(size)
        for rows in (1, 7, 200):
            slots = (size * rng.random(rows) ** 3).astype(np.intp)
            rings.append(slots, np.arange(count, count + rows).view(kind))
            for count, slot in enumerate(slots.tolist(), count + 1):  # noqa: B020
                given[slot].append(count - 1)
            assert rings.depth == min(30, 240 // size)
            for slot in range(size):
                assert rings.of(slot)["n"].tolist() == given[slot][-rings.depth :]


def test_a_busy_unit_leaves_a_quiet_ones_history_alone():
    history = History()
    serve(history, ["quiet"] * 3, value=[1, 2, 3])
    for _ in range(20):
        serve(history, ["busy"] * 1000, value=range(1000))
    assert past_of(history, "quiet")["value"] == [1, 2, 3]
    assert past_of(history, "busy")["value"] == (list(range(1000)) * 5)[-MOST_VALUES:]


def test_endless_units_make_the_longest_silent_give_way():
    history = History(most_units=64)
    for number in range(50):
        keys = ["steady", *(f"{number}-{n}" for n in range(10))]
        serve(history, keys, time=number, value=number)
        label(history, keys, label=number)
    table = Units(history, NOW).table(Query(rows=100))
    assert 56 <= table["counts"]["units"] == len(table["rows"]) == 501 - table["counts"]["dropped"] <= 64
    assert past_of(history, "steady")["value"] == list(range(50))
    assert past_of(history, "49-9")["value"] == past_of(history, "49-9")["labels"]["label"] == [49]
    assert past_of(history, "0-0") is None


@pytest.mark.slow
def test_memory_stays_within_the_stated_bound():
    tracemalloc.start()
    try:
        history = History(inputs=20)
        for first in range(0, 2 * MOST_UNITS, 5000):
            keys = [f"unit-{number}" for number in range(first, first + 5000)]
            reasons = {
                row: f"{key} has a reason of its own, of a usual length" for row, key in enumerate(keys)
            }
            serve(history, keys, time=first, quality=BAD_INPUT, reasons=reasons)
            label(history, keys)
            assert tracemalloc.get_traced_memory()[0] < 80e6
    finally:
        tracemalloc.stop()


def test_the_newest_value_has_its_reason_however_many_reasons_there_have_been():
    history = History()
    serve(history, ["a"], quality=SUSPECT, reasons={0: "the first"})
    for first in range(0, 30_000, 6000):
        serve(
            history, ["b"] * 6000, quality=BAD_INPUT, reasons={row: f"{first + row}" for row in range(6000)}
        )
    past = past_of(history, "b")
    assert [newest_of(history, key, NOW)["reason"] for key in "ab"] == ["the first", "29999"]
    assert past_of(history, "a")["reasons"] == {}
    assert [past["reasons"][str(code)] for code in past["reason"][-2:]] == ["29998", "29999"]
    serve(history, ["a"])
    assert newest_of(history, "a", NOW)["reason"] is None


@pytest.mark.parametrize(
    ("scan", "age", "ahead", "is_old"),
    [(1, 4, 0, False), (1, 6, 0, True), (60, 200, 0, False), (0.001, 0.4, 0, False), (1, 6, 600, True)],
)
def test_a_value_is_old_by_its_units_own_pace_even_if_its_clock_is_ahead(scan, age, ahead, is_old):
    history = History()
    arrivals = NOW - MINUTE * (age + scan * np.arange(10)[::-1])
    serve(history, ["a"] * 10, time=arrivals + ahead * MINUTE, seen=arrivals)
    states = Units(history, NOW).table(Query())["states"]
    assert (states["old"], states["good"]) == (is_old, not is_old)


def test_a_value_of_yesterday_is_old_though_it_has_just_come():
    history = History()
    serve(history, ["a"] * 10, time=NOW - MINUTE * (26 * 60 + np.arange(10)[::-1]), seen=NOW)
    assert Units(history, NOW).table(Query())["states"]["old"] == 1


def fleet():
    history, keys = History(), ["fine", "far", "silent", "suspect", "drifting", "wrong", "fine too"]
    for minute in range(-30, 1):
        own = [key for key in keys if key != "silent" or minute < -10]
        qualities = [{"far": EXTRAPOLATING, "suspect": SUSPECT}.get(key, GOOD) for key in own]
        serve(history, own, time=NOW + minute * MINUTE, quality=qualities)
    label(history, keys, label=1000)
    for _ in range(20):
        drifts = [1, 0, 0, 0, -5, 2, 0]
        label(
            history,
            keys,
            label=[1, 0.9, 1.1, 1.2, 1.3, 10, 0.8],
            drift=drifts,
            is_drifting=np.less(drifts, -4),
        )
    return history


def test_the_worst_come_first_in_each_order():
    history = fleet()
    assert order(history) == ["wrong", "drifting", "suspect", "silent", "far", "fine", "fine too"]
    assert order(history, sort="error", rows=2) == ["wrong", "drifting"]
    assert order(history, sort="drift", rows=3) == ["drifting", "wrong", "fine"]
    assert order(history, sort="quality", rows=3) == ["silent", "suspect", "far"]
    assert order(history, sort="age", rows=1) == ["silent"]
    assert newest_of(history, "wrong", NOW)["error"] == pytest.approx(10)


def test_a_search_ignores_case_and_puts_the_exact_name_first():
    history = fleet()
    label(history, ["fine too"], label=100)
    assert order(history, search=" FINE") == ["fine", "fine too"]
    assert order(history, search=".*") == []


def test_the_workers_tables_merge_as_one():
    other = History()
    serve(other, ["there"])
    label(other, ["there"], label=2)
    query = Query(sort="error", rows=3)
    table = merged([Units(history, NOW).table(query) for history in (fleet(), other)], query)
    assert [row["key"] for row in table["rows"]] == ["wrong", "there", "drifting"]
    assert (table["counts"]["units"], table["states"]["good"], table["states"]["old"]) == (8, 5, 1)


def test_a_unit_that_has_moved_away_is_not_listed_and_one_that_only_has_state_is():
    history = History()
    serve(history, ["stays", "moves", "new"], time=[NOW - 1, NOW - 1, NOW + 1])
    history.reconcile({"stays", "restored"}, since=NOW)
    assert order(history) == ["restored", "stays", "new"]
    history.reconcile({"moves"}, since=NOW + 2)
    assert (order(history), past_of(history, "moves")["value"]) == (["moves"], [1])


@pytest.mark.parametrize(
    ("text", "rows"), [("7", 7), ("-1", 25), ("many", 25), ("9" * 5000, MOST_ROWS)], ids=range(4)
)
def test_an_address_cannot_ask_for_too_much(text, rows):
    assert Query.of({"rows": text, "other": "x"}).rows == rows
