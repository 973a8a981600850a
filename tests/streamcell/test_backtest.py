import json
import re
import tomllib
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

from streamcell.backtest import reading
from streamcell.backtest.findings import Findings, Trace
from streamcell.backtest.influence import influences
from streamcell.backtest.linear import LinearLearner
from streamcell.backtest.plan import Plan
from streamcell.backtest.replay import Replay
from streamcell.cli import main
from streamcell.config import load_pipeline
from streamcell.connectors.tables import Table
from streamcell.operators.fuzzy.model import FuzzyApproximator
from streamcell.operators.learning.waiting import WaitingLabels
from streamcell.operators.rbf.model import LocalRBF

START = datetime(2026, 1, 5, tzinfo=UTC)


def plant(rows=6000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((rows, 3)).round(5), columns=["a", "b", "idle"])
    frame["y"] = (np.sin(5 * frame.a) + 0.3 * frame.b + 0.02 * rng.normal(size=rows)).round(7)
    frame["when"] = [(START + timedelta(minutes=row)).isoformat() for row in range(rows)]
    return frame


@pytest.fixture
def backtest(tmp_path, monkeypatch, capsys):
    """Runs the command on a frame. Returns the figures, what it printed, or its one line of error."""
    monkeypatch.chdir(tmp_path)

    def backtest(frame, *arguments, fails=False, target="y", **saved):
        frame.to_csv("plant.csv", index=False, **saved)
        with pytest.raises(SystemExit) as ended:
            main(["backtest", "plant.csv", "--target", target, *arguments])
        out, err = capsys.readouterr()
        assert bool(ended.value.code) == fails, err
        if fails:
            assert err.count("\n") == 1
            return err
        return json.loads(out) if "--json" in arguments else out

    return backtest


def rmse(values, labels):
    return np.sqrt(np.nanmean((np.asarray(values, float) - labels) ** 2))


@pytest.mark.parametrize(
    ("kind", "model", "delay"),
    [("rbf", LocalRBF, 0), ("rbf", LocalRBF, 2500), ("fuzzy", FuzzyApproximator, 30)],
)
def test_the_figures_are_those_of_the_model_and_of_holding_the_last_label(backtest, kind, model, delay):
    frame = plant()
    figures = backtest(frame, "--json", "--type", kind, "--delay", str(delay))
    served = model().predict_learn(frame[["a", "b", "idle"]], frame.y, delay)
    assert (figures["rows"], figures["scored"]) == (6000, 5999 - delay)
    assert figures["rmse"] == pytest.approx(rmse(served, frame.y))
    assert figures["hold_last_rmse"] == pytest.approx(rmse(frame.y.shift(delay + 1), frame.y))
    assert figures["target_std"] == pytest.approx(frame.y[delay + 1 :].std(ddof=0))
    assert max(figures["second_half_rmse"], figures["rmse"]) < 0.6 * figures["linear_rmse"]
    assert figures["interval_coverage"] > (0.9 if delay < 100 else 0.5)


def test_a_table_as_saved_or_newest_first_gives_the_same(backtest):
    frame = plant(500)
    expected = backtest(frame, "--json")
    assert backtest(frame, "--json", "--inputs", "A, b,IDLE", sep=";", decimal=",", target=" Y") == expected
    assert backtest(frame[::-1], "--json", "--time", "when") == expected
    assert backtest(frame.reset_index(names=""), "--json") == expected
    renamed = frame.rename(columns={"a": "Flow, m3/h"})
    assert backtest(renamed, "--json", "--inputs", "Flow, m3/h,b,idle")["rmse"] == expected["rmse"]


def lab_sheet(frame):
    """Results come one to nine hours late, so not in the order of their samples."""
    lab = frame[20::25][["when", "y"]].rename(columns={"when": "taken"})
    late = pd.to_timedelta(np.random.default_rng(1).integers(60, 540, len(lab)) * 60 + 30, "s")
    lab["told"] = (pd.to_datetime(lab.taken) + late).map(datetime.isoformat)
    lab["n"] = lab.index
    lab.to_csv("lab.csv", index=False)
    return lab


@pytest.mark.parametrize(
    "join", [["--sampled", "taken"], ["--id", "n"], ["--sampled", "taken", "--window", "3m"]]
)
async def test_a_lab_sheet_gives_what_the_live_flow_gives(backtest, tmp_path, join):
    frame = plant().assign(n=range(6000))
    lab_sheet(frame)
    frame.loc[1234, "when"] = "2099-01-01T00:00:00+00:00"
    options = ["--labels", "lab.csv", "--arrived", "told", "--time", "when", "--inputs", "a,b", "--lags", "1"]
    figures = backtest(frame.drop(columns="y"), "--json", *options, *join)
    setting = "id" if "--id" in join else "time"
    (tmp_path / "p.toml").write_text(f"""
        name = "p"
        [flows.f]
        source = {{ type = "file", path = "plant.csv" }}
        time = "when"
        labels = {{ type = "file", path = "lab.csv", arrived = "told", {setting} = "{join[1]}" }}
        [[flows.f.steps]]
        type = "rbf"
        inputs = ["a", "b"]
        target = "y"
        lags = [1]
        window = "{join[3] if join[2:] else 0}"
        sink = {{ type = "file", path = "out.jsonl" }}
    """)
    pipeline = load_pipeline(tmp_path / "p.toml")
    await pipeline.run()
    live = pipeline.flows[0].steps[0].operator.meter.targets[0]
    assert figures["labels"] == {"learned": 240}
    assert 200 < figures["scored"] == live.scored < 240
    assert figures["rmse"] == pytest.approx(np.sqrt(live.squared_error / live.scored))
    assert figures["hold_last_rmse"] == pytest.approx(np.sqrt(live.hold_last_squared_error / live.scored))


