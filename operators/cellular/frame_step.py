"""What the steps that read pictures share: finding them, a history for each camera, and threads."""

import asyncio
import base64
import functools
import logging
import weakref
from abc import abstractmethod
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from streamcell.operators.cellular.video import History, InTurn
from streamcell.operators.cellular.watch import CAMERA_STATES
from streamcell.pictures.picture import JPEG_START, PNG_START, Picture, Still
from streamcell.pictures.sequence import Turn
from streamcell.stream.batch import Batch, Record
from streamcell.stream.contracts import Operator
from streamcell.stream.cpus import available_cpus
from streamcell.stream.durations import Duration
from streamcell.stream.errors import InputError, shown
from streamcell.stream.flow import Flow
from streamcell.stream.settings import FieldName, settings
from streamcell.stream.state import KeyedState

log = logging.getLogger("streamcell")

PICTURE_FIELD = "image"
STATE_FIELD = "camera_state"
_BASE64_STARTS = ("/9j/", "iVBORw0KGg", "data:image/")
Relearn = Annotated[Duration, Field(gt=timedelta(0))]
_SECTIONS = 3  # the most times that a frame waits for its turn


@settings
class FrameStep(Operator):
    field: FieldName | None = None
    """Where the picture is. By default `image`, or else the record's only picture."""
    size: tuple[PositiveInt, PositiveInt] | None = None
    """The width and height of picture in which places are given. By default, a camera's first."""
    name: FieldName

    def __post_init__(self) -> None:
        self._flow: Flow | None = None
        self.is_first, self._is_followed = True, False
        """Among its flow's steps that read pictures."""
        self._faults = weakref.WeakKeyDictionary[KeyedState, dict[str, str]]()

    @property
    def state_name(self) -> str:
        return self.name

    @property
    def _source(self) -> str:
        return self._flow.name if self._flow else ""

    def attach(self, flow: Flow) -> None:
        self._flow = flow
        steps = [step.operator for step in flow.steps if isinstance(step.operator, FrameStep)]
        self.is_first, self._is_followed = steps[0] is self, steps[-1] is not self

    def new_state(self, key: str | None) -> History:
        return History()

    def dump_state(self, value: History) -> Any:
        # Live frames never come again, so nothing has to repeat their edges to the pixel.
        return value.dump(has_log_odds=not (self._flow and self._flow.is_live))

    def load_state(self, key: str | None, dumped: Any) -> History:
        return History.load(dumped)

    def state_bytes(self, value: History) -> int:
        return value.nbytes

    def on_expiry(self, key: str, state: KeyedState) -> None:
        self._faults.get(state, {}).pop(key, None)

    def camera_faults(self) -> dict[str, int]:
        """How many cameras of this worker's tasks are in each state but `good`. Any thread may call this."""
        tasks = list(self._flow.meter.tasks) if self._flow else []
        faults = (self._faults.get(task.states[self.name], {}) for task in tasks)
        counts = Counter(state for own in faults for state in list(own.values()))
        return {state: counts[state] for state in CAMERA_STATES[1:]}

    @abstractmethod
    def _fill(self, record: Record, history: History, turn: InTurn) -> None:
        """Add the step's fields, in a thread. `history` may be used only within `with turn():`."""

    async def _fill_all(self, batch: Batch, state: KeyedState) -> Batch:
        """Several frames at once, each of which takes its turn where it needs those before it."""
        histories = {key: state[key] for key in dict.fromkeys(batch.keys)}
        work = [(record, histories[key]) for key, record in zip(batch.keys, batch.records, strict=True)]
        if self._is_quick(batch):
            problems = [self._try(record, history, nullcontext) for record, history in work]
        else:
            turns, jobs, loop = dict[str, Turn](), [], asyncio.get_running_loop()
            for key, (record, history) in zip(batch.keys, work, strict=True):
                turns[key] = Turn(turns.get(key))
                jobs.append(loop.run_in_executor(_threads(), self._try_in_turn, record, history, turns[key]))
            # No thread may still be at work on a history when a failure has it rolled back.
            problems = await asyncio.shield(asyncio.gather(*jobs))
        for problem in problems:
            if problem and not isinstance(problem, InputError):
                raise problem
        for key, history in histories.items():
            state[key] = history  # it may have been spilled meanwhile
            if not batch.is_query:
                batch.on_success(functools.partial(self._report, state, key, history.fault))
        batch = batch.reject({row: str(problem) for row, problem in enumerate(problems) if problem})
        batch.mark_suspect(
            {row: doubt for row, record in enumerate(batch.records) if (doubt := _doubt(record))}
        )
        return batch

    def _report(self, state: KeyedState, key: str, now: str) -> None:
        faults = self._faults.setdefault(state, {})
        if faults.get(key, "good") != now:
            name = " ".join(filter(None, (self._source, key and shown(key))))
            level, advice = (logging.INFO, "") if now == "good" else (logging.WARNING, self._advice(now))
            log.log(level, "camera %s is %s%s", name, now, advice)
            faults[key] = now
        if now == "good":
            faults.pop(key, None)

    def _advice(self, fault: str) -> str:
        return ""

    def _try_in_turn(self, record: Record, history: History, turn: Turn) -> Exception | None:
        try:
            return self._try(record, history, turn)
        finally:
            turn.end(_SECTIONS)

    def _try(self, record: Record, history: History, turn: InTurn) -> Exception | None:
        try:
            # Among several sources, the others' records pass by.
            if not (self._flow and len(self._flow.sources) > 1) or self._may_have_picture(record):
                self._fill(record, history, turn)
        except Exception as error:
            return error
        return None

    def _is_quick(self, batch: Batch) -> bool:
        """Whether handing the batch to a thread would take about as long as the work."""
        return False

    def _may_have_picture(self, record: Record) -> bool:
        return (self.field or PICTURE_FIELD) in record or any(map(_is_picture, record.values()))

    def _pixels_of(self, picture: Picture) -> Any:
        """A few are kept for the next step that reads pictures, which need not decode them again."""
        pixels = picture.pixels()
        if self._is_followed:
            picture.keep(pixels)
        return pixels

    def _picture_in(self, record: Record) -> tuple[str, Picture]:
        field = self._picture_field(record)
        value = record[field]
        if isinstance(value, Picture):
            return field, value
        if isinstance(value, bytes):
            return field, Still(value)
        if not isinstance(value, str):
            raise InputError(f"the field {field!r} holds {shown(value)}, not a JPEG or PNG")
        try:
            return field, Still(base64.b64decode(value.rpartition(",")[2]))
        except ValueError:
            raise InputError(f"the field {field!r} holds text that is not a JPEG or PNG in base64") from None

    def _picture_field(self, record: Record) -> str:
        if (named := self.field or PICTURE_FIELD) in record and (self.field or _is_picture(record[named])):
            return named
        found = [] if self.field else [name for name, value in record.items() if _is_picture(value)]
        if len(found) > 1:
            raise InputError(
                f"the record has pictures in {found[0]!r} and {found[1]!r}; set the step's `field`"
            )
        if not found and named not in record:
            raise InputError(f"the record has no picture in {named!r}; send one, or set the step's `field`")
        return found[0] if found else named


def seconds_of(record: Record) -> float | None:
    """A recording's own time, or else the record's."""
    if type(seconds := record.get("seconds")) is float:
        return seconds
    return None if record.get("_time") is None else record["_time"] / 1000


def _doubt(record: Record) -> str | None:
    if record.get(STATE_FIELD, "good") != "good":
        return f"the camera is {record[STATE_FIELD]}"
    return "the frame is damaged" if record.get("damaged") is True else None


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """Shared by all flows, so no more pictures are decoded at once than there are cores."""
    return ThreadPoolExecutor(available_cpus(), "edges")


def _is_picture(value: Any) -> bool:
    if type(value) is bytes:
        return value.startswith((JPEG_START, PNG_START))
    return isinstance(value, Picture) or (isinstance(value, str) and value.startswith(_BASE64_STARTS))
