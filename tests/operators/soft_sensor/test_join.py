import random

import pytest

from streamcell.connectors.memory import SimulatedCrash
from streamcell.connectors.state_file import FileStore
from streamcell.operators.soft_sensor.ids import id_numbers
from streamcell.stream.errors import StreamcellError
from streamcell.stream.times import TimeField
from tests.operators.soft_sensor.kit import (
    DAY,
    HOUR,
    MINUTE,
    START,
    labels,
    outputs,
    pipeline,
    pupil,
    run,
    source,
)


def minutely(count, **fields):
    return [{"at": START + row * MINUTE, "x": row, "n": f"s{row}", **fields} for row in range(count)]


def label(taken, arrives, y, **fields):
    return {"taken": START + round(taken * MINUTE), "at": START + round(arrives * MINUTE), "y": y, **fields}


BOTH_WAYS = pytest.mark.parametrize("by", [{}, {"id": "n"}], ids=["time", "id"])


@BOTH_WAYS
async def test_labels_out_of_order_across_a_crash_train_on_their_own_samples(tmp_path, monkeypatch, by):
    monkeypatch.setattr(FileStore, "commit_interval", 0.0)
    samples = [{"at": START + hour * HOUR, "x": hour, "n": f"s{hour}"} for hour in (6, 7, 8, 10, 12, 16)]
    reports = [(6, 6.5, 1.0), (10, 13, 30.0), (8, 15, 20.0)]
    late = [label(60 * taken, 60 * at, y, n=f"s{taken}") for taken, at, y in reports]
    step, seen = pupil(), []
    step.meter.targets[0].watchers.append(seen.append)
    built = pipeline(step, source(samples, 1, crash_at=5), tmp_path, labels=labels(late, 1, **by))
    with pytest.raises(SimulatedCrash):
        await built.run()
    await built.run()
    assert step.lessons == [([6], 1.0, None), ([10], 30.0, None), ([8], 20.0, None)]
    served, meter = outputs(built).column("prediction"), step.meter.targets[0]
    assert meter.scored == 2
    assert meter.squared_error == pytest.approx((served[3] - 30) ** 2 + (served[2] - 20) ** 2)
    assert meter.hold_last_squared_error == 29**2 + 19**2
    decided = [batch.labels[batch.labels["is_scored"]] for batch in seen]
    assert [each for labels in decided for each in labels[["time", "label", "value"]].tolist()] == [
        (START + 10 * HOUR, 30.0, served[3]),
        (START + 8 * HOUR, 20.0, served[2]),
    ]


@BOTH_WAYS
async def test_repeated_corrected_old_early_and_wild_labels(by, caplog):
    late = [
        label(5, 10, 8.5, n="s5"),
        label(5, 11, 8.5, n="s5"),
        label(5, 12, 8.6, n="s5"),
        label(6, 13, 850, n="s6"),
        label(7, 14, "<0.05", n="s7"),
        label(8, 15, 1e308, n="s8"),
        label(40, 20, "9.5", n="s40"),
        label(9, 100, 7.0, n="s9"),
    ]
    step = pupil(label_range=[0, 100], max_wait="1h")
    await run(step, minutely(200), labels=labels(late, **by))
    assert step.lessons == [([5], 8.5, None), ([5], 8.6, 8.5), ([40], 9.5, None)]
    assert step.outcomes == {
        "learned": 2, "repeated": 1, "corrected": 1, "out_of_range": 1, "not_a_number": 2, "unmatched": 1
    }  # fmt: skip
    assert "y is not a usable number: '<0.05'" in caplog.text
    assert "could not join 1 label(s) of y" in caplog.text


@pytest.mark.parametrize(
    ("options", "taken", "expected"),
    [
        ({}, 20.4, [20]),
        ({}, 20.6, [21]),
        ({"tolerance": "10s"}, 20.4, None),
        ({"dead_time": "15m"}, 20.4, [5]),
        ({"window": "10m"}, 20, [15.5]),
        ({"window": "10m", "dead_time": "5m"}, 20, [10.5]),
        ({"window": "1h"}, 5, None),
        ({}, -30, None),
    ],
)
@pytest.mark.parametrize("arrives", [0, 30])
async def test_tolerance_dead_time_and_window(options, taken, arrives, expected):
    step = pupil(**options)
    await run(step, minutely(60), labels=labels([label(taken, arrives, 1.0)]))
    assert step.lessons == ([(expected, 1.0, None)] if expected else [])
    assert step.outcomes == {"learned" if expected else "unmatched": 1}


