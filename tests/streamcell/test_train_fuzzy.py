import json
import re

import numpy as np
import pandas as pd
import pytest

from streamcell import FuzzyApproximator, load_pipeline
from streamcell.cli import main


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.uniform(0, 10, (150, 2)), columns=["flow", "temp"]).round(3)
    rows["NOX"] = (2 * np.abs(rows.flow - 5) + rows.temp + random.normal(0, 0.1, 150)).round(3)
    rows["grade"] = np.where(rows.NOX > 10, "high", "low")
    rows.to_csv("plant.csv", index=False)
    return rows


def train(*options, table="plant.csv", output="plant.model"):
    few_rules = [] if "--max-rules" in options else ["--max-rules", "4"]
    try:
        main(["train", "fuzzy", table, "-o", output, *few_rules, *options])
    except SystemExit as exit:
        return exit.code


async def served(tmp_path, target):
    """The records of a step that starts from the model, on the table without its labels."""
    pd.read_csv("plant.csv")[["flow", "temp"]].to_csv("live.csv", index=False)
    (tmp_path / "live.toml").write_text(
        f"""
        name = "live"
        [flows.main]
        source = {{ type = "file", path = "live.csv" }}
        [[flows.main.steps]]
        type = "fuzzy"
        model = "plant.model"
        inputs = ["flow", "temp"]
        target = "{target}"
        sink = {{ type = "file", path = "out.jsonl" }}
        """
    )
    await load_pipeline(tmp_path / "live.toml").run()
    return pd.DataFrame(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))


def test_it_prints_the_rules_that_it_saves_and_their_error(table, capsys):
    assert train("--target", "nox") == 0
    report, model = capsys.readouterr().out, FuzzyApproximator.load("plant.model")
    assert (model.input_names, model.target_names) == (["flow", "temp"], ["NOX"])
    assert all(str(rule) in report for rule in model.rules())
    error, linear = re.search(r"30 random held-out rows, the RMSE is (.*); .* is (.*)\.", report).groups()
    assert float(error) < 0.3 < 2 < float(linear)


async def test_a_step_serves_the_saved_model(table, tmp_path):
    train("--target", "NOX")
    records, model = await served(tmp_path, "NOX"), FuzzyApproximator.load("plant.model")
    np.testing.assert_array_equal(records.virtual, model.predict(table).ravel())
    assert records.virtual_rule[0] == model.explain(table.iloc[0]).firings[0].rule.number


async def test_with_latent_a_step_emits_the_feature_and_the_decision(table, tmp_path, capsys):
    assert train("--target", "grade", "--inputs", "flow,temp", "--latent") == 0
    assert re.search(
        r"wrong classes is .*% with the virtual feature and .*% without", capsys.readouterr().out
    )
    records = await served(tmp_path, "grade")
    assert records.virtual.notna().all()
    assert np.mean(records.virtual_decision == table.grade) > 0.9


def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_model(table, tmp_path, capsys):
    messy = pd.concat([table, table[:2].assign(temp=-200)])
    messy.to_csv("messy.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n")
    train("--target", "NOX", "--method", "hlm")
    train("--target", "NOX", "--method", "hlm", "--missing", "-200", table="messy.csv", output="messy.model")
    assert "Left out 2 incomplete row(s): temp has no usable value" in capsys.readouterr().out
    assert (tmp_path / "messy.model").read_bytes() == (tmp_path / "plant.model").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "grade"], "grade is not numeric .*--latent"),
        (["--target", "NOZ"], "no column 'NOZ'"),
        (["--target", "NOX", "--inputs", "flow,nox"], "cannot be an input too"),
        (["--target", "NOX", "--inputs", "flow,grade"], "too few rows.* has 0 .grade has no usable value"),
        (["--target", "NOX", "--max-rules", "0"], "max_rules must be"),
    ],
)
def test_a_mistake_gets_one_line_and_no_file(table, tmp_path, capsys, options, message):
    assert train(*options) == 1
    assert re.fullmatch(f"streamcell: .*{message}.*\n", capsys.readouterr().err)
    assert not (tmp_path / "plant.model").exists()


def test_an_existing_file_is_kept_unless_told(table, tmp_path):
    table[:12].to_csv("plant.csv", index=False)
    (tmp_path / "plant.model").write_text("precious")
    assert train("--target", "NOX") == 1
    assert (tmp_path / "plant.model").read_text() == "precious"
    assert train("--target", "NOX", "--overwrite") == 0
    assert FuzzyApproximator.load("plant.model").rules()
