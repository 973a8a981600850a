"""The live page in a browser."""

import os
import re
import signal
from datetime import datetime
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from playwright.async_api import expect

from streamcell.connectors.files.source import FileSource
from streamcell.connectors.video.source import VideoSource
from streamcell.operators.cellular.operator import EdgeStep
from streamcell.operators.measure.step import MeasureStep
from streamcell.stream.errors import InputError
from streamcell.stream.times import TimeField
from tests.connectors.video.cameras import RTSP_PASSWORD, RtspServer, free_port
from tests.connectors.video.clips import write_clip
from tests.kafka.clients import create_topic, produce
from tests.streamcell.monitoring.browser import PHONE, card, cut_off, opened, row_of
from tests.streamcell.monitoring.flows import flow_of, fuzzy, rbf, watched
from tests.streamcell.monitoring.plant import MINUTE, Plant
from tests.streamcell.running import Command, kafka_config, samples
from tests.tools import need

TOKEN = "0123456789abcdef"
MARKUP = '<img src=x onerror="document.title=1">&amp;'
ZONE = "Asia/Tokyo"
LONG_NAME = "north-plant/line-4/second_stage_debutanizer_overhead_analyser_{}"


def clock(milliseconds):
    return datetime.fromtimestamp(milliseconds / 1000, ZoneInfo(ZONE)).strftime("%Y-%m-%d %H:%M:%S")


def address_of(unit, flow="column"):
    return "/?" + urlencode({"flow": flow, "unit": unit})


async def test_the_page_lists_units_opens_one_and_users_text_stays_text():
    target, other_key, inputs = f"y{MARKUP}", f"u1{MARKUP}", [f"a{MARKUP}", "b"]
    records = [
        {
            MARKUP: other_key if n % 2 else "u0",
            inputs[0]: own["a"],
            "b": own["b"],
            target: own["y"] + n % 2 * 100,
        }
        for n, own in enumerate(samples(400))
    ]
    plant = flow_of(fuzzy(inputs=inputs, target=target), rbf(inputs=inputs, target=target), key=MARKUP)
    credentials = {"username": "anyone", "password": TOKEN}
    async with watched(plant, token=TOKEN) as endpoint:
        await plant.source.pour([*records, records[0] | {inputs[0]: MARKUP}, InputError(MARKUP)])
        async with opened(endpoint.address, http_credentials=credentials) as page:
            await expect(page.locator("#status")).to_have_text("live")
            await expect(card(page, "Recent dead letters").locator("td").last).to_have_text(MARKUP)
            await expect(row_of(page, "u0").last).to_contain_text(
                plant.steps[1].sink.records[-1]["prediction_reason"]
            )
            await expect(page.locator("[data-part=read]")).to_have_text("402")
            await expect(page.locator("img")).to_have_count(0)

            await page.get_by_role("link", name=other_key).first.click()
            value = card(page, f"prediction for {target}").locator("strong")
            await expect(value).to_have_text(re.compile(r"^10\d\.\d+$"))
            assert float(await value.inner_text()) == pytest.approx(
                plant.steps[1].sink.records[-2]["prediction"], abs=0.05
            )
            await expect(card(page, "Rules").locator(".firing")).to_contain_text(f"then {target} =")
            await expect(card(page, "Regions").locator(".map canvas")).to_be_visible()
            await expect(card(page, "What moves").last).to_contain_text(inputs[0])
            await expect(page.locator("img")).to_have_count(0)
            await expect(page).to_have_title(f"{other_key} · plant · streamcell")


