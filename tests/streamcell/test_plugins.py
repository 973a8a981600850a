"""Users' own classes: how a configuration finds them, the kit that tests them, and the examples."""

import ast
import asyncio
import gzip
import json
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import grimp
import pytest

import streamcell
from streamcell import (
    Codec,
    ContractBroken,
    FileSink,
    FileSource,
    InputError,
    MemorySink,
    MemorySource,
    check_codec,
    check_sink,
    check_source,
    check_step,
    load_pipeline,
)
from streamcell.cli import main
from streamcell.connectors.codecs import JSONCodec, MsgpackCodec
from streamcell.preview import preview
from streamcell.stream.registry import find_class
from tests.stream.rig import built, count, ran, step, stored_keys, units

EXAMPLES = Path(__file__).parents[2] / "examples"
START = 1_700_000_000_000
SCALE = """
from streamcell import Operator

class Scale(Operator):
    def __init__(self, by, token=""):
        self.by = by

    async def process(self, batch, state):
        state[""]["rows"] = state[""].get("rows", 0) + len(batch)
        batch.add("y", [self.by * x * SIGN for x in batch.column("x")])
        return batch

class Half(Operator):
    pass
"""


def example(name, base=object):
    return find_class("steps", name, base, EXAMPLES / "plugins")


def configuration(folder, table, module="own_steps", sign=1):
    folder.mkdir(exist_ok=True)
    if module:
        (folder / f"{module}.py").write_text(f"{SCALE}\nSIGN = {sign}")
    (folder / "in.csv").write_text("x\n1\n2\n")
    (folder / "p.toml").write_text(
        'name = "p"\nstate_dir = "."\n[flows.f]\nsource = [{ type = "file", path = "in.csv" }]\n[[flows.f.steps]]\n'
        f'{table}\nsink = [{{ type = "file", path = "out.jsonl", fields = ["y"] }},'
        f'{{ type = "file", path = "all.csv" }}]'
    )
    return folder / "p.toml"


def results(folder):
    return [json.loads(line)["y"] for line in (folder / "out.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def test_a_class_beside_the_file_works_with_check_run_and_state(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    config = configuration(tmp_path, 'type = "own_steps:Scale"\nby = 3\ntoken = "${KEY}"')
    for command in (["check"], ["state", "list"]):
        if command != ["check"]:
            asyncio.run(load_pipeline(config).run())
        with pytest.raises(SystemExit, match="0"):
            main([*command, str(config)])
    assert re.search(r'\{"y":3\}.*Scale', capsys.readouterr().out, re.DOTALL)
    assert results(tmp_path) == [3, 6]
    assert b"hunter2" not in (tmp_path / "p.f.state").read_bytes()


@pytest.mark.parametrize("module", ["twin_steps", "json"])
async def test_each_configuration_gets_its_own_module_and_hides_no_other(tmp_path, module):
    for sign in (1, -1):
        await load_pipeline(
            configuration(tmp_path / str(sign), f'type = "{module}:Scale"\nby = 2', module, sign)
        ).run()
        assert results(tmp_path / str(sign)) == [2 * sign, 4 * sign]
    assert sys.modules["json"] is json


async def test_an_installed_package_adds_names_by_entry_points(tmp_path, monkeypatch):
    site = tmp_path / "site"
    (site / "plug-1.dist-info").mkdir(parents=True)
    (site / "plug-1.dist-info/METADATA").write_text("Name: plug\nVersion: 1\n")
    (site / "plug-1.dist-info/entry_points.txt").write_text(
        "[streamcell.steps]\nscale = installed_steps:Scale\n"
    )
    (site / "installed_steps.py").write_text(f"{SCALE}\nSIGN = 1")
    monkeypatch.syspath_prepend(site)
    await load_pipeline(configuration(tmp_path, 'type = "scale"\nby = 5', None)).run()
    assert results(tmp_path) == [5, 10]
    with pytest.raises(InputError, match=r"type must be one of 'rbf'.*'scale', or .module:Class"):
        load_pipeline(configuration(tmp_path, 'type = "scal"', None))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('type = "nowhere:Scale"', r"type: there is no module nowhere; put its file beside"),
        ('type = "own_steps:Scal"', "has no Scal; did you mean Scale"),
        ('type = "own_steps:Half"', "must define process"),
        ('type = "pathlib:Path"', "must be a subclass of streamcell.Operator"),
        ('type = "own_steps:Scale"', r"steps\[0\].by is required"),
        (
            'type = "own_steps:Scale"\nby = 1\ntokn = ""',
            r"steps\[0\].tokn is not a setting; did you mean token",
        ),
        (
            'type = "broken:Step"',
            r"importing broken failed: ModuleNotFoundError.*'lacking' \(.*broken.py, line 1\)",
        ),
    ],
)
def test_a_mistake_about_a_class_is_one_line(tmp_path, table, message):
    (tmp_path / "broken.py").write_text("import lacking")
    with pytest.raises(InputError, match=message):
        load_pipeline(configuration(tmp_path, table))


