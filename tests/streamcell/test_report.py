"""The report on a fleet."""

import re

import numpy as np
import pandas as pd

import streamcell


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
