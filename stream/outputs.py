"""A task's open sinks and its dead letters."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from operator import attrgetter
from typing import Any

import orjson

from streamcell.stream.batch import Batch, Record, Rejection
from streamcell.stream.contracts import TaskContext, Writer
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import DEAD_LETTERS
from streamcell.stream.meters import RECENT_LETTERS, Letter
from streamcell.stream.startup import StartupCheck
from streamcell.stream.values import is_nested_deeper

log = logging.getLogger("streamcell")

DEAD_LETTER_FIELDS = ["_id", "_time", "reason", "key", "data", "was_learned"]
_LONGEST_REASON = 500
_DEEPEST_WRITTEN = 250
_SECONDS_BETWEEN_WARNINGS = 10.0

Writes = Sequence[tuple[str, Batch]]


class Outputs:
    def __init__(self, task: TaskContext, startup: StartupCheck) -> None:
        self._task = task
        self._meter = task.flow.meter
        self._startup = startup
        self._writers: dict[str, Writer] = {}
        self._held: list[tuple[Writes, list[Rejection]]] = []
        self._last_warning = -_SECONDS_BETWEEN_WARNINGS

    async def open(self, stack: AsyncExitStack, positions: dict[str, Any]) -> None:
        stand_ins = self._task.stand_ins
        for route in self._task.flow.routes:
            sink = route.sink if stand_ins is None else stand_ins[route.name]
            opening = sink.open(self._task, positions.get(route.name))
            self._writers[route.name] = await stack.enter_async_context(opening)

    async def write(self, writes: Writes = (), rejections: Sequence[Rejection] = ()) -> None:
        """One batch's results and dead letters, after any that the start-up check has released."""
        if writes or rejections:
            self._held.append((writes, list(rejections)))
            self._count(rejections)
        while self._held and not self._startup.is_holding:
            writes, failed = self._held.pop(0)
            for name, batch in writes:
                refused = await _written(self._writers[name], batch) if batch else {}
                self._meter.records_out += len(batch) - len(refused)
                if refused:
                    # Later steps have had these records: recovery writes nothing, and must give the same state.
                    unwritten = [each._replace(was_learned=True) for each in batch.rejections(refused)]
                    self._count(unwritten)
                    failed += unwritten
            if failed and DEAD_LETTERS in self._writers:
                await self._write_dead_letters(sorted(failed, key=attrgetter("place")))

    async def flush(self) -> dict[str, Any]:
        return {name: await writer.flush() for name, writer in self._writers.items()}

    def _count(self, rejections: Sequence[Rejection]) -> None:
        self._meter.dead_letters += len(rejections)
        self._meter.recent_dead_letters.extend(map(self._letter, rejections[-RECENT_LETTERS:]))
        if rejections and time.monotonic() - self._last_warning > _SECONDS_BETWEEN_WARNINGS:
            self._last_warning = time.monotonic()
            first = self._letter(rejections[0])
            is_placed = not first.place or first.reason.startswith(first.place)
            where = first.id if is_placed else f"{first.id} ({first.place})"
            log.warning("flow %s cannot use %s: %s", self._task.flow.name, where, first.reason)

    def _letter(self, rejection: Rejection) -> Letter:
        id_, feeds = str(rejection.id), self._task.flow.feeds
        place = next(filter(None, (feed.source.locate(id_) for feed in feeds)), None)
        return Letter(id_, rejection.reason[:_LONGEST_REASON], rejection.time, place, 1000 * time.time())

    async def _write_dead_letters(self, rejections: list[Rejection]) -> None:
        writer = self._writers[DEAD_LETTERS]
        letters = Batch.of(map(_dead_letter, rejections))
        letters.message_keys = [str(rejection.id).encode() for rejection in rejections]
        if not (refused := await writer.write(letters)):
            return
        letters = letters.select(sorted(refused))
        for letter in letters.records:
            letter |= {
                "key": None,
                "data": None,
                "reason": letter["reason"] + " (the original is too large to keep)",
            }
        if refused := await writer.write(letters):
            raise StreamcellError(
                f"flow {self._task.flow.name} cannot write a dead letter: {min(refused.values())}"
            )


async def _written(writer: Writer, batch: Batch) -> Mapping[int, str]:
    """The rows refused. Few encoders survive a value that is nested as deeply as msgpack allows."""
    try:
        return await writer.write(batch) or {}
    except RecursionError:
        refused = {
            row: "the record is nested too deeply to write"
            for row, record in enumerate(batch.to_records())
            if is_nested_deeper(record, _DEEPEST_WRITTEN)
        }
        if not refused:
            raise
    rows = [row for row in range(len(batch)) if row not in refused]
    others = await _written(writer, batch.select(rows)) if rows else {}
    return refused | {rows[row]: reason for row, reason in others.items()}


def _dead_letter(rejection: Rejection) -> Record:
    original = rejection.original
    if isinstance(original, dict):
        try:
            original = orjson.dumps(original, default=repr, option=orjson.OPT_NON_STR_KEYS)
        except orjson.JSONEncodeError:
            original = None
    elif not isinstance(original, bytes):
        original = getattr(original, "original", None)
    reason = rejection.reason[:_LONGEST_REASON].encode(errors="backslashreplace").decode()
    values = (rejection.id, rejection.time, reason, rejection.message_key, original, rejection.was_learned)
    return dict(zip(DEAD_LETTER_FIELDS, values, strict=True))
