import json
import re
import tomllib
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

import streamcell
from streamcell.backtesting import sources
from streamcell.backtesting.findings import POINT, Findings
from streamcell.backtesting.linear import LinearLearner
from streamcell.cli import main
from streamcell.config import load_pipeline
from streamcell.operators.fuzzy.model import FuzzyApproximator
from streamcell.operators.learning.waiting import WaitingLabels
from streamcell.operators.rbf.model import LocalRBF
from tests.streamcell.plants import fleet, plant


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
    assert figures["mean_rmse"] == pytest.approx(
        rmse(frame.y.expanding().mean().shift(delay + 1), frame.y), rel=1e-3
    )
    assert figures["target_std"] == pytest.approx(frame.y[delay + 1 :].std(ddof=0))
    assert max(figures["second_half_rmse"], figures["rmse"]) < 0.6 * figures["linear_rmse"]
    assert figures["interval_coverage"] > (0.9 if delay < 100 else 0.5)


def test_a_table_as_saved_or_newest_first_gives_the_same(backtest):
    frame = plant(500)
    expected = backtest(frame, "--json")
    assert backtest(frame, "--json", "--inputs", "A, b,IDLE", sep=";", decimal=",", target=" Y") == expected
    assert backtest(frame[::-1], "--json", "--time", "when") == backtest(frame, "--json", "--time", "when")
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
    assert by_time == backtest(frame, *common, "--time", "when", "--id", "n", "--delay", "60")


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
        for name in ("rows", "scored", "rmse", "hold_last_rmse"):
            assert figures["keys"][unit][name] == pytest.approx(own[name])
    assert figures["scored"] == sum(own["scored"] for own in alone.values())
    assert figures["labels"].get("unknown_key", 0) == 2 * ("--labels" in options)
    page = (tmp_path / "r.html").read_text()
    assert "Fuzzy rules, for unit 7" in page
    assert "&lt;b&gt;</td>" in page


def test_the_user_is_told_of_pooled_units_and_of_columns_left_out(backtest):
    frame = plant(300).assign(machine=["GT-1", "GT-2"] * 150).astype({"y": object})
    frame.loc[5, "y"], frame.loc[100:104, "b"] = "<0.05", -9999
    assert "b has -9999, far from its other values" in backtest(frame)
    assert "far from" not in backtest(frame.assign(b=-100 - 10 * (frame.index % 7)))
    frame.loc[100:104, "b"] = 0.5
    printed = backtest(frame)
    assert "Inputs: a, b, idle. Left out as text, empty or unnamed: when, machine." in printed
    assert "machine seems to name several units" in printed
    (outcomes,) = re.findall(r"Labels: (.*, 1 not numbers)\.", printed)
    assert sum(map(int, re.findall(r"\d+", outcomes))) == 300
    assert "several units" not in backtest(frame, "--key", "machine")
    assert "plant.csv has no rows" in backtest(frame[:0], fails=True)


def test_a_table_too_large_to_hold_is_refused(backtest, monkeypatch):
    monkeypatch.setattr(sources, "MOST_HELD_CELLS", 1000)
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
    assert "set --repeats to learn" in printed
    frame.loc[7, "b"] = "(0.25)"
    in_brackets = backtest(frame[:400], "--json")
    frame.loc[7, "b"] = -0.25
    assert in_brackets == backtest(frame[:400], "--json")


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


def test_what_the_model_found_is_told_in_the_tables_own_units_and_times(backtest, tmp_path):
    frame = plant(2000)
    frame["y"] = (3 * frame.a.shift(20) - 0.5 * frame.b + 0.02 * np.random.default_rng(1).normal(size=2000))[
        ::5
    ]
    effects = backtest(frame, "--json", "--time", "when")["effects"]
    assert effects["a"]["gain"] == pytest.approx(3, rel=0.05)
    assert effects["a"]["dead_time_seconds"] == pytest.approx(1200, abs=60)
    assert [effects[name]["is_used"] for name in ("a", "b", "idle")] == [True, True, False]
    printed = backtest(frame, "--time", "when", "--gains", "b=+", "--report", "r.html")
    assert re.search(r"\na +\+(2\.9\d|3|3\.0\d) ± \S+ +20 min", printed)
    assert "Unused: idle." in printed
    assert "the data pull against the stated gain of b" in printed
    page = (tmp_path / "r.html").read_text()
    assert page.index("The model helps") < page.index("20 min") < page.index("The worst misses")