def test_a_fixed_lab_delay_equals_a_delay_in_rows(backtest):
    frame = plant(2000).assign(n=range(2000))
    lab_sheet(frame)
    common = ["--json", "--labels", "lab.csv", "--inputs", "a,b"]
    by_time = backtest(frame, *common, "--time", "when", "--sampled", "taken", "--lab-delay", "1h")
    assert by_time == backtest(frame, *common, "--id", "n", "--delay", "60")


@pytest.mark.parametrize(
    "order", [["when"], ["unit", "when"], None], ids=["by time", "by unit", "newest first"]
)
@pytest.mark.parametrize(
    "options",
    [["--delay", "3", "--lags", "2"], ["--labels", "lab.csv", "--sampled", "taken", "--arrived", "told"]],
)
def test_each_key_gets_what_a_table_of_its_own_would(backtest, tmp_path, order, options):
    options = ["--json", "--time", "when", "--inputs", "a,b", *options]
    units = {"<b>": plant(900), "7": plant(1200).assign(y=lambda frame: 5 - 2 * frame.y)}
    labs, alone = {}, {}
    for unit, frame in units.items():
        labs[unit] = lab_sheet(frame)
        alone[unit] = backtest(frame, *options)
    labs["gone"] = labs["7"][:2]
    pd.concat(labs, names=["Unit"]).reset_index(0).to_csv("lab.csv", index=False)
    whole = (
        pd.concat(units, names=["unit"]).reset_index(0).sort_values(order or "when", ascending=bool(order))
    )
    figures = backtest(whole, *options, "--key", "unit", "--report", "r.html")
    for unit, own in alone.items():
        assert figures["keys"][unit] == pytest.approx({name: own[name] for name in figures["keys"][unit]})
    assert figures["scored"] == sum(own["scored"] for own in alone.values())
    assert figures["labels"].get("unknown_key", 0) == 2 * ("--labels" in options)
    page = (tmp_path / "r.html").read_text()
    assert "Fuzzy rules, for unit 7" in page
    assert "&lt;b&gt;</th>" in page


def test_the_user_is_told_of_pooled_units_and_of_columns_left_out(backtest):
    frame = plant(300).assign(machine=["GT-1", "GT-2"] * 150).astype({"y": object})
    frame.loc[5, "y"], frame.loc[100:104, "b"] = "<0.05", -9999
    assert "b has -9999, far from its other values" in backtest(frame)
    assert "far from" not in backtest(frame.assign(b=-100 - 10 * (frame.index % 7)))
    frame.loc[100:104, "b"] = 0.5
    printed = backtest(frame)
    assert "Inputs: a, b, idle. Left out as text, empty or unnamed: when, machine." in printed
    assert "machine seems to name several units" in printed
    assert "299 learned, 1 not numbers" in printed
    assert "several units" not in backtest(frame, "--key", "machine")
    assert "plant.csv has no rows" in backtest(frame[:0], fails=True)


def test_a_table_too_large_to_hold_is_refused(backtest, monkeypatch):
    monkeypatch.setattr(reading, "MOST_HELD_CELLS", 1000)
    assert "limit of 1,000 numbers; sort it" in backtest(plant(300)[::-1], "--time", "when", fails=True)


def test_a_lab_sheet_does_not_take_the_tables_decimal_mark(backtest):
    frame = plant(1000)
    lab_sheet(frame.assign(y=frame.y + 2)).to_csv("lab.csv", index=False, float_format="%.3f")
    options = ["--time", "when", "--labels", "lab.csv", "--sampled", "taken", "--lab-delay", "1h", "--json"]
    assert backtest(frame, *options, "--decimal", ",", sep=";", decimal=",") == backtest(frame, *options)


def test_a_held_value_and_bad_rows_are_reported(backtest):
    frame = plant(2000).astype({"b": object})
    frame["y"] = frame.y[::20].reindex(frame.index, method="ffill")
    frame.loc[7, "b"], frame.loc[9, "when"] = "Bad Input", "yesterday"
    printed = backtest(frame, "--time", "when")
    assert "100 learned, 1,899 repeats" in printed
    assert "b has no number in 1 row(s); data row 8 has 'Bad Input'" in printed
    assert "1 row(s) could not be read; data row 10: the time field 'when' is 'yesterday'" in printed
    assert "pass --repeats learn" in printed
    frame.loc[7, "b"] = "(0.25)"
    assert "save negative numbers with a minus" in backtest(frame[:100])


