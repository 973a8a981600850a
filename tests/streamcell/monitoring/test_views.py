import asyncio
import base64
import io

import numpy as np
from PIL import Image

from streamcell.connectors.memory import MemorySource
from streamcell.monitoring.model_panel import MOST_KEYS, POINTS, ModelPanel
from streamcell.monitoring.views import FlowView
from streamcell.operators.cellular.operator import EdgeStep
from streamcell.pictures.picture import Frame
from streamcell.pipeline import Pipeline
from streamcell.stream.batch import Batch
from streamcell.stream.flow import FlowInput
from tests.kafka.clients import eventually
from tests.streamcell.monitoring.flows import Tap, flow_of, fuzzy, rbf, watched
from tests.streamcell.running import samples


async def target_of(endpoint, step=0, **keys):
    return (await endpoint.view(**keys))["flows"]["main"]["steps"][step]["targets"][0]


async def model_of(endpoint, step=0, **keys):
    async def described():
        return (await target_of(endpoint, step, **keys))["model"]

    return await eventually(described)


def take(panel, numbers, now, followed=(), key=lambda number: ""):
    batch = Batch.of([{"_time": number, "y": number} for number in numbers])
    batch.keys = list(map(key, numbers))
    panel.take(batch, followed, now)


async def test_the_page_gets_the_chosen_keys_own_values_and_an_idle_flows_rules(monkeypatch):
    monkeypatch.setattr("streamcell.monitoring.views.LOOK_SECONDS", 120.0)
    flow = flow_of(fuzzy(), rbf(), key="unit")
    async with watched(flow) as endpoint:
        await endpoint.view(main="u1")
        await flow.source.pour(samples(1000, units=2))
        shown = await target_of(endpoint, 1, main="u1")
        step = flow.steps[0].operator
        model = step.model_from(flow.meter.tasks[0].states["virtual"].peek("u1"))
        rules = list(map(str, model.rules()))
        assert rules

        async def shows_the_last_rules():
            return await model_of(endpoint, main="u1") == rules

        await eventually(shows_the_last_rules)

        assert (await target_of(endpoint, main="u1"))["effects"][0]["Dead time"] == "0 rows"

    written = [record for record in flow.steps[1].sink.records if record["unit"] == "u1"][-POINTS:]
    for part, field in {"served": "prediction", "deviations": "prediction_std", "actual": "y"}.items():
        assert shown[part] == [record[field] for record in written]


async def test_looking_changes_no_result():
    seen, unseen = flow_of(fuzzy(), rbf()), flow_of(fuzzy(), rbf(), source=MemorySource(samples(1500)))
    await Pipeline(name="plant", flows=[unseen]).run()
    async with watched(seen) as endpoint:
        for first in range(0, 1500, 500):
            await endpoint.view()
            await seen.source.pour(samples(500, first))
            await model_of(endpoint, 1)
    for field in ("virtual", "prediction", "prediction_std"):
        assert seen.steps[1].sink.column(field) == unseen.steps[1].sink.column(field)


async def test_a_late_label_stands_beside_what_was_served_for_its_sample():
    lab = Tap()
    flow = flow_of(rbf(), labels=FlowInput(lab, id="n"))
    async with watched(flow) as endpoint:
        await flow.source.pour([sample | {"n": n, "y": None} for n, sample in enumerate(samples(20))])
        await lab.pour([{"n": n, "y": 1.0 + n / 10} for n in range(10)])
        await flow.source.pour([{"n": 20, "a": 0.5, "b": 0.5}])
        await lab.pour([{"n": 20, "y": 1.5}])
        late = (await target_of(endpoint))["late"]
    assert (late["served"][-1], late["actual"][-1]) == (flow.steps[0].sink.records[-1]["prediction"], 1.5)


def test_unseen_a_slow_stream_is_kept_whole_and_a_fast_one_is_not_kept():
    slow, fast = ModelPanel(rbf()), ModelPanel(rbf())
    for number in range(100):
        take(slow, [number], now=1000 + number)
        take(fast, range(1000 * number, 1000 * number + 1000), now=1000 + number / 100)
    assert slow.content("")["targets"][0]["actual"] == list(range(100))
    assert len(fast.content("")["targets"][0]["actual"]) == 1

    # A viewer's chart never joins records that were not neighbours.
    take(fast, range(500_000, 500_100), now=1002)
    for first in (600_000, 600_100):
        take(fast, range(first, first + 100), now=1002, followed={""})
    assert fast.content("")["targets"][0]["actual"] == list(range(600_000, 600_200))


def test_only_usable_numbers_are_charted():
    panel = ModelPanel(rbf())
    labels = [1, "2.5", None, "x" * 10_000, 1e308, float("nan"), 10**400, {"y": 1}]
    panel.take(Batch.of([{"_time": None, "y": label} for label in labels]), (), now=1000)
    assert np.array_equal(panel.content("")["targets"][0]["actual"], [1, 2.5] + [np.nan] * 6, equal_nan=True)


def test_endless_keys_take_bounded_room_and_never_push_out_a_followed_one():
    panel = ModelPanel(rbf())
    for number in range(10 * MOST_KEYS):
        take(panel, [number], now=1000 + number, followed={"0"}, key=str)
    assert len(panel.keys) == MOST_KEYS
    assert "0" in panel.keys


async def test_a_picture_is_held_only_while_somebody_looks_and_is_sent_small():
    picture = np.zeros((1080, 1920), np.uint8)
    picture[300:700, 600:1200] = 200
    flow = flow_of(EdgeStep())
    view = FlowView(flow, asyncio.get_running_loop())
    flow.meter.watchers.append(view.watch)
    async with watched(flow):
        await flow.source.pour([{"image": Frame(picture)}])
        assert (await view.content(None))["steps"][0]["frame"] is None
        await flow.source.pour([{"image": Frame(picture)}])
        frame = (await view.content(None))["steps"][0]["frame"]
    shown, edges = (
        np.asarray(Image.open(io.BytesIO(base64.b64decode(frame[part].partition(",")[2]))).convert("L"))
        for part in ("picture", "edges")
    )
    assert (frame["number"], frame["width"], shown.shape, edges.shape) == (1, 1920, (360, 640), (360, 640))
    assert abs(int(shown[160, 300]) - 200) < 5
    assert edges[160, 197:203].max() > 200
    assert not edges[120:210, 220:380].any()