@pytest.mark.slow
async def test_among_200_units_the_worst_are_first_and_each_has_its_own_figures():
    plant = Plant()
    async with watched(plant.flow(share=True)) as endpoint:
        await plant.run()
        async with opened(endpoint.address, timezone_id=ZONE) as page:
            names = page.locator(".units tbody a")
            await expect(names.first).to_have_text(plant.noisy)
            await expect(card(page, "prediction for purity")).to_contain_text("200 units")
            await expect(row_of(page, plant.silent).locator("[data-head=Quality]")).to_contain_text("old was")
            await expect(row_of(page, plant.silent).locator("[data-head=Age]")).to_have_text(
                re.compile(r"9\d min")
            )
            await expect(row_of(page, plant.broken)).to_contain_text(
                plant.served(plant.broken)[-1]["prediction_reason"]
            )
            await page.get_by_role("link", name="Age").click()
            await expect(names.first).to_have_text(plant.silent)
            await page.get_by_role("combobox").select_option("drift")
            await expect(row_of(page, plant.drifting)).to_contain_text("drifting")
            await page.get_by_role("link", name="Show more").click()
            await expect(names).to_have_count(100)
            await page.get_by_role("searchbox").fill("U19")
            await expect(names).to_have_count(11)
            await expect(names.first).to_have_text("u19")

            await page.get_by_role("link", name=plant.noisy).click()
            results = [result for result in plant.results if result["unit"] == plant.noisy]
            served = {record["_time"]: record["prediction"] for record in plant.served(plant.noisy)}
            misses = [each["purity"] - served[each["time"]] for each in results[-20:] if served[each["time"]]]
            rmse = np.sqrt(np.mean(np.square(misses)))
            await expect(page.locator(".figures.own")).to_contain_text(
                f"RMSE over {len(misses)} results{rmse:.2f}"
            )
            await expect(card(page, "What moves purity").locator("tr", has_text="feed")).to_contain_text(
                "8 min"
            )
            cells = card(page, "Lab results").locator("tbody tr").first.locator("td")
            await expect(cells.nth(0)).to_have_text(clock(results[-1]["time"]))
            await expect(cells.nth(1)).to_have_text(str(results[-1]["purity"]))
            await page.go_back()
            await expect(page.get_by_role("searchbox")).to_have_value("U19")
            await expect(names).to_have_count(11)


@pytest.mark.slow
async def test_a_value_is_never_shown_as_good_once_it_is_old():
    plant = Plant(units=5)
    flow = plant.flow(share=True)
    async with watched(flow) as endpoint:
        await plant.run()
        own = [sample for sample in plant.samples if sample["unit"] == "u0"][-25:]
        yesterday = [sample | {"unit": "late", "time": sample["time"] - 26 * 60 * MINUTE} for sample in own]
        await flow.source.pour(yesterday)
        async with opened(endpoint.address, address_of("late"), timezone_id=ZONE) as page:
            await expect(page.locator(".reading .badge")).to_have_text("old")
            await expect(page.locator(".when")).to_contain_text(
                f"26 h old, of {clock(yesterday[-1]['time'])}; it came"
            )

            await page.clock.install()
            await page.goto(endpoint.address + address_of("u0"))
            await expect(page.locator(".reading .badge")).to_have_text("good")
            await page.get_by_role("button", name="Pause").click()
            await expect(page.locator(".reading .badge")).to_have_text("was good")
            await page.clock.fast_forward(10 * MINUTE)
            await expect(page.locator(".reading .badge")).to_have_text("old")


@pytest.mark.slow
async def test_a_units_address_holds_through_a_reload_a_pause_and_a_mistake():
    plant = Plant(units=6)
    flow = plant.flow(share=True)

    async def shows(unit):
        await expect(page.locator(".unit-head h3")).to_have_text(f"unit {unit}")
        await expect(page.locator(".when")).to_contain_text(clock(plant.served(unit)[-1]["_time"]))
        value = float(await page.locator(".reading strong").inner_text())
        assert value == pytest.approx(plant.served(unit)[-1]["prediction"], abs=0.006)
        await page.locator(".plot").press("Home")
        await expect(page.locator(".readout")).to_contain_text(clock(plant.start))

    async with watched(flow) as endpoint:
        await plant.run()
        async with opened(endpoint.address, timezone_id=ZONE) as page:
            await page.get_by_role("link", name="u1").click()
            await page.reload()
            await shows("u1")

            await page.get_by_role("button", name="Pause").click()
            requests = []
            page.on("request", requests.append)
            await flow.source.pour(
                [{"unit": "u1", "time": plant.samples[-1]["time"] + MINUTE, "feed": 50, "reflux": 9}]
            )
            when = await page.locator(".when").inner_text()
            await expect(page.locator(".when")).not_to_have_text(when)
            assert requests == []
            await page.get_by_role("link", name="All units").click()
            await page.get_by_role("link", name="u0").click()
            await shows("u0")
            await expect(page.locator("#status")).to_contain_text("paused")
            await page.get_by_role("button", name="Resume").click()
            await page.go_back()
            await page.get_by_role("link", name="u1").click()
            await shows("u1")

            await page.goto(endpoint.address + address_of("u11"))
            await expect(page.locator(".unit-head")).to_contain_text("This unit is unknown here")
            await expect(page.locator("article")).to_have_count(0)


