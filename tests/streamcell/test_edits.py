"""Every setting of every step, edited on stored state: it is applied to all keys, or it is refused.

Keys "a" and "b" have had the same records, and "c" is new after the edit.
"""

import asyncio
import io
import math
import random
import shutil
from contextlib import asynccontextmanager, suppress
from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from streamcell import Flow, FuzzyApproximator, LocalRBF, MemorySink, MemorySource, Pipeline, Step
from streamcell.connectors.state_file import FileStore
from streamcell.stream.checkpoint import Entry
from streamcell.stream.edits import StateMisfit, check_fit
from streamcell.stream.entries import load_entry
from streamcell.stream.registry import STEPS, build, class_named
from tests.kafka.clients import eventually
from tests.stream.rig import snapshots_when

MINUTE, START = 60_000, 1_700_000_000_000
BEFORE, AFTER = 240, 120
# What a step needs at least.
BASES = {
    "rbf": {"inputs": ["x", "z", "grade"], "target": "y"},
    "fuzzy": {"inputs": ["x", "z", "grade"], "target": "y"},
    "assemble": {"tags": ["x", "z", "rare"], "every": "2m", "max_age": "30m"},
    "compute": {"fields": {"ratio": "x / z"}, "name": "sums"},
    "filter": {"where": "x > 0.5", "name": "sieve"},
    "edges": {},
    "measure": {"tools": {"strip": {"type": "width", "from": [2, 40], "to": [70, 40]}}},
}
LATE = {"sampled_at": "taken"}
# For each setting: its new value, and the other settings under which that makes a difference.
MODEL_EDITS = {
    "inputs": [(["x", "z", "grade", "w"], {}), (["x", "grade"], {}), (["z", "x", "grade"], {})],
    "target": [("w", {})],
    "output": [("other", {}), ("other", {"name": "model"})],
    "name": [("other", {})],
    "categories": [(["grade"], {})],
    "lags": [([1], {}), ([2], {"lags": [1]})],
    "averages": [([3], {})],
    "changes": [([1], {})],
    "input_range": [({"x": [0.0, 0.8]}, {})],
    "output_range": [([-0.5, 0.5], {})],
    "learn": [(False, {}), (True, {"learn": False})],
    "freeze_if": [("is_odd", {})],
    "label_range": [([-0.5, 0.5], {})],
    "max_label_age": [("2m", LATE)],
    "repeats": [("skip", {"target": "held", "repeats": "learn"})],
    "new_if": [("is_odd", {})],
    "new_if_changed": [("t", {"target": "held"})],
    "sampled_at": [("taken", {})],
    "tolerance": [("1s", LATE)],
    "dead_time": [("3m", {})],
    "window": [("3m", {})],
    "max_wait": [("2m", LATE)],
    "max_waiting": [(2, LATE)],
    "delay": [(5, {}), (0, {"delay": 5})],
    "model": [("second.model", {}), ("second.model", {"model": "first.model"})],
    "dynamics": [("off", {"target": "slow"}), ("auto", {"target": "slow", "dynamics": "off"})],
    "gains": [({"z": "-"}, {})],
    "forecast": [([2], {})],
    "extras": [(["gains", "steady", "offset", "contributions"], {})],
    "ramp": [("20m", {})],
    "share": [(True, {})],
}
FRAME_EDITS = {"field": [("other", {})], "relearn": [("1s", {})], "name": [("other", {})]}
EDITS = {
    "edges": FRAME_EDITS
    | {
        "size": [([256, 192], {"region": [0, 0, 100, 80]})],
        "network": [("accurate", {})],
        "threshold": [(0.95, {})],
        "contrast": [([100, 110], {})],
        "region": [([0, 0, 64, 64], {})],
        "scale": [(0.5, {})],
        "encoding": [("bits", {})],
        "max_bytes": [(600, {"encoding": "strength"})],
        "grid": [([2, 2], {})],
    },
    "measure": FRAME_EDITS
    | {
        "size": [([256, 192], {})],
        "tools": [({"strip": {"type": "edge", "from": [2, 40], "to": [70, 40]}}, {})],
        "mm_per_pixel": [(0.25, {})],
        "aimed": [("again", {})],
    },
    "rbf": MODEL_EDITS | {"solver": [("hdh", {})], "max_megabytes": [(1.0, {})]},
    "fuzzy": MODEL_EDITS | {"method": [("net2", {})], "max_rules": [(1, {})]},
    "assemble": {
        "tags": [
            (["x", "z", "rare", "w"], {}),
            (["x", "rare"], {}),
            ({"x": "z", "z": "x", "rare": "rare"}, {}),
        ],
        "every": [("3m", {})],
        "max_age": [("3m", {})],
        "tag": [("which", {})],
        "value": [("nested", {})],
        "once": [(["rare"], {})],
        "wait": [("12m", {}), ("0s", {"wait": "12m"})],
        "aggregates": [({"x": "mean"}, {}), ({"x": "max"}, {"aggregates": {"x": "mean"}})],
        "entry_time": [("entries.at", {"tag": "entries.which", "value": "entries.value"})],
        "name": [("other", {})],
    },
    "compute": {"fields": [({"ratio": "z / x"}, {})], "name": [("other", {})]},
    "filter": {"where": [("x < 0.5", {})], "name": [("other", {})]},
}
# These hold sinks, and bear on no state.
NOT_STORED = {"scores"}
# These change no result in so few records. The models' own parameters are compared instead.
NO_NEW_RESULT = {"name", "max_megabytes", "relearn", "aimed"}
QUICK = {
    ("rbf", "learn"),
    ("rbf", "max_megabytes"),
    ("rbf", "model"),
    ("fuzzy", "max_rules"),
    ("assemble", "every"),
}


