"""An operator of your own, tested through a crash without a broker. Run it with `python own_operator.py`."""

import asyncio
import tempfile

from streamcell import (
    Batch,
    Flow,
    KeyedState,
    MemorySink,
    MemorySource,
    Operator,
    Pipeline,
    SimulatedCrash,
    Step,
)


class Peak(Operator):
    """Adds the highest temperature that each unit has reported so far."""

    added_fields = ("peak",)

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        peaks = []
        for key, temperature in zip(batch.keys, batch.column("temperature"), strict=True):
            unit = state[key]  # a dict, checkpointed with the source's position
            unit["peak"] = max(unit.get("peak", temperature), temperature)
            peaks.append(unit["peak"])
        batch.add("peak", peaks)
        return batch


async def main() -> None:
    readings = [("a", 70), ("b", 40), ("a", 65), ("b", 55), ("a", 80)]
    source = MemorySource([{"unit": unit, "temperature": degrees} for unit, degrees in readings], crash_at=3)
    sink = MemorySink()
    with tempfile.TemporaryDirectory() as state_dir:
        flow = Flow("peaks", source, [Step(Peak(), sink)], key="unit")
        pipeline = Pipeline(name="example", flows=[flow], state_dir=state_dir)
        try:
            await pipeline.run()
        except SimulatedCrash:
            await pipeline.run()
    assert sink.column("peak") == [70, 40, 70, 55, 80]
    print(*sink.records, sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
