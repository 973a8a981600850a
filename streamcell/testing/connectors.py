"""The checks of a codec, a source and a sink."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from streamcell.connectors.codecs import encode_batch
from streamcell.connectors.memory import MemorySink, MemorySource
from streamcell.stream.batch import Batch, Record
from streamcell.stream.codec import Codec, each_or_why_not
from streamcell.stream.contracts import Sink, Source
from streamcell.stream.errors import InputError
from streamcell.stream.flow import Flow, Step
from streamcell.stream.threads import cancel_all
from streamcell.testing.rig import ContractBroken, MemoryStore, PassOn, require_same, run, without_bookkeeping

_PATIENCE_SECONDS = 20.0
_ALONE = "Each message must read the same whatever comes beside it."


def check_codec(codec: Codec, records: Sequence[Record]) -> None:
    """The records must come back as they were, together or alone, and beside damaged messages."""
    asyncio.run(_check_codec(codec, records))


def check_source(
    make: Callable[[], Source], records: Sequence[Record], send: Callable[[], Any] | None = None
) -> None:
    """A source must give these records through a crash: each once and in order if it can replay, else at least once.

    `send`, which may be a coroutine function, is called once the source is open, to put them where it reads.
    """
    asyncio.run(_check_source(make, records, send))


def check_sink(
    make: Callable[[], Sink],
    records: Sequence[Record],
    read: Callable[[], Any],
    *,
    exactly_once: bool = False,
) -> None:
    """After a crash and a restart, `read()` must return every one of the records, with or without `_id` and `_time`."""
    asyncio.run(_check_sink(make, records, read, exactly_once))


async def _check_codec(given: Codec, records: Sequence[Record]) -> None:
    async with given.open(None) as codec:

        async def decoded(values: list[Any], headers: Sequence[Any] | None) -> list[Any]:
            return await each_or_why_not(
                lambda part: codec.decode(values[part], headers and headers[part]), len(values)
            )

        values, headers, refused = await encode_batch(codec, Batch.of(map(dict, records)))
        if refused:
            raise ContractBroken(f"record {min(refused)} was not encoded: {refused[min(refused)]}")
        require_same(
            await decoded(list(values), headers),
            records,
            "Encoded and decoded",
            "Decoding must undo encoding.",
        )
        for row, record in enumerate(records):
            (value,), own, _ = await encode_batch(codec, Batch.of([dict(record)]))
            require_same(await decoded([value], own), [record], f"Of record {row} alone", _ALONE)
        damaged: list[Any] = [None, b"", values[0][:-1], b"\xff" + values[0]]
        try:
            found = await decoded([*damaged, *values], headers and [*headers[:1] * len(damaged), *headers])
        except OSError as error:
            raise ContractBroken(
                f"on a damaged message it raised {error!r}, and an OSError stops the flow; raise InputError"
            ) from error
        require_same(found[len(damaged) :], records, "After damaged messages", _ALONE)
        for value, result in zip(damaged, found, strict=False):
            if not isinstance(result, dict | list | InputError):
                raise ContractBroken(
                    f"for {value!r:.80} it gave {result!r:.80}, not a record or an InputError"
                )


async def _check_source(
    make: Callable[[], Source], records: Sequence[Record], send: Callable[[], Any] | None
) -> None:
    store, sink, source = MemoryStore(), MemorySink(), make()
    if not (source.can_replay or source.acknowledges):
        raise ContractBroken("a source that can neither replay nor acknowledge loses records in a crash")

    def is_complete() -> bool:
        found = without_bookkeeping(sink.records)
        return len(found) >= len(records) and (source.can_replay or all(each in found for each in records))

    for crash_after in (len(records) // 2, None):
        flow = Flow("check", source, [Step(PassOn(crash_after), sink)], dead_letters=MemorySink())
        stop = asyncio.Event()
        running = asyncio.create_task(run(flow, store, stop))
        deadline = asyncio.get_running_loop().time() + _PATIENCE_SECONDS
        try:
            while not running.done():
                if send and flow.meter.tasks:
                    await _result_of(send)
                    send = None
                if (is_complete() and not flow.is_finite) or asyncio.get_running_loop().time() > deadline:
                    stop.set()
                await asyncio.wait([running], timeout=0.01)
            await running
        finally:
            await cancel_all([running])
        source = make()
    found = without_bookkeeping(sink.records)
    if source.can_replay:
        require_same(
            found, records, "After a crash", "`open` must go on from the positions that it is given."
        )
    else:
        _require_all(found, records, "Acknowledge a message to its sender only in `acknowledge`.")
    if len(set(sink.column("_id"))) < len(found):
        raise ContractBroken("two records have the same `_id`; offsets must rise from the stored position")


async def _check_sink(
    make: Callable[[], Sink], records: Sequence[Record], read: Callable[[], Any], is_exact: bool
) -> None:
    store = MemoryStore()
    for crash_after in (len(records) // 2, None):
        dead = MemorySink()
        steps = [Step(PassOn(), [make(), _Crashing(crash_after)])]
        await run(Flow("check", MemorySource(records, 3), steps, dead_letters=dead), store)
        if dead.records:
            raise ContractBroken(f"the sink refused a record: {dead.records[0]['reason']}")
    found = without_bookkeeping(await _result_of(read))
    if is_exact:
        require_same(found, records, "After a crash", "`open` must undo what was written after its position.")
    else:
        _require_all(found, records, "`flush` must not return until all that was written is safe.")


class _Crashing(MemorySink):
    """Crashes once the sink before it has written what will never be committed."""

    def __init__(self, crash_after: int | None) -> None:
        super().__init__()
        self._step = PassOn(crash_after)

    async def write(self, batch: Batch) -> None:
        await self._step.process(batch, None)  # type: ignore[arg-type]


async def _result_of(function: Callable[[], Any]) -> Any:
    result = function()
    return await result if inspect.isawaitable(result) else result


def _require_all(found: Sequence[Record], records: Sequence[Record], cause: str) -> None:
    if lost := [record for record in records if record not in found]:
        raise ContractBroken(
            f"After a crash {len(lost)} record(s) were lost, the first being\n  {lost[0]!r:.500}\n{cause}"
        )
