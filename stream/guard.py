"""Makes a record on which a step raises a dead letter that leaves no trace in any state.

Undoing is by savepoint and journal, as in a database. A key's state is packed before its first write after the
savepoint, and the batches since then are kept. After a failure the states go back, the journal runs again, and the
batch is bisected. A savepoint lasts until the work since then far outweighs the packing.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from streamcell.stream.batch import Batch
from streamcell.stream.chain import Chain, Outcome, StepFailure, UntracedRows, Work
from streamcell.stream.checkpoint import Verdict
from streamcell.stream.errors import StreamcellError, shown
from streamcell.stream.flow import Flow
from streamcell.stream.parts import halves, size_of
from streamcell.stream.recovery import InputLost
from streamcell.stream.state import MemoryBudget

log = logging.getLogger("streamcell")

MOST_FAILURES_IN_A_ROW = 100
WORK_PER_PACKING = 25
_WORKER_JOURNAL_BYTES, _TASK_JOURNAL_BYTES = 48 * 2**20, 2**20
_BYTES_BESIDE_A_ROW, _BYTES_BESIDE_A_BATCH = 120, 2000
_MANY_KEYS = 100_000


class _Done(NamedTuple):
    work: Work
    verdicts: Mapping[Verdict, str]
    singly: bool


class Guard:
    def __init__(self, flow: Flow, chain: Chain, budget: MemoryBudget, tasks: int) -> None:
        self._flow = flow
        self._chain = chain
        self._budget = budget
        self._most_keys = -(-flow.max_keys // tasks)
        self._warns_from = -(-_MANY_KEYS // tasks) if flow.key and not flow.expiry else None
        self._journal: list[_Done] = []
        self._journal_bytes = 0
        self._singly = False
        self._failures = Counter[str]()
        self.set_aside: list[Verdict] = []
        """Since the last commit."""
        self.last_error: BaseException | None = None
        self.busy_since: float | None = None
        self.savepoint()

    @property
    def failures_in_a_row(self) -> int:
        """The most samples that any step has raised on since it last took one."""
        return max(self._failures.values(), default=0)

    def savepoint(self) -> None:
        for state in self._chain.states:
            state.savepoint()
        self._journal.clear()
        self._budget.journal_bytes -= self._journal_bytes
        self._journal_bytes, self._seconds = 0, 0.0

    def close(self) -> None:
        self.savepoint()
        for state in self._chain.states:
            state.savepoint(is_kept=False)

    async def run(self, work: Work, logged: Mapping[Verdict, str] | None = None) -> list[Outcome]:
        """With `logged` verdicts this is recovery, which must come to no others."""
        outcomes: list[Outcome] = []
        try:
            await self._run(work, logged, outcomes)
        finally:
            self.busy_since = None
        return outcomes

    async def _run(self, work: Work, logged: Mapping[Verdict, str] | None, outcomes: list[Outcome]) -> None:
        is_replay = logged is not None
        verdicts = self._without_room(work) if logged is None else logged
        singly = self._singly
        while verdicts is not None:
            try:
                outcomes.append(await self._attempt(_Done(work, verdicts, singly), is_replay))
                self.set_aside += () if is_replay or work.batch.is_query else verdicts
                return
            # Kept past this block, the failure would be in a cycle with its traceback and the records there.
            except (StepFailure, UntracedRows) as failure:
                if not work.batch.is_query:
                    await self._roll_back()
                if isinstance(failure, UntracedRows):
                    singly = self._go_singly(failure)
                elif size_of(work.batch) > 1:
                    break
                elif not (singly or failure.verdict):
                    singly = True
                else:
                    verdicts = {**verdicts, **self._condemn(failure, verdicts, is_replay)}
        for half in halves(work.batch):
            await self._run(work._replace(batch=half), logged, outcomes)

    async def _attempt(self, done: _Done, is_replay: bool) -> Outcome:
        self.busy_since = start = time.monotonic()
        outcome = await self._chain.run(done.work, done.verdicts, is_replay, done.singly)
        if done.work.batch.is_query:
            return outcome
        for step in outcome.passed if self._failures else ():
            del self._failures[step]
        self._seconds += time.monotonic() - start
        is_full = (
            self._budget.journal_bytes > _WORKER_JOURNAL_BYTES and self._journal_bytes > _TASK_JOURNAL_BYTES
        )
        if is_full or self._seconds >= WORK_PER_PACKING * sum(s.copy_seconds for s in self._chain.states):
            self.savepoint()
        else:
            kept, size = _for_keeping(done.work.batch)
            self._journal.append(done._replace(work=done.work._replace(batch=kept)))
            self._journal_bytes += size
            self._budget.journal_bytes += size
        return outcome

    async def _roll_back(self) -> None:
        await asyncio.sleep(0)  # a long search must not hold up heartbeats
        event_time = self._chain.event_time
        for state in self._chain.states:
            keys = state.roll_back()
            if event_time and state is event_time.state:
                event_time.reschedule(keys)
        for work, verdicts, singly in self._journal:
            self.busy_since = time.monotonic()
            try:
                await self._chain.run(work, verdicts, True, singly)
            except StepFailure as failure:
                raise RuntimeError(
                    f"step {failure.step} of flow {self._flow.name} raised on records that it had taken before; "
                    "its result must depend on nothing but the records and its state"
                ) from failure.__cause__
            await asyncio.sleep(0)
        self.savepoint()

    def _go_singly(self, cause: UntracedRows) -> bool:
        if self._singly:
            raise StreamcellError(f"step {cause} returned records for a batch that held none, only labels")
        log.warning(
            "step %s of flow %s returns records without the `_id` of one that it was given, so the flow now takes "
            "them one at a time; `batch.emit` is much faster",
            *(cause, self._flow.name),
        )
        self._singly = True
        return True

    def _condemn(
        self, failure: StepFailure, known: Mapping[Verdict, str], is_replay: bool
    ) -> dict[Verdict, str]:
        error, verdict = failure.__cause__, failure.verdict
        if not isinstance(error, Exception):
            error = RuntimeError("something that the step awaited was cancelled")
            error.__cause__ = failure.__cause__
        if verdict is None or verdict in known:
            raise error
        reason = f"step {failure.step} raised {type(error).__name__}: {_text_of(error)}"
        if is_replay:
            raise InputLost(
                f"flow {self._flow.name} cannot recover: on {verdict[1]}, which it had taken before, {reason}; fix "
                f"the step, or go on from the last snapshot with `streamcell state skip CONFIG {self._flow.name}`"
            ) from error
        if self.last_error is None:
            log.warning("flow %s sets %s aside", self._flow.name, verdict[1], exc_info=error)
        self.last_error = error
        self._failures[failure.step] += verdict[0] not in ("labels", "queries")
        return {verdict: reason}

    def _without_room(self, work: Work) -> dict[Verdict, str] | None:
        """The samples of new keys past the flow's limit. None if that is reached somewhere among them."""
        batch = work.batch
        if not self._flow.key or work.first or batch.is_query:
            return {}
        held = max((len(state) for state in self._chain.states), default=0)
        if self._warns_from and held >= self._warns_from:
            self._warns_from = None
            log.warning(
                "flow %s keeps state for very many keys; set key_expiry if they come and go", self._flow.name
            )
        if held + len(batch) <= self._most_keys:
            return {}
        room = self._most_keys - max(
            (len(state) - (None in state) for state in self._chain.states), default=0
        )
        new = {key for key in set(batch.keys) if not any(key in state for state in self._chain.states)}
        if len(new) <= room:
            return {}
        if room > 0:
            return None
        return {
            ("samples", id_): f"the key {shown(key)} is new, and the flow has no room for more than "
            f"{self._flow.max_keys:,}; set key_expiry to forget idle keys, or raise max_keys"
            for id_, key in zip(batch.ids, batch.keys, strict=True)
            if key in new
        }


def _for_keeping(batch: Batch) -> tuple[Batch, int]:
    """A copy that holds little memory, and how much."""
    kept, size = batch.copy(), 0
    kept.fields.rows = batch.fields.rows.for_keeping()
    if batch.labels is not None:
        kept.labels, size = _for_keeping(batch.labels)
    return kept, size + _BYTES_BESIDE_A_BATCH + _BYTES_BESIDE_A_ROW * len(batch) + kept.fields.rows.nbytes


def _text_of(error: Exception) -> str:
    try:
        return str(error)
    except RecursionError:  # it quotes a record that is nested too deeply to print
        return "..."
