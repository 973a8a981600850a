"""The engine is crashed at random points, on the file store, and every run must equal an undisturbed one."""

import asyncio
import random
from collections import Counter

import pytest

from streamcell import (
    Batch,
    FileSink,
    Flow,
    FlowInput,
    MemorySink,
    MemorySource,
    Operator,
    SimulatedCrash,
    Step,
    UnreadableRecord,
)
from streamcell.connectors.memory import _MemoryPartition
from streamcell.connectors.state_file import FileBackend, FileStore
from streamcell.stream import guard
from streamcell.stream.commits import Committer
from streamcell.stream.state import MemoryBudget
from tests.stream.rig import snapshots_when
from tests.stream.trace import Trace

START = 1_700_000_000_000


class Fuse:
    """Blows at one of the points that the engine passes, chosen by counting down."""

    def __init__(self):
        self.left = None
        self.blown = Counter()

    def passes(self, point):
        if self.left is not None:
            self.left -= 1
            if self.left < 0:
                self.left = None
                self.blown[point] += 1
                raise SimulatedCrash(point)


FUSE = Fuse()


class Sessions(Operator):
    """Passes records on, and adds each key's total once it has been quiet for three seconds."""

    async def process(self, batch, state):
        for key, time, x in zip(batch.keys, batch.times, batch.column("x"), strict=True):
            session = state[key]
            if session:
                state.cancel_timer(key, session["end"])
            session["total"], session["end"] = session.get("total", 0) + x, (time or 0) + 3000
            state.set_timer(key, session["end"])
        FUSE.passes("step")
        return batch

    def on_timer(self, key, time, state):
        total = state[key]["total"]
        del state[key]
        FUSE.passes("timer")
        if total % 7 == 0:
            raise ValueError(f"a total of {total}")
        return [{"x": total}]


class Fussy(Operator):
    """Raises on some records, after it has changed its state."""

    side_outputs = ("notes",)

    async def process(self, batch, state):
        for id_, x in zip(batch.ids, batch.column("x"), strict=True):
            state[None]["sum"] = state[None].get("sum", 0) + x
            if x % 11 == 0:
                raise ArithmeticError(x)
            if x % 5 == 0:
                batch.send("notes", [{"_id": id_, "sum": state[None]["sum"]}])
        return batch.keep([x % 13 != 0 for x in batch.column("x")])

    def finish(self, state):
        FUSE.passes("finish")
        return Batch.of([{"x": state.peek(None)["sum"]}], ["0"])


def inputs(draw):
    def records(count, gap):
        times = sorted(START + draw.randrange(count * gap) for _ in range(count))
        return [
            {"unit": min(draw.randrange(9), draw.randrange(9)), "x": draw.randrange(1, 999), "t": t}
            for t in times
        ]

    samples, labels, queries = records(150, 400), records(25, 2400), records(15, 4000)
    samples[0]["x"] = 1
    samples[draw.randrange(1, 150)] = UnreadableRecord("torn", b"?")
    labels[draw.randrange(25)]["x"] = None
    return samples, labels, queries


class Run:
    def __init__(self, folder, given):
        self.folder, self.given = folder, given
        self.sinks = {name: MemorySink() for name in ("sessions", "notes", "answers", "dead")}

    async def once(self, draw):
        """A new process: nothing but the sinks and the state file is left of the last."""
        samples, labels, queries = (MemorySource(each, draw.choice([1, 3, 10, 200])) for each in self.given)
        fussy = Fussy()
        fussy.notes = self.sinks["notes"]
        flow = Flow(
            "f",
            samples,
            [
                Step(Sessions(), self.sinks["sessions"]),
                Step(fussy),
                Step(Trace(), FileSink(path=self.folder / "out.jsonl")),
            ],
            key="unit",
            time="t",
            key_expiry="15s",
            labels=FlowInput(labels, time="t"),
            queries=FlowInput(queries, time="t", sink=self.sinks["answers"]),
            dead_letters=self.sinks["dead"],
        )
        budget = MemoryBudget(draw.choice([2**30, 2**30, 8000]))
        await FileBackend(flow, self.folder / "state").run(budget, asyncio.Event(), overwrite=False)
        return flow

    def results(self):
        return {name: sink.records for name, sink in self.sinks.items()} | {
            "file": (self.folder / "out.jsonl").read_text()
        }


def wire(monkeypatch, draw):
    def before_and_after(cls, method):
        original = getattr(cls, method)

        async def fused(self, *arguments):
            FUSE.passes(f"before {method}")
            result = await original(self, *arguments)
            FUSE.passes(f"after {method}")
            return result

        monkeypatch.setattr(cls, method, fused)

    def commit(store, checkpoint, original=FileStore.commit):
        FUSE.passes("before commit")
        committing = original(store, checkpoint)
        FUSE.passes("during commit")
        return committing

    async def commit_if_due(committer, original=Committer.commit_if_due):
        """By the draw and not by the clock, so that a seed gives the same points again."""
        await committer.wait_for_commit()
        return await original(committer) if draw.random() < 0.4 else 1.0

    for cls, method in (
        (_MemoryPartition, "read"),
        (MemorySink, "write"),
        (MemorySink, "flush"),
        (FileStore, "put"),
    ):
        before_and_after(cls, method)
    monkeypatch.setattr(FileStore, "commit", commit)
    monkeypatch.setattr(FileStore, "commit_interval", 0.0)
    monkeypatch.setattr(Committer, "commit_if_due", commit_if_due)
    monkeypatch.setattr(FileStore, "snapshot_policy", snapshots_when(lambda: draw.random() < 0.3))


@pytest.mark.parametrize(
    "crashes", [100, pytest.param(10_000, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
async def test_every_crashed_run_equals_an_undisturbed_one(tmp_path, monkeypatch, crashes):
    FUSE.__init__()
    draw = random.Random(1)
    wire(monkeypatch, draw)
    seed = 0
    while FUSE.blown.total() < crashes:
        seed += 1
        draw.seed(seed)
        # Savepoints that last for one batch, as they happen to, and for the whole run.
        monkeypatch.setattr(guard, "WORK_PER_PACKING", draw.choice([0, 25, 10**9]))
        given = inputs(draw)
        calm, crashed = (Run(tmp_path / f"{seed}-{name}", given) for name in ("calm", "crashed"))
        FUSE.left = None
        flow = await calm.once(draw)
        reasons = " ".join(calm.sinks["dead"].column("reason"))
        assert "ArithmeticError" in reasons
        assert all(calm.results().values())
        assert seed > 1 or ("a total of" in reasons and flow.meter.expired_keys)
        while True:
            FUSE.left = int(draw.expovariate(1 / 30))
            try:
                await crashed.once(draw)
                break
            except SimulatedCrash:
                continue
        assert crashed.results() == calm.results(), f"seed {seed}"
    assert len(FUSE.blown) >= (8 if crashes < 1000 else 13), FUSE.blown