def rows(first, count):
    draw, slow = random.Random(first), 0.0
    for row in range(first, first + count):
        x, z, w, time = draw.random(), draw.uniform(1, 2), draw.random(), START + row * MINUTE
        slow += 0.2 * (x - slow)
        yield {
            # Every seventh comes out of order.
            "t": time - 8 * MINUTE * (row % 7 == 0),
            "x": x,
            "z": z,
            "w": w,
            "grade": row // 4 % 3,
            "y": math.sin(6 * x) + z - 1.5 + 0.3 * w + draw.gauss(0, 0.01),
            "slow": slow + draw.gauss(0, 0.001),
            "held": math.sin(row // 3),
            "is_odd": row % 2 == 1,
            "taken": time - 10 * MINUTE - 20_000,
            "which": "xz"[row % 2],
            "value": w,
            "entries": [{"which": "x", "value": x, "at": time - 2 * MINUTE}],
            "nested": {"x": w, "z": w},
        } | ({"rare": w} if row % 10 == 0 else {})


def frames(first, count):
    for frame in range(first // 30, (first + count) // 30):
        pixels = np.random.default_rng(frame).normal(90, 2, (96, 128))
        pixels[20:70, 20 : 50 + frame % 4] += 90
        pixels[30:60, 80:110] += 20
        pictures = {"image": pixels, "other": pixels[:, ::-1]}
        yield {"t": START + 100 * frame, "frame": frame} | {
            name: as_png(own) for name, own in pictures.items()
        }


def as_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG")
    return file.getvalue()


def records_of(kind, first, count, units):
    make = frames if kind in ("edges", "measure") else rows
    return [record | {"unit": unit} for unit in units for record in make(first, count)]


class Unending(MemorySource):
    is_finite = False

    @asynccontextmanager
    async def open(self, task, feed, positions):
        async with super().open(task, feed, positions) as (partition,):

            async def read():
                return await partition.read() or await asyncio.Event().wait()

            yield [SimpleNamespace(name=partition.name, start=partition.start, read=read)]


class Plant:
    def __init__(self, kind, base, folder):
        self.kind, self.base, self.folder = kind, BASES[kind] | base, folder
        self.past = records_of(kind, 0, BEFORE, "ab")
        self.records = self.past + records_of(kind, BEFORE, AFTER, "abc")

    def pipeline(self, place, edit, source):
        settings = self.base | edit
        if "model" in settings:
            settings["model"] = self.model_file(settings["model"])
        step = Step(build(class_named(STEPS[self.kind]), settings), MemorySink())
        flow = Flow("f", source, [step], key="unit", time="t", dead_letters=MemorySink())
        # All keys but the one in use are spilled.
        return Pipeline(name="p", flows=[flow], state_dir=self.folder / place, model_megabytes=1e-6)

    def model_file(self, name):
        if not (self.folder / name).exists():
            model = {"rbf": LocalRBF, "fuzzy": FuzzyApproximator}[self.kind]()
            for record in rows(len(name), 40):
                model.learn_one(
                    {field: record[field] for field in self.base["inputs"]}, record["y"] + len(name)
                )
            model.save(self.folder / name)
        return self.folder / name

    async def run_and(self, ending):
        pipeline, stop = self.pipeline(ending, {}, Unending(self.past)), asyncio.Event()
        run, backend = asyncio.create_task(pipeline.run(stop)), pipeline.backend(pipeline.flows[0])

        async def has_committed():
            if run.done():
                run.result()
            return pipeline.flows[0].meter.records_in == len(self.past) and any(
                sum(last.positions.values()) == len(self.past)
                for last in (await backend.read())[0].commits[-1:]
            )

        await eventually(has_committed, 280)
        stop.set() if ending == "stop" else run.cancel()
        with suppress(asyncio.CancelledError):
            await run

    async def go_on(self, place, edit):
        """Gives the results for each key and the models' parameters, or None if `check` and the start refuse."""
        pipeline = self.pipeline(place, edit, MemorySource(self.records))
        (flow,) = pipeline.flows
        (state,) = await pipeline.backend(flow).read()
        try:
            check_fit(state.commits[-1], flow, 1)
        except StateMisfit:
            with pytest.raises(StateMisfit, match="undo the edit"):
                await pipeline.run()
            return None
        await pipeline.run()
        results = {unit: [] for unit in "abc"}
        for record in flow.steps[0].sink.records:
            results[record["unit"]].append(repr(record | {"unit": None, "_id": None}))
        return results | {"parameters": await parameters(pipeline)}


async def parameters(pipeline):
    (flow,) = pipeline.flows
    step, (state,) = flow.steps[0].operator, await pipeline.backend(flow).read()
    if not hasattr(step, "model_from"):
        return []
    models = [
        step.model_from(load_entry(step, Entry(*name, data)))
        for name, data in state.entries.items()
        if name[0] == step.state_name and name[1]
    ]
    return [model.get_params() for model in models]


@pytest.fixture(autouse=True)
def _a_kill_leaves_a_log(monkeypatch):
    monkeypatch.setattr(FileStore, "commit_interval", 0.0)
    monkeypatch.setattr(FileStore, "snapshot_policy", snapshots_when(lambda: False))


def test_the_walk_leaves_out_no_setting():
    settings = {
        kind: {field.name for field in fields(class_named(path))} - NOT_STORED for kind, path in STEPS.items()
    }
    assert settings == {kind: set(edits) for kind, edits in EDITS.items()}


@pytest.mark.parametrize(
    ("kind", "setting", "value", "base"),
    [
        pytest.param(
            kind,
            setting,
            *edit,
            id=f"{kind}-{setting}-{number}",
            marks=[pytest.mark.slow] * ((kind, setting) not in QUICK),
        )
        for kind, settings in EDITS.items()
        for setting, edits in settings.items()
        for number, edit in enumerate(edits)
    ],
)
async def test_an_edit_is_applied_to_all_keys_or_refused(kind, setting, value, base, tmp_path):
    plant, edit = Plant(kind, base, tmp_path), {setting: value}
    for ending in ("stop", "kill"):
        await plant.run_and(ending)
    shutil.copytree(tmp_path / "stop", tmp_path / "unedited")
    unedited = await plant.go_on("unedited", {})
    edited, after_a_kill = await plant.go_on("stop", edit), await plant.go_on("kill", edit)
    assert edited == after_a_kill, "the past must not be run again under the new settings"
    if edited is None:
        assert await plant.go_on("kill", {}) == unedited, "a refusal must leave the state as it was"
        return
    assert edited["a"] == edited["b"] != [], "all keys must be treated alike"
    assert all(own == edited["parameters"][0] for own in edited["parameters"]), (
        "old models must be set as new ones"
    )
    if setting not in NO_NEW_RESULT:
        assert edited["a"] != unedited["a"], "the edit must not be ignored"
    # Neither a restart nor undoing the edit may fail in any other way than by a refusal.
    assert await plant.go_on("stop", edit) is not None
    await plant.go_on("stop", {})


@pytest.mark.parametrize("kind", ["rbf", "fuzzy"])
@pytest.mark.parametrize("inputs", [["x", "z", "grade", "w"], ["z", "x"]])
async def test_adding_or_removing_an_input_keeps_what_was_learned(kind, inputs, tmp_path):
    plant = Plant(kind, {"output": "v"}, tmp_path)
    await plant.run_and("kill")
    pipeline = plant.pipeline("kill", {"inputs": inputs}, MemorySource(plant.records))
    await pipeline.run()

    def first_error(unit):
        first = [record for record in pipeline.flows[0].steps[0].sink.records if record["unit"] == unit][:20]
        return math.dist([record["v"] or 0 for record in first], [record["y"] for record in first])

    assert first_error("a") < 0.4 * first_error("c")
