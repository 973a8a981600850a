"""The report of a backtest."""

import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import streamcell
from streamcell.backtesting.charts import Chart, round_ticks
from tests.streamcell.plants import fleet, plant
from tests.tools import need


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.seen = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.seen += [tag, *dict(attributes)]


@pytest.mark.parametrize(
    ("rows", "options"), [(3, []), (40, ["--type", "fuzzy"]), (4000, ["--time", "when"])]
)
def test_the_report_stands_alone_and_keeps_names_as_text(backtest, tmp_path, rows, options):
    hostile = "<img src=x onerror=alert(1)>"
    frame = plant(rows).assign(idle=7.0).rename(columns={"a": hostile, "y": "</title><script>"})
    backtest(frame, "--report", "r.html", *options, target="</title><script>")
    page = (tmp_path / "r.html").read_text()
    tags = Tags(page).seen
    assert not {"img", "script", "link", "src", "href", "onerror"} & set(tags)
    assert tags.count("svg") == (4 if rows > 500 else 3)
    assert not re.search(r"\b(nan|inf)\b", page)
    for text in (
        "Predicted against actual",
        "Error over time",
        "Which inputs matter",
        "The worst misses",
        "Fuzzy rules",
        "&lt;img",
    ):
        assert text in page
    assert len(page) < 400_000


def test_the_report_has_dates_in_the_users_zone_and_marks_an_upset(backtest, tmp_path):
    frame = plant(5000)
    frame["y"] = 2_500_000 + 200_000 * frame.y
    frame.loc[1235, "y"] = 40_000_000
    backtest(frame, "--time", "when", "--zone", "Asia/Tokyo", "--report", "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "<td>2026-01-06 05:35</td><td>40,000,000</td>" in page
    assert "by time, in Asia/Tokyo" in page
    assert "The model helps" in page
    frame.loc[4000, "y"] = 40_000_000
    assert "so there is no verdict: correct them, or set --label-range" in backtest(frame)
    assert ">2,600,000</span>" in page
    assert page.count("off the scale, up to 40,000,000") >= 2


@pytest.mark.parametrize(
    ("low", "high"),
    [(2.4e6, 2.9e6), (1e12, 1e12 + 5), (-3e-9, 4e-9), (1e9, 1e9 + 0.01), (-0.02, 0.03), (0, 3e38)],
)
def test_axes_are_true_at_any_magnitude(low, high):
    ticks = round_ticks(low, high)
    assert len(ticks) > 2
    for value, text in ticks:
        assert float(text.replace(",", "")) == pytest.approx(value, abs=1e-3 * (high - low), rel=0)
    chart = Chart((0, 1), (low, high), [])
    chart.dots(np.array([0.2, 0.5]), np.array([low, high + 9 * (high - low)]), "actual")
    assert chart.html("").count("▲") == chart.html("").count("h.01") == 1


@pytest.mark.slow
def test_the_report_reads_on_a_phone_and_prints_every_unit(backtest, tmp_path):
    frame = pd.concat([fleet(), fleet().assign(unit=lambda frame: frame.unit + 12)])
    frame["y"], frame["unit"] = (
        2.5e6 + 2e5 * frame.y,
        "north-plant/line-4/feed-pump-" + frame.unit.astype(str),
    )
    backtest(frame, "--key", "unit", "--time", "when", "--report", "r.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=need("chromium"), args=["--disable-gpu"]).new_page(
            viewport={"width": 390, "height": 800}
        )
        page.goto((tmp_path / "r.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        boxes = [label.bounding_box() for label in page.locator(".chart span:visible").all()]
        assert len(boxes) > 25
        assert all(box["x"] >= 0 and box["x"] + box["width"] <= 390 and box["height"] >= 12 for box in boxes)
        assert page.locator(".square .x span:visible").count() >= 2
        last = page.get_by_role("cell", name="feed-pump-23", include_hidden=True)
        assert not last.is_visible()
        page.emulate_media(media="print")
        assert last.evaluate("cell => cell.checkVisibility()")


def test_every_unit_is_listed_the_losers_first_and_each_loser_is_charted(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"unit": [f"<u{row % 30}>" for row in range(6000)], "a": rng.random(6000)})
    losers = {f"<u{number}>" for number in range(20, 26)}
    frame["y"] = np.where(frame.unit.isin(losers), 0.5, frame.a) + rng.normal(0, 0.02, 6000)
    frame.loc[frame.unit == "<u7>", "y"] = None
    streamcell.backtest(frame, "y", key="unit", share=True, dynamics="off").report(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    table = page.partition("Errors by unit")[2].partition("</section>")[0]
    rows = [
        (f"<{key}>", remark)
        for key, remark in re.findall(r"<tr><td>&lt;(\w+)&gt;.*?<td>([^<]*)</td></tr>", table)
    ]
    assert {key for key, _ in rows} == set(frame.unit)
    assert {key for key, remark in rows[:6] if "loses" in remark} == losers
    assert rows[-1] == ("<u7>", "not scored")
    assert {f"<{key}>" for key in re.findall(r"<h3>unit &lt;(\w+)&gt;</h3><figure", page)} >= losers
