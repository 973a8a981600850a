"""The check of a step."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from streamcell.connectors.memory import MemorySink, MemorySource
from streamcell.stream.batch import Batch, Record
from streamcell.stream.contracts import Operator
from streamcell.stream.flow import Flow, FlowInput, Step
from streamcell.stream.state import KeyedState, MemoryBudget
from streamcell.testing.rig import ContractBroken, MemoryStore, require_same, run

_ON_SELF = "Keep all that the step remembers in `state`, and make `load_state` undo `dump_state` exactly."
_TRIALS = 4


def check_step(make: Callable[[], Operator], records: Sequence[Record], **flow: Any) -> list[Record]:
    """Run a new `make()` over the records in every way that must give one result, and return that result.

    It tries other batch boundaries, crashes, restarts, a later step that raises, queries, and spilling.
    `flow` takes the keywords of a `Flow`, such as `key`, `time` and `labels`. Raises `ContractBroken`.
    """
    if len(records) < 2 * _TRIALS:
        raise ValueError(f"give at least {2 * _TRIALS} records, with several keys if the step has keys")
    return asyncio.run(_Trials(make, records, flow).run())


class _RaisesOnce(Operator):
    """Makes the engine undo a batch and run it again."""

    def __init__(self, ids: set[str]) -> None:
        self._ids = ids
        self._is_armed = True

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        found = self._ids.intersection(batch.ids)
        self._ids -= found
        # Twice in a row would make a dead letter.
        if found and self._is_armed:
            self._is_armed = False
            raise RuntimeError("a passing fault")
        batch.on_success(lambda: setattr(self, "_is_armed", True))
        return batch


class _Trials:
    def __init__(
        self, make: Callable[[], Operator], records: Sequence[Record], options: dict[str, Any]
    ) -> None:
        self._make, self._records, self._options = make, records, options
        self._points = [len(records) * number // (_TRIALS + 1) for number in range(1, _TRIALS + 1)]
        self._sinks: dict[str, MemorySink] = {}

    async def run(self) -> list[Record]:
        await run(self._flow(len(self._records)))
        self._expected, self._sinks = self._sinks, {}
        if not any(sink.records for name, sink in self._expected.items() if name != "dead letters"):
            raise ContractBroken("the step gave nothing for these records, so there is nothing to compare")
        for size in (1, 3):
            await run(self._flow(size))
            self._compare(
                f"in batches of {size}",
                "A result must depend on the order of the records alone, not on their batch.",
            )
        await self._crashes()
        await self._restarts()
        await self._rollbacks()
        await self._queries()
        await run(self._flow(3), budget=MemoryBudget(limit=0))
        self._compare(
            "with idle keys spilled to disk",
            "Finish with one key's value before asking for the next. " + _ON_SELF,
        )
        return self._expected["results"].records

    async def _crashes(self) -> None:
        store = MemoryStore()
        for point in (*self._points, None):
            await run(self._flow(2, crash_at=point), store)
        self._compare("after crashes", f"{_ON_SELF} Give the same results when `batch.is_replay` is set.")

    async def _restarts(self) -> None:
        store = MemoryStore()
        for _ in self._points:
            flow, stop = self._flow(2), asyncio.Event()
            flow.meter.watchers.append(self._stopping(flow, stop))
            await run(flow, store, stop)
        await run(self._flow(2), store)
        self._compare("after restarts from a snapshot", _ON_SELF)

    def _stopping(self, flow: Flow, stop: asyncio.Event) -> Callable[[str, Batch], None]:
        return lambda *_: stop.set() if flow.meter.records_in + 2 >= self._points[0] else None

    async def _rollbacks(self) -> None:
        ids = self._expected["results"].column("_id")
        await run(self._flow(3, later=_RaisesOnce(set(ids[:: max(1, len(ids) // 10)]))))
        self._compare(
            "after a later step raised", f"Write only to `state[key]`, never to `state.peek(key)`. {_ON_SELF}"
        )

    async def _queries(self) -> None:
        """Each record comes again as a query, right after an earlier one."""
        ranks = self._ranks()
        asked = MemorySource(list(self._records)[::-1], 3, ranks=ranks)
        await run(self._flow(3, queries=FlowInput(asked, sink=MemorySink())))
        self._sinks["dead letters"].records[:] = [
            letter
            for letter in self._sinks["dead letters"].records
            if not letter["_id"].startswith("queries:")
        ]
        self._compare("with queries between the records", f"A query must leave no trace. {_ON_SELF}")

    def _ranks(self) -> list[int]:
        """Where the records merge with labels and queries: by their times if they have any."""
        if time := FlowInput(MemorySource([]), time=self._options.get("time")).time:
            return [value if isinstance(value, int) else 0 for value in time.of_records(self._records)]
        return list(range(len(self._records)))

    def _flow(
        self,
        size: int,
        crash_at: int | None = None,
        later: Operator | None = None,
        queries: FlowInput | None = None,
    ) -> Flow:
        operator, options = self._make(), dict(self._options)
        for name in operator.side_outputs:
            setattr(operator, name, self._sink(name))
        steps = [Step(operator, self._sink("results")), *([Step(later)] if later else [])]
        source = MemorySource(self._records, size, crash_at=crash_at, ranks=self._ranks())
        if labels := options.get("labels"):
            options["labels"] = replace(labels)
        return Flow(
            "check", source, steps, dead_letters=self._sink("dead letters"), queries=queries, **options
        )

    def _sink(self, name: str) -> MemorySink:
        return self._sinks.setdefault(name, MemorySink())

    def _compare(self, what: str, cause: str) -> None:
        for name, sink in self._expected.items():
            require_same(self._sinks[name].records, sink.records, f"Of the {name} {what}", cause)
        self._sinks = {}
