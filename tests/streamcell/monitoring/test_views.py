import asyncio
import base64
import io
import time
from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image

from streamcell.connectors.files.source import FileSource
from streamcell.connectors.memory import MemorySource
from streamcell.monitoring.history import MOST_LABELS, MOST_VALUES
from streamcell.monitoring.monitor import Monitor
from streamcell.monitoring.settings import Http
from streamcell.monitoring.views import combined
from streamcell.operators.cellular.operator import EdgeStep
from streamcell.pictures.picture import Frame
from streamcell.pipeline import Pipeline
from streamcell.stream.flow import FlowInput
from streamcell.stream.times import TimeField
from tests.kafka.clients import eventually
from tests.streamcell.monitoring.flows import Tap, flow_of, fuzzy, rbf, watched
from tests.streamcell.monitoring.plant import Plant
from tests.streamcell.running import samples


async def step_of(endpoint, unit="", step=0, flow="main"):
    return (await endpoint.view(flow=flow, unit=unit))["flows"][flow]["unit"]["steps"][step]


async def output_of(endpoint, unit="", step=0, flow="main"):
    return (await step_of(endpoint, unit, step, flow))["outputs"][0]


async def table_of(endpoint, flow="main", **query):
    return (await endpoint.view(**query))["flows"][flow]["tables"][0]


async def test_a_unit_has_its_own_history_though_nobody_was_looking():
    flow = flow_of(fuzzy(), rbf(), key="unit")
    async with watched(flow) as endpoint:
        await flow.source.pour(samples(1000, units=2))
        model = flow.steps[0].operator.model_from(flow.meter.tasks[0].states["virtual"].peek("u1"))
        assert (await output_of(endpoint, "u1"))["model"]["rules"] == list(map(str, model.rules())) != []
        shown = await output_of(endpoint, "u1", step=1)
    written = [record for record in flow.steps[1].sink.records if record["unit"] == "u1"]
    past, labels = shown["past"], shown["past"]["labels"]
    assert past["value"] == [record["prediction"] for record in written]
    assert past["deviation"] == [record["prediction_std"] for record in written]
    assert shown["newest"]["value"] == written[-1]["prediction"]
    assert (labels["label"], labels["places"]) == ([record["y"] for record in written], past["places"])
    misses = [record["y"] - record["prediction"] for record in written[-20:]]
    assert shown["newest"]["error"] == pytest.approx(np.sqrt(np.mean(np.square(misses))))
    assert [(row["name"], row["value"]) for row in shown["inputs"]] == [
        (name, written[-1][name]) for name in "ab"
    ]
    assert shown["inputs"][0]["effect"]["Dead time"] == "0 rows"


async def test_a_slow_plant_shows_its_worst_units_and_lab_results_at_their_sampling_times():
    plant = Plant(units=12)
    async with watched(plant.flow(share=True)) as endpoint:
        await plant.run()
        rows = {row["key"]: row for row in (await table_of(endpoint, "column"))["rows"]}
        shown = await output_of(endpoint, plant.broken, flow="column")
    assert next(iter(rows)) == plant.noisy
    assert set(list(rows)[:4]) == {plant.noisy, plant.drifting, plant.silent, plant.broken}
    assert rows[plant.drifting]["is_drifting"]
    assert rows[plant.silent]["time"] == plant.served(plant.silent)[-1]["_time"]
    assert (shown["newest"]["quality"], shown["newest"]["value"]) == ("bad_input", None)
    assert shown["newest"]["reason"] == plant.served(plant.broken)[-1]["prediction_reason"]
    assert (shown["inputs"][0]["name"], shown["inputs"][0]["doubt"]) == ("feed", "it has no usable number")
    results = [result for result in plant.results if result["unit"] == plant.broken]
    served = {record["_time"]: record["prediction"] for record in plant.served(plant.broken)}
    labels = shown["past"]["labels"]
    assert list(zip(labels["places"], labels["label"], labels["value"], strict=True)) == [
        (result["time"], result["purity"], served[result["time"]]) for result in results
    ]


