import asyncio
import math

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from streamcell import (
    FileSink,
    FileSource,
    Flow,
    FlowInput,
    MemorySink,
    MemorySource,
    Operator,
    Pipeline,
    Step,
    StreamcellError,
    check_step,
    load_pipeline,
)
from streamcell.stream.watermark import Watermark
from tests.stream.rig import count, ran, step, stored_keys
from tests.stream.trace import Trace, traces

START, SECOND, DAY = 1_700_000_000_000, 1000, 86_400_000
YEAR_2099 = 4_070_908_800_000


def timed(*events):
    return [{"unit": unit, "t": START + after, "x": row} for row, (unit, after) in enumerate(events)]


def watermarks(times, leap=100):
    watermark = Watermark(leap)
    return [watermark.advance(time) for time in times]


def test_a_watermark_follows_the_earliest_of_three_times_and_doubts_a_leap():
    assert watermarks([1, 2, 3, 10**9, 4, 5, 6]) == [-math.inf, -math.inf, 1, 2, 3, 4, 4]
    ahead = watermarks([1, 2, 3, *[10**9] * 35, *[9] * 35])
    assert (ahead[36], ahead[37], ahead[-2], ahead[-1]) == (3, 10**9, 10**9, 9)


async def test_each_key_has_its_own_watermark():
    def shows(batch, state):
        batch.add("watermark", batch.watermarks - START)
        return batch

    events = [(unit, shift + second) for second in range(5) for unit, shift in (("a", 0), ("b", 500))]
    made = await ran([step(shows, watermark_leap=1e6)], timed(*events), key="unit", time="t")
    assert made.out.column("watermark") == [None] * 4 + [0, 500, 1, 501, 2, 502]


class Windows(Operator):
    """Sums x over each ten seconds."""

    async def process(self, batch, state):
        for key, time, x in zip(batch.keys, batch.times, batch.column("x"), strict=True):
            end = time - time % 10_000 + 10_000
            state[key][end] = state[key].get(end, 0) + x
            state.set_timer(key, end)
        return batch.emit([], [])

    def on_timer(self, key, time, state):
        return [{"x": state[key].pop(time)}]


async def test_timers_fire_in_event_time_and_the_rest_at_the_end():
    records = timed(*(("a", second * SECOND) for second in range(25)))
    made = await ran([Windows(), step(count)], records, key="unit", time="t")
    assert [(r["unit"], r["_time"] - START, r["x"], r["n"]) for r in made.out.records] == [
        ("a", 10_000, sum(range(10)), 1),
        ("a", 20_000, sum(range(10, 20)), 2),
        ("a", 30_000, sum(range(20, 25)), 3),
    ]
    assert len(set(made.out.column("_id"))) == 3


async def test_a_silent_keys_timer_goes_by_the_others_time_and_a_slow_clock_is_not_hurried():
    events = [("gone", 0)] + [
        (unit, second * SECOND - behind)
        for second in range(1, 40)
        for unit, behind in (("slow", 3_600_000), *[("a", 0)] * 3)
    ]
    made = await ran([Windows()], timed(*events), key="unit", time="t")
    fired = [(record["unit"], record["_time"] - START) for record in made.out.records]
    assert fired.index(("gone", 10_000)) < fired.index(("a", 20_000))
    assert len(fired) == len(set(fired)) == 9, "a window that was closed early would come twice"


@given(
    st.lists(
        st.tuples(st.sampled_from("abc"), st.integers(-3000, 9000) | st.just(10**12)),
        min_size=12,
        max_size=40,
    )
)
@settings(phases=[Phase.generate])
@pytest.mark.slow
def test_timers_and_expiry_keep_the_contract_whatever_the_times(steps):
    now, events = 0, []
    for unit, change in steps:
        now += change * (change < 10**12)
        events.append((unit, max(now, change)))
    check_step(Windows, timed(*events), key="unit", time="t", key_expiry="30s")


async def test_a_timer_that_raises_is_a_dead_letter_and_fires_no_more():
    class Inverse(Windows):
        def on_timer(self, key, time, state):
            state[key]["fired"] = state[key].get("fired", 0) + 1
            return [{"inverse": 1 / state[key].pop(time), "fired": state[key]["fired"]}]

    records = [
        record | {"x": int(not 10 <= row < 20)}
        for row, record in enumerate(timed(*(("a", s * SECOND) for s in range(35))))
    ]
    made = await ran([Inverse()], records, key="unit", time="t")
    assert [(record["inverse"], record["fired"]) for record in made.out.records] == [
        (0.1, 1),
        (0.1, 2),
        (0.2, 3),
    ]
    assert [
        (letter["_time"] - START, "ZeroDivision" in letter["reason"]) for letter in made.dead.records
    ] == [(20_000, True)]


