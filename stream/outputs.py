"""A task's open sinks and its dead letters."""

import logging
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

import orjson

from streamcell.stream.batch import Batch, Record, Rejection
from streamcell.stream.contracts import Sink, TaskContext, Writer
from streamcell.stream.errors import StreamcellError

log = logging.getLogger("streamcell")

TRIAL_RECORDS = 100
DEAD_LETTER_FIELDS = ["_id", "_time", "reason", "key", "data", "was_learned"]
# Steps' sinks are marked under the steps' names.
DEAD_LETTERS, ANSWERS = "(dead letters)", "(answers)"
_LONGEST_REASON = 500
_SECONDS_BETWEEN_WARNINGS = 10.0


class Outputs:
    """Holds everything back until a new flow has met a usable record, so that mending a setting loses nothing."""

    def __init__(self, task: TaskContext, has_started: bool) -> None:
        self._task = task
        self._meter = task.flow.meter
        self._writers: dict[str, Writer] = {}
        self._held: list[tuple[str, Batch]] = []
        self._last_warning = -_SECONDS_BETWEEN_WARNINGS
        self.has_started = has_started
        self.unusable = 0
        self._first_reason = ""

    async def open(self, stack: AsyncExitStack, marks: dict[str, Any]) -> None:
        flow = self._task.flow
        sinks: dict[str, Sink | None] = {step.operator.state_name: step.sink for step in flow.steps}
        sinks |= {DEAD_LETTERS: flow.dead_letters, ANSWERS: flow.queries.sink if flow.queries else None}
        for name, sink in sinks.items():
            if sink:
                self._writers[name] = await stack.enter_async_context(sink.open(self._task, marks.get(name)))

    @property
    def is_holding(self) -> bool:
        return not self.has_started and self.unusable > 0

    async def write(self, name: str, batch: Batch) -> None:
        if name not in self._writers or not batch:
            return
        if self.has_started:
            await self._write_now(name, batch)
        else:
            self._held.append((name, batch.copy()))

    async def _write_now(self, name: str, batch: Batch) -> None:
        refused = await self._writers[name].write(batch)
        if name == DEAD_LETTERS:
            if refused:
                await self._write_without_originals(batch.select(sorted(refused)))
            return
        self._meter.records_out += len(batch) - len(refused)
        if refused:
            # Later steps still get these records: a replay writes nothing, and must give the same state.
            failed = batch.copy()
            failed.rejections = []
            await self.write_dead_letters(failed.reject(refused).rejections, was_learned=True)

    async def write_dead_letters(self, rejections: Sequence[Rejection], was_learned: bool = False) -> None:
        if not rejections:
            return
        letters = [_dead_letter(rejection, was_learned) for rejection in rejections]
        self._meter.dead_letters += len(letters)
        self._meter.recent_dead_letters.extend((letter["_id"], letter["reason"]) for letter in letters)
        if time.monotonic() - self._last_warning > _SECONDS_BETWEEN_WARNINGS:
            self._last_warning = time.monotonic()
            log.warning(
                "flow %s cannot use %s: %s", self._task.flow.name, letters[0]["_id"], letters[0]["reason"]
            )
        batch = Batch.of(letters)
        batch.message_keys = [rejection.id.encode() for rejection in rejections]
        await self.write(DEAD_LETTERS, batch)

    async def judge(self, records: int, problem: str | None) -> None:
        """Take the outcome of a batch in a flow that has not started: why none of it was usable, or None."""
        # What one partition has shown of the settings holds for the others too.
        is_proven = any(task.outputs.has_started for task in self._meter.tasks)
        if problem is not None and not is_proven:
            if not self.unusable:
                self._first_reason = problem
                log.warning(
                    "flow %s holds its output until a record is usable: %s", self._task.flow.name, problem
                )
            self.unusable += records
            if self.unusable >= TRIAL_RECORDS:
                raise self.nothing_usable()
            return
        # Labels and queries alone prove nothing about the samples, but what they gave need not wait.
        self.has_started = bool(records or (is_proven and self.unusable))
        while self._held and not self.is_holding:
            await self._write_now(*self._held.pop(0))

    def nothing_usable(self) -> StreamcellError:
        return StreamcellError(
            f"flow {self._task.flow.name} could use none of its first {self.unusable} records: "
            f"{self._first_reason}. Nothing was committed, so fix the configuration and run again"
        )

    async def flush(self) -> dict[str, Any]:
        return {name: await writer.flush() for name, writer in self._writers.items()}

    async def _write_without_originals(self, letters: Batch) -> None:
        for letter in letters.records:
            letter |= {
                "key": None,
                "data": None,
                "reason": letter["reason"] + " (the original is too large to keep)",
            }
        if refused := await self._writers[DEAD_LETTERS].write(letters):
            raise StreamcellError(
                f"flow {self._task.flow.name} cannot write a dead letter: {min(refused.values())}"
            )


def _dead_letter(rejection: Rejection, was_learned: bool) -> Record:
    original = rejection.original
    if isinstance(original, dict):
        try:
            original = orjson.dumps(original, default=repr, option=orjson.OPT_NON_STR_KEYS)
        except orjson.JSONEncodeError:
            original = None
    elif not isinstance(original, bytes):
        original = getattr(original, "original", None)
    reason = rejection.reason[:_LONGEST_REASON]
    values = (rejection.id, rejection.time, reason, rejection.message_key, original, was_learned)
    return dict(zip(DEAD_LETTER_FIELDS, values, strict=True))