def test_a_users_files_may_have_the_names_of_our_folders(tmp_path):
    for name in ("operators", "stream", "connectors"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('ours was meant')")
    (tmp_path / "script.py").write_text("from streamcell import Flow, KafkaSource, LocalRBF")
    root = {"PYTHONPATH": str(EXAMPLES.parent)}
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True, env=os.environ | root)


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("streamcell", cache_dir=None)
    left = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    while leaves := [module for module, imported in left.items() if not imported & left.keys()]:
        for module in leaves:
            del left[module]
    assert not [module for module in left if any(graph.chain_exists(other, module) for other in left[module])]


async def test_a_source_hears_of_a_commit_once_the_state_is_stored_and_never_in_a_dry_run(tmp_path):
    heard = []

    class Queue(MemorySource):
        acknowledges, can_replay = True, False

        @asynccontextmanager
        async def open(self, task, feed, positions):
            async with super().open(task, feed, positions) as (partition,):

                async def acknowledge(position):
                    heard.append((position, await stored_keys(made, "count")))

                partition.acknowledge = acknowledge
                yield [partition]

    made = built([step(count)], Queue(units(*"ab")), key="unit", state_dir=tmp_path)
    await preview(made.pipeline, 1)
    assert (made.flow.meter.records_in, heard) == (2, [])
    await made.pipeline.run()
    assert heard[-1] == (2, ["a", "b"])
    assert all(len(keys) == position for position, keys in heard)


# The kit


def remembers_on_itself():
    seen = []

    def process(batch, state):
        batch.add("n", range(len(seen), len(seen) + len(batch)))
        seen.extend(batch.keys)
        return batch

    return step(process)


def writes_through_peek(batch, state):
    for key in () if batch.is_query else batch.keys:
        state[key]
    for key in batch.keys:
        state.peek(key)["n"] = state.peek(key).get("n", 0) + 1
        batch.add_at("n", {len(batch.rows_with("n")): state.peek(key)["n"]})
    return batch


def holds_all_keys_at_once(batch, state):
    counts, values = [], [state[key] for key in batch.keys]
    for value in values:
        value["n"] = value.get("n", 0) + 1
        counts.append(value["n"])
    batch.add("n", counts)
    return batch


@pytest.mark.parametrize(
    ("make", "found"),
    [
        (
            lambda: step(lambda batch, state: batch.add("size", [len(batch)] * len(batch)) or batch),
            "in batches of 1",
        ),
        (remembers_on_itself, "after (crashes|restarts)"),
        (lambda: step(count, load_state=lambda self, key, dumped: {}), "after (crashes|restarts)"),
        (lambda: step(writes_through_peek, is_read_only_in_queries=True), "with queries"),
        (lambda: step(holds_all_keys_at_once), "with idle keys spilled"),
        (lambda: step(lambda batch, state: batch.select([])), "nothing to compare"),
    ],
)
def test_the_kit_finds_each_way_of_breaking_the_contract(make, found):
    with pytest.raises(ContractBroken, match=found):
        check_step(make, units(*"abc" * 8), key="unit")