async def test_bad_samples_are_passed_over():
    samples = minutely(40)
    samples[20]["x"] = samples[8]["x"] = None
    nearest, averaged = pupil(), pupil(window="4m")
    await run(nearest, samples, labels=labels([label(20.1, 30, 1.0)]))
    await run(averaged, samples, labels=labels([label(10, 30, 1.0)]))
    assert nearest.lessons[0][0] == [21]
    assert averaged.lessons[0][0] == [pytest.approx((7 + 9 + 10) / 3)]


async def test_a_label_for_a_lot_averages_its_samples_and_an_id_can_be_shifted():
    samples = [sample | {"lot": sample["x"] // 10} for sample in minutely(50)]
    lot, shifted = pupil(), pupil(dead_time="3m")
    await run(lot, samples, labels=labels([label(0, 45, 1.0, batch="2")], id="batch", sample_id="lot"))
    await run(shifted, samples, labels=labels([label(0, 45, 1.0, of="samples:7")], id="of", sample_id="_id"))
    assert (lot.lessons[0][0], shifted.lessons[0][0]) == ([24.5], [4])


async def test_a_label_that_comes_before_its_lot_waits_for_the_whole_lot():
    samples = [sample | {"lot": sample["x"] // 10} for sample in minutely(50)]
    step = pupil()
    await run(step, samples, labels=labels([label(0, 5, 1.0, lot=2), label(0, 6, 2.0, lot=4)], id="lot"))
    assert step.lessons == [([24.5], 1.0, None), ([44.5], 2.0, None)]


async def test_labels_in_rows_can_have_a_dead_time_or_their_own_sampling_time():
    samples = minutely(100)
    for row in range(30, 100):
        samples[row] |= {"y": 5.0, "lab_time": START + (row // 30 * 30 - 20) * MINUTE}
    delayed, stamped = pupil(dead_time="12m"), pupil(sampled_at="lab_time")
    built, waited = pipeline(delayed, samples), []
    built.flows[0].meter.watchers.append(
        lambda *_: waited.append(delayed.meter.census(built.flows[0].meter.tasks[0].states.values()))
    )
    await built.run()
    await run(stamped, samples)
    assert delayed.lessons == [([18], 5.0, None)]
    assert 0 < max(census.waiting_samples for census in waited) < 40
    assert stamped.lessons == [([10], 5.0, None), ([40], 5.0, None), ([70], 5.0, None)]


@pytest.mark.parametrize("wrong", [4_070_908_800_000, 86_400_000], ids=["2099", "1970"])
@pytest.mark.parametrize("rows", [[0], [1], [500], range(500, 520), range(300, 900, 2)])
async def test_a_bad_clock_expires_nothing(wrong, rows):
    samples = [sample | {"t": sample["at"]} for sample in minutely(1000)]
    for row in rows:
        samples[row]["t"] = wrong
    late = [label(3, 990, 1.0), label(951, 10, 2.0)]
    step = pupil()
    built = pipeline(step, samples, time=TimeField(field="t", unit="ms"), labels=labels(late[::-1]))
    await built.run()
    assert step.lessons == [([951], 2.0, None), ([3], 1.0, None)]
    assert len(outputs(built).records) == 1000
    assert built.flows[0].meter.bad_clocks >= (wrong > START or rows != [0])


async def test_samples_expire_by_time_and_by_count_and_the_first_after_an_outage_wait():
    samples = minutely(300)
    for sample in samples[100:]:
        sample["at"] += 30 * DAY
    after = 30 * DAY / MINUTE
    late = [label(99, after + 290, 1.0), label(after + 100, after + 291, 2.0)]
    by_time, by_count = pupil(), pupil(max_waiting=150)
    for step in (by_time, by_count):
        await run(step, samples, labels=labels(late))
    assert by_time.lessons == [([100], 2.0, None)]
    assert by_count.outcomes == {"unmatched": 2}


async def test_memory_levels_off():
    step, sizes = pupil(max_waiting=100), []
    late = [label(0, row / 2, 1.0, n=f"never{row}") for row in range(6000)]
    built = pipeline(step, source(minutely(3000), 50), labels=labels(late, 100, id="n"))
    meter, memory = built.flows[0].meter, []
    meter.watchers.append(lambda *_: sizes.append(step.meter.census(meter.tasks[0].states.values())))
    meter.watchers.append(lambda name, _: memory.append(meter.tasks[0].states[name].nbytes))
    await built.run()
    assert max(size.waiting_samples for size in sizes) == max(size.early_labels for size in sizes) == 100
    assert max(memory) < 50_000
    assert step.outcomes == {"unmatched": 5900}


@BOTH_WAYS
async def test_a_label_makes_no_model_and_waits_for_its_keys_first_sample(by):
    step, models = pupil(max_waiting=5), []
    late = [label(3, -20 + number, 1.0, unit=f"other{number}", n="s3") for number in range(9)]
    late.append(label(3, -5, 2.0, unit="a", n="s3"))
    built = pipeline(step, minutely(10, unit="a"), key="unit", labels=labels(late, **by))
    meter = built.flows[0].meter
    meter.watchers.append(lambda *_: models.append(set(meter.tasks[0].states["prediction"]) - {None}))
    await built.run()
    assert models[-1] == {"a"}
    assert step.lessons == [([3], 2.0, None)]
    assert step.outcomes == {"learned": 1, "unknown_key": 5}


async def test_a_frozen_model_does_not_change_and_frozen_samples_are_never_learned():
    samples = [sample | {"service": "yes" if 20 <= sample["x"] < 40 else "0"} for sample in minutely(60)]
    step = pupil(freeze_if="service")
    sink = await run(step, samples, labels=labels([label(1, 5, 1.0), label(10, 25, 2.0), label(30, 50, 3.0)]))
    assert [lesson[1] for lesson in step.lessons] == [1.0, 2.0]
    assert len({round(r["prediction"] - r["x"], 6) for r in sink.records[19:41]}) == 1
    assert step.outcomes == {"learned": 2, "frozen": 1}


async def test_a_label_without_its_id_is_one_dead_letter():
    late = [label(0, 5, 1.0), label(0, 6, 2.0, n="s1")]
    first, second = pupil(), pupil(output="again")
    built = pipeline([first, second], minutely(10), labels=labels(late, id="n"))
    await built.run()
    assert built.flows[0].dead_letters.column("reason") == ["the label's id field 'n' is missing or empty"]
    assert first.lessons == second.lessons == [([1], 2.0, None)]


async def test_joining_by_time_needs_times():
    with pytest.raises(StreamcellError, match=r"works by time.*set the flow's `time`"):
        await run(pupil(), [{"x": 1}] * 5, labels=labels([label(0, 0, 1.0)]))


def test_ids_are_read_as_text_and_their_numbers_never_change():
    assert len(set(id_numbers([7, 7.0, "7"]))) == 1
    assert id_numbers([7])[0] == id_numbers(["7"])[0]
    assert len(set(id_numbers([f"S-{number}" for number in range(200_000)]))) == 200_000
    assert id_numbers(["S-1", "мазут\0"]).tolist() == [864407235816190, 4891168235573623]


@pytest.mark.parametrize("seed", range(4))
async def test_the_nearest_sample_is_the_one_that_a_plain_search_finds(seed):
    rng = random.Random(seed)
    samples = [
        {"at": row, "t": START + 1000 * row + rng.randint(-9000, 9000), "x": row} for row in range(1500)
    ]
    late = [{"at": 2000, "taken": START + rng.randrange(1_400_000), "y": float(n)} for n in range(100)]
    step = pupil(tolerance="700ms")
    await run(step, source(samples, 97), time=TimeField(field="t"), labels=labels(late))
    nearest = [(min(samples, key=lambda s: abs(s["t"] - each["taken"])), each) for each in late]
    expected = [([s["x"]], each["y"]) for s, each in nearest if abs(s["t"] - each["taken"]) <= 700]
    assert 50 < len(expected) < 100
    assert [lesson[:2] for lesson in step.lessons] == expected