@pytest.mark.parametrize("seed", range(3))
def test_a_target_of_noise_or_of_mere_drift_is_not_called_a_success(backtest, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(3000, 8)).cumsum(axis=0), columns=list("abcdefgh"))
    frame["y"] = pd.Series(rng.normal(5, 1, 3000))[::30]
    figures = backtest(frame, "--json", "--delay", "25")
    assert figures["knows_nothing"]
    assert figures["second_half_rmse"] < 0.9 * figures["second_half_hold_last_rmse"]
    assert figures["verdict"].startswith("The model knows nothing of use about y")
    frame["y"] = pd.Series(rng.normal(size=3000).cumsum())[::30]
    assert "The model helps" not in backtest(frame)


def test_the_verdict_is_that_of_the_second_half(backtest):
    frame = plant(1200)
    frame.loc[600:, "y"] = frame.y[599] + np.linspace(0, 30, 600)
    figures = backtest(frame, "--json")
    assert figures["rmse"] < figures["hold_last_rmse"]
    is_ahead = figures["second_half_rmse"] < figures["second_half_hold_last_rmse"]
    assert ("below hold-last's" in figures["verdict"]) == is_ahead


@pytest.mark.parametrize("more", [[], ["--key", "unit"]])
def test_a_lots_label_waits_for_the_lots_last_row(backtest, more):
    x = np.random.default_rng(0).normal(size=(150, 10))
    frame = pd.DataFrame(
        {"t": 1767225600 + 60 * np.arange(1500), "lot": np.arange(1500) // 10, "x": x.ravel()}
    )
    lab = {
        "lot": range(150),
        "known": 1767225600 + 600 * np.arange(150) + 540 + 900,
        "y": 10 * x.mean(axis=1),
    }
    pd.DataFrame(lab).assign(unit="u").to_csv("lab.csv", index=False)
    options = ["--json", "--time", "t", "--labels", "lab.csv", "--id", "lot", "--inputs", "x", *more]
    by_rows, by_time = (
        backtest(frame.assign(unit="u"), *options, *late)
        for late in (["--delay", "15"], ["--arrived", "known"])
    )
    assert by_rows["labels"] == by_time["labels"]
    assert by_rows["second_half_rmse"] == pytest.approx(by_time["second_half_rmse"])
    assert by_rows["second_half_rmse"] < 0.25 * by_rows["target_std"]


async def test_a_fleet_shares_a_model_that_a_live_step_starts_from(backtest, tmp_path):
    options = ["--key", "unit", "--time", "when"]
    alone, shared = (backtest(fleet(), "--json", *options, *more)["keys"] for more in ([], ["--share"]))
    assert shared["5"]["second_half_rmse"] < 0.7 * alone["5"]["second_half_rmse"]
    assert (next(iter(shared)), list(shared)[-1], shared["11"]["scored"]) == ("3", "11", 0)
    by_unit = backtest(fleet().sort_values(["unit", "when"]), "--json", *options, "--share")["keys"]
    assert by_unit == shared
    printed = backtest(fleet(), *options, "--share", "--save", "pumps.model", "--report", "r.html")
    assert "It loses for 3." in printed
    assert "No label could be scored for 11." in printed
    page = (tmp_path / "r.html").read_text()
    assert re.findall("<h3>(.*?)</h3>", page)[0] == "unit 3"
    assert "model = &quot;pumps.model&quot;" in page

    frame = plant(40).assign(unit=99, y=lambda frame: frame.y + 8)
    frame.to_csv("new.csv", index=False)
    flow = (
        'name = "p"\n[flows.f]\nsource = { type = "file", path = "new.csv" }\nkey = "unit"\n[[flows.f.steps]]'
    )
    sink = 'sink = { type = "file", path = "out.jsonl" }'
    (tmp_path / "p.toml").write_text(flow + printed.partition("starts from it:")[2] + sink)
    await load_pipeline(tmp_path / "p.toml").run()
    assert rmse(pd.read_json("out.jsonl", lines=True).prediction[4:12], frame.y[4:12]) < 0.15


async def test_a_data_frame_gives_what_its_file_gives_also_inside_an_event_loop(tmp_path):
    frame = plant(600)
    frame.to_csv(tmp_path / "t.csv", index=False)
    dated = frame.assign(when=pd.to_datetime(frame.when)).set_index("when")[::-1]
    result = streamcell.backtest(dated, "y", rules=True, time="when", delay=3, output_range=[-2, 2])
    of_file = streamcell.backtest(tmp_path / "t.csv", "y", time="when", delay=3, output_range=[-2, 2])
    assert result.summary()["rmse"] == pytest.approx(of_file.summary()["rmse"])
    assert rmse(result.predictions["value"][:-4], dated.y[:-4]) == pytest.approx(result.summary()["rmse"])
    assert result.predictions["quality"][[0, -1]].tolist() == ["good", "warming_up"]
    assert "The model helps" in str(result)
    assert result.model().predict([[0.3, 0.5, 0.5]]).item() == pytest.approx(np.sin(1.5) + 0.15, abs=0.05)
    result.report(tmp_path / "r.html")
    assert "Fuzzy rules" in (tmp_path / "r.html").read_text()
    with pytest.raises(streamcell.InputError, match="the data frame has no column 'Y2'"):
        streamcell.backtest(frame, "Y2")


PIPELINE = """
name = "p"
state_dir = "state"
[kafka]
brokers = ["127.0.0.1:1"]

[flows.second]
source = { type = "kafka", topic = "middle" }
[[flows.second.steps]]
type = "rbf"
inputs = ["virtual"]
target = "y"
scores = { type = "file", path = "scores.jsonl" }
sink = { type = "file", path = "out.jsonl" }

[flows.first]
source = { type = "kafka", topic = "plant" }
time = "when"
[[flows.first.steps]]
type = "fuzzy"
inputs = ["a", "b"]
target = "y"
sink = { type = "kafka", topic = "middle" }
"""


def test_a_pipeline_is_replayed_from_files_and_nothing_is_written(backtest, tmp_path, capsys):
    alone = backtest(plant(500), "--json", "--type", "fuzzy", "--inputs", "a,b", "--time", "when")
    (tmp_path / "p.toml").write_text(PIPELINE)

    def command(*arguments):
        with pytest.raises(SystemExit):
            main(["backtest", "p.toml", *arguments])
        return "".join(capsys.readouterr())

    figures = json.loads(command("--source", "plant.csv", "--json"))
    first, second = figures["models"]
    assert (first["flow"], first["rmse"], first["linear_rmse"]) == (
        "first",
        alone["rmse"],
        alone["linear_rmse"],
    )
    assert (second["step"], figures["rmse"], figures["flows"]["second"]["read"]) == (
        "prediction",
        second["rmse"],
        500,
    )
    assert second["second_half_rmse"] < 0.1
    assert {path.name for path in tmp_path.iterdir()} == {"p.toml", "plant.csv"}
    printed = command("--source", "plant.csv", "--step", "virtual", "--save", "m", "--report", "r.html")
    assert printed.count("The model helps") == 1
    assert FuzzyApproximator.load(tmp_path / "m").input_names == ["a", "b"]
    assert "which never ends; give a file with --source" in command()
    assert "--lags is for a table" in command("--lags", "3")
    assert "choose it with --step" in command("--source", "plant.csv", "--save", "other")


def test_the_linear_model_is_least_squares_in_any_units():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(900, 3)) * [1e-3, 1e5, 0] + [0, 1e6, 4]
    inputs = np.column_stack([inputs, 2 * inputs[:, 0]])
    labels = 2000 * inputs[:, 0] - 1e-5 * inputs[:, 1] + 0.1 * rng.normal(size=900)
    learner = LinearLearner(4)
    served = WaitingLabels.none(learner).advance(learner, inputs, labels, 0)[:, 0]
    assert rmse(served[100:], labels[100:]) == pytest.approx(0.1, rel=0.05)