def test_the_kit_passes_a_sound_step_and_returns_its_results():
    assert [record["n"] for record in check_step(lambda: step(count), units(*"ab" * 6), key="unit")][-2:] == [
        6,
        6,
    ]


RECORDS = [{"x": row, "y": row / 2} for row in range(12)]


def test_the_built_in_connectors_pass_the_kit(tmp_path):
    check_codec(JSONCodec(), RECORDS)
    check_codec(MsgpackCodec(), RECORDS)
    path = tmp_path / "out.jsonl"

    def read():
        return list(map(json.loads, path.read_text().splitlines()))

    check_sink(lambda: FileSink(path=path, fields=["x", "y"]), RECORDS, read, exactly_once=True)
    check_source(lambda: FileSource(path=path), RECORDS)


def test_the_kit_finds_connectors_that_lose_or_repeat_records():
    class FromTheStart(MemorySource):
        def open(self, task, feed, positions):
            return super().open(task, feed, {})

    class Forgetful(MemorySink):
        def open(self, task, position):
            return super().open(task, None)

    class Rounding(JSONCodec):
        async def encode(self, records):
            return await super().encode([record | {"y": round(record["y"])} for record in records])

    with pytest.raises(ContractBroken, match="go on from the positions"):
        check_source(lambda: FromTheStart(RECORDS, 2), RECORDS)
    sink = Forgetful()
    with pytest.raises(ContractBroken, match="were lost"):
        check_sink(lambda: sink, RECORDS, lambda: sink.records)
    with pytest.raises(ContractBroken, match="must undo encoding"):
        check_codec(Rounding(), RECORDS)


# The examples


@pytest.mark.parametrize("path", sorted((EXAMPLES / "plugins").glob("*.py")), ids=lambda path: path.name)
def test_an_example_imports_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("streamcell"):
            assert node.module == "streamcell"
            assert {alias.name for alias in node.names} <= set(streamcell.__all__)


def test_the_timer_example_passes_the_kit_and_names_the_silent_unit():
    records = [
        {"unit": unit, "t": START + 60_000 * minute}
        for minute in range(20)
        for unit in "abc"
        if not (unit == "b" and 4 < minute < 15)
    ]
    found = check_step(lambda: example("silence:Silence")(after="5m"), records, key="unit", time="t")
    alarms = [record for record in found if record["silent"]]
    assert [(r["unit"], r["last_seen"], r["_time"]) for r in alarms] == [
        ("b", START + 240_000, START + 540_000)
    ]


async def test_the_codec_example_passes_the_kit_and_a_cut_frame_is_a_dead_letter():
    codec = example("packed:Packed")({"x": "H", "y": "d"})
    await asyncio.to_thread(check_codec, codec, RECORDS)
    frames = await codec.encode(RECORDS[:2])
    made = await ran([step(count)], MemorySource([frames[0], frames[1][:-1], frames[1]], codec=codec))
    assert made.out.column("y") == [0, 0.5]
    assert [(r["reason"], r["data"]) for r in made.dead.records] == [
        ("the frame has 9 bytes, not 10", frames[1][:-1])
    ]


def test_the_kit_finds_a_codec_whose_bad_messages_would_stop_the_flow():
    class Gzipped(Codec):
        async def decode(self, values, headers):
            return [json.loads(gzip.decompress(value)) for value in values]

        async def encode(self, records):
            return [gzip.compress(json.dumps(record).encode()) for record in records]

    with pytest.raises(ContractBroken, match="raise InputError"):
        check_codec(Gzipped(), RECORDS)


async def test_a_codec_that_raises_loses_one_message_but_an_outage_stops_the_flow():
    class Plain(Codec):
        async def decode(self, values, headers):
            if b"down" in values:
                raise ConnectionError("no registry")
            return list(map(json.loads, values))

    made = await ran([step(count)], MemorySource([b"{}", b"{", b"7", b"{}"], codec=Plain()))
    assert (len(made.out.records), made.dead.column("data")) == (2, [b"{", b"7"])
    with pytest.raises(ConnectionError):
        await ran([step(count)], MemorySource([b"{}", b"down"], codec=Plain()))
