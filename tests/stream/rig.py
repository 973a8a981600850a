"""Small steps written as a user would, and one call that runs them."""

from types import SimpleNamespace

from streamcell import Flow, MemorySink, MemorySource, Operator, Pipeline, Step
from streamcell.stream.outputs import DEAD_LETTER_FIELDS
from streamcell.stream.snapshot_policy import SnapshotPolicy


def step(function, **attributes):
    """An operator whose `process` is this plain function."""

    async def process(self, batch, state):
        return function(batch, state)

    name = attributes.pop("name", function.__name__.strip("<>"))
    return type(name, (Operator,), {"process": process, **attributes})()


def snapshots_when(is_due, **limits):
    """A store's `snapshot_policy` that goes by this function, and not by the clock."""
    return type("Policy", (SnapshotPolicy,), {"is_due": lambda *_: is_due()})(**limits)


def count(batch, state):
    counts = []
    for key in batch.keys:
        state[key]["n"] = state[key].get("n", 0) + 1
        counts.append(state[key]["n"])
    batch.add("n", counts)
    return batch


def invert(batch, state):
    batch.add("inverse", [1 / x for x in batch.column("x")])
    return batch


def built(operators, records, state_dir=None, model_megabytes=1024, **options):
    source = records if hasattr(records, "open") else MemorySource(records)
    out, dead = MemorySink(), MemorySink(fields=DEAD_LETTER_FIELDS)
    steps = [*map(Step, operators[:-1]), Step(operators[-1], out)]
    flow = Flow("f", options.pop("source", source), steps, dead_letters=dead, **options)
    pipeline = Pipeline(name="p", flows=[flow], state_dir=state_dir, model_megabytes=model_megabytes)
    return SimpleNamespace(out=out, dead=dead, flow=flow, pipeline=pipeline, backend=pipeline.backend(flow))


async def ran(operators, records, **options):
    made = built(operators, records, **options)
    await made.pipeline.run()
    return made


async def stored_keys(made, step):
    (state,) = await made.backend.read()
    return sorted(key for name, key in state.entries if name == step and key is not None)


def units(*names):
    return [{"unit": name, "x": row} for row, name in enumerate(names)]
