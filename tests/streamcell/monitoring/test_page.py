"""The live page in headless Chromium."""

import asyncio
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from streamcell.demo.conveyor import ConveyorSource
from streamcell.operators.cellular.operator import EdgeStep
from streamcell.stream.errors import InputError
from tests.streamcell.monitoring.flows import flow_of, fuzzy, rbf, watched
from tests.streamcell.running import samples
from tests.tools import need

TOKEN = "0123456789abcdef"
MARKUP = '<img src=x onerror="document.title=1">&amp;'

expect.set_options(timeout=30_000)


@asynccontextmanager
async def opened(chromium, address, **options):
    """Fails if the page raises an error, or asks for anything but its own server."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )
        page = await browser.new_page(**options)
        errors, requests = [], []
        page.on("pageerror", errors.append)
        page.on("request", lambda request: requests.append(request.url))
        await page.goto(address)
        yield page, requests
        await browser.close()
    assert errors == []
    assert [url for url in requests if not url.startswith(address)] == []


def card(page, title):
    return page.locator("article", has=page.locator("h3", has_text=title))


async def test_the_page_draws_models_and_cameras_and_users_text_stays_text():
    chromium = need("chromium")
    target, other_key = f"y{MARKUP}", f"u1{MARKUP}"
    inputs = [f"a{MARKUP}", "b"]
    records = [
        {
            MARKUP: other_key if n % 2 else "u0",
            inputs[0]: sample["a"],
            "b": sample["b"],
            target: sample["y"] + n % 2 * 100,
        }
        for n, sample in enumerate(samples(1600))
    ]
    plant = flow_of(fuzzy(inputs=inputs, target=target), rbf(inputs=inputs, target=target), key=MARKUP)
    camera = flow_of(EdgeStep(), name="gate", source=ConveyorSource())
    credentials = {"username": "anyone", "password": TOKEN}
    async with (
        watched(plant, camera, token=TOKEN) as endpoint,
        opened(chromium, endpoint.address, http_credentials=credentials) as (page, requests),
    ):
        prediction = card(page, "Prediction of")
        await expect(page.locator("#status")).to_have_text("live")
        await expect(prediction).to_contain_text("Waiting for records")

        await page.get_by_role("combobox", name=MARKUP).fill("u0")
        await page.keyboard.press("Enter")
        await expect(page.locator("h3", has_text="Prediction of")).to_contain_text(target)
        await page.wait_for_event("response", lambda response: "main=u0" in response.url)
        await plant.source.pour([*records, InputError(MARKUP)])
        await expect(prediction.locator("circle.actual")).to_have_count(300)
        await expect(prediction.locator("polygon.band")).to_have_count(1)
        latest = plant.steps[1].sink.records[-2]["prediction"]
        await expect(prediction.locator("strong")).to_have_text(f"{latest:#.4g}")
        await expect(card(page, "Rules").locator(".firing")).to_contain_text(f"then {target} =")
        await expect(card(page, "Regions").locator("rect.box").first).to_be_visible()
        await expect(card(page, "Regions").locator("svg")).to_contain_text(inputs[0])
        await expect(page.locator("td").last).to_have_text(MARKUP)
        await expect(page.locator("[data-part=read]").first).to_have_text("1,601")

        await page.get_by_role("combobox", name=MARKUP).fill(other_key)
        await page.keyboard.press("Enter")
        await page.wait_for_event("response", lambda response: "main=u1" in response.url)
        await plant.source.pour(records[:10])
        await expect(prediction.locator("strong")).to_contain_text("100")

        for picture in await page.locator(".pictures img").all():
            await expect(picture).to_have_js_property("naturalWidth", 640)
        await expect(page.locator("img")).to_have_count(2)
        await expect(page).to_have_title("plant · streamcell")

        await page.set_viewport_size({"width": 380, "height": 700})
        assert await page.evaluate("document.documentElement.scrollWidth") <= 380

        await page.get_by_role("button", name="Pause").click()
        await asyncio.sleep(0.5)
        asked = len(requests)
        await asyncio.sleep(1)
        assert len(requests) == asked

        await page.route("**/view*", lambda route: route.abort())
        await page.get_by_role("button", name="Resume").click()
        await expect(page.locator("#status")).to_have_text("no answer; trying again")
        await page.unroute("**/view*")
        await expect(page.locator("#status")).to_have_text("live")