@pytest.mark.parametrize("batch_size", [1, 1000])
async def test_idle_keys_expire_from_every_step_and_the_store(tmp_path, batch_size):
    events = [("gone", 0), ("back", 0), ("rare", 0)]
    events += [(unit, day * DAY) for day in range(40) for unit in ["busy", *["rare"] * (day % 9 == 8)]]
    options = {"key": "unit", "time": "t", "key_expiry": "10d", "state_dir": tmp_path}
    await ran([Trace(), step(count)], timed(*events[:8]), **options)
    made = await ran(
        [Trace(), step(count)], MemorySource(timed(*events, ("back", 40 * DAY)), batch_size), **options
    )
    assert {record["unit"]: record["n"] for record in made.out.records} == {"busy": 40, "rare": 5, "back": 1}
    for name in ("Trace", "count", "(time)"):
        assert await stored_keys(made, name) == ["back", "busy", "rare"]
    assert made.flow.meter.expired_keys == 2


GONE_AND_BUSY = timed(*[("gone", 0)] * 3, *(("busy", second * SECOND) for second in range(9)))


async def test_an_expiring_key_gives_up_its_open_window_and_what_it_holds():
    class Farewell(Windows):
        def on_expiry(self, key, state):
            return [{"x": "gone"}]

    flow = {"key": "unit", "time": "t", "key_expiry": "2s"}
    found = await asyncio.to_thread(check_step, Farewell, GONE_AND_BUSY, **flow)
    assert [(r["unit"], r["x"]) for r in found] == [
        ("gone", 3),
        ("gone", "gone"),
        ("busy", sum(range(3, 12))),
    ]


async def test_a_step_that_raises_on_expiry_makes_a_dead_letter():
    class Careless(Windows):
        def on_expiry(self, key, state):
            return state[key]["missing"]

    made = await ran([Careless()], GONE_AND_BUSY, key="unit", time="t", key_expiry="2s")
    assert made.dead.column("reason") == ["step Careless raised KeyError: 'missing'"]
    assert (made.out.column("unit"), made.flow.meter.expired_keys) == (["gone", "busy"], 1)


@pytest.mark.parametrize("burst", [1, 100])
async def test_a_clock_in_2099_makes_no_key_expire(burst):
    usual = [(unit, hour * 3_600_000) for hour in range(60) for unit in "ab"]
    events = [*usual[:20], *(("wrong", YEAR_2099 - START + n * SECOND) for n in range(burst)), *usual[20:]]
    made = await ran([step(count)], timed(*events), key="unit", time="t", key_expiry="10d")
    assert (made.out.column("n")[-2:], made.flow.meter.expired_keys) == ([60, 60], 0)


@pytest.mark.parametrize("batch_size", [7, 1000])
async def test_samples_and_labels_merge_by_the_time_in_their_records(batch_size):
    samples = [{"t": START + 10 * row, "x": row} for row in range(100)]
    labels = [{"taken": START + 5 + 70 * row, "x": 1000 + row} for row in range(14)]
    feed = FlowInput(MemorySource(labels, batch_size), time="taken")
    made = await ran([Trace()], MemorySource(samples, batch_size), time="t", labels=feed)
    merged = sorted(samples + labels, key=lambda record: record.get("t") or record["taken"])
    assert made.out.column("trace") == [
        t for t, record in zip(traces(merged), merged, strict=True) if "t" in record
    ]


async def test_a_list_of_sources_merges_by_time_past_null_and_wild_times():
    tags = [{"t": START + 10 * row, "x": row} for row in range(20)]
    tags[3]["t"] = YEAR_2099
    camera = MemorySource([{"x": 100}, {"x": 101}, {"x": 102}], times=[START + 55, None, START + 105])
    made = await ran([step(count)], [], source=[MemorySource(tags), camera], time="t")
    assert made.out.column("x") == [*range(6), 100, 101, *range(6, 11), 102, *range(11, 20)]
    assert made.out.records[6]["_id"] == "samples.2:0"


async def test_any_number_of_flows_chain_and_keep_the_time(tmp_path):
    source, time = MemorySource([{"t": START, "x": 1, "input_id": "own"}]), "t"
    for number in range(4):
        path = tmp_path / f"{number}.jsonl"
        last = MemorySink()
        steps = [Step(step(lambda batch, state: batch), [FileSink(path=path), last])]
        await Pipeline(name="p", flows=[Flow("f", source, steps, time=time, dead_letters=MemorySink())]).run()
        source, time = FileSource(path=path), [None, "_time"][number % 2]
    (record,) = last.records
    assert (record["_time"], record["input_time"]) == (START, START)
    ids = [record["input_" * depth + "id"] for depth in (1, 2, 3, 4)]
    assert ids == ["1.jsonl:0", "0.jsonl:0", "samples:0", "own"]


async def test_a_files_column_named_time_can_be_its_time(tmp_path):
    (tmp_path / "in.csv").write_text("_time,x\n2025-05-14T06:00:00Z,1\n")
    (tmp_path / "p.toml").write_text(
        'name = "p"\n[flows.f]\nsource = { type = "file", path = "in.csv" }\ntime = "_time"\n[[flows.f.steps]]\n'
        'type = "tests.stream.trace:Trace"\nsink = { type = "file", path = "out.jsonl", fields = ["_time"] }'
    )
    await load_pipeline(tmp_path / "p.toml").run()
    assert (tmp_path / "out.jsonl").read_text() == '{"_time":1747202400000}\n'


async def test_key_expiry_without_times_is_refused():
    with pytest.raises(StreamcellError, match="key_expiry goes by the records' time"):
        await ran([step(count)], [{"unit": 1}], key="unit", key_expiry="1d")
