"""Headless Chromium."""

from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from tests.tools import need

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True}

expect.set_options(timeout=30_000)


@asynccontextmanager
async def opened(address, path="/", **options):
    """Fails if the page raises an error, or asks for anything but its own server."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=need("chromium"), args=["--disable-gpu", "--disable-quic"]
        )
        page = await browser.new_page(**options)
        errors, requests = [], []
        page.on("pageerror", errors.append)
        page.on("request", lambda request: requests.append(request.url))
        await page.goto(address + path)
        yield page
        await browser.close()
    assert errors == []
    assert [url for url in requests if not url.startswith(address)] == []


def card(page, title):
    return page.locator("article", has=page.locator("h3", has_text=title))


def row_of(page, key):
    return page.locator(".units tr", has=page.get_by_role("link", name=key, exact=True))


async def cut_off(page):
    """The texts that reach past the window, or past their card."""
    return await page.evaluate("""() => [...document.querySelectorAll("main *, header *")].filter((each) => {
        const [own, card] = [each, each.closest(".card") ?? document.body].map((one) => one.getBoundingClientRect());
        return !each.closest(".uplot") && own.width && (own.left < card.left - 1 || own.right > card.right + 1);
    }).map((each) => each.textContent)""")