@pytest.mark.slow
async def test_the_page_follows_a_restart_with_other_flows():
    port, before = free_port(), [flow_of(rbf(), name="kept", key="unit"), flow_of(rbf(), name="removed")]
    states = ".flow-head .badge"
    first = watched(*before, port=port)
    endpoint = await first.__aenter__()
    async with opened(endpoint.address) as page:
        try:
            await before[0].source.pour(samples(300, units=2))
            await expect(page.locator(states)).to_have_text(["running"] * 2)
            await expect(row_of(page, "u0").locator(".badge").first).to_have_text("good")
        finally:
            await first.__aexit__(None, None, None)
        await expect(page.locator("#status")).to_contain_text("no answer since")
        await expect(page.locator(states)).to_have_text(["state unknown"] * 2)
        await expect(page.locator(".badge.good")).to_have_count(0)

        async with watched(
            flow_of(rbf(), name="new"), flow_of(rbf(output="v"), name="kept", key="unit"), port=port
        ):
            await expect(page.locator("h2")).to_have_text(["new", "kept"])
            await expect(page.locator(states)).to_have_text(["running"] * 2)
            await expect(page.locator(".units")).to_have_text(
                re.compile("v for y.*No unit has sent", re.DOTALL)
            )
            await page.goto(endpoint.address + "/?flow=removed")
            await expect(page.locator("#notice")).to_contain_text("There is no flow “removed”")


@pytest.mark.slow
async def test_a_chart_is_read_and_zoomed_by_keyboard_mouse_and_touch_and_nothing_is_cut_off():
    plant = Plant(units=5, name=LONG_NAME.format)
    unit = plant.units[0]
    async with watched(plant.flow(share=True)) as endpoint:
        await plant.run()
        async with opened(endpoint.address, timezone_id=ZONE, **PHONE) as page:
            await expect(row_of(page, unit)).to_be_visible()
            assert await cut_off(page) == []
            await page.get_by_role("link", name=unit).tap()
            chart, readout, everything = (
                page.locator(".plot"),
                page.locator(".readout"),
                page.get_by_role("button", name="All"),
            )

            for key in ("End", "ArrowLeft", "ArrowLeft"):
                await chart.press(key)
            record = plant.served(unit)[-3]
            await expect(readout).to_contain_text(f"{clock(record['_time'])} · {record['prediction']:.2f} ± ")
            await chart.press("PageUp")
            result = [result for result in plant.results if result["unit"] == unit][-1]
            await expect(readout).to_have_text(
                re.compile(f"{clock(result['time'])}.*lab result {result['purity']}")
            )
            assert await cut_off(page) == []
            await chart.press("+")
            await expect(everything).to_be_enabled()
            await chart.press("Escape")
            await expect(everything).to_be_disabled()

            async def minutes_shown():
                await expect(readout).to_contain_text("From")
                first, last = map(datetime.fromisoformat, (await readout.inner_text())[5:].split(" to "))
                await everything.tap()
                return (last - first).total_seconds() / 60

            async def across(*shares):
                await chart.scroll_into_view_if_needed()
                box = await page.locator(".plot .u-over").bounding_box()
                return [{"x": box["x"] + share * box["width"], "y": box["y"] + 50} for share in shares]

            left, right = await across(0.25, 0.5)
            await page.mouse.move(**left)
            await page.mouse.down()
            await page.mouse.move(**right, steps=4)
            await page.mouse.up()
            await page.mouse.move(0, 0)
            assert await minutes_shown() == pytest.approx(600 / 4, rel=0.1)

            await page.touchscreen.tap(**(await across(0.5))[0])
            await expect(readout).to_contain_text("±")
            touched = datetime.fromisoformat((await readout.inner_text())[:19]).replace(tzinfo=ZoneInfo(ZONE))
            assert 1000 * touched.timestamp() == pytest.approx(plant.start + 300 * MINUTE, abs=15 * MINUTE)
            screen = await page.context.new_cdp_session(page)
            for kind, shares in (
                ("Start", (0.4, 0.6)),
                ("Move", (0.3, 0.7)),
                ("Move", (0.1, 0.9)),
                ("End", ()),
            ):
                await screen.send(
                    "Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": await across(*shares)}
                )
            assert await minutes_shown() == pytest.approx(600 / 4, rel=0.1)