@pytest.mark.slow
async def test_among_10000_units_the_worst_or_any_other_is_found_within_a_second():
    flow = flow_of(rbf(share=True), key="unit")
    records = [own | {"y": own["y"] + 9 * (own["unit"] == "u9876")} for own in samples(30_000, units=10_000)]
    async with watched(flow) as endpoint:
        for first in range(0, len(records), 2000):
            await flow.source.pour(records[first : first + 2000])
        # The process's own time, which others on the machine do not add to.
        start = time.process_time()
        table, found = await table_of(endpoint), await table_of(endpoint, search="u123")
        shown = await output_of(endpoint, "u1234")
        assert time.process_time() - start < 1
    assert (table["counts"]["units"], table["rows"][0]["key"]) == (10_000, "u9876")
    assert (found["counts"]["found"], found["rows"][0]["key"]) == (11, "u123")
    assert shown["past"]["labels"]["label"] == [own["y"] for own in records[1234::10_000]]


async def test_of_a_fast_stream_the_latest_values_and_labels_are_kept():
    flow = flow_of(rbf(dynamics="off"))
    records = [sample | {"y": None if n % 4 else sample["y"]} for n, sample in enumerate(samples(12_000))]
    async with watched(flow) as endpoint:
        await flow.source.pour(records)
        past = (await output_of(endpoint))["past"]
    assert past["value"] == flow.steps[0].sink.column("prediction")[-MOST_VALUES:]
    assert past["places"] == list(range(12_001 - MOST_VALUES, 12_001))
    assert past["labels"]["label"] == [record["y"] for record in records[::4]][-MOST_LABELS:]


async def test_looking_changes_no_result():
    seen, unseen = flow_of(fuzzy(), rbf()), flow_of(fuzzy(), rbf(), source=MemorySource(samples(1500)))
    await Pipeline(name="plant", flows=[unseen]).run()
    async with watched(seen) as endpoint:
        for first in range(0, 1500, 500):
            await seen.source.pour(samples(500, first))
            assert (await output_of(endpoint, step=1))["model"]
    for field in ("virtual", "prediction", "prediction_std"):
        assert seen.steps[1].sink.column(field) == unseen.steps[1].sink.column(field)


async def test_after_a_restart_a_silent_unit_is_listed_and_a_label_without_a_time_finds_its_record(tmp_path):
    def build():
        lab = Tap()
        return lab, flow_of(rbf(), key="unit", labels=FlowInput(lab, id="n", key="unit"))

    lab, flow = build()
    async with watched(flow, state_dir=tmp_path):
        await flow.source.pour([sample | {"n": n} for n, sample in enumerate(samples(60, units=2))])
    lab, flow = build()
    async with watched(flow, state_dir=tmp_path) as endpoint:
        await flow.source.pour([{"unit": "u0", "n": n, "a": n / 200, "b": 0.5} for n in range(100, 105)])
        await lab.pour([{"unit": "u0", "n": 102, "y": 1.5}])
        rows, past = (await table_of(endpoint, sort="age"))["rows"], (await output_of(endpoint, "u0"))["past"]
        unknown = (await endpoint.view(flow="main", unit="u2"))["flows"]["main"]["unit"]
    assert [(row["key"], row["value"] is None) for row in rows] == [("u1", True), ("u0", False)]
    assert (past["is_timed"], past["places"], past["labels"]["places"]) == (False, [1, 2, 3, 4, 5], [3])
    assert not unknown["is_known"]


async def test_an_expired_unit_is_no_longer_listed():
    flow = flow_of(rbf(), key="unit", time=TimeField(field="t", unit="s"), key_expiry="1h")
    async with watched(flow) as endpoint:
        for unit, minutes in (("gone", range(5)), ("stays", range(5, 300))):
            await flow.source.pour(
                [{"unit": unit, "t": 1_700_000_000 + 60 * n, "a": n, "b": 1} for n in minutes]
            )
        assert [row["key"] for row in (await table_of(endpoint))["rows"]] == ["stays"]