def test_findings_do_not_grow():
    findings = Findings(["model"], 3000)
    for start in range(0, 500_000, 7001):
        points = np.zeros(7001, POINT)
        points["row"] = points["value"] = np.arange(start, start + 7001.0)
        points["label"] = points["value"] + 2
        findings.score("", points, points["value"][:, None].copy())
    trace = findings.keys[""].labels
    assert findings.errors.rmse == findings.errors.late_rmse == {"model": 2}
    assert 1000 < len(trace.thinned) <= 3000
    assert len(set(np.diff(trace.thinned["row"]))) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--inputs", "a,idel"], "no column 'idel' (did you mean 'idle'?)"),
        (["--inputs", "a,y"], "'y' is both the target and one of the inputs"),
        (["--lags", "1.5"], "--lags must be whole numbers"),
        (["--lags", "0"], "--lags: it should be greater than or equal to 1"),
        (["--delay", "100"], "came after the rows that they could have helped"),
        (["--dead-time", "5m"], "add the column --time"),
        (["--label-range", "7,8"], "50 out_of_range"),
        (["--key", "idle", "--save", "m"], "--save writes one model"),
        (["--share"], "--share needs --key"),
        (["--gains", "a"], "--gains must name each input once"),
        (["--flow", "f"], "are for a pipeline's TOML file"),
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