@pytest.mark.slow
async def test_a_bad_input_has_its_reason_and_a_dead_letter_its_time_and_line(tmp_path):
    rows = [
        f"{1_700_000_000 + 60 * n},{'u' * (n != 150)},{n % 7},{n % 5},{n % 7 + n % 5}" for n in range(300)
    ]
    (path := tmp_path / "bad.csv").write_text(
        "\n".join(["Export", "t,unit,a,b,y", *rows, "1700018000,u,Bad,1,"])
    )
    flow = flow_of(rbf(), source=FileSource(path=path), key="unit", time=TimeField(field="t", unit="s"))
    async with watched(flow) as endpoint, opened(endpoint.address, timezone_id=ZONE) as page:
        await expect(card(page, "Recent dead letters")).to_contain_text(
            f"{clock(1_700_009_000_000)}line 153 of bad.csv"
        )
        await page.get_by_role("link", name="u", exact=True).click()
        await expect(page.locator(".series .reason")).to_contain_text("'Bad'")
        await expect(card(page, "What moves").locator("tbody tr").first).to_contain_text("a suspect")
        await expect(card(page, "Why values were not good")).to_contain_text("bad input")


@pytest.mark.slow
async def test_an_rtsp_camera_shows_its_picture_state_and_measurements_until_it_goes(tmp_path):
    pictures = np.random.default_rng(0).integers(60, 70, (60, 240, 320, 3), np.uint8)
    pictures[:, 40:200, 100:180] += 150
    tools = {"strip": {"type": "width", "from": [20, 120], "to": [300, 120]}}
    with RtspServer(need("mediamtx"), need("ffmpeg"), tmp_path) as server:
        server.publish("line", write_clip(tmp_path / "line.mp4", list(pictures), rate=10))
        flow = flow_of(
            EdgeStep(), MeasureStep(tools=tools, mm_per_pixel=0.5), source=VideoSource(url=server.url("line"))
        )
        async with watched(flow) as endpoint, opened(endpoint.address) as page:
            await expect(card(page, "Camera and edges").locator(".badge")).to_have_text("good")
            for picture in await card(page, "Camera and edges").locator("img").all():
                await expect(picture).to_have_js_property("naturalWidth", 320)
            width = card(page, "Measurements").locator("tr", has_text="strip_width")
            await expect(width).to_have_text(re.compile(r"(39\.9|40\.0)\d* mmgood"))
            await page.get_by_role("link", name="strip_position").click()
            await expect(card(page, "strip_position").locator(".reading strong")).to_have_text(
                re.compile(r"^(59|60)\.\d+ mm$")
            )
            await page.set_viewport_size(PHONE["viewport"])
            assert await cut_off(page) == []

            server.__exit__()
            await expect(page.locator(".flow-head .badge")).to_have_text("camera down")
            await expect(page.locator("main .badge.good")).to_have_count(0)
            assert RTSP_PASSWORD not in await page.content()


@pytest.mark.slow
async def test_two_workers_show_as_one_and_a_silent_workers_units_are_not_called_unknown(
    tmp_path, brokers, name
):
    await create_topic(brokers, f"{name}-in", partitions=4)
    with Command("run", kafka_config(tmp_path, brokers, name, flow='key = "unit"'), "--workers", 2) as run:
        await run.shares_four_tasks()
        records = [
            own | {"y": own["y"] + n % 7 * (own["unit"] == "u17")}
            for n, own in enumerate(samples(4000, units=40))
        ]
        await produce(brokers, f"{name}-in", records, key="unit")
        await run.reaches("records_in_total", 4000)
        async with opened(run.address, "/?sort=error&rows=100") as page:
            names = page.locator(".units tbody a")
            await expect(page.locator("#process")).to_contain_text("2 workers")
            await expect(names).to_have_count(40)
            await expect(names.first).to_have_text("u17")

            worker = int(re.findall(r"worker \d is process (\d+)", run.log)[0])
            os.kill(worker, signal.SIGSTOP)
            await expect(page.locator("#status")).to_contain_text("1 worker did not answer")
            await page.goto(run.address + address_of("u99", "main"))
            await expect(page.locator(".unit-head")).to_contain_text("not every worker is ready to answer")

            # The units that change hands are listed once, with or without a new record.
            os.kill(worker, signal.SIGKILL)
            await run.says("starting another")
            await run.ready()
            await page.goto(run.address + "/?rows=100")
            await expect(names).to_have_count(40)
            assert len(set(await names.all_inner_texts())) == 40