@pytest.mark.parametrize(("token", "is_kept"), [(None, False), ("0123456789abcdef", True)])
async def test_no_history_is_kept_for_a_page_that_is_not_served(token, is_kept):
    flow = flow_of(rbf())
    monitor = Monitor(
        Pipeline(name="plant", flows=[flow], http=Http(host="0.0.0.0", token=token)), asyncio.Event()
    )
    async with monitor.running(nullcontext()):
        assert bool(flow.steps[0].operator.meter.targets[0].watchers) == is_kept


async def test_the_worker_that_holds_a_unit_speaks_for_it():
    flow, query = flow_of(rbf(), key="unit"), {"flow": "main", "unit": "u0"}
    async with watched(flow) as endpoint:
        stranger = await endpoint.view(**query)
        await flow.source.pour(samples(3))
        holder = await endpoint.view(**query)
    own = holder["flows"]["main"]
    former = {"flows": {"main": own | {"unit": own["unit"] | {"is_here": False, "steps": []}}}}
    view = combined([stranger, former, holder, None], query)
    assert (view["flows"]["main"]["unit"], view["unanswered"]) == (own["unit"], 1)


@pytest.mark.parametrize("is_newest_first", [False, True])
async def test_a_dead_letter_from_a_file_has_its_time_and_its_line(tmp_path, caplog, is_newest_first):
    rows = [f"{1_700_000_000 + 60 * n},{'u' * (n != 150)},{n % 7},{n % 5},{n % 3}" for n in range(300)]
    lines = ["Exported by the historian", "t,unit,a,b,y", *rows[:: -1 if is_newest_first else 1]]
    lines.insert(9, "")
    (path := tmp_path / "bad.csv").write_text("\n".join(lines))
    flow = flow_of(rbf(), source=FileSource(path=path), key="unit", time=TimeField(field="t", unit="s"))
    async with watched(flow) as endpoint:
        await eventually(lambda: flow.meter.records_in == 300)
        (letter,) = (await endpoint.view())["flows"]["main"]["dead_letters"]
        assert (await table_of(endpoint))["counts"]["units"] == 1
    place = f"line {lines.index(rows[150]) + 1} of bad.csv"
    assert (letter["place"], letter["time"]) == (place, 1000 * (1_700_000_000 + 60 * 150))
    assert f"({place}): the key field" in caplog.text


async def test_a_cameras_newest_frame_is_at_hand_and_is_sent_small():
    picture = np.zeros((1080, 1920), np.uint8)
    picture[300:700, 600:1200] = 200
    flow = flow_of(EdgeStep())
    async with watched(flow) as endpoint:
        await flow.source.pour([{"image": Frame(picture)}] * 2)
        step = await step_of(endpoint)
    frame = step["frame"]
    shown, edges = (
        np.asarray(Image.open(io.BytesIO(base64.b64decode(frame[part].partition(",")[2]))).convert("L"))
        for part in ("picture", "edges")
    )
    assert (frame["number"], frame["width"], shown.shape, edges.shape) == (1, 1920, (360, 640), (360, 640))
    assert abs(int(shown[160, 300]) - 200) < 5
    assert edges[160, 197:203].max() > 200
    assert not edges[120:210, 220:380].any()
    assert step["outputs"][0]["past"]["value"] == flow.steps[0].sink.column("density")


async def test_of_several_cameras_only_those_that_are_looked_at_have_a_picture_held():
    flow = flow_of(EdgeStep(), key="camera")
    frames = [
        {"camera": name, "image": Frame(np.zeros((48, width), np.uint8))}
        for name, width in (("a", 64), ("b", 96))
    ]
    async with watched(flow) as endpoint:
        await flow.source.pour(frames)
        assert [row["key"] for row in (await table_of(endpoint))["rows"]] == ["a", "b"]
        assert (await step_of(endpoint, "a"))["frame"] is None
        await flow.source.pour(frames)
        assert (await step_of(endpoint, "a"))["frame"]["width"] == 64
        assert (await step_of(endpoint, "b"))["frame"] is None
