"""The manual's examples run, its configurations load, and its links lead somewhere."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest

from streamcell import load_pipeline

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pages_with("python")
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)


@pages_with("toml")
def test_configurations_load(page, tmp_path, monkeypatch):
    """A block without a `name` is a fragment, and need only be TOML. The guide that makes a model has its own test."""
    for block in blocks(page, "toml"):
        if {"name", "flows"} <= tomllib.loads(block).keys() and "\nmodel = " not in block:
            for variable in re.findall(r"\$\{(\w+)\}", block):
                monkeypatch.setenv(variable, "rtsp://127.0.0.1:1/unused")
            (tmp_path / "page.toml").write_text(block)
            assert load_pipeline(tmp_path / "page.toml").flows


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_own_operator_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_operator.py"), run_name="__main__")
    assert capsys.readouterr().out.count("'peak'") == 5