async def test_the_printed_step_starts_from_the_saved_model(backtest, tmp_path):
    frame = plant(600)
    printed = backtest(frame, "--save", "m", "--lags", "2", "--averages", "5", "--label-range", "-5,5")
    step = printed.partition("starts from it:")[2]
    assert tomllib.loads(step)["lags"] == [2]
    sink = 'sink = { type = "file", path = "out.jsonl" }'
    flow = 'name = "p"\n[flows.f]\nsource = { type = "file", path = "plant.csv" }\n[[flows.f.steps]]'
    (tmp_path / "p.toml").write_text(f"{flow}{step}{sink}")
    await load_pipeline(tmp_path / "p.toml").run()
    first = pd.read_json("out.jsonl", lines=True)[4:20]
    assert set(first.prediction_quality) == {"good"}
    assert rmse(first.prediction, first.y) < 0.06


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
        "Fuzzy rules",
        "&lt;img",
    ):
        assert text in page
    assert len(page) < 400_000


def test_inputs_rank_by_their_true_effect(tmp_path):
    frame = plant(1500)
    frame.to_csv(tmp_path / "t.csv", index=False)
    replay = Replay(Plan(Table(tmp_path / "t.csv"), "y", settings={"lags": [1]}))
    replay.run()
    effects = influences(replay.model("rbf"), replay.plan.step.derived, replay.shown.inputs.latest)
    assert effects == pytest.approx([np.sin(5 * frame.a).std(), 0.3 * frame.b.std(), 0], abs=0.04)


def test_the_linear_model_is_least_squares_in_any_units():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(900, 3)) * [1e-3, 1e5, 0] + [0, 1e6, 4]
    inputs = np.column_stack([inputs, 2 * inputs[:, 0]])
    labels = 2000 * inputs[:, 0] - 1e-5 * inputs[:, 1] + 0.1 * rng.normal(size=900)
    learner = LinearLearner(4)
    served = WaitingLabels.none(learner).advance(learner, inputs, labels, 0)[:, 0]
    assert rmse(served[100:], labels[100:]) == pytest.approx(0.1, rel=0.05)


def test_findings_do_not_grow():
    findings, trace = Findings(["model"]), Trace(1)
    for start in range(0, 500_000, 7001):
        rows = np.arange(start, start + 7001.0)
        findings.score(np.column_stack([rows, rows, rows, rows, rows + 2]), rows[None])
        trace.add(rows[:, None])
    assert findings.rmse == findings.late_rmse == {"model": 2}
    assert 1000 < len(trace.thinned) <= 3000
    assert len(set(np.diff(trace.thinned[:, 0]))) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--inputs", "a,idel"], "no column 'idel' (did you mean 'idle'?)"),
        (["--inputs", "a,y"], "'y' is both the target and one of the inputs"),
        (["--lags", "1.5"], "--lags must be whole numbers"),
        (["--lags", "0"], "--lags: it should be greater than or equal to 1"),
        (["--delay", "100"], "came after the rows that they could have helped"),
        (["--dead-time", "5m"], "add --time COLUMN"),
        (["--label-range", "7,8"], "50 out_of_range"),
        (["--key", "idle", "--save", "m"], "--save writes one model"),
        (["--clock", "when"], "add --time COLUMN"),
        (["--key", "idle"], "its key 'idle' is 0.04097"),
        (["--sampled", "taken"], "add --labels FILE"),
        (["--labels", "lab.csv", "--sampled", "taken"], "say when the lab's results became known"),
        (
            ["--labels", "lab.csv", "--sampled", "taken", "--lab-delay", "4"],
            "--lab-delay: it should be a duration",
        ),
        (["--report", "lab.csv"], "lab.csv exists"),
        (["--save", "plant.csv", "--overwrite"], "plant.csv is given twice"),
        (["--save", "m", "--report", "m"], "m is given twice"),
        (["--report", "no/r.html"], "there is no such folder"),
        (["--time", "when", "--zone", "Mars"], "the zone 'Mars' is not known"),
    ],
)
def test_a_mistake_gets_one_line(backtest, arguments, message):
    lab_sheet(plant(50))
    assert message in backtest(plant(50), *arguments, fails=True)


def test_a_lab_sheets_spreadsheet_dates_get_the_option_that_reads_them(backtest):
    frame = plant(1000)
    lab = lab_sheet(frame)
    options = ["--time", "when", "--labels", "lab.csv", "--sampled", "taken", "--lab-delay", "1h", "--json"]
    expected = backtest(frame, *options)
    days = (pd.to_datetime(lab.taken) - datetime(1899, 12, 30, tzinfo=UTC)) / timedelta(days=1)
    lab.assign(taken=days).to_csv("lab.csv", index=False)
    assert "set --lab-time-unit to" in backtest(frame, *options, fails=True)
    assert backtest(frame, *options, "--lab-time-unit", "spreadsheet", "--zone", "UTC") == expected
