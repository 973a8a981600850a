"""The manual's examples print what it shows, its configurations load, and every link to it leads somewhere."""

import dataclasses
import re
import runpy
import subprocess
import tomllib

import pytest

import streamcell
from tests.docs.manual import PAGES, ROOT, blocks, figures_agree, follow

# One has a test of its own, which goes on with a broker. The other makes and measures three hours of video.
FOLLOWED_ELSEWHERE, SLOW = "soft-sensor.md", "camera.md"
LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def leads_somewhere(target, anchor):
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each_of(
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.name == SLOW))
        for page in PAGES
        if page.name != FOLLOWED_ELSEWHERE and any(block.is_run for block in blocks(page))
    ]
)
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block, printed in follow(page, tmp_path):
        assert figures_agree(block, printed), f"It prints:\n{printed}Run `python -m tests.docs.manual`."


@each_of([page for page in PAGES if blocks(page, "toml")])
def test_configurations_load(page, tmp_path, monkeypatch):
    """A fragment need only be TOML. A block that names its file is used by the page's own commands."""
    for block in blocks(page, "toml"):
        if {"name", "flows"} <= tomllib.loads(block.code).keys() and not block.file:
            for variable in re.findall(r"\$\{(\w+)\}", block.code):
                monkeypatch.setenv(variable, "rtsp://127.0.0.1:1/unused")
            (tmp_path / "page.toml").write_text(block.code)
            assert streamcell.load_pipeline(tmp_path / "page.toml").flows


@each_of(PAGES)
def test_links_lead_somewhere(page):
    links = LINK.findall(page.read_text(encoding="utf-8"))
    assert not [link for link in links if not leads_somewhere(page.parent / (link[0] or page.name), link[1])]


def test_the_readme_leads_to_every_page():
    linked = {ROOT / path for path, _ in LINK.findall(PAGES[0].read_text(encoding="utf-8"))}
    assert not set(PAGES[1:]) - linked


def test_the_pages_that_code_and_alerts_name_exist():
    folders = ["benchmarks", "connectors", "deploy", "examples", "operators", "stream", "streamcell"]
    command = ["grep", "-rIohE", r"docs/[a-z/-]+\.[a-z]+(#[a-z0-9-]+)?", *folders, "pyproject.toml"]
    named = set(subprocess.check_output(command, cwd=ROOT, text=True).split())
    parts = (name.partition("#") for name in named)
    assert not [path + anchor for path, _, anchor in parts if not leads_somewhere(ROOT / path, anchor)]


def test_the_files_that_the_manual_names_exist():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    named = re.findall(r"`((?:connectors|deploy|examples|operators|stream|tests)/[\w./-]*)`", text)
    assert not [path for path in named if not (ROOT / path).exists()]


def test_the_manual_names_every_setting_of_a_configuration():
    tables = re.compile(
        r"\w+(Step|Tool)|(Kafka|File|Video)(Source|Sink)?|TLS|SASL|SchemaRegistry|Http|Logging|Pipeline|Flow"
    )
    classes = [getattr(streamcell, name) for name in streamcell.__all__ if tables.fullmatch(name)]
    settings = {field.name for cls in classes for field in dataclasses.fields(cls) if field.init}
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.name != "CHANGELOG.md")
    assert not settings - set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]*`", text, re.DOTALL))))


def test_the_own_operator_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_operator.py"), run_name="__main__")
    assert capsys.readouterr().out.count("'peak'") == 5
